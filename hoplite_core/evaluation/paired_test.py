"""The exact paired permutation test for comparing two models on the same images.

It is separate from `result` because it needs SciPy, and the evaluator must run with torch alone.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import stats


def compute_paired_p_value(gains: NDArray[np.int64]) -> float:
    """Return the one-sided probability of a total at least `gains.sum()`, if the sign of each group's gain is random.

    With one image in each group this is McNemar's exact test.
    """
    probabilities = np.ones(1)  # the distribution of the sum of the positive gains
    for magnitude, count in zip(*np.unique(np.abs(gains[gains != 0]), return_counts=True), strict=True):
        partial_sum_probabilities = np.zeros(magnitude * count + 1)
        partial_sum_probabilities[::magnitude] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        probabilities = np.convolve(probabilities, partial_sum_probabilities)
    return min(1.0, float(probabilities[gains[gains > 0].sum() :].sum()))


def sum_gains_by_group(
    first: NDArray[np.bool_], second: NDArray[np.bool_], groups: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return, for each distinct value in `groups`, the successes of `first` minus those of `second`."""
    _, group_indices = np.unique(groups, return_inverse=True)
    return np.bincount(group_indices, weights=first.astype(int) - second).astype(np.int64)
