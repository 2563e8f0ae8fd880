"""Measure what cleaning rejects in a dataset, and its recall of near duplicates injected among the training images.

With --grow, measure time and peak memory on that many images instead: rotations, mirror images and shifts of the
dataset, and one large cluster of noisy copies. The ingest is cached in DIRECTORY, so use a new one for other sources
or options.
"""

import io
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image

from hoplite_core.datasets.clean import CleaningResult, clean_dataset
from hoplite_core.datasets.ingest import IngestResult, ingest_images, measure_image_size
from hoplite_core.datasets.source_files import Sample
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import HELD_OUT_SPLITS, SplitTable
from hoplite_core.images.decode import decode_image
from hoplite_core.images.transforms import convert_to_pil
from hoplite_core.images.types import ImageShape
from hoplite_core.reports.data_card import write_data_card

INJECTED_PREFIX = "injected/"  # an injected copy has the path injected/EDIT/ORIGINAL_PATH
COPIES_PER_EDIT = 250
LARGE_CLUSTER_FRACTION = 0.04


def compress_as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def rescale_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)


def brighten_image(image: Image.Image, factor: float = 1, offset: int = 0) -> Image.Image:
    return image.point(lambda value: min(255, round(value * factor) + offset))


def apply_combined_edit(image: Image.Image) -> Image.Image:
    return compress_as_jpeg(brighten_image(rescale_image(image, factor=1.5), factor=1.1), quality=85)


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG 90": partial(compress_as_jpeg, quality=90),
    "JPEG 75": partial(compress_as_jpeg, quality=75),
    "JPEG 50": partial(compress_as_jpeg, quality=50),
    "size x2": partial(rescale_image, factor=2),
    "size x0.75": partial(rescale_image, factor=0.75),
    "brightness x1.1": partial(brighten_image, factor=1.1),
    "brightness +10": partial(brighten_image, offset=10),
    "size x1.5, brightness x1.1, JPEG 85": apply_combined_edit,
}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--grow", "image_count", type=click.IntRange(1), metavar="IMAGES", help="The size of the grown dataset.")
@click.option("--seed", default=1, show_default=True)
def main(directory: Path, sources: tuple[str, ...], image_count: int | None, seed: int) -> None:
    if not (directory / "ingested" / "index.json").exists():
        with ProcessPoolExecutor(1) as pool:  # so that the peak memory of this process is that of cleaning
            pool.submit(_ingest_with_copies, directory, sources, image_count, seed).result()
    start_time = time.perf_counter()
    ingested = IngestResult.open(directory / "ingested")
    original_records = [record for record in ingested.records if not record.path.startswith(INJECTED_PREFIX)]
    table = SplitTable()
    result = clean_dataset(replace(ingested, records=original_records), table)
    table.write(directory / "splits.csv")
    elapsed_s = time.perf_counter() - start_time
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    click.echo(f"Cleaned {len(original_records):,} images in {elapsed_s:.1f} s, peak memory {peak_mib:,.0f} MiB")
    _print_issue_counts(result)
    if not image_count:
        write_data_card(result, directory / "card", directory.name)
        _print_recall_and_precision(clean_dataset(ingested, SplitTable()))


def _print_issue_counts(result: CleaningResult) -> None:
    training_files = {record.file for record in result.ingested.records if record.split not in HELD_OUT_SPLITS}
    rejected_count = sum(issue.file in training_files for issue in result.report.rejected)
    click.echo(
        f"Rejected {rejected_count:,} of {len(training_files):,} training images "
        f"({rejected_count / len(training_files):.3%})"
    )
    for title, issues in [("Rejected", result.report.rejected), ("Flagged", result.report.flagged)]:
        click.echo(f"{title}: {dict(Counter(issue.kind for issue in issues))}")


def _print_recall_and_precision(result: CleaningResult) -> None:
    """Print the recall and precision of duplicate detection in `result` on the injected copies.

    A copy is detected if it is rejected or grouped with its original. The dataset's own duplicates count as false
    positives.
    """
    hash_by_path = {record.path: record.hash for record in result.ingested.records}
    split_by_hash = {record.hash: split for split, records in result.records.items() for record in records}
    original_by_copy = {}
    detected_counts = Counter[str]()
    leak_count = 0
    for path, copy_hash in hash_by_path.items():
        if not path.startswith(INJECTED_PREFIX):
            continue
        edit, _, original_path = path.removeprefix(INJECTED_PREFIX).partition("/")
        original_by_copy[path] = original_path
        original_hash = hash_by_path[original_path]
        if copy_hash not in split_by_hash or result.groups[copy_hash] == result.groups.get(original_hash):
            detected_counts[edit] += 1
        splits = [split_by_hash.get(copy_hash), split_by_hash.get(original_hash)]
        if None not in splits and splits.count("train") == 1:
            leak_count += 1
    for edit in EDITS:
        click.echo(f"Recall, {edit}: {detected_counts[edit] / COPIES_PER_EDIT:.1%}")

    pairs = [issue for issue in (*result.report.rejected, *result.report.flagged) if issue.other_path]
    true_positive_count = sum(
        original_by_copy.get(issue.path) == issue.other_path or original_by_copy.get(issue.other_path) == issue.path
        for issue in pairs
    )
    click.echo(
        f"Recall {detected_counts.total() / len(original_by_copy):.1%} of {len(original_by_copy):,} copies, precision "
        f"{true_positive_count / len(pairs):.1%} of {len(pairs):,} pairs; {leak_count} span train and a held-out split"
    )


def _ingest_with_copies(directory: Path, sources: tuple[str, ...], image_count: int | None, seed: int) -> None:
    generator = np.random.default_rng(seed)
    with open_sources(sources, Path.cwd()) as source_index:
        size = measure_image_size(source_index)
        if image_count:
            samples = _generate_synthetic_samples(
                ingest_images(source_index, size, directory / "original"), image_count, generator
            )
        else:
            training_samples = [sample for sample in source_index.samples if sample.split not in HELD_OUT_SPLITS]
            samples = [*source_index.samples, *_make_edited_copies(training_samples, generator)]
        ingest_images(replace(source_index, samples=samples), size, directory / "ingested")


def _make_edited_copies(samples: list[Sample], generator: np.random.Generator) -> list[Sample]:
    """Return edited copies of random `samples` at their original resolution, `COPIES_PER_EDIT` for each of `EDITS`."""
    indices = np.sort(generator.choice(len(samples), COPIES_PER_EDIT * len(EDITS), replace=False))
    edits = generator.permutation(list(EDITS) * COPIES_PER_EDIT)
    copies = []
    for index, edit in zip(indices, edits, strict=True):
        original = samples[index]
        image = EDITS[edit](decode_image(original.load()))
        copies.append(Sample(f"{INJECTED_PREFIX}{edit}/{original.path}", original.label, original.split, image.copy))
    return copies


def _generate_synthetic_samples(
    original: IngestResult, image_count: int, generator: np.random.Generator
) -> list[Sample]:
    """Return `image_count` samples: noisy copies of the first image of `original`, then transforms of all images."""
    records = original.records
    shape = ImageShape(max(record.channels for record in records), *original.size)
    images = list(original.read_images(records, shape))
    cluster_size = int(image_count * LARGE_CLUSTER_FRACTION)

    def load_noisy_copy() -> Image.Image:
        return convert_to_pil((images[0] + generator.integers(-3, 4, shape)).clip(0, 255).astype(np.uint8))

    def load_transformed_image(index: int, transform_id: int) -> Image.Image:
        is_mirrored = transform_id % 8 >= 4
        pixels = images[index][:, :, ::-1] if is_mirrored else images[index]
        pixels = np.rot90(pixels, transform_id % 4, axes=(1, 2))
        return convert_to_pil(np.roll(pixels, 3 * (transform_id // 8), axis=2))

    samples = []
    for number in range(image_count):
        transform_id, index = divmod(max(number - cluster_size, 0), len(records))
        load = load_noisy_copy if number < cluster_size else partial(load_transformed_image, index, transform_id)
        samples.append(Sample(f"{records[index].label}/{number}", records[index].label, None, load))
    return samples


if __name__ == "__main__":
    main()
