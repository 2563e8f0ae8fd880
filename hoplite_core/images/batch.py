"""Decoding of many images in one call, with a process-wide limit on concurrent decodes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import BoundedSemaphore

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoplite_core.images.decode import read_and_hash_image, read_image
from hoplite_core.images.pixel_ranges import PixelRanges
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import HeightWidth, ImageDecodeError, ImageShape, try_decode_image
from hoplite_core.utils.threads import map_in_threads

HashedImage = tuple[NDArray[np.uint8], str]  # CHW pixels and the content hash

SMALL_BATCH_IMAGES = 8
_MAX_SMALL_FILE_BYTES = 2**14
_THREAD_COUNT = min(os.process_cpu_count() or 1, 8)
# One decode can take a gigabyte, so all callers share these limits. Small batches do not queue behind large ones.
_large_batch_semaphore = BoundedSemaphore(_THREAD_COUNT)
_small_batch_semaphore = BoundedSemaphore(_THREAD_COUNT)


def read_images(
    files: Sequence[Path | bytes],
    shape: ImageShape,
    preprocessing: ResizeAndCrop | None,
    pixel_ranges: PixelRanges | None = None,
) -> list[NDArray[np.uint8] | ImageDecodeError]:
    """Return the result or the error of `read_image` for each file, decoding large files in threads."""
    semaphore = _large_batch_semaphore if len(files) > SMALL_BATCH_IMAGES else _small_batch_semaphore
    read_source = partial(read_image, shape=shape, preprocessing=preprocessing, pixel_ranges=pixel_ranges)
    sources = [_load_file_if_small(file) for file in files]

    def read_image_at(index: int) -> NDArray[np.uint8] | ImageDecodeError:
        with semaphore:
            return try_decode_image(read_source, sources[index])

    # Threads help only with large files: a small one spends most of its time holding the GIL.
    large_indices = [index for index, source in enumerate(sources) if not _is_small_file(source)]
    results: dict[int, NDArray[np.uint8] | ImageDecodeError] = {}
    if len(large_indices) > 1:
        results.update(zip(large_indices, map_in_threads(read_image_at, large_indices, _THREAD_COUNT), strict=True))
    return [results[index] if index in results else read_image_at(index) for index in range(len(sources))]


def read_and_hash_images(
    sources: Sequence[bytes | Image.Image],
    size: HeightWidth,
    channels: int | None,
    preprocessing: ResizeAndCrop | None,
    pixel_ranges: PixelRanges | None = None,
) -> list[HashedImage | ImageDecodeError]:
    """Return the result or the error of `read_and_hash_image` for each source, on the calling thread."""
    read_source = partial(
        read_and_hash_image, size=size, channels=channels, preprocessing=preprocessing, pixel_ranges=pixel_ranges
    )
    return [try_decode_image(read_source, source) for source in sources]


def _load_file_if_small(source: Path | bytes) -> Path | bytes:
    if isinstance(source, Path):
        with suppress(OSError, ValueError), source.open("rb") as file:  # the decoder reports the error
            content = file.read(_MAX_SMALL_FILE_BYTES + 1)
            if _is_small_file(content):
                return content
    return source


def _is_small_file(source: Path | bytes) -> bool:
    return isinstance(source, bytes) and len(source) <= _MAX_SMALL_FILE_BYTES
