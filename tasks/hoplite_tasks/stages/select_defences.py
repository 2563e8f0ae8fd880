"""Selecting the defences and the warm start of a run. With `defences = "auto"`, this runs the defence search."""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

from pydantic import TypeAdapter

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.defences.registry import DEFAULT_DEFENCES, restore_defences
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.delivery.repository.ledger import Release
from hoplite_core.lifecycle.resume import DEFENCE_SEARCH_ENTRY, ResumeStore
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.models.architectures import Architecture, ArchitectureStyle
from hoplite_core.models.execution import get_default_device
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.defence_search import (
    MIN_CPU_FINE_TUNING_SEARCH_BUDGET_S,
    MIN_FINE_TUNING_TRIAL_IMAGES,
    DefenceSearchResult,
    TrialConfig,
    TrialOutput,
    TrialRequest,
    estimate_fine_tuning_trial_images,
    has_search_budget,
    list_fine_tuning_trials,
    list_initial_trials,
    list_warm_start_trials,
    run_trial,
    search_defences,
)
from hoplite_core.training.heuristics import DatasetStatistics
from hoplite_core.utils.progress import ProgressEvent, log_result, report_progress
from hoplite_tasks.executor import Executor
from hoplite_tasks.ray_backend.dataset_ref import DatasetSplitRef
from hoplite_tasks.stages.pretrained import load_pretrained_weights

_SEARCH_RESULT_ADAPTER = TypeAdapter(DefenceSearchResult)
_SMALL_BUDGET_REASON = "the budget is too small for a defence search, so the best known defences are used"

logger = logging.getLogger(__name__)


class DefenceSelection(NamedTuple):
    search: DefenceSearchResult | None  # None if the settings name the defences
    champion: Release | None  # the release that training may start from


def select_defences(
    context: RunContext, executor: Executor, dataset: Dataset, config: TrainingConfig
) -> DefenceSelection:
    """Resolve `auto` to defences and an architecture, with the champion as warm start if its weights are compatible."""
    champion = context.get_warm_start_release(dataset)
    if champion:
        champion_defences = restore_defences(champion.manifest.defence_settings)
        if champion_defences.weight_modifiers != config.defences.weight_modifiers:
            champion = None
    if context.defences is not DEFAULT_DEFENCES:
        return DefenceSelection(None, champion)
    if context.pretrained:
        return DefenceSelection(_select_fine_tuning_defences(context, executor, dataset, config, champion), champion)

    champion_weights = context.read_weights(champion) if champion else None
    champion_style = _get_architecture_style(champion_weights) if champion_weights else None
    previous_best = None
    if champion and champion.record.selected_defences and champion_style:
        previous_best = TrialConfig(champion.record.selected_defences, champion_style)
    if not has_search_budget(config):
        return DefenceSelection(_skip_search(previous_best, _SMALL_BUDGET_REASON), champion)
    initial_weights = champion_weights if previous_best else None

    def run_search() -> DefenceSearchResult:
        statistics = DatasetStatistics.from_data(dataset.train)
        if previous_best:
            trials = list_warm_start_trials(previous_best, statistics, context.threats, context.seed)
        else:
            trials = list_initial_trials(statistics, context.threats)
        return _run_trials(executor, dataset, config, trials, initial_weights)

    search = _load_or_run_search(context, build_training_key(dataset, config, initial_weights), run_search)
    return DefenceSelection(search, champion if search.architecture_style == champion_style else None)


def build_training_key(dataset: Dataset, config: TrainingConfig, initial_weights: bytes | None) -> dict[str, object]:
    """Return the `ResumeStore` key of a result that depends on `dataset`, `config` and `initial_weights`."""
    config_values = {field.name: getattr(config, field.name) for field in fields(config)}
    del config_values["secret"]  # a checkpoint holds what was drawn from it, so a resumed run may have another
    config_values["defences"] = list(config.defences.settings.items())
    return {
        "data_version": dataset.version,
        "config": config_values,
        "initial_weights": hashlib.sha256(initial_weights).hexdigest() if initial_weights else None,
    }


def _select_fine_tuning_defences(
    context: RunContext, executor: Executor, dataset: Dataset, config: TrainingConfig, champion: Release | None
) -> DefenceSearchResult:
    """Search by fine-tuning `champion`, or else the pretrained model, if each trial would see enough images."""
    previous_best = None
    if champion and champion.record.selected_defences:
        previous_best = TrialConfig(champion.record.selected_defences, None)
    is_short = not config.steps and config.budget_s < MIN_CPU_FINE_TUNING_SEARCH_BUDGET_S
    if not has_search_budget(config) or (is_short and not executor.get_worker_resources().gpus):
        return _skip_search(previous_best, _SMALL_BUDGET_REASON)
    weights = context.read_weights(champion) if champion else load_pretrained_weights(context, executor, dataset)

    def run_search() -> DefenceSearchResult:
        timing_s = 0.0
        if not config.steps:
            train = DatasetSplitRef.from_part(dataset.train)
            image_count, timing_s = executor.submit_task(_time_trial_on_worker, config, weights, train).result()
            if image_count < MIN_FINE_TUNING_TRIAL_IMAGES:
                reason = (
                    f"{_SMALL_BUDGET_REASON}: a trial would train on {image_count:,} images, and needs "
                    f"{MIN_FINE_TUNING_TRIAL_IMAGES:,}"
                )
                return replace(_skip_search(previous_best, reason), elapsed_s=timing_s)
        trials = list_fine_tuning_trials(previous_best.defences if previous_best else str(DEFAULT_DEFENCES))
        search = _run_trials(executor, dataset, config, trials, weights)
        return replace(search, elapsed_s=search.elapsed_s + timing_s)

    return _load_or_run_search(context, build_training_key(dataset, config, weights), run_search)


def _skip_search(previous_best: TrialConfig | None, reason: str) -> DefenceSearchResult:
    if previous_best:
        return DefenceSearchResult(*previous_best, reason, selected_by_search=True)
    return DefenceSearchResult(str(DEFAULT_DEFENCES), None, reason)


def _get_architecture_style(weights: bytes) -> ArchitectureStyle | None:
    architecture = deserialize_classifier(weights).architecture
    if not isinstance(architecture, Architecture):
        return None
    return ArchitectureStyle(architecture.family, architecture.input_transform)


def _load_or_run_search(
    context: RunContext, key: object, run_search: Callable[[], DefenceSearchResult]
) -> DefenceSearchResult:
    """Load or compute the search result. A resumed run's checkpoint needs the same winner and remaining budget."""
    store = ResumeStore.for_hoplite(context.workspace, context.name)
    if saved := store.load(DEFENCE_SEARCH_ENTRY, key):
        with suppress(ValueError):
            return _SEARCH_RESULT_ADAPTER.validate_json(saved)
    search = run_search()
    store.save(DEFENCE_SEARCH_ENTRY, key, _SEARCH_RESULT_ADAPTER.dump_json(search))
    return search


def _run_trials(
    executor: Executor,
    dataset: Dataset,
    config: TrainingConfig,
    trials: Sequence[TrialConfig],
    initial_weights: bytes | None,
) -> DefenceSearchResult:
    search = search_defences(config, trials, dataset.validation, initial_weights, partial(_run_rung, executor, dataset))
    log_result(f"ran {len(trials)} trials in {search.elapsed_s:.0f} s, and selected {search.defences}: {search.reason}")
    return search


def _run_rung(executor: Executor, dataset: Dataset, requests: Sequence[TrialRequest]) -> list[TrialOutput | None]:
    """Run each of `requests` as a separate task, and return their outputs, with None for a failed trial."""
    train = DatasetSplitRef.from_part(dataset.train)
    validation = DatasetSplitRef.from_part(dataset.validation)
    tasks = [executor.submit_task(_run_trial_on_worker, request, train, validation) for request in requests]
    outputs: list[TrialOutput | None] = []
    for index, task in enumerate(tasks):
        report_progress(ProgressEvent(f"running {len(tasks)} defence trials", index / len(tasks) if index else None))
        try:
            outputs.append(task.result())
        except Exception:  # it is eliminated, and the search continues
            logger.warning("Defence trial %d of %d failed and is eliminated.", index + 1, len(tasks), exc_info=True)
            outputs.append(None)
    return outputs


def _time_trial_on_worker(config: TrainingConfig, weights: bytes, train: DatasetSplitRef) -> tuple[int, float]:
    """Return the number of images that a trial would train on, and the duration of that measurement in seconds."""
    start_time = time.perf_counter()
    image_count = estimate_fine_tuning_trial_images(config, weights, train.open(), get_default_device())
    return image_count, time.perf_counter() - start_time


def _run_trial_on_worker(request: TrialRequest, train: DatasetSplitRef, validation: DatasetSplitRef) -> TrialOutput:
    return run_trial(request, train.open(), validation.open(), get_default_device())
