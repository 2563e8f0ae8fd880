"""Subscribing and pulling, with tampered buckets, network failures and crashes."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from unittest.mock import patch

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.state import InstallSummary
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.metadata import TIMESTAMP_PATH
from hoplite_core.delivery.inference.model import Model
from hoplite_core.delivery.repository import licensing, operations
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.errors import BucketError, HopliteError, NotLicensedError, UpdateWarning, VerificationError
from hoplite_core.storage.base import BucketAddress
from hoplite_core.storage.local import LocalBucket
from tests.support.delivery import (
    BAD_SIGNATURE_MESSAGE,
    NAME,
    Provider,
    flip_bit,
    infer_release_number,
    make_package,
    on_local_and_s3,
    pull_and_get_release,
    read_object,
    reserve_refusing_endpoint,
    serve_http,
    snapshot_directory,
)

pytestmark = pytest.mark.filterwarnings("error::hoplite_core.errors.UpdateWarning")

# Arguments: the store's directory, and the number of the rename before which the process is killed, or 0.
PULL_SCRIPT = """
import itertools, os, signal, sys
import hoplite

rename_numbers = itertools.count(1)

def kill_before_rename(event, arguments):
    if event == "os.rename" and next(rename_numbers) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_rename)
print(len(hoplite.pull(home=sys.argv[1])))
"""


def load_release_number(store, name=NAME, **load_options):
    return infer_release_number(store.load_model(name, **load_options))


def load_release_number_with_warning(store, match, **load_options):
    with pytest.warns(UpdateWarning, match=match):
        return load_release_number(store, **load_options)


def set_bucket_address(store, url, endpoint_url=None):
    invitation = Invitation.read(store.invitation_file)
    address = BucketAddress(url=url, endpoint_url=endpoint_url)
    updater.subscribe_to_provider(store, invitation.model_copy(update={"bucket": address}))


def pull_in_subprocess(store, fatal_rename_number=0):
    command = [sys.executable, "-c", PULL_SCRIPT, store.directory, str(fatal_rename_number)]
    return subprocess.run(command, capture_output=True, check=False)


def make_failing_replace(success_count):
    """Return a stub of `os.replace` that raises a disk-full error after `success_count` calls."""
    real_replace = os.replace
    call_indices = itertools.count()

    def replace_file_or_fail(source, destination):
        if next(call_indices) >= success_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_replace(source, destination)

    return replace_file_or_fail


def replay_timestamp_to_new_consumer(provider, directory, age_days):
    """Return the store of a consumer who has never pulled, while the bucket serves a superseded timestamp."""
    provider.add_release()
    store = provider.invite_consumer(directory)
    provider.publish_ledger(days_ago=age_days)
    old_timestamp = read_object(provider.bucket, TIMESTAMP_PATH)
    provider.add_release()
    provider.publish_ledger(days_ago=age_days)
    provider.bucket.put(TIMESTAMP_PATH, old_timestamp)
    return store


@on_local_and_s3
def test_pull_installs_new_release_and_retains_previous(provider, consumer_store):
    assert load_release_number(consumer_store) == 1
    assert updater.pull_releases(consumer_store) == []
    for number in (2, 3):
        provider.publish_release()
        updater.refresh_licence(consumer_store)
        assert consumer_store.read_state().summarize_installation(NAME) == InstallSummary(
            NAME, number - 1, number, "outdated"
        )
        assert updater.pull_releases(consumer_store) == [NAME]
        assert load_release_number(consumer_store) == number
    expected_names = {f"{release.sha256}.age" for release in provider.ledger.list_releases(NAME)[1:]}
    assert {path.name for path in consumer_store.packages_directory.iterdir()} == expected_names


@on_local_and_s3
def test_pull_rejects_altered_package_and_recovers(provider, consumer_store):
    path = provider.publish_release().object_path
    bucket = provider.bucket
    original = read_object(bucket, path)
    installed_files = snapshot_directory(consumer_store.packages_directory)
    for altered in (flip_bit(original), original[:-1], original + b"\0", b"<html>Sign in to continue</html>", b""):
        bucket.put(path, altered)
        with pytest.raises(VerificationError, match=BAD_SIGNATURE_MESSAGE):
            updater.pull_releases(consumer_store)
        assert snapshot_directory(consumer_store.packages_directory) == installed_files
        assert load_release_number_with_warning(consumer_store, "Release 2") == 1
    bucket.put(path, original)
    assert pull_and_get_release(consumer_store) == 2


@pytest.mark.parametrize("pattern", ["metadata/timestamp.json", "*/2.snapshot.json", "*/2.targets.json", "*/lic*/*"])
def test_pull_rejects_flipped_bit_in_metadata_or_licence(provider, consumer_store, pattern):
    position_count = 20
    provider.publish_release()
    originals = {path: path.read_bytes() for path in (provider.workspace.root / "bucket").glob(pattern)}
    for position in range(position_count):
        for path, content in originals.items():
            path.write_bytes(flip_bit(content, len(content) * position // position_count))
        with pytest.raises(VerificationError):
            updater.pull_releases(consumer_store)
    assert load_release_number(consumer_store) == 1


@on_local_and_s3
def test_pull_rejects_rollback_after_resubscribing(provider, consumer_store):
    old_timestamp = read_object(provider.bucket, TIMESTAMP_PATH)
    provider.publish_release()
    updater.pull_releases(consumer_store)
    provider.bucket.put(TIMESTAMP_PATH, old_timestamp)
    updater.subscribe_to_provider(consumer_store, Invitation.read(consumer_store.invitation_file))
    with pytest.raises(VerificationError, match="older"):
        updater.pull_releases(consumer_store)
    assert load_release_number(consumer_store) == 2


@on_local_and_s3
def test_pull_rejects_metadata_from_two_versions(provider, consumer_store):
    provider.publish_release()
    provider.bucket.put("metadata/2.targets.json", read_object(provider.bucket, "metadata/1.targets.json"))
    with pytest.raises(VerificationError, match=BAD_SIGNATURE_MESSAGE):
        updater.pull_releases(consumer_store)


@on_local_and_s3
def test_pull_rejects_untrusted_signer(provider, consumer_store, tmp_path):
    other_provider = Provider.create(tmp_path / "other")
    other_provider.publish_release()
    other_provider.publish_release()
    other_provider.invite_consumer(tmp_path / "bob")
    for path, content in other_provider.read_objects().items():
        provider.bucket.put(str(path), content)
    with pytest.raises(VerificationError, match=BAD_SIGNATURE_MESSAGE):
        updater.pull_releases(consumer_store)
    assert load_release_number(consumer_store) == 1


@on_local_and_s3
def test_pull_of_frozen_bucket_is_stale_after_2_days_and_fails_after_7(provider, consumer_store):
    for age_days, expected_status in ((1.9, "current"), (2.1, "stale")):
        provider.publish_ledger(days_ago=age_days)
        updater.pull_releases(consumer_store)
        assert consumer_store.read_state().summarize_installation(NAME).status == expected_status
    provider.publish_ledger(days_ago=7.1)
    with pytest.raises(VerificationError, match="expired"):
        updater.pull_releases(consumer_store)
    assert load_release_number_with_warning(consumer_store, "stale") == 1


@on_local_and_s3
def test_first_pull_accepts_unexpired_replay_as_stale(provider, tmp_path):
    store = replay_timestamp_to_new_consumer(provider, tmp_path / "alice", age_days=6.9)
    assert updater.pull_releases(store) == [NAME]
    assert store.read_state().summarize_installation(NAME).status == "stale"


@on_local_and_s3
def test_first_pull_rejects_expired_replay(provider, tmp_path):
    store = replay_timestamp_to_new_consumer(provider, tmp_path / "alice", age_days=7.1)
    with pytest.raises(VerificationError, match="expired"):
        updater.pull_releases(store)
    assert store.read_state().installed == {}


@on_local_and_s3
def test_pull_fails_after_licence_expires(provider, tmp_path):
    provider.add_release()
    store = provider.invite_consumer(tmp_path / "alice", expires=datetime.now(UTC) + timedelta(days=1))
    assert updater.pull_releases(store) == [NAME]
    provider.add_release()
    provider.publish_ledger(days_ago=-1.1)
    with pytest.raises(NotLicensedError, match="ended"):
        updater.pull_releases(store)
    assert load_release_number_with_warning(store, "ended") == 1


@on_local_and_s3
def test_pull_without_licence_names_public_key(provider, consumer_store, tmp_path):
    unlicensed_store = ClientStore.from_path(tmp_path / "unlicensed")
    public_key = unlicensed_store.ensure_key()
    updater.subscribe_to_provider(unlicensed_store, Invitation.read(consumer_store.invitation_file))
    with pytest.raises(NotLicensedError, match=public_key):
        updater.pull_releases(unlicensed_store)
    with pytest.raises(HopliteError, match="not installed"):
        unlicensed_store.load_model(NAME)


def test_pull_rejects_hoplite_outside_licence(provider, consumer_store):
    provider.publish_release("other")
    with pytest.raises(NotLicensedError, match="'other'"):
        updater.pull_releases(consumer_store, ["other"])
    assert list(consumer_store.read_state().licence.hoplites) == [NAME]


@on_local_and_s3
def test_revoked_consumer_retains_model_and_receives_only_withdrawals(provider, consumer_store):
    licensing.revoke_licence(provider.workspace, "alice")
    provider.publish_release()
    with pytest.raises(NotLicensedError, match="ended"):
        updater.pull_releases(consumer_store)
    assert consumer_store.read_state().get_entitlement(NAME).current is None
    assert load_release_number_with_warning(consumer_store, "ended") == 1
    operations.withdraw_release(provider.workspace, NAME, 1)
    updater.refresh_licence(consumer_store)
    with pytest.raises(HopliteError, match="withdrew release 1"):
        consumer_store.load_model(NAME)


@on_local_and_s3
def test_load_model_falls_back_after_withdrawal_until_no_release_remains(provider, consumer_store):
    provider.publish_release()
    updater.pull_releases(consumer_store)
    operations.withdraw_release(provider.workspace, NAME, 2)
    updater.refresh_licence(consumer_store)
    assert consumer_store.read_state().summarize_installation(NAME) == InstallSummary(NAME, 2, 1, "withdrawn")
    assert load_release_number_with_warning(consumer_store, "withdrew release 2") == 1
    updater.pull_releases(consumer_store)
    assert consumer_store.read_state().summarize_installation(NAME) == InstallSummary(NAME, 1, 1, "current")

    operations.withdraw_release(provider.workspace, NAME, 1)
    assert updater.pull_releases(consumer_store) == []
    with pytest.raises(HopliteError, match="withdrew release 1"):
        consumer_store.load_model(NAME)
    assert load_release_number_with_warning(consumer_store, "withdrew release 1", allow_withdrawn=True) == 1


@on_local_and_s3
def test_pull_rejects_failed_canary_and_installs_other_hoplites(provider, consumer_store):
    provider.add_release("zebra")
    provider.invite_consumer(consumer_store.directory, ["zebra"])
    package = make_package(2)
    with patch.object(Model, "check_canary"):  # as if it passed on the provider's machine
        provider.ledger.add_release(replace(package, canary_logits=package.canary_logits + 0.1), ReleaseRecord())
    provider.publish_ledger()
    with pytest.raises(VerificationError, match="canary of release 2"):
        updater.pull_releases(consumer_store)
    assert load_release_number_with_warning(consumer_store, "Release 2") == 1
    assert load_release_number(consumer_store, "zebra") == 1


@on_local_and_s3
def test_pull_rejects_newer_package_format(provider, consumer_store):
    provider.add_release_with_manifest(format=99)
    provider.publish_ledger()
    with pytest.raises(VerificationError, match=r"format 99.*Upgrade Hoplite"):
        updater.pull_releases(consumer_store)
    assert load_release_number_with_warning(consumer_store, "Release 2") == 1


def test_pull_retains_previous_release_if_disk_fills_at_any_write(provider, consumer_store, tmp_path):
    provider.publish_release()
    for write_count in itertools.count():
        store = ClientStore.from_path(shutil.copytree(consumer_store.directory, tmp_path / f"copy{write_count}"))
        with patch.object(os, "replace", make_failing_replace(write_count)):
            try:
                updater.pull_releases(store)
                break
            except HopliteError as error:
                message = str(error)
        assert "No space left" in message
        with warnings.catch_warnings(action="ignore", category=UpdateWarning):
            assert load_release_number(store) == 1
        assert updater.pull_releases(store) == [NAME]
    assert write_count >= 6  # three metadata files, the licence, the package and the state


def test_pull_retains_previous_release_if_killed_at_any_rename(provider, consumer_store, tmp_path):
    provider.publish_release()
    for rename_number in itertools.count(1):
        directory = shutil.copytree(consumer_store.directory, tmp_path / f"copy{rename_number}", symlinks=True)
        store = ClientStore.from_path(directory)
        returncode = pull_in_subprocess(store, rename_number).returncode
        if returncode == 0:
            break
        assert returncode == -signal.SIGKILL
        with warnings.catch_warnings(action="ignore", category=UpdateWarning):
            assert load_release_number(store) == 1
        assert updater.pull_releases(store) == [NAME]
        assert len(list(store.packages_directory.iterdir())) == 2
    assert rename_number > 6


@on_local_and_s3
def test_concurrent_pulls_install_once(provider, consumer_store):
    provider.publish_release()
    with ThreadPoolExecutor(4) as pool:
        changed_counts = sorted(int(result.stdout) for result in pool.map(pull_in_subprocess, [consumer_store] * 4))
    assert changed_counts == [0, 0, 0, 1]
    assert load_release_number(consumer_store) == 2


def test_pull_restores_corrupt_installed_package(consumer_store):
    (package_file,) = consumer_store.packages_directory.iterdir()
    package_file.write_bytes(flip_bit(package_file.read_bytes()))
    with pytest.raises(VerificationError, match="damaged"):
        consumer_store.load_model(NAME)
    assert updater.pull_releases(consumer_store) == [NAME]
    assert load_release_number(consumer_store) == 1


def test_pull_without_update_reads_only_next_root_and_timestamp(consumer_store):
    with patch.object(LocalBucket, "iter_chunks", autospec=True, side_effect=LocalBucket.iter_chunks) as iter_chunks:
        updater.pull_releases(consumer_store)
    assert [call.args[1] for call in iter_chunks.call_args_list] == ["metadata/2.root.json", TIMESTAMP_PATH]


def test_stored_files_have_no_plaintext_model_or_readable_key(provider, consumer_store):
    snapshot = snapshot_directory(consumer_store.directory) | snapshot_directory(provider.workspace.root)
    contents = {path: content for path, content in snapshot.items() if content}
    assert not [path for path, content in contents.items() if make_package().model in content]
    key_files = [
        path for path, content in contents.items() if b"AGE-SECRET-KEY" in content or b"PRIVATE KEY" in content
    ]
    assert {path.name for path in key_files} >= {"key.txt", "state.json", "ledger.sqlite", "root.pem"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in key_files} == {0o600}
    assert "AGE-SECRET-KEY" not in repr(consumer_store.read_state())
    assert "AGE-SECRET-KEY" not in repr(provider.ledger.list_releases(NAME))


def test_pull_reads_http_mirror(provider, tmp_path):
    provider.add_release()
    with serve_http(partial(SimpleHTTPRequestHandler, directory=provider.workspace.root)) as url:
        store = provider.invite_consumer(tmp_path / "alice", bucket_url=f"{url}/bucket/")
        assert json.loads(store.invitation_file.read_text())["bucket"]["url"].startswith(url)
        assert updater.pull_releases(store) == [NAME]
    assert load_release_number(store) == 1


@pytest.mark.parametrize(
    ("status", "expected_message"), [(403, "HTTP 403.*access"), (404, "has no metadata"), (503, "HTTP 503")]
)
def test_pull_reports_http_error_as_bucket_error(consumer_store, status, expected_message):
    class FailingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with serve_http(FailingHandler) as url:
        set_bucket_address(consumer_store, url)
        with pytest.raises(BucketError, match=expected_message):
            updater.pull_releases(consumer_store)


def test_pull_retries_rate_limited_request(provider, consumer_store):
    requested_paths = set()

    class RateLimitingHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path in requested_paths:
                super().do_GET()
            else:
                requested_paths.add(self.path)
                self.send_error(429)

    provider.publish_release()
    with serve_http(partial(RateLimitingHandler, directory=provider.workspace.root / "bucket")) as url:
        set_bucket_address(consumer_store, url)
        assert updater.pull_releases(consumer_store) == [NAME]


@pytest.mark.parametrize("is_s3", [False, True])
def test_load_model_works_while_bucket_is_unreachable(consumer_store, is_s3):
    with reserve_refusing_endpoint() as endpoint:
        if is_s3:
            set_bucket_address(consumer_store, "s3://models", endpoint)
        else:
            set_bucket_address(consumer_store, endpoint)
        with pytest.raises(BucketError, match="Cannot reach"):
            updater.pull_releases(consumer_store)
        assert load_release_number(consumer_store) == 1


def test_subscribe_changes_provider_only_with_replace(consumer_store, tmp_path):
    other_provider = Provider.create(tmp_path / "other")
    other_provider.add_release("other")
    other_provider.grant("alice", consumer_store.ensure_key(), ["other"], tmp_path / "other.json")
    invitation = Invitation.read(tmp_path / "other.json")
    with pytest.raises(HopliteError, match="--replace"):
        updater.subscribe_to_provider(consumer_store, invitation)
    assert load_release_number(consumer_store) == 1
    updater.subscribe_to_provider(consumer_store, invitation, replace=True)
    assert updater.pull_releases(consumer_store) == ["other"]
    assert consumer_store.read_state().list_names() == ["other"]


def test_pull_preserves_withdrawal_missing_from_restored_ledger(provider, consumer_store):
    provider.publish_release()
    updater.pull_releases(consumer_store)
    ledger_backup = provider.workspace.ledger_file.read_bytes()
    operations.withdraw_release(provider.workspace, NAME, 2)
    updater.pull_releases(consumer_store)
    provider.workspace.ledger_file.write_bytes(ledger_backup)
    provider.bucket.delete(TIMESTAMP_PATH)  # otherwise the stale ledger would be refused
    operations.publish_workspace(provider.workspace)
    assert updater.pull_releases(consumer_store) == []
    assert load_release_number(consumer_store) == 1
    provider.publish_release()
    assert updater.pull_releases(consumer_store) == [NAME]


def test_withdrawal_survives_removal_and_reuse_of_name(provider, consumer_store):
    updater.pin_release(consumer_store, NAME)
    operations.withdraw_release(provider.workspace, NAME, 1)
    provider.ledger.erase_hoplite(NAME)
    operations.publish_workspace(provider.workspace)
    updater.refresh_catalogue(consumer_store)
    with pytest.raises(HopliteError, match="withdrew release 1"):
        consumer_store.load_model(NAME)
    new_classes = ["cat", "dog", "bird"]
    provider.add_release(classes=new_classes)
    provider.invite_consumer(consumer_store.directory)
    with pytest.warns(UpdateWarning, match="no longer pinned"):
        updater.pull_releases(consumer_store)
    assert consumer_store.load_model(NAME).manifest.classes == new_classes


def test_subscribe_and_pull_preserve_user_files_in_store(consumer_store, tmp_path):
    user_files = [
        consumer_store.packages_directory / "notes.age",
        consumer_store.metadata_directory / "images.json",
        consumer_store.directory / ".thesis.draft",
    ]
    for path in user_files:
        path.write_text("user data")
    updater.refresh_catalogue(consumer_store)
    other_provider = Provider.create(tmp_path / "other")
    other_provider.add_release()
    other_provider.grant("alice", consumer_store.ensure_key(), [NAME], tmp_path / "other.json")
    updater.subscribe_to_provider(consumer_store, Invitation.read(tmp_path / "other.json"), replace=True)
    assert list(consumer_store.packages_directory.iterdir()) == [user_files[0]]
    assert list(consumer_store.metadata_directory.iterdir()) == [user_files[1]]
    assert updater.pull_releases(consumer_store) == [NAME]
    assert {path.read_text() for path in user_files} == {"user data"}
