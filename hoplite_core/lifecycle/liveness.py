"""Liveness of the cycle and the scheduler, from marker files that record their processes. No server is contacted."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, cast

from hoplite_core.utils import processes
from hoplite_core.utils.filesystem import exists
from hoplite_core.workspace.layout import Workspace

ScheduleState = Literal["active", "paused", "unreachable", "stopped"]
INACTIVE_SCHEDULE_REASONS: dict[ScheduleState, str] = {
    "paused": "the schedule is paused in Prefect",
    "unreachable": "`hoplite up` cannot reach Prefect",
    "stopped": "`hoplite up` is not running",
}


def register_schedule_state(workspace: Workspace, state: ScheduleState) -> AbstractContextManager[None]:
    """Record `state` for other processes until the block ends or this process exits."""
    return processes.register_service(_get_schedule_path(workspace), {"state": state})


def get_schedule_state(workspace: Workspace) -> ScheduleState:
    """Return the state recorded by the running scheduler of `workspace`, or "stopped" if no scheduler is running."""
    return cast(ScheduleState, processes.discover_service(_get_schedule_path(workspace)).get("state", "stopped"))


def register_cycle(workspace: Workspace, cycle_id: str) -> AbstractContextManager[None]:
    """Create the marker file for `cycle_id` during the block. The file remains if the process crashes."""
    return processes.register_service(_get_cycle_marker_path(workspace), {"cycle": cycle_id})


def is_cycle_running(workspace: Workspace) -> bool:
    """Return True if the process recorded in the cycle marker of `workspace` is running."""
    return bool(processes.discover_service(_get_cycle_marker_path(workspace)))


def has_cycle_crashed(workspace: Workspace) -> bool:
    """Return True if `workspace` has a cycle marker whose process no longer exists."""
    return not is_cycle_running(workspace) and exists(_get_cycle_marker_path(workspace))


def delete_cycle_marker(workspace: Workspace, cycle_id: str) -> None:
    """Delete the cycle marker of `workspace` if the marker records `cycle_id`. Call before an intentional exit."""
    marker_path = _get_cycle_marker_path(workspace)
    if processes.discover_service(marker_path).get("cycle") == cycle_id:
        marker_path.unlink(missing_ok=True)


def _get_schedule_path(workspace: Workspace) -> Path:
    return workspace.scratch_directory / "schedule.json"


def _get_cycle_marker_path(workspace: Workspace) -> Path:
    return workspace.scratch_directory / "cycle.json"
