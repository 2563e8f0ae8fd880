"""Screening as a step of cleaning, on real digit images."""

import numpy as np
import pytest
import torch

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.issues import POISON_KIND, DataIssue
from hoplite_core.datasets.overrides import Decision
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.images.types import ImageShape, ImageSize
from hoplite_core.models.architectures import Architecture
from hoplite_core.optim.budget import StepBudget
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.poisoning.badnets import Stamp, Veil, plant_backdoor
from hoplite_core.poisoning.flips import flip_labels
from hoplite_core.poisoning.frogs import plant_frogs
from hoplite_core.screening import analysis, backdoors, cross_validation
from hoplite_core.screening.analysis import ScreeningFindings
from hoplite_core.screening.backdoors import Backdoor
from hoplite_core.screening.label_errors import LabelIssue
from hoplite_core.screening.screen import Screener
from hoplite_core.threats import Threat
from hoplite_core.training.loop import run_training_loop
from tests.support.datasets import make_image_files, write_source
from tests.support.screening import get_image_path, load_digits, make_pixel_backbone, write_class_directories
from tests.support.training import make_part


def clean_source(directory, screener=None, decisions=(), size=(28, 28)):
    """Ingest and clean `directory/source`."""
    with open_sources(["source"], directory) as source_index:
        ingested = ingest_images(source_index, ImageSize(*size), directory / "ingested")
    return clean_dataset(ingested, SplitTable(), decisions, screener or Screener())


def get_issue_paths(issues, kind):
    return {issue.path for issue in issues if issue.kind == kind}


def get_image_paths(data, indices, prefix=""):
    return {prefix + get_image_path(data, index) for index in indices}


def train_three_digit_classifier(data):
    architecture = Architecture(ImageShape(1, 28, 28), class_count=3, width=32, family="resnet", block_count=0)
    model = DefendedClassifier.from_seed(architecture, seed=0)
    hyperparameters = Hyperparameters(
        batch_size=64,
        learning_rate=0.03,
        weight_decay=0.1,
        logit_adjustment=(0, 0, 0),
        recipe="pgd",
        validation_count=1,
    )
    run_training_loop(model, data, data, [Threat("linf", 0)], hyperparameters, StepBudget(60))
    return model.requires_grad_(False)


@pytest.mark.integration
def test_screener_retains_clean_data_and_skips_tiny_class(tmp_path):
    data = load_digits(600, class_count=5)
    write_class_directories(tmp_path / "source", data.take((data.labels < 4) | (np.cumsum(data.labels == 4) <= 4)))

    report = clean_source(tmp_path).report

    assert report.rejected == []
    assert report.warnings == []
    assert not report.screened
    assert report.unscreened_classes == ["4"]
    flagged_paths = get_issue_paths(report.flagged, "wrong label")
    assert len(flagged_paths) <= 4
    assert not any(path.startswith("4/") for path in flagged_paths)


@pytest.mark.integration
def test_screener_flags_wrong_labels_in_small_classes(tmp_path):
    digits = load_digits(600)
    small_classes = digits.take(np.concatenate([np.flatnonzero(digits.labels == label)[:18] for label in range(10)]))
    poisoned = flip_labels(small_classes, class_count=10, fraction=0.05)
    write_class_directories(tmp_path / "source", poisoned.data)

    report = clean_source(tmp_path).report

    flagged_paths = get_issue_paths(report.flagged, "wrong label")
    flipped_paths = get_image_paths(poisoned.data, poisoned.indices)
    assert len(flagged_paths & flipped_paths) >= 5
    assert len(flagged_paths - flipped_paths) <= 3
    assert report.screened
    assert report.unscreened_classes == []


@pytest.mark.parametrize(
    ("trigger", "description"),
    [
        (Stamp(random_position=True), "patch trigger"),
        pytest.param(Veil(0.2), "blended trigger", marks=pytest.mark.integration),
    ],
)
def test_screener_rejects_backdoor_except_in_test_split_or_if_overridden(tmp_path, trigger, description):
    digits = load_digits(800)
    training = plant_backdoor(digits.take(slice(700)), trigger, target=3, fraction=0.08)
    test = plant_backdoor(digits.take(slice(700, 800)), trigger, target=3, fraction=0.05)
    write_class_directories(tmp_path / "source/train", training.data)
    write_class_directories(tmp_path / "source/test", test.data)
    kept_path, *rejected_paths = sorted(get_image_paths(training.data, training.indices, prefix="train/"))

    cleaned = clean_source(tmp_path, decisions=[Decision(kept_path, "keep")])

    report = cleaned.report
    assert {issue.path: issue.kind for issue in report.rejected} == dict.fromkeys(rejected_paths, POISON_KIND)
    assert description in report.rejected[0].reason
    assert get_issue_paths(report.flagged, POISON_KIND) == get_image_paths(test.data, test.indices, prefix="test/")
    assert len(cleaned.records["test"]) == 100
    kept_labels = {record.path: record.label for records in cleaned.records.values() for record in records}
    assert kept_labels[kept_path] == "3"
    (warning,) = report.warnings
    assert warning.startswith("Backdoor: 61 images")


@pytest.mark.integration
def test_screener_accepts_class_defined_by_patches(tmp_path):
    """As in defect detection, class 1 has either of two small defects, and class 0 has none."""
    images = load_digits(500).images.copy()
    images[:100] = Stamp(random_position=True).apply(images[:100], np.random.default_rng(0))
    images[100:200, :, 1:3, 1:5] = 255
    write_class_directories(tmp_path / "source", make_part(images, np.repeat([1, 0], [200, 300])))

    report = clean_source(tmp_path).report

    assert report.rejected == []
    assert report.warnings == []
    assert report.screened


def test_screener_flags_uncertain_trigger_as_shortcut(tmp_path, monkeypatch):
    write_source(tmp_path / "source", make_image_files("a", "b", count=80))
    logo = Backdoor(0, "patch trigger", attack_success_rate=0.9, poisoned_indices=np.array([0, 1]), is_certain=False)
    findings = ScreeningFindings(backdoors=[logo], collisions=np.zeros(0, int), label_issues=[])
    monkeypatch.setattr(analysis, "analyze_dataset", lambda *_: findings)

    report = clean_source(tmp_path).report

    assert report.rejected == []
    assert report.known_poison == {}
    assert [issue.kind for issue in report.flagged] == ["shortcut", "shortcut"]
    for issue in report.flagged:
        assert all(value in issue.reason for value in ("patch trigger", "90%", "'a'"))


@pytest.mark.integration
def test_screener_rejects_poison_frogs_for_initial_weights(tmp_path):
    digits = load_digits(700, class_count=3)
    old_data = digits.take(slice(600))
    write_class_directories(tmp_path / "source", old_data)
    old_hashes = {record.hash for record in clean_source(tmp_path, screener=lambda *_: set()).ingested.records}
    champion = train_three_digit_classifier(old_data)
    weights_path = tmp_path / "champion.safetensors"
    weights_path.write_bytes(serialize_classifier(champion))
    poisoned = plant_frogs(
        digits.take(slice(600, 700)),
        champion.features,
        victims=old_data.images[old_data.labels == 2][:1],
        target_labels=np.array([0]),
        poisons_per_victim=20,
        eps=0.5,
    )
    all_data = make_part(np.concatenate([old_data.images, poisoned.data.images]), digits.labels)
    write_class_directories(tmp_path / "source", all_data)

    cleaned = clean_source(tmp_path, Screener(initial_weights_path=weights_path, champion_hashes=old_hashes))

    poison_paths = get_image_paths(all_data, len(old_data) + poisoned.indices)
    rejected_paths = get_issue_paths(cleaned.report.rejected, POISON_KIND)
    assert len(rejected_paths) == len(cleaned.report.rejected)
    assert rejected_paths <= poison_paths
    # Some of the poison does not converge to the victim's features, and is missed.
    missed_paths = poison_paths.intersection(record.path for record in cleaned.records["train"])
    assert len(rejected_paths) > len(missed_paths)


@pytest.mark.integration
@pytest.mark.parametrize("size", [(8, 8), (301, 19)])
def test_screener_reports_no_issues_in_noise_and_restores_torch_state(tmp_path, monkeypatch, size):
    monkeypatch.setattr(cross_validation, "_MIN_SAMPLE_COUNT", 0)
    monkeypatch.setattr(cross_validation, "_EPOCHS", 4)
    monkeypatch.setattr(backdoors, "_DETECTOR_SAMPLE_COUNT", 240)
    write_source(tmp_path / "source", make_image_files("a", "b", count=80, shape=(*size, 3)))
    rng_state = torch.get_rng_state()
    thread_count = torch.get_num_threads()

    report = clean_source(tmp_path, size=size).report

    assert report.rejected == []
    assert report.warnings == []
    assert not report.screened  # no model can learn noise
    assert report.unscreened_classes == ["a", "b"]
    assert get_issue_paths(report.flagged, "wrong label") == set()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == thread_count


@pytest.fixture
def flipped_data(tmp_path, monkeypatch):
    """A source of noise images with flipped labels, whose class shows in three pixels. The proxy models miss them."""
    monkeypatch.setattr(cross_validation, "_MIN_SAMPLE_COUNT", 0)
    monkeypatch.setattr(cross_validation, "_EPOCHS", 1)
    monkeypatch.setattr(analysis, "find_backdoors", lambda *_: [])
    labels = np.arange(240) % 3
    images = np.random.default_rng(0).integers(256, size=(240, 1, 8, 8))
    images[:, 0, 0, :3] = 120 + images[:, 0, 0, :3] // 64 + 12 * np.eye(3)[labels]
    flipped = flip_labels(make_part(images, labels), class_count=3, fraction=0.05)
    write_class_directories(tmp_path / "source", flipped.data)
    return flipped


def clean_with_backbone(directory, pixel_indices):
    path = directory / "backbone.safetensors"
    path.write_bytes(serialize_classifier(make_pixel_backbone(pixel_indices)))
    return clean_source(directory, Screener(initial_weights_path=path, backbone_path=path), size=(8, 8))


def test_screener_flags_wrong_labels_in_backbone_features(tmp_path, flipped_data):
    report = clean_with_backbone(tmp_path, [0, 1, 2]).report

    flagged_paths = get_issue_paths(report.flagged, "wrong label")
    assert flagged_paths <= get_image_paths(flipped_data.data, flipped_data.indices)
    assert len(flagged_paths) > len(flipped_data.indices) / 2
    assert report.rejected == []
    assert report.screened


@pytest.mark.usefixtures("flipped_data")
def test_screener_flags_nothing_in_uninformative_backbone_features(tmp_path):
    report = clean_with_backbone(tmp_path, [10, 11, 12]).report

    assert report.flagged == []
    assert not report.screened


@pytest.mark.parametrize(
    ("pixel_indices", "expected_kind"), [([0, 1, 2], "disputed label"), ([10, 11, 12], "wrong label")]
)
def test_screener_retains_proxy_issues_with_backbone(tmp_path, monkeypatch, flipped_data, pixel_indices, expected_kind):
    def flag_every_label(dataset, *_):
        issues = [LabelIssue(index, 0, probability=0.05) for index in range(len(dataset.data))]
        return issues, np.ones(len(issues), bool)

    monkeypatch.setattr(analysis, "_check_labels", flag_every_label)

    report = clean_with_backbone(tmp_path, pixel_indices).report

    flipped_paths = get_image_paths(flipped_data.data, flipped_data.indices)
    assert len(report.flagged) == len(flipped_data.data)
    assert {issue.kind for issue in report.flagged if issue.path not in flipped_paths} == {expected_kind}


def test_screener_rejects_known_poison_unless_overridden(tmp_path):
    write_source(tmp_path / "source", make_image_files("cat", "dog"))
    rejected, kept = clean_source(tmp_path).ingested.records[:2]
    known_poison = dict.fromkeys([rejected.hash, kept.hash, "hash of a deleted image"], "poison: earlier run")

    report = clean_source(tmp_path, Screener(known_poison), [Decision(kept.path, "keep")]).report

    assert report.rejected == [DataIssue(rejected.path, "poison: earlier run")]
    assert report.known_poison == known_poison
    assert not report.screened
    assert report.unscreened_classes == ["cat", "dog"]
