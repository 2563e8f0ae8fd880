"""External servers for the drills: Prefect, MLflow on PostgreSQL, and the nodes of a Ray cluster."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from hoplite_core.utils import environment
from tests.support.commands import PROVIDER_BIN_DIRECTORY, build_environment, wait_until
from tests.support.seaweed import wait_for_port

PASSWORD = secrets.token_hex(16)
CREDENTIAL_VARIABLES = {
    "PREFECT_API_AUTH_STRING": f"admin:{PASSWORD}",
    "MLFLOW_TRACKING_USERNAME": "hoplite",
    "MLFLOW_TRACKING_PASSWORD": PASSWORD,
    "RAY_AUTH_TOKEN": PASSWORD,
}


@contextmanager
def run_server(directory, command, endpoint=None, **variables):
    """Run `command` in `directory`, and kill its process group when the block ends.

    `endpoint` is the address and port on which to wait for it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    log_path = directory / "log"
    variables = build_environment(**environment._PROVIDER_VARIABLES | variables)
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            command, cwd=directory, env=variables, stdout=log_file, stderr=log_file, process_group=0
        ) as process,
    ):
        try:
            if endpoint:
                wait_for_port(*endpoint, process, log_path)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_postgres():
    """Run PostgreSQL on loopback, and yield its URI. It cannot run as root, so its user owns the data directory."""
    bin_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    if not bin_directories:
        pytest.skip("needs Debian's postgresql")
    bin_directory = bin_directories[-1]
    as_postgres = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
    directory = Path(subprocess.check_output([*as_postgres, "mktemp", "-d", "-p", "/tmp"], text=True).strip())
    try:
        subprocess.run([*as_postgres, bin_directory / "initdb", "data"], cwd=directory, check=True, capture_output=True)
        with run_server(
            directory, [*as_postgres, bin_directory / "postgres", "-D", "data", "-k", directory]
        ) as process:
            wait_until(lambda: b"ready to accept connections" in (directory / "log").read_bytes())
            yield "postgresql+psycopg://postgres@127.0.0.1/postgres"
            process.send_signal(signal.SIGINT)  # its children have their own process groups
            process.wait(30)
    finally:
        shutil.rmtree(directory)


@contextmanager
def run_mlflow(directory, address, database_uri, artifact_root, **variables):
    """Run an MLflow server with the options of infra/compose, and yield its URL."""
    command = [PROVIDER_BIN_DIRECTORY / "mlflow", "server", f"--host={address}", "--workers=1", "--app-name=basic-auth"]
    variables |= {
        "MLFLOW_BACKEND_STORE_URI": database_uri,
        "MLFLOW_AUTH_ADMIN_USERNAME": "hoplite",
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with run_server(directory, [*command, f"--artifacts-destination={artifact_root}"], (address, 5000), **variables):
        yield f"http://{address}:5000"


@contextmanager
def run_prefect(directory, address):
    """Run a Prefect server that requires a password, and yield its URL."""
    command = [PROVIDER_BIN_DIRECTORY / "prefect", "server", "start", "--no-ui", "--host", address]
    variables = {
        "PREFECT_HOME": str(directory),
        "PREFECT_SERVER_API_AUTH_STRING": CREDENTIAL_VARIABLES["PREFECT_API_AUTH_STRING"],
    }
    with run_server(directory, command, (address, 4200), **variables):
        yield f"http://{address}:4200"


@contextmanager
def run_ray_node(directory, address, cpu_count, head_address=None):
    """Run a Ray node with a private /tmp, so that it sees neither the workspace nor another node's files."""
    assert directory.is_relative_to("/tmp")
    role_options = [f"--address={head_address}:6379"] if head_address else ["--head", "--include-dashboard=false"]
    options = ["--block", f"--node-ip-address={address}", f"--num-cpus={cpu_count}", *role_options]
    setup_script = 'mount -t tmpfs node /tmp && cd /tmp && echo "{}" > ray_bootstrap_config.yaml && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", setup_script, "-", PROVIDER_BIN_DIRECTORY / "ray", "start", *options]
    variables = {"HOME": "/tmp", "RAY_AUTH_TOKEN": PASSWORD, "RAY_worker_niceness": "0", "PYTHONUNBUFFERED": "1"}
    with run_server(directory, command, **variables) as process:
        wait_until(lambda: b"Ray runtime started" in (directory / "log").read_bytes())
        yield process
