"""Spatially transformed adversarial examples, stAdv (Xiao et al. 2018): optimize a flow field instead of pixel values.

The paper constrains the flow only by its total variation. Here it is also projected, so no displacement exceeds eps.
"""

import math

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, BestAdversarialTracker, Classify, Goal
from hoplite_core.attacks.balls.structured import SpatialBall
from hoplite_core.attacks.losses import compute_cosine_decay, compute_loss_and_gradient, compute_margins

_RING_DIRECTION_COUNT = 8


def stadv(
    model: Classify,
    ball: SpatialBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 50,
    smoothness: float = 0.0,
    softness: float = 0.3,
    scouting: float = 0.5,
) -> Attempt:
    """Minimize `goal.objective` over a flow field that displaces each pixel by at most `ball.eps`.

    Args:
        steps: The number of gradient steps.
        smoothness: The weight of the flow's total variation. The paper's 0.05 is less visible and weaker.
        softness: The initial smoothing of ReLU gradients.
        scouting: The initial fraction of steps in which each pixel moves towards the best of a fixed set of offsets.
            The flow's gradient depends only on adjacent pixels, and is zero in uniform areas. These steps are not
            smooth, so they are skipped if `smoothness` is positive.
    """
    tracker = BestAdversarialTracker(ball.centres)
    offset_search_steps = 0 if smoothness else round(scouting * steps)
    initial_step_size = min(ball.eps, 1) / (5 if smoothness else 1)  # large steps would add total variation
    offsets = _build_candidate_offsets(ball)
    shifted_images = torch.stack([ball.warp(offset.view(1, 2, 1, 1)) for offset in offsets], 1)
    flows = ball.sample_flows(ball.centres.shape[2], ball.centres.shape[3], generator) / 4
    for step in range(steps):
        decay = compute_cosine_decay(step, steps)
        with torch.enable_grad():
            adv_images = ball.warp(flows.requires_grad_())
            penalty = smoothness * _compute_total_variation(flows) if smoothness else 0
            margins, _, gradient = compute_loss_and_gradient(model, goal, adv_images, Goal.objective, softness * decay)
            linearized_loss = (gradient * adv_images).sum() + penalty
        tracker.update(adv_images, margins)
        if step < offset_search_steps:
            best_offset_indices = (shifted_images * gradient[:, None]).sum(2).min(1).indices
            flows = flows.detach().lerp(offsets[best_offset_indices].permute(0, 3, 1, 2), 2 / (step + 2))
        else:
            (flow_gradient,) = torch.autograd.grad(linearized_loss, flows)
            direction = (flow_gradient / torch.hypot(*flow_gradient.unbind(1))[:, None]).nan_to_num(0, 0, 0)
            flows = ball.clip_flows(flows.detach() - decay * initial_step_size * direction)
        ball, goal, flows, shifted_images = tracker.drop_successful(ball, goal, flows, shifted_images)
        if tracker.is_finished:
            return tracker.best
    adv_images = ball.warp(flows)
    tracker.update(adv_images, compute_margins(model, goal, adv_images))
    return tracker.best


def _build_candidate_offsets(ball: SpatialBall) -> Tensor:
    """Return the zero offset and a ring of radius eps, plus a ring of radius eps/2 if eps exceeds one pixel."""
    angles = torch.arange(_RING_DIRECTION_COUNT, device=ball.centres.device) * math.tau / _RING_DIRECTION_COUNT
    ring = ball.eps * torch.stack([angles.cos(), angles.sin()], 1)
    offsets = [torch.zeros_like(ring[:1]), ring]
    if ball.eps > 1:
        offsets.append(ring / 2)
    return torch.cat(offsets)


def _compute_total_variation(flows: Tensor) -> Tensor:
    horizontal, vertical = ((flows.diff(dim=axis).square().sum(1) + 1e-8).sqrt().sum() for axis in (3, 2))
    return horizontal + vertical
