"""Erasure of a hoplite and of every copy of its images that Hoplite has made. Each step is idempotent."""

from pathlib import Path

from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.client.updater import refresh_catalogue, uninstall_hoplite
from hoplite_core.delivery.formats.metadata import CATALOGUE_TARGET
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.lifecycle.downloads import list_downloads
from hoplite_core.lifecycle.index_page import write_index_page
from hoplite_core.lifecycle.overlap import check_source_overlap
from hoplite_core.lifecycle.preflight import check_hoplite_names
from hoplite_core.utils.filesystem import exists, iter_matching_paths
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.ownership import delete_path
from hoplite_core.workspace.settings import check_hoplite_name, remove_hoplite
from hoplite_tasks.dvc_backend.ownership import delete_remote_data
from hoplite_tasks.dvc_backend.remote import open_remote


def check_hoplite_erasable(workspace: Workspace, name: str) -> None:
    """Raise `UsageError` unless `name` is in the settings or the ledger, or has files in the workspace."""
    check_hoplite_name(name)
    check_hoplite_names(workspace, [name], [name] if _has_stored_state(workspace, name) else [])


def erase_hoplite(workspace: Workspace, name: str) -> list[str]:
    """Delete what Hoplite created for hoplite `name`, and return a description of each path or record kept.

    Nothing is deleted unless every store is reachable. The settings are deleted last, so that an interrupted erasure
    remains visible.
    """
    sources_by_name = {key: hoplite.sources for key, hoplite in workspace.read_settings().hoplites.items()}
    check_source_overlap(workspace, {name: []} | sources_by_name)
    with workspace.lock_cycle(), workspace.create_lock("pruning"):
        remote = open_remote(workspace)
        registry = None
        if exists(workspace.ledger_file):
            operations.check_bucket(workspace)
        if remote:
            remote.bucket.check_writable()
        if workspace.has_registry():
            from hoplite_tasks.mlflow_backend.registry import Registry  # MLflow takes seconds to import

            registry = Registry(workspace)
            registry.check_connection()

        if exists(workspace.ledger_file):
            _erase_releases(workspace, name)
        kept = registry.erase_hoplite(name) if registry else []
        if remote and not delete_remote_data(workspace, name, remote):
            kept.append(
                f"{name}/ in the data remote {remote}: another workspace, or this one at another path, has pushed "
                "there. Delete the directory manually if no workspace needs the data."
            )
        kept += _delete_local_files(workspace, name)
        if exists(workspace.settings_file):
            remove_hoplite(workspace.settings_file, name)
        if not workspace.get_reports_directory().list_conflicts():
            write_index_page(workspace)
    return kept


def _has_stored_state(workspace: Workspace, name: str) -> bool:
    # Compare with the directory listing, since some file systems ignore case.
    has_files = any(
        directory.path in iter_matching_paths(directory.path.parent, "*") and directory.list_owned_paths()
        for directory in workspace.list_hoplite_directories(name)
    )
    return has_files or name in {*workspace.read_settings().hoplites, *Ledger(workspace.ledger_file).list_names()}


def _erase_releases(workspace: Workspace, name: str) -> None:
    """Erase `name` from the ledger, the bucket and the provider's own client store."""
    Ledger(workspace.ledger_file).erase_hoplite(name)
    client_store = ClientStore.from_workspace(workspace)
    uninstall_hoplite(client_store, name)
    operations.publish_workspace(workspace)
    refresh_catalogue(client_store)  # the cached catalogue still contains the name
    (client_store.metadata_directory / CATALOGUE_TARGET).unlink(missing_ok=True)


def _delete_local_files(workspace: Workspace, name: str) -> list[str]:
    """Delete the downloads, scratch files and directories of `name`, and return a description of each kept path."""
    other_hoplite_by_path = _index_paths_of_other_hoplites(workspace, name)
    kept = []
    for download in list_downloads(workspace, name):
        if download in other_hoplite_by_path:
            kept.append(f"{download}: {other_hoplite_by_path[download]} also uses it.")
        else:
            delete_path(download)
    for path in _list_scratch_paths(workspace, name):
        delete_path(path)
    for directory in workspace.list_hoplite_directories(name):
        if other_name := other_hoplite_by_path.get(directory.path.resolve()):
            kept.append(f"{directory.path}: {other_name} also uses it.")
        else:
            kept += [f"{path}: Hoplite did not create it." for path in directory.delete_owned_paths()]
    return kept


def _list_scratch_paths(workspace: Workspace, name: str) -> list[Path]:
    scratch_directory = workspace.scratch_directory
    return [
        *iter_matching_paths(scratch_directory, "dvc-????????"),  # a killed transfer leaves images in its repository
        workspace.get_stages_directory(name),
        workspace.get_evaluations_directory(name),
        # Versions before 0.3 stored the checkpoint and the result of the defence search here.
        scratch_directory / "unfinished" / name,
        scratch_directory / "races" / f"{name}.json",
    ]


def _index_paths_of_other_hoplites(workspace: Workspace, name: str) -> dict[Path, str]:
    """Map each download and pretrained model that a hoplite other than `name` uses to that hoplite's name."""
    name_by_path: dict[Path, str] = {}
    for other_name, settings in workspace.read_settings().hoplites.items():
        if other_name != name:
            name_by_path |= dict.fromkeys(list_downloads(workspace, other_name), other_name)
            if settings.pretrained_directory:
                name_by_path[(workspace.root / settings.pretrained_directory).resolve()] = other_name
    return name_by_path
