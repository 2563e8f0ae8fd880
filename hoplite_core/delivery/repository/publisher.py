"""Publishing a ledger to a bucket, as a TUF repository with consistent snapshots.

Consumers start from the timestamp. It is written after everything that it references, and only if no other publisher
has changed it meanwhile. Until then consumers see the complete previous state, so the publisher may crash at any point.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from tuf.api.metadata import Root, Snapshot, TargetFile, Targets  # type: ignore[attr-defined]

from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import (
    CATALOGUE_TARGET,
    TIMESTAMP_PATH,
    WITHDRAWN_PACKAGES_TARGET,
    Catalogue,
    Entitlement,
    Licence,
    ReleaseEntry,
    ReleaseIndex,
    WithdrawnPackages,
    encrypt_licences,
    get_release_index_target,
)
from hoplite_core.delivery.formats.roots import parse_root, verify_root
from hoplite_core.delivery.repository.ledger import Grant, Ledger, PrunedError, Release, select_champion
from hoplite_core.delivery.repository.published_state import (
    MAX_METADATA_BYTES,
    PublishedState,
    get_metadata_path,
    get_target_path,
)
from hoplite_core.delivery.repository.signing import MetadataSigner
from hoplite_core.delivery.repository.summary import SUMMARY_TARGET, LedgerSummary
from hoplite_core.errors import BucketError, StaleLedgerError, WriteConflictError
from hoplite_core.storage.base import WritableBucket

# How long an unreferenced object is kept. Every publication rewrites the licences and the summary, so they go sooner.
RETENTION_BY_PREFIX = {
    "": timedelta(days=14),
    "targets/licences/": timedelta(days=2),
    "targets/ledger/": timedelta(days=2),
}
_MAX_ATTEMPTS = 5
_CONCURRENT_REQUESTS = 8


def publish_ledger(
    ledger: Ledger,
    bucket: WritableBucket,
    *,
    keys_directory: Path,
    provider_key: str,
    now: datetime,
    listed: Collection[str] = (),
    repair: bool = True,
) -> None:
    """Sign and upload the ledger's current state, and then delete expired objects.

    Args:
        ledger: The ledger to publish.
        bucket: The destination.
        keys_directory: The directory of the signing keys. The first publication creates the keys.
        provider_key: The public key of the provider's own store, which is licensed for every hoplite.
        now: The time of signing.
        listed: The hoplites to include in the public catalogue.
        repair: Compare the packages that the bucket already has with the ledger's, and replace damaged ones.

    Raises:
        StaleLedgerError: The bucket has changes that the ledger lacks.
        BucketError: The bucket cannot be written, belongs to another workspace, or has a concurrent publisher.
    """
    for _ in range(_MAX_ATTEMPTS):
        if renewed_roots := check_ownership(ledger, bucket):
            ledger.add_roots(len(ledger.list_roots()) + 1, renewed_roots)
        publisher = _Publisher(ledger, bucket, MetadataSigner(keys_directory, ledger, now), now)
        try:
            publisher.publish(provider_key, listed, repair=repair)
        except WriteConflictError, PrunedError:
            continue
        _delete_expired_objects(ledger, bucket, now)
        return
    raise BucketError(
        f"Another publisher changed the bucket {bucket} during each of {_MAX_ATTEMPTS} attempts. "
        "Stop that publisher, and retry."
    )


def fetch_newer_roots(ledger: Ledger, bucket: WritableBucket) -> list[bytes]:
    """Return the valid TUF roots in `bucket` that follow the newest root in `ledger`.

    Raises:
        BucketError: The bucket's chain of roots is another workspace's, or has diverged from the ledger's.
    """

    def read_root(version: int) -> bytes:
        return bucket.read(get_metadata_path(version, Root.type), MAX_METADATA_BYTES) or b""

    local_roots = [parse_root(content) for content in ledger.list_roots()]
    # A damaged first root is repaired later. A valid one that is not the ledger's belongs to someone else.
    first_remote_root = verify_root(read_root(1))
    if first_remote_root and first_remote_root not in local_roots[:1]:
        raise BucketError(
            f"The bucket {bucket} belongs to another workspace, whose consumers would lose their updates. "
            "Set another url under [bucket] in hoplite.toml."
        )
    for version, (previous, local_root) in enumerate(pairwise(local_roots), start=2):
        if verify_root(read_root(version), previous) not in (None, local_root):
            raise BucketError(
                f"Root {version} in the bucket {bucket} differs from this workspace's: a copy of it has changed the "
                "keys. Continue from that copy, or from a backup that predates both changes."
            )
    newer_roots: list[bytes] = []
    root = local_roots[-1] if local_roots else None
    while root:
        content = read_root(root.version + 1)
        root = verify_root(content, previous=root)
        if root:
            newer_roots.append(content)
    return newer_roots


def check_ownership(ledger: Ledger, bucket: WritableBucket) -> list[bytes]:
    """Raise `BucketError` unless consumers still trust the ledger's keys. Return the root renewals that it lacks."""
    newer_roots = fetch_newer_roots(ledger, bucket)
    if any(parse_root(root).roles != parse_root(ledger.list_roots()[-1]).roles for root in newer_roots):
        raise BucketError(
            f"The keys of the bucket {bucket} were changed after this workspace was backed up, or by someone else. "
            "Restore a later backup, or run `hoplite keys rotate` with the current root key."
        )
    return newer_roots


def check_ancestry(ledger: Ledger, state: PublishedState | None) -> None:
    """Raise `StaleLedgerError` if publishing `ledger` could undo a change in `state`."""
    if state is None or state.is_ancestor_of(ledger):
        return
    hint = "Stop the other copy, and run `hoplite publish --take-over` here to adopt its changes."
    if state.ledger_state_id is None:
        hint += " That state does not list revocations: first repeat each `hoplite revoke` that this copy lacks."
    raise StaleLedgerError(
        f"The bucket {state.bucket} was published at {state.issued_at:%Y-%m-%d %H:%M} UTC from a ledger state that "
        f"this workspace lacks: it is a copy, or an older backup. {hint}"
    )


@dataclass(frozen=True)
class _LedgerSnapshot:
    """The content of one ledger state."""

    summary: LedgerSummary
    releases_by_name: dict[str, list[Release]]
    grants: list[Grant]

    @classmethod
    def read(cls, ledger: Ledger) -> _LedgerSnapshot:
        """Read a snapshot of `ledger`, and retry if the ledger changes during the read."""
        while True:
            summary = ledger.read_summary()
            names = sorted({row.name for row in summary.releases})
            snapshot = cls(summary, {name: ledger.list_releases(name) for name in names}, ledger.list_grants())
            if ledger.list_state_ids() == summary.state_ids:
                return snapshot


@dataclass(frozen=True)
class _Publisher:
    """One attempt to publish."""

    ledger: Ledger
    bucket: WritableBucket
    signer: MetadataSigner
    now: datetime

    def publish(self, provider_key: str, listed: Collection[str], *, repair: bool) -> None:
        # The ETag is read before the ledger, so the commit fails if anyone publishes a newer ledger state meanwhile.
        timestamp_etag = self.bucket.get_etag(TIMESTAMP_PATH)
        check_ancestry(self.ledger, PublishedState.read(self.bucket, self.signer.roots))
        version = self._reserve_version()
        snapshot = _LedgerSnapshot.read(self.ledger)
        documents = self._build_documents(snapshot, provider_key, listed)

        first_root, *later_roots = self.signer.roots
        self._ensure_object(get_metadata_path(1, Root.type), first_root)
        package_files = [
            self._upload_package(release, repair=repair)
            for releases in snapshot.releases_by_name.values()
            for release in releases
            if release.usable
        ]
        document_files = [TargetFile.from_data(target, content, ["sha256"]) for target, content in documents.items()]
        target_files = {file.path: file for file in (*package_files, *document_files)}
        signed = self.signer.sign_state(version, target_files, snapshot.summary.state_ids[-1])
        metadata_by_path = {
            get_metadata_path(version, Targets.type): signed.targets,
            get_metadata_path(version, Snapshot.type): signed.snapshot,
        }

        document_paths = [get_target_path(file) for file in document_files]
        self.ledger.mark_objects_used([*document_paths, *metadata_by_path], self.now)
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            list(pool.map(self.bucket.put, document_paths, documents.values()))
        for path, content in metadata_by_path.items():
            self.bucket.put_conditional(path, content, etag=None)
        self.bucket.put_conditional(TIMESTAMP_PATH, signed.timestamp, etag=timestamp_etag)

        # A root takes effect at once, so it is written after the metadata that its keys have signed.
        for root_version, root in enumerate(later_roots, start=2):
            self._ensure_object(get_metadata_path(root_version, Root.type), root)
        self.signer.delete_retired_keys()

    def _reserve_version(self) -> int:
        """Return a metadata version above the published one that neither the ledger nor the bucket has used."""
        published_version = self.signer.get_signed_version(self.bucket.read(TIMESTAMP_PATH, MAX_METADATA_BYTES))
        version = self.ledger.reserve_version(above=published_version)
        while self.bucket.get_etag(get_metadata_path(version, Targets.type)) is not None:
            version = self.ledger.reserve_version(above=version)
        return version

    def _build_documents(
        self, snapshot: _LedgerSnapshot, provider_key: str, listed: Collection[str]
    ) -> dict[str, bytes]:
        """Serialize every target other than the packages, by TUF target path."""
        summary = snapshot.summary
        documents = encrypt_licences(_build_licences(snapshot, provider_key, self.now))
        documents |= _build_indexes_and_catalogue(snapshot.releases_by_name, listed)
        if summary.withdrawn_hashes:
            withdrawn_packages = WithdrawnPackages(packages=sorted(summary.withdrawn_hashes))
            documents[WITHDRAWN_PACKAGES_TARGET] = withdrawn_packages.to_bytes()
        # A backup of a format 1 ledger has no summary key, and shares only `provider_key` with this ledger.
        summary_key = encryption.derive_public_key(self.ledger.get_summary_key())
        documents[SUMMARY_TARGET] = encryption.encrypt_document(summary, summary_key, provider_key)
        return documents

    def _upload_package(self, release: Release, *, repair: bool) -> TargetFile:
        target_file = TargetFile(release.size or 0, {"sha256": release.sha256}, release.target_path)
        path = get_target_path(target_file)
        self.ledger.mark_objects_used([path], self.now)
        if repair or self.bucket.get_etag(path) is None:
            self._ensure_object(path, self.ledger.read_ciphertext(release))
        return target_file

    def _ensure_object(self, path: str, content: bytes) -> None:
        """Write `content` to `path` if the object is missing or corrupt.

        The bytes are compared, because checksum algorithms differ between object stores.
        """
        stored_content = self.bucket.read(path, len(content))
        if stored_content is None:
            self.bucket.put_conditional(path, content, etag=None)
        elif stored_content != content:
            self.bucket.put(path, content)


def _build_licences(snapshot: _LedgerSnapshot, provider_key: str, now: datetime) -> dict[str, Licence]:
    """Return the licence of each public key that has or had a grant, and the provider's own."""
    withdrawn_numbers = defaultdict(list)
    for row in sorted(snapshot.summary.releases):
        if row.withdrawn:
            withdrawn_numbers[row.name].append(row.number)
    full_entitlements = {}
    for name, releases in snapshot.releases_by_name.items():
        champion = select_champion(releases)
        current = champion.target if champion else None
        full_entitlements[name] = Entitlement(current=current, withdrawn=withdrawn_numbers[name])

    entitlements_by_key: dict[str, dict[str, Entitlement]] = defaultdict(dict)
    for grant in snapshot.grants:
        entitlement = full_entitlements.get(grant.name) or Entitlement()
        if grant.is_valid_at(now):
            entitlement = entitlement.model_copy(update={"expires": grant.expires})
        else:
            entitlement = Entitlement(lapsed=True, withdrawn=entitlement.withdrawn)
        entitlements_by_key[grant.public_key][grant.name] = entitlement
    entitlements_by_key[provider_key] = full_entitlements
    return {
        public_key: Licence(issued=now, hoplites=entitlements)
        for public_key, entitlements in entitlements_by_key.items()
        if encryption.is_usable_key(public_key)  # `list_delivery_problems` reports the others
    }


def _build_indexes_and_catalogue(
    releases_by_name: Mapping[str, Sequence[Release]], listed: Collection[str]
) -> dict[str, bytes]:
    """Serialize each hoplite's release index and, unless it is empty, the catalogue, by TUF target path."""
    documents = {}
    listed_manifests = {}
    for name, releases in releases_by_name.items():
        entries = [
            ReleaseEntry(target=release.target, manifest=release.manifest)
            for release in reversed(releases)
            if release.usable
        ]
        if not entries:
            continue
        newest = entries[0]
        public_key = encryption.derive_public_key(newest.target.key)
        ciphertext = encryption.encrypt_document(ReleaseIndex(entries=entries), public_key)
        documents[get_release_index_target(newest.target)] = ciphertext
        if name in listed:
            listed_manifests[name] = newest.manifest
    if listed_manifests:
        documents[CATALOGUE_TARGET] = Catalogue(hoplites=listed_manifests).to_bytes()
    return documents


def _delete_expired_objects(ledger: Ledger, bucket: WritableBucket, now: datetime) -> None:
    """Delete from `bucket` the objects recorded in `ledger` whose retention period has ended at `now`."""
    expired_paths = {
        path
        for prefix, retention in RETENTION_BY_PREFIX.items()
        for path in ledger.list_objects_unused_since(now - retention, prefix)
    }
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        list(pool.map(bucket.delete, expired_paths))
    ledger.delete_object_records(expired_paths)
