"""Queueing, sending and retrying notifications, and validating their addresses."""

import email
import email.policy
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from aiosmtpd.controller import Controller

from hoplite_core.delivery.repository import licensing, operations
from hoplite_core.delivery.repository.notifications import MAIL_URL_VARIABLE, check_addresses, send_notifications
from hoplite_core.delivery.repository.outbox import Outbox
from hoplite_core.errors import UsageError
from tests.support.delivery import NAME
from tests.support.webhook import serve_webhook


@pytest.fixture
def webhook(provider, tmp_path):
    """The webhook of the consumer "alice", who was licensed after release 1."""
    provider.add_release()
    with serve_webhook() as webhook:
        provider.invite_consumer(tmp_path / "alice", addresses=[webhook.url])
        yield webhook


def list_titles(webhook):
    """Return the title of each message that `webhook` received, without the text common to all titles."""
    titles = [message.splitlines()[0] for message in webhook.messages]
    return [title.removeprefix("Hoplite: ").replace(f" of {NAME}", "") for title in titles]


def test_send_notifications_delivers_release_once_after_publishing(provider, webhook):
    provider.add_release()
    provider.add_release("unlicensed")
    assert send_notifications(provider.workspace).delivered_count == 0
    operations.publish_workspace(provider.workspace)
    with ThreadPoolExecutor(3) as pool:
        assert sum(result.delivered_count for result in pool.map(send_notifications, [provider.workspace] * 3)) == 1
    operations.publish_workspace(provider.workspace)
    send_notifications(provider.workspace)
    (message,) = webhook.messages
    assert message.splitlines() == [
        f"Hoplite: release 2 of {NAME} is out",
        "Better than 1 others.",
        "On 1,000 test images, clean accuracy is 87.5% and robust accuracy is 62.5% under Linf 8/255.",
        f"Install it with: hoplite pull {NAME}",
    ]


def test_send_notifications_after_revocation_covers_only_earlier_releases(provider, webhook):
    licensing.revoke_licence(provider.workspace, "alice")
    provider.publish_release()
    for number in (2, 1, 1):
        operations.withdraw_release(provider.workspace, NAME, number)
        send_notifications(provider.workspace)
    assert list_titles(webhook) == ["release 1 is withdrawn"]


def test_send_notifications_retries_in_order_without_blocking_others(provider, webhook, tmp_path):
    with serve_webhook() as other_webhook:
        provider.invite_consumer(tmp_path / "bob", addresses=[other_webhook.url])
        provider.publish_release()
        webhook.remaining_failures = 10**6
        result = provider.run_cli("withdraw", NAME, 1)
        assert result.status == 0
        assert "Notifications to alice are not" in result.err
        assert "s3cret" not in result.err
        webhook.remaining_failures = 0
        assert send_notifications(provider.workspace, only_due=True).delivered_count == 0
        assert send_notifications(provider.workspace).pending == []
    assert list_titles(webhook) == list_titles(other_webhook) == ["release 2 is out", "release 1 is withdrawn"]


def test_mark_failed_backs_off_exponentially_and_drops_after_14_days(provider, webhook):
    provider.publish_release()
    outbox = Outbox(provider.ledger.path)
    now = datetime.now(UTC)
    backoffs_minutes = []
    for _ in range(11):
        outbox.mark_notification_failed(*outbox.list_pending_notifications(), now)
        backoffs_minutes.append(round((outbox.list_pending_notifications()[0].due - now.timestamp()) / 60))
    assert backoffs_minutes == [1, 2, 4, 8, 16, 32, 64, 128, 256, 360, 360]
    outbox.mark_notification_failed(*outbox.list_pending_notifications(), now + timedelta(days=14.1))
    assert outbox.list_pending_notifications() == []


def test_notify_moves_pending_notifications_to_new_address(provider, webhook):
    provider.publish_release()
    with serve_webhook() as new_webhook:
        assert provider.run_cli("notify", "alice", new_webhook.url).status == 0
    assert list_titles(webhook) == []
    assert list_titles(new_webhook) == ["release 2 is out"]
    provider.run_cli("notify", "alice", "--off")
    provider.publish_release()
    assert Outbox(provider.ledger.path).list_pending_notifications() == []


def test_send_notifications_emails_each_recipient_separately(provider, tmp_path, monkeypatch):
    envelopes = []

    class RecordingHandler:
        async def handle_DATA(self, server, session, envelope):  # noqa: N802
            envelopes.append(envelope)
            return "250 OK"

    provider.add_release()
    with pytest.raises(UsageError, match=MAIL_URL_VARIABLE):
        provider.invite_consumer(tmp_path / "alice", addresses=["ml+models@example.com"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    monkeypatch.setenv(MAIL_URL_VARIABLE, f"mailto://127.0.0.1:{port}?from=models@example.com")
    provider.invite_consumer(tmp_path / "alice", addresses=["ml+models@example.com"])
    provider.invite_consumer(tmp_path / "bob", addresses=["bob@example.org"])
    provider.publish_release()
    smtp_server = Controller(RecordingHandler(), "127.0.0.1", port)
    smtp_server.start()
    try:
        assert send_notifications(provider.workspace).delivered_count == 2
    finally:
        smtp_server.stop()
    assert sorted(envelope.rcpt_tos for envelope in envelopes) == [["bob@example.org"], ["ml+models@example.com"]]
    for envelope in envelopes:
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        assert "Better than 1 others." in message.get_body(("plain",)).get_content()


@pytest.mark.parametrize("address", ["pigeon://s3cret", "s3cret@b..com", "s3cretö@example.de"])
def test_grant_rejects_invalid_address_without_leaking_address(provider, tmp_path, monkeypatch, address):
    monkeypatch.setenv(MAIL_URL_VARIABLE, "mailto://127.0.0.1?from=models@example.com")
    provider.add_release()
    with pytest.raises(UsageError, match="Address 1 of 'alice' is not") as error:
        provider.invite_consumer(tmp_path / "alice", addresses=[address])
    assert "s3cret" not in str(error.value)
    assert provider.ledger.list_grants() == []


@pytest.mark.parametrize(
    ("address", "expected_message"),
    [
        ("syslog://", "syslog://"),
        ("SYSLOG://user", "syslog://"),
        ("dbus://", "dbus://"),
        ("discord://1/s3cret?template=FILE", "'template'"),
        ("discord://1/s3cret?avatar=no;%54emplate=FILE", "'template'"),
        ("https://discord.com/api/webhooks/1/s3cret?template=FILE", "'template'"),
        ("fcm://project/s3cret?keyfile=FILE", "'keyfile'"),
        ("mailto://user:s3cret@example.com?pgp=sign&pgpprv=FILE", "'pgpprv'"),
    ],
)
def test_check_addresses_rejects_local_resource(tmp_path, address, expected_message):
    (tmp_path / "file.json").write_text("{}")
    with pytest.raises(UsageError, match=expected_message) as error:
        check_addresses("alice", [address.replace("FILE", str(tmp_path / "file.json"))], mail_server=None)
    assert "s3cret" not in str(error.value)


def test_check_addresses_accepts_remote_services():
    addresses = [
        "slack://T1/B2/C3",
        "jsons://hooks.example.com/hoplite",
        "sendgrid://key:models@example.com?template=d-123",
        "alice@example.com",
    ]
    check_addresses("alice", addresses, "mailtos://user:password@smtp.example.com?from=models@example.com")


def test_send_notifications_skips_stored_address_with_file_option(provider, webhook, tmp_path):
    Outbox(provider.workspace.ledger_file).set_addresses("alice", [f"{webhook.url}?keyfile={tmp_path}/key.json"])
    provider.publish_release()
    result = send_notifications(provider.workspace)
    assert result.delivered_count == 0
    assert len(result.pending) == 1
    assert webhook.messages == []


def test_send_notifications_includes_manifest_warnings(provider, webhook):
    warning = "The search had not converged."
    provider.add_release_with_manifest(warnings=[warning])
    operations.publish_workspace(provider.workspace)
    send_notifications(provider.workspace)
    assert warning in webhook.messages[0]


def test_send_notifications_covers_withdrawal_of_adopted_release(provider, webhook):
    ledger_backup = provider.workspace.ledger_file.read_bytes()
    provider.publish_release()
    provider.workspace.ledger_file.write_bytes(ledger_backup)
    operations.take_over_bucket(provider.workspace)
    operations.withdraw_release(provider.workspace, NAME, 2)
    send_notifications(provider.workspace)
    assert list_titles(webhook) == ["release 2 is withdrawn"]
