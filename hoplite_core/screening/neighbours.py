"""Nearest-neighbour search in a network's features, and the label vote of deep k-NN (Peri et al. 2020)."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Indices = NDArray[np.intp]

MAX_REFERENCE_COUNT = 4096
_PAIRS_PER_BATCH = 2**23


@dataclass(frozen=True)
class EmbeddingIndex:
    """Brute-force search by cosine distance. Images of the same near-duplicate group are never neighbours.

    Attributes:
        embeddings: One unit vector for each image.
        groups: The group of each image.
    """

    embeddings: Tensor
    groups: NDArray[np.int64]

    @classmethod
    def from_features(cls, features: Tensor, groups: NDArray[np.int64]) -> EmbeddingIndex:
        """Index `features`, after centring them and scaling them to unit length."""
        return cls(functional.normalize(features - features.mean(0)), groups)

    def find_nearest_neighbours(
        self, queries: Indices, references: Indices, count: int
    ) -> tuple[NDArray[np.float32], Indices]:
        """Return the distances and indices of each query's nearest `references`, up to `count`, nearest first."""
        reference_embeddings = self.embeddings[references].T
        nearest_distances = []
        nearest_positions = []
        for batch in np.array_split(queries, 1 + len(queries) * len(references) // _PAIRS_PER_BATCH):
            distances = 1 - self.embeddings[batch] @ reference_embeddings
            distances.masked_fill_(torch.from_numpy(self.groups[batch, None] == self.groups[references]), torch.inf)
            nearest = distances.topk(min(count, len(references)), largest=False)
            nearest_distances.append(nearest.values.numpy())
            nearest_positions.append(nearest.indices.numpy())
        return np.concatenate(nearest_distances), references[np.concatenate(nearest_positions)]

    def compute_distances(self, first: Indices, second: Indices) -> NDArray[np.float32]:
        """Return the distance between `first[i]` and `second[i]`, for each `i`."""
        distances: NDArray[np.float32] = (1 - (self.embeddings[first] * self.embeddings[second]).sum(1)).numpy()
        return distances

    def compute_label_agreement(
        self, labels: NDArray[np.int64], queries: Indices, references: Indices, count: int
    ) -> NDArray[np.float64]:
        """Return the fraction of each query's `count` neighbours that have its label.

        For a class with fewer than `count` references, the denominator is the number that it has.
        """
        _, neighbours = self.find_nearest_neighbours(queries, references, count)
        votes = np.sum(labels[neighbours] == labels[queries, None], 1)
        max_votes = np.bincount(labels[references], minlength=labels.max() + 1).clip(1, count)
        agreement: NDArray[np.float64] = votes / max_votes[labels[queries]]
        return agreement


def select_first_index_per_group(indices: Indices, groups: NDArray[np.int64]) -> Indices:
    """Return `indices` with only the first occurrence of each near-duplicate group in `groups`."""
    _, first_positions = np.unique(groups[indices], return_index=True)
    return indices[np.sort(first_positions)]
