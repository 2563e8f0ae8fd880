"""The validation of an audit's arguments, and the sanity checks of its model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import hoplite
from hoplite_core.errors import HopliteError, UsageError
from tests.support.audit import (
    CLEAN_ACCURACY,
    EPS,
    EXPECTED_ACCURACIES,
    LABELS,
    PGD_ONLY,
    WrappedModel,
    build_channel_mean_model,
    get_accuracies,
    get_unexpected_warnings,
    make_color_images,
)

FLOAT_IMAGES = make_color_images() / 255


def run_audit(model=None, images=FLOAT_IMAGES, labels=LABELS, eps=EPS, **options):
    model = build_channel_mean_model() if model is None else model
    return hoplite.audit(model, images, labels, eps, **PGD_ONLY | options)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"images": FLOAT_IMAGES * 255}, "95.*161.*std=1/255"),
        ({"images": (FLOAT_IMAGES - 0.5) / 0.1}, r"-1\.27.*1\.31.*mean= and std="),
        ({"images": FLOAT_IMAGES * np.nan}, "NaN"),
        ({"images": FLOAT_IMAGES.transpose(0, 2, 3, 1)}, r"NHWC.*transpose\(0, 3, 1, 2\)"),
        ({"images": FLOAT_IMAGES[:, 0]}, r"images\[:, None\]"),
        ({"images": FLOAT_IMAGES[:0]}, r"\(0, 3, 6, 8\)"),
        ({"images": list(FLOAT_IMAGES)}, "images is a list"),
        ({"labels": LABELS + 1}, "1 to 3.*3 outputs"),
        ({"labels": LABELS - 1}, "-1 to 1"),
        ({"labels": np.eye(3)[LABELS]}, r"\(30, 3\).*argmax"),
        ({"labels": LABELS[1:]}, "30 images and 29 labels"),
        ({"labels": LABELS / 2}, "labels.*float64"),
        ({"labels": ["red"] * 30}, "labels.*U3"),
        ({"eps": 8}, "8/255"),
        ({"eps": None}, "--eps"),
        ({"norm": "l3"}, "'l3'"),
        ({"attacks": ["unknown"]}, "'unknown'"),
        ({"limit": 0}, "limit.*0"),
        ({"std": 0}, "std.*0"),
        ({"mean": [124, 116, 104]}, "124,116,104.*255"),
        ({"mean": [0.5, 0.5]}, r"--mean 0\.5,0\.5"),
        ({"classes": ["red", "green"]}, "3 outputs.*2 classes"),
        ({"model": lambda images: images}, "is a function"),
    ],
)
def test_audit_rejects_invalid_argument(arguments, pattern):
    with pytest.raises(UsageError, match=pattern):
        run_audit(**arguments)


def test_audit_accepts_rounding_error_outside_unit_range():
    images = FLOAT_IMAGES.copy()
    images[:, :, 0, 0] = -3e-8
    images[:, :, 0, 1] = 1 + 2e-7
    assert run_audit(images=images).clean_accuracy == CLEAN_ACCURACY


@pytest.mark.parametrize(
    ("model", "pattern"),
    [
        (nn.Conv2d(1, 3, 1), r"\(2, 3, 6, 8\).*RuntimeError"),
        (nn.Conv2d(3, 3, 1), r"returns torch.float32 \(2, 3, 6, 8\)"),
        (WrappedModel(postprocess=lambda logits: logits.argmax(1)), "returns torch.int64"),
        (WrappedModel(postprocess=lambda logits: logits[:, :1]), r"\(2, 1\).*single logit"),
        (WrappedModel(postprocess=lambda logits: logits[:1]), "logits for 1"),
        (WrappedModel(postprocess=lambda logits: logits.squeeze()), r"batch of 1|returns torch.float32 \(3,"),
        (WrappedModel(postprocess=lambda logits: logits / 0), "NaN"),
        (WrappedModel(postprocess=lambda logits: logits + torch.randn_like(logits)), "stochastic"),
        (WrappedModel(postprocess=lambda logits: logits - logits.mean(0)), "rest of its batch"),
    ],
)
def test_audit_rejects_invalid_model(model, pattern):
    with pytest.raises(HopliteError, match=pattern):
        run_audit(model)


@pytest.mark.parametrize(
    "model",
    [
        WrappedModel(postprocess=lambda logits: {"features": logits[:, :2], "logits": logits}),
        WrappedModel(postprocess=lambda logits: SimpleNamespace(logits=logits)),
        WrappedModel(postprocess=lambda logits: (logits.sum(), logits[:, :, None, None])),
        WrappedModel(preprocess=lambda images: images.mul_(255)),
        build_channel_mean_model().double(),
    ],
    ids=["dict", "attribute", "tuple", "in-place", "float64"],
)
def test_audit_accepts_unusual_model(model):
    result = run_audit(model)
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert get_unexpected_warnings(result) == []


@pytest.mark.parametrize(
    ("postprocess", "keyword"),
    [
        (lambda logits: (logits, -logits[:, :2]), "several outputs"),
        (lambda logits: logits.softmax(1), "probabilities"),
        (lambda logits: logits + torch.rand(len(logits), 1), "stochastic"),
    ],
)
def test_audit_warns_about_unusual_output(postprocess, keyword):
    result = run_audit(WrappedModel(postprocess=postprocess))
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert keyword in get_unexpected_warnings(result)[0]


def test_audit_recommends_class_order():
    model = WrappedModel(postprocess=lambda logits: logits[:, [2, 0, 1]])
    with pytest.raises(HopliteError, match="--classes 2,0,1 "):
        run_audit(model)
    confirmed_result = run_audit(model, classes=["red", "green", "blue"])
    assert "--classes blue,red,green " in get_unexpected_warnings(confirmed_result)[0]


def test_audit_warns_when_rare_classes_are_swapped():
    labels = np.repeat([0, 1, 2], [60, 10, 10])
    model = WrappedModel(postprocess=lambda logits: logits[:, [0, 2, 1]])
    result = run_audit(model, make_color_images([40] * 80, labels), labels)
    assert result.clean_accuracy == 0.75
    assert "--classes 0,2,1 " in get_unexpected_warnings(result)[0]


def test_audit_detects_model_expecting_uint8_scale():
    bias = torch.tensor([10.0, 0, -10])
    model = WrappedModel(postprocess=lambda logits: logits + bias)
    images = make_color_images([32] * 30)
    with pytest.raises(HopliteError, match=r"33\.3%.*100\.0% with pixels from 0 to 255.*--std 1/255"):
        run_audit(model, images)
    assert run_audit(model, images, std=1).clean_accuracy == 1 / 3
    assert get_accuracies(run_audit(model, images, std=1 / 255)) == (1, 2 / 3)


def test_audit_warns_when_accuracy_is_near_chance():
    labels = np.repeat([0, 1, 2], 3).tolist() * 10
    result = run_audit(images=make_color_images([40] * 90, np.tile(LABELS, 3)), labels=labels)
    assert result.clean_accuracy == 1 / 3
    assert "chance (33.3%)" in get_unexpected_warnings(result)[0]


def test_audit_warns_about_constant_classifier():
    model = WrappedModel(postprocess=lambda logits: logits * 0 + torch.tensor([2.0, 0, 0]))
    result = run_audit(model, labels=np.repeat([0, 1], [24, 6]))
    assert result.robust_accuracy == 0.8
    assert "predicts '0'" in get_unexpected_warnings(result)[0]


@pytest.mark.parametrize(
    ("preprocess", "rounds_input"),
    [
        (lambda images: (images * 255).round() / 255, True),
        (lambda images: images + ((images * 255).round() / 255 - images).detach(), True),
        (lambda images: (images * 255).byte() / 255, True),
        (lambda images: images * torch.tensor(1.2).round(), False),
        (lambda images: images.detach(), False),
    ],
)
def test_audit_is_inconclusive_when_model_rounds_input(preprocess, rounds_input):
    result = run_audit(WrappedModel(preprocess))
    assert any("The model rounds" in warning for warning in result.warnings) == rounds_input
    assert any("rounds" in reason for reason in result.inconclusive_reasons) == rounds_input
