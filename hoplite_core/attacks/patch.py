"""A per-image adversarial patch: a search over locations, with PGD on the content (after Rao et al. 2020)."""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, BestAdversarialTracker, Classify, Goal
from hoplite_core.attacks.balls.lp import MaskedBall
from hoplite_core.attacks.balls.structured import PatchBall, find_best_corners
from hoplite_core.attacks.losses import compute_loss_and_gradient, compute_margins
from hoplite_core.attacks.pgd import pgd

_LOCATION_RANKING_SOFTNESS = 0.3


def patch(
    model: Classify,
    ball: PatchBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    places: int = 32,
    refinements: int = 16,
    steps: int = 5,
    first_step: float = 1.0,
) -> Attempt:
    """Run PGD on a patch at up to `places + refinements` locations, and return the lowest-margin images.

    Args:
        places: The number of well-separated locations to try, ranked by the gradient.
        refinements: The number of further locations to try near the best one.
        steps: The number of PGD steps at each location.
        first_step: The initial PGD step size, in pixel values.
    """
    tracker = BestAdversarialTracker(ball.centres)
    location_gains = estimate_location_gains(model, ball, goal)
    best_corners = find_best_corners(location_gains)
    for trial in range(places + refinements):
        if trial < places:
            corners = find_best_corners(location_gains)
            location_gains = _suppress_neighbourhood(location_gains, corners, ball.patch_size // 2)
            start = ball.centres
        else:
            corners = ball.jitter_corners(best_corners, max(1, ball.patch_size // 3), generator)
            start = tracker.best.images[tracker.active_indices]
        masked_ball = MaskedBall(ball.centres, 1.0, ball.build_mask(corners))
        attempt = pgd(model, masked_ball, goal, start=masked_ball.project(start), steps=steps, first_step=first_step)
        margins = attempt.margins if goal.rivals is None else compute_margins(model, goal, attempt.images)
        improved = tracker.update(attempt.images, margins)
        best_corners = torch.where(improved[:, None], corners, best_corners)
        ball, goal, location_gains, best_corners = tracker.drop_successful(ball, goal, location_gains, best_corners)
        if tracker.is_finished:
            break
    return tracker.best


def estimate_location_gains(model: Classify, ball: PatchBall, goal: Goal) -> Tensor:
    """Return the first-order decrease in `goal.objective` of the optimal patch at each location in `ball`."""
    gradient = compute_loss_and_gradient(model, goal, ball.centres, Goal.objective, _LOCATION_RANKING_SOFTNESS).gradient
    return ball.sum_over_patches(gradient * (ball.centres - (gradient < 0).float()))


def _suppress_neighbourhood(gains: Tensor, corners: Tensor, radius: int) -> Tensor:
    """Lower `gains` within `radius` of `corners`, so that these locations rank below all unsuppressed ones.

    A suppressed location can be selected again once all other locations are suppressed.
    """
    row_mask = (torch.arange(gains.shape[1], device=corners.device) - corners[:, 0, None]).abs() <= radius
    column_mask = (torch.arange(gains.shape[2], device=corners.device) - corners[:, 1, None]).abs() <= radius
    penalty = gains.amax((1, 2), keepdim=True) - gains.amin((1, 2), keepdim=True) + 1e-12
    return torch.where(row_mask[:, :, None] & column_mask[:, None, :], gains - penalty, gains)
