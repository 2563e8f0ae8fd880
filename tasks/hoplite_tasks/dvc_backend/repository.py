"""A hoplite's DVC repository: its setup, its commands, and the data versions that its lock files identify."""

import configparser
import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, ValidationError

from hoplite_core.errors import HopliteError
from hoplite_core.utils import environment, processes
from hoplite_core.utils.filesystem import exists, is_file, write_atomically
from hoplite_core.utils.schema import FrozenModel, VersionedDocument
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import REPORT_FILE

PIPELINE_FILE = Path("dvc.yaml")
LOCK_FILE = Path("dvc.lock")
CACHE_DIRECTORY = Path(".dvc/cache")
VERSION_FILE = Path("version.json")  # the last `DataVersion` that was completed


class StageOutput(FrozenModel):
    """A file or directory that a stage wrote. Its path is validated, since a lock may come from the remote."""

    path: str = Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")
    md5: str = Field(pattern=r"^[0-9a-f]{32}(\.dir)?$")

    @property
    def object_path(self) -> str:
        """The path of the DVC object for `md5`. DVC stores a directory's listing object after the listed files."""
        return get_object_path(self.md5)


class DataVersion(VersionedDocument):
    """One version of a hoplite's data."""

    version: str  # `Dataset.version`
    lock: str  # the text of dvc.lock

    def list_outputs(self) -> list[StageOutput]:
        """List the outputs in `lock`, omitting paths that have `cache: false` in dvc.yaml."""
        uncached_paths = {
            path
            for entry in _parse_outputs(read_pipeline())
            if isinstance(entry, dict)
            for path, options in entry.items()
            if options.get("cache") is False
        }
        try:
            return [StageOutput(**entry) for entry in _parse_outputs(self.lock) if entry["path"] not in uncached_paths]
        except yaml.YAMLError, ValidationError, AttributeError, KeyError, TypeError:
            raise HopliteError(
                f"The dvc.lock of data version {self.version} is damaged. Restore dvc.lock from a backup."
            ) from None


def read_run_data_version(run_directory: Path) -> DataVersion | None:
    """Return the data version recorded in `run_directory`, or None if dvc.lock or report.json is missing."""
    if not (is_file(run_directory / LOCK_FILE) and is_file(run_directory / REPORT_FILE)):
        return None
    lock = (run_directory / LOCK_FILE).read_text(encoding="utf-8")
    report = json.loads((run_directory / REPORT_FILE).read_bytes())
    return DataVersion(version=report["data"]["version"], lock=lock)


def read_pipeline() -> bytes:
    """Return the dvc.yaml that is installed with Hoplite."""
    return (files("hoplite_tasks") / PIPELINE_FILE.name).read_bytes()


def list_declared_outputs() -> list[str]:
    """List the paths that the stages of dvc.yaml write."""
    entries = _parse_outputs(read_pipeline())
    return [path for entry in entries for path in (entry if isinstance(entry, dict) else [entry])]


def get_object_path(md5: str) -> str:
    """Return the path of the object with hash `md5`, relative to a DVC cache or remote."""
    return f"files/md5/{md5[:2]}/{md5[2:]}"


def check_workspace_path(workspace: Workspace) -> None:
    """Raise `HopliteError` if `workspace.root` contains braces, since DVC uses the cache path as a format string."""
    if set("{}") & set(str(workspace.root)):
        raise HopliteError(f"DVC cannot work in {workspace.root}. Move the workspace to a path without {{ or }}.")


def initialize_repository(directory: Path, extra_config: Mapping[str, Mapping[str, object]] | None = None) -> None:
    """Write .dvc/config in `directory`, including `extra_config`, unless the file already exists.

    The configuration file is all that `dvc init --no-scm` creates, so writing it directly saves starting DVC twice.
    """
    config_path = directory / ".dvc" / "config"
    if exists(config_path):
        return
    config = configparser.ConfigParser()
    config.read_dict(environment.DVC_CONFIG)
    # The default site cache is shared by the whole machine. This path is relative because DVC would expand a `$`.
    config.read_dict({"core": {"no_scm": True, "site_cache_dir": ".dvc/tmp/site"}})
    # These are DVC's defaults, repeated so that the user's global DVC configuration cannot change them.
    config.read_dict({"cache": {"dir": CACHE_DIRECTORY.name, "type": '"reflink,copy"'}})
    config.read_dict(extra_config or {})
    buffer = io.StringIO()
    config.write(buffer)
    write_atomically(config_path, buffer.getvalue().encode())


def run_dvc(arguments: Sequence[str], workspace: Workspace, directory: Path, log_path: Path) -> bool:
    """Run `dvc` with `arguments` in `directory`, log the output to `log_path`, and return True on exit status 0."""
    environment.disable_provider_telemetry()
    variables = os.environ | {
        "HOPLITE_WORKSPACE": str(workspace.root),
        # dvc.lock records each command, so dvc.yaml uses plain `python`, which must resolve to this interpreter.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "SHELL": "/bin/sh",  # the user's shell may change PATH at startup
    }
    with processes.spawn_python_module(["dvc", *arguments], log_path, cwd=directory, env=variables) as process:
        return process.wait() == 0


def _parse_outputs(document: str | bytes) -> list[Any]:
    """Return the `outs` entries of all stages in `document`, the content of a dvc.yaml or dvc.lock."""
    return [entry for stage in yaml.safe_load(document)["stages"].values() for entry in stage.get("outs", ())]
