"""MNIST's IDX format: `NAME-images-idx3-ubyte` with `NAME-labels-idx1-ubyte`, optionally gzipped."""

import gzip
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO, cast

import numpy as np

from hoplite_core.datasets.archives import GZIP_SIGNATURE, wrap_read_errors
from hoplite_core.datasets.layouts.arrays import ImageArray, check_row_count
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.errors import HopliteError

DESCRIPTION = "IDX files"

_IDX_SUFFIX = re.compile(r"(?P<kind>images|labels)[-._]idx[0-9][-._]ubyte(\.gz)?(?=/|$)", re.IGNORECASE)
_UINT8_MAGIC = b"\0\0\x08"


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the `files` whose names have an IDX images or labels suffix."""
    return [file for file in files if _IDX_SUFFIX.search(file.name)]


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample]]:
    """Yield a sample for each image in `files`, or raise `HopliteError` if a file is invalid or unpaired."""
    pairs: dict[str, dict[str, SourceFile]] = defaultdict(dict)
    for file in files:
        if match := _IDX_SUFFIX.search(file.name):
            # A directory often has both a file and its gzipped original. Only the first is read.
            pairs[_IDX_SUFFIX.sub("", file.location)].setdefault(match["kind"].lower(), file)
    for pair in pairs.values():
        if len(pair) == 1:
            [(kind, file)] = pair.items()
            missing_suffix = "labels-idx1-ubyte" if kind == "images" else "images-idx3-ubyte"
            raise HopliteError(f"{file.location} has no matching {missing_suffix} file. Pass a directory with both.")
        labels = _read_labels(pair["labels"], exit_stack)
        stream, shape = _open_array(pair["images"], exit_stack)
        images = ImageArray(pair["images"], stream, offset_bytes=stream.tell(), shape=shape, dtype=np.dtype(np.uint8))
        yield from images.iter_samples(labels)


def _read_labels(file: SourceFile, exit_stack: ExitStack) -> list[str]:
    stream, shape = _open_array(file, exit_stack)
    if len(shape) != 1:
        raise HopliteError(f"The labels in {file.location} have shape {shape}. Save one integer per image.")
    with wrap_read_errors(file.location):
        labels = stream.read(shape[0] + 1)
        if len(labels) != shape[0]:
            raise EOFError(f"the file size does not match the header's label count of {shape[0]:,}")
    return [str(label) for label in labels]


def _open_array(file: SourceFile, exit_stack: ExitStack) -> tuple[IO[bytes], tuple[int, ...]]:
    """Open the IDX `file`, and return a stream that is positioned after the header, and the array's shape."""
    with wrap_read_errors(file.location):
        stream = exit_stack.enter_context(file.entry.open())
        # The suffix is unreliable, because browsers decompress downloads without renaming them.
        is_gzipped = stream.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
        stream.seek(0)
        if is_gzipped:
            stream = cast(IO[bytes], exit_stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")))
        try:
            magic, dimension_count = struct.unpack(">3sB", stream.read(4))
            if magic != _UINT8_MAGIC or dimension_count == 0:
                raise HopliteError(f"{file.location} is not an IDX file of unsigned bytes. Copy or download it again.")
            shape = struct.unpack(f">{dimension_count}I", stream.read(4 * dimension_count))
        except struct.error:
            raise EOFError("the file ends in its header") from None
    check_row_count(file, shape[0])
    return stream, shape
