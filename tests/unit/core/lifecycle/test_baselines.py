"""A baseline release that has other classes and another input size than the challenger."""

from types import SimpleNamespace

import numpy as np
import pytest

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from hoplite_core.images.transforms import encode_png
from hoplite_core.images.types import ImageSize
from hoplite_core.lifecycle.baselines import Baseline
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings
from tests.support.bars import BAR_SHAPE, make_bar_dataset
from tests.support.datasets import write_source
from tests.support.delivery import make_package


def test_convert_images_decodes_sources_at_release_image_size(tmp_path):
    originals = make_bar_dataset(90)
    files = {
        f"{'abc'[label]}/{index}.png": encode_png(originals.images[index])
        for index, label in enumerate(originals.labels)
    }
    source = write_source(tmp_path / "source", files)
    with open_sources([str(source)], tmp_path) as source_index:
        ingested = ingest_images(source_index, ImageSize(8, 8), tmp_path / "ingested")
        clean_dataset(ingested, SplitTable()).write(tmp_path / "dataset")
    dataset = Dataset.open(tmp_path / "dataset")
    settings = HopliteSettings(sources=[str(source)], threats=[{"eps": 0.1}])
    context = RunContext.create(Workspace.from_path(tmp_path / "workspace"), "bars", settings, "first")
    baseline = Baseline(SimpleNamespace(manifest=make_package(shape=BAR_SHAPE, classes=["c", "a"]).manifest), [])
    shared_images = dataset.gate.take(baseline.select_indices(dataset, dataset.gate))

    converted = baseline.convert_images(context, dataset, shared_images)

    indices = [int(path.split("/")[-1].removesuffix(".png")) for path in converted.paths]
    assert len(indices) == 6
    assert np.array_equal(converted.images, originals.images[indices])
    assert converted.labels.tolist() == [{2: 0, 0: 1}[label] for label in originals.labels[indices]]

    next(source.rglob(f"{indices[0]}.png")).unlink()
    with pytest.raises(HopliteError, match=f"{indices[0]}.png"):
        baseline.convert_images(context, dataset, shared_images)
