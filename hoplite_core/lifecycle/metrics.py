"""The Prometheus exporter for the fleet's status."""

from collections.abc import Callable
from datetime import datetime
from http import HTTPStatus

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    disable_created_metrics,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from hoplite_core.errors import HopliteError, format_error
from hoplite_core.lifecycle.status import FleetStatus, HopliteStatus, get_fleet_status
from hoplite_core.utils.web_server import protect_app
from hoplite_core.workspace.layout import Workspace

# The help text and the getter of each gauge, by its name without the prefix `hoplite_`.
type _Gauges[Status] = dict[str, tuple[str, Callable[[Status], float | datetime | None]]]

_HOPLITE_GAUGES: _Gauges[HopliteStatus] = {
    "release": ("Release number of the champion", lambda status: status.release),
    "clean_accuracy_ratio": ("Clean test accuracy of the champion", lambda status: status.clean_accuracy),
    "robust_accuracy_ratio": ("Robust test accuracy of the champion", lambda status: status.robust_accuracy),
    "accuracy_warnings": ("Warnings that the accuracies may be too high", lambda status: len(status.warnings)),
    "poisoned_releases": ("Usable releases that trained on poison", lambda status: len(status.poisoned_releases)),
    "last_success_timestamp_seconds": ("End of the last successful run", lambda status: status.last_success_at),
    "last_run_seconds": (
        "Duration of the last run",
        lambda status: status.last_run.duration_s if status.last_run else None,
    ),
    "failed": ("1 if the last run failed", lambda status: bool(status.last_run and status.last_run.status == "failed")),
    "overdue": ("1 if a scheduled cycle has not run the hoplite", lambda status: status.is_overdue),
    "refusals": ("Consecutive refused challengers", lambda status: status.consecutive_refusals),
    "exposed": ("1 if a new attack breaks the champion", lambda status: bool(status.vulnerabilities)),
    "waiting": ("1 if a challenger is waiting for approval", lambda status: bool(status.pending_run_id)),
    "licences": ("Consumers with a valid licence", lambda status: status.licence_count),
    "licence_expiry_timestamp_seconds": ("Next expiry of a licence", lambda status: status.next_licence_expiry),
}
_FLEET_GAUGES: _Gauges[FleetStatus] = {
    "problems": ("Problems that make `hoplite fleet` fail", lambda fleet: len(fleet.problems)),
    "scheduled": ("1 if the scheduler is running and not paused", lambda fleet: fleet.schedule_state == "active"),
    "signatures_expiry_timestamp_seconds": (
        "Expiry of the bucket's signatures",
        lambda fleet: fleet.signatures_expire_at,
    ),
    "root_expiry_timestamp_seconds": ("Expiry of the trust root", lambda fleet: fleet.root_expires_at),
}


def render_metrics(fleet: FleetStatus) -> bytes:
    """Render `fleet` in Prometheus's text format. A metric that has no value yet is omitted."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    for name, (help_text, get_value) in _HOPLITE_GAUGES.items():
        gauge = Gauge(f"hoplite_{name}", help_text, ["hoplite"], registry=registry)
        for status in fleet.hoplites:
            if (value := get_value(status)) is not None:
                gauge.labels(status.name).set(_convert_to_float(value))
    compute_time = Counter("hoplite_compute_seconds", "Total duration of all runs", ["hoplite"], registry=registry)
    for status in fleet.hoplites:
        compute_time.labels(status.name).inc(status.total_duration_s)
    for name, (help_text, get_fleet_value) in _FLEET_GAUGES.items():
        if (value := get_fleet_value(fleet)) is not None:
            Gauge(f"hoplite_{name}", help_text, registry=registry).set(_convert_to_float(value))
    return generate_latest(registry)


def create_app() -> ASGIApp:
    """Create the ASGI application that serves /metrics for the workspace in HOPLITE_WORKSPACE."""
    workspace = Workspace.from_environment()

    def serve_metrics(_: object) -> Response:
        try:
            return Response(render_metrics(get_fleet_status(workspace)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
        except (HopliteError, OSError) as error:
            return Response(format_error(error), HTTPStatus.SERVICE_UNAVAILABLE, media_type="text/plain")

    return protect_app(Starlette(routes=[Route("/metrics", serve_metrics)]), lambda *_: True)


def _convert_to_float(value: float | datetime) -> float:
    return value.timestamp() if isinstance(value, datetime) else value
