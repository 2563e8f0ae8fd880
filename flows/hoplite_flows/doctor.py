"""The health checks of `hoplite doctor`, which use each configured service as a cycle would.

Each `_check_*` function returns a one-line summary, or raises an error that names the fix.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import chdir
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from hoplite_core.attacks.arsenal import get_attack_registry
from hoplite_core.datasets.sources import check_sources
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.delivery.repository.notifications import check_addresses, get_mail_server
from hoplite_core.delivery.repository.operations import check_bucket, list_delivery_problems
from hoplite_core.delivery.repository.outbox import Outbox
from hoplite_core.delivery.repository.signing import (
    RENEW_HINT,
    ROOT_RENEWAL_WINDOW,
    Keyring,
    check_online_keys,
    get_current_root,
)
from hoplite_core.errors import HopliteError, format_error
from hoplite_core.lifecycle import alerts
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.lifecycle.overlap import check_ownership
from hoplite_core.lifecycle.preflight import check_method_names
from hoplite_core.utils import http, web_server
from hoplite_core.utils.channels import describe_invalid_url
from hoplite_core.utils.filesystem import check_directory_writable
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.layout import Workspace, WorkspaceBusyError
from hoplite_core.workspace.settings import HopliteSettings, Settings
from hoplite_flows import prefect_server
from hoplite_tasks.dvc_backend.remote import open_remote
from hoplite_tasks.ray_backend.cluster import check_cluster_nodes, connect_to_ray

MIN_FREE_BYTES = 2**30


class CheckResult(NamedTuple):
    """The result of one health check."""

    subject: str
    passed: bool
    detail: str  # the summary, or the error and its fix


def run_health_checks(workspace: Workspace, *, send_alert: bool) -> list[CheckResult]:
    """Run all health checks on `workspace`, continuing after failures. `send_alert` also sends a test alert."""
    try:
        settings = workspace.read_settings()
    except HopliteError as error:
        return [CheckResult("Settings", passed=False, detail=str(error))]
    hoplite_checks = {
        f"Hoplite {name}": partial(_check_hoplite, workspace, name, hoplite_settings)
        for name, hoplite_settings in settings.hoplites.items()
    }
    checks: dict[str, Callable[[], str]] = {
        "Installation": _check_installation,
        "Disk": partial(_check_disk, workspace),
        "Ownership": partial(_check_ownership, workspace),
        **hoplite_checks,
        "Keys": partial(_check_keys, workspace),
        "Bucket": partial(_check_bucket, workspace, settings),
        "Data remote": partial(_check_data_remote, workspace),
        "MLflow": partial(_check_mlflow, workspace),
        "Prefect": partial(_check_prefect, workspace, settings),
        "Ray": partial(_check_ray, workspace, settings),
        "Ports": partial(_check_ports, workspace, settings),
        "Notices": partial(_check_notification_addresses, workspace),
        "Alerts": partial(_check_alerts, workspace, settings, send_alert=send_alert),
    }
    results: list[CheckResult] = []
    for subject, check in checks.items():
        report_progress(ProgressEvent(f"checking: {subject}", len(results) / len(checks)))
        try:
            results.append(CheckResult(subject, passed=True, detail=check()))
        except Exception as error:
            results.append(CheckResult(subject, passed=False, detail=format_error(error)))
    return results


def _check_installation() -> str:
    get_attack_registry()  # raises for a plug-in that cannot be loaded
    return str(EnvironmentFingerprint.collect())


def _check_disk(workspace: Workspace) -> str:
    check_directory_writable(workspace.root)
    free_bytes = shutil.disk_usage(workspace.root).free
    if free_bytes < MIN_FREE_BYTES:
        raise HopliteError(
            f"Only {free_bytes >> 20:,} MiB are free in {workspace.root}, below the minimum of "
            f"{MIN_FREE_BYTES >> 20:,} MiB. Free some space, or lower the limits in [keep]."
        )
    return f"{free_bytes / 2**30:,.0f} GiB free"


def _check_ownership(workspace: Workspace) -> str:
    check_ownership(workspace)
    return "no source overlaps a directory that Hoplite writes to"


def _check_hoplite(workspace: Workspace, name: str, settings: HopliteSettings) -> str:
    check_method_names(workspace, name, settings)
    check_sources(settings.sources, workspace.root)
    return "all sources exist"


def _check_keys(workspace: Workspace) -> str:
    ledger = Ledger(workspace.ledger_file)
    if not ledger.list_roots():
        return "not generated until the first release"
    keyring = Keyring(workspace.keys_directory)
    root = get_current_root(ledger)
    check_online_keys(keyring, root)
    if root.is_expired(datetime.now(UTC) + ROOT_RENEWAL_WINDOW) and not keyring.meets_threshold("root", root):
        raise HopliteError(f"The trust root expires on {root.expires:%Y-%m-%d}. {RENEW_HINT}")
    return f"the trust root is valid until {root.expires:%Y-%m-%d}"


def _check_bucket(workspace: Workspace, settings: Settings) -> str:
    check_bucket(workspace)
    if problems := list_delivery_problems(workspace):
        raise HopliteError(" ".join(problems))
    return f"{settings.bucket.url} is writable"


def _check_data_remote(workspace: Workspace) -> str:
    remote = open_remote(workspace)
    if remote is None:
        return "not configured"
    remote.bucket.check_writable()
    return f"{remote} is writable"


def _check_mlflow(workspace: Workspace) -> str:
    from hoplite_tasks.mlflow_backend.registry import Registry  # MLflow takes seconds to import

    registry = Registry(workspace)
    registry.check_artifact_store()
    return f"{registry} is available"


def _check_prefect(workspace: Workspace, settings: Settings) -> str:
    if not prefect_server.configure_client(workspace, settings):
        return "`hoplite run` and `hoplite up` start their own server"
    with chdir(prefect_server.ensure_prefect_home(workspace)):
        return f"version {prefect_server.check_server()} at {os.environ['PREFECT_API_URL']}"


def _check_ray(workspace: Workspace, settings: Settings) -> str:
    with chdir(prefect_server.ensure_prefect_home(workspace)), connect_to_ray(workspace, settings.ray):
        return check_cluster_nodes(settings)


def _check_ports(workspace: Workspace, settings: Settings) -> str:
    ports = {"Metrics": settings.up.metrics_port}
    if not settings.prefect.url:
        ports["Prefect"] = settings.up.prefect_port
    if not settings.mlflow.url:
        ports["MLflow"] = settings.up.mlflow_port
    try:
        with workspace.acquire_lock("up", "`hoplite up` is running"):
            web_server.check_password(settings.up.host)
            for service_name, port in ports.items():
                http.create_listener(service_name, settings.up.host, port).close()
    except WorkspaceBusyError as error:
        return str(error)
    return f"free for `hoplite up`: {', '.join(map(str, ports.values()))}"


def _check_notification_addresses(workspace: Workspace) -> str:
    addresses_by_consumer = Outbox(workspace.ledger_file).get_addresses()
    mail_server = get_mail_server(workspace)
    for consumer, addresses in addresses_by_consumer.items():
        check_addresses(consumer, addresses, mail_server)
    return f"consumers with an address: {len(addresses_by_consumer):,}"


def _check_alerts(workspace: Workspace, settings: Settings, *, send_alert: bool) -> str:
    channels = alerts.open_alert_channels(settings.alerts)
    if not channels:
        return "alerts.urls is empty, so failures are not alerted"
    failures = [describe_invalid_url(name) for name, channel in channels.items() if not channel]
    if send_alert and not failures:
        failures = alerts.send_alert(workspace, settings.alerts, "test alert", ["Sent by `hoplite doctor`."])
    if failures:
        raise HopliteError(" ".join(failures))
    if send_alert:
        return f"{len(channels)} received a test alert"
    return f"{len(channels)} configured; --send-alert tests them"
