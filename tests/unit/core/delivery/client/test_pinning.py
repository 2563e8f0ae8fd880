"""Pinning, unpinning and uninstalling."""

import shutil

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.state import InstallSummary
from hoplite_core.delivery.repository import operations
from hoplite_core.errors import HopliteError, UpdateWarning
from tests.support.delivery import NAME, on_local_and_s3, pull_and_get_release

pytestmark = pytest.mark.filterwarnings("error::hoplite_core.errors.UpdateWarning")


def test_pin_release_succeeds_offline_and_persists_until_unpin(provider, consumer_store):
    shutil.rmtree(provider.workspace.root / "bucket")
    assert updater.pin_release(consumer_store, NAME) == 1
    provider.publish_release()
    assert pull_and_get_release(consumer_store) == 1
    assert consumer_store.read_state().summarize_installation(NAME) == InstallSummary(NAME, 1, 2, "pinned")
    updater.unpin_release(consumer_store, NAME)
    assert pull_and_get_release(consumer_store) == 2


@on_local_and_s3
def test_pin_downloads_only_available_earlier_release(provider, tmp_path):
    releases = [provider.add_release() for _ in range(4)]
    provider.ledger.prune_release(releases[0])
    provider.ledger.withdraw_release(NAME, 3)
    store = provider.invite_consumer(tmp_path / "alice")
    for release, expected_message in ((1, "one of 4, 2"), (3, "withdrew release 3"), (5, "Release 5 .* one of 4, 2")):
        with pytest.raises(HopliteError, match=expected_message):
            updater.pin_release(store, NAME, release)
    updater.pin_release(store, NAME, 2)
    assert pull_and_get_release(store) == 2


def test_pin_survives_pruning_but_not_withdrawal(provider, consumer_store):
    updater.pin_release(consumer_store, NAME)
    provider.add_release()
    provider.ledger.prune_release(provider.ledger.list_releases(NAME)[0])
    operations.publish_workspace(provider.workspace)
    assert pull_and_get_release(consumer_store) == 1
    operations.withdraw_release(provider.workspace, NAME, 1)
    with pytest.warns(UpdateWarning, match="no longer pinned"):
        assert pull_and_get_release(consumer_store) == 2
    assert consumer_store.read_state().summarize_installation(NAME).status == "current"


def test_uninstall_deletes_packages_and_pin_but_preserves_licence(consumer_store):
    updater.pin_release(consumer_store, NAME)
    updater.uninstall_hoplite(consumer_store, NAME)
    assert list(consumer_store.packages_directory.iterdir()) == []
    assert consumer_store.read_state().summarize_installation(NAME).status == "not installed"
    assert pull_and_get_release(consumer_store) == 1
    assert consumer_store.read_state().pinned == []


def test_uninstall_rejects_missing_hoplite_unless_missing_ok(consumer_store):
    updater.uninstall_hoplite(consumer_store, "other")
    with pytest.raises(HopliteError, match="'other'"):
        updater.uninstall_hoplite(consumer_store, "other", missing_ok=False)
