"""Non-adversarial metrics: accuracy under common corruptions, calibration, and out-of-distribution confidence."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.models.execution import compute_batched_outputs, disable_tf32

ImageTransform = Callable[[Tensor, torch.Generator], Tensor]

_CALIBRATION_BIN_COUNT = 15
_BLUR_RELATIVE_STD = 1 / 32
_NOISE_STD = 0.08
_MAX_FOG_OPACITY = 0.6
_FOG_BRIGHTNESS = 0.8
_BRIGHTNESS_FACTOR = 0.3
_DISC_COUNT = 30
_MAX_OUT_OF_DISTRIBUTION_IMAGES = 200


def apply_blur(images: Tensor, generator: torch.Generator) -> Tensor:
    """Blur `images` with a Gaussian kernel whose standard deviation is 1/32 of the shorter image side."""

    def build_blur_matrix(size: int) -> Tensor:
        coordinates = torch.arange(size, device=images.device) / (_BLUR_RELATIVE_STD * min(images.shape[2:]))
        return (-(coordinates[:, None] - coordinates).square() / 2).softmax(1)

    return (build_blur_matrix(images.shape[2]) @ images @ build_blur_matrix(images.shape[3]).T).clamp(0, 1)


def add_noise(images: Tensor, generator: torch.Generator) -> Tensor:
    """Add Gaussian noise with standard deviation `_NOISE_STD` to `images`, and clamp to [0,1]."""
    return (images + torch.empty_like(images).normal_(0, _NOISE_STD, generator=generator)).clamp(0, 1)


def add_fog(images: Tensor, generator: torch.Generator) -> Tensor:
    """Alpha-blend `images` with `_FOG_BRIGHTNESS`, using a random 4x4 opacity map that is upsampled bilinearly."""
    opacity = images.new_empty(len(images), 1, 4, 4)
    opacity.uniform_(_MAX_FOG_OPACITY / 3, _MAX_FOG_OPACITY, generator=generator)
    return images + (_FOG_BRIGHTNESS - images) * functional.interpolate(opacity, images.shape[2:], mode="bilinear")


def reduce_brightness(images: Tensor, generator: torch.Generator) -> Tensor:
    """Multiply `images` by `_BRIGHTNESS_FACTOR`, and quantize the result to 8 bits."""
    return (images * (255 * _BRIGHTNESS_FACTOR)).round() / 255


def generate_uniform_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return uniform noise with the shape of `like`."""
    return torch.empty_like(like).uniform_(generator=generator)


def generate_dead_leaves(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return dead-leaves images with the shape of `like`: overlapping discs of decreasing radius.

    These images have sharp edges and uniform regions, as photographs do.
    """
    image_count, channel_count, height, width = like.shape
    y = torch.linspace(0, 1, height, device=like.device)[:, None]
    x = torch.linspace(0, 1, width, device=like.device)
    images = torch.zeros_like(like)
    for disc_index in range(_DISC_COUNT):
        uniform = like.new_empty(image_count, 2 + channel_count, 1, 1).uniform_(generator=generator)
        centre_y, centre_x, colors = uniform.split([1, 1, channel_count], 1)
        radius = 1.5 / (1 + disc_index) ** 0.8
        images = torch.where((y - centre_y).hypot(x - centre_x) <= radius, colors, images)
    return images


# The keys are stored in reports.
CORRUPTIONS: Mapping[str, ImageTransform] = {
    "blur": apply_blur,
    "noise": add_noise,
    "fog": add_fog,
    "darkness": reduce_brightness,
}
OUT_OF_DISTRIBUTION_GENERATORS: Mapping[str, ImageTransform] = {
    "static": generate_uniform_noise,
    "discs": generate_dead_leaves,
}


class _Predictions(NamedTuple):
    labels: Tensor
    confidences: Tensor
    flagged_fraction: float | None  # None for a model without detectors


def compute_corruption_metrics(model: DefendedClassifier, part: Part, seed: int) -> dict[str, Any]:
    """Evaluate `model` on clean, corrupted and synthetic versions of `part`, and return JSON-serializable metrics."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    labels = torch.tensor(part.labels)

    clean = _predict_transformed_images(model, part, lambda images, generator: images, generator)
    calibration = {
        "mean_confidence": _compute_mean(clean.confidences),
        "expected_error": compute_expected_calibration_error(clean.confidences, clean.labels == labels),
    }

    corruptions = {}
    for name, transform in CORRUPTIONS.items():
        predictions = _predict_transformed_images(model, part, transform, generator)
        corruptions[name] = {
            "accuracy": _compute_mean(predictions.labels == labels),
            "flagged": predictions.flagged_fraction,
        }

    out_of_distribution = {}
    subset = part.take(slice(_MAX_OUT_OF_DISTRIBUTION_IMAGES))
    for name, transform in OUT_OF_DISTRIBUTION_GENERATORS.items():
        predictions = _predict_transformed_images(model, subset, transform, generator)
        out_of_distribution[name] = {
            "mean_confidence": _compute_mean(predictions.confidences),
            "flagged": predictions.flagged_fraction,
        }
    return {"corruptions": corruptions, "calibration": calibration, "unrelated": out_of_distribution}


def compute_expected_calibration_error(confidences: Tensor, correct_mask: Tensor) -> float:
    """Return the expected calibration error of `confidences` over equal-width bins (Guo et al. 2017)."""
    bin_indices = (confidences * _CALIBRATION_BIN_COUNT).long().clamp(max=_CALIBRATION_BIN_COUNT - 1)
    return float(bin_indices.bincount(confidences - correct_mask.float()).abs().sum()) / len(bin_indices)


def _predict_transformed_images(
    model: DefendedClassifier, part: Part, transform: ImageTransform, generator: torch.Generator
) -> _Predictions:
    def predict_batch(images: Tensor) -> Tensor:
        images = transform(images, generator)
        if model.detectors:
            logits, detector_scores = model.forward_with_suspicion(images)
        else:
            logits = model(images)
            detector_scores = images.new_zeros(len(images))
        return torch.stack([logits.argmax(1), logits.softmax(1).amax(1), detector_scores], 1)

    with disable_tf32():
        outputs = compute_batched_outputs(
            generator.device, predict_batch, part.images, view_count=model.defences.view_count
        )
    labels, confidences, detector_scores = outputs.cpu().unbind(1)
    flagged_fraction = _compute_mean(detector_scores > 0) if model.detectors else None
    return _Predictions(labels.long(), confidences, flagged_fraction)


def _compute_mean(values: Tensor) -> float:
    return float(values.double().mean())
