"""Sanity checks that need no labels: whether a model behaves like a deterministic image classifier."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode

from hoplite_core.attacks.wrappers import has_input_rounding
from hoplite_core.audit.loaded_model import (
    LoadedModel,
    NormalizedModel,
    are_logits_close,
    extract_logits,
    wrap_model_errors,
)
from hoplite_core.audit.preprocessing import Normalization, format_size
from hoplite_core.audit.warning_collector import WarningCollector
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.types import ImageShape
from hoplite_core.models.execution import freeze_model

_MAX_CHECK_IMAGES = 16
_NORMALIZATION_TOLERANCE = 0.005  # relative to the largest value; configuration files round their constants
_EXPORT_HINT = "If the model was exported, export it again after model.eval()."


def check_eval_mode(network: nn.Module, collector: WarningCollector) -> None:
    """Warn if `network` has dropout or batch normalization layers in train mode."""
    if any(module.training and isinstance(module, _BatchNorm | _DropoutNd) for module in network.modules()):
        collector.warn(
            "The model is in train mode, which changes dropout and batch normalization. The audit runs it in eval "
            "mode; call model.eval() wherever you use it, too."
        )


@torch.no_grad()
def count_outputs(loaded_model: LoadedModel, model: NormalizedModel, shape: ImageShape) -> int:
    """Return the number of logits that `model` produces for an image of `shape`.

    Raises:
        HopliteError: The model does not accept images of `shape`.
    """
    if loaded_model.channel_count not in (None, shape.channels):
        raise UsageError(
            f"The model takes {loaded_model.channel_count} channels, but the images have {shape.channels}."
        )
    if loaded_model.required_size and loaded_model.required_size != shape[1:]:
        raise UsageError(
            f"The model takes {format_size(loaded_model.required_size)} images, but got {shape}. Resize the images."
        )
    if not model.normalization.supports_channels(shape.channels):
        raise UsageError(f"{model.normalization} does not match {shape} images. Pass one value, or one per channel.")
    hint = "It must take NCHW batches. Check the size (--resize, --crop) and the channels that it was trained on."
    with wrap_model_errors(f"The model fails on a batch of shape {(2, *shape)}", hint):
        logits = model(torch.full((2, *shape), 0.5, device=model.device))
    if len(logits) != 2:
        raise HopliteError(
            f"For a batch of 2 images, the model returns logits for {len(logits)}. Expected one row per image."
        )
    return len(logits[0])


@torch.no_grad()
def check_model_behavior(
    loaded_model: LoadedModel, model: NormalizedModel, sample_images: Tensor, collector: WarningCollector
) -> None:
    """Check that the logits are finite, deterministic, independent of the batch and equal to the original runtime's.

    Raises:
        HopliteError: They are not, except that a stochastic model with stable predictions only gets a warning.
    """
    images = sample_images[:: math.ceil(len(sample_images) / _MAX_CHECK_IMAGES)]
    with wrap_model_errors(f"The model fails on a batch of {len(images)}", "It must take batches of any size."):
        outputs = extract_logits(model.network(model.preprocess_images(images)))
    with wrap_model_errors("The model fails on a batch of 1", "If it calls squeeze(), specify the axes to remove."):
        unbatched_logits = torch.cat([model(image[None]) for image in images[:2]])
    logits = outputs[0]
    repeated_logits = model(images)

    if not logits.isfinite().all():
        raise HopliteError("The model's logits for clean images are NaN or infinite. Check its weights and --std.")
    if not are_logits_close(logits, repeated_logits):
        _check_predictions_stable(model, sample_images, collector)
    elif not are_logits_close(logits, torch.cat([unbatched_logits, repeated_logits[2:]])):
        raise HopliteError(
            "The model's logits for an image depend on the rest of its batch. "
            f"Batch normalization must use its running statistics. {_EXPORT_HINT}"
        )
    elif loaded_model.reference_forward:
        _check_conversion(logits, loaded_model.reference_forward, model.preprocess_images(images))

    if len(outputs) > 1:
        widths = ", ".join(str(output.shape[1]) for output in outputs)
        collector.warn(
            f"The model has several outputs (of widths {widths}), and the first is audited. Return only the logits."
        )
    if torch.finfo(logits.dtype).bits < 32:
        collector.warn(f"The model computes in {logits.dtype}, which can mask gradients. Audit it in float32 too.")
    with freeze_model(model):
        if not isinstance(loaded_model.network, DefendedClassifier) and has_input_rounding(model, images[:2]):
            collector.warn(
                "The model rounds values derived from the image. No attack is adapted to that rounding, so the "
                "robust accuracy may be overestimated. Audit a hoplite by its name to run its adaptive attacks.",
                inconclusive_reason="the model rounds its input, and no attack is adapted to that",
            )


@torch.no_grad()
def remove_duplicate_normalization(
    model: NormalizedModel, default: Normalization, shape: ImageShape, collector: WarningCollector
) -> None:
    """Reset `model` to the `default` normalization if its network applies the declared normalization internally."""
    declared = model.normalization
    default_in_declared_order = replace(default, channel_order=declared.channel_order)
    # A channel swap alone is ambiguous: the network may convert from the declared order.
    if declared == default_in_declared_order or not default.supports_channels(shape.channels):
        return
    noise = torch.rand((1, *shape), generator=torch.Generator().manual_seed(0)).to(model.device)
    expected = model.preprocess_images(noise)
    for normalization in dict.fromkeys([default_in_declared_order, default]):
        inputs = NormalizedModel(model.network, normalization, model.device).preprocess_images(noise)
        if _is_first_image_close(inputs, expected):  # the two normalizations are equivalent
            return
        mode = _FindTensorMode(expected)
        with suppress(Exception), mode:  # `check_model_behavior` reports the network's errors
            model.network(inputs)
        if mode.is_found:
            collector.warn(
                f"The model's metadata declares {declared}, but the model applies that internally, so "
                f"{normalization} is used instead."
            )
            model.set_normalization(normalization)
            return


class _FindTensorMode(TorchDispatchMode):
    """A dispatch mode that records whether any operator returns the NCHW tensor `expected`, as NCHW or as NHWC."""

    def __init__(self, expected: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._layouts = (expected, expected.permute(0, 2, 3, 1))
        self.is_found = False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_found and isinstance(result, Tensor) and result.is_floating_point():
            self.is_found = any(_is_first_image_close(result, layout) for layout in self._layouts)
        return result


def _is_first_image_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether `actual[0]` is close to `expected[0]`. A graph with a fixed batch size pads after that image."""
    if actual.shape[1:] != expected.shape[1:] or not actual.numel():
        return False
    return bool((actual[:1].to(expected) - expected).abs().max() <= _NORMALIZATION_TOLERANCE * expected.abs().max())


def _check_predictions_stable(model: NormalizedModel, images: Tensor, collector: WarningCollector) -> None:
    hint = f"Disable its dropout or noise, or make the noise constant. {_EXPORT_HINT}"
    changed_count = int((model.compute_logits(images).argmax(1) != model.compute_logits(images).argmax(1)).sum())
    if changed_count:
        raise HopliteError(
            f"The model is stochastic: its predictions for {changed_count} of {len(images)} images changed between two "
            f"calls, so an attack could succeed by chance and would not be reproducible. {hint}"
        )
    collector.warn(
        f"The model is stochastic: its logits vary, and an image that is misclassified once is not robust. {hint}"
    )


def _check_conversion(logits: Tensor, reference_forward: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
    with wrap_model_errors("onnxruntime cannot run the model", "Export it again with the correct input shape."):
        is_close = are_logits_close(logits, reference_forward(inputs))
    if not is_close:
        raise HopliteError(
            "After conversion to torch, the model's logits differ from onnxruntime's, so the audit would measure "
            "another model. Pass the model as a torch.export file or as module:callable instead."
        )
