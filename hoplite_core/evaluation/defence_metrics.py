"""Metrics that only some defences have: certified accuracy, and robust accuracy with rejection (Tramer 2022)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.attacks.arsenal import AttackSchedule
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.orthogonal_pgd import EvasionGoal
from hoplite_core.defences.base import Defence, DefendedClassifier
from hoplite_core.evaluation.gradient_masking import SurrogateModel
from hoplite_core.evaluation.limited_knowledge import SuccessfulExamples
from hoplite_core.evaluation.result import FLAGGED, OBLIVIOUS, EvaluationResult
from hoplite_core.evaluation.schedules import get_schedule
from hoplite_core.evaluation.search import AdversarialSearch
from hoplite_core.models.execution import AdaptiveBatcher
from hoplite_core.threats import Threat

UNFLAGGED_ATTACK_NAME = "unflagged"
"""In a result with rejection, the attack name of an example that ignored the detectors and still passed them."""


@torch.no_grad()
def add_certificates(
    model: DefendedClassifier, images: Tensor, result: EvaluationResult, seed: int, batcher: AdaptiveBatcher
) -> EvaluationResult:
    """Return a copy of `result` whose `certified` masks are computed from `model.defences` on `images`.

    Certified images were attacked like all others. A successful attack cancels the certificate and adds a warning.
    """
    labels = torch.tensor(result.labels, device=images.device)
    generator = torch.Generator(images.device).manual_seed(seed)

    def certify_images(defence: Defence, threat: Threat) -> NDArray[np.bool_] | None:
        batch_masks = batcher.map(
            lambda indices: defence.certify(model, images[indices], labels[indices], threat, generator),
            torch.arange(len(labels), device=images.device),
        )
        masks = [mask for mask in batch_masks if mask is not None]
        return torch.cat(masks).cpu().numpy() if masks else None

    certified = {}
    warnings = list(result.warnings)
    for defence in model.defences:
        for threat in result.broken_by:
            certified_mask = certify_images(defence, threat)
            if certified_mask is None:
                continue
            robust_mask = result.robust(threat)
            certified[threat] = certified_mask & robust_mask
            if (certified_mask & ~robust_mask).any():
                warnings.append(
                    f"Under {threat}, an attack succeeded on an image certified by {defence.name}. "
                    "That image is excluded from the certified accuracy."
                )
    return replace(result, certified=certified, warnings=tuple(warnings))


def evaluate_with_rejection(
    model: DefendedClassifier,
    images: Tensor,
    result: EvaluationResult,
    known_examples: Mapping[Threat, Sequence[SuccessfulExamples]],
    seed: int,
    batcher: AdaptiveBatcher,
) -> EvaluationResult:
    """Evaluate `model` on `images` with rejection of the inputs that its detectors flag.

    An image is robust if it is correct and unflagged when clean, and no attack finds a misclassified, unflagged
    example. Only the images that are not robust in `result` are attacked, starting from their `known_examples`.
    """

    def compute_logits_and_score(inputs: Tensor) -> Tensor:
        logits, detector_scores = model.forward_with_suspicion(inputs)
        return torch.cat([logits / model.defences.logit_scale, detector_scores[:, None]], 1)

    clean_outputs = batcher.compute_outputs(compute_logits_and_score, images)
    labels = torch.tensor(result.labels, device=images.device)
    predictions = np.where((clean_outputs[:, -1] > 0).cpu().numpy(), FLAGGED, result.predictions)
    correct_mask = predictions == result.labels
    oblivious_mask = correct_mask.copy()
    broken_by = {threat: np.full(len(labels), "", dtype=object) for threat in result.broken_by}
    warnings = []
    for threat, attack_names in broken_by.items():
        start_images = images.clone()
        # Reversed, so that the white-box search's examples, which were found first, overwrite the others.
        for attack_name, indices, adv_images in reversed(known_examples[threat]):
            if not len(indices):
                continue
            start_images[indices] = adv_images
            is_unflagged = batcher.compute_outputs(compute_logits_and_score, adv_images)[:, -1] <= 0
            unflagged_indices = indices[is_unflagged].cpu().numpy()
            attack_names[unflagged_indices] = attack_name
            if attack_name == OBLIVIOUS:
                oblivious_mask[unflagged_indices] = False
        attack_names[~correct_mask] = ""

        detected_indices = np.flatnonzero(correct_mask & ~result.robust(threat) & (attack_names == ""))
        if not len(detected_indices):
            continue
        indices = torch.tensor(detected_indices, device=images.device)
        search = AdversarialSearch(
            compute_logits_and_score,
            SurrogateModel(compute_logits_and_score),
            build_ball(images[indices], threat),
            labels[indices],
            clean_logits=clean_outputs[indices, :-1],
            generator=torch.Generator(images.device).manual_seed(seed),
            batcher=batcher,
            goal_type=EvasionGoal,
        )
        search.warm_start(UNFLAGGED_ATTACK_NAME, start_images[indices])
        for schedule in (*_get_evasion_schedules(model), get_schedule(threat)):
            search.run(schedule.filter_by_threat(threat))
        attack_names[detected_indices] = search.broken_by
        if not search.converged:
            warnings.append(
                f"Under {threat}, the search for examples that evade the detectors did not converge, "
                "so the true robust accuracy with rejection is lower."
            )
    return EvaluationResult(
        labels=result.labels,
        predictions=predictions,
        broken_by={threat: attack_names.astype(np.str_) for threat, attack_names in broken_by.items()},
        warnings=tuple(warnings),
        robust_by_attacker={OBLIVIOUS: oblivious_mask},
        converged=result.converged and not warnings,
    )


def _get_evasion_schedules(model: DefendedClassifier) -> list[AttackSchedule]:
    """Return the schedules of the adaptive attacks on `model` whose `against` is "detectors" or "both".

    The "detectors" schedules come first, because they have the highest success rate.
    """
    return [
        attack.schedule
        for target in ("detectors", "both")
        for attack in model.defences.adaptive_attacks
        if attack.against == target and attack.schedule
    ]
