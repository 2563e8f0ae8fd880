"""The configuration that a caller requests, and the setup that the trainer derives from it."""

from dataclasses import dataclass, field, replace

from hoplite_core.defences.base import DefenceSet
from hoplite_core.defences.registry import DEFAULT_DEFENCES
from hoplite_core.models.architectures import ArchitectureStyle
from hoplite_core.optim.config import MAX_VALIDATION_COUNT, Hyperparameters
from hoplite_core.threats import Threat

_VALIDATION_COST_RATIO = 4  # the cost of validating one image, relative to training on one
_TARGET_VALIDATION_FRACTION = 0.03  # of the budget
_MAX_VALIDATION_FRACTION = 0.12
_TARGET_VALIDATION_SIZE = 128
_MIN_SELECTION_SIZE = 64  # fewer images cannot rank checkpoints
_MIN_VALIDATION_SIZE = 4


@dataclass(frozen=True)
class TrainingConfig:
    """The caller's settings for one training run.

    Attributes:
        class_count: The number of classes.
        threats: The threats that the model must be robust to.
        budget_s: The wall-time budget in seconds, including model selection and validation.
        steps: A step count that replaces `budget_s`, for a reproducible run.
        seed: The seed of the initial weights and of all random draws in training.
        secret: The seed of the defences' secret values. It is excluded from `repr`, and so from the checkpoint key,
            because a checkpoint already contains the values that were drawn from it.
        new_threats: The threats that the champion was not trained against.
        defences: The defences to apply.
        select_detectors: Whether to add the detectors that are worth their cost, if `defences` has none.
        architecture_style: The style of a new network, or None to choose it from the data.
        false_positive_rate: The joint false-positive rate of all detectors.
        ema: Whether to return an exponential moving average of the weights.
        awp: Whether to use adversarial weight perturbation (Wu et al. 2020).
        mirror: Whether a horizontally flipped image keeps its class, or None to infer it from the data.
        max_clean_drop: The clean accuracy that fine-tuning may lose against the pretrained model.
    """

    class_count: int
    threats: tuple[Threat, ...]
    budget_s: float
    steps: int | None = None
    seed: int = 0
    secret: int = field(default=0, repr=False)
    new_threats: tuple[Threat, ...] = ()
    defences: DefenceSet = DEFAULT_DEFENCES
    select_detectors: bool = False
    architecture_style: ArchitectureStyle | None = None
    false_positive_rate: float = 0.01
    ema: bool = True
    awp: bool = False
    mirror: bool | None = None
    max_clean_drop: float = 0.15

    @property
    def trained_threats(self) -> tuple[Threat, ...]:
        """The threats that the defences train against. If there are none, eps is 0: training on clean images."""
        return self.defences.select_training_threats(self.threats) or (Threat("linf", 0),)


@dataclass(frozen=True)
class TrainingSetup:
    """The values that are resolved before the first step, and reused when a run resumes.

    Attributes:
        warm_start: Whether the run starts from existing weights.
        hyperparameters: The run's hyperparameters.
        validation_size: The maximum number of images in each validation.
        validation_duration_s: The estimated duration of one validation.
        image_count: The estimated number of images that fine-tuning trains on, with repetitions.
        guard_size: The maximum number of images in each check of clean accuracy during fine-tuning.
        final_check_duration_s: The estimated duration of the check of a fine-tuned model's final weights.
        elapsed_s: The time spent before the first step.
    """

    warm_start: bool
    hyperparameters: Hyperparameters
    validation_size: int
    validation_duration_s: float
    image_count: float = 0.0
    guard_size: int = 0
    final_check_duration_s: float = 0.0
    elapsed_s: float = 0.0

    @classmethod
    def from_budget(
        cls,
        hyperparameters: Hyperparameters,
        config: TrainingConfig,
        image_budget: float,
        *,
        warm_start: bool,
        size_multiplier: float = 1.0,
    ) -> TrainingSetup:
        """Choose the size and frequency of validation for a run that can train on `image_budget` images.

        A short run reduces the number of validations before it reduces their size. `size_multiplier` scales the sum.
        """
        validation_image_budget = image_budget / _VALIDATION_COST_RATIO / config.defences.view_count
        total_size = max(
            _TARGET_VALIDATION_FRACTION * validation_image_budget, MAX_VALIDATION_COUNT * _TARGET_VALIDATION_SIZE
        )
        if not config.steps:
            total_size = min(total_size, _MAX_VALIDATION_FRACTION * validation_image_budget)
        total_size *= size_multiplier
        validation_count = max(1, min(hyperparameters.validation_count, int(total_size // _MIN_SELECTION_SIZE)))
        validation_size = max(_MIN_VALIDATION_SIZE, round(total_size / validation_count))
        return cls(
            warm_start=warm_start,
            hyperparameters=replace(hyperparameters, validation_count=validation_count),
            validation_size=validation_size,
            validation_duration_s=config.budget_s * validation_size / validation_image_budget,
        )
