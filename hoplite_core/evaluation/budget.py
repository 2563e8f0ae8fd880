"""Fitting an evaluation into a time budget, by choosing the number of images before any of them is attacked.

The unit of work is a pass: one forward and one backward pass of one image.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.evaluation.evaluator import ImageArray, build_batcher, split_into_shards
from hoplite_core.evaluation.schedules import get_min_candidate_count
from hoplite_core.models.execution import disable_tf32, freeze_model, to_float_images
from hoplite_core.threats import Norm, Threat

MIN_IMAGES = 100  # a 95% interval is then at most 10 points each way
PILOT_IMAGES = 256

_TRAINING_BUDGET_FRACTION = 1 / 3
_MIN_DEFAULT_BUDGET_S = 120.0
_PASSES_PER_IMAGE = 5  # to classify it and, if it is not robust, to find and verify an example
_CURVE_ROBUST_FRACTION = 0.6  # of the images that one point of a curve attacks
_PILOT_REPEATS = 4
_FORWARD_PASS_COST = 0.42


class _SearchPasses(NamedTuple):
    per_robust_image: int
    per_min_candidate: int  # the repeated stages attack a minimum number of candidates in each shard


# Counted on the default schedules, for a robust model with ten classes.
_SEARCH_PASSES: dict[Norm, _SearchPasses] = {
    "linf": _SearchPasses(52, 340),
    "l2": _SearchPasses(78, 200),
    "l1": _SearchPasses(83, 380),
    "l0": _SearchPasses(620, 990),
    "patch": _SearchPasses(650, 1900),
    "spatial": _SearchPasses(78, 450),
}
_EVASION_PASSES = _SearchPasses(240, 650)  # from the step counts of orthogonal PGD and the Linf schedule
_PASSES_PER_EVASION = 40
_ALWAYS_DETECTED_FRACTION = 0.2  # an assumption: of the non-robust images, those for which evasion fails


@dataclass(frozen=True)
class EvaluationCost:
    """A model of the duration of evaluations on one worker.

    Attributes:
        pass_duration_s: The result of `measure_pass_duration`.
        image_shape: The shape (C, H, W) of one image.
        robust_fraction: The expected robust accuracy. Robust images take nearly all the time.
    """

    pass_duration_s: float
    image_shape: Sequence[int]
    robust_fraction: float = 1.0

    def estimate_duration_s(self, image_count: int, threats: Sequence[Threat]) -> float:
        """Return the expected time to evaluate `image_count` images under all of `threats`."""
        robust_count = self.robust_fraction * image_count
        return self.pass_duration_s * sum(
            _PASSES_PER_IMAGE * image_count + self._count_passes(_SEARCH_PASSES[threat.norm], image_count, robust_count)
            for threat in threats
            if threat.eps
        )

    def estimate_rejection_duration_s(self, image_count: int, threats: Sequence[Threat]) -> float:
        """Return the expected time that a model's detectors add: each non-robust image is attacked to evade them."""
        attacked_count = (1 - self.robust_fraction) * image_count
        detected_count = _ALWAYS_DETECTED_FRACTION * attacked_count
        passes = _PASSES_PER_EVASION * attacked_count + self._count_passes(_EVASION_PASSES, image_count, detected_count)
        return self.pass_duration_s * passes * len(threats)

    def estimate_curve_duration_s(self, image_count: int, threats: Sequence[Threat]) -> float:
        """Return the expected time for `compute_accuracy_curve` on `image_count` images, for each of `threats`."""
        # Below eps, the three points attack the non-robust images. Above it, the two points attack the robust ones.
        undecided_counts = 3 * [(1 - self.robust_fraction) * image_count] + 2 * [self.robust_fraction * image_count]
        cost = replace(self, robust_fraction=_CURVE_ROBUST_FRACTION)
        return sum(cost.estimate_duration_s(round(count), threats) for count in undecided_counts)

    def _count_passes(self, search: _SearchPasses, image_count: int, robust_count: float) -> float:
        shard_count = len(split_into_shards(image_count, self.image_shape))
        min_candidate_count = min(robust_count, shard_count * get_min_candidate_count(self.image_shape))
        return search.per_robust_image * robust_count + search.per_min_candidate * min_candidate_count


def derive_evaluation_budget(training_budget_s: float) -> float:
    """Return the default evaluation budget in seconds of a run that trains for `training_budget_s`."""
    return max(_MIN_DEFAULT_BUDGET_S, _TRAINING_BUDGET_FRACTION * training_budget_s)


def list_image_counts(min_count: int, max_count: int) -> list[int]:
    """List the counts that an evaluation chooses from. The steps are coarse, so timing noise seldom changes it."""
    return [*range(min_count, max_count, math.ceil(min_count / 2)), max_count]


def select_image_count(
    estimate_duration_s: Callable[[int], float], budget_s: float, *, min_count: int, max_count: int
) -> int:
    """Return the largest of `list_image_counts` that fits `budget_s`, or the smallest if none does."""
    counts = list_image_counts(min_count, max_count)
    return max((count for count in counts if estimate_duration_s(count) <= budget_s), default=counts[0])


def measure_pass_duration(model: nn.Module, images: ImageArray, device: torch.device) -> float:
    """Return the seconds that one pass takes, from forward passes on the first batch of `images`.

    The time is multiplied by the number of searches that the defences of `model` need. It is for float32, so it
    overestimates a search that uses bfloat16.
    """
    batcher = build_batcher(model, images.shape[1:], device)
    batch = to_float_images(images[: min(batcher.batch_size, images.shape[0])], device)
    durations_s = []
    with freeze_model(model), disable_tf32():
        for _ in range(_PILOT_REPEATS):
            start_time = time.perf_counter()
            batcher.compute_outputs(model, batch).cpu()  # the copy waits for the device
            durations_s.append(time.perf_counter() - start_time)
    return _count_searches(model) * min(durations_s) / (_FORWARD_PASS_COST * len(batch))


def _count_searches(model: nn.Module) -> int:
    if not isinstance(model, DefendedClassifier):
        return 1
    attacks = model.defences.adaptive_attacks
    return 1 + sum(
        not (attack.lacks_secrets or attack.only_rescales or attack.against == "detectors") for attack in attacks
    )
