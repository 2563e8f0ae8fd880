"""`hoplite run`: run one cycle, and print each hoplite's result."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hoplite.cli.common import (
    escape_control_characters,
    format_path,
    json_option,
    print_json,
    print_next_command,
    print_table,
    print_warning,
    require_provider,
    workspace_option,
)
from hoplite.cli.publishing import print_delivery_warnings
from hoplite_core.workspace.layout import Workspace

if TYPE_CHECKING:
    from hoplite_flows.results import RunResult


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--budget", help="Wall time for training each hoplite, such as 90s or 10m.  [default: its own setting]")
@click.option(
    "--from-scratch", is_flag=True, help="Start from random weights or the --from model, not from the champion."
)
@workspace_option
@json_option
def run(
    names: tuple[str, ...], budget: str | None, from_scratch: bool, workspace_directory: Path | None, as_json: bool
) -> None:
    """Run one cycle for the named hoplites, or for all.

    The stages are clean, probe, generate, train, evaluate, register, gate, package and publish. An empty workspace
    gets the starter hoplite.
    """
    require_provider()
    from hoplite_flows.local_run import run_local_cycle

    workspace = Workspace.from_path(workspace_directory)
    result = run_local_cycle(
        workspace, names, budget=budget, from_scratch=from_scratch, on_warning=print_warning, monitor=_monitor_cycle
    )
    if as_json:
        print_json(result.to_json())
    else:
        _print_results(workspace, result.runs)
        _suggest_next_command(workspace, result.runs)
    print_delivery_warnings(workspace)
    for error in result.errors:
        click.echo(escape_control_characters(f"Error: {error}"), err=True)
    sys.exit(1 if result.errors else 0)


@contextmanager
def _monitor_cycle(log_path: Path) -> Iterator[None]:
    """Display progress, and exit the process immediately on Ctrl-C or SIGTERM.

    Stages run in threads, which cannot be interrupted. They are crash-safe, so no clean shutdown is needed.
    """
    from hoplite.cli.progress import show_cycle_progress

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with show_cycle_progress(log_path):
            yield
    except KeyboardInterrupt, SystemExit:  # Ray converts SIGTERM to SystemExit
        click.echo("Stopped. Existing releases are not affected.", err=True)
        os._exit(1)


def _print_results(workspace: Workspace, runs: Sequence[RunResult]) -> None:
    click.echo()
    print_table(["Hoplite", "Clean", "Robust", "Worst class", "Release", "Why"], map(_build_row, runs))
    click.echo()
    for result in runs:
        _print_pretrained_comparison(result)
    if pages := [result.page_path for result in runs if result.page_path]:
        page = pages[0] if len(pages) == 1 else workspace.index_page_file
        click.echo(escape_control_characters(f"Report: {format_path(page)}"))


def _build_row(result: RunResult) -> list[object]:
    accuracies: list[str | None] = [None, None, None]
    if report := result.report:
        worst_class = report.test.worst_class
        accuracies = [
            f"{report.test.clean_accuracy:.1%}",
            f"{report.test.robust_accuracy:.1%}",
            f"{worst_class.robust_accuracy:.0%} of {worst_class.image_count:,}: {report.worst_class_name}",
        ]
    release = {"published": str(result.release), "waiting": "waiting"}.get(result.status, "none")
    return [result.name, *accuracies, release, "failed, see below" if result.status == "failed" else result.reason]


def _print_pretrained_comparison(result: RunResult) -> None:
    report = result.report
    if not (report and report.pretrained):
        return
    click.echo(escape_control_characters(f"{result.name}, on the same {report.test.image_count:,} test images:"))
    summary_by_title = {f"Before: {report.pretrained.model}": report.pretrained, "After": report.test}
    rows = [
        [title, f"{summary.clean_accuracy:.1%}", f"{summary.robust_accuracy:.1%}"]
        for title, summary in summary_by_title.items()
    ]
    print_table(["", "Clean", "Robust"], rows)
    if state_dict_path := result.find_state_dict():
        click.echo(escape_control_characters(f"Weights for load_state_dict: {format_path(state_dict_path)}"))
    click.echo()


def _suggest_next_command(workspace: Workspace, runs: Sequence[RunResult]) -> None:
    if waiting_names := [result.name for result in runs if result.status == "waiting"]:
        print_next_command(workspace, "approve", waiting_names[0])
        return
    for result in sorted(runs, key=lambda result: result.status != "published"):  # prefer a new release
        if samples := sorted(workspace.get_samples_directory(result.name).glob("*.png")):
            print_next_command(workspace, "predict", result.name, *map(format_path, samples))
            return
    if unreleased_names := [result.name for result in runs if result.status != "failed"]:
        print_next_command(workspace, "run", *unreleased_names, "--budget", "30m")


COMMANDS: list[click.Command] = [run]
