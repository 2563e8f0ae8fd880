"""Fault injection in a cycle that would publish release 2.

After each fault, a consumer still gets a good release and no process is left. The next run then finishes without
repeating a stage, and the ledger, the bucket and the registry are consistent.
"""

import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from hoplite_core.workspace.layout import Workspace
from tests.drills import services
from tests.support.commands import list_surviving_processes, run_hoplite
from tests.support.cycles import (
    STRONG_THREAT,
    WEAK_THREAT,
    get_consistent_champion,
    pull_and_check_release,
    write_settings,
)
from tests.support.delivery import Provider
from tests.support.network import require_root_and_programs
from tests.support.paths import REPOSITORY_ROOT
from tests.support.plug_ins import install_plug_in
from tests.support.seaweed import isolate_from_aws, run_seaweed
from tests.support.servers import LENIENT_GATE
from tests.support.webhook import serve_webhook

WITH_NEW_THREAT = {"threats": [WEAK_THREAT, STRONG_THREAT]}
WITH_TIMED_TRAINING = WITH_NEW_THREAT | {"steps": None, "budget": "6s"}
# A part of the first progress message of each stage whose result is stored for resuming, in the order of the stages.
START_MESSAGES = {
    "probe": "probing release",
    "generate": "to generate examples",
    "train": "waiting for a worker",
    "export": "exporting",
    "evaluate": "test images\n",
}
RESUMABLE_STAGES = list(START_MESSAGES)
VALIDATION_MESSAGE = ": validation"
RESUME_MESSAGE = "resuming from the checkpoint"
KILL_ON_PROGRESS = [sys.executable, "-P", REPOSITORY_ROOT / "tests/support/kill_on_progress.py"]


@pytest.fixture(scope="module")
def released_workspace(tmp_path_factory):
    workspace = Workspace.from_path(tmp_path_factory.mktemp("released"))
    write_settings(workspace, bars={})
    assert run_hoplite("run", "--workspace", workspace.root).returncode == 0
    return workspace


class Drill:
    """A copy of a workspace that has release 1, and a subscribed consumer."""

    def __init__(self, released_workspace, directory, consumer_directory):
        self.workspace = Workspace.from_path(directory)
        self.variables = {}
        shutil.copytree(released_workspace.root, directory, symlinks=True, dirs_exist_ok=True)
        self.consumer_store = Provider(self.workspace).invite_consumer(consumer_directory, ["bars"])

    def run_cycle(self, **options):
        result = run_hoplite("run", "--json", "--workspace", self.workspace.root, **self.variables, **options)
        assert list_surviving_processes(result.processes) == []
        assert "Traceback" not in result.stderr
        return result

    def assert_recovery(self, completed_stages=()):
        """Run a cycle, assert that it publishes release 2 without repeating `completed_stages`, and return it."""
        result = self.run_cycle()
        assert result.returncode == 0, result.stderr
        assert result.json["hoplites"][0]["release"] == 2
        assert [stage for stage in completed_stages if START_MESSAGES[stage] in result.stderr] == []
        self.assert_second_release()
        return result

    def assert_second_release(self):
        assert pull_and_check_release(self.consumer_store) == 2
        assert get_consistent_champion(self.workspace) == 2
        assert run_hoplite("fleet", "--workspace", self.workspace.root).returncode == 0


@pytest.fixture
def drill(host, released_workspace, tmp_path):
    return Drill(released_workspace, tmp_path / "provider", tmp_path / "consumer")


@pytest.mark.parametrize(
    ("trigger", "completed_stage_count"),
    [
        ("ingesting", 0),
        (START_MESSAGES["probe"], 0),
        (START_MESSAGES["generate"], 1),
        (VALIDATION_MESSAGE, 2),
        ("exporting", 3),
        ("test images", 4),
        ("registering", 5),
        ("running the gate", 5),
        ("packaging", 5),
        ("publishing", 5),
    ],
)
def test_run_resumes_after_driver_is_killed(drill, trigger, completed_stage_count):
    is_training = trigger == VALIDATION_MESSAGE
    write_settings(drill.workspace, LENIENT_GATE, bars=WITH_TIMED_TRAINING if is_training else WITH_NEW_THREAT)
    options = {"stop": (signal.SIGKILL, trigger)} if is_training else {"program": [*KILL_ON_PROGRESS, trigger]}
    assert drill.run_cycle(**options).returncode == -signal.SIGKILL
    assert pull_and_check_release(drill.consumer_store) in ((1, 2) if trigger == "publishing" else (1,))
    result = drill.assert_recovery(RESUMABLE_STAGES[:completed_stage_count])
    assert (RESUME_MESSAGE in result.stderr) == is_training


def test_run_starts_new_run_after_driver_is_killed_while_pruning(drill):
    write_settings(drill.workspace, LENIENT_GATE, bars=WITH_NEW_THREAT)
    assert drill.run_cycle(program=[*KILL_ON_PROGRESS, "pruning"]).returncode == -signal.SIGKILL
    assert pull_and_check_release(drill.consumer_store) == 2
    result = drill.run_cycle()
    assert result.returncode == 0
    assert "training from release 2" in result.stderr
    drill.assert_second_release()


def test_run_resumes_training_after_worker_is_killed(drill):
    def kill_worker(partial_result):
        for process in partial_result.processes:
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::_train"):
                    process.kill()

    write_settings(drill.workspace, LENIENT_GATE, bars=WITH_TIMED_TRAINING)
    result = drill.run_cycle(stop=(kill_worker, VALIDATION_MESSAGE))
    assert result.returncode == 0
    assert RESUME_MESSAGE in result.stderr
    drill.assert_second_release()


@pytest.mark.parametrize("server_name", ["S3", "MLflow"])
def test_run_retries_during_one_minute_outage(host, drill, tmp_path, monkeypatch, server_name):
    require_root_and_programs("weed")
    isolate_from_aws(monkeypatch)
    with ExitStack() as server_stack, ThreadPoolExecutor(1) as thread_pool:
        if server_name == "S3":
            s3 = server_stack.enter_context(run_seaweed(tmp_path / "seaweed"))
            sections = {"bucket": {"url": s3.create_bucket().url}}
            drill.variables = s3.environment
            restarted_server = run_seaweed(tmp_path / "seaweed", previous=s3)
        else:
            arguments = (tmp_path / "mlflow", host.address, f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "artifacts")
            sections = {"mlflow": {"url": server_stack.enter_context(services.run_mlflow(*arguments))}}
            drill.variables = services.CREDENTIAL_VARIABLES
            restarted_server = services.run_mlflow(*arguments)
        for name, value in drill.variables.items():
            monkeypatch.setenv(name, value)
        # The first invitation names the directory bucket, which `fleet` would report once the bucket is on S3.
        Provider(drill.workspace).ledger.revoke_grants("consumer")
        write_settings(drill.workspace, sections | LENIENT_GATE, bars=WITH_NEW_THREAT)
        drill.consumer_store = Provider(drill.workspace).invite_consumer(tmp_path / "second consumer", ["bars"])
        assert pull_and_check_release(drill.consumer_store) == 1

        def simulate_outage():
            server_stack.close()
            time.sleep(60)
            assert drill.consumer_store.load_model("bars").manifest.release == 1
            server_stack.enter_context(restarted_server)

        outages = []
        result = drill.run_cycle(stop=(lambda _: outages.append(thread_pool.submit(simulate_outage)), "exporting"))
        outages[0].result()
        assert result.returncode == 0, result.stderr
        assert "waiting to retry" in result.stderr
        drill.assert_second_release()


@pytest.mark.parametrize(("trigger", "completed_stage_count"), [("training from", 2), ("test images", 4)])
def test_run_alerts_and_resumes_after_disk_fills(host, released_workspace, tmp_path, trigger, completed_stage_count):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "small", mount_point], check=True)
    try:
        drill = Drill(released_workspace, mount_point / "provider", tmp_path / "consumer")
        write_settings(drill.workspace, LENIENT_GATE, bars=WITH_TIMED_TRAINING)

        def fill_disk(_):
            with suppress(OSError), (mount_point / "filler").open("wb", buffering=0) as filler:
                while filler.write(bytes(2**20)):
                    pass

        with serve_webhook() as webhook:
            first_result = drill.run_cycle(stop=(fill_disk, trigger), HOPLITE_ALERT_URLS=webhook.url)
            second_result = drill.run_cycle(HOPLITE_ALERT_URLS=webhook.url)
        for result, alert in zip((first_result, second_result), webhook.messages[1:], strict=True):
            assert result.returncode == 1, result.stderr
            assert "space" in result.stderr
            assert "space" in alert
        assert pull_and_check_release(drill.consumer_store) == 1
        (mount_point / "filler").unlink()
        drill.assert_recovery(RESUMABLE_STAGES[:completed_stage_count])
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)


def test_run_retains_champion_when_training_diverges(drill, tmp_path):
    install_plug_in(tmp_path / "plug-ins", "defences")
    drill.variables = {"PYTHONPATH": str(tmp_path / "plug-ins")}
    write_settings(drill.workspace, LENIENT_GATE, bars=WITH_NEW_THREAT | {"defences": "adversarial-training+wreck"})
    with serve_webhook() as webhook:
        assert drill.run_cycle(HOPLITE_ALERT_URLS=webhook.url).returncode == 1
    assert "bars: Training diverged" in webhook.messages[-1]
    assert pull_and_check_release(drill.consumer_store) == 1
    assert get_consistent_champion(drill.workspace) == 1
    write_settings(drill.workspace, LENIENT_GATE, bars=WITH_NEW_THREAT)
    drill.assert_recovery(["probe"])


def test_run_rejects_concurrent_cycle(drill):
    write_settings(drill.workspace, LENIENT_GATE, bars=WITH_NEW_THREAT)
    with ThreadPoolExecutor() as thread_pool:
        futures = [thread_pool.submit(drill.run_cycle) for _ in range(2)]
    accepted, rejected = sorted((future.result() for future in futures), key=lambda result: result.returncode)
    assert accepted.returncode == 0
    assert rejected.returncode == 1
    assert "Another cycle is running" in rejected.stderr
    drill.assert_second_release()
