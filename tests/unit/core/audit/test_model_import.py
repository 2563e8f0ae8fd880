"""Importing a model preserves its logits, class order, preprocessing and state dict keys."""

import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from hoplite_core.audit import model_import
from hoplite_core.audit.model_import import import_model
from hoplite_core.audit.options import AuditOptions
from hoplite_core.defences.adversarial_training import AdversarialTraining
from hoplite_core.defences.base import DefenceSet
from hoplite_core.defences.serialization import deserialize_classifier, serialize_original_state_dict
from hoplite_core.delivery.inference.inputs import iter_batches
from hoplite_core.errors import HopliteError
from hoplite_core.images.decode import read_image
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageDecodeError, ImageShape, ImageSize
from hoplite_core.models.pretrained import PretrainedModelInfo
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.linear_probe import fit_new_head
from hoplite_core.training.trainer import train_classifier
from tests.support.audit import CLASSES, HEIGHT, WIDTH, WrappedModel, build_channel_mean_model, make_color_files
from tests.support.bars import make_bar_dataset
from tests.support.datasets import write_source

IMAGES = torch.rand(7, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")
THREATS = (Threat("linf", 0.1),)


class EdgeCaseModel(nn.Module):
    """A model with BatchNorm, dropout, tied and unused weights, a constant, and a view that fails on channels-last."""

    def __init__(self, class_count=3, channel_count=3):
        super().__init__()
        self.stem = nn.Conv2d(channel_count, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.dropout = nn.Dropout()
        self.first = self.second = nn.Conv2d(8, 8, 1)
        self.unused = nn.Linear(2, 2)
        self.gain = torch.tensor(2.0)
        self.head = nn.Linear(8 * 12, class_count)
        self.norm.running_mean.normal_(0, 0.1)

    def forward(self, images):
        features = self.second(self.first(self.norm(self.stem(images)).relu_()).tanh()) * self.gain
        features = nn.functional.avg_pool2d(features, (images.shape[2] // 3, images.shape[3] // 4))
        return self.head(self.dropout(features.view(features.size(0), -1)))


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    """A function that imports a module, file or name, with the images in `tmp_path / "source"`."""
    source = write_source(tmp_path / "source", make_color_files())
    torch.manual_seed(0)

    def run_import(model, new_head=False, **options):
        if isinstance(model, nn.Module):
            monkeypatch.setattr(sys.modules[__name__], "model_under_test", model.eval(), raising=False)
            model = f"{__name__}:model_under_test"
        return import_model(str(model), [str(source)], AuditOptions(threats=THREATS, **options), new_head=new_head)

    return run_import


def replace_source_with_splits(tmp_path):
    shutil.rmtree(tmp_path / "source")
    write_source(tmp_path / "source", make_color_files("train/") | make_color_files("test/"))


def assert_state_dict_preserved(traced, original):
    state_dict = safetensors.torch.load(serialize_original_state_dict(traced))
    torch.testing.assert_close(state_dict, dict(original.state_dict()), rtol=0, atol=0)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_import_model_preserves_logits_and_weights(run_import):
    original = EdgeCaseModel()
    imported = run_import(original, mean=[0.4, 0.5, 0.6], std=0.25, classes=CLASSES[::-1])
    traced = deserialize_classifier(imported.weights)
    torch.testing.assert_close(traced(IMAGES), original(transforms.Normalize([0.4, 0.5, 0.6], 0.25)(IMAGES)))
    assert imported.info.classes == CLASSES[::-1]
    assert imported.info.output_indices == {"a-red": 2, "b-green": 1, "c-blue": 0}
    assert_state_dict_preserved(traced, original)


def test_import_model_preserves_keys_of_exported_program(run_import, tmp_path, caplog):
    original = EdgeCaseModel().eval()
    torch.export.save(torch.export.export(original, (IMAGES[:1],)), tmp_path / "model.pt2")
    traced = deserialize_classifier(run_import(tmp_path / "model.pt2").weights)
    torch.testing.assert_close(traced(IMAGES), original(IMAGES))
    assert_state_dict_preserved(traced, original)
    assert "can execute code" in caplog.text


def test_import_model_removes_softmax_from_onnx_model(run_import, tmp_path):
    original = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3, bias=False), nn.Softmax(1))
    torch.onnx.export(original.eval(), (IMAGES[:1],), tmp_path / "model.onnx", verbose=False)
    imported = run_import(tmp_path / "model.onnx")
    traced = deserialize_classifier(imported.weights)
    torch.testing.assert_close(traced(IMAGES).softmax(1), original(IMAGES))
    assert count_parameters(traced) == count_parameters(original)
    assert serialize_original_state_dict(traced) is None
    assert "no state dict" in imported.warnings[-1]


def test_import_model_warns_without_test_split(run_import, tmp_path):
    assert any("no test split" in warning for warning in run_import(build_channel_mean_model()).warnings)
    replace_source_with_splits(tmp_path)
    assert not any("no test split" in warning for warning in run_import(build_channel_mean_model()).warnings)


@pytest.mark.parametrize(
    ("has_test_split", "output_count", "new_head", "warning_count"),
    [(False, 3, False, 1), (False, 3, True, 1), (False, 7, False, 0), (True, 3, False, 0)],
)
def test_import_model_records_possible_test_overlap(
    run_import, tmp_path, monkeypatch, has_test_split, output_count, new_head, warning_count
):
    monkeypatch.setattr(model_import, "_verify_traced_model", lambda *arguments, **keywords: None)
    model = build_channel_mean_model()
    if output_count != 3:
        model.append(nn.Linear(3, output_count))
    if has_test_split:
        replace_source_with_splits(tmp_path)
    imported = run_import(model, new_head=new_head)
    imported.info.write(tmp_path / "given", imported.weights)
    assert len(PretrainedModelInfo.read(tmp_path / "given").warnings) == warning_count


def test_import_model_records_timm_preprocessing_for_consumers(run_import, tmp_path):
    original = timm.create_model("test_resnet").eval()
    safetensors.torch.save_file(original.state_dict(), tmp_path / "weights.safetensors")
    imported = run_import("test_resnet", weights=tmp_path / "weights.safetensors")
    info = imported.info
    traced = deserialize_classifier(imported.weights)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    for size in [(201, 333), info.shape[1:]]:
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        image = Image.fromarray(pixels)
        # An array of the model's input size is assumed to be preprocessed already.
        inputs = [image if size == info.shape[1:] else pixels, image]
        batch = next(iter_batches(inputs, info.shape, info.resize_and_crop, 2))
        expected = original(transform(image)[None])
        torch.testing.assert_close(traced(torch.tensor(batch)), expected.expand(2, -1))
    assert info.needs_new_head


def test_fine_tuning_of_backbone_exports_original_state_dict(run_import):
    imported = run_import(EdgeCaseModel(class_count=10, channel_count=1), resize=12)
    assert imported.info.needs_new_head
    assert imported.info.shape == (1, 12, 12)
    backbone = deserialize_classifier(imported.weights)
    training_set = make_bar_dataset(240)
    validation_set = make_bar_dataset(60, seed=1)
    images = torch.tensor(validation_set.images) / 255

    initial_model = fit_new_head(backbone, training_set, 3, CPU)
    assert initial_model(images).argmax(1).tolist() == validation_set.labels.tolist()
    assert torch.equal(initial_model.network.forward_features(images), backbone.network.forward_features(images))

    config = TrainingConfig(class_count=3, threats=THREATS, budget_s=1, steps=600)
    result = train_classifier(config, training_set, validation_set, CPU, pretrained=initial_model)
    fine_tuned = deserialize_classifier(result.weights)
    original = EdgeCaseModel(class_count=3, channel_count=1).eval()
    original.load_state_dict(safetensors.torch.load(serialize_original_state_dict(fine_tuned)), strict=True)
    torch.testing.assert_close(original(images), fine_tuned(images), atol=1e-4, rtol=0)
    assert result.hyperparameters.optimizer == "relative-muon"
    assert result.hyperparameters.eps_warmup_fraction == 0.3
    assert fine_tuned.defences.recipe == "stored"
    assert result.state.best_metrics.clean_accuracy == 1
    assert result.state.best_metrics.robust_accuracy > 0.85


def test_fine_tuning_restores_optimizer_state_on_resume(run_import):
    # Each batch has all the images, and the recipe has no state or randomness, so every step is deterministic.
    dataset = make_bar_dataset(6)
    defences = DefenceSet(AdversarialTraining("fgsm-mix"))
    config = TrainingConfig(class_count=3, threats=THREATS, budget_s=0, steps=10, defences=defences)
    model = deserialize_classifier(run_import(EdgeCaseModel(channel_count=1), new_head=True, resize=12).weights)
    checkpoints = []
    uninterrupted = train_classifier(config, dataset, dataset, CPU, pretrained=model, on_checkpoint=checkpoints.append)
    resumed = train_classifier(config, dataset, dataset, CPU, pretrained=model, resume=checkpoints[2])
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "options", "pattern"),
    [
        (WrappedModel(lambda images: images if images.mean() > 0 else -images), {}, "cannot be traced"),
        (WrappedModel(torch.Tensor.detach), {}, "cannot be trained"),
        (WrappedModel(postprocess=lambda logits: logits.repeat(1, 2)), {}, "6 outputs.*linear layer"),
        (
            WrappedModel(postprocess=lambda logits: logits.roll(1, 1)),
            {},
            "--classes (b-green,c-blue,a-red|c-blue,a-red)",
        ),
        (build_channel_mean_model().double(), {}, "float64.*float32"),
        (build_channel_mean_model(), {"classes": ["a-red", "b-green", "teal"]}, "images of 'c-blue'"),
        (build_channel_mean_model(), {"classes": CLASSES, "new_head": True}, "--classes.*--new-head"),
        ("resnet18.onnx", {}, "'resnet18.onnx' is neither a file"),
    ],
)
def test_import_model_rejects_unsupported_model(run_import, model, options, pattern):
    with pytest.raises(HopliteError, match=pattern):
        run_import(model, **options)


def test_import_model_rejects_preprocessing_unsupported_by_consumers(run_import):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": "border"})
    with pytest.raises(HopliteError, match="timm's border crop"):
        run_import(model)


def test_read_image_rejects_resize_of_extreme_aspect_ratio():
    with pytest.raises(ImageDecodeError, match="aspect ratio"):
        read_image(Image.new("L", (1, 10**5)), ImageShape(1, 224, 224), ResizeAndCrop(256, ImageSize(224, 224)))
