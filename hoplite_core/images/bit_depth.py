"""Scaling of 16-bit, 32-bit and float samples to uint8.

Pillow's own conversion clips instead of scaling, which turns a 16-bit image white and a float image black.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile

from hoplite_core.images.pixel_ranges import (
    COMMON_BIT_DEPTHS,
    FULL_UINT16_RANGE,
    PixelRanges,
    ValueRange,
    is_in_unit_range,
)
from hoplite_core.images.raw_samples import RawSamples, is_unsigned_tiff
from hoplite_core.images.types import ImageDecodeError

_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation tag
_UINT8_TO_UINT16 = 257
_LOW_DEPTH_OPAQUE_ALPHAS = (3, 15, 63)  # the high byte of an opaque alpha of 10, 12 or 14 bits
_RANGE_MARGIN = 0.1  # a sample is an outlier if it is outside the range by more than this fraction of its width
_MAX_OUTLIER_FRACTION = 0.01


def quantize_to_uint8(pixels: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Scale `pixels` from [0, 1] to 0..255 and round. Raise `ImageDecodeError` if a value is outside [0, 1]."""
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    if not is_in_unit_range(minimum, maximum):
        raise ImageDecodeError(f"float pixel values must be in [0, 1], got values from {minimum:g} to {maximum:g}")
    return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)


def scale_image(image: Image.Image, samples: RawSamples, ranges: PixelRanges) -> Image.Image:
    """Convert `image` to 8 bits by applying `scale_samples` to its `samples`. Transparency is preserved."""
    pixels = scale_samples(samples, ranges)
    if _is_inverted_tiff(image):
        pixels = ~pixels
    scaled = Image.fromarray(pixels)
    if image.has_transparency_data:
        alpha = np.asarray(apply_default_scaling(image).convert("RGBA").getchannel("A"))
        max_alpha = int(alpha.max())
        if max_alpha in _LOW_DEPTH_OPAQUE_ALPHAS:
            alpha = alpha * np.uint8(255 // max_alpha)
        scaled.putalpha(Image.fromarray(alpha))
    return scaled


def scale_samples(samples: RawSamples, ranges: PixelRanges) -> NDArray[np.uint8]:
    """Scale `samples` to 0..255 from `samples.declared_range`, or else `ranges`, or else `infer_range`.

    Raises:
        ImageDecodeError: There is no such range, or the samples do not fit it.
    """
    values = samples.values
    is_uint16 = values.dtype == np.uint16
    minimum, maximum = get_finite_extrema(values)
    value_range = samples.declared_range or (ranges.uint16 if is_uint16 else ranges.other) or infer_range(values)
    description = f"the {values.dtype} pixel values are from {minimum:g} to {maximum:g}"
    if value_range is None:
        raise ImageDecodeError(
            f"{description}, and neither the file nor the hoplite declares a pixel range; "
            "convert it to 8 bits, or train with `pixel_range` set in hoplite.toml"
        )
    low, high = value_range
    margin = _RANGE_MARGIN * (high - low)
    is_outlier = (values < np.float64(low - margin)) | (values > np.float64(high + margin))
    if np.mean(is_outlier) > _MAX_OUTLIER_FRACTION:
        raise ImageDecodeError(
            f"{description}, outside the hoplite's range of {low:g} to {high:g}; "
            "convert it to 8 bits, or train with another `pixel_range` in hoplite.toml"
        )
    if is_uint16:  # equal bins, so that a range of n bits is a right shift
        pixels: NDArray[np.uint8] = _build_lookup_table(low, high).take(values)
        return pixels
    return quantize_to_uint8(np.clip((values.astype(np.float64) - low) / (high - low), 0, 1))


@lru_cache(maxsize=8)
def _build_lookup_table(low: float, high: float) -> NDArray[np.uint8]:
    table: NDArray[np.uint8] = np.clip((np.arange(2**16) - low) * 256 // (high - low + 1), 0, 255).astype(np.uint8)
    return table


def infer_range(values: NDArray[Any]) -> ValueRange | None:
    """Return the range that one image's finite `values` imply, or None if it is ambiguous."""
    minimum = float(values.min())
    maximum = float(values.max())
    if values.dtype == np.uint16:
        is_full_range = maximum >= 2 ** COMMON_BIT_DEPTHS[-2] or not (values % _UINT8_TO_UINT16).any()
        return FULL_UINT16_RANGE if is_full_range else None
    if values.dtype.kind == "f" and is_in_unit_range(minimum, maximum):
        return 0, 1
    if minimum >= 0 and maximum <= 255 and np.array_equal(values.astype(np.uint8), values):
        return 0, 255
    return None


def get_finite_extrema(values: NDArray[Any]) -> ValueRange:
    """Return the minimum and maximum of `values`. Raise `ImageDecodeError` if either is NaN or infinite."""
    extrema = float(values.min()), float(values.max())
    if not np.isfinite(extrema).all():
        raise ImageDecodeError("some pixel values are NaN or infinite; replace them")
    return extrema


def apply_default_scaling(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float grayscale `image` to 8 bits. Return an image in any other mode unchanged.

    Content hashes, and releases without `pixel_ranges`, depend on the exact output.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    if isinstance(image, TiffImageFile):
        return Image.fromarray(_scale_tiff(image))
    if image.mode == "F":
        return Image.fromarray(quantize_to_uint8(np.asarray(image)))
    # Pillow widens the 16 bits of a PGM file to mode I. Otherwise that mode has no known range.
    if image.mode == "I" and image.format != "PPM":
        raise ImageDecodeError("32-bit integer pixels have no known range; convert them to uint8 or uint16")
    values = np.asarray(image)
    scaled = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in image.info:
        scaled.putalpha(Image.fromarray(values != image.info["transparency"]))
    return scaled


def _scale_tiff(image: TiffImageFile) -> NDArray[np.uint8]:
    values = np.asarray(image)
    pixels: NDArray[np.uint8]
    if image.mode.startswith("I;16"):
        bit_depth = image.tag_v2[BITSPERSAMPLE][0]  # 12 or 16
        pixels = (values >> (bit_depth - 8)).astype(np.uint8)
    else:
        pixels = _scale_without_declared_range(values.view(np.uint32) if is_unsigned_tiff(image) else values)
    return ~pixels if _is_inverted_tiff(image) else pixels


def _scale_without_declared_range(values: NDArray[np.int32 | np.uint32 | np.float32]) -> NDArray[np.uint8]:
    """Preserve the brightness of floats in [0, 1] and of integers in [0, 255]. Min-max normalize other `values`."""
    minimum, maximum = get_finite_extrema(values)
    if value_range := infer_range(values):
        return quantize_to_uint8(values.astype(np.float32)) if value_range == (0, 1) else values.astype(np.uint8)
    return quantize_to_uint8((values.astype(np.float64) - minimum) / ((maximum - minimum) or 1))


def _is_inverted_tiff(image: Image.Image) -> bool:
    return isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
