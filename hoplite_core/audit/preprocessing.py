"""The preprocessing that a network expects: resizing, cropping, channel order and normalization.

Images, attacks and eps stay in [0, 1]. Resizing is applied before an attack, and normalization inside the model.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from hoplite_core.errors import UsageError
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageSize, Interpolation
from hoplite_core.threats import format_eps

ChannelOrder = Literal["rgb", "bgr"]

NO_RESIZE_DESCRIPTION = "as they are"


@dataclass(frozen=True)
class Normalization:
    """The transform `(pixels - mean) / std`, with one value or one per channel in `channel_order`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_order: ChannelOrder = "rgb"

    def __post_init__(self) -> None:
        if not all(0 < std < math.inf for std in self.std):
            raise UsageError(f"std must be positive and finite, got {_format_values(self.std)}.")
        if not all(abs(mean) <= 1 for mean in self.mean):
            raise UsageError(
                f"mean={_format_values(self.mean)} is out of range for pixels in [0, 1]. Divide mean and std by 255."
            )

    def __str__(self) -> str:
        return self.format_options().removeprefix("--channel-order rgb ")

    @property
    def uint8_std(self) -> tuple[float, ...] | None:
        """`std * 255` if those values are powers of two, so that uint8 pixels can be normalized exactly."""
        rounded = tuple(2.0 ** round(math.log2(std * 255)) for std in self.std)
        is_close = np.allclose(np.multiply(self.std, 255), rounded, rtol=5e-4, atol=0)
        return rounded if is_close and max(rounded) <= 256 else None

    def apply_overrides(
        self, mean: ArrayLike | None, std: ArrayLike | None, channel_order: ChannelOrder | None
    ) -> Self:
        """Return a copy in which each argument that is not None replaces its field."""
        return type(self)(
            mean=self.mean if mean is None else _parse_channel_values(mean, "mean"),
            std=self.std if std is None else _parse_channel_values(std, "std"),
            channel_order=channel_order or self.channel_order,
        )

    def supports_channels(self, channel_count: int) -> bool:
        """Return whether this normalization can be applied to images with `channel_count` channels."""
        has_valid_lengths = {len(self.mean), len(self.std)} <= {1, channel_count}
        return has_valid_lengths and (self.channel_order == "rgb" or channel_count in (1, 3))

    def format_options(self) -> str:
        """Return the command-line options that select this normalization."""
        return (
            f"--channel-order {self.channel_order} --mean {_format_values(self.mean)} --std {_format_values(self.std)}"
        )


IMAGENET_NORMALIZATION = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CAFFE_MEAN = (103.939 / 255, 116.779 / 255, 123.68 / 255)  # BGR
COMMON_NORMALIZATIONS = {
    "pixels from 0 to 1": Normalization(),
    "pixels from 0 to 255": Normalization(std=(1 / 255,)),
    "pixels from -1 to 1": Normalization((0.5,), (0.5,)),
    "ImageNet's mean and std": IMAGENET_NORMALIZATION,
    "pixels from 0 to 255 minus ImageNet's mean": Normalization(CAFFE_MEAN[::-1], (1 / 255,)),
    "pixels from -127.5 to 127.5": Normalization((0.5,), (1 / 255,)),
    "pixels from -0.5 to 0.5": Normalization((0.5,)),
    "CIFAR-10's mean and std": Normalization((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    "MNIST's mean and std": Normalization((0.1307,), (0.3081,)),
}


class ResizeSpec(NamedTuple):
    """The conversion of a decoded image to the model's input size."""

    size: ImageSize  # of the result
    description: str
    interpolation: str = "bilinear"
    # If its output has another size, the decoder resizes that bilinearly to `size`.
    transform: Callable[[Image.Image], Image.Image] | None = None


def resolve_resize_spec(
    declared: ResizeSpec | None,
    required_size: ImageSize | None,
    resize: int | ImageSize | None,
    crop: ImageSize | None,
    interpolation: str | None,
) -> ResizeSpec | None:
    """Return the resize spec from `resize` and `crop`, or else `declared`, or else a resize to `required_size`.

    Returns:
        None if images keep their size.

    Raises:
        UsageError: The options contradict each other or `required_size`.
    """
    if resize is None and crop is None:
        if declared and interpolation in (None, declared.interpolation):
            return declared
        if declared or not required_size:
            if interpolation:
                raise UsageError(f"--interpolation {interpolation} requires --resize.")
            return None
        resize = required_size
    interpolation = interpolation or (declared.interpolation if declared else "bilinear")
    resized = ImageSize(resize, resize) if isinstance(resize, int) else resize
    if crop is None and required_size and resized != required_size:
        crop = required_size
    if crop and required_size and crop != required_size:
        raise UsageError(
            f"--crop {format_size(crop)} is not the model's input size, {format_size(required_size)}. Omit --crop."
        )
    if crop and resized and (resized.height < crop.height or resized.width < crop.width):
        raise UsageError(f"Cannot crop {format_size(crop)} from {format_size(resized)}. Pass a larger --resize.")

    size = crop or resized
    assert size is not None
    if not crop:
        resize = resized
    steps = []
    if isinstance(resize, int):
        steps.append(f"shorter side to {resize}, {interpolation}")
    elif resize:
        steps.append(f"resized to {format_size(resize)}, {interpolation}")
    if crop:
        steps.append(f"centre crop of {format_size(crop)}")
    transform = ResizeAndCrop(resize, crop, cast(Interpolation, interpolation))
    return ResizeSpec(size, ", ".join(steps), interpolation, transform)


def format_size(size: ImageSize) -> str:
    """Return `size` as WIDTHxHEIGHT."""
    return f"{size.width}x{size.height}"


def _parse_channel_values(values: ArrayLike, name: str) -> tuple[float, ...]:
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=float)
    except TypeError, ValueError:
        raise UsageError(f"{name} must be one number or one per channel, got {values!r}.") from None
    return tuple(array.ravel().tolist())


def _format_values(values: Iterable[float]) -> str:
    return ",".join(map(_format_value, values))


def _format_value(value: float) -> str:
    if not math.isfinite(value):
        return str(value)
    numerator = round(value * 255, 3)
    if numerator / 255 != value:
        return format_eps(value)
    return min(format_eps(value), f"{numerator:g}/255", key=len)
