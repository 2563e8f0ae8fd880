"""Adversarial training (Madry et al. 2018). `hoplite_core.training.recipes` implements its variants."""

from collections.abc import Sequence
from dataclasses import dataclass

from hoplite_core.defences.base import Defence
from hoplite_core.optim.config import RecipeName
from hoplite_core.threats import Threat


@dataclass(frozen=True)
class AdversarialTraining(Defence):
    """Training on adversarial examples for every threat. `recipe` selects the attack and the loss."""

    name = "adversarial-training"
    adaptive_attacks = ()  # the evaluator's default search is designed for it

    recipe: RecipeName = "stored"

    @property
    def training_recipe(self) -> RecipeName:
        return self.recipe

    def heeded(self, threats: Sequence[Threat]) -> Sequence[Threat]:
        return threats
