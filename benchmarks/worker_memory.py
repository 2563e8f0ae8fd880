"""Measure a training worker's peak memory on random 28x28 images, using the train stage on a local Ray. Linux only."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import psutil

from hoplite_core.datasets.dataset import SPLITS, Dataset, IndexRow, write_dataset
from hoplite_core.images.types import ImageShape
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings, RaySettings
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.ray_backend.cluster import connect_to_ray
from hoplite_tasks.stages.train import train_challenger

IMAGE_SHAPE = ImageShape(1, 28, 28)
CLASSES = tuple("0123456789")
SAMPLE_INTERVAL_S = 0.1
WORKER_TITLE_PREFIX = "ray::_train"  # Ray sets a worker's process title from its task's name


@click.command(help=__doc__)
@click.option("--budget", default="20s", show_default=True, help="The training budget.")
@click.argument("image_counts", metavar="IMAGES...", type=int, nargs=-1, required=True)
def main(budget: str, image_counts: tuple[int, ...]) -> None:
    settings = HopliteSettings.model_validate({"sources": ["noise"], "threats": [{"eps": 0.1}], "budget": budget})
    for image_count in image_counts:
        with tempfile.TemporaryDirectory() as directory:
            workspace = Workspace.from_path(Path(directory))
            dataset = write_random_dataset(Path(directory, "dataset"), image_count)
            # A new Ray instance for each size, so that no worker retains memory from the previous one.
            with connect_to_ray(workspace, RaySettings()):
                context = RunContext.create(workspace, "noise", settings, "benchmark", from_scratch=True)
                click.echo(f"{image_count:,} images, {profile_training(context, dataset)}")


def profile_training(context: RunContext, dataset: Dataset) -> str:
    """Run the train stage on `dataset`, and return the epoch count and the worker's peak memory as text."""
    peak_anonymous_bytes = 0
    peak_resident_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(train_challenger, context, executor, dataset)
        while wait([future], timeout=SAMPLE_INTERVAL_S).not_done:
            for anonymous_bytes, resident_bytes in iter_worker_memory():
                peak_anonymous_bytes = max(peak_anonymous_bytes, anonymous_bytes)
                peak_resident_bytes = max(peak_resident_bytes, resident_bytes)
    return (
        f"{future.result().training.state.epochs:.2f} epochs: {peak_anonymous_bytes / 1e6:,.0f} MB anonymous, "
        f"{peak_resident_bytes / 1e6:,.0f} MB with mapped files"
    )


def write_random_dataset(directory: Path, train_size: int) -> Dataset:
    """Write and open a dataset of uniform noise. Each held-out split has a twentieth of `train_size` images."""
    rng = np.random.default_rng(0)
    sizes = {split: train_size if split == "train" else train_size // 20 for split in SPLITS}
    rows = {
        split: [IndexRow(index % len(CLASSES), index, "", "") for index in range(size)] for split, size in sizes.items()
    }
    images = {split: rng.integers(0, 256, (size, *IMAGE_SHAPE), dtype=np.uint8) for split, size in sizes.items()}
    write_dataset(directory, CLASSES, IMAGE_SHAPE, rows, images)
    return Dataset.open(directory)


def iter_worker_memory() -> Iterator[tuple[int, int]]:
    """Yield the anonymous and the total resident bytes of each training worker that this process started."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(WORKER_TITLE_PREFIX):
                memory = process.memory_info()
                yield memory.rss - memory.shared, memory.rss


if __name__ == "__main__":
    main()
