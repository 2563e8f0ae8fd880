"""Attack losses and their input gradients. Every loss is per image, and attacks minimize it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Classify, Goal, Loss, exclude_classes
from hoplite_core.attacks.surrogate_gradients import use_surrogate_gradients

_MAX_GRADIENT_MAGNITUDE = 1e18  # its square still fits float32
_MIN_RELATIVE_MARGIN = 1e-5  # relative to the largest logit


class LossAndGradient(NamedTuple):
    """Per-image margins and losses, and the losses' finite gradient with respect to the images."""

    margins: Tensor
    losses: Tensor
    gradient: Tensor


def log_odds_loss(goal: Goal, logits: Tensor) -> Tensor:
    """Return the log odds of the label, or the negative log odds of the target.

    This loss has the same ranking and per-image gradient direction as cross-entropy, but cannot saturate.
    """
    if goal.rivals is not None:
        return goal.objective(logits)
    classes = goal.labels if goal.targets is None else goal.targets
    log_odds = logits.gather(1, classes[:, None])[:, 0] - exclude_classes(logits, classes).logsumexp(1)
    return log_odds if goal.targets is None else -log_odds


def dlr_loss(goal: Goal, logits: Tensor) -> Tensor:
    """Return the scale-invariant difference of logits ratio (Croce and Hein 2020).

    With fewer than four classes, return the plain objective.
    """
    if logits.shape[1] < 4:
        return goal.objective(logits)
    first, _, third, fourth = logits.topk(4).values.unbind(1)
    is_targeted = goal.targets is not None or goal.rivals is not None
    return goal.objective(logits) / (first - ((third + fourth) / 2 if is_targeted else third) + 1e-12)


def compute_loss_and_gradient(
    model: Classify, goal: Goal, images: Tensor, loss: Loss, softness: float = 0.0
) -> LossAndGradient:
    """Return the margins, `loss` and its gradient at `images`, with ReLU gradients smoothed by `softness`."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        with use_surrogate_gradients(softness):
            logits = model(images)
        losses = goal.loss(loss, logits)
        (gradient,) = torch.autograd.grad(losses.sum(), images)
    return LossAndGradient(goal.margin(logits.detach()), losses.detach(), sanitize_gradient(gradient))


@torch.no_grad()
def compute_margins(model: Classify, goal: Goal, images: Tensor) -> Tensor:
    """Return `goal.margin` at `images`, without a gradient."""
    return goal.margin(model(images))


def has_safe_margin(margins: Tensor, logits: Tensor) -> Tensor:
    """Return whether each of `margins` is below `-_MIN_RELATIVE_MARGIN` times the image's largest absolute logit.

    Rounding in another batch or runtime then cannot change the margin's sign.
    """
    return margins < -_MIN_RELATIVE_MARGIN * logits.abs().amax(1)


def sanitize_gradient(gradient: Tensor) -> Tensor:
    """Replace NaN in `gradient` with 0, and infinities with `_MAX_GRADIENT_MAGNITUDE` of the same sign."""
    return gradient.nan_to_num(0, _MAX_GRADIENT_MAGNITUDE, -_MAX_GRADIENT_MAGNITUDE)


def compute_cosine_decay(step: int, total_steps: int) -> float:
    """Return the cosine decay factor at `step`: 1 at step 0, and 0 at `total_steps`."""
    return (1 + math.cos(math.pi * step / max(total_steps, 1))) / 2
