"""Backup and restore of the files in a workspace that cannot be rebuilt, as one zip archive."""

import os
import shutil
import sqlite3
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, mkstemp
from typing import IO, Annotated

from pydantic import AwareDatetime, Field

from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.storage.base import BucketAddress
from hoplite_core.utils.filesystem import create_private_directory, exists, is_dir, is_file, iter_matching_paths
from hoplite_core.utils.schema import VersionedDocument
from hoplite_core.workspace.layout import Workspace

_MANIFEST_NAME = "backup.json"
_SQLITE_TIMEOUT_S = 120
_DATABASE_PATHS = ("ledger.sqlite", "registry/mlflow.db")
_SECRET_PATTERNS = ("ledger.sqlite", "hoplite.toml", "provider-id", "keys", "keys/*", "consumer", "consumer/*")
_FILE_PATTERNS = (
    "hoplite.toml",
    "provider-id",
    "consumer/key.txt",
    "registry/artifacts/**",
    # Each index precedes the files that it refers to, since a running cycle may be adding files.
    "runs/*/*",
    "runs/*/*/*",
    "examples/*/index.json",
    "examples/*/*.npz",
    "given/*/**",
    # Images can be recovered from the sources or the data remote. The decisions about them cannot.
    "data/*/splits.csv",
    "data/*/decisions.csv",
    "data/*/cleaning.json",
    "data/*/default-size.json",
)


class BackupManifest(VersionedDocument):
    """The backup.json member of a backup."""

    created_at: Annotated[AwareDatetime, Field(alias="made")]
    file_count: Annotated[int, Field(alias="files")]


def create_backup(workspace: Workspace, archive_path: Path) -> BackupManifest:
    """Write a backup of `workspace` atomically to `archive_path`, with owner-only permissions.

    This is safe during a cycle: the databases are copied first, and the pruning lock protects the files they refer to.

    Raises:
        UsageError: `archive_path` is in the workspace or the bucket, or is an existing file other than a backup.
    """
    archive_path = archive_path.expanduser().resolve()
    _check_archive_path(workspace, archive_path)
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        workspace.create_lock("pruning"),
        _open_replacement(archive_path) as output,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive,
    ):
        with workspace.create_lock("publish"):  # so that the keys match the ledger's trust root
            _add_databases(archive, workspace, snapshot_directory=archive_path.parent)
            _add_files(archive, workspace, "keys/*")
        _add_files(archive, workspace, *_FILE_PATTERNS)
        manifest = BackupManifest(created_at=datetime.now(UTC), file_count=len(archive.namelist()))
        archive.writestr(_MANIFEST_NAME, manifest.to_bytes())
    return manifest


def restore_backup(workspace: Workspace, archive_path: Path) -> BackupManifest:
    """Extract `archive_path` into the empty `workspace`. No file is restored unless all checksums match.

    Raises:
        UsageError: The workspace is not empty.
        HopliteError: The archive is damaged or is not a backup.
    """
    _check_workspace_empty(workspace)
    create_private_directory(workspace.scratch_directory)
    with TemporaryDirectory(dir=workspace.scratch_directory) as temporary_directory:
        staging_directory = Path(temporary_directory)
        manifest = _extract_archive(archive_path, staging_directory)
        ledger_path = staging_directory / workspace.ledger_file.name
        if exists(ledger_path):
            # Consumers have seen later metadata versions than this ledger has, and would reject a rollback.
            Ledger(ledger_path).reserve_version(above=int(time.time()))
        for pattern in _SECRET_PATTERNS:
            for path in staging_directory.glob(pattern):
                path.chmod(0o700 if is_dir(path) else 0o600)
        for path in list(staging_directory.iterdir()):
            shutil.move(path, workspace.root / path.name)
    workspace.restrict_access()
    return manifest


def _check_archive_path(workspace: Workspace, path: Path) -> None:
    bucket = BucketAddress(url=workspace.read_settings().bucket.url)
    if bucket.scheme is None and path.is_relative_to((workspace.root / Path(bucket.url).expanduser()).resolve()):
        raise UsageError(
            f"{path} is inside bucket.url={bucket.url!r}, which consumers read, and a backup contains the signing "
            "keys. Choose another path."
        )
    if path.is_relative_to(workspace.root):
        raise UsageError(
            f"{path} is inside the workspace {workspace.root}, and would be lost with it. Choose another path."
        )
    if exists(path) and not (zipfile.is_zipfile(path) and zipfile.Path(path, _MANIFEST_NAME).exists()):
        raise UsageError(f"{path} exists and is not an earlier backup. Choose another path.")


def _check_workspace_empty(workspace: Workspace) -> None:
    ignored_paths = (workspace.scratch_directory, workspace.root / "lost+found")
    if exists(workspace.root) and any(path not in ignored_paths for path in workspace.root.iterdir()):
        raise UsageError(
            f"{workspace.root} is not empty, and a restore never overwrites. Pass a new directory as --workspace."
        )


def _extract_archive(archive_path: Path, output_directory: Path) -> BackupManifest:
    try:
        with zipfile.ZipFile(archive_path) as archive:
            manifest = BackupManifest.parse(archive.read(_MANIFEST_NAME), str(archive_path), "Use another backup.")
            archive.extractall(output_directory, [name for name in archive.namelist() if name != _MANIFEST_NAME])
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, RuntimeError) as error:
        raise HopliteError(f"{archive_path} is damaged, or is not from `hoplite backup`: {error}.") from None
    return manifest


def _add_databases(archive: zipfile.ZipFile, workspace: Workspace, snapshot_directory: Path) -> None:
    for relative_path in _DATABASE_PATHS:
        if exists(workspace.root / relative_path):
            with (
                _open_snapshot(workspace.root / relative_path, snapshot_directory) as snapshot,
                archive.open(relative_path, "w", force_zip64=True) as member,
            ):
                shutil.copyfileobj(snapshot, member)


def _add_files(archive: zipfile.ZipFile, workspace: Workspace, *patterns: str) -> None:
    for pattern in patterns:
        for path in iter_matching_paths(workspace.root, pattern):
            if is_file(path) and not path.name.startswith("."):  # hidden files are locks and temporary files
                with suppress(FileNotFoundError):  # a concurrent approval deletes candidate.json
                    archive.write(path, path.relative_to(workspace.root))


@contextmanager
def _open_replacement(target: Path) -> Iterator[IO[bytes]]:
    """Yield an unnamed owner-only file that replaces `target` on success, so a crash leaves no partial file."""
    partial_path = target.with_name(f".{target.name}.partial")
    partial_path.unlink(missing_ok=True)
    with _open_unnamed_file(target.parent) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        try:
            try:
                os.link(f"/proc/self/fd/{file.fileno()}", partial_path, src_dir_fd=file.fileno(), follow_symlinks=True)
            except OSError, NotImplementedError:  # only a file opened with O_TMPFILE can be given a name
                _copy_to_private_file(file, partial_path)
            partial_path.replace(target)
        finally:
            partial_path.unlink(missing_ok=True)


def _open_unnamed_file(directory: Path) -> IO[bytes]:
    # `TemporaryFile` adds O_EXCL, which forbids linking the file later.
    with suppress(AttributeError, OSError):
        return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600), "w+b")
    return TemporaryFile(dir=directory)


def _copy_to_private_file(source: IO[bytes], destination: Path) -> None:
    source.seek(0)
    with open(destination, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        os.fsync(copy.fileno())


@contextmanager
def _open_snapshot(database: Path, directory: Path) -> Iterator[IO[bytes]]:
    """Yield a consistent snapshot of the SQLite `database`, in a file in `directory` unlinked before writing."""
    descriptor, snapshot_path = mkstemp(prefix=".backup-", dir=directory)
    try:
        with os.fdopen(descriptor, "rb") as snapshot:
            with (
                closing(sqlite3.connect(database, timeout=_SQLITE_TIMEOUT_S)) as original,
                closing(sqlite3.connect(snapshot_path)) as copy,
            ):
                copy.execute("PRAGMA journal_mode = OFF")  # a journal needs the file's name
                with suppress(PermissionError):  # Windows cannot unlink an open file
                    Path(snapshot_path).unlink()
                original.backup(copy)
            yield snapshot
    except sqlite3.Error as error:
        raise HopliteError(f"Cannot copy {database}: {error}. Check the file and the free disk space.") from error
    finally:
        Path(snapshot_path).unlink(missing_ok=True)
