import pytest
import torch

from hoplite_core.attacks.balls import build_ball
from hoplite_core.optim.config import AttackStrength, BatchContext
from hoplite_core.threats import Threat
from hoplite_core.training.attacks import attack_l0, attack_patch, compute_perturbation_shrinkage

IMAGES = torch.full((16, 1, 10, 10), 0.5)


def build_context(threat, compute_wrong_logit, initial_adv_images=IMAGES):
    """Return the context of a two-class model whose true logit is 0."""

    def classify_images(images):
        return torch.stack([torch.zeros(len(images)), compute_wrong_logit(images[:, 0])], 1)

    return BatchContext(
        model=classify_images,
        ball=build_ball(IMAGES, threat),
        labels=torch.zeros(len(IMAGES), dtype=torch.long),
        initial_adv_images=initial_adv_images,
        attack_strength=AttackStrength(threat, eps_scale=1, steps=1, step_size=0),
        progress=torch.zeros(()),
        generator=torch.Generator().manual_seed(0),
        logit_adjustment=torch.zeros(2),
    )


@pytest.mark.parametrize(
    ("logit_deficits", "expected"),
    [([-2, 0, 0.5, 1.1, 9], [0, 0, 0, 0.5, 1]), ([5, 6, 7, 7.25, 9], [0, 0, 0, 0.25, 1]), ([9], [0])],
)
def test_compute_perturbation_shrinkage_affects_only_large_deficits_in_half_of_batch(logit_deficits, expected):
    logits = torch.tensor([[0.0, deficit] for deficit in logit_deficits])
    labels = torch.zeros(len(logits), dtype=torch.long)
    assert compute_perturbation_shrinkage(logits, labels).tolist() == pytest.approx(expected)


def test_attack_l0_changes_relevant_pixels_by_varied_amounts():
    context = build_context(Threat("l0", 3), lambda pixels: pixels[:, 0, :6].sum(1) - pixels[:, 9, :6].sum(1))
    expected_signs = torch.zeros_like(IMAGES)
    expected_signs[..., 0, :6] = 1
    expected_signs[..., 9, :6] = -1

    deltas = attack_l0(context) - IMAGES

    assert torch.equal(deltas, deltas.abs() * expected_signs)
    assert set((deltas != 0).sum((1, 2, 3)).tolist()) <= {2, 3, 4, 5, 6}  # two pixels in each of three iterations
    magnitudes = deltas.abs()[deltas != 0]
    assert magnitudes.min() < 0.25
    assert magnitudes.max() == 0.5


def test_attack_patch_retains_stored_patch_with_higher_loss():
    def compute_wrong_logit(pixels):
        # The most effective corner has no gradient until it is nearly white, so a new patch misses it.
        return pixels[:, 0, 0] + 100 * (pixels[:, 8:, 8:].mean((1, 2)) - 0.9).relu()

    threat = Threat("patch", 0.04)
    stored_images = IMAGES.clone()
    stored_images[:8, :, 8:, 8:] = 0.95

    adv_images = attack_patch(build_context(threat, compute_wrong_logit, stored_images))

    assert build_ball(IMAGES, threat).contains(adv_images).all()
    assert (compute_wrong_logit(adv_images[:8, 0]) > compute_wrong_logit(stored_images[:8, 0])).all()
    assert (adv_images[8:, 0, 0, 0] > 0.6).all()
