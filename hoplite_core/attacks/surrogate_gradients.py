"""Replacements for the backward pass of ReLUs and of the first convolution. The forward pass stays exact.

Smoothed ReLU gradients (a form of BPDA, Athalye et al. 2018): adversarial training teaches a network to threshold its
input, so small perturbations meet only inactive ReLUs and the true gradient carries little information.
Differentiating each ReLU as a softplus reveals the units that are about to activate. This applies to every spelling of
a ReLU, such as `clamp(min=0)`, and to the clipped activations ReLU6 and hardtanh.

Fast stem gradient: on a CPU, oneDNN vectorizes over input channels, and an image has only one or three. A matrix
product followed by `fold` computes the same gradient up to five times faster.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hoplite_core.models.execution import Classify

_CONV_FUNCTIONS = {torch.conv2d, torch.ops.aten.conv2d.default}
_MIN_SOFTNESS = 0.01
_MAX_STEM_CHANNELS = 3
_MAX_STEM_FILTER_WEIGHTS = 48  # for a larger filter, `fold` costs as much as it saves


def use_surrogate_gradients(softness: float) -> AbstractContextManager[object]:
    """Return a context in which every model gets smoothed ReLU gradients and the fast stem gradient.

    Args:
        softness: The width of the softplus, relative to the mean absolute input of each ReLU layer. 0 keeps the true
            gradient.
    """
    return _SurrogateGradientMode(softness)


def has_smoothable_activations(model: Classify, images: Tensor) -> bool:
    """Return whether `use_surrogate_gradients` changes the gradient of any activation of `model` on `images`."""
    mode = _SurrogateGradientMode(softness=1.0)
    with torch.enable_grad(), mode:
        model(images.clone().requires_grad_())
    return mode.has_smoothed


class _Rectifier(NamedTuple):
    """An activation that clamps its input to [low, high]."""

    low: float
    high: float
    inplace: bool


class _SurrogateGradientMode(TorchFunctionMode):
    def __init__(self, softness: float) -> None:
        super().__init__()
        self._softness = softness
        self._smooths_relus = softness > _MIN_SOFTNESS
        self.has_smoothed = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            if function in _CONV_FUNCTIONS:
                return _apply_conv2d(*args, **kwargs)
            if self._smooths_relus and (rectifier := _parse_rectifier(function, args, kwargs)) and args[0].ndim > 1:
                self.has_smoothed = True
                return _SoftplusGradientRectifier.apply(args[0], self._softness, rectifier)
        return function(*args, **kwargs)


def _parse_rectifier(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Rectifier | None:
    """Return the activation that the torch or ATen call `function(*args, **kwargs)` computes, if it is one."""
    name = getattr(function, "__name__", "").partition(".")[0]  # an ATen operator's name ends in its overload
    match name.removesuffix("_"):
        case "relu":
            bounds = {"min": 0, "max": None}
        case "relu6":
            bounds = {"min": 0, "max": 6}
        case "hardtanh":
            bounds = {"min_val": -1, "max_val": 1}
        case "clamp" | "clip" | "clamp_min":
            bounds = {"min": None, "max": None}
        case _:
            return None
    bounds |= dict(zip(bounds, args[1:], strict=False))
    low, high = (kwargs.get(key, default) for key, default in bounds.items())
    high = math.inf if high is None else high
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        return None
    if name.startswith(("clamp", "clip")) and (low != 0 or high <= 1):
        return None  # it guards a division or keeps pixels in their range
    return _Rectifier(low, high, inplace=name.endswith("_") or bool(kwargs.get("inplace")))


class _SoftplusGradientRectifier(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, softness: float, rectifier: _Rectifier) -> Tensor:
        low, high, inplace = rectifier
        width = softness * inputs.abs().mean(tuple(range(1, inputs.ndim)), keepdim=True) + 1e-20
        slopes = ((inputs - low if low else inputs) / width).sigmoid_()
        if high < math.inf:
            slopes *= ((high - inputs) / width).sigmoid_()
        context.save_for_backward(slopes)
        if not inplace:
            return inputs.clamp(low, high)
        context.mark_dirty(inputs)  # a skip connection may read the input afterwards
        return inputs.clamp_(low, high)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = context.saved_tensors
        return output_gradient * slopes, None, None


class _FoldedGradientConv2d(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        context.image_size = images.shape[2:]
        context.geometry = geometry
        context.save_for_backward(weight)
        return torch.conv2d(images, weight, bias, *geometry)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = context.saved_tensors
        stride, padding, dilation = context.geometry
        columns = weight.flatten(1).T.expand(len(output_gradient), -1, -1).bmm(output_gradient.flatten(2))
        input_gradient = functional.fold(columns, context.image_size, weight.shape[2:], dilation, padding, stride)
        return input_gradient, None, None, None, None, None


def _apply_conv2d(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve `images`, using `_FoldedGradientConv2d` if that is faster and `weight` and `bias` are frozen."""
    is_trainable = weight.requires_grad or (bias is not None and bias.requires_grad)
    if _is_folding_faster(images, weight, stride) and groups == 1 and not is_trainable and not isinstance(padding, str):
        outputs: Tensor = _FoldedGradientConv2d.apply(
            images, weight, bias, _to_pair(stride), _to_pair(padding), _to_pair(dilation)
        )
        return outputs
    return functional.conv2d(images, weight, bias, stride, padding, dilation, groups)


def _is_folding_faster(images: Tensor, weight: Tensor, stride: int | Sequence[int]) -> bool:
    channel_count = weight.shape[1]
    if channel_count > _MAX_STEM_CHANNELS or images.ndim != 4 or not images.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return weight[0].numel() <= _MAX_STEM_FILTER_WEIGHTS and (channel_count == 1 or min(_to_pair(stride)) > 1)


def _to_pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
