"""Adversarial examples that survive storage as 8-bit images. Plain rounding can exceed eps or undo a narrow success."""

from typing import NamedTuple

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.structured import StructuredBall
from hoplite_core.attacks.losses import has_safe_margin
from hoplite_core.attacks.runner import QueryCountingModel
from hoplite_core.models.execution import scale_to_unit_range

_MAX_STEPS = 60
_INITIAL_STEP_SIZE = 0.5  # in units of eps
_ROUNDING_OFFSETS = (0.001, 0.1, 0.2, 0.3, 0.4, 0.5)  # from rounding towards the clean image to rounding to nearest


class QuantizedResult(NamedTuple):
    """Adversarial images within eps, shape (N, C, H, W). An image is all zeros where `success` is false."""

    uint8_images: Tensor
    success: Tensor


def run_quantized_attack(model: Classify, ball: Ball, goal: Goal, start: Tensor) -> QuantizedResult:
    """Run PGD from `start`, with gradients taken at the rounded image, until the rounded image reaches `goal`."""
    differentiable_model = QueryCountingModel(model, "gradients")
    result = QuantizedResult(torch.zeros_like(start, dtype=torch.uint8), start.new_zeros(len(start), dtype=torch.bool))
    active_indices = torch.arange(len(start), device=start.device)
    adv_images = start
    for step in range(_MAX_STEPS):
        uint8_images = _round_within_ball(ball[active_indices], adv_images)
        rounded_images = scale_to_unit_range(uint8_images).requires_grad_()
        with torch.enable_grad():
            logits = differentiable_model(rounded_images)
            margins = goal[active_indices].margin(logits)
        success = has_safe_margin(margins, logits) & ball[active_indices].contains(rounded_images.detach())
        result.uint8_images[active_indices[success]] = uint8_images[success]
        result.success[active_indices[success]] = True
        if success.all() or isinstance(ball, StructuredBall):  # a structured ball supports no steps in pixel space
            break
        (gradient,) = torch.autograd.grad(margins.sum(), rounded_images)
        active_indices = active_indices[~success]
        step_size = _INITIAL_STEP_SIZE * (1 - step / _MAX_STEPS)
        adv_images = ball[active_indices].step(adv_images[~success], -gradient[~success], step_size)
    return result


def _round_within_ball(ball: Ball, adv_images: Tensor) -> Tensor:
    """Round `adv_images` to uint8, each with the largest of `_ROUNDING_OFFSETS` whose result is inside `ball`."""
    values = adv_images * 255
    signs = (adv_images - ball.centres).sign()
    best = (ball.centres * 255).round()
    for offset in _ROUNDING_OFFSETS:
        rounded = torch.where(signs == 0, values.round(), signs * (signs * values + offset).floor())
        best = torch.where(expand_to_batch(ball.contains(scale_to_unit_range(rounded))), rounded, best)
    return best.to(torch.uint8)
