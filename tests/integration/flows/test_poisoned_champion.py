"""Three cycles with the real stages, in which the test reports one training image as poison."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pytest

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.issues import CleaningReport, DataIssue
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.images.transforms import encode_png
from hoplite_core.lifecycle.prepared_data import PreparedData
from hoplite_core.workspace.data_directory import DATASET_DIRECTORY, INITIAL_WEIGHTS_FILE
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import EXAMPLES_FILE, WEIGHTS_FILE
from hoplite_core.workspace.settings import RaySettings
from hoplite_flows.results import RunResult
from hoplite_tasks.ray_backend.cluster import connect_to_ray
from hoplite_tasks.stages.prepare_data import prepare_data
from tests.support.bars import make_bar_dataset
from tests.support.commands import run_hoplite
from tests.support.cycles import InlineStages, run_inline_cycle, write_settings
from tests.support.datasets import write_source

CLASSES = ["1", "2", "10"]


class CompletedRuns(NamedTuple):
    workspace: Workspace
    source: Path
    second: RunResult  # found poison in release 1
    third: RunResult


@dataclass(frozen=True)
class DataWithoutFirstImage(PreparedData):
    @cached_property
    def dataset(self):
        # The pixels stay in the memory-mapped file. The image is removed only by giving it another hash.
        dataset = Dataset.open(self.directory / DATASET_DIRECTORY)
        return replace(dataset, train=replace(dataset.train, hashes=("another", *dataset.train.hashes[1:])))


@pytest.fixture(scope="module")
def completed_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provider")
    workspace = Workspace.from_path(directory / "workspace")
    part = make_bar_dataset(300)
    files = {f"{CLASSES[label]}/{index}.png": encode_png(part.images[index]) for index, label in enumerate(part.labels)}
    source = write_source(directory / "bars", files)
    write_settings(workspace, bars={"sources": [str(source)], "threats": [{"eps": 0.05}]})

    def prepare_data_with_poison(*arguments, **options):
        data = prepare_data(*arguments, **options)
        train = data.dataset.train
        report_path = directory / "cleaning.json"
        CleaningReport([DataIssue(train.paths[0], "planted", "poison", train.hashes[0])], []).write(report_path)
        values = {field.name: getattr(data, field.name) for field in fields(data)}
        return DataWithoutFirstImage(**values | {"report_path": report_path})

    stages = InlineStages(prepare_data=prepare_data_with_poison)
    with connect_to_ray(workspace, RaySettings()):
        run_inline_cycle(workspace, "first")
        (second,) = run_inline_cycle(workspace, "second", stages=stages).runs
        (third,) = run_inline_cycle(workspace, "third", stages=stages).runs
    return CompletedRuns(workspace, source, second, third)


def test_run_cycle_replaces_poisoned_champion_without_reusing_weights(completed_runs):
    result = completed_runs.second
    report = result.report.to_dict()
    assert result.release == 2
    assert result.reason.startswith("release 1 trained on 1 image now known as poison;")
    assert report["data"]["poison_in_champion"] == 1
    assert report["training"]["warm_start"] is None
    assert not result.directory.has_file(EXAMPLES_FILE)
    assert Ledger(completed_runs.workspace.ledger_file).list_releases("bars")[0].withdrawn


def test_run_cycle_warm_starts_from_replacement(completed_runs):
    report = completed_runs.third.report.to_dict()
    assert report["data"]["poison_in_champion"] == 0
    assert report["training"]["warm_start"] == 2
    assert completed_runs.third.directory.has_file(EXAMPLES_FILE)


def test_run_cycle_passes_champion_weights_to_cleaning(completed_runs):
    initial_weights_path = completed_runs.workspace.get_data_directory("bars") / INITIAL_WEIGHTS_FILE
    assert initial_weights_path.read_bytes() == completed_runs.second.directory.read_file(WEIGHTS_FILE)


def test_predict_returns_names_of_numbered_class_directories(completed_runs):
    paths = [completed_runs.source / class_name / f"{index}.png" for index, class_name in enumerate(CLASSES)]
    output = run_hoplite("predict", "bars", *paths, "--workspace", completed_runs.workspace.root, "--json").json
    assert [prediction["label"] for prediction in output["predictions"]] == CLASSES
