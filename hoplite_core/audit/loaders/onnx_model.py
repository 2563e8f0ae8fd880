"""The loader for ONNX models. They are converted to torch for gradients, with ONNX Runtime as the reference."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from hoplite_core.audit.loaded_model import LoadedModel, extract_logits, wrap_model_errors
from hoplite_core.audit.loaders.graphs import GraphAdapter, InputSignature, wrap_graph
from hoplite_core.audit.loaders.onnx_conversion import convert_to_torch
from hoplite_core.audit.metadata.documents import MetadataDocument
from hoplite_core.delivery.inference.session import SessionConfig, create_onnx_session
from hoplite_core.errors import HopliteError
from hoplite_core.models.execution import get_default_device


def load_onnx_model(source: Path | bytes, name: str) -> LoadedModel:
    """Convert the ONNX file or serialized model `source` to torch. `name` identifies it in messages.

    Raises:
        HopliteError: The model is invalid, has several inputs, or uses an operator that cannot be converted.
    """
    hint = "Export it again, and keep any external data file in the same directory."
    with wrap_model_errors(f"Cannot load {name} as ONNX", hint):
        model = onnx.load(source) if isinstance(source, Path) else onnx.load_from_string(source)
        _remove_initializer_inputs(model)
        session, folded = _fold_constants(model)
    if len(folded.graph.input) != 1:
        raise HopliteError(
            f"{name} has {len(folded.graph.input)} inputs. Export the model with the images as its only input."
        )
    signature = _parse_input_signature(folded.graph.input[0])

    output_names = [output.name for output in folded.graph.output]
    if "logits" in output_names:
        output_names = ["logits"]
    hint = "Pass the model as a torch.export file or as module:callable instead."
    with wrap_model_errors(f"Cannot convert {name} to torch", hint):
        converted = convert_to_torch(folded, output_names)

    def run_session(inputs: Tensor) -> list[Tensor]:
        outputs = session.run(output_names, {session.get_inputs()[0].name: inputs.cpu().numpy()})
        return [torch.from_numpy(output) for output in outputs if isinstance(output, np.ndarray)]

    device = get_default_device()
    reference = GraphAdapter(run_session, signature, signature.batch_size)
    return replace(
        wrap_graph(converted.eval().to(device), signature, device),
        reference_forward=lambda inputs: extract_logits(reference(inputs))[0],
        documents=[MetadataDocument.parse(f"the metadata of {name}", _get_metadata(model))],
    )


def create_reference_session(model: bytes, optimized_model_path: str = "") -> Any:
    """Create a CPU session for `model`, whose outputs are the reference to compare torch's with.

    The session has one thread, because idle threads would busy-wait while torch runs.
    """
    return create_onnx_session(
        model, SessionConfig("cpu", 1), standard_operators_only=True, optimized_model_path=optimized_model_path
    )


def _parse_input_signature(graph_input: onnx.ValueInfoProto) -> InputSignature:
    tensor_type = graph_input.type.tensor_type
    shape = tuple(dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor_type.shape.dim)
    dtype = torch.from_numpy(np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))).dtype
    return InputSignature(shape, dtype)


def _get_metadata(model: onnx.ModelProto) -> dict[str, str]:
    inputs = model.graph.input
    metadata = {entry.key: entry.value for proto in (model.graph, *inputs, model) for entry in proto.metadata_props}
    descriptions = [model.doc_string, *(f"{value.name} {value.doc_string}" for value in inputs)]
    return {"input_description": " ".join(descriptions)} | metadata


def _remove_initializer_inputs(model: onnx.ModelProto) -> None:
    """Remove the initializers from the graph inputs of `model`, where they prevent constant folding in old files."""
    initializer_names = {initializer.name for initializer in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in initializer_names]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_1_22)


def _fold_constants(model: onnx.ModelProto) -> tuple[Any, onnx.ModelProto]:
    """Return a session for `model` and its constant-folded graph. onnx2torch requires weights to be initializers."""
    with TemporaryDirectory(prefix="hoplite-") as directory:
        path = str(Path(directory) / "folded.onnx")
        return create_reference_session(model.SerializeToString(), path), onnx.load(path)
