"""The attack interface. An attack is a function of this form, with its settings as keyword-only parameters:

    def attack(model: Classify, ball: Ball, goal: Goal, *, generator: torch.Generator, steps: int = 100) -> Attempt

`model` maps float32 NCHW images in [0,1] to logits, `ball` holds the clean images and the threat's geometry, and `goal`
holds the labels. An attack processes one batch, keeps each image's state independent of the others', and draws random
numbers only from `generator`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from hoplite_core.models.execution import Classify

__all__ = ["Attempt", "BestAdversarialTracker", "Classify", "Goal", "Loss", "exclude_classes", "expand_to_batch"]


@dataclass(frozen=True)
class Goal:
    """The success criterion of an attack. Index it with a tensor of indices to select images.

    Attributes:
        labels: The true classes, shape (N,). An untargeted attack succeeds with any other prediction.
        targets: The classes that a targeted attack must reach, shape (N,).
        rivals: For an untargeted attack, the wrong classes that `objective` aims at, shape (N,). Any other wrong class
            still counts as a success.
    """

    labels: Tensor
    targets: Tensor | None = None
    rivals: Tensor | None = None

    def __getitem__(self, indices: Tensor) -> Self:
        targets = None if self.targets is None else self.targets[indices]
        rivals = None if self.rivals is None else self.rivals[indices]
        return type(self)(self.labels[indices], targets, rivals)

    def reached(self, logits: Tensor) -> Tensor:
        """Return whether the attack succeeds on each image, given `logits` of shape (N, classes)."""
        predictions = logits.argmax(1)
        return predictions != self.labels if self.targets is None else predictions == self.targets

    def margin(self, logits: Tensor) -> Tensor:
        """Return each image's logit margin, which is negative on success and, unlike cross-entropy, cannot saturate."""
        if self.targets is None:
            return _compute_logit_difference(logits, self.labels)
        return -_compute_logit_difference(logits, self.targets)

    def objective(self, logits: Tensor) -> Tensor:
        """Return the per-image value to minimize: the margin or, with `rivals`, the label's logit minus the rival's."""
        if self.rivals is None:
            return self.margin(logits)
        return (logits.gather(1, self.labels[:, None]) - logits.gather(1, self.rivals[:, None]))[:, 0]

    def logits_in(self, outputs: Tensor) -> Tensor:
        """Return the class logits in `outputs`. Override it for a model that outputs further columns."""
        return outputs

    def loss(self, of_logits: Loss, outputs: Tensor) -> Tensor:
        """Return the per-image loss `of_logits` on the model's `outputs`. Override it to add further terms."""
        return of_logits(self, outputs)


Loss = Callable[[Goal, Tensor], Tensor]
"""A function from a goal and logits of shape (N, classes) to per-image losses of shape (N,)."""


class Attempt(NamedTuple):
    """The unverified output of an attack.

    Attributes:
        images: The best candidate for each image, successful or not, shape (N, C, H, W).
        margins: `Goal.margin` at each candidate, shape (N,). An attack that does not compute it may return NaN, since
            the caller verifies the candidates anyway.
    """

    images: Tensor
    margins: Tensor


class BestAdversarialTracker:
    """The lowest-margin candidate of each image, for attacks that stop on an image at its first success.

    Attributes:
        best: The best candidates so far, for the whole batch.
        active_indices: The indices, in the whole batch, of the images that are still under attack.
    """

    def __init__(self, initial_images: Tensor) -> None:
        self.best = Attempt(initial_images.clone(), initial_images.new_full((len(initial_images),), torch.inf))
        self.active_indices = torch.arange(len(initial_images), device=initial_images.device)

    @property
    def is_finished(self) -> bool:
        return len(self.active_indices) == 0

    def update(self, adv_images: Tensor, margins: Tensor) -> Tensor:
        """Record the `adv_images` whose `margins` are below the active images' best, and return their mask."""
        improved = margins < self.best.margins[self.active_indices]
        improved_indices = improved.nonzero()[:, 0]
        batch_indices = self.active_indices[improved_indices]
        self.best.images.index_copy_(0, batch_indices, adv_images.detach().index_select(0, improved_indices))
        self.best.margins[batch_indices] = margins.detach()[improved_indices]
        return improved

    def drop_successful[*State](self, *state: *State) -> tuple[*State]:
        """Deactivate the images whose best margin is negative, and return `state` without them.

        Args:
            state: Tensors, balls, goals or anything else that is indexed by active image.
        """
        remaining_indices = (self.best.margins[self.active_indices] >= 0).nonzero()[:, 0]
        if len(remaining_indices) == len(self.active_indices):
            return state
        self.active_indices = self.active_indices[remaining_indices]
        return cast("tuple[*State]", tuple(cast(Any, item)[remaining_indices] for item in state))


def expand_to_batch(values: Tensor) -> Tensor:
    """Reshape per-image `values` from (N,) to (N, 1, 1, 1), so that they broadcast over NCHW images."""
    return values[:, None, None, None]


def exclude_classes(logits: Tensor, classes: Tensor) -> Tensor:
    """Return `logits` with each image's entry for `classes`, shape (N,), set to minus infinity."""
    return logits.scatter(1, classes[:, None], -torch.inf)


def _compute_logit_difference(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0] - exclude_classes(logits, classes).amax(1)
