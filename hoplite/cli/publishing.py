"""The provider's commands that publish without a cycle: `publish`, `withdraw` and `keys`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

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
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.utils.text import format_sorted_names
from hoplite_core.workspace.layout import Workspace

if TYPE_CHECKING:
    from hoplite_core.delivery.repository.operations import TakeOverResult

bucket_url_option = click.option(
    "--bucket-url", help="The https:// URL or directory of a mirror from which consumers read the bucket."
)
_root_key_option = click.option(
    "--root-key",
    "root_key_files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A current offline root key. Repeat the option up to the threshold.",
)


def print_delivery_warnings(workspace: Workspace) -> None:
    """Print each reason why some consumers get no updates."""
    from hoplite_core.delivery.repository.operations import list_delivery_problems

    for problem in list_delivery_problems(workspace):
        print_warning(problem)


@click.command()
@click.option(
    "--invitation",
    "invitation_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write an invitation with which anyone can read the catalogue.",
)
@bucket_url_option
@click.option("--take-over", is_flag=True, help="First adopt what another copy of this workspace has published.")
@workspace_option
@json_option
def publish(
    invitation_file: Path | None,
    bucket_url: str | None,
    take_over: bool,
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """Sign new metadata, repair the bucket, update the catalogue, and send pending notifications.

    An older backup or a copy of the workspace is refused until it takes over, which adopts the withdrawals,
    revocations, grants, removals and release numbers that it lacks.
    """
    from hoplite_core.delivery.repository.workflows import publish_and_notify_consumers

    if bucket_url is not None and invitation_file is None:
        raise UsageError("--bucket-url applies only to an invitation. Pass --invitation FILE too.")
    result = publish_and_notify_consumers(
        open_existing_workspace(workspace_directory),
        _refresh_ledger_views,
        take_over=take_over,
        invitation_file=invitation_file,
        mirror_url=bucket_url,
    )
    if as_json:
        output: dict[str, object] = {"notices_delivered": result.delivered_count, "invitation": invitation_file}
        if result.take_over:
            output["take_over"] = _serialize_take_over(result.take_over)
        print_json(output)
        return
    if result.take_over:
        for line in _describe_take_over(result.take_over):
            click.echo(escape_control_characters(line))
    click.echo(f"Published. Notifications delivered: {result.delivered_count:,}.")


@click.command()
@click.argument("name")
@click.argument("release", type=click.IntRange(min=1))
@click.option("--yes", is_flag=True, help="Skip the confirmation prompt, which appears only on a terminal.")
@workspace_option
@json_option
def withdraw(name: str, release: int, yes: bool, workspace_directory: Path | None, as_json: bool) -> None:
    """Tell consumers to stop using a release. This cannot be undone."""
    from hoplite_core.delivery.repository import operations
    from hoplite_core.delivery.repository.workflows import withdraw_release_and_notify_consumers

    workspace = open_existing_workspace(workspace_directory)
    fallback = operations.preview_withdrawal(workspace, name, release)
    if not yes and sys.stdin.isatty() and sys.stderr.isatty():
        effect = f"Consumers will get release {fallback.number}." if fallback else "No other release is available."
        click.confirm(f"Withdraw release {release} of {name}? It cannot be undone. {effect}", abort=True, err=True)
    champion = withdraw_release_and_notify_consumers(workspace, name, release, _refresh_ledger_views)
    if as_json:
        print_json({"name": name, "withdrawn": release, "latest": champion.number if champion else None})
    else:
        if champion is None:
            effect = "No release is left: run `hoplite run`."
        elif operations.list_delivery_problems(workspace):
            effect = f"Release {champion.number} is published."
        else:
            effect = f"Consumers get release {champion.number}."
        click.echo(f"Withdrew release {release} of {name}. {effect}")
    click.echo("Run `hoplite backup`: earlier backups lack this withdrawal.", err=True)


@click.group()
def keys() -> None:
    """Show, renew and replace the signing keys. Consumers follow each change automatically."""


@keys.command("show")
@workspace_option
@json_option
def show_root(workspace_directory: Path | None, as_json: bool) -> None:
    """Show the trust root, and whether its keys are offline."""
    _print_root(open_existing_workspace(workspace_directory), as_json)


@keys.command("renew")
@_root_key_option
@workspace_option
@json_option
def renew_root(root_key_files: tuple[Path, ...], workspace_directory: Path | None, as_json: bool) -> None:
    """Extend the trust root to a year from now."""
    from hoplite_core.delivery.repository.key_rotation import rotate_root

    workspace = open_existing_workspace(workspace_directory)
    rotate_root(workspace, root_key_files)
    _print_new_root(workspace, as_json)


@keys.command("rotate")
@_root_key_option
@workspace_option
@json_option
def rotate_online_keys(root_key_files: tuple[Path, ...], workspace_directory: Path | None, as_json: bool) -> None:
    """Replace the three online keys that sign each publication, for example after a loss or theft."""
    from hoplite_core.delivery.repository.key_rotation import rotate_root

    workspace = open_existing_workspace(workspace_directory)
    rotate_root(workspace, root_key_files, replace_online_keys=True)
    _print_new_root(workspace, as_json)


@keys.command("new-root")
@click.argument("new_root_key_files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--threshold",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="The number of the new keys that must sign each later root.",
)
@_root_key_option
@workspace_option
@json_option
def replace_root_keys(
    new_root_key_files: tuple[Path, ...],
    threshold: int,
    root_key_files: tuple[Path, ...],
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """Replace the root keys with new ones, one in each FILE, to be kept offline.

    They are encrypted with HOPLITE_ROOT_PASSPHRASE, if it is set. The workspace keeps no copy.
    """
    from hoplite_core.delivery.repository.key_rotation import rotate_root

    workspace = open_existing_workspace(workspace_directory)
    rotate_root(workspace, root_key_files, new_root_key_files=new_root_key_files, threshold=threshold)
    _print_new_root(workspace, as_json)


def _refresh_ledger_views(workspace: Workspace, names: Iterable[str]) -> None:
    try:
        require_provider()
    except HopliteError:
        return  # a base install has no reports, index page or MLflow to update
    from hoplite_tasks.ledger_views import refresh_ledger_views

    if warning := refresh_ledger_views(workspace, names):
        print_warning(warning)


def _serialize_take_over(result: TakeOverResult) -> dict[str, object]:
    return {
        "withdrawn": result.changes.withdrawn,
        "discarded": result.changes.discarded,
        "revoked": result.changes.revoked,
        "granted": result.changes.granted,
        "removed": result.removed,
        "latest": result.current_releases,
    }


def _describe_take_over(result: TakeOverResult) -> Iterator[str]:
    changes = result.changes
    for name, number in changes.withdrawn:
        yield f"Release {number} of {name} is withdrawn."
    for name, number in changes.discarded:
        yield f"Discarded this copy's unpublished release {number} of {name}: the other copy used that number."
    for name in result.removed:
        yield f"{name} was removed. `hoplite remove {name}` deletes its files here."
    if changes.revoked:
        yield f"Revoked licences of {format_sorted_names(consumer for consumer, _ in changes.revoked)}."
    if changes.granted:
        consumers = format_sorted_names(consumer for consumer, _ in changes.granted)
        yield f"Adopted licences of {consumers}. Set their addresses with `hoplite notify`."
    for name, current_number in result.current_releases.items():
        release = f"release {current_number}" if current_number else "no release"
        line = f"Consumers get {release} of {name}"
        previous_number = result.previous_releases.get(name)
        if previous_number not in (None, current_number):
            line += f", in place of release {previous_number}"
        yield f"{line}."


def _print_new_root(workspace: Workspace, as_json: bool) -> None:
    _print_root(workspace, as_json)
    click.echo("Run `hoplite backup`: earlier backups lack this root.", err=True)


def _print_root(workspace: Workspace, as_json: bool) -> None:
    from hoplite_core.delivery.repository.key_rotation import describe_root

    root = describe_root(workspace)
    if as_json:
        print_json(
            {
                "root": root.version,
                "expires": root.expires.isoformat(),
                "threshold": root.threshold,
                "offline": root.is_offline,
                "keys": root.key_ids,
            }
        )
        return
    click.echo(f"Root {root.version} expires on {root.expires:%Y-%m-%d}.")
    location = "offline" if root.is_offline else f"in {workspace.keys_directory}, and renew it automatically"
    message = f"Changing it requires {root.threshold} of its {len(root.key_ids['root'])} keys. They are {location}."
    click.echo(escape_control_characters(message))


COMMANDS: list[click.Command] = [publish, withdraw, keys]
