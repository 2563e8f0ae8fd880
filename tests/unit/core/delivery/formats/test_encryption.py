"""Detecting low-order public keys, which age parses but cannot encrypt to."""

import base64

import pytest

from hoplite_core.delivery.formats import encryption

FIELD_PRIME = 2**255 - 19
ORDER_8_POINTS = [
    325606250916557431795983626356110631294008115727848805560023387167927233504,
    39382357235489614581723060781553021112529911719440698176882885853963445705823,
]


@pytest.mark.parametrize("high_bit", [0, 2**255])
@pytest.mark.parametrize("point", [0, 1, FIELD_PRIME - 1, FIELD_PRIME, FIELD_PRIME + 1, *ORDER_8_POINTS])
def test_is_usable_key_rejects_low_order_point(point, high_bit):
    to_bech32 = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", "qpzry9x8gf2tvdw0s3jn54khce6mua7l", "=")
    payload = base64.b32encode((point + high_bit).to_bytes(32, "little")).decode().translate(to_bech32)
    assert not encryption.is_usable_key(f"age1{payload}qqqqqq")  # the checksum is not read


def test_is_usable_key_accepts_generated_keys():
    assert all(
        encryption.is_usable_key(encryption.derive_public_key(encryption.generate_secret_key())) for _ in range(200)
    )
