"""Take-over of a shared bucket by workspace copies and backups, and moved workspaces with a separate bucket."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats.metadata import TIMESTAMP_PATH
from hoplite_core.delivery.repository import licensing, operations
from hoplite_core.delivery.repository.key_rotation import rotate_root
from hoplite_core.errors import BucketError, NotLicensedError
from hoplite_core.lifecycle.backup import create_backup, restore_backup
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import (
    NAME,
    Provider,
    on_local_and_s3,
    pull_and_get_release,
    read_object,
    snapshot_directory,
)


def restore_provider(original, directory, *, share_bucket=True):
    """Restore a backup of `original` into `directory`. With `share_bucket`, both publish to the same bucket."""
    create_backup(original.workspace, directory.with_suffix(".zip"))
    restored = Provider(Workspace.from_path(directory))
    restore_backup(restored.workspace, directory.with_suffix(".zip"))
    if share_bucket and original.bucket.address.scheme is None:
        settings = restored.workspace.settings_file
        settings.write_text(settings.read_text().replace('"bucket"', f'"{original.bucket.address.url}"'))
    return restored


def erase_hoplite_and_publish_workspace(provider):
    provider.ledger.erase_hoplite(NAME)
    operations.publish_workspace(provider.workspace)


@pytest.fixture
def restored(provider, consumer_store, tmp_path):
    """A second provider, restored from a backup that has release 1 and the licence of "alice"."""
    return restore_provider(provider, tmp_path / "copy")


@pytest.mark.parametrize("operation", [operations.check_bucket, operations.publish_workspace])
@pytest.mark.parametrize(
    "change",
    [
        Provider.publish_release,
        erase_hoplite_and_publish_workspace,
        lambda provider: operations.withdraw_release(provider.workspace, NAME, 1),
        lambda provider: licensing.revoke_licence(provider.workspace, "alice"),
        lambda provider: provider.invite_consumer(provider.workspace.root.parent / "bob"),
    ],
    ids=["release", "removal", "withdrawal", "revocation", "grant"],
)
def test_publish_rejects_stale_ledger(provider, restored, change, operation):
    change(provider)
    before = provider.read_objects()
    with pytest.raises(BucketError, match="--take-over"):
        operation(restored.workspace)
    assert provider.read_objects() == before
    assert len(operations.list_delivery_problems(restored.workspace)) == 1
    operations.take_over_bucket(restored.workspace)
    assert operations.list_delivery_problems(restored.workspace) == []


def test_publish_accepts_backup_after_heartbeats(provider, consumer_store, restored):
    operations.publish_workspace(provider.workspace)
    operations.publish_workspace(restored.workspace)
    operations.publish_workspace(provider.workspace)
    restored.publish_release()
    assert pull_and_get_release(consumer_store) == 2


def test_publish_resumes_after_crash_following_timestamp(provider, consumer_store):
    provider.add_release()
    ledger_before = provider.workspace.ledger_file.read_bytes()
    provider.publish_ledger()
    provider.workspace.ledger_file.write_bytes(ledger_before)
    operations.publish_workspace(provider.workspace)
    assert pull_and_get_release(consumer_store) == 2


@on_local_and_s3
def test_take_over_adopts_withdrawals_revocations_and_grants(provider, consumer_store, tmp_path):
    provider.publish_release()
    restored = restore_provider(provider, tmp_path / "copy")
    new_store = provider.invite_consumer(tmp_path / "bob")
    licensing.revoke_licence(provider.workspace, "alice")
    operations.withdraw_release(provider.workspace, NAME, 2)
    assert restored.run_cli("publish", "--take-over", "--json").json["take_over"] == {
        "withdrawn": [[NAME, 2]],
        "discarded": [],
        "revoked": [["alice", NAME]],
        "granted": [["bob", NAME]],
        "removed": [],
        "latest": {NAME: 1},
    }
    assert pull_and_get_release(new_store) == 1
    restored.publish_release()
    assert pull_and_get_release(new_store) == 3
    with pytest.raises(NotLicensedError):
        updater.pull_releases(consumer_store)
    for private_bytes in (b"alice", NAME.encode()):
        assert not [path for path, content in provider.read_objects().items() if private_bytes in content]


def test_withdraw_accepts_release_of_other_copy_after_take_over(provider, consumer_store, restored):
    provider.publish_release()
    updater.pin_release(consumer_store, NAME, 2)
    assert "--take-over" in restored.run_cli("withdraw", NAME, 2).get_error()
    assert f"release 1 of {NAME}, in place of release 2" in restored.run_cli("publish", "--take-over").out
    assert operations.withdraw_release(restored.workspace, NAME, 2).number == 1
    updater.refresh_licence(consumer_store)
    assert consumer_store.read_state().summarize_installation(NAME).status == "withdrawn"
    assert restored.publish_release().number == 3


def test_take_over_discards_unpublished_release_with_used_number(provider, consumer_store, restored):
    published = provider.publish_release()
    restored.add_release(accuracy=0.1)
    assert operations.take_over_bucket(restored.workspace).changes.discarded == [(NAME, 2)]
    assert pull_and_get_release(consumer_store) == 1
    assert restored.ledger.get_next_release_number(NAME) == 3
    with pytest.raises(BucketError):
        operations.publish_workspace(provider.workspace)
    assert operations.take_over_bucket(provider.workspace).changes.discarded == []
    updater.pull_releases(consumer_store)
    assert consumer_store.read_state().installed[NAME][0] == published.target
    with pytest.raises(BucketError):
        operations.publish_workspace(restored.workspace)


def test_take_over_excludes_identical_copy(provider, restored):
    operations.take_over_bucket(restored.workspace)
    with pytest.raises(BucketError):
        operations.publish_workspace(provider.workspace)


def test_take_over_preserves_changes_recorded_while_publishing_is_blocked(provider, consumer_store, restored):
    provider.publish_release()
    provider.publish_release("other")
    provider.invite_consumer(consumer_store.directory, ["other"])
    with pytest.raises(BucketError):
        licensing.revoke_licence(restored.workspace, "alice")
    with pytest.raises(BucketError):
        operations.withdraw_release(restored.workspace, NAME, 1)
    for new_publisher in (restored, provider):
        operations.take_over_bucket(new_publisher.workspace)
        assert [grant.revoked for grant in new_publisher.ledger.list_grants()] == [True, True]
        assert new_publisher.ledger.list_releases(NAME)[0].withdrawn


@pytest.mark.parametrize("is_revoked_again", [False, True])
def test_take_over_orders_revocation_and_later_grant(provider, consumer_store, tmp_path, is_revoked_again):
    licensing.revoke_licence(provider.workspace, "alice")
    restored = restore_provider(provider, tmp_path / "copy")
    provider.invite_consumer(consumer_store.directory)
    if is_revoked_again:
        restored.ledger.revoke_grants("alice")
    operations.take_over_bucket(restored.workspace)
    assert [grant.revoked for grant in restored.ledger.list_grants()] == [is_revoked_again]


def test_release_numbers_continue_after_removal(provider, consumer_store):
    provider.publish_release()
    erase_hoplite_and_publish_workspace(provider)
    assert provider.publish_release().number == 3
    assert pull_and_get_release(provider.invite_consumer(consumer_store.directory)) == 3


@pytest.mark.parametrize("is_added_again", [False, True])
def test_take_over_adopts_removal(provider, consumer_store, restored, is_added_again):
    restored.add_to_catalogue(NAME)
    provider.publish_release()
    erase_hoplite_and_publish_workspace(provider)
    if is_added_again:
        provider.publish_release()
    assert operations.take_over_bucket(restored.workspace).removed == [NAME]
    assert restored.ledger.list_names() == []
    assert restored.ledger.list_grants() == []
    assert restored.workspace.read_settings().hoplites == {}
    assert restored.ledger.get_next_release_number(NAME) == (4 if is_added_again else 3)


def test_take_over_preserves_removal_recorded_while_publishing_is_blocked(provider, consumer_store, restored):
    provider.publish_release()
    updater.pull_releases(consumer_store)
    operations.withdraw_release(provider.workspace, NAME, 2)
    restored.ledger.erase_hoplite(NAME)
    operations.take_over_bucket(restored.workspace)
    updater.refresh_catalogue(consumer_store)
    assert consumer_store.read_state().summarize_installation(NAME).status == "withdrawn"
    assert restored.ledger.list_grants() == []
    assert restored.ledger.get_next_release_number(NAME) == 3
    assert not [path for path in provider.read_objects() if path.parent.name in ("packages", "cards")]
    assert NAME.encode() not in restored.workspace.ledger_file.read_bytes()


def test_take_over_needs_no_provider_store(provider, restored):
    shutil.rmtree(provider.workspace.consumer_directory)
    operations.withdraw_release(provider.workspace, NAME, 1)
    assert operations.take_over_bucket(restored.workspace).changes.withdrawn == [(NAME, 1)]


def test_take_over_rejects_corrupt_summary(provider, restored):
    operations.withdraw_release(provider.workspace, NAME, 1)
    for path in provider.read_objects():
        if path.parent.name == "ledger":
            provider.bucket.put(str(path), b"damaged")
    before = read_object(provider.bucket, TIMESTAMP_PATH)
    with pytest.raises(BucketError, match="damaged"):
        operations.take_over_bucket(restored.workspace)
    assert read_object(provider.bucket, TIMESTAMP_PATH) == before


def test_rotate_root_does_not_bypass_take_over(provider, consumer_store, restored):
    licensing.revoke_licence(provider.workspace, "alice")
    with pytest.raises(BucketError, match="--take-over"):
        rotate_root(restored.workspace, replace_online_keys=True)
    assert operations.take_over_bucket(restored.workspace).changes.revoked == [("alice", NAME)]


def test_publish_ignores_state_signed_with_retired_keys(provider, consumer_store, restored):
    operations.withdraw_release(restored.workspace, NAME, 1)
    forged = read_object(provider.bucket, TIMESTAMP_PATH)
    provider.bucket.delete(TIMESTAMP_PATH)
    rotate_root(provider.workspace, replace_online_keys=True)
    provider.bucket.put(TIMESTAMP_PATH, forged)
    operations.publish_workspace(provider.workspace)
    assert pull_and_get_release(consumer_store) == 1


@pytest.mark.parametrize("operation", [operations.check_bucket, operations.publish_workspace])
def test_publish_rejects_slow_clock(provider, consumer_store, monkeypatch, operation):
    class SlowDatetime(datetime):
        @classmethod
        def now(cls, tz=UTC):
            return datetime.now(tz) - timedelta(days=8)

    before = provider.read_objects()
    monkeypatch.setattr(operations, "datetime", SlowDatetime)
    with pytest.raises(BucketError, match="clock"):
        operation(provider.workspace)
    assert provider.read_objects() == before


def test_take_over_replaces_state_from_fast_clock(provider, consumer_store):
    provider.publish_ledger(days_ago=-30)
    operations.take_over_bucket(provider.workspace)
    provider.publish_release()
    assert pull_and_get_release(consumer_store) == 2


@pytest.mark.parametrize("fix", ["settings", "invitation", "symlink"])
def test_withdraw_reports_invitations_to_previous_bucket(provider, consumer_store, tmp_path, fix):
    provider.invite_consumer(tmp_path / "mirrored", bucket_url=str(tmp_path / "mirror"))
    previous_bucket = provider.workspace.root / "bucket"
    moved = restore_provider(provider, tmp_path / "moved", share_bucket=False)
    moved.publish_release()
    result = moved.run_cli("withdraw", NAME, 1)
    assert "Consumers get" not in result.out
    assert str(previous_bucket) in result.err
    assert "alice" in result.err
    assert "mirrored" not in result.err
    if fix == "settings":
        moved.configure_bucket(previous_bucket)
    elif fix == "invitation":
        moved.invite_consumer(consumer_store.directory)
    else:
        shutil.rmtree(previous_bucket)
        previous_bucket.symlink_to(moved.workspace.root / "bucket")
    before = snapshot_directory(tmp_path)
    assert operations.list_delivery_problems(moved.workspace) == []
    assert snapshot_directory(tmp_path) == before
    operations.publish_workspace(moved.workspace)
    assert pull_and_get_release(consumer_store) == 2


def test_take_over_reads_bucket_referenced_by_invitations(provider, consumer_store, tmp_path):
    moved = restore_provider(provider, tmp_path / "moved", share_bucket=False)
    provider.publish_release()
    with pytest.raises(BucketError, match="--take-over"):
        operations.publish_workspace(moved.workspace)
    operations.take_over_bucket(moved.workspace)
    assert moved.publish_release().number == 3


def test_restore_prints_hints_for_existing_and_missing_bucket(provider, consumer_store, tmp_path):
    create_backup(provider.workspace, tmp_path / "backup.zip")
    shutil.rmtree(provider.workspace.root)
    message = provider.run_cli("restore", tmp_path / "backup.zip").err
    assert "--take-over" in message
    assert "later revoke" in message
