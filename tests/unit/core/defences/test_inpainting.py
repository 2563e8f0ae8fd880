"""AEPecker's inpainting and Siamese detector, and the in-range attack on both."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from hoplite_core.attacks.arsenal import AttackSchedule
from hoplite_core.attacks.runner import run_attack
from hoplite_core.defences.inpainting import Inpainting, _apply_median_filter
from hoplite_core.evaluation import evaluator
from hoplite_core.evaluation.evaluator import evaluate_shard
from hoplite_core.evaluation.gradient_masking import SurrogateModel
from hoplite_core.images.types import ImageShape
from hoplite_core.threats import Threat
from tests.support.defences import IMAGES, LABELS, get_defended_model, wrap_network


@pytest.mark.parametrize("shape", [(2, 3, 9, 7), (1, 1, 1, 5), (1, 1, 2, 1)])
def test_apply_median_filter_matches_scipy(shape):
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    expected = ndimage.median_filter(images.numpy(), (1, 1, 3, 3), mode="nearest")
    assert np.array_equal(_apply_median_filter(images), expected)


def test_inpaint_images_replaces_only_isolated_extreme_values():
    image = torch.full((1, 3, 9, 9), 100 / 255)
    image[:, :, :, 6:] = 1  # extreme, but not isolated
    image[0, 1, 4, 3] = 0.69  # isolated, but not extreme
    image[0, 0, 1, 1] = 1
    image[0, 0, 1, 2] = 108 / 255
    image[0, 2, 8, 8] = 0
    expected = image.clone()
    expected[0, 0, 1, 1] = 101 / 255
    expected[0, 2, 8, 8] = 1
    torch.testing.assert_close(Inpainting().inpaint_images(image), expected)


def test_inpaint_images_preserves_values_without_unmasked_neighbours():
    stripes = (torch.arange(9) % 2).float().expand(1, 1, 5, 9)
    assert torch.equal(Inpainting().inpaint_images(stripes)[..., 2:7], stripes[..., 2:7])


def test_in_range_attack_evades_inpainting(monkeypatch):
    """The wrong logit is the sum of 25 pixels, which must rise by 1.1. Each can rise by 0.2 without being masked."""
    lattice = torch.zeros(20, 20)
    lattice[1::4, 1::4] = 1
    linear = nn.Linear(400, 2)
    linear.weight.data = torch.stack([torch.zeros(400), lattice.flatten()])
    linear.bias.data = torch.tensor([25 / 2 + 1.1, 0])
    model = wrap_network(nn.Sequential(nn.Flatten(), linear), "inpainting", ImageShape(1, 20, 20), class_count=2)
    no_attacks = SurrogateModel(model, schedule=AttackSchedule([]))
    monkeypatch.setattr(evaluator, "build_finite_difference_surrogate", lambda *_: no_attacks)
    images = torch.full((1, 1, 20, 20), 0.5)
    threat = Threat("l0", 6)

    result, adv_images = evaluate_shard(model, images, torch.zeros(1, dtype=torch.long), [threat], seed=0)

    assert result.broken_by[threat][0].startswith("in-range-inpainting:")
    assert adv_images.max() == pytest.approx(178 / 255)


def test_siamese_flags_jsma_but_not_in_range_attack():
    model = get_defended_model("siamese")
    threat = Threat("l0", 100)
    jsma = run_attack("jsma", model, IMAGES, LABELS, threat)
    assert jsma.fooled.all()
    assert (model.forward_with_suspicion(IMAGES)[1] <= 0).all()
    assert (model.forward_with_suspicion(jsma.images)[1] > 0).all()

    result = evaluate_shard(model, IMAGES[:8], LABELS[:8], [threat], seed=0, with_defence_metrics=True).result
    assert result.with_rejection.accuracy_by_attacker == {"unaware": 1, "knows_everything": 0}
