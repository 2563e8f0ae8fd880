"""Lower bounds on logit margins over a box of images, by IBP (Gowal et al. 2019) and CROWN-IBP (Zhang et al. 2020)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input

from hoplite_core.models.architectures import ChannelsLastFlatten


class _Interval(NamedTuple):
    """An interval for each element of a batch."""

    centres: Tensor
    radii: Tensor

    @classmethod
    def from_bounds(cls, lower: Tensor, upper: Tensor) -> _Interval:
        centres = lower.lerp(upper, 0.5)
        return cls(centres, upper - centres)

    @property
    def lower_bounds(self) -> Tensor:
        return self.centres - self.radii

    @property
    def upper_bounds(self) -> Tensor:
        return self.centres + self.radii

    def minimize_linear(self, coefficients: Tensor) -> Tensor:
        """Return the minima (N, K) of K linear functions of each image, with `coefficients` of shape (N, K, ...)."""
        coefficients = coefficients.flatten(2)
        centres = self.centres.flatten(1)
        radii = self.radii.flatten(1)
        return (coefficients @ centres[:, :, None] - coefficients.abs() @ radii[:, :, None])[:, :, 0]


class _LayerInput(NamedTuple):
    layer: nn.Module
    interval: _Interval


class MarginBounds:
    """Lower bounds on `logit[label] - logit[k]`, for each image and class `k`. The bound for the label itself is 0.

    Args:
        network: A `boundable` network. Its stem must be monotonic, which excludes the `contrast` input transform.
        lower: The lower bound of each pixel, of shape (N, C, H, W).
        upper: The upper bound of each pixel.
        labels: Class indices, of shape (N,).
    """

    def __init__(self, network: nn.Module, lower: Tensor, upper: Tensor, labels: Tensor) -> None:
        stem, *hidden_layers, head = network.children()
        assert isinstance(head, nn.Linear)
        self._stem_output = _Interval.from_bounds(stem(lower), stem(upper))
        self._head_input, self._layer_inputs = _propagate_intervals(hidden_layers, self._stem_output)
        self._coefficients = head.weight[labels][:, None] - head.weight
        self._offsets = head.bias[labels][:, None] - head.bias

    @property
    def pre_activations(self) -> list[Tensor]:
        """The centres of the input interval of each ReLU."""
        return [interval.centres for layer, interval in self._layer_inputs if isinstance(layer, nn.ReLU)]

    def compute_ibp(self) -> Tensor:
        """Return the interval bounds, of shape (N, classes)."""
        return self._head_input.minimize_linear(self._coefficients) + self._offsets

    def compute_crown(self) -> Tensor:
        """Return the CROWN-IBP bounds, of shape (N, classes), at the cost of one backward pass per class.

        They are tighter than the interval bounds, unless the network was trained on those.
        """
        coefficients, offsets = _backpropagate_linear_bounds(self._layer_inputs, self._coefficients, self._offsets)
        return self._stem_output.minimize_linear(coefficients) + offsets


def _propagate_intervals(layers: Iterable[nn.Module], interval: _Interval) -> tuple[_Interval, list[_LayerInput]]:
    """Propagate `interval` through `layers`. Return the output interval and the input interval of every layer."""
    layer_inputs = []
    for layer in layers:
        layer_inputs.append(_LayerInput(layer, interval))
        centres, radii = interval
        match layer:
            case nn.Conv2d():
                interval = _Interval(layer(centres), layer._conv_forward(radii, layer.weight.abs(), None))
            case nn.Linear():
                interval = _Interval(layer(centres), functional.linear(radii, layer.weight.abs()))
            case nn.ReLU():
                interval = _Interval.from_bounds(interval.lower_bounds.relu(), interval.upper_bounds.relu())
            case ChannelsLastFlatten():
                interval = _Interval(layer(centres), layer(radii))
            case _:
                raise TypeError(f"Interval bounds are not implemented for the layer {layer}.")
    return interval, layer_inputs


def _backpropagate_linear_bounds(
    layer_inputs: Sequence[_LayerInput], coefficients: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Bound linear functions of the last layer's output from below, by linear functions of the first layer's input."""
    for layer, interval in reversed(layer_inputs):
        batch_shape = coefficients.shape[:2]
        input_shape = interval.centres.shape[1:]
        match layer:
            case nn.Conv2d():
                assert layer.bias is not None
                offsets = offsets + coefficients.sum((3, 4)) @ layer.bias
                input_size = (batch_shape.numel(), *input_shape)
                flat = conv2d_input(input_size, layer.weight, coefficients.flatten(0, 1), layer.stride, layer.padding)
                coefficients = flat.unflatten(0, batch_shape)
            case nn.Linear():
                input_coefficients = coefficients @ layer.weight
                offsets = offsets + coefficients @ layer.bias
                coefficients = input_coefficients
            case nn.ReLU():
                # Negative coefficients take the ReLU's upper bound, the chord. Positive ones take a slope of 0 or 1.
                negative_range = (-interval.lower_bounds).relu()[:, None]
                positive_range = interval.upper_bounds.relu()[:, None]
                chord_slope = positive_range / (positive_range + negative_range).clamp(min=1e-12)
                lower_slope = positive_range > negative_range
                negative_part = coefficients.clamp(max=0)
                offsets = offsets + (negative_part * (chord_slope * negative_range)).flatten(2).sum(2)
                coefficients = negative_part * chord_slope + (coefficients - negative_part) * lower_slope
            case ChannelsLastFlatten():
                coefficients = coefficients.unflatten(2, (*input_shape[1:], input_shape[0])).movedim(4, 2)
    return coefficients, offsets
