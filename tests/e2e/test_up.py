"""`hoplite up` from end to end, under strace, in a network namespace that has only loopback."""

import json
import re
import signal
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import urllib3

from hoplite_core.workspace.layout import Workspace
from tests.support.commands import PROVIDER_BIN_DIRECTORY, CommandResult, run_hoplite, wait_until
from tests.support.cycles import STRONG_THREAT, WEAK_THREAT, get_consistent_champion, write_settings
from tests.support.network import create_isolated_host, create_linked_hosts, require_root_and_programs
from tests.support.plug_ins import install_plug_in
from tests.support.servers import LENIENT_GATE, PrefectApi, run_up_command
from tests.support.webhook import serve_webhook

TIME_ZONE = "Asia/Kathmandu"
# Neither schedule is due during the test. tests/drills waits for a real cron time.
INITIAL_CRON = "0 0 29 2 *"
DUE_TIME = (datetime.now(ZoneInfo(TIME_ZONE)) + timedelta(hours=6)).replace(second=0, microsecond=0)
UPDATED_CRON = f"{DUE_TIME.minute} {DUE_TIME.hour} * * *"
PROTECTED_ENDPOINTS = ("4200/api/admin/version", "5000/")


@dataclass(frozen=True)
class ScheduledCycle:
    """Prefect's records of a scheduled cycle."""

    run: dict  # as it was before it started
    final_state: dict
    task_names: list[str]
    artifacts: list[dict]
    concurrent_run_state: dict  # the final state of a manual run that was started during it


@dataclass(frozen=True)
class HttpResults:
    """Responses of the running servers."""

    metrics: str
    champion_version: dict
    anonymous_statuses: list[int]  # of `PROTECTED_ENDPOINTS`
    forbidden_statuses: dict[str, int]  # by the reason for which the request must be rejected


@dataclass(frozen=True)
class Scenario:
    """The results of one `hoplite run` and the `hoplite up` session after it."""

    directory: Path
    workspace: Workspace
    first_run: CommandResult
    startup: dict
    second_up: CommandResult
    cycle: ScheduledCycle
    deployment: dict
    heartbeat_state: dict
    http: HttpResults
    doctor: CommandResult
    alerts: list[str]


def build_strace_command(trace_path):
    return ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-s", "0", "-o", trace_path]


def send_request(url, method="GET", login=None, **headers):
    headers |= urllib3.make_headers(basic_auth=login)
    body = {} if method == "POST" else None
    return urllib3.request(method, url, headers=headers, retries=False, timeout=60, json=body)


def wait_for_scheduled_run(prefect):
    query = {"flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}, "sort": "EXPECTED_START_TIME_ASC"}
    return wait_until(lambda: prefect.request("/flow_runs/filter", query))[0]


def run_scheduled_cycle(prefect, run):
    """Reschedule `run` to start now, start a concurrent manual run, and wait for both runs to finish."""
    due_state = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
    prefect.set_state(run["id"], due_state, force=True)
    wait_until(lambda: prefect.list_run_items("task_runs", run["id"]))
    concurrent_run_state = prefect.wait_for_final_state(prefect.start_run())
    final_state = prefect.wait_for_final_state(run["id"])
    return ScheduledCycle(
        run=run,
        final_state=final_state,
        task_names=[task["name"] for task in prefect.list_run_items("task_runs", run["id"])],
        artifacts=prefect.list_run_items("artifacts", run["id"]),
        concurrent_run_state=concurrent_run_state,
    )


def query_servers(services):
    login = services.login
    metrics_url = services.startup["metrics"]
    mlflow_url = services.startup["mlflow"]
    champion_url = f"{mlflow_url}/api/2.0/mlflow/registered-models/alias?name=bars&alias=champion"
    forbidden_responses = {
        "DNS rebinding": send_request(metrics_url, Host="rebound.example"),
        "cross-origin": send_request(metrics_url, Origin="http://other.example"),
        "forwarded": send_request(metrics_url, Forwarded="for=192.0.2.7"),
        "outbound fetch": send_request(f"{services.startup['prefect']}/api/collections/views/demo-flows", login=login),
        "registry write": send_request(f"{mlflow_url}/api/2.0/mlflow/experiments/create", "POST", login),
        "assistant": send_request(f"{mlflow_url}/ajax-api/3.0/mlflow/assistant/config", login=login),
    }
    return HttpResults(
        metrics=send_request(metrics_url).data.decode(),
        champion_version=send_request(champion_url, login=login).json()["model_version"],
        anonymous_statuses=[send_request(f"http://127.0.0.1:{endpoint}").status for endpoint in PROTECTED_ENDPOINTS],
        forbidden_statuses={reason: response.status for reason, response in forbidden_responses.items()},
    )


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    require_root_and_programs("strace")
    directory = tmp_path_factory.mktemp("provider")
    workspace = Workspace.from_path(directory / "é workspace")
    plugin_directory = directory / "plug-ins"
    plugin_directory.mkdir()
    variables = {"PYTHONPATH": str(plugin_directory)}
    with create_isolated_host() as host, host.enter_namespace(), serve_webhook() as webhook:
        schedule = {"cron": INITIAL_CRON, "heartbeat": INITIAL_CRON, "timezone": TIME_ZONE}
        sections = {"alerts": {"urls": [webhook.url]}, "schedule": schedule, **LENIENT_GATE}
        write_settings(workspace, sections, bars={})
        program = [*build_strace_command(directory / "run.trace"), PROVIDER_BIN_DIRECTORY / "hoplite"]
        first_run = run_hoplite("run", "--json", "--workspace", workspace.root, program=program)

        with run_up_command(workspace, wrapper=build_strace_command(directory / "up.trace"), **variables) as services:
            prefect = PrefectApi(services.startup["prefect"], services.login)
            second_up = run_hoplite("up", "--workspace", workspace.root)

            # A new plug-in, threat, hoplite and schedule all take effect without a restart.
            install_plug_in(plugin_directory)
            schedule["cron"] = UPDATED_CRON
            write_settings(
                workspace, sections, bars={"threats": [WEAK_THREAT, STRONG_THREAT]}, broken={"sources": ["missing.npz"]}
            )
            services.find_process("mlflow_backend.ui").kill()
            services.find_process("raylet/raylet").terminate()
            scheduled_run = wait_for_scheduled_run(prefect)
            wait_until(lambda: len(webhook.messages) == 2 and (workspace.scratch_directory / "ray.json").exists())

            cycle = run_scheduled_cycle(prefect, scheduled_run)
            deployment = prefect.get_deployment()
            heartbeat_state = prefect.wait_for_final_state(prefect.start_run("hoplite-heartbeat"))
            http = query_servers(services)
            doctor = run_hoplite("doctor", "--json", "--workspace", workspace.root, **variables)
    return Scenario(
        directory=directory,
        workspace=workspace,
        first_run=first_run,
        startup=services.startup,
        second_up=second_up,
        cycle=cycle,
        deployment=deployment,
        heartbeat_state=heartbeat_state,
        http=http,
        doctor=doctor,
        alerts=webhook.messages,
    )


@pytest.mark.parametrize("trace_name", ["run.trace", "up.trace"])
def test_run_and_up_use_only_loopback(scenario, trace_name):
    calls = [line for line in (scenario.directory / trace_name).read_text().splitlines() if "sa_family=AF_INET" in line]
    addresses = {re.search(r'"([0-9a-f.:]+)"', call[call.index("AF_INET") :])[1] for call in calls}
    assert scenario.first_run.returncode == 0
    assert any("bind(" in call for call in calls)
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("htons(53)" in call for call in calls)


def test_up_applies_changed_cron_setting(scenario):
    (schedule,) = scenario.deployment["schedules"]
    assert schedule["active"]
    assert schedule["schedule"]["cron"] == UPDATED_CRON
    assert schedule["schedule"]["timezone"] == TIME_ZONE
    assert scenario.cycle.run["auto_scheduled"]
    assert datetime.fromisoformat(scenario.cycle.run["expected_start_time"]) == DUE_TIME
    assert scenario.startup["next_cycle"].endswith("-02-29T00:00:00+05:45")


def test_up_without_password_variable_rejects_anonymous_requests(scenario):
    assert scenario.http.anonymous_statuses == [401, 401]


def test_scheduled_cycle_records_tasks_and_artifacts(scenario):
    cycle = scenario.cycle
    expected_tasks = {f"bars: {stage}" for stage in ("probe", "generate", "train", "evaluate", "gate", "publish")}
    assert expected_tasks < set(cycle.task_names)
    assert cycle.final_state["type"] == "FAILED"
    assert re.match(r"broken: .*missing\.npz", cycle.final_state["message"])
    table, links = sorted(cycle.artifacts, key=lambda artifact: artifact["key"])
    assert re.fullmatch(r"- \[bars: published release 2\]\(http://\S+/artifacts/report.html\)", links["data"])
    results = [(row["Hoplite"], row["Result"]) for row in json.loads(table["data"])]
    assert results == [("bars", "published release 2"), ("broken", "failed")]
    assert get_consistent_champion(scenario.workspace) == 2


def test_deployment_form_has_types_and_hoplite_choices(scenario):
    fields = scenario.deployment["parameter_openapi_schema"]["properties"]
    field_types = {name: schema["type"] for name, schema in fields.items()}
    assert field_types == {"hoplites": "array", "budget": "string", "from_scratch": "boolean"}
    assert fields["hoplites"]["items"]["enum"] == ["bars", "broken"]


def test_manual_run_during_cycle_is_cancelled(scenario):
    assert scenario.cycle.concurrent_run_state["type"] == "CANCELLED"
    assert scenario.cycle.concurrent_run_state["message"].startswith("Another cycle is running")


def test_up_fails_if_already_running(scenario):
    assert scenario.second_up.returncode == 1
    assert "already running" in scenario.second_up.stderr


def test_scheduled_cycle_probes_champion_with_new_threat_and_attack(scenario):
    probe_alert, failure_alert = (alert for alert in scenario.alerts if alert.startswith("Hoplite: cycle"))
    assert re.search(
        r"bars: release 1: the new threat Linf 0\.06 succeeds on [1-9].*the new attack glare succeeds on 0 of",
        probe_alert,
    )
    assert re.search(r"broken: .*missing\.npz", failure_alert)
    assert "New threats: Linf 0.06.\nNew attacks: glare.\n" in scenario.http.champion_version["description"]
    batches = run_hoplite("examples", "list", "bars", "--json", "--workspace", scenario.workspace.root).json["batches"]
    assert {(batch["threat"], batch["attack"]) for batch in batches} == {("Linf 0.06", "pgd"), ("Linf 0.06", "glare")}


def test_up_restarts_exited_servers_and_alerts(scenario):
    titles = {alert.partition("\n")[0] for alert in scenario.alerts[:2]}
    assert titles == {f"Hoplite: {name} exited and is being restarted" for name in ("MLflow", "Ray")}


def test_heartbeat_alerts_on_fleet_problems(scenario):
    assert scenario.heartbeat_state["type"] == "COMPLETED"
    assert scenario.alerts[-1].startswith("Hoplite: the fleet needs attention\n")


def test_up_serves_metrics(scenario):
    expected = {'hoplite_release{hoplite="bars"} 2.0', 'hoplite_failed{hoplite="broken"} 1.0', "hoplite_problems 1.0"}
    assert expected <= set(scenario.http.metrics.splitlines())


def test_up_rejects_cross_site_requests_and_disabled_routes(scenario):
    statuses = scenario.http.forbidden_statuses
    assert statuses == dict.fromkeys(statuses, 403)


def test_doctor_finds_running_servers_and_missing_source(scenario):
    checks = {check["subject"]: check for check in scenario.doctor.json["checks"]}
    assert scenario.doctor.returncode == 1
    assert [subject for subject, check in checks.items() if not check["ok"]] == ["Hoplite broken"]
    assert checks["Prefect"]["detail"].endswith("at http://127.0.0.1:4200/api")
    assert checks["Ports"]["detail"] == "`hoplite up` is running"
    assert "1 node with" in checks["Ray"]["detail"]


def test_up_on_public_host_requires_password_and_leaves_no_process_after_sigkill(tmp_path):
    workspace = Workspace.from_path(tmp_path)
    password = "correct horse battery"
    write_settings(workspace, bars={})
    with create_linked_hosts(2) as (server_host, client_host), server_host.enter_namespace():
        result = run_hoplite("up", "--host", "0.0.0.0", "--workspace", tmp_path)
        assert result.returncode == 1
        assert "HOPLITE_PASSWORD" in result.stderr
        with (
            run_up_command(workspace, "--host", "0.0.0.0", stop_signal=signal.SIGKILL, HOPLITE_PASSWORD=password),
            client_host.enter_namespace(),
        ):
            for endpoint in (*PROTECTED_ENDPOINTS, "9464/metrics"):
                url = f"http://{server_host.address}:{endpoint}"
                assert send_request(url).status == 401
                assert send_request(url, login="hoplite:wrong").status == 401
                assert send_request(url, login=f"hoplite:{password}").status == 200
