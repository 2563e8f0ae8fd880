"""Prevention of leakage through near duplicates: they share a split, and none of a held-out image is trained on."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import SPLITS, Split
from hoplite_core.datasets.issues import ImageRecord
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.datasets.overrides import IssueCollector
from hoplite_core.datasets.perceptual_hash import (
    IndexPairs,
    NearDuplicateIndex,
    PerceptualHashes,
    compute_cluster_ids,
    find_first_occurrences,
)
from hoplite_core.datasets.splits import HELD_OUT_SPLITS, DuplicateCluster

# A split id is an index into SPLITS. The held-out splits follow train.
_UNASSIGNED = -1
_TRAIN = SPLITS.index("train")

# A class is homogeneous if nearly all its images are in fewer clusters than there are splits.
_HOMOGENEOUS_MIN_IMAGES = 12
_HOMOGENEOUS_MIN_FRACTION = 0.9
_MIN_DIVERSE_IMAGES = 50  # with this many images outside those clusters, the class can still be split by cluster

_Mask = NDArray[np.bool_]


class SearchItem(NamedTuple):
    """A near-duplicate candidate. Even if `is_kept` is False, it excludes its duplicates from other splits."""

    record: ImageRecord | None  # None if the image was deleted from the sources
    split: Split | None  # from the split table, or else the source's held-out split
    is_in_table: bool
    is_kept: bool


class LeakageChecker:
    """The near-duplicate graph of one cleaning run.

    Call `reject_duplicates_of_source_held_out_images` and `find_clusters` before the splits are assigned, and
    `reject_leaks` and `flag_near_duplicates` afterwards.
    """

    def __init__(self, items: Sequence[SearchItem], hashes: PerceptualHashes, collector: IssueCollector) -> None:
        self._items = items
        self._collector = collector
        self._split_ids = np.array([SPLITS.index(item.split) if item.split else _UNASSIGNED for item in items], np.int8)
        self._is_kept = np.array([item.is_kept for item in items], bool)
        self._index = NearDuplicateIndex(hashes)

        pairs = self._index.find_pairs()
        homogeneous_classes = self._find_homogeneous_classes(pairs)
        if homogeneous_classes:
            collector.warnings.append(
                f"Most images of {format_truncated_list(homogeneous_classes)} are near duplicates of each other, so "
                "they are split without regard to similarity. Accuracy on them says little about other scenes. "
                "Add more varied images."
            )
        is_checked = np.array([not (item.record and item.record.label in homogeneous_classes) for item in items], bool)
        self._pairs = pairs[is_checked[pairs].all(axis=1)]
        self._has_duplicates = np.bincount(self._pairs.ravel(), minlength=len(items)) > 0

    def reject_duplicates_of_source_held_out_images(self) -> set[str]:
        """Reject unassigned near duplicates of the source's own test and validation images, and return their hashes.

        Adding them to their originals' split would change the source's own held-out set.
        """
        source_splits = {item.split for item in self._items if item.record and item.record.split == item.split}
        held_out_ids = [SPLITS.index(split) for split in HELD_OUT_SPLITS if split in source_splits]
        return self._reject_duplicates(
            is_query=self._split_ids == _UNASSIGNED, is_reference=np.isin(self._split_ids, held_out_ids)
        )

    def find_clusters(self) -> dict[str, DuplicateCluster]:
        """Return, by content hash, the cluster of each kept image that has a near duplicate with a compatible split."""
        first_splits, second_splits = self._split_ids[self._pairs].T
        is_compatible = (first_splits == second_splits) | (first_splits == _UNASSIGNED) | (second_splits == _UNASSIGNED)
        is_relevant = self._is_kept | (self._split_ids != _UNASSIGNED)
        pairs = self._pairs[is_compatible & is_relevant[self._pairs].all(axis=1)]
        cluster_ids = compute_cluster_ids(len(self._items), pairs).tolist()
        indices = np.unique(pairs).tolist()

        splits_by_cluster: dict[int, set[Split]] = {cluster_ids[index]: set() for index in indices}
        for index in indices:
            if split := self._items[index].split:
                splits_by_cluster[cluster_ids[index]].add(split)
        clusters = {
            cluster_id: DuplicateCluster(cluster_id, frozenset(splits))
            for cluster_id, splits in splits_by_cluster.items()
        }
        return {self._get_record(index).hash: clusters[cluster_ids[index]] for index in indices if self._is_kept[index]}

    def reject_leaks(self, split_by_hash: Mapping[str, Split]) -> set[str]:
        """Reject the training images that are near duplicates of held-out images, and return their hashes."""
        for index in np.flatnonzero(self._is_kept).tolist():
            if split := split_by_hash.get(self._get_record(index).hash):
                self._split_ids[index] = SPLITS.index(split)
            else:
                self._is_kept[index] = False
        return self._reject_duplicates(is_query=self._split_ids == _TRAIN, is_reference=self._split_ids > _TRAIN)

    def flag_near_duplicates(self) -> None:
        """Flag each kept image that has a near duplicate. The first kept image of a cluster counts as its original."""
        cluster_ids = compute_cluster_ids(len(self._items), self._pairs).tolist()
        original_by_cluster: dict[int, int] = {}
        for index in np.flatnonzero(self._is_kept).tolist():
            original_by_cluster.setdefault(cluster_ids[index], index)
        pairs = np.unique(self._get_symmetric_pairs(), axis=0)
        pairs = pairs[self._is_kept[pairs[:, 0]]]
        indices, starts = np.unique(pairs[:, 0], return_index=True)
        for index, neighbors in zip(indices.tolist(), np.split(pairs[:, 1], starts)[1:], strict=True):
            is_original = original_by_cluster[cluster_ids[index]] == index
            self._flag_highest_severity_issue(index, neighbors.tolist(), is_original=is_original)

    def _flag_highest_severity_issue(self, index: int, neighbors: Sequence[int], *, is_original: bool) -> None:
        record = self._get_record(index)
        for neighbor in neighbors:
            other = self._items[neighbor].record
            if other and other.label != record.label and not self._collector.overrides.get_drop_decision(other):
                labels = format_truncated_list({record.label, other.label})
                reason = f"label conflict: a near copy of {other.path}, under the labels {labels}"
                self._collector.flag(record, "label conflict", reason, other)
                return
        for neighbor in neighbors:
            item = self._items[neighbor]
            if item.is_in_table and item.split == "train" and self._split_ids[index] > _TRAIN:
                description = self._describe_item(neighbor)
                reason = f"seen in training: an earlier model may have learned its near copy, {description}"
                self._collector.flag(record, "seen in training", reason, item.record)
                return
        if is_original:
            return
        for neighbor in neighbors:
            other = self._items[neighbor].record
            # The frames of one sequence are expected to be similar.
            if other and self._is_kept[neighbor] and not _are_in_same_sequence(record, other):
                reason = f"near copy of {other.path}, which is in {SPLITS[self._split_ids[neighbor]]}"
                self._collector.flag(record, "near copy", reason, other)
                return

    def _reject_duplicates(self, *, is_query: _Mask, is_reference: _Mask) -> set[str]:
        """Reject each kept query image that is a near duplicate of a reference image, and return their hashes."""
        is_query = is_query & self._is_kept & self._has_duplicates
        is_reference = is_reference & self._has_duplicates
        known_pairs = self._get_symmetric_pairs()
        known_pairs = known_pairs[is_query[known_pairs[:, 0]] & is_reference[known_pairs[:, 1]]]
        # The known pairs only span each cluster, so they can miss a pair inside a large one.
        new_pairs = self._index.find_pairs_between(np.flatnonzero(is_query), np.flatnonzero(is_reference))
        pairs = np.concatenate([new_pairs, known_pairs])
        pairs = pairs[find_first_occurrences(pairs[:, 0])]
        for index, neighbor in pairs.tolist():
            record = self._get_record(index)
            other = self._items[neighbor].record
            reason = f"near copy of {self._describe_item(neighbor)}, held out in {SPLITS[self._split_ids[neighbor]]}"
            if other and other.label != record.label:
                labels = format_truncated_list({record.label, other.label})
                reason = f"label conflict: a {reason}, under the labels {labels}"
                self._collector.reject(record, "label conflict", reason, other)
            else:
                self._collector.reject(record, "near copy", reason, other)
        self._is_kept[pairs[:, 0]] = False
        self._pairs = np.concatenate([self._pairs, pairs])
        return {self._get_record(index).hash for index in pairs[:, 0].tolist()}

    def _find_homogeneous_classes(self, pairs: IndexPairs) -> set[str]:
        """Return the classes that consist of near duplicates by nature, as with a fixed camera or synthetic images."""
        cluster_ids = compute_cluster_ids(len(self._items), pairs).tolist()
        cluster_sizes_by_class: dict[str, Counter[int]] = defaultdict(Counter)
        splits_by_cluster: dict[int, set[Split | None]] = defaultdict(set)
        for index in np.flatnonzero(self._is_kept).tolist():
            cluster_sizes_by_class[self._get_record(index).label][cluster_ids[index]] += 1
            if self._items[index].is_in_table:
                splits_by_cluster[cluster_ids[index]].add(self._items[index].split)

        homogeneous_classes = set()
        for label, cluster_sizes in cluster_sizes_by_class.items():
            largest_clusters = cluster_sizes.most_common(len(SPLITS) - 1)
            class_size = cluster_sizes.total()
            clustered_count = sum(size for _, size in largest_clusters)
            is_homogeneous = (
                class_size >= _HOMOGENEOUS_MIN_IMAGES
                and clustered_count > _HOMOGENEOUS_MIN_FRACTION * class_size
                and class_size - clustered_count < _MIN_DIVERSE_IMAGES
            )
            # A class stays homogeneous once it is split as such, or new varied images would get the old ones rejected.
            largest_cluster_id, _ = largest_clusters[0]
            was_homogeneous = len(splits_by_cluster[largest_cluster_id]) >= len(SPLITS) - 1
            if is_homogeneous or was_homogeneous:
                homogeneous_classes.add(label)
        return homogeneous_classes

    def _get_symmetric_pairs(self) -> IndexPairs:
        return np.concatenate([self._pairs, self._pairs[:, ::-1]])

    def _get_record(self, index: int) -> ImageRecord:
        record = self._items[index].record
        assert record is not None
        return record

    def _describe_item(self, index: int) -> str:
        record = self._items[index].record
        return record.path if record else "an image that was deleted from the sources"


def _are_in_same_sequence(first: ImageRecord, second: ImageRecord) -> bool:
    return bool(first.sequence_id) and first.sequence_id == second.sequence_id
