"""Lipschitz regularization by a penalty on each layer's spectral norm (Yoshida and Miyato 2017).

It certifies nothing: a flattened kernel's norm is not that of its convolution, and power iteration underestimates it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.defences.adaptive import APGD_T
from hoplite_core.defences.base import Defence, DefendedClassifier, ForwardOutput, Penalty
from hoplite_core.optim.config import BatchContext

_POWER_ITERATIONS = 6


@dataclass(frozen=True)
class Lipschitz(Defence):
    """A penalty of `weight` times the sum of the layers' squared spectral norms."""

    name = "lipschitz"
    adaptive_attacks = (APGD_T,)

    weight: float = 0.01

    def __post_init__(self) -> None:
        self._check_range("weight", 1e-6, 10)

    def build(self, model: DefendedClassifier) -> Penalty:
        return _SpectralNormPenalty(self.weight)


class _SpectralNormPenalty(Penalty):
    def __init__(self, weight: float) -> None:
        super().__init__()
        self._weight = weight

    def loss(self, model: DefendedClassifier, batch: BatchContext, output: ForwardOutput) -> Tensor:
        matrices = [parameter.flatten(1) for parameter in model.network.parameters() if parameter.ndim > 1]
        products = [matrix @ _estimate_top_singular_vector(matrix.detach(), batch.generator) for matrix in matrices]
        return self._weight * torch.cat(products).square().sum()


def _estimate_top_singular_vector(matrix: Tensor, generator: torch.Generator) -> Tensor:
    vector = torch.randn(matrix.shape[1], generator=generator, device=matrix.device)
    for _ in range(_POWER_ITERATIONS):
        vector = functional.normalize(matrix @ vector @ matrix, dim=0)
    return vector
