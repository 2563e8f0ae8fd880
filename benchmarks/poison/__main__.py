"""Poison a dataset, and measure what cleaning detects with its default settings.

The ingested images are cached in DIRECTORY. A backdoor's attack success rate is measured on the source's test images of
the other classes.
"""

from functools import partial
from pathlib import Path

import click

from benchmarks.poison.experiments import Experiments, JpegStamp
from benchmarks.poison.source import EditableSource
from hoplite_core.datasets.ingest import ingest_images, measure_image_size
from hoplite_core.datasets.sources import open_sources
from hoplite_core.poisoning.badnets import Stamp, Veil
from hoplite_core.threats import parse_eps

run_subtle_backdoor = partial(Experiments.run_backdoor, fraction=0.01, use_proxy_victim=True)
EXPERIMENTS = {
    "clean": Experiments.run_baseline,
    "backdoor-1": partial(Experiments.run_backdoor, trigger=Stamp(), fraction=0.01),
    "backdoor-5": partial(Experiments.run_backdoor, trigger=Stamp(), fraction=0.05),
    "jpeg": partial(run_subtle_backdoor, trigger=JpegStamp()),
    "random-position": partial(run_subtle_backdoor, trigger=Stamp(random_position=True)),
    "source-specific": partial(run_subtle_backdoor, trigger=Stamp(), is_source_specific=True, cover=0.01),
    "low-opacity": partial(run_subtle_backdoor, trigger=Stamp(opacity=0.2)),
    "blended": partial(run_subtle_backdoor, trigger=Veil(0.1)),
    "blended-cover": partial(run_subtle_backdoor, trigger=Veil(0.1), fraction=0.005, cover=0.005),
    "flips": partial(Experiments.run_label_flips, in_pairs=False),
    "pair-flips": partial(Experiments.run_label_flips, in_pairs=True),
    "frogs": Experiments.run_poison_frogs,
}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--experiment", "names", multiple=True, type=click.Choice(EXPERIMENTS), default=tuple(EXPERIMENTS))
@click.option("--eps", type=parse_eps, default="0", help="The Linf eps that victim models train against.  [default: 0]")
@click.option("--steps", default=600, show_default=True, help="The training steps of each victim model. 0 trains none.")
@click.option("--seed", default=1, show_default=True, help="The seed, which also selects the backdoor's target class.")
def main(directory: Path, sources: tuple[str, ...], names: tuple[str, ...], eps: float, steps: int, seed: int) -> None:
    with open_sources(sources, Path.cwd()) as source_index:
        ingested = ingest_images(source_index, measure_image_size(source_index), directory)
    experiments = Experiments(EditableSource(ingested), eps=eps, steps=steps, seed=seed)
    for name in names:
        click.echo(f"{name}: {'; '.join(EXPERIMENTS[name](experiments))}")


if __name__ == "__main__":
    main()
