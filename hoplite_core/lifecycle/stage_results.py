"""The results of the train and evaluate stages, which the gate, the report and the package consume."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.lifecycle.regressions import BaselineComparison

if TYPE_CHECKING:  # these import torch, which `hoplite approve` does not need
    from hoplite_core.evaluation.budget import EvaluationCost
    from hoplite_core.training.defence_search import DefenceSearchResult
    from hoplite_core.training.trainer import TrainingResult


class Resumption(NamedTuple):
    """The point at which training resumed from a checkpoint."""

    step: int
    elapsed_s: float


@dataclass(frozen=True)
class Challenger:
    """The model that a run trained.

    Attributes:
        training: The model, with its hyperparameters and validation history.
        warm_start: The number of the release that training started from, if any.
        resumptions: Each time that training resumed from a checkpoint.
        defence_search: How `auto` selected the defences. None if the settings name them.
    """

    training: TrainingResult
    warm_start: int | None
    resumptions: list[Resumption]
    defence_search: DefenceSearchResult | None = None

    @property
    def validation_accuracy(self) -> float | None:
        """The accuracy of the selected checkpoint under the validation attack."""
        metrics = self.training.state.best_metrics
        return metrics.robust_accuracy if metrics else None


class SubmissionAccuracy(NamedTuple):
    """How many of the submitted examples that are held out of training each model classifies correctly."""

    example_count: int
    challenger_correct: int
    champion_correct: int
    has_new_batch: bool  # whether some were submitted after the champion's release

    def __str__(self) -> str:
        return (
            f"{self.challenger_correct:,} of {self.example_count:,} held-out submitted examples correct, "
            f"against {self.champion_correct:,}"
        )


@dataclass(frozen=True, kw_only=True)
class ChallengerEvaluation:
    """The evaluation of a challenger.

    Attributes:
        test_images: The sample of the test split that was evaluated.
        test: The result on those images. It is reported, and its accuracy decides nothing.
        adv_images: The strongest adversarial example found for each of the first test images.
        gate: The result on the sample of the gate split.
        comparisons: The comparison with each baseline on the gate images, by release number.
        duration_s: The wall time of the stage.
        pretrained: The result on the same test images of the model that the hoplite was added with.
        corruption_metrics: Accuracy under corruptions, calibration, and confidence on out-of-distribution inputs.
        cost: The estimate that sized the samples. None if the run has no evaluation budget.
        submission_accuracy: None if there is no compatible champion or no held-out submitted example.
    """

    test_images: Part
    test: EvaluationResult
    adv_images: NDArray[np.float32]
    gate: EvaluationResult
    comparisons: dict[int, BaselineComparison]
    duration_s: float
    pretrained: EvaluationResult | None = None
    corruption_metrics: dict[str, Any] = field(default_factory=dict)
    cost: EvaluationCost | None = None
    submission_accuracy: SubmissionAccuracy | None = None
