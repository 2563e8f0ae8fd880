import pytest

from hoplite_core.delivery.client.verification import decrypt_package
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import ReleaseTarget
from hoplite_core.errors import VerificationError
from tests.support.delivery import NAME, make_package


@pytest.mark.parametrize(("name", "release"), [("other", 1), (NAME, 2)])
def test_decrypt_package_rejects_other_release(name, release):
    secret_key = encryption.generate_secret_key()
    ciphertext = encryption.encrypt_bytes(
        make_package(release, name).to_zip(), encryption.derive_public_key(secret_key)
    )
    target = ReleaseTarget(release=1, path="", sha256="0" * 64, key=secret_key)
    with pytest.raises(VerificationError, match=f"release {release} of '{name}'"):
        decrypt_package(ciphertext, NAME, target)
