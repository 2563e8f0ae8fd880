"""The release rules over several cycles: the real cycle, ledger and bucket, with simulated models."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.delivery.repository import operations
from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.workspace.layout import Workspace
from hoplite_tasks.stages import evaluate
from tests.support.delivery import run_cli
from tests.support.pages import ParsedPage
from tests.support.simulation import (
    L2,
    LINF,
    NAME,
    UNCONVERGED_WARNING,
    WIDER_LINF,
    SimulatedProvider,
    make_images,
    simulate_cycles,
)

THREE_CLASSES = {"stop": 250, "yield": 250, "ahead": 250}


@pytest.fixture
def new_provider(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLITE_WORKSPACE", str(tmp_path / "workspace"))
    with simulate_cycles() as simulation:
        yield SimulatedProvider(
            simulation, Workspace.from_path(tmp_path / "workspace"), tmp_path / "source", THREE_CLASSES
        )


@pytest.fixture
def provider(new_provider):
    """A provider whose release 1 has 90% clean accuracy, and 50% under Linf 0.1."""
    assert new_provider.run_hoplite(0.9, 0.5).reason == "first release"
    return new_provider


def assert_challenger_held(provider, result, *values):
    """Check that consumers keep their release, and that the alert states the cost."""
    assert result.status == "waiting", result.reason
    assert provider.get_champion().number < provider.ledger.get_next_release_number(NAME)
    for value in (f"hoplite approve {NAME} --run {result.run_id}", *values):
        assert value in provider.simulation.alerts[-1]


def test_run_cycle_holds_challenger_with_missing_class_and_alerts_before_training(provider):
    provider.write_source({"yield": 250, "ahead": 250})
    provider.simulation.events.clear()
    assert_challenger_held(provider, provider.run_hoplite(0.96, 0.7), "loses class 'stop'")
    assert "no images of 'stop'" in provider.simulation.events[0]
    assert provider.simulation.events[1] == "train"

    provider.write_source(THREE_CLASSES)
    result = provider.run_hoplite(0.9, 0.5)
    assert result.report.to_dict()["training"]["warm_start"] == 1
    assert provider.list_statuses() == ["published", "superseded", "refused"]
    assert run_cli("approve", NAME).status == 1


def test_approve_accepts_missing_class_once(provider):
    provider.write_source({"yield": 250, "ahead": 250})
    assert_challenger_held(provider, provider.run_hoplite(0.6, 0.004), "clean accuracy of 60.0%", "release 1's 90.0%")
    assert run_cli("approve", NAME, "--json").json["release"] == 2
    assert provider.run_hoplite(0.6, 0.1).release == 3


def test_run_cycle_holds_challenger_with_renamed_class(provider):
    provider.write_source({"merge": 250, "yield": 250, "ahead": 250})
    assert_challenger_held(provider, provider.run_hoplite(0.96, 0.7), "adds class 'merge'", "loses class 'stop'")


def test_run_cycle_holds_challenger_with_disjoint_classes(provider):
    provider.write_source({"merge": 250, "New folder": 250})
    assert_challenger_held(provider, provider.run_hoplite(0.96, 0.7), "loses classes 'ahead', 'stop', 'yield'")


def test_run_cycle_holds_challenger_with_missing_class_after_all_releases_are_withdrawn(provider):
    operations.withdraw_release(provider.workspace, NAME, 1)
    provider.write_source({"yield": 250, "ahead": 250})
    assert provider.run_hoplite(0.96, 0.7).status == "waiting"
    provider.write_source(THREE_CLASSES)
    assert provider.run_hoplite(0.7, 0.3).release == 2


def test_run_cycle_holds_challenger_with_single_image_class(provider):
    provider.write_source(THREE_CLASSES | {"New folder": 0})
    assert_challenger_held(provider, provider.run_hoplite(0.92, 0.6), "recognises class 'New folder'")


@pytest.mark.parametrize(
    ("clean", "robust", "expected"),
    [(0.9, 0.5, "published"), (0.9, 0.496, "waiting"), (0.872, 0.6, "waiting"), (0.6, 0.004, "waiting")],
)
def test_run_cycle_compares_on_shared_classes_when_class_is_added(provider, clean, robust, expected):
    provider.write_source({"merge": 250} | THREE_CLASSES)  # every label moves
    result = provider.run_hoplite(clean, robust, class_accuracies={"merge": 0.3})
    assert result.status == expected
    assert "against 50.0%" in result.reason
    assert "same 750 gate images of the classes that both have" in ParsedPage(result.page_path.read_bytes()).text


@pytest.mark.parametrize("record_format", [1, 2])
def test_run_cycle_alerts_before_training_when_most_images_are_missing(provider, record_format):
    if record_format == 1:
        with closing(sqlite3.connect(provider.ledger.path)) as database, database:
            database.execute("UPDATE releases SET record = json_remove(record, '$.class_sizes')")
    provider.write_source({"stop": 2, "yield": 250, "ahead": 250})
    provider.simulation.events.clear()
    assert_challenger_held(provider, provider.run_hoplite(0.92, 0.6), "under half of the images of class 'stop'")
    assert "502 training images instead of 750" in provider.simulation.events[0]


@pytest.mark.parametrize("threats", [(LINF, L2), (L2,), (WIDER_LINF,)], ids=["added", "replaced", "eps edited"])
def test_run_cycle_bounds_clean_accuracy_when_threats_change(provider, threats):
    provider.write_settings(threats=threats)
    robust = {LINF: 0.5, L2: 0.4, WIDER_LINF: 0.4}
    assert_challenger_held(provider, provider.run_hoplite(0.848, robust), "more than 5 points below release 1's 90.0%")
    assert provider.run_hoplite(0.852, robust).release == 2


def test_run_cycle_bounds_retained_threat_when_threat_is_added(provider):
    provider.write_settings(threats=(LINF, L2))
    assert_challenger_held(provider, provider.run_hoplite(0.9, {LINF: 0.448, L2: 0.4}), "Linf 0.1 accuracy of 44.8%")
    assert provider.run_hoplite(0.9, {LINF: 0.452, L2: 0.4}).release == 2
    assert provider.list_statuses() == ["published", "superseded", "published"]


def test_run_cycle_does_not_apply_new_threat_tolerance_twice(provider):
    provider.write_settings(threats=(LINF, L2))
    assert provider.run_hoplite(0.86, 0.5).release == 2
    assert provider.run_hoplite(0.86, 0.54).release == 3
    provider.write_settings(threats=(LINF, L2, WIDER_LINF))
    assert_challenger_held(provider, provider.run_hoplite(0.82, 0.54), "release 1's 90.0%")


def test_run_cycle_uses_best_release_as_baseline_for_restored_threat(provider):
    provider.write_settings(threats=(L2,))
    assert provider.run_hoplite(0.9, {L2: 0.5}).release == 2
    provider.write_settings(threats=(LINF, L2))
    assert_challenger_held(
        provider, provider.run_hoplite(0.9, {LINF: 0.1, L2: 0.5}), "Linf 0.1 accuracy of 10.0%", "release 1's 50.0%"
    )


def test_run_cycle_applies_standard_tolerance_to_releases_with_same_threats(provider):
    provider.write_settings(threats=(LINF, L2))
    assert provider.run_hoplite(0.888, 0.5).release == 2
    assert provider.run_hoplite(0.872, 0.54).release == 3
    assert_challenger_held(provider, provider.run_hoplite(0.856, 0.6), "more than 2 points below release 2's 88.8%")


def test_run_cycle_measures_regression_from_best_release_until_approval(provider):
    assert provider.run_hoplite(0.884, 0.55).release == 2
    assert_challenger_held(provider, provider.run_hoplite(0.868, 0.6), "release 1's 90.0%")
    assert run_cli("approve", NAME).status == 0
    assert provider.run_hoplite(0.856, 0.65).release == 4


def test_approve_preserves_baseline_without_regression(provider):
    provider.write_settings(approval=True)
    assert provider.run_hoplite(0.884, 0.55).status == "waiting"
    assert run_cli("approve", NAME).status == 0
    assert "release 1's 90.0%" in provider.run_hoplite(0.868, 0.6).reason


def test_run_cycle_excludes_withdrawn_release_from_baselines(provider):
    assert provider.run_hoplite(0.884, 0.55).release == 2
    operations.withdraw_release(provider.workspace, NAME, 1)
    assert provider.run_hoplite(0.868, 0.6).release == 3


@pytest.mark.parametrize("image_count", [4, 12])
def test_run_cycle_holds_challenger_with_rare_class_regression(new_provider, image_count):
    new_provider.write_source({"stop": image_count, "yield": 1000, "ahead": 1000})
    new_provider.write_settings(evaluation_images=300)
    assert new_provider.run_hoplite(0.9, 0.5).release == 1
    assert_challenger_held(
        new_provider, new_provider.run_hoplite(0.92, 0.7, class_accuracies={"stop": 0}), "class 'stop' falls"
    )


def test_run_cycle_holds_unconverged_search_and_publishes_warning(provider):
    assert_challenger_held(provider, provider.run_hoplite(0.95, 0.9, converged=False), "did not converge")
    assert run_cli("approve", NAME).status == 0
    assert provider.get_champion().manifest.warnings == [UNCONVERGED_WARNING]
    assert UNCONVERGED_WARNING in ParsedPage(provider.workspace.index_page_file.read_bytes()).text


def test_run_cycle_holds_converged_challenger_below_unconverged_champion(new_provider):
    assert new_provider.run_hoplite(0.95, 0.9, converged=False).release == 1
    assert UNCONVERGED_WARNING in new_provider.simulation.alerts[-1]
    assert_challenger_held(new_provider, new_provider.run_hoplite(0.95, 0.6), "against the champion did not converge")


def test_run_cycle_holds_challenger_with_unlearned_new_class(provider):
    provider.write_source(THREE_CLASSES | {"merge": 250})
    assert_challenger_held(
        provider, provider.run_hoplite(0.9, 0.6, class_accuracies={"merge": 0.004}), "recognises class 'merge'"
    )


def test_run_cycle_uses_next_best_release_when_best_is_withdrawn(provider):
    assert [provider.run_hoplite(clean, robust).release for clean, robust in [(0.904, 0.55), (0.888, 0.6)]] == [2, 3]
    operations.withdraw_release(provider.workspace, NAME, 2)
    assert_challenger_held(provider, provider.run_hoplite(0.876, 0.65), "release 1's 90.0%")


def test_run_cycle_supersedes_candidate_after_champion_withdrawal(provider):
    provider.run_hoplite(0.9, 0.6)
    assert provider.run_hoplite(0.8, 0.7).status == "waiting"
    operations.withdraw_release(provider.workspace, NAME, 2)
    provider.run_hoplite(0.9, 0.5)
    assert provider.list_statuses() == ["published", "published", "superseded", "refused"]


def test_run_cycle_requires_significant_gain_with_few_groups(new_provider):
    new_provider.write_source({"stop": 50, "yield": 50})
    assert new_provider.run_hoplite(0.9, 0.5).release == 1
    assert new_provider.run_hoplite(0.9, 0.52).status == "refused"
    assert new_provider.run_hoplite(0.9, 0.56).release == 2


def test_run_cycle_does_not_release_below_min_accuracy(new_provider):
    new_provider.write_settings(floors={"clean": 0.9, "robust": 0.5})
    assert "clean accuracy of 89.6% on the gate images is below" in new_provider.run_hoplite(0.896, 0.6).reason
    assert "robust accuracy of 49.6%" in new_provider.run_hoplite(0.95, 0.496).reason
    assert new_provider.run_hoplite(0.9, 0.5).release == 1


def store_examples(provider, count, difficulty):
    """Store `count` examples that a model classifies if its clean accuracy is above `difficulty`."""
    images = np.concatenate([make_images("stop", 1, tag=100 + index) for index in range(count)])
    images[:, 1] = difficulty * 250
    store = ExampleStore(provider.workspace.get_examples_directory(NAME))
    return store, store.add_batch(LabelledExamples(images, np.full(count, "stop"), np.full(count, ""))).batch.id


def test_run_cycle_refuses_challenger_improving_only_on_single_submitted_example(provider):
    store_examples(provider, 1, difficulty=0.904)
    assert provider.run_hoplite(0.912, 0.484).status == "refused"


def test_run_cycle_holds_gain_on_held_out_submitted_examples(provider):
    store_examples(provider, 20, difficulty=0.904)
    result = provider.run_hoplite(0.912, 0.5)
    assert_challenger_held(provider, result, "5 of 5 held-out submitted examples correct, against 0")
    assert result.report.to_dict()["training"]["examples_rehearsed"] == 15
    assert run_cli("approve", NAME).status == 0
    assert_challenger_held(provider, provider.run_hoplite(0.9, 0.6), "only 0 of 5")


@pytest.mark.parametrize("hook", ["during_training", "before_packaging"])
def test_run_cycle_refuses_challenger_if_champion_is_withdrawn_during_run(provider, hook):
    setattr(provider.simulation, hook, lambda: provider.ledger.withdraw_release(NAME, 1))
    result = provider.run_hoplite(0.95, 0.9)
    assert result.status == "refused"
    assert "release 1 was withdrawn" in result.reason


@pytest.mark.parametrize("hook", ["during_training", "before_packaging"])
def test_run_cycle_refuses_challenger_if_examples_are_dropped_during_run(provider, hook):
    store, batch_id = store_examples(provider, 4, difficulty=0.1)
    setattr(provider.simulation, hook, lambda: store.drop_batch(batch_id))
    result = provider.run_hoplite(0.95, 0.9)
    assert result.status == "refused"
    assert "left the store" in result.reason


def test_run_cycle_refuses_challenger_if_approval_replaces_champion_during_run(provider):
    provider.write_settings(approval=True)
    provider.run_hoplite(0.9, 0.6)
    provider.simulation.during_training = lambda: run_cli("approve", NAME)
    assert "release 2 was approved" in provider.run_hoplite(0.9, 0.55).reason
    assert provider.list_statuses() == ["published", "approved", "refused"]


@pytest.mark.parametrize(("options", "expected"), [([], "approved"), (["--reject"], "rejected")])
def test_approve_clears_waiting_status_in_all_outputs(provider, options, expected):
    provider.write_settings(approval=True)
    result = provider.run_hoplite(0.9, 0.6)
    assert run_cli("approve", NAME, *options).status == 0
    assert run_cli("fleet", "--json").json["hoplites"][0]["last_night"]["result"] == expected
    assert "waiting" not in ParsedPage(provider.workspace.index_page_file.read_bytes()).text
    assert f"and then {expected}" in ParsedPage(result.page_path.read_bytes()).text
    assert provider.read_history().consecutive_refusals == 0


def test_report_cycle_table_labels_challenger_and_champion(provider):
    provider.run_hoplite(0.6, 0.1)
    (row,) = provider.simulation.tables[-1]
    assert row["Challenger clean"] == "60.0%"
    assert row["Challenger robust"] == "10.0%"
    assert row["Champion"] == "release 1"
    assert row["Champion clean"] == "90.0%"
    assert row["Champion robust"] == "50.0%"


def test_run_cycle_attacks_champion_only_on_new_gate_images(provider):
    counts = provider.simulation.attacked_counts
    champion_id = provider.simulation.specs[0].id
    counts.clear()
    assert provider.run_hoplite(0.9, 0.4).report.to_dict()["rivals"]["1"]["robust_accuracy"] == 0.5
    assert counts[champion_id] == 0

    provider.write_source(THREE_CLASSES, relabelled=["stop/gate/0"])
    provider.run_hoplite(0.9, 0.4)
    assert counts[champion_id] == 1

    provider.write_settings([WIDER_LINF])
    provider.run_hoplite(0.9, 0.4)
    assert counts[champion_id] > 750
    assert len(list(provider.workspace.get_evaluations_directory(NAME).iterdir())) == 2


@pytest.mark.parametrize(
    ("settings", "expected_counts"),
    [({"evaluation_budget": "1s"}, [100, 200]), ({"budget": "10m"}, [350, 350]), ({"steps": 10}, [750, 750])],
    ids=["minimum", "derived", "steps"],
)
def test_run_cycle_fits_gate_images_to_evaluation_budget(new_provider, settings, expected_counts):
    new_provider.write_settings(**settings)
    reports = [new_provider.run_hoplite(0.9, robust, pass_duration_s=0.006).report for robust in (0.5, 0.7)]
    assert [report.gate.image_count for report in reports] == expected_counts
    assert reports[1].to_dict()["rivals"]["1"]["images"] == expected_counts[1]


def test_run_cycle_compares_ten_images_per_class_despite_evaluation_budget(provider, monkeypatch):
    monkeypatch.setattr(evaluate, "_MIN_COMPARISON_IMAGES", 1)  # as if there were more than 20 classes
    provider.write_settings(evaluation_budget="1s")
    report = provider.run_hoplite(0.9, 0.7, pass_duration_s=1).report
    assert [entry["images"] for entry in report.to_dict()["gate"]["classes"]] == [10, 10, 10]
