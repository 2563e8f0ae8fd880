"""JPEG compression (Guo et al. 2018) as an exportable graph: the lossy steps of baseline JPEG, with 4:2:0 chroma.

A coefficient that torch and ONNX Runtime rounded differently could change a prediction, and attacks stop at exactly
such boundaries. So every matrix here holds fixed-point values and is applied to integers. The sums are then exact in
float32, in any order of summation.
"""

import io
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.attacks.soft_bpda import round_with_identity_gradient, round_with_soft_gradient
from hoplite_core.defences.adaptive import SOFT_BPDA
from hoplite_core.defences.base import DefendedClassifier, Step, Transform
from hoplite_core.defences.resampling import build_resampling_matrix
from hoplite_core.images.types import ImageShape

_BLOCK_SIZE = 8
_FIXED_POINT_SCALE = 2**12  # sums stay below 2**12 too, and float32 has a 24-bit significand
_RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


@dataclass(frozen=True)
class Jpeg(Transform):
    """JPEG encoding and decoding, with libjpeg's quantization tables for `quality`."""

    name = "jpeg"
    adaptive_attacks = (SOFT_BPDA,)

    quality: int = 75

    def __post_init__(self) -> None:
        self._check_range("quality", 1, 100)

    def build(self, model: DefendedClassifier) -> Step:
        return _JpegCodec(model.architecture.shape, self.quality)


class _JpegCodec(Step):
    _to_ycbcr: Tensor
    _to_rgb: Tensor

    def __init__(self, shape: ImageShape, quality: int) -> None:
        super().__init__()
        luma_table, chroma_table = _load_quantization_tables(quality)
        self.luma = _PlaneCodec(shape, luma_table, subsampling=1)
        self.chroma = _PlaneCodec(shape, chroma_table, subsampling=2) if shape.channels == 3 else None
        to_ycbcr = torch.tensor(_RGB_TO_YCBCR, dtype=torch.float64)
        self.register_buffer("_to_ycbcr", _round_to_fixed_point(to_ycbcr), persistent=False)
        self.register_buffer("_to_rgb", _round_to_fixed_point(to_ycbcr.inverse()), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = round_with_identity_gradient(images * 255) - 128
        if self.chroma is None:
            pixels = self.luma(pixels)
        else:
            luma, chroma = _convert_color_space(self._to_ycbcr, pixels).split([1, 2], 1)
            pixels = _convert_color_space(self._to_rgb, torch.cat([self.luma(luma), self.chroma(chroma)], 1))
        return (pixels + 128) * (1 / 255)


class _PlaneCodec(nn.Module):
    """Subsampling, the block DCT, quantization and their inverses, on planes of integers from -128 to 127."""

    _table: Tensor
    _table_reciprocal: Tensor
    _dct: Tensor
    _downsample_rows: Tensor
    _downsample_columns: Tensor
    _upsample_rows: Tensor
    _upsample_columns: Tensor

    def __init__(self, shape: ImageShape, table: Tensor, subsampling: int) -> None:
        super().__init__()
        buffers = {"_table": table, "_table_reciprocal": 1 / table, "_dct": _build_dct_matrix()}
        for axis, size in {"rows": shape.height, "columns": shape.width}.items():
            coded_size = _BLOCK_SIZE * math.ceil(size / subsampling / _BLOCK_SIZE)  # the edge pads the last block
            buffers[f"_downsample_{axis}"] = build_resampling_matrix(size, coded_size, start=0, spacing=subsampling)
            buffers[f"_upsample_{axis}"] = build_resampling_matrix(coded_size, size, start=0, spacing=1 / subsampling)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, planes: Tensor) -> Tensor:
        planes = round_with_identity_gradient(self._downsample_rows @ planes @ self._downsample_columns.T)
        _, channels, height, width = planes.shape
        block_rows = channels * height // _BLOCK_SIZE
        block_columns = width // _BLOCK_SIZE
        blocks = planes.reshape(-1, block_rows, _BLOCK_SIZE, block_columns, _BLOCK_SIZE).transpose(2, 3)
        blocks = blocks.reshape(-1, block_rows * block_columns, _BLOCK_SIZE**2)
        coefficients = round_with_soft_gradient(blocks @ self._dct.T * self._table_reciprocal) * self._table
        blocks = _round_to_int8_range(coefficients @ self._dct)
        blocks = blocks.reshape(-1, block_rows, block_columns, _BLOCK_SIZE, _BLOCK_SIZE).transpose(2, 3)
        planes = blocks.reshape(-1, channels, height, width)
        return round_with_identity_gradient(self._upsample_rows @ planes @ self._upsample_columns.T)


def _build_dct_matrix() -> Tensor:
    """Return the orthonormal 2-D DCT-II of a flattened block, in fixed point."""
    frequencies = torch.arange(_BLOCK_SIZE, dtype=torch.float64)[:, None]
    positions = torch.arange(_BLOCK_SIZE) + 0.5
    basis = functional.normalize((frequencies * positions * math.pi / _BLOCK_SIZE).cos())
    return _round_to_fixed_point(torch.kron(basis, basis))


def _load_quantization_tables(quality: int) -> list[Tensor]:
    """Return libjpeg's luma and chroma tables for `quality`, each flattened in row-major order."""
    from PIL import Image, JpegImagePlugin  # imported lazily, so that the other defences need only torch

    file = io.BytesIO()
    Image.new("RGB", (_BLOCK_SIZE, _BLOCK_SIZE)).save(file, "JPEG", quality=quality)
    file.seek(0)
    return [torch.tensor(table).float() for table in JpegImagePlugin.JpegImageFile(file).quantization.values()]


def _round_to_fixed_point(matrix: Tensor) -> Tensor:
    return ((matrix * _FIXED_POINT_SCALE).round() / _FIXED_POINT_SCALE).float().contiguous()


def _round_to_int8_range(values: Tensor) -> Tensor:
    return round_with_identity_gradient(values).clamp(-128, 127)


def _convert_color_space(matrix: Tensor, pixels: Tensor) -> Tensor:
    _, channels, height, width = pixels.shape
    converted = matrix @ pixels.reshape(-1, channels, height * width)
    return _round_to_int8_range(converted.reshape(-1, channels, height, width))
