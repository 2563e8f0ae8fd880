"""Sigma-zero (Cina et al. 2025): minimize the margin plus a smooth L0 norm, and zero the changes below a threshold.

A pixel counts once, however many of its channels change. The threshold adapts faster than in the paper and there is
less momentum, which suits runs of under 1,000 steps.
"""

import torch

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls.lp import LpBall, normalize_by_max
from hoplite_core.attacks.losses import compute_cosine_decay
from hoplite_core.attacks.minimum_norm import MinimumNormState, compute_adam_direction, init_adam_moments

_SIGMA = 1e-3  # a pixel whose squared change equals it counts as half a pixel


def sigma_zero(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 300,
    first_step: float = 1.0,
    first_threshold: float = 0.3,
    threshold_change: float = 0.03,
    softness: float = 1.0,
    stop_when_fooled: bool = False,
) -> Attempt:
    """Run sigma-zero on `model` to find a minimum-norm L0 perturbation that reaches `goal`.

    Args:
        steps: The number of Adam steps.
        first_step: The initial learning rate, in pixel values.
        first_threshold: The initial sparsity threshold on a pixel's mean absolute change.
        threshold_change: The threshold's change per step, relative to the learning rate.
        softness: The initial smoothing of ReLU gradients.
        stop_when_fooled: Whether to stop on each image at its first success within eps.
    """
    state = MinimumNormState(model, ball, goal)
    adv_images = ball.centres
    moments = init_adam_moments(adv_images)
    thresholds = adv_images.new_full((len(adv_images),), first_threshold)
    pixel_count = adv_images.shape[2] * adv_images.shape[3]
    stop_distance = max(ball.eps if stop_when_fooled else 0, 1)
    for step in range(steps):
        decay = compute_cosine_decay(step, steps)
        learning_rate = first_step * (0.1 + 0.9 * decay)
        margin_gradient = state.compute_loss_and_gradient(adv_images, softness * decay**2).gradient
        clean_images = state.ball.centres
        delta = adv_images - clean_images
        l0_gradient = delta * (2 * _SIGMA / pixel_count) / (delta.square().sum(1, keepdim=True) + _SIGMA) ** 2
        hinge_weights = expand_to_batch(~state.success).to(margin_gradient.dtype)
        gradient = normalize_by_max(l0_gradient.addcmul_(margin_gradient, hinge_weights))
        direction = compute_adam_direction(moments, gradient, step, momentum=0.7)
        adv_images = state.ball.clip(adv_images.sub(direction, alpha=learning_rate))

        thresholds = (thresholds + torch.where(state.success, 1, -1) * threshold_change * learning_rate).clamp(0, 1)
        pixel_changes = (adv_images - clean_images).abs_().mean(1, keepdim=True)
        adv_images = torch.where(pixel_changes < expand_to_batch(thresholds), clean_images, adv_images)

        adv_images, moments, thresholds = state.deactivate(
            state.distances <= stop_distance, adv_images, moments, thresholds
        )
        if state.is_finished:
            return state.get_result()
    state.evaluate_candidates(adv_images)
    return state.get_result()
