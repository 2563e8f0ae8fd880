"""The L-BFGS attack (Szegedy et al. 2014): minimize `|delta|^2 + weight * loss`, and bisect on the weight.

`torch.optim.LBFGS` has no box constraints and couples the batch. This implementation excludes saturated values and
gives each image its own history and line search. The loss is the cross-entropy of the two classes in the margin.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls.lp import LpBall, mask_saturated
from hoplite_core.attacks.losses import compute_cosine_decay
from hoplite_core.attacks.minimum_norm import (
    MinimumNormState,
    WeightBisection,
    compute_batch_dot,
    estimate_loss_weights,
    refine_by_bisection,
)

_HISTORY_SIZE = 5
_FINAL_BISECTION_STEPS = 10


class _CurvaturePair(NamedTuple):
    image_change: Tensor
    gradient_change: Tensor
    inverse_curvature: Tensor  # zero for an image whose curvature is not positive, which disables the pair


def lbfgs(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    rounds: int = 10,
    steps: int = 20,
    softness: float = 0.6,
) -> Attempt:
    """Run box-constrained L-BFGS on `model` to find a minimum-norm L2 perturbation that reaches `goal`.

    Args:
        rounds: The number of weights to try.
        steps: The number of L-BFGS steps for each weight.
        softness: The initial smoothing of ReLU gradients.
    """
    state = MinimumNormState(model, ball, goal)
    weights, _ = estimate_loss_weights(state, softness)
    bisection = WeightBisection(2 * weights)  # on the boundary, the loss has half the slope of the margin
    for round_index in range(rounds):
        adv_images = _minimize_loss(
            state, bisection.weights, steps, softness * compute_cosine_decay(round_index, rounds) ** 4
        )
        bisection.update(state.evaluate_candidates(adv_images))
    return refine_by_bisection(state, _FINAL_BISECTION_STEPS)


def _minimize_loss(state: MinimumNormState, weights: Tensor, steps: int, softness: float) -> Tensor:
    def evaluate_loss(images: Tensor) -> tuple[Tensor, Tensor]:
        _, margins, margin_gradient = state.compute_loss_and_gradient(images, softness)
        delta = images - state.ball.centres
        losses = compute_batch_dot(delta, delta) + weights * functional.softplus(margins)
        return losses, 2 * delta + expand_to_batch(weights * margins.sigmoid()) * margin_gradient

    adv_images = state.best_images
    history = deque[_CurvaturePair](maxlen=_HISTORY_SIZE)
    losses, gradient = evaluate_loss(adv_images)
    step_sizes = torch.ones_like(losses)
    for _ in range(steps):
        free_mask = mask_saturated(adv_images, -gradient) != 0
        direction = _apply_inverse_hessian(gradient * free_mask, history)
        trial_images = (adv_images - expand_to_batch(step_sizes) * direction * free_mask).clamp_(0, 1)
        trial_losses, trial_gradient = evaluate_loss(trial_images)
        image_change = trial_images - adv_images
        gradient_change = (trial_gradient - gradient) * free_mask
        curvature = compute_batch_dot(image_change, gradient_change)
        history.append(_CurvaturePair(image_change, gradient_change, torch.where(curvature > 1e-10, 1 / curvature, 0)))

        improved = trial_losses < losses
        adv_images = torch.where(expand_to_batch(improved), trial_images, adv_images)
        gradient = torch.where(expand_to_batch(improved), trial_gradient, gradient)
        losses = losses.fmin(trial_losses)
        step_sizes = torch.where(improved, (2 * step_sizes).clamp(max=1), step_sizes / 2)
    return adv_images


def _apply_inverse_hessian(gradient: Tensor, history: Sequence[_CurvaturePair]) -> Tensor:
    """Multiply `gradient` by the inverse Hessian estimated from `history`, using the L-BFGS two-loop recursion.

    The initial Hessian is that of the squared L2 norm, twice the identity.
    """
    alphas = []
    for image_change, gradient_change, inverse_curvature in reversed(history):
        alphas.append(inverse_curvature * compute_batch_dot(image_change, gradient))
        gradient = gradient - expand_to_batch(alphas[-1]) * gradient_change
    direction = gradient / 2
    for image_change, gradient_change, inverse_curvature in history:
        beta = inverse_curvature * compute_batch_dot(gradient_change, direction)
        direction = direction + expand_to_batch(alphas.pop() - beta) * image_change
    return direction.nan_to_num(0, 0, 0)
