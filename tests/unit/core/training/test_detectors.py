from dataclasses import replace

import pytest
import safetensors.torch
import torch

from hoplite_core.defences.serialization import (
    deserialize_classifier,
    serialize_classifier,
    serialize_original_state_dict,
)
from hoplite_core.training import detectors
from hoplite_core.training.detectors import select_detectors
from hoplite_core.training.trainer import train_classifier
from tests.support.defences import (
    DATA,
    IMAGES,
    WEAK_THREAT,
    get_defended_model,
    make_color_dataset,
    make_training_config,
)
from tests.support.traced import make_traced_classifier
from tests.support.training import CPU

CONFIG = make_training_config("none", threat=WEAK_THREAT)
VALIDATION = make_color_dataset(100, seed=4)
LARGE_IMAGE_BUDGET = 5000


@pytest.fixture
def model():
    return deserialize_classifier(serialize_classifier(get_defended_model("none")))


def test_select_detectors_adds_detectors_tested_beyond_declared_threats(model):
    trials = select_detectors(model, CONFIG, DATA, VALIDATION, LARGE_IMAGE_BUDGET)

    added_names = {trial.detector for trial in trials if trial.added}
    assert added_names
    assert added_names == set(model.defences.names)
    assert len(trials) == 4
    assert list(trials[0].detection_rates)[-3:] == ["L2 0.7", "L0 6", "Patch 0.08"]
    assert torch.equal(model(IMAGES), get_defended_model("none")(IMAGES))
    _, suspicion = model.forward_with_suspicion(torch.tensor(VALIDATION.images) / 255)
    assert 1 <= (suspicion > -1e-4).sum() <= 5


def test_select_detectors_fits_none_with_tiny_budget(model):
    trials = select_detectors(model, CONFIG, DATA, VALIDATION, image_budget=100)
    assert model.defences.names == []
    assert {trial.reason for trial in trials} == {"the training budget is too small to fit the detector"}


@pytest.mark.parametrize(
    ("image_budget", "expected"), [(400, []), (500, ["statistical"]), (900, ["statistical", "mutation"])]
)
def test_select_detectors_fits_as_many_as_budget_allows_on_traced_model(image_budget, expected):
    model = make_traced_classifier()
    config = replace(CONFIG, false_positive_rate=0.01)
    select_detectors(model, config, DATA, make_color_dataset(1000, seed=4), image_budget)
    assert model.defences.names == expected
    state_dict = safetensors.torch.load(serialize_original_state_dict(model))
    assert set(state_dict) == {"0.weight", "0.bias", "3.weight", "3.bias"}


def test_select_detectors_rejects_expensive_detectors(model, monkeypatch):
    monkeypatch.setattr(detectors, "_MIN_GAIN_PER_RELATIVE_FLOP", 1e4)
    trials = select_detectors(model, CONFIG, DATA, VALIDATION, LARGE_IMAGE_BUDGET)
    assert model.defences.names == []
    assert [trial.added for trial in trials] == [False] * 4


@pytest.mark.parametrize(
    ("validation_size", "expected_added", "expected_rejected"),
    [
        (100, ["statistical", "mutation"], []),
        (30, ["statistical"], ["mutation"]),
        (10, [], ["statistical", "mutation"]),
    ],
)
def test_select_detectors_adds_fast_detectors_untested_if_validation_size_allows(
    validation_size, expected_added, expected_rejected
):
    config = replace(CONFIG, steps=60, select_detectors=True)
    result = train_classifier(config, DATA, VALIDATION.take(slice(validation_size)), CPU)
    assert result.model.defences.names == expected_added
    assert [trial.detector for trial in result.detector_trials if "too few" in trial.reason] == expected_rejected
