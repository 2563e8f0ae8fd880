"""Selection and startup of the Prefect server: an external one, that of `hoplite up`, or a temporary one.

Prefect reads its settings at import time, so this module imports it only inside functions.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from hoplite_core.errors import HopliteError
from hoplite_core.utils import environment, processes, web_server
from hoplite_core.utils.filesystem import create_private_directory
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

CYCLE_FLOW = "hoplite-cycle"
HEARTBEAT_FLOW = "hoplite-heartbeat"
RUNNER_READY_LINE = "Serving the deployments."

_EXTERNAL_SERVER_VARIABLE_PREFIXES = (
    "PREFECT_API_KEY",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_API_SSL_CERT_FILE",
    "PREFECT_CLIENT_",
)
_SERVER_VARIABLES = {
    "PREFECT_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
}
_TEMPORARY_SERVER_VARIABLES = {
    "PREFECT_UI_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",  # the server exits before it would prune old events
}


def ensure_prefect_home(workspace: Workspace) -> Path:
    """Create and return PREFECT_HOME. Use it as the working directory too, since Prefect reads settings from there."""
    create_private_directory(workspace.scratch_directory)
    home = workspace.scratch_directory / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    return home


def get_service_file(workspace: Workspace) -> Path:
    """Return the path of the file in `workspace` that stores the Prefect URL and credentials of `hoplite up`."""
    return workspace.scratch_directory / "prefect.json"


def configure_client(workspace: Workspace, settings: Settings) -> bool:
    """Set the PREFECT_* environment variables for `workspace`. Return True if a server is configured or running.

    The user's own PREFECT_* variables are removed, so that Hoplite's server inherits no database or API key.
    """
    kept_prefixes: tuple[str, ...] = ("PREFECT_SERVER_ANALYTICS",)
    if settings.prefect.url:
        kept_prefixes += _EXTERNAL_SERVER_VARIABLE_PREFIXES
    for variable in list(os.environ):
        if variable.startswith("PREFECT_") and not variable.startswith(kept_prefixes):
            del os.environ[variable]
    os.environ.update(PREFECT_HOME=str(ensure_prefect_home(workspace)), PREFECT_SERVER_ALLOW_EPHEMERAL_MODE="false")

    if settings.prefect.url:
        os.environ["PREFECT_API_URL"] = settings.prefect.url
        return True
    os.environ.update(processes.discover_service(get_service_file(workspace)))
    if "PREFECT_API_URL" not in os.environ:
        return False
    environment.bypass_proxies(urlsplit(os.environ["PREFECT_API_URL"]).hostname or "")
    return True


@contextmanager
def run_server(
    workspace: Workspace, host: str, port: int, password: str | None, *, temporary: bool = False
) -> Iterator[tuple[web_server.WebServer, dict[str, str]]]:
    """Spawn a Prefect server on `host` and `port`. Yield it and the client variables without waiting for readiness.

    A `temporary` server serves one cycle, and has no UI or background services.
    """
    home = ensure_prefect_home(workspace)
    server_variables = _SERVER_VARIABLES | get_app_mode_variables(ephemeral=temporary)
    server_variables[web_server.PASSWORD_VARIABLE] = password or ""
    server_variables["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(home / "ui")
    if temporary:
        server_variables |= _TEMPORARY_SERVER_VARIABLES
    client_variables = {}
    if password:
        credentials = f"{web_server.USERNAME}:{password}"
        server_variables["PREFECT_SERVER_API_AUTH_STRING"] = credentials
        client_variables["PREFECT_API_AUTH_STRING"] = credentials
    log_path = workspace.get_log_file("servers/prefect-temporary" if temporary else "servers/prefect")
    app_factory = f"{__name__}:create_app"
    with web_server.spawn_web_server("Prefect", app_factory, host, port, log_path, server_variables, home) as server:
        yield server, client_variables | {"PREFECT_API_URL": f"{server.url}/api"}


def get_app_mode_variables(*, ephemeral: bool) -> dict[str, str]:
    """Return Prefect's private environment variables that select the server's mode, ephemeral if `ephemeral`."""
    variables = {"PREFECT__SERVER_FINAL": "1"}
    if ephemeral:
        variables["PREFECT__SERVER_EPHEMERAL"] = "1"
    return variables


def create_app() -> ASGIApp:
    """Create Prefect's ASGI application, without the route that downloads from GitHub."""
    from prefect.server.api import server

    return web_server.protect_app(
        server.create_app(), lambda _, path: "/collections/views" not in path, app_checks_password=True
    )


def check_server() -> str:
    """Verify that the server at PREFECT_API_URL accepts this client, and return the server's version."""
    import httpx
    from prefect import get_client
    from prefect.exceptions import PrefectException

    url = os.environ["PREFECT_API_URL"]
    try:
        with get_client(sync_client=True) as client:
            client.read_flow_runs(limit=1)
            return client.api_version()
    except (httpx.HTTPError, PrefectException, RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".") if str(error) else type(error).__name__
        raise HopliteError(
            f"Cannot use Prefect at {url}: {cause}. Check that the server is running, that prefect.url ends in /api, "
            "and that PREFECT_API_AUTH_STRING or PREFECT_API_KEY is correct."
        ) from error


def prune_flow_runs(settings: Settings, flow_name: str) -> None:
    """Finalize orphaned runs of `flow_name`, and keep the last `keep.logs` finished runs. No-op with `prefect.url`.

    The caller must hold the flow's lock, which proves that any older run that is still marked active was killed.
    """
    from prefect import get_client
    from prefect.client.schemas import filters
    from prefect.client.schemas.sorting import FlowRunSort
    from prefect.runtime import flow_run

    from hoplite_flows import run_states

    if settings.prefect.url:
        return
    with get_client(sync_client=True) as client:
        active_runs = [run for run in run_states.list_active_runs(client, [flow_name]) if str(run.id) != flow_run.id]
        run_states.finalize_orphaned_runs(client, (run for run in active_runs if not run_states.may_be_queued(run)))
        past_runs = client.read_flow_runs(
            flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=[flow_name])),
            flow_run_filter=filters.FlowRunFilter(
                expected_start_time=filters.FlowRunFilterExpectedStartTime(before_=datetime.now(UTC))  # type: ignore[arg-type]
            ),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
        )
        finished_runs = [run for run in past_runs if run.state and run.state.is_final()]
        for run in finished_runs[settings.keep.logs :]:
            artifact_filter = filters.ArtifactFilter(flow_run_id=filters.ArtifactFilterFlowRunId(any_=[run.id]))
            for artifact in client.read_artifacts(artifact_filter=artifact_filter):
                client.delete_artifact(artifact.id)
            client.delete_flow_run(run.id)
