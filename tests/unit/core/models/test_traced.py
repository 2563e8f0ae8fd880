"""The interpreter's choice of operators, and the graph's support for CUDA graphs."""

from dataclasses import replace

import pytest
import torch

from hoplite_core.models.traced import GraphNode
from tests.support.defences import IMAGES
from tests.support.traced import make_traced_classifier


@pytest.fixture(scope="module")
def model():
    return make_traced_classifier()


def test_traced_module_exports_only_stored_operators(model):
    program = torch.export.export(model.network, (IMAGES[:2].clone().requires_grad_(),))
    exported = [node.target.__name__ for node in program.graph.nodes if node.op == "call_function"]
    assert [name for name in exported if not name.startswith("_assert")] == [
        node.function for node in model.architecture.nodes
    ]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("layer_norm.default", True),
        ("getitem", True),
        ("item.default", False),
        ("nonzero.default", False),
        ("index_put_.default", False),
    ],
)
def test_supports_cuda_graphs_depends_on_operators(model, function, expected):
    graph = model.architecture
    assert replace(graph, nodes=[GraphNode("extra", function, [], {}), *graph.nodes]).supports_cuda_graphs is expected
