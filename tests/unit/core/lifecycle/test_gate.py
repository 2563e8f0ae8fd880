"""The gate's rules, on synthetic results."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hoplite_core.evaluation.paired_test import compute_paired_p_value
from hoplite_core.evaluation.result import EvaluationResult, compute_wilson_interval
from hoplite_core.lifecycle.changes import TaskChanges
from hoplite_core.lifecycle.gate import GateInputs, decide_release
from hoplite_core.lifecycle.regressions import BaselineComparison, get_correct_masks_by_metric
from hoplite_core.lifecycle.stage_results import SubmissionAccuracy
from hoplite_core.workspace.settings import GateSettings, MinimumAccuracySettings
from tests.support.results import L2, LINF, make_result

INDICES = np.arange(1000)


def make_comparison(challenger, baseline, release=2, groups=INDICES, trained_threats=(LINF, L2)):
    return BaselineComparison(release, list(map(str, trained_threats)), baseline, replace(challenger, groups=groups))


def decide_on_results(
    challenger, champion=None, groups=INDICES, trained_threats=(LINF, L2), require_approval=False, **inputs
):
    comparison = champion and make_comparison(challenger, champion, groups=groups, trained_threats=trained_threats)
    classes = list(map(str, range(challenger.labels.max() + 1)))
    return decide_release(
        GateInputs(challenger, classes, comparison, **inputs),
        GateSettings(),
        MinimumAccuracySettings(),
        require_approval=require_approval,
    )


def test_get_correct_by_metric_evaluates_each_threat_separately():
    broken_by = {LINF: np.array(["", "pgd", "", ""]), L2: np.array(["", "", "square", ""])}
    result = EvaluationResult(np.array([0, 1, 0, 1]), np.array([0, 1, 0, 0]), broken_by)
    accuracies = {metric: is_correct.mean() for metric, is_correct in get_correct_masks_by_metric(result).items()}
    assert accuracies == {"clean": 0.75, "Linf 0.1": 0.5, "L2 1": 0.5}
    assert result.robust().tolist() == [True, False, False, False]


@pytest.mark.parametrize("success_count", [0, 1, 37, 100])
def test_compute_wilson_interval_matches_scipy(success_count):
    expected = stats.binomtest(success_count, 100).proportion_ci(method="wilson")
    assert compute_wilson_interval(np.arange(100) < success_count) == pytest.approx((expected.low, expected.high))


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=8))
def test_compute_paired_p_value_matches_enumeration(gains):
    totals = [np.dot(signs, gains) for signs in product([-1, 1], repeat=len(gains))]
    assert compute_paired_p_value(np.array(gains)) == pytest.approx(np.mean(np.array(totals) >= sum(gains)))


def test_decide_release_requires_significant_gain():
    assert (
        decide_on_results(make_result(900, 705), make_result(900, 700)).outcome == "publish"
    )  # five gains and no loss: p = 1/32
    refused = decide_on_results(make_result(900, 704), make_result(900, 700))
    assert refused.outcome == "refuse"
    assert "p = 0.06" in refused.reason


def test_decide_release_counts_group_of_near_duplicates_once():
    assert decide_on_results(make_result(900, 708), make_result(900, 699)).outcome == "publish"
    assert decide_on_results(make_result(900, 708), make_result(900, 699), groups=INDICES // 3).outcome == "refuse"


@pytest.mark.parametrize(("group_count", "expected"), [(250, "refuse"), (5, "refuse"), (4, "publish")])
def test_decide_release_requires_significance_only_with_enough_groups(group_count, expected):
    groups = INDICES % group_count
    verdict = decide_on_results(make_result(900, 701), make_result(900, 700), groups)
    assert verdict.outcome == expected
    assert ("unproven" in verdict.reason) == (expected == "publish")
    assert decide_on_results(make_result(900, 700), make_result(900, 700), groups).outcome == "refuse"


@pytest.mark.parametrize(("best_clean", "expected"), [(900, "publish"), (901, "hold")])
def test_decide_release_measures_regression_from_best_release(best_clean, expected):
    challenger = make_result(880, 800)
    best = make_comparison(challenger, make_result(best_clean), release=1)
    assert decide_on_results(challenger, make_result(895, 700), best_releases=[best]).outcome == expected


def test_decide_release_holds_worst_case_gain_with_regression_on_one_threat():
    verdict = decide_on_results(make_result(900, 800, l2=800), make_result(900, 700, l2=850))
    assert verdict.outcome == "hold"
    assert "L2 1 accuracy of 80.0%" in verdict.reason


@pytest.mark.parametrize(
    ("challenger", "expected"),
    [
        (make_result(900, 500, l2=100), "publish"),
        (make_result(900, 500, l2=99), "refuse"),
        (make_result(850, 450, l2=400), "publish"),
        (make_result(849, 500, l2=400), "hold"),
        (make_result(900, 449, l2=400), "hold"),
    ],
)
def test_decide_release_returns_expected_outcome_with_new_threat(challenger, expected):
    assert decide_on_results(challenger, make_result(900, 500, l2=100), trained_threats=[LINF]).outcome == expected


@pytest.mark.parametrize(
    ("changes", "robust", "expected"),
    [
        (TaskChanges(), 500, "refuse"),
        (TaskChanges(input_change="resized"), 500, "publish"),
        (TaskChanges(input_change="resized"), 499, "hold"),
        (TaskChanges(poison_reason="poisoned"), 480, "publish"),
        (TaskChanges(poison_reason="poisoned"), 479, "hold"),
        (TaskChanges(lost_classes=["stop"]), 600, "hold"),
        (TaskChanges(lost_classes=["stop"]), 400, "hold"),
    ],
)
def test_decide_release_returns_expected_outcome_after_task_change(changes, robust, expected):
    assert decide_on_results(make_result(900, robust), make_result(900, 500), changes=changes).outcome == expected


@pytest.mark.parametrize(
    ("robust", "counts", "expected"),
    [
        (480, SubmissionAccuracy(50, 45, 5, has_new_batch=True), "hold"),
        (500, SubmissionAccuracy(50, 45, 44, has_new_batch=False), "refuse"),
        (500, SubmissionAccuracy(50, 5, 5, has_new_batch=True), "refuse"),
        (600, SubmissionAccuracy(50, 45, 5, has_new_batch=True), "publish"),
        (600, SubmissionAccuracy(50, 44, 45, has_new_batch=False), "publish"),
        (600, SubmissionAccuracy(50, 43, 45, has_new_batch=False), "hold"),
    ],
)
def test_decide_release_returns_expected_outcome_with_submitted_examples(robust, counts, expected):
    assert (
        decide_on_results(make_result(900, robust), make_result(900, 500), submission_accuracy=counts).outcome
        == expected
    )


def test_decide_release_holds_challenger_with_class_regression_under_new_threat():
    challenger = replace(make_result(900), broken_by={LINF: np.where(INDICES % 2 & (INDICES < 900), "", "pgd")})
    verdict = decide_on_results(challenger, make_result(900, 400), trained_threats=[L2])
    assert verdict.outcome == "hold"
    assert "class '0' falls" in verdict.reason


@pytest.mark.parametrize(("lost_count", "expected"), [(9, "publish"), (10, "hold")])
def test_decide_release_corrects_for_class_count(lost_count, expected):
    """Each of 40 classes has 25 images, and 2 ** -10 < 0.05 / 40 < 2 ** -9."""
    labels = INDICES % 40
    champion = EvaluationResult(labels, labels, {LINF: np.where(INDICES < 500, "", "pgd")})
    is_lost = (labels == 7) & (40 * lost_count > INDICES)
    challenger = replace(
        champion, broken_by={LINF: np.where((INDICES < 600) & ~is_lost & ((labels != 7) | (INDICES < 500)), "", "pgd")}
    )
    assert decide_on_results(challenger, champion).outcome == expected


@pytest.mark.parametrize(
    ("labels", "predictions"),
    [(INDICES < 950, np.ones(1000)), (INDICES % 2, np.where(INDICES < 510, INDICES % 2, 1 - INDICES % 2))],
    ids=["majority class", "random"],
)
def test_decide_release_refuses_chance_accuracy(labels, predictions):
    result = EvaluationResult(labels.astype(int), predictions.astype(int), {LINF: np.full(1000, "")})
    for verdict in (
        decide_on_results(result),
        decide_on_results(result, make_result(600, 10), changes=TaskChanges(poison_reason="poisoned")),
    ):
        assert verdict.outcome == "refuse"
        assert "no better than guessing" in verdict.reason


def test_decide_release_refuses_zero_robust_accuracy():
    assert decide_on_results(make_result(990, 0)).outcome == "refuse"
    assert decide_on_results(make_result(990, 1)).outcome == "publish"


@pytest.mark.parametrize(
    ("challenger", "expected_outcome", "has_regression"),
    [
        (make_result(900, 800), "hold", False),
        (make_result(810, 800), "hold", True),
        (make_result(900, 700), "refuse", False),
    ],
)
def test_decide_release_with_approval_holds_only_non_rejected_challengers(challenger, expected_outcome, has_regression):
    verdict = decide_on_results(challenger, make_result(900, 700), require_approval=True)
    assert verdict.outcome == expected_outcome
    assert verdict.has_regression == has_regression


def test_decide_release_reports_first_release_as_reason():
    assert decide_on_results(make_result(900, 500), is_first_release=True).reason == "first release"
