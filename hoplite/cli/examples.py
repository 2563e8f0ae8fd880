"""`hoplite examples`: manage the store of adversarial examples that a hoplite's training replays."""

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
    require_provider,
    workspace_option,
)
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.workspace.layout import Workspace

if TYPE_CHECKING:
    from hoplite_core.lifecycle.submissions import SubmissionResult

_MAX_LISTED_REJECTIONS = 20


@click.group()
@workspace_option
def examples(workspace_directory: Path | None) -> None:
    """Submit adversarial examples that were found in production; list and drop stored ones."""


@examples.command("add")
@click.argument("name")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@workspace_option
@json_option
def add_examples(name: str, sources: tuple[str, ...], workspace_directory: Path | None, as_json: bool) -> None:
    """Screen examples for backdoor triggers and label errors, and store the rest for the next run to train on.

    A SOURCE is as for `hoplite add`, with each image labelled with its true class.
    """
    require_provider()
    from hoplite.cli.progress import show_progress
    from hoplite_core.lifecycle.submissions import submit_examples

    with show_progress():
        result = submit_examples(Workspace.from_path(workspace_directory), name, sources)
    if as_json:
        print_json(_serialize_submission(name, result))
    else:
        _print_submission(name, result)
    _print_submission_warnings(name, result)


@examples.command("list")
@click.argument("name")
@workspace_option
@json_option
def list_batches(name: str, workspace_directory: Path | None, as_json: bool) -> None:
    """List the batches in a hoplite's example store."""
    require_provider()
    from hoplite_core.lifecycle.submissions import read_store_index

    index = read_store_index(Workspace.from_path(workspace_directory), name)
    if as_json:
        print_json({"name": name, **index.model_dump(mode="json", exclude={"format"})})
    else:
        rows = [
            [batch.id, batch.origin, f"{batch.image_count:,}", f"{batch.added_at:%Y-%m-%d}"] for batch in index.batches
        ]
        print_table(["Batch", "From", "Images", "Added"], rows)
        click.echo(f"\nVersion {index.version}.")


@examples.command("drop")
@click.argument("name")
@click.argument("batch_id", metavar="BATCH")
@workspace_option
@json_option
def drop_batch(name: str, batch_id: str, workspace_directory: Path | None, as_json: bool) -> None:
    """Remove a batch from the store. Releases that trained on it remain until you withdraw them."""
    require_provider()
    from hoplite_core.lifecycle.submissions import drop_examples

    index, affected_releases = drop_examples(Workspace.from_path(workspace_directory), name, batch_id)
    if as_json:
        print_json({"name": name, "dropped": batch_id, "version": index.version, "learned_by": affected_releases})
    else:
        click.echo(escape_control_characters(f"Dropped {batch_id}. The store is at version {index.version}."))
    _warn_about_releases(name, affected_releases)


def _serialize_submission(name: str, result: SubmissionResult) -> dict[str, object]:
    index, batch, evicted_batches = result.added
    return {
        "name": name,
        "version": index.version,
        "batch": batch.id if batch else None,
        "added": batch.image_count if batch else 0,
        "known": result.duplicate_count,
        "rejected": [{"path": issue.path, "reason": issue.reason} for issue in result.rejected],
        "evicted": [evicted.id for evicted in evicted_batches],
        "unscreened_classes": result.unscreened_classes,
        "poisoned_batches": {
            batch_id: poisoned.removed_count for batch_id, poisoned in result.poisoned_batches.items()
        },
    }


def _print_submission(name: str, result: SubmissionResult) -> None:
    if batch := result.added.batch:
        version = result.added.store_index.version
        click.echo(f"Stored {batch.image_count:,} examples as batch {batch.id}, in version {version} of the store.")
        click.echo(f"The next run of {name} trains on them.")
    else:
        click.echo("No new example was stored.")
    if result.duplicate_count:
        click.echo(f"Duplicates, or already in the store: {result.duplicate_count:,}.")


def _print_submission_warnings(name: str, result: SubmissionResult) -> None:
    if result.unscreened_classes:
        print_warning(
            f"The examples of {format_truncated_list(result.unscreened_classes)} were not fully screened: the proxy "
            "model could not learn those classes. Check them before you approve a release that trained on them."
        )
    for batch_id, poisoned in result.poisoned_batches.items():
        print_warning(
            f"{poisoned.removed_count:,} examples of the stored batch {batch_id} have a backdoor trigger, and were "
            "removed."
        )
        _warn_about_releases(name, poisoned.affected_releases)
    for issue in result.rejected[:_MAX_LISTED_REJECTIONS]:
        print_warning(f"{issue.path} was rejected: {issue.reason}.")
    if len(result.rejected) > _MAX_LISTED_REJECTIONS:
        print_warning(f"{len(result.rejected) - _MAX_LISTED_REJECTIONS:,} more were rejected; --json lists all.")
    for batch in result.added.evicted:
        print_warning(
            f"The store is full, so batch {batch.id} was evicted: {batch.image_count:,} examples from "
            f"{batch.added_at:%Y-%m-%d}."
        )


def _warn_about_releases(name: str, numbers: Sequence[int]) -> None:
    if numbers:
        print_warning(
            f"Releases that trained on this batch, or followed one that did: {', '.join(map(str, numbers))}. If its "
            f"labels were wrong, run `hoplite withdraw {name} RELEASE` for each, or warm starts inherit the errors."
        )


COMMANDS: list[click.Command] = [examples]
