"""The `inspect` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    print_json,
    print_table,
    print_warning,
    resolve_output_directory,
)
from hoplite_core.errors import UsageError, require_provider_extra
from hoplite_core.images.types import ImageShape
from hoplite_core.workspace.data_directory import CARD_HTML_FILE

_MAX_PRINTED_ISSUES = 20
_MAX_PRINTED_WARNINGS = 20
_MAX_PRINTED_CLASSES = 100
_DEFAULT_CARD_DIRECTORY = "data-card"


@click.command("inspect")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--size",
    type=click.IntRange(8, 1024),
    metavar="SIZE",
    help="Resize images to SIZE x SIZE pixels.  [default: selected from the images]",
)
@click.option(
    "--decisions",
    "decisions_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A CSV file of images to keep, drop or relabel, such as an edited copy of a data card's findings.csv.",
)
@click.option(
    "--card",
    "card_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Write the data card to this new or empty directory.  "
    f"[default: {_DEFAULT_CARD_DIRECTORY}, with a numeric suffix if that is in use]",
)
@click.option("--no-card", is_flag=True, help="Do not write a data card.")
@click.option("--quick", is_flag=True, help="Skip the screening for label errors and poison, the slowest step.")
@json_option
def inspect_command(
    sources: tuple[str, ...],
    size: int | None,
    decisions_path: Path | None,
    card_directory: Path | None,
    no_card: bool,
    quick: bool,
    as_json: bool,
) -> None:
    """Show a dataset's classes, splits and issues, and write an HTML data card.

    A SOURCE is a directory, an archive, an .npz file, s3://BUCKET/PREFIX or a name from the catalogue. Several are
    read as one dataset. The splits are those that a new hoplite would get. No source is modified, and no workspace is
    needed.
    """
    require_provider_extra("This command", ("scipy", "jinja2", "loky", "torch"))
    from hoplite.cli.progress import show_progress
    from hoplite_core.lifecycle.inspection import inspect_sources

    if card_directory and no_card:
        raise UsageError("Pass --card or --no-card, not both.")
    if not no_card:
        card_directory = resolve_output_directory(card_directory, _DEFAULT_CARD_DIRECTORY, "the data card", sources)
    with show_progress():
        summary = inspect_sources(
            sources, side=size, decisions_path=decisions_path, card_directory=card_directory, screen=not quick
        )

    card_path = card_directory / CARD_HTML_FILE if card_directory else None
    if as_json:
        print_json(summary | {"card": card_path.absolute() if card_path else None})
    else:
        _print_classes(summary)
        _print_issues("Rejected", summary["rejected"])
        _print_issues("Flagged and kept", summary["suspects"])
        _print_unscreened_classes(summary, quick=quick)
        if card_path:
            click.echo(f"\nData card: {escape_control_characters(str(card_path))}")
    _print_warnings(summary["warnings"])


def _print_classes(summary: Mapping[str, Any]) -> None:
    shape = ImageShape(summary["shape"]["channels"], summary["shape"]["height"], summary["shape"]["width"])
    click.echo(f"Images kept: {summary['kept']:,}, as {shape}. Classes: {len(summary['classes']):,}.\n")
    split_sizes = summary["splits"]
    rows = [[row["name"], *(row[split] for split in split_sizes)] for row in summary["by_class"]]
    print_table(["class", *split_sizes], [*rows, ["(all)", *split_sizes.values()]])


def _print_issues(title: str, issues: Sequence[Mapping[str, str]]) -> None:
    if not issues:
        return
    note = f" (the first {_MAX_PRINTED_ISSUES}; --json lists all)" if len(issues) > _MAX_PRINTED_ISSUES else ""
    click.echo(f"\n{title}: {len(issues):,}{note}\n")
    print_table(["path", "reason"], [(issue["path"], issue["reason"]) for issue in issues[:_MAX_PRINTED_ISSUES]])


def _print_unscreened_classes(summary: Mapping[str, Any], *, quick: bool) -> None:
    from hoplite_core.datasets.names import format_truncated_list
    from hoplite_core.screening.screen import MIN_TRAINING_GROUPS, MIN_TRAINING_IMAGES

    unscreened = summary["unscreened_classes"]
    if not unscreened:
        return
    click.echo(
        f"\nNot screened for label errors and poison: {len(unscreened):,} of {len(summary['classes']):,} classes "
        f"({format_truncated_list(unscreened, _MAX_PRINTED_CLASSES)})."
    )
    if quick:
        click.echo("Run without --quick to screen them.")
    else:
        click.echo(
            f"Screening requires {MIN_TRAINING_IMAGES} training images, of which {MIN_TRAINING_GROUPS} are not near "
            "duplicates, in at least two classes, and enough images of a class for a proxy model to learn it."
        )


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:_MAX_PRINTED_WARNINGS]:
        print_warning(warning)
    if len(warnings) > _MAX_PRINTED_WARNINGS:
        print_warning(f"There are {len(warnings) - _MAX_PRINTED_WARNINGS:,} more warnings; --json lists all.")


COMMANDS: list[click.Command] = [inspect_command]
