"""A two-sample test of a batch against the provider's validation images, by maximum mean discrepancy (MMD).

The null distribution is estimated with the wild bootstrap.
"""

import numpy as np
from numpy.typing import NDArray

RESAMPLE_COUNT = 1999
_CHUNK_ROWS = 4096


def compute_mmd_p_value(embeddings: NDArray[np.float32], reference_count: int) -> float:
    """Return the p-value of the hypothesis that a batch has the distribution of the reference images.

    The statistic is the squared norm of the sum of the embeddings. Under the null hypothesis they have no common
    direction, so multiplying them by random signs leaves the statistic's distribution unchanged.

    Args:
        embeddings: Shape (N, features). Each row is an image's kernel features minus the reference images' mean.
        reference_count: The number of reference images behind that mean.
    """
    rng = np.random.default_rng(0)
    resampled_sums = np.zeros((RESAMPLE_COUNT, embeddings.shape[1]))
    for chunk in np.split(embeddings, range(_CHUNK_ROWS, len(embeddings), _CHUNK_ROWS)):
        signs = rng.choice(np.array([-1, 1], np.float32), (RESAMPLE_COUNT, len(chunk)))
        resampled_sums += signs @ chunk
    # All rows share the sampling error of the reference mean, which the random signs would cancel.
    variance_inflation = 1 + len(embeddings) / reference_count
    null_statistics = np.square(resampled_sums).sum(1) * variance_inflation
    statistic = np.square(embeddings.sum(0, dtype=np.float64)).sum()
    return float(1 + (null_statistics >= statistic).sum()) / (RESAMPLE_COUNT + 1)
