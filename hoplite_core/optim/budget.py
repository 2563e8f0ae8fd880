"""Training budgets: wall time, or a step count for reproducible runs.

A budget schedules steps in short chunks, and represents each step by the run's progress in [0, 1] at its start. The
loop therefore reads the clock, and synchronizes with a GPU, only between chunks.
"""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_CHUNK_DURATION_S = 0.25
_MAX_CHUNK_STEPS = 20


class _Chunk(NamedTuple):
    start_time: float
    step_count: int


@dataclass
class TimeBudget:
    """A wall-time budget of `duration_s`, of which `reserved_s` (at most half) is left for the final validation."""

    duration_s: float
    reserved_s: float = 0.0
    _previous_chunk: _Chunk | None = field(default=None, init=False)

    def schedule_chunk(self, completed_steps: int, elapsed_s: float, until: float) -> list[float]:
        """Return the progress of each step in the next chunk, or an empty list once progress reaches `until`.

        The step duration is measured from the previous call, so the caller must run each chunk before it calls again.
        """
        now = time.perf_counter()
        available_s = max(self.duration_s - self.reserved_s, self.duration_s / 2)
        remaining_s = until * available_s - elapsed_s
        previous = self._previous_chunk
        step_duration_s = (now - previous.start_time) / previous.step_count if previous else 0.0
        if remaining_s <= step_duration_s / 2 and completed_steps:
            self._previous_chunk = None
            return []
        step_count = 1
        if previous:
            affordable_steps = math.floor(min(remaining_s, _MAX_CHUNK_DURATION_S) / step_duration_s)
            step_count = max(1, min(2 * previous.step_count, affordable_steps))
        self._previous_chunk = _Chunk(now, step_count)
        return [min(1.0, (elapsed_s + step * step_duration_s) / available_s) for step in range(step_count)]


@dataclass
class StepBudget:
    """A budget of exactly `steps` steps, with the interface of `TimeBudget`. Durations are ignored."""

    steps: int
    reserved_s: float = 0.0

    def schedule_chunk(self, completed_steps: int, elapsed_s: float, until: float) -> list[float]:
        """Return the progress of each step in the next chunk, or an empty list once progress reaches `until`."""
        end_step = min(completed_steps + _MAX_CHUNK_STEPS, math.ceil(until * self.steps - 1e-9))
        return [step / self.steps for step in range(completed_steps, end_step)]


Budget = TimeBudget | StepBudget
