"""The evaluator: for each image, the worst case over all threats and attacks.

`evaluate_robustness` splits a dataset into shards and calls `evaluate_shard` on each. `compute_accuracy_curve`
extends a result to other values of eps, and `estimate_robust_mask` is a cheap approximation for model selection.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hoplite_core.attacks.arsenal import AttackSchedule
from hoplite_core.attacks.balls import build_ball
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefenceSet, DefendedClassifier
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.evaluation.defence_metrics import UNFLAGGED_ATTACK_NAME, add_certificates, evaluate_with_rejection
from hoplite_core.evaluation.gradient_masking import (
    SurrogateModel,
    add_adaptive_surrogates,
    build_finite_difference_surrogate,
    select_surrogates,
)
from hoplite_core.evaluation.limited_knowledge import (
    GREY_BOX_STEPS,
    OBLIVIOUS_STEPS,
    LimitedKnowledgeAttackers,
    SuccessfulExamples,
)
from hoplite_core.evaluation.result import EvaluationResult, ShardResult
from hoplite_core.evaluation.schedules import MIN_CANDIDATES_PER_STAGE, MIN_LARGE_CANDIDATES_PER_STAGE, get_schedule
from hoplite_core.evaluation.search import (
    GROWTH_FACTOR,
    MAX_REPEATS,
    NEGLIGIBLE_FRACTION,
    PATIENCE,
    SOFT_MAX_REPEATS,
    AdversarialSearch,
)
from hoplite_core.evaluation.shard_cache import ShardCache
from hoplite_core.models.execution import (
    AdaptiveBatcher,
    choose_batch_size,
    disable_tf32,
    freeze_model,
    get_view_count,
    to_float_images,
)
from hoplite_core.threats import Threat

MAX_SHARD_IMAGES = 1000
MAX_SHARD_VALUES = 2**25
CURVE_EPS_MULTIPLIERS = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)

# Fractions of the images on which a weaker attack may succeed after a stronger one has failed.
_WARNING_FRACTION = 0.01
_FINITE_DIFFERENCE_FRACTION = 0.05

_QUICK_SETTINGS = {
    "apgd": {"steps": 15},
    "staircase": {"steps": 15},  # the stage name of `soft_bpda`
    "square": {"queries": 60},
    "sparse-rs": {"queries": 60},
    "sigma-zero": {"steps": 100},  # with 20 steps it has half the successes that it has with 300
    "patch": {"places": 3, "refinements": 1},
}


class ImageArray(Protocol):
    """NCHW images, as uint8 or as floats in [0,1]. They are read one slice at a time, so they may stay on disk."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, indices: slice, /) -> Any: ...


def evaluate_robustness(
    model: nn.Module,
    images: ImageArray,
    labels: Any,
    threats: Sequence[Threat],
    *,
    attacks: Sequence[str] | None = None,
    seed: int = 0,
    device: torch.device,
    cache_dir: Path | None = None,
    keep_images: bool = False,
    with_defence_metrics: bool = False,
    on_shard: Callable[[slice, ShardResult], None] | None = None,
) -> EvaluationResult:
    """Measure the clean and robust accuracy of `model`.

    The model, the inputs and the global random state are left unchanged.

    Args:
        model: Maps float32 images in [0,1] to logits. It must be on `device`.
        images: Shape (N, C, H, W).
        labels: The true class indices, as an array or tensor of shape (N,).
        threats: An image is robust only if it is robust under all of them.
        attacks: Attack names to run once each, instead of the default schedules.
        seed: Seeds the attacks.
        device: The device to attack on.
        cache_dir: A directory in which finished shards are stored, and from which a later call resumes.
        keep_images: Whether cached shards include their adversarial images.
        with_defence_metrics: For a `DefendedClassifier`, whether to also measure the accuracy against limited-knowledge
            attackers, the certified accuracy and the accuracy with rejection.
        on_shard: Called with each shard's slice and result.

    Returns:
        The outcome for each image.

    Raises:
        UsageError: There are no images, or none of `attacks` supports one of `threats`.
        HopliteError: The model's clean outputs are not finite, or a single image does not fit in GPU memory.
    """
    if not len(labels):
        raise UsageError("There are no images to evaluate: labels is empty.")
    settings = describe_evaluation_settings(threats, attacks)
    if isinstance(model, DefendedClassifier):
        settings |= describe_adaptive_attacks(model.defences)
    batcher = build_batcher(model, images.shape[1:], device)
    results = []
    for shard_slice, shard_seed in split_into_seeded_shards(len(labels), images.shape[1:], seed):
        shard_images = to_float_images(images[shard_slice], device)
        shard_labels = torch.tensor(labels[shard_slice].tolist(), dtype=torch.int64, device=device)
        run_shard = partial(
            evaluate_shard,
            model,
            shard_images,
            shard_labels,
            threats,
            shard_seed,
            attacks=attacks,
            batcher=batcher,
            with_defence_metrics=with_defence_metrics,
        )
        if cache_dir is None:
            shard = run_shard()
        else:
            shard_settings = [settings, shard_seed, with_defence_metrics]
            cache = ShardCache(cache_dir, keep_images)
            shard = cache.load_or_evaluate_shard(model, shard_images, shard_labels, threats, shard_settings, run_shard)
        results.append(shard.result)
        if on_shard:
            on_shard(shard_slice, shard)
    return EvaluationResult.concatenate(results)


def split_into_shards(image_count: int, image_shape: Sequence[int]) -> list[slice]:
    """Split `image_count` images into near-equal slices within `MAX_SHARD_IMAGES` and `MAX_SHARD_VALUES`.

    The slices bound memory use, and do not depend on the number of workers.
    """
    max_shard_size = max(1, min(MAX_SHARD_IMAGES, MAX_SHARD_VALUES // math.prod(image_shape)))
    boundaries = np.linspace(0, image_count, math.ceil(image_count / max_shard_size) + 1).round().astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def split_into_seeded_shards(image_count: int, image_shape: Sequence[int], seed: int) -> list[tuple[slice, int]]:
    """Return each slice of `split_into_shards` with the seed `seed + slice.start`."""
    return [(shard_slice, seed + shard_slice.start) for shard_slice in split_into_shards(image_count, image_shape)]


def evaluate_shard(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    threats: Sequence[Threat],
    seed: int,
    attacks: Sequence[str] | None = None,
    batcher: AdaptiveBatcher | None = None,
    with_defence_metrics: bool = False,
) -> ShardResult:
    """Evaluate one shard of float32 `images` in [0,1], on the model's device.

    See `evaluate_robustness` for the arguments. Passing the same `batcher` for every shard keeps a batch size that was
    reduced after an out-of-memory error.
    """
    batcher = batcher or build_batcher(model, images.shape[1:], images.device)
    with torch.inference_mode(False), torch.enable_grad(), freeze_model(model), disable_tf32():
        evaluation = _ShardEvaluation(model, images, labels, threats, seed=seed, attacks=attacks, batcher=batcher)
        attackers = None
        if isinstance(model, DefendedClassifier) and attacks is None:
            evaluation.surrogates = add_adaptive_surrogates(evaluation.surrogates, model)
            attackers = LimitedKnowledgeAttackers(
                model, images, labels, batcher, attack_all_images=with_defence_metrics
            )

        for threat in threats:
            if threat.eps == 0:
                continue
            robust_indices = evaluation.run_white_box_search(threat)
            if attackers:
                evaluation.run_limited_knowledge_attacks(attackers, threat, robust_indices)
        result = evaluation.build_result()

        if isinstance(model, DefendedClassifier) and attackers and with_defence_metrics:
            masks = attackers.get_robust_masks(evaluation.correct_mask, evaluation.robust_mask)
            result = replace(result, robust_by_attacker={name: mask.cpu().numpy() for name, mask in masks.items()})
            result = add_certificates(model, images, result, seed, batcher)
            if model.detectors:
                rejection = evaluate_with_rejection(model, images, result, evaluation.examples, seed, batcher)
                result = replace(result, with_rejection=rejection, warnings=result.warnings + rejection.warnings)
    return ShardResult(result, evaluation.adv_images.cpu().numpy())


class _ShardEvaluation:
    """The state of one shard's evaluation, accumulated over threats and surrogates.

    Attributes:
        surrogates: The models to attack, in order.
        correct_mask: The clean images that are classified correctly.
        robust_mask: The correct images on which no attack has succeeded under any threat.
        adv_images: Each image's first adversarial example or, if it has none, its latest lowest-margin candidate.
        examples: All successful examples by threat, in the order found.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        threats: Sequence[Threat],
        *,
        seed: int,
        attacks: Sequence[str] | None,
        batcher: AdaptiveBatcher,
    ) -> None:
        self._model = model
        self._images = images
        self._labels = labels
        self._seed = seed
        self._attacks = attacks
        self._batcher = batcher
        self._broken_by = {threat: np.full(len(labels), "", dtype=object) for threat in threats}
        self._warnings: list[str] = []
        self._converged = attacks is None  # selected attacks run once each, which does not test convergence

        self._clean_outputs = batcher.compute_outputs(model, images)
        if not self._clean_outputs.isfinite().all():
            raise HopliteError("The model's outputs for clean images are NaN or infinite. Check the model's weights.")
        self.correct_mask = self._clean_outputs.argmax(1) == labels
        self._correct_indices = self.correct_mask.nonzero()[:, 0]
        self.robust_mask = self.correct_mask.clone()
        self.adv_images = images.clone()
        self.examples: dict[Threat, list[SuccessfulExamples]] = {threat: [] for threat in threats}

        differentiable_surrogates = self._select_surrogates()
        self._has_gradients = bool(differentiable_surrogates)
        self.surrogates = [*differentiable_surrogates, build_finite_difference_surrogate(model, batcher)]

    def run_white_box_search(self, threat: Threat) -> Tensor:
        """Attack each of `surrogates` in order, and return the indices of the images that are robust to `threat`."""
        indices = self._correct_indices
        generator = torch.Generator(self._images.device).manual_seed(self._seed)
        needs_estimated_gradients = not self._has_gradients
        converged = True
        for surrogate in self.surrogates:
            if not len(indices):
                break
            if surrogate.has_estimated_gradients and not needs_estimated_gradients:
                continue  # finite differences are slow
            search = self._search_surrogate(surrogate, threat, indices, generator)
            self._record_search(search, surrogate, threat, indices)
            indices = indices[search.robust_mask]
            if self._attacks is None:
                needs_estimated_gradients = search.has_misleading_gradients or _exceeds_fraction(
                    search.black_box_success_count, len(self._correct_indices), _FINITE_DIFFERENCE_FRACTION
                )
                self._warn_if_gradients_masked(search, surrogate, threat)
            # A full search supersedes earlier ones, which a misleading surrogate may have slowed down.
            is_full_search = surrogate.schedule is None
            converged = search.converged and (converged or is_full_search)
        if len(indices) and not converged:
            self._converged = False
            self._warnings.append(
                f"Under {threat}, the search did not converge: attacks were still finding adversarial examples after "
                f"{MAX_REPEATS} repeats, so the true robust accuracy is lower."
            )
        return indices

    def run_limited_knowledge_attacks(
        self, attackers: LimitedKnowledgeAttackers, threat: Threat, robust_indices: Tensor
    ) -> None:
        """Run `attackers` under `threat`, and mark the images on which an attack succeeds as not robust."""
        for examples in attackers.run_attacks(threat, self._correct_indices, robust_indices, self._seed):
            self.examples[threat].append(examples)
            missed_indices = examples.indices[torch.isin(examples.indices, robust_indices)].tolist()
            self._broken_by[threat][missed_indices] = examples.attack
            is_first_success = self.robust_mask[examples.indices]
            self.adv_images[examples.indices[is_first_success]] = examples.adv_images[is_first_success]
            self.robust_mask[examples.indices] = False
            if _exceeds_fraction(len(missed_indices), len(self._correct_indices), _WARNING_FRACTION):
                self._converged = False
                self._warnings.append(
                    f"Under {threat}, a limited-knowledge attack succeeded where the white-box search failed, "
                    "so the true robust accuracy may be lower."
                )

    def build_result(self) -> EvaluationResult:
        return EvaluationResult(
            labels=self._labels.cpu().numpy(),
            predictions=self._clean_outputs.argmax(1).cpu().numpy(),
            broken_by={threat: attack_names.astype(np.str_) for threat, attack_names in self._broken_by.items()},
            warnings=tuple(dict.fromkeys(self._warnings)),
            converged=self._converged,
        )

    def _select_surrogates(self) -> list[SurrogateModel]:
        if not len(self._correct_indices):
            return []
        images = self._images[self._correct_indices]
        labels = self._labels[self._correct_indices]
        while True:
            try:
                return select_surrogates(self._model, images, labels, self._batcher.batch_size)
            except torch.OutOfMemoryError as error:
                self._batcher.halve_batch_size(self._batcher.batch_size, error)

    def _search_surrogate(
        self, surrogate: SurrogateModel, threat: Threat, indices: Tensor, generator: torch.Generator
    ) -> AdversarialSearch:
        images = self._images[indices]
        if surrogate.classify is self._model:
            clean_logits = self._clean_outputs[indices]
        else:
            clean_logits = self._batcher.compute_outputs(surrogate.classify, images)
        search = AdversarialSearch(
            self._model,
            surrogate,
            build_ball(images, threat),
            self._labels[indices],
            clean_logits=clean_logits,
            generator=generator,
            batcher=self._batcher,
        )
        if surrogate.schedule:
            search.run(surrogate.schedule.filter_by_threat(threat))
        else:
            search.run(get_schedule(threat, self._attacks, estimated_gradients=surrogate.has_estimated_gradients))
        return search

    def _record_search(
        self, search: AdversarialSearch, surrogate: SurrogateModel, threat: Threat, indices: Tensor
    ) -> None:
        success = ~search.robust_mask
        attack_names = [surrogate.attack_prefix + name if name else "" for name in search.broken_by]
        self._broken_by[threat][indices.tolist()] = attack_names
        replace_mask = self.robust_mask[indices]
        if surrogate.schedule:  # it may skip an image, whose candidate is then the clean image
            replace_mask &= success
        self.adv_images[indices[replace_mask]] = search.adv_images[replace_mask]
        self.robust_mask[indices] &= search.robust_mask
        self.examples[threat].append(
            SuccessfulExamples(UNFLAGGED_ATTACK_NAME, indices[success], search.adv_images[success])
        )
        if surrogate.warning:
            self._warnings.append(surrogate.warning)

    def _warn_if_gradients_masked(self, search: AdversarialSearch, surrogate: SurrogateModel, threat: Threat) -> None:
        if surrogate.has_estimated_gradients or surrogate.schedule:
            return
        if _exceeds_fraction(search.black_box_success_count, len(search.broken_by), _WARNING_FRACTION):
            self._warnings.append(
                f"Under {threat}, the model masks its gradients: random search succeeded where gradient attacks failed."
            )


def compute_accuracy_curve(
    model: nn.Module,
    images: ImageArray,
    result: EvaluationResult,
    threat: Threat,
    *,
    seed: int = 0,
    device: torch.device,
) -> list[tuple[float, float]]:
    """Return (eps, robust accuracy) pairs from 0 to twice `threat.eps`, reusing `result` at `threat.eps`.

    Below that eps only the non-robust images are attacked, and above it only the robust ones. A success also counts at
    every larger eps, so the curve never rises.
    """
    robust_counts = dict.fromkeys(_list_curve_eps(threat), 0)
    correct_mask = result.correct()
    known_robust_mask = result.robust(threat)
    for shard_slice, shard_seed in split_into_seeded_shards(result.image_count, images.shape[1:], seed):
        shard_images = to_float_images(images[shard_slice], device)
        shard_labels = torch.tensor(result.labels[shard_slice], device=device)
        robust_mask = correct_mask[shard_slice].copy()
        for eps in robust_counts:
            if eps == threat.eps:
                robust_mask = known_robust_mask[shard_slice].copy()
            else:
                undecided_mask = robust_mask if eps > threat.eps else robust_mask & ~known_robust_mask[shard_slice]
                indices = np.flatnonzero(undecided_mask).tolist()
                if indices:
                    shard = evaluate_shard(
                        model, shard_images[indices], shard_labels[indices], [replace(threat, eps=eps)], shard_seed
                    )
                    robust_mask[indices] = shard.result.robust()
            robust_counts[eps] += int(robust_mask.sum())
    return [(eps, count / result.image_count) for eps, count in robust_counts.items()]


def estimate_robust_mask(
    model: DefendedClassifier, part: Part, threats: Sequence[Threat], seed: int
) -> NDArray[np.bool_]:
    """Return a mask of the images in `part` that are robust to `threats` under shortened initial attack stages.

    The mask overestimates robust accuracy, so it is valid for comparing models but not for reports.
    """
    device = next(model.parameters()).device
    images = to_float_images(part.images, device)
    labels = torch.tensor(part.labels, device=device)
    batcher = build_batcher(model, images.shape[1:], device)
    generator = torch.Generator(device).manual_seed(seed)
    with freeze_model(model):
        clean_logits = batcher.compute_outputs(model, images)
        indices = (clean_logits.argmax(1) == labels).nonzero()[:, 0]
        for threat in threats:
            if threat.eps == 0:
                continue
            for surrogate in add_adaptive_surrogates([SurrogateModel(model)], model):
                if not len(indices):
                    break
                search = AdversarialSearch(
                    model,
                    surrogate,
                    build_ball(images[indices], threat),
                    labels[indices],
                    clean_logits=clean_logits[indices],
                    generator=generator,
                    batcher=batcher,
                )
                search.run(_shorten_schedule((surrogate.schedule or get_schedule(threat)).filter_by_threat(threat)))
                indices = indices[search.robust_mask]
    return np.isin(np.arange(len(part)), indices.cpu().numpy())


def describe_evaluation_settings(threats: Sequence[Threat], attacks: Sequence[str] | None = None) -> dict[str, Any]:
    """Serialize the attack schedules for `threats` and the convergence parameters to a dict for the report."""
    return {
        "schedules": {str(threat): get_schedule(threat, attacks).to_dict() for threat in threats},
        "schedules_without_gradients": {
            str(threat): get_schedule(threat, attacks, estimated_gradients=True).to_dict() for threat in threats
        },
        "fewest_per_round": MIN_CANDIDATES_PER_STAGE,
        "min_large_image_candidates": MIN_LARGE_CANDIDATES_PER_STAGE,
        "widening": GROWTH_FACTOR,
        "usual_repeats": SOFT_MAX_REPEATS,
        "negligible_fraction": NEGLIGIBLE_FRACTION,
        "max_repeats": MAX_REPEATS,
        "patience": PATIENCE,
    }


def describe_adaptive_attacks(defences: DefenceSet) -> dict[str, Any]:
    """Serialize the settings of the adaptive and limited-knowledge attacks on `defences` to a dict for the report."""
    return {
        "adaptive": {
            attack.name: attack.schedule.to_dict() if attack.schedule else None for attack in defences.adaptive_attacks
        },
        "unaware_steps": OBLIVIOUS_STEPS,
        "knows_method_steps": GREY_BOX_STEPS,
    }


def describe_curves(curves: Mapping[Threat, Sequence[tuple[float, float]]]) -> dict[str, list[dict[str, float]]]:
    """Serialize `curves`, the results of `compute_accuracy_curve` by threat, to a dict for the report."""
    return {
        str(threat): [{"eps": eps, "robust_accuracy": accuracy} for eps, accuracy in curve]
        for threat, curve in curves.items()
    }


def build_batcher(model: nn.Module, image_shape: Sequence[int], device: torch.device) -> AdaptiveBatcher:
    """Return a batcher with an efficient batch size for `model` on `device`."""
    return AdaptiveBatcher(choose_batch_size(image_shape, device, get_view_count(model)))


def _exceeds_fraction(count: int, total: int, fraction: float) -> bool:
    """Return whether `count` exceeds `max(2, fraction * total)`. In a small shard, a count of up to 2 is noise."""
    return count > max(2, fraction * total)


def _list_curve_eps(threat: Threat) -> list[float]:
    """Return the multiples of `threat.eps` that are valid for `threat.norm`, in increasing order."""
    values = [float(multiplier * threat.eps) for multiplier in CURVE_EPS_MULTIPLIERS]
    if threat.norm == "l0":
        return [float(round(eps)) for eps in values]
    if threat.norm in ("linf", "patch"):
        return [eps for eps in values if eps < 1]
    return values


def _shorten_schedule(schedule: AttackSchedule) -> AttackSchedule:
    stages = [
        replace(stage, settings={**stage.settings, **_QUICK_SETTINGS.get(stage.attack, {})})
        for stage in schedule.initial_stages
    ]
    return AttackSchedule(stages)
