"""Detection of wrong preprocessing, which lowers a model's accuracy for a reason unrelated to robustness.

The clean accuracy is compared with that under other normalizations and other class orders.
"""

import math
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from hoplite_core.audit.groups import compute_grouping_hashes, find_groups
from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.audit.normalization_search import (
    NormalizationCandidate,
    find_improvements,
    list_candidates,
    predict_labels,
)
from hoplite_core.audit.preprocessing import Normalization
from hoplite_core.audit.warning_collector import WarningCollector
from hoplite_core.errors import HopliteError
from hoplite_core.evaluation.evaluator import ImageArray
from hoplite_core.evaluation.paired_test import compute_paired_p_value, sum_gains_by_group
from hoplite_core.models.execution import to_float_images
from hoplite_core.reports.image_table import hash_images

MAX_SAMPLE_SIZE = 1000
_MIN_BATCH_SIZE = 5
_MAX_BATCH_SIZE = 500
_MAX_RETESTED_CANDIDATES = 3
_MAX_LISTED_CLASSES = 20

# An alternative is better if it gains this much accuracy, and this many standard errors since several are tried.
_MIN_GAIN = 0.03
_MIN_STANDARD_ERRORS = 3
_MIN_ALTERNATIVE_ACCURACY = 0.4  # even an untrained model is more accurate under some alternatives than under others

# Below these thresholds a better normalization is a warning instead of an error. The skill score is 0 for always
# predicting the majority class, and 1 for no errors.
_SIGNIFICANCE_LEVEL = 0.05  # family-wise, over all candidates
_MIN_SKILL = 0.4
_MANY_CLASSES_MAJORITY_FRACTION = 0.2  # with a smaller majority class, _MIN_SKILL does not apply
_MIN_FITTED_SKILL = 0.75
_MIN_FITTED_GAIN = 0.1

_NEAR_CHANCE_FRACTION = 0.15  # of the interval from chance to 100% accuracy

type _Labels = NDArray[np.int64]
type _Mask = NDArray[np.bool_]  # whether each image is classified correctly


class ExplicitSettings(NamedTuple):
    """The settings that were specified rather than assumed.

    A better alternative to one of them is only a warning, because the images may be unusual or adversarial.
    """

    has_class_order: bool
    normalization_fields: Collection[str]


class DiagnosticSample(NamedTuple):
    """The first batch of a random sample of the data.

    Attributes:
        images: Float NCHW images.
        labels: Their output indices.
        load_more: Yields the remaining batches, for differences too small to test on the first.
        get_groups: Returns the near-duplicate group of each image, over all batches in order.
    """

    images: Tensor
    labels: _Labels
    load_more: Callable[[], Iterator[tuple[Tensor, _Labels]]]
    get_groups: Callable[[], NDArray[np.int64]]

    @classmethod
    def from_images(
        cls,
        images: ImageArray,
        labels: _Labels,
        sequence_ids: Sequence[str],
        max_batch_values: int,
        device: torch.device,
    ) -> DiagnosticSample:
        """Sample up to `MAX_SAMPLE_SIZE` images with a fixed seed, and load the first batch."""
        batch_size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, max_batch_values // math.prod(images.shape[1:])))
        shuffled = np.random.default_rng(0).permutation(len(labels))[:MAX_SAMPLE_SIZE]
        index_batches = [np.sort(shuffled[start : start + batch_size]) for start in range(0, len(shuffled), batch_size)]

        def load_batch(indices: NDArray[np.int64]) -> tuple[Tensor, _Labels]:
            slices = [to_float_images(images[index : index + 1], device) for index in indices.tolist()]
            return torch.cat(slices), labels[indices]

        @cache
        def get_groups() -> NDArray[np.int64]:
            content_hashes = []
            perceptual_hash_batches = []
            for batch, _ in map(load_batch, index_batches):
                pixels = batch.cpu().numpy()
                content_hashes += hash_images(pixels)
                perceptual_hash_batches += compute_grouping_hashes(pixels)
            indices = np.concatenate(index_batches).tolist()
            sampled_ids = [sequence_ids[index] for index in indices] if sequence_ids else []
            groups = find_groups(content_hashes, sampled_ids, perceptual_hash_batches)
            return np.arange(len(content_hashes)) if groups is None else groups

        return cls(*load_batch(index_batches[0]), lambda: map(load_batch, index_batches[1:]), get_groups)


class _Comparison(NamedTuple):
    """Results for the same images under the current normalization, and under each more accurate candidate."""

    labels: _Labels
    predictions: _Labels
    candidate_masks: Mapping[NormalizationCandidate, _Mask]
    tested_count: int = 0  # including the candidates that were not more accurate

    @property
    def correct_mask(self) -> _Mask:
        mask: _Mask = self.predictions == self.labels
        return mask

    def is_conclusive(self, candidate: NormalizationCandidate, sample: DiagnosticSample) -> bool:
        """Return whether `candidate` is significantly more accurate than the current normalization.

        The paired test has one observation per near-duplicate group of `sample`, and a Bonferroni correction.
        """
        groups = sample.get_groups()[: len(self.labels)]
        gains = sum_gains_by_group(self.candidate_masks[candidate], self.correct_mask, groups)
        return compute_paired_p_value(gains) <= _SIGNIFICANCE_LEVEL / self.tested_count


class _Alternative(NamedTuple):
    """Another preprocessing under which the model may be more accurate."""

    correct_mask: _Mask
    description: str
    hint: str
    confirming_options: str  # with which the user keeps the current preprocessing
    is_error: bool = False


def diagnose_preprocessing(
    model: NormalizedModel,
    sample: DiagnosticSample,
    *,
    class_names: Sequence[str],
    explicit: ExplicitSettings,
    default_normalization: Normalization,
    collector: WarningCollector,
    for_release: bool = False,
) -> None:
    """Compare the clean accuracy of `model` on `sample` with the accuracy under other class orders and normalizations.

    `model` is reset to `default_normalization` if that is significantly better than the one from its metadata.

    Raises:
        HopliteError: A normalization that `explicit` allows is significantly better. Or another class order doubles
            the accuracy or, with `for_release`, is significantly better.
    """
    comparison = _compare_normalizations(model, sample, explicit, default_normalization)
    significant = _select_significant_candidates(comparison)
    default_mask = next((mask for key, mask in significant.items() if key.normalization == default_normalization), None)
    if default_mask is not None:
        collector.warn(
            f"{_describe_accuracy(comparison)} with {model.normalization} from the model's metadata, but "
            f"{default_mask.mean():.1%} with {default_normalization}, which is used instead. "
            "The model may normalize its own input."
        )
        model.set_normalization(default_normalization)
        comparison = _compare_normalizations(model, sample, explicit, default_normalization)
        significant = _select_significant_candidates(comparison)
    labels = comparison.labels
    accuracy = comparison.correct_mask.mean()
    if accuracy > 1 - _MIN_GAIN:
        return

    alternatives = []
    if significant:
        significant_comparison = comparison._replace(candidate_masks=significant)
        alternatives.append(_recommend_normalization(significant_comparison, sample, model.normalization, explicit))
    reordering = _recommend_class_order(comparison.predictions, labels, class_names)
    if _is_significant_improvement(reordering.correct_mask, comparison.correct_mask, labels):
        is_error = not explicit.has_class_order and (for_release or reordering.correct_mask.mean() > 2 * accuracy)
        alternatives.append(reordering._replace(is_error=bool(is_error)))
    # A class order can mimic a channel order. Report both unless one is significantly better.
    alternatives = [
        alternative
        for alternative in alternatives
        if not any(
            _is_significant_improvement(other.correct_mask, alternative.correct_mask, labels) for other in alternatives
        )
    ]
    if alternatives:
        _report_alternatives(comparison, alternatives, collector)
    else:
        _check_accuracy_above_chance(comparison, class_names, collector)


def _report_alternatives(
    comparison: _Comparison, alternatives: Sequence[_Alternative], collector: WarningCollector
) -> None:
    findings = [f"{item.correct_mask.mean():.1%} with {item.description}. {item.hint}" for item in alternatives]
    message = f"{_describe_accuracy(comparison)}, but it is {' It is also '.join(findings)}"
    confirmations = [alternative.confirming_options for alternative in alternatives if alternative.is_error]
    if confirmations:
        raise HopliteError(
            f"{message} To keep the current preprocessing, confirm it with {' and '.join(confirmations)}."
        )
    collector.warn(message)


def _check_accuracy_above_chance(
    comparison: _Comparison, class_names: Sequence[str], collector: WarningCollector
) -> None:
    chance = 1 / len(class_names)
    if comparison.correct_mask.mean() < chance + _NEAR_CHANCE_FRACTION * (1 - chance):
        collector.warn(
            f"{_describe_accuracy(comparison)}, too near chance ({chance:.1%}) for the robust accuracy to be "
            "meaningful. Check the weights (--weights), the normalization (--mean, --std), the size (--resize, --crop) "
            "and the class order (--classes)."
        )
    elif len(set(comparison.predictions)) == 1:
        collector.warn(
            f"{_describe_accuracy(comparison)}, but the model predicts {class_names[comparison.predictions[0]]!r} for "
            "all of them, and a constant classifier is trivially robust. Check the weights (--weights) and the "
            "normalization (--mean, --std)."
        )


def _describe_accuracy(comparison: _Comparison) -> str:
    return f"On {len(comparison.labels):,} of the images the clean accuracy is {comparison.correct_mask.mean():.1%}"


def _compute_majority_accuracy(labels: _Labels) -> float:
    return float(np.bincount(labels).max() / len(labels))


def _is_significant_improvement(
    correct: _Mask, baseline: _Mask, labels: _Labels, min_accuracy: float = _MIN_ALTERNATIVE_ACCURACY
) -> bool:
    """Return whether `correct` exceeds `baseline` by McNemar's test, and exceeds the majority-class accuracy."""
    if correct.mean() < max(min_accuracy, _compute_majority_accuracy(labels) + 0.1):
        return False
    gain_count = int((correct & ~baseline).sum())
    loss_count = int((baseline & ~correct).sum())
    standard_error = math.sqrt(gain_count + loss_count)
    return gain_count - loss_count > max(_MIN_GAIN * len(labels), _MIN_STANDARD_ERRORS * standard_error)


def _select_significant_candidates(comparison: _Comparison) -> dict[NormalizationCandidate, _Mask]:
    # A normalization has fewer degrees of freedom than a class order, so with many classes a lower accuracy suffices.
    min_accuracy = min(_MIN_ALTERNATIVE_ACCURACY, _compute_majority_accuracy(comparison.labels) + 0.2)
    return {
        candidate: mask
        for candidate, mask in comparison.candidate_masks.items()
        if _is_significant_improvement(mask, comparison.correct_mask, comparison.labels, min_accuracy)
    }


def _compare_normalizations(
    model: NormalizedModel, sample: DiagnosticSample, explicit: ExplicitSettings, default: Normalization
) -> _Comparison:
    current = model.normalization
    predictions = predict_labels(model, sample.images, current)
    correct = predictions == sample.labels
    if correct.mean() > 1 - _MIN_GAIN:
        return _Comparison(sample.labels, predictions, {})

    candidates = list_candidates(current, explicit.normalization_fields, sample.images)
    if default != current and default.supports_channels(sample.images.shape[1]):
        candidates = [candidate for candidate in candidates if candidate.normalization != default]
        candidates.insert(0, NormalizationCandidate(default, "no metadata"))
    masks = find_improvements(model, candidates, sample.images, sample.labels, correct)
    min_accuracy = max(correct.mean() + _MIN_GAIN / 2, _compute_majority_accuracy(sample.labels) + 0.1)
    masks = {candidate: mask for candidate, mask in masks.items() if mask.mean() >= min_accuracy}
    comparison = _Comparison(sample.labels, predictions, masks, len(candidates))
    if not masks or any(
        comparison.is_conclusive(candidate, sample) for candidate in _select_significant_candidates(comparison)
    ):
        return comparison
    return _extend_comparison(comparison, model, sample)


def _extend_comparison(comparison: _Comparison, model: NormalizedModel, sample: DiagnosticSample) -> _Comparison:
    """Evaluate the best candidates on the remaining batches of `sample`, until none is ahead."""
    labels, predictions, all_masks, tested_count = comparison
    best_candidates = sorted(all_masks, key=lambda candidate: -all_masks[candidate].sum())[:_MAX_RETESTED_CANDIDATES]
    masks = {candidate: mask for candidate, mask in all_masks.items() if candidate in best_candidates}
    for images, batch_labels in sample.load_more():
        labels = np.concatenate([labels, batch_labels])
        predictions = np.concatenate([predictions, predict_labels(model, images, model.normalization)])
        for candidate in best_candidates:
            batch_mask = predict_labels(model, images, candidate.normalization) == batch_labels
            masks[candidate] = np.concatenate([masks[candidate], batch_mask])
        if max(mask.sum() for mask in masks.values()) <= (predictions == labels).sum():
            break
    return _Comparison(labels, predictions, masks, tested_count)


def _recommend_normalization(
    comparison: _Comparison, sample: DiagnosticSample, current: Normalization, explicit: ExplicitSettings
) -> _Alternative:
    """Recommend the simplest of the most accurate candidates of `comparison`, which are all better than `current`."""
    masks = comparison.candidate_masks
    accuracy = comparison.correct_mask.mean()
    majority_accuracy = _compute_majority_accuracy(comparison.labels)

    def is_error(candidate: NormalizationCandidate) -> bool:
        if any(
            getattr(candidate.normalization, name) != getattr(current, name) for name in explicit.normalization_fields
        ):
            return False
        candidate_accuracy = masks[candidate].mean()
        is_doubled = candidate_accuracy > 2 * accuracy
        if not (is_doubled or comparison.is_conclusive(candidate, sample)):
            return False
        skill = (candidate_accuracy - majority_accuracy) / (1 - majority_accuracy)
        if candidate.is_fitted:
            return bool(skill >= _MIN_FITTED_SKILL and candidate_accuracy - accuracy >= _MIN_FITTED_GAIN)
        return bool(skill >= _MIN_SKILL or majority_accuracy <= _MANY_CLASSES_MAJORITY_FRACTION or is_doubled)

    min_accuracy = max(mask.mean() for mask in masks.values()) - _MIN_GAIN / 2
    best = next(candidate for candidate, mask in masks.items() if mask.mean() >= min_accuracy)
    return _Alternative(
        correct_mask=masks[best],
        description=best.description,
        hint=f"If the model was trained that way, pass {best.normalization.format_options()} "
        "(in Python, channel_order=, mean= and std=).",
        confirming_options=current.format_options(),
        is_error=any(map(is_error, masks)),
    )


def _recommend_class_order(predictions: _Labels, labels: _Labels, class_names: Sequence[str]) -> _Alternative:
    """Fit a class order to `predictions` and `labels`.

    Its accuracy is cross-validated over two folds, because on few images some order always fits by chance.
    """
    first_fold = np.zeros(len(labels), dtype=bool)
    first_fold[np.argsort(labels, kind="stable")[::2]] = True
    correct = np.zeros(len(labels), dtype=bool)
    for fold in (first_fold, ~first_fold):
        fold_order = _fit_class_order(predictions[~fold], labels[~fold], len(class_names))
        correct[fold] = fold_order[predictions[fold]] == labels[fold]

    order = _fit_class_order(predictions, labels, len(class_names))
    if len(class_names) <= _MAX_LISTED_CLASSES:
        class_list = shlex.quote(",".join(class_names[label] for label in order))
        hint = f"The model's class order appears to be --classes {class_list}"
    else:
        changes = [f"output {index} is {class_names[label]!r}" for index, label in enumerate(order) if index != label]
        hint = f"Pass the model's class order with --classes: it appears that {', '.join(changes[:3])}"
    return _Alternative(
        correct_mask=correct,
        description="the classes in another order",
        hint=f"{hint} (in Python, renumber the labels).",
        confirming_options="--classes",
    )


def _fit_class_order(predictions: _Labels, labels: _Labels, class_count: int) -> _Labels:
    """Return the output-to-label mapping that maximizes the accuracy of `predictions`, by linear assignment."""
    classes, class_indices = np.unique([predictions, labels], return_inverse=True)
    confusion = np.eye(len(classes)) / (len(classes) + 1)  # ties keep the current order
    np.add.at(confusion, tuple(class_indices.reshape(2, -1)), 1)
    order = np.arange(class_count)
    order[classes] = classes[linear_sum_assignment(confusion, maximize=True)[1]]
    return order
