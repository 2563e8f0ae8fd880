"""Allocating a cycle's training budget: first to the hoplites with the highest expected gain per second."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.lifecycle.history import RunHistory, VulnerabilityReport

if TYPE_CHECKING:  # `hoplite fleet` imports this module, and needs none of these
    from hoplite_core.datasets.dataset import Dataset
    from hoplite_core.lifecycle.resume import ResumableRun
    from hoplite_core.lifecycle.run_context import RunContext

MAX_GAIN = 1.0
MAX_DEFERRALS = 7  # in a row, after which a hoplite comes first whatever its expected gain

_DEFAULT_GAIN = 0.03  # a second run usually gains a few points
_NEW_IMAGES_GAIN = 0.1  # if all training images are new
_GAIN_PER_DEFERRAL = 0.005
_AVERAGED_RUN_COUNT = 3
_MIN_URGENT_SEVERITY = 0.02
_SEVERITY_DECAY_PER_ATTEMPT = 0.25
_MIN_BUDGET_FRACTION = 0.25  # of the hoplite's own budget. With less, a challenger rarely passes the gate


@dataclass(frozen=True)
class BudgetRequest:
    """A hoplite's request for training time.

    Attributes:
        expected_gain: A heuristic estimate of the gain in robust accuracy, used only for ranking.
        budget_s: The requested training time.
        is_urgent: Whether the hoplite has no usable champion, a new vulnerability or an interrupted run.
        retrain_reason: Why the champion must be replaced, or None.
        deferral_count: The number of consecutive cycles in which the hoplite was deferred.
        is_trained: Whether the interrupted run has finished training, and so uses none of the cycle's budget.
        was_interrupted: Whether that run was interrupted again without progress, and so may be what kills the cycle.
    """

    expected_gain: float
    budget_s: float
    is_urgent: bool = False
    retrain_reason: str | None = None
    deferral_count: int = 0
    is_trained: bool = False
    was_interrupted: bool = False


def allocate_budgets(requests: Mapping[str, BudgetRequest], total_budget_s: float | None) -> dict[str, float]:
    """Return the training budget in seconds for each of `requests`, in training order. Omitted hoplites are deferred.

    If `total_budget_s` is None, every request is granted in full.
    """

    def get_sort_key(name: str) -> tuple[float, ...]:
        request = requests[name]
        overdue_count = request.deferral_count if request.deferral_count >= MAX_DEFERRALS else 0
        gain_per_second = request.expected_gain / request.budget_s if total_budget_s else 0
        return request.was_interrupted, -overdue_count, not request.is_urgent, -gain_per_second

    budgets = {}
    remaining_s = total_budget_s or math.inf
    for name in sorted(requests, key=get_sort_key):
        request = requests[name]
        budget_s = min(request.budget_s, remaining_s)
        if request.is_trained:
            budgets[name] = request.budget_s
        elif budget_s == total_budget_s or budget_s >= max(1, _MIN_BUDGET_FRACTION * request.budget_s):
            budgets[name] = budget_s
            remaining_s -= budget_s
    return budgets


def build_budget_request(
    context: RunContext, dataset: Dataset, vulnerabilities: VulnerabilityReport | None, resumable: ResumableRun
) -> BudgetRequest:
    """Estimate the gain from training a hoplite, given its champion, its history and any interrupted run."""
    champion = context.get_compatible_champion(dataset)
    retrain_reason = None
    severity = 0.0
    new_image_fraction = 0.0
    if context.poison_reason:
        retrain_reason = context.poison_reason
        severity = MAX_GAIN
    elif champion is None:
        next_release = Ledger(context.workspace.ledger_file).get_next_release_number(context.name)
        retrain_reason = f"no compatible champion before release {next_release}"
        severity = MAX_GAIN
    else:
        new_image_fraction = max(0, 1 - champion.record.training_image_count / len(dataset.train))
        if vulnerabilities:
            retrain_reason = f"release {vulnerabilities.release} predates {', '.join(vulnerabilities.changes)}"
            severity = vulnerabilities.severity

    if resumable.is_resumed:
        return BudgetRequest(
            expected_gain=MAX_GAIN,
            budget_s=resumable.budget_s,
            is_urgent=True,
            retrain_reason=retrain_reason,
            is_trained=resumable.has_finished_training(),
            was_interrupted=resumable.interruption_count > 0,
        )
    # Each unsuccessful attempt lowers the priority, so that an unfixable champion cannot starve the other hoplites.
    history = RunHistory.read(context.workspace.get_history_file(context.name))
    attempt_count = history.count_attempts(retrain_reason) if retrain_reason else 0
    repair_gain = severity * _SEVERITY_DECAY_PER_ATTEMPT**attempt_count
    return BudgetRequest(
        expected_gain=repair_gain + estimate_gain(history, new_image_fraction),
        budget_s=context.settings.budget,
        is_urgent=severity >= _MIN_URGENT_SEVERITY and attempt_count == 0,
        retrain_reason=retrain_reason,
        deferral_count=history.consecutive_deferrals,
    )


def estimate_gain(history: RunHistory, new_image_fraction: float) -> float:
    """Estimate the gain in robust accuracy over a champion that has no known defect.

    `new_image_fraction` is the fraction of the training images that were added after the champion's release.
    """
    gains = [max(0.0, summary.validation_gain) for summary in history.summaries if summary.validation_gain is not None]
    recent_gain = fmean(gains[-_AVERAGED_RUN_COUNT:]) if gains else _DEFAULT_GAIN
    return recent_gain + _NEW_IMAGES_GAIN * new_image_fraction + _GAIN_PER_DEFERRAL * history.consecutive_deferrals
