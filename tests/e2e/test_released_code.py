"""Compatibility with the first release's code: as a consumer of this version, and as the writer of a workspace.

The scripts run under that release, so they use its module and function names.
"""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository import licensing, operations
from hoplite_core.errors import BucketError, NotLicensedError
from hoplite_core.lifecycle.backup import create_backup, restore_backup
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import NAME, Provider, pull_and_get_release, run_cli
from tests.support.paths import REPOSITORY_ROOT

RELEASED_COMMIT = "01984b5"
SCRIPT_PREAMBLE = """
import os, shutil, sys
from pathlib import Path
import hoplite
assert Path(hoplite.__file__).is_relative_to(os.environ["PYTHONPATH"])
"""
PULL_SCRIPT = """
hoplite.pull(home=Path("alice"))
print(hoplite.load(sys.argv[1], home=Path("alice")).manifest.release)
"""
# `old.zip` predates a release, a withdrawal, a revocation, a removal and a new hoplite.
PROVIDER_HISTORY_SCRIPT = """
from hoplite_core.delivery import granting, provider
from hoplite_core.fleet.backup import back_up
sys.path.insert(0, os.environ["PYTHONPATH"] + "/tests/core/delivery")
from support import NAME, Provider
root = Path.cwd()
owner = Provider.at(root / "workspace", root / "bucket")
owner.record()
owner.record()
owner.record("removed")
owner.invite(root / "alice")
owner.invite(root / "bob")
back_up(owner.workspace, root / "old.zip")
shutil.copytree(root / "workspace", root / "stale")
owner.release()
owner.release("added")
provider.withdraw(owner.workspace, NAME, 2)
granting.revoke(owner.workspace, "bob")
owner.ledger.erase("removed")
provider.publish(owner.workspace)
back_up(owner.workspace, root / "latest.zip")
"""


@pytest.fixture(scope="module")
def released_source_directory(tmp_path_factory):
    paths = ["hoplite", "hoplite_core", "tests/core/delivery/support.py"]
    git_archive = subprocess.run(["git", "archive", RELEASED_COMMIT, *paths], cwd=REPOSITORY_ROOT, capture_output=True)
    if git_archive.returncode:
        pytest.skip(f"needs commit {RELEASED_COMMIT} in the git history")
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(git_archive.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def run_released_script(released_source_directory, tmp_path):
    def run_script(script):
        command = [sys.executable, "-c", SCRIPT_PREAMBLE + script, NAME]
        variables = os.environ | {"PYTHONPATH": str(released_source_directory)}
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run_script


def restore_provider(backup_file):
    restored = Provider(Workspace.from_path(backup_file.with_suffix("")))
    restore_backup(restored.workspace, backup_file)
    return restored


def test_released_consumer_follows_withdrawal_and_take_over(run_released_script, tmp_path):
    original = Provider.create(tmp_path / "workspace", tmp_path / "bucket")
    original.add_release()
    original.invite_consumer(tmp_path / "alice")
    create_backup(original.workspace, tmp_path / "copy.zip")
    original.publish_release()
    assert run_released_script(PULL_SCRIPT) == "2"
    operations.withdraw_release(original.workspace, NAME, 2)
    assert run_released_script(PULL_SCRIPT) == "1"
    restored = restore_provider(tmp_path / "copy.zip")
    operations.take_over_bucket(restored.workspace)
    restored.publish_release()
    assert run_released_script(PULL_SCRIPT) == "3"


@pytest.mark.parametrize("is_bucket_upgraded", [False, True])
def test_take_over_adopts_changes_since_released_backup(run_released_script, tmp_path, is_bucket_upgraded):
    run_released_script(PROVIDER_HISTORY_SCRIPT)
    if is_bucket_upgraded:
        operations.publish_workspace(Workspace.from_path(tmp_path / "workspace"))
    operations.check_bucket(restore_provider(tmp_path / "latest.zip").workspace)
    restored = restore_provider(tmp_path / "old.zip")
    with pytest.raises(BucketError, match="--take-over"):
        operations.publish_workspace(restored.workspace)
    if not is_bucket_upgraded:
        with pytest.raises(BucketError, match="does not list revocations"):
            licensing.revoke_licence(restored.workspace, "bob")
    result = operations.take_over_bucket(restored.workspace)
    assert result.changes.withdrawn == [(NAME, 2)]
    assert result.removed == ["removed"]
    assert pull_and_get_release(ClientStore.from_path(tmp_path / "alice")) == 1
    assert restored.publish_release().number == 4
    assert restored.ledger.get_next_release_number("added") == 2
    with pytest.raises(NotLicensedError):
        updater.pull_releases(ClientStore.from_path(tmp_path / "bob"))


def test_take_over_preserves_hoplite_unknown_to_released_copy(run_released_script, tmp_path):
    publish_stale_copy = "provider.publish(Provider.at(root / 'stale', root / 'bucket').workspace)"
    run_released_script(PROVIDER_HISTORY_SCRIPT + publish_stale_copy)
    current = Provider(Workspace.from_path(tmp_path / "workspace"))
    result = operations.take_over_bucket(current.workspace)
    assert result.removed == []
    assert result.changes.discarded == []
    assert result.current_releases["added"] == 1
    assert result.current_releases[NAME] == 3
    assert [grant.revoked for grant in current.ledger.list_grants()] == [False, True]


def test_restore_warns_of_unrecorded_invitations(tmp_path):
    result = run_cli(
        "restore", str(REPOSITORY_ROOT / "tests/formats/1/workspace.zip"), "--workspace", str(tmp_path / "new")
    )
    assert result.status == 0
    assert "new invitations" in result.err
