"""Kernel ridge regression on fixed features, which learns a class from far fewer images than a proxy network."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.screening.neighbours import Indices, select_first_index_per_group

_ORIENTATION_COUNT = 12
_ORIENTATION_EXPONENT = 8
_GRID_SIZE = 8
_LOGIT_SCALE = 10
_MAX_REFERENCE_COUNT = 6000  # the fit is cubic in the reference count
_BATCH_SIZE = 512


@dataclass(frozen=True)
class KernelClassifier:
    """A fitted kernel ridge classifier, with closed-form leave-one-out predictions."""

    data: Part
    extract_features: Callable[[Indices], Tensor]
    reference_indices: Indices  # the training images of the fit, one from each group
    feature_mean: Tensor
    reference_features: Tensor
    inverse_gram: Tensor
    coefficients: Tensor

    @classmethod
    def fit(
        cls,
        data: Part,
        training_count: int,
        class_count: int,
        extract_features: Callable[[Indices], Tensor],
        *,
        max_per_class: int,
        ridge_penalty: float,
    ) -> KernelClassifier:
        """Fit to the features of up to `max_per_class` of the first `training_count` images of each class of `data`."""
        candidates = select_first_index_per_group(np.arange(training_count), data.groups)
        indices = candidates[select_indices_per_class(data.labels[candidates], max_per_class, _MAX_REFERENCE_COUNT)]
        features = torch.cat([extract_features(batch) for batch in _split_batches(indices)])
        mean = features.mean(0)
        features = functional.normalize(features - mean)
        gram = _compute_kernel(features, features)
        gram.diagonal().add_(ridge_penalty)
        inverse_gram = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        targets = functional.one_hot(torch.from_numpy(data.labels[indices]), class_count).float()
        return cls(data, extract_features, indices, mean, features, inverse_gram, inverse_gram @ targets)

    def compute_logits(self, indices: Indices) -> Tensor:
        """Return the leave-one-group-out logits of the images at `indices`."""
        return torch.cat([self._compute_batch_logits(batch) for batch in _split_batches(indices)])

    def _compute_batch_logits(self, indices: Indices) -> Tensor:
        features = functional.normalize(self.extract_features(indices) - self.feature_mean)
        kernel = _compute_kernel(features, self.reference_features)
        outputs = kernel @ self.coefficients
        # The closed-form leave-one-out update, for the reference image that shares an image's group.
        same_group = self.data.groups[indices, None] == self.data.groups[self.reference_indices]
        images, references = torch.from_numpy(same_group).nonzero(as_tuple=True)
        leverage = (kernel[images] * self.inverse_gram[references]).sum(1) / self.inverse_gram[references, references]
        outputs[images] -= leverage[:, None] * self.coefficients[references]
        return _LOGIT_SCALE * outputs


def select_indices_per_class(labels: NDArray[np.int64], max_per_class: int, max_total: int) -> Indices:
    """Return the sorted indices of each class's first `max_per_class` images.

    If the total exceeds `max_total`, the largest classes are truncated first.
    """
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(np.argsort(ranks, kind="stable")[: min(max_total, np.count_nonzero(ranks < max_per_class))])


def _split_batches(indices: Indices) -> list[Indices]:
    return np.array_split(indices, 1 + len(indices) // _BATCH_SIZE)


def _compute_kernel(features: Tensor, reference_features: Tensor) -> Tensor:
    """Return the Gaussian kernel matrix between the unit vectors `features` and `reference_features`."""
    return (features @ reference_features.T).sub_(1).exp_()


def compute_gradient_histograms(images: NDArray[np.uint8]) -> Tensor:
    """Return histograms of oriented gradients (Dalal and Triggs 2005), normalized by each cell's local contrast."""
    vertical, horizontal = torch.gradient(torch.tensor(images).float().mean(1, keepdim=True), dim=(2, 3))
    magnitude = torch.hypot(vertical, horizontal) + 1e-6
    angles = torch.arange(_ORIENTATION_COUNT)[:, None, None] * (2 * math.pi / _ORIENTATION_COUNT)
    alignment = ((horizontal * angles.cos() + vertical * angles.sin()) / magnitude).clamp_(min=0)
    cells = functional.adaptive_avg_pool2d(alignment.pow_(_ORIENTATION_EXPONENT) * magnitude, _GRID_SIZE)
    contrast = functional.avg_pool2d(cells.square().sum(1, keepdim=True), 3, 1, 1, count_include_pad=False).sqrt()
    return (cells / (contrast + 1)).flatten(1).sqrt()
