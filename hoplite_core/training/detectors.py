"""Fitting, joint threshold calibration and automatic selection of adversarial example detectors.

Budgets here are in images: an `image_budget` of N takes about as long as training on N images.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from hoplite_core.attacks.generation import generate_examples
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.auxiliary_network import AuxiliaryNetwork
from hoplite_core.defences.base import Defence, DefenceSet, DefendedClassifier, Detector
from hoplite_core.defences.mutation import Mutation
from hoplite_core.defences.registry import combine_defences
from hoplite_core.defences.siamese import Siamese
from hoplite_core.defences.statistical import Statistical
from hoplite_core.errors import HopliteError
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig

_MIN_FIT_IMAGES = 256
_MAX_FIT_IMAGES = 8192
_MAX_FIT_PIXEL_VALUES = 2**28
_FIT_COST_RATIO = 3  # the cost of fitting on one image, relative to training on one
_CALIBRATION_SIZE_MULTIPLIER = 5  # on the minimum validation size

_FAST_CANDIDATES = (Statistical(), Mutation())  # fitting these runs no attack
_ALL_CANDIDATES = (*_FAST_CANDIDATES, AuxiliaryNetwork(), Siamese())
_FORWARD_COST_RATIO = 1 / 3  # the cost of a forward pass on one image, relative to training on one
_MIN_TEST_IMAGES = 64
_MAX_TEST_IMAGES = 256
_TEST_COST_RATIO = 5  # the cost of attacking and scoring one image, relative to training on one
_MIN_GAIN = 0.02  # in the detection rate
_MIN_GAIN_PER_RELATIVE_FLOP = 0.2  # added for a detector that doubles the cost of a prediction


class DetectorTrial(NamedTuple):
    """The outcome of detector selection for one candidate.

    Attributes:
        detector: The defence's name.
        added: Whether it was added to the model.
        reason: The explanation for the report.
        relative_flops: Its FLOPs divided by the network's, or None if it was not tested.
        detection_rates: By threat, the fraction of successful attacks that it detects alone, or None if not tested.
    """

    detector: str
    added: bool
    reason: str
    relative_flops: float | None = None
    detection_rates: dict[str, float] | None = None


def compute_min_validation_size(detector_count: int, false_positive_rate: float) -> int:
    """Return the smallest validation set that can calibrate all detector thresholds to `false_positive_rate`."""
    return math.ceil(detector_count / false_positive_rate) - 1


def check_validation_size(config: TrainingConfig, validation: Part) -> None:
    """Raise `HopliteError` if `validation` is too small to calibrate the detectors in `config.defences`."""
    detector_count = config.defences.detector_count
    min_size = compute_min_validation_size(detector_count, config.false_positive_rate)
    if len(validation) < min_size:
        raise HopliteError(
            f"false_positive_rate={config.false_positive_rate:g} with {detector_count} detector(s) requires at least "
            f"{min_size:,} validation images, got {len(validation):,}. "
            "Increase false_positive_rate, add images or remove a detector."
        )


def fit_detectors(
    model: DefendedClassifier, config: TrainingConfig, data: Part, validation: Part, image_budget: float
) -> Tensor:
    """Fit the model's detectors on `data`, and calibrate their thresholds on `validation`.

    Returns:
        The clean scores that determined the thresholds, of shape (detectors, images).
    """
    affordable_count = round(image_budget / _FIT_COST_RATIO / config.defences.view_count / len(config.threats))
    max_count = min(_MAX_FIT_IMAGES, _MAX_FIT_PIXEL_VALUES // math.prod(data.images.shape[1:]))
    image_count = max(min(affordable_count, max_count), _MIN_FIT_IMAGES)
    min_size = compute_min_validation_size(config.defences.detector_count, config.false_positive_rate)
    fit_data = data.take(slice(image_count))
    calibration_data = validation.take(slice(max(image_count, _CALIBRATION_SIZE_MULTIPLIER * min_size)))
    for detector in model.detectors:
        detector.fit(model, fit_data, config.threats, config.seed)
        detector.calibrate(model, calibration_data)
    clean_scores = compute_scores_by_detector(model, calibration_data.images)
    set_thresholds(model.detectors, clean_scores, config.false_positive_rate)
    return clean_scores


def compute_scores_by_detector(model: DefendedClassifier, images: NDArray[np.uint8] | NDArray[np.float32]) -> Tensor:
    """Return the score of each of `model.detectors` on `images`, of shape (detectors, images)."""
    view_count = model.defences.view_count
    return compute_batched_outputs(model.device, model.compute_detector_scores, images, view_count=view_count).T


def set_thresholds(detectors: Sequence[Detector], clean_scores: Tensor, false_positive_rate: float) -> None:
    """Set each detector's `threshold` and `spread` from `clean_scores`.

    The joint false positive rate of `detectors` is at most `false_positive_rate`.
    """
    thresholds, spreads = compute_joint_thresholds(clean_scores, false_positive_rate)
    for detector, threshold, spread in zip(detectors, thresholds, spreads, strict=True):
        detector.threshold = threshold.clamp(min=detector.min_threshold)
        detector.spread = spread + (detector.threshold - threshold)


def compute_joint_thresholds(clean_scores: Tensor, false_positive_rate: float) -> tuple[Tensor, Tensor]:
    """Return each row's threshold for `clean_scores`, and the threshold minus the row's median.

    This is conformal calibration. All thresholds have the same rank: the lowest at which k of the n images reach any
    threshold and k / (n + 1) is within the rate. A new image is as likely as any other to be among those k.
    """
    sorted_scores, sort_indices = clean_scores.sort(dim=1, descending=True)
    top_ranks = sort_indices.argsort(1).amin(0).sort().values  # each image's top rank under any detector
    max_false_positives = math.floor(false_positive_rate * (len(top_ranks) + 1) + 1e-9)
    thresholds = sorted_scores[:, max(0, int(top_ranks[max_false_positives]) - 1)]
    return thresholds, (thresholds - clean_scores.median(1).values).clamp(min=1e-6)


def select_detectors(
    model: DefendedClassifier, config: TrainingConfig, data: Part, validation: Part, image_budget: float
) -> list[DetectorTrial]:
    """Add to `model` the detectors whose gain in detection rate against an oblivious attacker justifies the FLOPs.

    Returns:
        The outcome for each candidate that was considered.
    """
    threats = _list_test_threats(config.threats, data)
    test_size = round(image_budget / 3 / _TEST_COST_RATIO / len(threats) / config.defences.view_count)
    can_test = test_size >= _MIN_TEST_IMAGES

    trials = []
    defences = DefenceSet(*config.defences)
    for candidate in _ALL_CANDIDATES if can_test else _FAST_CANDIDATES:
        extended = combine_defences(*defences, candidate)
        if reason := _get_rejection_reason(candidate, extended, model, config, len(validation), image_budget):
            trials.append(DetectorTrial(candidate.name, added=False, reason=reason))
        else:
            defences = extended
    if not defences.detector_count:
        return trials

    model.set_defences(defences, config.seed)
    clean_scores = fit_detectors(model, replace(config, defences=defences), data, validation, image_budget / 4)
    names = [name for name in defences.names if name not in config.defences.names]
    if not can_test:
        reason = "the detector has a low cost, and the training budget is too small to measure its detection rate"
        return trials + [DetectorTrial(name, added=True, reason=reason) for name in names]

    test_data = validation.take(slice(min(test_size, _MAX_TEST_IMAGES)))
    adversarial_scores = _score_successful_attacks(model, test_data, threats, config.seed)
    evaluator = _DetectorEvaluator(model.detectors, clean_scores, adversarial_scores, config.false_positive_rate)
    trials += _run_greedy_selection(evaluator, names, _count_relative_flops(model))
    rejected_names = {trial.detector for trial in trials if not trial.added}
    selected = DefenceSet(*(defence for defence in defences if defence.name not in rejected_names))
    model.set_defences(selected, config.seed)
    return trials


def _get_rejection_reason(
    candidate: Defence,
    extended: DefenceSet,
    model: DefendedClassifier,
    config: TrainingConfig,
    validation_size: int,
    image_budget: float,
) -> str | None:
    """Return why `candidate` cannot be fitted, or None. `extended` is the defence set that includes `candidate`."""
    min_size = compute_min_validation_size(extended.detector_count, config.false_positive_rate)
    if validation_size < min_size:
        return f"too few validation images ({validation_size:,}) to calibrate the detector's threshold"
    # Each detector passes over the fitting sample. The reference statistics and the thresholds take one pass each.
    calibration_size = min(validation_size, max(_MIN_FIT_IMAGES, _CALIBRATION_SIZE_MULTIPLIER * min_size))
    forward_count = (extended.detector_count * _MIN_FIT_IMAGES + 2 * calibration_size) * config.defences.view_count
    if image_budget < _FORWARD_COST_RATIO * forward_count:
        return "the training budget is too small to fit the detector"
    return candidate.objection(model)


@dataclass(frozen=True)
class _DetectorEvaluator:
    """The detection rates of subsets of `detectors`. Evaluating a subset overwrites its detectors' thresholds."""

    detectors: Sequence[Detector]
    clean_scores: Tensor
    adversarial_scores: Mapping[str, Tensor]  # by threat
    false_positive_rate: float

    def calibrate_subset(self, indices: list[int]) -> Tensor:
        """Set and return the joint thresholds of the detectors at `indices`."""
        detectors = [self.detectors[index] for index in indices]
        set_thresholds(detectors, self.clean_scores[indices], self.false_positive_rate)
        return torch.stack([detector.threshold for detector in detectors])

    def compute_detection_rates(self, indices: list[int]) -> dict[str, float]:
        thresholds = self.calibrate_subset(indices)[:, None]
        return {
            threat: float((scores[indices] > thresholds).any(0).float().mean())
            for threat, scores in self.adversarial_scores.items()
        }

    def compute_mean_detection_rate(self, indices: list[int]) -> float:
        if not indices:
            return 0.0
        return sum(self.compute_detection_rates(indices).values()) / max(1, len(self.adversarial_scores))


def _run_greedy_selection(
    evaluator: _DetectorEvaluator, names: Sequence[str], relative_flops: Sequence[float]
) -> list[DetectorTrial]:
    """Accept or reject each of `names` in order of net gain, and jointly calibrate the accepted detectors."""
    min_gains = [_MIN_GAIN + _MIN_GAIN_PER_RELATIVE_FLOP * flops for flops in relative_flops]
    remaining = list(range(len(names)))
    selected: list[int] = []
    trials = []
    while remaining:
        current_rate = evaluator.compute_mean_detection_rate(selected)
        gains = {index: evaluator.compute_mean_detection_rate([*selected, index]) - current_rate for index in remaining}
        best = max(remaining, key=lambda index: gains[index] - min_gains[index])
        remaining.remove(best)
        trial = DetectorTrial(
            detector=names[best],
            added=gains[best] >= min_gains[best],
            reason=f"detection rate {100 * gains[best]:+z.0f} points; {100 * min_gains[best]:+.0f} required",
            relative_flops=relative_flops[best],
            detection_rates=evaluator.compute_detection_rates([best]),
        )
        trials.append(trial)
        if trial.added:
            selected.append(best)
    if selected:
        evaluator.calibrate_subset(selected)
    return trials


def _list_test_threats(declared_threats: Sequence[Threat], data: Part) -> list[Threat]:
    """Return `declared_threats`, plus Linf, L2, L0 and patch threats with an eps that defeats a robust model."""
    channels, height, width = data.images.shape[1:]
    linf_eps = min(0.45, 2 * max([8 / 255, *(threat.eps for threat in declared_threats if threat.norm == "linf")]))
    stronger_threats = [
        Threat("linf", linf_eps),
        Threat("l2", round(linf_eps * math.sqrt(channels * height * width) / 2, 1)),
        Threat("l0", min(40, height * width // 25)),
        Threat("patch", 0.08),
    ]
    return [threat for threat in dict.fromkeys([*declared_threats, *stronger_threats]) if threat.eps]


def _score_successful_attacks(
    model: DefendedClassifier, data: Part, threats: Sequence[Threat], seed: int
) -> dict[str, Tensor]:
    """Attack the correctly classified images of `data`. Return the successful examples' detector scores by threat."""
    logits = compute_batched_outputs(model.device, model, data.images, view_count=model.defences.view_count)
    correct_mask = logits.argmax(1).cpu().numpy() == data.labels
    if not correct_mask.any():
        return {}
    examples = generate_examples(model, data.take(correct_mask), threats, ["pgd"], seed, model.device)
    return {
        str(threat): compute_scores_by_detector(model, examples.images[threat][success_mask])
        for threat, success_mask in examples.success.items()
        if success_mask.any()
    }


@torch.no_grad()
def _count_relative_flops(model: DefendedClassifier) -> list[float]:
    """Return each detector's FLOPs divided by the FLOPs of `model`. Unlike timings, FLOP counts are reproducible."""
    images = model.last_layer[0].new_zeros(2, *model.architecture.shape)
    model_flops = max(1, _count_flops(partial(model, images)))
    detector_input = model.build_detector_input(images)
    return [_count_flops(partial(detector.measure, detector_input)) / model_flops for detector in model.detectors]


def _count_flops(function: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return int(counter.get_total_flops())
