"""`hoplite.audit` on a linear model whose robust accuracy is known exactly."""

import copy
import json
import logging
import math

import numpy as np
import pytest
import torch
from torch import nn

import hoplite
from hoplite_core.audit import diagnosis
from hoplite_core.evaluation import evaluator, search
from tests.support.audit import (
    CLEAN_ACCURACY,
    EPS,
    EXPECTED_ACCURACIES,
    HEIGHT,
    LABELS,
    MARGINS,
    PGD_ONLY,
    ROBUST_ACCURACY,
    WIDTH,
    WrappedModel,
    build_channel_mean_model,
    get_accuracies,
    make_color_images,
)

IMAGES = make_color_images()


def test_audit_is_exact_on_linear_model(cache_directory):
    result = hoplite.audit(build_channel_mean_model(), torch.tensor(IMAGES) / 255, torch.tensor(LABELS), eps=8 / 255)
    assert result.score.robust().tolist() == (MARGINS > 16).tolist()
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    assert summary["images"] == 30
    assert summary["clean_accuracy"] == CLEAN_ACCURACY
    assert summary["robust_accuracy"] == ROBUST_ACCURACY
    assert summary["warnings"] == []
    assert list((cache_directory / "audits").iterdir()) == []


@pytest.mark.parametrize(
    "images",
    [IMAGES, IMAGES / 255, torch.tensor(IMAGES), (torch.tensor(IMAGES) / 255).requires_grad_()],
    ids=["uint8", "float64", "uint8 tensor", "tensor with a gradient"],
)
@pytest.mark.parametrize("labels", [LABELS.tolist(), torch.tensor(LABELS).float()[:, None]], ids=["list", "column"])
def test_audit_accepts_common_array_types(images, labels):
    result = hoplite.audit(build_channel_mean_model(), images, labels, "8/255", **PGD_ONLY)
    assert get_accuracies(result) == EXPECTED_ACCURACIES


def test_audit_takes_worst_case_over_threats():
    l2_eps = 25 / 255 * math.sqrt(HEIGHT * WIDTH / 2)  # closes a margin of 25
    result = hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, {"linf": EPS, "l2": l2_eps}, **PGD_ONLY)
    assert [threat["robust_accuracy"] for threat in result.summary()["threats"]] == [ROBUST_ACCURACY, 0.4]
    assert result.robust_accuracy == 0.4
    assert "--attacks pgd" in result.warnings[0]


def test_audit_computes_exact_curve():
    result = hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, EPS, limit=15, curve=True, **PGD_ONLY)
    [curve] = result.curves.values()
    assert result.images == 15
    assert curve[0][0] == 0
    assert curve[-1][0] == 2 * EPS
    assert [accuracy for _, accuracy in curve] == [np.mean(MARGINS[:15] > 2 * 255 * eps) for eps, _ in curve]


def test_audit_measures_eps_before_normalization():
    mean = torch.tensor([0.1, 0.2, 0.3])
    std = torch.tensor([0.5, 0.25, 0.125])
    model = WrappedModel(preprocess=lambda images: images * std[:, None, None] + mean[:, None, None])
    result = hoplite.audit(model, IMAGES, LABELS, EPS, mean=mean, std=std, **PGD_ONLY)
    assert get_accuracies(result) == EXPECTED_ACCURACIES


def test_audit_preserves_model_images_and_rng_state():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), build_channel_mean_model())
    model[0].bias.requires_grad_(False)
    images = torch.tensor(IMAGES) / 255
    original_state_dict = copy.deepcopy(model.state_dict())
    original_images = images.clone()
    original_modes = [module.training for module in model.modules()]
    original_rng_state = torch.get_rng_state()

    with torch.inference_mode():
        result = hoplite.audit(model, images, LABELS, EPS, **PGD_ONLY)

    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert "train mode" in result.warnings[0]
    assert [module.training for module in model.modules()] == original_modes
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), original_state_dict, rtol=0, atol=0)
    assert torch.equal(images, original_images)
    assert torch.equal(torch.get_rng_state(), original_rng_state)


def test_audit_resumes_after_interrupt_and_clears_cache(cache_directory, tmp_path, monkeypatch):
    evaluate_shard = evaluator.evaluate_shard
    shard_labels = []

    def interrupt_third_shard(*arguments, **keywords):
        shard_labels.append(arguments[2].tolist())
        if len(shard_labels) == 3:
            raise KeyboardInterrupt
        return evaluate_shard(*arguments, **keywords)

    monkeypatch.setattr(evaluator, "MAX_SHARD_IMAGES", 10)
    monkeypatch.setattr(evaluator, "evaluate_shard", interrupt_third_shard)
    with pytest.raises(KeyboardInterrupt):
        hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, EPS, save=tmp_path / "out", **PGD_ONLY)
    result = hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, EPS, save=tmp_path / "out", **PGD_ONLY)

    assert shard_labels == [LABELS[start : start + 10].tolist() for start in (0, 10, 20, 20)]
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert result.saved.image_count == 9
    assert list((cache_directory / "audits").iterdir()) == []


def test_audit_reads_images_in_slices(monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_SHARD_IMAGES", 10)
    monkeypatch.setattr(diagnosis, "_MAX_BATCH_SIZE", 5)
    slice_lengths = []

    class LazyImages:
        shape = IMAGES.shape

        def __getitem__(self, indices):
            slice_lengths.append(indices.stop - indices.start)
            return IMAGES[indices]

    result = hoplite.audit(build_channel_mean_model(), LazyImages(), LABELS, EPS, **PGD_ONLY)
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert max(slice_lengths) == 10


def test_audit_logs_progress_within_and_between_shards(monkeypatch, caplog):
    monkeypatch.setattr(search, "PROGRESS_INTERVAL_S", 0)
    with caplog.at_level(logging.INFO, "hoplite.audit"):
        hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, EPS, **PGD_ONLY)
    messages = [record.getMessage() for record in caplog.records if record.name == "hoplite.audit"]
    assert any("still robust" in message for message in messages)
    assert "30 of 30" in messages[-1]


def test_audit_names_missing_extra(monkeypatch):
    monkeypatch.setattr("hoplite_core.errors.find_spec", lambda name: None)
    with pytest.raises(hoplite.HopliteError, match="`provider`"):
        hoplite.audit("model.onnx", IMAGES, LABELS, EPS)
