"""Merging the bucket's ledger summary into a ledger that does not descend from it.

What was published wins, except that a withdrawal, a revocation or a removal on either side is never lost.
"""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from hoplite_core.delivery.repository import outbox
from hoplite_core.delivery.repository.database import record_new_state
from hoplite_core.delivery.repository.ledger import Ledger, erase_rows, mark_release_withdrawn, retire_releases
from hoplite_core.delivery.repository.summary import GrantRow, LedgerSummary, RevocationRow, read_summary


@dataclass
class MergeResult:
    """The changes that a merge made. Releases are (name, number) pairs, and grants are (consumer, name) pairs."""

    withdrawn: list[tuple[str, int]] = field(default_factory=list)
    discarded: list[tuple[str, int]] = field(default_factory=list)
    """Unpublished local releases whose numbers the other copy has published."""
    revoked: list[tuple[str, str]] = field(default_factory=list)
    granted: list[tuple[str, str]] = field(default_factory=list)


def list_removed_names(names: Iterable[str], base: LedgerSummary, other: LedgerSummary) -> list[str]:
    """Return the items of `names` whose removal count is higher in `other` than in `base`."""
    return sorted(
        name for name in set(names) if other.get_removal(name).removal_count > base.get_removal(name).removal_count
    )


class LedgerMerger(Ledger):
    """A ledger with the operations of a take-over."""

    def exclude_other_copies(self) -> None:
        """Start a state from which no other copy of the ledger descends."""
        with self._begin_write() as connection:
            record_new_state(connection)

    def merge_summary(self, published: LedgerSummary, now: datetime) -> MergeResult:
        """Adopt `published` in one transaction, after which the ledger descends from it."""
        result = MergeResult()
        with self._begin_write() as connection:
            local = read_summary(connection)
            for name in list_removed_names(local.list_names(), local, published):
                erase_rows(connection, name)
            stale_names = set(list_removed_names(published.list_names(), published, local))
            local = read_summary(connection)
            _merge_releases(connection, local, published, stale_names, result)
            _merge_grants(connection, local, published, stale_names, result, now)
            connection.executemany(
                "INSERT INTO removals VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET "
                "removal_count = max(removal_count, excluded.removal_count), "
                "last_number = max(last_number, excluded.last_number)",
                published.removals,
            )
            connection.executemany(
                "INSERT OR IGNORE INTO recalls VALUES (?)", [[sha256] for sha256 in published.withdrawn_hashes]
            )
            connection.executemany(
                "INSERT OR IGNORE INTO objects VALUES (?, ?)", [[path, now.timestamp()] for path in published.objects]
            )
            for name in stale_names:
                retire_releases(connection, name, [row for row in published.releases if row.name == name])
            record_new_state(connection, published.state_ids)
        return result


def _merge_releases(
    connection: sqlite3.Connection,
    local: LedgerSummary,
    published: LedgerSummary,
    stale_names: set[str],
    result: MergeResult,
) -> None:
    """Discard the `local` releases whose numbers `published` uses for other models, and import the `published` rows.

    `stale_names` are hoplites that the local ledger has removed, and `published` still has.
    """
    published_rows = {(row.name, row.number): row for row in published.releases}
    last_numbers = {name: published.get_last_number(name) for name in local.list_names()}
    for row in local.releases:
        key = (row.name, row.number)
        published_row = published_rows.get(key)
        if published_row and row.name not in stale_names and published_row.sha256 in ("", row.sha256):
            continue
        if row.number <= last_numbers[row.name]:
            connection.execute("DELETE FROM packages WHERE target = ?", [row.target])
            for table in ("foreign_releases", "notices"):
                connection.execute(f"DELETE FROM {table} WHERE name = ? AND number = ?", key)
            if connection.execute("DELETE FROM releases WHERE name = ? AND number = ?", key).rowcount:
                result.discarded.append(key)

    existing_keys = set(connection.execute("SELECT name, number FROM all_releases"))
    # A local withdrawal applies to the number, whichever model the other copy published under it.
    locally_withdrawn = {(row.name, row.number) for row in local.releases if row.withdrawn}
    for key, row in published_rows.items():
        if row.name in stale_names:
            continue
        if key not in existing_keys:
            connection.execute("INSERT INTO foreign_releases VALUES (?, ?, 0, ?, ?)", [*key, row.target, row.sha256])
        if row.withdrawn or key in locally_withdrawn:
            mark_release_withdrawn(connection, *key, notify=not row.withdrawn)
        if row.withdrawn and key not in locally_withdrawn:
            result.withdrawn.append(key)


def _merge_grants(
    connection: sqlite3.Connection,
    local: LedgerSummary,
    published: LedgerSummary,
    stale_names: set[str],
    result: MergeResult,
    now: datetime,
) -> None:
    """Import the `published` grants.

    A revocation recorded in only one of `local` and `published` revokes the matching grants of the other.
    """
    local_rows = {(row.public_key, row.name): row for row in local.grants}
    published_rows = {(row.public_key, row.name): row for row in published.grants if row.name not in stale_names}
    local_revocations = _select_unseen_revocations(local.revocations, published.revocations)
    published_revocations = _select_unseen_revocations(published.revocations, local.revocations)
    for key, row in (local_rows | published_rows).items():
        local_row = local_rows.get(key)
        revocations = local_revocations if key in published_rows else published_revocations
        is_revoked = _matches_revocation(row, revocations) or (
            local_row and _matches_revocation(local_row, revocations)
        )
        merged = row._replace(revoked=now.isoformat()) if is_revoked and not row.revoked else row
        connection.execute("INSERT OR REPLACE INTO grants VALUES (?, ?, ?, ?, ?)", merged)
        was_active = local_row is not None and not local_row.revoked
        if merged.revoked and (was_active or not row.revoked):
            outbox.cancel_release_notifications(connection, row.consumer, row.name)
            result.revoked.append((row.consumer, row.name))
        elif not merged.revoked and not was_active:
            result.granted.append((row.consumer, row.name))
    known_ids = {row.id for row in local.revocations}
    connection.executemany(
        "INSERT INTO revocations VALUES (?, ?, ?)", [row for row in published.revocations if row.id not in known_ids]
    )


def _select_unseen_revocations(
    rows: list[RevocationRow], seen: list[RevocationRow]
) -> set[tuple[str | None, str | None]]:
    seen_ids = {row.id for row in seen}
    return {(row.consumer, row.name) for row in rows if row.id not in seen_ids}


def _matches_revocation(grant: GrantRow, revocations: set[tuple[str | None, str | None]]) -> bool:
    return (grant.consumer, grant.name) in revocations or (grant.consumer, None) in revocations
