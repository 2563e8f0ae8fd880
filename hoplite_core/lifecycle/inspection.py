"""The dry run of ingest and cleaning behind `hoplite inspect`, which needs no workspace."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.ingest import IngestResult, ingest_images, measure_image_size
from hoplite_core.datasets.overrides import read_decisions
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.images.types import ImageSize
from hoplite_core.reports.data_card import summarize_cleaning, write_data_card
from hoplite_core.screening.screen import Screener
from hoplite_core.utils.progress import ProgressCounter, ProgressEvent, report_progress


def inspect_sources(
    sources: Sequence[str],
    *,
    side: int | None = None,
    decisions_path: Path | None = None,
    card_directory: Path | None = None,
    screen: bool = True,
) -> dict[str, Any]:
    """Ingest and clean `sources` in a temporary directory, with the splits that a new hoplite would get.

    Args:
        sources: Paths relative to the current directory, s3:// URLs or catalogue names.
        side: The height and width to resize to, in pixels. If None, the size is selected from the images.
        decisions_path: A CSV file of keep, drop and relabel decisions.
        card_directory: The directory for the data card. If None, no card is written.
        screen: Whether to screen for label errors and poison, which takes most of the time.

    Returns:
        The content of `card.json`.

    Raises:
        HopliteError: A source or the decisions file is missing or invalid.
    """
    decisions = read_decisions(decisions_path) if decisions_path else []
    screener = Screener(on_progress=_report_screening_progress) if screen else None
    with TemporaryDirectory(prefix="hoplite-") as temporary_directory:
        ingested = _ingest_sources(sources, side, Path(temporary_directory))
        report_progress(ProgressEvent("checking for duplicates and blank images"))
        result = clean_dataset(ingested, SplitTable(), decisions, screener)
        if card_directory is None:
            return summarize_cleaning(result)
        report_progress(ProgressEvent("writing the data card"))
        return write_data_card(result, card_directory, ", ".join(Path(source).resolve().name for source in sources))


def _ingest_sources(sources: Sequence[str], side: int | None, directory: Path) -> IngestResult:
    with open_sources(sources, Path.cwd()) as source_index:
        image_count = len(source_index.samples)
        counter = ProgressCounter(f"reading {image_count:,} images")
        counter.set_completed_count(0, image_count)
        size = ImageSize(side, side) if side else measure_image_size(source_index)
        return ingest_images(source_index, size, directory, on_progress=counter.set_completed_count)


def _report_screening_progress(fraction: float) -> None:
    report_progress(ProgressEvent("screening for label errors and poison", fraction))
