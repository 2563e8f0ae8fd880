"""Orthogonal PGD (Bryniarski et al. 2022): cause a misclassification while evading the detectors.

The attacked model appends one column to its logits: the detector score, which flags an image if it is positive.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.attempt import Attempt, BestAdversarialTracker, Classify, Goal, Loss, expand_to_batch
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import MaskedBall
from hoplite_core.attacks.balls.structured import PatchBall
from hoplite_core.attacks.losses import compute_margins

_INITIAL_STEP_SIZE = 0.5  # in units of eps
_WEIGHT_GROWTH_FACTOR = 1.25


class EvasionGoal(Goal):
    """Misclassification without detection. With this goal, any attack that minimizes `Goal.loss` is selective PGD."""

    def reached(self, logits: Tensor) -> Tensor:
        return super().reached(self.logits_in(logits)) & (logits[:, -1] <= 0)

    def margin(self, logits: Tensor) -> Tensor:
        return super().margin(self.logits_in(logits)).maximum(logits[:, -1])

    def objective(self, logits: Tensor) -> Tensor:
        return self.loss(Goal.objective, logits)

    def logits_in(self, outputs: Tensor) -> Tensor:
        return outputs[:, :-1]

    def loss(self, of_logits: Loss, outputs: Tensor) -> Tensor:
        """Return the loss `of_logits`, or the maximum of that loss and the detector score for a flagged image.

        A negative score is ignored, because some losses become negative before the prediction changes.
        """
        classifier_losses, detector_scores = self.compute_partial_losses(outputs, of_logits)
        return torch.where(detector_scores > 0, classifier_losses.maximum(detector_scores), classifier_losses)

    def compute_partial_losses(self, outputs: Tensor, of_logits: Loss = Goal.objective) -> tuple[Tensor, Tensor]:
        """Return the loss `of_logits` and the detector score from `outputs`. The attack must make both negative."""
        return of_logits(Goal(self.labels, self.targets, self.rivals), self.logits_in(outputs)), outputs[:, -1]


def orthogonal_pgd(
    model: Classify,
    ball: Ball,
    goal: EvasionGoal,
    *,
    generator: torch.Generator,
    start: Tensor | None = None,
    steps: int,
    jointly: bool = False,
) -> Attempt:
    """Minimize the detector score for misclassified images, and the classifier loss for the other images.

    Each step follows the component of that loss's gradient that is orthogonal to the other loss's gradient.

    Args:
        start: The initial images. By default, a random point in the ball. A patch stays at its initial location.
        steps: The number of gradient steps.
        jointly: Whether to minimize a weighted sum instead, with each image's weight adapting towards the loss that is
            still positive.
    """
    adv_images = ball.random_point(generator) if start is None else start
    if isinstance(ball, PatchBall):
        ball = MaskedBall(ball.centres, 1.0, ball.build_mask(ball.locate_patch(adv_images)))
    tracker = BestAdversarialTracker(adv_images)
    detector_weights = adv_images.new_ones(len(adv_images))
    for step in range(steps):
        adv_images = adv_images.detach().requires_grad_()
        outputs = model(adv_images)
        tracker.update(adv_images, goal.margin(outputs))
        classifier_losses, detector_scores = goal.compute_partial_losses(outputs)
        classifier_gradient = _compute_unit_gradient(classifier_losses, adv_images)
        detector_gradient = _compute_unit_gradient(detector_scores, adv_images)
        is_misclassified = classifier_losses < 0
        if jointly:
            factors = torch.where(is_misclassified, _WEIGHT_GROWTH_FACTOR, 1 / _WEIGHT_GROWTH_FACTOR)
            detector_weights = (detector_weights * factors).clamp(0.01, 100)
            gradient = classifier_gradient + expand_to_batch(detector_weights) * detector_gradient
        else:
            cosines = (classifier_gradient * detector_gradient).sum((1, 2, 3), keepdim=True)
            gradient = torch.where(
                expand_to_batch(is_misclassified),
                detector_gradient - cosines * classifier_gradient,
                classifier_gradient - cosines * detector_gradient,
            )
        adv_images = ball.step(adv_images.detach(), -gradient, _INITIAL_STEP_SIZE * (1 - step / steps))
        adv_images, ball, goal, detector_weights = tracker.drop_successful(adv_images, ball, goal, detector_weights)
        if tracker.is_finished:
            return tracker.best
    tracker.update(adv_images, compute_margins(model, goal, adv_images))
    return tracker.best


def _compute_unit_gradient(values: Tensor, images: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(values.sum(), images, retain_graph=True)
    return functional.normalize(gradient.nan_to_num().flatten(1)).view(gradient.shape)
