"""Cropping and rescaling (Guo et al. 2018): training uses random crops, and inference averages over several.

The exported crops are sampled once, so that predictions are deterministic and every example can be verified.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hoplite_core.defences.adaptive import EOT_ATTACK
from hoplite_core.defences.base import DefendedClassifier, Step, Transform
from hoplite_core.defences.resampling import build_resampling_matrix
from hoplite_core.images.types import ImageShape


@dataclass(frozen=True)
class Crop(Transform):
    """The mean logits over `crops` crops, each with `side` times the image's height and width."""

    name = "crop"
    # An attacker who knows the crops needs only the evaluator's default search, which differentiates through them.
    adaptive_attacks = (EOT_ATTACK,)

    side: float = 0.8
    crops: int = 8

    def __post_init__(self) -> None:
        self._check_range("side", 0.3, 0.99)
        self._check_range("crops", 1, 32)

    @property
    def view_count(self) -> int:
        return self.crops

    def build(self, model: DefendedClassifier) -> Step:
        return _MultiCrop(model.architecture.shape, scale=self.side, crop_count=self.crops)


class _MultiCrop(Step):
    """Crops and rescales by multiplying each image with one matrix on the left and one on the right."""

    row_matrices: Tensor
    column_matrices: Tensor

    def __init__(self, shape: ImageShape, scale: float, crop_count: int) -> None:
        super().__init__()
        self._shape = shape
        self._scale = scale
        row_matrices, column_matrices = self._build_matrices(torch.rand(2, crop_count))
        self.register_buffer("row_matrices", row_matrices)
        self.register_buffer("column_matrices", column_matrices)

    def forward(self, images: Tensor) -> Tensor:
        crops = self.row_matrices @ images.reshape(-1, 1, *self._shape) @ self.column_matrices
        return crops.reshape(-1, *self._shape)

    def sample_view(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        offsets = torch.rand(2, len(images), generator=generator, device=images.device)
        row_matrices, column_matrices = self._build_matrices(offsets)
        return row_matrices @ images @ column_matrices

    def _build_matrices(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Build the matrices for `offsets` (2, crops): each crop's vertical and horizontal position, from 0 to 1."""
        row_matrices, column_matrices = (
            build_resampling_matrix(size, size, start=offset[:, None] * size * (1 - self._scale), spacing=self._scale)
            for size, offset in zip(self._shape[1:], offsets, strict=True)
        )
        return row_matrices, column_matrices.mT.contiguous()
