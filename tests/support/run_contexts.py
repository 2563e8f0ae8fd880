"""Contexts for running a single stage on the bar dataset."""

from types import SimpleNamespace

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import parse_defences
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings

TRAINING_STEPS = 300


def create_context(workspace_directory, **settings):
    # With a step count, the budget only sets how often checkpoints are saved.
    settings = HopliteSettings(sources=["bars"], threats=[{"eps": 0.1}], budget="1s", steps=TRAINING_STEPS, **settings)
    return RunContext.create(Workspace.from_path(workspace_directory), "bars", settings, "first")


def patch_champion(monkeypatch, architecture, defences="adversarial-training", selected_defences=None):
    """Give every context an untrained release 1 as its compatible champion."""
    manifest = SimpleNamespace(defence_settings=parse_defences(defences).settings, threats=[])
    champion = SimpleNamespace(number=1, manifest=manifest, record=ReleaseRecord(selected_defences=selected_defences))
    weights = serialize_classifier(DefendedClassifier.from_seed(architecture, seed=0))
    monkeypatch.setattr(RunContext, "get_compatible_champion", lambda *_: champion)
    monkeypatch.setattr(RunContext, "read_weights", lambda *_: weights)
