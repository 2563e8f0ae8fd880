"""Time `hoplite add --from auto` and `hoplite run` on the photographs in SOURCE, with default settings.

The workspace is DIRECTORY/workspace, which must not exist yet.
"""

import json
import re
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from benchmarks.cli import run_hoplite
from benchmarks.photographs.common import add_path_arguments, format_accuracy, prepare_source

# Prefect logs the start of the flow and the end of each task.
_STAGE_BOUNDARY = re.compile(
    r"^([\d:.]+) \| INFO +\| (?:Flow run '.*' - Beginning|Task run '(?:.*: )?(.*)' - Finished)", re.MULTILINE
)
_MIN_PRINTED_DURATION_S = 1


@click.command(help=__doc__)
@add_path_arguments
@click.option("--budget", default="10m", show_default=True, help="The training budget.")
@click.option("--eps", default="4/255", show_default=True, help="The Linf eps.")
def main(source: Path, directory: Path, budget: str, eps: str) -> None:
    source = prepare_source(source, directory)
    workspace = directory / "workspace"
    options = ("--from", "auto", "--budget", budget, "--eps", eps)
    start_time = time.perf_counter()
    backbone = run_hoplite("add", "photos", source, *options, workspace=workspace)["given"]
    click.echo(f"add: {time.perf_counter() - start_time:.0f} s, chose {backbone['model']} at {backbone['shape']}")

    start_time = time.perf_counter()
    cycle = run_hoplite("run", workspace=workspace)
    cycle_duration_s = time.perf_counter() - start_time
    click.echo(f"run: {cycle_duration_s:.0f} s")
    print_stage_durations(Path(cycle["log"]).read_text(), cycle_duration_s)
    print_result(*cycle["hoplites"])


def print_stage_durations(log: str, cycle_duration_s: float) -> None:
    """Print the time between the ends of consecutive stages in `log`, which is that of a cycle of one hoplite."""
    boundaries = [(datetime.strptime(clock, "%H:%M:%S.%f"), stage) for clock, stage in _STAGE_BOUNDARY.findall(log)]
    other_duration_s = cycle_duration_s
    for (start, _), (end, stage) in pairwise(boundaries):
        duration_s = (end - start).total_seconds() % 86400  # the log has no dates
        if duration_s >= _MIN_PRINTED_DURATION_S:
            click.echo(f"  {stage}: {duration_s:.0f} s")
            other_duration_s -= duration_s
    click.echo(f"  start-up, shutdown and shorter stages: {other_duration_s:.0f} s")


def print_result(result: dict[str, Any]) -> None:
    """Print the data, training, release and accuracies of `result`, an entry in the output of `hoplite run --json`."""
    report = json.loads(Path(result["report"]).read_bytes())
    training = report["training"]
    click.echo(f"Splits: {report['data']['splits']}")
    click.echo(
        f"Training: {training['steps'] * training['batch_size']:,} images ({training['epochs']:.1f} epochs) in "
        f"{training['seconds']:.0f} s on {training['device']}, with {', '.join(report['defences'])}"
    )
    status = f"published release {result['release']}" if result["published"] else "nothing published"
    click.echo(f"Release: {status}. {result['reason']}")
    for title, summary in {"Before": report["before"], "After": report["test"]}.items():
        click.echo(f"{title}: {format_accuracy(summary, 'clean')}, {format_accuracy(summary, 'robust')}")
    for warning in result["warnings"]:
        click.echo(f"Warning: {warning}")


if __name__ == "__main__":
    main()
