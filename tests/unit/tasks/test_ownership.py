"""Hoplite deletes, overwrites and changes the mode of only what it created."""

import os
import shutil
from pathlib import Path

import pytest

from hoplite_core.delivery.repository.operations import get_provider_id
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.downloads import list_downloads, record_downloads
from hoplite_core.lifecycle.preflight import resolve_cycle_settings
from hoplite_core.workspace import data_directory
from hoplite_core.workspace.layout import Workspace
from hoplite_tasks.dvc_backend.remote import open_remote
from hoplite_tasks.dvc_backend.repository import list_declared_outputs
from tests.support.datasets import make_image_files, write_source
from tests.support.ownership import (
    RELEASED_BACKUP,
    RELEASED_RUN_ID,
    extract_released_workspace,
    list_world_readable_files,
    read_files,
    run_cli_in_workspace,
    write_settings,
)

IMAGES = make_image_files("cat", "dog", count=4)
USER_FILES = {
    "data/bars/labels.xlsx": b"labels",
    "data/other/dataset/1.png": b"image",
    "runs/bars/experiment-1/model.onnx": b"model",
    "runs/bars/experiment-1/report.json": b"{}",
    "samples/bars/demo.png": b"image",
    "examples/bars/notebook.ipynb": b"{}",
    "given/bars/notes.txt": b"notes",
    "logs/2026-01-01.log": b"log",
    "reports/quarterly.pdf": b"report",
}


@pytest.fixture(autouse=True)
def _isolate_process(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def list_exposed_files(workspace):
    """List the world-readable files in the directories that must be private."""
    directories = ("data/", "runs/", "given/", "examples/", "samples/", "registry/", "logs/", "reports/", ".scratch/")
    return [path for path in list_world_readable_files(workspace.root) if path.startswith(directories)]


def read_files_outside_scratch(root):
    return {path: content for path, content in read_files(root).items() if ".scratch/" not in path}


@pytest.mark.parametrize(
    ("source", "sections"),
    [
        ("datasets/signs", {"data_remote": {"url": "datasets"}}),
        ("datasets/signs/raw", {"data_remote": {"url": "datasets"}}),
        ("data/signs", {}),
        ("runs/signs/images", {}),
        ("samples/signs", {}),
        ("examples/signs", {}),
        ("given/signs", {}),
        ("data", {}),
        (".", {}),
        (".scratch/stages/signs", {}),
        ("bucket/images", {}),
        ("../cache/s3/0123/files", {}),
    ],
)
@pytest.mark.parametrize("owner", ["signs", "pets"])
def test_remove_rejects_source_overlapping_owned_location(tmp_path, source, sections, owner):
    source_directory = write_source((tmp_path / "project" / source).resolve(), IMAGES)
    sources = {"signs": write_source(tmp_path / "images", IMAGES)} | {owner: source}
    workspace = write_settings(tmp_path / "project", sections, **sources)
    files_before = read_files_outside_scratch(tmp_path)
    result = run_cli_in_workspace(workspace, "remove", "signs", "--yes")
    assert read_files_outside_scratch(tmp_path) == files_before
    assert str(source_directory) in result.get_error()
    with pytest.raises(HopliteError, match=f"hoplites.{owner}.sources"):
        resolve_cycle_settings(workspace, ["signs"], None)


def test_remove_succeeds_after_source_is_moved_out(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    write_settings(workspace.root, bars=write_source(workspace.get_data_directory("bars") / "raw", IMAGES))
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes").status == 1
    moved = shutil.move(workspace.get_data_directory("bars") / "raw", tmp_path / "raw")
    write_settings(workspace.root, bars=moved)
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes", "--json").json == {"removed": "bars", "kept": []}
    assert read_files(tmp_path / "raw") == IMAGES
    assert list(workspace.root.rglob("bars*")) == []


@pytest.mark.parametrize("source", ["s3://data/signs/raw", "S3://data//signs/", "s3://data", "s3://packages/images"])
def test_resolve_cycle_settings_rejects_s3_source_overlapping_owned_prefix(tmp_path, source):
    sections = {"data_remote": {"url": "s3://data"}, "bucket": {"url": "s3://packages"}}
    with pytest.raises(HopliteError, match=r"(data_remote|bucket)\.url"):
        resolve_cycle_settings(write_settings(tmp_path, sections, signs=source), [], None)


@pytest.mark.parametrize("source", ["s3://data/signs-raw", "s3://other/signs", "data/raw", "reports/photos", ".."])
def test_resolve_cycle_settings_accepts_source_next_to_owned_locations(tmp_path, source):
    root = tmp_path / "images/project"
    if "://" not in source:
        write_source((root / source).resolve(), IMAGES)
    workspace = write_settings(root, {"data_remote": {"url": "s3://data"}}, signs=source, pets=source)
    assert list(resolve_cycle_settings(workspace, [], None).hoplites) == ["signs", "pets"]


def test_add_rejects_source_in_owned_data_directory(tmp_path):
    write_source(tmp_path / "data/signs", IMAGES)
    assert "data/signs" in run_cli_in_workspace(Workspace.from_path(tmp_path), "add", "signs", "data/signs").get_error()
    assert not (tmp_path / "hoplite.toml").exists()


def test_add_rejects_name_colliding_with_other_source(tmp_path):
    write_source(tmp_path / "data/raw", IMAGES)
    workspace = Workspace.from_path(tmp_path)
    assert run_cli_in_workspace(workspace, "add", "signs", "data/raw").status == 0
    result = run_cli_in_workspace(workspace, "add", "raw", write_source(tmp_path / "more", IMAGES))
    assert "hoplites.signs.sources" in result.get_error()


def test_add_rejects_source_linked_into_owned_directory(tmp_path):
    (tmp_path / "link").symlink_to(write_source(tmp_path / "project/data/signs/raw", IMAGES))
    result = run_cli_in_workspace(Workspace.from_path(tmp_path / "project"), "add", "signs", "link")
    assert "data/signs" in result.get_error()


def test_add_rejects_name_of_directory_with_user_files(tmp_path):
    write_source(tmp_path, {"runs/signs/notes.txt": b"notes"})
    result = run_cli_in_workspace(
        Workspace.from_path(tmp_path), "add", "signs", write_source(tmp_path / "images", IMAGES)
    )
    assert "runs/signs/notes.txt" in result.get_error()


@pytest.mark.parametrize(
    "files",
    [
        ["data/signs/dataset/1.png"],
        ["data/signs/splits.csv"],
        ["data/signs/.dvc/config", "data/signs/dvc.yaml", "data/signs/default-size.json"],
        ["runs/signs/history.json"],
        ["examples/signs/index.json"],
        ["samples/signs/stop.png", "samples/signs/stop_attacked.png"],
        ["reports/index.html"],
    ],
)
def test_cycle_and_remove_preserve_user_file_with_reserved_name(tmp_path, files):
    user_files = dict.fromkeys(files, b"mine")
    workspace = write_settings(
        write_source(tmp_path / "project", user_files), signs=write_source(tmp_path / "images", IMAGES)
    )
    with pytest.raises(HopliteError, match=files[0].split("/")[0]):
        resolve_cycle_settings(workspace, [], None)
    assert run_cli_in_workspace(workspace, "remove", "signs", "--yes").status == 0
    assert user_files.items() <= read_files(workspace.root).items()


def test_remove_deletes_every_output_of_data_stages(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    paths = [value for value in vars(data_directory).values() if isinstance(value, Path)]
    paths += list_declared_outputs()
    write_source(workspace.get_data_directory("bars"), {str(path): b"" for path in paths})
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes").status == 0
    assert not workspace.get_data_directory("bars").exists()


def test_remove_deletes_only_owned_scratch_files(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    own_paths = ["stages/bars/checkpoint", "unfinished/bars/checkpoint", "races/bars.json", "dvc-abcd1234/image.npy"]
    other_paths = ["stages/pets/checkpoint", "unfinished/pets/checkpoint"]
    write_source(workspace.scratch_directory, dict.fromkeys(own_paths + other_paths, b""))
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes").status == 0
    assert [path for path in own_paths + other_paths if (workspace.scratch_directory / path).exists()] == other_paths


def test_remove_preserves_user_files_in_owned_directories(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    write_source(workspace.root, USER_FILES | {"samples/bars/0.png": b"", "samples/bars/0_attacked.png": b""})
    result = run_cli_in_workspace(workspace, "remove", "bars", "--yes")
    remaining = {path: content for path, content in read_files(workspace.root).items() if "/bars/" in path}
    assert remaining == {path: content for path, content in USER_FILES.items() if "/bars/" in path}
    assert str(workspace.get_data_directory("bars") / "labels.xlsx") in result.out
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes").status == 2


def test_remove_preserves_user_files_behind_symbolic_link(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    disk = write_source(shutil.move(workspace.get_data_directory("bars"), tmp_path / "disk"), {"thesis.pdf": b"thesis"})
    workspace.get_data_directory("bars").symlink_to(disk)
    (disk / "dataset").symlink_to(write_source(tmp_path / "linked", IMAGES))
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes").status == 0
    assert read_files(disk) == {"thesis.pdf": b"thesis"}
    assert read_files(tmp_path / "linked") == IMAGES


def test_remove_preserves_user_files_in_remote(tmp_path):
    user_files = IMAGES | {"files/md5/ab/" + "c" * 30: b"an object of the user's own DVC repository"}
    remote = write_source(tmp_path / "datasets/signs", user_files)
    workspace = write_settings(tmp_path / "project", {"data_remote": {"url": "../datasets"}}, signs="s3://images")
    assert run_cli_in_workspace(workspace, "remove", "signs", "--yes").status == 0
    assert read_files(remote) == user_files


def test_remove_preserves_download_and_model_used_by_other_hoplite(tmp_path):
    workspace = write_settings(tmp_path / "project", signs="s3://images", pets="s3://images")
    with workspace.settings_file.open("a") as settings:
        settings.write('[hoplites.twin]\nsources = ["s3://images"]\nthreats = [{eps = 0.1}]\ngiven = "given/signs"\n')
    model = write_source(workspace.get_pretrained_directory("signs"), {"given.json": b"{}", "network.safetensors": b""})
    for name in ("signs", "pets"):
        write_source(workspace.get_data_directory(name), {"default-size.json": b"null"})
        record_downloads(workspace, name, ["s3://images"], workspace.root)
    download = write_source(list_downloads(workspace, "signs")[0], IMAGES)
    assert run_cli_in_workspace(workspace, "remove", "signs", "--yes").status == 0
    assert read_files(download) == IMAGES
    assert len(read_files(model)) == 2
    assert run_cli_in_workspace(workspace, "remove", "pets", "--yes").status == 0
    assert not download.exists()


def test_list_run_directories_ignores_user_directories(tmp_path):
    workspace = extract_released_workspace(write_source(tmp_path, USER_FILES))
    shutil.copytree(
        workspace.get_run_directory("bars", RELEASED_RUN_ID), workspace.get_run_directory("bars", "copy-to-keep")
    )
    assert [directory.name for directory in workspace.list_run_directories("bars")] == [RELEASED_RUN_ID]


def test_command_restricts_existing_workspace_except_bucket(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    files = ["registry/artifacts/bars/1/model.onnx", "given/bars/given.json", ".scratch/unfinished/bars/checkpoint"]
    write_source(workspace.root, dict.fromkeys([*files, f"logs/{RELEASED_RUN_ID}.log"], b""))
    (workspace.registry_directory / "mlflow.db").touch()
    assert run_cli_in_workspace(workspace, "publish").status == 0
    assert list_exposed_files(workspace) == []
    bucket_files = {f"bucket/{path}" for path, content in read_files(workspace.root / "bucket").items() if content}
    assert bucket_files
    assert bucket_files <= set(list_world_readable_files(workspace.root))


def test_command_preserves_modes_of_user_files(tmp_path):
    workspace = extract_released_workspace(write_source(tmp_path / "project", USER_FILES))
    assert run_cli_in_workspace(workspace, "publish").status == 0
    assert list_exposed_files(workspace) == sorted(USER_FILES)


def test_lock_cycle_creates_private_directories(tmp_path):
    workspace = write_settings(tmp_path / "project", signs="s3://images")
    files = ["data/signs/dataset/train.npy", "runs/signs/1/model.onnx", "examples/signs/1.npz", "samples/signs/1.png"]
    with workspace.lock_cycle():
        write_source(workspace.root, dict.fromkeys([*files, "logs/1.log", "reports/index.html"], b""))
        assert list_exposed_files(workspace) == []


def test_restore_restricts_workspace(tmp_path):
    workspace = Workspace.from_path(tmp_path / "restored")
    assert run_cli_in_workspace(workspace, "restore", RELEASED_BACKUP).status == 0
    assert list_exposed_files(workspace) == []


@pytest.mark.parametrize("has_dvc_directory", [False, True])
def test_resolve_cycle_settings_after_first_run_killed_before_dvc_config(tmp_path, has_dvc_directory):
    workspace = write_settings(tmp_path / "project", signs="s3://images")
    record_downloads(workspace, "signs", ["s3://images"], workspace.root)
    if has_dvc_directory:
        write_source(workspace.get_data_directory("signs"), {".dvc/.0123456789abcdef.draft": b""})
    assert list(resolve_cycle_settings(workspace, [], None).hoplites) == ["signs"]
    assert run_cli_in_workspace(workspace, "remove", "signs", "--yes", "--json").json["kept"] == []
    assert not workspace.get_data_directory("signs").exists()


def test_remove_preserves_user_downloads_directory(tmp_path):
    workspace = extract_released_workspace(tmp_path / "project")
    user_files = {"downloads/images.zip": b"archive"}
    write_source(workspace.get_data_directory("bars"), user_files)
    assert run_cli_in_workspace(workspace, "remove", "bars", "--yes").status == 0
    assert read_files(workspace.get_data_directory("bars")) == user_files


@pytest.mark.parametrize("existing_file", ["data/signs/decisions.csv", "runs/signs/.DS_Store", ".scratch/notes.txt"])
def test_resolve_cycle_settings_restricts_user_created_directory(tmp_path, existing_file):
    workspace = write_settings(write_source(tmp_path / "project", {existing_file: b""}), signs="s3://images")
    files = ["data/signs/dataset/train.npy", "runs/signs/1/model.onnx", ".scratch/unfinished/signs/checkpoint"]
    resolve_cycle_settings(workspace, [], None)
    with workspace.lock_cycle():
        write_source(workspace.root, dict.fromkeys(files, b""))
        assert list_exposed_files(workspace) == []


def test_command_restricts_keys_of_copy_with_reset_modes(tmp_path):
    workspace = extract_released_workspace(
        write_source(tmp_path / "project", {"up-password": b"", "keys/public.pem": b""})
    )
    run_cli_in_workspace(workspace, "fleet")
    assert list_world_readable_files(workspace.root) == ["hoplite.toml", "keys/public.pem"]


def test_create_directory_restricts_existing_data_in_group_writable_remote(tmp_path):
    remote_root = write_source(tmp_path / "remote", {"signs/files/md5/ab/cd": b"image"})
    for directory in (remote_root, remote_root / "signs"):
        directory.chmod(0o775)
    workspace = write_settings(tmp_path / "project", {"data_remote": {"url": "../remote"}}, signs="s3://images")
    open_remote(workspace).create_directory("signs")
    assert (remote_root / "signs").stat().st_mode & 0o777 == 0o770


def test_get_provider_id_after_restoring_backup_without_id(tmp_path):
    original = extract_released_workspace(tmp_path / "original")
    restored = Workspace.from_path(tmp_path / "restored")
    assert run_cli_in_workspace(restored, "restore", RELEASED_BACKUP).status == 0
    unrelated = write_settings(tmp_path / "unrelated")
    assert get_provider_id(original) == get_provider_id(restored) != get_provider_id(unrelated)
