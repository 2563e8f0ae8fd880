"""Label flipping."""

from collections.abc import Mapping

import numpy as np

from hoplite_core.datasets.dataset import Part
from hoplite_core.poisoning.base import PoisonedData, sample_indices


def flip_labels(
    data: Part, class_count: int, fraction: float, *, pairs: Mapping[int, int] | None = None, seed: int = 0
) -> PoisonedData:
    """Replace the labels of a random `fraction` of `data` with incorrect labels.

    Args:
        data: The clean data, which is not modified.
        class_count: The number of classes.
        fraction: The fraction of all images to relabel.
        pairs: The new label for each original label. By default, any other class with equal probability.
        seed: Seeds the choice of images and labels.

    Returns:
        The poisoned copy, and the indices of the relabelled images.

    Raises:
        UsageError: Too few images have a label that `pairs` changes.
    """
    generator = np.random.default_rng(seed)
    source_labels = [old for old, new in pairs.items() if new != old] if pairs else range(class_count)
    indices = sample_indices(np.isin(data.labels, source_labels), round(fraction * len(data)), generator)
    if pairs:
        labels = np.array([pairs[old] for old in data.labels[indices].tolist()], np.int64)
    else:
        labels = (data.labels[indices] + generator.integers(1, class_count, len(indices))) % class_count
    return PoisonedData.from_replacements(data, indices, data.images[indices], labels)
