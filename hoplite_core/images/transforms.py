"""Resizing and cropping of input images, and lossless export of adversarial examples."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hoplite_core.images.types import MAX_SIDE_PIXELS, HeightWidth, Interpolation

if TYPE_CHECKING:  # a manifest contains a `ResizeAndCrop`, and checking for updates must not import Pillow
    from PIL import Image

_TRUNCATION_TOLERANCE = 1e-3  # so that a float32 perturbation of 7.9999 values is truncated to 8, not 7


@dataclass(frozen=True)
class ResizeAndCrop:
    """Preprocessing that gives exactly the pixels of torchvision's `Resize` followed by `CenterCrop`.

    The field names are keys of the manifest.

    Attributes:
        resize: The length of the shorter side, or (height, width). None skips the resize.
        crop: The (height, width) of the center crop. None skips the crop.
        interpolation: The resampling filter of the resize.
    """

    resize: int | HeightWidth | None
    crop: HeightWidth | None
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        resize_sides = [self.resize] if isinstance(self.resize, int) else self.resize
        for side in (*(resize_sides or ()), *(self.crop or ())):
            if not 0 < side <= MAX_SIDE_PIXELS:
                raise ValueError(f"each side of resize and crop must be from 1 to {MAX_SIDE_PIXELS} pixels, got {side}")

    def __call__(self, image: Image.Image) -> Image.Image:
        from PIL.Image import Resampling

        height, width = self.compute_resized_size(image)
        image = image.resize((width, height), Resampling[self.interpolation.upper()])
        if self.crop:
            crop_height, crop_width = self.crop
            top = _compute_crop_offset(height, crop_height)
            left = _compute_crop_offset(width, crop_width)
            image = image.crop((left, top, left + crop_width, top + crop_height))
        return image

    def compute_resized_size(self, image: Image.Image) -> HeightWidth:
        """Return the size of `image` after the resize and before the crop."""
        if isinstance(self.resize, int):
            shorter_side = min(image.size)
            return self.resize * image.height // shorter_side, self.resize * image.width // shorter_side
        return self.resize or (image.height, image.width)


def _compute_crop_offset(length: int, crop_length: int) -> int:
    """Return the offset that centers `crop_length` in `length`.

    The offset is negative if `length` is smaller, which pads the image with black.
    """
    excess = length - crop_length
    return round(excess / 2) if excess >= 0 else -(-excess // 2)


def quantize_towards_original(original: NDArray[np.uint8], adv_images: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Convert `adv_images` from [0, 1] to uint8, truncating each perturbation so that it stays within eps."""
    delta = adv_images.astype(np.float64) * 255 - original
    truncated_delta = np.trunc(delta + np.sign(delta) * _TRUNCATION_TOLERANCE)
    quantized: NDArray[np.uint8] = (original + truncated_delta).astype(np.uint8)
    return quantized


def convert_to_pil(pixels: NDArray[np.uint8]) -> Image.Image:
    """Convert CHW `pixels` with 1 or 3 channels to an image of mode L or RGB."""
    from PIL.Image import fromarray

    return fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def encode_png(image: NDArray[np.uint8]) -> bytes:
    """Encode a CHW `image` with 1 or 3 channels as PNG. A lossy format would destroy an adversarial perturbation."""
    buffer = io.BytesIO()
    convert_to_pil(image).save(buffer, "PNG")
    return buffer.getvalue()
