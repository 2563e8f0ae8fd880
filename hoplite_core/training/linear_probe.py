"""Linear probing: a new last layer for a pretrained model, fitted on its frozen features."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.models.traced import TracedGraph, TracedModule

_MAX_PIXEL_VALUES = 2**27
_MIN_IMAGES_PER_CLASS = 4
_MAX_IMAGES_PER_CLASS = 200
_WEIGHT_DECAY = 0.1  # the held-out loss is near its minimum here for 30 to 180 images per class


def fit_new_head(model: DefendedClassifier, data: Part, class_count: int, device: torch.device) -> DefendedClassifier:
    """Return the pretrained `model` with its last layer replaced by a linear probe fitted on `data`."""
    graph = model.architecture
    network = model.to(device).network
    assert isinstance(graph, TracedGraph)
    assert isinstance(network, TracedModule)
    max_image_count = _MAX_PIXEL_VALUES // math.prod(data.images.shape[1:])
    images_per_class = np.clip(max_image_count // class_count, _MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS)
    indices = np.concatenate([np.flatnonzero(data.labels == label)[:images_per_class] for label in range(class_count)])
    features = compute_batched_outputs(device, network.forward_features, data.images, indices)
    labels = torch.tensor(data.labels[indices], device=device)
    head_tensors = _fit_logistic_regression(features, labels, class_count, has_bias=len(graph.head_tensor_names) == 2)
    head_state = dict(zip(graph.head_tensor_names, head_tensors, strict=False))
    return DefendedClassifier(replace(graph, class_count=class_count), network.state_dict() | head_state)


def _fit_logistic_regression(
    features: Tensor, labels: Tensor, class_count: int, *, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a class-balanced logistic regression. The bias is zero unless `has_bias`."""
    mean = features.mean(0) if has_bias else features.new_zeros(features.shape[1])
    scale = (features - mean).square().mean().sqrt().clamp(min=1e-12)
    standardized_features = (features - mean) / scale
    class_weights = 1 / labels.bincount(minlength=class_count).clamp(min=1)
    weight = features.new_zeros(class_count, len(mean), requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(standardized_features, weight, bias if has_bias else None)
        loss = functional.cross_entropy(logits, labels, weight=class_weights)
        loss = loss + _WEIGHT_DECAY * weight.square().sum() / class_count
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    unscaled_weight = weight.detach() / scale
    return unscaled_weight, bias.detach() - unscaled_weight @ mean
