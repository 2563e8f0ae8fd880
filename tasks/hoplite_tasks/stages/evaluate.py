"""The evaluate stage: attack the challenger on the test and gate splits, and its baselines on the gate split.

The functions whose names end in `_on_worker` run on a Ray worker, and receive a model as its serialized weights.
"""

import io
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.budget import MIN_IMAGES, EvaluationCost, list_image_counts, select_image_count
from hoplite_core.evaluation.corruptions import compute_corruption_metrics
from hoplite_core.evaluation.evaluator import (
    compute_accuracy_curve,
    describe_curves,
    evaluate_shard,
    split_into_seeded_shards,
)
from hoplite_core.evaluation.result import EvaluationResult, compute_wilson_interval
from hoplite_core.evaluation.sampling import sample_images, select_stratified_indices
from hoplite_core.lifecycle.baselines import Baseline, list_baselines
from hoplite_core.lifecycle.changes import find_changes_since
from hoplite_core.lifecycle.evaluation_cache import EvaluationCache
from hoplite_core.lifecycle.regressions import MIN_CLASS_IMAGES
from hoplite_core.lifecycle.replay import ReplaySelection
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import Challenger, ChallengerEvaluation, SubmissionAccuracy
from hoplite_core.models.execution import compute_batched_outputs, disable_tf32, get_default_device, to_float_images
from hoplite_core.reports.gallery import GalleryItem, build_gallery, select_gallery_items
from hoplite_core.reports.image_table import build_image_table, hash_images
from hoplite_core.threats import Threat
from hoplite_core.utils.progress import ProgressEvent, log_result, report_progress, scope_progress
from hoplite_core.workspace.run_directory import EVALUATION_FILE, GALLERY_FILE, PER_IMAGE_FILE
from hoplite_tasks.executor import Executor, PendingResult
from hoplite_tasks.stages.pretrained import load_pretrained_weights
from hoplite_tasks.stages.sizing import get_evaluation_budget, measure_evaluation_cost

MAX_SAVED_ADV_IMAGES = 64
_RESERVED_GATE_IMAGES_PER_CLASS = 10
_PRIORITY_TEST_IMAGES = 300  # a 95% interval is then under 6 points each way
_MIN_COMPARISON_IMAGES = 200  # on fewer, chance alone often exceeds the gate's tolerance
# A curve has five more points, so on a fifth of the test images it costs about as much as the evaluation.
_CURVE_SUBSAMPLING = 5
_MIN_CURVE_IMAGES = 20
_MAX_CURVE_BUDGET_FRACTION = 0.2  # of the training budget


class AttackOutput(NamedTuple):
    result: EvaluationResult
    adv_images: NDArray[np.float32]  # of the first `MAX_SAVED_ADV_IMAGES` images
    gallery: list[GalleryItem]


@dataclass(frozen=True)
class PendingAttack:
    """An evaluation whose shards have been submitted to workers."""

    hoplite: str
    shards: Sequence[PendingResult[AttackOutput]]
    groups: NDArray[np.int64]

    def wait_for_output(self, activity: str) -> AttackOutput:
        """Wait for all shards and join their outputs. `activity` is the progress message."""
        outputs = []
        for index, shard in enumerate(self.shards):
            report_progress(ProgressEvent(activity, index / len(self.shards) if index else None))
            with scope_progress(self.hoplite, activity):
                outputs.append(shard.result())
        result = EvaluationResult.concatenate([output.result for output in outputs])
        return AttackOutput(
            result=replace(result, groups=self.groups),
            adv_images=outputs[0].adv_images,
            gallery=select_gallery_items(item for output in outputs for item in output.gallery),
        )


class _CachedAttack:
    """An evaluation that attacks only the images of `part` whose results are not in `cache`."""

    def __init__(
        self,
        context: RunContext,
        executor: Executor,
        cache: EvaluationCache,
        weights: bytes,
        part: Part,
        threats: Sequence[Threat],
    ) -> None:
        self._cache = cache
        self._part = part
        self._cached = cache.load(weights, threats)
        self._missing_images = self._cached.select_missing_images(part)
        self._attack = submit_attacks(context, executor, weights, self._missing_images, threats)

    def wait_for_result(self, activity: str) -> EvaluationResult:
        evaluation = self._cached
        if len(self._missing_images):
            evaluation = evaluation.add_result(self._missing_images, self._attack.wait_for_output(activity).result)
        result = evaluation.get_result(self._part)
        self._cache.save(evaluation.name, self._part, result)
        return result


class _BaselineAttack(NamedTuple):
    baseline: Baseline
    gate_indices: NDArray[np.intp]
    attack: _CachedAttack


def evaluate_challenger(
    context: RunContext, executor: Executor, dataset: Dataset, challenger: Challenger, replay: ReplaySelection
) -> ChallengerEvaluation:
    """Evaluate the challenger, its baselines and any pretrained model, and write the per-image results."""
    start_time = time.perf_counter()
    weights = challenger.training.weights
    cache = EvaluationCache(context)
    cost = measure_evaluation_cost(context, executor, dataset, weights, challenger.validation_accuracy)
    has_detectors = challenger.training.model.defences.detector_count > 0
    test_count, gate_count = _select_image_counts(context, dataset, cache, cost, has_detectors=has_detectors)
    test_images = sample_images(dataset.test, test_count)
    gate_images = sample_images(dataset.gate, gate_count, min_per_class=_RESERVED_GATE_IMAGES_PER_CLASS)

    # Everything is submitted before anything is awaited, so that no worker is idle.
    test_attack = submit_attacks(context, executor, weights, test_images, context.threats, for_report=True)
    gate_attack = _CachedAttack(context, executor, cache, weights, gate_images, context.threats)
    corruptions = executor.submit_task(
        measure_corruptions_on_worker, weights, test_images, context.seed, stage="evaluate"
    )
    pretrained_attack = None
    if pretrained_weights := load_pretrained_weights(context, executor, dataset):
        pretrained_attack = _CachedAttack(context, executor, cache, pretrained_weights, test_images, context.threats)
    baseline_attacks = _submit_baseline_attacks(context, executor, cache, dataset, gate_images)

    test_output = test_attack.wait_for_output(f"attacking {len(test_images):,} test images")
    gate_result = gate_attack.wait_for_result(f"attacking {len(gate_images):,} gate images")
    comparisons = {}
    for baseline, gate_indices, attack in baseline_attacks:
        number = baseline.release.number
        baseline_result = attack.wait_for_result(f"attacking release {number} on the gate images")
        comparisons[number] = baseline.compare_results(baseline_result, gate_result.select_images(gate_indices))
    pretrained_result = None
    if pretrained_attack:
        pretrained_result = pretrained_attack.wait_for_result("attacking the pretrained model")
    cache.delete_unused_entries()

    _write_per_image_results(context, dataset, test_images, test_output, pretrained_result)
    _log_accuracies(challenger, test_output.result, pretrained_result)
    corruption_metrics = corruptions.result()
    submission_accuracy = _evaluate_submissions(context, executor, dataset, weights, replay)
    return ChallengerEvaluation(
        test_images=test_images,
        test=test_output.result,
        adv_images=test_output.adv_images,
        gate=gate_result,
        comparisons=comparisons,
        duration_s=time.perf_counter() - start_time,
        pretrained=pretrained_result,
        corruption_metrics=corruption_metrics,
        cost=cost,
        submission_accuracy=submission_accuracy,
    )


def compute_eps_curves(
    context: RunContext, executor: Executor, weights: bytes, evaluation: ChallengerEvaluation
) -> dict[str, Any] | None:
    """Return the robust accuracy as a function of eps for each threat, as it is stored in the report.

    Returns None if the evaluation has left too little of its budget.
    """
    image_count = _select_curve_image_count(context, evaluation)
    if not image_count:
        log_result("no time is left for the accuracy against eps: `hoplite audit --curve` measures it")
        return None
    report_progress(ProgressEvent("measuring accuracy against eps"))
    part = evaluation.test_images
    indices = select_stratified_indices(part.labels, np.array(part.hashes), image_count)
    result = evaluation.test.select_images(indices)
    task_by_threat = {
        threat: executor.submit_task(
            compute_curve_on_worker, weights, part.images[indices], result, context.seed, threat, stage="evaluate"
        )
        for threat in context.threats
        if threat.eps
    }
    curves = {threat: task.result() for threat, task in task_by_threat.items()}
    return {"images": len(indices), "threats": describe_curves(curves)}


def submit_attacks(
    context: RunContext,
    executor: Executor,
    weights: bytes,
    part: Part,
    threats: Sequence[Threat],
    *,
    for_report: bool = False,
) -> PendingAttack:
    """Start evaluating the model serialized in `weights` on `part` under `threats`, with one task for each shard.

    The gate compares only labels. With `for_report`, the detectors, the limited-knowledge attackers and the gallery
    are evaluated too.
    """
    shards = [
        executor.submit_task(
            run_attacks_on_worker,
            weights,
            part.images[indices],
            part.labels[indices],
            threats,
            seed,
            for_report,
            stage="evaluate",
        )
        for indices, seed in split_into_seeded_shards(len(part), part.images.shape[1:], context.seed)
    ]
    return PendingAttack(context.name, shards, part.groups)


def count_correct_predictions(
    executor: Executor, weights: bytes, images: NDArray[np.uint8], labels: NDArray[np.int64]
) -> int:
    """Return how many of `images` the model serialized in `weights` classifies as their `labels`."""
    return executor.submit_task(count_correct_predictions_on_worker, weights, images, labels, stage="evaluate").result()


@disable_tf32()  # an adversarial example is so close to the decision boundary that TF32 rounding can undo it
def run_attacks_on_worker(
    weights: bytes,
    images: NDArray[np.uint8],
    labels: NDArray[np.int64],
    threats: Sequence[Threat],
    seed: int,
    for_report: bool,
) -> AttackOutput:
    device = get_default_device()
    model = _load_model(weights, seed, with_detectors=for_report)
    batch = to_float_images(images, device)
    shard = evaluate_shard(
        model, batch, torch.tensor(labels, device=device), threats, seed, with_defence_metrics=for_report
    )
    classify = partial(compute_batched_outputs, device, model, view_count=model.defences.view_count)
    gallery = build_gallery(batch.cpu().numpy(), shard, classify) if for_report else []
    return AttackOutput(shard.result, shard.adv_images[:MAX_SAVED_ADV_IMAGES], gallery)


def compute_curve_on_worker(
    weights: bytes, images: NDArray[np.uint8], result: EvaluationResult, seed: int, threat: Threat
) -> list[tuple[float, float]]:
    model = _load_model(weights, seed, with_detectors=False)
    return compute_accuracy_curve(model, images, result, threat, seed=seed, device=get_default_device())


@disable_tf32()
def count_correct_predictions_on_worker(weights: bytes, images: NDArray[np.uint8], labels: NDArray[np.int64]) -> int:
    device = get_default_device()
    model = deserialize_classifier(weights).to(device)
    logits = compute_batched_outputs(device, model, images, view_count=model.defences.view_count)
    return int((logits.argmax(1).cpu().numpy() == labels).sum())


def measure_corruptions_on_worker(weights: bytes, part: Part, seed: int) -> dict[str, Any]:
    return compute_corruption_metrics(deserialize_classifier(weights).to(get_default_device()), part, seed)


def _load_model(weights: bytes, seed: int, *, with_detectors: bool) -> DefendedClassifier:
    model = deserialize_classifier(weights).to(get_default_device())
    return model if with_detectors else model.set_defences(model.defences.exclude_detectors(), seed)


def _select_image_counts(
    context: RunContext, dataset: Dataset, cache: EvaluationCache, cost: EvaluationCost | None, *, has_detectors: bool
) -> tuple[int, int]:
    """Return the numbers of test and of gate images whose evaluation, for all models, fits the evaluation budget.

    The time beyond the minimum counts goes first to `_PRIORITY_TEST_IMAGES` test images, and then to both splits.
    """
    max_count = context.settings.evaluation_images
    if cost is None:
        return max_count, max_count
    baselines = list_baselines(context)
    cached_counts = [
        len(cache.load(context.read_weights(baseline.release), baseline.threats).image_keys) for baseline in baselines
    ]
    max_counts = (min(max_count, len(dataset.test)), min(max_count, len(dataset.gate)))

    def estimate_duration_s(test_count: int, gate_count: int) -> float:
        duration_s = sum(cost.estimate_duration_s(count, context.threats) for count in (test_count, gate_count))
        if has_detectors:
            duration_s += cost.estimate_rejection_duration_s(test_count, context.threats)
        if context.pretrained:  # it is expected to have no robust images
            duration_s += replace(cost, robust_fraction=0).estimate_duration_s(test_count, context.threats)
        for baseline, cached_count in zip(baselines, cached_counts, strict=True):
            duration_s += cost.estimate_duration_s(max(0, gate_count - cached_count), baseline.threats)
        return duration_s

    if baselines:  # a class's loss of robust accuracy is significant only on five images or more
        min_gate_count = max(_MIN_COMPARISON_IMAGES, _RESERVED_GATE_IMAGES_PER_CLASS * len(dataset.classes))
    else:
        min_gate_count = max(MIN_IMAGES, MIN_CLASS_IMAGES * len(dataset.classes))
    requests = [(count, min_gate_count) for count in list_image_counts(MIN_IMAGES, _PRIORITY_TEST_IMAGES)]
    requests += [
        (max(count, _PRIORITY_TEST_IMAGES), max(count, min_gate_count))
        for count in list_image_counts(MIN_IMAGES, max(max_counts))
    ]
    candidates = [(min(test, max_counts[0]), min(gate, max_counts[1])) for test, gate in requests]
    budget_s = get_evaluation_budget(context)
    counts = max((counts for counts in candidates if estimate_duration_s(*counts) <= budget_s), default=candidates[0])
    duration_s = estimate_duration_s(*counts)
    if counts != max_counts or duration_s > budget_s:
        log_result(
            f"evaluating {counts[0]:,} test and {counts[1]:,} gate images, the "
            f"{'minimum' if duration_s > budget_s else 'most that fit'}: about {duration_s:.0f} s, "
            f"with an evaluation_budget of {budget_s:.0f} s"
        )
    return counts


def _select_curve_image_count(context: RunContext, evaluation: ChallengerEvaluation) -> int:
    """Return the number of test images for the curves, or 0 if not even `_MIN_CURVE_IMAGES` fit the time left."""
    max_count = max(_MIN_CURVE_IMAGES, evaluation.test.image_count // _CURVE_SUBSAMPLING)
    cost = evaluation.cost
    if cost is None:
        return max_count
    budget_s = min(
        get_evaluation_budget(context) - evaluation.duration_s, _MAX_CURVE_BUDGET_FRACTION * context.settings.budget
    )

    def estimate_duration_s(count: int) -> float:
        return cost.estimate_curve_duration_s(count, context.threats)

    count = select_image_count(estimate_duration_s, budget_s, min_count=_MIN_CURVE_IMAGES, max_count=max_count)
    return count if estimate_duration_s(count) <= budget_s else 0


def _submit_baseline_attacks(
    context: RunContext, executor: Executor, cache: EvaluationCache, dataset: Dataset, gate_images: Part
) -> list[_BaselineAttack]:
    """Start evaluating on `gate_images` each baseline that has a class in common with `dataset`."""
    attacks = []
    for baseline in list_baselines(context):
        indices = baseline.select_indices(dataset, gate_images)
        if len(indices):
            images = baseline.convert_images(context, dataset, gate_images.take(indices))
            weights = context.read_weights(baseline.release)
            attack = _CachedAttack(context, executor, cache, weights, images, baseline.threats)
            attacks.append(_BaselineAttack(baseline, indices, attack))
    return attacks


def _evaluate_submissions(
    context: RunContext, executor: Executor, dataset: Dataset, weights: bytes, replay: ReplaySelection
) -> SubmissionAccuracy | None:
    champion = context.get_compatible_champion(dataset)
    images = replay.held_out_images
    labels = replay.held_out_labels
    if champion is None or not len(labels):
        return None
    return SubmissionAccuracy(
        example_count=len(labels),
        challenger_correct=count_correct_predictions(executor, weights, images, labels),
        champion_correct=count_correct_predictions(executor, context.read_weights(champion), images, labels),
        has_new_batch=bool(find_changes_since(champion, context, replay.store_index).batch_ids),
    )


def _write_per_image_results(
    context: RunContext, dataset: Dataset, part: Part, output: AttackOutput, pretrained: EvaluationResult | None
) -> None:
    arrays: dict[str, Any] = {
        "images": part.images,
        "labels": part.labels,
        "paths": part.paths,
        "predictions": output.result.predictions,
        "robust": output.result.robust(),
        "attacked_images": output.adv_images,
    }
    if pretrained:
        arrays |= {"predictions_before": pretrained.predictions, "robust_before": pretrained.robust()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    context.directory.write_file(EVALUATION_FILE, buffer.getvalue())
    table = build_image_table(output.result, dataset.classes, part.paths, hash_images(part.images))
    context.directory.write_file(PER_IMAGE_FILE, table)
    context.directory.write_file(GALLERY_FILE, json.dumps(output.gallery).encode())


def _log_accuracies(challenger: Challenger, result: EvaluationResult, pretrained: EvaluationResult | None) -> None:
    if pretrained:
        log_result(f"before: {pretrained.clean_accuracy:.1%} clean, {pretrained.robust_accuracy:.1%} robust")
    low, high = compute_wilson_interval(result.robust(), result.groups)
    log_result(
        f"{result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust on {result.image_count:,} test images "
        f"(95% interval {low:.1%} to {high:.1%})"
    )
    if challenger.training.model.defences.adaptive_attacks:
        accuracies = result.accuracy_by_attacker
        log_result(
            f"{accuracies['unaware']:.1%} robust against an oblivious attacker, "
            f"{accuracies['knows_method']:.1%} against a grey-box attacker"
        )
    for threat, accuracy in result.certified_accuracy.items():
        log_result(f"{accuracy:.1%} certified under {threat}")
    if with_rejection := result.with_rejection:
        log_result(
            f"its detectors flag {with_rejection.false_positive_rate:.1%} of clean images; "
            f"with rejection it is {with_rejection.robust_accuracy:.1%} robust"
        )
    for warning in result.warnings:
        log_result(warning)
