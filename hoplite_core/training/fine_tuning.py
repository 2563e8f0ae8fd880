"""The hyperparameters for adversarially fine-tuning a pretrained model, fitted to the steps that there is time for.

docs/train.md gives the reason for each rule.
"""

import copy
import math
from dataclasses import replace

import numpy as np
import torch

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.errors import UsageError
from hoplite_core.images.types import ImageSize
from hoplite_core.models.traced import TracedGraph
from hoplite_core.optim.config import Hyperparameters, ResolutionSchedule
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.clean_accuracy_guard import CHECK_PROGRESS, PretrainedReference
from hoplite_core.training.config import TrainingConfig, TrainingSetup
from hoplite_core.training.heuristics import (
    DatasetStatistics,
    choose_hyperparameters,
    choose_training_batch_size,
    should_use_bfloat16,
)
from hoplite_core.training.recipes import get_recipe
from hoplite_core.training.throughput import estimate_image_budget

MIN_IMAGE_COUNT = 400
"""The number of training images, with repetitions, below which fine-tuning is refused."""

_MAX_LEARNING_RATE = 0.005
_MAX_LEARNING_RATE_STEPS = 250  # a longer run gets a lower rate
_STEP_COUNT_EXPONENT = 0.35
_MAX_LEARNING_RATE_PARAMETERS = 4e6  # a larger model gets a lower rate
_PARAMETER_COUNT_EXPONENT = 0.4
_WARM_START_LR_RATIO = 0.5
_ANCHOR_WEIGHT = 4.0
_EPS_WARMUP_FRACTION = 0.3
_TARGET_STEPS = 1000
_BASE_BATCH_SIZE = 16
_MIN_BASE_BATCH_STEPS = 120
_MIN_BATCH_SIZE = 8
_MAX_SMALL_INPUT_PIXELS = 128**2
_VALIDATION_COUNT = 3
_VALIDATION_SIZE_MULTIPLIER = 0.6  # the checks of clean accuracy get the rest

_MIN_PHOTO_SIDE = 64  # also the smallest reduced resolution
_MIN_PHOTO_MICRO_BATCH_SIZE = 4
_MAX_CROP = 0.6
_MAX_CROP_EPOCHS = 20
_STORED_PERTURBATION_SCALE = 0.25

_TARGET_IMAGE_COUNT = 60_000  # a budget for fewer starts at a reduced resolution
_MIN_RESOLUTION_SCALE = 0.4
_MIN_RESOLUTION_SPEEDUP = 1.15
_RESOLUTION_STRIDE = 32
_PHASE_ENDS = (0.5, 0.7)  # of the lowest resolution, and of the one halfway to the full size

_GUARD_BUDGET_FRACTION = 0.05
_FORWARD_COST_RATIO = 0.15  # the cost of classifying an image, relative to training on one
_MIN_GUARD_SIZE = 32
_MAX_GUARD_SIZE = 2000
_MIN_FINAL_CHECK_SIZE = 128
_MAX_FINAL_CHECK_FRACTION = 0.1  # of the budget that is reserved for it


def select_reference_model(
    champion: DefendedClassifier | None, pretrained: DefendedClassifier | None
) -> DefendedClassifier | None:
    """Return the model that fine-tuning stays close to, or None if the run trains a built-in network.

    That is `pretrained`, unless `champion` has another graph, and so does not descend from it.
    """
    if not champion or (pretrained and pretrained.architecture == champion.architecture):
        return pretrained
    return champion if isinstance(champion.architecture, TracedGraph) else None


def set_up_fine_tuning(
    config: TrainingConfig, data: Part, initial: DefendedClassifier, anchor: FeatureAnchor, device: torch.device
) -> tuple[DefendedClassifier, TrainingSetup]:
    """Return a copy of `initial` on `device` with `config.defences` applied, and the setup for fine-tuning it.

    Raises:
        UsageError: A defence does not support the model.
    """
    config.defences.check_model(initial)
    statistics = DatasetStatistics.from_data(data)
    is_warm_start = initial.defences.recipe is not None
    model = copy.deepcopy(initial).set_defences(config.defences, config.seed, config.secret).to(device)
    graph = model.architecture
    assert isinstance(graph, TracedGraph)
    bfloat16 = should_use_bfloat16(config, device)

    parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
    lr_scale = min(1.0, _MAX_LEARNING_RATE_PARAMETERS / parameter_count) ** _PARAMETER_COUNT_EXPONENT

    def build_hyperparameters(image_count: float, batch_size: int) -> Hyperparameters:
        hyperparameters = _choose_hyperparameters(
            config, data, statistics, image_count, min(batch_size, len(data)), is_warm_start=is_warm_start
        )
        learning_rate = lr_scale * hyperparameters.learning_rate
        return replace(
            hyperparameters, learning_rate=learning_rate, bfloat16=bfloat16, cuda_graphs=graph.supports_cuda_graphs
        )

    is_large_input = math.prod(graph.shape[1:]) > _MAX_SMALL_INPUT_PIXELS
    timing_batch_size = _MIN_BATCH_SIZE if is_large_input and device.type == "cpu" else _BASE_BATCH_SIZE
    timing_hyperparameters = build_hyperparameters(0, timing_batch_size)

    def measure_image_budget(size: ImageSize | None) -> float:
        timed = replace(timing_hyperparameters, resolution_schedule=((size, math.inf),) if size else ())
        return estimate_image_budget(config, lambda: model, timed, data, anchor)

    image_budget = measure_image_budget(None)
    image_count = image_budget
    schedule = () if config.steps else _choose_resolution_schedule(config, model, image_budget)
    if schedule:
        max_speedup = measure_image_budget(schedule[0][0]) / image_budget
        if max_speedup < _MIN_RESOLUTION_SPEEDUP:  # as when the network resizes its input itself
            schedule = ()
        else:
            image_count *= _compute_speedup(schedule, graph.shape[1:], max_speedup)
    hyperparameters = build_hyperparameters(image_count, _choose_batch_size(config, data, statistics, image_count))
    # The average must span only the last steps, which are the slow ones.
    ema_rate = min(1.0, hyperparameters.ema_rate * image_count / image_budget)
    hyperparameters = replace(hyperparameters, resolution_schedule=schedule, ema_rate=ema_rate)
    setup = TrainingSetup.from_budget(
        hyperparameters, config, image_budget, warm_start=True, size_multiplier=_VALIDATION_SIZE_MULTIPLIER
    )
    guard_size = _choose_guard_size(config, image_budget)
    final_check_cost = max(guard_size, _MIN_FINAL_CHECK_SIZE) * _FORWARD_COST_RATIO * config.defences.view_count
    final_check_duration_s = config.budget_s * min(_MAX_FINAL_CHECK_FRACTION, final_check_cost / image_budget)
    return model, replace(
        setup, image_count=image_count, guard_size=guard_size, final_check_duration_s=final_check_duration_s
    )


def build_reference(
    config: TrainingConfig, anchor: FeatureAnchor, validation: Part, guard_size: int
) -> PretrainedReference:
    """Return the clean accuracy bound of `config`, monitored on the first `guard_size` images of `validation`."""
    final_images = validation.take(slice(max(guard_size, _MIN_FINAL_CHECK_SIZE)))
    return PretrainedReference(anchor, config.max_clean_drop, validation.take(slice(guard_size)), final_images)


def estimate_fine_tuning_image_count(
    config: TrainingConfig, data: Part, model: DefendedClassifier, device: torch.device
) -> float:
    """Time `model` on `device`, and return the number of images that fine-tuning it with `config` would train on."""
    _, setup = set_up_fine_tuning(config, data, model, FeatureAnchor(model.to(device), data), device)
    return setup.image_count


def check_fine_tuning_budget(config: TrainingConfig, image_count: float) -> None:
    """Raise `UsageError`, naming a sufficient budget, if `config` allows only `image_count` < `MIN_IMAGE_COUNT`."""
    if config.steps or image_count >= MIN_IMAGE_COUNT:
        return
    # The margin covers the variation between two measurements.
    minutes = math.ceil(1.25 * config.budget_s * MIN_IMAGE_COUNT / image_count / 60)
    raise UsageError(
        f"The budget allows fine-tuning on about {image_count:.0f} images on this machine, and fewer than "
        f'{MIN_IMAGE_COUNT} give no robustness. Set budget = "{minutes}m" or more in hoplite.toml, or use a GPU.'
    )


def _choose_batch_size(config: TrainingConfig, data: Part, statistics: DatasetStatistics, image_count: float) -> int:
    """Return the largest batch size that leaves enough steps. Below 16 the optimizer takes much of the time."""
    if config.steps:
        return _BASE_BATCH_SIZE
    if image_count < _MIN_BASE_BATCH_STEPS * _BASE_BATCH_SIZE:
        return _MIN_BATCH_SIZE
    batch_size = choose_training_batch_size(config, data, statistics, image_count)
    while image_count / batch_size < _TARGET_STEPS and batch_size >= 2 * _BASE_BATCH_SIZE:
        batch_size //= 2
    return batch_size


def _choose_hyperparameters(
    config: TrainingConfig,
    data: Part,
    statistics: DatasetStatistics,
    image_count: float,
    batch_size: int,
    *,
    is_warm_start: bool,
) -> Hyperparameters:
    defaults = choose_hyperparameters(
        config, data, statistics, image_count, warm_start=is_warm_start, bfloat16=False, batch_size=batch_size
    )
    steps = config.steps or image_count / batch_size
    learning_rate = _MAX_LEARNING_RATE / max(1, steps / _MAX_LEARNING_RATE_STEPS) ** _STEP_COUNT_EXPONENT
    hyperparameters = replace(
        defaults,
        optimizer="relative-muon",
        learning_rate=learning_rate * _WARM_START_LR_RATIO if is_warm_start else learning_rate,
        weight_decay=0.0,
        eps_warmup_fraction=0.0 if is_warm_start else _EPS_WARMUP_FRACTION,
        anchor_weight=_ANCHOR_WEIGHT,
        validation_count=_VALIDATION_COUNT,
    )
    if min(data.images.shape[2:]) < _MIN_PHOTO_SIDE or statistics.has_uniform_background:
        return hyperparameters
    return _adapt_to_photos(hyperparameters, epochs=image_count / len(data))


def _adapt_to_photos(defaults: Hyperparameters, epochs: float) -> Hyperparameters:
    """Return `defaults` with random crops instead of shifts, and an attack that suits them.

    A perturbation that was stored under another crop or resolution is mostly noise. A step from that corner of the
    ball could not reach the opposite one, so the attack starts near the centre.
    """
    crop = _MAX_CROP * min(1.0, math.log(max(1.0, epochs), _MAX_CROP_EPOCHS))
    hyperparameters = replace(
        defaults,
        augmentation=replace(defaults.augmentation, shift=0, crop=crop),
        min_micro_batch_size=_MIN_PHOTO_MICRO_BATCH_SIZE,
    )
    if not get_recipe(defaults.recipe).stores_perturbations:
        return hyperparameters
    step_size = (1 + _STORED_PERTURBATION_SCALE) / math.sqrt(defaults.attack_steps)
    return replace(hyperparameters, stored_perturbation_scale=_STORED_PERTURBATION_SCALE, step_size=step_size)


def _choose_resolution_schedule(
    config: TrainingConfig, model: DefendedClassifier, image_budget: float
) -> ResolutionSchedule:
    """Return the phases of progressive resizing, or none if the budget is ample or resizing would change the task.

    Only a Linf eps means the same at every resolution, and a preprocessor or penalty may need the full size.
    """
    if model.preprocessors or model.penalties or any(threat.norm != "linf" for threat in config.trained_threats):
        return ()
    full_size = model.architecture.shape[1:]
    scale = max(math.sqrt(image_budget / _TARGET_IMAGE_COUNT), _MIN_RESOLUTION_SCALE, _MIN_PHOTO_SIDE / min(full_size))
    sizes = [_scale_size(full_size, phase_scale) for phase_scale in (scale, (1 + scale) / 2)]
    return tuple(
        (size, end)
        for size, end in zip(sizes, _PHASE_ENDS, strict=True)
        if math.prod(size) < math.prod(full_size) and _accepts_size(model, size)
    )


def _scale_size(size: tuple[int, ...], scale: float) -> ImageSize:
    """Return `size` times `scale`, with the shorter side rounded to a multiple of `_RESOLUTION_STRIDE`."""
    rounded_scale = _RESOLUTION_STRIDE * round(scale * min(size) / _RESOLUTION_STRIDE) / min(size)
    return ImageSize(*(round(side * rounded_scale) for side in size))


@torch.no_grad()
def _accepts_size(model: DefendedClassifier, size: ImageSize) -> bool:
    """Return whether the network classifies images of `size`. Position embeddings and flattened maps do not."""
    images = torch.zeros(2, model.architecture.shape.channels, *size, device=model.device)
    try:
        return bool(model.network(images).shape == (2, model.architecture.class_count))
    except RuntimeError, IndexError:
        return False


def _compute_speedup(schedule: ResolutionSchedule, full_size: tuple[int, ...], max_speedup: float) -> float:
    """Return the number of images that a run with `schedule` trains on, relative to one at `full_size`.

    The first phase is `max_speedup` times as fast, and the duration of a step is affine in its pixel count.
    """
    pixel_counts = [math.prod(schedule[0][0]), math.prod(full_size)]
    speedup = 1.0
    start = 0.0
    for size, end in schedule:
        relative_duration = float(np.interp(math.prod(size), pixel_counts, [1 / max_speedup, 1]))
        speedup += (end - start) * (1 / relative_duration - 1)
        start = end
    return speedup


def _choose_guard_size(config: TrainingConfig, image_budget: float) -> int:
    if config.steps:
        return _MAX_GUARD_SIZE
    check_count = len(CHECK_PROGRESS) + 4  # also two of the pretrained model, the initial model and the result
    size = _GUARD_BUDGET_FRACTION * image_budget / _FORWARD_COST_RATIO / check_count / config.defences.view_count
    return min(max(round(size), _MIN_GUARD_SIZE), _MAX_GUARD_SIZE)
