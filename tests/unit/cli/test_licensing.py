"""The commands `grant`, `grant-all`, `revoke`, `licences` and `withdraw`."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import GrantRequest
from tests.support.delivery import (
    NAME,
    Provider,
    pull_and_get_release,
    reserve_refusing_endpoint,
    run_cli,
    snapshot_directory,
)
from tests.support.seaweed import isolate_from_aws

LOW_ORDER_KEY = "age1qqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqq5cu47z"


@pytest.fixture
def provider(tmp_path, monkeypatch):
    """A provider with one published release. Commands use its workspace by default."""
    isolate_from_aws(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOPLITE_WORKSPACE", "acme")
    provider = Provider.create(tmp_path / "acme")
    provider.publish_release()
    return provider


@pytest.fixture
def consumer_store(provider, tmp_path):
    """The store of the consumer "alice", who has subscribed and has not pulled."""
    store = ClientStore.from_path(tmp_path / "alice")
    assert run_cli("grant", "alice", store.ensure_key(), NAME, "--out", "alice.json").status == 0
    updater.subscribe_to_provider(store, Invitation.read(tmp_path / "alice.json"))
    return store


def generate_public_key():
    return encryption.derive_public_key(encryption.generate_secret_key())


def fetch_statuses(store):
    updater.refresh_licence(store)
    state = store.read_state()
    return {name: state.summarize_installation(name).status for name in state.list_names()}


def run_grant_all(*csv_lines):
    Path("grants.csv").write_text("\n".join(csv_lines))
    return run_cli("grant-all", "grants.csv", "--out", "invitations")


def list_expiry_dates(provider):
    return [str(grant.expires.date()) for grant in provider.ledger.list_grants()]


def test_grant_accepts_hoplite_before_first_release(provider, consumer_store):
    with provider.workspace.settings_file.open("a") as settings:
        settings.write('[hoplites.later]\nsources = ["images"]\nthreats = [{eps = "8/255"}]\n')
    run_cli("grant", "alice", consumer_store.ensure_key().upper(), "later", "--out", "alice.json")
    assert updater.pull_releases(consumer_store) == [NAME]
    assert fetch_statuses(consumer_store) == {"later": "not released", NAME: "current"}
    provider.publish_release("later")
    assert updater.pull_releases(consumer_store) == ["later"]


def test_grant_with_invalid_argument_changes_nothing(consumer_store, tmp_path):
    before = snapshot_directory(tmp_path)
    public_key = generate_public_key()
    secret_key = encryption.generate_secret_key()
    for arguments, exit_status, expected_message in [
        (["bob", public_key[:-1], NAME], 2, "not an age public key"),
        (["bob", secret_key, NAME], 2, "not an age public key"),
        (["bob\x1b", public_key, NAME], 2, "printable"),
        (["bob", public_key, NAME, "typo"], 1, f"'typo'. It has: {NAME}"),
        (["bob", public_key, NAME, "--out", "alice.json/bob.json"], 1, "Not a directory"),
        (["bob", public_key, NAME, "--bucket-url", "ftp://mirror"], 2, "'ftp://mirror'"),
        (["alice", public_key, NAME], 1, "'alice' already holds a licence under another key"),
        (
            ["bob", consumer_store.ensure_key(), NAME],
            1,
            "'alice' already holds a licence under the key given for 'bob'",
        ),
    ]:
        message = run_cli("grant", "--out", "bob.json", *arguments).get_error(exit_status)
        assert expected_message in message
        assert secret_key not in message
        assert snapshot_directory(tmp_path) == before


def test_grant_with_unreachable_bucket_changes_nothing(provider, tmp_path):
    with reserve_refusing_endpoint() as endpoint:
        provider.configure_bucket("s3://models", endpoint)
        before = snapshot_directory(tmp_path)
        assert "Cannot reach" in run_cli("grant", "bob", generate_public_key(), NAME, "--out", "bob.json").get_error()
    assert snapshot_directory(tmp_path) == before


def test_grant_rejects_low_order_key(provider):
    assert LOW_ORDER_KEY in run_cli("grant", "mallory", LOW_ORDER_KEY, NAME, "--out", "mallory.json").get_error(2)
    assert provider.ledger.list_grants() == []


@pytest.mark.parametrize(
    ("text", "expected"), [("4/4/2999", "2999-04-04"), ("2 Sept 2999", "2999-09-02"), ("2999.3.4", "2999-03-04")]
)
def test_grant_accepts_unambiguous_date(provider, text, expected):
    assert run_cli("grant", "bob", generate_public_key(), NAME, "--until", text, "--out", "bob.json").status == 0
    assert list_expiry_dates(provider) == [expected]


@pytest.mark.parametrize("text", ["03.04.2999", "31/03/99", "2999-02-30", "March 2999", ""])
def test_grant_rejects_ambiguous_or_invalid_date(provider, text):
    result = run_cli("grant", "bob", generate_public_key(), NAME, "--until", text, "--out", "bob.json")
    assert repr(text) in result.get_error(2)
    assert provider.ledger.list_grants() == []


def test_grant_accepts_new_key_after_revocation(consumer_store):
    run_cli("revoke", "alice")
    assert run_cli("grant", "alice", generate_public_key(), NAME, "--out", "new.json").status == 0
    assert fetch_statuses(consumer_store) == {NAME: "unlicensed"}


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_grant_all_writes_one_invitation_per_consumer(provider, tmp_path, separator, encoding):
    provider.publish_release("other")
    store = ClientStore.from_path(tmp_path / "home")
    rows = [
        ["Consumer", "Public key", "Hoplites", "Until"],
        ["../Müller AG", store.ensure_key(), NAME, ""],
        ["bob", generate_public_key(), f"{NAME} other", "2999-03-31"],
        ["../Müller AG", store.ensure_key(), "other", ""],
    ]
    (tmp_path / "grants.csv").write_text("\r\n".join(map(separator.join, rows)), encoding)
    invitations = run_cli("grant-all", "grants.csv", "--out", "out", "--json").json["invitations"]
    assert sorted(tmp_path / path for path in invitations.values()) == sorted((tmp_path / "out").iterdir())
    updater.subscribe_to_provider(store, Invitation.read(tmp_path / invitations["../Müller AG"]))
    assert updater.pull_releases(store) == ["other", NAME]
    licences = run_cli("licences", "bob", "--json").json["licences"]
    assert [(licence["name"], licence["state"], licence["until"]) for licence in licences] == [
        ("other", "valid", "2999-03-31"),
        (NAME, "valid", "2999-03-31"),
    ]


@pytest.mark.parametrize(
    ("last_column", "row", "expected_message"),
    [
        ("untill", f"carol,KEY,{NAME},", "column 'untill'"),
        ("until", f"carol,KEY,{NAME},03/04/2999", "line 3: The date '03/04/2999' is ambiguous"),
        ("until", f"carol,KEY,{NAME},2001-01-01", "until=2001-01-01"),
        ("until", "carol,KEY,typo,", "'typo'"),
        ("until", f"bob,KEY,{NAME},", "'bob' already holds a licence under another key"),
    ],
)
def test_grant_all_with_invalid_row_grants_nothing(provider, tmp_path, last_column, row, expected_message):
    result = run_grant_all(
        f"consumer,public_key,hoplites,{last_column}",
        f"bob,{generate_public_key()},{NAME},",
        row.replace("KEY", generate_public_key()),
    )
    assert expected_message in result.get_error()
    assert provider.ledger.list_grants() == []
    assert not (tmp_path / "invitations").exists()


@pytest.mark.parametrize(
    "text", ["2999/03/31", "31 Mar 2999", "31.03.2999", "3/31/2999 12:00:00 AM", "March 31st, 2999", "31-MAR-2999"]
)
def test_grant_all_accepts_unambiguous_date(provider, text):
    assert (
        run_grant_all("consumer,public_key,hoplites,until", f'bob,{generate_public_key()},{NAME},"{text}"').status == 0
    )
    assert list_expiry_dates(provider) == ["2999-03-31"]


@pytest.mark.parametrize("time_suffix", ["", " 00:00:00", "T24:00"])
def test_grant_all_ignores_time_of_day(provider, time_suffix):
    row = f"bob,{generate_public_key()},{NAME},2999-03-31{time_suffix}"
    assert run_grant_all("consumer,public_key,hoplites,until", row).status == 0
    assert [licence["until"] for licence in run_cli("licences", "bob", "--json").json["licences"]] == ["2999-03-31"]


def test_revoke_ends_named_or_all_grants_until_granted_again(provider, consumer_store):
    provider.publish_release("other")
    run_cli("grant", "alice", consumer_store.ensure_key(), "other", "--out", "alice.json")
    assert run_cli("revoke", "alice", "other", "--json").json["revoked"] == ["other"]
    assert updater.pull_releases(consumer_store) == [NAME]
    run_cli("revoke", "alice")
    assert fetch_statuses(consumer_store) == {"other": "unlicensed", NAME: "unlicensed"}
    run_cli("grant", "alice", consumer_store.ensure_key(), NAME, "--out", "alice.json")
    assert fetch_statuses(consumer_store) == {"other": "unlicensed", NAME: "current"}


def test_revoke_and_withdraw_with_unknown_name_change_nothing(consumer_store, tmp_path):
    before = snapshot_directory(tmp_path)
    assert "'bob'" in run_cli("revoke", "bob").get_error()
    assert "'typo'" in run_cli("revoke", "alice", NAME, "typo").get_error()
    assert "newest is 1" in run_cli("withdraw", NAME, "2").get_error()
    assert "no workspace" in run_cli("withdraw", NAME, "1", "--workspace", "absent").get_error()
    assert snapshot_directory(tmp_path) == before


def test_withdraw_is_recorded_if_publishing_fails(provider, consumer_store):
    provider.publish_release()
    updater.pull_releases(consumer_store)
    provider.configure_bucket("hoplite.toml/bucket")
    assert "is recorded, but publishing it failed" in run_cli("withdraw", NAME, "2").get_error()
    assert provider.ledger.get_champion(NAME).number == 1
    provider.configure_bucket("bucket")
    assert run_cli("withdraw", NAME, "2", "--json").json == {"name": NAME, "withdrawn": 2, "latest": 1}
    assert fetch_statuses(consumer_store) == {NAME: "withdrawn"}


@pytest.mark.parametrize(
    ("response", "options", "is_withdrawn"), [("n", [], False), ("y", [], True), ("n", ["--yes"], True)]
)
def test_withdraw_prompts_on_terminal(provider, response, options, is_withdrawn):
    controller_fd, terminal_fd = pty.openpty()
    os.write(controller_fd, f"{response}\n".encode())
    command = [sys.executable, "-m", "hoplite", "withdraw", NAME, "1", *options]
    result = subprocess.run(
        command, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd, timeout=120, check=False
    )
    os.close(controller_fd)
    os.close(terminal_fd)
    assert result.returncode == (0 if is_withdrawn else 1)
    assert provider.ledger.list_releases(NAME)[0].withdrawn == is_withdrawn


def test_publish_skips_recorded_low_order_key(provider, consumer_store):
    provider.ledger.add_grants([GrantRequest("mallory", LOW_ORDER_KEY, [NAME])])
    provider.add_release()
    result = run_cli("publish")
    assert result.status == 0
    assert "mallory" in result.err
    assert pull_and_get_release(consumer_store) == 2
    assert run_cli("revoke", "mallory").status == 0
    assert operations.list_delivery_problems(provider.workspace) == []
