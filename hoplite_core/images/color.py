"""Conversion from embedded ICC profiles, such as Display P3, to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_TEST_VALUES = np.arange(0, 256, 15, dtype=np.uint8)
_MAX_ROUNDING_ERROR = 1


@lru_cache(maxsize=16)
def build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from `profile`, in mode L, RGB or CMYK, to sRGB in mode RGB.

    Return None if `profile` is equivalent to sRGB, is corrupt, or is for another mode.
    Image viewers also ignore such profiles.
    """
    # LittleCMS's optimized grayscale transform is off by several values in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:
        return None
    return transform if mode == "CMYK" or _has_visible_effect(transform) else None


def _has_visible_effect(transform: ImageCms.ImageCmsTransform) -> bool:
    """Return whether `transform` changes any color of a test grid by more than the common sRGB profiles differ."""
    grid = np.stack(np.meshgrid(_TEST_VALUES, _TEST_VALUES, _TEST_VALUES), axis=-1).reshape(1, -1, 3)
    test_image = Image.fromarray(grid).convert(transform.input_mode)
    difference = np.asarray(transform.apply(test_image), np.int16) - np.asarray(test_image.convert("RGB"))
    return bool(np.abs(difference).max() > _MAX_ROUNDING_ERROR)
