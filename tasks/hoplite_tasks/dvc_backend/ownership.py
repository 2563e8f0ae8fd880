"""Ownership of a hoplite's data in the remote, which is deleted only when no workspace depends on it.

Each workspace that pushes writes the marker NAME/workspaces/ID. A copy or a moved workspace has another ID.
"""

import hashlib
import os
import re

from hoplite_core.delivery.repository.operations import get_provider_id
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import exists
from hoplite_core.workspace.data_directory import REQUEST_FILE
from hoplite_core.workspace.layout import Workspace
from hoplite_tasks.dvc_backend.remote import DataRemote, get_latest_path, read_remote_latest_data, read_synced_digest
from hoplite_tasks.dvc_backend.repository import CACHE_DIRECTORY, read_run_data_version

_OBJECT_PATH = re.compile(r"files/md5/[0-9a-f]{2}/[0-9a-f]{30}(\.dir)?")
_MARKER_DIRECTORY = "workspaces"
# The ID of whoever stored objects before any marker was written.
_UNKNOWN_WORKSPACE_ID = "unknown"


def get_workspace_id(workspace: Workspace) -> str:
    """Return a hash of the provider ID and the workspace's path."""
    return hashlib.sha256(get_provider_id(workspace).encode() + os.fsencode(workspace.root)).hexdigest()[:32]


def record_push(workspace: Workspace, name: str, remote: DataRemote) -> None:
    """Write the marker of `workspace` for hoplite `name` to `remote`. Call before uploading."""
    marker = _get_marker_path(name, get_workspace_id(workspace))
    if remote.bucket.get_etag(marker) is not None:
        return
    remote.bucket.check_writable()
    objects = [] if _list_markers(remote, name) else _list_objects(remote, name)
    remote.create_directory(name)
    if objects and not _has_built_all_objects(workspace, name, objects):
        remote.bucket.put(_get_marker_path(name, _UNKNOWN_WORKSPACE_ID), b"")
    remote.bucket.put(marker, b"")


def delete_remote_data(workspace: Workspace, name: str, remote: DataRemote) -> bool:
    """Delete the data of `name` from `remote` if only `workspace` has pushed. Return True if no data remains."""
    marker = _get_marker_path(name, get_workspace_id(workspace))
    markers = _list_markers(remote, name)
    objects = _list_objects(remote, name)
    if not (markers or objects):
        return True
    is_sole_owner = markers == [marker] if markers else _has_built_all_objects(workspace, name, objects)
    can_delete = is_sole_owner and not _has_unrecorded_push(workspace, name, remote)
    if can_delete:
        remote.bucket.put(marker, b"")  # so that an interrupted deletion can be repeated
        # Directory listings first: one that exists is taken to mean that its files do.
        for path in sorted(objects, key=lambda path: not path.endswith(".dir")):
            remote.bucket.delete(f"{name}/{path}")
        remote.bucket.delete(get_latest_path(name))
    remote.bucket.delete(marker)
    if can_delete:
        remote.delete_empty_directories([*(f"{name}/{path}" for path in objects), marker])
    return can_delete


def _get_marker_path(name: str, workspace_id: str) -> str:
    return f"{name}/{_MARKER_DIRECTORY}/{workspace_id}"


def _list_markers(remote: DataRemote, name: str) -> list[str]:
    workspace_ids = remote.list_paths(f"{name}/{_MARKER_DIRECTORY}")
    return [_get_marker_path(name, workspace_id) for workspace_id in workspace_ids if not workspace_id.startswith(".")]


def _list_objects(remote: DataRemote, name: str) -> list[str]:
    paths = (f"files/md5/{path}" for path in remote.list_paths(f"{name}/files/md5"))
    return list(filter(_OBJECT_PATH.fullmatch, paths))


def _has_built_all_objects(workspace: Workspace, name: str, objects: list[str]) -> bool:
    """Return True if `workspace` has run the data stages, has synced, and records every `.dir` path in `objects`."""
    directory = workspace.get_data_directory(name)
    if not (exists(directory / REQUEST_FILE) and read_synced_digest(directory)):
        return False
    versions = filter(None, map(read_run_data_version, workspace.list_run_directories(name)))
    known_paths = {output.object_path for version in versions for output in version.list_outputs()}
    return all(
        path in known_paths or exists(directory / CACHE_DIRECTORY / path) for path in objects if path.endswith(".dir")
    )


def _has_unrecorded_push(workspace: Workspace, name: str, remote: DataRemote) -> bool:
    """Return whether latest.json is from another workspace whose version of Hoplite writes no marker."""
    try:
        latest = read_remote_latest_data(remote, name)
    except HopliteError:
        return True
    if latest is None or latest.workspace_id:
        return False
    return latest.compute_digest(remote) != read_synced_digest(workspace.get_data_directory(name))
