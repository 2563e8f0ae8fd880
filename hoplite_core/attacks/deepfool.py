"""DeepFool (Moosavi-Dezfooli et al. 2016): repeatedly step across the nearest boundary of the linearized model.

Unlike the paper, it excludes saturated values from the step, follows only the initially nearest classes after the first
step, and removes the overshoot with a final line search.
"""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, exclude_classes, expand_to_batch
from hoplite_core.attacks.balls.lp import LpBall, mask_saturated
from hoplite_core.attacks.minimum_norm import (
    MinimumNormState,
    compute_gradient,
    estimate_boundary_distance,
    refine_by_bisection,
)

_MIN_STEP_LENGTH = 1e-4  # without it, the iterates converge to the boundary and never cross it


def deepfool(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 50,
    overshoot: float = 0.02,
    candidates: int = 9,
    followed: int = 2,
    softness: float = 0.15,
    bisections: int = 6,
) -> Attempt:
    """Run DeepFool on `model` to find a minimum-norm untargeted perturbation in the norm of `ball` (Linf or L2).

    Args:
        steps: The maximum number of linearizations.
        overshoot: The fraction by which each step exceeds the estimated distance to the boundary.
        candidates: The number of most likely wrong classes that the first step compares.
        followed: The number of nearest classes that later steps compare.
        softness: The smoothing of ReLU gradients.
        bisections: The number of steps of the final line search.
    """
    state = MinimumNormState(model, ball, goal)
    adv_images = ball.centres
    for step in range(steps):
        adv_images = adv_images.detach().requires_grad_()
        logits = state.compute_logits(adv_images, softness)
        success = state.update(adv_images, logits)
        if success.all():
            break
        if step == 0:
            target_classes = _select_top_incorrect_classes(logits, goal.labels, candidates)
        class_margins = logits.gather(1, state.goal.labels[:, None]) - logits.gather(1, target_classes)
        distances, directions = _linearize_boundaries(state.ball, adv_images, class_margins)
        ranking = distances.argsort(1)
        nearest = (torch.arange(len(adv_images), device=adv_images.device), ranking[:, 0])
        step_lengths = distances[nearest].nan_to_num(posinf=0) * (1 + overshoot)
        adv_images = (adv_images.detach() + expand_to_batch(step_lengths) * directions[nearest]).clamp_(0, 1)
        target_classes = target_classes.gather(1, ranking[:, :followed])
        adv_images, target_classes = state.deactivate(success, adv_images, target_classes)
    else:
        state.evaluate_candidates(adv_images)
    return refine_by_bisection(state, bisections)


def _select_top_incorrect_classes(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    return exclude_classes(logits.detach(), labels).topk(min(count, logits.shape[1] - 1)).indices


def _linearize_boundaries(ball: LpBall, adv_images: Tensor, class_margins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distance (N, K) and direction (N, K, C, H, W) to the boundary of each of K `class_margins`."""
    distances = []
    directions = []
    for margins in class_margins.unbind(1):
        gradient = compute_gradient(margins, adv_images, retain_graph=True)
        negative_gradient = mask_saturated(adv_images.detach(), -gradient)
        direction = ball.steepest(negative_gradient)
        distances.append(estimate_boundary_distance(margins.detach(), negative_gradient, direction) + _MIN_STEP_LENGTH)
        directions.append(direction)
    return torch.stack(distances, 1), torch.stack(directions, 1)
