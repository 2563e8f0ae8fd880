"""Rejection of exact duplicates and of blank images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.issues import ImageRecord
from hoplite_core.datasets.names import build_natural_sort_key, format_truncated_list
from hoplite_core.datasets.overrides import IssueCollector
from hoplite_core.datasets.splits import HELD_OUT_SPLITS

_MAX_BLANK_SPREAD = 4  # of 255. The values of GTSRB's darkest images span more than 10


def drop_duplicates(
    records: Iterable[ImageRecord], recorded_splits: Mapping[str, Split], collector: IssueCollector
) -> Iterator[list[ImageRecord]]:
    """Yield the `records` of each kept image, preferred file first, and reject the other files in `collector`.

    The preferred file is in the image's split in `recorded_splits`, or else in the source's test or validation split.
    An image with conflicting labels is kept only if a held-out file or a decision determines the label.
    """
    overrides = collector.overrides
    records_by_hash: dict[str, list[ImageRecord]] = defaultdict(list)
    for record in records:
        records_by_hash[record.hash].append(record)

    def get_rank(record: ImageRecord) -> tuple[bool, ...]:
        source_split = record.split or "train"
        return (
            recorded_splits.get(record.hash, source_split) != source_split,
            record.split != "test",
            record.split != "validation",
            not overrides.get_keep_decision(record),
        )

    for files in records_by_hash.values():
        if len(files) > 1:
            files.sort(key=lambda record: (get_rank(record), build_natural_sort_key(record.path)))
        copies = _apply_drop_decisions(files, collector)
        if not copies:
            continue
        preferred = files[0]
        kept = copies[0]
        if preferred.split in HELD_OUT_SPLITS and kept.split not in HELD_OUT_SPLITS:
            # Dropping a held-out file must not let its duplicate into the training split.
            for copy in copies:
                collector.reject(copy, "duplicate", f"duplicate of {preferred.path}, which is held out", preferred)
        elif all(copy.label == kept.label for copy in copies):
            for copy in copies[1:]:
                collector.reject(copy, "duplicate", f"duplicate of {kept.path}", kept)
            yield copies
        else:
            is_label_trusted = kept.split in HELD_OUT_SPLITS or overrides.get_keep_decision(kept) is not None
            top_ranked = [copy for copy in copies if get_rank(copy) == get_rank(kept)]
            is_resolved = is_label_trusted and all(copy.label == kept.label for copy in top_ranked)
            _report_label_conflict(copies, collector, keep_first=is_resolved)
            if is_resolved:
                yield [copy for copy in copies if copy.label == kept.label]


def reject_blank_images(
    records: Sequence[ImageRecord], value_spreads: NDArray[np.uint8], collector: IssueCollector
) -> set[str]:
    """Reject the blank images among `records`, and return the content hashes of the rejected images.

    An image is blank if its element of `value_spreads` is at most `_MAX_BLANK_SPREAD`. A class that is mostly blank,
    such as `empty`, is assumed to be intentional, and only gets a warning. Held-out images and images with a keep
    decision are not rejected.
    """
    blanks = [records[index] for index in np.flatnonzero(value_spreads <= _MAX_BLANK_SPREAD).tolist()]
    class_sizes = Counter(record.label for record in records)
    blank_counts = Counter(record.label for record in blanks)
    blank_classes = {label for label, count in blank_counts.items() if count > class_sizes[label] / 2}
    for label in sorted(blank_classes):
        collector.warnings.append(f"Most images of class {label!r} are blank, so they are kept.")
    rejected_hashes = set()
    for record in blanks:
        if record.label in blank_classes:
            continue
        if collector.reject_unless_overridden(record, "blank", "blank: all pixels have nearly the same colour"):
            rejected_hashes.add(record.hash)
    return rejected_hashes


def _apply_drop_decisions(records: Iterable[ImageRecord], collector: IssueCollector) -> list[ImageRecord]:
    """Reject the `records` that have a drop decision, and return the remaining records."""
    remaining = []
    for record in records:
        if decision := collector.overrides.get_drop_decision(record):
            collector.reject(record, "decision", f"decision: dropped by {decision.location}")
        else:
            remaining.append(record)
    return remaining


def _report_label_conflict(copies: Sequence[ImageRecord], collector: IssueCollector, *, keep_first: bool) -> None:
    first = copies[0]
    conflicting = next(copy for copy in copies if copy.label != first.label)
    labels = format_truncated_list({copy.label for copy in copies})
    for copy in copies:
        other = conflicting if copy.label == first.label else first
        reason = f"label conflict: the same pixels as {other.path}, under the labels {labels}"
        if keep_first and copy is first:
            collector.flag(copy, "label conflict", reason, other)
        else:
            collector.reject(copy, "label conflict", reason, other)
