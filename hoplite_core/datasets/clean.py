"""The cleaning pipeline: apply decisions, reject duplicates and blanks, assign splits, prevent leakage, and screen."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hoplite_core.datasets.class_names import check_classes
from hoplite_core.datasets.dataset import SPLITS, IndexRow, Split, write_dataset
from hoplite_core.datasets.duplicates import drop_duplicates, reject_blank_images
from hoplite_core.datasets.ingest import IngestResult
from hoplite_core.datasets.issues import CleaningReport, ImageRecord
from hoplite_core.datasets.leakage import LeakageChecker, SearchItem
from hoplite_core.datasets.names import build_natural_sort_key, format_truncated_list
from hoplite_core.datasets.overrides import Decision, IssueCollector, ResolvedOverrides, resolve_overrides
from hoplite_core.datasets.perceptual_hash import PERCEPTUAL_HASH_BYTES, PerceptualHashes, hash_ingested_images
from hoplite_core.datasets.splits import (
    HELD_OUT_SPLITS,
    TOO_SMALL_MESSAGE,
    SplitAssignment,
    SplitCandidate,
    SplitTable,
    assign_splits,
)
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape


@dataclass(frozen=True)
class AssignedImages:
    """The images that have not been rejected, each with its split."""

    ingested: IngestResult
    images: list[tuple[ImageRecord, SplitAssignment]]

    @property
    def shape(self) -> ImageShape:
        """The input shape, with 1 channel if the model requires it or all images are grayscale."""
        channels = self.ingested.channels or max((record.channels for record, _ in self.images), default=1)
        return ImageShape(channels, *self.ingested.size)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The classes that have at least one image, in label order."""
        labels = {record.label for record, _ in self.images}
        return tuple(name for name in self.ingested.classes if name in labels)


# Reports label errors and poison, and returns the content hashes that it rejects. See `hoplite_core.screening.screen`.
ScreenFunction = Callable[[AssignedImages, IssueCollector], Set[str]]


@dataclass(frozen=True)
class CleaningResult:
    """A cleaned dataset before it is written.

    Attributes:
        ingested: The input.
        classes: The classes that have at least one image, in label order.
        shape: The input shape.
        records: The images of each split, in their final order.
        groups: The group id by content hash.
        report: The issues and warnings.
        overrides: The user's decisions.
    """

    ingested: IngestResult
    classes: tuple[str, ...]
    shape: ImageShape
    records: dict[Split, list[ImageRecord]]
    groups: dict[str, int]
    report: CleaningReport
    overrides: ResolvedOverrides

    def check_trainable(self) -> None:
        """Raise `HopliteError` unless there are at least two classes, all with training images, and no empty split."""
        try:
            check_classes(self.classes, {record.label for record in self.records["train"]})
            if not all(self.records.values()):
                raise HopliteError(TOO_SMALL_MESSAGE)
        except HopliteError as error:
            rejected = self.report.rejected
            if not rejected:
                raise
            example = f"{rejected[0].path} ({rejected[0].reason})"
            raise HopliteError(f"{error} Cleaning rejected {len(rejected):,} file(s), such as {example}.") from None

    def write(self, directory: Path) -> None:
        """Write the dataset to `directory`, in the format that `Dataset.open` reads."""
        label_by_class = {name: label for label, name in enumerate(self.classes)}
        rows = {
            split: [
                IndexRow(label_by_class[record.label], self.groups[record.hash], record.path, record.hash)
                for record in records
            ]
            for split, records in self.records.items()
        }
        images = {split: self.ingested.read_images(records, self.shape) for split, records in self.records.items()}
        write_dataset(directory, self.classes, self.shape, rows, images, self.ingested.pixel_ranges)


def clean_dataset(
    ingested: IngestResult,
    table: SplitTable,
    decisions: Sequence[Decision] = (),
    screener: ScreenFunction | None = None,
) -> CleaningResult:
    """Reject or flag the images of `ingested` that fail a check, and assign the kept images to splits.

    Args:
        ingested: The decoded images.
        table: The splits of earlier runs. New images are appended to it.
        decisions: The user's overrides.
        screener: The check for label errors and poison. None skips it.

    Raises:
        HopliteError: Two decisions conflict.
    """
    overrides = resolve_overrides(decisions, ingested)
    collector = IssueCollector(overrides, rejected=list(ingested.rejected))
    assigned = AssignedImages(ingested, _filter_and_assign_splits(ingested, table, collector))
    poison_hashes = screener(assigned, collector) if screener else set()
    if poison_hashes:
        images = [(record, assignment) for record, assignment in assigned.images if record.hash not in poison_hashes]
        assigned = replace(assigned, images=images)

    _flag_moved_images(assigned, collector)
    if empty_classes := set(ingested.classes) - set(assigned.classes):
        names = format_truncated_list(empty_classes)
        collector.warnings.insert(0, f"No image of class {names} remains, so the model will not have that class.")
    return CleaningResult(
        ingested=ingested,
        classes=assigned.classes,
        shape=assigned.shape,
        records=_sort_into_splits(assigned),
        groups={record.hash: assignment.group for record, assignment in assigned.images},
        report=collector.build_report(),
        overrides=overrides,
    )


def _filter_and_assign_splits(
    ingested: IngestResult, table: SplitTable, collector: IssueCollector
) -> list[tuple[ImageRecord, SplitAssignment]]:
    """Return the kept images of `ingested` with their splits, and append the new assignments to `table`.

    Rejected and flagged files are reported to `collector`.
    """
    recorded_splits = table.get_split_by_hash()
    images = []
    candidates = []
    for copies in drop_duplicates(collector.overrides.records, recorded_splits, collector):
        images.append(copies[0])
        candidates.append(_make_split_candidate(copies))
    kept_hashes = {image.hash for image in images}

    # A rejected or deleted image still has its split, which its near duplicates must respect.
    rejected_by_hash = {
        record.hash: record
        for record in collector.overrides.records
        if record.hash not in kept_hashes and (record.hash in recorded_splits or record.split in HELD_OUT_SPLITS)
    }
    records = [*images, *rejected_by_hash.values()]
    perceptual_hashes, value_spreads = hash_ingested_images(ingested, records)
    kept_hashes -= reject_blank_images(images, value_spreads[: len(images)], collector)

    checker = _build_leakage_checker(
        records,
        perceptual_hashes,
        kept_hashes=kept_hashes,
        recorded_splits=recorded_splits,
        recorded_perceptual_hashes=table.perceptual_hashes,
        collector=collector,
    )
    kept_hashes -= checker.reject_duplicates_of_source_held_out_images()
    clusters = checker.find_clusters()
    candidates = [
        candidate._replace(cluster=clusters[candidate.hash]) if candidate.hash in clusters else candidate
        for candidate in candidates
        if candidate.hash in kept_hashes
    ]

    assignments = assign_splits(candidates, table)
    for index, image in enumerate(images):
        if image.hash in assignments:
            table.perceptual_hashes.setdefault(image.hash, perceptual_hashes[index].tobytes())
        elif image.hash in kept_hashes:
            collector.reject(image, "bridge", "bridge: its sequence or its near duplicates span two splits")
            kept_hashes.remove(image.hash)

    split_by_hash = {content_hash: assignment.split for content_hash, assignment in assignments.items()}
    kept_hashes -= checker.reject_leaks(split_by_hash)
    checker.flag_near_duplicates()
    return [(image, assignments[image.hash]) for image in images if image.hash in kept_hashes]


def _build_leakage_checker(
    records: Sequence[ImageRecord],
    perceptual_hashes: PerceptualHashes,
    *,
    kept_hashes: Set[str],
    recorded_splits: Mapping[str, Split],
    recorded_perceptual_hashes: Mapping[str, bytes],
    collector: IssueCollector,
) -> LeakageChecker:
    """Build a checker over `records` and over the images of the split table that were deleted from the sources."""
    items = [
        SearchItem(
            record=record,
            split=recorded_splits.get(record.hash, _get_source_held_out_split(record)),
            is_in_table=record.hash in recorded_splits,
            is_kept=record.hash in kept_hashes,
        )
        for record in records
    ]
    present_hashes = {record.hash for record in records}
    deleted_hash_bytes = bytearray()
    for content_hash, perceptual_hash in recorded_perceptual_hashes.items():
        if content_hash not in present_hashes:
            items.append(SearchItem(record=None, split=recorded_splits[content_hash], is_in_table=True, is_kept=False))
            deleted_hash_bytes += perceptual_hash
    deleted_count = len(items) - len(records)
    deleted_hashes = np.frombuffer(deleted_hash_bytes, np.uint8).reshape(deleted_count, PERCEPTUAL_HASH_BYTES)
    return LeakageChecker(items, np.concatenate([perceptual_hashes, deleted_hashes]), collector)


def _make_split_candidate(copies: Sequence[ImageRecord]) -> SplitCandidate:
    kept = copies[0]
    # A training duplicate of a test image must not move its whole sequence to the test split.
    sequence_ids = {copy.sequence_id for copy in copies if copy.sequence_id and copy.split == kept.split}
    return SplitCandidate(kept.hash, kept.label, _get_source_held_out_split(kept), tuple(sorted(sequence_ids)))


def _get_source_held_out_split(record: ImageRecord) -> Split | None:
    return record.split if record.split in HELD_OUT_SPLITS else None


def _flag_moved_images(assigned: AssignedImages, collector: IssueCollector) -> None:
    for record, (split, _) in assigned.images:
        if record.split in HELD_OUT_SPLITS and record.split != split:
            reason = f"the source has it in {record.split}, but it stays in {split}: an image never changes split"
            collector.flag(record, "moved", reason)


def _sort_into_splits(assigned: AssignedImages) -> dict[Split, list[ImageRecord]]:
    """Group `assigned.images` by split.

    The test split is sorted by path, and the other splits by content hash, which is a deterministic shuffle.
    """
    records_by_split: dict[Split, list[ImageRecord]] = {split: [] for split in SPLITS}
    for record, assignment in assigned.images:
        records_by_split[assignment.split].append(record)
    for split, records in records_by_split.items():
        if split == "test":
            records.sort(key=lambda record: build_natural_sort_key(record.path))
        else:
            records.sort(key=lambda record: record.hash)
    return records_by_split
