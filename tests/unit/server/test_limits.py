"""A request that exceeds a limit is rejected, and its reserved capacity is released."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack

import pytest
from PIL import Image
from starlette.requests import Request

from hoplite.server import limits
from hoplite.server.protocol import MAX_JSON_VALUES, RequestError, parse_request
from tests.support.server import encode_image


def make_request(*chunks):
    """Return a request whose body arrives in `chunks`. A chunk that is None never arrives."""
    remaining_chunks = list(chunks)

    async def receive():
        chunk = remaining_chunks.pop(0)
        if chunk is None:
            await asyncio.Future()
        return {"type": "http.request", "body": chunk, "more_body": bool(remaining_chunks)}

    return Request({"type": "http", "headers": ()}, receive)


async def read_bodies_concurrently(limiter, *requests):
    """Return the bodies of `requests`, which all count against the limits at the same time."""
    async with AsyncExitStack() as stack:
        return [await stack.enter_async_context(limiter.read_body(request)) for request in requests]


@pytest.mark.parametrize(
    ("pending_bodies", "rejected_chunks", "expected_status"),
    [
        pytest.param([], [b"x" * 6, b"x" * 5], 413, id="body-size"),
        pytest.param([], [b"x", None], 408, id="timeout"),
        pytest.param([b"x" * 10], [b"x" * 6], 503, id="buffered-bytes"),
        pytest.param([b"", b""], [b""], 503, id="request-count"),
    ],
)
def test_read_body_enforces_limits(monkeypatch, pending_bodies, rejected_chunks, expected_status):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 10)
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES", 15)
    monkeypatch.setattr(limits, "MAX_REQUESTS", 2)
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.01)
    limiter = limits.RequestLimiter()

    with pytest.raises(RequestError) as raised:
        asyncio.run(
            read_bodies_concurrently(limiter, *map(make_request, pending_bodies), make_request(*rejected_chunks))
        )
    assert raised.value.status == expected_status

    bodies = asyncio.run(read_bodies_concurrently(limiter, make_request(b"x" * 10), make_request(b"y", b"z" * 4)))
    assert bodies == [b"x" * 10, b"yzzzz"]


def test_parse_request_rejects_too_many_pixels_before_decoding():
    large_file = base64.b64encode(encode_image(Image.new("1", (8000, 8000)))).decode()
    request = {"inputs": [{"name": "images", "datatype": "BYTES", "shape": [63], "data": [large_file] * 63}]}
    with pytest.raises(RequestError, match=f"{63 * 8000 * 8000:,} pixels") as raised:
        parse_request(json.dumps(request).encode(), None)
    assert raised.value.status == 413


def test_parse_request_rejects_too_many_json_values():
    with pytest.raises(RequestError, match=f"{MAX_JSON_VALUES:,} values") as raised:
        parse_request(b"[" + b"0," * MAX_JSON_VALUES, None)
    assert raised.value.status == 413
