"""The search behind `--defences auto`: successive halving (Jamieson and Talwalkar 2016) over defences and networks.

Each rung trains its trials briefly and compares them on validation images. Unlike in standard successive halving, the
baseline, which is the best known combination, always advances. It wins unless an alternative is significantly better.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.registry import DEFAULT_DEFENCES, parse_defences
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.evaluator import estimate_robust_mask
from hoplite_core.models.architectures import ArchitectureStyle, InputTransform
from hoplite_core.optim.config import LP_NORMS
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.fine_tuning import estimate_fine_tuning_image_count
from hoplite_core.training.heuristics import DatasetStatistics
from hoplite_core.training.model_selection import choose_architecture_style
from hoplite_core.training.trainer import train_classifier

# With a smaller budget, a trial is too short to be informative.
MIN_SEARCH_BUDGET_S = 300
MIN_SEARCH_STEPS = 10_000
# A pretrained model's cost varies, so its trials are also sized in images. It adapts to an attack in about this many.
MIN_FINE_TUNING_TRIAL_IMAGES = 8000
MIN_CPU_FINE_TUNING_SEARCH_BUDGET_S = 1800

_RECIPE_CANDIDATES = (f"{DEFAULT_DEFENCES}", f"{DEFAULT_DEFENCES}:recipe=consistency")
_NON_LP_COST_RATIO = 4  # the cost of a step under an L0, patch or spatial threat, relative to an Lp threat
_FIRST_RUNG_BUDGET_FRACTION = 0.015  # per trial
_FINAL_RUNG_BUDGET_FRACTION = 0.035
_EVALUATION_BUDGET_FRACTION = 0.25  # of a trial's budget
_EVALUATION_BATCH_SIZE = 128
_MAX_VALIDATION_SIZE = 4096
_SIGNIFICANCE_LEVEL = 0.1


class TrialConfig(NamedTuple):
    """A point in the search space. `defences` is in the syntax of `parse_defences`. A pretrained model has no style."""

    defences: str
    architecture_style: ArchitectureStyle | None

    @property
    def network(self) -> str:
        return str(self.architecture_style or "pretrained model")

    def __str__(self) -> str:
        return f"{self.defences} ({self.network})"


class TrialRequest(NamedTuple):
    """The input of `run_trial`: one trial in one rung."""

    config: TrainingConfig
    initial_weights: bytes | None
    validation_indices: NDArray[np.intp]


class TrialOutput(NamedTuple):
    """The output of `run_trial`. `robust_mask` covers the leading validation indices that fitted in the budget."""

    weights: bytes
    robust_mask: NDArray[np.bool_]
    elapsed_s: float


class TrialResult(NamedTuple):
    """The comparison of one trial with the baseline in one rung.

    Attributes:
        defences: The trial's defences.
        network: The trial's architecture style, as text.
        image_count: The number of validation images on which both it and the baseline were attacked.
        robust_accuracy: Its accuracy on those images under the quick evaluation.
        gain: That accuracy minus the baseline's.
        p_value: The one-sided p-value of the gain.
        elapsed_s: The duration of its training and evaluation.
    """

    defences: str
    network: str
    image_count: int
    robust_accuracy: float
    gain: float
    p_value: float
    elapsed_s: float


@dataclass(frozen=True)
class DefenceSearchResult:
    """The defences and network that `auto` selected.

    Attributes:
        defences: The selected defences, in the syntax of `parse_defences`.
        architecture_style: The selected style, or None to choose it from the data or to fine-tune a pretrained model.
        reason: The explanation for the report.
        selected_by_search: Whether a search, in this run or an earlier one, made the selection.
        elapsed_s: The total duration of all trials.
        steps: The total steps of all trials, if the budget is in steps.
        rungs: The results of each rung, without the trials that failed.
    """

    defences: str
    architecture_style: ArchitectureStyle | None
    reason: str
    selected_by_search: bool = False
    elapsed_s: float = 0.0
    steps: int = 0
    rungs: list[list[TrialResult]] = field(default_factory=list)

    def build_training_config(self, config: TrainingConfig) -> TrainingConfig:
        """Return `config` with the selected defences and style, and the search's cost subtracted from the budget.

        At least half of `config.budget_s` remains.
        """
        return replace(
            config,
            budget_s=max(config.budget_s - self.elapsed_s, config.budget_s / 2),
            steps=config.steps - self.steps if config.steps else None,
            defences=parse_defences(self.defences),
            architecture_style=self.architecture_style,
            select_detectors=True,
        )


RungRunner = Callable[[Sequence[TrialRequest]], Sequence[TrialOutput | None]]
"""A function that calls `run_trial` for each request, and returns None for a trial that fails."""


class _Rung(NamedTuple):
    budget_fraction: float  # per trial
    validation_indices: NDArray[np.intp]
    is_final: bool


def has_search_budget(config: TrainingConfig) -> bool:
    """Return whether the budget of `config` is large enough for a search to be informative.

    If `config.steps` is set, it must reach `MIN_SEARCH_STEPS`. Otherwise `config.budget_s` must reach
    `MIN_SEARCH_BUDGET_S`, multiplied by `_NON_LP_COST_RATIO` if any threat's norm is not in `LP_NORMS`.
    """
    if config.steps:
        return config.steps >= MIN_SEARCH_STEPS
    cost_ratio = 1 if all(threat.norm in LP_NORMS for threat in config.threats) else _NON_LP_COST_RATIO
    return config.budget_s >= cost_ratio * MIN_SEARCH_BUDGET_S


def estimate_fine_tuning_trial_images(
    config: TrainingConfig, initial_weights: bytes, data: Part, device: torch.device
) -> int:
    """Time `initial_weights` on `device`, and return the number of images that one fine-tuning trial would train on."""
    trial_config = replace(
        config, budget_s=config.budget_s * _FINAL_RUNG_BUDGET_FRACTION * (1 - _EVALUATION_BUDGET_FRACTION)
    )
    return round(estimate_fine_tuning_image_count(trial_config, data, deserialize_classifier(initial_weights), device))


def list_fine_tuning_trials(baseline_defences: str) -> list[TrialConfig]:
    """Return a pretrained model's trials: `baseline_defences`, and another recipe.

    No trial has a preprocessor, with which the weights could not be exported to the user's own class.
    """
    alternative = next(defences for defences in _RECIPE_CANDIDATES if defences != baseline_defences)
    return [TrialConfig(baseline_defences, None), TrialConfig(alternative, None)]


def list_initial_trials(statistics: DatasetStatistics, threats: Sequence[Threat]) -> list[TrialConfig]:
    """Return the baseline trial for `statistics` and `threats`, then trials that each change one of its settings."""
    style = choose_architecture_style(statistics)
    other_transform: InputTransform = "plain"
    if style.input_transform == "plain":
        other_transform = "two-tone" if statistics.has_uniform_background else "contrast"
    baseline_defences, *other_defences = _list_candidate_defences(statistics, threats)
    return [
        TrialConfig(baseline_defences, style),
        TrialConfig(baseline_defences, style._replace(input_transform=other_transform)),
        TrialConfig(baseline_defences, style._replace(family="resnet" if style.family == "cnn" else "cnn")),
        *(TrialConfig(defences, style) for defences in other_defences),
    ]


def list_warm_start_trials(
    previous_best: TrialConfig, statistics: DatasetStatistics, threats: Sequence[Threat], run_index: int
) -> list[TrialConfig]:
    """Return the trials of a later search: `previous_best`, and one alternative that rotates with `run_index`."""
    candidates = _list_candidate_defences(statistics, threats)
    alternatives = [defences for defences in candidates if defences != previous_best.defences]
    return [previous_best, previous_best._replace(defences=alternatives[run_index % len(alternatives)])]


def _list_candidate_defences(statistics: DatasetStatistics, threats: Sequence[Threat]) -> list[str]:
    """Return the defence specifications to try for `statistics` and `threats`, with the baseline first.

    No candidate is known to fail against adaptive attacks, or needs several forward passes.
    """
    candidates = list(_RECIPE_CANDIDATES)
    if statistics.is_binary:
        candidates.append(f"{DEFAULT_DEFENCES}+bit-depth:bits=1")
    if any(threat.norm == "l0" for threat in threats):
        candidates.append(f"{DEFAULT_DEFENCES}+inpainting")
    return candidates


def search_defences(
    config: TrainingConfig,
    trials: Sequence[TrialConfig],
    validation: Part,
    initial_weights: bytes | None,
    run_rung: RungRunner,
) -> DefenceSearchResult:
    """Select one of `trials` by successive halving on the robust accuracy on `validation`.

    The time of every trial is charged, even if trials run in parallel: their workers could have trained other hoplites.

    Args:
        config: The configuration of the whole run. Each trial gets a fraction of its budget.
        trials: The search space. The first trial that does not fail is the baseline.
        validation: The images that trials are compared on.
        initial_weights: The serialized model that every trial starts from, or None to start from scratch.
        run_rung: The function that runs the trials of one rung.
    """
    result = DefenceSearchResult(*trials[0], reason="every trial failed")
    weights_by_trial = dict.fromkeys(trials, initial_weights)
    for rung in _build_rungs(len(trials), len(validation)):
        requests = [
            TrialRequest(_build_trial_config(trial, config, rung.budget_fraction), weights, rung.validation_indices)
            for trial, weights in weights_by_trial.items()
        ]
        all_outputs = run_rung(requests)
        result = _add_rung_cost(result, requests, all_outputs)
        outputs = {trial: output for trial, output in zip(weights_by_trial, all_outputs, strict=True) if output}
        if not outputs:
            break

        baseline, *alternatives = outputs
        groups = validation.groups[rung.validation_indices]
        comparisons = {
            trial: _compare_with_baseline(trial, outputs[trial], outputs[baseline], groups) for trial in outputs
        }
        result = replace(result, selected_by_search=True, rungs=[*result.rungs, list(comparisons.values())])
        if not alternatives:
            return _select_trial(result, baseline, "every other trial failed")

        best_alternative = max(alternatives, key=lambda trial: comparisons[trial].gain)
        comparison = comparisons[best_alternative]
        if rung.is_final and comparison.p_value <= _SIGNIFICANCE_LEVEL:
            return _select_trial(
                result,
                best_alternative,
                f"the selected trial beat the baseline, {baseline}: {_format_gain(comparison)}",
            )
        reason = f"the best alternative, {best_alternative}, did not beat the baseline: {_format_gain(comparison)}"
        result = _select_trial(result, baseline, reason)
        if comparison.p_value > 1 - _SIGNIFICANCE_LEVEL:
            break
        weights_by_trial = {trial: outputs[trial].weights for trial in (baseline, best_alternative)}
    return result


def run_trial(request: TrialRequest, data: Part, validation: Part, device: torch.device) -> TrialOutput:
    """Train a model with `request.config` on `data`, then attack it on `request.validation_indices` of `validation`.

    Unless the trial has a step budget, the evaluation stops after the batch that exhausts `budget_s`.
    """
    config = request.config
    champion = deserialize_classifier(request.initial_weights) if request.initial_weights else None
    training_config = replace(config, budget_s=config.budget_s * (1 - _EVALUATION_BUDGET_FRACTION))
    training_result = train_classifier(training_config, data, validation, device, champion=champion)

    evaluation_start_time = time.perf_counter()
    model = training_result.model.to(device)
    robust_masks = []
    for start in range(0, len(request.validation_indices), _EVALUATION_BATCH_SIZE):
        batch = validation.take(request.validation_indices[start : start + _EVALUATION_BATCH_SIZE])
        robust_masks.append(estimate_robust_mask(model, batch, config.threats, config.seed))
        elapsed_s = training_result.elapsed_s + time.perf_counter() - evaluation_start_time
        if not config.steps and elapsed_s >= config.budget_s:
            break
    return TrialOutput(training_result.weights, np.concatenate(robust_masks), elapsed_s)


def _build_rungs(trial_count: int, validation_size: int) -> list[_Rung]:
    """Return one or two rungs, on disjoint validation indices so that selection noise does not bias the final rung."""
    image_count = min(validation_size, _MAX_VALIDATION_SIZE)
    first_indices, final_indices = np.split(np.arange(image_count), [image_count // 3])
    final_rung = _Rung(_FINAL_RUNG_BUDGET_FRACTION, final_indices, is_final=True)
    if trial_count <= 2 or len(first_indices) == 0:
        return [final_rung]
    return [_Rung(_FIRST_RUNG_BUDGET_FRACTION, first_indices, is_final=False), final_rung]


def _build_trial_config(trial: TrialConfig, config: TrainingConfig, budget_fraction: float) -> TrainingConfig:
    return replace(
        config,
        budget_s=budget_fraction * config.budget_s,
        steps=max(1, round(budget_fraction * config.steps)) if config.steps else None,
        defences=parse_defences(trial.defences),
        architecture_style=trial.architecture_style,
    )


def _add_rung_cost(
    result: DefenceSearchResult, requests: Sequence[TrialRequest], outputs: Sequence[TrialOutput | None]
) -> DefenceSearchResult:
    """Add the time and steps of `requests` to `result`. A trial whose output is None counts as its `budget_s`."""
    elapsed_s = sum(
        output.elapsed_s if output else request.config.budget_s
        for request, output in zip(requests, outputs, strict=True)
    )
    steps = sum(request.config.steps or 0 for request in requests)
    return replace(result, elapsed_s=result.elapsed_s + elapsed_s, steps=result.steps + steps)


def _select_trial(result: DefenceSearchResult, trial: TrialConfig, reason: str) -> DefenceSearchResult:
    return replace(result, defences=trial.defences, architecture_style=trial.architecture_style, reason=reason)


def _compare_with_baseline(
    trial: TrialConfig, output: TrialOutput, baseline_output: TrialOutput, groups: NDArray[np.int64]
) -> TrialResult:
    # Imported lazily because it needs SciPy, and this package must be importable with torch alone.
    from hoplite_core.evaluation.paired_test import compute_paired_p_value, sum_gains_by_group

    image_count = min(len(output.robust_mask), len(baseline_output.robust_mask))
    robust_mask = output.robust_mask[:image_count]
    group_gains = sum_gains_by_group(robust_mask, baseline_output.robust_mask[:image_count], groups[:image_count])
    return TrialResult(
        defences=trial.defences,
        network=trial.network,
        image_count=image_count,
        robust_accuracy=float(robust_mask.mean()),
        gain=float(group_gains.sum() / image_count),
        p_value=compute_paired_p_value(group_gains),
        elapsed_s=output.elapsed_s,
    )


def _format_gain(result: TrialResult) -> str:
    return f"{100 * result.gain:+.1f} points on {result.image_count:,} validation images, p = {result.p_value:.2g}"
