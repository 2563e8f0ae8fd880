"""The flows that `hoplite up` deploys. Each run is a new process, so it loads the current settings and plug-ins."""

import contextvars
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from threading import Event, Lock, Thread
from typing import Any, NoReturn
from uuid import UUID

from prefect import Flow, State, flow
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import PrefectSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from hoplite_core.errors import HopliteError, UsageError, format_error
from hoplite_core.lifecycle import liveness
from hoplite_core.lifecycle.alerts import alert_on_failure, send_alert
from hoplite_core.lifecycle.status import get_fleet_status, record_crash, record_cycle_problems, track_cycle
from hoplite_core.utils.filesystem import exists
from hoplite_core.utils.progress import redirect_output
from hoplite_core.workspace.layout import Workspace, WorkspaceBusyError
from hoplite_core.workspace.settings import read_alert_settings
from hoplite_flows import run_states
from hoplite_flows.prefect_server import CYCLE_FLOW, HEARTBEAT_FLOW, prune_flow_runs
from hoplite_flows.results import CycleResult, create_cycle_id
from hoplite_flows.run_states import MAX_QUEUE_TIME, POLL_INTERVAL_S

# `hoplite run` executes the same flow in its own process. It has already taken the lock and started the services, so
# it sets this to a function that only runs the cycle.
local_cycle = contextvars.ContextVar[Callable[[], CycleResult] | None]("local_cycle", default=None)

_exit_lock = Lock()


def _get_local_cycle() -> Callable[[], CycleResult] | None:
    """Read `local_cycle`. Prefect pickles a flow with the globals that it names, and a `ContextVar` is unpicklable."""
    return local_cycle.get()


def _handle_crash(flow: Flow[..., Any], run: FlowRun, state: State[Any]) -> None:
    if _get_local_cycle():  # `hoplite run` reports its own failure
        return
    workspace = Workspace.from_environment()
    if flow.name == CYCLE_FLOW:
        record_crash(workspace)
    run_states.finalize_crashed_tasks(run.id)
    lines = [state.message or "The process exited.", "The next run resumes after the completed stages."]
    send_alert(workspace, read_alert_settings(workspace.settings_file), f"a run of {flow.name} crashed", lines)


@flow(name=CYCLE_FLOW, flow_run_name=create_cycle_id, persist_result=False, on_crashed=[_handle_crash])
def cycle(hoplites: list[str] = [], budget: str = "", from_scratch: bool = False) -> State[Any] | None:  # noqa: B006
    """Clean, probe, generate, train, evaluate, register, gate, package and publish.

    Args:
        hoplites: The hoplites to run. If empty, all of them.
        budget: Training time for each hoplite, such as 90s or 10m. If empty, each uses its own setting.
        from_scratch: Train from random initial weights instead of the champion's.
    """
    run_local = _get_local_cycle()
    result = run_local() if run_local else _run_deployed_cycle(hoplites, budget, from_scratch)
    if isinstance(result, State):
        return result
    return Failed(message=" ".join(result.errors)) if result.errors else None


def _run_deployed_cycle(hoplites: list[str], budget: str, from_scratch: bool) -> CycleResult | State[Any]:
    """Acquire the cycle lock, connect to Ray and call `run_cycle`. Return a final state if the cycle cannot run."""
    from hoplite_core.lifecycle.preflight import resolve_cycle_settings

    # The workspace is not a parameter, since anyone who can start a run could then choose any directory.
    workspace = Workspace.from_environment()
    cycle_id = str(flow_run.name)
    _exit_with_runner()
    with ExitStack() as stack:
        try:
            with alert_on_failure(workspace, f"cycle {cycle_id} could not run"):
                _acquire_cycle_lock(stack, workspace)
                settings = resolve_cycle_settings(workspace, hoplites, budget.strip() or None)
                if not settings.hoplites:
                    return Cancelled(message="There are no hoplites yet. Add one with `hoplite add`.")
                stack.enter_context(track_cycle(workspace, cycle_id))
                stack.enter_context(redirect_output(workspace.get_log_file(cycle_id)))
                stack.enter_context(_watch_for_stop(workspace))
                from hoplite_flows.cycle import run_cycle
                from hoplite_flows.cycle_context import CycleContext
                from hoplite_tasks.ray_backend.cluster import connect_to_ray

                stack.enter_context(connect_to_ray(workspace, settings.ray))
                result = run_cycle(CycleContext.create(workspace, settings, cycle_id, from_scratch=from_scratch))
        except WorkspaceBusyError as error:
            return Cancelled(message=str(error))
        except Exception as error:
            if not isinstance(error, UsageError):
                record_cycle_problems(workspace, [format_error(error)])
            if not isinstance(error, HopliteError | OSError):
                raise
            return Failed(message=format_error(error))
        except PrefectSignal as signal:
            _exit_stopped_run(workspace, signal)
        except BaseException:
            # Exit at once: the stage threads would otherwise continue without the lock, and they are crash-safe.
            try:
                _exit_if_run_stopped(workspace)  # the runner cancels with SIGTERM
            finally:
                os._exit(1)
    return result


@contextmanager
def _watch_for_stop(workspace: Workspace) -> Iterator[None]:
    """Poll the flow run's state in a thread, and exit mid-stage on a stop, which Prefect does only for Cancel."""
    finished = Event()

    def poll_state() -> None:
        while not finished.wait(POLL_INTERVAL_S):
            _exit_if_run_stopped(workspace)

    thread = Thread(target=contextvars.copy_context().run, args=[poll_state], daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()  # otherwise it could mistake the run's own final state for a stop


def _exit_if_run_stopped(workspace: Workspace) -> None:
    try:
        run_states.raise_if_stopped()
    except run_states.FlowRunStopped as signal:
        _exit_stopped_run(workspace, signal)


def _exit_stopped_run(workspace: Workspace, signal: PrefectSignal) -> NoReturn:
    """Finalize the flow run stopped by `signal`, and exit with status 0: the runner reports non-zero as a crash."""
    with _exit_lock:
        try:
            liveness.delete_cycle_marker(workspace, str(flow_run.name))
            reason = run_states.describe_stop(signal)
            print(reason, flush=True)
            run_states.finalize_stopped_run(UUID(flow_run.id), reason)
        finally:
            os._exit(0)


def _acquire_cycle_lock(stack: ExitStack, workspace: Workspace) -> None:
    """Enter the cycle lock on `stack`. Only an on-time scheduled run waits, so a short manual run cannot cancel it."""
    is_on_time = (
        datetime.now(UTC) - flow_run.scheduled_start_time < MAX_QUEUE_TIME and "auto-scheduled" in flow_run.tags
    )
    if not is_on_time:
        stack.enter_context(workspace.lock_cycle())
        return
    with workspace.acquire_lock("queue", "An earlier scheduled cycle is already waiting for the cycle lock."):
        try:
            stack.enter_context(workspace.lock_cycle(timeout_s=MAX_QUEUE_TIME.total_seconds()))
        except WorkspaceBusyError:
            raise HopliteError(
                "Another cycle was still running an hour after this one was due. Cancel the running cycle if "
                "unresponsive, or set schedule.budget."
            ) from None


@flow(name=HEARTBEAT_FLOW, flow_run_name=create_cycle_id, persist_result=False, on_crashed=[_handle_crash])
def heartbeat() -> None:
    """Re-sign the metadata, reconcile the bucket and MLflow with the ledger, and alert on the fleet's problems."""
    from hoplite_core.delivery.repository.operations import publish_workspace
    from hoplite_flows.task_runner import TaskRunner
    from hoplite_tasks.mlflow_backend.registry import Registry

    workspace = Workspace.from_environment()
    task_runner = TaskRunner()
    _exit_with_runner()
    # After downtime all missed heartbeats start together, and the lock lets only one run.
    with (
        suppress(WorkspaceBusyError),
        alert_on_failure(workspace, "the heartbeat failed"),
        workspace.acquire_lock("heartbeat", ""),
    ):
        if exists(workspace.ledger_file):
            task_runner.run("re-sign metadata", publish_workspace, workspace)
        settings = workspace.read_settings()
        fleet = get_fleet_status(workspace)
        if lines := [*fleet.problems, *fleet.reminders]:
            send_alert(workspace, settings.alerts, "the fleet needs attention", lines)
        task_runner.run("reconcile the registry", Registry(workspace).reconcile)
        prune_flow_runs(settings, HEARTBEAT_FLOW)


def _exit_with_runner() -> None:
    """Start a daemon thread that exits this process when the parent process, the Prefect runner, exits."""

    def wait_for_runner() -> None:
        if runner := multiprocessing.parent_process():
            runner.join()
            os._exit(1)

    Thread(target=wait_for_runner, daemon=True).start()
