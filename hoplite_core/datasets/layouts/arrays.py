"""Row-by-row reading of images that are stored in one array, for the IDX, NumPy and CIFAR layouts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
from PIL import Image

from hoplite_core.datasets.archives import wrap_read_errors
from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.names import infer_split
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.errors import HopliteError
from hoplite_core.images.bit_depth import quantize_to_uint8
from hoplite_core.images.decode import MAX_PIXELS
from hoplite_core.images.types import ImageDecodeError

MAX_ROWS = 2_000_000
_CHANNEL_COUNTS = (1, 3, 4)


def check_row_count(file: SourceFile, row_count: int) -> None:
    """Raise `HopliteError` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise HopliteError(f"{file.location} has {row_count:,} rows, and the limit is {MAX_ROWS:,}. Use a subset.")


@dataclass(frozen=True)
class ImageArray:
    """A C-ordered array of images in an open stream.

    Attributes:
        file: The file that contains the array.
        stream: The seekable, uncompressed content of the array's file.
        offset_bytes: The position of the first image in `stream`.
        shape: (N, H, W), (N, H, W, C) or (N, C, H, W).
        dtype: uint8, or a float type with values in [0, 1].
        gap_bytes: The number of bytes between consecutive images.
    """

    file: SourceFile
    stream: IO[bytes]
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    gap_bytes: int = 0

    @cached_property
    def _location(self) -> str:
        return self.file.location

    def iter_samples(
        self, labels: Sequence[str], split: Split | None = None, array_name: str = ""
    ) -> Iterator[tuple[SourceFile, Sample]]:
        """Yield a sample for each image.

        Args:
            labels: The label of each image.
            split: The samples' split, or None to infer it from the file's path.
            array_name: The name that distinguishes the array from others in its file.

        Raises:
            HopliteError: The dtype, the shape or the number of labels is invalid.
        """
        self._validate_array(len(labels))
        split = split or infer_split(*self.file.directories, self.file.name)
        path = f"{self.file.path}/{array_name}" if array_name else self.file.path
        for index, label in enumerate(labels):
            yield self.file, Sample(f"{path}#{index}", label, split, partial(self._load_image, index))

    def _validate_array(self, label_count: int) -> None:
        if self.dtype != np.uint8 and self.dtype.kind != "f":
            raise HopliteError(
                f"The images in {self._location} have dtype {self.dtype}. Save them as uint8, or as floats in [0, 1]."
            )
        channel_counts = [size for size in self.shape[1::2] if size in _CHANNEL_COUNTS]
        has_valid_axes = len(self.shape) == 3 or (len(self.shape) == 4 and len(channel_counts) == 1)
        if not has_valid_axes or 0 in self.shape[1:]:
            raise HopliteError(
                f"The images in {self._location} have shape {self.shape}. Save them as (count, height, width), "
                "or with one axis of 1, 3 or 4 channels just before the height or after the width."
            )
        if math.prod(self.shape[1:]) > MAX_PIXELS * math.prod(channel_counts):
            raise HopliteError(
                f"The images in {self._location} have shape {self.shape}, which is over {MAX_PIXELS:,} pixels each. "
                "Downscale the images."
            )
        if self.shape[0] != label_count:
            raise HopliteError(
                f"{self._location} has {self.shape[0]:,} images but {label_count:,} labels. Save one label per image."
            )
        if label_count:
            self._load_image(0)  # detects most out-of-range floats before ingest starts

    def _load_image(self, index: int) -> Image.Image:
        image_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with wrap_read_errors(self._location):
            self.stream.seek(self.offset_bytes + index * (image_bytes + self.gap_bytes))
            content = self.stream.read(image_bytes)
            if len(content) < image_bytes:
                raise EOFError(f"the data ends in image {index:,} of {self.shape[0]:,}")
            if index == self.shape[0] - 1:
                self.stream.read(1)  # gzip verifies its CRC only at the end of the stream
        pixels = np.frombuffer(content, self.dtype).reshape(self.shape[1:])
        if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.ndim == 3 and pixels.shape[2] == 1:
            pixels = pixels[:, :, 0]
        try:
            return Image.fromarray(quantize_to_uint8(pixels) if self.dtype.kind == "f" else pixels)
        except ImageDecodeError as error:
            # The whole array has the wrong scale. Rejecting only this image would keep the darkest ones, misread.
            raise HopliteError(
                f"Cannot read image {index} of {self._location}: {error.reason}. "
                "Save the images as uint8, or as floats in [0, 1] without normalization."
            ) from None
