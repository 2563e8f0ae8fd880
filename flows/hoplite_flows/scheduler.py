"""The process of `hoplite up` that keeps Prefect's deployments in sync with hoplite.toml and starts their runs.

hoplite.toml is the source of truth for the schedules. Only their paused state is owned by Prefect.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated, Any
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.services import critical_service_loop
from pydantic import Field

from hoplite_core.errors import format_error
from hoplite_core.lifecycle import liveness
from hoplite_core.lifecycle.alerts import send_alert
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings
from hoplite_flows import run_states
from hoplite_flows.deployments import cycle, heartbeat
from hoplite_flows.prefect_server import CYCLE_FLOW, HEARTBEAT_FLOW, RUNNER_READY_LINE
from hoplite_flows.run_states import POLL_INTERVAL_S

_MAX_FAILED_POLLS = 1440  # each takes about a minute
_SCHEDULE_SLUG = "hoplite"
_OWNERSHIP_NOTE = (
    "Edits to schedules or default parameters in Prefect are reverted; pausing is kept. "
    "Set the schedule under `[schedule]` in hoplite.toml."
)


async def serve_deployments() -> None:
    """Deploy the cycle and heartbeat flows, and start their scheduled runs until the process is stopped."""
    configure_poll_retries()
    runner = Runner("hoplite", query_seconds=POLL_INTERVAL_S, pause_on_shutdown=False)
    async with get_client() as client:
        scheduler = _Scheduler(runner, client, Workspace.from_environment())
        await scheduler.reconcile()
        await asyncio.to_thread(scheduler.finalize_orphaned_runs)
        print(RUNNER_READY_LINE, flush=True)
        reconciliation = asyncio.create_task(scheduler.run_reconcile_loop())
        await runner.start()
        reconciliation.cancel()


def configure_poll_retries() -> None:
    """Raise the runner's limit of failed polls to `_MAX_FAILED_POLLS`, about a day. Uses a private Prefect API.

    By default, three failed polls stop the runner and its running cycle, although the stages do not need Prefect.
    """
    from prefect.runner import _scheduled_run_poller

    service_loop = partial(critical_service_loop, consecutive=_MAX_FAILED_POLLS)
    _scheduled_run_poller.critical_service_loop = service_loop  # type: ignore[attr-defined]


def set_hoplite_choices(flow: Flow[..., Any], names: Sequence[str]) -> None:
    """Set `names` as the enum values of the `hoplites` parameter of `flow`, for Prefect's run form.

    Relies on undocumented behaviour: Prefect rebuilds the form from the function's annotations at each deployment.
    """
    choices: dict[str, Any] = {"enum": list(names)} if names else {}
    flow.fn.__annotations__["hoplites"] = list[Annotated[str, Field(json_schema_extra=choices)]]


class _Scheduler:
    """The reconciler of both deployments, which also records the schedule's state for other commands."""

    def __init__(self, runner: Runner, client: PrefectClient, workspace: Workspace) -> None:
        self._workspace = workspace
        self._settings = workspace.read_settings()
        deployment_name = _get_deployment_name(workspace, self._settings)
        self._cycle = ScheduledDeployment(runner, client, cycle, deployment_name)
        self._heartbeat = ScheduledDeployment(runner, client, heartbeat, deployment_name)
        self._deployed_names: list[str] | None = None
        self._state: liveness.ScheduleState = "stopped"
        self._state_registration = ExitStack()

    async def reconcile(self) -> None:
        """Apply the current settings to both deployments, and send an alert for each edit that this reverts."""
        names = list(self._settings.hoplites)
        schedule = self._settings.schedule
        set_hoplite_choices(cycle, names)
        for deployment, cron in ((self._cycle, schedule.cron), (self._heartbeat, schedule.heartbeat)):
            reverted_edit = await deployment.reconcile(cron, schedule.timezone, force=names != self._deployed_names)
            if reverted_edit:
                await self._send_alert("a schedule edit in Prefect was reverted", [reverted_edit, _OWNERSHIP_NOTE])
        self._deployed_names = names
        self._set_state("paused" if self._cycle.is_paused else "active")

    def finalize_orphaned_runs(self) -> None:
        """Set a final state on the flow runs orphaned by an earlier runner. Call before this runner starts."""
        deployment_ids = {self._cycle.id, self._heartbeat.id}
        with get_client(sync_client=True) as client:
            runs = run_states.list_active_runs(client, [CYCLE_FLOW, HEARTBEAT_FLOW])
            # Runs of `hoplite run` have no deployment. On a shared server they may belong to another workspace.
            if not (self._settings.prefect.url or liveness.is_cycle_running(self._workspace)):
                deployment_ids.add(None)
            run_states.finalize_orphaned_runs(client, (run for run in runs if run.deployment_id in deployment_ids))

    async def run_reconcile_loop(self) -> None:
        """Reload the settings and reconcile at every poll. Alert once for each error, using the last valid settings."""
        reported_error = None
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            error = self._reload_settings()
            try:
                await self.reconcile()
            except Exception as reconcile_error:
                if _is_prefect_outage(reconcile_error):
                    self._set_state("unreachable")
                else:
                    error = format_error(reconcile_error)
            if error and error != reported_error:
                await self._send_alert("hoplite.toml cannot be applied", [error])
            reported_error = error

    def _reload_settings(self) -> str | None:
        """Reload hoplite.toml. On failure, keep the previous settings and return the error message."""
        try:
            if self._settings.hoplites:
                self._workspace.settings_file.stat()  # a deleted file would be read as the defaults
            self._settings = self._workspace.read_settings()
        except Exception as error:
            return format_error(error)
        return None

    def _set_state(self, state: liveness.ScheduleState) -> None:
        if state != self._state:
            with suppress(OSError):  # a full disk must not stop the schedule; the next poll writes again
                self._state_registration.close()
                self._state = "stopped"
                self._state_registration.enter_context(liveness.register_schedule_state(self._workspace, state))
                self._state = state

    async def _send_alert(self, title: str, lines: list[str]) -> None:
        with suppress(OSError):
            print(title, *lines, sep="\n", flush=True)
        await asyncio.to_thread(send_alert, self._workspace, self._settings.alerts, title, lines)


class ScheduledDeployment:
    """A flow's Prefect deployment and the last applied cron schedule."""

    def __init__(self, runner: Runner, client: PrefectClient, flow: Flow[..., Any], name: str) -> None:
        self._runner = runner
        self._client = client
        self._flow = flow
        self._name = name
        self._schedule: CronSchedule | None = None
        self.full_name = f"{flow.name}/{name}"
        self.id: UUID | None = None
        self.is_paused = False

    async def reconcile(self, cron: str, timezone: str, *, force: bool = False) -> str | None:
        """Deploy if `force` is set, or if Prefect's schedule differs from `cron` and `timezone`.

        Returns:
            A description of the edit in Prefect that this reverted, or None.
        """
        deployment = await self._read_deployment()
        schedules = deployment.schedules if deployment else []
        is_active = not schedules or any(schedule.active for schedule in schedules)
        self.is_paused = bool(deployment and deployment.paused) or not is_active
        expected = CronSchedule(cron=cron, timezone=timezone)
        description = f"{_OWNERSHIP_NOTE} It is now `{cron}` ({timezone}).\n\n{self._flow.description}"
        if deployment and deployment.description == description:
            self._schedule = expected  # already applied, possibly by an earlier process
        edit = self._describe_edit(deployment) if self._schedule else None
        if not (force or edit or expected != self._schedule):
            return None
        for schedule in schedules:
            if schedule.slug != _SCHEDULE_SLUG and schedule.deployment_id:
                await self._client.delete_deployment_schedule(schedule.deployment_id, schedule.id)
        self.id = await self._runner.aadd_flow(
            self._flow,
            self._name,
            schedule=Cron(cron, timezone=timezone, slug=_SCHEDULE_SLUG, active=is_active),
            paused=bool(deployment and deployment.paused),  # deploying would otherwise resume it
            description=description,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        self._schedule = expected
        return edit

    async def _read_deployment(self) -> DeploymentResponse | None:
        try:
            return await self._client.read_deployment_by_name(self.full_name)
        except ObjectNotFound:
            return None

    def _describe_edit(self, deployment: DeploymentResponse | None) -> str | None:
        if deployment is None:
            return f"{self.full_name} was deleted."
        if deployment.parameters:
            return f"The default parameters of {self.full_name} were set to {deployment.parameters}."
        actual = [(schedule.schedule, schedule.parameters or {}) for schedule in deployment.schedules]
        if actual == [(self._schedule, {})]:
            return None
        descriptions = "; ".join(map(_format_schedule, deployment.schedules))
        return f"The schedules of {self.full_name} were set to: {descriptions or 'none'}."


def _format_schedule(schedule: DeploymentSchedule) -> str:
    return schedule.model_dump_json(include={"schedule", "parameters"}, exclude_none=True)


def _is_prefect_outage(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error
    return isinstance(error, httpx.TransportError)


def _get_deployment_name(workspace: Workspace, settings: Settings) -> str:
    """Return `schedule.name`, or a default that is unique to the workspace on a shared server.

    Workspaces with the same deployment name would execute each other's runs.
    """
    if settings.schedule.name:
        return settings.schedule.name
    if not settings.prefect.url:
        return "nightly"
    workspace_hash = hashlib.sha256(repr((workspace.root, settings.bucket.url)).encode()).hexdigest()[:6]
    return f"nightly-{workspace_hash}"


if __name__ == "__main__":  # each flow run's process imports the main module again
    asyncio.run(serve_deployments())
