"""Selection of a dataset's default image size, and of its pixel ranges for images of more than 8 bits."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hoplite_core.images.bit_depth import get_finite_extrema, infer_range
from hoplite_core.images.decode import ImageSource, decode_raw_samples
from hoplite_core.images.pixel_ranges import COMMON_BIT_DEPTHS, PixelRanges, ValueRange
from hoplite_core.images.types import ImageSize

MAX_MEASURED_IMAGES = 200

_NATIVE_SIDES = range(8, 97)
_SMALL_SIDE = 32
_LARGE_SIDE = 64
# A few stray files must not set the range of the others, or the preprocessing of an 8-bit dataset.
_MIN_IMAGE_FRACTION = 0.02
_TYPICAL_QUANTILE = 0.99
_OUTLIER_FACTOR = 4


class ValueExtent(NamedTuple):
    """One image's declared or unambiguous range if it has one, and otherwise its extrema."""

    is_uint16: bool
    is_ambiguous: bool
    low: float
    high: float


def select_image_size(sizes: Sequence[ImageSize]) -> ImageSize:
    """Return the size that all `sizes` share, if both sides are in `_NATIVE_SIDES`.

    Otherwise return 64x64, or 32x32 if the median shorter side is below 64 pixels.
    """
    if len(set(sizes)) == 1 and all(side in _NATIVE_SIDES for side in sizes[0]):
        return sizes[0]
    side = _LARGE_SIDE if sizes and statistics.median(map(min, sizes)) >= _LARGE_SIDE else _SMALL_SIDE
    return ImageSize(side, side)


def measure_extent(source: ImageSource) -> ValueExtent | None:
    """Return the extent of the values of `source`, or None if no pixel range applies or all values are zero.

    Raises:
        ImageDecodeError: The image cannot be decoded.
    """
    samples = decode_raw_samples(source)
    if samples is None:
        return None
    extrema = get_finite_extrema(samples.values)
    if extrema == (0, 0):
        return None
    is_uint16 = samples.values.dtype == np.uint16
    image_range = samples.declared_range or infer_range(samples.values)
    # Floats in [0, 1] may be the dark images of a dataset with a wider range, so their extrema are used.
    low, high = image_range if image_range and is_uint16 else extrema
    return ValueExtent(is_uint16=is_uint16, is_ambiguous=image_range is None, low=low, high=high)


def select_pixel_ranges(extents: Sequence[ValueExtent], image_count: int) -> PixelRanges:
    """Select the dataset's pixel ranges from `extents`, ignoring outliers.

    The uint16 range is the smallest of `COMMON_BIT_DEPTHS` that fits the values. The range of the other dtypes is
    their overall extrema, and is set only if one of those extents is ambiguous.
    """
    uint16_extents = _drop_outliers([extent for extent in extents if extent.is_uint16], image_count)
    uint16_range: ValueRange | None = None
    if uint16_extents:
        maximum = max(extent.high for extent in uint16_extents)
        uint16_range = (0.0, next(2.0**depth - 1 for depth in COMMON_BIT_DEPTHS if maximum < 2**depth))

    other_extents = _drop_outliers([extent for extent in extents if not extent.is_uint16], image_count)
    other_range: ValueRange | None = None
    if any(extent.is_ambiguous for extent in other_extents):
        low = min(extent.low for extent in other_extents)
        high = max(extent.high for extent in other_extents)
        other_range = (low, high) if low < high else None
    return PixelRanges(uint16_range, other_range)


def _drop_outliers(extents: Sequence[ValueExtent], image_count: int) -> list[ValueExtent]:
    """Drop the `extents` whose magnitude exceeds `_OUTLIER_FACTOR` times the `_TYPICAL_QUANTILE` of the magnitudes.

    Return an empty list if there are fewer extents than `_MIN_IMAGE_FRACTION` times `image_count`.
    """
    if not extents or len(extents) < _MIN_IMAGE_FRACTION * image_count:
        return []
    magnitudes = [max(-extent.low, extent.high) for extent in extents]
    limit = _OUTLIER_FACTOR * np.quantile(magnitudes, _TYPICAL_QUANTILE, method="lower")
    return [extent for extent, magnitude in zip(extents, magnitudes, strict=True) if magnitude <= limit]
