"""Consecutive cycles with real models: approval, submitted examples, pruning, backup and removal."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mlflow.entities import ViewType

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.images.transforms import encode_png
from hoplite_core.lifecycle.history import RunHistory
from hoplite_core.lifecycle.index_page import write_index_page
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import RaySettings
from hoplite_tasks.mlflow_backend.registry import Registry
from hoplite_tasks.ray_backend.cluster import connect_to_ray
from tests.support.bars import make_bar_dataset
from tests.support.cycles import (
    STRONG_THREAT,
    WEAK_THREAT,
    InlineStages,
    get_consistent_champion,
    pull_and_check_release,
    run_inline_cycle,
    write_settings,
)
from tests.support.datasets import write_source
from tests.support.delivery import Provider, corrupt_zip_member, reserve_refusing_endpoint, run_cli, snapshot_directory
from tests.support.pages import ParsedPage
from tests.support.webhook import serve_webhook

TWO_THREATS = {"threats": [WEAK_THREAT, STRONG_THREAT]}


@pytest.fixture(scope="module")
def template_workspace(tmp_path_factory):
    """A workspace in which the hoplites `bars` and `traffic` each have release 1, from the cycle "01"."""
    workspace = Workspace.from_path(tmp_path_factory.mktemp("template"))
    write_settings(workspace, bars={}, traffic={})
    with connect_to_ray(workspace, RaySettings()):
        assert not run_inline_cycle(workspace, "01").errors
        yield workspace


@pytest.fixture
def workspace(template_workspace, tmp_path, monkeypatch):
    directory = tmp_path / "workspace"
    shutil.copytree(template_workspace.root, directory, symlinks=True, ignore=shutil.ignore_patterns(".scratch"))
    monkeypatch.setenv("HOPLITE_WORKSPACE", str(directory))
    return Workspace.from_path(directory)


@pytest.fixture
def alerts(monkeypatch):
    with serve_webhook() as webhook:
        monkeypatch.setenv("HOPLITE_ALERT_URLS", webhook.url)
        yield webhook.messages


def run_successful_cycle(workspace, cycle_id, name="bars", **dependencies):
    result = run_inline_cycle(workspace, cycle_id, name, **dependencies)
    assert not result.errors
    return result.runs[0]


def open_test_split(workspace):
    return Dataset.open(workspace.get_data_directory("bars") / "dataset").test


def edit_report(run_directory, **entries):
    path = run_directory / "report.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | entries))


def test_approve_publishes_only_pending_run_with_valid_decision(workspace, alerts, tmp_path):
    write_settings(workspace, bars=TWO_THREATS | {"approval": True})
    consumer_store = Provider(workspace).invite_consumer(tmp_path / "consumer", ["bars"])
    for cycle_id in ("02", "03"):
        pending = run_successful_cycle(workspace, cycle_id)
        assert pending.status == "waiting"
        assert pending.release is None
    assert pull_and_check_release(consumer_store) == get_consistent_champion(workspace) == 1
    assert "`hoplite approve bars --run 03`" in alerts[-1]
    (status,) = run_cli("fleet", "--json").json["hoplites"]
    assert status["waiting"] == "03"
    assert "the new threat Linf 0.06 succeeds" in status["exposure"]
    assert sum("the new threat" in alert for alert in alerts) == 1

    assert "--run=03" in run_cli("approve", "bars", "--run", "02").get_error()
    write_settings(workspace, bars={"approval": True})
    assert "the threats have changed" in run_cli("approve", "bars").get_error()
    write_settings(workspace, bars=TWO_THREATS | {"approval": True, "floors": {"robust": 0.9}})
    edit_report(pending.directory, gate=pending.report.gate.to_dict() | {"robust_accuracy": 0.8})
    assert "80.0% on the gate images is below its floor of 90.0%" in run_cli("approve", "bars").get_error()
    write_settings(workspace, bars=TWO_THREATS | {"approval": True})
    lineage = json.loads(pending.directory.read_file("learned.json"))
    workspace.get_poison_file("bars").write_text(json.dumps({lineage["0"][0]: None}))
    assert "known as poison" in run_cli("approve", "bars").get_error()
    workspace.get_poison_file("bars").unlink()

    assert run_cli("approve", "bars", "--run", "03", "--json").json["release"] == 2
    assert pull_and_check_release(consumer_store) == get_consistent_champion(workspace) == 2
    assert "'bars' has no run" in run_cli("approve", "bars").get_error()
    assert run_cli("fleet", "--json").json["hoplites"][0]["exposure"] is None


def test_run_cycle_trains_on_submitted_examples_except_copies_of_held_out_images(workspace, tmp_path):
    # Each example has a second, wider bar at the position of another class, far outside the declared threat.
    examples = make_bar_dataset(30, seed=7)
    files = {}
    for index, (image, label) in enumerate(zip(examples.images, examples.labels, strict=True)):
        image[0, 4 * ((label + 1) % 3) + 1 :][:2] = 255
        files[f"{label}/{index}.png"] = encode_png(image)
    test_split = open_test_split(workspace)
    files[f"{test_split.labels[0]}/leak.png"] = encode_png(test_split.images[0] + 1)
    files["0/truncated.png"] = b"\x89PNG"
    source = str(write_source(tmp_path / "submitted", files))

    submission = run_cli("examples", "add", "bars", source, "--json").json
    assert submission["added"] == 30
    assert submission["version"] == 1
    assert [Path(issue["path"]).name for issue in submission["rejected"]] == ["truncated.png", "leak.png"]
    resubmission = run_cli("examples", "add", "bars", source, "--json").json
    assert resubmission["known"] == 30
    assert resubmission["version"] == 1
    unknown_class_source = write_source(tmp_path / "unknown", {"stop/0.png": files["0/0.png"]})
    assert "has no class 'stop'" in run_cli("examples", "add", "bars", str(unknown_class_source)).get_error()

    second = run_successful_cycle(workspace, "02")
    (vulnerability,) = second.vulnerability_report.vulnerabilities
    assert vulnerability.image_count == 30
    assert second.report.to_dict()["field"] == {"examples": 7, "champion": 0, "challenger": 7, "new": True}
    assert second.status == "waiting"
    assert "only the submitted examples show a gain" in second.reason
    assert run_cli("approve", "bars", "--json").json["release"] == 2
    model = ClientStore.from_workspace(workspace).load_model("bars")
    assert model.logits(examples.images.astype(np.float32) / 255).argmax(1).tolist() == examples.labels.tolist()

    third = run_successful_cycle(workspace, "03")
    assert third.vulnerability_report is None
    assert third.status != "published"
    assert third.report.to_dict()["training"]["examples_rehearsed"] == 23
    assert run_cli("examples", "drop", "bars", submission["batch"], "--json").json["learned_by"] == [2]


def test_prune_runs_deletes_old_runs_from_workspace_and_registry(workspace):
    write_settings(workspace, {"keep": {"runs": 1}}, bars={"steps": 10})
    assert [run_successful_cycle(workspace, cycle_id).status for cycle_id in ("02", "03")] == ["refused"] * 2
    assert [directory.name for directory in workspace.list_run_directories("bars")] == ["01", "03"]
    versions = Registry(workspace).client.search_model_versions("name = 'bars'")
    assert sorted(version.tags["cycle"] for version in versions) == ["01", "03"]
    assert len(list((workspace.registry_directory / "artifacts/bars").iterdir())) == 2


def test_prune_runs_preserves_pruned_release_data_and_original_workspace_files(workspace, template_workspace, tmp_path):
    original_artifacts = snapshot_directory(template_workspace.registry_directory / "artifacts")
    write_settings(workspace, {"keep": {"runs": 1, "releases": 1}}, bars=TWO_THREATS)
    for cycle_id, image_count in [("02", 138), ("03", 141), ("04", 144)]:
        part = make_bar_dataset(image_count)
        np.savez(workspace.root / "bars.npz", images=part.images, labels=part.labels)
        run_successful_cycle(workspace, cycle_id)

    first_release, *later_releases = Ledger(workspace.ledger_file).list_releases("bars")
    assert first_release.pruned
    remaining_files = sorted(path.name for path in workspace.get_run_directory("bars", "01").iterdir())
    assert remaining_files == ["dvc.lock", "learned.json", "report.json"]
    run_count = len(workspace.list_run_directories("bars"))
    assert run_count < 4
    assert len(list((workspace.registry_directory / "artifacts/bars").glob("*/artifacts/model"))) == run_count - 1
    assert snapshot_directory(template_workspace.registry_directory / "artifacts") == original_artifacts
    assert len(list((workspace.get_data_directory("bars") / ".dvc/cache").rglob("*.dir"))) == run_count
    assert run_cli("data", "restore", "bars", str(tmp_path / "restored"), "--release", "1").status == 0
    for release in later_releases:
        champion = operations.withdraw_release(workspace, "bars", release.number)
    assert champion is None


def test_run_cycle_resumes_failed_run_with_trained_model(workspace, alerts):
    write_settings(workspace, bars=TWO_THREATS)
    failing_stages = InlineStages(package_release=mock.Mock(side_effect=OSError(28, "No space left on device")))
    assert "No space left on device" in run_inline_cycle(workspace, "02", stages=failing_stages).errors[0]
    assert alerts[-1].splitlines()[0] == "Hoplite: cycle 02 failed"
    assert run_cli("fleet").status == 1

    result = run_successful_cycle(
        workspace, "03", stages=InlineStages(train_challenger=mock.Mock(side_effect=AssertionError))
    )
    assert result.run_id == "02"
    assert result.release == get_consistent_champion(workspace) == 2
    assert run_cli("fleet").status == 0


def test_run_cycle_publishes_during_registry_outage(workspace):
    with reserve_refusing_endpoint() as endpoint:
        write_settings(workspace, {"mlflow": {"url": endpoint}}, bars=TWO_THREATS)
        result = run_inline_cycle(workspace, "02")
    assert result.runs[0].release == 2
    (error,) = result.errors
    assert f"MLflow at {endpoint}" in error

    write_settings(workspace, bars=TWO_THREATS)
    Registry(workspace).reconcile()
    assert get_consistent_champion(workspace) == 2


def test_restore_backup_continues_with_same_consumers_and_splits(workspace, tmp_path):
    sections = {"bucket": {"url": str(tmp_path / "bucket")}}
    write_settings(workspace, sections, bars=TWO_THREATS)
    consumer_store = Provider(workspace).invite_consumer(tmp_path / "consumer", ["bars"])
    test_hashes = open_test_split(workspace).hashes
    for unsafe_path in (
        tmp_path / "bucket/backup.zip",
        workspace.root / "backup.zip",
        tmp_path / "consumer.invitation",
    ):
        run_cli("backup", str(unsafe_path)).get_error(2)
    backup_path = tmp_path / "backups/backup.zip"
    for _ in range(2):  # a backup may replace an earlier one
        assert run_cli("backup", str(backup_path)).status == 0
    assert "not empty" in run_cli("restore", str(backup_path)).get_error(2)
    for _ in range(5):
        operations.publish_workspace(workspace)
    assert pull_and_check_release(consumer_store) == 1
    shutil.rmtree(workspace.root)
    shutil.rmtree(tmp_path / "bucket")

    restored = Workspace.from_path(tmp_path / "restored")
    corrupt_path = tmp_path / "corrupt.zip"
    corrupt_path.write_bytes(corrupt_zip_member(backup_path, "ledger.sqlite"))
    assert f"{corrupt_path} is" in run_cli("restore", str(corrupt_path), "--workspace", str(restored.root)).get_error()
    assert "any later revoke" in run_cli("restore", str(backup_path), "--workspace", str(restored.root)).err
    for path in (backup_path, restored.ledger_file, restored.keys_directory, *restored.keys_directory.iterdir()):
        assert not path.stat().st_mode & 0o077
    write_settings(restored, sections, bars=TWO_THREATS)
    assert run_successful_cycle(restored, "02").report.to_dict()["training"]["warm_start"] == 1
    assert pull_and_check_release(consumer_store) == get_consistent_champion(restored) == 2
    assert open_test_split(restored).hashes == test_hashes


def test_remove_erases_hoplite_from_every_store_and_preserves_other_hoplite(
    workspace, seaweed, s3_bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("HOPLITE_CACHE", str(tmp_path / "cache"))
    s3_client = seaweed.create_client()
    remote_bucket = seaweed.create_bucket()
    source_bucket = seaweed.create_bucket()
    s3_client.upload_file(str(workspace.root / "bars.npz"), source_bucket.name, "bars.npz")
    sections = {"bucket": {"url": s3_bucket.url}, "data_remote": {"url": remote_bucket.url}}
    traffic_settings = TWO_THREATS | {"sources": [f"s3://{source_bucket.name}/bars.npz"]}
    write_settings(workspace, sections, traffic=traffic_settings, bars={"steps": 10})
    assert not run_inline_cycle(workspace, "02").errors
    consumer_store = Provider(workspace).invite_consumer(tmp_path / "consumer", ["bars", "traffic"])

    def list_keys(bucket):
        return [entry["Key"] for entry in s3_client.list_objects_v2(Bucket=bucket.name)["Contents"]]

    with mock.patch("click.prompt", return_value="bars"):
        assert run_cli("remove", "traffic").status == 2
    assert any("/traffic/" in key for key in list_keys(remote_bucket))

    assert run_cli("remove", "traffic", "--yes").status == 0
    assert {key.split("/")[1] for key in list_keys(remote_bucket)} == {"bars"}
    assert sum("/packages/" in key for key in list_keys(s3_bucket)) == 1
    assert list_keys(source_bucket) == ["bars.npz"]
    assert list((tmp_path / "cache").rglob("*.npz")) == []
    assert list(workspace.root.rglob("traffic*")) == []
    for path in (workspace.ledger_file, workspace.settings_file, workspace.consumer_directory / "state.json"):
        assert b"traffic" not in path.read_bytes()
    mlflow_client = Registry(workspace).client
    assert [model.name for model in mlflow_client.search_registered_models()] == ["bars"]
    assert not any("traffic" in experiment.name for experiment in mlflow_client.search_experiments(ViewType.ALL))
    assert pull_and_check_release(consumer_store) == 1
    assert consumer_store.read_state().list_names() == ["bars"]
    assert "has no hoplite 'traffic'" in run_cli("remove", "traffic", "--yes").get_error(2)


def test_run_cycle_writes_reproducible_report_and_public_copy_without_images(workspace, tmp_path, monkeypatch):
    write_settings(workspace, bars=TWO_THREATS)
    result = run_successful_cycle(workspace, "02")
    page_content = result.page_path.read_bytes()
    report = result.report.to_dict()
    before = report["rivals"]["1"]["threats"][1]["robust_accuracy"]
    after = report["gate"]["threats"][1]["robust_accuracy"]
    comparison = f"Linf 0.06 {before:.1%} {after:.1%} {(after - before) * 100:+.1f}"
    for text in ("bars, release 2", comparison, "around Linf 0.06", "Adaptive white-box", "hoplite rescore 02"):
        assert text in ParsedPage(page_content).text
    client = Registry(workspace).client
    mlflow_run_id = client.get_model_version_by_alias("bars", "champion").run_id
    assert Path(client.download_artifacts(mlflow_run_id, "report.html", tmp_path)).read_bytes() == page_content
    assert result.mlflow_page.endswith(f"/runs/{mlflow_run_id}/artifacts/report.html")

    exported_paths = run_cli("report", "bars", "--out", str(tmp_path), "--json").json
    public_page = Path(exported_paths["page"]).read_bytes()
    public_json = Path(exported_paths["figures"]).read_bytes()
    assert comparison in ParsedPage(public_page).text
    assert "img" not in ParsedPage(public_page).tags
    assert json.loads(public_json)["test"] == report["test"]
    for private_content in (bytes(workspace.root.parent), b"bars.npz", b"data:image"):
        assert private_content not in public_page + public_json

    monkeypatch.chdir(shutil.copytree(result.directory.path, tmp_path / "review"))
    rescored = run_cli("rescore", ".", "--json").json
    assert rescored["found"] == rescored["recorded"]
    assert rescored["differing_images"] == 0
    Path("weights.safetensors").write_bytes(b"other")
    assert "SHA-256 of weights.safetensors" in run_cli("rescore", ".").get_error()


def test_run_cycle_escapes_class_and_file_names_on_every_page(workspace, tmp_path):
    classes = ["<img src=x onerror=y>", "{{ 7 * 7 }}", "&amp;<script>"]
    part = make_bar_dataset(135)
    files = {f"{classes[label]}/{index}.png": encode_png(part.images[index]) for index, label in enumerate(part.labels)}
    source = write_source(tmp_path / "named", files | {f"{classes[0]}/<iframe>.png": b""})
    write_settings(workspace, named={"sources": [str(source)], "threats": [STRONG_THREAT]})
    result = run_successful_cycle(workspace, "02", "named")
    public_page_path = Path(run_cli("report", "named", "--out", str(tmp_path), "--json").json["page"])
    history = RunHistory.read(workspace.get_history_file("named"))
    failure = history.summaries[0].model_copy(update={"status": "failed", "reason": " ".join(classes)})
    history.with_summary(failure).write(workspace.get_history_file("named"))
    write_index_page(workspace)

    for path in (result.page_path, public_page_path, workspace.index_page_file):
        page = ParsedPage(path.read_bytes())
        assert all(class_name in page.text for class_name in classes)
        assert not page.tags & {"script", "iframe"}
        assert "x" not in page.urls


def test_rescore_fails_for_overstated_robust_accuracy(workspace):
    (directory,) = workspace.list_run_directories("bars")
    edit_report(directory, threats=["Linf 0.2"])
    assert "not reproduced" in run_cli("rescore", str(directory)).get_error()


def test_index_page_follows_runs_withdrawals_and_removals(workspace):
    write_settings(workspace, bars=TWO_THREATS, traffic={})
    run_successful_cycle(workspace, "02")
    run_cli("withdraw", "bars", "2")

    index_path = workspace.index_page_file
    bars, traffic = json.loads(index_path.with_suffix(".json").read_bytes())["hoplites"]
    assert bars["release"] == traffic["release"] == 1
    assert [(run["release"], run["withdrawn"]) for run in bars["nights"]] == [(1, False), (2, True)]
    links = {url for url in ParsedPage(index_path.read_bytes()).urls if not url.startswith("#")}
    assert [(index_path.parent / link).is_file() for link in links] == [True] * 5
    for name in ("traffic", "bars"):
        assert run_cli("remove", name, "--yes").status == 0
        for path in (*index_path.parent.iterdir(), *workspace.consumer_directory.rglob("*.json")):
            assert f'"{name}"' not in path.read_text()
