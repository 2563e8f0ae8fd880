"""The provider's private keys, and the TUF metadata that they sign: the chain of roots, and each publication.

The root role may be offline. The targets, snapshot and timestamp roles are online, and sign every publication.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.signer import CryptoSigner, Key  # type: ignore[attr-defined]
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, TargetFile, Targets, Timestamp  # type: ignore[attr-defined]

from hoplite_core.delivery.formats.roots import parse_root
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import exists, iter_matching_paths, wrap_os_errors, write_atomically

PASSPHRASE_VARIABLE = "HOPLITE_ROOT_PASSPHRASE"
ROOT_LIFETIME = timedelta(days=365)
ROOT_RENEWAL_WINDOW = timedelta(days=60)
STATE_LIFETIME = timedelta(days=7)
ONLINE_ROLES = (Targets.type, Snapshot.type, Timestamp.type)
LEDGER_STATE_FIELD = "x-hoplite-ledger-state"
RENEW_HINT = "Run `hoplite keys renew --root-key FILE`."

logger = logging.getLogger(__name__)


class Keyring:
    """The private keys in `directory`, and any offline root keys. A key is identified by its ID, not its file name."""

    def __init__(self, directory: Path, offline_key_files: Iterable[Path] = ()) -> None:
        self.directory = directory
        self._signer_by_file = {path: _read_private_key(path) for path in offline_key_files}
        for path in iter_matching_paths(directory, "*.pem"):
            with suppress(HopliteError):  # an unreadable key is reported only when a role lacks it
                self._signer_by_file[path] = _read_private_key(path)

    def list_signers(self, role: str, roots: Iterable[Root]) -> list[CryptoSigner]:
        """Return the available keys that any of `roots` trusts for `role`."""
        trusted_ids = {keyid for root in roots for keyid in root.roles[role].keyids}
        signer_by_id = {signer.public_key.keyid: signer for signer in self._signer_by_file.values()}
        return [signer_by_id[keyid] for keyid in sorted(trusted_ids & signer_by_id.keys())]

    def meets_threshold(self, role: str, root: Root) -> bool:
        return len(self.list_signers(role, [root])) >= root.roles[role].threshold

    def create_key(self, role: str) -> Key:
        """Generate an unencrypted key in the directory, as ROLE.pem or ROLE-N.pem, and return its public key."""
        with wrap_os_errors(self.directory):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.directory / f"{role}.pem"
        suffix_number = 1
        while exists(path):
            suffix_number += 1
            path = self.directory / f"{role}-{suffix_number}.pem"
        return self._generate_key_file(path, passphrase=b"")

    def create_offline_key(self, path: Path) -> Key:
        """Generate a root key in `path`, encrypted if a passphrase is set, and return its public key."""
        return self._generate_key_file(path, _get_passphrase())

    def delete_retired_keys(self, roots: Sequence[Root]) -> None:
        """Delete from `self.directory` the keys that an earlier root in `roots` trusts and the newest does not."""
        retired_ids = {keyid for root in roots for keyid in root.keys} - roots[-1].keys.keys()
        for path, signer in self._signer_by_file.items():
            if path.parent == self.directory and signer.public_key.keyid in retired_ids:
                path.unlink(missing_ok=True)

    def _generate_key_file(self, path: Path, passphrase: bytes) -> Key:
        private_key = Ed25519PrivateKey.generate()
        algorithm = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        pem = private_key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, algorithm)
        with wrap_os_errors(path):
            write_atomically(path, pem, private=True)
        self._signer_by_file[path] = CryptoSigner(private_key)
        return self._signer_by_file[path].public_key


@dataclass(frozen=True)
class SignedMetadata:
    """The serialized metadata of one publication. Each of the three contains the hash of the previous one."""

    targets: bytes
    snapshot: bytes
    timestamp: bytes


class MetadataSigner:
    """Signs publications with the online keys in `keys_directory`.

    The constructor creates the keys and the first root if the ledger has none, and renews a root that expires soon.

    Attributes:
        roots: The ledger's serialized roots, oldest first.
    """

    def __init__(self, keys_directory: Path, ledger: Ledger, now: datetime) -> None:
        self._keyring = Keyring(keys_directory)
        self._now = now
        ensure_root(self._keyring, ledger, now)
        root = get_current_root(ledger)
        check_online_keys(self._keyring, root)
        if root.is_expired(now + ROOT_RENEWAL_WINDOW):
            self._renew_root(ledger, root)
        self.roots = ledger.list_roots()
        self._root_chain = [parse_root(content) for content in self.roots]

    def sign_state(self, version: int, files: Mapping[str, TargetFile], ledger_state_id: str) -> SignedMetadata:
        """Sign the targets, snapshot and timestamp metadata for `files`.

        Replaced keys sign as well while they exist, because consumers cannot fetch the new root yet.
        """
        expires = self._now + STATE_LIFETIME
        targets = self._sign_role(Targets(version, expires=expires, targets=dict(files)))
        targets_meta = MetaFile.from_data(version, targets, ["sha256"])
        snapshot = self._sign_role(Snapshot(version, expires=expires, meta={"targets.json": targets_meta}))
        timestamp = Timestamp(
            version,
            expires=expires,
            snapshot_meta=MetaFile.from_data(version, snapshot, ["sha256"]),
            unrecognized_fields={LEDGER_STATE_FIELD: ledger_state_id},
        )
        return SignedMetadata(targets, snapshot, self._sign_role(timestamp))

    def get_signed_version(self, timestamp: bytes | None) -> int:
        """Return the version of `timestamp` if the current keys signed it, and otherwise 0."""
        try:
            metadata = Metadata[Timestamp].from_bytes(timestamp or b"")
            self._root_chain[-1].verify_delegate(Timestamp.type, metadata.signed_bytes, metadata.signatures)
        except RepositoryError:
            return 0
        return metadata.signed.version

    def delete_retired_keys(self) -> None:
        """Delete the replaced keys. Call this only after all of `roots` are in the bucket."""
        self._keyring.delete_retired_keys(self._root_chain)

    def _sign_role(self, payload: Targets | Snapshot | Timestamp) -> bytes:
        return _sign_metadata(payload, self._keyring.list_signers(payload.type, self._root_chain))

    def _renew_root(self, ledger: Ledger, root: Root) -> None:
        if self._keyring.meets_threshold(Root.type, root):
            ledger.add_roots(root.version + 1, [sign_next_root(self._keyring, ledger.list_roots()[-1], self._now)])
        elif root.is_expired(self._now):
            raise HopliteError(f"The trust root expired on {root.expires.date()}, and its key is offline. {RENEW_HINT}")
        else:
            logger.warning("The trust root expires on %s. %s", root.expires.date(), RENEW_HINT)


def ensure_root(keyring: Keyring, ledger: Ledger, now: datetime) -> None:
    """Create a key for each role and the first root, unless `ledger` has a root."""
    if ledger.list_roots():
        return
    root = Root(expires=now + ROOT_LIFETIME, consistent_snapshot=True)
    for role in (Root.type, *ONLINE_ROLES):
        root.add_key(keyring.create_key(role), role)
    ledger.add_roots(1, [_sign_metadata(root, keyring.list_signers(Root.type, [root]))])


def sign_next_root(
    keyring: Keyring,
    previous_content: bytes,
    now: datetime,
    new_keys: Mapping[str, Sequence[Key]] | None = None,
    threshold: int | None = None,
) -> bytes:
    """Return the next root, signed by both the previous and its own root keys.

    Args:
        keyring: The private root keys.
        previous_content: The serialized current root.
        now: The start of the new root's lifetime.
        new_keys: By role, the keys that replace all of that role's keys.
        threshold: The number of root keys that must sign later roots. By default it is unchanged.
    """
    previous = parse_root(previous_content)
    root = parse_root(previous_content)
    root.version += 1
    root.expires = now + ROOT_LIFETIME
    if threshold:
        root.roles[Root.type].threshold = threshold
    for role, keys in (new_keys or {}).items():
        for keyid in previous.roles[role].keyids:
            root.revoke_key(keyid, role)
        for key in keys:
            root.add_key(key, role)
    return _sign_metadata(root, keyring.list_signers(Root.type, [previous, root]))


def get_current_root(ledger: Ledger) -> Root:
    return parse_root(ledger.list_roots()[-1])


def check_online_keys(keyring: Keyring, root: Root) -> None:
    """Raise `HopliteError` unless `keyring` can sign for every online role of `root`."""
    for role in ONLINE_ROLES:
        if not keyring.meets_threshold(role, root):
            raise HopliteError(
                f"Publishing needs the {role} key that consumers trust, and {keyring.directory} has no readable copy. "
                "Restore it, or replace it with `hoplite keys rotate`."
            )


def _sign_metadata(payload: Any, signers: Iterable[CryptoSigner]) -> bytes:
    metadata = Metadata(payload)
    for signer in signers:
        metadata.sign(signer, append=True)
    return metadata.to_bytes()


def _read_private_key(path: Path) -> CryptoSigner:
    with wrap_os_errors(path):
        pem = path.read_bytes()
    is_encrypted = b"ENCRYPTED PRIVATE KEY" in pem
    try:
        return CryptoSigner(serialization.load_pem_private_key(pem, _get_passphrase() if is_encrypted else None))
    except TypeError, ValueError, UnsupportedAlgorithm:
        hint = f"Set {PASSPHRASE_VARIABLE} to its passphrase." if is_encrypted else "Use a file from `hoplite keys`."
        raise HopliteError(f"Cannot read a private key from {path}. {hint}") from None


def _get_passphrase() -> bytes:
    return os.fsencode(os.environ.get(PASSPHRASE_VARIABLE, ""))
