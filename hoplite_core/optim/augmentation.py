"""Per-image batch augmentation on the device, with invertible geometry so that stored perturbations stay aligned."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class AugmentedBatch(NamedTuple):
    """Augmented images, and the sampling grids of their geometric transform (None for the identity)."""

    images: Tensor
    grid: Tensor | None = None
    inverse_grid: Tensor | None = None

    def transform_perturbation(self, perturbations: Tensor) -> Tensor:
        """Map `perturbations` from the coordinates of the original images to those of the augmented images."""
        return _resample_images(perturbations, self.grid, "nearest")

    def inverse_transform_perturbation(self, perturbations: Tensor) -> Tensor:
        """Map `perturbations` from the coordinates of the augmented images to those of the original images."""
        return _resample_images(perturbations, self.inverse_grid, "nearest")


@dataclass(frozen=True)
class Augmentation:
    """The maximum magnitude of each random transform, in either direction.

    Attributes:
        shift: The translation in pixels.
        rotation: The rotation in radians, and also the logarithm of the zoom factor.
        mirror: Whether half of the images are flipped horizontally.
        brightness: The logarithm of the brightness factor.
        contrast: The logarithm of the contrast factor.
        tint: The logarithm of the per-channel factor on the image's mean.
        crop: The fraction of the area that a random crop removes. The crop is resized to the full size.
    """

    shift: int = 0
    rotation: float = 0.0
    mirror: bool = False
    brightness: float = 0.0
    contrast: float = 0.0
    tint: float = 0.0
    crop: float = 0.0

    def augment(self, images: Tensor, generator: torch.Generator) -> AugmentedBatch:
        """Apply an independent random transform to each of `images`, of shape (N, C, H, W) in [0, 1]."""
        if self.brightness or self.contrast or self.tint:
            images = self._apply_color_jitter(images, generator)
        if not (self.shift or self.rotation or self.mirror or self.crop):
            return AugmentedBatch(images)
        grid, inverse_grid = self._sample_affine_grids(images, generator)
        mode = "bilinear" if self.rotation or self.crop else "nearest"
        return AugmentedBatch(_resample_images(images, grid, mode), grid, inverse_grid)

    def _apply_color_jitter(self, images: Tensor, generator: torch.Generator) -> Tensor:
        brightness = _sample_uniform(images, self.brightness, generator).exp()
        tint = _sample_uniform(images, self.tint, generator, channel_count=images.shape[1]).exp()
        contrast = _sample_uniform(images, self.contrast, generator).exp()
        images = (images * brightness).clamp_(max=1)
        mean = images.mean((1, 2, 3), keepdim=True)
        return (mean * tint).addcmul(images - mean, contrast).clamp_(0, 1)

    def _sample_affine_grids(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the forward and inverse `grid_sample` grids of a random affine transform for each of `images`."""
        angle = _sample_uniform(images, self.rotation, generator)[:, 0]
        zoom = _sample_uniform(images, self.rotation, generator)[:, 0].exp()
        shift_x, shift_y = _sample_uniform(images, self.shift + 0.49, generator, channel_count=2).round().unbind(1)
        flip = _sample_uniform(images, 1, generator)[:, 0].gt(0).long() * 2 - 1 if self.mirror else 1
        cos = angle.cos()
        sin = angle.sin()
        height, width = images.shape[2:]
        if self.crop:
            crop_side = (1 - _sample_uniform(images, self.crop, generator)[:, 0].abs()).sqrt()
            offset_x, offset_y = _sample_uniform(images, 0.5, generator, channel_count=2).unbind(1)
            zoom = zoom * crop_side
            shift_x = shift_x + offset_x * (1 - crop_side) * width
            shift_y = shift_y + offset_y * (1 - crop_side) * height
        x = torch.arange(width, device=images.device) - (width - 1) / 2
        y = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2

        def build_grid(columns: Tensor, rows: Tensor) -> Tensor:
            return torch.stack([columns * (2 / width), rows * (2 / height)], 3)

        grid = build_grid(
            (zoom * cos * flip * x + shift_x) - zoom * sin * y, (zoom * sin * flip * x + shift_y) + zoom * cos * y
        )
        x = (x - shift_x) / zoom
        y = (y - shift_y) / zoom
        return grid, build_grid(flip * cos * x + flip * sin * y, cos * y - sin * x)


def _sample_uniform(images: Tensor, bound: float, generator: torch.Generator, channel_count: int = 1) -> Tensor:
    """Sample uniformly from [-`bound`, `bound`], with shape (len(`images`), `channel_count`, 1, 1)."""
    return images.new_empty(len(images), channel_count, 1, 1).uniform_(-bound, bound, generator=generator)


def _resample_images(images: Tensor, grid: Tensor | None, mode: str) -> Tensor:
    if grid is None:
        return images
    return functional.grid_sample(images, grid, mode=mode, padding_mode="border", align_corners=False)
