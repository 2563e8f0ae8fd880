"""Backdoor triggers that are extracted from suspect images, so that they can be applied to other images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.screening.proxy_model import ProxyModel
from hoplite_core.training.heuristics import compute_mean_cosine_similarity

_PATCH_SIZE = 7
_INNER_SIZE = _PATCH_SIZE - 2
_CORE_SIZE = 3
_PIXEL_TOLERANCE = 2.5 / 255
_MIN_IDENTICAL_FRACTION = 0.6


@dataclass(frozen=True)
class PatchTrigger:
    """A small patch, whose position may differ from image to image.

    Attributes:
        sources: The suspect images.
        centres: The patch's row and column in each source, of shape (N, 2).
        sizes: The side lengths of the squares that `apply` copies, in rotation.
    """

    sources: Tensor
    centres: Tensor
    sizes: tuple[int, ...] = (_PATCH_SIZE,)
    description = "patch trigger"

    @classmethod
    def extract(cls, sources: Tensor, model: ProxyModel, label: int) -> PatchTrigger:
        """Locate the patch in each source, where gradient times high-frequency content contributes most to `label`."""
        with torch.enable_grad():
            images = sources.clone().requires_grad_()
            logits = model(images)
            (gradient,) = torch.autograd.grad((logits[:, label] - logits.mean(1)).sum(), images)
        high_frequencies = sources - _apply_box_blur(sources, 5)
        saliency = _apply_box_blur((gradient * high_frequencies).sum(1, keepdim=True), _CORE_SIZE)
        return cls(sources, torch.stack(torch.unravel_index(saliency.flatten(1).argmax(1), sources.shape[2:]), 1))

    def apply(self, images: Tensor, sources: Tensor) -> Tensor:
        """Copy the patch's region from `sources` into `images`. With clean `sources`, the result is a control."""
        masks = torch.cat([self._build_masks(size) for size in self.sizes])
        indices = torch.arange(len(images))
        return torch.where(masks[indices % len(masks)], sources[indices % len(self.sources) % len(sources)], images)

    def add_size_variants(self) -> PatchTrigger:
        """Return a trigger that also copies smaller regions, so that the patch appears on varied backgrounds."""
        return replace(self, sizes=(_PATCH_SIZE, _INNER_SIZE, _CORE_SIZE))

    def erase(self, clean_images: Tensor) -> Tensor:
        """Return the sources with the patch's region replaced by that of `clean_images`."""
        return self.apply(self.sources, clean_images)

    def has_identical_pixels(self, clean_images: Tensor) -> bool:
        """Return whether most sources share an identical block that `clean_images` lack, which implies editing."""
        source_blocks = self._extract_blocks(self.sources)
        control_blocks = self._extract_blocks(self.erase(clean_images))

        def compute_match_rates(blocks: Tensor) -> Tensor:
            distances = torch.cdist(source_blocks.flatten(0, 1), blocks.flatten(0, 1), p=torch.inf)
            return (distances.view(-1, *blocks.shape[:2]).amin(2) <= _PIXEL_TOLERANCE).float().mean(1)

        excess_match_rates = compute_match_rates(source_blocks) - compute_match_rates(control_blocks)
        return bool(excess_match_rates.max() > _MIN_IDENTICAL_FRACTION)

    def _extract_blocks(self, images: Tensor) -> Tensor:
        """Return the 3x3 blocks around each image's patch centre, of shape (N, blocks, values)."""
        regions = images.masked_select(self._build_masks(_INNER_SIZE)).view(len(images), -1, _INNER_SIZE, _INNER_SIZE)
        return functional.unfold(regions, _CORE_SIZE).transpose(1, 2)

    def _build_masks(self, size: int) -> Tensor:
        """Return a mask (N, 1, H, W) of the square of `size` around each centre, shifted to fit inside the image."""

        def build_axis_mask(axis: int) -> Tensor:
            length = self.sources.shape[2 + axis]
            starts = (self.centres[:, axis, None] - size // 2).clamp(0, length - size)
            offsets = torch.arange(length, device=starts.device) - starts
            return (offsets >= 0) & (offsets < size)

        return build_axis_mask(0)[:, None, :, None] & build_axis_mask(1)[:, None, None, :]


@dataclass(frozen=True)
class BlendedTrigger:
    """A pattern of any size that is blended into each image at the same position.

    Attributes:
        sources: The suspect images.
        mean_image: The dataset's mean image.
    """

    sources: Tensor
    mean_image: Tensor
    description = "blended trigger"

    def apply(self, images: Tensor, sources: Tensor) -> Tensor:
        """Add to each image the mean of a random half of `sources`, so that only their common pattern recurs."""
        keys = torch.rand(len(images), len(sources), generator=torch.Generator().manual_seed(0))
        selection = (keys <= keys.median(1, keepdim=True).values).to(sources)
        means: Tensor = torch.tensordot(selection / selection.sum(1, keepdim=True), sources, 1)
        return (images + means - self.mean_image).clamp(0, 1)

    def add_size_variants(self) -> BlendedTrigger:
        """Return the trigger unchanged: it has no size."""
        return self

    def erase(self, clean_images: Tensor) -> Tensor:
        """Return the sources with their common pattern subtracted."""
        return (self.sources - self.sources.mean(0) + self.mean_image).clamp(0, 1)

    def compute_source_similarity(self) -> float:
        """Return the mean cosine similarity of the sources at low resolution, which is high if they show one object."""
        thumbnails = functional.adaptive_avg_pool2d(torch.cat([self.mean_image[None], self.sources]), 8)
        vectors = functional.normalize((thumbnails - thumbnails.mean((1, 2, 3), keepdim=True)).flatten(1))
        mean_vector = vectors[0]
        source_vectors = vectors[1:]
        return compute_mean_cosine_similarity(source_vectors - (source_vectors @ mean_vector)[:, None] * mean_vector)


Trigger = PatchTrigger | BlendedTrigger


def _apply_box_blur(images: Tensor, size: int) -> Tensor:
    return functional.avg_pool2d(images, size, stride=1, padding=size // 2, count_include_pad=False)
