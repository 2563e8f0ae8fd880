"""Numbered images that are smooth enough to survive JPEG compression, their near duplicates, and cleaning helpers."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.images.types import ImageSize
from tests.support.datasets import iter_numbered_paths, make_random_pixels, write_source
from tests.support.images import encode_image

# Each function encodes an image, unchanged or as a near duplicate.
VARIANTS = {
    "original": encode_image,
    "jpeg": lambda image: encode_image(image, "JPEG", quality=75),
    "smaller": lambda image: encode_image(image.resize((28, 28))),
    "brighter": lambda image: encode_image(image.point(lambda value: round(value * 1.1))),
    "combined": lambda image: encode_image(image.resize((90, 70)).point(lambda value: value + 8), "JPEG", quality=85),
}
BLANK_PNG = encode_image(Image.new("RGB", (40, 40), (200, 30, 30)))


def make_smooth_image(number):
    coarse_pixels = 40 + make_random_pixels(number, (5, 5, 3)) // 5 * 3
    return Image.fromarray(coarse_pixels).resize((40, 40), Image.Resampling.BICUBIC)


def make_noisy_copies(image, count, max_noise=3):
    """Return `count` HWC copies of `image`, each with different uniform noise."""
    noise = np.random.default_rng(0).integers(-max_noise, max_noise + 1, (count, *np.shape(image)))
    return (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)


def encode_smooth_image(number, variant="original"):
    return VARIANTS[variant](make_smooth_image(number))


def make_smooth_files(*directories, count=12, start=0, variant="original"):
    """Return the content of `count` files DIRECTORY/NUMBER.png for each directory, by path."""
    return {
        path: encode_smooth_image(number, variant) for number, path in iter_numbered_paths(directories, count, start)
    }


def parse_image_number(path):
    """Return the NUMBER of DIRECTORY/NUMBER.png or DIRECTORY/NUMBER-SUFFIX.png."""
    return int(Path(path).stem.partition("-")[0])


def clean_files(parent_directory, files, table=None, decisions=(), side=32):
    """Write `files` to a new subdirectory of `parent_directory`, ingest and clean them, and return the result."""
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    write_source(directory / "source", files)
    with open_sources(["source"], directory) as source_index:
        ingested = ingest_images(source_index, ImageSize(side, side), directory / "ingested")
    return clean_dataset(ingested, table or SplitTable(), decisions)


def get_splits(result):
    """Return the split of each kept image, by path."""
    return {record.path: split for split, records in result.records.items() for record in records}


def get_labels(result):
    """Return the label of each kept image, by path."""
    return {record.path: record.label for records in result.records.values() for record in records}


def get_issue_kinds(issues):
    """Return the kind of each issue, by path."""
    return {issue.path: issue.kind for issue in issues}
