"""A small traced network that substitutes for a user's pretrained model."""

import torch
from torch import nn

from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.audit.preprocessing import Normalization
from hoplite_core.audit.tracing import trace_model
from hoplite_core.images.types import ImageShape
from tests.support.defences import CLASS_COUNT, IMAGES
from tests.support.training import CPU


def make_traced_classifier(*extra_layers):
    """Return a classifier for `IMAGES`, titled "pretrained", with `extra_layers` after its linear layer."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(120, CLASS_COUNT), *extra_layers]
    return trace_layers(layers, ImageShape(*IMAGES.shape[1:]))


def trace_layers(layers, shape):
    """Return a classifier, titled "pretrained", that applies `layers` to images of `shape`."""
    network = nn.Sequential(*layers).eval()
    model = NormalizedModel(network, Normalization(), CPU)
    return trace_model(model, shape, "pretrained", network.state_dict(keep_vars=True))
