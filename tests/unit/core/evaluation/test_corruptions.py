"""Corruptions, calibration and out-of-distribution metrics."""

import pytest
import torch

from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.evaluation.corruptions import (
    CORRUPTIONS,
    OUT_OF_DISTRIBUTION_GENERATORS,
    apply_blur,
    compute_corruption_metrics,
    compute_expected_calibration_error,
)
from tests.support.defences import IMAGES, LABELS, TEST, get_defended_model


@pytest.mark.parametrize("transform", [*CORRUPTIONS.values(), *OUT_OF_DISTRIBUTION_GENERATORS.values()])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_transform_changes_images_and_preserves_shape_and_range(transform, channel_count):
    images = IMAGES[:, :channel_count]
    transformed = transform(images, torch.Generator().manual_seed(0))
    assert transformed.shape == images.shape
    assert transformed.min() >= 0
    assert transformed.max() <= 1
    assert (transformed != images).flatten(1).any(1).all()


def test_apply_blur_std_is_relative_to_shorter_side():
    impulse = torch.zeros(1, 1, 64, 96)
    impulse[..., 32, 48] = 1
    variance = (apply_blur(impulse, None).sum(2) * (torch.arange(96) - 48) ** 2).sum()
    assert variance.sqrt() == pytest.approx(64 / 32, rel=1e-3)


def test_compute_expected_calibration_error_averages_bin_gaps():
    confidences = torch.tensor([0.5, 0.5, 0.9, 0.9, 1])
    correct_mask = torch.tensor([True, False, True, False, True])
    assert compute_expected_calibration_error(confidences, correct_mask) == pytest.approx(0.8 / 5)


def test_compute_corruption_metrics_with_detector():
    model = deserialize_classifier(serialize_classifier(get_defended_model("statistical")))
    metrics = compute_corruption_metrics(model, TEST, seed=0)
    dark_correct_mask = model((IMAGES * 76.5).round() / 255).argmax(1) == LABELS
    assert metrics["corruptions"]["darkness"]["accuracy"] == pytest.approx(dark_correct_mask.float().mean())
    assert metrics["calibration"]["mean_confidence"] == pytest.approx(model(IMAGES).softmax(1).amax(1).mean().item())
    assert [entry["flagged"] > 0.9 for entry in metrics["unrelated"].values()] == [True, True]


def test_compute_corruption_metrics_without_detector():
    metrics = compute_corruption_metrics(get_defended_model("none"), TEST, seed=0)
    assert [entry["flagged"] for entry in metrics["unrelated"].values()] == [None, None]
