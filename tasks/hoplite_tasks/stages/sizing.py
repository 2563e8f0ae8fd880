"""The time that a run may spend on attacks outside training, and the measured speed that turns it into image counts."""

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.budget import (
    PILOT_IMAGES,
    EvaluationCost,
    derive_evaluation_budget,
    measure_pass_duration,
)
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.models.execution import get_default_device
from hoplite_tasks.executor import Executor


def get_evaluation_budget(context: RunContext) -> float:
    """Return the evaluation budget of the run in seconds."""
    return context.settings.evaluation_budget or derive_evaluation_budget(context.settings.budget)


def measure_evaluation_cost(
    context: RunContext, executor: Executor, dataset: Dataset, weights: bytes, robust_fraction: float | None
) -> EvaluationCost | None:
    """Time the model serialized in `weights`, whose expected robust accuracy is `robust_fraction`, on a worker.

    Returns None for a run with `steps` and no `evaluation_budget`, whose results must not depend on a clock.
    """
    if context.settings.steps and not context.settings.evaluation_budget:
        return None
    images = dataset.train.take(slice(PILOT_IMAGES)).images
    pass_duration_s = executor.submit_task(measure_pass_duration_on_worker, weights, images, stage="evaluate").result()
    return EvaluationCost(pass_duration_s, dataset.shape, 1.0 if robust_fraction is None else robust_fraction)


def measure_pass_duration_on_worker(weights: bytes, images: NDArray[np.uint8]) -> float:
    device = get_default_device()
    return measure_pass_duration(deserialize_classifier(weights).to(device), images, device)
