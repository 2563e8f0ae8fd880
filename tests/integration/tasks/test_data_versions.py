"""`hoplite data push`, `pull` and `restore`.

Each DVC call takes a second or two, so the tests copy one workspace with two releases.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomlkit

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import (
    DATA_LOCK_FILE,
)
from hoplite_tasks.data_versions import push_run_data
from hoplite_tasks.dvc_backend.remote import open_remote
from hoplite_tasks.dvc_backend.repository import DataVersion
from hoplite_tasks.mlflow_backend.registry import Registry
from hoplite_tasks.stages.prepare_data import prepare_data
from tests.support.datasets import get_split_by_path, make_image_files, write_source
from tests.support.delivery import flip_bit, reserve_refusing_endpoint, run_cli, snapshot_directory
from tests.support.ownership import list_world_readable_files, read_files, run_cli_in_workspace
from tests.support.progress import collect_progress
from tests.support.registry import add_release, create_workspace

SETTINGS = '[hoplites.pets]\nsources = ["../source"]\nthreats = [{ eps = 0.1 }]\n'
REMOTE_NAME = 'Jo\'s "data", #1 $HOME %(x)s {y}'


@dataclass(frozen=True)
class ReleasedData:
    version: str
    lock: str
    files: dict

    @property
    def train_images(self):
        return self.files["dataset/train.npy"]


@dataclass(frozen=True)
class Template:
    """A directory with a source, a workspace that has two releases, and the remote that it pushed to."""

    directory: Path
    first: ReleasedData
    second: ReleasedData
    push_output: dict


def prepare_pets(workspace):
    return prepare_data(workspace, "pets", workspace.read_settings().hoplites["pets"], workspace.get_log_file("run"))


def release_pets(workspace, run_id):
    """Prepare the data, and release and register it as a cycle would, without training."""
    prepared = prepare_pets(workspace)
    add_release(workspace, run_id, name="pets", data_version=prepared.dataset.version, data_lock=prepared.lock)
    Registry(workspace).reconcile()
    return ReleasedData(prepared.dataset.version, prepared.lock, read_data_files(prepared.directory))


def read_data_files(directory):
    paths = [
        *(directory / "dataset").iterdir(),
        *(directory / name for name in ("splits.csv", "cleaning.json", "dvc.lock")),
    ]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def run_data_command(workspace, *arguments):
    return run_cli("--workspace", str(workspace.root), "data", *map(str, arguments))


def corrupt_object(store, content):
    """Flip a bit in the one file below `store` that has `content`, and return its path."""
    (path,) = (path for path in store.rglob("*") if path.is_file() and path.read_bytes() == content)
    path.chmod(0o644)
    path.write_bytes(flip_bit(content))
    path.chmod(0o444)  # DVC trusts a read-only object
    return path


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provider")
    workspace = create_workspace(directory / "workspace", SETTINGS)
    write_source(directory / "source", make_image_files("cat", "dog"))
    first = release_pets(workspace, "run1")
    write_source(directory / "source", make_image_files("cat", "dog", count=3, start=100))
    second = release_pets(workspace, "run2")
    push_output = run_data_command(workspace, "push", "--remote", directory / REMOTE_NAME, "--json").json
    return Template(directory, first, second, push_output)


@pytest.fixture
def workspace(template, tmp_path):
    return Workspace.from_path(shutil.copytree(template.directory / "workspace", tmp_path / "workspace"))


@pytest.fixture
def bare_workspace(template, tmp_path):
    """A workspace with the settings and the registry, but no sources, ledger or runs."""
    root = tmp_path / "bäre $HOME"
    shutil.copytree(template.directory / "workspace/registry", root / "registry")
    return create_workspace(root, SETTINGS)


@pytest.fixture
def remote(template, tmp_path):
    return shutil.copytree(template.directory / REMOTE_NAME, tmp_path / REMOTE_NAME)


def test_push_uploads_every_release_once(template, workspace, remote):
    first = template.first.version
    second = template.second.version
    assert template.push_output == {
        "hoplites": [{"name": "pets", "version": second, "uploaded": [second, first], "lost": []}]
    }
    before = snapshot_directory(remote)
    assert run_data_command(workspace, "push", "pets", "--remote", remote).out.endswith("Versions uploaded: 0.\n")
    assert before.items() <= snapshot_directory(remote).items()
    assert [path.parent.name for path in snapshot_directory(remote).keys() - before.keys()] == ["workspaces"]


def test_restore_from_s3_with_only_settings_and_registry(
    template, workspace, bare_workspace, s3_bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))  # DVC cannot read /dev/null as one
    assert run_data_command(workspace, "push", "--remote", s3_bucket.url, "--json").json == template.push_output
    restored = run_data_command(
        bare_workspace, "restore", "pets", tmp_path / "a/b", "--release", 1, "--remote", s3_bucket.url, "--json"
    )
    assert restored.json["version"] == Dataset.open(tmp_path / "a/b/dataset").version == template.first.version
    assert read_data_files(tmp_path / "a/b") == template.first.files
    assert not (bare_workspace.root / "data").exists()


def test_push_and_pull_name_missing_bucket_and_wrong_credentials(workspace, s3_bucket, monkeypatch):
    assert "does not exist" in run_data_command(workspace, "push", "--remote", "s3://no-such-bucket/data").get_error()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for command in ("push", "pull"):
        assert "Set AWS_ACCESS_KEY_ID" in run_data_command(workspace, command, "--remote", s3_bucket.url).get_error()


def test_push_run_data_uses_configured_remote_and_returns_errors(workspace, s3_bucket, monkeypatch, tmp_path):
    remote_section = f'[data_remote]\nurl = "{s3_bucket.url}"\nendpoint_url = "{s3_bucket.endpoint}"\n'
    workspace.settings_file.write_text(SETTINGS + remote_section)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    context = RunContext.create(
        workspace, "pets", workspace.read_settings().hoplites["pets"], "run3", from_scratch=False
    )
    with monkeypatch.context() as patch, collect_progress() as events:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        error_message = push_run_data(context)
    assert "pushing the data failed" in error_message
    assert error_message in events[-1].message

    with reserve_refusing_endpoint() as refusing_url:  # the setting overrides the environment
        monkeypatch.setenv("AWS_ENDPOINT_URL", refusing_url)
        assert push_run_data(context) is None
        assert run_data_command(workspace, "push").out.endswith("Versions uploaded: 0.\n")


def test_restore_without_remote_preserves_current_data(template, workspace, tmp_path):
    shutil.rmtree(workspace.registry_directory)
    (tmp_path / "old").mkdir()
    before = snapshot_directory(workspace.get_data_directory("pets"))
    assert (
        template.first.version in run_data_command(workspace, "restore", "pets", tmp_path / "old", "--release", 1).out
    )
    assert read_data_files(tmp_path / "old") == template.first.files
    assert snapshot_directory(workspace.get_data_directory("pets")) == before


def test_restore_uses_intact_copy_and_rejects_corrupt_copies(template, workspace, bare_workspace, remote, tmp_path):
    arguments = ("restore", "pets", tmp_path / "old", "--release", 1, "--remote", remote)
    corrupt_object(workspace.get_data_directory("pets") / ".dvc/cache", template.first.train_images)
    shutil.rmtree(workspace.root / "runs")
    assert run_data_command(workspace, *arguments).status == 0
    assert read_data_files(tmp_path / "old") == template.first.files

    shutil.rmtree(tmp_path / "old")
    corrupt_object(remote, template.first.train_images)
    assert (
        f"{template.first.version} of pets's data is damaged in"
        in run_data_command(bare_workspace, *arguments).get_error()
    )
    assert not (tmp_path / "old").exists()


def test_restore_rejects_lock_of_other_version(template, workspace, tmp_path):
    write_source(workspace.get_run_directory("pets", "run1"), {DATA_LOCK_FILE: template.second.lock.encode()})
    message = run_data_command(workspace, "restore", "pets", tmp_path / "old", "--release", 1).get_error()
    assert f"refers to version {template.second.version}" in message
    assert not (tmp_path / "old").exists()


def test_push_and_pull_between_two_workspaces_preserve_all_changes(
    template, workspace, bare_workspace, remote, tmp_path
):
    first_directory = workspace.get_data_directory("pets")
    second_directory = bare_workspace.get_data_directory("pets")
    assert run_data_command(workspace, "push", "--remote", remote).status == 0
    pull_output = run_data_command(bare_workspace, "pull", "--remote", remote, "--json").json
    assert pull_output == {"hoplites": [{"name": "pets", "version": template.second.version}]}
    assert read_data_files(second_directory) == template.second.files

    # This source has only some of the earlier images, so new splits would differ from the pulled ones.
    earlier_images = make_image_files("cat", "dog", count=3, start=100)
    write_source(tmp_path / "source", earlier_images | make_image_files("cat", "dog", count=9, start=200))
    earlier_splits = get_split_by_path(Dataset.open(first_directory / "dataset"))
    new_dataset = prepare_pets(bare_workspace).dataset
    assert len(earlier_splits.items() & get_split_by_path(new_dataset).items()) == 6
    pushed_decisions = "path\tdécision".encode("utf-16")
    (second_directory / "decisions.csv").write_bytes(pushed_decisions)
    assert run_data_command(bare_workspace, "push", "--remote", remote).status == 0

    decisions_path = first_directory / "decisions.csv"
    original_decisions = decisions_path.read_bytes() if decisions_path.exists() else b""
    decisions_path.write_bytes(b"local")
    local_before = snapshot_directory(first_directory)
    remote_before = snapshot_directory(remote)
    assert "another workspace has pushed" in run_data_command(workspace, "push", "--remote", remote).get_error()
    assert "decisions.csv has changes" in run_data_command(workspace, "pull", "--remote", remote).get_error()
    assert snapshot_directory(first_directory) == local_before
    assert snapshot_directory(remote) == remote_before

    decisions_path.write_bytes(original_decisions)
    assert new_dataset.version in run_data_command(workspace, "pull", "--remote", remote).out
    assert read_data_files(first_directory) == read_data_files(second_directory)
    assert decisions_path.read_bytes() == pushed_decisions


def test_push_replaces_data_of_other_workspace_only_with_force(workspace, remote):
    (workspace.get_data_directory("pets") / "decisions.csv").write_bytes(b"local")
    before = (remote / "pets/latest.json").read_bytes()
    assert "or push with --force" in run_data_command(workspace, "push", "--remote", remote).get_error()
    assert run_data_command(workspace, "push", "--remote", remote, "--force").status == 0
    assert (remote / "pets/latest.json").read_bytes() != before


def test_pull_fails_with_unpushed_splits_or_running_cycle(bare_workspace, remote):
    write_source(bare_workspace.get_data_directory("pets"), {"splits.csv": b"local"})
    assert "splits.csv has changes" in run_data_command(bare_workspace, "pull", "--remote", remote).get_error()
    with bare_workspace.lock_cycle():
        assert "Another cycle is running" in run_data_command(bare_workspace, "pull", "--remote", remote).get_error()


def test_push_reports_data_missing_from_cache(template, workspace, tmp_path):
    cache = workspace.get_data_directory("pets") / ".dvc/cache"
    corrupt_object(cache, template.first.train_images).unlink()
    pushed = run_data_command(workspace, "push", "--remote", tmp_path / "new remote", "--json")
    (entry,) = pushed.json["hoplites"]
    assert entry["uploaded"] == [template.second.version]
    assert entry["lost"] == [1]
    assert "release 1 of pets is neither" in pushed.err

    shutil.rmtree(cache)
    assert (
        "is missing part of pets's data"
        in run_data_command(workspace, "push", "--remote", tmp_path / "third").get_error()
    )
    assert not (tmp_path / "third").exists()


def remove_pets(workspace, remote_url):
    shutil.rmtree(workspace.registry_directory)  # erasing from it takes seconds
    workspace.settings_file.write_text(SETTINGS + tomlkit.dumps({"data_remote": {"url": str(remote_url)}}))
    result = run_cli_in_workspace(workspace, "remove", "pets", "--yes", "--json")
    assert result.status == 0
    return result.json


def delete_markers(remote):
    """Leave the remote as a version of Hoplite without markers wrote it."""
    shutil.rmtree(remote / "pets/workspaces", ignore_errors=True)
    latest = json.loads((remote / "pets/latest.json").read_bytes())
    latest.pop("workspace", None)
    (remote / "pets/latest.json").write_text(json.dumps(latest))


@pytest.mark.parametrize("has_markers", [True, False])
def test_remove_preserves_pull_only_remote(bare_workspace, remote, has_markers):
    if not has_markers:
        delete_markers(remote)
    assert run_data_command(bare_workspace, "pull", "--remote", remote).status == 0
    before = read_files(remote)
    result = remove_pets(bare_workspace, remote)
    assert read_files(remote) == before
    assert len(result["kept"]) == 1
    assert not bare_workspace.get_data_directory("pets").exists()


def test_remove_deletes_only_owned_objects_from_remote_without_markers(workspace, remote):
    delete_markers(remote)
    assert run_data_command(workspace, "push", "--remote", remote).status == 0
    delete_markers(remote)
    user_files = {"raw/cat/1.png": b"image", "files/notes.txt": b"notes"}
    write_source(remote / "pets", user_files)
    remove_pets(workspace, remote)
    assert read_files(remote / "pets") == user_files


def test_remove_preserves_remote_with_unknown_legacy_dataset(workspace, remote):
    delete_markers(remote)
    write_source(remote / "pets", {f"files/md5/00/{'0' * 30}.dir": b"[]"})
    assert run_data_command(workspace, "push", "--remote", remote).status == 0
    before = read_files(remote / "pets/files")
    remove_pets(workspace, remote)
    assert read_files(remote / "pets/files") == before


def test_remove_preserves_s3_remote_until_last_pushing_workspace(workspace, s3_bucket, seaweed, tmp_path, monkeypatch):
    def list_keys():
        return {item["Key"] for item in seaweed.create_client().list_objects_v2(Bucket=s3_bucket.name)["Contents"]}

    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    user_key = f"{s3_bucket.url.split('/', 3)[3]}/pets/raw/1.png"
    seaweed.create_client().put_object(Bucket=s3_bucket.name, Key=user_key, Body=b"image")
    assert run_data_command(workspace, "push", "--remote", s3_bucket.url).status == 0
    keys = list_keys()
    copy = Workspace.from_path(shutil.copytree(workspace.root, tmp_path / "copy"))
    assert run_data_command(copy, "push", "--remote", s3_bucket.url).status == 0
    remove_pets(copy, s3_bucket.url)
    assert list_keys() == keys
    remove_pets(workspace, s3_bucket.url)
    assert list_keys() == {user_key}


def test_push_and_restore_write_private_copies(template, workspace, tmp_path):
    assert list_world_readable_files(template.directory / REMOTE_NAME) == []
    (tmp_path / "old").mkdir(mode=0o755)
    assert run_data_command(workspace, "restore", "pets", tmp_path / "old", "--release", 1).status == 0
    assert list_world_readable_files(tmp_path / "old") == []


def test_pull_rejects_lock_with_undeclared_output(bare_workspace, remote):
    latest = remote / "pets/latest.json"
    latest.write_text(latest.read_text().replace("path: cleaning.json", "path: notes"))
    notes = write_source(bare_workspace.get_data_directory("pets") / "notes", {"plan.txt": b"plan"})
    result = run_data_command(bare_workspace, "pull", "--remote", remote)
    assert read_files(notes) == {"plan.txt": b"plan"}
    assert "'notes'" in result.get_error()


@pytest.mark.parametrize(
    ("fixture_name", "arguments", "status", "expected"),
    [
        ("workspace", "push", 2, "No remote is set"),
        ("workspace", "push pest --remote r", 2, "'pest'"),
        ("workspace", "push --remote https://127.0.0.1/data", 1, "https://127.0.0.1/data"),
        ("workspace", "push --remote s3://data/a#b", 1, "'s3://data/a#b'"),
        ("workspace", "push --remote workspace/bucket/data", 1, "consumers read"),
        ("workspace", "pull --remote r", 1, "has no data of pets"),
        ("workspace", "restore pets old --release 3", 1, "The newest is 2"),
        ("workspace", "restore pets workspace/data/pets --release 1", 2, "data/pets is not an empty directory"),
        ("workspace", "restore pets workspace/bucket/old --release 1", 1, "consumers read"),
        ("workspace", "restore pets workspace/runs/pets/run1/old --release 1", 1, "workspace/runs/pets,"),
        ("workspace", "restore ../pets old --release 1", 2, "'../pets'"),
        ("bare_workspace", "push --remote r", 1, "no data to push yet"),
        ("bare_workspace", "restore pets old --release 3", 1, "no record of the data of release 3"),
        ("bare_workspace", "restore pets old --release 1", 1, "no remote is set"),
        ("bare_workspace", "restore pets old --release 1 --remote r", 1, "Run `hoplite data push` where it was built"),
    ],
)
def test_data_command_with_invalid_arguments_writes_nothing(
    request, tmp_path, monkeypatch, fixture_name, arguments, status, expected
):
    workspace = request.getfixturevalue(fixture_name)
    monkeypatch.chdir(tmp_path)
    before = snapshot_directory(workspace.root / "data")
    assert expected in run_data_command(workspace, *arguments.split()).get_error(status)
    assert snapshot_directory(workspace.root / "data") == before
    assert list(tmp_path.iterdir()) == [workspace.root]
    assert not (workspace.root / "bucket").exists()


@pytest.mark.parametrize(
    ("bucket", "rejected_urls", "accepted_urls"),
    [
        ("out/bucket", ["out/bucket", "out/bucket/data", "out", "x/../out/bucket/y", "link/data"], ["out/bucket-data"]),
        ("s3://models/public", ["s3://models", "s3://models/private", "S3://models/public/x"], ["models"]),
    ],
)
def test_open_remote_rejects_consumer_readable_location(tmp_path, bucket, rejected_urls, accepted_urls):
    workspace = create_workspace(tmp_path, f'[bucket]\nurl = "{bucket}"')
    (tmp_path / "link").symlink_to("out/bucket")
    for url in rejected_urls:
        with pytest.raises(HopliteError, match=re.escape(f"bucket.url={bucket!r}")):
            open_remote(workspace, url)
    assert [open_remote(workspace, url).configured_address.url for url in accepted_urls] == accepted_urls


@pytest.mark.parametrize(
    "line", ["path: ../splits.csv", "path: /tmp/x", "path: a/../../b", "path: .dvc", "[", "md5: ../x"]
)
def test_list_outputs_rejects_malformed_lock_and_path_traversal(line):
    valid_lock = f"stages:\n  clean:\n    outs:\n    - path: dataset\n      md5: {'a' * 32}.dir\n"
    assert [output.path for output in DataVersion(version="v", lock=valid_lock).list_outputs()] == ["dataset"]
    with pytest.raises(HopliteError, match="is damaged"):
        DataVersion(version="v", lock=f"{valid_lock}      {line}\n").list_outputs()
