"""The hyperparameters of a training run, and the per-batch context that attacks, losses and penalties receive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hoplite_core.attacks.balls import Ball
from hoplite_core.images.types import ImageSize
from hoplite_core.models.execution import Classify
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.threats import Norm, Threat

RecipeName = Literal["stored", "consistency", "n-fgsm", "pgd", "trades", "fgsm-mix", "ensemble"]
type ResolutionSchedule = tuple[tuple[ImageSize, float], ...]

LP_NORMS: tuple[Norm, ...] = ("linf", "l2", "l1")
"""The norms that support projected gradient steps. L0, patch and spatial threats need other training attacks."""

MAX_VALIDATION_COUNT = 5

_LR_WARMUP_FRACTION = 0.05
_LR_DECAY_FRACTION = 0.9
_FINAL_LR_RATIO_WITH_EMA = 0.2


class AttackStrength(NamedTuple):
    """The settings of the training attack on one batch.

    Attributes:
        threat: The threat that the batch is attacked under.
        eps_scale: The multiplier on `threat.eps`.
        steps: The number of attack steps.
        step_size: The step size in units of eps, for attacks that continue from a stored perturbation.
        resolution: The size to which the batch is reduced, or None for the full size.
    """

    threat: Threat
    eps_scale: float
    steps: int
    step_size: float
    resolution: ImageSize | None = None


@dataclass(frozen=True, kw_only=True)
class BatchContext:
    """The inputs of the training attack, the loss and the penalties for one batch.

    Attributes:
        model: The forward function of the model being trained, from images to float32 logits.
        ball: The allowed perturbations, centred on the clean images and scaled by `attack_strength.eps_scale`.
        labels: The class indices, of shape (N,).
        initial_adv_images: The images plus their stored perturbations, not yet projected, of shape (N, C, H, W).
        attack_strength: The settings of the training attack.
        progress: The completed fraction of the run, as a scalar tensor so that CUDA graphs can read it.
        generator: The source of all random draws.
        logit_adjustment: The per-class offsets that the loss adds to the logits, so that rare classes need a larger
            margin.
        source_models: The frozen models that ensemble adversarial training attacks.
        teacher_probabilities: A teacher's probabilities for the clean images, which replace `labels` in the loss.
        replay_mask: True for the rows of `images` that are replayed adversarial examples.
    """

    model: Classify
    ball: Ball
    labels: Tensor
    initial_adv_images: Tensor
    attack_strength: AttackStrength
    progress: Tensor
    generator: torch.Generator
    logit_adjustment: Tensor
    source_models: Sequence[Classify] = ()
    teacher_probabilities: Tensor | None = None
    replay_mask: Tensor | None = None

    @property
    def images(self) -> Tensor:
        """The clean, augmented images in [0, 1], of shape (N, C, H, W)."""
        return self.ball.centres


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of one training run.

    Attributes:
        batch_size: The global batch size, over all workers.
        learning_rate: The peak learning rate.
        weight_decay: The decoupled weight decay.
        logit_adjustment: The offset that the loss adds to each class's logit.
        optimizer: "muon" uses Muon for the hidden matrices and Adam for the rest; "relative-muon" is its form for
            pretrained weights; "adam" uses AdamW throughout.
        recipe: The adversarial training recipe, or None for standard training.
        attack_steps: The number of steps of the training attack under Lp threats.
        step_size: The attack's step size in units of eps, for recipes that store perturbations.
        stored_perturbation_scale: The multiplier on a stored Lp perturbation when the next attack starts from it.
        eps_multiplier: The multiplier on eps under Lp threats, which compensates for a short attack.
        eps_warmup_fraction: The fraction of the run over which eps grows from 0.
        oversampled_threats: The threats, as `str(threat)`, that get every other step.
        eps_warmup_levels: The number of discrete eps values in the warm-up. Each is a separate CUDA graph.
        ema_rate: The weight of each step in the exponential moving average of the parameters; 1 disables it.
        awp: The size of the adversarial weight perturbation relative to each layer's norm; 0 disables it.
        augmentation: The data augmentation.
        anchor_weight: The weight of the loss that keeps the features close to the pretrained model's.
        resolution_schedule: The reduced resolutions of the run's first phases, each with the progress at its end.
        min_micro_batch_size: The smallest part of a batch that gets a CPU thread of its own.
        validation_count: The number of validations, evenly spaced over the run.
        bfloat16: Whether the network runs under bfloat16 autocast.
        cuda_graphs: Whether steps on a GPU are replayed from CUDA graphs.
    """

    batch_size: int
    learning_rate: float
    weight_decay: float
    logit_adjustment: tuple[float, ...]
    optimizer: Literal["muon", "relative-muon", "adam"] = "muon"
    recipe: RecipeName | None = "stored"
    attack_steps: int = 1
    step_size: float = 1.0
    stored_perturbation_scale: float = 1.0
    eps_multiplier: float = 1.0
    eps_warmup_fraction: float = 0.0
    oversampled_threats: tuple[str, ...] = ()
    eps_warmup_levels: int = 12
    ema_rate: float = 1.0
    awp: float = 0.0
    augmentation: Augmentation = field(default_factory=Augmentation)
    anchor_weight: float = 0.0
    resolution_schedule: ResolutionSchedule = ()
    min_micro_batch_size: int = 32
    validation_count: int = MAX_VALIDATION_COUNT
    bfloat16: bool = False
    cuda_graphs: bool = True

    def get_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress` in [0, 1], under a linear warm-up and a linear decay."""
        final_ratio = _FINAL_LR_RATIO_WITH_EMA if self.ema_rate < 1 else 0.0
        warmup_ratio = 0.01 + progress / _LR_WARMUP_FRACTION
        decay_ratio = final_ratio + (1 - final_ratio) * (1 - progress) / _LR_DECAY_FRACTION
        return self.learning_rate * min(warmup_ratio, 1, decay_ratio)

    def build_threat_schedule(self, threats: Sequence[Threat]) -> list[Threat]:
        """Return one period of the cyclic order in which batches are assigned to `threats`."""
        oversampled = [threat for threat in threats if str(threat) in self.oversampled_threats]
        others = [threat for threat in threats if threat not in oversampled]
        if not 0 < len(oversampled) < len(others):
            return list(threats)
        return [threat for pair in zip(others, cycle(oversampled)) for threat in pair]

    def get_attack_strength(
        self, progress: float, threat: Threat, epochs: float, extra_steps: int = 0, max_eps_scale: float = 1.0
    ) -> AttackStrength:
        """Return the eps scale, step count and step size of the training attack under `threat` at `progress`.

        Args:
            progress: The completed fraction of the run.
            threat: The threat that the batch is attacked under.
            epochs: The number of times that each image has been attacked under `threat`.
            extra_steps: The attack steps added after catastrophic overfitting.
            max_eps_scale: The fraction of eps that the warm-up grows to.
        """
        eps_scale = max_eps_scale
        if self.eps_warmup_fraction:
            level = math.floor(self.eps_warmup_levels * progress / self.eps_warmup_fraction)
            eps_scale *= min(1, (level + 0.5) / self.eps_warmup_levels)
        if threat.norm not in LP_NORMS:
            return AttackStrength(threat, eps_scale, steps=1 + extra_steps, step_size=0)
        # Small steps refine a stored perturbation, but in the first epochs there is none to refine.
        step_size = max(self.step_size, 1 / (1 + math.floor(epochs)))
        resolution = next((size for size, end in self.resolution_schedule if progress < end), None)
        steps = self.attack_steps + extra_steps
        return AttackStrength(threat, eps_scale * self.eps_multiplier, steps, step_size, resolution)
