"""BPDA and EOT on a linear model that only a near-optimal attack can fool."""

import pytest
import torch
from torch import nn

from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.runner import run_attack
from hoplite_core.attacks.wrappers import BPDA, EOT, fooling_rate
from hoplite_core.errors import UsageError
from hoplite_core.threats import Threat
from tests.support.attacks import make_mid_grey_images, make_vulnerable_linear_model, make_zero_labels

LINF = Threat("linf", 0.1)
IMAGES = make_mid_grey_images(4)
LABELS = make_zero_labels(4)


def quantize_with_numpy(images):
    return torch.from_numpy((images.numpy() * 64).round() / 64)


def test_bpda_preserves_forward_pass_and_restores_gradient():
    model = make_vulnerable_linear_model(IMAGES, LINF.eps, 0.8)
    defended_model = nn.Sequential(BPDA(quantize_with_numpy), model)
    assert defended_model(IMAGES.clone().requires_grad_()).equal(model(quantize_with_numpy(IMAGES)))
    assert run_attack("pgd", defended_model, IMAGES, LABELS, LINF).fooled.all()


def test_bpda_uses_surrogate_gradient():
    model = make_vulnerable_linear_model(IMAGES, LINF.eps, 0.8)
    zero_gradient_model = nn.Sequential(BPDA(quantize_with_numpy, torch.round), model)
    assert not run_attack("pgd", zero_gradient_model, IMAGES, LABELS, LINF).fooled.any()


def test_bpda_rejects_surrogate_with_mismatched_shape():
    with pytest.raises(UsageError, match=r"\(4, 1, 6, 5\).*surrogate.*\(4, 1, 6, 6\)"):
        run_attack("pgd", BPDA(lambda images: images[..., 1:]), IMAGES, LABELS, LINF)


def test_eot_averages_gradients_over_independent_seeded_samples():
    model = make_vulnerable_linear_model(IMAGES, LINF.eps, 0.85)

    def forward_with_noisy_gradient(images):
        gradient_noise = (images - images.detach()) * 5 * torch.randn_like(images)
        return model(images + gradient_noise + 0.005 * torch.randn_like(images))

    def run_fgsm(draws):
        return run_attack("fgsm", EOT(forward_with_noisy_gradient, draws), IMAGES, LABELS, LINF).images

    rng_state = torch.get_rng_state()
    assert fooling_rate(forward_with_noisy_gradient, run_fgsm(draws=1), Goal(LABELS)).max() < 0.1
    assert fooling_rate(forward_with_noisy_gradient, run_fgsm(draws=200), Goal(LABELS)).min() > 0.9
    assert run_fgsm(draws=2).equal(run_fgsm(draws=2))
    averaged_model = EOT(forward_with_noisy_gradient, 2)
    assert not averaged_model(IMAGES).equal(averaged_model(IMAGES))
    assert torch.get_rng_state().equal(rng_state)
