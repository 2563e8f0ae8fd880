"""Poison Frogs (Shafahi et al. 2018): clean-label poison whose features collide with those of a victim image.

A model that is fine-tuned from the same network learns to give the victim the poison's label. This is the
Linf-bounded variant from the paper's appendix, which needs no penalty weight that is tuned to the network.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.datasets.dataset import Part
from hoplite_core.poisoning.base import PoisonedData, sample_indices

_INITIAL_LEARNING_RATE = 0.02


def plant_frogs(
    data: Part,
    features: Callable[[Tensor], Tensor],
    victims: NDArray[np.uint8],
    target_labels: NDArray[np.int64],
    *,
    poisons_per_victim: int = 25,
    eps: float = 16 / 255,
    watermark: float = 0.0,
    steps: int = 200,
    seed: int = 0,
) -> PoisonedData:
    """Perturb images of each victim's class in `target_labels`, so that their features match that victim's.

    Args:
        data: The clean data, which is not modified.
        features: The targeted network's feature extractor, for NCHW images in [0, 1].
        victims: The NCHW images that should be misclassified.
        target_labels: The class that each victim should get.
        poisons_per_victim: The number of images to perturb for each victim.
        eps: The Linf bound of the perturbation, in [0, 1] pixel units, after the watermark is added.
        watermark: The opacity with which the victim is first blended into each image.
        steps: The number of Adam steps.
        seed: Seeds the choice of images.

    Returns:
        The poisoned copy, with unchanged labels, and the indices of the perturbed images.

    Raises:
        UsageError: A target class has too few images.
    """
    generator = np.random.default_rng(seed)
    is_unused = np.ones(len(data), bool)
    indices_by_victim = []
    for label in target_labels:
        victim_indices = sample_indices(is_unused & (data.labels == label), poisons_per_victim, generator)
        is_unused[victim_indices] = False
        indices_by_victim.append(victim_indices)
    indices = np.concatenate(indices_by_victim)
    victim_images = torch.tensor(victims).repeat_interleave(poisons_per_victim, 0) / 255
    base_images = (torch.tensor(data.images[indices]) / 255).lerp(victim_images, watermark)
    images = _match_features(features, base_images, features(victim_images).detach(), eps, steps)
    return PoisonedData.from_replacements(data, indices, (images * 255).round().byte().numpy(), data.labels[indices])


def _match_features(
    features: Callable[[Tensor], Tensor], base_images: Tensor, target_features: Tensor, eps: float, steps: int
) -> Tensor:
    images = base_images.clone().requires_grad_()
    optimizer = torch.optim.Adam([images], _INITIAL_LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        (images.grad,) = torch.autograd.grad((features(images) - target_features).square().sum(), images)
        optimizer.step()
        scheduler.step()
        images.data.clamp_(base_images - eps, base_images + eps).clamp_(0, 1)
    return images.detach()
