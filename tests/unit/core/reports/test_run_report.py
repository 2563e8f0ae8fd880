"""Reading and updating `report.json`."""

import json
import math
import zipfile

import pytest

from hoplite_core.errors import HopliteError
from hoplite_core.reports.run_report import read_report, update_report
from hoplite_core.workspace.run_directory import REPORT_FILE
from tests.support.paths import REPOSITORY_ROOT
from tests.support.run_reports import make_run_report


def test_update_report_preserves_other_fields_in_format_1(tmp_path):
    with zipfile.ZipFile(REPOSITORY_ROOT / "tests/formats/1/workspace.zip") as archive:
        contents = [archive.read(name) for name in archive.namelist() if name.endswith(f"/{REPORT_FILE}")]
    assert contents
    for content in contents:
        (tmp_path / REPORT_FILE).write_bytes(content)
        update_report(tmp_path, withdrawn=True)
        assert json.loads((tmp_path / REPORT_FILE).read_bytes()) == json.loads(content) | {"withdrawn": True}


def test_update_report_preserves_unknown_keys_and_nan_loss(tmp_path):
    point = {"step": 1, "loss": math.nan, "clean_accuracy": 0.5, "attacked_accuracy": 0.1}
    (tmp_path / REPORT_FILE).write_text(json.dumps(make_run_report("first", curve=[point], later_key=[1])))

    update_report(tmp_path, eps_curves={"images": 20})

    report = read_report(tmp_path)
    assert math.isnan(report.validation_history[0].loss)
    assert report.to_dict()["later_key"] == [1]
    assert report.to_dict()["curves"] == {"images": 20}


def test_read_report_error_names_corrupt_file(tmp_path):
    (tmp_path / REPORT_FILE).write_text("{}")
    with pytest.raises(HopliteError, match=REPORT_FILE):
        read_report(tmp_path)
