"""Importing the pretrained model of `hoplite add --from`.

Everything that would make a later training run or a consumer fail is checked here, while the user can still fix it.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hoplite_core.audit.class_mapping import ClassMapping, covers_classes, match_classes
from hoplite_core.audit.context import AuditContext, InputFormat, check_model, open_audit_context, resolve_input_format
from hoplite_core.audit.diagnosis import MAX_SAMPLE_SIZE
from hoplite_core.audit.inputs import decode_to_disk
from hoplite_core.audit.loaded_model import LoadedModel, are_logits_close, wrap_model_errors
from hoplite_core.audit.loaders.graphs import GraphAdapter
from hoplite_core.audit.loaders.onnx_model import create_reference_session
from hoplite_core.audit.loaders.torch_export import is_exported_program
from hoplite_core.audit.options import AuditOptions
from hoplite_core.audit.preprocessing import ResizeSpec
from hoplite_core.audit.tracing import trace_model
from hoplite_core.audit.warning_collector import logger
from hoplite_core.datasets.ingest import measure_pixel_ranges
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.datasets.source_files import Sample
from hoplite_core.datasets.sources import SourceIndex, open_sources
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.export import export_classifier
from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.delivery.formats.package import MAX_PACKAGE_BYTES
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape
from hoplite_core.models.pretrained import HubOrigin, PretrainedModelInfo
from hoplite_core.models.traced import TracedGraph

_MAX_BATCH_VALUES = 2**23  # for the sanity checks
_BACKBONE_SAMPLE_SIZE = 64
_REFERENCE_IMAGE_COUNT = 5


class ImportedModel(NamedTuple):
    """A traced model, ready to be stored in the workspace."""

    info: PretrainedModelInfo
    weights: bytes  # safetensors, with the traced graph as metadata
    preprocessing: str  # a description for the user
    warnings: list[str]


def import_model(model: str, sources: Sequence[str], options: AuditOptions, *, new_head: bool = False) -> ImportedModel:
    """Check `model` on the non-test images of `sources`, and trace it so that it runs without its code.

    Nothing is written. A new head is not fitted here either, because the images have no splits yet.

    Raises:
        HopliteError: The model fails a sanity check, or cannot be traced, trained or exported to ONNX.
    """
    if new_head and options.classes:
        raise UsageError("--classes names the outputs that --new-head would replace. Pass only one of them.")
    if is_exported_program(Path(model).expanduser()):
        logger.warning(f"Loading {model} can execute code, like any torch.export file. It is loaded only this once.")
    with open_audit_context(model, options) as context, open_sources(sources, Path.cwd()) as source:
        _check_model_trainable(context)
        logger.info("Checking the model...")
        samples = [sample for sample in source.samples if sample.split != "test"]
        input_format = resolve_input_format(context, samples)
        resize_and_crop = _get_portable_transform(input_format.resize_spec)
        mapping = None if new_head else _match_existing_head(context, source, input_format.output_count)
        # A replaced head with one output per class indicates that the backbone was trained on this source, too.
        matches_source = mapping is not None or input_format.output_count == len(source.classes)
        may_overlap_test = matches_source and len(samples) == len(source.samples)
        if may_overlap_test:
            context.collector.warn(
                "The source has no test split, so one will be sampled from it. If the model was trained on these "
                "images, its accuracy before and after fine-tuning will be overestimated. Put held-out images in test/."
            )
        reference_images = _check_on_samples(context, source, samples, input_format, mapping)[:_REFERENCE_IMAGE_COUNT]
        with torch.no_grad():
            reference_logits = context.model(reference_images).cpu()

    logger.info("Tracing the model...")
    title = " ".join(Path(name).name for name in (model, options.weights) if name)
    shape = ImageShape(input_format.channel_count, *input_format.resize_spec.size)
    weights = serialize_classifier(trace_model(context.model, shape, title, _get_original_state_dict(context)))
    _verify_traced_model(
        deserialize_classifier(weights), reference_images.cpu(), reference_logits, needs_head=mapping is None
    )

    normalization = context.model.normalization
    info = PretrainedModelInfo(
        model_name=title,
        shape=shape,
        resize_and_crop=resize_and_crop,
        mean=normalization.mean,
        std=normalization.std,
        classes=mapping.names if mapping else None,
        output_indices=mapping.output_indices if mapping else {},
        may_overlap_test=may_overlap_test,
        channel_order=normalization.channel_order,
        origin=_get_hub_origin(context.loaded_model),
    )
    preprocessing = f"{input_format.resize_spec.description}; {normalization}"
    return ImportedModel(info, weights, preprocessing, context.collector.warnings)


def _check_model_trainable(context: AuditContext) -> None:
    if context.loaded_model.release_title:
        raise UsageError(
            f"--from names {context.loaded_model.release_title}, whose weights could leak its training images to "
            "another hoplite's consumers. `hoplite run` warm-starts from it under its own name."
        )
    if context.model.dtype != torch.float32:
        raise HopliteError(
            f"The model's weights are {context.model.dtype}. Convert the weights to float32 for training."
        )


def _get_hub_origin(loaded_model: LoadedModel) -> HubOrigin | None:
    config = getattr(loaded_model.network, "pretrained_cfg", {})
    # timm also sets `hf_hub_id` on a model with the user's weights, whose preprocessing is not known for certain.
    if not (loaded_model.has_known_preprocessing and config.get("hf_hub_id")):
        return None
    repository, _, revision = config["hf_hub_id"].partition("@")
    return HubOrigin(repository, revision or None, config.get("license"))


def _get_portable_transform(resize_spec: ResizeSpec) -> ResizeAndCrop | None:
    if resize_spec.transform is None or isinstance(resize_spec.transform, ResizeAndCrop):
        return resize_spec.transform
    raise UsageError(
        f"The model uses {resize_spec.description}, but consumers support only a resize and a center crop. "
        "Override it with --resize and --crop."
    )


def _match_existing_head(context: AuditContext, source: SourceIndex, output_count: int) -> ClassMapping | None:
    """Map the classes of `source` to the model's outputs, or return None if the model needs a new head.

    Unlike in an audit, classes named 0 and 1 are not taken to be the first two of 1,000 outputs.
    """
    explicit_names = context.options.classes
    candidate_names = context.loaded_model.candidate_class_names
    classes = source.classes
    if not (explicit_names or len(classes) == output_count or covers_classes(classes, candidate_names, output_count)):
        return None
    mapping = match_classes(source, classes, output_count, explicit_names, candidate_names)
    used_indices = {mapping.output_indices[name] for name in classes}
    unused_names = [name for index, name in enumerate(mapping.names) if index not in used_indices]
    if unused_names:
        context.collector.warn(
            f"The source has no images of {format_truncated_list(unused_names, max_count=3)}. The model keeps those "
            "outputs, but fine-tuning will suppress them, and no evaluation covers them."
        )
    return mapping


def _check_on_samples(
    context: AuditContext,
    source: SourceIndex,
    samples: Sequence[Sample],
    input_format: InputFormat,
    mapping: ClassMapping | None,
) -> Tensor:
    """Run the sanity checks on a random subset of `samples`, and return the first batch of its images."""
    sample_size = min(len(samples), MAX_SAMPLE_SIZE if mapping else _BACKBONE_SAMPLE_SIZE)
    indices = sorted(np.random.default_rng(0).choice(len(samples), sample_size, replace=False).tolist())
    with TemporaryFile() as image_file:
        images, used_samples = decode_to_disk(
            [samples[index] for index in indices],
            image_file,
            resize_spec=input_format.resize_spec,
            channel_count=input_format.channel_count,
            pixel_ranges=measure_pixel_ranges(source.samples),
            collector=context.collector,
        )
        return check_model(
            context,
            images,
            labels=np.array([mapping.output_indices[sample.label] if mapping else 0 for sample in used_samples]),
            class_names=mapping.names if mapping else None,
            sequence_ids=[sample.sequence_id for sample in used_samples],
            max_batch_values=_MAX_BATCH_VALUES,
            for_release=True,
        ).images


def _get_original_state_dict(context: AuditContext) -> dict[str, Tensor]:
    """Return the model's state dict under the keys of the user's own class, or an empty dict for an ONNX model."""
    if context.loaded_model.reference_forward:
        context.collector.warn(
            "An ONNX file does not record the layers of its original class, so runs produce model.onnx but no state "
            "dict. For a state dict, pass the model as module:callable or as a torch.export file."
        )
        return {}
    network = context.loaded_model.network
    module = network.graph if isinstance(network, GraphAdapter) else network
    state_dict: dict[str, Tensor] = module.state_dict() if isinstance(module, torch.nn.Module) else {}
    non_tensor_keys = [key for key, value in state_dict.items() if not isinstance(value, Tensor)]
    if non_tensor_keys:
        raise HopliteError(
            f"The model's state dict has values that are not tensors: {format_truncated_list(non_tensor_keys)}. "
            "Remove them."
        )
    return state_dict


def _verify_traced_model(
    model: DefendedClassifier, images: Tensor, reference_logits: Tensor, *, needs_head: bool
) -> None:
    """Check that `model` is differentiable, and that it reproduces `reference_logits` in torch and in ONNX Runtime."""
    graph = model.architecture
    assert isinstance(graph, TracedGraph)
    if needs_head and not graph.head_tensor_names:
        raise HopliteError(
            f"{graph} has {graph.class_count:,} outputs, which are not the source's classes, and does not end in a "
            "linear layer that could be replaced. Name its outputs with --classes, or add a linear head to it."
        )
    with wrap_model_errors(f"{graph} cannot be trained", "Every operation must be differentiable at any batch size."):
        logits = torch.cat([model(batch) for batch in images.requires_grad_().split([1, len(images) - 1])])
        torch.autograd.grad(logits.square().sum(), images)
    logits = logits.detach()
    # Tracing removes a final softmax or log-softmax.
    outputs = (logits, logits.softmax(1), logits.log_softmax(1))
    if not any(are_logits_close(output, reference_logits) for output in outputs):
        raise HopliteError(f"The logits of {graph} change after tracing. Remove its stochastic operations.")

    logger.info("Checking the ONNX export...")
    with wrap_model_errors(f"{graph} cannot be exported to ONNX", "It must use only operators that ONNX supports."):
        onnx_model = export_classifier(model).onnx
        if len(onnx_model) > MAX_PACKAGE_BYTES:
            raise HopliteError(
                f"{graph} is {len(onnx_model) >> 20} MiB as ONNX, but a package is limited to "
                f"{MAX_PACKAGE_BYTES >> 20} MiB. Use a smaller model."
            )
        (onnx_logits,) = create_reference_session(onnx_model).run(None, {"images": images.detach().numpy()})
    if not are_logits_close(torch.from_numpy(onnx_logits), logits):
        raise HopliteError(f"The logits of {graph} change after export to ONNX, so it cannot be released.")
