"""The scheduler and the flows against a real Prefect server, with a stub in place of the cycle."""

import os
import signal
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from hoplite_core.lifecycle.status import get_fleet_status, record_cycle_problems
from hoplite_core.utils import processes
from hoplite_core.workspace.layout import Workspace
from hoplite_flows import prefect_server
from tests.support.commands import build_environment, wait_until
from tests.support.cycles import write_settings
from tests.support.paths import REPOSITORY_ROOT
from tests.support.servers import PrefectApi
from tests.support.webhook import serve_webhook

PASSWORD = "correct horse battery"
CRON = "0 0 29 2 *"
TIMEOUT_S = 90


class SchedulerHarness:
    """A scheduler process that runs the stub cycle, with its Prefect server and a webhook for its alerts."""

    def __init__(self, workspace, prefect, variables, webhook):
        self.workspace = workspace
        self.prefect = prefect
        self.variables = variables
        self.webhook = webhook
        self.runner = ExitStack()

    @contextmanager
    def start_stub(self, command):
        log_path = self.workspace.get_log_file(f"servers/{command}")
        processes.rotate_log(log_path)
        options = {"env": build_environment(**self.variables), "cwd": self.workspace.scratch_directory}
        with processes.spawn_python_module(["tests.support.stub_cycle", command], log_path, **options) as process:
            try:
                if command == "serve":
                    processes.wait_for_log_line(process, log_path, prefect_server.RUNNER_READY_LINE, "The scheduler")
                yield process
            finally:
                process.kill()

    def restart_runner(self):
        self.runner.close()
        self.runner.enter_context(self.start_stub("serve"))

    def start_training(self):
        """Return the ID and the process of a new run, once it is inside its first stage."""
        run_id = self.prefect.start_run()
        return run_id, self.wait_for_training(run_id)

    def wait_for_training(self, run_id):
        wait_until(lambda: self.list_task_states(run_id) == ["RUNNING"] and self.list_started_stages(), TIMEOUT_S)
        return psutil.Process(int((self.workspace.root / "train.started").read_text()))

    def unblock_training(self):
        (self.workspace.root / "continue").touch()

    def list_started_stages(self):
        return sorted(path.stem for path in self.workspace.root.glob("*.started"))

    def list_task_states(self, run_id):
        return [task["state_type"] for task in self.prefect.list_run_items("task_runs", run_id)]

    def list_crons(self):
        return [schedule["schedule"]["cron"] for schedule in self.prefect.get_deployment()["schedules"]]

    def edit_schedule(self, **changes):
        deployment = self.prefect.get_deployment()
        path = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
        self.prefect.request(path, changes, "PATCH")


@pytest.fixture(scope="module")
def shared_scheduler(tmp_path_factory):
    workspace = Workspace.from_path(tmp_path_factory.mktemp("provider"))
    with pytest.MonkeyPatch.context() as monkeypatch, serve_webhook() as webhook:
        write_settings(
            workspace, {"schedule": {"cron": CRON, "heartbeat": CRON}, "alerts": {"urls": [webhook.url]}}, bars={}
        )
        prefect_variables = {
            "PREFECT_HOME": str(prefect_server.ensure_prefect_home(workspace)),
            "PREFECT_UI_ENABLED": "false",
        }
        for name, value in prefect_variables.items():
            monkeypatch.setenv(name, value)
        with (
            prefect_server.run_server(workspace, "127.0.0.1", 0, PASSWORD) as (server, client_variables),
            processes.register_service(prefect_server.get_service_file(workspace), client_variables),
        ):
            server.wait_until_ready()
            variables = (
                prefect_variables | client_variables | {"HOPLITE_WORKSPACE": str(workspace.root), "DO_NOT_TRACK": "1"}
            )
            variables |= {"PYTHONPATH": str(REPOSITORY_ROOT), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
            scheduler = SchedulerHarness(workspace, PrefectApi(server.url, f"hoplite:{PASSWORD}"), variables, webhook)
            with scheduler.runner:
                scheduler.restart_runner()
                yield scheduler


@pytest.fixture
def scheduler(shared_scheduler):
    root = shared_scheduler.workspace.root
    for path in [*root.glob("*.started"), *root.glob("continue"), *root.glob(".scratch/cycle.json")]:
        path.unlink()
    record_cycle_problems(shared_scheduler.workspace, [])
    shared_scheduler.webhook.messages.clear()
    return shared_scheduler


def test_cycle_paused_during_training(scheduler):
    run_id, process = scheduler.start_training()
    details = {"pause_reschedule": True, "pause_timeout": (datetime.now(UTC) + timedelta(hours=1)).isoformat()}
    scheduler.prefect.set_state(run_id, {"type": "PAUSED", "name": "Suspended", "state_details": details}, force=True)
    process.wait(TIMEOUT_S)
    assert scheduler.list_started_stages() == ["train"]
    assert scheduler.list_task_states(run_id) == ["CANCELLED"]
    assert scheduler.prefect.get_state(run_id)["name"] == "Suspended"
    assert get_fleet_status(scheduler.workspace).problems == []

    scheduler.unblock_training()
    scheduler.prefect.request(f"/flow_runs/{run_id}/resume")
    assert scheduler.prefect.wait_for_final_state(run_id)["type"] == "COMPLETED"
    assert scheduler.list_started_stages() == ["package", "publish", "train"]
    assert scheduler.webhook.messages == []


def test_cycle_deleted_during_training(scheduler):
    run_id, process = scheduler.start_training()
    scheduler.prefect.request(f"/flow_runs/{run_id}", method="DELETE")
    scheduler.unblock_training()
    process.wait(TIMEOUT_S)
    assert scheduler.list_started_stages() == ["train"]
    assert get_fleet_status(scheduler.workspace).problems == []


def test_cycle_cancelled_during_training(scheduler):
    run_id, process = scheduler.start_training()
    scheduler.prefect.set_state(run_id, {"type": "CANCELLING"})
    process.wait(TIMEOUT_S)
    assert scheduler.prefect.wait_for_final_state(run_id)["type"] == "CANCELLED"
    assert scheduler.list_task_states(run_id) == ["CANCELLED"]
    assert get_fleet_status(scheduler.workspace).problems == []


def test_run_local_cycle_cancelled_during_training(scheduler):
    with scheduler.start_stub("run") as process:
        run_filter = {"flow_runs": {"name": {"any_": ["embedded"]}}}
        (run,) = wait_until(lambda: scheduler.prefect.request("/flow_runs/filter", run_filter), TIMEOUT_S)
        scheduler.wait_for_training(run["id"])
        scheduler.prefect.set_state(run["id"], {"type": "CANCELLING"})
        scheduler.unblock_training()
        process.wait(TIMEOUT_S)
    assert scheduler.list_started_stages() == ["train"]
    assert process.returncode == 1
    assert scheduler.prefect.get_state(run["id"])["type"] == "CANCELLED"
    assert get_fleet_status(scheduler.workspace).problems == []


def test_cycle_killed_during_training(scheduler):
    run_id, process = scheduler.start_training()
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: any("crashed" in message for message in scheduler.webhook.messages), TIMEOUT_S)
    (problem,) = get_fleet_status(scheduler.workspace).problems
    assert "crashed" in problem
    assert scheduler.list_task_states(run_id) == ["CRASHED"]


def test_serve_deployments_restarted_during_training(scheduler):
    run_id, _ = scheduler.start_training()
    cancelling_id = scheduler.prefect.request(
        f"/deployments/{scheduler.prefect.get_deployment()['id']}/create_flow_run", {"state": {"type": "PENDING"}}
    )["id"]
    scheduler.runner.close()
    scheduler.prefect.set_state(cancelling_id, {"type": "CANCELLING"})
    scheduler.edit_schedule(schedule={"cron": "5 4 29 2 *"})
    scheduler.restart_runner()
    assert scheduler.prefect.get_state(run_id)["type"] == "CRASHED"
    assert scheduler.list_task_states(run_id) == ["CRASHED"]
    assert scheduler.prefect.get_state(cancelling_id)["type"] == "CANCELLED"
    (problem,) = get_fleet_status(scheduler.workspace).problems
    assert "crashed" in problem
    assert scheduler.list_crons() == [CRON]
    assert any("5 4 29 2 *" in message for message in scheduler.webhook.messages)


def test_serve_deployments_with_schedule_edited_in_prefect(scheduler):
    deployment = scheduler.prefect.get_deployment()
    scheduler.prefect.request(f"/deployments/{deployment['id']}/schedules", [{"schedule": {"cron": "7 6 29 2 *"}}])
    (alert,) = wait_until(lambda: scheduler.webhook.messages, TIMEOUT_S)
    assert "7 6 29 2 *" in alert
    assert scheduler.list_crons() == [CRON]
    assert "hoplite.toml" in deployment["description"]


@pytest.mark.parametrize("paused_object", ["deployment", "schedule"])
def test_get_fleet_status_with_schedule_paused_in_prefect(scheduler, paused_object):
    def set_paused_state(paused):
        if paused_object == "schedule":
            scheduler.edit_schedule(active=not paused)
        else:
            scheduler.prefect.request(
                f"/deployments/{scheduler.prefect.get_deployment()['id']}", {"paused": paused}, "PATCH"
            )

    assert get_fleet_status(scheduler.workspace).next_cycle_at.strftime("%m-%d") == "02-29"
    set_paused_state(True)
    wait_until(lambda: get_fleet_status(scheduler.workspace).next_cycle_at is None, TIMEOUT_S)
    # A new hoplite redeploys the flows, which must not resume the schedule.
    with scheduler.workspace.settings_file.open("a") as file:
        file.write(f'\n[hoplites.{paused_object}]\nsources = ["bars.npz"]\nthreats = [{{ eps = 0.1 }}]\n')
    wait_until(lambda: paused_object in str(scheduler.prefect.get_deployment()["parameter_openapi_schema"]), TIMEOUT_S)
    deployment = scheduler.prefect.get_deployment()
    assert deployment["paused"] == (paused_object == "deployment")
    assert deployment["schedules"][0]["active"] == (paused_object != "schedule")
    assert get_fleet_status(scheduler.workspace).schedule_state == "paused"
    set_paused_state(False)
    wait_until(lambda: get_fleet_status(scheduler.workspace).schedule_state == "active", TIMEOUT_S)
    assert scheduler.webhook.messages == []
