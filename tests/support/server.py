"""A real `hoplite serve` process, and test images for it."""

import io
import json
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np
import requests
from PIL import Image

from hoplite_core.delivery.client import updater
from tests.support.commands import PROVIDER_BIN_DIRECTORY, build_environment
from tests.support.delivery import NAME, Provider

TOKEN = "correct horse battery"
_REQUEST_TIMEOUT_S = 60


@dataclass
class RunningServer:
    process: subprocess.Popen
    startup_info: dict
    log: io.TextIOBase

    @property
    def url(self):
        return self.startup_info["url"]

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=_REQUEST_TIMEOUT_S, **options)

    def infer(self, name=NAME, session=requests, **options):
        return session.post(f"{self.url}/v2/models/{name}/infer", timeout=_REQUEST_TIMEOUT_S, **options)

    def read_log(self):
        self.log.seek(0)
        return self.log.read()


@contextmanager
def start_server(store, *arguments, descriptor_limit=None, **variables):
    """Run `hoplite serve` on a free port for the client `store`, with extra environment `variables`."""
    command = [PROVIDER_BIN_DIRECTORY / "hoplite", "serve", "--port", "0", "--json", *arguments]
    if descriptor_limit:
        command = ["/bin/sh", "-c", f'ulimit -n {descriptor_limit} && exec "$@"', "sh", *command]
    environment = build_environment(HOPLITE_HOME=str(store.directory), **variables)
    with (
        TemporaryFile("a+") as log,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            server = RunningServer(process, json.loads(process.stdout.readline() or "{}"), log)
            assert server.startup_info, server.read_log()
            yield server
        finally:
            process.kill()


def create_subscription(directory, *, pull=True, **package_options):
    """Return a provider with one release, and the client store of a subscribed consumer."""
    provider = Provider.create(directory / "provider")
    provider.add_release(**package_options)
    store = provider.invite_consumer(directory / "consumer")
    if pull:
        updater.pull_releases(store)
    return provider, store


def encode_image(image, file_format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return buffer.getvalue()


def generate_image_files(count):
    """Yield image files of varied sizes and formats. Every fifth is bright enough for the test detector to flag it."""
    generator = np.random.default_rng(0)
    for index in range(count):
        color = generator.uniform(0.95 if index % 5 == 0 else 0, 1, 3)
        pixels = color * generator.uniform(240, 255, (*generator.integers(5, 60, 2), 3))
        yield encode_image(Image.fromarray(pixels.astype(np.uint8)), ("PNG", "JPEG", "BMP")[index % 3])


def parse_outputs(response):
    """Return the data of each output of a successful inference response, by name."""
    assert response.status_code == 200, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}
