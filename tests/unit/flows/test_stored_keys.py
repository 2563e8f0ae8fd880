"""The keys of the documents that a cycle writes. Earlier workspaces and users' scripts depend on them."""

import json

import numpy as np
import pytest

from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import run_cli
from tests.support.simulation import L2, LINF, NAME, SimulatedProvider, hash_path, make_images, simulate_cycles

EXPECTED_KEYS = {
    "report": """
        format name champion cycle seed threats plug_in_attacks defences defence_settings false_positive_rate race
        detectors_tried data training curve evaluation test conditions before gate field rivals hashes versions reason
        curves approval release notes
    """,
    "report.data": """
        version reused classes shape splits rejected left_out doubted screened unscreened_classes poison_in_champion
    """,
    "report.data.shape": "channels height width",
    "report.training": """
        budget seconds device warm_start workers resumed architecture batch_size learning_rate weight_decay optimiser
        recipe attack_steps step_size overshoot ramp stressed ramp_levels averaging awp augmentation checks bfloat16
        cuda_graphs hardened epochs steps examples_used store_version examples_rehearsed validation_gain collapses
        kept_step anchor_weight resolutions final_eps_scale interpolation
    """,
    "report.training.augmentation": "shift tilt mirror brightness contrast tint crop",
    "report.evaluation": "seconds attacks per_image",
    "report.field": "examples challenger champion new",
    "run": """
        name release published failed waiting deferred reason notes exposure run seconds validation_gain defences
        warnings clean_accuracy robust_accuracy attackers with_rejection certified_accuracy conditions images
        worst_class train_seconds evaluation_seconds report page page_in_mlflow checkpoint before weights
    """,
    "run.exposure": "release novelties holes robust_before robust_after",
    "history": "format nights runs seconds exposure poisoned_releases",
    "history.nights.0": "cycle run ended result reason release clean_accuracy robust_accuracy need seconds gain",
    "history.exposure": "release novelties holes robust_before robust_after",
    "history.exposure.holes.0": "kind name broken among",
    "candidate": "format cycle manifest champion record reason",
    "learned": "stop yield",
    "poison": hash_path("stop/train/0"),
    "store": "format version batches",
    "store.batches.0": "id threat attack images shape added",
    "batch": "images labels originals",
    "examples_list": "name version batches",
    "examples_list.batches.0": "id threat attack images shape added",
    "examples_drop": "name dropped version learned_by",
}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """The documents of a workspace whose second run has a new threat and submitted examples, and waits for approval."""
    directory = tmp_path_factory.mktemp("provider")
    workspace = Workspace.from_path(directory / "workspace")
    with simulate_cycles() as simulation:
        provider = SimulatedProvider(simulation, workspace, directory / "source", {"stop": 50, "yield": 50})
        provider.write_source({"stop": 50, "yield": 50}, poison=["stop/train/0"])
        provider.run_hoplite(0.9, 0.5)
        examples = LabelledExamples(make_images("stop", 4, tag=100), np.full(4, "stop"), np.full(4, ""))
        batch = ExampleStore(workspace.get_examples_directory(NAME)).add_batch(examples).batch
        provider.write_settings(threats=(LINF, L2), approval=True)
        result = provider.run_hoplite(0.9, 0.6)

    run_directory = workspace.list_run_directories(NAME)[-1]
    paths = [*run_directory.glob("*.json"), *run_directory.parent.glob("*.json")]
    options = ["--json", "--workspace", str(workspace.root)]
    return {path.stem: json.loads(path.read_bytes()) for path in paths} | {
        "run": result.to_json(),
        "batch": dict(np.load(workspace.get_examples_directory(NAME) / f"{batch.id}.npz")),
        "examples_list": run_cli("examples", "list", NAME, *options).json,
        "examples_drop": run_cli("examples", "drop", NAME, batch.id, *options).json,
    }


@pytest.mark.parametrize("path", EXPECTED_KEYS)
def test_stored_document_has_expected_keys(documents, path):
    document = documents
    for key in path.split("."):
        document = document[int(key) if key.isdigit() else key]
    assert set(document) == set(EXPECTED_KEYS[path].split())
