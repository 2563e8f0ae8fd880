"""A scheduled run at a real cron time, in a time zone with a 45-minute offset."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from hoplite_core.workspace.layout import Workspace
from tests.support.commands import wait_until
from tests.support.cycles import get_consistent_champion, write_settings
from tests.support.servers import PrefectApi, run_up_command

TIME_ZONE = "Asia/Kathmandu"


def test_up_starts_cycle_at_cron_time(host, tmp_path):
    workspace = Workspace.from_path(tmp_path / "provider")
    schedule = {"cron": "0 0 29 2 *", "heartbeat": "0 0 29 2 *", "timezone": TIME_ZONE}
    write_settings(workspace, {"schedule": schedule}, bars={})
    with run_up_command(workspace) as services:
        prefect = PrefectApi(services.startup["prefect"], services.login)
        due_time = datetime.now(ZoneInfo(TIME_ZONE)) + timedelta(seconds=85)
        write_settings(
            workspace, {"schedule": schedule | {"cron": f"{due_time.minute} {due_time.hour} * * *"}}, bars={}
        )
        run_filter = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        (run,) = wait_until(lambda: prefect.request("/flow_runs/filter", run_filter))
        assert run["auto_scheduled"]
        assert prefect.wait_for_final_state(run["id"])["type"] == "COMPLETED"
    assert get_consistent_champion(workspace) == 1
