"""CIFAR's binary batches. A record is the label, then 32x32 pixels as planes of red, green and blue.

CIFAR-10     data_batch_N.bin and test_batch.bin, with the names in batches.meta.txt
CIFAR-100    train.bin and test.bin, with a coarse label before the fine one; the names are in fine_label_names.txt
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from hoplite_core.datasets.archives import wrap_read_errors
from hoplite_core.datasets.layouts.arrays import ImageArray, check_row_count
from hoplite_core.datasets.names import infer_split
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.datasets.tables import normalize_text, read_text
from hoplite_core.errors import HopliteError

DESCRIPTION = "CIFAR's binary batches"

_IMAGE_SHAPE = (3, 32, 32)
_IMAGE_BYTES = math.prod(_IMAGE_SHAPE)
_RECORDS_PER_READ = 1024
_CIFAR10_BATCH_NAME = re.compile(r"(data_batch_[0-9]+|test_batch)\.bin")
_CIFAR10_NAMES_FILE = "batches.meta.txt"
_CIFAR100_BATCH_NAMES = {"train.bin", "test.bin"}
_CIFAR100_NAMES_FILE = "fine_label_names.txt"
_UNSUPPORTED_BATCH_NAME = re.compile(r"(?:(?P<cifar10>data_batch_[0-9]+|test_batch)|train|test)(?P<matlab>\.mat)?")


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the binary batches in `files`. Raise `HopliteError` if a source has only the Python or MATLAB version."""
    cifar100_directories = {file.directories for file in files if file.path.endswith(_CIFAR100_NAMES_FILE)}

    def is_batch(file: SourceFile) -> bool:
        if file.name in _CIFAR100_BATCH_NAMES:  # these names are too generic to be sufficient
            has_whole_records = file.entry.size > 0 and file.entry.size % (_IMAGE_BYTES + 2) == 0
            return file.directories in cifar100_directories or has_whole_records
        return _CIFAR10_BATCH_NAME.fullmatch(file.name) is not None

    batches = [file for file in files if file.path.endswith(".bin") and is_batch(file)]
    _reject_unsupported_version(files, batches)
    return batches


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample]]:
    """Yield a sample for each record in `files`. CIFAR-100 samples use the fine label."""
    for file in files:
        label_bytes = 2 if file.name in _CIFAR100_BATCH_NAMES else 1
        record_bytes = label_bytes + _IMAGE_BYTES
        record_count, remainder = divmod(file.entry.size, record_bytes)
        check_row_count(file, record_count)
        with wrap_read_errors(file.location):
            stream = exit_stack.enter_context(file.entry.open())
            if remainder or not record_count:
                raise EOFError(
                    f"the file's {file.entry.size:,} bytes are not a sequence of {record_bytes:,}-byte records"
                )
            labels = b"".join(
                stream.read(_RECORDS_PER_READ * record_bytes)[label_bytes - 1 :: record_bytes]
                for _ in range(0, record_count, _RECORDS_PER_READ)
            )
        images = ImageArray(
            file,
            stream,
            offset_bytes=label_bytes,
            shape=(record_count, *_IMAGE_SHAPE),
            dtype=np.dtype(np.uint8),
            gap_bytes=label_bytes,
        )
        yield from images.iter_samples([str(label) for label in labels], infer_split(file.name) or "train")


def read_stored_class_names(files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, list[str]]]:
    """Yield each CIFAR class-names file in `files` with the list of names, in class id order."""
    for file in files:
        if file.path.endswith((_CIFAR10_NAMES_FILE, _CIFAR100_NAMES_FILE)):
            yield file, [name for line in read_text(file).split("\n") if (name := normalize_text(line))]


def _reject_unsupported_version(files: Sequence[SourceFile], batches: Sequence[SourceFile]) -> None:
    """Raise `HopliteError` if `files` has a Python or MATLAB batch.

    No error is raised if the batch's source also has an image file or one of the binary `batches`.
    """
    for file in files:
        match = _UNSUPPORTED_BATCH_NAME.fullmatch(file.name)
        if not match or not (match["cifar10"] or "cifar-100" in file.location):
            continue
        if any(other.source == file.source and (other in batches or other.is_image()) for other in files):
            return
        version = "MATLAB version" if match["matlab"] else "Python version, a pickle, which can run code when loaded"
        raise HopliteError(
            f"{file.location} is from CIFAR's {version}. Use the binary version from the same page: "
            "cifar-10-binary.tar.gz or cifar-100-binary.tar.gz."
        )
