"""Compare Hoplite's fine-tuning with other libraries' trainers on the photographs in SOURCE, on this machine's CPU.

All start from the same backbone and linear probe. Each tuning trial and result is cached in DIRECTORY when it ends, so
use a new directory for another --eps or --images. It needs the packages in benchmarks/peers.txt.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from benchmarks.photographs.common import add_path_arguments, prepare_source
from benchmarks.photographs.fine_tuning import PHOTO_PEER_SETTINGS, build_task, fine_tune_model, prepare_backbone
from benchmarks.training.harness import (
    TUNING_PEERS,
    BenchmarkOutput,
    BenchmarkTask,
    evaluate_training,
    format_result,
    load_or_run,
    run_peer,
    run_tuning_trial,
)
from benchmarks.training.peers import PEER_TRAINERS
from hoplite_core.audit.options import AuditOptions
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.images.types import ImageSize
from hoplite_core.threats import Threat, parse_eps
from hoplite_core.training.validation import ValidationMetrics
from hoplite_core.workspace.settings import parse_duration

_HOPLITE = "hoplite"
_TRAINERS = (_HOPLITE, *TUNING_PEERS)


@click.command(help=__doc__, context_settings={"show_default": True})
@add_path_arguments
@click.option("--trainer", "trainers", multiple=True, type=click.Choice(_TRAINERS), default=_TRAINERS)
@click.option("--model", "model_name", default="convnext_atto.d2_in1k", help="The timm backbone.")
@click.option("--size", "side", default=96, help="The shorter side after resizing, and the side of the centre crop.")
@click.option("--eps", type=parse_eps, default="4/255", help="The Linf eps.")
@click.option("--budget", default="2m", help="Hoplite's budget.")
@click.option("--peer-budget", default="20m", help="Each peer's budget.")
@click.option(
    "--learning-rate",
    "learning_rates",
    multiple=True,
    default=(1e-4, 3e-4, 1e-3),
    help="The peers' candidate learning rates. A single value skips tuning.",
)
@click.option("--tune-seconds", "tuning_budget_s", default=60.0, help="The duration of each tuning trial.")
@click.option("--batch-size", default=PHOTO_PEER_SETTINGS.batch_size, help="The peers' batch size.")
@click.option("--attack-steps", default=PHOTO_PEER_SETTINGS.attack_steps, help="The peers' number of PGD steps.")
@click.option("--images", "image_count", type=click.IntRange(1), default=500, help="The test images to attack.")
def main(
    *,
    source: Path,
    directory: Path,
    trainers: tuple[str, ...],
    model_name: str,
    side: int,
    eps: float,
    budget: str,
    peer_budget: str,
    learning_rates: tuple[float, ...],
    tuning_budget_s: float,
    batch_size: int,
    attack_steps: int,
    image_count: int,
) -> None:
    budget_s = parse_duration(budget, "--budget")
    peer_budget_s = parse_duration(peer_budget, "--peer-budget")
    threat = Threat("linf", eps)
    model_directory = directory / f"{model_name}-{side}"
    options = AuditOptions(threats=[threat], resize=side, crop=ImageSize(side, side))
    backbone, dataset = prepare_backbone(model_name, prepare_source(source, directory), options, model_directory)
    task = replace(
        build_task(dataset, threat),
        test=sample_images(dataset.test, image_count),
        peer_settings=replace(PHOTO_PEER_SETTINGS, batch_size=batch_size, attack_steps=attack_steps),
    )
    peer_directory = model_directory / f"batch-{batch_size}-pgd-{attack_steps}"
    peer_directory.mkdir(exist_ok=True)

    for name in trainers:
        if name == _HOPLITE:
            result = load_or_run(
                model_directory, f"{name}-{budget}", partial(run_fine_tuning, backbone, task, budget_s)
            )
        else:
            learning_rate = select_learning_rate(
                TUNING_PEERS[name], backbone, task, learning_rates, budget_s=tuning_budget_s, directory=peer_directory
            )
            run = partial(run_peer, PEER_TRAINERS[name], backbone, task, peer_budget_s, learning_rate)
            result = load_or_run(peer_directory, f"{name}-{peer_budget}-{learning_rate:g}", run)
        click.echo(format_result(name, result))


def run_fine_tuning(backbone: DefendedClassifier, task: BenchmarkTask, budget_s: float) -> BenchmarkOutput:
    """Fine-tune `backbone` with Hoplite for `budget_s`, and evaluate the model."""
    return evaluate_training(fine_tune_model(backbone, task, budget_s), task)


def select_learning_rate(
    peer_name: str,
    backbone: DefendedClassifier,
    task: BenchmarkTask,
    candidates: tuple[float, ...],
    *,
    budget_s: float,
    directory: Path,
) -> float:
    """Return the best of `candidates` on `task.validation`, and print each trial. Trials are cached in `directory`."""
    if len(candidates) == 1:
        return candidates[0]

    def compute_selection_score(learning_rate: float) -> float:
        trial_path = directory / f"tuning-{peer_name}-{budget_s:g}s-{learning_rate:g}.json"
        if not trial_path.exists():
            trial = run_tuning_trial(PEER_TRAINERS[peer_name], backbone, task, budget_s, learning_rate)
            trial_path.write_text(json.dumps(trial._asdict()))
        metrics = ValidationMetrics(**json.loads(trial_path.read_bytes()))
        click.echo(
            f"{peer_name}, {metrics.step} steps at learning rate {learning_rate:g}: validation "
            f"{metrics.clean_accuracy:.1%} clean, {metrics.robust_accuracy:.1%} under the quick attacks"
        )
        return metrics.selection_score

    best_learning_rate = max(candidates, key=compute_selection_score)
    if best_learning_rate in (min(candidates), max(candidates)):
        click.echo(f"Warning: {best_learning_rate:g} is at an end of the range. Extend it with --learning-rate.")
    return best_learning_rate


if __name__ == "__main__":
    main()
