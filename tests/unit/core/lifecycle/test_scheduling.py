"""Allocating a cycle's training budget among hoplites."""

from dataclasses import replace
from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.lifecycle.history import RunHistory, RunSummary
from hoplite_core.lifecycle.scheduling import MAX_DEFERRALS, BudgetRequest, allocate_budgets, estimate_gain


def make_history(*summary_fields):
    summaries = [RunSummary(cycle_id="", ended_at=datetime.now(UTC), **fields) for fields in summary_fields]
    return RunHistory(summaries=summaries)


def test_allocate_budgets_ranks_by_gain_per_second_and_uses_sufficient_remainder():
    requests = {
        "slow": BudgetRequest(0.04, 1000),
        "fast": BudgetRequest(0.02, 100),
        "urgent": BudgetRequest(0.01, 300, is_urgent=True),
    }
    assert list(allocate_budgets(requests, 650).items()) == [("urgent", 300), ("fast", 100), ("slow", 250)]
    assert allocate_budgets(requests, 649) == {"urgent": 300, "fast": 100}
    assert allocate_budgets({"slow": requests["slow"]}, 10) == {"slow": 10}
    assert list(allocate_budgets(requests, None).items()) == [("urgent", 300), ("slow", 1000), ("fast", 100)]


def test_allocate_budgets_charges_nothing_for_trained_run():
    requests = {"trained": BudgetRequest(1, 600, is_urgent=True, is_trained=True), "new": BudgetRequest(0, 600)}
    assert allocate_budgets(requests, 600) == {"trained": 600, "new": 600}


@given(
    st.lists(st.builds(BudgetRequest, st.floats(0, 1), st.integers(1, 7200), st.booleans()), min_size=1, max_size=8),
    st.integers(1, 7200),
)
def test_allocate_budgets_respects_total_and_starves_no_hoplite(initial_requests, total_budget_s):
    requests = {str(index): request for index, request in enumerate(initial_requests)}
    for _ in range(30):
        budgets = allocate_budgets(requests, total_budget_s)
        requests = {
            name: replace(request, deferral_count=0 if name in budgets else request.deferral_count + 1)
            for name, request in requests.items()
        }
        assert 0 < sum(budgets.values()) <= total_budget_s
        assert max(request.deferral_count for request in requests.values()) < MAX_DEFERRALS + len(requests)


def test_estimate_gain_adds_recent_gains_new_images_and_deferrals():
    runs = [{"status": "refused", "validation_gain": gain} for gain in (0.5, 0.03, -0.2, 0.03)]
    history = make_history(*runs, {"status": "deferred"})
    assert round(estimate_gain(history, new_image_fraction=0.5), 6) == 0.075


def test_count_attempts_counts_only_same_retrain_reason():
    earlier_runs = [{"status": "refused"}] * 5
    history = make_history(*earlier_runs, {"status": "refused", "retrain_reason": "threat"}, {"status": "deferred"})
    assert history.count_attempts("threat") == 1
    assert history.count_attempts("poison") == 0
    assert history.consecutive_refusals == 6
