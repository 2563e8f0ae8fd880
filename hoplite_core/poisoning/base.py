"""The result type and the sampling that all poisoning attacks share."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part
from hoplite_core.errors import UsageError


@dataclass(frozen=True, eq=False)
class PoisonedData:
    """The result of a poisoning attack.

    Attributes:
        data: A poisoned copy of the data. Each image keeps its index, path and hash, so that detections can be scored.
        indices: The indices of the poisoned images.
    """

    data: Part
    indices: NDArray[np.intp]

    @classmethod
    def from_replacements(
        cls, data: Part, indices: NDArray[np.intp], images: NDArray[np.uint8], labels: NDArray[np.int64] | int
    ) -> PoisonedData:
        """Copy `data`, with `images` and `labels` at `indices`."""
        poisoned = replace(data, images=data.images.copy(), labels=data.labels.copy())
        poisoned.images[indices] = images
        poisoned.labels[indices] = labels
        return cls(poisoned, indices)


def sample_indices(is_eligible: NDArray[np.bool_], count: int, generator: np.random.Generator) -> NDArray[np.intp]:
    """Sample `count` indices at which `is_eligible` is true, without replacement, and return them sorted.

    Raises:
        UsageError: `count` is negative or exceeds the number of eligible images.
    """
    if not 0 <= count <= is_eligible.sum():
        raise UsageError(f"Cannot poison {count:,} images: {is_eligible.sum():,} are eligible for this attack.")
    return np.sort(generator.choice(np.flatnonzero(is_eligible), count, replace=False))
