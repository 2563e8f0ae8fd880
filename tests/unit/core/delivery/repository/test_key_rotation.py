"""Rotating keys, and keeping the root offline."""

import itertools
import json
import shutil
import stat
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from tuf.ngclient.config import UpdaterConfig

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats.metadata import TIMESTAMP_PATH
from hoplite_core.delivery.repository import key_rotation, operations
from hoplite_core.delivery.repository.key_rotation import rotate_root
from hoplite_core.delivery.repository.signing import (
    ONLINE_ROLES,
    PASSPHRASE_VARIABLE,
    Keyring,
    MetadataSigner,
    sign_next_root,
)
from hoplite_core.errors import BucketError, HopliteError, VerificationError
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import (
    BAD_SIGNATURE_MESSAGE,
    Provider,
    on_local_and_s3,
    publish_ledger_until_crash,
    pull_and_get_release,
    read_object,
    snapshot_directory,
)


def run_keys_command(provider, *arguments):
    return provider.run_cli("keys", *arguments, "--json")


def copy_provider(provider, directory):
    return Provider(Workspace.from_path(shutil.copytree(provider.workspace.root, directory)))


def rotate_keys_without_publishing(provider):
    with patch.object(key_rotation, "publish_change"):
        rotate_root(provider.workspace, replace_online_keys=True)


@on_local_and_s3
def test_pull_follows_chain_of_missed_roots(provider, consumer_store, tmp_path):
    first_key_file = tmp_path / "first.pem"
    second_key_file = tmp_path / "second.pem"
    before = run_keys_command(provider, "show").json
    run_keys_command(provider, "rotate")
    run_keys_command(provider, "new-root", first_key_file)
    run_keys_command(provider, "renew", "--root-key", first_key_file)
    run_keys_command(provider, "new-root", second_key_file, "--root-key", first_key_file)
    after = run_keys_command(provider, "rotate", "--root-key", second_key_file).json
    provider.publish_release()

    assert pull_and_get_release(consumer_store) == 2
    assert before["offline"] is False
    assert after["offline"] is True
    assert after["root"] == 6
    assert [role for role, key_ids in after["keys"].items() if key_ids == before["keys"][role]] == []
    assert len(list(provider.workspace.keys_directory.iterdir())) == len(ONLINE_ROLES)


def test_pull_follows_more_roots_than_tuf_default(provider, consumer_store):
    keyring = Keyring(provider.workspace.keys_directory)
    roots = provider.ledger.list_roots()
    for _ in range(UpdaterConfig().max_root_rotations):
        roots.append(sign_next_root(keyring, roots[-1], datetime.now(UTC)))
    provider.ledger.add_roots(2, roots[1:])
    provider.add_release()
    rotate_root(provider.workspace, replace_online_keys=True)
    assert pull_and_get_release(consumer_store) == 2


def test_rotate_root_recovers_from_fast_forward_with_stolen_keys(provider, consumer_store, tmp_path):
    attacker = copy_provider(provider, tmp_path / "attacker")
    attacker.ledger.reserve_version(above=10**6)
    attacker.publish_ledger(bucket=provider.bucket)
    updater.pull_releases(consumer_store)
    forged_timestamp = read_object(provider.bucket, TIMESTAMP_PATH)
    rotate_root(provider.workspace, replace_online_keys=True)
    provider.publish_release()
    assert pull_and_get_release(consumer_store) == 2
    provider.bucket.put(TIMESTAMP_PATH, forged_timestamp)
    with pytest.raises(VerificationError, match=BAD_SIGNATURE_MESSAGE):
        updater.pull_releases(consumer_store)


def test_pull_works_if_rotation_crashes_at_any_write(provider, consumer_store):
    for write_count in itertools.count():
        rotate_keys_without_publishing(provider)
        has_crashed = publish_ledger_until_crash(provider, write_count)
        assert pull_and_get_release(consumer_store) == 1
        operations.publish_workspace(provider.workspace)
        if not has_crashed:
            break
    assert write_count >= 5


def test_rotate_root_replaces_missing_online_keys(provider, consumer_store):
    for role in ONLINE_ROLES:
        (provider.workspace.keys_directory / f"{role}.pem").unlink()
    rotate_root(provider.workspace, replace_online_keys=True)
    provider.publish_release()
    assert pull_and_get_release(consumer_store) == 2


def test_keys_renew_requires_threshold_and_passphrase(provider, consumer_store, tmp_path, monkeypatch):
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "a long phrase")
    key_files = [tmp_path / f"{index}.pem" for index in range(3)]
    assert run_keys_command(provider, "new-root", *key_files, "--threshold", 2).json["threshold"] == 2
    for path in key_files:
        assert b"ENCRYPTED" in path.read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600

    same_key_twice = ["--root-key", key_files[0], "--root-key", key_files[0]]
    two_keys = ["--root-key", key_files[0], "--root-key", key_files[2]]
    assert "root 2 requires 2 of its keys, got 1" in run_keys_command(provider, "renew", *same_key_twice).get_error()
    assert run_keys_command(provider, "renew", *two_keys).json["root"] == 3
    monkeypatch.delenv(PASSPHRASE_VARIABLE)
    assert PASSPHRASE_VARIABLE in run_keys_command(provider, "renew", *two_keys).get_error()
    provider.publish_release()
    assert pull_and_get_release(consumer_store) == 2


def test_keys_new_root_rejects_invalid_key_files(provider, consumer_store, tmp_path):
    before = snapshot_directory(provider.workspace.root)
    for arguments, expected_message in [
        ([provider.workspace.root / "bucket/root.pem"], "root.pem is in the workspace"),
        ([consumer_store.key_file], "key.txt already exists"),
        ([tmp_path / "one.pem", "--threshold", 2], "--threshold=2"),
    ]:
        assert expected_message in run_keys_command(provider, "new-root", *arguments).get_error(2)
    assert snapshot_directory(provider.workspace.root) == before


def test_backup_with_replaced_keys_publishes_only_after_rotation(provider, consumer_store, tmp_path):
    restored = copy_provider(provider, tmp_path / "restored")
    restored.configure_bucket(provider.bucket.address.url)
    rotate_root(provider.workspace, replace_online_keys=True)
    updater.pull_releases(consumer_store)
    with pytest.raises(BucketError, match="hoplite keys rotate"):
        restored.publish_release()
    assert pull_and_get_release(consumer_store) == 1
    rotate_root(restored.workspace, replace_online_keys=True)
    assert pull_and_get_release(consumer_store) == 2


def test_rotate_root_renews_expired_root_with_offline_key(provider, tmp_path):
    provider.add_release()
    provider.publish_ledger(days_ago=400)
    offline_key_file = (provider.workspace.keys_directory / "root.pem").rename(tmp_path / "root.pem")
    with pytest.raises(HopliteError, match="expired"):
        MetadataSigner(provider.workspace.keys_directory, provider.ledger, datetime.now(UTC))
    rotate_root(provider.workspace, [offline_key_file])
    store = provider.invite_consumer(tmp_path / "alice")
    assert pull_and_get_release(store) == 1
    invitation = json.loads(store.invitation_file.read_text())
    assert json.loads(invitation["root"])["signed"]["version"] == 2


def test_publish_rejects_root_diverging_from_bucket(provider, consumer_store, tmp_path):
    provider_copy = copy_provider(provider, tmp_path / "copy")
    provider_copy.configure_bucket(provider.bucket.address.url)
    rotate_keys_without_publishing(provider)
    rotate_root(provider_copy.workspace, replace_online_keys=True)
    with pytest.raises(BucketError, match="Root 2"):
        operations.publish_workspace(provider.workspace)
    assert pull_and_get_release(consumer_store) == 1
