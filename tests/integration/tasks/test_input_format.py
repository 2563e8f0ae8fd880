"""The first release pins the input format, and only the settings change it."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from hoplite_core.delivery.repository.ledger import Ledger, ReleaseRecord
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings
from hoplite_tasks.stages.prepare_data import prepare_data
from tests.support.datasets import get_split_by_path, make_image_files, write_source
from tests.support.delivery import make_package
from tests.support.images import encode_image

GRAY_IMAGES = make_image_files("cat", "dog", shape=(8, 8))


@pytest.fixture
def workspace(tmp_path):
    return Workspace.from_path(tmp_path / "workspace")


def prepare_source(workspace, **settings):
    settings = HopliteSettings.model_validate({"sources": ["source"], "threats": [{"eps": 0.1}], **settings})
    return prepare_data(workspace, "pets", settings, workspace.get_log_file("pets"))


def add_release(workspace, shape, **manifest_fields):
    package = make_package(name="pets", shape=shape)
    package = replace(package, manifest=package.manifest.model_copy(update=manifest_fields))
    Ledger(workspace.ledger_file).add_release(package, ReleaseRecord())


def test_prepare_data_preserves_released_channels_until_setting_changes(workspace):
    source = write_source(workspace.root / "source", GRAY_IMAGES)
    first = prepare_source(workspace).dataset
    first_splits = get_split_by_path(first)
    add_release(workspace, first.shape)

    unchanged = prepare_source(workspace)
    assert unchanged.is_reused
    assert unchanged.dataset.version == first.version

    gray_noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8))
    write_source(source, {"cat/lossy.webp": encode_image(gray_noise, "WEBP")})
    with_webp = prepare_source(workspace)
    assert with_webp.dataset.shape == (1, 8, 8)
    assert with_webp.warnings == []
    assert get_split_by_path(with_webp.dataset).keys() - first_splits.keys() == {"cat/lossy.webp"}

    write_source(source, make_image_files("cat", "dog", count=3, start=100))
    desaturated = prepare_source(workspace)
    desaturated_splits = get_split_by_path(desaturated.dataset)
    assert desaturated.dataset.shape == (1, 8, 8)
    assert "6 of 31" in desaturated.format_first_warning()
    assert "channels = 3" in desaturated.format_first_warning()

    colour = prepare_source(workspace, channels=3)
    assert colour.dataset.shape == (3, 8, 8)
    assert colour.warnings == []
    assert get_split_by_path(colour.dataset) == desaturated_splits == desaturated_splits | first_splits


def test_prepare_data_rebuilds_dataset_differing_from_only_withdrawn_release(workspace):
    write_source(workspace.root / "source", GRAY_IMAGES)
    first = prepare_source(workspace).dataset
    first_splits = get_split_by_path(first)
    add_release(workspace, first.shape._replace(channels=3, height=12))
    Ledger(workspace.ledger_file).withdraw_release("pets", 1)
    (workspace.get_data_directory("pets") / "default-size.json").unlink()

    rebuilt = prepare_source(workspace).dataset

    assert rebuilt.shape == (3, 12, 8)
    assert get_split_by_path(rebuilt) == first_splits


def test_prepare_data_preserves_released_pixel_range_until_setting_changes(workspace):
    rng = np.random.default_rng(0)

    def write_images(bit_depth, indices):
        for index in indices:
            image = Image.fromarray(rng.integers(0, 2**bit_depth, (8, 8), np.uint16))
            write_source(workspace.root / "source", {f"{('cat', 'dog')[index % 2]}/{index}.png": encode_image(image)})

    write_images(12, range(24))
    first = prepare_source(workspace).dataset
    assert first.train.images.max() == 255
    add_release(workspace, first.shape, pixel_ranges=first.pixel_ranges)
    write_images(14, range(24, 30))

    pinned = prepare_source(workspace)
    assert pinned.dataset.pixel_ranges.uint16 == (0, 4095)
    assert pinned.dataset.version == first.version
    assert pinned.rejected_count == 6

    widened = prepare_source(workspace, pixel_range=[0, 16383])
    assert widened.dataset.pixel_ranges.uint16 == (0, 16383)
    assert widened.rejected_count == 0
