"""The detector of AEPecker (Zuo et al. 2019): a Siamese network that compares an image with its inpainted copy.

It uses global pooling in place of the paper's dense layer, so that it accepts any image size and trains in seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor, nn

from hoplite_core.attacks.runner import run_attack
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import AdaptiveAttack, DefendedClassifier, Detector, DetectorDefence, DetectorInput
from hoplite_core.defences.inpainting import InpaintingDefence
from hoplite_core.models.execution import choose_batch_size, seed_global_rng, to_float_images
from hoplite_core.threats import Threat

_STEPS_BY_ATTACK = {"jsma": 20, "sigma-zero": 30}
_TRAINING_THREAT = Threat("l0", 60)
_ATTACK_STRIDE = 4  # every fourth image of the sample is attacked
_MAX_HALF_BATCH_SIZE = 32  # a batch is half clean and half adversarial
_EPOCHS = 12
_MIN_TRAINING_STEPS = 60
_LEARNING_RATE = 0.01
_EMBEDDING_SIZE = 10


@dataclass(frozen=True)
class Siamese(InpaintingDefence, DetectorDefence):
    """The distance between the embeddings of an image and its inpainted copy, by a CNN with `width` channels."""

    name = "siamese"

    width: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("width", 1, 128)

    @property
    def adaptive_attacks(self) -> tuple[AdaptiveAttack, ...]:
        return (self.build_in_range_attack(against="detectors"), *super().adaptive_attacks)

    def build(self, model: DefendedClassifier) -> Detector:
        return _SiameseDetector(model.architecture.shape.channels, self)


class _SiameseDetector(Detector):
    # All images without masked values have the same score, and they may be nearly all of the validation images.
    min_threshold = 0.05

    def __init__(self, channels: int, settings: Siamese) -> None:
        super().__init__()
        self._settings = settings
        self.convolutions = nn.Sequential(
            nn.Conv2d(channels, settings.width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(settings.width, settings.width, 3, stride=2, padding=1),
            nn.ReLU(),
        ).to(memory_format=torch.channels_last)
        self.dense = nn.Linear(2 * settings.width, _EMBEDDING_SIZE)
        self.requires_grad_(False)

    def fit(self, model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int) -> None:
        """Reinitialize the network, and train it with a contrastive loss on clean images and L0 examples."""
        device = self.threshold.device
        shape = sample.images.shape[1:]
        with seed_global_rng(seed):
            self.load_state_dict(_SiameseDetector(shape[0], self._settings).state_dict())
        adv_images = _generate_l0_examples(model, sample.take(slice(None, None, _ATTACK_STRIDE)), device, seed)

        half_batch_size = min(_MAX_HALF_BATCH_SIZE, choose_batch_size(shape, device) // 2)
        step_count = max(_MIN_TRAINING_STEPS, _EPOCHS * len(adv_images) // _MAX_HALF_BATCH_SIZE)
        generator = torch.Generator().manual_seed(seed)
        optimizer = torch.optim.Adam(self.requires_grad_().parameters())
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / step_count)
            clean_indices = torch.randint(len(sample), (half_batch_size,), generator=generator)
            adv_indices = torch.randint(len(adv_images), (half_batch_size,), generator=generator)
            images = torch.cat([to_float_images(sample.images[clean_indices.numpy()], device), adv_images[adv_indices]])
            clean_distances, adv_distances = self._compute_distances(images).chunk(2)
            loss = (clean_distances.square() + (1 - adv_distances).relu().square()).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False)

    def measure(self, inputs: DetectorInput) -> Tensor:
        return self._compute_distances(inputs.images)

    def _compute_distances(self, images: Tensor) -> Tensor:
        difference = self._embed_images(images) - self._embed_images(self._settings.inpaint_images(images))
        return (difference.square().sum(1) + 1e-4).sqrt()

    def _embed_images(self, images: Tensor) -> Tensor:
        feature_maps = self.convolutions(4 * images - 2)
        embeddings: Tensor = self.dense(torch.cat([feature_maps.amax((2, 3)), feature_maps.sum((2, 3)) / 16], 1))
        return embeddings


def _generate_l0_examples(model: DefendedClassifier, data: Part, device: torch.device, seed: int) -> Tensor:
    """Generate L0 examples from `data`, alternating attacks by batch.

    The attacks target `model.network` alone, as an attacker who does not know of the defence would.
    """
    batch_size = min(choose_batch_size(data.images.shape[1:], device), max(1, len(data) // len(_STEPS_BY_ATTACK)))
    adv_batches = []
    for start, (attack, steps) in zip(range(0, len(data), batch_size), cycle(_STEPS_BY_ATTACK.items())):
        images = to_float_images(data.images[start : start + batch_size], device)
        with torch.no_grad():
            predictions = model.network(images).argmax(1)
        result = run_attack(attack, model.network, images, predictions, _TRAINING_THREAT, seed=seed, steps=steps)
        adv_batches.append(result.images)
    return torch.cat(adv_batches)
