"""Ingesting and cleaning a benchmark's dataset, as `hoplite run` does but without screening."""

from collections.abc import Sequence
from pathlib import Path

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.ingest import ingest_images, measure_image_size
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.images.types import ImageSize
from hoplite_core.models.pretrained import PretrainedModelInfo


def open_dataset(directory: Path, sources: Sequence[str], pretrained: PretrainedModelInfo | None = None) -> Dataset:
    """Return the cleaned dataset of `sources`, in the input format of `pretrained`. It is cached in `directory`."""
    dataset_directory = directory / "dataset"
    ingested_directory = directory / "ingested"
    if not dataset_directory.exists():
        with open_sources(sources, Path.cwd()) as source_index:
            if pretrained:
                channels, height, width = pretrained.shape
                size = ImageSize(height, width)
                ingested = ingest_images(source_index, size, ingested_directory, channels, pretrained.resize_and_crop)
            else:
                ingested = ingest_images(source_index, measure_image_size(source_index), ingested_directory)
            clean_dataset(ingested, SplitTable()).write(dataset_directory)
    return Dataset.open(dataset_directory)
