"""Declared preprocessing is applied, and undeclared preprocessing is reported if the accuracy indicates a mismatch."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import hoplite
from hoplite_core.audit import run
from hoplite_core.audit.loaded_model import extract_logits
from hoplite_core.audit.loaders.onnx_model import create_reference_session, load_onnx_model
from hoplite_core.audit.metadata.documents import MetadataDocument
from hoplite_core.audit.metadata.parsing import parse_channel_order, parse_resize_spec
from hoplite_core.audit.model_import import import_model
from hoplite_core.audit.options import AuditOptions
from hoplite_core.defences.export import export_classifier
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.errors import HopliteError
from hoplite_core.images.transforms import encode_png
from hoplite_core.threats import Threat, parse_eps
from tests.support.audit import (
    HEIGHT,
    WIDTH,
    WrappedModel,
    audit_directory,
    build_channel_mean_model,
    get_unexpected_warnings,
    make_color_files,
)
from tests.support.datasets import write_source

MODEL_FACTORY = "tests.support.audit:build_channel_mean_model"
CAFFE_MEAN = [103.939, 116.779, 123.68]
NO_ATTACK = [Threat("linf", 0)]
COLORS = torch.randint(0, 256, (300, 3, 1, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


class ThresholdModel(nn.Module):
    """Predicts whether a weighted sum of the first pixel's channels is above `threshold`."""

    def __init__(self, weights, threshold):
        super().__init__()
        self.head = nn.Linear(3, 2)
        self.head.weight.data = torch.tensor([[0.0] * 3, weights])
        self.head.bias.data = torch.tensor([0.0, -threshold])

    def forward(self, images):
        return self.head(images[:, :, 0, 0])


def make_bgr_case():
    """Return a BGR model that is about 80% accurate on RGB input, and its labels."""
    model = ThresholdModel([1.0, 1.5, 0.1], 1.3)
    return model, model(COLORS.flip(1) / 255).argmax(1)


def test_audit_raises_when_bgr_is_more_accurate():
    model, labels = make_bgr_case()
    with pytest.raises(HopliteError, match="--channel-order bgr --mean 0 --std 1 "):
        hoplite.audit(model, COLORS, labels, 0)
    with pytest.raises(HopliteError, match="BGR"):
        hoplite.audit(model, COLORS, labels, 0, mean=0, std=1)
    assert hoplite.audit(model, COLORS, labels, 0, channel_order="bgr").clean_accuracy == 1
    confirmed = hoplite.audit(model, COLORS, labels, 0, channel_order="rgb", mean=0, std=1)
    assert 0.7 < confirmed.clean_accuracy < 0.9
    assert "BGR" in confirmed.warnings[0]


def test_audit_samples_more_images_when_batch_is_too_small(monkeypatch):
    monkeypatch.setattr(run, "_MAX_BATCH_VALUES", 3 * 30)
    model, labels = make_bgr_case()
    with pytest.raises(HopliteError, match=r"On 300 of.*BGR"):
        hoplite.audit(model, COLORS, labels, 0)


@pytest.mark.parametrize(
    ("preprocess", "threshold", "options"),
    [
        (lambda pixels: pixels / 127.5 - 1, -0.3, {}),
        (lambda pixels: pixels - 127.5, 30.0, {"std": 1 / 255}),
        (lambda pixels: pixels.flip(1) - torch.tensor(CAFFE_MEAN).view(3, 1, 1), 30.0, {}),
    ],
    ids=["-1 to 1", "mean omitted", "caffe"],
)
def test_audit_error_suggests_options_restoring_accuracy(preprocess, threshold, options):
    model = ThresholdModel([1.0, 0.3, -0.2], threshold)
    labels = model(preprocess(COLORS.float())).argmax(1)
    with pytest.raises(HopliteError) as error:
        hoplite.audit(model, COLORS, labels, 0, **options)
    channel_order, *statistics = re.search(
        r"pass --channel-order (\S+) --mean (\S+) --std (\S+)", str(error.value)
    ).groups()
    mean, std = ([parse_eps(value) for value in text.split(",")] for text in statistics)
    assert (
        hoplite.audit(model, COLORS, labels, 0, channel_order=channel_order, mean=mean, std=std).clean_accuracy > 0.98
    )


@pytest.mark.parametrize("seed", range(5))
def test_audit_accepts_correct_model_with_label_noise(seed):
    model = ThresholdModel([1.0, 1.5, 1.1], 1.8)
    is_noisy = torch.rand(len(COLORS), generator=torch.Generator().manual_seed(seed)) < 0.25
    assert hoplite.audit(model, COLORS, model(COLORS / 255).argmax(1) ^ is_noisy, 0).warnings == []


@pytest.mark.parametrize("convert", [lambda pixels: pixels, lambda pixels: pixels * (1 / 255)], ids=["uint8", "float"])
@pytest.mark.parametrize(("mean", "std", "step"), [(0, 1 / 255, 1), (0, 0.003922, 1), (128 / 255, 128 / 255, 128)])
def test_audit_passes_exact_uint8_values(convert, mean, std, step):
    pixels = torch.arange(256, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    model = ThresholdModel([0.0] * 3, 1.0)
    inputs = []
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    hoplite.audit(model, convert(pixels), np.zeros(256), 0, mean=mean, std=std)
    assert torch.equal(next(batch for batch in inputs if len(batch) == 256), (pixels - round(mean * 255.0, 0)) / step)


def write_constant_onnx_model(directory, metadata=None, input_name="x"):
    """Write a model whose predictions are the same under any normalization."""
    nodes = [helper.make_node("Flatten", [input_name], ["flat"]), helper.make_node("Gemm", ["flat", "w", "b"], ["y"])]
    constants = {"w": np.zeros((3 * HEIGHT * WIDTH, 3), np.float32), "b": np.float32([1, 0, 0])}
    graph = helper.make_graph(
        nodes,
        "constant",
        [helper.make_tensor_value_info(input_name, TensorProto.FLOAT, ["n", 3, HEIGHT, WIDTH])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 3])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def assert_normalization(result, channel_order, mean, std):
    """Assert that `result.settings` has `channel_order`, `mean` and `std`. Pass `mean` and `std` on a 0-255 scale."""
    assert np.multiply(result.settings["mean"], 255).tolist() == pytest.approx(mean)
    assert np.multiply(result.settings["std"], 255).tolist() == pytest.approx(std)
    assert result.settings["channel_order"] == channel_order


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}, ("bgr", [0], [1])),
        ({"Image.NominalPixelRange": "Normalized_1_1"}, ("rgb", [127.5], [127.5])),
        ({"input_range": "0-255", "channel_order": "BGR"}, ("bgr", [0], [1])),
        ({"mean": "0.2, 0.4, 0.6", "std": "[0.2, 0.2, 0.2]"}, ("rgb", [51, 102, 153], [51])),
        ({"preprocessing": '{"mean": [104, 117, 123], "scale": 0.02, "color": 1}'}, ("rgb", [104, 117, 123], [50])),
        ({"model_info mean_values": "10 20 30", "model_info scale_values": "58 58 58"}, ("rgb", [10, 20, 30], [58])),
        ({"preprocessing": "caffe"}, ("bgr", CAFFE_MEAN, [1])),
    ],
)
def test_audit_uses_onnx_metadata(tmp_path, metadata, expected):
    assert_normalization(
        audit_directory(write_constant_onnx_model(tmp_path, metadata), tmp_path, threats=NO_ATTACK), *expected
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("preprocessor_config.json", {"image_mean": [0.2] * 3, "image_std": [0.4] * 3}, ("rgb", [51], [102])),
        (
            "preprocessor_config.json",
            {"do_normalize": False, "image_mean": 0.5, "do_rescale": False, "do_flip_channel_order": True},
            ("bgr", [0], [1]),
        ),
        ("model.yaml", {"img_norm_cfg": {"mean": CAFFE_MEAN, "std": 1, "to_rgb": False}}, ("bgr", CAFFE_MEAN, [1])),
        ("config.json", {"pretrained_cfg": {"mean": [0.4] * 3, "std": [0.2] * 3}}, ("rgb", [102], [51])),
        ("config.json", {"accuracy": {"mean": 0.9, "std": 0.1}, "scale": 2, "size": 5}, ("rgb", [0], [255])),
    ],
)
def test_audit_uses_config_in_model_directory(tmp_path, name, content, expected):
    (tmp_path / name).write_text(json.dumps(content))
    assert_normalization(audit_directory(write_constant_onnx_model(tmp_path), tmp_path, threats=NO_ATTACK), *expected)


def test_audit_uses_onnx_input_name(tmp_path):
    result = audit_directory(write_constant_onnx_model(tmp_path, input_name="image_bgr"), tmp_path, threats=NO_ATTACK)
    assert_normalization(result, "bgr", [0], [255])


def test_audit_uses_metadata_in_weights_files(tmp_path):
    state = build_channel_mean_model().state_dict()
    safetensors.torch.save_file(state, tmp_path / "w.safetensors", {"mean": "0.2", "std": "0.4"})
    torch.save({"state_dict": state, "config": {"mean": torch.tensor([0.2] * 3), "std": 0.4}}, tmp_path / "w.pt")
    for name in ("w.safetensors", "w.pt"):
        assert_normalization(audit_directory(MODEL_FACTORY, tmp_path, weights=tmp_path / name), "rgb", [51], [102])


def test_audit_uses_declared_resize_and_class_names(tmp_path):
    safetensors.torch.save_file(build_channel_mean_model().state_dict(), tmp_path / "w.safetensors")
    config = {"size": {"shortest_edge": 12}, "crop_size": {"height": HEIGHT, "width": WIDTH}, "resample": 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "red", "1": "green", "2": "blue"}}))
    result = audit_directory(
        MODEL_FACTORY, tmp_path, make_color_files(names=["red", "green", "blue"]), weights=tmp_path / "w.safetensors"
    )
    assert result.settings["framing"] == "shorter side to 12, bicubic, centre crop of 8x6"
    assert result.clean_accuracy == 0.9


@pytest.mark.parametrize(
    ("metadata", "override"),
    [({"color_space": "YCbCr"}, {"channel_order": "rgb"}), ({"std": "0"}, {"mean": 0, "std": 1})],
)
def test_audit_raises_on_unusable_metadata_unless_overridden(tmp_path, metadata, override):
    path = write_constant_onnx_model(tmp_path, metadata)
    with pytest.raises(HopliteError, match=r"metadata of .*model\.onnx"):
        audit_directory(path, tmp_path, threats=NO_ATTACK)
    assert_normalization(audit_directory(path, tmp_path, threats=NO_ATTACK, **override), "rgb", [0], [255])


def test_audit_raises_on_malformed_preprocessor_config(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": ')
    with pytest.raises(HopliteError, match=r"preprocessor_config\.json"):
        audit_directory(write_constant_onnx_model(tmp_path), tmp_path, threats=NO_ATTACK)


def test_audit_ignores_config_contradicted_by_accuracy(tmp_path):
    safetensors.torch.save_file(build_channel_mean_model().state_dict(), tmp_path / "w.safetensors")
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.5, 0.9], "image_std": 0.2}')
    result = audit_directory(MODEL_FACTORY, tmp_path, weights=tmp_path / "w.safetensors")
    assert result.clean_accuracy == 0.9
    assert result.settings["mean"] == (0,)
    assert "0.1,0.5,0.9" in get_unexpected_warnings(result)[0]


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        (lambda images: (images - 0.2) / 0.4, ("rgb", [0], [255])),
        (lambda images: ((images.permute(0, 2, 3, 1) - 0.2) / 0.4).transpose(1, 3), ("rgb", [0], [255])),
        (lambda images: (images - 0.5) / 0.4, ("rgb", [51], [102])),
    ],
    ids=["NCHW", "NHWC", "other scaling"],
)
def test_audit_skips_declared_scaling_applied_by_model(tmp_path, monkeypatch, preprocess, expected):
    model = WrappedModel(lambda images: preprocess(images).contiguous())
    monkeypatch.setattr(sys.modules[__name__], "model_under_test", model, raising=False)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "w.safetensors", {"mean": "0.2", "std": "0.4"})
    result = audit_directory(f"{__name__}:model_under_test", tmp_path, weights=tmp_path / "w.safetensors")
    assert_normalization(result, *expected)


@pytest.mark.parametrize("size", ["small", "25 MB", "11689512", "1.5"])
def test_parse_resize_spec_ignores_non_image_size(size):
    assert parse_resize_spec(MetadataDocument.parse("metadata", {"size": size}), None) is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rgb_to_bgr": False, "bgr_to_rgb": False}, "bgr"),
        ({"rgb_to_bgr": False, "bgr_to_rgb": True}, "rgb"),
        ({"description": "Trained after bgremoval"}, None),
    ],
)
def test_parse_channel_order_with_misleading_fields(fields, expected):
    assert parse_channel_order(MetadataDocument.parse("config", fields)) == expected


def test_audit_counts_duplicates_once_before_rejecting():
    model, labels = make_bgr_case()
    is_correct = model(COLORS / 255).argmax(1) == labels
    indices = torch.cat([is_correct.nonzero()[:100, 0], (~is_correct).nonzero()[:2, 0].repeat(20)])
    assert "BGR" in hoplite.audit(model, COLORS[indices], labels[indices], 0).warnings[0]


def import_from_source(model, labels, directory, monkeypatch, **options):
    monkeypatch.setattr(sys.modules[__name__], "model_under_test", model, raising=False)
    images = COLORS.expand(-1, 3, 2, 2).numpy()
    source = write_source(
        directory / "source", {f"{labels[index]}/{index}.png": encode_png(image) for index, image in enumerate(images)}
    )
    return import_model(f"{__name__}:model_under_test", [str(source)], AuditOptions(threats=NO_ATTACK, **options))


def test_import_model_raises_when_bgr_is_more_accurate(tmp_path, monkeypatch):
    with pytest.raises(HopliteError, match="BGR"):
        import_from_source(*make_bgr_case(), tmp_path, monkeypatch)


@pytest.mark.integration
def test_import_model_backbone_skips_declared_scaling_applied_by_model(tmp_path, monkeypatch):
    model = ThresholdModel([1.0, 1.5, 0.1], 1.3)
    model.register_forward_pre_hook(lambda _, arguments: (arguments[0] - 0.2) / 0.4)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "w.safetensors", {"mean": "0.2", "std": "0.4"})
    imported = import_from_source(
        model, np.arange(len(COLORS)) % 3, tmp_path, monkeypatch, weights=tmp_path / "w.safetensors"
    )
    images = COLORS.expand(-1, 3, 2, 2) / 255
    assert imported.info.needs_new_head
    torch.testing.assert_close(deserialize_classifier(imported.weights)(images), model(images))


def test_import_model_raises_when_two_rare_classes_are_swapped(tmp_path, monkeypatch):
    model = ThresholdModel([0.0] * 3, 0.0)
    model.head = nn.Linear(3, 3)
    model.head.weight.data = torch.tensor([[0.0, 0, 0], [1, 0, 0], [-1, 0, 0]])
    model.head.bias.data = torch.tensor([0.0, -0.9, 0.1])
    labels = torch.tensor([0, 2, 1])[model(COLORS / 255).argmax(1)]
    with pytest.raises(HopliteError, match="--classes 0,2,1 "):
        import_from_source(model, labels, tmp_path, monkeypatch)


@pytest.mark.integration
def test_import_model_exports_declared_preprocessing(tmp_path, monkeypatch):
    model = ThresholdModel([1.0, 1.5, 0.1], 330.5)
    expected = model(COLORS.flip(1).float()).detach()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "w.safetensors")
    (tmp_path / "w.json").write_text('{"channel_order": "BGR", "input_range": [0, 255]}')
    imported = import_from_source(model, expected.argmax(1), tmp_path, monkeypatch, weights=tmp_path / "w.safetensors")
    exported = export_classifier(deserialize_classifier(imported.weights)).onnx
    images = COLORS.expand(-1, 3, 2, 2) / 255
    torch.testing.assert_close(
        torch.tensor(create_reference_session(exported).run(None, {"images": images.numpy()})[0]), expected
    )
    torch.testing.assert_close(extract_logits(load_onnx_model(exported, "release").network(images))[0], expected)
