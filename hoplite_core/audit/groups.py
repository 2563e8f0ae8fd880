"""Grouping of images that are not independent samples: duplicates, near duplicates and frames of one sequence."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.perceptual_hash import (
    PERCEPTUAL_HASH_BYTES,
    NearDuplicateIndex,
    PerceptualHashes,
    compute_cluster_ids,
    compute_perceptual_hashes,
)
from hoplite_core.datasets.splits import SplitTable


def compute_grouping_hashes(images: NDArray[np.float32]) -> list[PerceptualHashes]:
    """Return one batch of perceptual hashes for NCHW `images` in [0, 1], or none unless they are grayscale or RGB."""
    if images.shape[1] not in (1, 3):
        return []
    return [compute_perceptual_hashes(np.rint(images * 255).astype(np.uint8))]


def find_groups(
    content_hashes: Sequence[str], sequence_ids: Sequence[str], perceptual_hash_batches: Sequence[PerceptualHashes]
) -> NDArray[np.int64] | None:
    """Return each image's group id, or None if all images are independent.

    `sequence_ids` and `perceptual_hash_batches` may be empty.
    """
    edges = []
    if perceptual_hash_batches:
        edges.append(NearDuplicateIndex(np.concatenate(perceptual_hash_batches)).find_pairs())
    for keys in (content_hashes, sequence_ids):
        first_index: dict[str, int] = {}
        pairs = [(first_index.setdefault(key, index), index) for index, key in enumerate(keys) if key]
        edges.append(np.array(pairs, dtype=np.intp).reshape(-1, 2))
    groups = compute_cluster_ids(len(content_hashes), np.concatenate(edges)).astype(np.int64)
    return groups if groups.max() + 1 < len(groups) else None


def count_training_images(perceptual_hashes: PerceptualHashes, split_table_path: Path) -> int:
    """Return how many of `perceptual_hashes` are near duplicates of a training image in a release's splits.csv."""
    table = SplitTable.read(split_table_path)
    splits = table.get_split_by_hash()
    training_bytes = b"".join(value for digest, value in table.perceptual_hashes.items() if splits[digest] == "train")
    training_hashes = np.frombuffer(training_bytes, np.uint8).reshape(-1, PERCEPTUAL_HASH_BYTES)
    all_hashes = np.concatenate([perceptual_hashes, training_hashes])
    audit_indices, training_indices = np.split(np.arange(len(all_hashes)), [len(perceptual_hashes)])
    pairs = NearDuplicateIndex(all_hashes).find_pairs_between(audit_indices, training_indices)
    return len(np.unique(pairs[:, 0]))
