import math
from dataclasses import replace

import numpy as np
import pytest

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import DEFAULT_DEFENCES
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.images.types import ImageShape
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.heuristics import DatasetStatistics
from hoplite_core.training.model_selection import (
    choose_architecture_style,
    list_size_candidates,
    select_largest_feasible_architecture,
    set_up_training,
)
from tests.support.bars import CLASS_COUNT
from tests.support.text_images import make_text_dataset
from tests.support.training import CPU, DATA, LINF, make_part


def choose_style(data):
    return choose_architecture_style(DatasetStatistics.from_data(data))


def build_candidate_config(candidate):
    """Return a configuration whose steps, at a batch size of 128, just reach `candidate`'s minimum image budget."""
    return TrainingConfig(CLASS_COUNT, (LINF,), budget_s=60, steps=math.ceil(candidate.min_image_budget / 128))


@pytest.fixture(scope="module")
def candidates():
    return list_size_candidates(DATA, CLASS_COUNT, choose_style(DATA))


@pytest.mark.parametrize(("background", "family", "input_transform"), [(0, "cnn", "two-tone"), (80, "resnet", "plain")])
def test_choose_architecture_style_depends_on_background(background, family, input_transform):
    data = make_text_dataset(["2", "5"], background=background)
    architecture = list_size_candidates(data, 2, choose_style(data))[0].architecture
    assert architecture.family == family
    assert architecture.input_transform == input_transform


def test_select_largest_feasible_architecture_stops_at_first_infeasible_candidate():
    candidates = [("small", 0), ("medium", 100), ("large", 200), ("huge", 400)]
    assert select_largest_feasible_architecture(candidates, {"small": 900, "medium": 450, "large": 199}.get) == (
        "medium",
        450,
    )
    assert select_largest_feasible_architecture(candidates, {"small": 99}.get) == ("small", 99)


@pytest.mark.parametrize("shape", [ImageShape(3, 224, 224), ImageShape(1, 28, 28), ImageShape(3, 40, 100)])
def test_list_size_candidates_increases_parameter_count(shape):
    data = make_part(np.zeros((2, *shape)), [0, 1])
    for style in (choose_style(DATA), choose_style(make_text_dataset(["2", "5"], count_per_class=2))):
        architectures = [candidate.architecture for candidate in list_size_candidates(data, 2, style)]
        parameter_counts = [
            sum(parameter.numel() for parameter in DefendedClassifier(architecture).parameters())
            for architecture in architectures
        ]
        assert max(architecture.width for architecture in architectures) == 32
        assert parameter_counts == sorted(set(parameter_counts))


@pytest.mark.parametrize(("affordable_index", "expected"), [(1, True), (2, False)])
def test_set_up_training_warm_starts_unless_budget_allows_two_sizes_larger(candidates, affordable_index, expected):
    champion = DefendedClassifier.from_seed(candidates[0].architecture, seed=5).set_defences(DEFAULT_DEFENCES, seed=5)
    model, setup = set_up_training(build_candidate_config(candidates[affordable_index]), DATA, CPU, champion)
    assert setup.warm_start == expected
    assert (serialize_classifier(model) == serialize_classifier(champion)) == expected


def test_set_up_training_discards_small_non_candidate_champion(candidates):
    champion = DefendedClassifier.from_seed(replace(candidates[0].architecture, width=20), seed=5)
    _, setup = set_up_training(build_candidate_config(candidates[2]), DATA, CPU, champion)
    assert not setup.warm_start
