"""Validation during training: checkpoint selection, detection of catastrophic overfitting, and temperature scaling.

Validation uses short attacks, so its accuracies are never reported as the model's robust accuracy.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.attacks.generation import QUICK_ATTACKS
from hoplite_core.attacks.runner import run_attack
from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import choose_batch_size, compute_batched_outputs, get_view_count, to_float_images
from hoplite_core.threats import Threat
from hoplite_core.training import distributed

_MIN_GAIN_OVER_MAJORITY = 0.02
_SCORE_DIFFERENCE_STD = 0.4  # per image, between the selection scores of two good checkpoints
_INVERSE_TEMPERATURE_GRID = [2 ** (exponent / 16) for exponent in range(-48, 81)]

type _AttackSpec = tuple[Threat, str, dict[str, Any]]  # the threat, the attack's name and its settings


class ValidationMetrics(NamedTuple):
    """The result of one validation.

    Attributes:
        step: The number of completed steps.
        elapsed_s: The training time so far.
        loss: The mean training loss since the previous validation.
        clean_accuracy: The accuracy on clean images.
        fgsm_accuracy: The accuracy under FGSM, or under the quick attack for threats that FGSM does not support.
        robust_accuracy: The accuracy under both FGSM and the quick attacks.
    """

    step: int
    elapsed_s: float
    loss: float
    clean_accuracy: float
    fgsm_accuracy: float
    robust_accuracy: float

    @property
    def selection_score(self) -> float:
        """The value that checkpoint selection maximizes."""
        return self.robust_accuracy + self.clean_accuracy / 2

    def shows_catastrophic_overfitting(self, image_count: int) -> bool:
        """Return whether the model is robust to FGSM but not to an iterative attack (Wong et al. 2020).

        `fgsm_accuracy - robust_accuracy` must exceed both two thirds of `fgsm_accuracy` and `2 / sqrt(image_count)`.
        """
        accuracy_gap = self.fgsm_accuracy - self.robust_accuracy
        return accuracy_gap > max(2 * self.fgsm_accuracy / 3, 2 / math.sqrt(image_count))


class CheckpointDecision(NamedTuple):
    """The training loop's response to a validation.

    Attributes:
        keep: Whether the current weights become the best checkpoint.
        roll_back: Whether to restore the best checkpoint.
        catastrophic_overfitting: Whether to add a step to the training attack.
    """

    keep: bool
    roll_back: bool
    catastrophic_overfitting: bool


def validate_model(model: nn.Module, data: Part, threats: Sequence[Threat]) -> tuple[float, float, float]:
    """Return the clean, FGSM and robust accuracy under the union of `threats`. Each worker attacks its shard."""
    device = next(model.parameters()).device
    shard = slice(distributed.get_rank(), None, distributed.get_world_size())
    shard_images = data.images[shard]
    shard_labels = data.labels[shard]
    batch_size = choose_batch_size(data.images.shape[1:], device, get_view_count(model))
    stages = _build_attack_stages(threats)
    correct_counts = torch.zeros(1 + len(stages), device=device)
    for start in range(0, len(shard_labels), batch_size):
        images = to_float_images(shard_images[start : start + batch_size], device)
        labels = torch.tensor(shard_labels[start : start + batch_size], device=device)
        with torch.no_grad():
            robust_mask = model(images).argmax(1) == labels
        correct_counts[0] += robust_mask.sum()
        for stage_index, attacks in enumerate(stages, 1):
            for threat, name, settings in attacks:
                images = images[robust_mask]
                labels = labels[robust_mask]
                robust_mask = ~run_attack(name, model, images, labels, threat, **settings).fooled
            correct_counts[stage_index] += robust_mask.sum()
    distributed.all_reduce_sum([correct_counts])
    clean_accuracy, fgsm_accuracy, robust_accuracy = (count / len(data) for count in correct_counts.tolist())
    return clean_accuracy, fgsm_accuracy, robust_accuracy


def measure_clean_accuracy(model: nn.Module, data: Part) -> float:
    """Return the accuracy of `model` on `data`. Each worker classifies its shard."""
    clean_accuracy, _, _ = validate_model(model, data, threats=[])
    return clean_accuracy


def _build_attack_stages(threats: Sequence[Threat]) -> tuple[list[_AttackSpec], list[_AttackSpec]]:
    """Return the attacks that measure `fgsm_accuracy`, and the further attacks that measure `robust_accuracy`."""
    fgsm_stage: list[_AttackSpec] = []
    iterative_stage: list[_AttackSpec] = []
    for threat in threats:
        quick_attack = (threat, *QUICK_ATTACKS[threat.norm])
        if threat.norm in get_attack("fgsm").norms:
            fgsm_stage.append((threat, "fgsm", {}))
            iterative_stage.append(quick_attack)
        else:  # counted in both accuracies, so that their gap measures only catastrophic overfitting
            fgsm_stage.append(quick_attack)
    return fgsm_stage, iterative_stage


def assess_checkpoint(
    metrics: ValidationMetrics, history: Sequence[ValidationMetrics], image_count: int, majority_fraction: float = 0.0
) -> CheckpointDecision:
    """Compare `metrics` with the best entry of `history`. On a statistical tie, the later checkpoint is kept.

    The selection score alone is not enough: catastrophic overfitting raises clean accuracy, and a model that always
    predicts the majority class cannot be attacked.

    Args:
        metrics: The checkpoint's validation result.
        history: The earlier validation results of the run.
        image_count: The number of validation images.
        majority_fraction: The fraction of those images in the largest class.
    """
    min_clean_accuracy = majority_fraction + _MIN_GAIN_OVER_MAJORITY
    is_overfitted = metrics.shows_catastrophic_overfitting(image_count)
    candidates = [
        earlier
        for earlier in history
        if earlier.clean_accuracy > min_clean_accuracy and not earlier.shows_catastrophic_overfitting(image_count)
    ]
    if not candidates:
        return CheckpointDecision(keep=True, roll_back=False, catastrophic_overfitting=is_overfitted)

    best = max(candidates, key=lambda candidate: candidate.selection_score)
    accuracy_drop = best.robust_accuracy - metrics.robust_accuracy
    has_regressed = accuracy_drop > max(best.robust_accuracy / 3, 1 / math.sqrt(image_count))
    min_score = best.selection_score - _SCORE_DIFFERENCE_STD / math.sqrt(image_count)
    matches_best = metrics.clean_accuracy > min_clean_accuracy and metrics.selection_score >= min_score
    return CheckpointDecision(
        keep=matches_best and not has_regressed,
        roll_back=has_regressed,
        catastrophic_overfitting=has_regressed or is_overfitted,
    )


def estimate_inverse_temperature(model: nn.Module, data: Part) -> float:
    """Return the logit scale that calibrates `model` on `data` (temperature scaling, Guo et al. 2017).

    Adversarial training and label smoothing both make a model underconfident.
    """
    device = next(model.parameters()).device
    logits = compute_batched_outputs(device, model, data.images, view_count=get_view_count(model))
    return fit_inverse_temperature(logits.cpu(), torch.tensor(data.labels))


def fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the scale of `logits` that minimizes the cross-entropy with `labels`.

    The labels are smoothed by one pseudo-error (Platt 1999), so that a small set with no errors has a finite optimum.
    """
    label_smoothing = 2 / (len(labels) + 2)

    def compute_loss(scale: float) -> float:
        return float(functional.cross_entropy(scale * logits, labels, label_smoothing=label_smoothing))

    return min(_INVERSE_TEMPERATURE_GRID, key=compute_loss)
