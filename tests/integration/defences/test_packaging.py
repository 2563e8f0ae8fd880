"""The package that a consumer pulls behaves like the model that was evaluated, for every defence."""

import io
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import hoplite
from hoplite_core.attacks.wrappers import has_input_rounding
from hoplite_core.audit.loaders.onnx_model import load_onnx_model
from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.defences.export import export_classifier
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats.package import ReportFiles
from hoplite_core.delivery.inference.model import are_logits_close
from hoplite_core.delivery.repository import operations
from hoplite_core.lifecycle.example_store import StoreIndex
from hoplite_core.lifecycle.gate import GateDecision, GateVerdict
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import ChallengerEvaluation
from hoplite_core.models.execution import freeze_model
from hoplite_core.workspace.data_directory import SPLIT_TABLE_FILE
from hoplite_core.workspace.run_directory import ONNX_FILE
from hoplite_core.workspace.settings import HopliteSettings
from hoplite_tasks.stages import package as stage
from tests.support.defences import DATA, DEFENCE_SPECS, IMAGES, TEST, THREAT, get_defended_model, get_evaluation
from tests.support.delivery import Provider
from tests.support.training import create_dataset

NAME = "colors"
COMBINED_SPEC = "inpainting+jpeg+bit-depth+crop:crops=2+statistical+auxiliary-network+mutation"
ROUNDING_SPECS = ("jpeg", "bit-depth", "inpainting", COMBINED_SPEC)


@mock.patch.multiple(stage, read_report=mock.Mock(), build_consumer_report=lambda _: ReportFiles())
def publish_and_pull_model(directory, model, onnx_model, result, adv_images):
    """Package, publish and pull `model` under `directory`, and return the model that the consumer loads."""
    provider = Provider.create(directory / "provider")
    settings = HopliteSettings(sources=["-"], threats=[{"eps": THREAT.eps}])
    context = RunContext.create(provider.workspace, NAME, settings, cycle_id="1")
    split_table_path = provider.workspace.get_data_directory(NAME) / SPLIT_TABLE_FILE
    split_table_path.parent.mkdir(parents=True)
    split_table_path.touch()
    context.directory.write_file(ONNX_FILE, onnx_model)
    challenger = SimpleNamespace(
        training=SimpleNamespace(weights=serialize_classifier(model)),
        validation_accuracy=None,
        warm_start=None,
        defence_search=None,
    )
    stage.package_release(
        context,
        create_dataset(directory / "dataset", "abcd", dict.fromkeys(SPLITS, TEST) | {"train": DATA}),
        challenger,
        ChallengerEvaluation(
            test_images=TEST, test=result, adv_images=adv_images, gate=result, comparisons={}, duration_s=0
        ),
        GateDecision(GateVerdict("publish", ""), 1),
        StoreIndex(),
    )
    operations.publish_workspace(provider.workspace)
    updater.pull_releases(provider.invite_consumer(directory / "consumer", [NAME]))
    return hoplite.load(NAME, home=directory / "consumer")


def assert_manifest_matches(manifest, model, result):
    assert manifest.defences == model.defences.names
    assert manifest.defence_settings == model.defences.settings
    assert manifest.certified_accuracy == result.certified_accuracy
    if result.with_rejection:
        assert manifest.with_rejection.false_positive_rate == result.with_rejection.false_positive_rate


def assert_outputs_match(consumer_model, program, model, images):
    expected_logits = model(images).detach().numpy()
    assert are_logits_close(consumer_model.logits(images.numpy()), expected_logits)
    assert are_logits_close(program(images).detach().numpy(), expected_logits)
    if model.detectors:
        suspicion = model.forward_with_suspicion(images)[1].detach().numpy()
        predictions = consumer_model.predict(images.numpy())
        assert [prediction.suspicion for prediction in predictions] == pytest.approx(suspicion, rel=1e-3, abs=1e-3)
        assert [prediction.suspicious for prediction in predictions] == (suspicion > 0).tolist()


def assert_gradients_match(program, model):
    """Assert that the gradients of the exported `program` match `model`, because third-party attacks use them."""
    images = IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(program(images)[:, 0].sum(), images)
    (expected,) = torch.autograd.grad(model(images)[:, 0].sum(), images)
    assert gradient.flatten(1).any(1).all()
    assert torch.cosine_similarity(gradient.flatten(), expected.flatten(), dim=0) > 0.999


@pytest.mark.parametrize("spec", [*DEFENCE_SPECS, COMBINED_SPEC])
def test_pulled_package_matches_evaluated_model(spec, tmp_path):
    model = get_defended_model(spec)
    result, adv_images = get_evaluation(spec)

    exported = export_classifier(model)
    program = torch.export.load(io.BytesIO(exported.program)).module()
    consumer_model = publish_and_pull_model(tmp_path, model, exported.onnx, result, adv_images)

    assert_manifest_matches(consumer_model.manifest, model, result)
    for images in (IMAGES, torch.tensor(adv_images), IMAGES[:1]):
        assert_outputs_match(consumer_model, program, model, images)
    assert_gradients_match(program, model)
    assert np.array_equal(consumer_model.logits(adv_images).argmax(1) == TEST.labels, result.robust())
    is_deterministic = consumer_model.predict(adv_images) == consumer_model.predict(adv_images)
    assert is_deterministic == ("smoothing" not in spec)
    assert (consumer_model.batch_p_value(adv_images) is not None) == ("statistical" in spec)
    assert b"pattern_colors" not in exported.onnx + exported.program  # the trapdoors' secret
    with freeze_model(program):
        assert has_input_rounding(program, IMAGES) == (spec in ROUNDING_SPECS)
    if spec == COMBINED_SPEC:
        audited = load_onnx_model(exported.onnx, NAME).network
        assert are_logits_close(audited(IMAGES).detach().numpy(), model(IMAGES).detach().numpy())
        assert has_input_rounding(audited, IMAGES)


@pytest.mark.parametrize(
    ("max_logit", "error", "expected"), [(2000, 0.01, True), (2000, 0.03, False), (20, 0.002, False)]
)
def test_are_logits_close_scales_tolerance_with_magnitude(max_logit, error, expected):
    logits = np.float32([[max_logit, 0]])
    assert are_logits_close(logits + np.float32(error), logits) == expected
