"""Sizing an evaluation from its estimated cost."""

import pytest
import torch

from hoplite_core.evaluation.budget import EvaluationCost, derive_evaluation_budget, select_image_count
from hoplite_core.evaluation.evaluator import evaluate_shard
from hoplite_core.threats import Threat
from tests.support.attacks import make_random_images, make_relu_network, make_zero_labels


@pytest.mark.parametrize(
    ("budget_s", "max_count", "expected"), [(349, 1000, 300), (480, 470, 470), (1, 1000, 100), (1, 30, 30)]
)
def test_select_image_count_stays_within_budget_and_bounds(budget_s, max_count, expected):
    assert select_image_count(float, budget_s, min_count=100, max_count=max_count) == expected


@pytest.mark.parametrize("threat", [Threat("linf", 0.01), Threat("l2", 0.1)], ids=str)
def test_estimate_duration_matches_passes_of_default_schedule(threat):
    shape = (1, 8, 8)
    model = make_relu_network(shape, class_count=10)
    model[-1].bias.data[0] = 100
    passes = []
    model.register_forward_pre_hook(
        lambda _, inputs: passes.append(len(inputs[0]) * (1 if torch.is_grad_enabled() else 0.45))
    )
    evaluate_shard(model, make_random_images(100, shape), make_zero_labels(100), [threat], seed=0)
    assert EvaluationCost(1, shape).estimate_duration_s(100, [threat]) == pytest.approx(sum(passes), rel=0.2)


def test_derive_evaluation_budget_fits_300_test_photographs_after_ten_minutes():
    threats = [Threat("linf", 4 / 255)]
    cost = EvaluationCost(pass_duration_s=0.0053, image_shape=(3, 96, 96), robust_fraction=0.72)
    pretrained_cost = EvaluationCost(cost.pass_duration_s, cost.image_shape, robust_fraction=0)
    test_duration_s = cost.estimate_duration_s(300, threats) + cost.estimate_rejection_duration_s(300, threats)
    other_duration_s = cost.estimate_duration_s(100, threats) + pretrained_cost.estimate_duration_s(300, threats)
    assert test_duration_s + other_duration_s <= derive_evaluation_budget(600)
