"""The poison policy over several cycles: the real cycle, ledger and bucket, with simulated models and cleaning."""

import json

import numpy as np
import pytest

from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.delivery.client import updater
from hoplite_core.delivery.repository import operations
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.lifecycle.lineage import read_initial_weights, record_poisoned_examples, record_poisoned_releases
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import LINEAGE_FILE
from tests.support.delivery import Provider, run_cli
from tests.support.pages import ParsedPage
from tests.support.simulation import NAME, SimulatedProvider, make_images, simulate_cycles

GATE_COUNTS = {"stop": 50, "yield": 50}
POISON = ["stop/train/0", "stop/train/1"]
CHANCE_ACCURACIES = (0.5, 0.1)


@pytest.fixture
def provider(tmp_path, monkeypatch):
    """A provider with one release, which trained on the images of `POISON`."""
    workspace = Workspace.from_path(tmp_path / "workspace")
    monkeypatch.setenv("HOPLITE_WORKSPACE", str(workspace.root))
    with simulate_cycles() as simulation:
        provider = SimulatedProvider(simulation, workspace, tmp_path / "source", GATE_COUNTS)
        assert provider.run_hoplite(0.9, 0.5).release == 1
        yield provider


def run_hoplite_on_source(provider, accuracies, from_scratch=False, gate_counts=GATE_COUNTS, **source):
    provider.write_source(gate_counts, **source)
    return provider.run_hoplite(*accuracies, from_scratch=from_scratch)


def assert_warm_start(result, release):
    report = result.report.to_dict()
    assert report["training"]["warm_start"] == release
    assert report["data"]["poison_in_champion"] == 0


def assert_champion_poisoned(result, image_count):
    report = result.report.to_dict()
    assert report["training"]["warm_start"] is None
    assert report["data"]["poison_in_champion"] == image_count


def list_withdrawn_releases(provider):
    return [release.number for release in provider.ledger.list_releases(NAME) if release.withdrawn]


def test_run_cycle_withdraws_every_poisoned_release_on_replacement(provider, tmp_path):
    provider.write_settings(sections={"keep": {"releases": 1, "runs": 1}})
    consumer_store = Provider(provider.workspace).invite_consumer(tmp_path / "consumer", [NAME])
    second = provider.run_hoplite(0.92, 0.6)
    assert provider.ledger.list_releases(NAME)[0].pruned

    provider.write_settings()
    third = run_hoplite_on_source(provider, (0.92, 0.58), poison=POISON)
    assert third.release == 3
    assert_champion_poisoned(third, image_count=2)
    assert list_withdrawn_releases(provider) == [1, 2]
    assert "release 2 trained on 2 images" in third.reason
    assert "has been withdrawn" in ParsedPage(second.page_path.read_bytes()).text
    updater.pull_releases(consumer_store)
    assert consumer_store.read_state().licence.hoplites[NAME].withdrawn == [1, 2]
    assert run_cli("fleet").status == 0
    assert_warm_start(run_hoplite_on_source(provider, (0.92, 0.7), poison=POISON), release=3)


def test_run_cycle_alerts_on_poison_before_training_and_holds_worse_replacement(provider):
    provider.simulation.events.clear()
    assert run_hoplite_on_source(provider, (0.7, 0.02), poison=POISON[:1]).status == "waiting"
    assert f"hoplite withdraw {NAME} 1" in provider.simulation.events[0]
    assert run_cli("fleet").status == 1

    assert run_cli("approve", NAME).status == 0
    assert list_withdrawn_releases(provider) == [1]
    assert run_cli("fleet").status == 0


def test_record_poisoned_releases_includes_releases_trained_on_poisoned_examples(provider):
    store = ExampleStore(provider.workspace.get_examples_directory(NAME))
    batch = store.add_batch(LabelledExamples(make_images("stop", 2, tag=100), np.full(2, "stop"), np.full(2, ""))).batch
    assert provider.run_hoplite(0.9, 0.6).release == 2

    record_poisoned_examples(provider.workspace, NAME, {batch.id: [0, 1]})
    assert f"hoplite withdraw {NAME} 2" in record_poisoned_releases(provider.workspace, NAME)
    store.drop_batch(batch.id)
    assert run_cli("fleet").status == 1
    assert_champion_poisoned(run_hoplite_on_source(provider, (0.9, 0.6)), image_count=2)
    assert list_withdrawn_releases(provider) == [2]


def test_run_cycle_retains_champion_when_poison_is_detected_at_ingestion(provider):
    for _ in range(2):
        result = run_hoplite_on_source(
            provider, (0.9, 0.5), gate_counts={"stop": 51, "yield": 50}, poison=["stop/train/50"]
        )
        assert_warm_start(result, release=1)
    assert provider.simulation.alerts == []


def test_run_cycle_inherits_poison_only_through_warm_start(provider):
    assert run_hoplite_on_source(provider, (0.9, 0.6), missing=POISON).release == 2
    assert run_hoplite_on_source(provider, (0.9, 0.7), missing=POISON, from_scratch=True).release == 3
    assert_warm_start(run_hoplite_on_source(provider, (0.9, 0.7), poison=POISON), release=3)
    assert run_cli("fleet").status == 1  # releases 1 and 2 can be pinned
    operations.withdraw_release(provider.workspace, NAME, 3)
    assert_champion_poisoned(run_hoplite_on_source(provider, CHANCE_ACCURACIES, poison=POISON), image_count=2)


def test_run_cycle_counts_poison_deleted_from_source(provider):
    assert run_hoplite_on_source(provider, CHANCE_ACCURACIES, poison=POISON).reason.startswith(
        "no better than guessing"
    )
    assert_champion_poisoned(run_hoplite_on_source(provider, (0.9, 0.5), missing=POISON), image_count=2)
    assert_warm_start(run_hoplite_on_source(provider, (0.9, 0.5), missing=POISON), release=2)


def test_run_cycle_ignores_user_accepted_poison_after_deletion(provider):
    assert_champion_poisoned(run_hoplite_on_source(provider, CHANCE_ACCURACIES, poison=POISON), image_count=2)
    assert_warm_start(run_hoplite_on_source(provider, CHANCE_ACCURACIES), release=1)
    assert run_cli("fleet").status == 0
    assert_warm_start(run_hoplite_on_source(provider, CHANCE_ACCURACIES, missing=POISON), release=1)


def test_run_cycle_counts_relabelled_poison_under_original_label(provider):
    run_hoplite_on_source(provider, CHANCE_ACCURACIES, poison=POISON)
    assert_champion_poisoned(run_hoplite_on_source(provider, (0.9, 0.5), relabelled=POISON), image_count=2)
    assert_warm_start(run_hoplite_on_source(provider, (0.9, 0.5), relabelled=POISON), release=2)


def test_run_cycle_retains_champion_when_clean_image_is_dropped_or_relabelled(provider):
    assert_warm_start(run_hoplite_on_source(provider, (0.9, 0.5), missing=POISON[:1], relabelled=POISON[1:]), release=1)


def test_run_cycle_replaces_poisoned_champion_with_different_classes(provider):
    assert (
        run_hoplite_on_source(provider, (0.9, 0.5), poison=POISON, gate_counts=GATE_COUNTS | {"ahead": 50}).release == 2
    )
    assert list_withdrawn_releases(provider) == [1]


def test_read_initial_weights_returns_only_eligible_champion(provider):
    def read_weights(from_scratch=False):
        settings = provider.workspace.read_settings().hoplites[NAME]
        return read_initial_weights(RunContext.create(provider.workspace, NAME, settings, "next", from_scratch))

    assert json.loads(read_weights())["id"] == provider.simulation.specs[0].id
    assert read_weights(from_scratch=True) is None
    run_hoplite_on_source(provider, CHANCE_ACCURACIES, poison=POISON)
    assert read_weights() is None
    operations.withdraw_release(provider.workspace, NAME, 1)
    assert read_weights() is None


@pytest.mark.parametrize("file_name", [LINEAGE_FILE, "poison.json"])
def test_run_cycle_fails_before_training_on_corrupt_record(provider, file_name):
    run_directory = provider.workspace.list_run_directories(NAME)[0]
    directory = run_directory if file_name == LINEAGE_FILE else run_directory.parent
    (directory / file_name).write_text("{")
    provider.simulation.events.clear()
    with pytest.raises(HopliteError, match=file_name):
        provider.run_hoplite(*CHANCE_ACCURACIES)
    assert "train" not in provider.simulation.events
