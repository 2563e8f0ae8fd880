"""Notifying consumers of releases and withdrawals through apprise. Publishing never waits for a notification."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from urllib.parse import urlencode

from hoplite_core.delivery.repository.ledger import Ledger, Release, get_release, select_champion
from hoplite_core.delivery.repository.outbox import Notification, Outbox
from hoplite_core.errors import UsageError, require_provider_extra
from hoplite_core.utils.channels import describe_invalid_url, open_channel, parse_url
from hoplite_core.utils.text import format_sorted_names
from hoplite_core.workspace.layout import Workspace

MAIL_URL_VARIABLE = "HOPLITE_MAIL_URL"
MAX_ADDRESSES = 10
DEFAULT_TIMEOUT_S = 300
_THREAD_COUNT = 16
_EMAIL_PATTERN = re.compile(r"[^\s@:/,;<>]+@[^\s@:/,;<>]+\.[^\s@:/,;<>]+")
_LOCAL_FILE_OPTIONS = ("keyfile", "subfile", "pgppub", "pgpprv")


@dataclass(frozen=True)
class NotificationResult:
    """The result of one call of `send_notifications`."""

    delivered_count: int
    pending: list[Notification]

    @property
    def warning(self) -> str | None:
        return describe_pending_notifications(self.pending)


def send_notifications(
    workspace: Workspace, *, only_due: bool = False, timeout_s: float = DEFAULT_TIMEOUT_S
) -> NotificationResult:
    """Send the pending notifications, in order for each address. A failed one stays in the outbox.

    Args:
        workspace: The provider's workspace.
        only_due: Skip the addresses that are backing off after a failure.
        timeout_s: The time after which no further delivery is started.
    """
    outbox = Outbox(workspace.ledger_file)
    if not outbox.list_pending_notifications():
        return NotificationResult(delivered_count=0, pending=[])
    with workspace.create_lock("notices"):
        queue_by_address = defaultdict(list)
        for notification in outbox.list_pending_notifications():
            queue_by_address[notification.consumer, notification.address].append(notification)
        queues = [queue for queue in queue_by_address.values() if not only_due or queue[0].due <= time.time()]
        queues.sort(key=_get_queue_priority)
        sender = _Sender(outbox, get_mail_server(workspace), deadline=time.monotonic() + timeout_s)
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            delivered_count = sum(pool.map(sender.send_queue, queues))
        return NotificationResult(delivered_count, outbox.list_pending_notifications())


def describe_pending_notifications(notifications: Iterable[Notification]) -> str | None:
    """Return a warning that names the consumers of undelivered `notifications`, or None if there are none."""
    consumers = {notification.consumer for notification in notifications}
    if not consumers:
        return None
    return (
        f"Notifications to {format_sorted_names(consumers)} are not delivered yet, and will be retried. "
        "`hoplite notify` changes a consumer's addresses."
    )


def get_mail_server(workspace: Workspace) -> str | None:
    """Return the apprise URL through which email is sent, if one is configured."""
    return os.environ.get(MAIL_URL_VARIABLE) or workspace.read_settings().notices.mail


def set_addresses(workspace: Workspace, consumer: str, addresses: Sequence[str]) -> None:
    """Validate and replace a consumer's addresses. Raise `HopliteError` if the consumer never had a licence."""
    Ledger(workspace.ledger_file).check_consumer(consumer)
    check_addresses(consumer, addresses, get_mail_server(workspace))
    Outbox(workspace.ledger_file).set_addresses(consumer, addresses)


def check_addresses(consumer: str, addresses: Sequence[str], mail_server: str | None) -> None:
    """Raise `UsageError` unless each of `addresses` is usable.

    Error messages identify an address by its 1-based index, because the address may contain a secret.
    """
    if len(addresses) > MAX_ADDRESSES:
        raise UsageError(f"{consumer!r} has {len(addresses)} addresses. Keep at most {MAX_ADDRESSES}.")
    for number, address in enumerate(addresses, start=1):
        require_provider_extra("Sending notifications", ["apprise"])
        _check_address(address, f"Address {number} of {consumer!r}", mail_server)


def _check_address(address: str, subject: str, mail_server: str | None) -> None:
    if resource := _find_local_resource(address):
        raise UsageError(f"{subject} is not allowed: {resource} on the provider's machine.")
    channel = open_channel(_build_channel_url(address, mail_server))
    if not _EMAIL_PATTERN.fullmatch(address):
        if not channel:
            raise UsageError(describe_invalid_url(subject))
        return
    if not (mail_server and channel):
        raise UsageError(
            f"{subject} needs a mail server. Set {MAIL_URL_VARIABLE}, "
            "as in mailtos://USER:PASSWORD@smtp.example.com?from=models@example.com."
        )
    # apprise silently drops a recipient that it cannot parse.
    if address not in str(getattr(channel[0], "targets", ())):
        raise UsageError(f"{subject} is not an email address that apprise accepts. Use ASCII, as in a@example.com.")


def _find_local_resource(address: str) -> str | None:
    """Describe the local service or file that apprise would use for `address`, without instantiating its plugin."""
    from apprise.plugins import N_MGR

    parsed = None if _EMAIL_PATTERN.fullmatch(address) else parse_url(address)
    if not parsed:
        return None
    plugin = N_MGR[parsed["schema"]]
    if "{schema}://" in plugin.templates:  # it needs neither a host nor a token
        return f"{parsed['schema']}:// delivers to a service"
    # For other services, such as SendGrid, `template` is an ID.
    has_template_path = str(plugin.template_args.get("template", {}).get("name")).endswith("Path")
    for option in parsed.get("qsd", {}):
        if option in _LOCAL_FILE_OPTIONS or (option == "template" and has_template_path):
            return f"its option {option!r} names a file"
    return None


def _build_channel_url(address: str, mail_server: str | None) -> str:
    if not (mail_server and _EMAIL_PATTERN.fullmatch(address)):
        return address
    separator = "&" if "?" in mail_server else "?"
    return f"{mail_server}{separator}{urlencode({'to': address})}"


def _get_queue_priority(queue: Sequence[Notification]) -> tuple[int, bool]:
    """Sort failing addresses last, so that they cannot use up the timeout. Among equals, withdrawals go first."""
    return queue[0].attempts, all(notification.kind == "release" for notification in queue)


class _Sender:
    """Delivers notifications until `deadline`, a `time.monotonic` value."""

    def __init__(self, outbox: Outbox, mail_server: str | None, deadline: float) -> None:
        self._outbox = outbox
        self._mail_server = mail_server
        self._deadline = deadline
        self._list_releases = cache(Ledger(outbox.path).list_releases)

    def send_queue(self, queue: Sequence[Notification]) -> int:
        """Send `queue`, one address's notifications, in order until a send fails. Return the number delivered."""
        for delivered_count, notification in enumerate(queue):
            if time.monotonic() > self._deadline:
                return delivered_count
            if not self._try_send_notification(notification):
                self._outbox.mark_notification_failed(notification, datetime.now(UTC))
                return delivered_count
            self._outbox.mark_notification_delivered(notification)
        return len(queue)

    def _try_send_notification(self, notification: Notification) -> bool:
        if _find_local_resource(notification.address):  # an older version may have stored such an address
            return False
        title, body = _format_message(notification, self._list_releases(notification.name))
        notify_type = "info" if notification.kind == "release" else "warning"
        channel = open_channel(_build_channel_url(notification.address, self._mail_server))
        return bool(channel and channel.notify(body, title, notify_type=notify_type, body_format="text"))


def _format_message(notification: Notification, releases: Sequence[Release]) -> tuple[str, str]:
    """Return the message title and body for `notification`."""
    name = notification.name
    title = f"Hoplite: release {notification.number} of {name}"
    if notification.kind == "release":
        manifest = get_release(releases, notification.number).manifest
        lines = [*manifest.notes.splitlines(), manifest.accuracy_summary, f"Install it with: hoplite pull {name}"]
        return f"{title} is out", "\n".join(lines)
    if select_champion(releases):
        hint = f"If your licence is valid, install a replacement with: hoplite pull {name}"
    else:
        hint = "No other release is available yet."
    return f"{title} is withdrawn", f"Stop using release {notification.number} of {name}.\n{hint}"
