import base64
import json
from datetime import UTC, datetime

import pytest

from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import (
    Entitlement,
    Licence,
    decrypt_licence,
    encrypt_licences,
    get_shard_target,
)
from hoplite_core.errors import VerificationError
from tests.support.delivery import NAME


def test_encrypt_licences_pads_and_requires_consumer_key():
    secret_key = encryption.generate_secret_key()
    public_key = encryption.derive_public_key(secret_key)
    other_secret_key = encryption.generate_secret_key()
    licence = Licence(issued=datetime.now(UTC), hoplites={NAME: Entitlement()})

    shard = encrypt_licences({public_key: licence})[get_shard_target(public_key)]

    assert decrypt_licence(shard, secret_key) == licence
    assert decrypt_licence(shard, other_secret_key) is None
    (ciphertext,) = map(base64.b64decode, json.loads(shard)["licences"].values())
    assert len(encryption.decrypt_bytes(ciphertext, secret_key, "The licence")) == 1024
    with pytest.raises(VerificationError, match="The licence"):
        encryption.decrypt_bytes(ciphertext, other_secret_key, "The licence")
