"""Fast minimum-norm attack (Pintor et al. 2021): PGD in a ball that shrinks on success and grows on failure.

The paper's step has a fixed length, which must be tuned for each norm and dataset. Here it is relative to the
perturbation and has momentum. Under Linf it follows the gradient's sign.
"""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls.lp import L0Ball, LinfBall, LpBall, mask_saturated, normalize_by_max
from hoplite_core.attacks.losses import compute_cosine_decay
from hoplite_core.attacks.minimum_norm import MinimumNormState, compute_batch_dot, estimate_boundary_distance

_FINAL_DECAY = 0.01  # applies to `first_step` and `first_change`


def fmn(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 100,
    first_step: float = 1.5,
    first_change: float = 0.1,
    softness: float = 1.0,
    stop_when_fooled: bool = False,
) -> Attempt:
    """Run FMN on `model` to find a minimum-norm perturbation in the norm of `ball` (Linf, L2, L1 or L0).

    Args:
        steps: The number of gradient steps.
        first_step: The initial step size, relative to the perturbation's L2 norm or, under L0, in pixel values.
        first_change: The initial relative change of the radius per step.
        softness: The initial smoothing of ReLU gradients.
        stop_when_fooled: Whether to stop on each image at its first success within eps.
    """
    state = MinimumNormState(model, ball, goal)
    adv_images = ball.centres
    radii = adv_images.new_zeros(len(adv_images))
    velocity = torch.zeros_like(adv_images)
    max_radii = ball.distance((adv_images < 0.5).to(adv_images.dtype))
    is_l0 = isinstance(ball, L0Ball)
    min_radius = 1 if is_l0 else 0
    stop_distance = max(ball.eps if stop_when_fooled else 0, min_radius)
    for step in range(steps):
        decay = _FINAL_DECAY + (1 - _FINAL_DECAY) * compute_cosine_decay(step, steps)
        # Smoothed gradients find the right region. The second half needs true gradients to converge in it.
        current_softness = softness * compute_cosine_decay(min(step, steps // 2), steps // 2) ** 2
        _, objectives, gradient = state.compute_loss_and_gradient(adv_images, current_softness)
        descent_direction = mask_saturated(adv_images, -gradient)

        radius_changes = (radii * first_change * decay).clamp(min=min_radius)
        radii = torch.where(state.success, radii.minimum(state.distances) - radius_changes, radii + radius_changes)
        has_no_success = state.distances.isinf()
        if has_no_success.any():
            estimates = estimate_boundary_distance(objectives, descent_direction, ball.steepest(descent_direction))
            estimates = estimates.minimum(max_radii / 10)  # a near-zero gradient gives a huge estimate
            radii = torch.where(has_no_success, radii + estimates, radii)
        radii = radii.minimum(max_radii).clamp(min=min_radius)

        velocity = velocity.lerp(normalize_by_max(descent_direction), 0.5)
        # The Linf optimum is a corner, which values with small gradients would be slow to reach without the sign.
        update = velocity.sign() if isinstance(ball, LinfBall) else normalize_by_max(velocity)
        if not is_l0:
            update = _scale_to_perturbation(update, adv_images - state.ball.centres, radii)
        adv_images = state.ball.project_with_radii(adv_images.add(update, alpha=first_step * decay), radii)

        adv_images, radii, velocity, max_radii = state.deactivate(
            state.distances <= stop_distance, adv_images, radii, velocity, max_radii
        )
        if state.is_finished:
            return state.get_result()
    state.evaluate_candidates(adv_images)
    return state.get_result()


def _scale_to_perturbation(update: Tensor, delta: Tensor, radii: Tensor) -> Tensor:
    """Scale `update`, whose largest entry is 1, to the L2 norm of `delta`. Where `delta` is zero, scale by `radii`."""
    scales = (compute_batch_dot(delta, delta) / compute_batch_dot(update, update).clamp(min=1)).sqrt()
    return update * expand_to_batch(torch.where(scales > 0, scales, radii))
