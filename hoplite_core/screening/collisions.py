"""Detection of feature collisions, such as Poison Frogs: different images with the same features in one network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hoplite_core.screening.neighbours import EmbeddingIndex, Indices

_NEIGHBOUR_COUNT = 60
_MIN_CLUSTER_SIZE = 4  # in near-duplicate groups
_MAX_DISTANCE_RATIO = 0.7  # natural clusters are less tight than this


class ControlSpace(NamedTuple):
    """An embedding that the attacker did not target."""

    embeddings: EmbeddingIndex
    max_ratio: float  # a collision's distance ratio in the targeted embedding is below this multiple of the one here


class _Cluster(NamedTuple):
    members: Indices
    second_neighbours: Indices  # of each member, among the outvoted images with its label


def find_collisions(
    targeted: EmbeddingIndex,
    controls: Sequence[ControlSpace],
    labels: NDArray[np.int64],
    new_indices: Indices,
    reference_indices: Indices,
) -> Indices:
    """Return the `new_indices` whose labels disagree with deep k-NN and that cluster tightly in `targeted` only.

    Args:
        targeted: The features of the network that an attacker could have targeted.
        controls: Other embeddings of the same images. A new kind of natural image clusters in those too.
        labels: The labels of all images.
        new_indices: The images to check.
        reference_indices: The images that vote.
    """
    queries = new_indices[np.isin(labels[new_indices], labels[reference_indices])]  # a new class would get no votes
    outvoted = queries[targeted.compute_label_agreement(labels, queries, reference_indices, _NEIGHBOUR_COUNT) < 0.5]
    inliers = np.setdiff1d(reference_indices, outvoted)
    collisions = queries[:0]
    if not len(inliers):
        return collisions
    for label in np.unique(labels[outvoted]):
        for cluster in _find_clusters(targeted, outvoted[labels[outvoted] == label], inliers):
            ratios = _compute_distance_ratios(targeted, cluster, inliers)
            if np.median(ratios) < _MAX_DISTANCE_RATIO and all(
                np.median(ratios - max_ratio * _compute_distance_ratios(embeddings, cluster, inliers)) < 0
                for embeddings, max_ratio in controls
            ):
                collisions = np.concatenate([collisions, cluster.members])
    return collisions


def _find_clusters(embeddings: EmbeddingIndex, indices: Indices, inliers: Indices) -> list[_Cluster]:
    """Return the connected components of the images at `indices` that are closer to each other than to `inliers`."""
    distances, neighbours = embeddings.find_nearest_neighbours(indices, indices, 2)
    inlier_distances, _ = embeddings.find_nearest_neighbours(indices, inliers, 2)
    is_edge = distances < inlier_distances[:, -1:]
    edges = (np.nonzero(is_edge)[0], np.searchsorted(indices, neighbours[is_edge]))
    adjacency = coo_array((np.ones(is_edge.sum()), edges), shape=(len(indices), len(indices)))
    _, components = connected_components(adjacency, directed=False)
    clusters = []
    for component in np.flatnonzero(np.bincount(components) >= _MIN_CLUSTER_SIZE):
        is_member = components == component
        if len(set(embeddings.groups[indices[is_member]])) >= _MIN_CLUSTER_SIZE:
            clusters.append(_Cluster(indices[is_member], neighbours[is_member, -1]))
    return clusters


def _compute_distance_ratios(embeddings: EmbeddingIndex, cluster: _Cluster, inliers: Indices) -> NDArray[np.float32]:
    """Return each member's distance to its second neighbour, divided by its distance to the second nearest inlier."""
    inlier_distances, _ = embeddings.find_nearest_neighbours(cluster.members, inliers, 2)
    cluster_distances = embeddings.compute_distances(cluster.members, cluster.second_neighbours)
    ratios: NDArray[np.float32] = cluster_distances / inlier_distances[:, -1].clip(min=1e-6)
    return ratios
