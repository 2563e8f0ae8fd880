"""The JSON keys that installed consumers and existing ledgers depend on.

Readers ignore unknown keys and most fields have defaults, so a renamed key would fail silently. Only add keys here.
"""

import json

import pytest

from hoplite_core.delivery.client.state import CatalogueCache, ClientState
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.metadata import Catalogue, Licence, ReleaseIndex, WithdrawnPackages
from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.delivery.repository.summary import LedgerSummary
from hoplite_core.storage.base import Credentials

SHA256 = "ab" * 32
RELEASE_TARGET = {"release": 2, "target": "packages/random.age", "sha256": SHA256, "key": "secret"}
ENTITLEMENT = {"lapsed": True, "expires": "2030-01-01T00:00:00Z", "current": RELEASE_TARGET, "withdrawn": [1]}
LICENCE = {"format": 1, "issued": "2027-01-01T00:00:00Z", "hoplites": {"signs": ENTITLEMENT}}
MANIFEST = {
    "format": 1,
    "name": "signs",
    "release": 2,
    "classes": ["stop", "yield"],
    "shape": [3, 8, 6],
    "framing": {"resize": 10, "crop": [8, 6], "interpolation": "bicubic"},
    "pixel_ranges": None,
    "threats": ["Linf 8/255"],
    "defences": ["jpeg"],
    "defence_settings": {"jpeg": {"quality": 75}},
    "clean_accuracy": 0.75,
    "robust_accuracy": 0.5,
    "certified_accuracy": {"Linf 8/255": 0.25},
    "with_rejection": {"stated_false_positive_rate": 0.05, "false_positive_rate": 0.04, "robust_accuracy": 0.4},
    "images": 100,
    "notes": "Retrained.",
    "warnings": ["Few images."],
}
INVITATION = {
    "format": 1,
    "public_key": "age1example",
    "bucket": {"url": "s3://models", "endpoint_url": "http://127.0.0.1:1", "region": "eu-west-1"},
    "provider": SHA256,
    "root": "{}",
    "credentials": "c2VjcmV0",
}
CLIENT_STATE = {
    "format": 1,
    "licence": LICENCE,
    "installed": {"signs": [RELEASE_TARGET]},
    "pinned": ["signs"],
    "recalled": [SHA256],
    "warnings": {SHA256: ["Few images."]},
}
LEDGER_SUMMARY = {
    "format": 1,
    "state_ids": ["state"],
    "releases": [["signs", 2, True, "packages/random.age", SHA256]],
    "grants": [["age1example", "signs", "acme", None, "2030-01-01T00:00:00+00:00"]],
    "revocations": [["id", "acme", None]],
    "removals": [[SHA256, 1, 2]],
    "recalls": [SHA256],
    "objects": ["metadata/1.targets.json"],
}
RELEASE_RECORD = {
    "cycle": "run-1",
    "weights_sha256": SHA256,
    "learned_sha256": SHA256,
    "bests": {"clean": 1},
    "earlier_bests": {"Linf 8/255": 1},
    "winner": "jpeg",
    "attacks": ["plugin"],
    "field": ["batch"],
    "validation": 0.5,
    "training_images": 10,
    "class_sizes": {"stop": 10},
}
DOCUMENTS = [
    (Manifest, MANIFEST),
    (Licence, LICENCE),
    (ReleaseIndex, {"format": 1, "editions": [{"offer": RELEASE_TARGET, "manifest": MANIFEST}]}),
    (Catalogue, {"format": 1, "hoplites": {"signs": MANIFEST}}),
    (WithdrawnPackages, {"format": 1, "packages": [SHA256]}),
    (Invitation, INVITATION),
    (Credentials, {"format": 1, "access_key": "access", "secret_key": "secret"}),
    (ClientState, CLIENT_STATE),
    (CatalogueCache, {"format": 1, "listed": {"signs": MANIFEST}, "licensed": {"signs": [MANIFEST]}}),
    (LedgerSummary, LEDGER_SUMMARY),
    (ReleaseRecord, RELEASE_RECORD),
]


@pytest.mark.parametrize(("model_type", "stored"), DOCUMENTS, ids=[model_type.__name__ for model_type, _ in DOCUMENTS])
def test_round_trip_preserves_stored_keys(model_type, stored):
    assert json.loads(model_type.model_validate_json(json.dumps(stored), by_name=False).model_dump_json()) == stored
