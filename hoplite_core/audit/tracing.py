"""Tracing a network to a graph of ATen operators, which can be stored and trained without the network's code."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind

from hoplite_core.audit.loaded_model import NormalizedModel, wrap_model_errors
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape
from hoplite_core.models.execution import freeze_model
from hoplite_core.models.traced import INPUT_NAME, PYTHON_OPERATORS, GraphNode, TracedGraph

# These do not change the prediction when they follow the logits, and consumers apply their own softmax.
_IDENTITY_OPERATORS = {"flatten", "reshape", "view", "to", "clone", "alias", "contiguous"}
_SOFTMAX_OPERATORS = {"softmax", "log_softmax", "_softmax", "_log_softmax"}
# Weights are stored channels-last for speed, and `view` can fail on the resulting activations.
_OPERATOR_REPLACEMENTS = {"view.default": "reshape.default", "_unsafe_view.default": "reshape.default"}
# Assertions are dropped. Some check dtypes, which mixed precision changes.
_ASSERTION_PREFIXES = ("_assert", "sym_constrain")

type _References = Mapping[str, dict[str, str]]  # the serialized form of each placeholder, by node name


class _TensorTable:
    """The tensors of a traced graph, by generated name. Tied weights share one entry."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._name_by_storage: dict[object, str] = {}

    def add_tensor(self, tensor: Tensor) -> str:
        storage_key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        name = self._name_by_storage.setdefault(storage_key, f"t{len(self._name_by_storage)}")
        self.tensors[name] = tensor.cpu()
        return name


def trace_model(
    model: NormalizedModel, shape: ImageShape, title: str, state_dict: Mapping[str, Tensor]
) -> DefendedClassifier:
    """Trace `model`, including its normalization, and return an equivalent classifier on the CPU.

    Args:
        model: The model to trace.
        shape: The shape of one input image.
        title: The model's name in messages and reports.
        state_dict: The user's state dict, which shares its tensors with `model`. Its keys are recorded, so that
            fine-tuned weights can be exported under them. It may be empty.

    Raises:
        HopliteError: The model has data-dependent control flow, non-ATen operators or no trainable parameters.
    """
    hint = "torch.export must be able to trace it at any batch size: control flow must not depend on pixel values."
    with wrap_model_errors(f"{title} cannot be traced", hint), freeze_model(model):
        example = torch.full((2, *shape), 0.5, device=model.device)
        program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))

    table = _TensorTable()
    references, parameter_names = _resolve_placeholders(program, table)
    logits_node = _find_logits_node(program.graph)
    nodes = _serialize_nodes(program.graph, logits_node, references, title)
    if not parameter_names:
        raise HopliteError(f"{title} has no trainable parameters. Pass the model as it was before quantization.")
    original_keys = {key: table.add_tensor(tensor) for key, tensor in state_dict.items()}
    if original_keys and not set(parameter_names) <= set(original_keys.values()):
        raise HopliteError(
            f"The state dict of {title} omits some parameters, so they could not be exported after training."
        )
    graph = TracedGraph(
        title=title,
        shape=shape,
        class_count=int(logits_node.meta["val"].shape[1]),
        nodes=nodes,
        parameter_names=parameter_names,
        original_keys=original_keys,
    )
    return DefendedClassifier(graph, table.tensors)


def _resolve_placeholders(program: torch.export.ExportedProgram, table: _TensorTable) -> tuple[_References, list[str]]:
    """Add the tensors that `program` uses to `table`.

    Returns:
        The reference for each used tensor and for the input, by placeholder name, and the trainable tensors' names.
    """
    program_tensors = program.state_dict | program.constants
    references = {}
    parameter_names = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            references[node.name] = {"result": INPUT_NAME}
        elif node.users:
            name = table.add_tensor(program_tensors[str(spec.target)])
            references[node.name] = {"tensor": name}
            if spec.kind == InputKind.PARAMETER and table.tensors[name].is_floating_point():
                parameter_names.append(name)
    return references, list(dict.fromkeys(parameter_names))


def _find_logits_node(graph: fx.Graph) -> fx.Node:
    """Return the last node of `graph` before any trailing softmax and identity operators."""
    node = graph.output_node().all_input_nodes[-1]
    while (operator := str(getattr(node.target, "__name__", "")).partition(".")[0]) in (
        _IDENTITY_OPERATORS | _SOFTMAX_OPERATORS
    ):
        input_node: Any = node.args[0]
        input_value = input_node.meta["val"]
        output_value = node.meta["val"]
        if input_value.shape[1:] != output_value.shape[1:] or input_value.dtype != output_value.dtype:
            break
        if operator in _SOFTMAX_OPERATORS and node.args[1] not in (1, -1):
            break
        node = input_node
    return node


def _serialize_nodes(graph: fx.Graph, last_node: fx.Node, references: _References, title: str) -> list[GraphNode]:
    nodes = []
    for node in graph.nodes:
        if node.op != "placeholder":
            operator = _get_operator_name(node, title)
            if not operator.startswith(_ASSERTION_PREFIXES):
                arguments = _serialize_argument(node.args, references)
                keywords = {key: _serialize_argument(value, references) for key, value in node.kwargs.items()}
                nodes.append(GraphNode(node.name, _OPERATOR_REPLACEMENTS.get(operator, operator), arguments, keywords))
        if node is last_node:
            break
    return nodes


def _get_operator_name(node: fx.Node, title: str) -> str:
    name = str(getattr(node.target, "__name__", node.target))
    if getattr(node.target, "namespace", None) == "aten" or PYTHON_OPERATORS.get(name) is node.target:
        return name
    raise HopliteError(
        f"{title} cannot be traced: {name} is not an ATen operator. "
        "Remove custom operators, torch.cond, autocast and no_grad from its forward pass."
    )


def _serialize_argument(argument: Any, references: _References) -> Any:
    match argument:
        case fx.Node():
            return references.get(argument.name, {"result": argument.name})
        case list() | tuple():
            return [_serialize_argument(element, references) for element in argument]
        case torch.device():
            return {"device": "of the images"}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"constant": str(argument).removeprefix("torch.")}
    return argument
