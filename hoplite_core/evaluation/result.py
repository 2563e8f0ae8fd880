"""The per-image results of an evaluation, and the accuracies and confidence intervals derived from them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.threats import Threat

# The attackers, in order of increasing knowledge. The values are stored in reports.
OBLIVIOUS = "unaware"
GREY_BOX = "knows_method"
WHITE_BOX = "knows_everything"

FLAGGED = -1
"""In a result with rejection, the prediction for a clean image that a detector flags."""


@dataclass(frozen=True, eq=False)
class EvaluationResult:
    """The outcome of an evaluation for each of N images. Every array has shape (N,).

    Attributes:
        labels: The true classes.
        predictions: The predicted classes of the clean images.
        broken_by: For each threat, the name of the attack that succeeded. It is empty if none did, or if the clean
            image is misclassified.
        warnings: Findings that affect the interpretation of the accuracies, such as gradient masking.
        robust_by_attacker: For a defended classifier, the robust images of each limited-knowledge attacker.
        with_rejection: For a classifier with detectors, the result when flagged inputs are rejected.
        certified: The certified robust images, for each threat that a defence can certify.
        converged: False if the search was still finding adversarial examples when it ended.
        groups: The group of correlated images that each image belongs to, or None if all are independent.
    """

    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    broken_by: Mapping[Threat, NDArray[np.str_]]
    warnings: tuple[str, ...] = ()
    robust_by_attacker: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    with_rejection: EvaluationResult | None = None
    certified: Mapping[Threat, NDArray[np.bool_]] = field(default_factory=dict)
    converged: bool = True
    groups: NDArray[np.int64] | None = None

    @classmethod
    def concatenate(cls, results: Sequence[EvaluationResult]) -> EvaluationResult:
        """Concatenate the `results` of consecutive shards. `groups` is None if any shard's `groups` is None."""
        rejection_results = [result.with_rejection for result in results if result.with_rejection]
        groups = [result.groups for result in results if result.groups is not None]
        return cls(
            labels=np.concatenate([result.labels for result in results]),
            predictions=np.concatenate([result.predictions for result in results]),
            broken_by=_concatenate_by_key([result.broken_by for result in results]),
            warnings=tuple(dict.fromkeys(warning for result in results for warning in result.warnings)),
            robust_by_attacker=_concatenate_by_key([result.robust_by_attacker for result in results]),
            with_rejection=cls.concatenate(rejection_results) if rejection_results else None,
            certified=_concatenate_by_key([result.certified for result in results]),
            converged=all(result.converged for result in results),
            groups=np.concatenate(groups) if len(groups) == len(results) else None,
        )

    def select_images(self, indices: NDArray[np.intp]) -> EvaluationResult:
        """Return the result for the images at `indices`, without warnings and defence metrics."""
        return EvaluationResult(
            labels=self.labels[indices],
            predictions=self.predictions[indices],
            broken_by={threat: attack_names[indices] for threat, attack_names in self.broken_by.items()},
            converged=self.converged,
            groups=None if self.groups is None else self.groups[indices],
        )

    def correct(self) -> NDArray[np.bool_]:
        """Return a mask of the clean images that are classified correctly."""
        return np.equal(self.predictions, self.labels)

    def robust(self, threat: Threat | None = None) -> NDArray[np.bool_]:
        """Return a mask of the images that are correct when clean and under `threat` (by default, all threats)."""
        threats = self.broken_by if threat is None else [threat]
        mask: NDArray[np.bool_] = np.all([self.correct(), *(self.broken_by[key] == "" for key in threats)], axis=0)
        return mask

    @property
    def image_count(self) -> int:
        return len(self.labels)

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct().mean())

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust().mean())

    @property
    def false_positive_rate(self) -> float:
        """The fraction of clean images that are flagged, in a result with rejection."""
        return float((self.predictions == FLAGGED).mean())

    @property
    def accuracy_by_attacker(self) -> dict[str, float]:
        """The robust accuracy against each attacker, in order of increasing knowledge. The last is the reported one."""
        return {attacker: float(mask.mean()) for attacker, mask in self._get_attacker_masks().items()}

    @property
    def certified_accuracy(self) -> dict[str, float]:
        """The certified accuracy, by `str(threat)`."""
        return {str(threat): float(mask.mean()) for threat, mask in self.certified.items()}

    def summarize_classes(self) -> list[dict[str, Any]]:
        """Return JSON-serializable accuracies for each class that has images. `label` is the class index."""
        image_counts = np.bincount(self.labels)
        correct_counts = np.bincount(self.labels, self.correct())
        robust_counts = np.bincount(self.labels, self.robust())
        summaries = []
        for label in np.flatnonzero(image_counts).tolist():
            image_count = int(image_counts[label])
            robust_accuracy = float(robust_counts[label] / image_count)
            sample_size = float(image_count)
            if self.groups is not None:
                sample_size = _compute_effective_size(self.groups[self.labels == label])
            summaries.append(
                {
                    "label": label,
                    "images": image_count,
                    "clean_accuracy": float(correct_counts[label] / image_count),
                    "robust_accuracy": robust_accuracy,
                    "robust_interval": _compute_wilson_bounds(robust_accuracy, sample_size),
                }
            )
        return summaries

    def summary(self) -> dict[str, Any]:
        """Return all accuracies and 95% confidence intervals as a JSON-serializable dict, as stored in reports."""
        classes = self.summarize_classes()
        return {
            "images": self.image_count,
            "clean_accuracy": self.clean_accuracy,
            "clean_interval": compute_wilson_interval(self.correct(), self.groups),
            "robust_accuracy": self.robust_accuracy,
            "robust_interval": compute_wilson_interval(self.robust(), self.groups),
            "converged": self.converged,
            **self._summarize_optional_metrics(),
            "worst_class": min(classes, key=lambda entry: (entry["robust_accuracy"], entry["clean_accuracy"])),
            "classes": classes,
            "warnings": list(self.warnings),
            "threats": [self._summarize_threat(threat) for threat in self.broken_by],
        }

    def _get_attacker_masks(self) -> dict[str, NDArray[np.bool_]]:
        return {**self.robust_by_attacker, WHITE_BOX: self.robust()}

    def _summarize_optional_metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if self.groups is not None:
            metrics["group_count"] = len(np.unique(self.groups))
        if self.robust_by_attacker:
            metrics["attackers"] = self.accuracy_by_attacker
            metrics["attacker_intervals"] = {
                attacker: compute_wilson_interval(mask, self.groups)
                for attacker, mask in self._get_attacker_masks().items()
            }
        if self.certified:
            metrics["certified_accuracy"] = self.certified_accuracy
        if self.with_rejection:
            rejection = replace(self.with_rejection, groups=self.groups)
            metrics["with_rejection"] = {"false_positive_rate": rejection.false_positive_rate, **rejection.summary()}
        return metrics

    def _summarize_threat(self, threat: Threat) -> dict[str, Any]:
        robust_mask = self.robust(threat)
        summary: dict[str, Any] = {
            "threat": str(threat),
            "robust_accuracy": float(robust_mask.mean()),
            "robust_interval": compute_wilson_interval(robust_mask, self.groups),
        }
        if threat in self.certified:
            summary["certified_interval"] = compute_wilson_interval(self.certified[threat], self.groups)
        attack_names = self.broken_by[threat]
        summary["broken_by"] = dict(Counter(attack_names[attack_names != ""].tolist()).most_common())
        return summary


class ShardResult(NamedTuple):
    """The result of one shard, with each image's adversarial example or, if it has none, lowest-margin candidate."""

    result: EvaluationResult
    adv_images: NDArray[np.float32]


def compute_wilson_interval(
    outcomes: NDArray[np.bool_], groups: NDArray[np.int64] | None = None
) -> tuple[float, float]:
    """Return the 95% Wilson interval for the mean of `outcomes`. Only different `groups` count as independent."""
    sample_size = len(outcomes) if groups is None else _compute_effective_size(groups)
    return _compute_wilson_bounds(float(outcomes.mean()), sample_size)


def _compute_effective_size(groups: NDArray[np.int64]) -> float:
    """Return Kish's effective sample size for fully correlated `groups`. For equal sizes, this is the group count."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _compute_wilson_bounds(rate: float, sample_size: float) -> tuple[float, float]:
    z = NormalDist().inv_cdf(0.975)
    centre = rate + z**2 / (2 * sample_size)
    half_width = z * math.sqrt(rate * (1 - rate) / sample_size + z**2 / (4 * sample_size**2))
    scale = 1 + z**2 / sample_size
    return max(0.0, (centre - half_width) / scale), min(1.0, (centre + half_width) / scale)


def _concatenate_by_key[Key](mappings: Sequence[Mapping[Key, NDArray[Any]]]) -> dict[Key, NDArray[Any]]:
    return {key: np.concatenate([mapping[key] for mapping in mappings]) for key in mappings[0]}
