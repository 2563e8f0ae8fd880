"""An audit of a release is as strict as the evaluation that produced its manifest."""

import hashlib
from dataclasses import replace

import pytest
import torch

import hoplite
from hoplite_core.attacks.arsenal import ALL_CANDIDATES, AttackSchedule, AttackStage
from hoplite_core.datasets.perceptual_hash import compute_perceptual_hashes
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.export import export_classifier
from hoplite_core.defences.registry import parse_defences
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.delivery.repository.ledger import Ledger, ReleaseRecord
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.evaluation import evaluator
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.threats import Threat
from hoplite_core.workspace.layout import Workspace
from tests.support import delivery
from tests.support.audit import audit_directory, make_color_files

SHAPE = ImageShape(3, 8, 8)


def add_release(workspace, model=None, record=None, **manifest_fields):
    package = delivery.make_package(shape=SHAPE, classes=["red", "green", "blue"])
    if model:
        logits = model(torch.tensor(package.canary_images) / 255).detach().numpy()
        package = replace(package, model=export_classifier(model).onnx, canary_logits=logits)
    package = replace(package, manifest=package.manifest.model_copy(update=manifest_fields))
    Ledger(workspace.ledger_file).add_release(package, record or ReleaseRecord())


@pytest.mark.integration
def test_audit_of_release_runs_adaptive_attacks(tmp_path, monkeypatch):
    monkeypatch.setattr(
        evaluator, "get_schedule", lambda *arguments, **keywords: AttackSchedule([AttackStage("fgsm", ALL_CANDIDATES)])
    )
    threat = Threat("linf", 6 / 255)
    model = DefendedClassifier.from_seed(Architecture(SHAPE, class_count=3, width=4), seed=0).set_defences(
        parse_defences("jpeg"), seed=0
    )
    images = torch.randint(0, 256, (10, *SHAPE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    model.last_layer[1].data -= model(images / 255).mean(0).detach()
    labels = model(images / 255).argmax(1)
    workspace = Workspace(tmp_path / "workspace")
    weights_path = workspace.get_run_directory(delivery.NAME, "first") / "weights.safetensors"
    weights_path.parent.mkdir(parents=True)
    weights_path.write_bytes(serialize_classifier(model))
    record = ReleaseRecord(run_id="first", weights_sha256=hashlib.sha256(serialize_classifier(model)).hexdigest())
    add_release(workspace, model, record, defence_settings=model.defences.settings)

    expected = evaluator.evaluate_robustness(model, images, labels, [threat], device=torch.device("cpu"))
    result = hoplite.audit(delivery.NAME, images, labels, threat.eps, workspace=workspace.root, save=tmp_path / "saved")
    assert any(":" in attack for attack in expected.broken_by[threat])
    assert result.robust_accuracy == expected.robust_accuracy
    assert result.score.broken_by[threat].tolist() == expected.broken_by[threat].tolist()
    assert result.saved.image_count > 0

    weights_path.write_bytes(b"modified")
    with pytest.raises(HopliteError, match=r"weights\.safetensors"):
        hoplite.audit(delivery.NAME, images, labels, threat.eps, workspace=workspace.root)


def test_audit_of_release_repeats_manifest_warnings(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    add_release(workspace, warnings=["The test images may have been trained on."])
    result = audit_directory(
        delivery.NAME, tmp_path, make_color_files(names=["red", "green", "blue"]), workspace=workspace
    )
    assert "The test images may have been trained on." in result.write_report(tmp_path / "report").read_text()


@pytest.mark.parametrize(("split", "verdict"), [("train", "inconclusive"), ("test", "passed")])
def test_audit_of_release_is_inconclusive_on_training_images(tmp_path, split, verdict):
    workspace = Workspace(tmp_path / "workspace")
    add_release(workspace, record=ReleaseRecord(run_id="first"))
    images = torch.randint(0, 256, (10, *SHAPE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    perceptual_hashes = {
        str(index): value.tobytes() for index, value in enumerate(compute_perceptual_hashes(images[:4].numpy()))
    }
    table = SplitTable([(digest, split, "") for digest in perceptual_hashes], perceptual_hashes)
    table.write(workspace.get_run_directory(delivery.NAME, "first") / "splits.csv")
    result = hoplite.audit(delivery.NAME, images, images.sum((2, 3)).argmax(1), 0, workspace=workspace.root)
    assert result.get_verdict(0.9) == verdict
    assert any("4 of the 10" in warning for warning in result.warnings) == (split == "train")


def test_audit_of_release_rejects_other_normalization(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    add_release(workspace)
    with pytest.raises(UsageError, match=r"--mean 0\.5"):
        audit_directory(
            delivery.NAME, tmp_path, make_color_files(names=["red", "green", "blue"]), workspace=workspace, mean=0.5
        )
