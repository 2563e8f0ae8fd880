import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.defences.registry import parse_defences
from hoplite_core.images.types import ImageShape
from hoplite_core.threats import Threat
from hoplite_core.training import fine_tuning
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.clean_accuracy_guard import (
    CleanAccuracyGuard,
    GuardState,
    PretrainedReference,
    compute_tolerance,
)
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.optimizer import EmaOptimizer
from hoplite_core.training.trainer import train_classifier
from hoplite_core.training.validation import measure_clean_accuracy
from tests.support.traced import trace_layers
from tests.support.training import CPU, HYPERPARAMETERS, make_part

# One pixel each, of every value from 28 to 227. Class 1 starts at 128.
PIXELS = np.random.default_rng(0).permutation(np.arange(28, 228))
DATA = make_part(PIXELS.reshape(-1, 1, 1, 1), (PIXELS >= 128).astype(np.int64))
MAX_DROP = 0.15  # its tolerance on DATA is 11.2%, which is 22 images


def build_threshold_model(error_count):
    """Return a linear classifier of `DATA` that misclassifies the `error_count` darkest images of class 1."""
    model = trace_layers([nn.Flatten(), nn.Linear(1, 2)], ImageShape(1, 1, 1))
    weight, bias = model.last_layer
    weight.data = torch.tensor([[0.0], [1.0]])
    bias.data = torch.tensor([0.0, -(127.5 + error_count) / 255])
    return model


def count_errors(model):
    return round(len(DATA) * (1 - measure_clean_accuracy(model, DATA)))


def build_guard(state, initial_model=None):
    pretrained = build_threshold_model(0)
    reference = PretrainedReference(FeatureAnchor(pretrained, DATA), MAX_DROP, DATA, DATA)
    return CleanAccuracyGuard(reference, initial_model or pretrained, state)


def check_model(guard, error_count, progress):
    model = build_threshold_model(error_count)
    guard.adjust_training(EmaOptimizer(model, replace(HYPERPARAMETERS, optimizer="adam")), progress)
    return model


@pytest.mark.parametrize(("image_count", "expected"), [(200, 0.112), (2000, 0.138), (10, 0.075)])
def test_compute_tolerance_leaves_margin_for_sampling_error(image_count, expected):
    assert compute_tolerance(MAX_DROP, image_count) == pytest.approx(expected, abs=1e-3)


def test_adjust_training_lowers_eps_while_accuracy_is_low_and_then_restores_it():
    state = GuardState()
    guard = build_guard(state)
    check_model(guard, 40, progress=0.3)
    assert state.max_eps_scale == 1
    check_model(guard, 40, progress=0.7)
    check_model(guard, 40, progress=0.71)  # no check is due
    assert state.max_eps_scale == pytest.approx(0.85**2)
    check_model(guard, 0, progress=0.8)
    check_model(guard, 0, progress=0.9)
    assert state.max_eps_scale == 1
    assert state.lr_scale == 1


def test_adjust_training_rolls_back_collapsed_model_to_last_passing_weights():
    state = GuardState()
    guard = build_guard(state)
    check_model(guard, 5, progress=0.04)
    assert count_errors(check_model(guard, 100, progress=0.12)) == 5
    assert state.lr_scale == 0.5


@pytest.mark.parametrize(("error_count", "expected_errors", "interpolation"), [(22, 22, 1), (80, 20, 0.25)])
def test_enforce_bound_interpolates_only_model_beyond_bound(error_count, expected_errors, interpolation):
    state = GuardState()
    model = build_threshold_model(error_count)
    build_guard(state).enforce_bound(model)
    assert count_errors(model) == expected_errors
    assert state.interpolation == interpolation


@pytest.mark.parametrize(("champion_errors", "expected_errors"), [(28, 28), (40, 0)])
def test_guard_falls_back_to_champion_only_if_it_meets_bound(champion_errors, expected_errors):
    guard = build_guard(GuardState(), build_threshold_model(champion_errors))
    assert count_errors(check_model(guard, 100, progress=0.04)) == expected_errors


def test_enforce_bound_keeps_weights_if_preprocessor_alone_exceeds_bound():
    model = build_threshold_model(0).set_defences(parse_defences("bit-depth:bits=1"), seed=0)
    model.preprocessors[0].forward = torch.zeros_like
    state = GuardState()
    build_guard(state, model).enforce_bound(model)
    assert state.is_bound_unreachable
    assert state.interpolation == 1


@pytest.mark.parametrize(("max_clean_drop", "meets_bound"), [(MAX_DROP, True), (1.0, False)])
def test_train_classifier_bounds_drop_on_destructive_data(monkeypatch, max_clean_drop, meets_bound):
    monkeypatch.setattr(fine_tuning, "_MAX_LEARNING_RATE", 0.1)
    pretrained = build_threshold_model(0)
    original_weights = copy.deepcopy(pretrained.state_dict())
    mislabelled_data = replace(DATA, labels=(PIXELS >= 220).astype(np.int64))
    config = TrainingConfig(2, (Threat("linf", 0.01),), budget_s=1, steps=60, max_clean_drop=max_clean_drop)
    result = train_classifier(config, mislabelled_data, DATA, CPU, pretrained=pretrained)
    assert (count_errors(result.model) <= MAX_DROP * len(DATA)) == meets_bound
    assert result.state.best_metrics.clean_accuracy == pytest.approx(1 - count_errors(result.model) / 200, abs=0.04)
    torch.testing.assert_close(pretrained.state_dict(), original_weights)
