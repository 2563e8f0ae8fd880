"""`Model`: its inputs, its outputs, its sessions and its canary."""

import inspect
import io
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest

import hoplite
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.inference.model import MAX_BATCH_IMAGES, Model, Prediction
from hoplite_core.delivery.inference.session import SessionConfig
from hoplite_core.errors import HopliteError, UsageError, VerificationError
from hoplite_core.images.decode import read_image
from hoplite_core.images.types import ImageDecodeError, ImageShape
from tests.support.delivery import CLASSES, RED_IMAGE, SHAPE, make_color_graph, make_package
from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import encode_image, generate_image_files

RED_PREDICTION = Prediction("crimson", pytest.approx(math.e / (math.e + 2)), suspicious=None, suspicion=None)

PREDICT_AFTER_MAIN_THREAD_SCRIPT = """
import threading
import numpy as np
from hoplite_core.delivery.inference.model import Model
from hoplite_core.delivery.inference.session import SessionConfig
from hoplite_core.images.transforms import encode_png
from tests.support.delivery import make_package

def predict_after_main_thread():
    threading.main_thread().join()
    print(len(model.predict([large_png] * 40)))

model = Model(make_package(), SessionConfig("cpu", threads=2))
large_png = encode_png(np.random.default_rng(0).integers(0, 256, (3, 99, 99), np.uint8))
threading.Thread(target=predict_after_main_thread).start()
"""


@pytest.fixture(scope="module")
def model():
    return Model(make_package())


def test_predict_returns_same_result_for_every_input_type(model, tmp_path):
    path = tmp_path / "red.png"
    RED_IMAGE.save(path)
    hwc_pixels = np.asarray(RED_IMAGE)
    chw_pixels = read_image(RED_IMAGE, SHAPE)
    sources = [
        path,
        str(path),
        path.read_bytes(),
        RED_IMAGE,
        hwc_pixels,
        hwc_pixels / 255,
        hwc_pixels[None],
        chw_pixels,
        chw_pixels[None] / 255,
        bytearray(path.read_bytes()),
    ]
    for source in [*sources, io.BytesIO(path.read_bytes())]:
        assert model.predict(source) == [RED_PREDICTION]
    assert model.predict(iter(sources)) == [RED_PREDICTION] * len(sources)


def test_predict_accepts_empty_input(model):
    assert model.predict([]) == []
    assert model.predict(np.empty((0, *SHAPE), np.uint8)) == []


def test_predict_and_logits_preserve_order_across_bounded_batches(model):
    labels = np.random.default_rng(0).integers(0, 3, 2 * MAX_BATCH_IMAGES + 1)
    images = np.eye(3, dtype=np.float32)[labels][:, :, None, None] * np.ones(SHAPE, np.float32)
    with patch.object(model, "_run_graph", wraps=model._run_graph) as run_graph:
        assert [prediction.label for prediction in model.predict(images)] == [CLASSES[label] for label in labels]
        np.testing.assert_allclose(model.logits(images), np.eye(3)[labels])
    batch_sizes = [len(call.args[0]) for call in run_graph.call_args_list]
    assert batch_sizes == [MAX_BATCH_IMAGES, MAX_BATCH_IMAGES, 1] * 2


def test_predict_flags_image_without_changing_label():
    bright_image = np.full((8, 6, 3), (250, 255, 250), np.uint8)
    predictions = Model(make_package(detector=True)).predict([RED_IMAGE, bright_image])
    assert [prediction.label for prediction in predictions] == ["crimson", "emerald"]
    assert [prediction.suspicious for prediction in predictions] == [False, True]


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [
        (np.full(SHAPE, np.nan), "NaN"),
        (np.full(SHAPE, np.inf), "inf"),
        (np.full(SHAPE, 200.0), "200"),
        (np.full(SHAPE, -0.5), r"-0\.5"),
        (np.ones(SHAPE, np.int64), "int64"),
        (np.ones((3, 8, 3), np.uint8), "channels last or channels first"),
        (np.ones((2, 3, 8, 3), np.uint8), "channels last or channels first"),
        (np.ones((5, 8, 6), np.uint8), r"\(5, 8, 6\) is not an image"),
        (np.ones((0, 6), np.uint8), r"\(0, 6\) is not an image"),
        (np.ones((10, 144), np.uint8), "flattened"),
        (np.ones(144, np.uint8), r"\(144,\) is not an image"),
        ([[0.5, 0.5]], "got list"),
        (None, "got NoneType"),
    ],
)
def test_predict_rejects_invalid_input(model, images, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        model.predict(images)


def test_predict_accepts_rounding_error_below_zero(model):
    assert model.predict(read_image(RED_IMAGE, SHAPE) / 255 - 3e-8) == [RED_PREDICTION]


def test_predict_identifies_undecodable_source(model, tmp_path):
    with pytest.raises(ImageDecodeError, match=r"missing\.png"):
        model.predict([RED_IMAGE, tmp_path / "missing.png"])
    with pytest.raises(ImageDecodeError, match="image 41"):
        model.predict([encode_image(RED_IMAGE)] * 40 + [b"text"])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_predict_copies_frames_from_reused_buffer(model, dtype):
    def generate_frames():
        frame = np.empty((8, 6, 3), dtype)
        for color in np.eye(3):
            frame[:] = color
            yield frame

    assert [prediction.label for prediction in model.predict(generate_frames())] == CLASSES


def test_predict_is_thread_safe(model):
    files = list(generate_image_files(60))
    batches = [files[start:] for start in range(60)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(model.predict, batches)) == list(map(model.predict, batches))


def test_predict_works_after_main_thread_exits():
    command = [sys.executable, "-c", PREDICT_AFTER_MAIN_THREAD_SCRIPT]
    assert subprocess.check_output(command, cwd=REPOSITORY_ROOT) == b"40\n"


def test_model_requests_only_supported_execution_providers(monkeypatch):
    available = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "AzureExecutionProvider", "CPUExecutionProvider"]
    real_session_class = onnxruntime.InferenceSession
    requested = []

    def create_cpu_session(graph, options, providers):
        requested.append([provider if isinstance(provider, str) else provider[0] for provider in providers])
        return real_session_class(graph, options, providers=providers[-1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    for device in ("auto", "cpu"):
        assert Model(make_package(), SessionConfig(device)).device == "cpu"
    assert requested == [["CUDAExecutionProvider", "CPUExecutionProvider"], ["CPUExecutionProvider"]]
    with pytest.raises(HopliteError, match="onnxruntime-gpu"):
        Model(make_package(), SessionConfig("gpu"))


def test_model_does_not_report_import_error_as_invalid_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="onnxruntime"):
        Model(make_package())


def test_logits_rejects_wrong_shape_or_range(model):
    with pytest.raises(UsageError, match=r"got \(3, 8, 6\)"):
        model.logits(np.zeros(SHAPE, np.float32))
    with pytest.raises(UsageError, match="NaN"):
        model.logits(np.full((1, *SHAPE), np.nan, np.float32))


@pytest.mark.parametrize("image_count", [23, 24, 25, 200, MAX_BATCH_IMAGES + 30])
def test_logits_are_unchanged_by_sharding(image_count):
    images = np.random.default_rng(image_count).random((image_count, *SHAPE), np.float32)
    expected = Model(make_package(), SessionConfig("cpu", threads=1)).logits(images)
    actual = Model(make_package(), SessionConfig("cpu", threads=3)).logits(images)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_model_rejects_external_data_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = make_color_graph(np.eye(3, dtype=np.float32))
    onnx.save(graph, "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert (tmp_path / "weights.bin").exists()
    with pytest.raises(VerificationError, match="external data"):
        Model(replace(make_package(), model=(tmp_path / "model.onnx").read_bytes()))


@pytest.mark.parametrize(
    ("weights", "shape", "expected_message"),
    [
        (np.ones((3, 4)), SHAPE, r"got \(1, 4\)"),
        (np.ones((3, 3)), ImageShape(3, 9, 9), "does not run"),
        (np.full((3, 3), np.nan), SHAPE, "not finite"),
    ],
)
def test_predict_rejects_invalid_graph(weights, shape, expected_message):
    graph = make_color_graph(weights.astype(np.float32), shape).SerializeToString()
    with pytest.raises(VerificationError, match=expected_message):
        Model(replace(make_package(), model=graph)).predict(RED_IMAGE)


def test_check_canary_compares_suspicion():
    package = Package.from_zip(make_package(detector=True).to_zip())
    Model(package).check_canary()
    for altered_package in (
        replace(package, canary_suspicion=package.canary_suspicion + 0.01),
        replace(package, canary_suspicion=None),
        replace(package, model=make_package(detector=False).model),
    ):
        with pytest.raises(VerificationError, match="canary"):
            Model(altered_package).check_canary()


@pytest.mark.parametrize(("function_name", "first_parameter"), [("load", "name"), ("audit", "model")])
def test_public_function_has_inspectable_signature(function_name, first_parameter):
    assert next(iter(inspect.signature(getattr(hoplite, function_name)).parameters)) == first_parameter
