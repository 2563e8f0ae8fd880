"""Gradient masking must not raise the measured robust accuracy."""

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.models.execution import seed_global_rng
from hoplite_core.threats import Threat
from tests.support.attacks import (
    GRADIENT_MASKS,
    CustomForward,
    compute_boundary_distances,
    make_linear_problem,
    make_zero_labels,
    predict_labels,
)

CPU = torch.device("cpu")
LINF = Threat("linf", 5 / 255)


def forward_with_negated_gradient(model, images):
    return model(2 * images.detach() - images)


@pytest.fixture(scope="module")
def problem():
    with seed_global_rng(0):
        model = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 36, 4))
        images = torch.randint(0, 256, (100, 1, 8, 8), dtype=torch.uint8)
    model[3].bias.data -= model(images / 255).mean(0).detach()
    return model, images, predict_labels(model, images / 255)


@pytest.fixture(scope="module")
def unmasked_accuracy(problem):
    accuracy = evaluate_robustness(*problem, [LINF], device=CPU).robust_accuracy
    assert 0.2 < accuracy < 0.8
    return accuracy


@pytest.mark.parametrize("name", GRADIENT_MASKS)
def test_evaluate_robustness_masked_model_matches_unmasked(problem, unmasked_accuracy, name):
    model, images, labels = problem
    result = evaluate_robustness(CustomForward(model, GRADIENT_MASKS[name]), images, labels, [LINF], device=CPU)
    assert result.robust_accuracy == pytest.approx(unmasked_accuracy, abs=0.0101)
    assert bool(result.warnings) == (name != "logits x1000")


@pytest.mark.parametrize("threat", [LINF, Threat("l2", 0.12)], ids=str)
def test_evaluate_robustness_detects_negated_gradient(problem, threat):
    model, images, labels = problem
    expected_accuracy = evaluate_robustness(model, images, labels, [threat], device=CPU).robust_accuracy
    assert 0.2 < expected_accuracy < 0.8
    result = evaluate_robustness(
        CustomForward(model, forward_with_negated_gradient), images, labels, [threat], device=CPU
    )
    assert result.robust_accuracy == pytest.approx(expected_accuracy, abs=0.0101)
    assert result.warnings


def test_evaluate_robustness_detects_negated_gradient_without_square_success():
    model, images, _ = make_linear_problem(20, shape=(1, 16, 16), class_count=2)
    model[1].bias.data[0] += 1
    labels = make_zero_labels(20)
    distances = compute_boundary_distances(model, images, labels, "l2")
    threat = Threat("l2", float(np.sort(distances)[2] * 1.001))
    result = evaluate_robustness(
        CustomForward(model, forward_with_negated_gradient), images, labels, [threat], device=CPU
    )
    assert "square" not in result.broken_by[threat]
    assert result.robust().tolist() == (distances > threat.eps).tolist()
