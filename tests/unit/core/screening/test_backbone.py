import numpy as np
import pytest
import torch
from torch.nn import functional

from hoplite_core.images.types import ImageShape
from hoplite_core.models.traced import GraphNode, TracedGraph
from hoplite_core.screening import backbone
from hoplite_core.screening.backbone import BackboneFeatures, extract_backbone_features

IMAGES = np.random.default_rng(0).integers(256, size=(11, 3, 4, 4), dtype=np.uint8)
PIXELS = torch.tensor(IMAGES) / 255
TENSORS = {"kernel": 2 * torch.eye(3)[:, :, None, None], "matrix": 3 * torch.eye(3)}
CONVOLUTION = ("conv2d.default", {"tensor": "kernel"})
LINEAR = ("linear.default", {"tensor": "matrix"})
TO_TOKENS = ("permute.default", [0, 2, 3, 1])
POOLING = ("mean.dim", [1, 2])


def extract_sequential_features(*calls):
    """Extract the features of `IMAGES` in a network that applies each (operator, argument) of `calls` in turn."""
    names = ["images", *map(str, range(len(calls)))]
    nodes = [
        GraphNode(names[index + 1], function, [{"result": names[index]}, argument], {})
        for index, (function, argument) in enumerate(calls)
    ]
    graph = TracedGraph("network", ImageShape(3, 4, 4), 3, nodes, parameter_names=[], original_keys={})
    return extract_backbone_features(graph, TENSORS, IMAGES, torch.device("cpu"))


def test_extract_backbone_features_averages_layer_inputs_in_second_half():
    features = extract_sequential_features(CONVOLUTION, CONVOLUTION, CONVOLUTION, TO_TOKENS, LINEAR, POOLING, LINEAR)
    means = PIXELS.mean((2, 3))
    torch.testing.assert_close(features.hidden, torch.cat([4 * means, 8 * means], 1))
    torch.testing.assert_close(features.final, 24 * means)


def test_extract_backbone_features_limits_hidden_feature_count(monkeypatch):
    monkeypatch.setattr(backbone, "_MAX_HIDDEN_FEATURE_COUNT", 4)
    features = extract_sequential_features(*[CONVOLUTION] * 6, TO_TOKENS, POOLING, LINEAR)
    assert features.hidden.shape == (len(IMAGES), 3)


def test_extract_backbone_features_skips_windows_and_returns_logits_without_linear_head():
    to_windows = ("reshape.default", [-1, 4, 3])
    from_windows = ("reshape.default", [-1, 4, 4, 3])
    features = extract_sequential_features(TO_TOKENS, to_windows, LINEAR, from_windows, POOLING)
    assert features.hidden.shape == (len(IMAGES), 0)
    torch.testing.assert_close(features.final, 3 * PIXELS.mean((2, 3)))
    assert features.compute_embeddings(training_count=8).shape == (len(IMAGES), 3)


@pytest.mark.parametrize("token_count", [2, 3, 5])
def test_extract_backbone_features_skips_sequence_first_layer(token_count):
    pool_to_tokens = ("adaptive_avg_pool2d.default", [token_count, 1])
    to_sequence_first = ("permute.default", [2, 0, 3, 1])
    features = extract_sequential_features(pool_to_tokens, to_sequence_first, LINEAR, ("mean.dim", [0, 2]), LINEAR)
    assert features.hidden.shape == (len(IMAGES), 0)


def test_compute_embeddings_ignores_held_out_images_and_invalid_values():
    values = PIXELS.flatten(1)
    altered = torch.cat([values[:8], torch.full((3, 48), torch.nan)])
    constant = functional.pad(values, (0, 100))

    expected = BackboneFeatures(values, constant).compute_embeddings(training_count=8)
    actual = BackboneFeatures(altered, constant).compute_embeddings(training_count=8)

    assert torch.equal(actual[:8], expected[:8])
    assert actual.isfinite().all()
