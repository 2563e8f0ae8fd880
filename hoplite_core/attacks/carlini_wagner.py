"""The L2, L0 and Linf attacks of Carlini and Wagner (2017), which trade perturbation size against margin with Adam.

They clip to [0,1], an alternative that the paper also tests: its tanh parametrization takes thousands of steps to move
a black pixel. Each round is warm-started from the previous one, and the learning rate has a cosine schedule.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls.lp import L0Ball, L2Ball, LinfBall, LpBall, normalize_by_max, select_top_pixels
from hoplite_core.attacks.losses import compute_cosine_decay
from hoplite_core.attacks.minimum_norm import (
    MinimumNormState,
    WeightBisection,
    compute_adam_direction,
    estimate_loss_weights,
    init_adam_moments,
)

_INITIAL_LINF_LEARNING_RATE = 0.02  # until the first success gives a distance to scale it by


def carlini_wagner(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    rounds: int = 12,
    steps: int = 30,
    softness: float = 0.3,
) -> Attempt:
    """Run the Carlini-Wagner attack for the norm of `ball`.

    Args:
        rounds: The number of outer iterations.
        steps: The number of Adam steps in each round.
        softness: The initial smoothing of ReLU gradients.
    """
    minimizers: dict[type, Callable[[MinimumNormState, int, int, float], None]] = {
        L2Ball: minimize_l2,
        L0Ball: _minimize_l0,
        LinfBall: _minimize_linf,
    }
    state = MinimumNormState(model, ball, goal)
    minimizers[type(ball)](state, rounds, steps, softness)
    return state.get_result()


def minimize_l2(state: MinimumNormState, rounds: int, steps: int, softness: float) -> None:
    """Minimize `|delta|^2 + weight * max(margin, 0)`, with one bisection step on the weight per round."""
    adv_images = state.ball.centres
    weights, distances = estimate_loss_weights(state, softness)
    bisection = WeightBisection(2 * weights)
    learning_rates = distances.clamp(max=3) / adv_images[0].numel() ** 0.5  # the expected RMS change of a value
    for round_index in range(rounds):
        decay = compute_cosine_decay(round_index, rounds)
        adv_images, success = _run_l2_round(
            state,
            adv_images,
            weights=bisection.weights,
            learning_rates=learning_rates * max(decay**2, 0.1),
            steps=steps,
            softness=softness * decay,
        )
        bisection.update(success)


def _minimize_l0(state: MinimumNormState, rounds: int, steps: int, softness: float) -> None:
    """Run the L2 attack `rounds` times, freezing the pixels that contributed least to `state.best_images`.

    The paper freezes a few pixels at a time and stops at the first failure. This freezes most of them, and fewer after
    a failure.
    """
    clean_images = state.ball.centres
    weights = 10 * estimate_loss_weights(state, softness)[0]
    keep_fractions = torch.full_like(weights, 0.25)
    learning_rates = torch.full_like(weights, 0.3)
    for _ in range(rounds):
        delta = state.best_images - clean_images
        gradient = state.compute_loss_and_gradient(state.best_images, softness).gradient
        contributions = -(gradient * delta).sum(1, keepdim=True)
        contributions = contributions.masked_fill((delta == 0).all(1, keepdim=True), -torch.inf)
        pixel_mask = select_top_pixels(contributions, (state.distances * keep_fractions).clamp(min=1))
        _, success = _run_l2_round(
            state,
            torch.where(pixel_mask, state.best_images, clean_images),
            weights=weights,
            learning_rates=learning_rates,
            steps=steps,
            softness=softness,
            pixel_mask=pixel_mask,
        )
        weights = torch.where(success, weights, weights * 4)
        keep_fractions = torch.where(success | state.distances.isinf(), keep_fractions, keep_fractions.sqrt())


def _minimize_linf(state: MinimumNormState, rounds: int, steps: int, softness: float) -> None:
    """Minimize the margin within an Linf radius just below `state.distances`: 10% below, decaying to 0.1%.

    The paper penalizes values beyond the radius, initially 100,000 times more than the margin. This projects instead.
    """
    adv_images = state.ball.centres
    moments = init_adam_moments(adv_images)
    total_steps = rounds * steps
    for step in range(total_steps):
        decay = max(compute_cosine_decay(step, total_steps), 0.01)
        gradient = normalize_by_max(state.compute_loss_and_gradient(adv_images, softness * decay).gradient)
        radii = (state.distances * (1 - decay / 10)).clamp(max=1)
        learning_rates = torch.where(state.distances.isinf(), _INITIAL_LINF_LEARNING_RATE, radii * decay / 2)
        update = expand_to_batch(learning_rates) * compute_adam_direction(moments, gradient, step, momentum=0.5)
        adv_images = state.ball.project_with_radii(adv_images - update, radii)
    state.evaluate_candidates(adv_images)


def _run_l2_round(
    state: MinimumNormState,
    adv_images: Tensor,
    *,
    weights: Tensor,
    learning_rates: Tensor,
    steps: int,
    softness: float,
    pixel_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Minimize the L2 attack's loss with `steps` Adam steps, starting from `adv_images`.

    Return the last iterate, and a mask of the images that were adversarial at any step from `steps // 2` on.
    """
    moments = init_adam_moments(adv_images)
    success = torch.zeros_like(weights, dtype=torch.bool)
    for step in range(steps):
        margin_gradient = state.compute_loss_and_gradient(adv_images, softness).gradient
        if step >= steps // 2:
            success |= state.success
        hinge_weights = expand_to_batch(weights.masked_fill(state.success, 0))
        gradient = 2 * (adv_images - state.ball.centres) + hinge_weights * margin_gradient
        if pixel_mask is not None:
            gradient = gradient * pixel_mask
        direction = compute_adam_direction(moments, gradient, step, momentum=0.8)
        step_sizes = learning_rates * max(compute_cosine_decay(step, steps), 0.05)
        adv_images = (adv_images - expand_to_batch(step_sizes) * direction).clamp_(0, 1)
    return adv_images, success
