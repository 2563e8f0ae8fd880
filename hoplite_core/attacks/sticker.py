"""Robust physical perturbations, RP2 (Eykholt et al. 2018): a patch that minimizes the mean loss over random views."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls.structured import PatchBall, find_best_corners
from hoplite_core.attacks.losses import compute_cosine_decay, compute_loss_and_gradient, compute_margins, log_odds_loss
from hoplite_core.attacks.patch import estimate_location_gains
from hoplite_core.attacks.wrappers import fooling_rate

_INITIAL_STEP_SIZE = 0.25
_MOMENTUM = 0.7
_MIN_LOG_ODDS = -3.0  # a confidently misclassified view contributes no gradient, so that the others dominate


@dataclass(frozen=True)
class Camera:
    """A distribution of camera views, applied to the whole image with its sticker.

    Attributes:
        degrees: The maximum rotation in either direction.
        scale: The maximum relative change of size.
        shift: The maximum translation, as a fraction of the image's side.
        brightness: The maximum relative change of brightness.
        noise: The standard deviation of additive Gaussian noise.
    """

    degrees: float = 15.0
    scale: float = 0.1
    shift: float = 0.05
    brightness: float = 0.2
    noise: float = 0.02

    def sample_view(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Apply an independent random transformation to each of the NCHW `images`."""
        uniform = images.new_empty(5, len(images)).uniform_(-1, 1, generator=generator)
        angles = uniform[0] * math.radians(self.degrees)
        scales = 1 + uniform[1] * self.scale
        x_shifts = 2 * self.shift * uniform[2]
        y_shifts = 2 * self.shift * uniform[3]
        gains = 1 + uniform[4] * self.brightness

        cos = angles.cos() / scales
        sin = angles.sin() / scales
        # Grid coordinates span [-1, 1] along both axes, so without the aspect ratio a rotation would also shear.
        aspect_ratio = images.shape[2] / images.shape[3]
        matrices = torch.stack([cos, -sin * aspect_ratio, x_shifts, sin / aspect_ratio, cos, y_shifts], 1)
        grid = functional.affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False)
        views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        noise = torch.empty_like(views).normal_(generator=generator)
        return (views * expand_to_batch(gains) + self.noise * noise).clamp(0, 1)


_DEFAULT_CAMERA = Camera()


class StickerSuccessRates(NamedTuple):
    """Per-image attack success rates over random views, each of shape (N,).

    Attributes:
        sticker: With the optimized sticker.
        random_sticker: With uniform noise of the same size and location.
        no_sticker: With the clean image.
    """

    sticker: Tensor
    random_sticker: Tensor
    no_sticker: Tensor


def sticker(
    model: Classify,
    ball: PatchBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 100,
    draws: int = 4,
    camera: Camera = _DEFAULT_CAMERA,
    smoothness: float = 0.05,
    softness: float = 0.3,
) -> Attempt:
    """Optimize one sticker per image. The result is untransformed: use `score_stickers` to test it on new views.

    Args:
        steps: The number of gradient steps.
        draws: The number of views per step.
        camera: The distribution of views.
        smoothness: The weight of the sticker's total variation, since fine detail does not survive printing.
        softness: The initial smoothing of ReLU gradients.
    """

    def classify_view(images: Tensor) -> Tensor:
        return model(camera.sample_view(images, generator))

    mask = ball.build_mask(find_best_corners(estimate_location_gains(model, ball, goal)))
    adv_images = ball.centres
    velocity = torch.zeros_like(adv_images)
    for step in range(steps):
        decay = compute_cosine_decay(step, steps)
        view_gradients = [
            compute_loss_and_gradient(classify_view, goal, adv_images, _compute_clipped_loss, softness * decay).gradient
            for _ in range(draws)
        ]
        penalty_gradient = smoothness * _compute_variation_gradient(adv_images, mask) / max(ball.patch_size, 1) ** 2
        velocity = _MOMENTUM * velocity + (torch.stack(view_gradients).mean(0) + penalty_gradient) * mask
        adv_images = (adv_images - _INITIAL_STEP_SIZE * decay * velocity.sign()).clamp(0, 1)
    return Attempt(adv_images, compute_margins(model, goal, adv_images))


def score_stickers(
    model: Classify,
    ball: PatchBall,
    goal: Goal,
    images: Tensor,
    *,
    camera: Camera = _DEFAULT_CAMERA,
    draws: int = 100,
    seed: int = 1,
) -> StickerSuccessRates:
    """Measure the success rate of stickers on new views, with two controls.

    Occlusion or a change of view alone can cause errors, so only the excess over the controls is due to the attack.

    Args:
        model: The attacked model.
        ball: The clean images and the patch threat.
        goal: The success criterion.
        images: The images with their stickers, shape (N, C, H, W).
        camera: The distribution of views.
        draws: The number of views per image.
        seed: Seeds the views.

    Returns:
        The success rates with the sticker, with a random sticker and without one.
    """
    mask = ball.build_mask(ball.locate_patch(images))

    def measure_success_rate(inputs: Tensor, noise_mask: Tensor) -> Tensor:
        def classify_view(batch: Tensor) -> Tensor:
            # Noise is drawn even for an empty mask, so that all three measurements use the same views.
            return model(camera.sample_view(torch.where(noise_mask, torch.rand_like(batch), batch), None))

        return fooling_rate(classify_view, inputs, goal, draws=draws, seed=seed)

    empty_mask = torch.zeros_like(mask)
    return StickerSuccessRates(
        sticker=measure_success_rate(images, empty_mask),
        random_sticker=measure_success_rate(ball.centres, mask),
        no_sticker=measure_success_rate(ball.centres, empty_mask),
    )


def _compute_clipped_loss(goal: Goal, logits: Tensor) -> Tensor:
    return log_odds_loss(goal, logits).clamp(min=_MIN_LOG_ODDS)


@torch.enable_grad()
def _compute_variation_gradient(images: Tensor, mask: Tensor) -> Tensor:
    """Return the gradient of the total variation of `images` inside `mask`."""
    images = images.detach().requires_grad_()
    horizontal = images.diff(dim=3).abs() * (mask[..., 1:] & mask[..., :-1])
    vertical = images.diff(dim=2).abs() * (mask[:, :, 1:] & mask[:, :, :-1])
    return torch.autograd.grad(horizontal.sum() + vertical.sum(), images)[0]
