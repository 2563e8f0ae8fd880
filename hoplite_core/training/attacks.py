"""Training attacks: the inner maximization of adversarial training.

Each function maps a `BatchContext` to adversarial images of the batch's shape. Under Linf, L2 and L1 the recipe chooses
the attack, and none of those synchronizes with the device, so CUDA graphs can capture them. Under the other threats
every recipe uses `attack_non_lp`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.attacks.attempt import Goal, expand_to_batch
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import select_top_pixels
from hoplite_core.attacks.balls.structured import PatchBall, find_best_corners
from hoplite_core.attacks.generation import QUICK_ATTACKS
from hoplite_core.models.execution import Classify
from hoplite_core.optim.config import BatchContext
from hoplite_core.training.losses import compute_kl_divergence

TrainingAttack = Callable[[BatchContext], Tensor]

_SHRINKAGE_MARGIN = 0.6  # shrinkage starts at this logit deficit, and is complete at a deficit larger by 1
_PGD_PATH_LENGTH = 2.5  # the sum of the step sizes, in units of eps
_TRADES_START_SCALE = 0.03  # in units of eps

_L0_ITERATIONS = 3
_L0_PIXEL_MULTIPLIER = 4  # on eps, because greedy selection wastes many pixels
_L0_MAX_AREA_FRACTION = 0.04  # caps the extra pixels, which would otherwise erase a small image
_PATCH_ITERATIONS = 14  # with 4, the model learns to mask its gradients
_GAIN_NOISE_STD = 0.3
# In pixel values. A model that sees only extreme values learns to ignore them, and stays vulnerable to smaller changes.
_L0_STEP_SIZE_RANGE = (0.15, 1.5)
_PATCH_STEP_SIZE_RANGE = (0.04, 0.4)


class _AscentResult(NamedTuple):
    adv_images: Tensor
    logits: Tensor  # before the last step


class _LossesAndGradient(NamedTuple):
    losses: Tensor
    gradient: Tensor


def attack_atta(context: BatchContext) -> Tensor:
    """Resume gradient ascent from the images plus their stored perturbations (ATTA, Zheng et al. 2020)."""
    start = context.ball.project(context.initial_adv_images)
    adv_images, logits = _run_gradient_ascent(context, start, context.attack_strength.step_size)
    shrinkage = compute_perturbation_shrinkage(logits, context.labels)
    return adv_images.lerp(context.images, expand_to_batch(shrinkage))


def compute_perturbation_shrinkage(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the fraction of each perturbation to remove, which grows with the top logit minus the label's logit.

    An image whose content the perturbation erases, such as a dark one, gives no training signal until the perturbation
    shrinks. The stored perturbation shrinks too, and grows back in later epochs. At most half of the batch is affected:
    otherwise a model that is not yet robust would see only clean images.
    """
    logit_deficits = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
    threshold = logit_deficits.median(0).values.clamp(min=_SHRINKAGE_MARGIN)
    return (logit_deficits - threshold).clamp(0, 1)


def attack_n_fgsm(context: BatchContext) -> Tensor:
    """Add noise of 2 eps, then step by eps with no projection onto the original ball (de Jorge et al. 2022)."""
    ball = context.ball
    noise = 2 * ball.eps * ball.random_offset(context.generator)
    noisy_ball = type(ball)((context.images + noise).clamp_(0, 1), ball.eps)
    step_size = context.attack_strength.steps**-0.5
    return _run_gradient_ascent(context, noisy_ball.centres, step_size, ball=noisy_ball).adv_images


def attack_pgd(context: BatchContext) -> Tensor:
    """Run PGD on the cross-entropy from a random start (Madry et al. 2018)."""
    start = context.ball.random_point(context.generator)
    return _run_gradient_ascent(context, start, _PGD_PATH_LENGTH / context.attack_strength.steps).adv_images


def attack_trades(context: BatchContext) -> Tensor:
    """Run PGD on the KL divergence from the clean prediction (TRADES, Zhang et al. 2019)."""
    with torch.no_grad():
        clean_logits = context.model(context.images)
    # The gradient of the divergence is zero at the clean image.
    start = context.ball.scaled(_TRADES_START_SCALE).random_point(context.generator)
    step_size = _PGD_PATH_LENGTH / context.attack_strength.steps
    loss_function = partial(compute_kl_divergence, clean_logits)
    return _run_gradient_ascent(context, start, step_size, loss_function=loss_function).adv_images


def attack_fgsm(context: BatchContext) -> Tensor:
    """Run FGSM against the predicted class, which avoids label leaking (Kurakin et al. 2017)."""
    return _attack_predicted_class(context, context.model)


def attack_ensemble(context: BatchContext) -> Tensor:
    """Run FGSM against the model and each source model on equal chunks of the batch (Tramer et al. 2018)."""
    models = (context.model, *context.source_models)

    def classify_chunks(images: Tensor) -> Tensor:
        return torch.cat([model(chunk) for model, chunk in zip(models, images.chunk(len(models)), strict=False)])

    return _attack_predicted_class(context, classify_chunks)


def attack_non_lp(context: BatchContext) -> Tensor:
    """Dispatch on the norm in `context` to the L0, patch or spatial attack. These norms do not support PGD steps."""
    match context.attack_strength.threat.norm:
        case "l0":
            return attack_l0(context)
        case "patch":
            return attack_patch(context)
        case _:
            return _run_quick_attack(context)


def attack_l0(context: BatchContext) -> Tensor:
    """Greedily perturb the pixels of `context.images` with the largest first-order increase in the loss.

    This needs `_L0_ITERATIONS` gradients per attack step, where the registered L0 attacks need dozens.
    """
    eps = context.ball.eps
    adv_images = context.images
    iteration_count = _L0_ITERATIONS * context.attack_strength.steps
    step_sizes = _sample_step_sizes(context, *_L0_STEP_SIZE_RANGE)
    area = math.prod(adv_images.shape[2:])
    pixel_count = max(eps, min(_L0_PIXEL_MULTIPLIER * eps, _L0_MAX_AREA_FRACTION * area))
    pixels_per_iteration = adv_images.new_full((len(adv_images),), math.ceil(pixel_count / iteration_count))
    for _ in range(iteration_count):
        gradient = _compute_losses_and_gradient(context, adv_images).gradient
        candidates, gains = _apply_sign_step(adv_images, gradient, step_sizes)
        pixel_gains = _add_gain_noise(gains.sum(1, keepdim=True), context.generator)
        adv_images = torch.where(select_top_pixels(pixel_gains, pixels_per_iteration), candidates, adv_images)
    return adv_images


def attack_patch(context: BatchContext) -> Tensor:
    """Optimize a new patch and refine the stored patch for each of `context.images`; return the higher-loss one.

    The search for the best position therefore continues across epochs.
    """
    ball = context.ball
    assert isinstance(ball, PatchBall)
    step_sizes = _sample_step_sizes(context, *_PATCH_STEP_SIZE_RANGE)
    new_images, new_losses = _optimize_new_patch(context, ball, step_sizes)
    stored_images, stored_losses = _refine_stored_patch(context, ball, step_sizes)
    return torch.where(expand_to_batch(stored_losses > new_losses), stored_images, new_images)


def _run_gradient_ascent(
    context: BatchContext,
    start: Tensor,
    step_size: float,
    *,
    ball: Ball | None = None,
    model: Classify | None = None,
    loss_function: Callable[[Tensor], Tensor] | None = None,
    use_predicted_labels: bool = False,
) -> _AscentResult:
    """Take `context.attack_strength.steps` projected steps of `step_size` eps from `start`.

    `ball` and `model` default to the context's. `loss_function` takes logits, and defaults to the cross-entropy with
    the labels or, if `use_predicted_labels`, with the predictions at `start`.
    """
    ball = ball or context.ball
    model = model or context.model
    labels = None if use_predicted_labels else context.labels
    adv_images = start
    for _ in range(context.attack_strength.steps):
        adv_images = adv_images.detach().requires_grad_()
        logits = model(adv_images)
        if labels is None:
            labels = logits.argmax(1)
        loss = loss_function(logits) if loss_function else functional.cross_entropy(logits, labels)
        (gradient,) = torch.autograd.grad(loss, adv_images)
        adv_images = ball.step(adv_images.detach(), gradient, step_size)
    return _AscentResult(adv_images, logits.detach())


def _attack_predicted_class(context: BatchContext, model: Classify) -> Tensor:
    step_size = context.attack_strength.steps**-0.5
    return _run_gradient_ascent(context, context.images, step_size, model=model, use_predicted_labels=True).adv_images


def _run_quick_attack(context: BatchContext) -> Tensor:
    name, settings = QUICK_ATTACKS[context.attack_strength.threat.norm]
    settings = settings | {"steps": settings["steps"] * context.attack_strength.steps}
    attack = get_attack(name).load()
    attempt = attack(context.model, context.ball, Goal(context.labels), generator=context.generator, **settings)
    return context.ball.project(attempt.images.detach())


def _optimize_new_patch(context: BatchContext, ball: PatchBall, step_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Optimize a patch at the location with the largest first-order gain, after adding noise to the gains.

    Return the patched images, and the losses before the last step.
    """
    gradient = _compute_losses_and_gradient(context, context.images).gradient
    candidates, gains = _apply_sign_step(context.images, gradient, step_sizes)
    mask = ball.build_mask(find_best_corners(_add_gain_noise(ball.sum_over_patches(gains), context.generator)))
    adv_images = torch.where(mask, candidates, context.images)
    iteration_count = _PATCH_ITERATIONS * context.attack_strength.steps
    for iteration in range(iteration_count):
        losses, gradient = _compute_losses_and_gradient(context, adv_images)
        decay = 1 - 0.8 * iteration / iteration_count
        adv_images, _ = _apply_sign_step(adv_images, gradient, mask * step_sizes * decay)
    return adv_images, losses


def _refine_stored_patch(context: BatchContext, ball: PatchBall, step_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Step the stored patch by `step_sizes / 3`, and return the images and the losses before that step."""
    mask = ball.build_mask(ball.locate_patch(context.initial_adv_images))
    adv_images = torch.where(mask, context.initial_adv_images.clamp(0, 1), context.images)
    losses, gradient = _compute_losses_and_gradient(context, adv_images)
    adv_images, _ = _apply_sign_step(adv_images, gradient, mask * step_sizes / 3)
    return adv_images, losses


def _sample_step_sizes(context: BatchContext, low: float, high: float) -> Tensor:
    """Sample a step size log-uniformly from [`low`, `high`] for each of `context.images`, shape (N, 1, 1, 1)."""
    log_step_sizes = context.images.new_empty(len(context.images), 1, 1, 1)
    return log_step_sizes.uniform_(math.log(low), math.log(high), generator=context.generator).exp_()


def _compute_losses_and_gradient(context: BatchContext, images: Tensor) -> _LossesAndGradient:
    images = images.detach().requires_grad_()
    losses = functional.cross_entropy(context.model(images), context.labels, reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), images)
    return _LossesAndGradient(losses.detach(), gradient)


def _apply_sign_step(images: Tensor, gradient: Tensor, step_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Step `images` by `step_sizes` along the sign of `gradient`, and clamp to [0,1].

    Return the result, and the first-order increase in the loss from each of its values.
    """
    stepped_images = (images + step_sizes * gradient.sign()).clamp(0, 1)
    return stepped_images, gradient * (stepped_images - images)


def _add_gain_noise(gains: Tensor, generator: torch.Generator) -> Tensor:
    """Multiply `gains` by log-normal noise, so that the model cannot learn to divert the attack to unused pixels."""
    return gains * torch.empty_like(gains).normal_(0, _GAIN_NOISE_STD, generator=generator).exp_()
