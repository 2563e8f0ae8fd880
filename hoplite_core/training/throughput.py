"""Measuring how many images a model can train on within a budget, by timing the real training step."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training import distributed
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.dataloader import AdversarialDataLoader
from hoplite_core.training.step import TrainStep

_SLOW_STEP_DURATION_S = 1.0


def estimate_image_budget(
    config: TrainingConfig,
    build_model: Callable[[], DefendedClassifier],
    hyperparameters: Hyperparameters,
    data: Part,
    anchor: FeatureAnchor | None = None,
) -> float:
    """Return the number of images that the model from `build_model` can train on within the budget of `config`.

    With `config.steps` nothing is built or timed, so that the run is reproducible.
    """
    if config.steps:
        return config.steps * hyperparameters.batch_size
    return config.budget_s * _measure_throughput(build_model(), hyperparameters, data, config.trained_threats, anchor)


def _measure_throughput(
    model: DefendedClassifier,
    hyperparameters: Hyperparameters,
    data: Part,
    threats: Sequence[Threat],
    anchor: FeatureAnchor | None,
) -> float:
    """Return the training throughput of `model` in images per second. A learning rate of 0 preserves the weights."""
    batch_size = hyperparameters.batch_size
    is_cuda = model.device.type == "cuda"
    dataloader = AdversarialDataLoader(data.take(slice(batch_size)), threats, batch_size, model.device, seed=0)
    with closing(TrainStep(model, replace(hyperparameters, learning_rate=0.0), seed=0, anchor=anchor)) as train_step:

        def measure_step_duration(steps_per_threat: int) -> float:
            step_count = steps_per_threat * len(threats)
            start_time = time.perf_counter()
            for _ in range(step_count):
                threat, _, batch = dataloader.load_next_batch()
                strength = hyperparameters.get_attack_strength(progress=1.0, threat=threat, epochs=0)
                output = train_step.run(batch, strength, progress=1.0)
            output.loss.item()  # synchronizes with a GPU
            return (time.perf_counter() - start_time) / step_count

        warmup_step_duration_s = measure_step_duration(2 if is_cuda else 1)  # it includes CUDA graph capture
        is_slow = distributed.broadcast_from_rank_zero(warmup_step_duration_s > _SLOW_STEP_DURATION_S)
        cpu_step_count = 1 if is_slow else 2
        step_duration_s = measure_step_duration(10 if is_cuda else cpu_step_count)
    return distributed.broadcast_from_rank_zero(batch_size / step_duration_s)
