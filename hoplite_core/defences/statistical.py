"""Statistical detection: the Mahalanobis distance for one image, and a two-sample test for a batch.

An image's score is the Mahalanobis distance from its features to the nearest class mean (Lee et al. 2018). A batch is
compared with held-out images by the maximum mean discrepancy (MMD; Grosse et al. 2017), which consumers compute from
the exported embedding. Random Fourier features approximate the Gaussian kernel, so the package contains only their
mean, and no data of an individual image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier, Detector, DetectorDefence, DetectorInput, extract_features
from hoplite_core.threats import Threat

_MAX_FEATURE_COUNT = 4096  # the package holds a square matrix of this size
_FREQUENCY_COUNT = 128
_BANDWIDTH_SAMPLE_SIZE = 512


@dataclass(frozen=True)
class Statistical(DetectorDefence):
    """The Mahalanobis distance of the L2-normalized penultimate features.

    Attributes:
        shrinkage: The fraction of the mean variance that is added to the covariance's diagonal. There may be fewer
            images than features.
    """

    name = "statistical"

    shrinkage: float = 0.1

    def __post_init__(self) -> None:
        self._check_range("shrinkage", 1e-4, 100)

    def build(self, model: DefendedClassifier) -> Detector:
        class_count, feature_count = model.last_layer[0].shape
        return MahalanobisDetector(class_count, feature_count, self.shrinkage)

    def objection(self, model: DefendedClassifier) -> str | None:
        if model.last_layer and (feature_count := model.last_layer[0].shape[1]) > _MAX_FEATURE_COUNT:
            return f"it supports up to {_MAX_FEATURE_COUNT:,} penultimate features, got {feature_count:,}"
        return super().objection(model)


class MahalanobisDetector(Detector):
    """The detector of `Statistical`, which also embeds images for the batch test."""

    whitening: Tensor
    class_means: Tensor  # whitened
    frequencies: Tensor
    reference_embedding: Tensor  # the mean of the held-out images' Fourier features
    reference_count: Tensor  # their effective sample size

    def __init__(self, class_count: int, feature_count: int, shrinkage: float) -> None:
        super().__init__()
        self._shrinkage = shrinkage
        self.register_buffer("whitening", torch.zeros(feature_count, feature_count))
        self.register_buffer("class_means", torch.zeros(class_count, feature_count))
        self.register_buffer("frequencies", torch.zeros(feature_count, _FREQUENCY_COUNT))
        self.register_buffer("reference_embedding", torch.zeros(2 * _FREQUENCY_COUNT))
        self.register_buffer("reference_count", torch.zeros((), dtype=torch.long))

    def fit(self, model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int) -> None:
        """Estimate the class means and their shared covariance, and the kernel's bandwidth by the median heuristic."""
        features = extract_features(model, sample.images)
        normalized = _normalize_features(features).double()
        _, labels = torch.tensor(sample.labels, device=features.device).unique(return_inverse=True)
        one_hot = functional.one_hot(labels).double()
        means = one_hot.T @ normalized / one_hot.sum(0)[:, None]
        eigenvalues, eigenvectors = torch.linalg.eigh((normalized - means[labels]).T.cov(correction=0))
        whitening = eigenvectors * (eigenvalues + self._shrinkage * eigenvalues.mean() + 1e-12).rsqrt()
        self.whitening.copy_(whitening)
        # A class without images repeats another's mean, so that it adds no region with a low score.
        self.class_means.copy_((means @ whitening)[torch.arange(len(self.class_means)) % len(means)])

        bandwidth = torch.pdist(self._compute_residuals(features[:_BANDWIDTH_SAMPLE_SIZE])).median().clamp(min=1e-6)
        unit_frequencies = torch.randn(self.frequencies.shape, generator=torch.Generator().manual_seed(seed))
        self.frequencies.copy_(unit_frequencies.to(bandwidth) / bandwidth)

    def calibrate(self, model: DefendedClassifier, held_out: Part) -> None:
        """Compute the batch test's reference statistics from the features of `held_out`."""
        self.reference_embedding.zero_()
        self.reference_embedding += self.embed_features(extract_features(model, held_out.images)).mean(0)
        # Kish's effective sample size, because near duplicates, such as frames of one video, are correlated.
        _, group_sizes = np.unique(held_out.groups, return_counts=True)
        self.reference_count.fill_(len(held_out) ** 2 // int(np.square(group_sizes).sum()))

    def measure(self, inputs: DetectorInput) -> Tensor:
        return (self._compute_residuals(inputs.features).square().sum(1) + 1e-12).sqrt()

    def embed_features(self, features: Tensor) -> Tensor:
        """Return random Fourier features, centred so that their mean over the held-out images is zero."""
        phases = self._compute_residuals(features) @ self.frequencies
        return torch.cat([phases.cos(), phases.sin()], 1) - self.reference_embedding

    def _compute_residuals(self, features: Tensor) -> Tensor:
        """Return the whitened offsets of `features` from the nearest class mean.

        The offsets depend little on a batch's class balance.
        """
        whitened = _normalize_features(features) @ self.whitening
        nearest_classes = (self.class_means.square().sum(1) - 2 * whitened @ self.class_means.T).argmin(1)
        # The expanded distance is not reused, because its cancellation error differs between runtimes.
        return whitened - self.class_means.index_select(0, nearest_classes)


def _normalize_features(features: Tensor) -> Tensor:
    """Scale `features` to unit length. Otherwise an anomalous image's weak activations are near every class mean."""
    return features / (features.square().sum(1, keepdim=True) + 1e-12).sqrt()
