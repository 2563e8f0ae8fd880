"""The built-in networks, which map NCHW images in [0, 1] to logits, and their configuration.

Each starts with a space-to-depth stem, because the gradient with respect to a 1- or 3-channel image, which every attack
step needs, is several times slower through a strided convolution. None has BatchNorm or dropout, so attack and training
passes compute the same function, and no prediction depends on the rest of its batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.images.types import ImageShape

Family = Literal["cnn", "resnet", "boundable"]
InputTransform = Literal["plain", "two-tone", "contrast"]
"""What the stem applies to pixels: an affine map, a soft binarization, or per-image contrast normalization too."""

_CNN_HIDDEN_FEATURES = 128
_MIN_WIDTH_FOR_POOLING = 32
_MIN_CONTRAST = 0.1  # bounds the amplification of a perturbation on a dark image
_MAX_STEM_OUTPUT_SIZE = 32


class ArchitectureStyle(NamedTuple):
    """The parts of an `Architecture` that do not depend on its size."""

    family: Family
    input_transform: InputTransform

    def __str__(self) -> str:
        return self.family if self.input_transform == "plain" else f"{self.family}, {self.input_transform}"


@dataclass(frozen=True)
class Architecture:
    """The configuration of a built-in network.

    Attributes:
        shape: The shape of one input image.
        class_count: The number of logits.
        width: The output channels of the first convolution.
        family: The kind of network.
        block_count: The residual blocks, in total for a CNN and per stage for a ResNet.
        input_transform: What the stem applies to pixels.
        has_early_block: Whether a ResNet also has a residual block at its highest resolution.
    """

    shape: ImageShape
    class_count: int
    width: int
    family: Family = "cnn"
    block_count: int = 1
    input_transform: InputTransform = "plain"
    has_early_block: bool = False

    def __str__(self) -> str:
        name = f"{self.family}-{self.width}x{self.block_count}"
        if self.has_early_block:
            name += "+1"
        return name if self.input_transform == "plain" else f"{name}, {self.input_transform}"


def build_network(architecture: Architecture) -> nn.Sequential:
    """Build a channels-last network, with weights drawn from the global random state."""
    builders = {"cnn": _build_cnn, "resnet": _build_resnet, "boundable": _build_boundable_cnn}
    return builders[architecture.family](architecture).to(memory_format=torch.channels_last)


def _build_cnn(architecture: Architecture) -> nn.Sequential:
    """Build the CNN of `architecture`, for drawings on a uniform background.

    The ReLUs directly after the 1x1 convolution learn pixel thresholds that an attack cannot cross.
    """
    relu = partial(nn.ReLU, inplace=True)
    stem = PatchStem(architecture)
    width = architecture.width
    size = stem.output_size
    layers: list[nn.Module] = [stem, nn.Conv2d(stem.out_channels, width, 1), relu()]
    while max(size) > 8:
        next_width = min(2 * width, 4 * architecture.width)
        layers += [nn.Conv2d(width, next_width, 3, stride=2, padding=1), relu()]
        width = next_width
        size = _halve_size(size)
    layers += [ResidualBlock(width, relu) for _ in range(architecture.block_count)]
    hidden = nn.Linear(width * math.prod(size), _CNN_HIDDEN_FEATURES)
    head = nn.Linear(_CNN_HIDDEN_FEATURES, architecture.class_count)
    return nn.Sequential(*layers, ChannelsLastFlatten(), hidden, relu(), head)


def _build_boundable_cnn(architecture: Architecture) -> nn.Sequential:
    """Build a CNN without residual blocks, with the IBP initialization (Shi et al. 2021), which widens no interval."""
    network = _build_cnn(replace(architecture, block_count=0))
    weights = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    for weight in weights[1:-1]:
        nn.init.normal_(weight, std=math.sqrt(2 * math.pi) / weight[0].numel())
    return network


def _build_resnet(architecture: Architecture) -> nn.Sequential:
    """Build the ResNet of `architecture`, for photographs. A smooth activation improves few-step attack gradients."""
    stem = PatchStem(architecture)
    width = architecture.width
    size = stem.output_size
    layers: list[nn.Module] = [stem, nn.Conv2d(stem.out_channels, width, 3, padding=1), nn.SiLU()]
    if architecture.has_early_block:
        layers.append(ResidualBlock(width, nn.SiLU))
    while max(size) > 4:
        next_width = min(2 * width, 8 * architecture.width)
        layers += [nn.Conv2d(width, next_width, 3, stride=2, padding=1), nn.SiLU()]
        layers += [ResidualBlock(next_width, nn.SiLU) for _ in range(architecture.block_count)]
        width = next_width
        size = _halve_size(size)
    # Pooling generalizes better, but converges too slowly for the short runs that narrow networks are selected for.
    if architecture.width >= _MIN_WIDTH_FOR_POOLING:
        layers.append(nn.AdaptiveAvgPool2d(1))
        size = (1, 1)
    head = nn.Linear(width * math.prod(size), architecture.class_count)
    network = nn.Sequential(*layers, ChannelsLastFlatten(), head)
    for layer in network:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return network


def _halve_size(size: tuple[int, int]) -> tuple[int, int]:
    height, width = size
    return math.ceil(height / 2), math.ceil(width / 2)


class PatchStem(nn.Module):
    """Space-to-depth, followed by the input transform.

    Gathering pixels by index is three times faster than `pixel_unshuffle`, and its output is already channels-last.
    """

    _pixel_indices: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels, height, width = architecture.shape
        self._input_transform = architecture.input_transform
        # A mild tanh masks no gradient. A certified network does not rely on gradients, and gains tighter bounds.
        self._tanh_slope = 10 if architecture.family == "boundable" else 4
        patch_size = 2 ** max(1, math.ceil(math.log2(max(height, width) / _MAX_STEM_OUTPUT_SIZE)))
        self.output_size = (math.ceil(height / patch_size), math.ceil(width / patch_size))
        self.out_channels = channels * patch_size**2
        if self._input_transform == "contrast":
            self.out_channels *= 2
        indices = torch.arange(channels * height * width).view(1, channels, height, width)
        indices = functional.pad(indices, (0, -width % patch_size, 0, -height % patch_size), mode="replicate")
        indices = functional.pixel_unshuffle(indices, patch_size).movedim(1, 3).flatten()
        self.register_buffer("_pixel_indices", indices, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.flatten(1).index_select(1, self._pixel_indices).unflatten(1, (*self.output_size, -1))
        if self._input_transform == "two-tone":
            features = (self._tanh_slope * pixels - self._tanh_slope / 2).tanh()
        else:
            features = 3 * pixels - 1.2
        if self._input_transform == "contrast":
            centred = pixels - pixels.mean((1, 2, 3), keepdim=True)
            variance = centred.square().mean((1, 2, 3), keepdim=True)
            features = torch.cat([centred * (variance + _MIN_CONTRAST**2).rsqrt(), features], 3)
        patches: Tensor = features.permute(0, 3, 1, 2)
        return patches


class ResidualBlock(nn.Module):
    """One 3x3 convolution and an activation, with an identity shortcut."""

    def __init__(self, width: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), activation())  # the name is a stored key

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = features + self.branch(features)
        return output


class ChannelsLastFlatten(nn.Module):
    """A flatten in HWC order, which does not copy a channels-last tensor."""

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1).flatten(1)
