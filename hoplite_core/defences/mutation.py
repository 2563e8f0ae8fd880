"""Model mutation testing (Wang et al. 2019): copies of a network with noisy weights disagree on an adversarial image.

Only the last layer is mutated, so all mutants share one forward pass. The score measures only the distance to a
decision boundary.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier, Detector, DetectorDefence, DetectorInput, extract_features
from hoplite_core.threats import Threat

_NOISE_RANK = 16
_CANDIDATE_NOISE_SCALES = [2 ** (exponent / 4) for exponent in range(-40, 41)]
_FIT_SAMPLE_SIZE = 512


@dataclass(frozen=True)
class Mutation(DetectorDefence):
    """Disagreement among noisy copies of the last layer.

    Attributes:
        mutants: The number of copies.
        fidelity: The fraction of clean predictions that a typical mutant leaves unchanged.
    """

    name = "mutation"

    mutants: int = 100
    fidelity: float = 0.95

    def __post_init__(self) -> None:
        self._check_range("mutants", 2, 500)
        self._check_range("fidelity", 0.5, 0.999)

    def build(self, model: DefendedClassifier) -> Detector:
        class_count, feature_count = model.last_layer[0].shape
        return _MutationDetector(class_count, feature_count, self)


class _MutationDetector(Detector):
    # Each mutant's weight noise is a low-rank product, whose first factor all mutants share.
    shared_factor: Tensor
    mutant_factors: Tensor

    def __init__(self, class_count: int, feature_count: int, settings: Mutation) -> None:
        super().__init__()
        self._settings = settings
        self._class_count = class_count
        self.register_buffer("shared_factor", torch.zeros(feature_count, _NOISE_RANK))
        self.register_buffer("mutant_factors", torch.zeros(_NOISE_RANK, settings.mutants * class_count))

    def fit(self, model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int) -> None:
        """Sample the mutants' noise, and set its scale to the largest value that meets `fidelity` on `sample`."""
        features = extract_features(model, sample.images[:_FIT_SAMPLE_SIZE])
        logits = functional.linear(features, *model.last_layer).detach()
        predictions = logits.argmax(1, keepdim=True)
        generator = torch.Generator().manual_seed(seed)
        for factor in (self.shared_factor, self.mutant_factors):
            factor.copy_(torch.randn(factor.shape, generator=generator))
        self.mutant_factors /= self._compute_logit_noise(features).std().clamp(min=1e-12)
        unit_noise = self._compute_logit_noise(features)

        def compute_label_change_rate(scale: float) -> float:
            is_unchanged = (logits[:, None] + scale * unit_noise).argmax(2) == predictions
            return 1 - float(is_unchanged.float().mean())

        end = bisect(_CANDIDATE_NOISE_SCALES, 1 - self._settings.fidelity, lo=1, key=compute_label_change_rate)
        self.mutant_factors *= _CANDIDATE_NOISE_SCALES[end - 1]

    def measure(self, inputs: DetectorInput) -> Tensor:
        """Return the log of the runner-up class's summed probability. A count of votes would be discontinuous."""
        mutant_logits = inputs.logits.reshape(-1, 1, self._class_count) + self._compute_logit_noise(inputs.features)
        return mutant_logits.log_softmax(2).logsumexp(1).topk(2).values.amin(1)

    def _compute_logit_noise(self, features: Tensor) -> Tensor:
        """Return each mutant's change to the logits, of shape (N, mutants, classes)."""
        noise = features @ self.shared_factor @ self.mutant_factors
        return noise.reshape(-1, self._settings.mutants, self._class_count)
