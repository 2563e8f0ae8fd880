"""The output of `hoplite data` for several hoplites."""

from unittest import mock

from hoplite_core.errors import HopliteError
from hoplite_tasks import data_versions
from tests.support.ownership import run_cli_in_workspace, write_settings


def test_pull_prints_earlier_results_before_os_error(tmp_path, monkeypatch):
    workspace = write_settings(tmp_path / "project", signs="s3://images", pets="s3://images", bars="s3://images")
    results = [HopliteError("No data of signs."), "abc", OSError("Input/output error")]
    monkeypatch.setattr(data_versions, "pull_data", mock.Mock(side_effect=results))
    result = run_cli_in_workspace(workspace, "data", "pull", "--remote", tmp_path / "remote")
    assert result.status == 1
    assert "No data of signs." in result.err
    assert "pets: version abc" in result.out
