"""Division of a cluster among workers, and the scheduling timeout."""

from types import SimpleNamespace

import pytest

from hoplite_core.errors import HopliteError
from hoplite_tasks.ray_backend.resources import SchedulingTimeout, WorkerResources


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 8}], WorkerResources(1, cpus=8, gpus=0)),
        ([{"memory": 1}, {"CPU": 8}, {"CPU": 4}], WorkerResources(2, cpus=4, gpus=0)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 1}], WorkerResources(5, cpus=4, gpus=1)),
    ],
)
def test_from_nodes_allocates_gpu_or_whole_node_to_single_worker(nodes, expected):
    assert WorkerResources.from_nodes(nodes) == expected


@pytest.mark.parametrize(
    ("nodes", "worker_count", "expected"),
    [
        ([{"CPU": 8}], 3, WorkerResources(4, cpus=2, gpus=0)),
        ([{"CPU": 8}, {"CPU": 4}], 2, WorkerResources(2, cpus=4, gpus=0)),
        ([{"CPU": 8}, {"CPU": 4}], 3, WorkerResources(3, cpus=4, gpus=0)),
        ([{"CPU": 8}, {"CPU": 4}], 12, WorkerResources(12, cpus=1, gpus=0)),
        ([{"CPU": 16, "GPU": 4}], 2, WorkerResources(4, cpus=4, gpus=1)),
    ],
)
def test_from_nodes_allocates_largest_equal_resources_to_group(nodes, worker_count, expected):
    assert WorkerResources.from_nodes(nodes, worker_count) == expected


@pytest.mark.parametrize(
    ("node", "expected"), [({"CPU": 2}, "CPU core.* Ray has 2"), ({"CPU": 8, "GPU": 1}, "GPU.* Ray has 1")]
)
def test_from_nodes_rejects_more_workers_than_capacity(node, expected):
    with pytest.raises(HopliteError, match=f"workers=3 .*{expected}"):
        WorkerResources.from_nodes([node], 3)


@pytest.mark.parametrize(
    ("nodes", "gpus", "expected"),
    [
        ([{"memory": 1}], 1, WorkerResources(1, cpus=1, gpus=1)),
        ([{"CPU": 16, "GPU": 2}], 0.25, WorkerResources(8, cpus=2, gpus=0.25)),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 4}], 0, WorkerResources(1, cpus=4, gpus=0)),
        ([{"CPU": 16, "GPU": 2}], 0, WorkerResources(1, cpus=16, gpus=0)),
    ],
)
def test_from_gpu_request_allocates_requested_gpu_fraction(nodes, gpus, expected):
    assert WorkerResources.from_gpu_request(nodes, gpus) == expected


def test_scheduling_timeout_counts_only_time_without_capacity_or_behind_other_jobs(monkeypatch):
    timeout = SchedulingTimeout(timeout_s=900)
    resources = WorkerResources(1, cpus=4, gpus=1)
    gpu_cluster = [{"CPU": 4, "GPU": 1}]
    cpu_cluster = [{"CPU": 4}]

    def check_timeout_at(now, nodes):
        monkeypatch.setattr("hoplite_tasks.ray_backend.resources.time", SimpleNamespace(monotonic=lambda: now))
        timeout.raise_if_expired(resources, nodes)

    with timeout.track_running_workers(resources):
        check_timeout_at(0, gpu_cluster)
        check_timeout_at(5000, gpu_cluster)
    check_timeout_at(5899, gpu_cluster)
    with pytest.raises(HopliteError, match=r"900 s .* Other jobs"):
        check_timeout_at(5900, gpu_cluster)

    # The same request times out sooner the second time.
    check_timeout_at(7000, gpu_cluster)
    check_timeout_at(7029, gpu_cluster)
    with pytest.raises(HopliteError, match="Other jobs"):
        check_timeout_at(7030, gpu_cluster)

    # A change to the cluster restores the full timeout.
    check_timeout_at(8000, cpu_cluster)
    check_timeout_at(8899, cpu_cluster)
    with pytest.raises(HopliteError, match="0 GPU and 4 CPU"):
        check_timeout_at(8900, cpu_cluster)
    check_timeout_at(9000, gpu_cluster)
    check_timeout_at(9899, gpu_cluster)
