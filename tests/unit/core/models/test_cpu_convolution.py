"""The faster CPU convolutions, compared in float64 with ATen's."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hoplite_core.models import cpu_convolution
from hoplite_core.models.cpu_convolution import conv2d

# The weight's shape, the stride, the padding, the groups and the expected implementation.
CONVOLUTIONS = [
    ((6, 5, 1, 1), (1, 1), (0, 0), 1, "_convolve_pointwise"),
    ((8, 8, 3, 3), (1, 1), (1, 1), 1, "_convolve_im2col"),
    ((12, 8, 3, 2), (2, 1), (0, 2), 1, "_convolve_im2col"),
    ((4, 3, 7, 7), (2, 2), (3, 3), 1, "_convolve_space_to_depth"),
    ((4, 3, 4, 4), (4, 4), (0, 0), 1, "_convolve_space_to_depth"),
    ((4, 1, 1, 5), (2, 3), (1, 0), 1, "_convolve_space_to_depth"),
    ((5, 1, 7, 7), (1, 1), (3, 3), 5, "_convolve_depthwise"),
    ((5, 1, 3, 13), (1, 1), (1, 6), 5, "_convolve_depthwise"),
    ((5, 1, 7, 7), (2, 2), (3, 3), 5, None),
    ((5, 1, 7, 7), (1, 1), (2, 2), 5, None),
    ((10, 1, 7, 7), (1, 1), (3, 3), 5, None),
    ((6, 5, 1, 1), (1, 1), (1, 1), 1, None),
]
parametrize_convolutions = pytest.mark.parametrize(
    ("shape", "stride", "padding", "groups", "implementation"), CONVOLUTIONS
)


@pytest.fixture(autouse=True)
def enable_all_implementations(monkeypatch):
    monkeypatch.setattr(cpu_convolution, "_HAS_FAST_MATMUL", True)
    monkeypatch.setattr(cpu_convolution, "_MIN_IM2COL_WEIGHT_COUNT", 500)


def make_tensors(weight_shape, groups, dtype=torch.float64):
    """Return the inputs, the weight and the bias of a convolution."""
    torch.manual_seed(0)
    shapes = [(2, weight_shape[1] * groups, 9, 10), weight_shape, weight_shape[:1]]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def compute_derivatives(outputs, tensors):
    """Return `outputs`, and the gradients of a loss and of a penalty on those gradients."""
    gradients = torch.autograd.grad(outputs.sin().sum(), tensors, create_graph=True)
    return outputs, gradients, torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), tensors)


@parametrize_convolutions
@pytest.mark.parametrize("has_bias", [True, False])
def test_conv2d_matches_aten_to_second_order(shape, stride, padding, groups, implementation, has_bias):
    tensors = make_tensors(shape, groups)[: 3 if has_bias else 2]
    geometry = {"stride": stride, "padding": padding, "groups": groups}
    selected = cpu_convolution._select_convolution(*tensors[:2], **geometry)
    assert getattr(selected, "__name__", None) == implementation
    torch.testing.assert_close(
        compute_derivatives(conv2d(*tensors, **geometry), tensors),
        compute_derivatives(torch.conv2d(*tensors, **geometry), tensors),
    )


@parametrize_convolutions
def test_conv2d_under_autocast_approximates_float32(shape, stride, padding, groups, implementation):
    tensors = make_tensors(shape, groups, torch.float32)
    expected = torch.conv2d(*tensors, stride, padding, groups=groups)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = conv2d(tensors[0].bfloat16(), *tensors[1:], stride, padding, groups=groups).float()
    gradients = torch.autograd.grad(outputs.square().sum(), tensors)
    for actual, reference in zip(gradients, torch.autograd.grad(expected.square().sum(), tensors), strict=True):
        assert (actual - reference).norm() < 0.05 * reference.norm()


def test_conv2d_skips_depthwise_weight_gradient_unless_requested():
    inputs, weight, _ = make_tensors((5, 1, 7, 7), groups=5)
    loss = conv2d(inputs, weight, padding=(3, 3), groups=5).sum()

    def count_flops(tensors):
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(loss, tensors, retain_graph=True)
        return counter.get_total_flops()

    assert 2 * count_flops([inputs]) == count_flops([inputs, weight])


def test_conv2d_shows_function_mode_one_convolution_of_original_inputs():
    inputs, weight, _ = make_tensors((4, 3, 4, 4), groups=1)
    layer_calls = []

    class RecordingMode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith(("conv2d", "linear")):
                layer_calls.append((function.__name__, args[0] is inputs))
            return function(*args, **kwargs or {})

    with RecordingMode():
        conv2d(inputs, weight, stride=(4, 4))
    assert layer_calls == [("conv2d", True)]
