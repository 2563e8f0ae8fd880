"""Square Attack (Andriushchenko et al. 2020): score-based random search, which gradient masking cannot stop.

Under Linf, each proposal sets one square to a corner of the ball. Under L2 and L1, it removes the perturbation from a
source square and adds the freed mass to a destination square. Unlike in the paper, the source is sampled where the
perturbation is nonzero.
"""

import math

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import L1Ball, L2Ball, LinfBall, mask_saturated
from hoplite_core.attacks.random_search import SearchState, Window, run_random_search, sample_bits, sample_windows

# The initial and the final square size, as fractions of the shorter image side.
_DEFAULT_SIZE_FRACTIONS: dict[type[Ball], tuple[float, float]] = {
    LinfBall: (0.35, 0.05),
    L2Ball: (0.14, 0.03),
    L1Ball: (0.04, 0.02),
}
# The source's size relative to the destination's, and the fraction of its perturbation that is removed. The best choice
# depends on the model, so the search cycles through them.
_SOURCE_SETTINGS = ((1.0, 1.0), (0.5, 1.0), (1.5, 1.0)) * 2 + ((math.inf, 0.03),)
_MIN_MASS_FRACTION_FOR_REMOVAL = 0.8  # below this fraction of the maximum mass, there is enough free mass already
_L1_OVERSHOOT = 4.0  # the projection then zeroes the smallest changes, and the best L1 perturbations are sparse


def square(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    queries: int = 5000,
    start: Tensor | None = None,
    first_side: float | None = None,
    last_side: float | None = None,
) -> Attempt:
    """Run Square Attack on `model`: perturb random squares, and accept proposals that do not raise the margin.

    Args:
        queries: The maximum number of queries per image.
        start: The initial images. By default, vertical stripes under Linf and the clean images otherwise.
        first_side: The initial square size, as a fraction of the shorter image side. The default depends on the norm.
        last_side: The final square size, in the same unit.
    """
    image_count, channel_count, _, width = ball.centres.shape
    default_first_side, default_last_side = _DEFAULT_SIZE_FRACTIONS[type(ball)]
    windows = sample_windows(
        ball.centres, queries, first_side or default_first_side, last_side or default_last_side, generator
    )

    def propose_square(ball: Ball, state: SearchState, iteration: int) -> SearchState:
        if isinstance(ball, LinfBall):
            return (_propose_linf_square(ball, state[0], windows[iteration], generator),)
        return (_propose_mass_transfer(ball, state[0], windows[iteration], iteration, generator),)

    if start is None and isinstance(ball, LinfBall):
        stripes = 2 * sample_bits(ball.centres, (image_count, channel_count, 1, width), generator) - 1
        start = ball.project(ball.centres + ball.eps * stripes)
    elif start is None:
        start = ball.centres
    return run_random_search(model, ball, goal, (start,), propose_square, queries)


def _propose_linf_square(ball: Ball, adv_images: Tensor, window: Window, generator: torch.Generator | None) -> Tensor:
    adv_images = adv_images.clone()
    clean_values = ball.centres[window]
    delta = sample_bits(adv_images, (*adv_images.shape[:2], 1, 1), generator).sub_(0.5).mul_(2 * ball.eps)
    is_unchanged = ((clean_values + delta).clamp_(0, 1) == adv_images[window]).flatten(1).all(1)
    adv_images[window] = (clean_values + torch.where(expand_to_batch(is_unchanged), -delta, delta)).clamp_(0, 1)
    return adv_images


def _propose_mass_transfer(
    ball: Ball, adv_images: Tensor, window: Window, iteration: int, generator: torch.Generator | None
) -> Tensor:
    """Move perturbation mass, the sum of `|delta|^p`, from a random source square to a smooth bump in `window`."""
    p = 1 if isinstance(ball, L1Ball) else 2
    clean_values = ball.centres[window]
    window_size = clean_values.shape[3]
    delta = adv_images - ball.centres
    max_mass = ball.eps**p
    pixel_masses = delta.abs().pow_(p).sum(1, keepdim=True)

    relative_size, removed_fraction = _SOURCE_SETTINGS[iteration % len(_SOURCE_SETTINGS)]
    source_mask = _sample_source_mask(pixel_masses, relative_size * window_size, generator)
    needs_removal = pixel_masses.sum((1, 2, 3), keepdim=True) > _MIN_MASS_FRACTION_FOR_REMOVAL * max_mass
    scales = 1 - removed_fraction * (source_mask & needs_removal).to(delta.dtype)
    free_norms = (max_mass - (pixel_masses * scales**p).sum((1, 2, 3), keepdim=True)).clamp_(min=0) ** (1 / p)
    adv_images = ball.centres.addcmul(delta, scales)

    # Prefer raising dark areas and lowering bright ones, which clipping affects least.
    signs = 2 * torch.bernoulli(1 - clean_values.mean((2, 3), keepdim=True), generator=generator) - 1
    amplitudes = signs * torch.empty_like(signs).uniform_(generator=generator)
    profile = torch.linspace(0, torch.pi, window_size + 2, device=delta.device)[1:-1].sin()
    bump = mask_saturated(adv_images[window], amplitudes * profile[:, None] * profile)
    bump_norms = torch.linalg.vector_norm(bump, p, (1, 2, 3), keepdim=True).clamp_(min=1e-12)
    adv_images[window] += bump * (free_norms / bump_norms * (_L1_OVERSHOOT if p == 1 else 1))
    return ball.project(adv_images)


def _sample_source_mask(pixel_masses: Tensor, size: float, generator: torch.Generator | None) -> Tensor:
    """Return the mask of a square whose centre is sampled in proportion to the square root of `pixel_masses`."""
    height, width = pixel_masses.shape[2:]
    cumulative_weights = pixel_masses.flatten(1).sqrt().cumsum(1)
    uniform = torch.empty_like(cumulative_weights[:, :1]).uniform_(generator=generator)
    centre_indices = torch.searchsorted(cumulative_weights, cumulative_weights[:, -1:] * uniform)
    row_mask = (torch.arange(height, device=pixel_masses.device) - centre_indices // width).abs_() <= size / 2
    column_mask = (torch.arange(width, device=pixel_masses.device) - centre_indices % width).abs_() <= size / 2
    return row_mask[:, None, :, None] & column_mask[:, None, None, :]
