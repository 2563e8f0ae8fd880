"""The real scheduler (`serve`) or local flow (`run`) around a cycle of three stages that only create files.

The stage `train` blocks until the file `continue` exists in the workspace.
"""

import asyncio
import contextvars
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import MagicMock

from hoplite_core.lifecycle.status import record_cycle_problems
from hoplite_core.workspace.layout import Workspace

WORKSPACE = Workspace.from_environment()


def run_stub_cycle(cycle):
    from hoplite_flows.task_runner import TaskRunner

    pool = ThreadPoolExecutor(1)  # as in the real cycle, signals do not reach a stage's thread
    for stage in ("train", "package", "publish"):
        pool.submit(contextvars.copy_context().run, TaskRunner().run, f"bars: {stage}", run_stage, stage).result()
    pool.shutdown()
    record_cycle_problems(WORKSPACE, [])
    return MagicMock(errors=[])


def run_stage(stage):
    (WORKSPACE.root / f"{stage}.started").write_text(str(os.getpid()))
    while not (WORKSPACE.root / "continue").exists():
        time.sleep(0.1)


# These would import torch, Ray, DVC and MLflow. Each flow run's process executes this module again.
sys.modules |= {
    "hoplite_core.lifecycle.preflight": MagicMock(
        resolve_cycle_settings=lambda workspace, *_: workspace.read_settings()
    ),
    "hoplite_flows.cycle": MagicMock(run_cycle=run_stub_cycle, LAST_TASK_NAME="publish"),
    "hoplite_flows.cycle_context": MagicMock(),
    "hoplite_flows.results": MagicMock(create_cycle_id=lambda: f"cycle-{os.getpid()}", CycleResult=object),
    "hoplite_tasks.mlflow_backend.registry": MagicMock(RegistryUnavailableError=ConnectionError),
    "hoplite_tasks.ray_backend.cluster": MagicMock(connect_to_ray=lambda *_: nullcontext()),
    "hoplite_tasks.ray_backend.executor": MagicMock(),
}

if __name__ == "__main__" and sys.argv[1] == "serve":
    from hoplite_flows import deployments, scheduler

    deployments.POLL_INTERVAL_S = 0.5
    scheduler.POLL_INTERVAL_S = 0.5
    asyncio.run(scheduler.serve_deployments())
elif __name__ == "__main__":
    from hoplite_flows.local_run import run_flow

    run_flow(WORKSPACE, WORKSPACE.read_settings(), "embedded", from_scratch=False)
