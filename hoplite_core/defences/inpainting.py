"""The inpainting of AEPecker (Zuo et al. 2019), and the L0 attacks that evade it.

It replaces the isolated extreme values that sparse attacks leave. Every sum and comparison is on integer 8-bit values,
so all runtimes compute the same mask and the same replacement.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from hoplite_core.attacks.arsenal import ALL_CANDIDATES, AttackSchedule, CustomAttackStage, get_attack
from hoplite_core.attacks.attempt import Attempt, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import L0Ball
from hoplite_core.attacks.soft_bpda import round_with_identity_gradient
from hoplite_core.defences.base import AdaptiveAttack, Defence, DefendedClassifier, Step, Transform
from hoplite_core.models.execution import Classify

_USABLE_GAP_FRACTION = 0.9  # an attack stays short of `gap`, because its changes also move the medians


@dataclass(frozen=True)
class InpaintingDefence(Defence):
    """The settings and the algorithm that `inpainting` and `siamese` share.

    A value is masked if it is below `low` or above `high`, and differs from its 3x3 median by more than `gap`. The
    paper has no `gap`, and would mask nearly all of a drawing.
    """

    low: float = 0.2
    high: float = 0.7
    gap: float = 0.2

    def __post_init__(self) -> None:
        self._check_range("low", 0, 0.5)
        self._check_range("high", 0.5, 1)
        self._check_range("gap", 0.02, 1)

    def inpaint_images(self, images: Tensor) -> Tensor:
        """Replace each masked value in `images` that has unmasked neighbours with the mean of these neighbours."""
        values = round_with_identity_gradient(images * 255)
        is_extreme = (values < round(255 * self.low)) | (values > round(255 * self.high))
        is_isolated = (values - _apply_median_filter(values.detach())).abs() > round(255 * self.gap)
        is_masked = is_extreme & is_isolated
        weights = (~is_masked).to(images.dtype)
        neighbour_counts = _sum_neighbourhoods(weights)
        means = round_with_identity_gradient(_sum_neighbourhoods(weights * values) / neighbour_counts.clamp(min=1))
        return torch.where(is_masked & (neighbour_counts > 0), means * (1 / 255), images)

    def build_in_range_attack(self, against: Literal["detectors", "both"]) -> AdaptiveAttack:
        """Declare sigma-zero and Sparse-RS, confined to values that these settings do not mask."""

        def build_stage(attack: str, fraction: float, **settings: Any) -> CustomAttackStage:
            definition = replace(get_attack(attack), function=f"{__name__}:attack_in_range", norms=("l0",))
            settings = {"attack": attack, "low": self.low, "high": self.high, "gap": self.gap, **settings}
            return CustomAttackStage(attack, fraction, settings, custom_attack=definition)

        schedule = AttackSchedule(
            initial_stages=(
                build_stage("sigma-zero", ALL_CANDIDATES, steps=300, first_threshold=0.1, stop_when_fooled=True),
                build_stage("sparse-rs", ALL_CANDIDATES, queries=300),
            ),
            repeated_stages=(build_stage("sparse-rs", 0.15, queries=3000),),
        )
        return AdaptiveAttack(f"in-range-{self.name}", schedule=schedule, against=against)


@dataclass(frozen=True)
class Inpainting(InpaintingDefence, Transform):
    """Inpainting as an input transformation."""

    name = "inpainting"

    @property
    def adaptive_attacks(self) -> tuple[AdaptiveAttack, ...]:
        return (self.build_in_range_attack(against="both"),)

    def build(self, model: DefendedClassifier) -> Step:
        return _InpaintingStep(self)


class _InpaintingStep(Step):
    def __init__(self, settings: InpaintingDefence) -> None:
        super().__init__()
        self._settings = settings

    def forward(self, images: Tensor) -> Tensor:
        return self._settings.inpaint_images(images)


@dataclass(frozen=True)
class _BoundedL0Ball(L0Ball):
    """An L0 ball in which each value also has a lower and an upper bound."""

    lower: Tensor
    upper: Tensor

    def __getitem__(self, indices: Tensor) -> Self:
        return replace(self, centres=self.centres[indices], lower=self.lower[indices], upper=self.upper[indices])

    def clip(self, images: Tensor) -> Tensor:
        return images.clamp(self.lower, self.upper)


def attack_in_range(
    model: Classify, ball: Ball, goal: Goal, *, attack: str, low: float, high: float, gap: float, **settings: Any
) -> Attempt:
    """Run the L0 attack called `attack`, confined to values that `low`, `high` and `gap` do not mask."""
    images = ball.centres
    medians = _apply_median_filter(images)
    lower = (medians - _USABLE_GAP_FRACTION * gap).clamp(0, round(255 * low) / 255).minimum(images)
    upper = (medians + _USABLE_GAP_FRACTION * gap).clamp(round(255 * high) / 255, 1).maximum(images)
    return get_attack(attack).load()(model, _BoundedL0Ball(images, ball.eps, lower, upper), goal, **settings)


def _gather_neighbours(images: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the previous, current and next value along `dim`, with replicate padding."""
    size = images.shape[dim]
    padded = torch.cat([images.narrow(dim, 0, 1), images, images.narrow(dim, size - 1, 1)], dim)
    return padded.narrow(dim, 0, size), images, padded.narrow(dim, 2, size)


def _sum_neighbourhoods(images: Tensor) -> Tensor:
    """Return the sum over the 3x3 neighbourhood of each value in `images`."""
    for dim in (2, 3):
        previous, current, following = _gather_neighbours(images, dim)
        images = previous + current + following
    return images


def _apply_median_filter(images: Tensor) -> Tensor:
    """Apply a 3x3 median filter by a sorting network, which is many times faster than sorting nine values."""
    column_minima, column_medians, column_maxima = _sort_three_tensors(*_gather_neighbours(images, 2))
    largest_minimum = _sort_three_tensors(*_gather_neighbours(column_minima, 3))[2]
    middle_median = _sort_three_tensors(*_gather_neighbours(column_medians, 3))[1]
    smallest_maximum = _sort_three_tensors(*_gather_neighbours(column_maxima, 3))[0]
    return _sort_three_tensors(largest_minimum, middle_median, smallest_maximum)[1]


def _sort_three_tensors(first: Tensor, second: Tensor, third: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the elementwise minimum, median and maximum."""
    smaller = first.minimum(second)
    larger = first.maximum(second)
    return smaller.minimum(third), smaller.maximum(larger.minimum(third)), larger.maximum(third)
