"""The checks that a package must pass before it is installed.

1. `TufClient.download_package` checks its length and hash against the signed TUF metadata, and that hash against the
   licence.
2. `decrypt_package` decrypts and parses it, and checks that it is the release that the licence names.
3. `verify_package` also runs its canary.

Each time an installed package is read, `has_expected_hash` and `decrypt_package` check it again.
"""

import hashlib

from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import ReleaseTarget
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.inference.session import SINGLE_THREAD_CONFIG
from hoplite_core.errors import VerificationError


def verify_package(ciphertext: bytes, name: str, target: ReleaseTarget) -> Package:
    """Decrypt `ciphertext`, and run the package's canary on the CPU.

    The hash of `ciphertext` is already verified: by `TufClient.download_package` against the signed metadata or, for
    an installed package, by `has_expected_hash`.

    Raises:
        VerificationError: `decrypt_package` fails, or the model does not reproduce the canary's outputs.
    """
    from hoplite_core.delivery.inference.model import Model  # slow to import, and most commands run no model

    package = decrypt_package(ciphertext, name, target)
    Model(package, SINGLE_THREAD_CONFIG).check_canary()
    return package


def decrypt_package(ciphertext: bytes, name: str, target: ReleaseTarget) -> Package:
    """Decrypt a package in memory, and check that it is release `target.release` of the hoplite `name`.

    Raises:
        VerificationError: The package cannot be decrypted, is malformed, or is another release.
    """
    package = Package.from_zip(encryption.decrypt_bytes(ciphertext, target.key, f"The package of {name!r}"))
    if package.manifest.name != name or package.manifest.release != target.release:
        raise VerificationError(
            f"The licence names release {target.release} of {name!r}, but the package contains "
            f"{package.manifest.title}. Contact the provider."
        )
    return package


def has_expected_hash(ciphertext: bytes, target: ReleaseTarget) -> bool:
    return hashlib.sha256(ciphertext).hexdigest() == target.sha256
