"""Jacobian saliency map attack (Papernot et al. 2016): saturate the most salient pair of pixels in each step.

Each channel moves to whichever extreme helps, where the paper fixes one direction for the whole run, and the other
classes are weighted by their probabilities. An untargeted attack targets the runner-up class.
"""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, exclude_classes
from hoplite_core.attacks.balls.lp import LpBall
from hoplite_core.attacks.minimum_norm import MinimumNormState, compute_gradient

_MAX_PAIRED_PIXELS = 16  # the number of pairs is quadratic, so only the most salient pixels are paired


def jsma(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int | None = None,
    softness: float = 1.0,
) -> Attempt:
    """Run JSMA on `model` to find a small L0 perturbation, by greedily saturating the channels of pixel pairs.

    Args:
        steps: The maximum number of steps, each of which changes two pixels. By default, enough for all pixels.
        softness: The smoothing of ReLU gradients.
    """
    state = MinimumNormState(model, ball, goal)
    adv_images = ball.centres
    unchanged_mask = torch.ones_like(adv_images[:, 0]).flatten(1)
    if steps is None:
        steps = (unchanged_mask.shape[1] + 1) // 2
    for _ in range(steps):
        adv_images = adv_images.detach().requires_grad_()
        logits = state.compute_logits(adv_images, softness)
        success = state.update(adv_images, logits)
        targets = _select_targets(state.goal, logits)
        target_gradient = compute_gradient(logits.gather(1, targets[:, None]), adv_images, retain_graph=True)
        others_gradient = compute_gradient(exclude_classes(logits, targets).logsumexp(1), adv_images)

        extremes = (target_gradient > others_gradient).to(adv_images.dtype)
        delta = extremes - adv_images.detach()
        target_increases = (target_gradient * delta).sum(1).flatten(1) * unchanged_mask
        others_decreases = (-others_gradient * delta).sum(1).flatten(1) * unchanged_mask
        pair = _select_salient_pair(target_increases, others_decreases)
        lowers_margin = (target_increases + others_decreases).gather(1, pair) > 0
        selected_mask = torch.zeros_like(unchanged_mask).scatter_(1, pair, lowers_margin.to(unchanged_mask.dtype))
        adv_images = torch.where(selected_mask.view_as(adv_images[:, :1]) > 0, extremes, adv_images.detach())

        is_done = success | (selected_mask.sum(1) == 0)
        adv_images, unchanged_mask = state.deactivate(is_done, adv_images, unchanged_mask - selected_mask)
        if state.is_finished:
            return state.get_result()
    state.evaluate_candidates(adv_images)
    return state.get_result()


def _select_targets(goal: Goal, logits: Tensor) -> Tensor:
    if goal.targets is not None:
        return goal.targets
    return exclude_classes(logits, goal.labels).argmax(1) if goal.rivals is None else goal.rivals


def _select_salient_pair(target_increases: Tensor, others_decreases: Tensor) -> Tensor:
    """Return the pixel pair that maximizes the product of the summed `target_increases` and `others_decreases`.

    Negative sums are clamped to 0.
    """
    totals = target_increases + others_decreases
    top_pixels = totals.topk(min(_MAX_PAIRED_PIXELS, totals.shape[1])).indices
    if top_pixels.shape[1] <= 2:
        return top_pixels
    pairs = top_pixels[:, torch.combinations(torch.arange(top_pixels.shape[1], device=totals.device))]

    def sum_over_pairs(values: Tensor) -> Tensor:
        return values.gather(1, pairs.flatten(1)).view_as(pairs).sum(2).clamp(min=0)

    saliency = sum_over_pairs(target_increases) * sum_over_pairs(others_decreases)
    # The paper stops if no pair has positive saliency. Here the tie goes to the first, which lowers the margin most.
    return pairs[torch.arange(len(pairs), device=pairs.device), saliency.argmax(1)]
