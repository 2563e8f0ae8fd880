"""Label error detection for adversarial examples, which a model misclassifies even if their label is right.

An attack changes an image slightly or locally, so its true class stays plausible to a model that was trained on
corrupted images, at least once the image is filtered, rotated or partly occluded. A wrong label does not.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.screening.proxy_model import ProxyModel, train_proxy_model

_CORRUPTED_COPY_COUNT = 4  # of each training image. The proxy model sees each copy once
_MIN_SAMPLE_COUNT = 4000
_MAX_NOISE_AMPLITUDE = 110
_CORRUPTED_PIXEL_COUNT = 12
_EXTRA_PATCH_PROBABILITY = 0.3
_OCCLUSION_GRID_SIZE = 4
_ROTATION_DEGREES = (-25, 25)
# Thresholds on the log odds of the label against the predicted class, in the variant where they are highest.
_WRONG_LOG_ODDS = -math.log(15)
_SUSPICIOUS_LOG_ODDS = -1.0
# A label is unreliable if enough of its examples are suspicious.
_MIN_SUSPICIOUS_COUNT = 5
_MAX_SUSPICIOUS_FRACTION = 1 / 3


def train_corruption_proxy(
    training: Part, class_count: int, device: torch.device, on_progress: Callable[[float], None]
) -> ProxyModel:
    """Train a proxy model on copies of `training` with random noise, pixels and patches."""
    indices = np.resize(np.arange(len(training)), max(_MIN_SAMPLE_COUNT, _CORRUPTED_COPY_COUNT * len(training)))
    copies = training.take(indices)
    generator = np.random.default_rng(0)
    for image in copies.images:
        _corrupt_image(image, generator)
    return train_proxy_model(
        copies, class_count, sample_count=len(copies), seed=0, device=device, on_progress=on_progress
    )


def find_mislabelled_examples(proxy: ProxyModel, examples: Part) -> dict[int, int]:
    """Map the index of each example whose label is implausible in all its variants to the class `proxy` predicts.

    If many examples of one label are suspicious, as those with a trigger are, each must be predicted as that label in
    some variant.
    """

    def compute_best_log_odds(images: Tensor) -> Tensor:
        logits = torch.stack([proxy(variant) for variant in _generate_variants(images)])
        return (logits - logits.amax(2, keepdim=True)).amax(0)

    log_odds = compute_batched_outputs(proxy.device, compute_best_log_odds, examples.images).cpu().numpy()
    labels = examples.labels
    label_log_odds = log_odds[np.arange(len(labels)), labels]
    counts = np.bincount(labels)
    suspicious_counts = np.bincount(labels[label_log_odds < _SUSPICIOUS_LOG_ODDS], minlength=len(counts))
    is_unreliable = (suspicious_counts >= _MIN_SUSPICIOUS_COUNT) & (
        suspicious_counts > _MAX_SUSPICIOUS_FRACTION * counts
    )
    is_wrong = label_log_odds < np.where(is_unreliable[labels], 0, _WRONG_LOG_ODDS)
    predictions = compute_batched_outputs(proxy.device, proxy, examples.images).argmax(1)
    return {index: int(predictions[index]) for index in np.flatnonzero(is_wrong).tolist()}


def _corrupt_image(image: NDArray[np.uint8], generator: np.random.Generator) -> None:
    channels, height, width = image.shape
    corruption = generator.choice(["none", "noise", "pixels", "patch"])
    if corruption == "noise":
        noise = generator.choice([-1, 1], image.shape) * generator.random() ** 2 * _MAX_NOISE_AMPLITUDE
        image[...] = (image + noise).clip(0, 255)
    elif corruption == "pixels":
        rows, columns = (generator.integers(size, size=_CORRUPTED_PIXEL_COUNT) for size in (height, width))
        image[:, rows, columns] = 255 * generator.integers(2, size=(channels, _CORRUPTED_PIXEL_COUNT))
    if corruption == "patch" or generator.random() < _EXTRA_PATCH_PROBABILITY:
        size = math.ceil(min(height, width) * generator.uniform(1 / 8, 1 / 3))
        top, left = generator.integers([height - size + 1, width - size + 1])
        patch = image[:, top : top + size, left : left + size]
        patch[...] = 255 * generator.integers(2, size=patch.shape) if generator.random() < 0.5 else image.mean()


def _generate_variants(images: Tensor) -> Iterator[Tensor]:
    """Yield `images` unchanged, median-filtered, rotated, and with each region of a grid occluded."""
    yield images
    padded = functional.pad(images, (1, 1, 1, 1), "replicate")
    yield padded.unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values
    height, width = images.shape[2:]
    for angle in map(math.radians, _ROTATION_DEGREES):
        cosine = math.cos(angle)
        sine = math.sin(angle)
        rotation = images.new_tensor([[cosine, -sine * height / width, 0], [sine * width / height, cosine, 0]])
        grid = functional.affine_grid(rotation.expand(len(images), 2, 3), list(images.shape), align_corners=False)
        yield functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    for rows, columns in product(_list_occlusion_spans(height), _list_occlusion_spans(width)):
        occluded = images.clone()
        occluded[:, :, rows, columns] = images.mean((1, 2, 3), keepdim=True)
        yield occluded


def _list_occlusion_spans(length: int) -> list[slice]:
    size = math.ceil(length / 3)
    starts = np.linspace(0, length - size, _OCCLUSION_GRID_SIZE).round().astype(int)
    return [slice(start, start + size) for start in starts]
