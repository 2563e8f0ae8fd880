"""Test support for delivery: a model with exactly known outputs, a provider's workspace, and a CLI runner."""

import io
import json
import socket
import threading
import zipfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from hoplite.cli import main
from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.package import Manifest, Package
from hoplite_core.delivery.repository import licensing, operations
from hoplite_core.delivery.repository.ledger import GrantRequest, Ledger, ReleaseRecord
from hoplite_core.delivery.repository.publisher import publish_ledger
from hoplite_core.images.types import ImageShape
from hoplite_core.workspace.layout import Workspace

NAME = "secret-colours"
CLASSES = ["crimson", "emerald", "sapphire"]
SHAPE = ImageShape(3, 8, 6)
BAD_SIGNATURE_MESSAGE = "not what the provider signed"
RED_IMAGE = Image.new("RGB", (20, 10), (255, 0, 0))

on_local_and_s3 = pytest.mark.parametrize("provider", ["local", "s3"], indirect=True)


def make_color_graph(weights, shape=SHAPE, *, detector=False):
    """Build an ONNX model whose logits are the channel means times `weights`.

    With `detector`, it also flags images whose mean brightness exceeds 0.9.
    """
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["means", "weights"], ["logits"]),
    ]
    initializers = [numpy_helper.from_array(weights, "weights")]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", weights.shape[1]])]
    if detector:
        nodes.append(helper.make_node("ReduceMean", ["means"], ["suspicion"], axes=[1], keepdims=0))
        nodes.append(helper.make_node("Greater", ["suspicion", "threshold"], ["suspicious"]))
        initializers.append(numpy_helper.from_array(np.array(0.9, np.float32), "threshold"))
        outputs.append(helper.make_tensor_value_info("suspicion", TensorProto.FLOAT, ["n"]))
        outputs.append(helper.make_tensor_value_info("suspicious", TensorProto.BOOL, ["n"]))
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["n", *shape])]
    graph = helper.make_graph(nodes, "colours", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def make_package(release=1, name=NAME, *, shape=SHAPE, classes=CLASSES, detector=False, accuracy=0.625):
    """Build a package whose logits for a pure red image are (release, 0, 0), so that outputs identify the release."""
    weights = release * np.eye(shape.channels, len(classes), dtype=np.float32)
    manifest = Manifest(
        name=name,
        release=release,
        classes=classes,
        shape=shape,
        threats=["Linf 8/255"],
        defences=["adversarial-training"],
        clean_accuracy=0.875,
        robust_accuracy=accuracy,
        images=1000,
        notes=f"Better than {release - 1} others.",
    )
    canary = np.random.default_rng(0).integers(0, 256, (2, *shape), dtype=np.uint8)
    logits = (canary.mean(axis=(2, 3)) / 255 @ weights).astype(np.float32)
    suspicion = (canary.mean(axis=(1, 2, 3)) / 255).astype(np.float32) if detector else None
    graph = make_color_graph(weights, shape, detector=detector).SerializeToString()
    return Package(manifest, graph, canary, logits, suspicion)


def infer_release_number(model):
    """Return the release number that the outputs of a `make_package` model encode."""
    return round(float(model.logits(np.ones((1, *SHAPE), np.float32))[0, 0]))


@dataclass
class Provider:
    """A workspace that releases `make_package` models without training."""

    workspace: Workspace

    @classmethod
    def create(cls, directory, url="bucket", endpoint=None):
        provider = cls(Workspace.from_path(directory))
        provider.configure_bucket(url, endpoint)
        return provider

    @property
    def ledger(self):
        return Ledger(self.workspace.ledger_file)

    @property
    def bucket(self):
        return operations.open_workspace_bucket(self.workspace)

    def configure_bucket(self, url, endpoint=None):
        """Replace hoplite.toml with one that has only a [bucket] section."""
        settings = f'[bucket]\nurl = "{url}"\n'
        if endpoint:
            settings += f'endpoint_url = "{endpoint}"\n'
        self.workspace.root.mkdir(parents=True, exist_ok=True)
        self.workspace.settings_file.write_text(settings)

    def add_release(self, name=NAME, **package_options):
        """Add the next release of hoplite `name` to the ledger, without publishing."""
        package = make_package(self.ledger.get_next_release_number(name), name, **package_options)
        return self.ledger.add_release(package, ReleaseRecord())

    def add_release_with_manifest(self, **manifest_fields):
        """Add the next release of `NAME` with these fields of its manifest replaced."""
        package = make_package(self.ledger.get_next_release_number(NAME))
        manifest = package.manifest.model_copy(update=manifest_fields)
        return self.ledger.add_release(replace(package, manifest=manifest), ReleaseRecord())

    def publish_release(self, name=NAME, **package_options):
        release = self.add_release(name, **package_options)
        operations.publish_workspace(self.workspace)
        return release

    def publish_ledger(self, *, bucket=None, days_ago=0):
        """Run only the publisher, without the workspace lock and the provider's own pull."""
        publish_ledger(
            self.ledger,
            bucket or self.bucket,
            keys_directory=self.workspace.keys_directory,
            provider_key=ClientStore.from_workspace(self.workspace).ensure_key(),
            now=datetime.now(UTC) - timedelta(days=days_ago),
        )

    def invite_consumer(self, directory, names=(NAME,), **grant_options):
        """Return the subscribed store of a new consumer, who is named after `directory`."""
        store = ClientStore.from_path(directory)
        invitation_file = directory.with_suffix(".invitation")
        self.grant(directory.name, store.ensure_key(), names, invitation_file, **grant_options)
        updater.subscribe_to_provider(store, Invitation.read(invitation_file))
        return store

    def grant(self, consumer, public_key, names, invitation_file, *, expires=None, addresses=(), **access_options):
        validator = licensing.GrantValidator(self.workspace)
        request = validator.validate(GrantRequest(consumer, public_key, names, expires, addresses))
        licensing.grant_licences(self.workspace, {invitation_file: [request]}, licensing.BucketAccess(**access_options))

    def add_to_catalogue(self, name):
        with self.workspace.settings_file.open("a") as settings:
            settings.write(f'[hoplites.{name}]\nsources = ["images"]\nthreats = [{{eps = "8/255"}}]\nlisted = true\n')

    def load_model(self, name=NAME):
        return ClientStore.from_workspace(self.workspace).load_model(name)

    def run_cli(self, *arguments):
        """Run a `hoplite` command in this workspace."""
        return run_cli(*map(str, arguments), "--workspace", str(self.workspace.root))

    def read_objects(self):
        """Return the content of every object in the bucket, by its path."""
        bucket = self.bucket
        if bucket.address.scheme is None:
            root = Path(bucket.address.url)
            return {path.relative_to(root): content for path, content in snapshot_directory(root).items() if content}
        return {Path(path): read_object(bucket, path) for path in bucket.list_paths()}


def create_provider_for_backend(request, directory):
    """Create a provider with the kind of bucket that the indirect parameter of `request` names: "local" or "s3"."""
    if getattr(request, "param", "local") == "local":
        return Provider.create(directory)
    bucket = request.getfixturevalue("s3_bucket")
    return Provider.create(directory, bucket.url, bucket.endpoint)


class SimulatedCrash(BaseException):
    """Simulates process termination. `except Exception` does not catch this exception."""


def publish_ledger_until_crash(provider, write_count):
    """Publish `provider`'s ledger with a simulated crash after `write_count` writes.

    Return True if the crash occurred.
    """
    write_permits = threading.Semaphore(write_count)

    def limit_writes(write):
        def write_object_or_crash(*args, **kwargs):
            if not write_permits.acquire(blocking=False):
                raise SimulatedCrash
            write(*args, **kwargs)

        return write_object_or_crash

    real_bucket = provider.bucket
    crashing_bucket = provider.bucket
    crashing_bucket.put = limit_writes(real_bucket.put)
    crashing_bucket.put_conditional = limit_writes(real_bucket.put_conditional)
    try:
        provider.publish_ledger(bucket=crashing_bucket)
    except SimulatedCrash:
        return True
    return False


def pull_and_get_release(store):
    updater.pull_releases(store)
    return infer_release_number(store.load_model(NAME))


@dataclass
class CliResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def get_error(self, status=1):
        """Assert that the command exited with `status` and a one-line message, and return the message."""
        assert self.status == status, self.err
        assert self.err.count("\n") == 1, self.err
        return self.err


def run_cli(*arguments):
    """Run the `hoplite` command in this process."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        patch("sys.argv", ["hoplite", *arguments]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return CliResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())


def read_object(bucket, path):
    return b"".join(bucket.iter_chunks(path))


def flip_bit(content, index=None):
    """Flip the lowest bit of the byte at `index`, by default the middle one."""
    altered = bytearray(content)
    altered[len(content) // 2 if index is None else index] ^= 1
    return bytes(altered)


def corrupt_zip_member(archive_path, member_name):
    """Return a copy of the zip file at `archive_path` in which the data of `member_name` fails its CRC check.

    The copy is uncompressed: a flipped bit in a header or in a deflate stream does not always change the data.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(archive_path) as original, zipfile.ZipFile(buffer, "w", zipfile.ZIP_STORED) as copy:
        for name in original.namelist():
            copy.writestr(name, original.read(name))
            if name == member_name:
                last_data_index = buffer.tell() - 1
    return flip_bit(buffer.getvalue(), last_data_index)


def snapshot_directory(directory):
    """Map each path below `directory` to its content, or to None if it is not a file."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


@contextmanager
def reserve_refusing_endpoint():
    """Yield the URL of a loopback port that is bound without listening, so that it refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@contextmanager
def serve_http(handler_class):
    """Run an HTTP server with `handler_class` on loopback, and yield the server's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
