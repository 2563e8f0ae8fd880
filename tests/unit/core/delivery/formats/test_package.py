"""Serializing and parsing packages and manifests."""

import json

import numpy as np
import pytest

from hoplite_core.delivery.formats.package import Manifest, Package
from hoplite_core.errors import VerificationError
from tests.support.delivery import flip_bit, make_package


def test_from_zip_round_trips():
    package = make_package(classes=["Vorfahrt gewähren", "止まれ", "[red]"])
    parsed = Package.from_zip(package.to_zip())
    assert parsed.manifest == package.manifest
    assert parsed.model == package.model
    np.testing.assert_array_equal(parsed.canary_images, package.canary_images)
    np.testing.assert_array_equal(parsed.canary_logits, package.canary_logits)


def test_from_zip_rejects_or_ignores_any_flipped_bit():
    package = make_package()
    content = package.to_zip()
    rejected_count = 0
    for index in range(len(content)):
        try:
            parsed = Package.from_zip(flip_bit(content, index))
        except VerificationError:
            rejected_count += 1
        else:
            assert parsed.manifest == package.manifest
            assert parsed.model == package.model
    assert rejected_count > len(content) / 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("shape", [2, 8, 8]),
        ("shape", [3, 0, 8]),
        ("classes", []),
        ("framing", {"resize": 10**6, "crop": None}),
        ("clean_accuracy", 87.5),
    ],
)
def test_manifest_parse_names_invalid_key(key, value):
    content = json.dumps(make_package().manifest.model_dump() | {key: value}).encode()
    with pytest.raises(VerificationError, match=f"at '{key}"):
        Manifest.parse(content, "The package")


def test_manifest_parse_ignores_unknown_keys():
    manifest = make_package().manifest
    content = json.dumps(manifest.model_dump() | {"future_key": "…"}).encode()
    assert Manifest.parse(content, "The package") == manifest
