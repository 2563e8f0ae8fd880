"""Push, pull and restore of a hoplite's data versions.

DVC only adds objects to the remote. A push also writes NAME/latest.json there, and does not replace one that this
workspace has not synchronized with.
"""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from hoplite_core.delivery.repository.ledger import Ledger, Release, get_release
from hoplite_core.errors import HopliteError, UsageError, WriteConflictError
from hoplite_core.lifecycle.overlap import check_name_conflicts, check_output_directory, check_source_overlap
from hoplite_core.lifecycle.preflight import check_hoplite_names
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.storage.base import BucketAddress
from hoplite_core.utils.filesystem import create_private_directory, exists, is_dir, restrict_to_owner, write_atomically
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.data_directory import DECISIONS_FILE, SPLIT_TABLE_FILE
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.ownership import delete_path
from hoplite_core.workspace.settings import check_hoplite_name
from hoplite_tasks.dvc_backend.ownership import get_workspace_id, record_push
from hoplite_tasks.dvc_backend.remote import (
    SYNCED_DIGEST_FILE,
    DataRemote,
    LatestData,
    check_remote_hidden_from_consumers,
    get_latest_path,
    open_remote,
    read_remote_latest_data,
    read_synced_digest,
)
from hoplite_tasks.dvc_backend.repository import (
    CACHE_DIRECTORY,
    LOCK_FILE,
    VERSION_FILE,
    DataVersion,
    initialize_repository,
    list_declared_outputs,
    read_run_data_version,
)
from hoplite_tasks.dvc_backend.transfer import DataTransfer

TRANSFER_LOG_NAME = "data"


@dataclass(frozen=True)
class PushResult:
    """The result of pushing one hoplite's data."""

    version: str  # the current one
    uploaded_versions: list[str]  # those that were new to the remote
    lost_releases: list[int]  # the releases whose data is neither in the cache nor on the remote


def resolve_transfer(
    workspace: Workspace, names: Sequence[str], remote_url: str | None
) -> tuple[list[str], DataRemote]:
    """Return `names`, or all configured hoplite names if `names` is empty, and the opened data remote.

    Raises:
        UsageError: A name is not in hoplite.toml, or neither `remote_url` nor `data_remote.url` is set.
    """
    configured_names = list(workspace.read_settings().hoplites)
    if not configured_names:
        raise UsageError(f"{workspace.root} has no hoplites. Copy hoplite.toml to that directory, or pass --workspace.")
    check_hoplite_names(workspace, names, configured_names)
    remote = open_remote(workspace, remote_url)
    if remote is None:
        raise UsageError(f"No remote is set. Set data_remote.url in {workspace.settings_file}, or pass --remote.")
    return list(dict.fromkeys(names or configured_names)), remote


def push_run_data(context: RunContext) -> str | None:
    """Push the data of `context.name` if a data remote is configured. Return the error message on failure.

    A failure does not block the release: the data stays in the cache, and the next push uploads it.
    """
    try:
        if remote := open_remote(context.workspace):
            report_progress(ProgressEvent("pushing the data", hoplite=context.name))
            push_data(context.workspace, context.name, remote, context.log_path)
    except (HopliteError, OSError) as error:
        message = f"pushing the data failed. {error}"
        report_progress(ProgressEvent(f"Warning: {message}", hoplite=context.name, is_result=True))
        return message
    return None


def push_data(
    workspace: Workspace, name: str, remote: DataRemote, log_path: Path, *, force: bool = False
) -> PushResult:
    """Upload the current and released data versions of hoplite `name` to `remote`, and update latest.json.

    Raises:
        HopliteError: The current data is missing, or another workspace has pushed since the last pull and `force` is
            not set. In the second case the data is still uploaded.
    """
    data_directory = workspace.get_data_directory(name)
    local = _read_local_latest_data(data_directory)
    if local is None:
        raise HopliteError(f"{name} has no data to push yet. Run `hoplite run {name}` first.")
    check_source_overlap(workspace, remote_url=remote.bucket.address.url)
    etag = remote.bucket.get_etag(get_latest_path(name))
    remote_latest = read_remote_latest_data(remote, name)

    releases = Ledger(workspace.ledger_file).list_releases(name)
    versions_by_release = {
        release.number: find_release_data_version(workspace, name, release.number, releases) for release in releases
    }
    transfer = DataTransfer(workspace, name, remote, log_path)
    if transfer.is_cached(local.data) or transfer.is_on_remote(local.data):
        record_push(workspace, name, remote)
    new_versions = transfer.upload(list(dict.fromkeys(filter(None, [local.data, *versions_by_release.values()]))))
    lost_versions = [version for version in new_versions if not transfer.is_on_remote(version)]
    if local.data in lost_versions:
        raise HopliteError(
            f"{transfer.cache_directory} is missing part of {name}'s data. Run `hoplite run {name}` to rebuild it."
        )

    local_digest = local.compute_digest(remote)
    remote_digest = remote_latest.compute_digest(remote) if remote_latest else None
    if remote_digest != local_digest:
        if remote_digest and remote_digest != read_synced_digest(data_directory) and not force:
            raise _build_conflict_error(name, remote)
        latest = local.model_copy(update={"workspace_id": get_workspace_id(workspace)})
        try:
            remote.bucket.put_conditional(get_latest_path(name), latest.to_bytes(), etag=etag)
        except WriteConflictError:
            raise _build_conflict_error(name, remote) from None
    write_atomically(data_directory / SYNCED_DIGEST_FILE, local_digest.encode())

    uploaded_versions = [version.version for version in new_versions if version not in lost_versions]
    return PushResult(
        version=local.data.version,
        uploaded_versions=list(dict.fromkeys(uploaded_versions)),
        lost_releases=[
            number for number, version in versions_by_release.items() if version is None or version in lost_versions
        ],
    )


def _build_conflict_error(name: str, remote: DataRemote) -> HopliteError:
    return HopliteError(
        f"The data of {name} is uploaded, but another workspace has pushed to {remote} since this one pulled, and its "
        f"data remains the latest. Get it with `hoplite data pull {name}`, or push with --force."
    )


def pull_data(workspace: Workspace, name: str, remote: DataRemote, log_path: Path) -> str:
    """Download the latest data of hoplite `name` from `remote` into `workspace`, and return the data version.

    Raises:
        HopliteError: The remote has no usable data for `name`, or the pull would overwrite unpushed changes.
    """
    data_directory = workspace.get_data_directory(name)
    latest = read_remote_latest_data(remote, name)
    if latest is None:
        raise HopliteError(
            f"{remote} has no data of {name}. Check the remote, or run `hoplite data push` where the data was built."
        )
    check_source_overlap(workspace, remote_url=remote.bucket.address.url)
    outputs = latest.data.list_outputs()
    if undeclared_paths := {output.path for output in outputs} - set(list_declared_outputs()):
        raise HopliteError(
            f"{get_latest_path(name)} in {remote} lists {min(undeclared_paths)!r}, which is not an output of dvc.yaml. "
            "Upgrade Hoplite, or push again with --force."
        )
    with workspace.lock_cycle():
        _check_no_unpushed_changes(data_directory, latest, remote)
        check_name_conflicts(workspace, name)
        with DataTransfer(workspace, name, remote, log_path).check_out(latest.data) as checkout:
            create_private_directory(data_directory)
            initialize_repository(data_directory)
            cache_directory = data_directory / CACHE_DIRECTORY
            shutil.copytree(
                checkout / CACHE_DIRECTORY, cache_directory, copy_function=_replace_path, dirs_exist_ok=True
            )
            for output in outputs:
                delete_path(data_directory / output.path)
                _replace_path(checkout / output.path, data_directory / output.path)
        if latest.decisions != _read_decisions(data_directory):
            write_atomically(data_directory / DECISIONS_FILE, latest.decisions)
        write_atomically(data_directory / LOCK_FILE, latest.data.lock.encode())
        write_atomically(data_directory / VERSION_FILE, latest.data.to_bytes())
        write_atomically(data_directory / SYNCED_DIGEST_FILE, latest.compute_digest(remote).encode())
    return latest.data.version


def _check_no_unpushed_changes(data_directory: Path, remote_latest: LatestData, remote: DataRemote) -> None:
    """Raise `HopliteError` if decisions.csv or splits.csv has content that was never pushed.

    A file that already matches the remote is accepted, so an interrupted pull can be repeated.
    """
    pushed = [remote_latest]
    local = _read_local_latest_data(data_directory)
    pushed_digests = (read_synced_digest(data_directory), remote_latest.compute_digest(remote))
    if local and local.compute_digest(remote) in pushed_digests:
        pushed.append(local)
    pushed_table_hashes = {
        output.md5 for latest in pushed for output in latest.data.list_outputs() if output.path == str(SPLIT_TABLE_FILE)
    }
    table_path = data_directory / SPLIT_TABLE_FILE
    if _read_decisions(data_directory) not in (b"", *(latest.decisions for latest in pushed)):
        changed_path = data_directory / DECISIONS_FILE
    elif exists(table_path) and _compute_md5(table_path) not in pushed_table_hashes:
        changed_path = table_path
    else:
        return
    raise HopliteError(
        f"{changed_path} has changes that {remote} lacks, and a pull would lose them. "
        f"Run `hoplite data push`, or move {data_directory} away to use the remote's data instead."
    )


def restore_release_data(
    workspace: Workspace, name: str, release: int, output_directory: Path, remote_url: str | None = None
) -> str:
    """Write the training and evaluation data of `release` to `output_directory`, and return the data version.

    Raises:
        UsageError: `output_directory` exists and is not an empty directory.
        HopliteError: The release's data version is not recorded, or is in neither the cache nor the remote.
    """
    remote = open_remote(workspace, remote_url)
    check_hoplite_name(name)
    output_directory = output_directory.expanduser().resolve()
    if exists(output_directory) and (not is_dir(output_directory) or any(output_directory.iterdir())):
        raise UsageError(f"{output_directory} is not an empty directory. Pass a new or empty directory.")
    check_remote_hidden_from_consumers(workspace, BucketAddress(url=str(output_directory)))
    check_output_directory(workspace, output_directory)
    version = find_release_data_version(workspace, name, release, Ledger(workspace.ledger_file).list_releases(name))
    if version is None:
        raise HopliteError(
            f"{workspace.root} has no record of the data of release {release} of {name!r}. Check the name and the "
            f"number, or copy {workspace.registry_directory.name}/ from the workspace that made the release."
        )
    transfer = DataTransfer(workspace, name, remote, workspace.get_log_file(TRANSFER_LOG_NAME))
    with transfer.check_out(version) as checkout:
        _export_checkout(version, checkout, output_directory)
    return version.version


def _export_checkout(version: DataVersion, checkout: Path, output_directory: Path) -> None:
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".restoring-", dir=output_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "data")
        staging_directory.mkdir()
        for output in version.list_outputs():
            _replace_path(checkout / output.path, staging_directory / output.path)
        (staging_directory / LOCK_FILE).write_bytes(version.lock.encode())
        for path in (staging_directory, *staging_directory.iterdir()):
            restrict_to_owner(path)
        if exists(output_directory):  # it cannot be replaced if it is the current directory or a mount point
            for path in list(staging_directory.iterdir()):
                shutil.move(path, output_directory / path.name)
        else:
            staging_directory.rename(output_directory)


def find_release_data_version(
    workspace: Workspace, name: str, number: int, releases: Sequence[Release]
) -> DataVersion | None:
    """Return the data version of release `number` from the run directory, or else from MLflow, or None.

    Raises:
        HopliteError: `releases` is not empty and has no release `number`.
    """
    tag: tuple[str, object] = ("release", number)
    if releases:
        if number not in {release.number for release in releases}:
            raise HopliteError(f"There is no release {number} of {name!r}. The newest is {releases[-1].number}.")
        run_id = get_release(releases, number).record.run_id
        if version := read_run_data_version(workspace.get_run_directory(name, run_id)):
            return version
        tag = ("cycle", run_id)
    if not workspace.has_registry():
        return None
    from hoplite_tasks.mlflow_backend.registry import Registry  # MLflow takes seconds to import

    return Registry(workspace).find_data_version(name, *tag)


def _read_local_latest_data(data_directory: Path) -> LatestData | None:
    path = data_directory / VERSION_FILE
    if not exists(path):
        return None
    version = DataVersion.parse(path.read_bytes(), str(path), "Delete the file and run `hoplite run`.")
    return LatestData(data=version, decisions=_read_decisions(data_directory))


def _read_decisions(data_directory: Path) -> bytes:
    path = data_directory / DECISIONS_FILE
    return path.read_bytes() if exists(path) else b""


def _compute_md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()


def _replace_path(source: str | Path, destination: str | Path) -> None:
    """Unlink `destination`, since a cross-device move cannot overwrite a read-only file, and move `source` there."""
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    Path(destination).unlink(missing_ok=True)
    shutil.move(source, destination)
