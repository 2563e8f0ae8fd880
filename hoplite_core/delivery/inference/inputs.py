"""Converting a consumer's paths, bytes, files, PIL images and arrays to batches of the model's input shape."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoplite_core.errors import UsageError
from hoplite_core.images.batch import read_images
from hoplite_core.images.bit_depth import quantize_to_uint8, scale_samples
from hoplite_core.images.decode import check_pixel_count, read_image
from hoplite_core.images.pixel_ranges import PixelRanges, check_pixel_range
from hoplite_core.images.raw_samples import RawSamples
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageDecodeError, ImageShape, try_decode_image

ImageInput = str | os.PathLike[str] | bytes | bytearray | BinaryIO | Image.Image | NDArray[Any]

# Each of these is one input, although it is iterable.
_SingleInput = str | bytes | bytearray | memoryview | io.IOBase | np.ndarray
_FILES_PER_DECODE_BATCH = 32


def iter_batches(
    sources: ImageInput | Iterable[ImageInput],
    shape: ImageShape,
    preprocessing: ResizeAndCrop | None,
    batch_size: int,
    pixel_ranges: PixelRanges | None = None,
) -> Iterator[NDArray[np.float32]]:
    """Decode and resize `sources` lazily, and yield float32 NCHW batches in [0, 1] of at most `batch_size` images.

    Raises:
        UsageError: A source has an unsupported type, or an array has an ambiguous layout or range.
        ImageDecodeError: A source cannot be decoded.
    """
    images = _ImageLoader(shape, preprocessing, pixel_ranges).iter_images(sources)
    for batch in batched(images, batch_size, strict=False):
        if all(image.dtype == np.uint8 for image in batch):
            yield to_unit_range(np.array(batch))
        else:
            yield np.array([to_unit_range(image) if image.dtype == np.uint8 else image for image in batch], np.float32)


def to_unit_range(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.divide(pixels, 255, dtype=np.float32)


def check_unit_range(pixels: NDArray[Any]) -> None:
    """Raise `UsageError` unless all of `pixels` are in [0, 1], up to rounding."""
    if pixels.size:
        check_pixel_range(float(pixels.min()), float(pixels.max()))


@dataclass(frozen=True)
class _ImageLoader:
    """Loads sources as CHW images of the model's shape, either uint8 or floats in [0, 1]."""

    shape: ImageShape
    preprocessing: ResizeAndCrop | None
    pixel_ranges: PixelRanges | None

    def iter_images(self, sources: ImageInput | Iterable[ImageInput]) -> Iterator[NDArray[Any]]:
        iterable = sources if isinstance(sources, Iterable) and not isinstance(sources, _SingleInput) else [sources]
        # Error messages number the sources from 1. The Java and R clients parse that number.
        numbered_sources: Iterator[tuple[int, Any]] = enumerate(map(_read_binary_source, iterable), start=1)
        for is_file, group in groupby(numbered_sources, lambda item: isinstance(item[1], str | os.PathLike | bytes)):
            if is_file:
                for numbered_files in batched(group, _FILES_PER_DECODE_BATCH, strict=False):
                    yield from self._decode_files(numbered_files)
            else:
                for number, source in group:
                    yield from self._convert_object(number, source)

    def _decode_files(self, numbered_files: Iterable[tuple[int, Any]]) -> Iterator[NDArray[np.uint8]]:
        files = {number: file if isinstance(file, bytes) else Path(file) for number, file in numbered_files}
        results = read_images(list(files.values()), self.shape, self.preprocessing, self.pixel_ranges)
        for (number, file), result in zip(files.items(), results, strict=True):
            yield _require_decoded_image(result, number, file)

    def _convert_object(self, number: int, source: object) -> Iterator[NDArray[Any]]:
        if isinstance(source, np.ndarray):
            yield from self._convert_array(source)
        elif isinstance(source, Image.Image):
            result = try_decode_image(
                lambda image: read_image(image, self.shape, self.preprocessing, self.pixel_ranges), source
            )
            yield _require_decoded_image(result, number, source)
        else:
            raise UsageError(
                "An image must be a path, the bytes of a file, a PIL image or a NumPy array, "
                f"got {type(source).__name__}."
            )

    def _convert_array(self, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
        images = _view_as_nhwc(array, self.shape)
        check_pixel_count(math.prod(images.shape[1:3]))
        if array.dtype == np.uint16 and self.pixel_ranges and self.pixel_ranges.uint16:
            for image in images:
                yield self._resize_image(_scale_uint16(image, self.pixel_ranges))
        else:
            _check_dtype_and_range(array)
            yield from map(self._resize_image, images)

    def _resize_image(self, image: NDArray[Any]) -> NDArray[Any]:
        """Convert the HWC `image` to CHW with the model's input shape."""
        channels_first = image.transpose(2, 0, 1)
        if channels_first.shape == self.shape:
            # Quantizing or cropping would alter an adversarial example that the caller is testing.
            return channels_first.copy()  # a generator may reuse the array
        if image.dtype != np.uint8:
            image = quantize_to_uint8(image)
        pil_image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        return read_image(pil_image, self.shape, self.preprocessing)


def _read_binary_source(source: object) -> object:
    """Return the content of a binary file or buffer as `bytes`, and any other source unchanged."""
    if isinstance(source, io.BufferedIOBase | io.RawIOBase):
        return source.read()
    return bytes(source) if isinstance(source, bytearray | memoryview) else source


def _require_decoded_image(
    result: NDArray[np.uint8] | ImageDecodeError, number: int, source: object
) -> NDArray[np.uint8]:
    if isinstance(result, ImageDecodeError):
        raise ImageDecodeError(result.reason, str(source) if isinstance(source, Path) else f"image {number}")
    return result


def _scale_uint16(image: NDArray[np.uint16], pixel_ranges: PixelRanges) -> NDArray[np.uint8]:
    """Scale the 16-bit HWC `image` to uint8. An alpha channel is assumed to use all 16 bits."""
    alpha = (image[..., 3:] >> 8).astype(np.uint8)
    return np.concatenate([scale_samples(RawSamples(image[..., :3]), pixel_ranges), alpha], axis=2)


def _check_dtype_and_range(pixels: NDArray[Any]) -> None:
    if pixels.dtype.kind == "f":
        check_unit_range(pixels)
    elif pixels.dtype != np.uint8:
        raise UsageError(f"The scale of {pixels.dtype} pixels is ambiguous. Pass uint8, or floats from 0 to 1.")


def _view_as_nhwc(array: NDArray[Any], shape: ImageShape) -> NDArray[Any]:
    """Infer the layout of `array` and return an NHWC view. Raise `UsageError` unless exactly one layout fits."""
    view_by_layout = {}
    if array.ndim == 2:
        if array.shape[1] == math.prod(shape):
            raise UsageError(
                f"An array of shape {array.shape} looks like flattened images. Reshape the array to NCHW or NHWC."
            )
        view_by_layout["one grayscale image"] = array[None, :, :, None]
    elif array.ndim in (3, 4):
        batch = array[None] if array.ndim == 3 else array
        if batch.shape[3] in (1, 3, 4):
            view_by_layout["channels last"] = batch
        if batch.shape[1] in (1, 3):
            view_by_layout["channels first"] = batch.transpose(0, 2, 3, 1)
        if array.ndim == 3 and shape.channels == 1 and len(array) != 1 and "channels last" not in view_by_layout:
            view_by_layout[f"{len(array)} grayscale images"] = array[..., None]

    if len(view_by_layout) > 1:
        raise UsageError(
            f"An array of shape {array.shape} is ambiguous: it could be {' or '.join(view_by_layout)}. "
            "Pass a list of PIL images, or of 2-D arrays if they are grayscale."
        )
    images = next(iter(view_by_layout.values()), None)
    if images is None or 0 in images.shape[1:]:
        raise UsageError(
            f"An array of shape {array.shape} is not an image or a batch. Use HW, HWC, CHW, NHWC or NCHW, "
            "with 1 or 3 channels."
        )
    return images
