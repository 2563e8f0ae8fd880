"""Virtual hosts in network namespaces that have no route to any other network."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest


def require_root_and_programs(*programs):
    if os.geteuid():
        pytest.skip("needs root")
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs `{program}` on PATH")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @contextmanager
    def enter_namespace(self):
        """Move the calling thread into this host's network namespace.

        The thread's new sockets, threads and processes inherit the namespace.
        """
        with Path("/proc/thread-self/ns/net").open() as original, Path("/run/netns", self.namespace).open() as target:
            os.setns(target, os.CLONE_NEWNET)
            try:
                yield self
            finally:
                os.setns(original, os.CLONE_NEWNET)


@contextmanager
def create_isolated_host():
    """Create a host whose only interface is loopback."""
    require_root_and_programs("ip")
    name = f"hoplite-{secrets.token_hex(4)}"
    _run_ip("netns", "add", name)
    try:
        _run_ip("-n", name, "link", "set", "lo", "up")
        yield Host(name, "127.0.0.1")
    finally:
        _run_ip("netns", "delete", name)


@contextmanager
def create_linked_hosts(count):
    """Create `count` hosts that are connected by a bridge in a further namespace."""
    with ExitStack() as stack:
        switch, *names = (stack.enter_context(create_isolated_host()).namespace for _ in range(count + 1))
        _run_ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for number, name in enumerate(names, 1):
            _run_ip("-n", switch, "link", "add", f"port{number}", "type", "veth", "peer", "eth0", "netns", name)
            _run_ip("-n", switch, "link", "set", f"port{number}", "master", "switch", "up")
            _run_ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            _run_ip("-n", name, "link", "set", "eth0", "up")
        yield [Host(name, f"10.77.0.{number}") for number, name in enumerate(names, 1)]


def _run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)
