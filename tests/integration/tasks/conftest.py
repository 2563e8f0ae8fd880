import pytest

from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import RaySettings
from hoplite_tasks.ray_backend.cluster import connect_to_ray
from tests.support.bars import make_bar_dataset
from tests.support.training import create_dataset


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with connect_to_ray(Workspace.from_path(tmp_path_factory.mktemp("workspace")), RaySettings()):
        yield


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    parts = {split: make_bar_dataset(2400 if split == "train" else 60, seed) for seed, split in enumerate(SPLITS)}
    return create_dataset(tmp_path_factory.mktemp("dataset"), "abc", parts)
