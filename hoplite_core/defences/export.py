"""Export of a classifier to ONNX and to a `torch.export` program."""

import copy
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.smoothing import GaussianNoise
from hoplite_core.defences.statistical import MahalanobisDetector

_NOISE_INPUT = "parts.smoothing.noise"  # frozen: an input of every smoothed model.onnx


class ExportedModel(NamedTuple):
    """A classifier in two serialized forms. Both take float32 NCHW images in [0, 1], in batches of any size."""

    program: bytes  # for `torch.export.load`, so that third parties can attack it. It has no detectors
    onnx: bytes  # for consumers


def export_classifier(model: DefendedClassifier) -> ExportedModel:
    """Export `model`, which must be on the CPU, without its training penalties or any file path of the provider."""
    program = _export_program(_copy_with_components(model, model.preprocessors))
    program_file = io.BytesIO()
    torch.export.save(program, program_file)

    output_names = ["logits"]
    mahalanobis_detectors = model.get_components(MahalanobisDetector)
    if model.detectors:
        with_detectors = _copy_with_components(model, [*model.preprocessors, *model.detectors])
        program = _export_program(_DetectorOutputs(with_detectors))
        output_names += ["suspicion", "suspicious", *("embedding" for _ in mahalanobis_detectors)]
    onnx_model = _convert_to_onnx(program, output_names)
    for detector in mahalanobis_detectors:
        onnx_model.metadata_props.add(key="reference_images", value=str(int(detector.reference_count)))
    if model.get_components(GaussianNoise):
        _expose_noise_input(onnx_model.graph)
    return ExportedModel(program_file.getvalue(), onnx_model.SerializeToString())


class _DetectorOutputs(nn.Module):
    """A wrapper that returns the logits, the suspicion, the flag and any embedding for the batch test."""

    def __init__(self, model: DefendedClassifier) -> None:
        super().__init__()
        self.model = model
        self.architecture = model.architecture

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        inputs = self.model.build_detector_input(images)
        logits, suspicion = self.model.apply_detectors(inputs)
        mahalanobis_detectors = self.model.get_components(MahalanobisDetector)
        embeddings = [detector.embed_features(inputs.features) for detector in mahalanobis_detectors]
        return logits, suspicion, suspicion > 0, *embeddings


def _copy_with_components(model: DefendedClassifier, components: Sequence[nn.Module]) -> DefendedClassifier:
    keys = [key for key, component in model.components.items() if component in components]
    model_copy = copy.deepcopy(model)
    model_copy.components = nn.ModuleDict({key: model_copy.components[key] for key in keys})
    # `torch.export.save` does not recognize a channels-last weight as a complete tensor.
    return model_copy.to(memory_format=torch.contiguous_format)


def _export_program(model: DefendedClassifier | _DetectorOutputs) -> torch.export.ExportedProgram:
    example_batch = torch.zeros(2, *model.architecture.shape)
    program = torch.export.export(model.eval(), (example_batch,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains the provider's file paths
    return program


def _convert_to_onnx(program: torch.export.ExportedProgram, output_names: Sequence[str]) -> onnx.ModelProto:
    translations: dict[Any, Any] = {torch.ops.aten.logsumexp.default: _translate_logsumexp}
    converted = torch.onnx.export(
        program, input_names=["images"], output_names=output_names, custom_translation_table=translations, verbose=False
    )
    assert converted is not None
    onnx_model = converted.model_proto
    graph = onnx_model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del proto.metadata_props[:]
    return onnx_model


def _translate_logsumexp(values: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    """Build logsumexp from vectorized operators. ONNX Runtime's `ReduceLogSumExp` is six times slower."""
    from onnxscript import opset18 as op

    axes: Any = op.Constant(value_ints=list(dim))
    maximum = op.ReduceMax(values, axes)
    result = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(values, maximum)), axes)), maximum)
    return result if keepdim else op.Squeeze(result, axes)


def _expose_noise_input(graph: onnx.GraphProto) -> None:
    """Make the noise initializer of `graph` an optional input, which consumers override with newly sampled noise."""
    (noise,) = (tensor for tensor in graph.initializer if tensor.name.endswith(".noise"))
    for node in graph.node:
        node.input[:] = [_NOISE_INPUT if name == noise.name else name for name in node.input]
    for value_info in graph.value_info:
        if value_info.name == noise.name:
            value_info.name = _NOISE_INPUT
    noise.name = _NOISE_INPUT
    graph.input.append(onnx.helper.make_tensor_value_info(noise.name, noise.data_type, noise.dims))
