"""Selection of a built-in network and its size, or of the champion, from the throughput measured on this machine."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture, ArchitectureStyle
from hoplite_core.training.config import TrainingConfig, TrainingSetup
from hoplite_core.training.heuristics import (
    EPS_WARMUP_FRACTION,
    DatasetStatistics,
    choose_hyperparameters,
    choose_training_batch_size,
    should_use_bfloat16,
)
from hoplite_core.training.throughput import estimate_image_budget

# For each family: the width, the residual block count, and the image budget at which it beats the previous size.
_MODEL_SIZES = {
    "cnn": ((16, 1, 0), (24, 1, 7e5), (24, 2, 1e6), (32, 2, 1.3e6), (48, 2, 3e6), (64, 3, 6e6), (96, 3, 15e6)),
    "resnet": (
        (16, 0, 0),
        (24, 0, 6e4),
        (24, 1, 1.1e5),
        (32, 1, 2e5),
        (48, 1, 3.5e5),
        (64, 1, 7e5),
        (64, 2, 1.5e6),
        (96, 2, 3e6),
        (128, 3, 6e6),
        (192, 4, 12e6),
    ),
    "boundable": ((16, 0, 0), (24, 0, 7e5), (32, 0, 1.3e6), (48, 0, 3e6), (64, 0, 6e6), (96, 0, 15e6)),
}
_HIGH_CONTRAST_SPREAD = 0.45


class SizeCandidate(NamedTuple):
    """An architecture, and the image budget that it needs to beat the next smaller one."""

    architecture: Architecture
    min_image_budget: float


def set_up_training(
    config: TrainingConfig, data: Part, device: torch.device, champion: DefendedClassifier | None
) -> tuple[DefendedClassifier, TrainingSetup]:
    """Choose the initial model and the hyperparameters for `config`, from the throughput on `device`.

    Args:
        config: The run's configuration.
        data: The training split.
        device: The device whose throughput is measured.
        champion: The model to warm-start from. It is not modified. It is discarded if its defences are
            incompatible with `config.defences`, or if the budget allows a much larger one.

    Returns:
        The initial model with `config.defences` applied, and the setup of the run.

    Raises:
        UsageError: A defence does not support the model.
    """
    statistics = DatasetStatistics.from_data(data)
    bfloat16 = should_use_bfloat16(config, device)
    style = config.defences.adapt_style(config.architecture_style or choose_architecture_style(statistics))
    candidates = list_size_candidates(data, config.class_count, style)
    config.defences.check_model(DefendedClassifier.from_seed(candidates[0].architecture, seed=0))
    get_image_budget = _build_image_budget_estimator(config, data, device, statistics, bfloat16=bfloat16)
    architecture, image_budget = select_largest_feasible_architecture(candidates, get_image_budget)

    if champion and _should_warm_start(champion, config, architecture, candidates):
        model = copy.deepcopy(champion)
        image_budget = get_image_budget(_get_builtin_architecture(champion))
        warm_start = True
    else:
        model = DefendedClassifier.from_seed(architecture, config.seed)
        warm_start = False
    hyperparameters = choose_hyperparameters(
        config, data, statistics, image_budget, warm_start=warm_start, bfloat16=bfloat16
    )
    if warm_start and not model.defences.trains_against_threats:
        # The champion has had no adversarial training, and would collapse at the full eps.
        hyperparameters = replace(hyperparameters, eps_warmup_fraction=EPS_WARMUP_FRACTION)
    setup = TrainingSetup.from_budget(hyperparameters, config, image_budget, warm_start=warm_start)
    return model.set_defences(config.defences, config.seed, config.secret), setup


def choose_architecture_style(statistics: DatasetStatistics) -> ArchitectureStyle:
    """Return the default network family and input transform for a dataset with `statistics`."""
    if statistics.has_uniform_background:
        return ArchitectureStyle("cnn", "two-tone" if statistics.is_binary else "plain")
    return ArchitectureStyle("resnet", "contrast" if statistics.contrast_spread > _HIGH_CONTRAST_SPREAD else "plain")


def list_size_candidates(data: Part, class_count: int, style: ArchitectureStyle) -> list[SizeCandidate]:
    """Return the architectures of `style`, smallest first, with the width capped according to `len(data)`."""
    sizes = _MODEL_SIZES[style.family]
    # A wider network would overfit a dataset of this size, so larger candidates grow only in depth.
    max_width = max(width for width, _, _ in sizes if width <= max(32, math.sqrt(len(data)) / 2.5))
    min_image_budgets: dict[Architecture, float] = {}
    for width, block_count, min_image_budget in sizes:
        architecture = Architecture(
            shape=ImageShape(*data.images.shape[1:]),
            class_count=class_count,
            width=min(width, max_width),
            family=style.family,
            block_count=block_count,
            input_transform=style.input_transform,
            has_early_block=style.family == "resnet" and width > max_width,
        )
        min_image_budgets.setdefault(architecture, min_image_budget)
    return [SizeCandidate(*item) for item in min_image_budgets.items()]


def select_largest_feasible_architecture(
    candidates: Sequence[SizeCandidate], get_image_budget: Callable[[Architecture], float]
) -> tuple[Architecture, float]:
    """Return the largest of `candidates` whose image budget reaches `min_image_budget`, and that image budget."""
    selected, _ = candidates[0]
    image_budget = get_image_budget(selected)
    for architecture, min_image_budget in candidates[1:]:
        if image_budget < min_image_budget:  # a larger network is slower, so it need not be timed
            break
        candidate_image_budget = get_image_budget(architecture)
        if candidate_image_budget < min_image_budget:
            break
        selected = architecture
        image_budget = candidate_image_budget
    return selected, image_budget


def _should_warm_start(
    champion: DefendedClassifier, config: TrainingConfig, selected: Architecture, candidates: Sequence[SizeCandidate]
) -> bool:
    """Return whether `champion` has the weight modifiers of `config`, and is under two sizes below `selected`.

    A difference of one size may be measurement noise. Two mean a much larger budget, which a small network would waste.
    """
    if champion.defences.weight_modifiers != config.defences.weight_modifiers:
        return False

    def get_size(architecture: Architecture) -> tuple[int, int, bool]:
        return architecture.width, architecture.block_count, architecture.has_early_block

    # Compare sizes, not indices: after the dataset grows, the champion's architecture may not be a candidate.
    champion_size = get_size(_get_builtin_architecture(champion))
    return sum(champion_size < get_size(architecture) <= get_size(selected) for architecture, _ in candidates) < 2


def _get_builtin_architecture(model: DefendedClassifier) -> Architecture:
    assert isinstance(model.architecture, Architecture)
    return model.architecture


def _build_image_budget_estimator(
    config: TrainingConfig, data: Part, device: torch.device, statistics: DatasetStatistics, *, bfloat16: bool
) -> Callable[[Architecture], float]:
    """Return a cached `estimate_image_budget` for built-in architectures.

    Each measurement chooses the batch size of the next, so that larger networks are timed at a realistic size.
    """
    hyperparameters = choose_hyperparameters(
        config, data, statistics, image_budget=0, warm_start=False, bfloat16=bfloat16
    )

    @cache
    def get_image_budget(architecture: Architecture) -> float:
        nonlocal hyperparameters

        def build_model() -> DefendedClassifier:
            return DefendedClassifier.from_seed(architecture, seed=0).set_defences(config.defences, seed=0).to(device)

        image_budget = estimate_image_budget(config, build_model, hyperparameters, data)
        batch_size = choose_training_batch_size(config, data, statistics, image_budget)
        hyperparameters = replace(hyperparameters, batch_size=batch_size)
        return image_budget

    return get_image_budget
