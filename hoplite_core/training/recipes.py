"""The named adversarial training recipes. Each pairs a training attack with a loss."""

from collections.abc import Mapping
from dataclasses import dataclass

from hoplite_core.optim.config import RecipeName
from hoplite_core.training import attacks, losses


@dataclass(frozen=True)
class Recipe:
    """An adversarial training method.

    Attributes:
        attack: The inner maximization under Lp threats.
        loss: The loss that the weights minimize.
        attack_steps: The default number of attack steps.
        source_model_count: The number of frozen models that `attack` needs in `BatchContext.source_models`.
    """

    attack: attacks.TrainingAttack
    loss: losses.TrainingLoss
    attack_steps: int = 1
    source_model_count: int = 0

    @property
    def stores_perturbations(self) -> bool:
        """Whether each image's perturbation is stored for the next epoch, after a step along the loss's gradient."""
        return self.attack is attacks.attack_atta


RECIPES: Mapping[RecipeName, Recipe] = {
    "stored": Recipe(attacks.attack_atta, losses.compute_smoothed_gce_loss),
    "consistency": Recipe(attacks.attack_atta, losses.compute_consistency_loss),
    "n-fgsm": Recipe(attacks.attack_n_fgsm, losses.compute_cross_entropy_loss),
    "pgd": Recipe(attacks.attack_pgd, losses.compute_cross_entropy_loss, attack_steps=10),
    "trades": Recipe(attacks.attack_trades, losses.compute_trades_loss, attack_steps=10),
    "fgsm-mix": Recipe(attacks.attack_fgsm, losses.compute_mixed_clean_loss),
    "ensemble": Recipe(attacks.attack_ensemble, losses.compute_mixed_clean_loss, source_model_count=2),
}
_STANDARD_TRAINING = Recipe(lambda context: context.images, losses.compute_cross_entropy_loss)


def get_recipe(name: RecipeName | None) -> Recipe:
    """Return the recipe called `name`, or standard training on clean images for None."""
    return RECIPES[name] if name else _STANDARD_TRAINING
