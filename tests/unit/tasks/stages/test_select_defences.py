"""`defences = "auto"` for a pretrained model, with tasks run in this process."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.models.traced import TracedGraph
from hoplite_core.training import defence_search
from hoplite_core.training.trainer import train_classifier
from hoplite_tasks.stages import select_defences as stage
from tests.support.defences import make_color_dataset, make_training_config
from tests.support.run_contexts import create_context, patch_champion
from tests.support.traced import make_traced_classifier
from tests.support.training import build_model, create_dataset

BASELINE = "adversarial-training"
CONSISTENCY = "adversarial-training:recipe=consistency"


@pytest.fixture(scope="module")
def weights():
    return serialize_classifier(make_traced_classifier())


@pytest.fixture
def run_selection(tmp_path, weights, monkeypatch):
    """A function that returns the search result for a budget, and the number of tasks that it ran."""
    parts = {split: make_color_dataset(16, seed) for seed, split in enumerate(SPLITS)}
    dataset = create_dataset(tmp_path / "dataset", "abcd", parts)
    context = replace(create_context(tmp_path), pretrained=SimpleNamespace())
    monkeypatch.setattr(stage, "load_pretrained_weights", lambda *_: weights)
    monkeypatch.setattr(stage.DatasetSplitRef, "from_part", lambda part: SimpleNamespace(open=lambda: part))

    def run_defence_selection(budget_s=60, steps=None, gpus=0):
        tasks = []

        def submit_task(function, *arguments):
            tasks.append(function)
            return SimpleNamespace(result=lambda: function(*arguments))

        executor = SimpleNamespace(submit_task=submit_task, get_worker_resources=lambda: SimpleNamespace(gpus=gpus))
        config = make_training_config("auto", steps=steps, budget_s=budget_s)
        return stage.select_defences(context, executor, dataset, config).search, len(tasks)

    return run_defence_selection


@pytest.mark.parametrize(("previous_best", "expected"), [(None, BASELINE), (CONSISTENCY, CONSISTENCY)])
def test_select_defences_spends_nothing_of_short_cpu_budget(run_selection, monkeypatch, previous_best, expected):
    patch_champion(monkeypatch, build_model().architecture, selected_defences=previous_best)
    search, task_count = run_selection(budget_s=600)
    assert (search.defences, search.elapsed_s, task_count) == (expected, 0, 0)


@pytest.mark.parametrize(("budget_s", "gpus"), [(1800, 0), (600, 1)])
def test_select_defences_skips_search_for_slow_model_and_reuses_decision(run_selection, monkeypatch, budget_s, gpus):
    monkeypatch.setattr(stage, "MIN_FINE_TUNING_TRIAL_IMAGES", 10**12)
    search, task_count = run_selection(budget_s, gpus=gpus)
    assert (search.defences, search.rungs, search.selected_by_search, task_count) == (BASELINE, [], False, 1)
    assert f"{10**12:,}" in search.reason
    assert search.elapsed_s > 0
    assert run_selection(budget_s, gpus=gpus) == (search, 0)


def test_select_defences_searches_for_fast_model(run_selection, monkeypatch):
    monkeypatch.setattr(stage, "MIN_FINE_TUNING_TRIAL_IMAGES", 1)
    monkeypatch.setattr(stage, "_run_rung", lambda executor, dataset, requests: [None] * len(requests))
    search, _ = run_selection(budget_s=2000)
    assert search.elapsed_s > 0.07 * 2000


def test_select_defences_fine_tunes_pretrained_model_in_each_trial(run_selection, monkeypatch):
    architectures = []

    def record_training(*arguments, **options):
        result = train_classifier(*arguments, **options)
        architectures.append(type(result.model.architecture))
        return result

    monkeypatch.setattr(defence_search, "MIN_SEARCH_STEPS", 1)
    monkeypatch.setattr(defence_search, "train_classifier", record_training)
    search, _ = run_selection(steps=60)
    assert architectures == [TracedGraph, TracedGraph]
    assert [[trial.defences for trial in rung] for rung in search.rungs] == [[BASELINE, CONSISTENCY]]
    assert search.selected_by_search
    assert search.architecture_style is None
