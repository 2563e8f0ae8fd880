"""The adversarial examples that an audit saves as 8-bit PNG files."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import hoplite
from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.quantized import run_quantized_attack
from hoplite_core.errors import UsageError
from hoplite_core.threats import Threat
from tests.support.audit import (
    EPS,
    LABELS,
    PGD_ONLY,
    build_channel_mean_model,
    get_unexpected_warnings,
    make_color_images,
)

IMAGES = make_color_images()


def read_saved_examples(directory):
    """Return the index of each saved example's clean image, and the examples as uint8 NCHW."""
    entries = json.loads((directory / "examples.json").read_text())
    png_paths = {path.relative_to(directory).as_posix() for path in directory.rglob("*.png")}
    assert {entry["file"] for entry in entries} == png_paths
    images = [np.asarray(Image.open(directory / entry["file"])).transpose(2, 0, 1) for entry in entries]
    return [entry["image"] for entry in entries], np.stack(images)


@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", np.inf, EPS), ("l2", 2, 0.31)])
def test_audit_saves_misclassified_examples_within_eps(tmp_path, norm, order, eps):
    result = hoplite.audit(
        build_channel_mean_model(), IMAGES, LABELS, eps, norm=norm, save=tmp_path / "out", **PGD_ONLY
    )
    indices, adv_images = read_saved_examples(tmp_path / "out")
    assert indices == list(range(3, 12))
    assert result.saved.image_count == 9
    assert result.saved.unstorable == 0
    perturbations = (adv_images.astype(float) - IMAGES[indices]).reshape(9, -1) / 255
    assert np.linalg.norm(perturbations, order, axis=1).max() <= eps
    assert (adv_images.mean(axis=(2, 3)).argmax(1) != LABELS[indices]).all()


def test_audit_saves_l0_examples_despite_float_rounding_error(tmp_path):
    images = np.nextafter((IMAGES / 255).astype(np.float32), np.float32(1))
    model = build_channel_mean_model()
    result = hoplite.audit(model, images, LABELS, 1, norm="l0", attacks="sparse-rs", save=tmp_path / "out")
    indices, adv_images = read_saved_examples(tmp_path / "out")
    assert indices == [3, 4, 5]
    assert result.saved.unstorable == 0
    assert (adv_images != IMAGES[indices]).any(1).sum((1, 2)).tolist() == [1, 1, 1]


def test_audit_counts_examples_without_uint8_equivalent(tmp_path):
    result = hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, 7.9 / 255, save=tmp_path / "out", **PGD_ONLY)
    indices, _ = read_saved_examples(tmp_path / "out")
    assert indices == list(range(3, 9))
    assert result.robust_accuracy == 0.6
    assert result.saved.unstorable == 3
    assert get_unexpected_warnings(result)[0].startswith("For 3 ")


def test_run_quantized_attack_continues_when_rounding_undoes_attack():
    model = build_channel_mean_model()
    clean_image = torch.tensor(make_color_images([3], [0])) / 255
    adv_image = clean_image + torch.tensor([-2.4, 0.7, 0])[:, None, None] / 255
    assert model(adv_image).argmax() == 1
    result = run_quantized_attack(
        model, build_ball(clean_image, Threat("linf", EPS)), Goal(torch.tensor([0])), adv_image
    )
    red, green, blue = result.uint8_images[0].float().mean((1, 2))
    assert result.success.all()
    assert red < max(green, blue)


def test_audit_replaces_unsafe_class_names_in_paths(tmp_path):
    names = ["../escaped", "émeraude [2]", "examples.json"]
    hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, EPS, classes=names, save=tmp_path / "out", **PGD_ONLY)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"0", "émeraude [2]", "2", "examples.json"}
    assert json.loads((tmp_path / "out/examples.json").read_text())[0]["label"] == "../escaped"


def test_audit_rejects_nonempty_save_directory(tmp_path):
    (tmp_path / "examples.json").write_text("existing")
    with pytest.raises(UsageError, match=re.escape(str(tmp_path))):
        hoplite.audit(build_channel_mean_model(), IMAGES, LABELS, EPS, save=tmp_path)
    assert (tmp_path / "examples.json").read_text() == "existing"
