"""`hoplite withdraw` updates what is derived from the ledger."""

import json

from hoplite_core.workspace.run_directory import REPORT_FILE
from hoplite_tasks.mlflow_backend.registry import Registry
from tests.support.delivery import run_cli
from tests.support.registry import CYCLE_IDS, add_release, create_workspace, get_aliases


def test_withdraw_updates_registry_and_report(tmp_path):
    workspace = create_workspace(tmp_path / "workspace")
    for cycle_id in CYCLE_IDS:
        add_release(workspace, cycle_id)
    registry = Registry(workspace)
    registry.reconcile()
    assert run_cli("withdraw", "signs", "2", "--workspace", str(workspace.root)).status == 0
    assert get_aliases(registry.client)["champion"] == 1
    reports = [
        json.loads((workspace.get_run_directory("signs", cycle_id) / REPORT_FILE).read_text()) for cycle_id in CYCLE_IDS
    ]
    assert [report.get("withdrawn", False) for report in reports] == [False, True]
