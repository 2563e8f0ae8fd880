"""The summary of a ledger that each published state holds, encrypted, for another copy to take over from."""

import hashlib
import sqlite3
from typing import Annotated, NamedTuple

from pydantic import Field

from hoplite_core.delivery.repository.database import list_state_ids
from hoplite_core.utils.schema import VersionedDocument

SUMMARY_TARGET = "ledger/summary.age"

# A take-over schedules these for deletion, so they can name neither a root nor anything outside the bucket.
_ObjectPath = Annotated[
    str, Field(pattern=r"^(targets/(\w+/)?[0-9a-f]{64}\.[\w.]+|metadata/\d+\.(targets|snapshot)\.json)$")
]


class ReleaseRow(NamedTuple):
    """A release without its key. `target` and `sha256` are empty if the bucket revealed only its number."""

    name: str
    number: int
    withdrawn: bool
    target: str
    sha256: str


class GrantRow(NamedTuple):
    """A grant. `revoked` and `expires` are ISO 8601 times."""

    public_key: str
    name: str
    consumer: str
    revoked: str | None
    expires: str | None


class RevocationRow(NamedTuple):
    """A revocation. A null `name` means all hoplites, and a null `consumer` that the grants have been erased."""

    id: str
    consumer: str | None
    name: str | None


class RemovalRow(NamedTuple):
    """How often a hoplite was removed, and the last release number that it had used by then."""

    name_hash: str
    removal_count: int
    last_number: int


class LedgerSummary(VersionedDocument):
    """The part of a ledger that a take-over merges. It has no package keys and no notification addresses.

    Rows are stored as JSON arrays, so the order of their fields is part of the format.
    """

    state_ids: list[str] = Field(default_factory=list)
    releases: list[ReleaseRow] = Field(default_factory=list)
    grants: list[GrantRow] = Field(default_factory=list)
    revocations: list[RevocationRow] = Field(default_factory=list)
    removals: list[RemovalRow] = Field(default_factory=list)
    withdrawn_hashes: Annotated[list[str], Field(alias="recalls")] = Field(default_factory=list)
    objects: list[_ObjectPath] = Field(default_factory=list)

    def list_names(self) -> set[str]:
        return {row.name for row in self.releases} | {row.name for row in self.grants}

    def get_last_number(self, name: str) -> int:
        """Return the highest release number that `name` has used, even before a removal."""
        return max([self.get_removal(name).last_number, *(row.number for row in self.releases if row.name == name)])

    def get_removal(self, name: str) -> RemovalRow:
        """Return the removal record of `name`, with zero counts if it was never removed."""
        name_hash = hash_name(name)
        return next((row for row in self.removals if row.name_hash == name_hash), RemovalRow(name_hash, 0, 0))


def hash_name(name: str) -> str:
    """Return the hash of `name`, which identifies a removed hoplite without storing the name."""
    return hashlib.sha256(name.encode()).hexdigest()


def read_summary(connection: sqlite3.Connection) -> LedgerSummary:
    return LedgerSummary(
        state_ids=list_state_ids(connection),
        releases=connection.execute("SELECT name, number, withdrawn, target, sha256 FROM all_releases").fetchall(),
        grants=connection.execute("SELECT public_key, name, consumer, revoked, expires FROM grants").fetchall(),
        revocations=connection.execute("SELECT id, consumer, name FROM revocations").fetchall(),
        removals=connection.execute("SELECT name_hash, removal_count, last_number FROM removals").fetchall(),
        withdrawn_hashes=[sha256 for (sha256,) in connection.execute("SELECT sha256 FROM recalls")],
        objects=[path for (path,) in connection.execute("SELECT path FROM objects")],
    )
