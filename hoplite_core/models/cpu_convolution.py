"""A faster `aten.conv2d` on a CPU, for the shapes that pretrained networks have in small batches.

Every implementation has the values and the gradients of the ATen operator, up to rounding.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

_MAX_STEM_CHANNELS = 4
_MAX_VECTORIZED_DEPTHWISE_WIDTH = 3  # oneDNN has no fast weight gradient for a wider depthwise kernel
# oneDNN reorders the weight in every call, which dominates if the weight is large and the output is small.
_MIN_IM2COL_WEIGHT_COUNT = 2**20
_MAX_IM2COL_ROW_COUNT = 2048
# MKL does not use its fastest kernels on other vendors' processors, and oneDNN does.
_HAS_FAST_MATMUL = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")

type _Convolution = Callable[[Tensor, Tensor, Tensor | None, Sequence[int], Sequence[int]], Tensor]


def conv2d(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Tensor:
    """Compute `aten.conv2d` with the fastest implementation for the shapes of `inputs` and `weight`."""
    arguments = (inputs, weight, bias, stride, padding, dilation, groups)
    is_supported = inputs.ndim == 4 and len(stride) == len(padding) == 2 and max(dilation) == 1
    convolve = _select_convolution(inputs, weight, stride, padding, groups) if is_supported else None
    outputs: Tensor
    if convolve is None:
        outputs = torch.ops.aten.conv2d.default(*arguments)
    elif has_torch_function((inputs,)):
        # An attack's `TorchFunctionMode` must see one convolution, whose input has not been rearranged.
        outputs = handle_torch_function(conv2d, (inputs,), *arguments)
    else:
        outputs = convolve(inputs, weight, bias, stride, padding)
    return outputs


def _select_convolution(
    inputs: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], groups: int
) -> _Convolution | None:
    """Return the implementation that is faster than `aten.conv2d` for these arguments, or None."""
    output_channels, input_channels, *kernel_size = weight.shape
    if groups > 1:
        is_depthwise = input_channels == 1 and output_channels == groups
        preserves_size = max(stride) == 1 and kernel_size == [2 * size + 1 for size in padding]
        is_wide = kernel_size[1] > _MAX_VECTORIZED_DEPTHWISE_WIDTH
        is_trainable = weight.requires_grad and torch.is_grad_enabled()
        return _convolve_depthwise if is_depthwise and preserves_size and is_wide and is_trainable else None
    if input_channels <= _MAX_STEM_CHANNELS and min(stride) > 1 and inputs.requires_grad:
        return _convolve_space_to_depth
    if not _HAS_FAST_MATMUL:
        return None
    if max(kernel_size) == max(stride) == 1 and max(padding) == 0:
        return _convolve_pointwise
    row_count = inputs.numel() // (input_channels * math.prod(stride))
    if weight.numel() >= _MIN_IM2COL_WEIGHT_COUNT and row_count <= _MAX_IM2COL_ROW_COUNT:
        return _convolve_im2col
    return None


def _convolve_pointwise(inputs: Tensor, weight: Tensor, bias: Tensor | None, *_: Sequence[int]) -> Tensor:
    return functional.linear(inputs.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def _convolve_im2col(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Convolve as one matrix product, with a row for each patch of `inputs`."""
    padded = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    pixel_indices = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3])
    patch_indices = pixel_indices.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    patches = padded.flatten(0, 2).index_select(0, patch_indices.flatten())
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    return functional.linear(patches.view(*patch_indices.shape[:3], matrix.shape[1]), matrix, bias).permute(0, 3, 1, 2)


def _convolve_space_to_depth(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Convolve with a stride of 1, after moving each `stride`-sized block of `inputs` and `weight` to the channels.

    oneDNN vectorizes the input gradient over the input channels, of which an image has too few.
    """
    weight_padding: list[int] = []
    input_padding: list[int] = []
    for axis in (-1, -2):
        weight_padding += [0, -weight.shape[axis] % stride[axis]]
        unused_size = (inputs.shape[axis] + 2 * padding[axis] - weight.shape[axis]) % stride[axis]
        input_padding += [padding[axis], padding[axis] + weight_padding[-1] - unused_size]

    def move_blocks_to_channels(tensor: Tensor, pad_widths: Sequence[int]) -> Tensor:
        blocks: Tensor = functional.pad(tensor, pad_widths).unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0]))
        return blocks.permute(0, 2, 4, 1, 3, 5).flatten(3).permute(0, 3, 1, 2)

    return conv2d(move_blocks_to_channels(inputs, input_padding), move_blocks_to_channels(weight, weight_padding), bias)


def _convolve_depthwise(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, _: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Convolve in the dtype of `weight`, even under autocast."""
    with torch.autocast("cpu", enabled=False):
        # `_will_engine_execute_node` rejects a leaf, so it gets a view of `weight`.
        outputs: Tensor = _DepthwiseConvolution.apply(inputs.to(weight.dtype), weight.view_as(weight), bias, padding)
    return outputs


class _DepthwiseConvolution(torch.autograd.Function):
    """A size-preserving depthwise convolution whose gradients are forward convolutions too."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.padding = padding
        return torch.conv2d(inputs, weight, bias, padding=padding, groups=len(weight))

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        input_gradient = None
        weight_gradient = None
        if context.needs_input_grad[0]:
            input_gradient = conv2d(output_gradient, weight.flip(2, 3), padding=context.padding, groups=len(weight))
        # `needs_input_grad` is also true when an attack on a trainable model requests only the input gradient.
        if torch._C._will_engine_execute_node(weight.grad_fn):
            # Each channel of each image is a group, whose kernel is the output gradient.
            channels = inputs.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
            kernels = output_gradient.flatten(0, 1)[:, None]
            gradients = torch.conv2d(channels, kernels, padding=context.padding, groups=len(kernels))
            weight_gradient = gradients.reshape(len(inputs), *weight.shape).sum(0)
        bias_gradient = output_gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        return input_gradient, weight_gradient, bias_gradient, None
