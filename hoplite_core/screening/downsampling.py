"""Downsampling of images to the size at which they are screened."""

import math
import tempfile
from collections.abc import Iterator
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hoplite_core.images.types import ImageShape

_MAX_UNCHANGED_SIZE = 40
_TARGET_SIZE = 32
_MIN_SIZE = 8
_VALUES_PER_BATCH = 2**21


def downsample_to_memmap(images: Iterator[NDArray[np.uint8]], count: int, shape: ImageShape) -> NDArray[np.uint8]:
    """Downsample `count` images of `shape` into a memory-mapped temporary file, so that they need not fit in memory."""
    batch_size = math.ceil(_VALUES_PER_BATCH / math.prod(shape))
    output_shape = downsample_batch(torch.zeros(1, *shape)).shape[1:]
    with tempfile.TemporaryFile() as file:  # the mapping stays valid after the file is closed
        for batch in batched(images, batch_size, strict=False):
            file.write(downsample_batch(torch.from_numpy(np.stack(batch))).numpy().tobytes())
        return np.asarray(np.memmap(file, np.uint8, "r", shape=(count, *output_shape)))


def downsample_batch(images: Tensor) -> Tensor:
    """Resize the uint8 NCHW `images` if they are too large or too narrow to screen, or else return `images`.

    Averaging would erase a high-frequency trigger, so resized images get an extra channel that marks such patterns.
    """
    height, width = images.shape[2:]
    if max(height, width) <= _MAX_UNCHANGED_SIZE and min(height, width) >= _MIN_SIZE:
        return images
    size = (
        max(_MIN_SIZE, math.ceil(_TARGET_SIZE * height / max(height, width))),
        max(_MIN_SIZE, math.ceil(_TARGET_SIZE * width / max(height, width))),
    )
    pixels = images.float()
    # Second differences along both axes, which are zero on smooth areas and straight edges.
    differences = functional.pad(pixels, (1, 1, 1, 1), "replicate").diff(n=2, dim=2).diff(n=2, dim=3)
    high_frequencies = differences.abs_().amax(1, keepdim=True) / 8
    channels = [functional.adaptive_avg_pool2d(pixels, size), functional.adaptive_max_pool2d(high_frequencies, size)]
    return torch.cat(channels, 1).round_().byte()
