import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from hoplite_core.delivery.client.store import ClientStore
from tests.support.commands import PROVIDER_BIN_DIRECTORY, build_environment, run_hoplite
from tests.support.delivery import NAME, Provider
from tests.support.server import generate_image_files

CLASSES = ["Vorfahrt gewähren", '止まれ "\\\x01', "NA"]
FILE_COUNT = 300  # more than fit in one request


@dataclass
class Consumer:
    store: ClientStore
    files: list[Path]

    def run_program(self, *command, cwd=None, **variables):
        """Run `command` in this consumer's environment and return stdout. Skip the test if the program is missing."""
        if not shutil.which(command[0]):
            pytest.skip(f"needs `{command[0]}` on PATH")
        environment = build_environment(HOPLITE_HOME=str(self.store.directory), LANG="C.UTF-8")
        environment["PATH"] = f"{PROVIDER_BIN_DIRECTORY}:{environment['PATH']}"
        process = subprocess.run(
            command, env=environment | variables, cwd=cwd, capture_output=True, text=True, check=False
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def predict_in_python(self):
        """Return the expected result of `parse_predictions` for `files`."""
        predictions = self.store.load_model(NAME).predict(self.files)
        assert {prediction.label for prediction in predictions} == set(CLASSES)
        return [
            (prediction.label, pytest.approx(prediction.confidence, rel=1e-6), prediction.suspicious)
            for prediction in predictions
        ]

    @staticmethod
    def parse_predictions(output):
        """Parse the lines of label, confidence and flag that both clients' test programs print."""
        rows = (line.split("\t") for line in output.splitlines())
        return [(label, float(confidence), flag.lower() == "true") for label, confidence, flag in rows]


@pytest.fixture(scope="module")
def consumer(tmp_path_factory):
    """A consumer who has subscribed but not pulled, with paths that need quoting."""
    directory = tmp_path_factory.mktemp("a consumer's") / "où"
    provider = Provider.create(directory / "provider")
    store = ClientStore.from_path(directory / "home")
    provider.add_release(classes=CLASSES, detector=True)
    provider.grant("consumer", store.ensure_key(), [NAME], directory / "invitation.json")
    assert run_hoplite("subscribe", directory / "invitation.json", HOPLITE_HOME=str(store.directory)).returncode == 0
    files = [directory / f"$ {index}.image" for index in range(FILE_COUNT)]
    for file, content in zip(files, generate_image_files(FILE_COUNT), strict=True):
        file.write_bytes(content)
    return Consumer(store, files)
