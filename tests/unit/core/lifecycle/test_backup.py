"""Backups are atomic and private, and leave no secret outside the archive."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.backup import create_backup, restore_backup
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import NAME, Provider, corrupt_zip_member

KILLED_BACKUP_SCRIPT = """
import os, signal, sys
from pathlib import Path
from hoplite_core.lifecycle import backup
from hoplite_core.workspace.layout import Workspace
backup.zipfile._ZipWriteFile.close = lambda self: os.kill(os.getpid(), signal.SIGKILL)
backup.create_backup(Workspace.from_path(Path(sys.argv[1])), Path(sys.argv[2]))
"""


@pytest.fixture
def provider(tmp_path):
    provider = Provider.create(tmp_path / "workspace")
    provider.publish_release()
    return provider


def test_create_backup_killed_leaves_only_previous_backup(provider, tmp_path):
    archive_path = tmp_path / "backups/backup.zip"
    create_backup(provider.workspace, archive_path)
    previous_content = archive_path.read_bytes()
    result = subprocess.run(
        [sys.executable, "-c", KILLED_BACKUP_SCRIPT, provider.workspace.root, archive_path], check=False
    )
    assert result.returncode == -signal.SIGKILL
    assert list(archive_path.parent.iterdir()) == [archive_path]
    assert archive_path.read_bytes() == previous_content


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_create_backup_writes_private_restorable_file(provider, tmp_path, monkeypatch, has_tmpfile):
    if not has_tmpfile:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # as on a kernel without it
    archive_path = tmp_path / "backups/backup.zip"
    create_backup(provider.workspace, archive_path)
    assert list(archive_path.parent.iterdir()) == [archive_path]
    assert stat.S_IMODE(archive_path.stat().st_mode) == 0o600
    restored = Provider(Workspace.from_path(tmp_path / "restored"))
    restore_backup(restored.workspace, archive_path)
    assert restored.ledger.list_releases(NAME) == provider.ledger.list_releases(NAME)


def test_restore_backup_rejects_corrupt_member(provider, tmp_path):
    archive_path = tmp_path / "backup.zip"
    create_backup(provider.workspace, archive_path)
    archive_path.write_bytes(corrupt_zip_member(archive_path, "ledger.sqlite"))
    restored = Workspace.from_path(tmp_path / "restored")
    with pytest.raises(HopliteError, match=r"ledger\.sqlite"):
        restore_backup(restored, archive_path)
    assert not restored.ledger_file.exists()
