"""Two cycles of the installed command, from the provider's first `add` to a consumer's prediction."""

import json
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from hoplite_core.datasets.dataset import SPLITS, Dataset
from hoplite_core.delivery.client import updater
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError
from hoplite_core.images.transforms import encode_png
from hoplite_core.lifecycle.resume import ResumeStore
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings
from hoplite_tasks.mlflow_backend.registry import Registry
from hoplite_tasks.stages.prepare_data import prepare_data
from tests.support.bars import make_bar_dataset
from tests.support.commands import CommandResult, run_hoplite
from tests.support.delivery import NAME, Provider, flip_bit


@dataclass(frozen=True)
class CompletedCycles:
    """A workspace after two runs of `hoplite run`. Its hoplite `digits` has two releases, and `broken` has none."""

    directory: Path  # the working directory of the commands
    workspace: Workspace
    first: CommandResult  # of both hoplites, with --json
    second: CommandResult  # of `digits`
    first_timestamp: bytes  # the bucket's signed timestamp after the first cycle

    def get_run_directory(self, release):
        return self.workspace.list_run_directories("digits")[release - 1]

    def read_report(self, release):
        return json.loads((self.get_run_directory(release) / "report.json").read_bytes())

    def load_evaluation(self, release):
        return np.load(self.get_run_directory(release) / "evaluation.npz")

    def open_dataset(self):
        return Dataset.open(self.workspace.get_data_directory("digits") / "dataset")


def edit_settings(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def cycles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provider") / "données de l'équipe"
    directory.mkdir()
    # The user's modules and Prefect configuration must be ignored.
    for module in ("tasks", "secrets", "torch"):
        (directory / f"{module}.py").write_text("raise SystemExit('the user has a module of this name')")
    (directory / "prefect.toml").write_text(
        f'[server.database]\nconnection_url = "sqlite+aiosqlite:///{directory}/user.db"'
    )
    workspace = Workspace.from_path(directory / "hoplite-workspace")
    part = make_bar_dataset(60)
    np.savez(directory / "broken.npz", images=part.images, labels=part.labels)
    assert run_hoplite("add", "broken", "broken.npz", cwd=directory).returncode == 0
    assert run_hoplite("add", "digits", "digits", "--eps", "0.02", "--budget", "8s", cwd=directory).returncode == 0
    np.savez(directory / "broken.npz", images=part.images, labels=np.zeros(60, int))
    edit_settings(workspace.settings_file, 'budget = "8s"', 'budget = "8s"\nsteps = 100\nevaluation_images = 100')

    first = run_hoplite("run", "--json", cwd=directory, watch_sockets=True)
    first_timestamp = (workspace.root / "bucket/metadata/timestamp.json").read_bytes()
    # The stronger threat gives the second run a gain, and the extra steps keep its clean accuracy within the tolerance.
    edit_settings(workspace.settings_file, '"0.02"', '"0.2"')
    edit_settings(workspace.settings_file, "steps = 100", "steps = 200")
    second = run_hoplite("run", "digits", "--budget", "12s", cwd=directory)
    return CompletedCycles(directory, workspace, first, second, first_timestamp)


@pytest.fixture
def consumer_cli(cycles, consumer_install, tmp_path):
    """The `hoplite` command of a licensed consumer, with a copy of the bucket that tests may modify."""
    consumer_cli = partial(
        run_hoplite, bin_directory=consumer_install, cwd=tmp_path, HOPLITE_HOME=str(tmp_path / "home")
    )
    public_key = consumer_cli("keygen", "--json").json["public_key"]
    invitation_path = tmp_path / "invitation"
    grant = run_hoplite("grant", tmp_path.name, public_key, "digits", "--out", invitation_path, cwd=cycles.directory)
    assert grant.returncode == 0
    shutil.copytree(cycles.workspace.root / "bucket", tmp_path / "bucket")
    assert consumer_cli("subscribe", invitation_path, "--bucket-url", tmp_path / "bucket").returncode == 0
    return consumer_cli


def test_run_reports_failed_hoplite(cycles):
    broken, _ = cycles.first.json["hoplites"]
    assert cycles.first.returncode == 1
    assert not broken["published"]
    assert broken["train_seconds"] is None
    assert "one class" in broken["reason"]


def test_run_publishes_remaining_hoplite_after_failure(cycles):
    _, digits = cycles.first.json["hoplites"]
    report = cycles.read_report(1)
    assert digits["release"] == 1
    assert digits["published"]
    added_detectors = {trial["detector"] for trial in report["detectors_tried"] if trial["added"]}
    assert added_detectors
    assert digits["defences"][0] == "adversarial-training"
    assert set(digits["defences"][1:]) == added_detectors
    assert "budget is too small" in report["race"]["reason"]
    assert list(digits["conditions"]["corruptions"]) == ["blur", "noise", "fog", "darkness"]
    assert 0.5 < digits["robust_accuracy"] <= digits["clean_accuracy"]
    assert Path(digits["report"]) == cycles.get_run_directory(1) / "report.json"


def test_run_prints_no_library_output(cycles):
    for line in cycles.first.stderr.splitlines():
        assert line.startswith(("digits: ", "broken: ", "Error: broken: "))
    for line in cycles.second.stderr.splitlines():
        assert line.startswith("digits: ")


def test_run_prints_summary_table_and_next_command(cycles):
    summary = cycles.read_report(2)["test"]
    accuracies = "{clean_accuracy:.1%} {robust_accuracy:.1%}".format(**summary)
    worst_class = "{robust_accuracy:.0%} of {images}: {label}".format(**summary["worst_class"])
    assert f"digits {accuracies} {worst_class} 2 better than the champion" in " ".join(cycles.second.stdout.split())
    first_label = cycles.load_evaluation(2)["labels"][0]
    assert f"predict digits hoplite-workspace/samples/digits/{first_label}.png" in cycles.second.stdout


def test_run_uses_only_loopback_and_stops_services(cycles):
    assert cycles.first.addresses
    assert cycles.first.addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert psutil.wait_procs(cycles.first.processes | cycles.second.processes, timeout=10)[1] == []


def test_run_without_champion_trains_from_scratch(cycles):
    report = cycles.read_report(1)
    assert not report["data"]["reused"]
    assert report["training"]["warm_start"] is None
    assert report["training"]["examples_used"] == 0


def test_run_with_champion_reuses_data_and_warm_starts(cycles):
    report = cycles.read_report(2)
    assert cycles.second.returncode == 0
    assert report["data"]["reused"]
    assert report["training"]["warm_start"] == 1
    assert report["training"]["examples_used"] == 2048
    assert report["release"] == 2
    assert list(report["rivals"]) == ["1"]
    assert report["seed"] == 1
    example_hashes = np.load(cycles.get_run_directory(2) / "examples.npz")["hashes"]
    assert set(example_hashes) < set(cycles.open_dataset().train.hashes)


def test_data_restore_recovers_pixels_of_release(cycles, tmp_path):
    result = run_hoplite("data", "restore", "digits", str(tmp_path), "--release", "1", cwd=cycles.directory)
    assert result.returncode == 0
    restored = Dataset.open(tmp_path / "dataset")
    original = cycles.open_dataset()
    assert restored.version == cycles.read_report(1)["data"]["version"]
    for split in SPLITS:
        assert np.array_equal(getattr(restored, split).images, getattr(original, split).images)
        assert np.array_equal(getattr(restored, split).labels, getattr(original, split).labels)


def test_prepare_data_recovers_missing_split_table_from_champion_run(cycles, tmp_path):
    original = cycles.open_dataset()
    train = original.train.take(slice(100))
    parts = [train, original.validation.take(slice(40)), original.gate.take(slice(40))]
    evaluation = cycles.load_evaluation(2)
    np.savez(
        tmp_path / "subset.npz",
        images=np.concatenate([evaluation["images"], *(part.images for part in parts)]),
        labels=np.concatenate([evaluation["labels"], *(part.labels for part in parts)]),
    )
    settings = HopliteSettings(sources=["subset.npz"], threats=[{"eps": 0.2}])
    prepare_subset = partial(prepare_data, Workspace.from_path(tmp_path), "digits", settings, tmp_path / "log")

    with pytest.raises(HopliteError, match=r"missing\.csv"):
        prepare_subset(champion_splits_path=tmp_path / "missing.csv")
    dataset = prepare_subset(champion_splits_path=cycles.get_run_directory(2) / "splits.csv").dataset
    assert set(dataset.train.hashes) == set(train.hashes)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_run_exits_on_signal_and_leaves_no_process(cycles, tmp_path, stop_signal):
    workspace = Workspace.from_path(shutil.copytree(cycles.workspace.root, tmp_path / "copy"))
    edit_settings(workspace.settings_file, "steps = 200\n", "")
    options = ["--budget", "4m", "--from-scratch", "--workspace", workspace.root]

    result = run_hoplite("run", "digits", *options, stop=(stop_signal, "training from"))

    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Stopped.")
    assert psutil.wait_procs(result.processes, timeout=10)[1] == []
    assert ResumeStore.for_hoplite(workspace, "digits").has_entry("generate")


def test_run_exports_evaluated_model(cycles):
    evaluation = cycles.load_evaluation(2)
    model = torch.export.load(cycles.get_run_directory(2) / "classifier.pt2").module()
    assert np.array_equal(model(torch.tensor(evaluation["images"]) / 255).argmax(1), evaluation["predictions"])
    adv_images = evaluation["attacked_images"]
    count = len(adv_images)
    assert np.abs(adv_images - evaluation["images"][:count] / 255).max() == pytest.approx(0.2, abs=1e-6)
    is_robust = model(torch.tensor(adv_images)).argmax(1).numpy() == evaluation["labels"][:count]
    assert np.array_equal(is_robust, evaluation["robust"][:count])
    assert evaluation["robust"].mean() == cycles.read_report(2)["test"]["robust_accuracy"]


def test_run_records_every_stage_in_prefect(cycles):
    with closing(sqlite3.connect(cycles.workspace.scratch_directory / "prefect/prefect.db")) as database:
        flow_runs = database.execute("SELECT state_type FROM flow_run ORDER BY name").fetchall()
        task_runs = database.execute("SELECT name, state_type FROM task_run").fetchall()
    assert not (cycles.directory / "user.db").exists()
    assert flow_runs == [("FAILED",), ("COMPLETED",)]
    assert ("broken: ingest and clean", "FAILED") in task_runs
    for stage in ("ingest and clean", "generate", "train", "evaluate", "register", "gate", "package", "publish"):
        assert task_runs.count((f"digits: {stage}", "COMPLETED")) == 2


def test_run_registers_model_and_aliases_in_mlflow(cycles, tmp_path):
    client = Registry(cycles.workspace).client
    report = cycles.read_report(2)
    champion = client.get_model_version_by_alias("digits", "champion")
    run_data = client.get_run(champion.run_id).data
    assert client.get_registered_model("digits").aliases == {"champion": 2, "challenger": 2}
    assert champion.tags["release"] == "2"
    assert run_data.params["seed"] == "1"
    assert run_data.params["data_version"] == report["data"]["version"]
    assert run_data.params.keys() == {"seed", "threats", "defences", "data_version", *report["training"]}
    assert run_data.metrics["test_robust_accuracy"] == report["test"]["robust_accuracy"]
    losses = [metric.value for metric in client.get_metric_history(champion.run_id, "train_loss")]
    assert losses == [point["loss"] for point in report["curve"]]
    onnx_path = client.download_artifacts(champion.run_id, "model/model.onnx", str(tmp_path))
    assert Path(onnx_path).read_bytes() == (cycles.get_run_directory(2) / "model.onnx").read_bytes()


def test_reconcile_rebuilds_missing_registry_in_moved_workspace(cycles, tmp_path):
    moved = Workspace.from_path(tmp_path / "moved")
    shutil.copytree(cycles.workspace.root, moved.root, ignore=shutil.ignore_patterns("registry", ".scratch"))
    registry = Registry(moved)
    Ledger(moved.ledger_file).withdraw_release("digits", 2)
    registry.reconcile()
    champion = registry.client.get_model_version_by_alias("digits", "champion")
    assert champion.tags["cycle"] == cycles.get_run_directory(1).name
    Ledger(moved.ledger_file).withdraw_release("digits", 1)
    registry.reconcile()
    assert registry.client.get_registered_model("digits").aliases == {"challenger": 2}


def test_predict_without_torch_matches_evaluation(cycles, consumer_cli, consumer_install, tmp_path):
    script = "from importlib.util import find_spec; print([find_spec(name) for name in ('torch', 'ray', 'prefect')])"
    assert subprocess.check_output([consumer_install / "python", "-c", script], text=True) == "[None, None, None]\n"
    evaluation = cycles.load_evaluation(2)
    paths = [tmp_path / f"{index}.png" for index in range(len(evaluation["images"]))]
    for path, image in zip(paths, evaluation["images"], strict=True):
        path.write_bytes(encode_png(image))
    assert consumer_cli("pull").returncode == 0
    predictions = consumer_cli("predict", "digits", *paths, "--json").json["predictions"]
    assert [int(prediction["label"]) for prediction in predictions] == evaluation["predictions"].tolist()
    assert "`provider` extra" in consumer_cli("run").stderr


def test_pull_rejects_package_with_flipped_bit(consumer_cli, tmp_path):
    for path in (tmp_path / "bucket/targets/packages").iterdir():
        path.write_bytes(flip_bit(path.read_bytes()))
    result = consumer_cli("pull")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert consumer_cli("status", "--json").json["hoplites"][0]["installed"] is None


def test_pull_rejects_rollback_and_preserves_installed_model(cycles, consumer_cli, tmp_path):
    assert consumer_cli("pull").returncode == 0
    (tmp_path / "bucket/metadata/timestamp.json").write_bytes(cycles.first_timestamp)
    result = consumer_cli("pull")
    assert result.returncode == 1
    assert "older" in result.stderr
    sample_path = cycles.workspace.get_samples_directory("digits") / "0.png"
    assert consumer_cli("predict", "digits", sample_path, "--json").json["release"] == 2


def test_pull_rejects_consumer_without_licence(consumer_cli, tmp_path):
    unlicensed_cli = partial(consumer_cli, HOPLITE_HOME=str(tmp_path / "unlicensed"))
    unlicensed_cli("keygen")
    assert unlicensed_cli("subscribe", tmp_path / "invitation").returncode == 0
    result = unlicensed_cli("pull", "digits")
    assert result.returncode == 1
    assert "licence" in result.stderr
    assert not list((tmp_path / "unlicensed").rglob("*.age"))


def test_withdraw_succeeds_in_base_install(consumer_install, tmp_path):
    provider = Provider.create(tmp_path / "provider")
    provider.publish_release()
    consumer_store = provider.invite_consumer(tmp_path / "consumer")
    provider.publish_release()
    result = run_hoplite("withdraw", NAME, "2", "--workspace", provider.workspace.root, bin_directory=consumer_install)
    assert result.returncode == 0, result.stderr
    updater.pull_releases(consumer_store)
    assert consumer_store.load_model(NAME).manifest.release == 1
