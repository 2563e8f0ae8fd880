"""The ledger: the source of truth for releases and their keys, withdrawals, grants and TUF roots.

The bucket is derived from it, and can be rebuilt from it at any time.
"""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field

from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import CATALOGUE_TARGET, ReleaseTarget
from hoplite_core.delivery.formats.package import MAX_PACKAGE_BYTES, Manifest, Package
from hoplite_core.delivery.repository import outbox
from hoplite_core.delivery.repository.database import LedgerDatabase, list_state_ids, record_new_state
from hoplite_core.delivery.repository.summary import SUMMARY_TARGET, LedgerSummary, ReleaseRow, hash_name, read_summary
from hoplite_core.errors import HopliteError
from hoplite_core.utils.schema import FrozenModel

CATALOGUE_INVITATION_KEY = ""  # stands for the public key of the invitation to the catalogue, which has none


class PrunedError(HopliteError):
    """A release's package was pruned while it was in use."""


class ReleaseRecord(FrozenModel):
    """Training metadata that the ledger stores with a release for later runs. Consumers never receive it."""

    model_config = ConfigDict(allow_inf_nan=True)

    run_id: Annotated[str, Field(alias="cycle")] = ""
    """The ID of the run that trained the release."""
    weights_sha256: str = ""
    lineage_sha256: Annotated[str, Field(alias="learned_sha256")] = ""
    """The SHA-256 of `learned.json`, the release's training lineage."""
    best_release_by_metric: Annotated[dict[str, int], Field(alias="bests")] = Field(default_factory=dict)
    """For each metric of the gate, the number of the release with the best value."""
    earlier_best_release_by_metric: Annotated[dict[str, int], Field(alias="earlier_bests")] = Field(
        default_factory=dict
    )
    """The same for dropped threats, and among releases not trained for all threats where one of those is better."""
    selected_defences: Annotated[str | None, Field(alias="winner")] = None
    """The defences that the last defence search selected, without detectors."""
    plugin_attacks: Annotated[list[str], Field(alias="attacks")] = Field(default_factory=list)
    """The plug-in attacks that the release was evaluated against."""
    submitted_batch_ids: Annotated[list[str], Field(alias="field")] = Field(default_factory=list)
    """The IDs of the batches of user-submitted examples that the release was trained on."""
    validation_accuracy: Annotated[float | None, Field(alias="validation")] = None
    """Validation accuracy under the quick attack of training. It is not a robust accuracy."""
    training_image_count: Annotated[int, Field(alias="training_images")] = 0
    class_sizes: dict[str, int] = Field(default_factory=dict)
    """The number of training images of each class."""

    def list_best_releases(self) -> list[tuple[str, int]]:
        """Return each metric with the number of a release that sets its baseline."""
        return [*self.best_release_by_metric.items(), *self.earlier_best_release_by_metric.items()]


@dataclass(frozen=True)
class Release:
    """One numbered version of the hoplite `name`."""

    name: str
    number: int
    withdrawn: bool
    manifest: Manifest
    record: ReleaseRecord
    target_path: str
    """The package's TUF target. It is random, so that it does not reveal the hoplite's name."""
    sha256: str
    """The hash of the encrypted package."""
    key: str = field(repr=False)
    """The age secret key that decrypts the package."""
    size: int | None
    """The size of the encrypted package in bytes, or None if it has been pruned."""

    @property
    def pruned(self) -> bool:
        """Whether the package has been deleted, so that the release can never be the champion again."""
        return self.size is None

    @property
    def usable(self) -> bool:
        """Whether consumers can install the release."""
        return not (self.withdrawn or self.pruned)

    @property
    def object_path(self) -> str:
        """The package's path in the bucket."""
        return f"targets/packages/{self.sha256}.{Path(self.target_path).name}"

    @property
    def target(self) -> ReleaseTarget:
        return ReleaseTarget(release=self.number, path=self.target_path, sha256=self.sha256, key=self.key)


@dataclass(frozen=True)
class GrantRequest:
    """A request to license the hoplites `names` to one consumer."""

    consumer: str
    public_key: str
    names: Sequence[str]
    expires: datetime | None = None
    addresses: Sequence[str] = field(default=(), repr=False)
    """The consumer's new notification addresses. If empty, the current addresses are kept."""


@dataclass(frozen=True)
class Grant:
    """One consumer's right to the releases of the hoplite `name`."""

    consumer: str
    public_key: str
    name: str
    revoked: bool
    expires: datetime | None = None

    def is_valid_at(self, now: datetime) -> bool:
        return not self.revoked and (self.expires is None or now < self.expires)


class Ledger(LedgerDatabase):
    """Queries and changes of the ledger. Every change is one transaction."""

    # Releases

    def list_names(self) -> list[str]:
        """Return the sorted names of the hoplites that have had a release."""
        return [name for (name,) in self._fetch_rows("SELECT DISTINCT name FROM releases ORDER BY name")]

    def list_releases(self, name: str) -> list[Release]:
        """Return the releases of `name`, oldest first, including withdrawn and pruned ones."""
        rows = self._fetch_rows(
            "SELECT number, withdrawn, manifest, record, target, sha256, key, length(ciphertext) "
            "FROM releases LEFT JOIN packages USING (target) WHERE name = ? ORDER BY number",
            name,
        )
        return [
            Release(
                name=name,
                number=number,
                withdrawn=bool(withdrawn),
                manifest=Manifest.model_validate_json(manifest),
                record=ReleaseRecord.model_validate_json(record, by_name=False),
                target_path=target_path,
                sha256=sha256,
                key=key,
                size=size,
            )
            for number, withdrawn, manifest, record, target_path, sha256, key, size in rows
        ]

    def get_champion(self, name: str) -> Release | None:
        return select_champion(self.list_releases(name))

    def get_next_release_number(self, name: str) -> int:
        """Return a number that no copy of the ledger is known to have used for `name`, even before a removal."""
        with self._begin_read() as connection:
            return _get_last_number(connection, name) + 1

    def add_release(self, package: Package, record: ReleaseRecord, withdraw: Collection[int] = ()) -> Release:
        """Encrypt `package` to a new key, store it, and queue its notifications.

        Args:
            package: A package whose manifest has the next release number.
            record: The release's training metadata.
            withdraw: The numbers of releases to withdraw in the same transaction.

        Raises:
            HopliteError: Consumers would reject the package for its size or its canary, or its number is not the next.
        """
        from hoplite_core.delivery.inference.model import Model  # slow to import, and most commands run no model

        manifest = package.manifest
        secret_key = encryption.generate_secret_key()
        ciphertext = encryption.encrypt_bytes(package.to_zip(), encryption.derive_public_key(secret_key))
        if len(ciphertext) > MAX_PACKAGE_BYTES:
            raise HopliteError(
                f"The package of {manifest.title} has {len(ciphertext):,} bytes, which is over the limit of "
                f"{MAX_PACKAGE_BYTES >> 20} MiB. Use a smaller model."
            )
        Model(package).check_canary()
        row = {
            "name": manifest.name,
            "number": manifest.release,
            "manifest": manifest.to_bytes(),
            "record": json.dumps(record.model_dump()),
            "target": f"packages/{secrets.token_hex(16)}.age",
            "sha256": hashlib.sha256(ciphertext).hexdigest(),
            "key": secret_key,
        }
        with self._begin_write() as connection:
            next_number = _get_last_number(connection, manifest.name) + 1
            if manifest.release != next_number:
                raise HopliteError(f"Cannot add {manifest.title}: the next release is {next_number}. Package it again.")
            connection.execute(
                "INSERT INTO releases VALUES (:name, :number, 0, :manifest, :record, :target, :sha256, :key, :made)",
                row | {"made": _format_current_time()},
            )
            connection.execute("INSERT INTO packages VALUES (?, ?)", [row["target"], ciphertext])
            outbox.enqueue_notifications(connection, "release", manifest.name, manifest.release)
            for number in withdraw:
                mark_release_withdrawn(connection, manifest.name, number)
            record_new_state(connection)
        return get_release(self.list_releases(manifest.name), manifest.release)

    def read_ciphertext(self, release: Release) -> bytes:
        """Return the encrypted package. Raise `PrunedError` if it has been pruned since `release` was read."""
        rows = self._fetch_rows("SELECT ciphertext FROM packages WHERE target = ?", release.target_path)
        if not rows:
            raise PrunedError(f"The package of {release.manifest.title} has been pruned. Try again.")
        return bytes(rows[0][0])

    def check_release(self, name: str, number: int) -> None:
        """Raise `HopliteError` unless this ledger, or a copy that it took over from, has release `number` of `name`."""
        numbers = [row[0] for row in self._fetch_rows("SELECT number FROM all_releases WHERE name = ?", name)]
        if number in numbers:
            return
        if numbers:
            hint = f"Its newest is {max(numbers)}."
        else:
            hint = f"Released: {', '.join(self.list_names()) or 'nothing yet'}."
        raise HopliteError(f"There is no release {number} of {name!r}. {hint}")

    def withdraw_release(self, name: str, number: int) -> None:
        """Mark release `number` of `name` as withdrawn, and queue the notifications. Idempotent."""
        self.check_release(name, number)
        with self._begin_write() as connection:
            if mark_release_withdrawn(connection, name, number):
                record_new_state(connection)

    def prune_release(self, release: Release) -> bool:
        """Delete the package and return True, unless withdrawals have made `release` the champion meanwhile."""
        with self._begin_write() as connection:
            (champion_number,) = connection.execute(
                "SELECT max(number) FROM releases JOIN packages USING (target) WHERE name = ? AND NOT withdrawn",
                [release.name],
            ).fetchone()
            if champion_number == release.number:
                return False
            connection.execute("DELETE FROM packages WHERE target = ?", [release.target_path])
        return True

    def erase_hoplite(self, name: str) -> None:
        """Delete hoplite `name`, except its last release number. The next publication deletes its bucket objects."""
        with self._begin_write() as connection:
            erase_rows(connection, name)
            record_new_state(connection)
        with self._connect(self.path) as connection:
            connection.execute("VACUUM")  # free pages may still hold packages that were pruned earlier

    # Grants and invitations

    def list_grants(self) -> list[Grant]:
        """Return all grants, including revoked ones, whose consumers must still learn of withdrawals."""
        rows = self._fetch_rows(
            "SELECT consumer, public_key, name, revoked, expires FROM grants ORDER BY consumer, name"
        )
        return [
            Grant(consumer, public_key, name, bool(revoked), datetime.fromisoformat(expires) if expires else None)
            for consumer, public_key, name, revoked, expires in rows
        ]

    def add_grants(self, requests: Iterable[GrantRequest]) -> None:
        """Add or replace the grants of all `requests`, or of none.

        Raises:
            HopliteError: A consumer would have two keys, or a key two consumers. A revocation would then be incomplete.
        """
        with self._begin_write() as connection:
            for request in requests:
                _check_key_conflict(connection, request)
                expires = request.expires.astimezone(UTC).isoformat() if request.expires else None
                connection.executemany(
                    "INSERT OR REPLACE INTO grants (public_key, name, consumer, expires) VALUES (?, ?, ?, ?)",
                    [(request.public_key, name, request.consumer, expires) for name in request.names],
                )
                if request.addresses:
                    outbox.replace_addresses(connection, request.consumer, request.addresses)
            record_new_state(connection)

    def list_granted_names(self, consumer: str) -> list[str]:
        """Return the hoplites that were ever granted to `consumer`."""
        rows = self._fetch_rows("SELECT DISTINCT name FROM grants WHERE consumer = ? ORDER BY name", consumer)
        return [name for (name,) in rows]

    def check_consumer(self, consumer: str) -> None:
        """Raise `HopliteError` if nothing was ever granted to `consumer`."""
        if not self.list_granted_names(consumer):
            raise HopliteError(f"No licence was ever granted to {consumer!r}. `hoplite licences` shows the names.")

    def revoke_grants(self, consumer: str, names: Sequence[str] = ()) -> list[str]:
        """Revoke `consumer`'s grants of `names`, or all grants if `names` is empty. Return the revoked names."""
        self.check_consumer(consumer)
        granted_names = self.list_granted_names(consumer)
        for name in names:
            if name not in granted_names:
                raise HopliteError(f"{consumer!r} was never granted {name!r}, only {', '.join(granted_names)}.")
        revoked_names = list(names or granted_names)
        with self._begin_write() as connection:
            for name in revoked_names:
                connection.execute(
                    "UPDATE grants SET revoked = coalesce(revoked, ?) WHERE consumer = ? AND name = ?",
                    [_format_current_time(), consumer, name],
                )
                outbox.cancel_release_notifications(connection, consumer, name)
            # A null name also covers the grants that only another copy of the ledger has.
            scopes: Sequence[str | None] = names or [None]
            for scope in scopes:
                connection.execute("INSERT INTO revocations VALUES (?, ?, ?)", [secrets.token_hex(16), consumer, scope])
            record_new_state(connection)
        return revoked_names

    def record_invitations(self, public_keys: Iterable[str], location: str | None) -> None:
        """Record the bucket that the new invitations of `public_keys` name. `location` is None for a mirror."""
        with self._begin_write() as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO invitations VALUES (?, ?)", [(key, location) for key in public_keys]
            )

    def fill_missing_invitations(self, location: str) -> None:
        """Assume `location` for grants that were migrated or adopted, and so have no recorded invitation."""
        with self._begin_write() as connection:
            connection.execute("INSERT OR IGNORE INTO invitations SELECT public_key, ? FROM grants", [location])

    def get_invitation_locations(self) -> dict[str, str]:
        """Return the bucket that each public key's invitation names, without mirrors."""
        return dict(self._fetch_rows("SELECT public_key, location FROM invitations WHERE location NOT NULL"))

    # Ledger states

    def list_state_ids(self) -> list[str]:
        with self._begin_read() as connection:
            return list_state_ids(connection)

    def read_summary(self) -> LedgerSummary:
        with self._begin_read() as connection:
            return read_summary(connection)

    def get_summary_key(self) -> str:
        """Return the secret key to which published summaries are encrypted. Migrates the ledger if necessary."""
        with self._begin_write() as connection:
            return str(connection.execute("SELECT secret_key FROM summary_key").fetchone()[0])

    # TUF metadata and bucket objects

    def list_roots(self) -> list[bytes]:
        """Return the serialized TUF roots, from version 1."""
        return [content for (content,) in self._fetch_rows("SELECT content FROM roots ORDER BY version")]

    def add_roots(self, first_version: int, contents: Sequence[bytes]) -> None:
        with self._begin_write() as connection:
            connection.executemany("INSERT INTO roots VALUES (?, ?)", enumerate(contents, first_version))

    def reserve_version(self, above: int) -> int:
        """Return a metadata version over `above` and all earlier ones, so that consumers accept a rebuilt bucket."""
        with self._begin_write() as connection:
            (last_version,) = connection.execute("SELECT coalesce(max(version), 0) FROM versions").fetchone()
            version: int = max(last_version, above) + 1
            connection.execute("INSERT INTO versions VALUES (?)", [version])
        return version

    def mark_objects_used(self, paths: Iterable[str], now: datetime) -> None:
        """Record that a publication references `paths`, which restarts their retention period."""
        with self._begin_write() as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO objects VALUES (?, ?)", [(path, now.timestamp()) for path in paths]
            )

    def has_object(self, path: str) -> bool:
        """Return whether this ledger has published the object at `path`, and not yet deleted it."""
        return bool(self._fetch_rows("SELECT 1 FROM objects WHERE path = ?", path))

    def list_objects_unused_since(self, cutoff: datetime, prefix: str) -> list[str]:
        rows = self._fetch_rows(
            "SELECT path FROM objects WHERE last_used < ? AND path LIKE ?", cutoff.timestamp(), f"{prefix}%"
        )
        return [path for (path,) in rows]

    def delete_object_records(self, paths: Iterable[str]) -> None:
        with self._begin_write() as connection:
            connection.executemany("DELETE FROM objects WHERE path = ?", [(path,) for path in paths])


def get_release(releases: Sequence[Release], number: int) -> Release:
    """Return the item of `releases` numbered `number`. Numbers are not indices: they may have gaps."""
    return {release.number: release for release in releases}[number]


def select_champion(releases: Sequence[Release]) -> Release | None:
    """Return the newest of `releases` that is neither withdrawn nor pruned."""
    return next((release for release in reversed(releases) if release.usable), None)


def mark_release_withdrawn(connection: sqlite3.Connection, name: str, number: int, *, notify: bool = True) -> bool:
    """Withdraw the local or foreign release `number` of `name`. Return False if already withdrawn."""
    clause = "SET withdrawn = 1 WHERE name = ? AND number = ? AND NOT withdrawn"
    tables = ("releases", "foreign_releases")
    if not any(connection.execute(f"UPDATE {table} {clause}", [name, number]).rowcount for table in tables):
        return False
    connection.execute("DELETE FROM notices WHERE name = ? AND number = ?", [name, number])
    if notify:
        outbox.enqueue_notifications(connection, "withdrawal", name, number)
    return True


def erase_rows(connection: sqlite3.Connection, name: str) -> None:
    """Delete every row of the hoplite `name`, and increment the removal count."""
    connection.execute("PRAGMA secure_delete = ON")
    rows = [ReleaseRow(*row) for row in connection.execute("SELECT * FROM all_releases WHERE name = ?", [name])]
    retire_releases(connection, name, rows)
    connection.executemany("DELETE FROM packages WHERE target = ?", [[row.target] for row in rows])
    deleted_count = sum(
        connection.execute(f"DELETE FROM {table} WHERE name = ?", [name]).rowcount
        for table in ("releases", "foreign_releases", "grants", "notices")
    )
    # Repeating an interrupted removal does not count again.
    connection.execute(
        "UPDATE removals SET removal_count = removal_count + 1 WHERE name_hash = ? AND (? OR removal_count = 0)",
        [hash_name(name), deleted_count],
    )
    connection.execute("DELETE FROM addresses WHERE consumer NOT IN (SELECT consumer FROM grants)")
    connection.execute(
        "DELETE FROM invitations WHERE public_key NOT IN (SELECT public_key FROM grants UNION SELECT ?)",
        [CATALOGUE_INVITATION_KEY],
    )
    connection.execute(
        "UPDATE revocations SET consumer = NULL, name = NULL "
        "WHERE name = ? OR consumer NOT IN (SELECT consumer FROM grants)",
        [name],
    )


def retire_releases(connection: sqlite3.Connection, name: str, rows: Sequence[ReleaseRow]) -> None:
    """Reserve the numbers of a removed hoplite's `rows`, keep the withdrawn hashes, and expire the objects."""
    connection.execute(
        "INSERT INTO removals VALUES (?, 0, ?) "
        "ON CONFLICT DO UPDATE SET last_number = max(last_number, excluded.last_number)",
        [hash_name(name), max((row.number for row in rows), default=0)],
    )
    packages = [row for row in rows if row.target]
    connection.executemany(
        "INSERT OR IGNORE INTO recalls VALUES (?)", [[row.sha256] for row in packages if row.withdrawn]
    )
    # Old catalogues and summaries may contain the hoplite's name, so they expire together with its packages.
    targets = [CATALOGUE_TARGET, SUMMARY_TARGET, *(row.target for row in packages)]
    file_names = [[Path(target).name] for target in targets]
    connection.executemany("UPDATE objects SET last_used = 0 WHERE path LIKE '%.' || ?", file_names)


def _check_key_conflict(connection: sqlite3.Connection, request: GrantRequest) -> None:
    row = connection.execute(
        "SELECT consumer FROM grants WHERE (consumer = :consumer OR public_key = :key) "
        "AND revoked IS NULL AND (consumer != :consumer OR public_key != :key)",
        {"consumer": request.consumer, "key": request.public_key},
    ).fetchone()
    if row:
        (holder,) = row
        key_description = "another key" if holder == request.consumer else f"the key given for {request.consumer!r}"
        raise HopliteError(f"{holder!r} already holds a licence under {key_description}. Revoke that licence first.")


def _get_last_number(connection: sqlite3.Connection, name: str) -> int:
    (number,) = connection.execute(
        "SELECT coalesce(max(number), 0) FROM "
        "(SELECT number FROM all_releases WHERE name = ? UNION SELECT last_number FROM removals WHERE name_hash = ?)",
        [name, hash_name(name)],
    ).fetchone()
    return int(number)


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat()
