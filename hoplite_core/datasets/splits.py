"""Append-only, stratified assignment of images to splits.

An image never changes split. A warm-started model has already learned from the training images of earlier runs, so
none of those may be held out later.
"""

import base64
import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hoplite_core.datasets.dataset import SPLITS, Split
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import exists, write_atomically


class HeldOutQuota(NamedTuple):
    """The target size of a held-out split."""

    fraction: float  # of each class
    max_images: int  # over all classes


# In order of priority, for a class that has too few images for all of them.
HELD_OUT_SPLITS: dict[Split, HeldOutQuota] = {
    "gate": HeldOutQuota(fraction=0.10, max_images=2000),
    "validation": HeldOutQuota(fraction=0.10, max_images=1000),
    "test": HeldOutQuota(fraction=0.15, max_images=3000),
}
TOO_SMALL_MESSAGE = (
    "The dataset is too small to fill the train, validation, gate and test splits. "
    "Add images: 12 distinct images per class are enough to start."
)

_MAX_SMALL_GROUP_SIZE = 10
_CSV_HEADER = ["pixel_hash", "split", "track", "signature"]


class DuplicateCluster(NamedTuple):
    """A connected component of near duplicates."""

    cluster_id: int
    splits: frozenset[Split] = frozenset()  # that its members already have, including those that are not candidates


class SplitCandidate(NamedTuple):
    """A distinct image that needs a split."""

    hash: str
    label: str
    source_held_out_split: Split | None
    sequence_ids: tuple[str, ...] = ()
    cluster: DuplicateCluster | None = None

    @property
    def group_keys(self) -> tuple[str | DuplicateCluster, ...]:
        """The sequence ids and the cluster of this image. Images that share a key belong in one split."""
        return (*self.sequence_ids, self.cluster) if self.cluster else self.sequence_ids


class SplitAssignment(NamedTuple):
    """An image's split, and the id of its group of near duplicates and sequence frames."""

    split: Split
    group: int


_Group = list[SplitCandidate]


@dataclass
class SplitTable:
    """The content of `splits.csv`: every image that was ever assigned a split, even if the sources no longer have it.

    Attributes:
        rows: (content hash, split, sequence id) tuples. Rows are appended and never changed.
        perceptual_hashes: By content hash. They let a re-encoded image inherit the split of a deleted original.
    """

    rows: list[tuple[str, Split, str]] = field(default_factory=list)
    perceptual_hashes: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> SplitTable:
        """Read the table at `path`, or return an empty table if there is no file.

        Raise `HopliteError` if the file is corrupt.
        """
        table = cls()
        if exists(path):
            try:
                with path.open(encoding="utf-8", newline="") as file:
                    table._load_rows(csv.reader(file))
            except ValueError, csv.Error:
                raise HopliteError(f"The split table {path.absolute()} is corrupt. Restore it from a backup.") from None
        return table

    def write(self, path: Path) -> None:
        """Write the table to `path` atomically, as CSV."""
        content = io.BytesIO()
        with io.TextIOWrapper(content, encoding="utf-8", newline="", write_through=True) as text:
            writer = csv.writer(text, lineterminator="\n")
            writer.writerow(_CSV_HEADER)
            for content_hash, split, sequence_id in self.rows:
                encoded_hash = base64.b64encode(self.perceptual_hashes.get(content_hash, b"")).decode()
                writer.writerow((content_hash, split, sequence_id, encoded_hash))
            write_atomically(path, content.getvalue())

    def extends(self, earlier: SplitTable) -> bool:
        """Return whether every image of `earlier` has the same split in this table."""
        return earlier.get_split_by_hash().items() <= self.get_split_by_hash().items()

    def get_split_by_hash(self) -> dict[str, Split]:
        """Return the split of each content hash."""
        return {content_hash: split for content_hash, split, _ in self.rows}

    def get_splits_by_sequence(self) -> dict[str, set[Split]]:
        """Return the splits that have frames of each sequence id."""
        splits = defaultdict(set)
        for _, split, sequence_id in self.rows:
            splits[sequence_id].add(split)
        return splits

    def _load_rows(self, rows: Iterator[list[str]]) -> None:
        if next(rows, None) != _CSV_HEADER:
            raise ValueError("unexpected header")
        for content_hash, split_name, sequence_id, encoded_hash in rows:
            split = SPLITS[SPLITS.index(split_name)]  # raises ValueError for an unknown name
            self.rows.append((content_hash, split, sequence_id))
            if encoded_hash:
                self.perceptual_hashes[content_hash] = base64.b64decode(encoded_hash, validate=True)
        if len(set(map(len, self.perceptual_hashes.values()))) > 1:
            raise ValueError("the last perceptual hash is truncated")


def assign_splits(candidates: Sequence[SplitCandidate], table: SplitTable) -> dict[str, SplitAssignment]:
    """Assign a split to each of `candidates`, and append the new assignments to `table`.

    Returns:
        The assignments by content hash. A new image whose group spans two splits has none.
    """
    groups = _group_candidates(candidates)
    splits, free_groups = _inherit_splits(groups, table)
    splits |= _assign_free_groups(free_groups, groups, candidates, splits)

    rows = [
        (candidate.hash, splits[candidate.hash], sequence_id)
        for candidate in candidates
        if candidate.hash in splits
        for sequence_id in candidate.sequence_ids or [""]
    ]
    existing_rows = set(table.rows)
    table.rows += sorted(row for row in rows if row not in existing_rows)
    return {
        candidate.hash: SplitAssignment(splits[candidate.hash], group_id)
        for group_id, group in enumerate(groups)
        for candidate in group
        if candidate.hash in splits
    }


def _group_candidates(candidates: Iterable[SplitCandidate]) -> list[_Group]:
    """Return the connected components of `candidates` under `group_keys`, shuffled deterministically by hash."""
    sorted_candidates = sorted(candidates, key=lambda candidate: candidate.hash)
    candidates_by_key = defaultdict(list)
    for candidate in sorted_candidates:
        for key in candidate.group_keys:
            candidates_by_key[key].append(candidate)

    groups = []
    visited = set()
    for first in sorted_candidates:
        if not first.group_keys:
            groups.append([first])
            continue
        group = []
        stack = [first]
        while stack:
            candidate = stack.pop()
            if candidate.hash not in visited:
                visited.add(candidate.hash)
                group.append(candidate)
                for key in candidate.group_keys:
                    stack += candidates_by_key.pop(key, ())
        if group:
            groups.append(group)
    # A group starts with its smallest hash, which is biased low for a large group. The reversed hash has no such bias.
    return sorted(groups, key=lambda group: group[0].hash[::-1])


def _inherit_splits(groups: Iterable[_Group], table: SplitTable) -> tuple[dict[str, Split], list[_Group]]:
    """Return the splits that `table` or the source determines, by content hash, and the unconstrained `groups`."""
    recorded_splits = table.get_split_by_hash()
    splits_by_sequence = table.get_splits_by_sequence()
    splits: dict[str, Split] = {}
    free_groups = []
    for group in groups:
        first = group[0]
        if len(group) == 1 and not first.group_keys:  # fast path for the common case
            if split := recorded_splits.get(first.hash, first.source_held_out_split):
                splits[first.hash] = split
            else:
                free_groups.append(group)
            continue

        new_hashes = []
        required_splits: set[Split] = set()
        for candidate in group:
            if candidate.hash in recorded_splits:
                splits[candidate.hash] = recorded_splits[candidate.hash]
                required_splits.add(recorded_splits[candidate.hash])
            else:
                new_hashes.append(candidate.hash)
                if candidate.source_held_out_split:
                    required_splits.add(candidate.source_held_out_split)
            for sequence_id in candidate.sequence_ids:
                required_splits.update(splits_by_sequence.get(sequence_id, ()))
            if candidate.cluster:
                required_splits.update(candidate.cluster.splits)
        if len(required_splits) == 1:
            splits |= dict.fromkeys(new_hashes, required_splits.pop())
        elif not required_splits:
            free_groups.append(group)
    return splits, free_groups


def _assign_free_groups(
    free_groups: Iterable[_Group],
    all_groups: Iterable[_Group],
    candidates: Sequence[SplitCandidate],
    inherited_splits: Mapping[str, Split],
) -> dict[str, Split]:
    """Return the split of each candidate in `free_groups`, by content hash.

    The groups fill each class's quota of the held-out splits that the source lacks. The remaining groups go to train.
    """
    source_splits = {
        candidate.source_held_out_split
        for candidate in candidates
        if candidate.source_held_out_split and inherited_splits.get(candidate.hash) == candidate.source_held_out_split
    }
    splits_to_fill = [split for split in HELD_OUT_SPLITS if split not in source_splits]
    class_sizes = _count_assignable_candidates(candidates)
    # A large cluster would dominate a held-out split. Counted in the quotas, it would leave little else to train on.
    large_clusters = [group for group in all_groups if _is_large_cluster(group, class_sizes[group[0].label])]
    large_cluster_hashes = {group[0].hash for group in large_clusters}
    class_sizes -= _count_assignable_candidates(candidate for group in large_clusters for candidate in group)
    fractions = {
        split: min(quota.fraction, quota.max_images / max(class_sizes.total(), 1))
        for split, quota in HELD_OUT_SPLITS.items()
    }
    counts = Counter(
        (candidate.label, inherited_splits[candidate.hash])
        for candidate in candidates
        if candidate.hash in inherited_splits
    )

    def select_split(label: str, group_size: int) -> Split:
        for split in (SPLITS[0], *splits_to_fill):  # first, one group in each split
            if not counts[label, split]:
                return split
        for split in splits_to_fill:
            if counts[label, split] + group_size / 2 <= fractions[split] * class_sizes[label]:
                return split
        return "train"

    splits: dict[str, Split] = {}
    for group in free_groups:
        split = "train" if group[0].hash in large_cluster_hashes else select_split(group[0].label, len(group))
        for candidate in group:
            splits[candidate.hash] = split
            counts[candidate.label, split] += 1
    return splits


def _count_assignable_candidates(candidates: Iterable[SplitCandidate]) -> Counter[str]:
    """Count the `candidates` that have no `source_held_out_split`, by label."""
    return Counter(candidate.label for candidate in candidates if not candidate.source_held_out_split)


def _is_large_cluster(group: _Group, class_size: int) -> bool:
    is_large = len(group) > _MAX_SMALL_GROUP_SIZE and len(group) > class_size / 3
    return is_large and any(candidate.cluster for candidate in group)
