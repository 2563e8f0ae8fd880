"""The prune stage: delete old runs, data and logs, but nothing that a live release needs. See docs/operate.md."""

import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from hoplite_core.delivery.repository.ledger import Ledger, Release
from hoplite_core.lifecycle.example_store import ExampleStore, StoreIndex
from hoplite_core.lifecycle.history import PendingRelease
from hoplite_core.utils.filesystem import exists, iter_matching_paths
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.ownership import delete_path, list_cycle_logs
from hoplite_core.workspace.run_directory import (
    DATA_LOCK_FILE,
    LINEAGE_FILE,
    REPORT_FILE,
    STORE_INDEX_FILE,
    WEIGHTS_FILE,
)
from hoplite_core.workspace.settings import RetentionSettings
from hoplite_tasks.data_versions import find_release_data_version
from hoplite_tasks.dvc_backend.remote import open_remote
from hoplite_tasks.dvc_backend.repository import VERSION_FILE, DataVersion, get_object_path, read_run_data_version
from hoplite_tasks.dvc_backend.transfer import DataTransfer
from hoplite_tasks.mlflow_backend.registry import Registry

# The lineage is kept because consumers may still have a pruned release when poison is found.
_PERMANENT_RELEASE_FILES = (REPORT_FILE, DATA_LOCK_FILE, LINEAGE_FILE)
_MAX_LOG_BYTES = 2**23


def prune_runs(workspace: Workspace, name: str, retention: RetentionSettings, registry: Registry) -> None:
    """Delete the old runs of hoplite `name`, and the examples, data and MLflow records that only they use.

    The caller must hold the cycle lock.
    """
    with workspace.create_lock("pruning"):
        # An approval writes the ledger before it deletes the pending release, so they are read in the opposite order.
        pending = PendingRelease.read(workspace.get_pending_release_file(name))
        ledger = Ledger(workspace.ledger_file)
        releases = ledger.list_releases(name)
        release_by_run_id = {release.record.run_id: release for release in releases}
        directories = workspace.list_run_directories(name)

        kept_run_ids = {release.record.run_id for release in list_live_releases(releases, retention.releases)}
        kept_run_ids |= {directory.name for directory in directories[-retention.runs :]}
        if pending:
            kept_run_ids.add(pending.run_id)
        expired_directories = []
        for directory in directories:
            if directory.name not in kept_run_ids:
                release = release_by_run_id.get(directory.name)
                if release is None or (not _is_pruned(directory) and ledger.prune_release(release)):
                    expired_directories.append(directory)

        # Disk space is freed first. The directory, or a release's store.json, remains until MLflow is pruned too, so
        # that the next cycle retries if MLflow is unavailable.
        for directory in expired_directories:
            is_released = directory.name in release_by_run_id
            _delete_files_except(directory, [*_PERMANENT_RELEASE_FILES, STORE_INDEX_FILE] if is_released else [])
        intact_directories = [
            directory for directory in directories if directory.name in kept_run_ids or exists(directory / WEIGHTS_FILE)
        ]
        _prune_examples(workspace, name, intact_directories)
        _prune_data(workspace, name, releases, intact_directories)
        for directory in expired_directories:
            is_released = directory.name in release_by_run_id
            registry.prune_run(name, directory.name, released=is_released)
            if is_released:
                _delete_files_except(directory, _PERMANENT_RELEASE_FILES)
            else:
                directory.rmdir()


def prune_logs(workspace: Workspace, retention: RetentionSettings) -> None:
    """Delete all but the last `retention.logs` cycle logs, and rotate data and server logs over `_MAX_LOG_BYTES`."""
    directory = workspace.get_log_file("").parent
    for path in list_cycle_logs(directory)[: -retention.logs]:
        path.unlink()
    for path in (*iter_matching_paths(directory, "data.log"), *iter_matching_paths(directory, "servers/*.log")):
        if path.stat().st_size > _MAX_LOG_BYTES:
            shutil.copyfile(path, path.with_suffix(".old"))
            os.truncate(path, 0)  # a server may have it open


def list_live_releases(releases: Sequence[Release], count: int) -> list[Release]:
    """Return the newest `count` usable releases, and the usable releases that are their baselines in the gate."""
    usable = [release for release in releases if release.usable]
    newest = usable[-count:]
    baseline_numbers = {number for release in newest for _, number in release.record.list_best_releases()}
    return [release for release in usable if release in newest or release.number in baseline_numbers]


def _is_pruned(directory: Path) -> bool:
    return all(path.name in _PERMANENT_RELEASE_FILES for path in directory.iterdir())


def _delete_files_except(directory: Path, kept_names: Sequence[str]) -> None:
    for path in directory.iterdir():
        if path.name not in kept_names:
            delete_path(path)


def _prune_examples(workspace: Workspace, name: str, run_directories: Sequence[Path]) -> None:
    index_paths = [directory / STORE_INDEX_FILE for directory in run_directories]
    versions = (StoreIndex.parse(path.read_bytes(), str(path)) for path in index_paths if exists(path))
    ExampleStore(workspace.get_examples_directory(name)).prune(versions)


def _prune_data(workspace: Workspace, name: str, releases: Sequence[Release], run_directories: Sequence[Path]) -> None:
    """Delete the unreferenced objects of DVC's cache.

    The sources may have changed since a release, so its data is deleted only once the remote has it.
    """
    transfer = DataTransfer(workspace, name, open_remote(workspace), workspace.get_log_file("data"))
    version_path = workspace.get_data_directory(name) / VERSION_FILE
    if not exists(version_path):
        return
    cache_directory = transfer.cache_directory
    cached_objects = set(cache_directory.glob("files/md5/*/*"))
    current_version = DataVersion.parse(version_path.read_bytes(), str(version_path))
    run_versions = filter(None, map(read_run_data_version, run_directories))
    unreferenced = cached_objects - _list_objects(cache_directory, [current_version, *run_versions])
    if unreferenced:
        for release in releases:
            version = find_release_data_version(workspace, name, release.number, releases)
            if version is None:
                return  # any object might belong to it
            release_objects = unreferenced & _list_objects(cache_directory, [version])
            if release_objects and not transfer.is_on_remote(version):
                unreferenced -= release_objects
    # Directory listings are deleted first, because the presence of one is taken to mean that its files are present.
    for path in sorted(unreferenced, key=lambda path: path.suffix != ".dir"):
        path.unlink()
    shutil.rmtree(cache_directory / "runs", ignore_errors=True)


def _list_objects(cache_directory: Path, versions: Iterable[DataVersion]) -> set[Path]:
    """Return the paths in `cache_directory` of the outputs of `versions`, including the files of directory outputs."""
    outputs = {cache_directory / output.object_path for version in set(versions) for output in version.list_outputs()}
    listings = [path for path in outputs if path.suffix and exists(path)]
    md5_hashes = [entry["md5"] for path in listings for entry in json.loads(path.read_bytes())]
    return outputs | {cache_directory / get_object_path(md5) for md5 in md5_hashes}
