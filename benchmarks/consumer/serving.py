"""The throughput of `hoplite serve` under wrk, against `mlflow models serve`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import mlflow.onnx
import numpy as np
import onnx
import psutil
import requests

from benchmarks.consumer.common import BenchmarkRelease, name_argument, workspace_argument
from hoplite.server.protocol import JSON_LENGTH_HEADER
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.workspace.run_directory import ONNX_FILE
from tests.support.commands import wait_until
from tests.support.delivery import Provider
from tests.support.server import start_server

CONNECTION_COUNT = 16
DURATION_S = 8
SWAP_COUNT = 10
JSON_HEADERS = {"Content-Type": "application/json"}


@click.command("server")
@workspace_argument
@name_argument
def benchmark_server(workspace_directory: Path, name: str) -> None:
    """Compare requests per second with MLflow's server on the same graph, then swap releases under load."""
    release = BenchmarkRelease.load(workspace_directory, name)
    workspace_store = ClientStore.from_workspace(release.workspace)
    package = workspace_store.read_package(name, workspace_store.read_state().installed[name][0])
    batches = [(release.images[:batch_size] / 255).astype(np.float32) for batch_size in (1, 64)]
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        provider = Provider.create(directory / "provider")
        _publish_copy(provider, package)
        store = provider.invite_consumer(directory / "consumer", [name])
        png_file = release.write_image_files(directory)[0].read_bytes()
        mlflow_rates = _benchmark_mlflow(release, batches, directory)

        with start_server(store) as server:
            url = f"{server.url}/v2/models/{name}/infer"
            for batch in batches:
                requests_by_encoding = _encode_requests(batch)
                if len(batch) == 1:
                    requests_by_encoding["PNG"] = (png_file, {})
                for encoding, (body, headers) in requests_by_encoding.items():
                    rate = _measure_throughput(
                        f"Hoplite, {encoding}, batch {len(batch)}", url, body, headers, directory
                    )
                    click.echo(f"    {rate / mlflow_rates[len(batch)]:.1f}x MLflow's best")

        with start_server(store, "--check-every", "1s") as server:
            command = _build_wrk_command(
                f"{server.url}/v2/models/{name}/infer", png_file, {}, directory, duration_s=300
            )
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
                for _ in range(SWAP_COUNT):
                    path = f"/v2/models/{name}/versions/{_publish_copy(provider, package)}/ready"
                    wait_until(lambda path=path: server.get(path).ok)
                wrk.send_signal(signal.SIGINT)
                click.echo(f"Across {SWAP_COUNT} swaps:\n{wrk.stdout.read()}")


def _publish_copy(provider, package):
    """Publish `package` under the next release number, and return that number."""
    number = provider.ledger.get_next_release_number(package.manifest.name)
    manifest = package.manifest.model_copy(update={"release": number})
    provider.ledger.add_release(replace(package, manifest=manifest), ReleaseRecord())
    operations.publish_workspace(provider.workspace)
    return number


def _benchmark_mlflow(release, batches, directory):
    """Return MLflow's requests per second for the size of each of `batches`, maximized over worker counts."""
    mlflow.onnx.save_model(onnx.load(release.run_directory / ONNX_FILE), directory / "model", pip_requirements=[])
    best_rates = {}
    for worker_count in sorted({1, os.process_cpu_count()}):
        with _start_mlflow_server(directory / "model", worker_count) as url:
            for batch in batches:
                title = f"MLflow, {worker_count} workers, JSON, batch {len(batch)}"
                body = json.dumps({"inputs": {"images": batch.tolist()}}).encode()
                rate = _measure_throughput(title, url, body, JSON_HEADERS, directory)
                best_rates[len(batch)] = max(rate, best_rates.get(len(batch), 0))
    return best_rates


@contextmanager
def _start_mlflow_server(model_directory, worker_count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def is_server_ready():
        try:
            return requests.get(f"{url}/ping", timeout=5).ok
        except requests.RequestException:
            return False

    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", model_directory, "--env-manager", "local"]
    command += ["-p", str(port), "-w", str(worker_count)]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with psutil.Popen(
        command, cwd=model_directory, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(is_server_ready)
            if worker_count > 1:
                time.sleep(5)  # the other workers are still loading
            yield f"{url}/invocations"
        finally:
            for process in (*server.children(recursive=True), server):
                process.kill()


def _encode_requests(batch):
    """Return the body and the headers of a request for `batch`, by encoding."""
    tensor = {"name": "images", "datatype": "FP32", "shape": batch.shape}
    binary_prefix = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": batch.nbytes}}]}).encode()
    return {
        "JSON": (json.dumps({"inputs": [tensor | {"data": batch.ravel().tolist()}]}).encode(), JSON_HEADERS),
        "binary": (binary_prefix + batch.tobytes(), {JSON_LENGTH_HEADER: str(len(binary_prefix))}),
    }


def _measure_throughput(title, url, body, headers, directory):
    """POST `body` to `url` with wrk for `DURATION_S`, then print and return the requests per second."""
    requests.post(url, body, headers=headers, timeout=60).raise_for_status()
    output = subprocess.check_output(_build_wrk_command(url, body, headers, directory, DURATION_S), text=True)
    rate = float(re.search(r"Requests/sec: *(\S+)", output)[1])
    errors = re.findall("Non-2xx.*|Socket.*", output)
    click.echo(f"{title}: {rate:,.1f} requests/s {' '.join(errors)}")
    time.sleep(2)  # let the server drain its queue
    return rate


def _build_wrk_command(url, body, headers, directory, duration_s):
    script_path = directory / "post.lua"
    (directory / "body").write_bytes(body)
    script_path.write_text(f'wrk.method = "POST"\nwrk.body = io.open("{directory}/body", "rb"):read("*a")\n')
    header_options = [f"--header={name}: {value}" for name, value in headers.items()]
    return [
        "wrk",
        "-t1",
        f"-c{CONNECTION_COUNT}",
        f"-d{duration_s}s",
        "--timeout=30s",
        f"-s{script_path}",
        *header_options,
        url,
    ]
