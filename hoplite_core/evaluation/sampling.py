"""Selection of the images to attack, when there are more than an evaluation has time for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part


def select_stratified_indices(
    labels: NDArray[np.int64], sort_keys: NDArray[Any], max_count: int, *, min_per_class: int = 0
) -> NDArray[np.intp]:
    """Return up to `max_count` sorted indices into `labels`, with each class in proportion to its size.

    Each class contributes its images with the lowest `sort_keys`, and at least `min_per_class` if that many fit.
    """
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(labels))
    ranks[np.lexsort((sort_keys, classes))] = np.concatenate([np.arange(size) for size in class_sizes])
    priorities = np.where(ranks < min_per_class, ranks - min_per_class, (ranks + 0.5) / class_sizes[classes])
    return np.sort(np.lexsort((sort_keys, priorities))[:max_count])


def sample_images(part: Part, max_count: int, *, min_per_class: int = 0) -> Part:
    """Return a stratified sample of up to `max_count` images of `part`, chosen by their content hashes.

    A larger sample contains every smaller one, and a few new images in `part` replace only a few of the sample.
    """
    return part.take(
        select_stratified_indices(part.labels, np.array(part.hashes), max_count, min_per_class=min_per_class)
    )
