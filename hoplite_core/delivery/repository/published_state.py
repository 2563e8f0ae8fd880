"""The provider's verified view of the state that its bucket currently serves."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePosixPath

from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, TargetFile, Targets, Timestamp  # type: ignore[attr-defined]

from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import (
    TIMESTAMP_PATH,
    WITHDRAWN_PACKAGES_TARGET,
    Entitlement,
    ReleaseIndex,
    WithdrawnPackages,
    decrypt_licence,
    get_release_index_target,
    get_shard_target,
)
from hoplite_core.delivery.formats.roots import parse_root
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.delivery.repository.signing import LEDGER_STATE_FIELD, STATE_LIFETIME
from hoplite_core.delivery.repository.summary import SUMMARY_TARGET, LedgerSummary, ReleaseRow, RemovalRow, hash_name
from hoplite_core.errors import BucketError, VerificationError
from hoplite_core.storage.base import WritableBucket

MAX_METADATA_BYTES = 2**19


def get_target_path(file: TargetFile) -> str:
    """Return the bucket path of the TUF target `file`, whose file name is prefixed with its hash."""
    return f"targets/{file.get_prefixed_paths()[0]}"


def get_metadata_path(version: int, role: str) -> str:
    return f"metadata/{version}.{role}.json"


@dataclass(frozen=True)
class PublishedState:
    """The publication that a bucket's timestamp refers to.

    Expiry is ignored: an expired state still records what consumers were told.
    """

    bucket: WritableBucket
    timestamp: Timestamp

    @classmethod
    def read(cls, bucket: WritableBucket, roots: Sequence[bytes]) -> PublishedState | None:
        """Return None unless the timestamp is signed under the bucket's newest root, or a later one of `roots`."""
        try:
            metadata = Metadata[Timestamp].from_bytes(bucket.read(TIMESTAMP_PATH, MAX_METADATA_BYTES) or b"")
        except RepositoryError:
            return None
        for root in map(parse_root, reversed(roots)):
            with suppress(RepositoryError):
                root.verify_delegate(Timestamp.type, metadata.signed_bytes, metadata.signatures)
                return cls(bucket, metadata.signed)
            if bucket.get_etag(get_metadata_path(root.version, Root.type)) is not None:
                break
        return None

    @property
    def issued_at(self) -> datetime:
        return self.timestamp.expires - STATE_LIFETIME

    @property
    def ledger_state_id(self) -> str | None:
        """The ID of the ledger state that was published, or None if that ledger had format 1."""
        return self.timestamp.unrecognized_fields.get(LEDGER_STATE_FIELD)

    def is_ancestor_of(self, ledger: Ledger) -> bool:
        """Return whether `ledger` contains every change in this state."""
        if self.ledger_state_id is None:
            # Such a state hides its revocations even from the provider, so only the ledger that signed it is safe.
            return ledger.has_object(get_metadata_path(self.timestamp.version, Targets.type))
        return self.ledger_state_id in ledger.list_state_ids()

    def read_summary(self, ledger: Ledger, provider_secret_key: str) -> LedgerSummary:
        """Return the summary of the ledger that published this state, with the paths of the state's objects.

        Raises:
            BucketError: An object of the state is missing or damaged, or cannot be decrypted.
        """
        try:
            snapshot = Metadata[Snapshot].from_bytes(self._read_metadata(self.timestamp.snapshot_meta, Snapshot.type))
            content = self._read_metadata(snapshot.signed.meta["targets.json"], Targets.type)
            files = Metadata[Targets].from_bytes(content).signed.targets
            if self.ledger_state_id is None:
                summary = self._infer_summary(files, provider_secret_key)
            else:
                summary = self._decrypt_summary(files[SUMMARY_TARGET], [ledger.get_summary_key(), provider_secret_key])
            metadata_paths = [get_metadata_path(self.timestamp.version, role) for role in (Targets.type, Snapshot.type)]
            paths = [*summary.objects, *metadata_paths, *map(get_target_path, files.values())]
            removals = [*summary.removals, *self._infer_removals(summary, ledger)]
            return LedgerSummary.model_validate(dict(summary) | {"objects": paths, "removals": removals})
        except (RepositoryError, VerificationError, KeyError, ValueError) as error:
            raise BucketError(
                f"State {self.timestamp.version} in the bucket {self.bucket} is damaged, or is not encrypted to this "
                "workspace's keys. Run `hoplite publish` in the workspace that published it. If that is lost, "
                "repeat each later `revoke`, `withdraw` and `remove` here, "
                f"and delete {TIMESTAMP_PATH} from the bucket."
            ) from error

    def _decrypt_summary(self, file: TargetFile, secret_keys: Sequence[str]) -> LedgerSummary:
        ciphertext = self._read_target(file)
        for secret_key in secret_keys[:-1]:
            with suppress(VerificationError):
                return encryption.decrypt_document(LedgerSummary, ciphertext, secret_key, "The ledger summary")
        return encryption.decrypt_document(LedgerSummary, ciphertext, secret_keys[-1], "The ledger summary")

    def _infer_summary(self, files: dict[str, TargetFile], provider_secret_key: str) -> LedgerSummary:
        """Reconstruct the releases from the provider's own licence, for a state without a summary."""
        shard = self._read_target(files[get_shard_target(encryption.derive_public_key(provider_secret_key))])
        licence = decrypt_licence(shard, provider_secret_key)
        if licence is None:
            raise VerificationError("The state has no licence for the provider's own key.")
        releases = [
            row
            for name, entitlement in licence.hoplites.items()
            for row in self._infer_releases(files, name, entitlement)
        ]
        withdrawn_hashes = []
        if WITHDRAWN_PACKAGES_TARGET in files:
            content = self._read_target(files[WITHDRAWN_PACKAGES_TARGET])
            withdrawn_hashes = WithdrawnPackages.parse(content, "The list of withdrawn packages").packages
        return LedgerSummary(releases=releases, withdrawn_hashes=withdrawn_hashes)

    def _infer_removals(self, summary: LedgerSummary, ledger: Ledger) -> list[RemovalRow]:
        """Find removals that a format 1 ledger made without a record, and that `ledger` predates."""
        local = ledger.read_summary()
        if any(path.endswith(PurePosixPath(SUMMARY_TARGET).name) for path in local.objects):
            return []
        removals = []
        for name in ledger.list_names():
            releases = ledger.list_releases(name)
            hashes = {row.number: row.sha256 for row in summary.releases if row.name == name}
            is_same_hoplite = bool(hashes) and hashes.get(releases[0].number, "") in ("", releases[0].sha256)
            if is_same_hoplite or summary.get_removal(name).removal_count:
                continue
            # A removal deletes the packages at once. A stale copy that never knew the hoplite leaves them.
            paths = [release.object_path for release in releases if ledger.has_object(release.object_path)]
            if paths and not any(map(self.bucket.get_etag, paths)):
                removals.append(RemovalRow(hash_name(name), local.get_removal(name).removal_count + 1, 0))
        return removals

    def _infer_releases(self, files: dict[str, TargetFile], name: str, entitlement: Entitlement) -> list[ReleaseRow]:
        """Return a row for every number up to the last one known. Only installable releases have a target."""
        targets = {}
        if entitlement.current:
            ciphertext = self._read_target(files[get_release_index_target(entitlement.current)])
            index = encryption.decrypt_document(ReleaseIndex, ciphertext, entitlement.current.key, "The release index")
            targets = {entry.target.release: entry.target for entry in index.entries}
        last_number = max([*targets, *entitlement.withdrawn], default=0)
        return [
            ReleaseRow(
                name=name,
                number=number,
                withdrawn=number in entitlement.withdrawn,
                target=targets[number].path if number in targets else "",
                sha256=targets[number].sha256 if number in targets else "",
            )
            for number in range(1, last_number + 1)
        ]

    def _read_metadata(self, file: MetaFile, role: str) -> bytes:
        content = self.bucket.read(get_metadata_path(file.version, role), file.length or MAX_METADATA_BYTES) or b""
        file.verify_length_and_hashes(content)
        return content

    def _read_target(self, file: TargetFile) -> bytes:
        content = self.bucket.read(get_target_path(file), file.length) or b""
        file.verify_length_and_hashes(content)
        return content
