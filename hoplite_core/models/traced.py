"""A user's network as a graph of ATen operators, which runs without the user's code and is stored without pickle."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape
from hoplite_core.models.cpu_convolution import conv2d

# Besides ATen operators, a graph indexes tuples and does arithmetic on the batch size.
PYTHON_OPERATORS: Mapping[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg", "eq", "ge", "le")
}
INPUT_NAME = "images"

_CPU_OPERATORS = {"conv2d.default": conv2d}
_UNCAPTURABLE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
# These have no such tag. They copy from or to the host, or call an operator that synchronizes.
_UNCAPTURABLE_PREFIXES = (
    "index_put",
    "inverse.",
    "is_nonzero.",
    "linalg_cholesky.",
    "linalg_eig",
    "linalg_inv.",
    "linalg_solve.",
    "linalg_svd",
    "masked_scatter",
    "repeat_interleave.self_Tensor",
    "svd.",
    "tensor.",
    "where.default",
)


class GraphNode(NamedTuple):
    """One operator call.

    Its arguments are JSON, in which an object is a reference: `{"result": NODE}`, `{"tensor": NAME}`,
    `{"constant": ATTRIBUTE_OF_TORCH}` or `{"device": ...}`.
    """

    name: str
    function: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class TracedGraph:
    """The structure of a traced network, without its tensors.

    Attributes:
        title: The name of the network in reports and messages.
        shape: The shape of one input image.
        class_count: The number of logits.
        nodes: The operator calls, in order. The last one returns the logits.
        parameter_names: The tensors that are trainable.
        original_keys: For each key of the original module's state dict, the name of its tensor here.
    """

    title: str
    shape: ImageShape
    class_count: int
    nodes: Sequence[GraphNode] = field(repr=False)
    parameter_names: Sequence[str] = field(repr=False)
    original_keys: Mapping[str, str] = field(repr=False)

    def __str__(self) -> str:
        return self.title

    @property
    def head_tensor_names(self) -> list[str]:
        """The names of the last layer's weight and optional bias. Empty if that layer is not linear."""
        last_node = self.nodes[-1]
        names = [argument.get("tensor", "") for argument in last_node.arguments[1:] if isinstance(argument, dict)]
        return names if last_node.function == "linear.default" and all(names) else []

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether no operator synchronizes with the device, has a data-dependent shape or copies from the host."""
        return not any(
            node.function.startswith(_UNCAPTURABLE_PREFIXES)
            or _UNCAPTURABLE_TAGS.intersection(getattr(_get_operator(node.function), "tags", ()))
            for node in self.nodes
        )


class TracedModule(nn.Module):
    """An interpreter for a `TracedGraph`. A call keeps no state on the module, so threads may share one."""

    def __init__(self, graph: TracedGraph, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            if name in graph.parameter_names:
                memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
                self.register_parameter(name, nn.Parameter(tensor.detach().clone(memory_format=memory_format)))
            else:
                self.register_buffer(name, tensor.detach().clone())
        self._nodes = graph.nodes
        self._freed_after = _find_last_uses(graph.nodes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self._run_nodes(images, self._nodes)[self._nodes[-1].name]
        return logits

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the input of the last layer."""
        *body, head = self._nodes
        features: Tensor = self._run_nodes(images, body)[head.arguments[0]["result"]]
        return features

    def _run_nodes(self, images: Tensor, nodes: Sequence[GraphNode]) -> dict[str, Any]:
        results: dict[str, Any] = {INPUT_NAME: images}
        replacements = _CPU_OPERATORS if images.is_cpu and not torch.compiler.is_exporting() else {}
        for node in nodes:
            function = replacements.get(node.function) or _get_operator(node.function)
            args = self._resolve_argument(node.arguments, results, images.device)
            kwargs = {key: self._resolve_argument(arg, results, images.device) for key, arg in node.keywords.items()}
            results[node.name] = function(*args, **kwargs)
            for name in self._freed_after[node.name]:
                del results[name]
        return results

    def _resolve_argument(self, argument: Any, results: Mapping[str, Any], device: torch.device) -> Any:
        match argument:
            case list():
                return [self._resolve_argument(element, results, device) for element in argument]
            case {"result": name}:
                return results[name]
            case {"tensor": name}:
                return getattr(self, name)
            case {"constant": name}:
                return getattr(torch, name)
            case {"device": _}:
                return device
        return argument


def _find_last_uses(nodes: Sequence[GraphNode]) -> dict[str, list[str]]:
    """Map the name of each node in `nodes` to the intermediate results of which that node is the last reader."""
    last_readers = {
        name: node.name for node in nodes for name in _list_result_names([*node.arguments, *node.keywords.values()])
    }
    last_uses: dict[str, list[str]] = {node.name: [] for node in nodes}
    for name, reader in last_readers.items():
        last_uses[reader].append(name)
    return last_uses


def _list_result_names(argument: Any) -> list[str]:
    if isinstance(argument, list):
        return [name for element in argument for name in _list_result_names(element)]
    return [argument["result"]] if isinstance(argument, dict) and "result" in argument else []


@cache
def _get_operator(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    try:
        return getattr(getattr(torch.ops.aten, packet), overload) if overload else PYTHON_OPERATORS[name]
    except AttributeError, KeyError:
        raise HopliteError(
            f"The model uses the operator {name}, which torch {torch.__version__} does not have. Upgrade torch."
        ) from None
