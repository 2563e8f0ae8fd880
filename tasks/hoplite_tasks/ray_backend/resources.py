"""The resources of one Ray worker, and the timeout for scheduling it. Ray itself would wait indefinitely."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from hoplite_core.errors import HopliteError

type NodeResources = dict[str, float]  # as in `ray.nodes()`, with keys such as "CPU" and "GPU"
type _RequestKey = tuple[float, int]  # the GPUs of each worker, and the number of workers

_REPEAT_TIMEOUT_S = 30
_ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True)
class WorkerResources:
    """The CPUs and GPUs of one worker, and how many such workers the cluster can run at once."""

    capacity: int
    cpus: int
    gpus: float

    @classmethod
    def from_nodes(cls, nodes: Sequence[NodeResources], worker_count: int = 1) -> WorkerResources:
        """Allocate one GPU of `nodes` per worker or, without GPUs, the most CPUs that fit `worker_count` workers.

        Raises:
            HopliteError: The nodes cannot run `worker_count` workers at once.
        """
        gpu_nodes = _select_gpu_nodes(nodes)
        core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        if gpu_nodes:
            cpus_per_gpu = min(int(node.get("CPU", 0) // node["GPU"]) for node in gpu_nodes)
            candidates = [cls(capacity=sum(int(node["GPU"]) for node in gpu_nodes), cpus=cpus_per_gpu, gpus=1)]
        elif core_counts:
            candidates = [cls(capacity=len(core_counts), cpus=min(core_counts), gpus=0)]
            for cpus in range(min(core_counts), 0, -1):
                candidates.append(cls(capacity=sum(count // cpus for count in core_counts), cpus=cpus, gpus=0))
        else:  # the replacement of a failed node may be starting
            return cls(capacity=worker_count, cpus=1, gpus=0)
        for candidate in candidates:
            if candidate.capacity >= worker_count:
                return candidate
        raise HopliteError(
            f"workers={worker_count} requires one {'GPU' if gpu_nodes else 'CPU core'} for each worker, but Ray has "
            f"{candidates[-1].capacity}. Lower `workers` in hoplite.toml, or add nodes."
        )

    @classmethod
    def from_gpu_request(cls, nodes: Sequence[NodeResources], gpus: float, worker_count: int = 1) -> WorkerResources:
        """Allocate the fraction `gpus` of a GPU per worker, even if `nodes` has no GPU, so the cluster scales up."""
        gpu_nodes = _select_gpu_nodes(nodes)
        if not gpus:
            cpu_nodes = [node for node in nodes if node not in gpu_nodes and node.get("CPU", 0) >= 1]
            return cls.from_nodes(cpu_nodes or [{"CPU": node.get("CPU", 0)} for node in gpu_nodes], worker_count)
        if not gpu_nodes:
            return cls(capacity=1, cpus=1, gpus=gpus)
        whole_gpu = cls.from_nodes(gpu_nodes)
        return cls(capacity=whole_gpu.capacity * int(1 / gpus), cpus=int(whole_gpu.cpus * gpus), gpus=gpus)

    def count_schedulable_workers(self, nodes: Sequence[NodeResources]) -> int:
        """Return the maximum number of workers with `cpus` and `gpus` that fit on `nodes`, ignoring current load."""
        demands = [(resource, amount) for resource, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount]
        return sum(
            min(int(node.get(resource, 0) / amount + _ROUNDING_TOLERANCE) for resource, amount in demands)
            for node in nodes
        )


class _PendingRequest(NamedTuple):
    start_time: float
    was_feasible: bool  # whether an idle cluster could have run it at `start_time`


class SchedulingTimeout:
    """The timeout for pending resource requests.

    Time spent queued behind this process's own tasks is not counted. After one request has timed out, equal requests
    wait at most `_REPEAT_TIMEOUT_S`, unless the cluster has changed.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._running: list[WorkerResources] = []
        self._pending: dict[_RequestKey, _PendingRequest] = {}
        self._feasibility_at_timeout: dict[_RequestKey, bool] = {}

    @contextmanager
    def track_running_workers(self, resources: WorkerResources, worker_count: int = 1) -> Iterator[None]:
        """Record `resources` as in use during the block, and reset the timeout for `worker_count` such workers."""
        key = (resources.gpus, worker_count)
        self._pending.pop(key, None)
        self._feasibility_at_timeout.pop(key, None)
        self._running.append(resources)
        try:
            yield
        finally:
            self._running.remove(resources)

    def raise_if_expired(
        self, resources: WorkerResources, nodes: Sequence[NodeResources], worker_count: int = 1
    ) -> None:
        """Raise `HopliteError` if the request for `resources` is still pending after the timeout. Call periodically."""
        now = time.monotonic()
        key = (resources.gpus, worker_count)
        is_feasible = resources.count_schedulable_workers(nodes) >= worker_count
        start_time = now
        if self._feasibility_at_timeout.get(key) == is_feasible:
            start_time -= max(0, self._timeout_s - _REPEAT_TIMEOUT_S)
        request = self._pending.setdefault(key, _PendingRequest(start_time, is_feasible))
        if is_feasible and (self._running or not request.was_feasible):
            self._pending[key] = _PendingRequest(now, is_feasible)
        elif now - request.start_time >= self._timeout_s:
            self._pending.pop(key, None)
            self._feasibility_at_timeout[key] = is_feasible
            raise HopliteError(
                f"Timed out after {self._timeout_s:g} s (ray.patience) waiting for "
                f"{_describe_request(resources, worker_count)}. {_describe_shortage(resources, nodes, is_feasible)}"
            )


def sum_resource(nodes: Sequence[NodeResources], resource: str) -> float:
    """Return the total amount of `resource`, such as "CPU", on `nodes`."""
    return sum(node.get(resource, 0) for node in nodes)


def _select_gpu_nodes(nodes: Sequence[NodeResources]) -> list[NodeResources]:
    return [node for node in nodes if node.get("GPU", 0) >= 1]


def _describe_request(resources: WorkerResources, worker_count: int) -> str:
    demand = f"{resources.gpus:g} GPU" if resources.gpus else f"{resources.cpus} CPU"
    return f"a Ray worker with {demand}" if worker_count == 1 else f"{worker_count} Ray workers with {demand} each"


def _describe_shortage(resources: WorkerResources, nodes: Sequence[NodeResources], is_feasible: bool) -> str:
    if is_feasible:
        return "Other jobs hold the cluster's resources. Free resources, or raise ray.patience."
    setting = "ray.gpus" if resources.gpus else "ray.address"
    return (
        f"The cluster has {sum_resource(nodes, 'GPU'):g} GPU and {sum_resource(nodes, 'CPU'):g} CPU, and no suitable "
        f"node has joined. Add a node, check the autoscaler and quota, or change {setting} in hoplite.toml."
    )
