"""`defences = "auto"` on a real Ray cluster, with and without a champion."""

import pytest

from hoplite_core.lifecycle.resume import DEFENCE_SEARCH_ENTRY, ResumeStore
from hoplite_core.models.architectures import Architecture, ArchitectureStyle
from hoplite_core.training import defence_search
from hoplite_core.training.defence_search import DefenceSearchResult
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.stages import select_defences as stage
from hoplite_tasks.stages import train
from tests.support.bars import BAR_SHAPE
from tests.support.run_contexts import TRAINING_STEPS, create_context, patch_champion

PREVIOUS_BEST = "adversarial-training:recipe=consistency"
CHAMPION_STYLE = ArchitectureStyle("resnet", "contrast")
CHAMPION_ARCHITECTURE = Architecture(BAR_SHAPE, 3, 4, CHAMPION_STYLE.family, 0, CHAMPION_STYLE.input_transform)


@pytest.fixture
def search_budget(monkeypatch):
    """Set `MIN_SEARCH_STEPS` to 1, so that any budget permits a defence search."""
    monkeypatch.setattr(defence_search, "MIN_SEARCH_STEPS", 1)


def run_selection(workspace_directory, dataset, **settings):
    context = create_context(workspace_directory, **settings)
    return stage.select_defences(context, executor, dataset, train.build_training_config(context, class_count=3))


def test_select_defences_tolerates_failed_trial_and_reuses_search_and_deducts_search_time(
    ray, dataset, search_budget, tmp_path, monkeypatch
):
    run_trial = stage._run_trial_on_worker

    def fail_one_trial(request, *splits):
        if request.config.defences.recipe == "consistency":
            raise MemoryError
        return run_trial(request, *splits)

    monkeypatch.setattr(stage, "_run_trial_on_worker", fail_one_trial)
    search = run_selection(tmp_path, dataset).search
    assert search.selected_by_search
    assert len({(trial.defences, trial.network) for trial in search.rungs[0]}) >= 3
    assert PREVIOUS_BEST not in [trial.defences for trial in search.rungs[0]]

    monkeypatch.setattr(stage, "search_defences", pytest.fail)
    context = create_context(tmp_path)
    challenger = train.train_challenger(context, executor, dataset)
    training = challenger.training
    architecture = training.model.architecture
    assert challenger.defence_search == search
    assert ArchitectureStyle(architecture.family, architecture.input_transform) == search.architecture_style
    assert training.state.steps + search.steps == TRAINING_STEPS
    assert training.elapsed_s > search.elapsed_s + training.state.elapsed_s
    assert not ResumeStore.for_hoplite(context.workspace, "bars").has_entry(DEFENCE_SEARCH_ENTRY)


@pytest.mark.parametrize(
    ("previous_best", "expected"), [(PREVIOUS_BEST, PREVIOUS_BEST), (None, "adversarial-training")]
)
def test_select_defences_retains_previous_best_on_small_budget(dataset, tmp_path, monkeypatch, previous_best, expected):
    patch_champion(monkeypatch, CHAMPION_ARCHITECTURE, "adversarial-training+jpeg", previous_best)
    search, champion = run_selection(tmp_path, dataset)
    assert search.defences == expected
    assert search.selected_by_search == bool(previous_best)
    assert search.rungs == []
    assert champion.number == 1


@pytest.mark.parametrize(("previous_best", "best_index", "warm_start"), [(PREVIOUS_BEST, 1, True), (None, 0, False)])
def test_select_defences_runs_two_warm_started_trials_only_after_earlier_search(
    dataset, search_budget, tmp_path, monkeypatch, previous_best, best_index, warm_start
):
    def check_trials(config, trials, validation, initial_weights, run_rung):
        assert (len(trials) == 2) == warm_start
        assert (initial_weights is not None) == warm_start
        assert (trials[0].defences == PREVIOUS_BEST) == warm_start
        return DefenceSearchResult(*trials[best_index], "", selected_by_search=True)

    patch_champion(monkeypatch, CHAMPION_ARCHITECTURE, selected_defences=previous_best)
    monkeypatch.setattr(stage, "search_defences", check_trials)
    assert (run_selection(tmp_path, dataset).champion is not None) == warm_start


@pytest.mark.parametrize(
    ("defences", "warm_start"), [("auto", False), ("trapdoor:neurons=0.5", False), ("trapdoor+jpeg", True)]
)
def test_select_defences_warm_starts_from_trapdoor_only_with_trapdoor_detector(
    dataset, tmp_path, monkeypatch, defences, warm_start
):
    patch_champion(monkeypatch, CHAMPION_ARCHITECTURE, "trapdoor")
    assert (run_selection(tmp_path, dataset, defences=defences).champion is not None) == warm_start
