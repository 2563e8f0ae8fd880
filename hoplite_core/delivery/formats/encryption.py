"""age encryption with X25519 keys, in the text encoding that the `age` program reads and writes."""

import base64

import pyrage
from pyrage import x25519

from hoplite_core.errors import UsageError, VerificationError
from hoplite_core.utils.schema import VersionedDocument

_PADDING_BYTES = 1024
# Every low-order point starts with one of the bytes 00, 01, 5f, e0, ec, ed and ee. Other keys skip the slow exchange.
_LOW_ORDER_PREFIXES = ("age1q", "age1t", "age1u", "age1a")
_BECH32_CHECKSUM_LENGTH = 6
_BECH32_TO_BASE32 = str.maketrans("qpzry9x8gf2tvdw0s3jn54khce6mua7l", "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567")


def generate_secret_key() -> str:
    return str(x25519.Identity.generate())


def derive_public_key(secret_key: str) -> str:
    """Return the public key of `secret_key`. Raise `ValueError` if that is not an age secret key."""
    try:
        return str(x25519.Identity.from_str(secret_key).to_public())
    except pyrage.IdentityError:
        raise ValueError("secret_key is not an age secret key") from None


def parse_public_key(text: str) -> str:
    """Validate `text` as a public key and return the canonical encoding.

    Raises:
        UsageError: `text` is not a usable public key. The message omits invalid text, which may be a secret key.
    """
    hint = "Use the line that `hoplite keygen` prints for the consumer."
    try:
        public_key = str(x25519.Recipient.from_str(text.strip()))
    except pyrage.RecipientError:
        raise UsageError(f"public_key is not an age public key, which starts with age1. {hint}") from None
    if not is_usable_key(public_key):
        raise UsageError(
            f"The public key {public_key} is a low-order X25519 point, so nothing can be encrypted to it. {hint}"
        )
    return public_key


def is_usable_key(public_key: str) -> bool:
    """Return whether a canonical `public_key` yields a shared secret. `encrypt_bytes` panics on one that does not."""
    if not public_key.startswith(_LOW_ORDER_PREFIXES):
        return True
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

    payload = public_key.removeprefix("age1")[:-_BECH32_CHECKSUM_LENGTH]
    point = base64.b32decode(payload.translate(_BECH32_TO_BASE32) + "====")
    try:
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(point))
    except ValueError:
        return False
    return True


def encrypt_bytes(plaintext: bytes, *public_keys: str) -> bytes:
    """Encrypt `plaintext` so that the secret key of any of `public_keys` decrypts it."""
    return bytes(pyrage.encrypt(plaintext, [x25519.Recipient.from_str(key) for key in public_keys]))


def decrypt_bytes(ciphertext: bytes, secret_key: str, subject: str) -> bytes:
    """Decrypt `ciphertext`. Raise `VerificationError`, with a message that starts with `subject`, if that fails."""
    try:
        return bytes(pyrage.decrypt(ciphertext, [x25519.Identity.from_str(secret_key)]))
    except pyrage.DecryptError, pyrage.IdentityError, OSError:
        raise VerificationError(f"{subject} cannot be decrypted with its key. Contact the provider.") from None


def encrypt_document(document: VersionedDocument, *public_keys: str) -> bytes:
    """Serialize and encrypt `document`. Padding to whole KiB hides the length of names, and small changes."""
    plaintext = document.to_bytes()
    padding = b" " * (-len(plaintext) % _PADDING_BYTES)
    return encrypt_bytes(plaintext + padding, *public_keys)


def decrypt_document[D: VersionedDocument](
    document_type: type[D], ciphertext: bytes, secret_key: str, subject: str
) -> D:
    """Decrypt and parse a document. Raise `VerificationError`, with a message that starts with `subject`."""
    return document_type.parse(decrypt_bytes(ciphertext, secret_key, subject), subject)
