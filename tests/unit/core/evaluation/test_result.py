"""Summaries and confidence intervals of evaluation results."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.threats import Threat

THREAT = Threat("linf", 8 / 255)


@pytest.fixture
def grouped_result():
    """Ten groups of 30 identical outcomes, of which six groups are robust."""
    groups = np.repeat(np.arange(10), 30)
    return EvaluationResult(groups % 2, groups % 2, {THREAT: np.where(groups < 6, "", "pgd")}, groups=groups)


def approximate_wilson_interval(success_count, sample_size):
    return pytest.approx(tuple(binomtest(success_count, sample_size).proportion_ci(method="wilson")))


def test_summary_intervals_count_groups(grouped_result):
    summary = replace(grouped_result, with_rejection=replace(grouped_result, groups=None)).summary()
    for section in (summary, summary["threats"][0], summary["with_rejection"]):
        assert section["robust_interval"] == approximate_wilson_interval(6, 10)
    assert summary["worst_class"]["robust_interval"] == approximate_wilson_interval(3, 5)


def test_summary_worst_class_skips_classes_without_images():
    labels = np.array([0, 0, 2, 2, 2, 3])
    predictions = np.array([0, 1, 2, 2, 2, 3])
    summary = EvaluationResult(labels, predictions, {THREAT: np.array(["", "", "pgd", "pgd", "", ""])}).summary()
    assert [entry["robust_accuracy"] for entry in summary["classes"]] == [1 / 2, 1 / 3, 1]
    assert summary["worst_class"].pop("robust_interval") == pytest.approx((0.0615, 0.7923), abs=1e-4)
    assert summary["worst_class"] == {"label": 2, "images": 3, "clean_accuracy": 1, "robust_accuracy": 1 / 3}


def test_concatenate_and_select_images_preserve_groups_and_convergence(grouped_result):
    first = grouped_result.select_images(np.arange(45))
    second = replace(grouped_result, converged=False).select_images(np.arange(45, 300))
    combined = EvaluationResult.concatenate([first, second])
    assert first.converged
    assert not second.converged
    assert not combined.converged
    assert combined.groups.tolist() == grouped_result.groups.tolist()
    assert EvaluationResult.concatenate([first, replace(second, groups=None)]).groups is None
