"""Trapdoors (Shan et al. 2020): a secret backdoor for each class attracts attacks, which then match its signature.

The paper uses the cosine similarity to the mean features of images with the pattern, but clean images of that class
share most of those features. Here each signature is whitened by the clean features' covariance, which leaves only the
pattern's contribution.

Each trapdoor is a real backdoor. The patterns stay in the workspace, but a consumer can read the signatures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.arsenal import ALL_CANDIDATES, Attack, AttackSchedule, CustomAttackStage
from hoplite_core.attacks.attempt import Attempt, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.pgd import pgd
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import (
    AdaptiveAttack,
    DefendedClassifier,
    Detector,
    DetectorDefence,
    DetectorInput,
    ForwardOutput,
    Penalty,
    extract_features,
)
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.optim.config import BatchContext
from hoplite_core.threats import Threat

_SQUARES_PER_PATTERN = 6
_SQUARES_PER_COLUMN = 10  # of the grid from which a pattern's squares are sampled
_MIN_SQUARE_SIZE = 3
_WARMUP_FRACTION = 0.1  # of the run, so that the classes are learned first
_COVARIANCE_SHRINKAGE = 0.01
_MAX_NEURON_COUNT = 4096
_MIN_IMAGES_PER_SIGNATURE = 16


@dataclass(frozen=True)
class Trapdoor(DetectorDefence):
    """The similarity of the penultimate features to the signature of any trapdoor.

    Attributes:
        strength: The opacity with which a pattern is blended into an image.
        neurons: The fraction of the features, sampled at random, that is compared.
    """

    name = "trapdoor"
    modifies_weights = True
    has_secret = True

    strength: float = 0.1
    neurons: float = 1.0

    def __post_init__(self) -> None:
        self._check_range("strength", 0.01, 1)
        self._check_range("neurons", 0.01, 1)

    @property
    def adaptive_attacks(self) -> tuple[AdaptiveAttack, ...]:
        attack = Attack(f"{__name__}:attack_from_trapdoor", ("linf", "l2", "l1"), access="network")
        stage = CustomAttackStage("pgd", ALL_CANDIDATES, {"steps": 5}, per_target_class=True, custom_attack=attack)
        return (AdaptiveAttack("patterns", schedule=AttackSchedule([stage])), *super().adaptive_attacks)

    def build(self, model: DefendedClassifier) -> Detector:
        return TrapdoorDetector(model, self)


def attack_from_trapdoor(
    model: DefendedClassifier, ball: Ball, goal: Goal, *, generator: torch.Generator, steps: int
) -> Attempt:
    """Run PGD, starting from each image with the pattern of its target class."""
    (detector,) = model.get_components(TrapdoorDetector)
    assert goal.rivals is not None
    start = ball.project(detector.apply_patterns(ball.centres, goal.rivals))
    return pgd(model, ball, goal, start=start, steps=steps, first_step=0.5)


class TrapdoorDetector(Detector, Penalty):
    """Both the loss that trains the trapdoors into the network, and the detector of their signatures."""

    pattern_indices: Tensor  # (classes, pixels), into the flattened image
    pattern_colors: Tensor  # (classes, channels, pixels)
    neuron_indices: Tensor
    signatures: Tensor  # (classes, neurons)
    clean_similarities: Tensor  # of the mean clean features to each signature

    def __init__(self, model: DefendedClassifier, settings: Trapdoor) -> None:
        super().__init__()
        class_count, feature_count = model.last_layer[0].shape
        channels, height, width = model.architecture.shape
        self._strength = settings.strength
        pattern_indices = _sample_pattern_indices(class_count, height, width)
        neuron_count = min(max(2, math.ceil(settings.neurons * feature_count)), _MAX_NEURON_COUNT)
        self.register_buffer("pattern_indices", pattern_indices)
        self.register_buffer("pattern_colors", torch.rand(class_count, channels, pattern_indices.shape[1]).round())
        self.register_buffer("neuron_indices", torch.randperm(feature_count)[:neuron_count])
        self.register_buffer("signatures", torch.zeros(class_count, len(self.neuron_indices)))
        self.register_buffer("clean_similarities", torch.zeros(class_count))

    def apply_patterns(self, images: Tensor, targets: Tensor) -> Tensor:
        """Blend into each image the pattern of its class in `targets`."""
        pixels = images.flatten(2)
        indices = self.pattern_indices[targets][:, None].expand(-1, images.shape[1], -1)
        blended = pixels.gather(2, indices).lerp(self.pattern_colors[targets], self._strength)
        return pixels.scatter(2, indices, blended).view_as(images)

    def loss(self, model: DefendedClassifier, batch: BatchContext, output: ForwardOutput) -> Tensor:
        targets = torch.empty_like(batch.labels).random_(len(self.signatures), generator=batch.generator)
        logits = batch.model(self.apply_patterns(batch.images, targets))
        return (batch.progress / _WARMUP_FRACTION).clamp(max=1) * functional.cross_entropy(logits, targets)

    def fit(self, model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int) -> None:
        """Compute each signature as the linear discriminant between clean images and those with the pattern."""
        clean_features = extract_features(model, sample.images)[:, self.neuron_indices].double()
        clean_mean = clean_features.mean(0)
        covariance = clean_features.T.cov()
        covariance.diagonal().add_(_COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + 1e-12)
        pattern_means = [self._compute_mean_features(model, sample, target) for target in range(len(self.signatures))]
        shifts = torch.stack(pattern_means)[:, self.neuron_indices] - clean_mean
        signatures = torch.linalg.solve(covariance, shifts.T).T
        signatures /= (clean_features @ signatures.T).std(0).clamp(min=1e-12)[:, None]
        self.signatures.copy_(signatures)
        self.clean_similarities.copy_(signatures @ clean_mean)

    def measure(self, inputs: DetectorInput) -> Tensor:
        similarities = inputs.features.index_select(1, self.neuron_indices) @ self.signatures.T
        return (similarities - self.clean_similarities).amax(1)

    def _compute_mean_features(self, model: DefendedClassifier, sample: Part, target: int) -> Tensor:
        """Return the mean features of one slice of `sample`, with the pattern of the class `target`."""

        def compute_features(images: Tensor) -> Tensor:
            return model.features(self.apply_patterns(images, self.pattern_indices.new_full((len(images),), target)))

        image_count = max(_MIN_IMAGES_PER_SIGNATURE, len(sample) // len(self.signatures))
        indices = np.arange(target * image_count, (target + 1) * image_count) % len(sample)
        view_count = model.defences.view_count
        return compute_batched_outputs(model.device, compute_features, sample.images, indices, view_count).mean(0)


def _sample_pattern_indices(class_count: int, height: int, width: int) -> Tensor:
    """Sample a few squares of a grid for each class, and return their pixels' indices in the flattened image."""
    size = min(max(_MIN_SQUARE_SIZE, height // _SQUARES_PER_COLUMN), height, width)
    squares = torch.arange(height * width).view(height, width).unfold(0, size, size).unfold(1, size, size).flatten(0, 1)
    return squares[torch.rand(class_count, len(squares)).argsort(1)[:, :_SQUARES_PER_PATTERN]].flatten(1)
