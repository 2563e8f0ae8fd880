"""The features of a pretrained backbone, which separate photographs far better than a proxy model's."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hoplite_core.models.execution import choose_batch_size, to_float_images
from hoplite_core.models.traced import GraphNode, TracedGraph, TracedModule

_CHANNEL_AXES = {"conv2d.default": 1, "convolution.default": 1, "linear.default": -1}  # of each operator's input
_MAX_HIDDEN_FEATURE_COUNT = 2048
_PROBE_BATCH_SIZES = (2, 3)  # an axis of constant length, such as the tokens, cannot match both
_MIN_VALUES_PER_BATCH = 2**20  # without a backward pass, a larger batch than in training fits the cache
_FINAL_FEATURE_WEIGHT = 0.6  # relative to the hidden features
_MIN_RELATIVE_STD = 0.1  # so that a channel that is almost always zero cannot dominate


class BackboneFeatures(NamedTuple):
    """The features of some images, with one row for each image.

    Attributes:
        final: The input of the last layer, or the logits if that layer is not linear.
        hidden: Spatial means of channels in the second half of the network. They transfer better than `final` to
            classes that the network was not trained on.
    """

    final: Tensor
    hidden: Tensor

    def compute_embeddings(self, training_count: int) -> Tensor:
        """Return both kinds of features as one matrix, standardized on the first `training_count` images."""
        embeddings = [_FINAL_FEATURE_WEIGHT * _standardize_features(self.final, training_count)]
        if self.hidden.numel():
            embeddings.append(_standardize_features(self.hidden, training_count))
        return torch.cat(embeddings, 1)


@torch.no_grad()
def extract_backbone_features(
    graph: TracedGraph, tensors: dict[str, Tensor], images: Iterable[NDArray[np.uint8]], device: torch.device
) -> BackboneFeatures:
    """Run the network with `graph` and the state dict `tensors` on the CHW `images`. The result is on the CPU."""
    *body, head = graph.nodes
    layers = [node for node in body if node.function in _CHANNEL_AXES]
    layers = layers[len(layers) // 2 :]
    final_result = head.arguments[0] if graph.head_tensor_names else {"result": head.name}
    results = [final_result, *(layer.arguments[0] for layer in layers)]
    # `atleast_1d` returns the list unchanged, so the network outputs all of these results.
    output_node = GraphNode("backbone features", "atleast_1d.Sequence", [results], {})
    network = TracedModule(replace(graph, nodes=[*graph.nodes, output_node]), tensors).to(device)

    # A layer is skipped if the first axis of its input is not the batch, as in windowed attention.
    probes = [network(torch.zeros(size, *graph.shape, device=device))[1:] for size in _PROBE_BATCH_SIZES]
    layer_indices = [
        index for index in range(len(layers)) if tuple(len(probe[index]) for probe in probes) == _PROBE_BATCH_SIZES
    ]

    final_features = []
    hidden_features = []
    batch_size = max(choose_batch_size(graph.shape, device), _MIN_VALUES_PER_BATCH // math.prod(graph.shape))
    for batch in batched(images, batch_size, strict=False):
        final, *layer_inputs = network(to_float_images(np.stack(batch), device))
        means = [_average_positions(layer_inputs[index], layers[index]) for index in layer_indices]
        hidden = torch.cat(means, 1) if means else final[:, :0]
        channel_step = max(1, math.ceil(hidden.shape[1] / _MAX_HIDDEN_FEATURE_COUNT))
        final_features.append(final.to("cpu", torch.float32, copy=True))
        hidden_features.append(hidden[:, ::channel_step].to("cpu", torch.float32, copy=True))
    return BackboneFeatures(torch.cat(final_features), torch.cat(hidden_features))


def _average_positions(inputs: Tensor, layer: GraphNode) -> Tensor:
    """Return the mean (N, channels) of the `inputs` of `layer` over all pixels or tokens."""
    return inputs.movedim(_CHANNEL_AXES[layer.function], -1).unsqueeze(1).flatten(1, -2).mean(1)


def _standardize_features(features: Tensor, training_count: int) -> Tensor:
    """Standardize each column of `features` on the first `training_count` rows, and scale each row to unit length."""
    features = features.nan_to_num(0, 0, 0)
    std, mean = torch.std_mean(features[:training_count], 0)
    std = std.clamp(min=_MIN_RELATIVE_STD * std.median() + 1e-12)
    return functional.normalize(features.sub_(mean).div_(std))
