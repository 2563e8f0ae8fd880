"""Renewing the TUF root and rotating keys. Each change is a new root, which consumers reach from the one they trust."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tuf.api.metadata import Root  # type: ignore[attr-defined]

from hoplite_core.delivery.formats.roots import parse_root
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.delivery.repository.operations import open_workspace_bucket, publish_change
from hoplite_core.delivery.repository.publisher import fetch_newer_roots
from hoplite_core.delivery.repository.signing import (
    ONLINE_ROLES,
    Keyring,
    ensure_root,
    get_current_root,
    sign_next_root,
)
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.utils.filesystem import check_directory_writable, exists, wrap_os_errors
from hoplite_core.workspace.layout import Workspace


@dataclass(frozen=True)
class RootInfo:
    """A description of the current root.

    Attributes:
        version: The root's version, counted from 1.
        expires: The end of its lifetime.
        threshold: The number of root keys that must sign the next root.
        is_offline: Whether the workspace has fewer root keys than that.
        key_ids: The IDs of each role's keys.
    """

    version: int
    expires: datetime
    threshold: int
    is_offline: bool
    key_ids: dict[str, list[str]]


def describe_root(workspace: Workspace) -> RootInfo:
    """Describe the workspace's current root. Raise `HopliteError` if nothing has been published yet."""
    ledger = Ledger(workspace.ledger_file)
    if not ledger.list_roots():
        raise HopliteError(f"{workspace.root} has no keys yet. The first publication creates the keys.")
    root = get_current_root(ledger)
    return RootInfo(
        version=root.version,
        expires=root.expires,
        threshold=root.roles[Root.type].threshold,
        is_offline=not Keyring(workspace.keys_directory).meets_threshold(Root.type, root),
        key_ids={name: role.keyids for name, role in root.roles.items()},
    )


def rotate_root(
    workspace: Workspace,
    root_key_files: Sequence[Path] = (),
    *,
    replace_online_keys: bool = False,
    new_root_key_files: Sequence[Path] = (),
    threshold: int | None = None,
) -> Root:
    """Publish a new root that expires in a year, and return it.

    Args:
        workspace: The provider's workspace.
        root_key_files: Offline root keys, in addition to any in the workspace.
        replace_online_keys: Generate new targets, snapshot and timestamp keys.
        new_root_key_files: Where to write new root keys, which replace the current ones.
        threshold: The number of the new root keys that must sign each later root.

    Raises:
        UsageError: A new key file exists or is in the workspace or the bucket, or `threshold` is too high.
        HopliteError: Too few of the current root keys are available, or publishing fails.
    """
    ledger = Ledger(workspace.ledger_file)
    bucket = open_workspace_bucket(workspace)
    now = datetime.now(UTC)
    new_root_key_files = [path.expanduser().resolve() for path in new_root_key_files]
    _check_new_key_files(new_root_key_files, threshold, [workspace.root, Path(bucket.address.url)])
    bucket.check_writable()
    with workspace.create_lock("publish"):
        keyring = Keyring(workspace.keys_directory, root_key_files)
        missed_roots = fetch_newer_roots(ledger, bucket)  # a workspace restored from a backup may lack some
        ensure_root(keyring, ledger, now)
        current_root = [*ledger.list_roots(), *missed_roots][-1]
        _check_root_threshold(keyring, parse_root(current_root))
        new_keys = {}
        if replace_online_keys:
            new_keys = {role: [keyring.create_key(role)] for role in ONLINE_ROLES}
        if new_root_key_files:
            new_keys[Root.type] = [keyring.create_offline_key(path) for path in new_root_key_files]
        next_root = sign_next_root(keyring, current_root, now, new_keys, threshold)
        ledger.add_roots(len(ledger.list_roots()) + 1, [*missed_roots, next_root])
    publish_change(workspace, "new root")
    return get_current_root(ledger)


def _check_new_key_files(paths: Sequence[Path], threshold: int | None, online_directories: Sequence[Path]) -> None:
    key_count = len(set(paths))
    if threshold and threshold > key_count:
        raise UsageError(f"--threshold={threshold} exceeds the {key_count} key file(s). Name more files, or lower it.")
    for path in paths:
        if exists(path) or paths.count(path) > 1:
            raise UsageError(f"{path} already exists or is named twice. Name a new file for each key.")
        if any(path.is_relative_to(directory) for directory in online_directories):
            raise UsageError(f"{path} is in the workspace or the bucket. Put the key where it can be taken offline.")
        with wrap_os_errors(path):
            check_directory_writable(path.parent)


def _check_root_threshold(keyring: Keyring, root: Root) -> None:
    if not keyring.meets_threshold(Root.type, root):
        threshold = root.roles[Root.type].threshold
        available_count = len(keyring.list_signers(Root.type, [root]))
        raise HopliteError(
            f"Changing root {root.version} requires {threshold} of its keys, got {available_count}. "
            "Pass each with --root-key FILE."
        )
