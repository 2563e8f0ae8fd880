"""Zeroth-order optimization (Chen et al. 2017): the Carlini-Wagner L2 attack with finite-difference gradients.

Differences are one-sided, which halves the queries, and each coordinate's estimate is reused until it is next updated.
"""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls.lp import LpBall
from hoplite_core.attacks.carlini_wagner import minimize_l2
from hoplite_core.attacks.losses import LossAndGradient
from hoplite_core.attacks.minimum_norm import MinimumNormState
from hoplite_core.models.execution import choose_batch_size


@torch.no_grad()
def zoo(
    model: Classify,
    ball: LpBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    rounds: int = 6,
    steps: int = 100,
    coordinates: int = 32,
    difference: float = 1 / 255,
) -> Attempt:
    """Find a minimum-norm L2 perturbation, with gradients estimated by finite differences of `model`'s logits.

    Args:
        rounds: The number of loss weights to try.
        steps: The number of Adam steps in each round.
        coordinates: The number of partial derivatives estimated per step. A step costs one more query per image.
        difference: The finite-difference step. Below 1/255, a model with 8-bit inputs rounds it away.
    """
    coordinate_order = torch.randperm(ball.centres[0].numel(), generator=generator, device=ball.centres.device)
    state = _ZerothOrderState(
        model, ball, goal, coordinate_order=coordinate_order, coordinate_count=coordinates, difference=difference
    )
    minimize_l2(state, rounds, steps, softness=0)
    return state.get_result()


class _ZerothOrderState(MinimumNormState):
    """A state whose gradient is a running estimate, updated for `coordinate_count` coordinates per call."""

    def __init__(
        self,
        model: Classify,
        ball: LpBall,
        goal: Goal,
        *,
        coordinate_order: Tensor,
        coordinate_count: int,
        difference: float,
    ) -> None:
        super().__init__(model, ball, goal)
        self._coordinate_order = coordinate_order
        self._coordinate_count = coordinate_count
        self._difference = difference
        self._gradient = torch.zeros_like(ball.centres.flatten(1))

    def compute_loss_and_gradient(self, adv_images: Tensor, softness: float = 0) -> LossAndGradient:
        logits = self.model(adv_images)
        objectives = self.goal.objective(logits)
        selected_coordinates = self._coordinate_order[: self._coordinate_count]
        self._coordinate_order = self._coordinate_order.roll(-self._coordinate_count)
        queries = torch.cartesian_prod(torch.arange(len(adv_images), device=adv_images.device), selected_coordinates)
        for batch in queries.split(choose_batch_size(adv_images.shape[1:], adv_images.device)):
            image_indices, coordinates = batch.unbind(1)
            perturbed = adv_images.flatten(1)[image_indices]
            deltas = torch.where(perturbed.gather(1, coordinates[:, None]) < 0.5, self._difference, -self._difference)
            perturbed.scatter_add_(1, coordinates[:, None], deltas)
            perturbed_logits = self.model(perturbed.view(-1, *adv_images.shape[1:]))
            changes = self.goal[image_indices].objective(perturbed_logits) - objectives[image_indices]
            self._gradient[image_indices, coordinates] = (changes / deltas[:, 0]).nan_to_num(0, 0, 0)
        self.update(adv_images, logits)
        return LossAndGradient(self.goal.margin(logits), objectives, self._gradient.view(adv_images.shape))
