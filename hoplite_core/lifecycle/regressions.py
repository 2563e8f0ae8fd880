"""The comparison of a challenger with one earlier release, overall and by class.

A metric is either clean accuracy or the robust accuracy under one threat. Its name is "clean" or `str(threat)`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hoplite_core.evaluation.paired_test import compute_paired_p_value, sum_gains_by_group
from hoplite_core.evaluation.result import EvaluationResult

CLEAN_METRIC = "clean"
SIGNIFICANCE_LEVEL = 0.05
MIN_CLASS_IMAGES = 3  # fewer gate images are no evidence about a class
ROUNDING_TOLERANCE = 1e-9
_LARGE_CLASS_DROP = 0.5  # a class whose accuracy drops by more than this needs less evidence


def get_correct_masks_by_metric(result: EvaluationResult) -> dict[str, NDArray[np.bool_]]:
    """Return the mask of correctly classified images in `result` for each metric."""
    return {CLEAN_METRIC: result.correct()} | {str(threat): result.robust(threat) for threat in result.broken_by}


@dataclass(frozen=True, eq=False)
class BaselineComparison:
    """The results of the challenger and a baseline release on the gate images of the classes that both have.

    Attributes:
        release: The baseline's release number.
        trained_threats: The threats that the baseline was trained for.
        baseline: The baseline's result.
        challenger: The challenger's result on the same images, in the same order.
    """

    release: int
    trained_threats: Collection[str]
    baseline: EvaluationResult
    challenger: EvaluationResult

    @property
    def groups(self) -> NDArray[np.int64]:
        """The near-duplicate group of each image."""
        groups = self.challenger.groups
        return np.arange(self.challenger.image_count) if groups is None else groups

    @property
    def has_new_threat(self) -> bool:
        """Whether the challenger is trained for a threat that the baseline was not."""
        return any(str(threat) not in self.trained_threats for threat in self.challenger.broken_by)

    @property
    def metrics(self) -> list[str]:
        """The metrics under which the baseline was evaluated."""
        return list(self._baseline_correct_masks)

    @property
    def retained_metrics(self) -> list[str]:
        """The metrics under which the baseline was both trained and evaluated."""
        return [metric for metric in self.metrics if metric == CLEAN_METRIC or metric in self.trained_threats]

    def compute_accuracies(self, metric: str) -> tuple[float, float]:
        """Return the accuracies of the baseline and the challenger under `metric`."""
        return float(self._baseline_correct_masks[metric].mean()), float(self._challenger_correct_masks[metric].mean())

    def compute_drop(self, metric: str) -> float:
        before, after = self.compute_accuracies(metric)
        return before - after

    def find_overall_regressions(self, tolerance: float) -> Iterator[tuple[str, str]]:
        """Yield each metric that drops by more than `tolerance`, with a description."""
        for metric in self.retained_metrics:
            before, after = self.compute_accuracies(metric)
            if before - after > tolerance + ROUNDING_TOLERANCE:
                description = (
                    f"{metric} accuracy of {after:.1%} is more than {tolerance * 100:g} points below "
                    f"release {self.release}'s {before:.1%}"
                )
                yield metric, description

    def find_class_regressions(self, tolerance: float, classes: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield each class whose accuracy drops significantly and by more than `tolerance`, with a description."""
        labels = np.unique(self.challenger.labels).tolist()
        for metric in self.metrics:
            for label in labels:
                in_class = self.challenger.labels == label
                before = self._baseline_correct_masks[metric][in_class]
                after = self._challenger_correct_masks[metric][in_class]
                drop = before.mean() - after.mean()
                if drop <= tolerance + ROUNDING_TOLERANCE:
                    continue
                losses = sum_gains_by_group(before, after, self.groups[in_class])
                p_value = compute_paired_p_value(losses)
                if drop > _LARGE_CLASS_DROP:
                    # A small class, or one from a single image sequence, has too few groups for any test.
                    has_clean_losses = metric == CLEAN_METRIC and losses.sum() >= MIN_CLASS_IMAGES
                    is_regression = p_value <= SIGNIFICANCE_LEVEL or has_clean_losses
                else:
                    is_regression = p_value <= SIGNIFICANCE_LEVEL / len(labels)  # Bonferroni correction
                if is_regression:
                    description = (
                        f"{metric} accuracy of class {classes[label]!r} falls from release {self.release}'s "
                        f"{before.mean():.0%} to {after.mean():.0%} on {len(before):,} images"
                    )
                    yield classes[label], description

    @cached_property
    def _baseline_correct_masks(self) -> dict[str, NDArray[np.bool_]]:
        return get_correct_masks_by_metric(self.baseline)

    @cached_property
    def _challenger_correct_masks(self) -> dict[str, NDArray[np.bool_]]:
        return get_correct_masks_by_metric(self.challenger)
