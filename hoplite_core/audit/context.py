"""Loading and checking a model, the steps that an audit and an import share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from hoplite_core.audit import checks
from hoplite_core.audit.declared_preprocessing import apply_metadata
from hoplite_core.audit.diagnosis import DiagnosticSample, ExplicitSettings, diagnose_preprocessing
from hoplite_core.audit.examples import check_output_directory
from hoplite_core.audit.inputs import infer_image_shape
from hoplite_core.audit.loaded_model import LoadedModel, NormalizedModel
from hoplite_core.audit.loaders import load_model
from hoplite_core.audit.options import AuditOptions
from hoplite_core.audit.preprocessing import NO_RESIZE_DESCRIPTION, Normalization, ResizeSpec, resolve_resize_spec
from hoplite_core.audit.warning_collector import WarningCollector
from hoplite_core.datasets.source_files import Sample
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.evaluation.evaluator import ImageArray
from hoplite_core.images.types import ImageShape, ImageSize
from hoplite_core.models.execution import disable_tf32, freeze_model
from hoplite_core.threats import Threat

ModelSource = nn.Module | str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class AuditContext:
    """A loaded model with its resolved options."""

    title: str
    loaded_model: LoadedModel
    model: NormalizedModel
    threats: Sequence[Threat]
    options: AuditOptions
    collector: WarningCollector
    default_normalization: Normalization  # the one that would apply without the model's metadata

    @property
    def explicit_settings(self) -> ExplicitSettings:
        """The preprocessing that the user specified, or that is known for certain."""
        is_known = self.loaded_model.has_known_preprocessing
        names = [field.name for field in fields(Normalization)]
        return ExplicitSettings(
            has_class_order=bool(self.options.classes or self.loaded_model.class_names),
            normalization_fields=[name for name in names if is_known or getattr(self.options, name) is not None],
        )

    @property
    def attacked_model(self) -> nn.Module:
        """The model to evaluate. A release is not wrapped, so that the evaluator finds its adaptive attacks."""
        network = self.loaded_model.network
        is_identity = self.model.normalization == Normalization()
        return network if isinstance(network, DefendedClassifier) and is_identity else self.model


class InputFormat(NamedTuple):
    """The image format that a model accepts, and the number of logits that it returns."""

    resize_spec: ResizeSpec
    channel_count: int
    output_count: int


@contextmanager
def open_audit_context(source: ModelSource, options: AuditOptions) -> Iterator[AuditContext]:
    """Load and freeze the model `source`. On exit, the model's state and torch's RNG state are restored."""
    if options.save:
        check_output_directory(options.save)
    with torch.inference_mode(False), torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(options.seed)
        loaded_model = load_model(source, options.weights, options.workspace)
        threats = list(dict.fromkeys(options.threats or loaded_model.threats))
        if not threats:
            raise UsageError("eps is required. Pass the maximum size of a perturbation, such as --eps 8/255.")

        collector = WarningCollector()
        default_normalization = _resolve_normalization(loaded_model, options)
        loaded_model = apply_metadata(loaded_model, options, collector)
        normalization = _resolve_normalization(loaded_model, options)
        if loaded_model.release_title and normalization != Normalization():
            raise UsageError(f"{loaded_model.release_title} applies its own preprocessing. Remove {normalization}.")
        for warning in loaded_model.warnings:
            collector.warn(warning)

        model = NormalizedModel(loaded_model.network, normalization, loaded_model.device)
        checks.check_eval_mode(loaded_model.network, collector)
        with freeze_model(model), disable_tf32():
            yield AuditContext(
                title=type(source).__name__ if isinstance(source, nn.Module) else str(source),
                loaded_model=loaded_model,
                model=model,
                threats=threats,
                options=options,
                collector=collector,
                default_normalization=default_normalization,
            )


def resolve_input_format(context: AuditContext, samples: Sequence[Sample]) -> InputFormat:
    """Return the input format from the options and model of `context`. Infer unspecified fields from `samples`."""
    loaded_model = context.loaded_model
    options = context.options
    resize_spec = resolve_resize_spec(
        loaded_model.resize_spec, loaded_model.required_size, options.resize, options.crop, options.interpolation
    )
    channel_count = loaded_model.channel_count
    if resize_spec is None or channel_count is None:
        shape = infer_image_shape(samples, options.limit, require_uniform_size=resize_spec is None)
        resize_spec = resize_spec or ResizeSpec(ImageSize(shape.height, shape.width), NO_RESIZE_DESCRIPTION)
        channel_count = channel_count or shape.channels

    def try_channel_count(count: int) -> InputFormat:
        output_count = checks.count_outputs(loaded_model, context.model, ImageShape(count, *resize_spec.size))
        return InputFormat(resize_spec, count, output_count)

    try:
        return try_channel_count(channel_count)
    except HopliteError as first_error:
        # A module does not declare whether it takes grayscale or RGB, but it fails on the wrong one.
        try:
            return try_channel_count(3 if channel_count == 1 else 1)
        except HopliteError:
            raise first_error from first_error.__cause__


def check_model(
    context: AuditContext,
    images: ImageArray,
    labels: NDArray[np.int64],
    *,
    class_names: Sequence[str] | None,
    sequence_ids: Sequence[str],
    max_batch_values: int,
    for_release: bool = False,
) -> DiagnosticSample:
    """Run the sanity checks on a random sample of `images`, and return that sample.

    This resets the normalization of `context.model` if the model's metadata turns out to be wrong.

    Args:
        context: The model and its options.
        images: NCHW images.
        labels: The output index of each image's class.
        class_names: The class of each output. None skips the checks that need labels.
        sequence_ids: The sequence that each image is a frame of, or an empty list.
        max_batch_values: The number of pixel values that determines the sample's batch size.
        for_release: Whether the model will be released, which makes a wrong class order an error.

    Raises:
        HopliteError: An accuracy measured with this model and preprocessing would be meaningless.
    """
    model = context.model
    shape = ImageShape(*images.shape[1:])
    checks.remove_duplicate_normalization(model, context.default_normalization, shape, context.collector)
    sample = DiagnosticSample.from_images(images, labels, sequence_ids, max_batch_values, model.device)
    checks.check_model_behavior(context.loaded_model, model, sample.images, context.collector)
    if class_names is not None:
        diagnose_preprocessing(
            model,
            sample,
            class_names=class_names,
            explicit=context.explicit_settings,
            default_normalization=context.default_normalization,
            collector=context.collector,
            for_release=for_release,
        )
    return sample


def _resolve_normalization(loaded_model: LoadedModel, options: AuditOptions) -> Normalization:
    declared = loaded_model.normalization or Normalization()
    return declared.apply_overrides(options.mean, options.std, options.channel_order)
