"""Minimum-norm attacks on a linear model, whose minimum distance is known in each norm."""

import math

import pytest
import torch
from torch import nn

from hoplite_core.attacks.runner import run_attack
from hoplite_core.threats import Threat
from tests.support.attacks import (
    DISTANCE_TOLERANCES,
    UNBOUNDED_THREATS,
    assert_near_min_distances,
    compute_min_distances,
    make_saturated_linear_problem,
    predict_labels,
)


@pytest.mark.parametrize(("name", "norm"), DISTANCE_TOLERANCES)
@pytest.mark.parametrize("logit_scale", [1, 1000])
def test_run_attack_finds_min_distance_at_any_logit_scale(name, norm, logit_scale):
    model, images, labels = make_saturated_linear_problem(logit_scale=logit_scale)
    result = run_attack(name, model, images, labels, UNBOUNDED_THREATS[norm])
    assert result.fooled.all()
    min_distances = compute_min_distances(model, images, norm)
    assert_near_min_distances(result.distances, min_distances, norm, DISTANCE_TOLERANCES[name, norm])


def test_fmn_linf_with_one_dominant_weight():
    model, images, labels = make_saturated_linear_problem()
    images[:, 0, 0, 0] = 0.5
    with torch.no_grad():
        model[1].weight[1, 0] += 100
        model[1].bias[1] -= 100 * 0.5
    distances = run_attack("fmn", model, images, labels, UNBOUNDED_THREATS["linf"], steps=30).distances
    min_distances = compute_min_distances(model, images, "linf")
    assert_near_min_distances(distances, min_distances, "linf", DISTANCE_TOLERANCES["fmn", "linf"])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_deepfool_prefers_nearest_class_to_runner_up(norm):
    model, images, labels = make_saturated_linear_problem(class_count=3)
    with torch.no_grad():
        # Move the logit of class 1 close to the label's, without moving their boundary closer.
        model[1].weight[1] = model[1].weight[0].lerp(model[1].weight[1], 0.02)
        model[1].bias[1] = model[1].bias[0].lerp(model[1].bias[1] - 10, 0.02)
    assert (model(images).topk(2).indices[:, 1] == 1).all()
    runner_up_distances = compute_min_distances(model, images, norm, target=1)
    third_class_distances = compute_min_distances(model, images, norm, target=2)
    assert (third_class_distances < 0.9 * runner_up_distances).any()

    distances = run_attack("deepfool", model, images, labels, UNBOUNDED_THREATS[norm]).distances
    min_distances = runner_up_distances.minimum(third_class_distances)
    assert_near_min_distances(distances, min_distances, norm, DISTANCE_TOLERANCES["deepfool", norm])


@pytest.mark.parametrize(("name", "norm"), [(name, norm) for name, norm in DISTANCE_TOLERANCES if name != "deepfool"])
def test_run_attack_reaches_least_likely_target(name, norm):
    model, images, labels = make_saturated_linear_problem(class_count=4)
    targets = model(images).argmin(1)
    result = run_attack(name, model, images, labels, UNBOUNDED_THREATS[norm], targets=targets)
    assert predict_labels(model, result.images).equal(targets)


@pytest.mark.parametrize(("name", "norm"), DISTANCE_TOLERANCES)
def test_run_attack_distance_is_zero_if_misclassified_and_inf_if_unattackable(name, norm):
    model, images, _ = make_saturated_linear_problem(image_count=2)
    nn.init.zeros_(model[1].weight)
    model[1].bias.data = torch.tensor([1.0, 0.0])
    result = run_attack(name, model, images, torch.tensor([1, 0]), UNBOUNDED_THREATS[norm], steps=4)
    assert result.distances.tolist() == [0, math.inf]
    assert result.images[0].equal(images[0])


@pytest.mark.parametrize(("name", "norm"), [("fmn", "l1"), ("fmn", "l0"), ("sigma-zero", "l0")])
def test_run_attack_early_stopping_saves_queries_without_losing_successes(name, norm):
    model, images, labels = make_saturated_linear_problem()
    threat = Threat(norm, math.ceil(compute_min_distances(model, images, norm).median()))
    full_result = run_attack(name, model, images, labels, threat, stop_when_fooled=False)
    early_result = run_attack(name, model, images, labels, threat, stop_when_fooled=True)
    assert 0 < full_result.fooled.sum() < len(images)
    assert early_result.fooled.equal(full_result.fooled)
    assert early_result.queries < 0.7 * full_result.queries
