"""A transactional outbox of notifications to consumers.

A notification is queued in the transaction that records its event, becomes due when that is published, and is deleted
after delivery. A crash therefore neither loses one nor sends one for an unpublished event.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from hoplite_core.delivery.repository.database import LedgerDatabase

MAX_NOTIFICATION_AGE = timedelta(days=14)
_INITIAL_BACKOFF = timedelta(minutes=1)
_MAX_BACKOFF = timedelta(hours=6)
_MAX_BACKOFF_EXPONENT = 10  # enough to reach `_MAX_BACKOFF`, and far from overflowing a timedelta

NotificationKind = Literal["release", "withdrawal"]


@dataclass(frozen=True)
class Notification:
    """A pending message to one address about release `number` of the hoplite `name`."""

    id: int
    consumer: str
    address: str = field(repr=False)
    kind: NotificationKind
    name: str
    number: int
    due: float
    """The Unix time of the next attempt."""
    attempts: int
    """The number of failed attempts."""


class Outbox(LedgerDatabase):
    """The ledger's notification addresses and pending notifications."""

    def get_addresses(self) -> dict[str, list[str]]:
        """Return each consumer's addresses. Addresses may contain secrets and must not be printed."""
        addresses_by_consumer = defaultdict(list)
        for consumer, address in self._fetch_rows("SELECT consumer, address FROM addresses ORDER BY rowid"):
            addresses_by_consumer[consumer].append(address)
        return dict(addresses_by_consumer)

    def set_addresses(self, consumer: str, addresses: Sequence[str]) -> None:
        with self._begin_write() as connection:
            connection.execute("PRAGMA secure_delete = ON")
            replace_addresses(connection, consumer, addresses)

    def get_last_id(self) -> int:
        """Return the newest notification's ID, or 0.

        Call before publishing, and pass the ID to `mark_notifications_published`.
        """
        ((last_id,),) = self._fetch_rows("SELECT coalesce(max(id), 0) FROM notices")
        return int(last_id)

    def mark_notifications_published(self, last_id: int, now: datetime) -> None:
        """Make the notifications up to `last_id` due."""
        with self._begin_write() as connection:
            connection.execute(
                "UPDATE notices SET published = :now, due = :now WHERE published IS NULL AND id <= :last_id",
                {"now": now.timestamp(), "last_id": last_id},
            )

    def list_pending_notifications(self) -> list[Notification]:
        """Return the undelivered notifications of published events, oldest first."""
        rows = self._fetch_rows(
            "SELECT id, consumer, address, kind, name, number, due, attempts "
            "FROM notices WHERE due NOT NULL ORDER BY id"
        )
        return [Notification(*row) for row in rows]

    def mark_notification_delivered(self, notification: Notification) -> None:
        with self._begin_write() as connection:
            connection.execute("DELETE FROM notices WHERE id = ?", [notification.id])

    def mark_notification_failed(self, notification: Notification, now: datetime) -> None:
        """Schedule a retry of `notification` with exponential backoff, and drop the address's expired notifications."""
        backoff = min(_INITIAL_BACKOFF * 2 ** min(notification.attempts, _MAX_BACKOFF_EXPONENT), _MAX_BACKOFF)
        with self._begin_write() as connection:
            connection.execute(
                "UPDATE notices SET attempts = attempts + 1, due = ? WHERE id = ?",
                [(now + backoff).timestamp(), notification.id],
            )
            connection.execute(
                "DELETE FROM notices WHERE consumer = ? AND address = ? AND published < ?",
                [notification.consumer, notification.address, (now - MAX_NOTIFICATION_AGE).timestamp()],
            )


def enqueue_notifications(connection: sqlite3.Connection, kind: NotificationKind, name: str, number: int) -> None:
    """Queue a notification for every consumer whose grant had not ended when the release was created."""
    connection.execute(
        "INSERT INTO notices (consumer, address, kind, name, number) "
        "SELECT DISTINCT consumer, address, :kind, name, :number FROM grants JOIN addresses USING (consumer), "
        # The date of a release that another copy of the ledger made is unknown, so every holder is notified.
        "(SELECT coalesce(max(made), '') AS made FROM releases WHERE name = :name AND number = :number) "
        "WHERE name = :name AND (revoked IS NULL OR revoked > made) AND (expires IS NULL OR expires > made)",
        {"kind": kind, "name": name, "number": number},
    )


def cancel_release_notifications(connection: sqlite3.Connection, consumer: str, name: str) -> None:
    """Delete the consumer's notifications of new releases of `name`. Those of withdrawals are kept."""
    connection.execute("DELETE FROM notices WHERE consumer = ? AND name = ? AND kind = 'release'", [consumer, name])


def replace_addresses(connection: sqlite3.Connection, consumer: str, addresses: Sequence[str]) -> None:
    """Set the `addresses` of `consumer`. Pending notifications move from removed addresses to added addresses."""
    rows = connection.execute("SELECT address FROM addresses WHERE consumer = ?", [consumer])
    old_addresses = {address for (address,) in rows}
    removed_addresses = old_addresses.difference(addresses)
    added_addresses = [address for address in dict.fromkeys(addresses) if address not in old_addresses]
    rows = connection.execute(
        "SELECT address, kind, name, number, published FROM notices WHERE consumer = ? ORDER BY id", [consumer]
    )
    published_by_event = {
        (kind, name, number): published for address, kind, name, number, published in rows if address not in addresses
    }
    for table in ("addresses", "notices"):
        connection.executemany(
            f"DELETE FROM {table} WHERE consumer = ? AND address = ?",
            [(consumer, address) for address in removed_addresses],
        )
    connection.executemany("INSERT INTO addresses VALUES (?, ?)", [(consumer, address) for address in added_addresses])
    connection.executemany(
        "INSERT INTO notices (consumer, address, kind, name, number, published, due) VALUES (?, ?, ?, ?, ?, ?, ?)",
        [
            (consumer, address, *event, published, published)
            for address in added_addresses
            for event, published in published_by_event.items()
        ],
    )
