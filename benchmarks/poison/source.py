"""An ingested dataset that can be cleaned as in `hoplite run`, with replaced training images."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.dataset import SPLITS, Dataset, Part
from hoplite_core.datasets.ingest import IngestResult
from hoplite_core.datasets.issues import CleaningReport, ImageRecord
from hoplite_core.datasets.splits import HELD_OUT_SPLITS, SplitTable
from hoplite_core.images.types import ImageShape
from hoplite_core.screening.screen import Screener


@dataclass(frozen=True)
class CleaningOutcome:
    """A cleaned dataset, held in memory, with its report."""

    dataset: Dataset
    report: CleaningReport
    elapsed_s: float

    def get_rejected_paths(self, kind: str) -> set[str]:
        return {issue.path for issue in self.report.rejected if issue.kind == kind}

    def get_flagged_paths(self, kind: str) -> set[str]:
        return {issue.path for issue in self.report.flagged if issue.kind == kind}


@dataclass(frozen=True)
class EditableSource:
    """A source that is ingested once and cleaned many times."""

    ingested: IngestResult

    @cached_property
    def training_data(self) -> Part:
        """The images outside the source's held-out splits, which are all that an attacker can modify."""
        return self._load_part([record for record in self.ingested.records if record.split not in HELD_OUT_SPLITS])

    def clean_images(
        self, training_data: Part, screener: Screener | None, split_table: SplitTable | None = None
    ) -> CleaningOutcome:
        """Clean the source with its training images replaced by `training_data`."""
        held_out = self._load_part([record for record in self.ingested.records if record.split in HELD_OUT_SPLITS])
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            ingested = self._write_ingest_result(directory, [training_data, held_out])
            start_time = time.perf_counter()
            cleaned = clean_dataset(ingested, split_table or SplitTable(), (), screener)
            elapsed_s = time.perf_counter() - start_time
            cleaned.write(directory / "dataset")
            dataset = Dataset.open(directory / "dataset")
            in_memory = {split: getattr(dataset, split).take(slice(None)) for split in SPLITS}
            return CleaningOutcome(replace(dataset, **in_memory), cleaned.report, elapsed_s)

    def _write_ingest_result(self, directory: Path, parts: list[Part]) -> IngestResult:
        records_by_path = {record.path: record for record in self.ingested.records}
        records = []
        with (directory / "pixels.bin").open("wb") as pixels:
            for part in parts:
                for path, label, image in zip(part.paths, part.labels, part.images, strict=True):
                    class_name = self.ingested.classes[label]
                    record = records_by_path[path]._replace(label=class_name, channels=len(image), offset=pixels.tell())
                    records.append(record)
                    pixels.write(image.tobytes())
        return replace(self.ingested, directory=directory, records=records)

    def _load_part(self, records: list[ImageRecord]) -> Part:
        shape = ImageShape(max(record.channels for record in self.ingested.records), *self.ingested.size)
        class_indices = {name: index for index, name in enumerate(self.ingested.classes)}
        _, groups = np.unique([record.sequence_id or record.path for record in records], return_inverse=True)
        return Part(
            images=np.fromiter(self.ingested.read_images(records, shape), np.dtype((np.uint8, shape)), len(records)),
            labels=np.array([class_indices[record.label] for record in records]),
            groups=groups,
            paths=tuple(record.path for record in records),
            hashes=tuple(record.hash for record in records),
        )
