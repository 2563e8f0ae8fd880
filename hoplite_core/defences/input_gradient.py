"""Input-gradient regularization (Ross and Doshi-Velez 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.arsenal import AttackSchedule, AttackStage
from hoplite_core.defences.adaptive import APGD_T
from hoplite_core.defences.base import AdaptiveAttack, Defence, DefendedClassifier, ForwardOutput, Penalty
from hoplite_core.optim.config import BatchContext

# A saturated softmax also minimizes the penalty, and only masks the gradient.
_BLACK_BOX_ATTACK = AdaptiveAttack(
    "no-gradients", schedule=AttackSchedule([AttackStage("square", 0.2, {"queries": 1000})])
)


@dataclass(frozen=True)
class InputGradient(Defence):
    """A penalty of `weight` times the squared L2 norm of the loss's gradient with respect to the image."""

    name = "input-gradient"
    adaptive_attacks = (APGD_T, _BLACK_BOX_ATTACK)

    weight: float = 0.1

    def __post_init__(self) -> None:
        self._check_range("weight", 1e-6, 1e4)

    def build(self, model: DefendedClassifier) -> Penalty:
        return _InputGradientPenalty(self.weight)

    def objection(self, model: DefendedClassifier) -> str | None:
        images = torch.full((2, *model.architecture.shape), 0.5, device=model.device, requires_grad=True)
        labels = images.new_zeros(2, dtype=torch.long)
        try:
            penalty = _compute_squared_gradient_norm(images, model(images), labels)
            torch.autograd.grad(penalty, list(model.parameters()), allow_unused=True)
        except RuntimeError as error:
            return f"it needs a second derivative, and computing one failed: {error}"
        return None


class _InputGradientPenalty(Penalty):
    def __init__(self, weight: float) -> None:
        super().__init__()
        self._weight = weight

    def loss(self, model: DefendedClassifier, batch: BatchContext, output: ForwardOutput) -> Tensor:
        return self._weight * _compute_squared_gradient_norm(output.images, output.logits, batch.labels)


def _compute_squared_gradient_norm(images: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    loss = functional.cross_entropy(logits, labels, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, images, create_graph=True)
    return gradient.square().sum() / len(images)
