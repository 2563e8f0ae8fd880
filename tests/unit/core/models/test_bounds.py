import pytest
import torch

from hoplite_core.attacks.balls import build_ball
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture, build_network
from hoplite_core.models.bounds import MarginBounds
from hoplite_core.threats import Threat

CLASS_COUNT = 3
LABELS = torch.tensor([0, 1, 2, 0])


def make_random_network(shape, input_transform, generator):
    architecture = Architecture(
        ImageShape(*shape), CLASS_COUNT, width=4, family="boundable", block_count=0, input_transform=input_transform
    )
    network = build_network(architecture).double().requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(0, parameter[0].numel() ** -0.5, generator=generator)
    return network


def compute_margins(network, images):
    logits = network(images)
    return logits.gather(1, LABELS[:, None]) - logits


def minimize_margin(network, ball, target_class):
    images = ball.centres.clone()
    for _ in range(10):
        margins = compute_margins(network, images.requires_grad_())
        (gradient,) = torch.autograd.grad(margins[:, target_class].sum(), images)
        images = ball.step(images.detach(), -gradient, 0.3)
    return images


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 18), (3, 5, 4)])
@pytest.mark.parametrize("input_transform", ["plain", "two-tone"])
@pytest.mark.parametrize("eps", [0, 1e-3, 0.1])
def test_margin_bounds_are_sound(shape, input_transform, eps):
    generator = torch.Generator().manual_seed(sum(shape))
    network = make_random_network(shape, input_transform, generator)
    images = torch.rand(len(LABELS), *shape, generator=generator).double()
    ball = build_ball(images, Threat("linf", eps))
    corners = [ball.project(images + ball.random_offset(generator).sign()) for _ in range(20)]
    adv_images = [minimize_margin(network, ball, target_class) for target_class in range(CLASS_COUNT)]
    min_margins = torch.stack([compute_margins(network, batch) for batch in corners + adv_images]).amin(0)

    bounds = MarginBounds(network, ball.project(images - 1), ball.project(images + 1), LABELS)
    ibp_bounds = bounds.compute_ibp()
    crown_bounds = bounds.compute_crown()

    assert (ibp_bounds <= min_margins + 1e-9).all()
    assert (crown_bounds <= min_margins + 1e-9).all()
    if eps:
        assert crown_bounds.sum() > ibp_bounds.sum()
    else:
        torch.testing.assert_close(ibp_bounds, min_margins)
        torch.testing.assert_close(crown_bounds, min_margins)
