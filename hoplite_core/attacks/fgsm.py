"""The fast gradient sign method (Goodfellow et al. 2015) and the basic iterative method (Kurakin et al. 2017)."""

import torch

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.losses import compute_loss_and_gradient, log_odds_loss
from hoplite_core.attacks.pgd import pgd


def fgsm(
    model: Classify, ball: Ball, goal: Goal, *, generator: torch.Generator | None = None, softness: float = 0.0
) -> Attempt:
    """Take one step of size eps on the cross-entropy loss. The result is not evaluated, so the margins are NaN.

    Args:
        softness: The smoothing of ReLU gradients.
    """
    gradient = compute_loss_and_gradient(model, goal, ball.centres, log_odds_loss, softness).gradient
    adv_images = ball.step(ball.centres, -gradient, 1.0)
    return Attempt(adv_images, adv_images.new_full((len(adv_images),), torch.nan))


def bim(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 10,
    softness: float = 0.3,
) -> Attempt:
    """Run `pgd` from the clean images, which makes it deterministic.

    Args:
        steps: The number of gradient steps.
        softness: The initial smoothing of ReLU gradients.
    """
    return pgd(model, ball, goal, start=ball.centres, steps=steps, first_step=1.0, softness=softness)
