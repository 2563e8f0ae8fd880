"""Sparse-RS (Croce et al. 2022): score-based random search for L0 perturbations and patches."""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.structured import PatchBall
from hoplite_core.attacks.random_search import (
    SearchState,
    compute_geometric_interpolation,
    run_random_search,
    sample_bits,
    sample_indices,
    sample_windows,
)

_INITIAL_SWAP_FRACTION = 0.3  # of the perturbed pixels
_FINAL_SWAP_FRACTION = 0.015
_COLOR_UPDATE_INTERVAL = 4
_INITIAL_WINDOW_FRACTION = 0.7  # of the patch size
_FINAL_WINDOW_FRACTION = 0.1
_LOCATION_UPDATE_INTERVAL = 3


def sparse_rs(
    model: Classify, ball: Ball, goal: Goal, *, generator: torch.Generator | None = None, queries: int = 10_000
) -> Attempt:
    """Run Sparse-RS on `model`, over one patch if `ball` is a `PatchBall`, and otherwise over `ball.eps` pixels.

    Args:
        queries: The maximum number of queries per image.
    """
    if isinstance(ball, PatchBall):
        return _search_patch(model, ball, goal, queries, generator)
    return _search_pixels(model, ball, goal, queries, generator)


def _search_pixels(model: Classify, ball: Ball, goal: Goal, queries: int, generator: torch.Generator | None) -> Attempt:
    """Run random search over a permutation of each image's pixels, whose first `ball.eps` entries are perturbed."""
    image_count, channel_count, height, width = ball.centres.shape
    device = ball.centres.device
    perturbed_count = min(round(ball.eps), height * width)
    clean_count = height * width - perturbed_count

    def update_pixels(ball: Ball, adv_images: Tensor, restored_pixels: Tensor, perturbed_pixels: Tensor) -> Tensor:
        clean_values = ball.centres.flatten(2)
        restored_pixels = restored_pixels[:, None].expand(-1, channel_count, -1)
        perturbed_pixels = perturbed_pixels[:, None].expand(-1, channel_count, -1)
        # Prefer the more distant extreme, because setting a black pixel to black would waste a query.
        colors = torch.bernoulli((1 - clean_values.gather(2, perturbed_pixels)).clamp(0, 1), generator=generator)
        values = adv_images.flatten(2).scatter(2, restored_pixels, clean_values.gather(2, restored_pixels))
        return ball.clip(values.scatter_(2, perturbed_pixels, colors).view_as(ball.centres))

    def propose_pixels(ball: Ball, state: SearchState, iteration: int) -> SearchState:
        adv_images, permutation = state
        swap_fraction = compute_geometric_interpolation(
            _INITIAL_SWAP_FRACTION, _FINAL_SWAP_FRACTION, iteration / queries
        )
        swap_count = max(1, round(perturbed_count * swap_fraction))
        if clean_count == 0 or (channel_count > 1 and iteration % _COLOR_UPDATE_INTERVAL == 0):
            removed = sample_indices(perturbed_count, swap_count, device, generator)
            added = removed
        else:
            removed = sample_indices(perturbed_count, min(swap_count, clean_count), device, generator)
            added = perturbed_count + sample_indices(clean_count, swap_count, device, generator)
        new_permutation = permutation.clone()
        new_permutation[:, removed] = permutation[:, added]
        new_permutation[:, added] = permutation[:, removed]
        return update_pixels(ball, adv_images, permutation[:, removed], permutation[:, added]), new_permutation

    permutation = ball.centres.new_empty(image_count, height * width).uniform_(generator=generator).argsort(1)
    start = update_pixels(ball, ball.centres, permutation[:, :0], permutation[:, :perturbed_count])
    return run_random_search(model, ball, goal, (start, permutation), propose_pixels, queries)


def _search_patch(
    model: Classify, ball: PatchBall, goal: Goal, queries: int, generator: torch.Generator | None
) -> Attempt:
    """Run random search over a patch's content and location, with window size and shift decaying over `queries`."""
    image_count, channel_count, height, width = ball.centres.shape
    stripes = sample_bits(ball.centres, (image_count, channel_count, 1, ball.patch_size), generator)
    patches = stripes.repeat(1, 1, ball.patch_size, 1)
    windows = sample_windows(patches, queries, _INITIAL_WINDOW_FRACTION, _FINAL_WINDOW_FRACTION, generator)

    def propose_patch(ball: PatchBall, state: SearchState, iteration: int) -> SearchState:
        _, patches, corners = state
        if iteration % _LOCATION_UPDATE_INTERVAL == 0:
            max_shift = round(compute_geometric_interpolation(max(height, width), 1, iteration / queries))
            corners = ball.jitter_corners(corners, max_shift, generator)
        else:
            colors = sample_bits(patches, (len(patches), channel_count, 1, 1), generator)
            is_unchanged = (patches[windows[iteration]] == colors).flatten(1).all(1)
            patches = patches.clone()
            patches[windows[iteration]] = torch.where(expand_to_batch(is_unchanged), 1 - colors, colors)
        return ball.apply_patch(patches, corners), patches, corners

    corners = ball.sample_corners(generator)
    initial_state = (ball.apply_patch(patches, corners), patches, corners)
    return run_random_search(model, ball, goal, initial_state, propose_patch, queries if ball.patch_size else 1)
