"""Defensive distillation (Papernot et al. 2016): a student network is trained on a teacher's probabilities.

The paper divides both networks' logits by the temperature in training, and not at inference. Here they are multiplied
by it at inference. The model is the same, and its last layer need not first grow by that factor.
"""

from dataclasses import dataclass

from hoplite_core.defences.base import AdaptiveAttack, Defence, DefendedClassifier
from hoplite_core.models.execution import Classify


def _build_unscaled_surrogate(model: DefendedClassifier) -> Classify:
    return lambda images: model(images) / model.defences.logit_scale


@dataclass(frozen=True)
class Distillation(Defence):
    """Training on a teacher's probabilities, with the logits multiplied by `temperature` afterwards."""

    name = "distillation"
    adaptive_attacks = (AdaptiveAttack("unscaled-logits", _build_unscaled_surrogate, only_rescales=True),)
    needs_teacher = True

    temperature: float = 100.0

    def __post_init__(self) -> None:
        self._check_range("temperature", 1, 1000)

    @property
    def logit_scale(self) -> float:
        return self.temperature
