"""The commands that operate a workspace: up, fleet, doctor, backup, restore and remove."""

import signal
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    open_existing_workspace,
    print_json,
    print_table,
    print_warning,
    require_provider,
    workspace_option,
)
from hoplite.cli.progress import show_cycle_progress
from hoplite.cli.publishing import print_delivery_warnings
from hoplite_core.delivery.repository.operations import has_unverified_invitations
from hoplite_core.errors import UsageError
from hoplite_core.lifecycle.backup import create_backup, restore_backup
from hoplite_core.lifecycle.liveness import INACTIVE_SCHEDULE_REASONS
from hoplite_core.utils import web_server
from hoplite_core.utils.http import check_host
from hoplite_core.utils.progress import redirect_output
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings

if TYPE_CHECKING:
    from hoplite_core.lifecycle.status import FleetStatus, HopliteStatus
    from hoplite_flows.supervisor import StartupInfo

_FLEET_HEADERS = ["Hoplite", "Release", "Clean", "Robust", "Last run", "Last success", "Compute", "Licences"]
_MAX_KEPT_LINES = 20


@click.command()
@click.option(
    "--host", help="The address to listen on. A non-loopback address requires HOPLITE_PASSWORD.  [default: up.host]"
)
@workspace_option
@json_option
def up(host: str | None, workspace_directory: Path | None, as_json: bool) -> None:
    """Run the servers, their UIs and the nightly schedule until Ctrl-C."""
    require_provider()
    from hoplite_core.lifecycle.alerts import open_alert_channels
    from hoplite_flows.supervisor import run_services

    workspace = Workspace.from_path(workspace_directory)
    settings = workspace.read_settings()
    if host:
        settings = settings.model_copy(update={"up": settings.up.model_copy(update={"host": check_host(host)})})
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    if sys.stderr.isatty():
        click.echo("Starting...", err=True)
    with suppress(KeyboardInterrupt), run_services(workspace, settings, on_restart=print_warning) as startup:
        if as_json:
            _print_startup_json(startup)
        else:
            _print_startup(startup, settings)
        if not open_alert_channels(settings.alerts):
            print_warning("alerts.urls is empty. Add a URL to receive alerts for failures and pending approvals.")
        if not settings.hoplites:
            print_warning("There are no hoplites yet. Add one with `hoplite add`; no restart is needed.")
        while True:
            signal.pause()
    click.echo("Stopped.", err=True)


def _print_startup_json(startup: StartupInfo) -> None:
    print_json(
        {
            **{service_name.lower(): url for service_name, url in startup.urls.items()},
            "schedule": startup.schedule_state,
            "next_cycle": startup.next_cycle_at.isoformat() if startup.next_cycle_at else None,
            "user": web_server.USERNAME,
            "password_file": startup.password_file,
        }
    )


def _print_startup(startup: StartupInfo, settings: Settings) -> None:
    for service_name, url in startup.urls.items():
        click.echo(f"{service_name + ':':9}{url}")
    if not (settings.prefect.url and settings.mlflow.url and startup.password_file):
        _print_login(startup.password_file)
    if startup.next_cycle_at:
        click.echo(f"The next cycle starts at {startup.next_cycle_at:%Y-%m-%d %H:%M %Z}.")
    else:
        click.echo(f"No cycle is scheduled: {INACTIVE_SCHEDULE_REASONS[startup.schedule_state]}.")
    click.echo("Press Ctrl-C to stop all services.")


def _print_login(password_file: Path | None) -> None:
    """Print the login instructions.

    The password in `password_file` is printed only if stdout is a terminal, because redirected output may be shared.
    """
    password = web_server.get_or_create_password(password_file) if password_file and sys.stdout.isatty() else "PASSWORD"
    _print_line(f"The password is in {password_file or web_server.PASSWORD_VARIABLE}.")
    click.echo(f"Log in to MLflow as {web_server.USERNAME}, and to Prefect with {web_server.USERNAME}:{password}")


@click.command()
@click.option("--metrics", is_flag=True, help="Print Prometheus metrics, and exit with 0.")
@workspace_option
@json_option
def fleet(metrics: bool, workspace_directory: Path | None, as_json: bool) -> None:
    """Show each hoplite's accuracy, last run, compute time, licences and upcoming expiries.

    The exit status is 1 if a run failed or crashed, a scheduled cycle did not run, a poisoned release is still offered,
    a hoplite has no usable release, or delivery to consumers is at risk.
    """
    require_provider()
    from hoplite_core.lifecycle.metrics import render_metrics
    from hoplite_core.lifecycle.status import get_fleet_status

    if metrics and as_json:
        raise UsageError("--metrics and --json are mutually exclusive. Pass only one.")
    status = get_fleet_status(open_existing_workspace(workspace_directory))
    if metrics:
        click.echo(render_metrics(status).decode(), nl=False)
        return
    if as_json:
        print_json(status.model_dump(mode="json"))
    else:
        _print_fleet(status)
    for problem in status.problems:
        click.echo(escape_control_characters(f"Error: {problem}"), err=True)
    sys.exit(1 if status.problems else 0)


def _print_fleet(status: FleetStatus) -> None:
    print_table(_FLEET_HEADERS, map(_format_fleet_row, status.hoplites))
    click.echo()
    for hoplite in status.hoplites:
        _print_hoplite_details(hoplite)
    for expiry in status.expiries:
        _print_line(f"Expires on {_format_local_time(expiry.expires_at)}: {expiry.subject}.")
    if status.next_cycle_at:
        click.echo(f"The next cycle is due at {_format_local_time(status.next_cycle_at)}.")
    else:
        click.echo(f"No cycle is scheduled: {INACTIVE_SCHEDULE_REASONS[status.schedule_state]}.")


def _format_fleet_row(hoplite: HopliteStatus) -> list[object]:
    footnote = "*" if hoplite.warnings else ""
    accuracies = [
        None if accuracy is None else f"{accuracy:.1%}{footnote}"
        for accuracy in (hoplite.clean_accuracy, hoplite.robust_accuracy)
    ]
    return [
        hoplite.name,
        hoplite.release,
        *accuracies,
        _format_last_run(hoplite),
        _format_local_time(hoplite.last_success_at) if hoplite.last_success_at else None,
        _format_duration(hoplite.total_duration_s),
        hoplite.licence_count,
    ]


def _format_last_run(hoplite: HopliteStatus) -> str | None:
    if hoplite.is_overdue:
        return "overdue"
    if hoplite.last_run is None:
        return None
    if hoplite.last_run.status == "refused" and hoplite.consecutive_refusals > 1:
        return f"refused ({hoplite.consecutive_refusals} in a row)"
    return hoplite.last_run.status


def _format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M}"


def _format_duration(duration_s: float) -> str:
    return f"{duration_s / 3600:,.1f} h" if duration_s >= 3600 else f"{duration_s / 60:.1f} min"


def _print_hoplite_details(hoplite: HopliteStatus) -> None:
    name = hoplite.name
    for warning in hoplite.warnings:
        _print_line(f"* {name}, release {hoplite.release}: {warning}")
    if hoplite.vulnerabilities:
        _print_line(f"{name}: {hoplite.vulnerabilities}.")
    last_run = hoplite.last_run
    if last_run and last_run.reason and last_run.status in ("refused", "deferred"):
        _print_line(f"{name} was {last_run.status}: {last_run.reason.rstrip('.')}.")
    if hoplite.pending_run_id:
        reason = f": {hoplite.pending_reason.rstrip('.')}" if hoplite.pending_reason else ""
        _print_line(f"{name} is waiting for `hoplite approve {name} --run {hoplite.pending_run_id}`{reason}.")


@click.command()
@click.option("--send-alert", is_flag=True, help="Also send a test alert to each alert URL.")
@workspace_option
@json_option
def doctor(send_alert: bool, workspace_directory: Path | None, as_json: bool) -> None:
    """Check each configured service, and print the fix for each failure."""
    require_provider()
    from hoplite_flows.doctor import run_health_checks

    workspace = open_existing_workspace(workspace_directory)
    capture_output = show_cycle_progress if sys.stderr.isatty() else redirect_output
    # The libraries' output is not logged in the workspace, whose disk may be full.
    with TemporaryDirectory() as log_directory, capture_output(Path(log_directory, "doctor.log")):
        results = run_health_checks(workspace, send_alert=send_alert)
    if as_json:
        checks = [{"subject": result.subject, "ok": result.passed, "detail": result.detail} for result in results]
        print_json({"checks": checks})
    else:
        for result in results:
            _print_line(f"{'ok' if result.passed else 'FAILED':8}{result.subject}: {result.detail}")
    sys.exit(0 if all(result.passed for result in results) else 1)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@workspace_option
@json_option
def backup(file: Path, workspace_directory: Path | None, as_json: bool) -> None:
    """Write the keys, licences, releases and registry to a zip FILE. Keep it secret."""
    manifest = create_backup(open_existing_workspace(workspace_directory), file)
    if as_json:
        print_json({"backup": file.expanduser().resolve(), "files": manifest.file_count})
    else:
        _print_line(f"Backed up {manifest.file_count:,} files to {file}. It contains the signing keys: keep it secret.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@workspace_option
@json_option
def restore(file: Path, workspace_directory: Path | None, as_json: bool) -> None:
    """Create a new workspace from a backup FILE. Nothing is published until its next run."""
    workspace = Workspace.from_path(workspace_directory)
    manifest = restore_backup(workspace, file)
    if as_json:
        print_json({"workspace": workspace.root, "made": manifest.created_at.isoformat(), "files": manifest.file_count})
    else:
        _print_line(f"Restored {manifest.file_count:,} files to {workspace.root}. Check it with `hoplite doctor`.")
    click.echo(
        f"The backup has no changes after {manifest.created_at:%Y-%m-%d %H:%M %Z}. If the bucket has later ones, "
        "publishing is blocked until `hoplite publish --take-over` adopts them. If the bucket was lost with the "
        "workspace, repeat any later revoke, withdraw, remove or grant before the next run.",
        err=True,
    )
    print_delivery_warnings(workspace)
    if has_unverified_invitations(workspace):
        print_warning(
            "The bucket is a directory in the workspace, and this backup does not record the path in its invitations. "
            f"If the workspace was not in {workspace.root}, send new invitations from `hoplite grant`."
        )


@click.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@workspace_option
@json_option
def remove(name: str, yes: bool, workspace_directory: Path | None, as_json: bool) -> None:
    """Erase a hoplite: its releases, licences, models and every copy of its images. Its sources are not changed."""
    require_provider()
    from hoplite_tasks.erasure import check_hoplite_erasable, erase_hoplite

    workspace = open_existing_workspace(workspace_directory)
    check_hoplite_erasable(workspace, name)
    if not yes:
        _confirm_removal(name)
    kept = erase_hoplite(workspace, name)
    if as_json:
        print_json({"removed": name, "kept": kept})
        return
    click.echo(f"Erased {name}. Its sources, earlier backups and consumers' installations are unchanged.")
    for description in kept[:_MAX_KEPT_LINES]:
        _print_line(f"Kept {description}")
    if len(kept) > _MAX_KEPT_LINES:
        click.echo(f"Kept {len(kept) - _MAX_KEPT_LINES:,} more paths.")


def _confirm_removal(name: str) -> None:
    click.echo(f"This permanently erases {name} from the workspace, the bucket, MLflow and the data remote.", err=True)
    answer = click.prompt("Type the hoplite's name to confirm", err=True)
    if answer != name:
        raise UsageError(f"{answer!r} does not match {name!r}, so nothing was erased.")


def _print_line(text: str) -> None:
    click.echo(escape_control_characters(text))


COMMANDS: list[click.Command] = [up, fleet, doctor, backup, restore, remove]
