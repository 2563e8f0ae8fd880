"""Bit-depth reduction, from feature squeezing (Xu et al. 2018)."""

from dataclasses import dataclass

from torch import Tensor

from hoplite_core.attacks.soft_bpda import round_with_soft_gradient
from hoplite_core.defences.adaptive import SOFT_BPDA
from hoplite_core.defences.base import DefendedClassifier, Step, Transform


@dataclass(frozen=True)
class BitDepth(Transform):
    """Rounding of every value to one of `2**bits` levels."""

    name = "bit-depth"
    adaptive_attacks = (SOFT_BPDA,)
    monotone = True

    bits: int = 4

    def __post_init__(self) -> None:
        self._check_range("bits", 1, 7)

    def build(self, model: DefendedClassifier) -> Step:
        return _Quantizer(max_level=2**self.bits - 1)


class _Quantizer(Step):
    def __init__(self, max_level: int) -> None:
        super().__init__()
        self._max_level = max_level

    def forward(self, images: Tensor) -> Tensor:
        return round_with_soft_gradient(images * self._max_level) * (1 / self._max_level)
