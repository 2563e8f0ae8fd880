"""Snapshots of the keys of the data and backup documents, and of the operational commands' JSON output."""

import json
import zipfile
from unittest import mock

import pytest

from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_flows import doctor
from hoplite_tasks import data_versions
from hoplite_tasks.dvc_backend.remote import LatestData
from hoplite_tasks.dvc_backend.repository import DataVersion
from hoplite_tasks.stages.prepare_data import serialize_request
from tests.support.delivery import run_cli
from tests.support.ownership import extract_released_workspace, run_cli_in_workspace, write_settings

DATA_VERSION_JSON = {"format": 1, "version": "abc", "lock": "stages: {}"}


@pytest.fixture
def workspace(tmp_path):
    return extract_released_workspace(tmp_path / "workspace")


def test_data_version_json_keys():
    assert json.loads(DataVersion(version="abc", lock="stages: {}").to_bytes()) == DATA_VERSION_JSON


def test_latest_json_keys():
    latest = LatestData(data=DataVersion(version="abc", lock="stages: {}"), decisions=b"csv", workspace_id="id")
    expected = {"format": 1, "data": DATA_VERSION_JSON, "decisions": "Y3N2", "workspace": "id"}
    assert json.loads(latest.to_bytes()) == expected


def test_request_json_keys(tmp_path):
    workspace = write_settings(tmp_path, digits="digits")
    pretrained = mock.Mock(shape=(3, 8, 8), resize_and_crop=ResizeAndCrop(10, (8, 8)))
    request = json.loads(serialize_request(workspace, workspace.read_settings().hoplites["digits"], pretrained))
    assert " ".join(request) == "sources fingerprint size channels pixel_range shape framing hoplite"
    assert request["framing"] == {"resize": 10, "crop": [8, 8], "interpolation": "bilinear"}


def test_backup_and_restore_json_keys(workspace, tmp_path):
    archive_path = tmp_path / "backup.zip"
    assert list(run_cli_in_workspace(workspace, "backup", archive_path, "--json").json) == ["backup", "files"]
    assert list(json.loads(zipfile.Path(archive_path, "backup.json").read_bytes())) == ["format", "made", "files"]
    result = run_cli("restore", str(archive_path), "--json", "--workspace", str(tmp_path / "restored"))
    assert list(result.json) == ["workspace", "made", "files"]


def test_fleet_json_keys(workspace):
    result = run_cli_in_workspace(workspace, "fleet", "--json")  # exits with 1, since a cycle is overdue
    fleet = json.loads(result.out)
    assert " ".join(fleet) == "hoplites schedule next_cycle signatures_expire root_expires expiries problems reminders"
    assert " ".join(fleet["hoplites"][0]) == (
        "name release clean_accuracy robust_accuracy warnings poisoned_releases last_success last_night seconds "
        "refusals waiting waiting_reason exposure licences next_licence_expiry overdue problem"
    )


def test_doctor_json_keys(workspace, monkeypatch):
    monkeypatch.setattr(doctor, "run_health_checks", mock.Mock(return_value=[doctor.CheckResult("Disk", True, "free")]))
    output = run_cli_in_workspace(workspace, "doctor", "--json").json
    assert output == {"checks": [{"subject": "Disk", "ok": True, "detail": "free"}]}


def test_remove_json_keys(tmp_path):
    workspace = write_settings(tmp_path, digits="digits")
    output = run_cli_in_workspace(workspace, "remove", "digits", "--yes", "--json").json
    assert output == {"removed": "digits", "kept": []}


def test_data_catalogue_json_keys():
    entry = run_cli("data", "catalogue", "--json").json["datasets"][0]
    assert list(entry) == ["name", "description", "credit", "images", "classes", "threats"]


def test_data_push_json_keys(workspace, tmp_path, monkeypatch):
    result = data_versions.PushResult(version="abc", uploaded_versions=["abc"], lost_releases=[1])
    monkeypatch.setattr(data_versions, "push_data", mock.Mock(return_value=result))
    output = run_cli_in_workspace(workspace, "data", "push", "--remote", tmp_path / "remote", "--json").json
    assert output == {"hoplites": [{"name": "bars", "version": "abc", "uploaded": ["abc"], "lost": [1]}]}


def test_data_pull_json_keys(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(data_versions, "pull_data", mock.Mock(return_value="abc"))
    output = run_cli_in_workspace(workspace, "data", "pull", "--remote", tmp_path / "remote", "--json").json
    assert output == {"hoplites": [{"name": "bars", "version": "abc"}]}


def test_data_restore_json_keys(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(data_versions, "restore_release_data", mock.Mock(return_value="abc"))
    output = run_cli_in_workspace(workspace, "data", "restore", "bars", tmp_path, "--release", 1, "--json").json
    assert output == {"name": "bars", "release": 1, "version": "abc", "folder": str(tmp_path)}
