"""Compare `auto` with single adversarial training recipes, at the same total budget and on the same test images.

The recipes train against the first threat only. All models are evaluated under every threat.
"""

import json
import math
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.defences.runner import CachedRunner, parse_threat
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.evaluation.result import compute_wilson_interval
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.threats import Threat
from hoplite_core.workspace.settings import parse_duration

Z_95 = 1.96


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--threat", "threats", type=parse_threat, multiple=True, required=True, help="Such as linf:8/255.")
@click.option("--budget", "budget_s", type=parse_duration, default="5m", show_default=True, help="The training time.")
@click.option("--recipe", "recipes", multiple=True, default=("stored", "consistency"), show_default=True)
@click.option("--images", "image_count", default=1000, show_default=True, help="The number of test images to attack.")
def main(
    directory: Path,
    sources: tuple[str, ...],
    threats: tuple[Threat, ...],
    budget_s: float,
    recipes: tuple[str, ...],
    image_count: int,
) -> None:
    runner = CachedRunner.open(directory, sources)
    test = sample_images(runner.dataset.test, image_count)
    auto_model, training = runner.train_model("auto", threats, budget_s=budget_s)
    click.echo(f"auto took {training['elapsed_s']:.0f} s: {auto_model.defences} on {auto_model.architecture}")
    click.echo(json.dumps(training, indent=1))
    auto_mask = evaluate_under_threats(runner, "auto", auto_model, test, threats)
    for recipe in recipes:
        model, _ = runner.train_model(f"adversarial-training:recipe={recipe}", threats[:1], budget_s=budget_s)
        differences = 100 * (auto_mask.astype(int) - evaluate_under_threats(runner, recipe, model, test, threats))
        mean = differences.mean()
        half_width = Z_95 * differences.std(ddof=1) / math.sqrt(len(differences))
        interval = f"{mean - half_width:+.1f} to {mean + half_width:+.1f}"
        click.echo(f"auto minus {recipe}: {mean:+.1f} points ({interval}, paired)")


def evaluate_under_threats(
    runner: CachedRunner, model_name: str, model: DefendedClassifier, test: Part, threats: tuple[Threat, ...]
) -> NDArray[np.bool_]:
    """Return a mask of the images that are robust under all `threats`, and print the accuracy after each threat."""
    model.set_defences(model.defences.exclude_detectors(), seed=0)
    robust_indices = np.arange(len(test))
    for threat in threats:
        if len(robust_indices):
            summary = runner.evaluate_model(model, test.take(robust_indices), [threat], with_defence_metrics=False)
            if len(robust_indices) == len(test):
                click.echo(f"{model_name}: {summary['clean_accuracy']:.1%} clean, n = {len(test):,}")
            robust_indices = robust_indices[summary["robust_indices"]]
        robust_mask = np.isin(np.arange(len(test)), robust_indices)
        lower, upper = compute_wilson_interval(robust_mask)
        click.echo(f"  after {threat}: {robust_mask.mean():.1%} ({lower:.1%} to {upper:.1%})")
    return robust_mask


if __name__ == "__main__":
    main()
