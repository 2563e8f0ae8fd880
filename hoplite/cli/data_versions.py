"""The `hoplite data` commands: the dataset catalogue, and transfers of the data versions that DVC stores."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    print_json,
    print_warning,
    require_provider,
    workspace_option,
)
from hoplite.cli.progress import show_progress
from hoplite_core.errors import HopliteError
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.layout import Workspace

_CREDIT_WIDTH = 110


class _TransferOutput(NamedTuple):
    fields: dict[str, object]  # for --json
    summary: str


def _parse_remote_url(text: str) -> str:
    """Return `text` unchanged if it is a URL, or else as an absolute path based on the current directory.

    The library would resolve a relative path against the workspace.
    """
    return text if "://" in text else str(Path(text).expanduser().absolute())


_remote_option = click.option(
    "--remote",
    "remote_url",
    type=_parse_remote_url,
    metavar="URL",
    help="A directory or s3://BUCKET/PREFIX.  [default: data_remote.url]",
)


@click.group()
@workspace_option
def data(workspace_directory: Path | None) -> None:
    """List the standard datasets, or push, pull and restore data versions."""


@data.command("catalogue")
@json_option
def list_catalogue(as_json: bool) -> None:
    """List the datasets that can be used as a source by name.

    NAME downloads one. NAME@DIRECTORY reads a local copy and NAME@https://... a mirror, with the same checksums.
    """
    from hoplite_core.datasets.catalogue import load_catalogue

    entries = load_catalogue().values()
    if as_json:
        print_json({"datasets": [entry.to_dict() for entry in entries]})
        return
    for entry in entries:
        click.echo(f"{entry.name}: {entry.description}. Default threat: {' and '.join(map(str, entry.threats))}.")
        click.echo(click.wrap_text(entry.credit, _CREDIT_WIDTH, initial_indent="  ", subsequent_indent="  "))


@data.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_remote_option
@click.option("--force", is_flag=True, help="Make this data the latest even if another workspace has pushed since.")
@workspace_option
@json_option
def push(
    names: tuple[str, ...], remote_url: str | None, force: bool, workspace_directory: Path | None, as_json: bool
) -> None:
    """Upload the current data and every release's data, for the named hoplites or for all."""
    require_provider()
    from hoplite_tasks.data_versions import TRANSFER_LOG_NAME, push_data, resolve_transfer

    workspace = Workspace.from_path(workspace_directory)
    selected_names, remote = resolve_transfer(workspace, names, remote_url)

    def push_hoplite(name: str) -> _TransferOutput:
        with _show_activity(f"pushing the data of {name}"):
            result = push_data(workspace, name, remote, workspace.get_log_file(TRANSFER_LOG_NAME), force=force)
        for number in result.lost_releases:
            print_warning(f"The data of release {number} of {name} is neither in this workspace nor on the remote.")
        return _TransferOutput(
            fields={"version": result.version, "uploaded": result.uploaded_versions, "lost": result.lost_releases},
            summary=f"version {result.version} is on {remote}. Versions uploaded: {len(result.uploaded_versions)}.",
        )

    _run_transfers(selected_names, push_hoplite, as_json=as_json)


@data.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_remote_option
@workspace_option
@json_option
def pull(names: tuple[str, ...], remote_url: str | None, workspace_directory: Path | None, as_json: bool) -> None:
    """Download the latest pushed data, with its splits and decisions, for the named hoplites or for all.

    Local changes that were never pushed are not overwritten.
    """
    require_provider()
    from hoplite_tasks.data_versions import TRANSFER_LOG_NAME, pull_data, resolve_transfer

    workspace = Workspace.from_path(workspace_directory)
    selected_names, remote = resolve_transfer(workspace, names, remote_url)

    def pull_hoplite(name: str) -> _TransferOutput:
        with _show_activity(f"pulling the data of {name}"):
            version = pull_data(workspace, name, remote, workspace.get_log_file(TRANSFER_LOG_NAME))
        return _TransferOutput(
            fields={"version": version}, summary=f"version {version} is in {workspace.get_data_directory(name)}."
        )

    _run_transfers(selected_names, pull_hoplite, as_json=as_json)


@data.command()
@click.argument("name")
@click.argument("output_directory", metavar="DIRECTORY", type=click.Path(file_okay=False, path_type=Path))
@click.option("--release", required=True, type=click.IntRange(min=1), metavar="N", help="The release number.")
@_remote_option
@workspace_option
@json_option
def restore(
    name: str,
    output_directory: Path,
    release: int,
    remote_url: str | None,
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """Write the exact data of a release to a new DIRECTORY.

    It needs only hoplite.toml, the registry and the remote, and no sources. The current data is not changed.
    """
    require_provider()
    from hoplite_tasks.data_versions import restore_release_data

    version = restore_release_data(
        Workspace.from_path(workspace_directory), name, release, output_directory, remote_url
    )
    if as_json:
        resolved_directory = output_directory.expanduser().resolve()
        print_json({"name": name, "release": release, "version": version, "folder": resolved_directory})
    else:
        summary = f"The data of release {release} of {name}, version {version}, is in {output_directory}."
        click.echo(escape_control_characters(summary))


@contextmanager
def _show_activity(message: str) -> Iterator[None]:
    """Display `message` during the block if stderr is a terminal."""
    with show_progress() if sys.stderr.isatty() else nullcontext():
        report_progress(ProgressEvent(message))
        yield


def _run_transfers(names: Sequence[str], transfer: Callable[[str], _TransferOutput], *, as_json: bool) -> None:
    """Call `transfer` for each of `names` and print the results.

    After a `HopliteError`, continue with the remaining names, then exit with status 1.
    """
    entries: list[dict[str, object]] = []
    for name in names:
        try:
            output = transfer(name)
        except HopliteError as error:
            click.echo(escape_control_characters(f"Error: {error}"), err=True)
            entries.append({"name": name, "error": str(error)})
            continue
        entries.append({"name": name, **output.fields})
        if not as_json:
            click.echo(escape_control_characters(f"{name}: {output.summary}"))
    if as_json:
        print_json({"hoplites": entries})
    sys.exit(1 if any("error" in entry for entry in entries) else 0)


COMMANDS: list[click.Command] = [data]
