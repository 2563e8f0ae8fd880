import math

import pytest
import torch

from hoplite_core.training.validation import (
    CheckpointDecision,
    ValidationMetrics,
    assess_checkpoint,
    fit_inverse_temperature,
)

GRID_SPACING = 2 ** (1 / 16) - 1


def make_metrics(*, clean, fgsm, robust):
    return ValidationMetrics(
        step=1, elapsed_s=0, loss=0, clean_accuracy=clean, fgsm_accuracy=fgsm, robust_accuracy=robust
    )


def test_fit_inverse_temperature_matches_confidence_to_accuracy():
    logits = torch.tensor([[0.5, 0.0]]).expand(1000, 2)
    labels = (torch.arange(1000) % 5 == 0).long()  # 80% accuracy: odds of 4
    assert fit_inverse_temperature(logits, labels) == pytest.approx(math.log(4) / 0.5, rel=GRID_SPACING)


def test_fit_inverse_temperature_follows_rule_of_succession_without_errors():
    logits = torch.tensor([[1.0, 0.0]]).expand(8, 2)
    labels = torch.zeros(8, dtype=torch.long)
    assert fit_inverse_temperature(logits, labels) == pytest.approx(math.log(9), rel=GRID_SPACING)


def test_assess_checkpoint_retains_later_checkpoint_unless_significantly_worse_than_best():
    best = make_metrics(clean=0.8, fgsm=0.6, robust=0.5)
    slightly_worse = make_metrics(clean=0.8, fgsm=0.6, robust=0.48)
    worse = make_metrics(clean=0.8, fgsm=0.6, robust=0.46)
    assert assess_checkpoint(slightly_worse, [best], image_count=200).keep
    assert not assess_checkpoint(slightly_worse, [best], image_count=2000).keep
    assert not assess_checkpoint(worse, [best, slightly_worse], image_count=200).keep


def test_assess_checkpoint_never_prefers_majority_class_predictor():
    constant = make_metrics(clean=0.75, fgsm=0.75, robust=0.75)
    trained = make_metrics(clean=0.85, fgsm=0.5, robust=0.45)
    decision = assess_checkpoint(trained, [constant], image_count=200, majority_fraction=0.75)
    assert decision == CheckpointDecision(keep=True, roll_back=False, catastrophic_overfitting=False)
    assert not assess_checkpoint(constant, [trained], image_count=200, majority_fraction=0.75).keep


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (make_metrics(clean=0.9, fgsm=0.8, robust=0.02), True),
        (make_metrics(clean=0.9, fgsm=0.5, robust=0.4), False),
        (make_metrics(clean=0.2, fgsm=0.05, robust=0.0), False),
    ],
)
def test_assess_checkpoint_detects_catastrophic_overfitting_without_history(metrics, expected):
    assert assess_checkpoint(metrics, [], image_count=200).catastrophic_overfitting == expected


def test_assess_checkpoint_does_not_roll_back_to_equally_non_robust_checkpoint():
    history = [make_metrics(clean=1.0, fgsm=0.0, robust=0.0)]
    decision = assess_checkpoint(make_metrics(clean=1.0, fgsm=0.5, robust=0.0), history, image_count=200)
    assert decision == CheckpointDecision(keep=True, roll_back=False, catastrophic_overfitting=True)
