"""The process supervisor behind `hoplite up`. It starts the servers and the scheduler, and restarts any that exits."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from threading import Event, Thread

from hoplite_core.delivery.repository.notifications import send_notifications
from hoplite_core.errors import format_error
from hoplite_core.lifecycle.alerts import send_alert
from hoplite_core.lifecycle.liveness import ScheduleState, get_schedule_state
from hoplite_core.lifecycle.status import compute_cycle_time
from hoplite_core.utils import http, processes, web_server
from hoplite_core.utils.processes import Process
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings, read_alert_settings
from hoplite_flows import prefect_server
from hoplite_tasks.ray_backend.cluster import run_shared_head

_MAX_BACKOFF_S = 300
_MAX_BACKOFF_EXPONENT = 10
_RESTARTS_PER_DAY = 86400 // _MAX_BACKOFF_S
_CRASH_LOOP_FAILURE_COUNT = 4  # a crash loop is alerted at this many consecutive failures, and daily afterwards
_STABLE_UPTIME_S = 600  # an exit after less uptime counts as a consecutive failure
_EXIT_POLL_INTERVAL_S = 0.5
_SHUTDOWN_TIMEOUT_S = 10
_NOTIFICATION_INTERVAL_S = 20


@dataclass(frozen=True)
class StartupInfo:
    """The service URLs, password file and schedule state that `hoplite up` prints at startup."""

    urls: dict[str, str]  # by service name
    password_file: Path | None  # None if HOPLITE_PASSWORD is set
    schedule_state: ScheduleState
    next_cycle_at: datetime | None  # None unless the schedule is active


@dataclass
class _Service:
    name: str
    run: Callable[[], AbstractContextManager[Process]]  # yields once the service is ready
    ready: Future[None] = field(default_factory=Future)


@contextmanager
def run_services(workspace: Workspace, settings: Settings, on_restart: Callable[[str], None]) -> Iterator[StartupInfo]:
    """Run the scheduler, and each server for which `settings` has no external address, until the block ends.

    Args:
        workspace: The workspace to serve.
        settings: The settings of `workspace`.
        on_restart: Called with a message whenever an alert about a service's exit is sent.

    Raises:
        HopliteError: `hoplite up` is already running, or a service fails to start.
    """
    with workspace.acquire_lock("up", f"`hoplite up` is already running in {workspace.root}."):
        web_server.check_password(settings.up.host)
        password_file = workspace.root / "up-password"
        password = web_server.get_or_create_password(password_file)
        os.environ["HOPLITE_WORKSPACE"] = str(workspace.root)
        prefect_server.configure_client(workspace, settings)

        supervisor = _Supervisor(workspace, on_restart)
        try:
            supervisor.start_services(_list_servers(workspace, settings, password))
            supervisor.start_services([_Service("The scheduler", partial(_run_scheduler, workspace, settings))])
            supervisor.start_notifications()
            schedule_state = get_schedule_state(workspace)
            yield StartupInfo(
                urls=_get_urls(settings),
                password_file=None if os.environ.get(web_server.PASSWORD_VARIABLE) else password_file,
                schedule_state=schedule_state,
                next_cycle_at=compute_cycle_time(settings.schedule) if schedule_state == "active" else None,
            )
        finally:
            supervisor.stop_services()


class _Supervisor:
    """A supervisor that runs each service in a thread and restarts exited services with exponential backoff."""

    def __init__(self, workspace: Workspace, on_restart: Callable[[str], None]) -> None:
        self._workspace = workspace
        self._on_restart = on_restart
        self._stopping = Event()
        self._threads: list[Thread] = []

    def start_services(self, services: list[_Service]) -> None:
        """Start `services` concurrently and wait until all are ready. Raise the error of the first failed service."""
        for service in services:
            thread = Thread(target=self._supervise_service, args=[service], daemon=True)
            self._threads.append(thread)
            thread.start()
        for service in services:
            service.ready.result()

    def start_notifications(self) -> None:
        """Start a thread that sends due notifications every `_NOTIFICATION_INTERVAL_S`, so none waits for a cycle."""
        Thread(target=self._send_notifications_forever, daemon=True).start()

    def stop_services(self) -> None:
        """Stop the services and wait up to `_SHUTDOWN_TIMEOUT_S`. A service still starting exits with this process."""
        self._stopping.set()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _supervise_service(self, service: _Service) -> None:
        failure_count = 0
        while not self._stopping.is_set():
            start_time = time.monotonic()
            try:
                reason = self._run_service_until_exit(service)
            except Exception as error:
                if not service.ready.done():
                    service.ready.set_exception(error)
                    return
                reason = format_error(error)
            if time.monotonic() - start_time > _STABLE_UPTIME_S:
                failure_count = 0
            failure_count += 1
            backoff_s = min(2 ** min(failure_count - 1, _MAX_BACKOFF_EXPONENT), _MAX_BACKOFF_S)
            if self._stopping.wait(backoff_s):
                return
            if failure_count == 1:
                self._report_exit(f"{service.name} exited and is being restarted", reason)
            elif failure_count % _RESTARTS_PER_DAY == _CRASH_LOOP_FAILURE_COUNT:
                self._report_exit(f"{service.name} is failing repeatedly", reason)

    def _run_service_until_exit(self, service: _Service) -> str:
        """Run `service` until the process exits or the supervisor stops, and return a message with the exit status."""
        with service.run() as process:
            if not service.ready.done():
                service.ready.set_result(None)
            while process.poll() is None and not self._stopping.wait(_EXIT_POLL_INTERVAL_S):
                pass
            log_directory = self._workspace.get_log_file("servers/prefect").parent
            return f"The process exited with status {process.returncode}. The logs are in {log_directory}."

    def _report_exit(self, title: str, reason: str) -> None:
        with suppress(OSError):  # the terminal may be closed
            self._on_restart(f"{title}. {reason}")
        send_alert(self._workspace, read_alert_settings(self._workspace.settings_file), title, [reason])

    def _send_notifications_forever(self) -> None:
        while not self._stopping.wait(_NOTIFICATION_INTERVAL_S):
            with suppress(Exception):  # the next cycle gets the same error, and reports it
                send_notifications(self._workspace, only_due=True)


def _get_urls(settings: Settings) -> dict[str, str]:
    host = settings.up.host
    prefect_url = settings.prefect.url or http.format_server_url(host, settings.up.prefect_port)
    return {
        "Prefect": prefect_url.removesuffix("/api"),
        "MLflow": settings.mlflow.url or http.format_server_url(host, settings.up.mlflow_port),
        "Metrics": f"{http.format_server_url(host, settings.up.metrics_port)}/metrics",
    }


def _list_servers(workspace: Workspace, settings: Settings, password: str) -> list[_Service]:
    def create_web_service(name: str, module: str, port: int, password: str) -> _Service:
        return _Service(name, partial(_run_web_app, workspace, name, module, settings.up.host, port, password))

    # The metrics expose no model, image or control, so a local scraper needs no generated password.
    metrics_password = os.environ.get(web_server.PASSWORD_VARIABLE, "")
    servers = [
        create_web_service("Metrics", "hoplite_core.lifecycle.metrics", settings.up.metrics_port, metrics_password)
    ]
    if not settings.mlflow.url:
        servers.append(
            create_web_service("MLflow", "hoplite_tasks.mlflow_backend.ui", settings.up.mlflow_port, password)
        )
    if not settings.prefect.url:
        servers.append(_Service("Prefect", partial(_run_prefect, workspace, settings, password)))
    if not settings.ray.address:
        servers.append(_Service("Ray", partial(run_shared_head, workspace)))
    return servers


@contextmanager
def _run_web_app(
    workspace: Workspace, name: str, module: str, host: str, port: int, password: str
) -> Iterator[Process]:
    """Serve `module:create_app` on `host` and `port`, and yield the server process once ready."""
    log_path = workspace.get_log_file(f"servers/{name.lower()}")
    working_directory = prefect_server.ensure_prefect_home(workspace)
    variables = {
        web_server.PASSWORD_VARIABLE: password,
        "MLFLOW_SERVER_DISABLE_SECURITY_MIDDLEWARE": "true",  # Hoplite's middleware checks the host and the password
    }
    app_factory = f"{module}:create_app"
    with web_server.spawn_web_server(name, app_factory, host, port, log_path, variables, working_directory) as server:
        server.wait_until_ready()
        yield server.process


@contextmanager
def _run_prefect(workspace: Workspace, settings: Settings, password: str) -> Iterator[Process]:
    host = settings.up.host
    with prefect_server.run_server(workspace, host, settings.up.prefect_port, password) as (server, client_variables):
        server.wait_until_ready()
        os.environ.update(client_variables)
        with processes.register_service(prefect_server.get_service_file(workspace), client_variables):
            yield server.process


@contextmanager
def _run_scheduler(workspace: Workspace, settings: Settings) -> Iterator[Process]:
    log_path = workspace.get_log_file("servers/schedule")
    working_directory = prefect_server.ensure_prefect_home(workspace)
    if settings.prefect.url:
        prefect_server.check_server()
    processes.rotate_log(log_path)
    with processes.spawn_python_module(["hoplite_flows.scheduler"], log_path, cwd=working_directory) as process:
        processes.wait_for_log_line(process, log_path, prefect_server.RUNNER_READY_LINE, "The scheduler")
        yield process
