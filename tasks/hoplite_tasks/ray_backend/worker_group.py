"""Execution of a function on a group of Ray Train workers that form torch's default process group."""

import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from torch import distributed
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.utils import environment, processes
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.ray_backend.channel import CheckpointCallback, RemoteCall, Started, WorkerMessage, receive_messages
from hoplite_tasks.ray_backend.executor import WorkerDiedError


def run_worker_group[Result](
    worker_count: int,
    function: Callable[..., Result],
    *arguments: object,
    on_checkpoint: CheckpointCallback | None = None,
) -> Result:
    """Call `function(*arguments)` on every worker, and return the result of rank 0.

    The progress events and checkpoints of rank 0 arrive as for `executor.submit_task`. They travel through a
    queue actor, because Ray Train's own checkpoints need a file system that every node shares.

    Raises:
        WorkerDiedError: A worker died. The caller retries, since it has the newest checkpoint.
        HopliteError: The group was not scheduled within `ray.patience`, or `function` raised this error.
    """
    from ray.util.queue import Queue

    messages = Queue(actor_options={"num_cpus": 0, "label_selector": executor.get_local_node_selector()})
    call = RemoteCall(function, arguments, sends_checkpoints=on_checkpoint is not None)
    train_loop = partial(_run_worker, EnvironmentFingerprint.collect(), messages, call)
    returned = None
    with ThreadPoolExecutor(1) as thread_pool, ExitStack() as stack:
        stack.callback(messages.shutdown, force=True)  # this also stops a group whose driver has stopped reading
        trainer_future = thread_pool.submit(_run_trainer, worker_count, train_loop)
        trainer_future.add_done_callback(lambda _: messages.put(None) if messages.actor else None)
        if isinstance(messages.get(), Started):
            resources = executor.get_worker_resources(worker_count)
            with executor.get_scheduling_timeout().track_running_workers(resources, worker_count):
                returned = receive_messages(iter(messages.get, None), on_checkpoint)
                wait([trainer_future])  # the group holds its resources until it has shut down
    if returned is None:
        trainer_future.result()  # raises the cause
    assert returned is not None
    return cast(Result, returned.value)


def _run_trainer(worker_count: int, train_loop: Callable[..., None]) -> None:
    """Run `train_loop` on a worker group, and repeat the resource request until the scheduling timeout.

    Groups cannot deadlock: each is gang-scheduled, and Ray Train's own actors reserve no resources.
    """
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer  # TorchTrainer listens on every interface
    from ray.train.v2.api.exceptions import TrainingFailedError

    no_retries = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    while True:
        resources = executor.get_worker_resources(worker_count)
        # If the current nodes cannot run the group, it will include nodes that join later.
        is_feasible = resources.count_schedulable_workers(executor.list_node_resources()) >= worker_count
        is_local = is_feasible and executor.is_single_machine()
        with processes.create_temporary_directory("ray-train") as directory:
            trainer = DataParallelTrainer(
                lambda config: train_loop(**config),
                train_loop_config={"cpu_count": resources.cpus, "shared_directory": directory if is_local else None},
                scaling_config=ScalingConfig(
                    num_workers=worker_count,
                    use_gpu=resources.gpus > 0,
                    resources_per_worker={"CPU": resources.cpus, "GPU": resources.gpus},
                ),
                run_config=RunConfig("hoplite", str(directory), failure_config=no_retries),  # type: ignore[arg-type]
            )
            try:
                trainer.fit()
                return
            except TrainingFailedError as error:
                if cause := convert_training_failure(error, worker_count):
                    raise cause from error
        executor.get_scheduling_timeout().raise_if_expired(resources, executor.list_node_resources(), worker_count)


def convert_training_failure(error: Exception, worker_count: int) -> HopliteError | None:
    """Convert `error`, a `TrainingFailedError`, to a `HopliteError`. Return None for a group startup timeout.

    Uses a private API of Ray: the exception types of the Ray Train controller.
    """
    from ray.train.v2._internal.exceptions import InsufficientClusterResourcesError, WorkerGroupStartupTimeoutError

    controller_failure = getattr(error, "controller_failure", None)
    if isinstance(controller_failure, WorkerGroupStartupTimeoutError):
        return None
    if isinstance(controller_failure, InsufficientClusterResourcesError):
        return HopliteError(
            f"The cluster cannot scale to workers={worker_count}. {controller_failure} "
            "Lower `workers`, or raise the cluster's maximum size."
        )
    # When one worker dies the others fail with their own errors, and any of them may be reported first.
    for failure in getattr(error, "worker_failures", {}).values():
        if isinstance(failure, HopliteError):
            return failure
    return WorkerDiedError()


def _run_worker(
    driver_environment: EnvironmentFingerprint,
    messages: Any,
    call: RemoteCall,
    cpu_count: int,
    shared_directory: Path | None,
) -> None:
    """Join the process group and run `call`. `shared_directory` is set only if all workers are on one machine."""
    from ray.train import get_context

    rank = get_context().get_world_rank()
    world_size = get_context().get_world_size()

    def send_message(message: WorkerMessage) -> None:
        if rank == 0:
            messages.put(message)

    EnvironmentFingerprint.collect().check_matches(driver_environment)
    send_message(Started())
    torch.set_num_threads(max(1, cpu_count))
    if world_size > 1:
        if shared_directory:
            store = _create_file_store(shared_directory / "rendezvous", world_size)
        else:
            store = _create_tcp_store(rank, world_size)
        backend = "nccl" if torch.cuda.is_available() else "gloo"  # Ray exposes only the worker's own GPU
        distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    call.run(send_message)
    if world_size > 1:
        distributed.destroy_process_group()


def _create_file_store(path: Path, world_size: int) -> Store:
    os.environ.update(_get_interface_variables("127.0.0.1"))
    return FileStore(str(path), world_size)


def _create_tcp_store(rank: int, world_size: int) -> Store:
    """Create a rendezvous store that rank 0 serves only on the address that Ray uses for its node."""
    from ray.train.collective import broadcast_from_rank_zero
    from ray.util import get_node_ip_address

    address = get_node_ip_address()
    environment.set_default_variables(_get_interface_variables(address))
    if rank > 0:
        host, port = cast(tuple[str, int], broadcast_from_rank_zero(None))
        return TCPStore(host, port, world_size)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    broadcast_from_rank_zero((address, port))
    return TCPStore(address, port, world_size, is_master=True, master_listen_fd=listener.detach())


def _get_interface_variables(address: str) -> dict[str, str]:
    """Return the environment variables that bind gloo and NCCL to the network interface with `address`.

    By default, gloo uses whatever the host name resolves to, and NCCL any interface but loopback.
    """
    for interface, interface_addresses in psutil.net_if_addrs().items():
        if any(interface_address.address == address for interface_address in interface_addresses):
            return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return {}
