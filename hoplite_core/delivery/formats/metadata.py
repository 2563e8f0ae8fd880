"""The documents in the TUF repository other than packages, and their paths in the bucket.

    metadata/N.ROLE.json, timestamp.json    TUF metadata
    targets/licences/HASH.XX.json           a shard of `Licence`s, each encrypted to one consumer
    targets/cards/HASH.RANDOM.age           the `ReleaseIndex` of one hoplite
    targets/HASH.catalogue.json             the `Catalogue`
    targets/HASH.recalls.json               the `WithdrawnPackages`

A "target" is a path in TUF's targets metadata. TUF prefixes its file name with the content's HASH in the bucket.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AwareDatetime, Base64Bytes, Field

from hoplite_core.delivery.formats.encryption import decrypt_document, derive_public_key, encrypt_document
from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.utils.schema import FrozenModel, VersionedDocument

TIMESTAMP_PATH = "metadata/timestamp.json"
CATALOGUE_TARGET = "catalogue.json"
WITHDRAWN_PACKAGES_TARGET = "recalls.json"


class ReleaseTarget(FrozenModel):
    """What a consumer needs to download, verify and decrypt the package of one release."""

    release: int
    path: Annotated[str, Field(alias="target")]
    """The package's TUF target."""
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    """The hash of the encrypted package."""
    key: str = Field(repr=False)
    """The age secret key that decrypts the package."""


class Entitlement(FrozenModel):
    """The entry of one hoplite in a licence."""

    lapsed: bool = False
    """Whether the grant is revoked or has expired. A lapsed entitlement has only `withdrawn`."""
    expires: AwareDatetime | None = None
    current: ReleaseTarget | None = None
    """The champion, or None if no release is available."""
    withdrawn: list[int] = Field(default_factory=list)
    """The numbers of the withdrawn releases."""


class Licence(VersionedDocument):
    """The entitlements of one consumer, by hoplite name. Every publication issues it again."""

    issued: AwareDatetime
    hoplites: dict[str, Entitlement]


class _LicenceShard(VersionedDocument):
    """Encrypted licences by the hash of their public key. Sharding keeps the signed targets metadata small."""

    licences: dict[str, Base64Bytes]


class ReleaseEntry(FrozenModel):
    """One release in a `ReleaseIndex`."""

    target: Annotated[ReleaseTarget, Field(alias="offer")]
    manifest: Manifest


class ReleaseIndex(VersionedDocument):
    """The installable releases of one hoplite, newest first. It is encrypted to the newest release's key."""

    entries: Annotated[list[ReleaseEntry], Field(alias="editions", min_length=1)]


class Catalogue(VersionedDocument):
    """The manifests of the listed hoplites' champions. It is signed, but not encrypted."""

    hoplites: dict[str, Manifest] = Field(default_factory=dict)


class WithdrawnPackages(VersionedDocument):
    """The SHA-256 of each withdrawn package of a removed hoplite, which no licence mentions any more."""

    packages: list[str]


def get_release_index_target(newest: ReleaseTarget) -> str:
    """Return the TUF target of the release index whose first entry is `newest`."""
    return f"cards/{PurePosixPath(newest.path).name}"


def get_shard_target(public_key: str) -> str:
    """Return the TUF target of the shard that holds the licence of `public_key`."""
    return f"licences/{_hash_public_key(public_key)[:2]}.json"


def encrypt_licences(licence_by_public_key: Mapping[str, Licence]) -> dict[str, bytes]:
    """Encrypt each licence in `licence_by_public_key` to its key, and return the serialized shards by TUF target."""
    shards: dict[str, dict[str, bytes]] = defaultdict(dict)
    for public_key in sorted(licence_by_public_key, key=_hash_public_key):
        ciphertext = encrypt_document(licence_by_public_key[public_key], public_key)
        shards[get_shard_target(public_key)][_hash_public_key(public_key)] = base64.b64encode(ciphertext)
    return {target: _LicenceShard(licences=licences).to_bytes() for target, licences in shards.items()}


def decrypt_licence(shard: bytes, secret_key: str) -> Licence | None:
    """Return the licence for `secret_key` from a serialized shard, or None if the shard has none.

    Raises:
        VerificationError: The shard or the licence is malformed, or the licence cannot be decrypted.
    """
    licences = _LicenceShard.parse(shard, "The licence shard").licences
    ciphertext = licences.get(_hash_public_key(derive_public_key(secret_key)))
    return None if ciphertext is None else decrypt_document(Licence, ciphertext, secret_key, "The licence")


def _hash_public_key(public_key: str) -> str:
    return hashlib.sha256(public_key.encode()).hexdigest()
