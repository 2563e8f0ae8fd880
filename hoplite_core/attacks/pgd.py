"""Projected gradient descent (Madry et al. 2018).

It departs from the paper in its margin loss, cosine step-size schedule and smoothed ReLU gradients, and in returning
the best iterate.
"""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, BestAdversarialTracker, Classify, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import L2Ball, mask_saturated
from hoplite_core.attacks.losses import compute_cosine_decay, compute_loss_and_gradient


def pgd(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    start: Tensor | None = None,
    steps: int = 20,
    first_step: float = 2.0,
    softness: float = 0.3,
    smoothing_decay_power: float = 1.0,
    tangent_weight: float = 0.0,
    stop_when_fooled: bool = True,
) -> Attempt:
    """Minimize `goal.objective` by projected steepest descent.

    Args:
        start: The initial images. By default, a random point in the ball.
        steps: The number of gradient steps.
        first_step: The initial step size, in units of eps.
        softness: The initial smoothing of ReLU gradients.
        smoothing_decay_power: `softness` decays as the step size's cosine factor raised to this power.
        tangent_weight: Under L2, the fraction of the gradient's outward component that is removed, from 0 to 1.
        stop_when_fooled: Whether to stop on each image at its first success. Training turns it off, because it needs
            the lowest margin.
    """
    adv_images = ball.random_point(generator) if start is None else start
    tracker = BestAdversarialTracker(adv_images)
    for step in range(steps):
        decay = compute_cosine_decay(step, steps)
        margins, objectives, gradient = compute_loss_and_gradient(
            model, goal, adv_images, Goal.objective, softness * decay**smoothing_decay_power
        )
        tracker.update(adv_images, _select_tracked_margins(margins, objectives))
        descent_direction = -gradient
        if tangent_weight and isinstance(ball, L2Ball):
            descent_direction = _reduce_outward_component(ball, adv_images, descent_direction, tangent_weight)
        adv_images = ball.step(adv_images, descent_direction, first_step * decay)
        if stop_when_fooled:
            adv_images, ball, goal = tracker.drop_successful(adv_images, ball, goal)
            if tracker.is_finished:
                return tracker.best
    with torch.no_grad():
        logits = model(adv_images)
    tracker.update(adv_images, _select_tracked_margins(goal.margin(logits), goal.objective(logits)))
    return tracker.best


def _reduce_outward_component(ball: L2Ball, adv_images: Tensor, direction: Tensor, weight: float) -> Tensor:
    """Reduce the outward component of `direction`: by the fraction `weight` on the sphere of `ball`, less inside.

    Near the optimum most of the gradient points out of the ball, so projection would undo most of the step.
    """
    direction = mask_saturated(adv_images, direction)
    normals = (adv_images - ball.centres) / ball.eps
    outward_lengths = (direction * normals).sum((1, 2, 3), keepdim=True).clamp_(min=0)
    return direction.addcmul_(normals, outward_lengths, value=-weight)


def _select_tracked_margins(margins: Tensor, objectives: Tensor) -> Tensor:
    """Return `margins` where negative, and `objectives` elsewhere.

    In a run with `goal.rivals`, unsuccessful candidates are then ranked by the margin to that class alone.
    """
    return torch.where(margins < 0, margins, objectives)
