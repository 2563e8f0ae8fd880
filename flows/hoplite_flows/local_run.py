"""Running one cycle in this process, for `hoplite run`. Missing services are started for the cycle's duration.

Prefect is imported inside functions, because it reads its configuration from the environment on import.
"""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import cast
from uuid import UUID

from hoplite_core.delivery.repository.operations import check_bucket
from hoplite_core.errors import HopliteError, format_error
from hoplite_core.lifecycle import preflight
from hoplite_core.lifecycle.alerts import alert_on_failure
from hoplite_core.lifecycle.registration import STARTER_NAME, register_starter_hoplite
from hoplite_core.lifecycle.status import track_cycle
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings, parse_duration
from hoplite_flows import prefect_server
from hoplite_flows.results import CycleResult, create_cycle_id
from hoplite_tasks.dvc_backend.remote import open_remote
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.ray_backend.cluster import connect_to_ray

_TASK_RECORD_TIMEOUT_S = 10
_TASK_RECORD_POLL_INTERVAL_S = 0.1


def run_local_cycle(
    workspace: Workspace,
    names: Sequence[str],
    *,
    budget: str | None,
    from_scratch: bool,
    on_warning: Callable[[str], None],
    monitor: Callable[[Path], AbstractContextManager[object]],
) -> CycleResult:
    """Check the workspace, take its cycle lock and run one cycle. An empty workspace gets the starter hoplite.

    Args:
        workspace: The provider's workspace.
        names: The hoplites to run. If it is empty, all are run.
        budget: A duration that replaces each hoplite's `budget`.
        from_scratch: Whether to train without the champions' weights.
        on_warning: Called before the cycle starts, for each hoplite whose sources are missing.
        monitor: Given the path of the cycle's log, returns a context manager that is active while the cycle runs.

    Raises:
        HopliteError: The cycle cannot run for any hoplite. An alert is sent too.
        SystemExit: The flow run was stopped in Prefect. Stage threads may still be running, as after Ctrl-C.
    """
    with alert_on_failure(workspace, "the cycle could not run"):
        settings = _check_workspace(workspace, names, budget, on_warning)
        cycle_id = create_cycle_id()
        with workspace.lock_cycle(), monitor(workspace.get_log_file(cycle_id)):
            return run_flow(workspace, settings, cycle_id, from_scratch=from_scratch)


def run_flow(workspace: Workspace, settings: Settings, cycle_id: str, *, from_scratch: bool) -> CycleResult:
    """Start the services, and run the cycle as a Prefect flow. The caller holds the cycle lock."""
    first_name = next(iter(settings.hoplites))
    report_progress(ProgressEvent("starting Prefect, Ray and MLflow", hoplite=first_name))
    with track_cycle(workspace, cycle_id), _start_services(workspace, settings):
        result = _call_flow(workspace, settings, cycle_id, from_scratch=from_scratch)
    if result is None:
        raise SystemExit(1)  # outside `track_cycle`, which would record it as a crash
    return result


def _check_workspace(
    workspace: Workspace, names: Sequence[str], budget: str | None, on_warning: Callable[[str], None]
) -> Settings:
    """Return the cycle's settings. Errors in the arguments and the stores are raised before anything is written."""
    if budget is not None:
        parse_duration(budget)
    settings = workspace.read_settings()
    preflight.check_hoplite_names(workspace, names, settings.hoplites or [STARTER_NAME])
    check_bucket(workspace)
    open_remote(workspace)
    if not settings.hoplites:
        register_starter_hoplite(workspace)
        settings = workspace.read_settings()

    settings = preflight.resolve_cycle_settings(workspace, names, budget, settings)
    for name, hoplite in settings.hoplites.items():
        preflight.check_method_names(workspace, name, hoplite)
    source_errors = preflight.list_missing_sources(workspace, settings)
    if len(source_errors) == len(settings.hoplites):
        raise HopliteError(" ".join(source_errors))
    for error in source_errors:
        on_warning(f"{error} The other hoplites continue.")
    return settings


@contextmanager
def _start_services(workspace: Workspace, settings: Settings) -> Iterator[None]:
    """Start Prefect, Ray and MLflow concurrently, because each takes seconds, mostly in another process."""
    with ExitStack() as stack:
        # Ray's workers import from the working directory, which must not contain the user's modules.
        stack.enter_context(chdir(prefect_server.ensure_prefect_home(workspace)))
        server = None
        if prefect_server.configure_client(workspace, settings):
            prefect_server.check_server()
        else:
            password = secrets.token_hex(16)  # other users of this machine can connect to loopback too
            server, variables = stack.enter_context(
                prefect_server.run_server(workspace, "127.0.0.1", 0, password, temporary=True)
            )
            os.environ.update(variables)
        stack.enter_context(connect_to_ray(workspace, settings.ray))
        executor.warm_up_workers(len(settings.hoplites))

        import_module("hoplite_flows.cycle")  # torch and Prefect load while the server starts
        from hoplite_tasks.mlflow_backend.registry import Registry

        with suppress(HopliteError):  # the flow reports it
            Registry(workspace).check_connection()
        if server:
            server.wait_until_ready()
        yield


def _call_flow(workspace: Workspace, settings: Settings, cycle_id: str, *, from_scratch: bool) -> CycleResult | None:
    """Return the cycle's result, or None if the flow run was stopped in Prefect before it had one."""
    from prefect.exceptions import PrefectSignal
    from prefect.runtime import flow_run

    from hoplite_flows import deployments
    from hoplite_flows.cycle import run_cycle
    from hoplite_flows.cycle_context import CycleContext
    from hoplite_flows.run_states import describe_stop, finalize_stopped_run

    result: CycleResult | None = None
    flow_run_id: UUID | None = None

    def run_in_flow() -> CycleResult:
        nonlocal result, flow_run_id
        flow_run_id = UUID(flow_run.id)
        result = run_cycle(CycleContext.create(workspace, settings, cycle_id, from_scratch=from_scratch))
        return result

    flow = deployments.cycle.with_options(flow_run_name=cycle_id)
    try:
        with deployments.local_cycle.set(run_in_flow):
            state = flow(list(settings.hoplites), from_scratch=from_scratch, return_state=True)
        _wait_for_task_records(cast(UUID, state.state_details.flow_run_id))
        state.result()
    except PrefectSignal as signal:
        reason = describe_stop(signal)
        if flow_run_id:
            finalize_stopped_run(flow_run_id, reason)
        if result is None:
            report_progress(ProgressEvent(reason, hoplite=next(iter(settings.hoplites)), is_result=True))
    except Exception as error:
        if result is None:  # once the cycle is complete, a failure to record it in Prefect changes nothing
            details = format_error(error, workspace.get_log_file(cycle_id))
            raise HopliteError(f"Cycle {cycle_id} was aborted. {details}") from error
    return result


def _wait_for_task_records(flow_run_id: UUID) -> None:
    """Wait until the server has the last task's final state. Task states that are in transit when it stops are lost."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.client.schemas.sorting import TaskRunSort
    from prefect.events.worker import EventsWorker

    from hoplite_flows.cycle import LAST_TASK_NAME

    EventsWorker.drain_all()
    deadline = time.monotonic() + _TASK_RECORD_TIMEOUT_S
    flow_run_filter = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            tasks = client.read_task_runs(flow_run_filter=flow_run_filter, sort=TaskRunSort.END_TIME_DESC, limit=1)
            if tasks and tasks[0].name == LAST_TASK_NAME and tasks[0].end_time:
                return
            time.sleep(_TASK_RECORD_POLL_INTERVAL_S)
