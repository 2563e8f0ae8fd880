"""Tasks and worker groups on a real local Ray cluster."""

import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import psutil
import pytest

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.utils.progress import ProgressEvent, report_progress, scope_progress
from hoplite_core.workspace.settings import RaySettings, Settings
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.ray_backend.cluster import check_cluster_nodes
from hoplite_tasks.ray_backend.worker_group import run_worker_group
from tests.support.progress import collect_progress


@pytest.fixture
def configure_ray(ray):
    """A function that applies [ray] settings until the end of the test."""
    yield lambda **settings: executor.apply_settings(RaySettings.model_validate(settings))
    executor.apply_settings(RaySettings())


def test_submit_task_runs_with_real_home_and_all_cores(ray):
    def inspect_worker():
        import torch

        return os.getpid(), Path.home(), torch.get_num_threads()

    pid, home, thread_count = executor.submit_task(inspect_worker).result()
    assert pid != os.getpid()
    assert home == Path.home()
    assert thread_count == executor.get_worker_resources().cpus


def test_submit_task_forwards_progress_and_checkpoints_in_order(ray):
    def train_model(epoch_count, on_checkpoint):
        for epoch in range(1, epoch_count + 1):
            report_progress(ProgressEvent("training", epoch / epoch_count))
            on_checkpoint(bytes([epoch]))

    with collect_progress() as messages, scope_progress("signs"):
        executor.submit_task(train_model, 2, on_checkpoint=messages.append).result()
    assert messages == [
        ProgressEvent("training", 0.5, "signs"),
        b"\x01",
        ProgressEvent("training", 1, "signs"),
        b"\x02",
    ]


def test_connect_to_ray_disables_metadata_probe(ray):
    descendants = psutil.Process().children(recursive=True)
    (dashboard,) = (process for process in descendants if "dashboard.py" in " ".join(process.cmdline()))
    assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}\n"


def test_submit_task_raises_worker_error_unwrapped(ray):
    def raise_error():
        raise HopliteError("Invalid input.")

    with pytest.raises(HopliteError, match=r"^Invalid input\.$"):
        executor.submit_task(raise_error).result()


def test_submit_task_retries_once_after_worker_death(ray, tmp_path):
    def crash_worker(crash_count):
        with (tmp_path / str(crash_count)).open("a") as crash_log:
            if crash_log.tell() == crash_count:
                return "succeeded"
            crash_log.write("x")
        for _ in range(3):
            report_progress(ProgressEvent("an event that the next attempt will not repeat"))
        time.sleep(0.2)
        os._exit(1)

    assert executor.submit_task(crash_worker, 1).result() == "succeeded"
    with pytest.raises(executor.WorkerDiedError):
        executor.submit_task(crash_worker, 2).result()


def test_submit_task_times_out_without_gpu_and_other_stages_continue(configure_ray):
    configure_ray(gpus={"evaluate": 0.5}, patience="2s")
    for _ in range(2):
        with pytest.raises(HopliteError, match=r"with 0\.5 GPU\. The cluster has 0 GPU .* autoscaler"):
            executor.submit_task(lambda: 1, stage="evaluate").result()
        assert executor.submit_task(lambda: 1, stage="generate").result() == 1


def test_run_worker_group_times_out_without_gpus(configure_ray, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "2")
    configure_ray(gpus={"train": 1}, patience="1s")
    with pytest.raises(HopliteError, match=r"2 Ray workers with 1 GPU each\. The cluster has 0 GPU"):
        run_worker_group(2, lambda: 1)


@pytest.mark.parametrize(
    "change", [{"hoplite_version": "0.0.9"}, {"source_hash": "0badc0de"}, {"plugins": ("glare 1.0",)}]
)
def test_submit_task_and_check_cluster_nodes_reject_other_environment(ray, monkeypatch, change):
    assert check_cluster_nodes(Settings()).endswith("the driver's environment")
    driver_environment = replace(EnvironmentFingerprint.collect(), **change)
    monkeypatch.setattr(EnvironmentFingerprint, "collect", lambda: driver_environment)
    expected = re.escape(f"the driver has {driver_environment}")
    with pytest.raises(HopliteError, match=expected):
        executor.submit_task(lambda: 1).result()
    with pytest.raises(HopliteError, match=expected):
        check_cluster_nodes(Settings())


def test_submit_task_with_module_missing_on_worker(ray, monkeypatch):
    module = ModuleType("only_on_the_driver")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def do_nothing(): pass", vars(module))
    with pytest.raises(HopliteError, match=r"cannot load Hoplite .*only_on_the_driver.* on every node"):
        executor.submit_task(module.do_nothing).result()
