"""Loading each supported model format."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from hoplite_core.audit.loaded_model import extract_logits
from hoplite_core.audit.loaders import load_model, onnx_model
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.export import export_classifier
from hoplite_core.delivery.repository.ledger import Ledger, ReleaseRecord
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.threats import Threat
from hoplite_core.workspace.layout import Workspace
from tests.support import delivery
from tests.support.audit import (
    EXPECTED_ACCURACIES,
    HEIGHT,
    WIDTH,
    WrappedModel,
    audit_directory,
    build_channel_mean_model,
    get_accuracies,
    get_unexpected_warnings,
    make_color_files,
)
from tests.support.datasets import make_image_bytes, make_random_pixels

MODEL_FACTORY = "tests.support.audit:build_channel_mean_model"


@pytest.fixture(autouse=True)
def _isolated_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def load_model_without_workspace(model, weights=None):
    return load_model(model, weights, Workspace(Path("nonexistent")))


def write_onnx_model(directory, nodes, constants, input_shape, opset):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [input_shape[0], 3])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def write_channel_mean_onnx(directory, batch_size="n", opset=17, *, channels_last=False):
    nodes = [
        helper.make_node("Transpose", ["x"], ["nchw"], perm=[0, 3, 1, 2] if channels_last else [0, 1, 2, 3]),
        helper.make_node("Reshape", ["nchw", "flat_shape"], ["flat"]),
        helper.make_node("Identity", ["initializer"], ["weight"]),
        helper.make_node("Gemm", ["flat", "weight", "bias"], ["y"], transB=1),
    ]
    constants = {
        "flat_shape": [0 if batch_size == "n" else batch_size, -1],
        "initializer": build_channel_mean_model()[1].weight.detach(),
        "bias": np.zeros(3, np.float32),
    }
    input_shape = [batch_size, HEIGHT, WIDTH, 3] if channels_last else [batch_size, 3, HEIGHT, WIDTH]
    return write_onnx_model(directory, nodes, constants, input_shape, opset)


@pytest.mark.parametrize(
    ("batch_size", "opset", "channels_last"), [("n", 17, False), (1, 7, False), (1, 11, True), (4, 23, True)]
)
def test_audit_accepts_onnx_opsets_and_layouts(tmp_path, batch_size, opset, channels_last):
    path = write_channel_mean_onnx(tmp_path, batch_size, opset, channels_last=channels_last)
    result = audit_directory(path, tmp_path)
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert get_unexpected_warnings(result) == []


def test_load_model_ignores_fixed_batch_size_when_equivalent(tmp_path):
    network = load_model_without_workspace(write_channel_mean_onnx(tmp_path, batch_size=1)).network
    batch_sizes = []
    network.graph.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    network(torch.rand(5, 3, HEIGHT, WIDTH))
    assert batch_sizes == [5]


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_load_model_converts_operators_missing_from_onnx2torch(tmp_path, padding):
    nodes = [
        helper.make_node("Conv", ["x", "kernel"], ["features"], auto_pad=padding, strides=[2, 2]),
        helper.make_node("Gelu", ["features"], ["activations"], approximate="tanh"),
        helper.make_node("ReduceMean", ["activations", "axes"], ["y"], keepdims=0),
    ]
    constants = {"kernel": np.random.default_rng(0).normal(size=(3, 3, 3, 3)).astype(np.float32), "axes": [2, 3]}
    loaded_model = load_model_without_workspace(write_onnx_model(tmp_path, nodes, constants, [1, 3, 6, 7], opset=20))
    images = torch.rand(3, 3, 6, 7)
    logits = extract_logits(loaded_model.network(images))[0]
    torch.testing.assert_close(logits, loaded_model.reference_forward(images), atol=1e-4, rtol=0)


def test_audit_rejects_conversion_inconsistent_with_onnxruntime(tmp_path, monkeypatch):
    inexact_model = WrappedModel(postprocess=lambda logits: logits * 1.01)
    monkeypatch.setattr(onnx_model, "convert_to_torch", lambda *_: inexact_model)
    with pytest.raises(HopliteError, match="differ from onnxruntime"):
        audit_directory(write_channel_mean_onnx(tmp_path), tmp_path)


def test_load_model_reads_hoplite_exports(tmp_path):
    model = DefendedClassifier.from_seed(Architecture(ImageShape(3, 11, 10), class_count=3, width=4), seed=0)
    images = torch.rand(5, 3, 11, 10)
    for name, content in zip(["model.pt2", "model.onnx"], export_classifier(model), strict=True):
        (tmp_path / name).write_bytes(content)
        loaded_model = load_model_without_workspace(tmp_path / name)
        assert loaded_model.channel_count == 3
        assert loaded_model.required_size == (11, 10)
        torch.testing.assert_close(loaded_model.network.cpu()(images), model(images))


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("slices_batch", [False, True])
def test_audit_accepts_program_exported_with_fixed_batch_size(tmp_path, batch_size, slices_batch):
    model = WrappedModel(lambda images: (images[:batch_size] if slices_batch else images).view(batch_size, -1))
    with (tmp_path / "model.pt").open("wb") as file:
        torch.export.save(torch.export.export(model, (torch.zeros(batch_size, 3, HEIGHT, WIDTH),)), file)
    assert get_accuracies(audit_directory(tmp_path / "model.pt", tmp_path)) == EXPECTED_ACCURACIES


@pytest.mark.parametrize(
    ("filename", "pattern"),
    [
        ("model.onnx", "model.onnx as ONNX"),
        ("model.pt2", "torch.export.save"),
        ("model.pth", "--weights"),
        ("model.h5", r"model\.h5.*\.onnx"),
    ],
)
def test_load_model_rejects_invalid_file(tmp_path, filename, pattern):
    (tmp_path / filename).write_text("<html>")
    with pytest.raises(HopliteError, match=pattern):
        load_model_without_workspace(tmp_path / filename)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("missing.onnx", "'missing.onnx' is neither a file"),
        ("no_such_module:build", "no_such_module:build.*ModuleNotFoundError"),
        ("json:dumps", "json:dumps.*TypeError"),
        ("builtins:dict", "returns a dict"),
        ("timm/no_such_net", "timm.*'no_such_net'"),
    ],
)
def test_load_model_rejects_invalid_name(name, pattern):
    with pytest.raises(HopliteError, match=pattern):
        load_model_without_workspace(name)


@pytest.mark.parametrize(
    ("filename", "save"),
    [
        ("w.safetensors", safetensors.torch.save_file),
        ("w.pt", torch.save),
        ("w.ckpt", lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path)),
        ("w.pth", lambda state, path: torch.save({f"module.{key}": value for key, value in state.items()}, path)),
    ],
)
def test_load_model_reads_common_weight_formats(tmp_path, filename, save):
    weight = torch.rand(3, 3 * HEIGHT * WIDTH)
    save({"1.weight": weight}, tmp_path / filename)
    network = load_model_without_workspace(MODEL_FACTORY, tmp_path / filename).network
    assert torch.equal(network[1].weight.cpu(), weight)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ({"2.weight": torch.zeros(1)}, "missing keys: '1.weight'; unexpected keys: '2.weight'"),
        ({"1.weight": torch.zeros(1)}, "size mismatch: '1.weight'"),
        (build_channel_mean_model(), "UnpicklingError"),
        ([1, 2], "no state dict"),
    ],
)
def test_load_model_rejects_mismatched_weights(tmp_path, content, pattern):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(HopliteError, match=pattern):
        load_model_without_workspace(MODEL_FACTORY, tmp_path / "w.pt")


def test_load_model_resizes_timm_head_to_match_weights(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "w.safetensors")
    network = load_model_without_workspace("timm/test_resnet", tmp_path / "w.safetensors").network.cpu()
    torch.testing.assert_close(network.state_dict(), model.state_dict())


def test_audit_applies_timm_preprocessing(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2).eval()
    model_inputs = []
    model.register_forward_pre_hook(lambda _, inputs: model_inputs.append(inputs[0][0]))
    audit_directory(model, tmp_path, {"1/photo.png": make_image_bytes(0, (90, 131, 3))}, threats=[Threat("linf", 0)])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert torch.equal(model_inputs[-1], transform(Image.fromarray(make_random_pixels(0, (90, 131, 3)))))


def test_audit_loads_champion_with_classes_and_threats(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    ledger = Ledger(workspace.ledger_file)
    for release_number in (1, 2):
        ledger.add_release(delivery.make_package(release_number, classes=["red", "green", "blue"]), ReleaseRecord())
    ledger.withdraw_release(delivery.NAME, 2)
    files = make_color_files(names=["red", "green", "blue"])
    result = audit_directory(delivery.NAME, tmp_path, files, workspace=workspace, threats=())
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert result.settings["release"] == f"release 1 of {delivery.NAME!r}"
    assert "no test split" in get_unexpected_warnings(result)[0]

    ledger.withdraw_release(delivery.NAME, 1)
    with pytest.raises(HopliteError, match="withdrawn"):
        audit_directory(delivery.NAME, tmp_path, files, workspace=workspace)
