"""The interface through which attacks sample, step and project, whatever the threat."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ball(ABC):
    """For each clean image, the images in [0,1] within `eps` of it. Index it with a tensor of indices to select images.

    Every `points` and `gradient` argument has the shape of `centres`.

    Attributes:
        centres: The clean images, shape (N, C, H, W).
        eps: The radius, in the units of `Threat.eps`.
    """

    centres: Tensor
    eps: float

    def __getitem__(self, indices: Tensor) -> Self:
        return replace(self, centres=self.centres[indices])

    def scaled(self, factor: float) -> Self:
        """Return a copy with `eps` multiplied by `factor`."""
        return replace(self, eps=self.eps * factor)

    def random_point(self, generator: torch.Generator | None) -> Tensor:
        """Sample one allowed image for each centre."""
        return self.project(self.centres + self.eps * self.random_offset(generator))

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Take a steepest-ascent step of length `size * eps`, and project. NaN gradient entries count as zero."""
        return self.project(points.add(self.steepest(gradient.nan_to_num()), alpha=size * self.eps))

    def clip(self, points: Tensor) -> Tensor:
        """Clamp `points` to the range that a changed pixel may take, regardless of `eps`."""
        return points.clamp(0, 1)

    def contains(self, points: Tensor) -> Tensor:
        """Return whether each of `points` is within [0,1] and, up to float32 rounding, within `eps`."""
        return ((points >= 0) & (points <= 1)).flatten(1).all(1) & self._is_within_eps(points)

    def _is_within_eps(self, points: Tensor) -> Tensor:
        return self.distance(points) <= self.eps * (1 + 1e-5) + 1e-6

    @abstractmethod
    def random_offset(self, generator: torch.Generator | None) -> Tensor:
        """Sample a perturbation of norm at most 1 for each image."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the unit-norm perturbation that has the largest inner product with `gradient`."""

    @abstractmethod
    def project(self, points: Tensor) -> Tensor:
        """Map each of `points` to a nearby allowed image."""

    @abstractmethod
    def distance(self, points: Tensor) -> Tensor:
        """Return the distance of each of `points` from its centre, in the units of `eps`, shape (N,)."""
