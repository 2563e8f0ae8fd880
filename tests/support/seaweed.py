"""A real S3 server for tests and benchmarks: SeaweedFS, on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from hoplite_core.utils import environment

REGION = "us-east-1"
KEY_PREFIX = "prefix"
"""The prefix in the URL of each test bucket."""
PUBLIC_BUCKET = "public"
"""The one bucket that may be read without credentials, once it is created."""
READER = {"accessKey": "reader", "secretKey": secrets.token_hex(16)}
"""Credentials that can read every bucket, and change none."""
ACCOUNT_READER = {"accessKey": "account-reader", "secretKey": secrets.token_hex(16)}
"""Credentials that can also list every bucket, like AmazonS3ReadOnlyAccess."""
PACKAGES_BUCKET = "packages"
PACKAGES_READER = {"accessKey": "packages-reader", "secretKey": secrets.token_hex(16)}
"""Credentials that can read only `PACKAGES_BUCKET`."""
_STARTUP_TIMEOUT_S = 120
_PORT_FLAGS = [f"-{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@dataclass(frozen=True)
class SeaweedServer:
    endpoint: str
    access_key: str
    secret_key: str = field(repr=False)
    ports: dict[str, int] = field(repr=False)

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which boto3 uses this server."""
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": REGION,
        }

    def create_client(self) -> Any:
        return environment.create_aws_session().client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
        )

    def create_bucket(self, name: str | None = None) -> SeaweedBucket:
        name = name or f"test-{secrets.token_hex(6)}"
        self.create_client().create_bucket(Bucket=name)
        return SeaweedBucket(name, f"s3://{name}/{KEY_PREFIX}", self.endpoint)

    def ensure_bucket(self, name: str) -> SeaweedBucket:
        """Create the bucket `name` if no such bucket exists."""
        existing_names = [bucket["Name"] for bucket in self.create_client().list_buckets()["Buckets"]]
        if name not in existing_names:
            self.create_bucket(name)
        return SeaweedBucket(name, f"s3://{name}/{KEY_PREFIX}", self.endpoint)


@dataclass(frozen=True)
class SeaweedBucket:
    name: str
    url: str
    endpoint: str


@contextmanager
def run_seaweed(
    directory: Path, address: str = "127.0.0.1", previous: SeaweedServer | None = None
) -> Iterator[SeaweedServer]:
    """Run `weed` from PATH, with its data and log in `directory`.

    `previous` is the stopped server that last used `directory`, if any. Its ports and credentials are reused.
    """
    directory = directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    ports = dict(zip(_PORT_FLAGS, _find_free_ports(len(_PORT_FLAGS)), strict=True))
    server = previous or SeaweedServer(
        f"http://{address}:{ports['-s3.port']}", secrets.token_hex(8), secrets.token_hex(16), ports
    )
    credentials = {"accessKey": server.access_key, "secretKey": server.secret_key}
    identities = [
        {"name": "provider", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "reader", "credentials": [READER], "actions": ["Read"]},
        {"name": "account-reader", "credentials": [ACCOUNT_READER], "actions": ["Read", "List"]},
        {"name": "packages-reader", "credentials": [PACKAGES_READER], "actions": [f"Read:{PACKAGES_BUCKET}"]},
        {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}"]},
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    command = [
        *("weed", "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        # Every bucket takes several volumes of its own.
        *("-master.volumeSizeLimitMB=64", "-volume.max=1000"),
        *("-s3", f"-s3.ip.bind={address}", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"{flag}={port}" for flag, port in server.ports.items()),
    ]
    log_file = directory / "weed.log"
    with log_file.open("wb") as log, subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process:
        try:
            wait_for_port(address, server.ports["-s3.port"], process, log_file)
            # For its first 15 s the master delays writes to new buckets, sometimes except the very first.
            # No test or timing should include that wait.
            for _ in range(2):
                server.create_client().put_object(Bucket=server.create_bucket().name, Key="ready", Body=b"ready")
            yield server
        finally:
            process.kill()  # a graceful shutdown takes half a minute


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def wait_for_port(address: str, port: int, process: subprocess.Popen[bytes], log_file: Path) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((address, port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError(f"The server did not listen on {address}:{port}. Its log ends:\n{log_file.read_text()[-2000:]}")


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory: pytest.TempPathFactory) -> Iterator[SeaweedServer]:
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS: `weed` is not on PATH")
    with run_seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def s3_bucket(seaweed: SeaweedServer, monkeypatch: pytest.MonkeyPatch) -> SeaweedBucket:
    """An empty bucket, with the AWS_* variables set for `seaweed` and the developer's AWS configuration hidden."""
    isolate_from_aws(monkeypatch)
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    return seaweed.create_bucket()


def isolate_from_aws(monkeypatch: pytest.MonkeyPatch) -> None:
    """Hide every source of AWS credentials and configuration, including the instance metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
