"""Linf, L2, L1 and L0 balls, each intersected with the box [0,1]."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import expand_to_batch
from hoplite_core.attacks.balls.base import Ball

_L1_BISECTION_STEPS = 10


class LpBall(Ball):
    """A ball that can also project with a separate radius for each image, as minimum-norm attacks require."""

    def project(self, points: Tensor) -> Tensor:
        return self.project_with_radii(points, points.new_full((len(points),), self.eps))

    @abstractmethod
    def project_with_radii(self, points: Tensor, radii: Tensor) -> Tensor:
        """Project `points` with per-image `radii`, shape (N,), in place of `eps`."""


class LinfBall(LpBall):
    """Every value may change by at most `eps`."""

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        return (self.centres - self.eps).clamp_(min=0), (self.centres + self.eps).clamp_(max=1)

    def random_offset(self, generator: torch.Generator | None) -> Tensor:
        return torch.empty_like(self.centres).uniform_(-1, 1, generator=generator)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, points: Tensor) -> Tensor:
        return points.clamp(*self._bounds)

    def project_with_radii(self, points: Tensor, radii: Tensor) -> Tensor:
        radii = expand_to_batch(radii)
        return points.clamp(self.centres - radii, self.centres + radii).clamp_(0, 1)

    def distance(self, points: Tensor) -> Tensor:
        return (points - self.centres).abs().amax((1, 2, 3))


@dataclass(frozen=True)
class MaskedBall(LinfBall):
    """Pixels inside `mask` may take any value, and all others are fixed. `eps` only scales steps."""

    mask: Tensor

    def __getitem__(self, indices: Tensor) -> Self:
        return replace(self, centres=self.centres[indices], mask=self.mask[indices])

    def project(self, points: Tensor) -> Tensor:
        return torch.where(self.mask, points.clamp(0, 1), self.centres)


class L2Ball(LpBall):
    """The perturbation's Euclidean norm is at most `eps`."""

    def random_offset(self, generator: torch.Generator | None) -> Tensor:
        return self.steepest(torch.empty_like(self.centres).normal_(generator=generator))

    def steepest(self, gradient: Tensor) -> Tensor:
        # Dividing by the largest entry first keeps the squares of a tiny or huge gradient within float32's range.
        scaled = normalize_by_max(gradient)
        return scaled / _compute_l2_norm(scaled).clamp(min=1e-12)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        return super().step(points, mask_saturated(points, gradient), size)

    def project_with_radii(self, points: Tensor, radii: Tensor) -> Tensor:
        delta = points.clamp(0, 1) - self.centres
        scale = (expand_to_batch(radii) / _compute_l2_norm(delta).clamp(min=1e-12)).clamp(max=1)
        return (self.centres + delta * scale).clamp_(0, 1)

    def distance(self, points: Tensor) -> Tensor:
        return _compute_l2_norm(points - self.centres).flatten()


class L1Ball(LpBall):
    """The perturbation's absolute values sum to at most `eps`."""

    def random_offset(self, generator: torch.Generator | None) -> Tensor:
        noise = torch.empty_like(self.centres).normal_(generator=generator) ** 3  # heavy tails make it nearly sparse
        return noise / _compute_l1_norm(noise).clamp(min=1e-12)

    def steepest(self, gradient: Tensor) -> Tensor:
        max_entries = normalize_by_max(gradient).trunc()
        return max_entries / _compute_l1_norm(max_entries).clamp(min=1)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Step from `points` along the dense `gradient`, and project, which makes the perturbation sparse.

        The steepest L1 step changes a single value, which converges too slowly.
        """
        direction = normalize_by_max(mask_saturated(points, gradient.nan_to_num()))
        return self.project(points.add(direction, alpha=size * min(self.eps, 1) / 2))

    def project_with_radii(self, points: Tensor, radii: Tensor) -> Tensor:
        """Project `points` onto the intersection of the L1 ball of `radii` and the [0,1] box.

        The projection uses soft thresholding and clipping (Croce and Hein 2021).
        """
        delta = points - self.centres
        radii = expand_to_batch(radii)
        magnitudes = delta.abs()
        max_magnitudes = compute_distance_to_box(self.centres, delta)

        def apply_threshold(threshold: Tensor) -> Tensor:
            return (magnitudes - threshold).clamp_(min=0).clamp_(max=max_magnitudes)

        def compute_excess_norm(threshold: Tensor) -> Tensor:
            return apply_threshold(threshold).sum((1, 2, 3), keepdim=True) - radii

        # Bisection followed by one secant step is several times faster than sorting.
        low = torch.zeros_like(radii)
        width = magnitudes.amax((1, 2, 3), keepdim=True)
        for _ in range(_L1_BISECTION_STEPS):
            width = width / 2
            midpoint = low + width
            low = torch.where(compute_excess_norm(midpoint) > 0, midpoint, low)
        excess_at_low = compute_excess_norm(low)
        excess_at_high = compute_excess_norm(low + width)
        secant_fraction = (excess_at_low / (excess_at_low - excess_at_high).clamp(min=1e-12)).clamp(0, 1)
        projected = apply_threshold(low + width * secant_fraction)

        # Adding each change to its pixel rounds it, and the L1 norm sums those errors.
        rounding_error = projected.sign().sum((1, 2, 3), keepdim=True) * torch.finfo(projected.dtype).eps / 4
        projected *= ((radii - rounding_error) / _compute_l1_norm(projected).clamp(min=1e-12)).clamp(0, 1)
        return (self.centres + projected.copysign_(delta)).clamp_(0, 1)

    def distance(self, points: Tensor) -> Tensor:
        return _compute_l1_norm(points - self.centres).flatten()


class L0Ball(LpBall):
    """At most `eps` pixels change, each by any amount in all its channels."""

    def random_offset(self, generator: torch.Generator | None) -> Tensor:
        return self.steepest(torch.empty_like(self.centres).normal_(generator=generator))

    def random_point(self, generator: torch.Generator | None) -> Tensor:
        return self.project(torch.empty_like(self.centres).uniform_(generator=generator))

    def steepest(self, gradient: Tensor) -> Tensor:
        mask = select_top_pixels(gradient.abs().sum(1, keepdim=True), gradient.new_ones(len(gradient)))
        return gradient.sign() * mask

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Step `points` along `gradient` and project. `size` is in pixel values, because `eps` is a pixel count."""
        return self.project(points.add(normalize_by_max(mask_saturated(points, gradient.nan_to_num())), alpha=size))

    def project_with_radii(self, points: Tensor, radii: Tensor) -> Tensor:
        """Keep at most `radii` changed pixels: those that, after clipping, most reduce the L2 distance to `points`."""
        clipped = points.clamp(0, 1)
        gains = (clipped - self.centres) * (2 * points - clipped - self.centres)
        return torch.where(select_top_pixels(gains.sum(1, keepdim=True), radii), clipped, self.centres)

    def distance(self, points: Tensor) -> Tensor:
        return (points - self.centres).abs_().amax(1).sign_().sum((1, 2))


def compute_distance_to_box(points: Tensor, direction: Tensor) -> Tensor:
    """Return how far each value of `points` can move along the sign of `direction` before it leaves [0,1]."""
    return (direction.sign().clamp_(min=0) - points).abs_()


def mask_saturated(points: Tensor, direction: Tensor) -> Tensor:
    """Zero the entries of `direction` that push a value of 0 or 1 outwards, where clipping would waste step length."""
    return direction * compute_distance_to_box(points, direction).sign_()


def normalize_by_max(direction: Tensor) -> Tensor:
    """Divide each image of `direction` by its maximum absolute value. An all-zero image stays zero."""
    return direction / direction.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(direction.dtype).tiny)


def select_top_pixels(scores: Tensor, counts: Tensor) -> Tensor:
    """Return a mask of the `counts` pixels with the highest `scores` in each image.

    Args:
        scores: Shape (N, 1, H, W).
        counts: The number of pixels for each image, rounded down, shape (N,). Ties never add a pixel.
    """
    flat_scores = scores.flatten(1)
    max_count = int(counts.max().clamp(0, flat_scores.shape[1])) if len(counts) else 0
    is_selected = torch.arange(1, max_count + 1, device=scores.device) <= counts[:, None]
    mask = torch.zeros_like(flat_scores, dtype=torch.bool)
    return mask.scatter_(1, flat_scores.topk(max_count).indices, is_selected).view_as(scores)


def _compute_l2_norm(images: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return norms


def _compute_l1_norm(images: Tensor) -> Tensor:
    return images.abs().sum((1, 2, 3), keepdim=True)
