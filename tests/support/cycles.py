"""Small workspaces, and complete cycles in the test's own process: with Ray, DVC and MLflow, but without Prefect."""

from dataclasses import replace

import numpy as np
import tomlkit

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.lifecycle.preflight import resolve_cycle_settings
from hoplite_flows.cycle import run_cycle
from hoplite_flows.cycle_context import CycleContext, Stages
from hoplite_flows.notifications import Notifier
from hoplite_flows.task_runner import TaskRunner
from hoplite_tasks.mlflow_backend.registry import Registry
from tests.support.bars import make_bar_dataset

# A model that is trained for the weak threat relies on a faint stripe, which the strong threat can forge.
WEAK_THREAT = {"eps": 0.004}
STRONG_THREAT = {"eps": 0.06}
SMALL_HOPLITE = {"sources": ["bars.npz"], "threats": [WEAK_THREAT], "steps": 80, "defences": "adversarial-training"}

_IMAGE_COUNT = 135  # too few for poison screening, which would take most of the time


class InlineTaskRunner(TaskRunner):
    """Calls each stage directly, without Prefect and without retries."""

    def run(self, title, function, *arguments, **options):
        return function(*arguments, **options)


class AlertOnlyNotifier(Notifier):
    """Sends alerts, and creates no Prefect artifacts."""

    def create_artifacts(self, table_rows, links):
        pass


class InlineStages(Stages):
    """The real stages, except the stage that needs a Prefect server. Keyword arguments override stages by name."""

    def __init__(self, **replacements):
        vars(self).update(replacements)

    def prune_flow_runs(self, settings, flow_name):
        pass


def write_settings(workspace, sections=None, **hoplites):
    """Write hoplite.toml and the source bars.npz. A hoplite's values override `SMALL_HOPLITE`; None removes a key."""
    workspace.root.mkdir(parents=True, exist_ok=True)
    source = workspace.root / "bars.npz"
    if not source.exists():
        part = make_bar_dataset(_IMAGE_COUNT)
        np.savez(source, images=part.images, labels=part.labels)
    tables = {}
    for name, overrides in hoplites.items():
        table = SMALL_HOPLITE | {"evaluation_images": 30} | overrides
        tables[name] = {key: value for key, value in table.items() if value is not None}
    workspace.settings_file.write_text(tomlkit.dumps((sections or {}) | {"hoplites": tables}))


def run_inline_cycle(workspace, cycle_id, *names, from_scratch=False, **dependencies):
    """Run a cycle without Prefect. `dependencies` replace fields of its `CycleContext`."""
    settings = resolve_cycle_settings(workspace, names, None)
    defaults = {
        "stages": InlineStages(),
        "tasks": InlineTaskRunner(),
        "notifier": AlertOnlyNotifier(workspace, settings, cycle_id),
    }
    cycle = CycleContext.create(workspace, settings, cycle_id, from_scratch=from_scratch)
    return run_cycle(replace(cycle, **defaults | dependencies))


def pull_and_check_release(client_store, name="bars"):
    """Pull into `client_store`, and return the release number of `name`.

    Assert that the model classifies one image of each class correctly.
    """
    updater.pull_releases(client_store)
    model = client_store.load_model(name)
    assert model.logits(make_bar_dataset(3).images.astype(np.float32) / 255).argmax(1).tolist() == [0, 1, 2]
    return model.manifest.release


def get_consistent_champion(workspace, name="bars"):
    """Return the release number of the champion of `name`, asserting that the ledger, registry and bucket agree."""
    number = Ledger(workspace.ledger_file).get_champion(name).number
    assert Registry(workspace).client.get_model_version_by_alias(name, "champion").tags["release"] == str(number)
    assert pull_and_check_release(ClientStore.from_workspace(workspace), name) == number
    return number
