"""In-memory batches of stored adversarial examples."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LabelledExamples(NamedTuple):
    """Adversarial examples with their true classes. Every field has one entry per example."""

    images: NDArray[np.uint8]  # NCHW
    labels: NDArray[np.str_]  # class names, which stay valid if the class order changes
    original_hashes: NDArray[np.str_]  # the content hash of the training image that was perturbed, or ""

    def take(self, mask: NDArray[np.bool_]) -> LabelledExamples:
        """Return a copy of the examples that `mask` selects."""
        return LabelledExamples(self.images[mask], self.labels[mask], self.original_hashes[mask])
