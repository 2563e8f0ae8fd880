"""Worker groups on a real Ray cluster."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hoplite_core.errors import HopliteError
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_tasks.ray_backend.worker_group import run_worker_group
from tests.support.progress import collect_progress


def test_run_worker_group_finishes_concurrent_groups_and_reraises_error(ray, monkeypatch):
    def sum_ranks(should_fail):
        total = torch.tensor(torch.distributed.get_rank() + 1)
        torch.distributed.all_reduce(total)
        report_progress(ProgressEvent(f"rank {torch.distributed.get_rank()}"))
        if should_fail:
            raise HopliteError("Expected.")
        return int(total), torch.distributed.get_backend()

    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "2")  # so that the queued group must retry
    with collect_progress() as events, ThreadPoolExecutor() as pool:
        succeeding = pool.submit(run_worker_group, 2, sum_ranks, False)
        failing = pool.submit(run_worker_group, 2, sum_ranks, True)
        assert succeeding.result() == (3, "gloo")
        with pytest.raises(HopliteError, match=r"^Expected\.$"):
            failing.result()
    assert {event.message for event in events} == {"rank 0"}
