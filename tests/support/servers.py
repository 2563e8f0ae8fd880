"""Running `hoplite up`, and querying its Prefect server."""

import json
import signal
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import psutil
import urllib3

from tests.support.commands import PROVIDER_BIN_DIRECTORY, build_environment, list_surviving_processes, wait_until

# For runs that add a threat and must publish without approval: one of their 30 gate images is over 3 points.
LENIENT_GATE = {"gate": {"new_threat_tolerance": 0.2}}

# Prefect returns 503 while SQLite is locked, and its own clients retry too.
_BUSY_RETRY = urllib3.Retry(8, status_forcelist=[503], allowed_methods=None, backoff_factor=0.2)
_FINAL_STATE_TYPES = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
_TIMEOUT_S = 60


@dataclass
class PrefectApi:
    """A minimal client of Prefect's REST API."""

    url: str
    login: str | None = None  # `user:password`

    def request(self, path, body=None, method="POST"):
        headers = urllib3.make_headers(basic_auth=self.login) if self.login else {}
        response = urllib3.request(
            method, f"{self.url}/api{path}", json=body, headers=headers, timeout=_TIMEOUT_S, retries=_BUSY_RETRY
        )
        assert response.status < 300, response.data
        return response.json() if response.data else None

    def get_deployment(self, flow_name="hoplite-cycle"):
        (deployment,) = self.request("/deployments/filter", {"flows": {"name": {"any_": [flow_name]}}})
        return deployment

    def start_run(self, flow_name="hoplite-cycle", **parameters):
        """Start a run of the deployment of `flow_name`, and return the run ID."""
        deployment_id = self.get_deployment(flow_name)["id"]
        return self.request(f"/deployments/{deployment_id}/create_flow_run", {"parameters": parameters})["id"]

    def get_state(self, run_id):
        return self.request(f"/flow_runs/{run_id}", method="GET")["state"]

    def set_state(self, run_id, state, *, force=False):
        return self.request(f"/flow_runs/{run_id}/set_state", {"state": state, "force": force})

    def wait_for_final_state(self, run_id):
        wait_until(lambda: self.get_state(run_id)["type"] in _FINAL_STATE_TYPES)
        return self.get_state(run_id)

    def list_run_items(self, collection, run_id):
        """List a flow run's items in `collection`, such as "task_runs" or "artifacts"."""
        return self.request(f"/{collection}/filter", {"flow_runs": {"id": {"any_": [run_id]}}})


@dataclass
class RunningServices:
    """A running `hoplite up`."""

    process: psutil.Process
    startup: dict  # its JSON output
    descendants: set = field(default_factory=set)

    @property
    def login(self):
        """The generated `user:password`."""
        return f"{self.startup['user']}:{Path(self.startup['password_file']).read_text().strip()}"

    def record_descendants(self):
        self.descendants.update(self.process.children(recursive=True))

    def find_process(self, substring):
        """Return a descendant whose command line contains `substring`, or None."""
        self.record_descendants()
        for process in self.descendants:
            with suppress(psutil.Error):
                if substring in " ".join(process.cmdline()):
                    return process
        return None


@contextmanager
def run_up_command(workspace, *options, wrapper=(), stop_signal=signal.SIGINT, **variables):
    """Run `hoplite up` on `workspace` for the duration of the block.

    On exit, send `stop_signal` and assert that all descendant processes have terminated.
    """
    command = [*wrapper, PROVIDER_BIN_DIRECTORY / "hoplite", "up", "--json", "--workspace", workspace.root, *options]
    with subprocess.Popen(command, env=build_environment(**variables), stdout=subprocess.PIPE, text=True) as process:
        startup = json.loads("".join(takewhile(lambda line: line != "}\n", process.stdout)) + "}")
        child = psutil.Process(process.pid)
        services = RunningServices(child.children()[0] if wrapper else child, startup)
        try:
            yield services
        finally:
            services.record_descendants()
            services.process.send_signal(stop_signal)
            returncode = process.wait(_TIMEOUT_S)
        assert returncode == (-signal.SIGKILL if stop_signal == signal.SIGKILL else 0)
        assert list_surviving_processes(services.descendants) == []
