"""Running the installed `hoplite` command in a subprocess."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile

import psutil

PROVIDER_BIN_DIRECTORY = Path(sys.executable).parent


@dataclass
class CommandResult:
    returncode: int = 0
    stdout: str = ""
    stderr: str = ""
    processes: set = field(default_factory=set)
    addresses: set | None = None  # with `watch_sockets`: the IP addresses that `processes` bound or connected to

    @property
    def json(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)


def build_environment(**variables):
    """Return a minimal environment without the telemetry variables, so that Hoplite must set them itself."""
    inherited = ("PATH", "HOME", "TMPDIR", "LANG")
    return {name: os.environ[name] for name in inherited if name in os.environ} | variables


def wait_until(condition, timeout_s=240):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within timeout_s={timeout_s}."
        time.sleep(0.2)
    return value


def list_surviving_processes(processes):
    """Return the command line of each of `processes` that is still running after a grace period."""
    _, survivors = psutil.wait_procs(processes, timeout=15)
    return [
        " ".join(process.cmdline()).strip()[:200] for process in survivors if process.status() != psutil.STATUS_ZOMBIE
    ]


def run_hoplite(
    *arguments,
    bin_directory=PROVIDER_BIN_DIRECTORY,
    cwd=None,
    stop=None,
    program=None,
    watch_sockets=False,
    **variables,
):
    """Run `hoplite` with the environment `variables`, and record the processes that it starts.

    `stop` is a pair of an action and a message. When the message appears on stderr, the action is sent as a signal or,
    if it is callable, called with the partial result.
    """
    result = CommandResult(addresses=set() if watch_sockets else None)
    stop_action, stop_message = stop or (None, None)
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            [*(program or [bin_directory / "hoplite"]), *arguments],
            cwd=cwd,
            env=build_environment(**variables),
            stdout=stdout,
            stderr=stderr,
        )
        while process.poll() is None:
            _record_process_tree(process.pid, result)
            if stop_action and stop_message.encode() in os.pread(stderr.fileno(), 2**20, 0):
                if callable(stop_action):
                    stop_action(result)
                else:
                    process.send_signal(stop_action)
                stop_action = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.3)
        stdout.seek(0)
        stderr.seek(0)
        result.returncode = process.returncode
        result.stdout = stdout.read()
        result.stderr = stderr.read()
    return result


def _record_process_tree(pid, result):
    with contextlib.suppress(psutil.Error):
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        result.processes.update(processes)
        if result.addresses is None:
            return
        for process in processes:
            for connection in process.net_connections():
                result.addresses.update(address.ip for address in (connection.laddr, connection.raddr) if address)
