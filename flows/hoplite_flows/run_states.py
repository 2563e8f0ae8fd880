"""Consistency between a flow run's process and its state in Prefect, either of which can end without the other."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from time import sleep
from typing import cast
from uuid import UUID

import httpx
from prefect import State, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound, Pause, PrefectSignal
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Crashed

POLL_INTERVAL_S = 3
MAX_QUEUE_TIME = timedelta(hours=1)  # how long a scheduled cycle waits for the cycle lock
_MAX_READ_RETRIES = 2  # 6 s in all; with the default, an outage would delay each stage by a minute
_ACTIVE_STATE_TYPES = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING, StateType.PAUSED]


class FlowRunStopped(Abort):
    """The run was stopped in Prefect. Not an `Exception`, so no stage's error handling absorbs it."""


def raise_if_stopped() -> None:
    """Raise `FlowRunStopped` if the current flow run was deleted, cancelled, suspended or given a final state.

    Blocks while the run is paused without rescheduling. Returns if Prefect is unreachable: stages do not need it.
    """
    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        return
    client = cast(SyncPrefectClient, context.client)  # the flows are synchronous
    while True:
        try:
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: _MAX_READ_RETRIES}):
                state = client.read_flow_run(context.flow_run.id).state
        except ObjectNotFound:
            raise FlowRunStopped("The run was deleted in Prefect.") from None
        except httpx.HTTPError:
            return
        if state is None or state.is_running():
            return
        if not state.is_paused() or _is_suspended(state):
            raise FlowRunStopped(f"The run's state was set to {state.name} in Prefect.")
        sleep(POLL_INTERVAL_S)


def describe_stop(signal: PrefectSignal) -> str:
    """Return the reason for `signal` as a sentence."""
    return "The run was paused in Prefect." if isinstance(signal, Pause) else str(signal)


def finalize_stopped_run(flow_run_id: UUID, reason: str) -> None:
    """Cancel the active task runs of `flow_run_id` with `reason`, and also the flow run unless resumable or final."""
    with suppress(ObjectNotFound, httpx.HTTPError), get_client(sync_client=True) as client:
        run = client.read_flow_run(flow_run_id)
        _finalize_task_runs(client, flow_run_id, Cancelled(message=reason))
        if run.state and (run.state.is_cancelling() or not (run.deployment_id or run.state.is_final())):
            client.set_flow_run_state(flow_run_id, Cancelled(message=reason), force=True)


def finalize_crashed_tasks(flow_run_id: UUID) -> None:
    """Set the state of each active task run of `flow_run_id` to Crashed."""
    with suppress(ObjectNotFound, httpx.HTTPError), get_client(sync_client=True) as client:
        _finalize_task_runs(client, flow_run_id, Crashed(message="The flow run's process exited."))


def list_active_runs(client: SyncPrefectClient, flow_names: list[str]) -> list[FlowRun]:
    """List the pending, running, cancelling or paused runs of `flow_names`, excluding suspended runs."""
    state_filter = filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=_ACTIVE_STATE_TYPES))
    runs = client.read_flow_runs(
        flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=flow_names)),
        flow_run_filter=filters.FlowRunFilter(state=state_filter),
    )
    return [run for run in runs if run.state and not _is_suspended(run.state)]


def may_be_queued(run: FlowRun) -> bool:
    """Return True if `run` is a deployment run recent enough that its process may not hold the flow's lock yet."""
    return bool(run.deployment_id and run.state and datetime.now(UTC) - run.state.timestamp < 2 * MAX_QUEUE_TIME)


def finalize_orphaned_runs(client: SyncPrefectClient, runs: Iterable[FlowRun]) -> None:
    """Set the orphaned `runs` and their active task runs to Crashed, or to Cancelled if cancellation was requested."""
    for run in runs:
        create_state = Cancelled if run.state and run.state.is_cancelling() else Crashed
        state: State[object] = create_state(message="The process exited before the run finished.")
        with suppress(ObjectNotFound):
            _finalize_task_runs(client, run.id, state)
            client.set_flow_run_state(run.id, state, force=True)


def _finalize_task_runs(client: SyncPrefectClient, flow_run_id: UUID, state: State[object]) -> None:
    run_filter = filters.TaskRunFilter(
        flow_run_id=filters.TaskRunFilterFlowRunId(any_=[flow_run_id]),
        state=filters.TaskRunFilterState(
            type=filters.TaskRunFilterStateType(any_=[*_ACTIVE_STATE_TYPES, StateType.SCHEDULED])
        ),
    )
    for task_run in client.read_task_runs(task_run_filter=run_filter):
        client.set_task_run_state(task_run.id, state.fresh_copy(), force=True)


def _is_suspended(state: State[object]) -> bool:
    """Return True if `state` is a pause that resumes in a new process, as after Pause in Prefect's UI."""
    return state.is_paused() and bool(state.state_details.pause_reschedule or state.name == "Suspended")
