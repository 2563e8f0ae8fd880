"""Conversion of ONNX graphs to torch. onnx2torch supports opsets up to 17, so newer nodes are rewritten first."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx2torch
import torch
from onnx import NodeProto, helper, numpy_helper, version_converter
from onnx2torch.node_converters.matmul import OnnxMatMul
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.node_converters.reshape import OnnxReshape
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node
from torch import fx, nn

_MIN_OPSET = 13
_MAX_OPSET = 17


def convert_to_torch(model: onnx.ModelProto, output_names: Sequence[str]) -> nn.Module:
    """Convert `model`, whose constants are folded, to a trainable module that returns `output_names`.

    Later opsets mostly add data types, and `_NodeRewriter` reverts their other changes.
    """
    for output in [output for output in model.graph.output if output.name not in output_names]:
        model.graph.output.remove(output)
    if _get_default_opset(model).version < _MIN_OPSET:
        model = version_converter.convert_version(model, _MIN_OPSET)
    model = onnx.shape_inference.infer_shapes(model)
    rewriter = _NodeRewriter(model.graph)
    for node in model.graph.node:
        rewriter.rewrite_node(node)
    _get_default_opset(model).version = _MAX_OPSET
    with torch.random.fork_rng(devices=[]):  # layers are initialized randomly before their weights are loaded
        converted: fx.GraphModule = onnx2torch.convert(model)
    _make_graph_trainable(converted)
    return converted


def _make_graph_trainable(converted: fx.GraphModule) -> None:
    """Turn MatMul constants into parameters, and Reshape's shape tensors, which cannot be traced, into literals."""
    for node in converted.graph.find_nodes(op="call_module"):
        layer = converted.get_submodule(node.target)
        operand = node.args[-1]
        if getattr(operand, "op", None) != "get_attr":
            continue
        parent_name, _, name = operand.target.rpartition(".")
        constant = getattr(converted.get_submodule(parent_name), name)
        if isinstance(layer, OnnxMatMul) and constant.is_floating_point():
            setattr(converted.get_submodule(parent_name), name, nn.Parameter(constant))
        elif isinstance(layer, OnnxReshape) and constant.all():
            with converted.graph.inserting_before(node):
                reshape = converted.graph.call_function(torch.reshape, (node.args[0], constant.tolist()))
            node.replace_all_uses_with(reshape)
    converted.graph.eliminate_dead_code()
    converted.recompile()


def _get_default_opset(model: onnx.ModelProto) -> onnx.OperatorSetIdProto:
    default_opset: onnx.OperatorSetIdProto = next(opset for opset in model.opset_import if not opset.domain)
    return default_opset


class _NodeRewriter:
    """A rewriter of nodes into the equivalent forms that onnx2torch supports."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {initializer.name: initializer for initializer in graph.initializer}
        # A dynamic dimension has the value 0.
        self._shapes = {
            value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info, *graph.output)
        }

    def rewrite_node(self, node: NodeProto) -> None:
        if node.op_type == "Reshape":
            self._make_reshape_dynamic(node)
        elif node.op_type in ("Conv", "MaxPool", "AveragePool"):
            self._make_padding_explicit(node)
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _pop_attribute(node, "noop_with_empty_axes")
            if len(node.input) == 2 and (axes := node.input.pop()):
                _set_attribute(node, "axes", numpy_helper.to_array(self._constants[axes]).tolist())

    def _make_reshape_dynamic(self, node: NodeProto) -> None:
        """Set the first dimension of the constant reshape `node` to -1, which is a no-op at the declared batch size."""
        _pop_attribute(node, "allowzero")  # it affects only empty tensors
        shape = self._shapes.get(node.output[0], [])
        if shape and min(shape[1:], default=shape[0]) > 0:
            node.input[1] = f"{node.output[0]}/free_shape"
            self._graph.initializer.append(numpy_helper.from_array(np.array([-1, *shape[1:]], np.int64), node.input[1]))

    def _make_padding_explicit(self, node: NodeProto) -> None:
        mode = _pop_attribute(node, "auto_pad")
        if mode not in (b"SAME_UPPER", b"SAME_LOWER"):
            return
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        kernel = attributes.get("kernel_shape") or self._constants[node.input[1]].dims[2:]
        strides = attributes.get("strides", [1] * len(kernel))
        dilations = attributes.get("dilations", [1] * len(kernel))
        total_padding = [
            max(0, (math.ceil(length / stride) - 1) * stride + (kernel_size - 1) * dilation + 1 - length)
            for length, kernel_size, stride, dilation in zip(
                self._shapes[node.input[0]][2:], kernel, strides, dilations, strict=True
            )
        ]
        smaller = [total // 2 for total in total_padding]
        larger = [total - total // 2 for total in total_padding]
        _set_attribute(node, "pads", smaller + larger if mode == b"SAME_UPPER" else larger + smaller)


def _pop_attribute(node: NodeProto, name: str) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            node.attribute.remove(attribute)
            return helper.get_attribute_value(attribute)
    return None


def _set_attribute(node: NodeProto, name: str, value: Sequence[int]) -> None:
    _pop_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))


def _convert_activation(node: Any, _: object) -> Any:
    module = nn.GELU(node.attributes.get("approximate", "none")) if node.operation_type == "Gelu" else nn.Mish()
    return OperationConverterResult(module, onnx_mapping_from_node(node))


for _operator in ("Gelu", "Mish"):
    add_converter(_operator, _MAX_OPSET)(_convert_activation)
