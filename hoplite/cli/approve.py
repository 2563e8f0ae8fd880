"""`hoplite approve`: publish or reject a challenger that the gate is holding."""

from pathlib import Path

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    open_existing_workspace,
    print_json,
    print_warning,
    require_provider,
    workspace_option,
)
from hoplite.cli.publishing import print_delivery_warnings
from hoplite_core.workspace.settings import check_hoplite_name


@click.command()
@click.argument("name")
@click.option("--run", "run_id", metavar="RUN", help="Fail unless this is the run that is waiting for approval.")
@click.option("--reject", is_flag=True, help="Discard the challenger instead of publishing it.")
@workspace_option
@json_option
def approve(name: str, run_id: str | None, reject: bool, workspace_directory: Path | None, as_json: bool) -> None:
    """Publish the challenger of hoplite NAME that is waiting for approval."""
    require_provider()
    from hoplite_tasks.approval import resolve_pending_release

    workspace = open_existing_workspace(workspace_directory)
    result = resolve_pending_release(workspace, check_hoplite_name(name), run_id, approve=not reject)
    for warning in result.warnings:
        print_warning(warning)
    release = result.release
    if release is None:
        if as_json:
            print_json({"name": name, "rejected": result.run_id})
        else:
            click.echo(f"Rejected run {result.run_id}.")
        return

    print_delivery_warnings(workspace)
    if as_json:
        print_json({"name": name, "release": release.number, "notes": release.manifest.notes})
    else:
        click.echo(f"Published release {release.number} of {name}.")
        for line in release.manifest.notes.splitlines():
            click.echo(escape_control_characters(line))


COMMANDS: list[click.Command] = [approve]
