"""Timing and verification of one benchmark case. Every library's output is verified in the same way."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.attacks.reference_models import ReferenceModels
from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.runner import run_attack, verify_adversarial
from hoplite_core.attacks.sticker import Camera
from hoplite_core.attacks.wrappers import fooling_rate
from hoplite_core.threats import Threat

STEP_COUNTS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500, 700, 1000, 1500, 2000)
"""The step counts that are swept for Hoplite and for the baselines."""

_DISTANCE_TOLERANCE = 0.001  # libraries that find the same boundary point still overshoot it by different amounts
_MIN_SINGLE_RUN_S = 0.3  # shorter runs are noisy and include warm-up, so they are repeated
_MAX_REPEATS = 3

Settings = Mapping[str, Any]
Clock = Callable[[], float]


class RandomViewModel(nn.Module):
    """A model that applies a random view transformation to each image."""

    def __init__(self, model: nn.Module, camera: Camera) -> None:
        super().__init__()
        self.model = model
        self.camera = camera

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.camera.sample_view(images, None))


@dataclass(frozen=True)
class AttackProblem:
    """The input of every library: a frozen `model`, and one batch of `images` that `model` classifies correctly."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    targets: Tensor | None
    threat: Threat
    class_count: int


class Baseline(NamedTuple):
    """Another library's `attack`, which maps a problem and a step count to images, and its `max_steps`."""

    attack: Callable[[AttackProblem, int], Tensor | np.ndarray]
    max_steps: int


@dataclass(frozen=True)
class BenchmarkCase:
    """One row of the comparison table.

    Attributes:
        attack: The attack's name in Hoplite's registry.
        threat: For a minimum-norm attack, a threat large enough to contain every image.
        model: The name of a reference model.
        image_count: The number of images to attack.
        baselines: The other libraries' implementations, by name.
        sweep: The settings to try for Hoplite's attack, cheapest first.
        settings: Settings for every run of Hoplite's attack.
        targeted: Whether to target the class after each label.
        camera: If set, the model is a `RandomViewModel` and success is measured over new views.
        wrap_model: Returns the model that Hoplite's attack receives.
        note: A footnote for the table.
    """

    attack: str
    threat: Threat
    model: str
    image_count: int
    _: KW_ONLY
    baselines: Mapping[str, Baseline]
    sweep: Sequence[Settings]
    settings: Settings = field(default_factory=dict)
    targeted: bool = False
    camera: Camera | None = None
    wrap_model: Callable[[nn.Module], nn.Module] = lambda model: model
    note: str = ""

    @property
    def name(self) -> str:
        return f"{self.attack}/{self.threat.norm}/{self.model}"

    @property
    def is_minimum_norm(self) -> bool:
        return get_attack(self.attack).minimal


@dataclass(frozen=True)
class Measurement:
    """The verified result of one run. Only minimum-norm attacks have a `median_distance`; failures count as inf."""

    settings: Settings
    success_rate: float
    median_distance: float | None
    duration_s: float

    @property
    def strength_sort_key(self) -> tuple[float, ...]:
        """A sort key that is higher for a stronger attack."""
        return (self.success_rate,) if self.median_distance is None else (-self.median_distance, self.success_rate)

    def is_at_least_as_strong(self, other: Measurement) -> bool:
        is_as_close = (self.median_distance or 0) <= (other.median_distance or 0) * (1 + _DISTANCE_TOLERANCE)
        return is_as_close and self.success_rate >= other.success_rate


@dataclass(frozen=True)
class AttackComparison:
    """The results of one case.

    Attributes:
        default_run: Hoplite's attack with the case's default settings.
        baselines: Each baseline at its full step count, best first: by quality, then by speed.
        fastest_baseline: The fastest baseline run that matches the best baseline's quality.
        matching_run: Hoplite's fastest run that matches that quality, if any does.
        errors: The exception type of each baseline that raised.
    """

    case: BenchmarkCase
    default_run: Measurement
    baselines: Mapping[str, Measurement]
    fastest_baseline: tuple[str, Measurement]
    matching_run: Measurement | None
    errors: Mapping[str, str]


def build_sweep(setting: str, max_count: int) -> list[Settings]:
    """Return settings that assign each of `STEP_COUNTS` up to `max_count` to `setting`."""
    return [{setting: count} for count in STEP_COUNTS if count <= max_count]


def compare_attacks(case: BenchmarkCase, models: ReferenceModels, clock: Clock = time.perf_counter) -> AttackComparison:
    """Measure the shortest time in which Hoplite and the baselines of `case` reach the best baseline's quality."""
    problem = build_problem(case, models)
    measure = partial(_measure_attack, problem=problem, case=case, clock=clock)

    def measure_hoplite(settings: Settings) -> Measurement:
        def run_hoplite() -> Tensor:
            return run_attack(
                case.attack,
                case.wrap_model(problem.model),
                problem.images,
                problem.labels,
                problem.threat,
                targets=problem.targets,
                **{**case.settings, **settings},
            ).images

        return measure(run_hoplite, settings)

    def measure_baseline(name: str, settings: Settings) -> Measurement:
        def run_baseline() -> Tensor:
            adv_images = torch.as_tensor(case.baselines[name].attack(problem, settings["steps"])).detach().float()
            problem.model(adv_images)  # the verification pass, which `run_attack` also includes
            return adv_images

        return measure(run_baseline, settings)

    def measure_shortened_baseline(name: str, settings: Settings) -> Measurement:
        try:
            return measure_baseline(name, settings)
        except RuntimeError, ArithmeticError:  # some step-size schedules fail with very few steps
            return Measurement(settings, success_rate=0, median_distance=math.inf, duration_s=0)

    _warm_up_attacks(case, models)
    full_runs = {}
    errors = {}
    for name, baseline in case.baselines.items():
        try:
            full_runs[name] = measure_baseline(name, {"steps": baseline.max_steps})
        except Exception as error:
            if len(errors) + 1 == len(case.baselines):
                raise
            errors[name] = type(error).__name__
    full_runs = dict(
        sorted(full_runs.items(), key=lambda item: (item[1].strength_sort_key, -item[1].duration_s), reverse=True)
    )

    fastest_name, best_run = next(iter(full_runs.items()))
    fastest_run = best_run
    for name in full_runs:
        sweep = build_sweep("steps", case.baselines[name].max_steps - 1)
        run = find_cheapest_match(partial(measure_shortened_baseline, name), sweep, best_run, fastest_run.duration_s)
        if run and run.duration_s < fastest_run.duration_s:
            fastest_name = name
            fastest_run = run

    default_run = measure_hoplite({})
    hoplite_runs = (find_cheapest_match(measure_hoplite, case.sweep, best_run), default_run)
    matching_runs = [run for run in hoplite_runs if run and run.is_at_least_as_strong(best_run)]
    return AttackComparison(
        case=case,
        default_run=default_run,
        baselines=full_runs,
        fastest_baseline=(fastest_name, fastest_run),
        matching_run=min(matching_runs, key=lambda run: run.duration_s, default=None),
        errors=errors,
    )


def find_cheapest_match(
    measure: Callable[[Settings], Measurement],
    sweep: Sequence[Settings],
    target: Measurement,
    max_duration_s: float = math.inf,
) -> Measurement | None:
    """Return the first run of `sweep` that is as strong as `target`, unless an earlier one exceeds `max_duration_s`.

    To save time it tests every second setting, and then the one before the first match.
    """
    measure_at = cache(lambda index: measure(sweep[index]))
    for index in range((len(sweep) + 1) % 2, len(sweep), 2):
        if measure_at(index).is_at_least_as_strong(target) or measure_at(index).duration_s > max_duration_s:
            runs = map(measure_at, (max(index - 1, 0), index))
            return next((run for run in runs if run.is_at_least_as_strong(target)), None)
    return None


def build_problem(case: BenchmarkCase, models: ReferenceModels) -> AttackProblem:
    """Load `case.model` and the first `case.image_count` test images that the model classifies correctly."""
    model = models.load_model(case.model)
    images, labels = models.load_test_images(case.model, 2 * case.image_count + 20)
    logits = model(images)
    indices = (logits.argmax(1) == labels).nonzero()[: case.image_count, 0]
    class_count = logits.shape[1]
    return AttackProblem(
        model=RandomViewModel(model, case.camera).eval() if case.camera else model,
        images=images[indices],
        labels=labels[indices],
        targets=(labels[indices] + 1) % class_count if case.targeted else None,
        threat=case.threat,
        class_count=class_count,
    )


def _warm_up_attacks(case: BenchmarkCase, models: ReferenceModels) -> None:
    """Load `case.attack` and run each baseline once, to exclude first-call costs from the timings."""
    get_attack(case.attack).load()
    problem = build_problem(replace(case, image_count=1), models)
    for baseline in case.baselines.values():
        with suppress(Exception):
            baseline.attack(problem, 1)


def _measure_attack(
    attack: Callable[[], Tensor], settings: Settings, *, problem: AttackProblem, case: BenchmarkCase, clock: Clock
) -> Measurement:
    clean_images = problem.images.clone()
    duration_s = math.inf
    for _ in range(_MAX_REPEATS):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        start_time = clock()
        adv_images = attack()
        duration_s = min(duration_s, clock() - start_time)
        adv_images = adv_images.clone()
        problem.images.detach().copy_(clean_images)  # some baselines modify their input
        if duration_s > _MIN_SINGLE_RUN_S:
            break

    ball = build_ball(clean_images, problem.threat)
    goal = Goal(problem.labels, problem.targets)
    adv_images, success, _ = verify_adversarial(problem.model, ball, goal, adv_images)
    success_rates = fooling_rate(problem.model, adv_images, goal, draws=20, seed=1) if case.camera else success.float()
    median_distance = None
    if case.is_minimum_norm:
        median_distance = float(torch.where(success, ball.distance(adv_images), torch.inf).median())
    return Measurement(settings, float(success_rates.mean()), median_distance, duration_s)
