"""Compare ingest with torchvision's ImageFolder, and measure its time and memory on large datasets. Linux only.

Synthetic images are written to DIRECTORY and reused by later runs. 500,000 take 2 GB, and 4 GB more during a run.
"""

import gc
import multiprocessing
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import numpy as np
import psutil
from PIL import Image

from hoplite_core.datasets.dataset import SPLITS, Dataset, IndexRow, write_dataset
from hoplite_core.datasets.ingest import IngestResult, ingest_images, measure_image_size
from hoplite_core.datasets.sources import open_sources
from hoplite_core.images.types import ImageShape, ImageSize

CLASS_COUNT = 10
POLL_INTERVAL_S = 0.25
TEXTURE_WIDTH = 4400
TEXTURE_HEIGHT = 3200
# The period in pixels, the amplitude, and the number of independent channels of each layer of noise.
NOISE_OCTAVES = [(512, 60, 3), (128, 50, 3), (48, 40, 1), (16, 30, 1), (4, 20, 1), (1, 8, 1)]


class Workload(NamedTuple):
    suffix: str
    width: int
    height: int
    output_side: int  # the size that ingest selects, and that torchvision resizes to
    batch_size: int  # small enough that every DataLoader worker gets batches


PHOTOS = Workload(suffix="jpg", width=4032, height=3024, output_side=64, batch_size=4)
TINY_IMAGES = Workload(suffix="png", width=32, height=32, output_side=32, batch_size=256)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--photos", "photo_count", default=100, show_default=True, help="12-megapixel JPEGs in the comparison.")
@click.option("--tiny", "tiny_count", default=50_000, show_default=True, help="32x32 PNGs in the comparison.")
@click.option(
    "--large",
    "large_counts",
    multiple=True,
    default=(50_000, 500_000),
    show_default=True,
    help="32x32 PNGs in a measurement of time and memory.",
)
@click.option("--repeats", default=3, show_default=True, help="Runs of the comparison. The medians are reported.")
def main(directory: Path, photo_count: int, tiny_count: int, large_counts: tuple[int, ...], repeats: int) -> None:
    for workload, image_count in ((PHOTOS, photo_count), (TINY_IMAGES, tiny_count)):
        if image_count:
            compare_with_image_folder(generate_source(directory, workload, image_count), workload, image_count, repeats)
    for image_count in large_counts:
        if image_count:
            measure_time_and_memory(generate_source(directory, TINY_IMAGES, image_count), image_count)


def compare_with_image_folder(source: Path, workload: Workload, image_count: int, repeats: int) -> None:
    import torchvision  # noqa: F401 - imported here so that the import is not timed

    gc.freeze()  # excludes torch's objects from garbage collection, since a real ingest never loads torch
    file_sizes = [len(path.read_bytes()) for path in source.glob("*/*")]  # also fills the page cache
    core_count = len(os.sched_getaffinity(0))
    full_times_s = []
    incremental_times_s = []
    peer_times_s: dict[int, list[float]] = {worker_count: [] for worker_count in (0, *range(2, core_count + 2))}
    for _ in range(repeats):
        with TemporaryDirectory(dir=source.parent) as output_directory:
            full_times_s.append(measure_seconds(run_ingest, source, Path(output_directory)))
            with add_temporary_images(source, workload, image_count):
                incremental_times_s.append(
                    measure_seconds(run_ingest, source, Path(output_directory), workload.output_side)
                )
        for worker_count, times_s in peer_times_s.items():
            times_s.append(measure_seconds(run_image_folder, source, workload, worker_count))

    median_s = statistics.median(full_times_s)
    peer_medians_s = {worker_count: statistics.median(times_s) for worker_count, times_s in peer_times_s.items()}
    peer_summary = ", ".join(f"{time_s:.2f} s with {count} workers" for count, time_s in peer_medians_s.items())
    click.echo(
        f"{image_count:,} {workload.suffix} files of {workload.width}x{workload.height} and "
        f"{statistics.mean(file_sizes) / 1e3:,.1f} kB: Hoplite {median_s:.2f} s "
        f"({min(full_times_s):.2f} to {max(full_times_s):.2f}), {min(peer_medians_s.values()) / median_s:.2f}x "
        f"ImageFolder's best speed; after adding 1%, {statistics.median(incremental_times_s):.2f} s. "
        f"ImageFolder: {peer_summary}"
    )


def run_ingest(source: Path, output_directory: Path, side: int | None = None) -> None:
    """Ingest `source` into `output_directory` at `side` x `side` pixels.

    If `side` is None, measure the image size first, as the data stage does on the first ingest.
    """
    with open_sources([str(source)], Path.cwd()) as source_index:
        size = ImageSize(side, side) if side else measure_image_size(source_index)
        ingested = ingest_images(source_index, size, output_directory)
    assert len(ingested.records) == len(source_index.samples)


def run_image_folder(source: Path, workload: Workload, worker_count: int) -> None:
    """Decode and resize `source` to uint8 with torchvision.

    Unlike ingest, this computes no hashes and writes no files.
    """
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import Compose, PILToTensor, Resize

    dataset = ImageFolder(source, Compose([Resize((workload.output_side, workload.output_side)), PILToTensor()]))
    start_method = "fork" if worker_count else None  # with spawn, each worker's import of torch would be timed
    with warnings.catch_warnings(action="ignore"):  # DataLoader warns about more workers than cores
        loader = DataLoader(
            dataset, workload.batch_size, num_workers=worker_count, multiprocessing_context=start_method
        )
        assert sum(len(labels) for _, labels in loader) == len(dataset)


def measure_time_and_memory(source: Path, image_count: int) -> None:
    peak_kib_by_pid: dict[int, int] = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(time_dataset_steps, source)
        is_done = False
        while not is_done:
            is_done = bool(wait([future], timeout=POLL_INTERVAL_S).done)
            for process in (worker, *worker.children()):
                with suppress(OSError, IndexError):  # the process has just exited
                    peak_kib_by_pid[process.pid] = read_peak_memory_kib(process.pid)
    step_times_s = future.result()
    total_s = sum(step_times_s.values())
    step_summary = ", ".join(f"{name} {time_s:.1f} s" for name, time_s in step_times_s.items())
    click.echo(
        f"{image_count:,} images: {total_s:.1f} s, {total_s / image_count * 1e6:.0f} µs per image ({step_summary}); "
        f"sum of the processes' peak memory: {sum(peak_kib_by_pid.values()) * 1024 / 1e6:,.0f} MB"
    )


def read_peak_memory_kib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def time_dataset_steps(source: Path) -> dict[str, float]:
    """Return the seconds to ingest `source`, write the dataset and open the dataset. Cleaning is skipped."""
    with TemporaryDirectory(dir=source.parent) as directory:
        ingested_directory = Path(directory, "ingested")
        dataset_directory = Path(directory, "dataset")
        return {
            "list and ingest": measure_seconds(run_ingest, source, ingested_directory),
            "write": measure_seconds(write_shuffled_dataset, ingested_directory, dataset_directory),
            "open": measure_seconds(Dataset.open, dataset_directory),
        }


def write_shuffled_dataset(ingested_directory: Path, dataset_directory: Path) -> None:
    ingested = IngestResult.open(ingested_directory)
    shape = ImageShape(3, *ingested.size)
    shuffled = sorted(ingested.records, key=lambda record: record.hash)
    records_by_split = {split: shuffled[index :: len(SPLITS)] for index, split in enumerate(SPLITS)}
    rows = {
        split: [IndexRow(int(record.label), group, record.path, record.hash) for group, record in enumerate(records)]
        for split, records in records_by_split.items()
    }
    images = {split: ingested.read_images(records, shape) for split, records in records_by_split.items()}
    write_dataset(dataset_directory, ingested.classes, shape, rows, images)


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def generate_source(directory: Path, workload: Workload, image_count: int) -> Path:
    """Return a source of `image_count` synthetic images under `directory`, generating the images if absent."""
    source = directory / f"{workload.suffix}-{image_count}"
    if not source.exists():
        temporary_directory = directory / "incomplete"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        for label in range(CLASS_COUNT):
            (temporary_directory / str(label)).mkdir(parents=True)
        generate_texture()  # fills the cache before the workers fork
        with multiprocessing.get_context("fork").Pool() as pool:
            pool.starmap(write_image, ((temporary_directory, workload, index) for index in range(image_count)))
        temporary_directory.rename(source)
    return source


@contextmanager
def add_temporary_images(source: Path, workload: Workload, image_count: int) -> Iterator[None]:
    """Add 1% more images to `source` for the duration of the block."""
    added_count = max(image_count // 100, 1)
    paths = [write_image(source, workload, index) for index in range(image_count, image_count + added_count)]
    try:
        yield
    finally:
        for path in paths:
            path.unlink()


def write_image(source: Path, workload: Workload, index: int) -> Path:
    """Write a texture crop that is unique to `index` under `source`, and return the path.

    For `TINY_IMAGES` the texture is downscaled, as CIFAR's images are.
    """
    texture = generate_texture() if workload == PHOTOS else generate_downscaled_texture()
    top, left = divmod(index, texture.width - workload.width)
    path = source / str(index % CLASS_COUNT) / f"{index}.{workload.suffix}"
    texture.crop((left, top, left + workload.width, top + workload.height)).save(path, quality=92)
    return path


@cache
def generate_texture() -> Image.Image:
    """Return fractal noise that compresses like a photo, with detail at every scale, mostly in luminance."""
    generator = np.random.default_rng(0)
    pixels = np.full((TEXTURE_HEIGHT, TEXTURE_WIDTH, 3), 128, np.float32)
    for period, amplitude, channel_count in NOISE_OCTAVES:
        for channel in range(channel_count):
            noise = generator.uniform(-amplitude, amplitude, (TEXTURE_HEIGHT // period, TEXTURE_WIDTH // period))
            layer = Image.fromarray(noise.astype(np.float32))
            layer = layer.resize((TEXTURE_WIDTH, TEXTURE_HEIGHT), Image.Resampling.BILINEAR)
            pixels[..., channel::channel_count] += np.asarray(layer)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@cache
def generate_downscaled_texture() -> Image.Image:
    """Return `generate_texture()` downscaled by a factor of 4, which leaves 800,000 distinct 32x32 crops."""
    return generate_texture().reduce(4)


if __name__ == "__main__":
    main()
