"""Releases with the run files that the registry reads, without training."""

import json

from hoplite_core.delivery.repository.ledger import Ledger, ReleaseRecord
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import (
    CLEANING_REPORT_FILE,
    DATA_LOCK_FILE,
    ONNX_FILE,
    REPORT_FILE,
    WEIGHTS_FILE,
)
from tests.support.datasets import write_source
from tests.support.delivery import make_package
from tests.support.run_reports import make_run_report

CYCLE_IDS = ("20270101T020000Z", "20270102T020000Z")


def create_workspace(directory, settings=""):
    return Workspace.from_path(write_source(directory, {"hoplite.toml": settings.encode()}))


def add_release(workspace, cycle_id, *, name="signs", robust_accuracy=0.5, data_version="v", data_lock=""):
    """Write a run directory with a minimal report, and add its release to the ledger."""
    report = make_run_report(cycle_id, data_version, robust_accuracy, name=name, reason="first")
    files = dict.fromkeys((ONNX_FILE, WEIGHTS_FILE, CLEANING_REPORT_FILE), b"")
    files |= {REPORT_FILE: json.dumps(report).encode(), DATA_LOCK_FILE: data_lock.encode()}
    write_source(workspace.get_run_directory(name, cycle_id), files)
    ledger = Ledger(workspace.ledger_file)
    ledger.add_release(make_package(ledger.get_next_release_number(name), name), ReleaseRecord(run_id=cycle_id))


def get_aliases(client):
    """Return the version number of each alias of `signs`."""
    return {alias: int(version) for alias, version in client.get_registered_model("signs").aliases.items()}
