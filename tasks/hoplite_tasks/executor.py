"""The interface through which stages run functions on workers. The module `ray_backend.executor` implements it."""

from collections.abc import Callable
from typing import Protocol

from hoplite_tasks.ray_backend.channel import CheckpointCallback
from hoplite_tasks.ray_backend.executor import Stage
from hoplite_tasks.ray_backend.resources import WorkerResources


class PendingResult[Result](Protocol):
    def result(self, *, retry: bool = True) -> Result:
        """Wait for the function's return value. If `retry` is set and the worker dies, resubmit the task once."""


class Executor(Protocol):
    def submit_task[Result](
        self,
        function: Callable[..., Result],
        *arguments: object,
        stage: Stage = "train",
        on_checkpoint: CheckpointCallback | None = None,
    ) -> PendingResult[Result]:
        """Start `function(*arguments)` on a worker with the resources of `stage`."""

    def get_worker_resources(self, worker_count: int = 1) -> WorkerResources:
        """Return the resources for each of `worker_count` workers. Raise `HopliteError` if the cluster is too small."""

    def get_max_concurrency(self) -> int:
        """Return how many hoplites may run at the same time."""
