"""AdvGAN (Xiao et al. 2018): train a generator against the model once, then perturb any image in one forward pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.auxiliary_models import build_seeded_network, build_small_classifier
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.losses import compute_margins
from hoplite_core.attacks.random_search import sample_indices

_ADVERSARIAL_LOSS_WEIGHT = 10.0
_CONFIDENCE = 0.5  # with a hinge at the decision boundary, half of the images would end just short of it
_BASE_WIDTH = 16
_LEARNING_RATE = 0.003


class PerturbationGenerator(nn.Module):
    """An encoder-decoder network from an image to a perturbation in units of eps."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.fine = _build_conv_block(channel_count, _BASE_WIDTH)
        self.coarse = nn.Sequential(
            _build_conv_block(_BASE_WIDTH, 2 * _BASE_WIDTH, stride=2),
            _build_conv_block(2 * _BASE_WIDTH, 2 * _BASE_WIDTH, stride=2),
            _build_conv_block(2 * _BASE_WIDTH, _BASE_WIDTH),
        )
        self.decoder = nn.Sequential(
            _build_conv_block(_BASE_WIDTH, _BASE_WIDTH), nn.Conv2d(_BASE_WIDTH, channel_count, 3, padding=1), nn.Tanh()
        )

    def forward(self, images: Tensor) -> Tensor:
        fine_features = self.fine(images)
        coarse_features = functional.interpolate(self.coarse(fine_features), images.shape[2:])
        perturbations: Tensor = self.decoder(fine_features + coarse_features)
        return perturbations

    def perturb_images(self, ball: Ball) -> Tensor:
        """Return one adversarial image inside `ball` for each of `ball.centres`."""
        return ball.project(ball.centres + ball.eps * self(ball.centres))


def advgan(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 300,
    forger: PerturbationGenerator | None = None,
) -> Attempt:
    """Perturb the images with a trained generator.

    Args:
        steps: The number of training steps, if `forger` is None.
        forger: A generator from `train_forger`, with which the attack needs no gradient. By default one is trained on
            the attacked images, which overstates its success on new images.
    """
    if forger is None:
        forger = train_forger(model, ball, goal, generator=generator, steps=steps)
    with torch.no_grad():
        adv_images = forger.perturb_images(ball)
    return Attempt(adv_images, compute_margins(model, goal, adv_images))


@torch.enable_grad()
def train_forger(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 300,
    batch_size: int = 32,
) -> PerturbationGenerator:
    """Train AdvGAN's generator with a least-squares GAN loss and a hinge loss on the margin.

    Args:
        model: The differentiable model to attack.
        ball: The training images and the Linf threat.
        goal: Their labels. The generator is not conditioned on a target, so for use on new images `goal` must be
            untargeted or have a single target class.
        generator: The source of random numbers.
        steps: The number of training steps.
        batch_size: The number of images per step.

    Returns:
        A network to pass to `advgan` as `forger`.
    """
    channel_count = ball.centres.shape[1]
    device = ball.centres.device
    network = build_seeded_network(lambda: PerturbationGenerator(channel_count), device, generator)
    discriminator = build_seeded_network(lambda: build_small_classifier(channel_count, 1), device, generator)
    network_optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), _LEARNING_RATE)
    for _ in range(steps):
        indices = sample_indices(len(ball.centres), batch_size, device, generator)
        adv_images = network.perturb_images(ball[indices])

        real_loss = (discriminator(ball.centres[indices]) - 1).square().mean()
        fake_loss = discriminator(adv_images.detach()).square().mean()
        _step_optimizer(discriminator_optimizer, real_loss + fake_loss)

        adversarial_loss = (goal[indices].margin(model(adv_images)) + _CONFIDENCE).relu().mean()
        gan_loss = (discriminator(adv_images) - 1).square().mean()
        _step_optimizer(network_optimizer, _ADVERSARIAL_LOSS_WEIGHT * adversarial_loss + gan_loss)
    return network


class _InstanceNorm(nn.Module):
    """Instance normalization that, unlike `nn.InstanceNorm2d`, accepts the 1x1 feature maps of small images."""

    def forward(self, features: Tensor) -> Tensor:
        return functional.layer_norm(features, features.shape[2:])


def _build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, 1), _InstanceNorm(), nn.LeakyReLU(0.1))


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])  # leaves the attacked model's gradients unchanged
    optimizer.step()
