"""Flip labels of photographs, and measure the "wrong label" findings of cleaning with a pretrained backbone.

The ingested images are cached in DIRECTORY. Only labels outside the source's held-out splits are flipped, and a finding
in any split is false unless its label was flipped.
"""

import time
from pathlib import Path

import click

from benchmarks.poison.source import EditableSource
from hoplite_core.audit.model_import import import_model
from hoplite_core.audit.options import AuditOptions
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.issues import POISON_KIND
from hoplite_core.datasets.sources import open_sources
from hoplite_core.images.types import ImageSize
from hoplite_core.poisoning.flips import flip_labels
from hoplite_core.screening.screen import Screener
from hoplite_core.threats import Threat


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--from", "model", help="The backbone, as for `hoplite add`. By default, only the proxy models screen.")
@click.option("--size", "side", default=96, show_default=True, help="The height and width of the images.")
@click.option("--fraction", default=0.05, show_default=True, help="The fraction of the labels to flip.")
@click.option("--seed", "seeds", multiple=True, default=[1], show_default=True, help="Repeat it for several runs.")
def main(
    *, directory: Path, sources: tuple[str, ...], model: str | None, side: int, fraction: float, seeds: tuple[int, ...]
) -> None:
    size = ImageSize(side, side)
    with open_sources(sources, Path.cwd()) as source_index:
        source = EditableSource(ingest_images(source_index, size, directory))
    weights_path = None
    if model:
        options = AuditOptions(threats=[Threat("linf", 4 / 255)], resize=size)
        weights_path = directory / "backbone.safetensors"
        weights_path.write_bytes(import_model(model, sources, options, new_head=True).weights)
    screener = Screener(initial_weights_path=weights_path, backbone_path=weights_path)

    for seed in seeds:
        flipped = flip_labels(source.training_data, len(source.ingested.classes), fraction, seed=seed)
        flipped_paths = {flipped.data.paths[index] for index in flipped.indices}
        start_cpu_s = time.process_time()
        outcome = source.clean_images(flipped.data, screener)
        results = [f"{len(flipped_paths)} labels flipped"]
        for kind in ("wrong label", "disputed label"):
            flagged_paths = outcome.get_flagged_paths(kind)
            results.append(f"{kind}: {len(flagged_paths)}, of which {len(flagged_paths & flipped_paths)} flipped")
        results.append(f"{len(outcome.get_rejected_paths(POISON_KIND))} rejected as poison")
        click.echo(f"seed {seed}: {'; '.join(results)}; {time.process_time() - start_cpu_s:.0f} CPU s")


if __name__ == "__main__":
    main()
