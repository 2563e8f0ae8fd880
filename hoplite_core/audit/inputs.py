"""The images and labels of an audit: arrays passed in Python, or the samples of a source.

A source is read in its own order and without cleaning, so the clean accuracy matches what the model's owner measures.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from hoplite_core.audit.preprocessing import ResizeSpec, format_size
from hoplite_core.audit.warning_collector import WarningCollector
from hoplite_core.datasets.ingest import decode_samples
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.datasets.source_files import Sample
from hoplite_core.datasets.sources import SourceIndex
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.evaluation.evaluator import ImageArray, split_into_shards
from hoplite_core.images.decode import resize_image
from hoplite_core.images.pixel_ranges import PixelRanges, check_pixel_range
from hoplite_core.images.types import ImageDecodeError, ImageShape, ImageSize
from hoplite_core.models.execution import scale_to_unit_range, to_float_images

_CHANNEL_COUNTS = (1, 3, 4)
_NUMERIC_DTYPE_KINDS = "biuf"
_FLOAT32_TOLERANCE = 2e-7
_NO_READABLE_IMAGES = "No image of the source can be decoded. `hoplite inspect` lists the reason for each."


class ValidatedImages:
    """The first `limit` of the user's images, as float32 in [0, 1]. Only one slice is copied at a time.

    Raises:
        UsageError: `images` has an invalid shape, dtype or range.
    """

    def __init__(self, images: ImageArray, limit: int | None) -> None:
        image_count, *image_shape = _validate_shape(images)
        self._images = images
        self.shape = (min(image_count, limit or image_count), *image_shape)
        self.is_snapping_enabled = False  # whether slices pass through `snap_to_uint8_grid`
        shards = split_into_shards(self.shape[0], image_shape)
        extremes = torch.stack([torch.stack(self._read_slice(shard).aminmax()) for shard in shards])
        check_pixel_range(
            float(extremes.min()),
            float(extremes.max()),
            scaling_hint="Divide them by 255. If the model expects [0, 255], also pass std=1/255.",
            normalization_hint="Pass images that are not normalized, and the normalization as mean= and std=.",
        )

    def __getitem__(self, indices: slice, /) -> Tensor:
        images = self._read_slice(slice(*indices.indices(self.shape[0]))).clamp(0, 1)
        return snap_to_uint8_grid(images) if self.is_snapping_enabled else images

    def _read_slice(self, indices: slice) -> Tensor:
        batch = self._images[indices]
        if not isinstance(batch, Tensor):
            dtype = np.asarray(batch).dtype
            if dtype.kind not in _NUMERIC_DTYPE_KINDS:
                raise UsageError(f"images has dtype {dtype}. Pass uint8, or floats in [0, 1].")
            batch = torch.from_numpy(np.array(batch, order="C"))
        return to_float_images(batch, batch.device)


@dataclass(frozen=True)
class DiskImageArray:
    """Decoded uint8 NCHW images in a file. Unlike a memory map, it keeps no page resident after a read."""

    file: IO[bytes]
    shape: tuple[int, ...]

    def __getitem__(self, indices: slice, /) -> NDArray[np.uint8]:
        start, stop, _ = indices.indices(self.shape[0])
        image_bytes = math.prod(self.shape[1:])
        self.file.seek(start * image_bytes)
        content = bytearray(self.file.read((stop - start) * image_bytes))
        return np.frombuffer(content, np.uint8).reshape(-1, *self.shape[1:])


@dataclass(frozen=True)
class ImageSubset:
    """The images of `images` at `indices`. Only one slice is copied at a time."""

    images: ImageArray
    indices: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.images.shape[1:]

    def __getitem__(self, indices: slice, /) -> NDArray[Any]:
        return np.concatenate([self.images[index : index + 1] for index in self.indices[indices]])


def snap_to_uint8_grid(images: Tensor) -> Tensor:
    """Round each value of `images` that is within float32 rounding error of a multiple of 1/255 to that multiple."""
    nearest = scale_to_unit_range((images * 255).round())
    return torch.where((images - nearest).abs() < _FLOAT32_TOLERANCE, nearest, images)


def parse_labels(labels: Any, image_count: int) -> NDArray[np.int64]:
    """Convert `labels`, a list, array or tensor of class indices, to an array of shape (image_count,).

    Raises:
        UsageError: `labels` does not have one integer per image.
    """
    array = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise UsageError(
            f"labels has shape {array.shape}. Pass one class index per image; for one-hot labels, labels.argmax(1)."
        )
    if len(array) != image_count:
        raise UsageError(f"Got {image_count:,} images and {len(array):,} labels. Pass one label per image.")
    if array.dtype.kind not in _NUMERIC_DTYPE_KINDS or not (np.isfinite(array) & (array == np.rint(array))).all():
        raise UsageError(
            f"labels has non-integer values of dtype {array.dtype}. Pass the output index of each image's class."
        )
    return array.reshape(-1).astype(np.int64)


def select_samples(source: SourceIndex, release_title: str | None, collector: WarningCollector) -> Sequence[Sample]:
    """Return the test split of `source`, or else its validation split, or else all samples."""
    if source.rejected:
        descriptions = (f"{issue.path} ({issue.reason})" for issue in source.rejected)
        collector.warn(f"Excluded from the audit: {format_truncated_list(descriptions, max_count=3)}.")
    for split in ("test", "validation"):
        if held_out := [sample for sample in source.samples if sample.split == split]:
            return held_out
    if release_title:
        collector.warn(
            f"The source has no test split, so all its images are used. Any that {release_title} was trained on "
            "inflate its accuracy. Pass only held-out images."
        )
    elif any(sample.split == "train" for sample in source.samples):
        collector.warn(
            "The source has no test split, so all its images are used, including the training images. "
            "Pass only held-out images.",
            inconclusive_reason="the source has no test or validation split, so training images were used",
        )
    return source.samples


def infer_image_shape(samples: Iterable[Sample], limit: int | None, *, require_uniform_size: bool) -> ImageShape:
    """Return the size of the first readable image in `samples`, with the maximum channel count of the first `limit`."""
    decoded = decode_samples(samples, lambda image: ImageShape(len(image.getbands()), image.height, image.width))
    shapes = dict.fromkeys(islice((shape for _, shape in decoded if isinstance(shape, ImageShape)), limit))
    sizes = list(dict.fromkeys(ImageSize(shape.height, shape.width) for shape in shapes))
    if not sizes:
        raise HopliteError(_NO_READABLE_IMAGES)
    if require_uniform_size and len(sizes) > 1:
        raise UsageError(
            f"The images have different sizes, such as {format_size(sizes[0])} and {format_size(sizes[1])}, and the "
            "model declares no input size. Pass --resize, and --crop if it was trained with one."
        )
    return ImageShape(max(shape.channels for shape in shapes), *sizes[0])


def decode_to_disk(
    samples: Iterable[Sample],
    file: IO[bytes],
    *,
    resize_spec: ResizeSpec,
    channel_count: int,
    pixel_ranges: PixelRanges | None,
    collector: WarningCollector,
    limit: int | None = None,
) -> tuple[DiskImageArray, list[Sample]]:
    """Decode the first `limit` readable `samples` into `file`, and return the images and the decoded samples."""
    shape = ImageShape(channel_count, *resize_spec.size)

    def resize_sample(image: Image.Image) -> NDArray[np.uint8]:
        return resize_image(image, shape, resize_spec.transform)

    size_hint = None if resize_spec.transform else resize_spec.size
    decoded_samples: list[Sample] = []
    errors: list[str] = []
    for sample, pixels in decode_samples(samples, resize_sample, size_hint, pixel_ranges):
        if isinstance(pixels, ImageDecodeError):
            errors.append(f"{sample.path} ({pixels.reason})")
            continue
        file.write(pixels.tobytes())
        decoded_samples.append(sample)
        if len(decoded_samples) == limit:
            break
    if not decoded_samples:
        raise HopliteError(_NO_READABLE_IMAGES)
    if errors:
        collector.warn(f"Skipped unreadable images: {format_truncated_list(errors, max_count=3)}.")
    return DiskImageArray(file, (len(decoded_samples), *shape)), decoded_samples


def _validate_shape(images: ImageArray) -> tuple[int, ...]:
    if not hasattr(images, "shape"):
        raise UsageError(f"images is a {type(images).__name__}. Stack the images into one NCHW tensor or array.")
    shape = tuple(images.shape)
    if len(shape) != 4:
        message = f"images has shape {shape}, but must be NCHW (count, channels, height, width)."
        if len(shape) == 3:
            message += " Use images[:, None] for grayscale images, or images[None] for a single image."
        raise UsageError(message)
    if 0 in shape:
        raise UsageError(f"images is empty: its shape is {shape}.")
    if shape[1] > max(_CHANNEL_COUNTS) and shape[3] in _CHANNEL_COUNTS:
        method = "permute" if isinstance(images, Tensor) else "transpose"
        raise UsageError(f"images has shape {shape}, which is NHWC. Pass NCHW: images.{method}(0, 3, 1, 2).")
    return shape
