import io
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import hoplite_core
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.export import export_classifier
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.training.detectors import fit_detectors
from tests.support.defences import DATA, IMAGES, VALIDATION, make_training_config, make_untrained_model
from tests.support.traced import make_traced_classifier


@pytest.mark.parametrize("shape", [ImageShape(1, 28, 28), ImageShape(3, 67, 13)])
def test_export_classifier_matches_model_and_omits_paths(shape):
    model = DefendedClassifier.from_seed(Architecture(shape, class_count=3, width=8), seed=0)
    model.inverse_temperature = 2.5

    exported = export_classifier(model)

    program = torch.export.load(io.BytesIO(exported.program)).module()
    session = onnxruntime.InferenceSession(exported.onnx)
    for batch_size in (1, 2, 7):
        images = torch.rand(batch_size, *shape, requires_grad=True)
        logits = model(images)
        program_logits = program(images)
        (onnx_logits,) = session.run(["logits"], {"images": images.detach().numpy()})
        torch.testing.assert_close(program_logits, logits)
        np.testing.assert_allclose(onnx_logits, logits.detach(), atol=1e-5)
        expected_gradient = torch.autograd.grad(logits.sum(), images)
        torch.testing.assert_close(torch.autograd.grad(program_logits.sum(), images), expected_gradient)
    assert str(Path(hoplite_core.__file__).parent).encode() not in exported.onnx + exported.program


def test_export_classifier_includes_detectors_of_traced_model():
    config = make_training_config("statistical+mutation")
    model = make_traced_classifier().set_defences(config.defences, seed=0)
    fit_detectors(model, config, DATA, VALIDATION, image_budget=0)
    session = onnxruntime.InferenceSession(export_classifier(model).onnx)
    outputs = session.run(["logits", "suspicion"], {"images": IMAGES.numpy()})
    for actual, expected in zip(outputs, model.forward_with_suspicion(IMAGES), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-3)


def test_export_classifier_preserves_frozen_name_of_noise_input():
    model = make_untrained_model("smoothing:draws=2", ImageShape(1, 8, 8), class_count=2)
    session = onnxruntime.InferenceSession(export_classifier(model).onnx)
    assert [noise.name for noise in session.get_overridable_initializers()] == ["parts.smoothing.noise"]
