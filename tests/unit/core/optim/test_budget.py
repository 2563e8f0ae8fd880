import numpy as np
import pytest

from hoplite_core.optim import budget
from hoplite_core.optim.budget import TimeBudget


@pytest.mark.parametrize("step_duration_s", [0.001, 0.04, 0.9])
def test_schedule_chunk_uses_time_budget_to_within_one_step(step_duration_s, monkeypatch):
    elapsed_s = 0.0
    monkeypatch.setattr(budget.time, "perf_counter", lambda: elapsed_s)
    time_budget = TimeBudget(duration_s=60)
    progress = []
    for until in (0.2, 0.4, 0.6, 0.8, 1):
        while chunk := time_budget.schedule_chunk(len(progress), elapsed_s, until):
            progress += chunk
            elapsed_s += step_duration_s * len(chunk)
    assert elapsed_s == pytest.approx(60, abs=1.01 * step_duration_s)
    np.testing.assert_allclose(progress, np.arange(len(progress)) * step_duration_s / 60, atol=1e-6)
