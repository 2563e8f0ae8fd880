"""Startup of a local Ray cluster, connection to an existing one, and the check of its nodes."""

import ipaddress
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import Any, get_args
from urllib.parse import urlsplit

import psutil

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.utils import environment, processes
from hoplite_core.utils.filesystem import is_file
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import RaySettings, Settings
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.ray_backend.resources import sum_resource

_ADDRESS_VARIABLE = "HOPLITE_RAY_ADDRESS"
_DIRECTORY_VARIABLE = "HOPLITE_RAY_FOLDER"
_CONNECT_TIMEOUT_S = 10
_NODE_CHECK_TIMEOUT_S = 60
_MAX_GROUP_START_TIMEOUT_S = 60
_WORKER_LOG_RETENTION_S = 2 * 86400
_WORKER_LOG_MARKERS = ("worker", "driver", "CORE_WORKER", "runtime_env_setup")
_MAX_TEMP_PARENT_BYTES = 20  # a Unix socket's path is limited to about 100 bytes, and Ray appends 80

_WORKER_VARIABLES = {
    # By default glibc returns each large block to the kernel and faults it in again, which costs a tenth of a step.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # otherwise a task that requests no GPU sees all of them
    **environment.OPENMP_VARIABLES,
}
_LOCAL_PROCESS_VARIABLES = {
    "RAY_worker_niceness": "0",  # at the default niceness, any other process starves the workers
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise `uv run hoplite` uploads the current directory to every worker
    "RAY_ENABLE_AUTO_CONNECT": "0",  # otherwise a call after shutdown starts another cluster, with default settings
    "RAY_ROTATION_MAX_BYTES": str(2**23),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}


@contextmanager
def connect_to_ray(workspace: Workspace, settings: RaySettings) -> Iterator[None]:
    """Connect to `settings.address` during the block. If unset, use the `hoplite up` cluster or a temporary cluster."""
    group_start_timeout_s = min(settings.scheduling_timeout_s, _MAX_GROUP_START_TIMEOUT_S)
    environment.set_default_variables(
        _LOCAL_PROCESS_VARIABLES | {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(group_start_timeout_s)}
    )
    executor.apply_settings(settings)
    with ExitStack() as stack:
        if settings.address:
            _join_external_cluster(stack, workspace, settings.address)
        else:
            _join_local_cluster(stack, workspace)
        yield


@contextmanager
def run_shared_head(workspace: Workspace) -> Iterator[processes.Process]:
    """Run a loopback-only Ray head node, and write a service file through which cycles of `workspace` connect."""
    with (
        _run_head(workspace, log_name="ray") as (head, driver_variables),
        processes.register_service(_get_service_file(workspace), driver_variables),
    ):
        Thread(target=_kill_after_raylet_exit, args=[head], daemon=True).start()
        yield head


def check_cluster_nodes(settings: Settings) -> str:
    """Verify that every node with CPUs or GPUs has the driver's environment, and return a summary of the cluster.

    Raises:
        HopliteError: A node is unreachable or has other versions, or a local cluster has too few GPUs for `ray.gpus`.
    """
    nodes = [node for node in executor.list_alive_nodes() if node["Resources"].keys() & {"CPU", "GPU"}]
    for node in nodes:
        _check_node(node)
    node_resources = [node["Resources"] for node in nodes]
    summary = (
        f"{len(nodes)} {'node' if len(nodes) == 1 else 'nodes'} with {sum_resource(node_resources, 'CPU'):g} CPU and "
        f"{sum_resource(node_resources, 'GPU'):g} GPU"
    )
    stages = _list_unschedulable_stages(settings)
    if not stages:
        return f"{summary}, and the driver's environment"
    if not settings.ray.address:
        raise HopliteError(
            f"ray.gpus.{stages[0]} requires more GPUs than this machine has ({summary}). "
            f"Lower or remove ray.gpus.{stages[0]} in hoplite.toml."
        )
    return f"{summary}; too few to {' or '.join(stages)}, so more nodes must start within ray.patience of a request"


def _check_node(node: dict[str, Any]) -> None:
    import ray

    task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node["NodeID"]})(_check_environment)
    try:
        ray.get(task.remote(EnvironmentFingerprint.collect()), timeout=_NODE_CHECK_TIMEOUT_S)
    except ray.exceptions.RayTaskError as error:
        raise executor.convert_startup_error(error) from error
    except ray.exceptions.RayError as error:
        raise HopliteError(
            f"Ray node {node['NodeManagerAddress']} did not respond within {_NODE_CHECK_TIMEOUT_S} s. Open all "
            "ports of that node to the other nodes and to this machine."
        ) from error


def _check_environment(driver_environment: EnvironmentFingerprint) -> None:
    EnvironmentFingerprint.collect().check_matches(driver_environment)


def _list_unschedulable_stages(settings: Settings) -> list[str]:
    max_training_workers = max((hoplite.workers for hoplite in settings.hoplites.values()), default=1)
    stages = []
    for stage in get_args(executor.Stage):
        worker_count = max_training_workers if stage == "train" else 1
        resources = executor.get_worker_resources(worker_count, stage)
        if resources.count_schedulable_workers(executor.list_node_resources()) < worker_count:
            stages.append(stage)
    return stages


def _join_local_cluster(stack: ExitStack, workspace: Workspace) -> None:
    driver_variables = processes.discover_service(_get_service_file(workspace))
    if driver_variables:
        _prune_worker_logs(Path(driver_variables[_DIRECTORY_VARIABLE]))
    else:
        # `ray.init` could start a head too, but its agents outlive a killed driver.
        _, driver_variables = stack.enter_context(_run_head(workspace, log_name="ray-temporary"))
    address = driver_variables.pop(_ADDRESS_VARIABLE)
    os.environ.update(driver_variables)
    init_driver(stack, address, worker_variables={"HOME": str(Path.home())})


def _join_external_cluster(stack: ExitStack, workspace: Workspace, address: str) -> None:
    """Connect to `address`. A driver needs a node on its own machine, so start one without resources if necessary."""
    if address == "auto" or _is_local_head(address):
        init_driver(stack, address)
        return
    directory = stack.enter_context(_create_ray_directory())
    arguments = [f"--address={address}", "--num-cpus=0", "--num-gpus=0", f"--temp-dir={directory}"]
    log_path = workspace.get_log_file("servers/ray-node")
    stack.enter_context(_run_node(arguments, log_path, {"RAY_OVERRIDE_RESOURCES": "{}"}))
    init_driver(stack, address, node_directory=directory)


def _is_local_head(address: str) -> bool:
    """Return True if `address` is on this machine. Fail fast if unreachable, which Ray takes minutes to report."""
    try:
        url = urlsplit(f"//{address}")
        if "://" in address or not url.port:
            raise ValueError("ray.address must be the head's HOST:PORT, such as 10.0.0.5:6379")
        with socket.create_connection((url.hostname, url.port), timeout=_CONNECT_TIMEOUT_S) as connection:
            local_ip = connection.getsockname()[0]
            peer_ip = connection.getpeername()[0]
    except (OSError, ValueError) as error:
        raise _build_connection_error(address, error) from error
    return bool(local_ip == peer_ip or ipaddress.ip_address(peer_ip).is_loopback)


def init_driver(
    stack: ExitStack, address: str, worker_variables: dict[str, str] | None = None, node_directory: Path | None = None
) -> None:
    """Connect this process to the cluster at `address` until `stack` closes.

    Uses a private API of Ray: the `_temp_dir` argument selects the local node in `node_directory`. Without it, Ray
    prefers a head that it can see in a container.
    """
    import ray

    options: dict[str, Any] = {"_temp_dir": str(node_directory)} if node_directory else {}
    stack.callback(ray.shutdown)
    try:
        ray.init(address, runtime_env={"env_vars": _WORKER_VARIABLES | (worker_variables or {})}, **options)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise _build_connection_error(address, error) from error


def _build_connection_error(address: str, cause: Exception) -> HopliteError:
    return HopliteError(
        f"Cannot join Ray at {address}: {' '.join(str(cause).split()).rstrip('.')}. Check [ray] in hoplite.toml, "
        "RAY_AUTH_TOKEN, and that every node has the same versions of Ray and Python."
    )


@contextmanager
def _run_head(workspace: Workspace, log_name: str) -> Iterator[tuple[processes.Process, dict[str, str]]]:
    """Run a loopback-only Ray head node, and yield the process and the environment variables that a driver needs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # Reuse this process's token if it has one: Ray reads it only once, however often the process connects.
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    common_variables = environment.LOCAL_RAY_VARIABLES | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    head_variables = common_variables | {"HOME": str(environment.create_ray_home(workspace.scratch_directory / "ray"))}
    with _create_ray_directory() as directory:
        arguments = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={directory}"]
        with _run_node(arguments, workspace.get_log_file(f"servers/{log_name}"), head_variables) as head:
            yield head, common_variables | {_ADDRESS_VARIABLE: f"127.0.0.1:{port}", _DIRECTORY_VARIABLE: str(directory)}


@contextmanager
def _run_node(arguments: Sequence[str], log_path: Path, variables: dict[str, str]) -> Iterator[processes.Process]:
    """Run `ray start` with `arguments` and environment `variables`, and yield the process once the node is ready."""
    processes.rotate_log(log_path)
    ephemeral_ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command = ["ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *ephemeral_ports, *arguments]
    node_variables = _LOCAL_PROCESS_VARIABLES | dict(os.environ) | variables | {"PYTHONUNBUFFERED": "1"}
    with processes.spawn_python_module(command, log_path, env=node_variables, cwd="/") as node:
        processes.wait_for_log_line(node, log_path, "Ray runtime started", "Ray")
        yield node


def _create_ray_directory() -> AbstractContextManager[Path]:
    """Create a temporary directory whose path is short enough for Ray's sockets."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_TEMP_PARENT_BYTES:
        parent = "/tmp"
    return processes.create_temporary_directory("ray", parent)


def _kill_after_raylet_exit(node: processes.Process) -> None:
    """Kill `node` when the raylet child process exits, since `ray start --block` keeps running after `ray stop`."""
    with suppress(psutil.Error):
        for child in psutil.Process(node.pid).children():
            if child.name() == "raylet":
                child.wait()
                node.kill()


def _prune_worker_logs(ray_directory: Path) -> None:
    """Delete worker and driver logs in `ray_directory` older than `_WORKER_LOG_RETENTION_S`, which Ray never does."""
    cutoff_time = time.time() - _WORKER_LOG_RETENTION_S
    for path in ray_directory.glob("session_latest/logs/**/*"):
        is_old = is_file(path) and path.stat().st_mtime < cutoff_time
        if is_old and any(marker in path.name for marker in _WORKER_LOG_MARKERS):
            path.unlink(missing_ok=True)


def _get_service_file(workspace: Workspace) -> Path:
    return workspace.scratch_directory / "ray.json"
