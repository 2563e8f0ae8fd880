"""The default attack schedule for each norm, with true and with estimated gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hoplite_core.attacks.arsenal import (
    ALL_CANDIDATES,
    AttackSchedule,
    AttackStage,
    StartPoint,
    get_attack,
    list_plugin_attacks,
)
from hoplite_core.errors import UsageError
from hoplite_core.threats import Norm, Threat

MAX_TARGET_CLASSES = 9
MIN_CANDIDATES_PER_STAGE = 16  # a batch of this many small images costs little more than one image
MIN_LARGE_CANDIDATES_PER_STAGE = 8

_MAX_SMALL_IMAGE_VALUES = 3 * 64 * 64
_SMOOTHING_SETTINGS = ("softness", "smoothing_decay_power")


def _build_pgd_stage(
    fraction: float, *, steps: int, softness: float, start: StartPoint, **settings: float
) -> AttackStage:
    return AttackStage("pgd", fraction, {"steps": steps, "softness": softness, **settings}, start=start)


def _build_targeted_pgd_stage(fraction: float, *, steps: int, softness: float, **settings: float) -> AttackStage:
    return AttackStage("pgd", fraction, {"steps": steps, "softness": softness, **settings}, per_target_class=True)


def _build_ranking_stage(softness: float) -> AttackStage:
    """Return a stage of two PGD steps per (image, target class) pair, whose margins rank pairs for later stages."""
    return replace(_build_targeted_pgd_stage(ALL_CANDIDATES, steps=2, softness=softness, first_step=1), start="clean")


def _build_score_based_schedule(attack: str) -> AttackSchedule:
    return AttackSchedule(
        initial_stages=[AttackStage(attack, ALL_CANDIDATES, {"queries": 2000})],
        repeated_stages=[AttackStage(attack, 0.2, {"queries": 5000})],
    )


# Smoothed gradients find the right region. True gradients must take over while the step is large enough to converge.
_L2_SETTINGS = {"smoothing_decay_power": 2, "tangent_weight": 0.9}

# The best softness depends on the model, so the repeated stages try several values, and the successful ones grow.
_DEFAULT_SCHEDULES: dict[Norm, AttackSchedule] = {
    "linf": AttackSchedule(
        initial_stages=(
            _build_pgd_stage(ALL_CANDIDATES, steps=6, softness=0, start="own"),
            _build_ranking_stage(softness=0.3),
            _build_targeted_pgd_stage(1.0, steps=10, softness=0.6, smoothing_decay_power=3),
            _build_targeted_pgd_stage(0.25, steps=25, softness=0.6, smoothing_decay_power=3),
        ),
        repeated_stages=(
            _build_targeted_pgd_stage(0.04, steps=40, softness=0),
            _build_targeted_pgd_stage(0.05, steps=40, softness=0.4, smoothing_decay_power=3),
            _build_targeted_pgd_stage(0.05, steps=40, softness=1.2, smoothing_decay_power=2),
            # The first search is independent of gradients. The second continues from their best candidate.
            AttackStage("square", 0.04, {"queries": 200, "first_side": 0.6, "last_side": 0.12}, refinement_steps=20),
            AttackStage(
                "square",
                0.04,
                {"queries": 200, "first_side": 0.25, "last_side": 0.06},
                start="worst",
                refinement_steps=10,
            ),
        ),
    ),
    "l2": AttackSchedule(
        initial_stages=(
            _build_pgd_stage(ALL_CANDIDATES, steps=8, softness=1.0, start="clean", first_step=1.0, **_L2_SETTINGS),
            _build_ranking_stage(softness=1.0),
            _build_targeted_pgd_stage(1.0, steps=10, softness=1.0, first_step=0.8, **_L2_SETTINGS),
            _build_pgd_stage(0.25, steps=30, softness=1.2, start="clean", first_step=0.4, **_L2_SETTINGS),
            _build_targeted_pgd_stage(0.8, steps=25, softness=1.2, first_step=0.65, **_L2_SETTINGS),
        ),
        repeated_stages=(
            AttackStage("fmn", 0.05, {"steps": 40, "softness": 1.0, "stop_when_fooled": True}),
            _build_targeted_pgd_stage(0.08, steps=30, softness=1.6, first_step=0.4, **_L2_SETTINGS),
            _build_targeted_pgd_stage(0.05, steps=30, softness=0.4, first_step=1.0, **_L2_SETTINGS),
            _build_pgd_stage(0.05, steps=30, softness=0.7, start="worst", first_step=1.0, **_L2_SETTINGS),
            AttackStage("square", 0.03, {"queries": 80}, start="worst", refinement_steps=20),
        ),
    ),
    "l1": AttackSchedule(
        initial_stages=(
            _build_pgd_stage(ALL_CANDIDATES, steps=6, softness=0.3, start="own"),
            _build_ranking_stage(softness=1.0),
            _build_targeted_pgd_stage(1.0, steps=10, softness=1.0),
            _build_targeted_pgd_stage(0.25, steps=30, softness=1.0),
            AttackStage("apgd", 0.25),
        ),
        repeated_stages=(
            AttackStage("fmn", 0.1, {"steps": 60, "softness": 1.0, "stop_when_fooled": True}),
            _build_targeted_pgd_stage(0.08, steps=50, softness=1.5),
            _build_targeted_pgd_stage(0.05, steps=50, softness=0.4),
            _build_targeted_pgd_stage(0.03, steps=50, softness=0),
            AttackStage("square", 0.03, {"queries": 200}, start="worst", refinement_steps=20),
        ),
    ),
    "l0": AttackSchedule(
        initial_stages=(
            AttackStage("sigma-zero", ALL_CANDIDATES, {"stop_when_fooled": True}),
            AttackStage("sparse-rs", ALL_CANDIDATES, {"queries": 300}),
        ),
        repeated_stages=(AttackStage("sparse-rs", 0.15, {"queries": 3000}),),
    ),
    "patch": AttackSchedule(
        # A network trained against patches ignores saturated ones, but is vulnerable to those found with small steps.
        initial_stages=(
            AttackStage("patch", ALL_CANDIDATES, {"places": 3, "refinements": 3, "steps": 25, "first_step": 0.12}),
            AttackStage("patch", ALL_CANDIDATES),
        ),
        repeated_stages=(
            AttackStage("patch", 0.15, {"places": 4, "refinements": 8, "steps": 60, "first_step": 0.1}),
            AttackStage("patch", 0.1, {"places": 100, "refinements": 40}),
            AttackStage("sparse-rs", 0.1, {"queries": 2000}),
        ),
    ),
    "spatial": AttackSchedule(
        initial_stages=(AttackStage("stadv", ALL_CANDIDATES),),
        repeated_stages=(
            AttackStage("stadv", 0.3, per_target_class=True),
            AttackStage("flow-search", 0.05, {"queries": 1000}),
        ),
    ),
}

_FINITE_DIFFERENCE_SCHEDULE = AttackSchedule(
    initial_stages=(
        AttackStage("square", ALL_CANDIDATES, {"queries": 500}),
        AttackStage("pgd", ALL_CANDIDATES, {"steps": 4, "first_step": 1, "softness": 0}, start="clean"),
        _build_targeted_pgd_stage(1.0, steps=4, softness=0),
    ),
    repeated_stages=(
        _build_targeted_pgd_stage(0.1, steps=15, softness=0),
        AttackStage("square", 0.1, {"queries": 2000}, start="worst"),
    ),
)
_BLACK_BOX_SCHEDULES: dict[Norm, AttackSchedule] = {
    "linf": _FINITE_DIFFERENCE_SCHEDULE,
    "l2": _FINITE_DIFFERENCE_SCHEDULE,
    "l1": _FINITE_DIFFERENCE_SCHEDULE,
    "l0": _build_score_based_schedule("sparse-rs"),
    "patch": _build_score_based_schedule("sparse-rs"),
    "spatial": _build_score_based_schedule("flow-search"),
}


def get_schedule(
    threat: Threat, attacks: Sequence[str] | None = None, *, estimated_gradients: bool = False
) -> AttackSchedule:
    """Return the attack schedule for `threat`.

    Args:
        threat: The threat, of which only the norm matters.
        attacks: Attack names that replace the default schedule. Each that supports the norm runs once, on every image,
            with its default settings.
        estimated_gradients: Whether to return the default for a model whose gradients must be estimated.

    Raises:
        UsageError: None of `attacks` supports the norm.
    """
    if attacks is not None:
        supported_names = [name for name in attacks if threat.norm in get_attack(name).norms]
        if not supported_names:
            raise UsageError(
                f"None of the attacks {', '.join(attacks)} supports {threat}. "
                f"Select an attack that supports {threat.norm}, or omit attacks to use the default schedule."
            )
        return AttackSchedule([AttackStage(name, ALL_CANDIDATES) for name in supported_names])
    if estimated_gradients:
        return _BLACK_BOX_SCHEDULES[threat.norm]
    plugin_stages = [AttackStage(name, ALL_CANDIDATES) for name in list_plugin_attacks(threat.norm)]
    return replace(_DEFAULT_SCHEDULES[threat.norm], plugin_stages=plugin_stages)


def merge_smoothing_variants(schedule: AttackSchedule) -> AttackSchedule:
    """Return `schedule` for a model on which smoothing has no effect.

    Of the repeated stages that differ only in their smoothing and fraction, the one with the largest fraction remains.
    """

    def remove_smoothing(stage: AttackStage) -> AttackStage:
        settings = {name: value for name, value in stage.settings.items() if name not in _SMOOTHING_SETTINGS}
        return replace(stage, settings=settings, fraction=0)

    stages: list[AttackStage] = []
    for stage in schedule.repeated_stages:
        variants = [other for other in schedule.repeated_stages if remove_smoothing(other) == remove_smoothing(stage)]
        if stage is max(variants, key=lambda variant: variant.fraction):
            stages.append(stage)
    return replace(schedule, repeated_stages=stages)


def is_large_image(image_shape: Sequence[int]) -> bool:
    """Return whether an image of `image_shape` (C, H, W) has more values than a 64x64 colour image."""
    return math.prod(image_shape) > _MAX_SMALL_IMAGE_VALUES


def get_min_candidate_count(image_shape: Sequence[int]) -> int:
    """Return the minimum number of candidates that a stage attacks, however small its fraction of a shard is."""
    return MIN_LARGE_CANDIDATES_PER_STAGE if is_large_image(image_shape) else MIN_CANDIDATES_PER_STAGE
