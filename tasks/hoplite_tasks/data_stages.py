"""The commands of dvc.yaml. DVC runs them in a hoplite's data directory, and records this module's path in dvc.lock."""

import json
import logging
import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hoplite_core.datasets.clean import CleaningResult, clean_dataset
from hoplite_core.datasets.ingest import IngestResult, ingest_images, measure_image_size
from hoplite_core.datasets.issues import CleaningReport
from hoplite_core.datasets.overrides import read_decisions
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from hoplite_core.images.pixel_ranges import PixelRanges
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageSize
from hoplite_core.lifecycle.input_format import PinnedFormat
from hoplite_core.reports.data_card import FINDINGS_CSV_FILE, write_data_card
from hoplite_core.screening.screen import Screener
from hoplite_core.utils import text
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.progress import attach_handler
from hoplite_core.workspace.data_directory import (
    BACKBONE_FILE,
    CARD_DIRECTORY,
    CHAMPION_SPLITS_FILE,
    CLEANING_FILE,
    DATASET_DIRECTORY,
    DECISIONS_FILE,
    DEFAULT_SIZE_FILE,
    ENCODING_WARNINGS_FILE,
    INGESTED_DIRECTORY,
    INITIAL_WEIGHTS_FILE,
    PINNED_FORMAT_FILE,
    REQUEST_FILE,
    SPLIT_TABLE_FILE,
    STAGE_ERROR_FILE,
)

_MAX_DESATURATED_FRACTION = 0.05


def run_ingest() -> None:
    """Decode the images of the sources in request.json into the ingested directory."""
    request = json.loads(REQUEST_FILE.read_bytes())
    pinned_format = _read_pinned_format()
    # The default size is measured only once, even before the first release pins it.
    default_size = json.loads(DEFAULT_SIZE_FILE.read_bytes()) if exists(DEFAULT_SIZE_FILE) else None
    with open_sources(request["sources"], _get_workspace_root()) as source_index:
        channels = request.get("channels") or pinned_format.channels
        resize_and_crop = TypeAdapter[Any](ResizeAndCrop | None).validate_python(request["framing"])
        if request["shape"]:
            channels, height, width = request["shape"]
            size = ImageSize(height, width)
        elif request["size"]:
            size = ImageSize(request["size"], request["size"])
        else:
            size = pinned_format.size or (
                ImageSize(*default_size) if default_size else measure_image_size(source_index)
            )
            default_size = size
        pixel_ranges = pinned_format.pixel_ranges
        if value_range := tuple(request.get("pixel_range") or ()):
            pixel_ranges = PixelRanges(value_range, value_range)
        ingest_images(
            source_index, size, INGESTED_DIRECTORY, channels, resize_and_crop, pixel_ranges=pixel_ranges or "measure"
        )
    write_atomically(DEFAULT_SIZE_FILE, json.dumps(default_size).encode())


def run_clean() -> None:
    """Clean and screen the ingested images, and write the dataset, its splits, the report and the data card."""
    table = SplitTable.read(SPLIT_TABLE_FILE)
    backbone = json.loads(BACKBONE_FILE.read_bytes())
    screener = Screener(
        known_poison=CleaningReport.read(CLEANING_FILE).known_poison if exists(CLEANING_FILE) else {},
        initial_weights_path=INITIAL_WEIGHTS_FILE if exists(INITIAL_WEIGHTS_FILE) else None,
        backbone_path=_get_workspace_root() / backbone["path"] if backbone else None,
        champion_hashes=set(SplitTable.read(CHAMPION_SPLITS_FILE).get_split_by_hash()),
    )
    ingested = IngestResult.open(INGESTED_DIRECTORY)
    cleaned = clean_dataset(ingested, table, read_decisions(DECISIONS_FILE.absolute()), screener)
    if _read_pinned_format().channels == 1:
        cleaned = _warn_about_desaturation(cleaned)
    cleaned.report.write(CLEANING_FILE)
    write_data_card(cleaned, CARD_DIRECTORY, Path.cwd().name)
    (CARD_DIRECTORY / FINDINGS_CSV_FILE).chmod(0o444)  # edits would be lost when the next card is written
    cleaned.check_trainable()
    table.write(SPLIT_TABLE_FILE)  # first, so that no dataset exists without its recorded splits
    cleaned.write(DATASET_DIRECTORY)


def _get_workspace_root() -> Path:
    return Path(os.environ.get("HOPLITE_WORKSPACE", "../.."))


def _read_pinned_format() -> PinnedFormat:
    if not exists(PINNED_FORMAT_FILE):
        return PinnedFormat()
    return PinnedFormat.model_validate_json(PINNED_FORMAT_FILE.read_bytes())


def _warn_about_desaturation(cleaned: CleaningResult) -> CleaningResult:
    desaturated_count = cleaned.ingested.desaturated_count
    image_count = len(cleaned.ingested.records)
    if desaturated_count <= _MAX_DESATURATED_FRACTION * image_count:
        return cleaned
    warning = (
        f"{desaturated_count:,} of {image_count:,} images are in colour, and were converted because the released "
        "model takes grayscale. In hoplite.toml, set `channels = 3` to train on colour, or `channels = 1` to confirm."
    )
    return replace(cleaned, report=replace(cleaned.report, warnings=[warning, *cleaned.report.warnings]))


def main(stage: str) -> None:
    """Run `stage` ("ingest" or "clean"), and write errors and encoding warnings to files for DVC's parent process."""
    write_atomically(STAGE_ERROR_FILE, b"")
    warning_handler = logging.FileHandler(ENCODING_WARNINGS_FILE, encoding="utf-8", errors="backslashreplace")
    try:
        with closing(warning_handler), attach_handler(warning_handler, text.logger):
            {"ingest": run_ingest, "clean": run_clean}[stage]()
    except HopliteError as error:
        write_atomically(STAGE_ERROR_FILE, os.fsencode(str(error)))
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
