"""Universal adversarial perturbations (Moosavi-Dezfooli et al. 2017), by minibatch descent (Shafahi et al. 2020)."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import mask_saturated
from hoplite_core.attacks.losses import compute_cosine_decay, compute_loss_and_gradient, compute_margins, log_odds_loss
from hoplite_core.attacks.random_search import sample_indices

_INITIAL_STEP_SIZE = 0.5  # in units of eps
_MOMENTUM = 0.5
_MIN_LOG_ODDS = -1.0  # a confidently misclassified image contributes no gradient, so that the others dominate


def universal(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 100,
    batch_size: int = 64,
    perturbation: Tensor | None = None,
) -> Attempt:
    """Add the universal `perturbation` to each of `ball.centres`, and project the result into `ball`.

    Args:
        steps: The number of fitting steps, if `perturbation` is None.
        batch_size: The number of images per fitting step.
        perturbation: The result of `fit_universal`. By default one is fitted to the attacked images, which overstates
            its success on new images.
    """
    if perturbation is None:
        perturbation = fit_universal(model, ball, goal, generator=generator, steps=steps, batch_size=batch_size)
    adv_images = ball.project(ball.centres + perturbation)
    return Attempt(adv_images, compute_margins(model, goal, adv_images))


def fit_universal(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 100,
    batch_size: int = 64,
    softness: float = 0.3,
) -> Tensor:
    """Fit one perturbation to many images.

    Args:
        model: The differentiable model to attack.
        ball: The training images and the Linf or L2 threat.
        goal: Their labels or targets.
        generator: The source of random numbers.
        steps: The number of gradient steps.
        batch_size: The number of images per step.
        softness: The initial smoothing of ReLU gradients.

    Returns:
        A perturbation within eps, shape (1, C, H, W), to pass to `universal`.
    """
    perturbation = torch.zeros_like(ball.centres[:1])
    velocity = torch.zeros_like(perturbation)
    origin_ball = replace(ball, centres=perturbation)
    for step in range(steps):
        decay = compute_cosine_decay(step, steps)
        indices = sample_indices(len(ball.centres), batch_size, perturbation.device, generator)
        adv_images = (ball.centres[indices] + perturbation).clamp(0, 1)
        gradient = compute_loss_and_gradient(
            model, goal[indices], adv_images, _compute_clipped_loss, softness * decay
        ).gradient
        velocity = _MOMENTUM * velocity + mask_saturated(adv_images, -gradient).sum(0, keepdim=True)
        perturbation = perturbation + _INITIAL_STEP_SIZE * decay * ball.eps * ball.steepest(velocity)
        # `ball.project` is unsuitable here, because it would also clip to one image's [0,1] range.
        perturbation = perturbation.clamp(-ball.eps, ball.eps)
        perturbation *= (ball.eps / origin_ball.distance(perturbation).clamp(min=1e-12)).clamp(max=1)
    return perturbation


def _compute_clipped_loss(goal: Goal, logits: Tensor) -> Tensor:
    """Return the log-sigmoid of `log_odds_loss`, which is the negative cross-entropy if `goal` is untargeted.

    The log odds are clamped at `_MIN_LOG_ODDS`, so images near the decision boundary have the largest gradient.
    """
    return functional.logsigmoid(log_odds_loss(goal, logits).clamp(min=_MIN_LOG_ODDS))
