"""The evaluator on linear models, whose robust accuracy is known exactly."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hoplite_core.attacks.balls import build_ball
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.evaluation import evaluator
from hoplite_core.evaluation.evaluator import compute_accuracy_curve, evaluate_robustness, evaluate_shard
from hoplite_core.threats import Threat
from tests.support.attacks import (
    GRADIENT_MASKS,
    CustomForward,
    compute_boundary_distances,
    make_linear_problem,
    predict_labels,
)

CPU = torch.device("cpu")
LINF = Threat("linf", 0.02)
# Small enough that no perturbation of values in [0.3, 0.7] is clipped.
LP_THREATS = [LINF, Threat("l2", 0.07), Threat("l1", 0.25)]


@pytest.mark.parametrize("threat", LP_THREATS, ids=str)
def test_evaluate_robustness_linear_model_is_exact(threat):
    model, images, labels = make_linear_problem()
    expected = compute_boundary_distances(model, images, labels, threat.norm) > threat.eps
    assert 0.2 < expected.mean() < 0.8
    result = evaluate_robustness(model, images, labels, [threat], device=CPU)
    assert result.robust().tolist() == expected.tolist()
    assert result.warnings == ()


def test_evaluate_robustness_one_pixel_matches_brute_force():
    model, images, labels = make_linear_problem(30, shape=(1, 12, 12), class_count=2)
    pixel_masks = torch.eye(144, dtype=torch.bool).view(144, 1, 12, 12)
    candidates = [torch.where(mask, value, images) for mask in pixel_masks for value in (0.0, 1.0)]
    expected = torch.stack([predict_labels(model, candidate) == labels for candidate in candidates]).all(0)
    assert 0 < expected.sum() < 30
    assert (
        evaluate_robustness(model, images, labels, [Threat("l0", 1)], device=CPU).robust().tolist() == expected.tolist()
    )


def test_evaluate_shard_takes_worst_case_over_threats_with_valid_examples():
    model, images, labels = make_linear_problem(20, shape=(3, 8, 8))
    labels[:3] = (labels[:3] + 1) % 5
    threats = [Threat("linf", 0.005), Threat("patch", 0.02), Threat("spatial", 0.03)]
    result, adv_images = evaluate_shard(model, images, labels, threats, seed=0)
    adv_images = torch.tensor(adv_images)
    robust_masks = np.array([result.robust(threat) for threat in threats])
    assert result.clean_accuracy == 0.85
    assert (robust_masks.sum(1) < 17).all()
    assert result.robust().tolist() == robust_masks.all(0).tolist()
    assert result.robust().tolist() == (predict_labels(model, adv_images) == labels).tolist()
    assert torch.stack([build_ball(images, threat).contains(adv_images) for threat in threats]).any(0).all()


@settings(max_examples=8)
@given(
    image_count=st.integers(1, 5),
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 7), st.integers(1, 7)),
    class_count=st.integers(2, 12),
)
def test_evaluate_robustness_any_shape_and_class_count_is_exact(image_count, shape, class_count):
    model, images, labels = make_linear_problem(image_count, shape, class_count)
    result = evaluate_robustness(model, images, labels, [LINF], device=CPU)
    assert result.robust().tolist() == (compute_boundary_distances(model, images, labels, "linf") > LINF.eps).tolist()


def test_evaluate_robustness_preserves_model_inputs_and_global_rng():
    linear_model, images, labels = make_linear_problem()
    model = nn.Sequential(nn.BatchNorm2d(1, eps=0.001), nn.Dropout(), linear_model)
    model[2].eval()
    state_dict = copy.deepcopy(model.state_dict())
    original_images = images.clone()
    rng_state = torch.get_rng_state()

    with torch.inference_mode():
        first = evaluate_robustness(model, images, labels, [LINF], device=CPU)
    with torch.no_grad():
        second = evaluate_robustness(model, images, labels, [LINF], device=CPU)

    assert first.summary() == second.summary()
    assert first.robust_accuracy < first.clean_accuracy
    assert [layer.training for layer in model] == [True, True, False]
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    assert images.equal(original_images)
    assert torch.get_rng_state().equal(rng_state)


def test_compute_accuracy_curve_is_exact():
    model, images, labels = make_linear_problem()
    distances = compute_boundary_distances(model, images, labels, "linf")
    result = evaluate_robustness(model, images, labels, [LINF], device=CPU)
    curve = compute_accuracy_curve(model, images, result, LINF, device=CPU)
    assert curve == [(eps, (distances > eps).mean()) for eps in (0, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04)]


def test_evaluate_robustness_returns_zero_if_all_images_are_misclassified():
    model, images, labels = make_linear_problem()
    result = evaluate_robustness(model, images, (labels + 1) % 5, [LINF], device=CPU)
    assert result.clean_accuracy == 0
    assert result.robust_accuracy == 0


def test_evaluate_robustness_selected_attacks_replace_default_schedule():
    result = evaluate_robustness(*make_linear_problem(), [LINF], attacks=["fgsm", "jsma"], device=CPU)
    assert set(result.broken_by[LINF]) == {"", "fgsm"}


def test_evaluate_robustness_rejects_attacks_without_matching_norm():
    with pytest.raises(UsageError, match=r"jsma.*Linf 0\.02"):
        evaluate_robustness(*make_linear_problem(), [LINF], attacks=["jsma"], device=CPU)


def limit_batch_size(model, max_batch_size):
    """Wrap `model` to raise an out-of-memory error above `max_batch_size`, or four times that without gradients."""

    def forward(model, images):
        if len(images) > (max_batch_size if images.requires_grad else 4 * max_batch_size):
            raise torch.OutOfMemoryError
        return model(images)

    return CustomForward(model, forward)


def test_evaluate_robustness_reduces_batch_size_after_out_of_memory():
    model, images, labels = make_linear_problem()
    result = evaluate_robustness(limit_batch_size(model, 7), images, labels, [LINF], device=CPU)
    assert result.robust().tolist() == (compute_boundary_distances(model, images, labels, "linf") > LINF.eps).tolist()


def test_evaluate_robustness_raises_if_one_image_exceeds_memory():
    model, images, labels = make_linear_problem()
    with pytest.raises(HopliteError, match="memory") as raised:
        evaluate_robustness(limit_batch_size(model, 0), images, labels, [LINF], device=CPU)
    assert isinstance(raised.value.__cause__, torch.OutOfMemoryError)


def test_evaluate_robustness_resumes_from_cache_unless_inputs_changed(tmp_path, monkeypatch):
    model, images, labels = make_linear_problem(20)
    monkeypatch.setattr(evaluator, "MAX_SHARD_IMAGES", 8)
    expected = evaluate_robustness(model, images, labels, [LINF], device=CPU)
    shard_sizes = []

    def record_shard_size(model, shard_images, *arguments, **keywords):
        shard_sizes.append(len(shard_images))
        return evaluate_shard(model, shard_images, *arguments, **keywords)

    def raise_interrupt(shard_slice, shard):
        raise KeyboardInterrupt

    monkeypatch.setattr(evaluator, "evaluate_shard", record_shard_size)
    options = {"device": CPU, "cache_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        evaluate_robustness(model, images, labels, [LINF], on_shard=raise_interrupt, **options)
    assert evaluate_robustness(model, images, labels, [LINF], **options).summary() == expected.summary()
    assert shard_sizes == [7, 6, 7]

    shard_sizes.clear()
    images[-1] = 0.5
    evaluate_robustness(model, images, labels, [LINF], **options)
    evaluate_robustness(CustomForward(model, GRADIENT_MASKS["rounding"]), images[:2], labels[:2], [LINF], **options)
    evaluate_robustness(model, images[:2], labels[:2], [LINF], **options)
    evaluate_robustness(model, images[:2], labels[:2], [Threat("linf", 0.03)], **options)
    assert shard_sizes == [7, 2, 2, 2]
