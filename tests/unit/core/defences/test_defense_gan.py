import pytest
import torch

from hoplite_core.errors import UsageError
from hoplite_core.images.types import ImageShape
from tests.support.defences import IMAGES, get_defended_model, make_untrained_model

SPEC = "defense-gan:steps=3"


@pytest.fixture
def projection():
    (step,) = get_defended_model(SPEC).preprocessors
    return step


def test_compute_latent_gradient_matches_autograd(projection):
    targets = IMAGES[:3].flatten(1)
    latents = projection.initial_latents[:3].clone().requires_grad_()
    error = (projection._generate_images(latents) - targets).square().sum()
    (expected,) = torch.autograd.grad((error + projection.prior_weight * latents.square().sum()) / 2, latents)
    torch.testing.assert_close(projection._compute_latent_gradient(latents, targets), expected)


def test_projection_removes_most_noise(projection):
    noise = 0.2 * torch.randn(IMAGES.shape, generator=torch.Generator().manual_seed(0))
    assert (projection((IMAGES + noise).clamp(0, 1)) - IMAGES).std() < 0.3 * noise.std()


def test_projection_preserves_low_contrast_detail(projection):
    assert (projection(IMAGES) - IMAGES).std() < 0.75 * IMAGES.std(0).mean()


def test_check_model_rejects_large_images():
    model = make_untrained_model(SPEC, ImageShape(3, 65, 64), class_count=2)
    with pytest.raises(UsageError, match=r"12,288.*12,480"):
        model.defences.check_model(model)
