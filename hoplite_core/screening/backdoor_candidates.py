"""Backdoor candidates: small sets of images that are outliers in their class.

They come from spectral signatures (Tran et al. 2018), activation clustering (Chen et al. 2018) and deep k-NN (Peri et
al. 2020). Clean classes have such sets too, so a candidate counts only once it passes the transfer test.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2
from torch import Tensor
from torch.nn import functional

from hoplite_core.models.execution import seed_global_rng
from hoplite_core.screening.neighbours import Indices, select_first_index_per_group

MIN_CANDIDATE_SIZE = 5
_MAX_CANDIDATE_SIZE = 24
_FEATURE_COMPONENT_COUNT = 10
_PIXEL_COMPONENT_COUNT = 2
_CLUSTER_COUNTS = (2, 5)
_MIN_CONTRAST = 0.05
_WHITENING_EPSILON = 1e-3


def find_candidate_clusters(
    features: Tensor, whitened_pixels: Tensor, label_agreement: NDArray[np.float64], groups: NDArray[np.int64]
) -> Iterator[Indices]:
    """Yield candidate poison clusters among the images of one class, as arrays of row indices into `features`.

    Args:
        features: Each image's features in a proxy model.
        whitened_pixels: Each image's row of `whiten_pixels`.
        label_agreement: The fraction of each image's neighbours that have its label.
        groups: Each image's near-duplicate group.
    """
    feature_components = _project_on_top_components(features - features.mean(0), _FEATURE_COMPONENT_COUNT)
    pixel_components = _project_on_top_components(whitened_pixels, _PIXEL_COMPONENT_COUNT)
    # The k-NN vote finds poison that is too rare to form a cluster.
    outvoted = np.argsort(label_agreement, kind="stable")[: np.count_nonzero(label_agreement < 0.5)]
    rankings = [
        *_find_spectral_outliers(feature_components[:, 0]),
        *_cluster_activations(feature_components),
        *(next(_find_spectral_outliers(scores)) for scores in pixel_components.T),
        outvoted,
    ]
    # One image of each group, because near duplicates would look like images that share a trigger.
    candidates = (select_first_index_per_group(ranking, groups)[:_MAX_CANDIDATE_SIZE] for ranking in rankings)
    return (candidate for candidate in candidates if len(candidate) >= MIN_CANDIDATE_SIZE)


def whiten_pixels(images: Tensor) -> Tensor:
    """Return the PCA-whitened grayscale pixels of the uint8 `images`, as unit vectors.

    Every pattern then has the same variance overall, so a class's top component is the pattern most specific to it.
    """
    pixels = images.mean(1, dtype=torch.float32).flatten(1) / 255
    std, mean = torch.std_mean(pixels, 1, keepdim=True)
    pixels = (pixels - mean) / (std + _MIN_CONTRAST)
    pixels -= pixels.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(pixels.T @ pixels / len(pixels))
    return functional.normalize(pixels @ (eigenvectors / (eigenvalues.clamp(min=0) + _WHITENING_EPSILON).sqrt()))


def _find_spectral_outliers(scores: NDArray[np.float32]) -> Iterator[Indices]:
    """Yield the outliers at each end of one singular vector's `scores`, the more extreme end first."""
    for signed_scores in sorted((scores, -scores), key=np.max, reverse=True):
        yield np.argsort(-signed_scores, kind="stable")[: np.count_nonzero(signed_scores > signed_scores.max() / 2)]


def _cluster_activations(components: NDArray[np.float32]) -> Iterator[Indices]:
    """Yield every k-means cluster of `components`, of any size, because poison can be most of a small class."""
    for cluster_count in _CLUSTER_COUNTS:
        if len(np.unique(components, axis=0)) >= cluster_count:
            with warnings.catch_warnings(action="ignore"):  # about empty clusters
                _, assignments = kmeans2(components, cluster_count, minit="++", seed=0)
            yield from (np.flatnonzero(assignments == cluster) for cluster in range(cluster_count))


def _project_on_top_components(matrix: Tensor, count: int) -> NDArray[np.float32]:
    with seed_global_rng(0):
        left_vectors, singular_values, _ = torch.svd_lowrank(matrix, min(count + 4, *matrix.shape), niter=6)
    components: NDArray[np.float32] = (left_vectors * singular_values)[:, :count].numpy()
    return components
