"""The server's responses to plain HTTP requests and to tritonclient."""

import base64
import http.client
import json
import math

import numpy as np
import pytest
import requests
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

from hoplite.server.limits import MAX_BODY_BYTES
from tests.support.delivery import CLASSES, NAME, RED_IMAGE, SHAPE
from tests.support.server import create_subscription, encode_image, generate_image_files, parse_outputs, start_server

FILES = list(generate_image_files(20))
BASE64_FILES = [base64.b64encode(file).decode() for file in FILES]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_subscription(tmp_path_factory.mktemp("served"), detector=True)[1]


@pytest.fixture(scope="module")
def server(store):
    with start_server(store) as server:
        yield server


@pytest.fixture
def triton_client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def build_request(data, shape, datatype):
    return {"inputs": [{"name": "images", "datatype": datatype, "shape": shape, "data": data}]}


def read_metrics(server):
    """Return the value of each metric sample of `server`, keyed by metric name and label values."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_infer_accepts_image_file_as_body(server):
    assert parse_outputs(server.infer(data=encode_image(RED_IMAGE))) == {
        "label": ["crimson"],
        "suspicious": [False],
        "confidence": [pytest.approx(math.e / (math.e + 2))],
        "suspicion": [pytest.approx(1 / 3)],
        "logits": [1, 0, 0],
    }


def test_metadata_routes_support_tritonclient(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready(NAME, "1")
    assert not triton_client.is_model_ready(NAME, "2")
    assert not triton_client.is_model_ready("other")
    assert triton_client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert triton_client.get_model_repository_index() == [{"name": NAME, "version": "1", "state": "READY"}]
    metadata = triton_client.get_model_metadata(NAME)
    assert metadata["inputs"][0]["shape"] == [-1, *SHAPE]
    assert metadata["classes"] == CLASSES


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("datatype", ["FP32", "FP64", "UINT8"])
def test_infer_matches_python_for_pixels(triton_client, store, datatype, is_binary):
    pixels = np.random.default_rng(0).integers(0, 256, (300, *SHAPE), np.uint8)
    if datatype != "UINT8":
        pixels = (pixels / 255).astype(triton.triton_to_np_dtype(datatype))
    tensor = triton.InferInput("images", list(pixels.shape), datatype).set_data_from_numpy(pixels, is_binary)
    outputs = [triton.InferRequestedOutput("logits", is_binary)]
    result = triton_client.infer(NAME, [tensor], outputs=outputs, request_id="7")
    np.testing.assert_array_equal(result.as_numpy("logits"), store.load_model(NAME).classify(pixels).logits)
    assert result.get_response()["id"] == "7"
    assert result.as_numpy("label") is None


def test_infer_matches_python_for_binary_files(triton_client, store):
    tensor = triton.InferInput("images", [len(FILES)], "BYTES").set_data_from_numpy(np.array(FILES, object))
    result = triton_client.infer(NAME, [tensor])
    expected = store.load_model(NAME).predict(FILES)
    assert [label.decode() for label in result.as_numpy("label")] == [prediction.label for prediction in expected]
    for name in ("confidence", "suspicious", "suspicion"):
        assert result.as_numpy(name).tolist() == [getattr(prediction, name) for prediction in expected]
    assert {prediction.label for prediction in expected} == set(CLASSES)
    assert {prediction.suspicious for prediction in expected} == {True, False}


def test_infer_matches_python_for_base64_files(server, store):
    outputs = parse_outputs(server.infer(json=build_request(BASE64_FILES, [len(FILES)], "BYTES")))
    assert outputs["confidence"] == [prediction.confidence for prediction in store.load_model(NAME).predict(FILES)]


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_text"),
    [
        (b"", 400, "neither an image file nor JSON"),
        (b"[" * 100_000, 400, "neither an image file nor JSON"),
        # The Java and R clients parse the prefix "Cannot read image N".
        (encode_image(RED_IMAGE)[:45], 400, "Cannot read image 1"),
        (build_request([BASE64_FILES[0], "aGk="], [2], "BYTES"), 400, "Cannot read image 2"),
        ({"inputs": []}, 400, "malformed at inputs"),
        (build_request(["/etc/hostname"], [1], "BYTES"), 400, "base64"),
        (build_request([200.0] * 144, [1, *SHAPE], "FP32"), 400, "from 200 to 200"),
        (build_request([None] * 144, [1, *SHAPE], "FP32"), 400, "NaN"),
        (build_request([256] * 144, [1, *SHAPE], "UINT8"), 400, "from 0 to 255"),
        (build_request([0] * 143, [1, *SHAPE], "FP32"), 400, "[143]"),
        (build_request([0] * 72, [1, 3, 8, 3], "FP32"), 400, "ambiguous"),
        (build_request([0], [5000, *SHAPE], "FP32"), 413, "5,000 images"),
        (build_request([0] * 144, [1, *SHAPE], "FP32") | {"outputs": [{"name": "weights"}]}, 400, "'weights'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_infer_rejects_invalid_request(server, body, expected_status, expected_text):
    response = server.infer(data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == expected_status
    assert expected_text in response.json()["error"]
    assert "Traceback" not in server.read_log()


def test_infer_lists_served_models_for_unknown_name(server):
    response = server.infer("other")
    assert response.status_code == 404
    assert "'other'" in response.json()["error"]
    assert NAME in response.json()["error"]


def test_unknown_route_reports_inference_route(server):
    assert "POST to /v2/models/NAME/infer" in server.get("/predict").json()["error"]


def test_infer_rejects_oversized_body_before_receiving(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", f"/v2/models/{NAME}/infer", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert connection.getresponse().status == 413
    connection.close()


def test_metrics_count_requests_images_and_flags(server):
    before = read_metrics(server)
    with requests.Session() as session:
        for body in (*FILES[:5], b"?"):
            server.infer(session=session, data=body)
        server.infer("unknown-name", session)
    after = read_metrics(server)

    expected_increments = {
        ("hoplite_requests_total", "200", NAME): 5,
        ("hoplite_requests_total", "400", NAME): 1,
        ("hoplite_images_total", NAME): 5,
        ("hoplite_suspicious_images_total", NAME): 1,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected_increments} == expected_increments
    assert after["hoplite_served_release", NAME] == 1
    assert after["hoplite_state", NAME, "current"] == 1
    assert not any("unknown-name" in key for key in after)


def test_infer_omits_withheld_scores(store):
    with start_server(store, "--withhold-scores") as server:
        assert parse_outputs(server.infer(data=FILES[0])).keys() == {"label", "suspicious"}
        for output_name in ("logits", "confidence", "suspicion"):
            request = build_request([0] * 144, [1, *SHAPE], "FP32") | {"outputs": [{"name": output_name}]}
            assert f"withholds scores: {output_name!r}" in server.infer(json=request).json()["error"]
