"""Fuzzing the parsers of untrusted input. Each must return a valid value or raise its documented error."""

import base64
import json
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hoplite.server.protocol import RequestError, parse_request
from hoplite_core.delivery.client.state import ClientState
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.metadata import (
    Catalogue,
    Entitlement,
    Licence,
    ReleaseEntry,
    ReleaseIndex,
    ReleaseTarget,
    decrypt_licence,
    encrypt_licences,
)
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.inference.model import Model
from hoplite_core.errors import UsageError, VerificationError
from hoplite_core.images.types import ImageDecodeError
from hoplite_core.storage.base import BucketAddress
from tests.support.delivery import NAME, RED_IMAGE, SHAPE, make_package
from tests.support.server import encode_image

SECRET_KEY = encryption.generate_secret_key()
PACKAGE = make_package()
MODEL = Model(PACKAGE)
TARGET = ReleaseTarget(release=1, path="packages/a.age", sha256="0" * 64, key=SECRET_KEY)
LICENCE = Licence(issued=datetime(2027, 1, 1, tzinfo=UTC), hoplites={NAME: Entitlement(current=TARGET, withdrawn=[2])})
DOCUMENTS = [
    PACKAGE.manifest,
    LICENCE,
    ClientState(licence=LICENCE, installed={NAME: [TARGET]}, pinned=[NAME]),
    ReleaseIndex(entries=[ReleaseEntry(target=TARGET, manifest=PACKAGE.manifest)]),
    Catalogue(hoplites={NAME: PACKAGE.manifest}),
    Invitation.create([b"{}"], BucketAddress(url="bucket")),
]
PNG_BYTES = encode_image(RED_IMAGE)
REQUESTS = [
    ({"shape": [1, *SHAPE], "datatype": "FP32", "data": [0.5] * 144}, b""),
    ({"shape": [1, 1, 2, 2], "datatype": "UINT8", "data": [[[[0, 1], [2, 3]]]]}, b""),
    ({"shape": [1], "datatype": "BYTES", "data": [base64.b64encode(PNG_BYTES).decode()]}, b""),
    ({"shape": [1, *SHAPE], "datatype": "FP16", "parameters": {"binary_data_size": 288}}, bytes(288)),
    (
        {"shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": len(PNG_BYTES) + 4}},
        bytes([len(PNG_BYTES), 0, 0, 0]) + PNG_BYTES,
    ),
]
EDGE_CASE_VALUES = st.sampled_from(
    [0, -1, 1, 2**31, 2**63, 10**400, 1e308, "", "\ud800", "BYTES", "0001-01-01T00:00:00+23:59"]
)
JSON_VALUES = st.recursive(
    EDGE_CASE_VALUES | st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda children: st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=3), children, max_size=2),
    max_leaves=5,
)
FUZZING_SETTINGS = settings(max_examples=300)


@st.composite
def mutate_json_value(draw, value):
    """Replace or delete one nested part of `value`."""
    is_nonempty_container = isinstance(value, dict | list) and value
    if not is_nonempty_container or draw(st.integers(0, 9)) == 0:
        return draw(JSON_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    mutated = value.copy()
    if draw(st.integers(0, 9)) == 0:
        del mutated[key]
    else:
        mutated[key] = draw(mutate_json_value(value[key]))
    return mutated


@st.composite
def splice_bytes(draw, content):
    """Replace a range of `content` with up to four random bytes."""
    start = draw(st.integers(0, len(content)))
    inserted = draw(st.binary(max_size=4))
    deleted_count = draw(st.sampled_from([0, 1, 4, 10**6]))
    return content[:start] + inserted + content[start + deleted_count :]


def encode_json(value):
    return json.dumps(value).encode()


def mutate_json(value):
    """Return a strategy for serializations of `value` with a structural or a byte-level mutation."""
    return mutate_json_value(value).map(encode_json) | splice_bytes(encode_json(value))


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda document: type(document).__name__)
@FUZZING_SETTINGS
@given(data=st.data())
def test_parse_handles_mutated_document(document, data):
    with suppress(VerificationError):
        parsed = document.parse(data.draw(mutate_json(json.loads(document.to_bytes()))), "The document")
        assert document.parse(parsed.to_bytes(), "The document") == parsed


@FUZZING_SETTINGS
@given(mutate_json(json.loads(*encrypt_licences({encryption.derive_public_key(SECRET_KEY): LICENCE}).values())))
def test_decrypt_licence_handles_mutated_shard(shard):
    with suppress(VerificationError):
        assert decrypt_licence(shard, SECRET_KEY) in (LICENCE, None)


@FUZZING_SETTINGS
@given(splice_bytes(PACKAGE.to_zip()))
def test_from_zip_handles_spliced_package(content):
    with suppress(VerificationError):
        assert Package.from_zip(content).model == PACKAGE.model


@pytest.mark.parametrize(("tensor", "binary_data"), REQUESTS, ids=range(len(REQUESTS)))
@FUZZING_SETTINGS
@given(data=st.data())
def test_parse_request_handles_mutated_request(tensor, binary_data, data):
    header = {"id": "1", "inputs": [{"name": "images"} | tensor], "outputs": [{"name": "label"}]}
    header_bytes = data.draw(st.just(encode_json(header)) | mutate_json(header))
    header_length = data.draw(st.sampled_from([str(len(header_bytes))] * 8 + [None, "0", "-1", "²", "9" * 5000]))
    with suppress(RequestError, UsageError, ImageDecodeError):
        request = parse_request(
            header_bytes + data.draw(st.just(binary_data) | splice_bytes(binary_data)), header_length
        )
        assert np.isfinite(MODEL.classify(request.images).confidence).all()
