"""Backward compatibility with each released version's workspace and client store in tests/formats."""

import shutil
import warnings

import pytest

import hoplite
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.workspace.layout import Workspace
from tests.support.bars import make_bar_dataset
from tests.support.commands import run_hoplite
from tests.support.cycles import get_consistent_champion, pull_and_check_release
from tests.support.delivery import run_cli
from tests.support.paths import REPOSITORY_ROOT

VERSION_DIRECTORIES = sorted(path.parent for path in REPOSITORY_ROOT.glob("tests/formats/*/home.zip"))


@pytest.fixture(params=VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def version_directory(request):
    return request.param


@pytest.fixture
def consumer_store(version_directory, tmp_path):
    shutil.unpack_archive(version_directory / "home.zip", tmp_path / "home")
    return ClientStore.from_path(tmp_path / "home")


def test_load_predicts_with_stored_package(consumer_store):
    with warnings.catch_warnings(action="ignore", category=hoplite.UpdateWarning):
        predictions = hoplite.load("bars", home=consumer_store.directory).predict(make_bar_dataset(3).images)
    assert [prediction.label for prediction in predictions] == ["0", "1", "2"]
    assert all(prediction.suspicion is not None for prediction in predictions)


def test_run_warm_starts_from_stored_champion_and_consumer_updates(version_directory, consumer_store, tmp_path):
    workspace = Workspace.from_path(tmp_path / "workspace")
    assert run_cli("restore", str(version_directory / "workspace.zip"), "--workspace", str(workspace.root)).status == 0
    shutil.copy(version_directory / "bars.npz", workspace.root)
    # A larger eps gives the run a reason to train.
    workspace.settings_file.write_text(workspace.settings_file.read_text().replace("0.004", "0.06"))

    (result,) = run_hoplite("run", "--json", "--workspace", workspace.root).json["hoplites"]

    assert result["release"] == 2
    assert "from release 1" in result["notes"].lower()
    assert pull_and_check_release(consumer_store) == get_consistent_champion(workspace) == 2
