"""Patch and spatial threats, whose attacks optimize parameters instead of pixels."""

import math
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.attempt import expand_to_batch
from hoplite_core.attacks.balls.base import Ball
from hoplite_core.errors import UsageError

_SAMPLING_TOLERANCE = 1e-4  # coordinates are float32, so even a zero flow changes values slightly
_DISTANCE_BISECTION_STEPS = 8


class StructuredBall(Ball):
    """A set of allowed images that is not convex, and therefore supports no steps in pixel space."""

    def _reject_pixel_step(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            f"{type(self).__name__} does not support steps in pixel space. Use an attack for patch or spatial threats."
        )

    random_offset = _reject_pixel_step
    steepest = _reject_pixel_step


class PatchBall(StructuredBall):
    """One square, at any location and with any content, covers at most a fraction `eps` of the image.

    A location is given by `corners`, shape (N, 2): the row and column of each square's top-left pixel.
    """

    @property
    def patch_size(self) -> int:
        """The side length of the square, in pixels. It is 0 if `eps` is less than one pixel."""
        height, width = self.centres.shape[2:]
        return min(math.isqrt(int(self.eps * height * width + 1e-9)), height, width)

    def sample_corners(self, generator: torch.Generator | None) -> Tensor:
        """Sample the patch's top-left corner uniformly for each image, shape (N, 2)."""
        uniform = self.centres.new_empty(len(self.centres), 2).uniform_(generator=generator)
        return (uniform * (self._max_corner + 1)).long().minimum(self._max_corner)

    def jitter_corners(self, corners: Tensor, max_shift: int, generator: torch.Generator | None) -> Tensor:
        """Shift `corners` randomly by up to `max_shift` pixels along each axis, keeping the square inside the image."""
        shifts = torch.empty_like(corners).random_(-max_shift, max_shift + 1, generator=generator)
        return (corners + shifts).clamp(min=0).minimum(self._max_corner)

    def build_mask(self, corners: Tensor) -> Tensor:
        """Return a boolean mask of the squares at `corners`, shape (N, 1, H, W)."""
        mask = torch.zeros_like(self.centres[:, :1], dtype=torch.bool)
        return self._paste_squares(mask, mask.new_ones(len(mask), 1, self.patch_size, self.patch_size), corners)

    def apply_patch(self, patches: Tensor, corners: Tensor) -> Tensor:
        """Paste `patches`, shape (N, C, patch_size, patch_size), onto the clean images at `corners`."""
        return self._paste_squares(self.centres, patches, corners)

    def sum_over_patches(self, values: Tensor) -> Tensor:
        """Sum NCHW `values` over the square at every location, giving shape (N, corner rows, corner columns)."""
        size = max(self.patch_size, 1)
        column_sums = functional.avg_pool2d(values.sum(1, keepdim=True), (size, 1), 1, divisor_override=1)
        return functional.avg_pool2d(column_sums, (1, size), 1, divisor_override=1)[:, 0]

    def locate_patch(self, points: Tensor) -> Tensor:
        """Return the corners of the squares with the largest squared difference between `points` and `centres`."""
        return find_best_corners(self.sum_over_patches((points - self.centres).square()))

    def random_point(self, generator: torch.Generator | None) -> Tensor:
        noise = torch.empty_like(self.centres).uniform_(generator=generator)
        return torch.where(self.build_mask(self.sample_corners(generator)), noise, self.centres)

    def project(self, points: Tensor) -> Tensor:
        points = points.clamp(0, 1)
        return torch.where(self.build_mask(self.locate_patch(points)), points, self.centres)

    def distance(self, points: Tensor) -> Tensor:
        """Return the area of the bounding square of the changed pixels in `points`, as a fraction of the image."""
        return self._compute_bounding_size(points).square() / math.prod(points.shape[2:])

    @property
    def _max_corner(self) -> Tensor:
        return torch.tensor(self.centres.shape[2:], device=self.centres.device) - max(self.patch_size, 1)

    def _paste_squares(self, images: Tensor, squares: Tensor, corners: Tensor) -> Tensor:
        coordinates = corners[:, :, None] + torch.arange(self.patch_size, device=corners.device)
        pixel_indices = (coordinates[:, 0, :, None] * images.shape[3] + coordinates[:, 1, None, :]).flatten(1)
        pixel_indices = pixel_indices[:, None].expand(-1, images.shape[1], -1)
        return images.flatten(2).scatter(2, pixel_indices, squares.flatten(2)).view_as(images)

    def _is_within_eps(self, points: Tensor) -> Tensor:
        return self._compute_bounding_size(points) <= self.patch_size

    def _compute_bounding_size(self, points: Tensor) -> Tensor:
        is_changed = (points != self.centres).any(1)
        return torch.maximum(_compute_extent(is_changed.any(2)), _compute_extent(is_changed.any(1)))


class SpatialBall(StructuredBall):
    """Every pixel is sampled bilinearly from at most `eps` pixels away.

    A flow field has two channels: the horizontal and the vertical offset of each sampling position, in pixels. It
    cannot be recovered from the warped image. So `warp` enforces `eps`, and `contains` checks only a necessary
    condition: each value lies between the minimum and the maximum of its neighbourhood.
    """

    def warp(self, flows: Tensor) -> Tensor:
        """Warp the clean images by `flows`, which broadcast to shape (N, 2, H, W) and are first clipped to `eps`."""
        height, width = self.centres.shape[2:]
        x_offsets, y_offsets = self.clip_flows(flows).expand(len(self.centres), 2, height, width).unbind(1)
        columns = torch.arange(width, device=flows.device) + x_offsets
        rows = torch.arange(height, device=flows.device)[:, None] + y_offsets
        grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], 3)
        return functional.grid_sample(self.centres, grid, padding_mode="border", align_corners=False).clamp(0, 1)

    def clip_flows(self, flows: Tensor) -> Tensor:
        """Rescale each displacement in `flows` to an L2 norm of at most `eps`."""
        lengths = torch.hypot(*flows.detach().unbind(1))[:, None]
        return flows * (self.eps / lengths.clamp(min=1e-12)).clamp(max=1)

    def sample_flows(self, height: int, width: int, generator: torch.Generator | None) -> Tensor:
        """Sample displacements of length `eps` in independent directions, shape (N, 2, `height`, `width`)."""
        angles = self.centres.new_empty(len(self.centres), height, width).uniform_(0, math.tau, generator=generator)
        return self.eps * torch.stack([angles.cos(), angles.sin()], 1)

    def random_point(self, generator: torch.Generator | None) -> Tensor:
        return self.warp(self.sample_flows(self.centres.shape[2], self.centres.shape[3], generator))

    def project(self, points: Tensor) -> Tensor:
        """Replace each of `points` outside the ball by its centre, since clipped values match no flow field."""
        return torch.where(expand_to_batch(self.contains(points)), points, self.centres)

    def distance(self, points: Tensor) -> Tensor:
        """Return a lower bound on the maximum displacement in each of `points`, or infinity outside the ball."""
        lower_bounds = points.new_zeros(len(points))
        for step in range(1, _DISTANCE_BISECTION_STEPS + 1):
            radii = lower_bounds + self.eps / 2**step
            lower_bounds = torch.where(self._is_within_local_range(points, radii), lower_bounds, radii)
        return torch.where(self.contains(points), lower_bounds, torch.inf)

    def _is_within_eps(self, points: Tensor) -> Tensor:
        return self._is_within_local_range(points, points.new_full((len(points),), self.eps))

    def _is_within_local_range(self, points: Tensor, radii: Tensor) -> Tensor:
        local_min = -self._compute_local_max(-self.centres, radii)
        local_max = self._compute_local_max(self.centres, radii)
        is_in_range = (points >= local_min - _SAMPLING_TOLERANCE) & (points <= local_max + _SAMPLING_TOLERANCE)
        return is_in_range.flatten(1).all(1)

    def _compute_local_max(self, images: Tensor, radii: Tensor) -> Tensor:
        """Dilate `images` by fractional per-image `radii`, one pixel at a time along each axis."""
        for kernel_size, padding in (((1, 3), (0, 1)), ((3, 1), (1, 0))):
            for covered_radius in range(min(math.ceil(self.eps), max(images.shape[2:]))):
                dilated = functional.max_pool2d(images, kernel_size, 1, padding)
                images = images.lerp(dilated, expand_to_batch((radii - covered_radius).clamp(0, 1)))
        return images


def find_best_corners(scores: Tensor) -> Tensor:
    """Return the row and column of each image's maximum in `scores`, shape (N, rows, columns)."""
    flat_indices = scores.flatten(1).argmax(1)
    return torch.stack([flat_indices // scores.shape[2], flat_indices % scores.shape[2]], 1)


def _compute_extent(mask: Tensor) -> Tensor:
    """Return the length of the span from the first to the last true entry of each row of `mask`."""
    return ((mask.cumsum(1) > 0) & (mask.flip(1).cumsum(1).flip(1) > 0)).sum(1)
