"""Child processes that terminate with their parent, and service files through which other commands find them."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import exists, write_atomically

Process = subprocess.Popen[bytes]
STARTUP_TIMEOUT_S = 240
_START_TIME_TOLERANCE_S = 5


@contextmanager
def spawn_python_module(arguments: Sequence[str], log_path: Path, **popen_options: Any) -> Iterator[Process]:
    """Run `python -m` with `arguments`, appending its output to `log_path`.

    The process and its descendants are killed when the block exits, or when this process dies, even by SIGKILL.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-m", *arguments]  # -P: a file in the working directory must not shadow a library
    # The stack exits last, so it waits for the process only after the exit handler has killed the group.
    with ExitStack() as stack, log_path.open("ab") as log_file, _spawn_exit_handler("kill -KILL 0") as exit_handler:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file}
        process = subprocess.Popen(command, process_group=exit_handler.pid, **(streams | popen_options))
        yield stack.enter_context(process)


@contextmanager
def create_temporary_directory(prefix: str, parent: str | None = None) -> Iterator[Path]:
    """Create a directory that is deleted when the block exits, or when this process dies, even by SIGKILL."""
    directory = tempfile.mkdtemp(prefix=prefix, dir=parent)
    with _spawn_exit_handler('rm -rf "$0" || { sleep 2; rm -rf "$0"; }', directory):
        yield Path(directory)


def _spawn_exit_handler(script: str, *arguments: str) -> Process:
    """Start a shell in a new process group that runs `script` when its stdin closes, as it does if its parent dies."""
    command = ["/bin/sh", "-c", f"read _; {script}", *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
    )


def rotate_log(log_path: Path) -> None:
    """Rename an existing log to `*.old`, since it may explain a crash."""
    if exists(log_path):
        log_path.replace(log_path.with_suffix(".old"))


def wait_for_log_line(process: Process, log_path: Path, expected_text: str, service_name: str) -> None:
    """Wait until `log_path` contains `expected_text`. Raise `HopliteError` if `process` exits or times out first."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_S
    while expected_text.encode() not in log_path.read_bytes():
        if process.poll() is not None or time.monotonic() > deadline:
            raise build_startup_error(service_name, log_path)
        time.sleep(0.1)


def build_startup_error(service_name: str, log_path: Path) -> HopliteError:
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    return HopliteError(f"{service_name} did not start: {last_line} See {log_path}.")


@contextmanager
def register_service(service_file: Path, variables: Mapping[str, str]) -> Iterator[None]:
    """Publish the environment `variables` that connect to a server of this process, for the duration of the block."""
    process = psutil.Process()
    record = {
        "process": process.pid,
        "started": process.create_time(),
        "file": str(service_file),
        "variables": dict(variables),
    }
    write_atomically(service_file, json.dumps(record).encode(), private=True)
    try:
        yield
    finally:
        service_file.unlink(missing_ok=True)


def discover_service(service_file: Path) -> dict[str, str]:
    """Return the variables that `register_service` published.

    The result is empty if the registering process has exited, or if the file was copied from another workspace.
    """
    with suppress(OSError, ValueError, KeyError, psutil.Error):
        record = json.loads(service_file.read_bytes())
        start_time = psutil.Process(record["process"]).create_time()
        is_same_process = abs(start_time - record["started"]) < _START_TIME_TOLERANCE_S  # PIDs are reused
        if is_same_process and record["file"] == str(service_file):
            return dict(record["variables"])
    return {}
