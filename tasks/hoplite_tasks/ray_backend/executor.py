"""Execution of a function as a Ray task, with the resources that are configured for its stage.

Ray reads its environment variables at import time, so this package imports it only inside functions.
"""

import logging
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, Literal, cast

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.workspace.settings import RaySettings
from hoplite_tasks.ray_backend.channel import CheckpointCallback, RemoteCall, Started, WorkerMessage, receive_messages
from hoplite_tasks.ray_backend.resources import NodeResources, SchedulingTimeout, WorkerResources

Stage = Literal["generate", "train", "evaluate"]

_MIN_AUTOSCALING_CONCURRENCY = 4
_WARM_UP_MODULES = ("hoplite_tasks.stages.train", "torch._dynamo")

logger = logging.getLogger(__name__)

# A process has one connection to Ray, so the state of that connection is global too.
_settings = RaySettings()
_scheduling_timeout = SchedulingTimeout(_settings.scheduling_timeout_s)


class WorkerDiedError(HopliteError):
    """A Ray worker or its node died. Callers retry once before this reaches the user."""

    def __init__(self) -> None:
        super().__init__(
            "A Ray worker died twice, most likely by running out of memory. See the log, and try a smaller `size`."
        )


def apply_settings(settings: RaySettings) -> None:
    """Apply `settings` to all later tasks of this process."""
    global _settings, _scheduling_timeout
    _settings = settings
    _scheduling_timeout = SchedulingTimeout(settings.scheduling_timeout_s)


def get_scheduling_timeout() -> SchedulingTimeout:
    """Return the `SchedulingTimeout` shared by all tasks and worker groups of this process."""
    return _scheduling_timeout


def get_worker_resources(worker_count: int = 1, stage: Stage = "train") -> WorkerResources:
    """Return the resources for each of `worker_count` workers of `stage`.

    Raises:
        HopliteError: Even the idle cluster could not run that many workers, and it is not expected to scale up.
    """
    gpus = getattr(_settings.gpus, stage)
    if gpus is None:
        return WorkerResources.from_nodes(list_node_resources(), worker_count)
    return WorkerResources.from_gpu_request(list_node_resources(), gpus, worker_count)


def get_max_concurrency() -> int:
    """Return how many hoplites may run concurrently."""
    if _settings.parallel:
        return _settings.parallel
    capacity = get_worker_resources().capacity
    if _settings.address and _settings.gpus.train:  # an autoscaler adds nodes only for requests beyond the capacity
        return max(capacity, _MIN_AUTOSCALING_CONCURRENCY)
    return capacity


def list_alive_nodes() -> list[dict[str, Any]]:
    """List the entries of `ray.nodes()` that are alive."""
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def list_node_resources() -> list[NodeResources]:
    """List the total resources of each live node."""
    return [node["Resources"] for node in list_alive_nodes()]


def is_single_machine() -> bool:
    """Return whether all live nodes have the same address."""
    return len({node["NodeManagerAddress"] for node in list_alive_nodes()}) == 1


def get_local_node_selector() -> dict[str, str]:
    """Return a label selector that pins a task or an actor to this process's node."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def retry_on_worker_death[Result](
    attempt: Callable[[], Result], before_retry: Callable[[], None] | None = None
) -> Result:
    """Call `attempt`. On `WorkerDiedError`, call `before_retry` and retry `attempt` once."""
    try:
        return attempt()
    except WorkerDiedError:
        logger.warning("A Ray worker died. Retrying once.", exc_info=True)
    if before_retry:
        before_retry()
    return attempt()


def submit_task[Result](
    function: Callable[..., Result],
    *arguments: object,
    stage: Stage = "train",
    on_checkpoint: CheckpointCallback | None = None,
) -> RemoteTask[Result]:
    """Start `function(*arguments)` on a worker.

    Arguments and results travel through Ray's object store, so workers need no access to the workspace.

    Args:
        function: The function to call. Its progress events are reported again on the driver.
        arguments: The positional arguments of `function`.
        stage: The key of `ray.gpus` that sets the worker's resources.
        on_checkpoint: If set, `function` gets a keyword argument of this name, whose calls arrive here on the driver.
    """
    return RemoteTask(
        RemoteCall(function, arguments, sends_checkpoints=on_checkpoint is not None), stage, on_checkpoint
    )


class RemoteTask[Result]:
    """A Ray task that has been submitted."""

    def __init__(self, call: RemoteCall, stage: Stage, on_checkpoint: CheckpointCallback | None) -> None:
        self._call = call
        self._stage = stage
        self._on_checkpoint = on_checkpoint
        self._submit_task()

    def result(self, *, retry: bool = True) -> Result:
        """Wait for the task to finish, and return the function's result or re-raise the function's exception.

        Args:
            retry: Whether to submit the task once more if its worker dies.

        Raises:
            WorkerDiedError: The worker died, and so did its replacement if `retry` is set.
            HopliteError: No worker was available within `ray.patience`, or the worker has another environment.
        """
        if retry:
            return retry_on_worker_death(self._wait_for_result, before_retry=self._submit_task)
        return self._wait_for_result()

    def _submit_task(self) -> None:
        import ray

        self._resources = get_worker_resources(stage=self._stage)
        may_change_gpu = self._resources.gpus > 0 and (self._resources.capacity > 1 or _settings.address is not None)
        task = ray.remote(
            num_cpus=self._resources.cpus,
            num_gpus=self._resources.gpus,
            max_calls=1 if may_change_gpu else 0,  # a process that has used one GPU cannot move to another
            max_retries=0,  # Ray's retry expects the same messages again, and progress events differ between attempts
        )(_stream_messages).options(name=self._call.function.__name__)
        self._stream: Any = task.remote(EnvironmentFingerprint.collect(), self._call, self._resources.cpus)

    def _wait_for_result(self) -> Result:
        import ray

        try:
            self._wait_until_started()
            with _scheduling_timeout.track_running_workers(self._resources):
                returned = receive_messages(map(ray.get, self._stream), self._on_checkpoint)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except (
            ray.exceptions.WorkerCrashedError,
            ray.exceptions.NodeDiedError,
            ray.exceptions.OutOfMemoryError,
            ray.exceptions.ObjectLostError,  # a large message is lost with its node
        ) as error:
            raise WorkerDiedError from error
        assert returned is not None
        return cast(Result, returned.value)

    def _wait_until_started(self) -> None:
        import ray

        try:
            while not ray.wait([self._stream], timeout=1)[0]:
                _scheduling_timeout.raise_if_expired(self._resources, list_node_resources())
            ray.get(next(self._stream))
        except ray.exceptions.RayTaskError as error:
            raise convert_startup_error(error) from error
        except HopliteError:
            ray.cancel(self._stream)
            raise


def convert_startup_error(error: Any) -> HopliteError:
    """Convert `error`, a `RayTaskError` raised before the task's function started, to a `HopliteError`."""
    if isinstance(error.cause, HopliteError):
        return error.cause
    cause = str(error).strip().splitlines()[-1]
    return HopliteError(
        f"A Ray worker cannot load Hoplite ({cause}). Install {EnvironmentFingerprint.collect()} on every node."
    )


def warm_up_workers(hoplite_count: int) -> None:
    """Start importing `_WARM_UP_MODULES` on up to `hoplite_count` local workers, while the other services start."""
    if _settings.address is None:
        for _ in range(min(hoplite_count, get_worker_resources().capacity)):
            submit_task(_import_training_modules)


def _import_training_modules() -> None:
    for module in _WARM_UP_MODULES:
        import_module(module)


def _stream_messages(
    driver_environment: EnvironmentFingerprint, call: RemoteCall, cpu_count: int
) -> Iterator[WorkerMessage]:
    """Run `call` in a thread and yield each `WorkerMessage`, since a Ray task can stream only as a generator."""
    EnvironmentFingerprint.collect().check_matches(driver_environment)
    yield Started()
    import torch

    messages: queue.SimpleQueue[WorkerMessage | None] = queue.SimpleQueue()

    def run_call() -> None:
        torch.set_num_threads(max(1, cpu_count))
        call.run(messages.put)

    with ThreadPoolExecutor(1) as thread_pool:
        future = thread_pool.submit(run_call)
        future.add_done_callback(lambda _: messages.put(None))
        while (message := messages.get()) is not None:
            yield message
    future.result()
