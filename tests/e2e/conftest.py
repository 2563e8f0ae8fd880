import shutil
import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture(scope="session")
def consumer_install(tmp_path_factory):
    """The `bin` directory of a virtual environment that has the built wheel and only its base dependencies."""
    venv_directory = tmp_path_factory.mktemp("consumer-install")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv_directory], check=True)
    options = ["--constraint", REPOSITORY_ROOT / "requirements.txt", "--refresh-package", "hoplite-antivirus"]
    subprocess.run([*uv, "pip", "install", "--python", venv_directory, *options, REPOSITORY_ROOT], check=True)
    yield venv_directory / "bin"
    shutil.rmtree(venv_directory)
