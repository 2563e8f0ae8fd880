"""Compare Hoplite's training with other libraries' on one dataset, on this machine's CPU.

The splits, defaults and test images are those of `hoplite run`. Results are cached in DIRECTORY, so use a new directory
for another --eps or --images.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import click
import torch

from benchmarks.training.datasets import open_dataset
from benchmarks.training.harness import (
    TUNING_PEERS,
    BenchmarkOutput,
    BenchmarkTask,
    format_result,
    load_or_run,
    run_hoplite,
    run_peer,
    tune_learning_rate,
)
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.threats import Threat, parse_eps
from hoplite_core.workspace.settings import parse_duration

PEER_BUDGET_S = 300
TUNING_BUDGET_S = 15


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--eps", type=parse_eps, required=True, help="The Linf eps.")
@click.option("--budget", "budgets", multiple=True, default=("1m", "10m"), show_default=True, help="Hoplite's budget.")
@click.option("--seed", "seeds", multiple=True, type=int, default=(0,), help="Hoplite's seed.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(TUNING_PEERS),
    help="Another library's trainer. It trains the architecture that Hoplite chose for --budget 1m --seed 0.",
)
@click.option("--images", "image_count", default=1000, show_default=True, help="The number of test images to attack.")
def main(
    directory: Path,
    sources: tuple[str, ...],
    eps: float,
    budgets: tuple[str, ...],
    seeds: tuple[int, ...],
    peers: tuple[str, ...],
    image_count: int,
) -> None:
    if peers and not ("1m" in budgets and 0 in seeds):
        raise click.UsageError("--peer trains the architecture of --budget 1m --seed 0. Add --budget 1m and --seed 0.")
    dataset = open_dataset(directory, sources)
    task = BenchmarkTask(
        train=dataset.train,
        validation=dataset.validation,
        test=sample_images(dataset.test, image_count),
        class_count=len(dataset.classes),
        threat=Threat("linf", eps),
        device=torch.device("cpu"),
    )
    for budget in budgets:
        for seed in seeds:
            name = f"hoplite-{budget}-{seed}"
            result = load_or_run(directory, name, partial(run_hoplite, task, parse_duration(budget), seed))
            click.echo(format_result(name, result))
    if peers:
        benchmark_peers(task, peers, directory)


def benchmark_peers(task: BenchmarkTask, names: Sequence[str], directory: Path) -> None:
    """Print the result on `task` of each peer in `names`. Train only the peers with no cached result in `directory`."""
    from benchmarks.training.peers import PEER_TRAINERS  # needs the optional ART and torchattacks

    architecture = deserialize_classifier((directory / "hoplite-1m-0.safetensors").read_bytes()).architecture
    initial = DefendedClassifier.from_seed(architecture, seed=0)

    @cache
    def tune_peer(name: str) -> float:
        return tune_learning_rate(PEER_TRAINERS[name], initial, task, TUNING_BUDGET_S)

    def run_tuned_peer(name: str) -> BenchmarkOutput:
        return run_peer(PEER_TRAINERS[name], initial, task, PEER_BUDGET_S, tune_peer(TUNING_PEERS[name]))

    for name in names:
        click.echo(format_result(name, load_or_run(directory, name, partial(run_tuned_peer, name))))


if __name__ == "__main__":
    main()
