"""The ledger's SQLite file: its schema, its migration, its transactions and its state IDs.

State IDs tell whether one copy of a ledger descends from another. Each change to releases, withdrawals or grants
appends a random ID in the same transaction. Publishing appends none.
"""

import hashlib
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoplite_core.delivery.formats import encryption
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import exists, wrap_os_errors

LEDGER_FORMAT = 2
_LOCK_TIMEOUT_S = 120

# Times in TEXT columns are ISO 8601 in UTC, so they compare as text. Those in REAL columns are Unix times.
_FORMAT_1_SCHEMA = (
    """TABLE releases (
        name TEXT, number INTEGER, withdrawn INTEGER NOT NULL DEFAULT 0, manifest BLOB NOT NULL, record TEXT NOT NULL,
        target TEXT NOT NULL UNIQUE, sha256 TEXT NOT NULL, key TEXT NOT NULL, made TEXT NOT NULL,
        PRIMARY KEY (name, number))""",
    "TABLE packages (target TEXT PRIMARY KEY, ciphertext BLOB NOT NULL)",
    """TABLE grants (
        public_key TEXT, name TEXT, consumer TEXT NOT NULL, revoked TEXT, expires TEXT,
        PRIMARY KEY (public_key, name))""",
    "INDEX grants_by_consumer ON grants (consumer)",
    "TABLE addresses (consumer TEXT, address TEXT, PRIMARY KEY (consumer, address))",
    # The outbox. `published` and `due` are null until the event is published.
    """TABLE notices (
        id INTEGER PRIMARY KEY AUTOINCREMENT, consumer TEXT NOT NULL, address TEXT NOT NULL, kind TEXT NOT NULL,
        name TEXT NOT NULL, number INTEGER NOT NULL, published REAL, due REAL, attempts INTEGER NOT NULL DEFAULT 0)""",
    "INDEX notices_by_consumer ON notices (consumer)",
    # The withdrawn packages of removed hoplites.
    "TABLE recalls (sha256 TEXT PRIMARY KEY)",
    "TABLE roots (version INTEGER PRIMARY KEY, content BLOB NOT NULL)",
    # Every TUF metadata version that was reserved, and every object that was uploaded.
    "TABLE versions (version INTEGER PRIMARY KEY)",
    "TABLE objects (path TEXT PRIMARY KEY, last_used REAL NOT NULL)",
)
_FORMAT_2_SCHEMA = (
    "TABLE states (id TEXT NOT NULL UNIQUE)",
    "TABLE summary_key (secret_key TEXT NOT NULL)",
    # Releases that another copy of the ledger published. This one can only withdraw them.
    """TABLE foreign_releases (
        name TEXT, number INTEGER, withdrawn INTEGER NOT NULL, target TEXT NOT NULL, sha256 TEXT NOT NULL,
        PRIMARY KEY (name, number))""",
    """VIEW all_releases AS
        SELECT name, number, withdrawn, target, sha256 FROM releases UNION ALL SELECT * FROM foreign_releases""",
    "TABLE revocations (id TEXT NOT NULL, consumer TEXT, name TEXT)",
    "TABLE removals (name_hash TEXT PRIMARY KEY, removal_count INTEGER NOT NULL, last_number INTEGER NOT NULL)",
    # The bucket that each key's latest invitation names, or null for a mirror.
    "TABLE invitations (public_key TEXT PRIMARY KEY, location TEXT)",
)


@dataclass(frozen=True)
class LedgerDatabase:
    """Access to the ledger's file. Every call has its own connection, so threads and processes may share a ledger."""

    path: Path

    def _fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        with self._begin_read() as connection:
            return connection.execute(sql, parameters).fetchall()

    @contextmanager
    def _begin_read(self) -> Iterator[sqlite3.Connection]:
        """Open a read transaction that changes no file. Tables that the file lacks are empty and temporary."""
        with wrap_os_errors(self.path):
            location = self.path if exists(self.path) else ":memory:"
        with self._connect(location) as connection:
            connection.execute("BEGIN")
            for definition in _list_missing_definitions(self._read_format(connection)):
                if not definition.startswith("INDEX"):
                    connection.execute(f"CREATE TEMP {definition}")
            yield connection

    @contextmanager
    def _begin_write(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction, creating or migrating the file first if necessary."""
        with wrap_os_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Touch only a new file: closing any descriptor of it would release the POSIX locks of other threads.
            if not exists(self.path):
                self.path.touch(mode=0o600)
        with self._connect(self.path) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            stored_format = self._read_format(connection)
            if stored_format < LEDGER_FORMAT:
                _migrate_schema(connection, stored_format)
            yield connection

    @contextmanager
    def _connect(self, location: Path | str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(location, timeout=_LOCK_TIMEOUT_S, isolation_level=None)) as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            raise HopliteError(
                f"Cannot use the ledger {self.path}: {error}. "
                "Check its permissions and the free space, or restore it from a backup."
            ) from error

    def _read_format(self, connection: sqlite3.Connection) -> int:
        """Return the ledger's format version, which is 0 for an empty file."""
        (stored_format,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_format > LEDGER_FORMAT:
            raise HopliteError(
                f"{self.path} has format {stored_format}, but this version reads up to format {LEDGER_FORMAT}. "
                "Upgrade Hoplite."
            )
        return int(stored_format)


def list_state_ids(connection: sqlite3.Connection) -> list[str]:
    """Return the IDs of all states that the ledger descends from. The last is the current state."""
    rows = connection.execute("SELECT id FROM states ORDER BY rowid")
    return [state_id for (state_id,) in rows] or [_compute_initial_state_id(connection)]


def record_new_state(connection: sqlite3.Connection, merged_ids: Iterable[str] = ()) -> None:
    """Append a new state, which also descends from `merged_ids`."""
    state_ids = [*merged_ids, secrets.token_hex(16)]
    connection.executemany("INSERT OR IGNORE INTO states VALUES (?)", [[state_id] for state_id in state_ids])


def _compute_initial_state_id(connection: sqlite3.Connection) -> str:
    """Derive the state ID from the ledger's content, so that equal copies of a format 1 ledger get the same ID."""
    queries = (
        "SELECT sha256, withdrawn FROM releases ORDER BY sha256",
        "SELECT * FROM grants ORDER BY public_key, name",
        "SELECT sha256 FROM recalls ORDER BY sha256",
    )
    content = [connection.execute(query).fetchall() for query in queries]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]


def _list_missing_definitions(stored_format: int) -> list[str]:
    schemas = (_FORMAT_1_SCHEMA, _FORMAT_2_SCHEMA)
    return [definition for schema in schemas[stored_format:] for definition in schema]


def _migrate_schema(connection: sqlite3.Connection, stored_format: int) -> None:
    for definition in _list_missing_definitions(stored_format):
        connection.execute(f"CREATE {definition}")
    connection.execute("INSERT INTO states VALUES (?)", [_compute_initial_state_id(connection)])
    connection.execute("INSERT INTO summary_key VALUES (?)", [encryption.generate_secret_key()])
    # The revocation's time serves as its ID, so that copies which migrate separately agree on it.
    connection.execute("INSERT INTO revocations SELECT revoked, consumer, name FROM grants WHERE revoked NOT NULL")
    connection.execute(f"PRAGMA user_version = {LEDGER_FORMAT}")
