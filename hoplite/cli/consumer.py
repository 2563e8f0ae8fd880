"""The consumer's commands for subscribing, listing and updating. They need only the base install."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    print_json,
    print_table,
    print_warning,
    show_update_warnings,
    workspace_option,
)
from hoplite_core.errors import HopliteError

if TYPE_CHECKING:
    from hoplite_core.delivery.client.listing import CatalogueItem
    from hoplite_core.delivery.client.state import InstallSummary
    from hoplite_core.delivery.client.store import ClientStore
    from hoplite_core.delivery.formats.package import Manifest

UNHEALTHY_EXIT_STATUS = 3
_SUMMARY_HEADERS = ("Hoplite", "Installed", "Latest", "State")
_MANIFEST_HEADERS = ("Input", "Classes", "Threats", "Clean", "Robust")
_MAX_CLASSES_IN_TABLE = 3


@click.command("keygen")
@json_option
def generate_key(as_json: bool) -> None:
    """Print your public key, to send to the provider.

    The key is generated on first use, and stored in HOPLITE_HOME.
    """
    from hoplite_core.delivery.client.store import ClientStore

    public_key = ClientStore.from_path().ensure_key()
    if as_json:
        print_json({"public_key": public_key})
    else:
        click.echo(public_key)


@click.command()
@click.argument("invitation_file", metavar="FILE", type=click.Path(path_type=Path))
@click.option("--bucket-url", help="Read from the mirror at this https:// URL or directory instead.")
@click.option("--replace", is_flag=True, help="Replace a subscription with another root, and delete its models.")
@json_option
def subscribe(invitation_file: Path, bucket_url: str | None, replace: bool, as_json: bool) -> None:
    """Trust the provider whose invitation is in FILE."""
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.from_path()
    with show_update_warnings():
        invitation = updater.subscribe_from_file(store, invitation_file, mirror_url=bucket_url, replace=replace)
    if as_json:
        print_json({"bucket": invitation.bucket.url, "public_key": store.read_public_key()})
    else:
        _print_line(f"Subscribed to {invitation.bucket.url}. Next: hoplite list, and hoplite pull")


@click.command("status")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@workspace_option
@json_option
def show_status(names: tuple[str, ...], workspace_directory: Path | None, as_json: bool) -> None:
    """Compare the installed releases with the provider's current ones.

    The exit status is 0 if every installed or named hoplite is current or pinned, and 3 otherwise. If the bucket
    cannot be checked, it shows the last known state and exits with 1.
    """
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.resolve(workspace_directory)
    error = updater.try_refresh_store(store, updater.refresh_licence)
    _print_summaries(store, names, as_json)
    _print_installed_warnings(store, names)
    if error:
        raise error
    state = store.read_state()
    if not all(state.summarize_installation(name).is_healthy for name in names or state.installed):
        sys.exit(UNHEALTHY_EXIT_STATUS)


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@json_option
def pull(names: tuple[str, ...], as_json: bool) -> None:
    """Install the current release of the named hoplites, or of all licensed ones."""
    from hoplite.cli.progress import show_progress
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.from_path()
    with show_update_warnings(), show_progress():
        changed_names = updater.pull_releases(store, names)
    _print_line(f"Installed {', '.join(changed_names)}." if changed_names else "Nothing new to install.", err=True)
    _print_summaries(store, names, as_json)
    _print_installed_warnings(store, names)


@click.command()
@click.argument("name")
@click.argument("release", type=click.IntRange(min=1), required=False)
@json_option
def pin(name: str, release: int | None, as_json: bool) -> None:
    """Keep using a release, by default the active one, until it is unpinned or withdrawn."""
    from hoplite.cli.progress import show_progress
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.from_path()
    with show_progress():
        updater.pin_release(store, name, release)
    _print_summaries(store, [name], as_json)
    _print_installed_warnings(store, [name])


@click.command()
@click.argument("name")
@json_option
def unpin(name: str, as_json: bool) -> None:
    """Let the next pull update a pinned hoplite."""
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.from_path()
    updater.unpin_release(store, name)
    _print_summaries(store, [name], as_json)


@click.command()
@click.argument("name")
@json_option
def uninstall(name: str, as_json: bool) -> None:
    """Delete a hoplite's packages from this machine. The licence is not affected."""
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.from_path()
    updater.uninstall_hoplite(store, name, missing_ok=False)
    _print_summaries(store, [name], as_json)


@click.command("list")
@click.argument("name", required=False)
@workspace_option
@json_option
def list_hoplites(name: str | None, workspace_directory: Path | None, as_json: bool) -> None:
    """Show the provider's catalogue and what your licence covers.

    With a NAME, show all its classes, and the accuracies and notes of each installable release.
    """
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.listing import list_catalogue_items
    from hoplite_core.delivery.client.store import ClientStore

    store = ClientStore.resolve(workspace_directory)
    if error := updater.try_refresh_store(store, updater.refresh_catalogue):
        print_warning(f"{error} This list may be out of date.")
    items = [item for item in list_catalogue_items(store) if name in (None, item.summary.name)]
    if name and not items:
        raise HopliteError(f"{name!r} is neither in the catalogue nor in your licence. `hoplite list` shows what is.")
    if as_json:
        print_json({"hoplites": [_serialize_item(item) for item in items]})
    elif name:
        _print_item_details(items[0])
    elif items:
        _print_item_table(items)
    else:
        click.echo("The provider lists nothing, and there is no licence for your key.")


def _print_line(text: str, *, err: bool = False) -> None:
    click.echo(escape_control_characters(text), err=err)


def _print_summaries(store: ClientStore, names: Sequence[str], as_json: bool) -> None:
    """Print the status of `names`, or of every installed or licensed hoplite."""
    state = store.read_state()
    entries = [_serialize_summary(state.summarize_installation(name)) for name in names or state.list_names()]
    if as_json:
        print_json({"hoplites": entries})
    else:
        print_table(_SUMMARY_HEADERS, (entry.values() for entry in entries))


def _print_installed_warnings(store: ClientStore, names: Sequence[str]) -> None:
    """Print the manifest warnings of the active releases of `names`, or of every hoplite."""
    state = store.read_state()
    for name in names or state.list_names():
        if targets := state.list_usable_targets(name):
            _print_release_warnings(name, targets[0].release, store.list_warnings(state, name, targets[0]))


def _print_release_warnings(name: str, release: int, warnings: Sequence[str]) -> None:
    for warning in warnings:
        print_warning(f"Release {release} of {name}: {warning}")


def _print_item_table(items: Sequence[CatalogueItem]) -> None:
    rows = (
        [*_serialize_summary(item.summary).values(), *_format_manifest_cells(item.newest_release)] for item in items
    )
    print_table([*_SUMMARY_HEADERS, *_MANIFEST_HEADERS], rows)
    for item in items:
        if item.newest_release:
            _print_release_warnings(item.newest_release.name, item.newest_release.release, item.newest_release.warnings)
    click.echo("`hoplite list NAME` shows every class, and the release notes.", err=True)


def _print_item_details(item: CatalogueItem) -> None:
    if not item.licensed:
        licence = "Ask the provider for a licence."
    elif item.until:
        licence = f"Licensed until {item.until}."
    else:
        licence = "Licensed with no expiry."
    _print_line(f"{item.summary.name}: {item.summary.status}. {licence}")
    if item.newest_release:
        preprocessing = "resized and cropped" if item.newest_release.framing else "resized"
        _print_line(f"Input: any image, {preprocessing} to {item.newest_release.shape}")
        _print_line(f"Classes: {', '.join(item.newest_release.classes)}")
    for manifest in item.releases:
        marker = " (installed)" if manifest.release == item.summary.installed else ""
        _print_line("")
        _print_line(f"Release {manifest.release}{marker}: {' + '.join(manifest.defences)}")
        for line in (manifest.accuracy_summary, *manifest.notes.splitlines()):
            _print_line(f"  {line}")


def _format_manifest_cells(manifest: Manifest | None) -> list[object]:
    if manifest is None:
        return [None] * len(_MANIFEST_HEADERS)
    class_names = manifest.classes[:_MAX_CLASSES_IN_TABLE]
    if len(manifest.classes) > _MAX_CLASSES_IN_TABLE:
        class_names.append("...")
    return [
        manifest.shape,
        f"{len(manifest.classes)}: {', '.join(class_names)}",
        ", ".join(manifest.threats),
        f"{manifest.clean_accuracy:.1%}",
        f"{manifest.robust_accuracy:.1%}",
    ]


def _serialize_summary(summary: InstallSummary) -> dict[str, object]:
    return {"name": summary.name, "installed": summary.installed, "latest": summary.latest, "state": summary.status}


def _serialize_item(item: CatalogueItem) -> dict[str, object]:
    manifests = [manifest.model_dump() for manifest in item.releases]
    return {
        **_serialize_summary(item.summary),
        "licensed": item.licensed,
        "listed": item.listed,
        "until": item.until,
        "manifest": manifests[0] if manifests else None,
        "releases": manifests,
    }


COMMANDS: list[click.Command] = [generate_key, subscribe, show_status, pull, pin, unpin, uninstall, list_hoplites]
