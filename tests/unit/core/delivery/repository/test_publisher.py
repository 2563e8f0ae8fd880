"""Publishing with crashes, concurrent publishers, damaged buckets and missing keys."""

import base64
import itertools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.metadata import TIMESTAMP_PATH
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import GrantRequest
from hoplite_core.errors import BucketError, HopliteError, VerificationError
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import (
    CLASSES,
    NAME,
    Provider,
    flip_bit,
    infer_release_number,
    make_package,
    on_local_and_s3,
    publish_ledger_until_crash,
    pull_and_get_release,
    read_object,
    snapshot_directory,
)


def test_publish_installs_releases_in_provider_store(provider):
    operations.publish_workspace(provider.workspace)
    provider.publish_release()
    provider.publish_release("other")
    assert infer_release_number(provider.load_model()) == 1
    assert provider.load_model("other").manifest.name == "other"


@on_local_and_s3
def test_publish_preserves_previous_state_after_crash_at_any_write(provider, consumer_store):
    for write_count in itertools.count():
        previous_number = pull_and_get_release(consumer_store)
        release = provider.add_release()
        if not publish_ledger_until_crash(provider, write_count):
            break
        assert pull_and_get_release(consumer_store) == previous_number
        operations.publish_workspace(provider.workspace)
        assert pull_and_get_release(consumer_store) == release.number
    assert write_count >= 5  # the package, a shard and three metadata files


@pytest.mark.parametrize("write_count", range(6))
def test_publish_succeeds_after_first_publication_crashes(provider, write_count):
    provider.add_release()
    assert publish_ledger_until_crash(provider, write_count)
    operations.publish_workspace(provider.workspace)
    assert infer_release_number(provider.load_model()) == 1


@on_local_and_s3
def test_publish_ledger_retries_after_concurrent_withdrawal(provider, consumer_store, monkeypatch):
    provider.publish_release()
    bucket = provider.bucket
    real_put_conditional = bucket.put_conditional
    attempted_timestamps = []

    def withdraw_before_first_commit(path, content, *, etag):
        if path == TIMESTAMP_PATH:
            if not attempted_timestamps:
                operations.withdraw_release(provider.workspace, NAME, 2)
            attempted_timestamps.append(content)
        real_put_conditional(path, content, etag=etag)

    monkeypatch.setattr(bucket, "put_conditional", withdraw_before_first_commit)
    provider.publish_ledger(bucket=bucket)
    assert len(attempted_timestamps) == 2
    assert pull_and_get_release(consumer_store) == 1


def test_concurrent_grants_are_all_published(provider, tmp_path):
    provider.add_release()
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(provider.invite_consumer, [tmp_path / f"consumer{index}" for index in range(4)]))
    assert [pull_and_get_release(store) for store in stores] == [1, 1, 1, 1]


@on_local_and_s3
def test_publish_repairs_corrupt_objects(provider, consumer_store):
    package_path = provider.publish_release().object_path
    bucket = provider.bucket
    originals = {path: read_object(bucket, path) for path in (package_path, "metadata/1.root.json")}
    for path, content in originals.items():
        bucket.put(path, flip_bit(content))
    bucket.put(TIMESTAMP_PATH, b"<html>")
    operations.publish_workspace(provider.workspace)
    assert {path: read_object(bucket, path) for path in originals} == originals
    assert pull_and_get_release(consumer_store) == 2


def test_publish_rebuilds_emptied_bucket_without_rollback(provider, consumer_store):
    provider.publish_release()
    provider.publish_release()
    updater.refresh_licence(consumer_store)
    shutil.rmtree(provider.workspace.root / "bucket")
    operations.publish_workspace(provider.workspace)
    assert pull_and_get_release(consumer_store) == 3


def test_publish_to_new_bucket_needs_only_new_invitation(provider, consumer_store, tmp_path):
    provider.configure_bucket(tmp_path / "new-bucket")
    provider.publish_release()
    assert pull_and_get_release(provider.invite_consumer(consumer_store.directory)) == 2


def test_publish_works_in_moved_workspace(provider, tmp_path):
    provider.publish_release()
    moved_provider = Provider(Workspace.from_path(provider.workspace.root.rename(tmp_path / "moved")))
    assert updater.pull_releases(ClientStore.from_workspace(moved_provider.workspace)) == []
    moved_provider.publish_release()
    assert infer_release_number(moved_provider.load_model()) == 2
    assert not provider.workspace.root.exists()


def test_publish_from_restored_ledger_continues_above_bucket_version(provider, consumer_store):
    ledger_backup = provider.workspace.ledger_file.read_bytes()
    for _ in range(8):
        provider.publish_ledger()
    updater.pull_releases(consumer_store)
    provider.workspace.ledger_file.write_bytes(ledger_backup)
    provider.publish_release()
    assert pull_and_get_release(consumer_store) == 2


def test_publish_ignores_version_of_forged_timestamp(provider, consumer_store):
    timestamp = json.loads(read_object(provider.bucket, TIMESTAMP_PATH))
    timestamp["signed"]["version"] = 10**9
    provider.bucket.put(TIMESTAMP_PATH, json.dumps(timestamp).encode())
    operations.publish_workspace(provider.workspace)
    assert json.loads(read_object(provider.bucket, TIMESTAMP_PATH))["signed"]["version"] == 2


@pytest.mark.parametrize("operation", [operations.check_bucket, operations.publish_workspace])
def test_publish_rejects_bucket_of_another_workspace(provider, consumer_store, tmp_path, operation):
    bucket_directory = provider.workspace.root / "bucket"
    before = snapshot_directory(bucket_directory)
    other_provider = Provider.create(tmp_path / "other", bucket_directory)
    with pytest.raises(BucketError, match="another workspace"):
        operation(other_provider.workspace)
    assert snapshot_directory(bucket_directory) == before


@on_local_and_s3
def test_publish_leaks_no_private_data_in_paths_or_content(provider, consumer_store, tmp_path):
    provider.add_release("public", classes=["one", "two"], accuracy=0.5)
    provider.add_to_catalogue("public")
    operations.publish_workspace(provider.workspace)
    objects = provider.read_objects()
    shards = [json.loads(content) for path, content in objects.items() if path.parent.name == "licences"]
    encrypted_licences = [base64.b64decode(licence) for shard in shards for licence in shard["licences"].values()]
    assert len(encrypted_licences) == 4
    assert any(b"public" in content for content in objects.values())

    invitation = (tmp_path / "alice.invitation").read_bytes().replace(bytes(tmp_path), b"")
    visible_bytes = [*map(bytes, objects), *objects.values(), *encrypted_licences, invitation]
    for private_text in (NAME, *CLASSES, "alice", "0.625", "AGE-SECRET-KEY"):
        assert not [content for content in visible_bytes if private_text.encode() in content]


@pytest.mark.skipif(not shutil.which("age"), reason="needs the `age` program")
def test_published_package_decrypts_with_age_program(provider, tmp_path):
    release = provider.publish_release()
    (tmp_path / "key").write_text(release.key)
    command = ["age", "-d", "-i", tmp_path / "key", provider.workspace.root / "bucket" / release.object_path]
    assert Package.from_zip(subprocess.check_output(command)).model == make_package().model


def test_publish_deletes_only_owned_objects_unused_for_14_days(provider):
    first = provider.add_release()
    second = provider.add_release()
    provider.publish_ledger(days_ago=15)
    provider.add_release()
    assert provider.ledger.prune_release(first)
    provider.publish_ledger(days_ago=13)
    provider.bucket.put("notes.txt", b"user data")
    operations.publish_workspace(provider.workspace)
    for path in ("notes.txt", "metadata/1.root.json", "metadata/2.targets.json", second.object_path):
        assert provider.bucket.get_etag(path) is not None
    for path in ("metadata/1.targets.json", first.object_path):
        assert provider.bucket.get_etag(path) is None
    operations.withdraw_release(provider.workspace, NAME, 3)
    assert infer_release_number(provider.load_model()) == 2


@on_local_and_s3
def test_publish_renews_expired_root(provider, tmp_path):
    store = ClientStore.from_path(tmp_path / "alice")
    public_key = store.ensure_key()
    provider.add_release()
    provider.ledger.add_grants([GrantRequest("alice", public_key, [NAME])])
    provider.publish_ledger(days_ago=800)
    provider.publish_ledger(days_ago=400)
    updater.subscribe_to_provider(
        store, Invitation.create(provider.ledger.list_roots()[:1], provider.bucket.address, public_key)
    )
    with pytest.raises(VerificationError, match=r"root\.json is expired"):
        updater.pull_releases(store)
    operations.publish_workspace(provider.workspace)
    assert len(provider.ledger.list_roots()) == 3
    assert pull_and_get_release(store) == 1


def test_publish_with_offline_root_warns_until_expiry(provider, tmp_path, caplog):
    provider.publish_ledger(days_ago=320)
    (provider.workspace.keys_directory / "root.pem").rename(tmp_path / "root.pem")
    provider.publish_release()
    assert "trust root expires" in caplog.text
    with pytest.raises(HopliteError, match="keys renew --root-key"):
        provider.publish_ledger(days_ago=-50)


def test_publish_fails_with_missing_or_wrong_signing_key(provider, consumer_store):
    keys_directory = provider.workspace.keys_directory
    timestamp = read_object(provider.bucket, TIMESTAMP_PATH)
    (keys_directory / "targets.pem").unlink()
    with pytest.raises(HopliteError, match="targets key"):
        operations.publish_workspace(provider.workspace)
    shutil.copy(keys_directory / "snapshot.pem", keys_directory / "targets.pem")
    with pytest.raises(HopliteError, match="targets key"):
        operations.publish_workspace(provider.workspace)
    assert read_object(provider.bucket, TIMESTAMP_PATH) == timestamp
