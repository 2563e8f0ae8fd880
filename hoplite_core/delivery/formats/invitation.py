"""The invitation: the file that tells a consumer where the bucket is and which TUF root to trust."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import Base64Bytes

from hoplite_core.delivery.formats.encryption import decrypt_document, encrypt_document
from hoplite_core.errors import VerificationError
from hoplite_core.storage.base import BucketAddress, Credentials
from hoplite_core.utils.filesystem import wrap_os_errors
from hoplite_core.utils.schema import VersionedDocument
from hoplite_core.utils.text import decode_unicode

MAX_INVITATION_BYTES = 2**20


class Invitation(VersionedDocument):
    """A consumer's trust anchor. It is not secret, but it must reach the consumer unaltered."""

    public_key: str | None
    """The consumer's key, or None in an invitation that gives access only to the catalogue."""
    bucket: BucketAddress
    provider: str
    """The SHA-256 of the provider's first root, which identifies the provider."""
    root: str
    """The provider's newest TUF root at the time of writing. The client follows the chain of roots from it."""
    credentials: Base64Bytes | None = None
    """S3 credentials, encrypted to `public_key`."""

    @classmethod
    def create(
        cls,
        roots: Sequence[bytes],
        bucket: BucketAddress,
        public_key: str | None = None,
        credentials: Credentials | None = None,
    ) -> Invitation:
        """Create an invitation from the provider's signed `roots`, oldest first."""
        encrypted_credentials = None
        if credentials and public_key:
            encrypted_credentials = base64.b64encode(encrypt_document(credentials, public_key))
        return cls(
            public_key=public_key,
            bucket=bucket,
            provider=hashlib.sha256(roots[0]).hexdigest(),
            root=roots[-1].decode(),
            credentials=encrypted_credentials,
        )

    @classmethod
    def read(cls, path: Path) -> Invitation:
        """Read an invitation file in any Unicode encoding. Raise `VerificationError` if it is malformed."""
        hint = "Use the file that the provider's `hoplite grant` wrote."
        with wrap_os_errors(path), path.open("rb") as file:
            content = file.read(MAX_INVITATION_BYTES + 1)
        if len(content) > MAX_INVITATION_BYTES:
            raise VerificationError(
                f"{path} is too large to be an invitation: the limit is {MAX_INVITATION_BYTES >> 20} MiB. {hint}"
            )
        return cls.parse(decode_unicode(content, path).encode(), f"The invitation {path}", hint)

    def decrypt_credentials(self, secret_key: str) -> Credentials | None:
        """Return the S3 credentials, if there are any. Raise `VerificationError` if they cannot be decrypted."""
        if not self.credentials:
            return None
        return decrypt_document(Credentials, self.credentials, secret_key, "The invitation's S3 access key")
