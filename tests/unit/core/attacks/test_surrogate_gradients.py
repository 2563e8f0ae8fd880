"""Smoothed ReLU gradients and the fast stem gradient, checked against torch's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from hoplite_core.attacks.surrogate_gradients import has_smoothable_activations, use_surrogate_gradients

FOLDED_LAYERS = {
    "strided": {"in_channels": 3, "kernel_size": 3, "stride": 2, "padding": 1},
    "unused border": {"in_channels": 1, "kernel_size": 4, "stride": 3, "bias": False},
    "rectangular and dilated": {
        "in_channels": 1,
        "kernel_size": (2, 3),
        "stride": (1, 2),
        "padding": (0, 2),
        "dilation": (2, 1),
    },
    "reflection padding": {"in_channels": 1, "kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
}
UNFOLDED_LAYERS = {
    "grouped": {"in_channels": 3, "kernel_size": 3, "stride": 2, "groups": 3},
    "same padding": {"in_channels": 1, "kernel_size": 3, "padding": "same"},
    "many channels": {"in_channels": 8, "kernel_size": 2, "stride": 2},
}
LAYERS = FOLDED_LAYERS | UNFOLDED_LAYERS
aten = torch.ops.aten
RELU_SPELLINGS = {
    "method": lambda values: values.relu(),
    "in-place method": lambda values: values.relu_(),
    "in-place function": torch.relu_,
    "positional inplace": lambda values: functional.relu(values, True),
    "clamp": lambda values: values.clamp(min=0),
    "in-place clamp": lambda values: values.clamp_(0),
    "clip": lambda values: torch.clip(values, 0.0, None),
    "clamp_min": lambda values: values.clamp_min(0),
    "aten relu_": aten.relu_.default,
    "aten clamp": lambda values: aten.clamp.default(values, 0),
    "aten clamp_min_": lambda values: aten.clamp_min_.default(values, 0),
}
RELU6_SPELLINGS = {
    "module": nn.ReLU6(inplace=True),
    "function": functional.relu6,
    "clamp": lambda values: values.clamp(0, 6),
    "aten hardtanh_": lambda values: aten.hardtanh_.default(values, 0.0, 6.0),
}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_surrogate_gradients_conv_matches_torch(name, exported):
    torch.manual_seed(0)
    layer = nn.Conv2d(out_channels=6, **LAYERS[name]).requires_grad_(False)
    images = torch.rand(3, layer.in_channels, 9, 12, requires_grad=True)
    expected = layer(images)
    model = torch.export.export(layer, (images,)).module() if exported else layer
    with use_surrogate_gradients(0):
        actual = model(images)
    assert ("Folded" in actual.grad_fn.name()) == (name in FOLDED_LAYERS)
    assert actual.equal(expected)
    output_gradient = torch.rand_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, images, output_gradient), torch.autograd.grad(expected, images, output_gradient)
    )


def test_surrogate_gradients_trainable_conv_gets_weight_gradient():
    layer = nn.Conv2d(1, 1, 1)
    with use_surrogate_gradients(0):
        layer(torch.ones(1, 1, 2, 2, requires_grad=True)).sum().backward()
    assert layer.weight.grad.item() == layer.bias.grad.item() == 4


def test_surrogate_gradients_inplace_relu_preserves_forward_pass():
    def forward_with_skip_connection(images):
        features = images * 2 - 1
        return (functional.relu(features, inplace=True) + features).flatten(1)

    images = torch.linspace(0, 1, 8).view(2, 1, 2, 2).requires_grad_()
    with use_surrogate_gradients(0.3):
        outputs = forward_with_skip_connection(images)
    assert outputs.equal(forward_with_skip_connection(images))
    assert (torch.autograd.grad(outputs.sum(), images)[0] > 0).all()


def compute_smoothed_slopes(activation):
    """Return the smoothed derivative of `activation` from -8 to 8, asserting that its side effects are unchanged."""
    values = torch.linspace(-8, 8, 16)[None].requires_grad_()
    expected_inputs = values.detach().clone()
    inputs = values.clone()
    with use_surrogate_gradients(0.3):
        outputs = activation(inputs)
    assert outputs.equal(activation(expected_inputs))
    assert inputs.equal(expected_inputs)
    return torch.autograd.grad(outputs.sum(), values)[0][0]


@pytest.mark.parametrize("name", RELU_SPELLINGS)
def test_surrogate_gradients_smooths_every_relu_spelling(name):
    slopes = compute_smoothed_slopes(RELU_SPELLINGS[name])
    assert slopes.equal(compute_smoothed_slopes(nn.ReLU()))
    assert 0 < slopes[0] < slopes[-1] < 1


@pytest.mark.parametrize("name", RELU6_SPELLINGS)
def test_surrogate_gradients_smooths_both_bounds_of_relu6(name):
    slopes = compute_smoothed_slopes(RELU6_SPELLINGS[name])
    assert (slopes > 0).all()
    assert slopes.argmax() == 10  # the value nearest to 3


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.Hardtanh(), True),
        (nn.GELU(), False),
        (lambda values: values.clamp(0, 1), False),
        (lambda values: values.clamp(min=1e-12), False),
        (lambda values: values.clamp(min=torch.zeros(1)), False),
    ],
    ids=["hardtanh", "gelu", "pixel range", "division guard", "tensor bound"],
)
def test_has_smoothable_activations_ignores_other_clamps(activation, expected):
    assert has_smoothable_activations(activation, torch.rand(2, 1, 2, 2)) is expected
