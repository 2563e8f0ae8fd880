"""Small datasets of noise images. An image's number is its random seed, so different numbers give different pixels."""

import io
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.dataset import SPLITS, Dataset
from hoplite_core.datasets.ingest import ingest_images, measure_image_size
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from tests.support.images import encode_image


def make_random_pixels(number, shape=(8, 8, 3)):
    return np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8)


def make_image_bytes(number, shape=(8, 8, 3), file_format="PNG"):
    return encode_image(Image.fromarray(make_random_pixels(number, shape)), file_format)


def iter_numbered_paths(directories, count, start):
    """Yield the number and the path DIRECTORY/NUMBER.png of `count` images for each directory, from `start`."""
    repeated_directories = (directory for directory in directories for _ in range(count))
    for number, directory in enumerate(repeated_directories, start):
        yield number, f"{directory}/{number}.png"


def make_image_files(*directories, count=12, start=0, shape=(8, 8, 3)):
    """Return the content of `count` files DIRECTORY/NUMBER.png for each directory, by path."""
    return {path: make_image_bytes(number, shape) for number, path in iter_numbered_paths(directories, count, start)}


def make_empty_files(*paths):
    """Return empty files by path, for tests that decode nothing."""
    return dict.fromkeys(paths, b"")


def encode_idx(array):
    header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def encode_npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def make_code_page_files():
    """Return 24 images of two classes, whose label table is encoded as cp1252."""
    images = make_image_files("images", count=24)
    rows = [f"{path},{'Fußgänger' if index % 2 else 'Straßenschäden'}" for index, path in enumerate(images)]
    return images | {"labels.csv": "\n".join(["file,label", *rows]).encode("cp1252")}


def write_source(target, files):
    """Write `files` as a zip, a tar or a directory, depending on the suffix of `target`. Return `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix == ".zip":
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif ".tar" in target.suffixes:
        compression = target.suffix.removeprefix(".").removeprefix("tar")
        with tarfile.open(target, f"w:{compression}") as archive:
            for name, content in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    else:
        for name, content in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)
    return target


def open_paths(*sources, **options):
    """Call `open_sources` with paths or strings that are absolute or relative to the current directory."""
    return open_sources([str(source) for source in sources], Path(), **options)


def list_samples(*sources):
    """Return the label and the split of each sample, by path."""
    with open_paths(*sources) as source_index:
        return {sample.path: (sample.label, sample.split) for sample in source_index.samples}


def get_rejection_reasons(*sources):
    """Return the reason for each file that is rejected before decoding, by path."""
    with open_paths(*sources) as source_index:
        return {issue.path: issue.reason for issue in source_index.rejected}


def list_classes(*sources):
    with open_paths(*sources) as source_index:
        return source_index.classes


def build_dataset(parent_directory, *sources, table=None, size=None):
    """Ingest, clean and write `sources`. Return the `Dataset`, and the reason for each rejected file by path."""
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    with open_paths(*sources) as source_index:
        ingested = ingest_images(source_index, size or measure_image_size(source_index), directory / "ingested")
    result = clean_dataset(ingested, table or SplitTable())
    result.check_trainable()
    result.write(directory / "dataset")
    return Dataset.open(directory / "dataset"), {issue.path: issue.reason for issue in result.report.rejected}


def get_split_by_path(dataset):
    return {path: split for split in SPLITS for path in getattr(dataset, split).paths}


def get_image_by_path(dataset):
    """Return the class name and the pixels of each image, by path."""
    parts = [getattr(dataset, split) for split in SPLITS]
    return {
        path: (dataset.classes[label], image)
        for part in parts
        for path, label, image in zip(part.paths, part.labels, part.images, strict=True)
    }
