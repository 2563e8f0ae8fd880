"""The prototype conformity loss (Mustafa et al. 2019), which pulls each class's features towards a learned centre.

The paper also applies it to an auxiliary branch. Here it is applied only to the penultimate features.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hoplite_core.defences.adaptive import APGD_T
from hoplite_core.defences.base import Defence, DefendedClassifier, ForwardOutput, Penalty, describe_missing_linear_head
from hoplite_core.optim.config import BatchContext

_REPULSION_WEIGHT = 1e-4  # of the distance to the other classes' centres, relative to that to the label's centre
_CENTRE_SCALE = 10  # multiplies the centres' effective learning rate, so that they track the features
_WARMUP_FRACTION = 0.2  # of the run, so that cross-entropy shapes the features first


@dataclass(frozen=True)
class PrototypeConformity(Defence):
    """A penalty of `weight` times the mean squared difference between an image's features and its class's centre."""

    name = "prototype-conformity"
    adaptive_attacks = (APGD_T,)

    weight: float = 10.0

    def __post_init__(self) -> None:
        self._check_range("weight", 1e-6, 1e4)

    def build(self, model: DefendedClassifier) -> Penalty:
        class_count, feature_count = model.last_layer[0].shape
        return _PrototypeConformityLoss(class_count, feature_count, self.weight)

    def objection(self, model: DefendedClassifier) -> str | None:
        return describe_missing_linear_head(model)


class _PrototypeConformityLoss(Penalty):
    def __init__(self, class_count: int, feature_count: int, weight: float) -> None:
        super().__init__()
        self._class_count = class_count
        self._weight = weight
        self.centres = nn.Parameter(torch.zeros(class_count * feature_count))

    def loss(self, model: DefendedClassifier, batch: BatchContext, output: ForwardOutput) -> Tensor:
        features = output.features
        assert features is not None
        centres = _CENTRE_SCALE * self.centres.view(self._class_count, -1)
        # Squared Euclidean distances, of shape (N, classes).
        distances = features.square().sum(1, keepdim=True) - 2 * features @ centres.T + centres.square().sum(1)
        intra_class = distances.gather(1, batch.labels[:, None])[:, 0]
        inter_class = (distances.sum(1) - intra_class) / (self._class_count - 1)
        weight = self._weight * (batch.progress / _WARMUP_FRACTION).clamp(max=1) / centres.shape[1]
        return weight * (intra_class - _REPULSION_WEIGHT * inter_class).mean()
