"""Heuristics that derive hyperparameters from dataset statistics and the training budget.

docs/train.md gives the reason for each rule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import is_bfloat16_faster
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.optim.config import LP_NORMS, Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training import distributed
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.recipes import get_recipe

EPS_WARMUP_FRACTION = 0.15
"""The fraction of the run over which eps grows, for a model that has had no adversarial training."""

_EMA_WINDOW_FRACTION = 0.05  # of the run
_AWP_SIZE = 0.005
_EXTRA_ATTACK_STEP_EPOCHS = (25, 150, 400)  # beyond each, a further attack step gains more than further epochs
_EXTRA_ATTACK_STEP_COST = 0.4  # relative to a training step
_MAX_EFFECTIVE_IMBALANCE = 4

_MAX_SAMPLES_PER_CLASS = 200
_MAX_SAMPLE_COUNT = 4000
_MAX_SAMPLE_SIDE_PIXELS = 32
_MIN_SYMMETRY_SAMPLES = 40  # per class
_MAX_MIRROR_ASYMMETRY = 0.03


@dataclass(frozen=True)
class DatasetStatistics:
    """Statistics of a sample of the training images, which determine every data-dependent default.

    The spreads are within-class standard deviations of a logarithm. Augmentation smaller than these preserves classes.

    Attributes:
        has_uniform_background: Whether many pixels are black or white, as in scans and drawings.
        is_binary: Whether nearly all pixels are nearly black or white.
        brightness_spread: The spread of the images' means.
        contrast_spread: The spread of the images' standard deviations.
        tint_spread: The spread of the channels' means relative to the image's mean.
        is_mirror_symmetric: Whether no class is distinguishable from its horizontal flip.
    """

    has_uniform_background: bool
    is_binary: bool
    brightness_spread: float
    contrast_spread: float
    tint_spread: float
    is_mirror_symmetric: bool

    @classmethod
    def from_data(cls, data: Part) -> DatasetStatistics:
        """Compute the statistics from the first images of each class in `data`."""
        images_by_class = _sample_images_by_class(data)
        distance_to_extreme = 0.5 - (torch.cat(images_by_class) - 0.5).abs()
        log_brightness = [_compute_stable_log(images.mean((1, 2, 3))) for images in images_by_class]
        log_contrast = [_compute_stable_log(images.std((1, 2, 3), correction=0)) for images in images_by_class]
        log_tint = [
            _compute_stable_log(images.mean((2, 3))) - brightness[:, None]
            for images, brightness in zip(images_by_class, log_brightness, strict=True)
        ]
        return cls(
            has_uniform_background=float((distance_to_extreme < 0.02).float().mean()) > 0.4,
            is_binary=float((distance_to_extreme < 0.1).float().mean()) > 0.85,
            brightness_spread=_compute_within_class_std(log_brightness),
            contrast_spread=_compute_within_class_std(log_contrast),
            tint_spread=_compute_within_class_std(log_tint),
            is_mirror_symmetric=_is_mirror_symmetric(images_by_class),
        )


def choose_hyperparameters(
    config: TrainingConfig,
    data: Part,
    statistics: DatasetStatistics,
    image_budget: float,
    *,
    warm_start: bool,
    bfloat16: bool,
    batch_size: int | None = None,
) -> Hyperparameters:
    """Derive hyperparameters from `statistics` and `image_budget`, and apply the changes of `config.defences`.

    Args:
        config: The run's configuration.
        data: The training split.
        statistics: The statistics of `data`.
        image_budget: The number of images that the budget allows, at the recipe's default number of attack steps.
        warm_start: Whether the run starts from adversarially trained weights.
        bfloat16: Whether to train in bfloat16.
        batch_size: Overrides `choose_training_batch_size`.
    """
    recipe = get_recipe(config.defences.recipe)
    batch_size = batch_size or choose_training_batch_size(config, data, statistics, image_budget)
    epoch_budget = image_budget / len(data)
    augmentation = _choose_augmentation(config, data, statistics, epoch_budget)
    extra_attack_steps = _choose_extra_attack_steps(epoch_budget, augmentation) if recipe.stores_perturbations else 0
    steps = config.steps or max(1.0, image_budget / batch_size / (1 + _EXTRA_ATTACK_STEP_COST * extra_attack_steps))
    epochs = steps * batch_size / len(data)
    eps_multiplier = _choose_eps_multiplier(config.threats, statistics, epochs) if recipe.stores_perturbations else 1.0
    # Robustness transfers between Lp norms, but any other new threat must be learned almost from scratch.
    new_non_lp_threats = [threat for threat in config.new_threats if warm_start and threat.norm not in LP_NORMS]
    hyperparameters = Hyperparameters(
        batch_size=batch_size,
        learning_rate=0.015 if warm_start and not new_non_lp_threats else 0.03,
        weight_decay=min(0.1, (5 if statistics.has_uniform_background else 7) / math.sqrt(steps)),
        logit_adjustment=compute_logit_adjustment(data, config.class_count),
        recipe=config.defences.recipe,
        attack_steps=recipe.attack_steps + extra_attack_steps,
        step_size=_choose_step_size(augmentation, extra_attack_steps, epochs),
        eps_multiplier=eps_multiplier,
        eps_warmup_fraction=0.0 if warm_start else EPS_WARMUP_FRACTION,
        oversampled_threats=tuple(map(str, new_non_lp_threats)),
        ema_rate=min(1.0, 1 / (_EMA_WINDOW_FRACTION * steps)) if config.ema else 1.0,
        awp=_AWP_SIZE if config.awp else 0.0,
        augmentation=augmentation,
        bfloat16=bfloat16,
    )
    return config.defences.adapt_hyperparameters(hyperparameters)


def choose_training_batch_size(
    config: TrainingConfig, data: Part, statistics: DatasetStatistics, image_budget: float
) -> int:
    """Return a batch size for the image size of `data`, doubled while `image_budget` allows enough steps.

    Larger batches have higher throughput, and lose no accuracy while there are enough steps.
    """
    pixel_count = math.prod(data.images.shape[2:])
    if pixel_count <= 64**2:
        batch_size = 128
    elif pixel_count <= 128**2:
        batch_size = 64
    else:
        batch_size = 32
    max_batch_size = min(len(data) / 16, 2**20 / pixel_count)
    min_steps = 2000 if statistics.has_uniform_background else 8000
    while not config.steps and image_budget / batch_size > 2 * min_steps and 2 * batch_size <= max_batch_size:
        batch_size *= 2
        min_steps = 8000
    return min(batch_size, len(data))


def should_use_bfloat16(config: TrainingConfig, device: torch.device) -> bool:
    """Return whether to train in bfloat16. A CPU run with `steps` uses float32, so that it is reproducible."""
    is_reproducible = config.steps is not None and device.type == "cpu"
    return not is_reproducible and distributed.broadcast_from_rank_zero(is_bfloat16_faster(device))


def compute_logit_adjustment(data: Part, class_count: int) -> tuple[float, ...]:
    """Return each class's logit offset (Menon et al. 2021), which limits the effective class imbalance to 4:1."""
    counts = np.bincount(data.labels, minlength=class_count)
    counts[counts == 0] = counts.max()  # a class with no images gets no offset, so that it is never predicted
    return tuple(np.log(np.minimum(1, _MAX_EFFECTIVE_IMBALANCE * counts / counts.max())).tolist())


def _choose_augmentation(
    config: TrainingConfig, data: Part, statistics: DatasetStatistics, epochs: float
) -> Augmentation:
    """Return an augmentation whose magnitude grows with `epochs`.

    Augmentation slows convergence, and helps only in runs that are long enough to overfit.
    """
    mirror = config.mirror
    if mirror is None:
        mirror = statistics.is_mirror_symmetric and not statistics.has_uniform_background
    shorter_side = min(data.images.shape[2:])
    if statistics.has_uniform_background:
        magnitude = min(1.0, max(0.0, epochs - 60) / 100)
        shift = math.ceil(magnitude * 2 * shorter_side / 32 - 0.2)
        return Augmentation(shift=shift, rotation=0.1 * magnitude, mirror=mirror)
    magnitude = min(1.0, epochs / 60)
    color_magnitude = min(1.0, epochs / 40)
    return Augmentation(
        shift=math.ceil(magnitude * 2.5 * shorter_side / 32 - 0.2),
        rotation=0.12 * magnitude if magnitude > 0.4 else 0.0,
        mirror=mirror,
        brightness=color_magnitude * min(0.4, 0.7 * statistics.brightness_spread),
        contrast=color_magnitude * min(0.4, 0.7 * statistics.contrast_spread),
        tint=color_magnitude * min(0.15, statistics.tint_spread),
    )


def _choose_extra_attack_steps(epochs: float, augmentation: Augmentation) -> int:
    extra_steps = sum(epochs > threshold for threshold in _EXTRA_ATTACK_STEP_EPOCHS)
    return extra_steps if augmentation.shift else max(0, extra_steps - 1)


def _choose_step_size(augmentation: Augmentation, extra_attack_steps: int, epochs: float) -> float:
    if augmentation.shift or augmentation.mirror:  # a stored perturbation is weaker on a transformed image
        return 1.1 / math.sqrt(1 + extra_attack_steps)
    return 0.6 if epochs < 20 else 0.4


def _choose_eps_multiplier(threats: Sequence[Threat], statistics: DatasetStatistics, epochs: float) -> float:
    multiplier = 1.1
    if statistics.has_uniform_background and not statistics.is_binary:
        multiplier = 1.2 if epochs < 20 else 1.3
    # At Linf 0.5 every image can be turned uniformly gray, so a large eps gets a smaller multiplier.
    max_linf_eps = max((threat.eps for threat in threats if threat.norm == "linf"), default=0)
    return max(1.0, min(multiplier, 0.35 / max_linf_eps)) if max_linf_eps else multiplier


def compute_mirror_asymmetry(images: Tensor) -> float:
    """Return how consistently a horizontal flip changes `images`, as a mean cosine similarity of the changes.

    The result is near 0 for a symmetric class such as cats, and high for the digit 7.
    Pixel differences detect shapes at a fixed position, and pooled random filters detect shapes that move.
    """
    filters = torch.randn(64, images.shape[1], 5, 5, generator=torch.Generator().manual_seed(0))
    filters -= filters.mean((2, 3), keepdim=True)

    def compute_texture_features(batch: Tensor) -> Tensor:
        return functional.conv2d(batch, filters, padding=2).relu_().square_().mean((2, 3))

    flipped = images.flip(3)
    texture_differences = compute_texture_features(images) - compute_texture_features(flipped)
    return max(compute_mean_cosine_similarity(images - flipped), compute_mean_cosine_similarity(texture_differences))


def compute_mean_cosine_similarity(vectors: Tensor) -> float:
    """Return the mean cosine similarity over all pairs of distinct rows of `vectors`, each flattened."""
    directions = functional.normalize(vectors.flatten(1))
    pair_count = len(vectors) * (len(vectors) - 1)
    return float(directions.sum(0).square().sum() - directions.square().sum()) / pair_count


def _is_mirror_symmetric(images_by_class: Sequence[Tensor]) -> bool:
    if any(len(images) < _MIN_SYMMETRY_SAMPLES for images in images_by_class):
        return False
    return all(compute_mirror_asymmetry(images) < _MAX_MIRROR_ASYMMETRY for images in images_by_class)


def _sample_images_by_class(data: Part) -> list[Tensor]:
    """Return a sample of the images of each class in `data`, scaled to [0, 1] and downsampled.

    Downsampling uses striding, which preserves the fraction of black and white pixels.
    """
    labels = np.unique(data.labels)
    stride = math.ceil(max(data.images.shape[2:]) / _MAX_SAMPLE_SIDE_PIXELS)
    samples_per_class = max(2, min(_MAX_SAMPLES_PER_CLASS, _MAX_SAMPLE_COUNT // len(labels)))
    indices_by_class = (np.flatnonzero(data.labels == label)[:samples_per_class] for label in labels)
    return [torch.tensor(data.images[indices, :, ::stride, ::stride]) / 255 for indices in indices_by_class]


def _compute_stable_log(values: Tensor) -> Tensor:
    return (values + 0.01).log()


def _compute_within_class_std(values_by_class: Sequence[Tensor]) -> float:
    return float(torch.cat([values - values.mean(0) for values in values_by_class]).square().mean().sqrt())
