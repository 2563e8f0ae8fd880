"""The result of the ingest and clean stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.models.pretrained import PretrainedModelInfo
from hoplite_core.workspace.data_directory import CARD_DIRECTORY, CARD_HTML_FILE, DATASET_DIRECTORY


@dataclass(frozen=True)
class PreparedData:
    """A hoplite's cleaned dataset, with a summary of the cleaning."""

    directory: Path
    pretrained: PretrainedModelInfo | None
    is_reused: bool  # DVC ran no stage
    rejected_count: int
    warnings: Sequence[str]
    report_path: Path  # of the `CleaningReport`
    lock: str  # the text of dvc.lock, which identifies this version in DVC's cache
    unscreened_classes: Sequence[str] = ()

    @cached_property
    def dataset(self) -> Dataset:
        """The dataset, with the pretrained model's class indices if there is one. Opened on first access."""
        dataset = Dataset.open(self.directory / DATASET_DIRECTORY)
        return self.pretrained.relabel_dataset(dataset) if self.pretrained else dataset

    def copy_without_dataset(self) -> PreparedData:
        """Return a copy without the cached dataset, so that its index can be freed until the next access."""
        return replace(self)

    def format_summary(self) -> str:
        """Return one progress line with the size of the dataset and the number of excluded images."""
        dataset = self.dataset
        summary = f"{len(dataset.train):,} training images, {dataset.shape}, in {len(dataset.classes)} classes"
        if self.rejected_count:
            summary += f"; {self.rejected_count:,} excluded (see {CARD_DIRECTORY / CARD_HTML_FILE})"
        if self.unscreened_classes:
            summary += f"; not screened for label errors and poison: {format_truncated_list(self.unscreened_classes)}"
        return f"{summary} (unchanged)" if self.is_reused else summary

    def format_first_warning(self) -> str:
        """Return the first warning and a count of the rest, of which a stale decisions.csv can cause thousands."""
        first, *others = self.warnings
        if others:
            return f"Warning: {first} {self.report_path} has {len(others):,} more."
        return f"Warning: {first}"
