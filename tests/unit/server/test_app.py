"""Large requests neither delay small ones nor get buffered when their declared shape is rejected."""

import asyncio
import json
import threading

import numpy as np
import pytest

from hoplite.server.app import create_app
from hoplite.server.model_repository import BackgroundUpdater, ModelRepository
from hoplite.server.protocol import JSON_LENGTH_HEADER
from hoplite_core.delivery.inference.model import Model
from hoplite_core.delivery.inference.session import SessionConfig
from hoplite_core.images.types import ImageDecodeError
from tests.support.delivery import NAME, RED_IMAGE, SHAPE, make_package
from tests.support.server import create_subscription, encode_image

MAX_POOL_THREADS = 8


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    store = create_subscription(tmp_path_factory.mktemp("served"))[1]
    repository = ModelRepository(store, [], allow_withdrawn=False, session_config=SessionConfig("cpu", 1))
    repository.apply_state(store.read_state())
    return create_app(repository, BackgroundUpdater(repository, None), include_scores=True)


async def post_chunks(app, chunks, json_length=None):
    """POST `chunks` to `app` and return the response status. Each chunk is removed from `chunks` when read."""
    messages = []

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send(message):
        messages.append(message)

    headers = [(JSON_LENGTH_HEADER.encode(), b"%d" % json_length)] if json_length else []
    await app({"type": "http", "method": "POST", "path": f"/v2/models/{NAME}/infer", "headers": headers}, receive, send)
    return messages[0]["status"]


def build_tensor_header(shape):
    parameters = {"binary_data_size": int(np.prod(shape))}
    tensor = {"name": "images", "datatype": "UINT8", "shape": shape, "parameters": parameters}
    return json.dumps({"inputs": [tensor]}).encode()


@pytest.mark.parametrize("batch_size", [100, 1000])
def test_infer_serves_small_request_before_large_batches(app, monkeypatch, batch_size):
    small_request_done = threading.Event()
    classify = Model.classify

    def classify_after_small_request(model, images):
        if len(images) > 1:
            small_request_done.wait()
        return classify(model, images)

    async def send_requests():
        header = build_tensor_header([batch_size, *SHAPE])
        body = header + np.zeros((batch_size, *SHAPE), np.uint8).tobytes()
        batches = asyncio.gather(*(post_chunks(app, [body], len(header)) for _ in range(MAX_POOL_THREADS + 1)))
        await asyncio.sleep(0.1)
        try:
            small_status = await asyncio.wait_for(post_chunks(app, [encode_image(RED_IMAGE)]), 15)
        finally:
            small_request_done.set()
        return small_status, set(await batches)

    monkeypatch.setattr(Model, "classify", classify_after_small_request)
    assert asyncio.run(send_requests()) == (200, {200})


@pytest.mark.parametrize("shape", [[1, 1, 9000, 9000], [1, 9000, 9000, 1]])
def test_infer_rejects_oversized_tensor_before_reading(app, shape):
    header = build_tensor_header(shape)
    chunks = [header, *[bytes(9000 * 10)] * 900]
    status = asyncio.run(post_chunks(app, chunks, len(header)))
    assert status == 413
    assert len(chunks) == 899


def test_predict_rejects_oversized_array_before_scanning():
    with pytest.raises(ImageDecodeError, match="80,000,000"):
        Model(make_package()).predict(np.broadcast_to(np.float32("nan"), (9000, 9000)))
