"""Evaluate each defence, alone and in combinations, against three attackers on one dataset.

Every model trains for the same number of steps or, with --budget, for the same time. Results are cached in DIRECTORY.
"""

import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from benchmarks.defences.runner import CachedRunner, parse_threat
from hoplite_core.audit.loaders.onnx_model import create_reference_session
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.export import export_classifier
from hoplite_core.defences.registry import load_defence_registry
from hoplite_core.delivery.inference.inputs import to_unit_range
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.threats import Threat
from hoplite_core.workspace.settings import parse_duration

DEFAULT_SPECS = (
    "none",
    *load_defence_registry(),
    "adversarial-training+bit-depth",
    "adversarial-training+statistical+mutation+siamese",
)
COLUMNS = (
    "Defences", "Clean", "Oblivious", "Grey-box", "White-box", "Certified", "False positives",
    "With rejection: oblivious", "With rejection: white-box", "Training", "Inference",
)  # fmt: skip
TIMING_BATCH_SIZE = 64


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--threat", type=parse_threat, required=True, help="NORM:EPS, such as linf:8/255.")
@click.option("--steps", default=1000, show_default=True, help="The number of training steps.")
@click.option("--budget", "budget_s", type=parse_duration, help="The training time, in place of --steps.")
@click.option("--images", "image_count", default=500, show_default=True, help="The number of test images to attack.")
@click.option(
    "--defences",
    "specs",
    multiple=True,
    default=DEFAULT_SPECS,
    help="The defences of one table row.  [default: each defence alone, and two combinations]",
)
def main(
    directory: Path,
    sources: tuple[str, ...],
    threat: Threat,
    steps: int,
    budget_s: float | None,
    image_count: int,
    specs: tuple[str, ...],
) -> None:
    runner = CachedRunner.open(directory, sources)
    test = sample_images(runner.dataset.test, image_count)
    training_limit = {"budget_s": budget_s} if budget_s else {"steps": steps}
    click.echo(f"{threat}, n = {len(test):,}. Inference: per image in batches of {TIMING_BATCH_SIZE}, on one thread.\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for spec in specs:
        model, training = runner.train_model(spec, [threat], **training_limit)
        summary = runner.evaluate_model(model, test, [threat], with_defence_metrics=True)
        inference_s = measure_inference_time(model.cpu(), runner.dataset.train)
        print_row([spec, *format_metrics(summary), f"{training['elapsed_s']:.0f} s", f"{1000 * inference_s:.2f} ms"])


def print_row(cells: Sequence[str]) -> None:
    click.echo(f"| {' | '.join(cells)} |")


def measure_inference_time(model: DefendedClassifier, data: Part) -> float:
    """Return the seconds per image of the exported model in ONNX Runtime."""
    session = create_reference_session(export_classifier(model).onnx)
    images = to_unit_range(data.images[:TIMING_BATCH_SIZE])
    return min(timeit.repeat(lambda: session.run(None, {"images": images}), number=1, repeat=5)) / len(images)


def format_metrics(summary: dict[str, Any]) -> list[str]:
    """Return the table cells from "Clean" to "With rejection: white-box"."""
    lower, upper = summary["robust_interval"]
    robust_cell = f"{summary['robust_accuracy']:.1%} ({100 * lower:.0f} to {100 * upper:.0f})"
    if summary["warnings"]:
        robust_cell += ", warning"
    rejection_cells = ["", "", ""]
    if rejection := summary.get("with_rejection"):
        rates = [rejection["false_positive_rate"], *rejection["attackers"].values()]
        rejection_cells = [f"{rate:.1%}" for rate in rates]
    return [
        f"{summary['clean_accuracy']:.1%}",
        f"{summary['attackers']['unaware']:.1%}",
        f"{summary['attackers']['knows_method']:.1%}",
        robust_cell,
        "".join(f"{accuracy:.1%}" for accuracy in summary.get("certified_accuracy", {}).values()),
        *rejection_cells,
    ]


if __name__ == "__main__":
    main()
