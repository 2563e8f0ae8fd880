"""The attack runner, which enforces model access and verifies bounds and success instead of trusting an attack."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.attacks.arsenal import ModelAccess, get_attack
from hoplite_core.attacks.attempt import Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls import Ball, build_ball
from hoplite_core.attacks.losses import sanitize_gradient
from hoplite_core.errors import UsageError
from hoplite_core.images.pixel_ranges import check_pixel_range
from hoplite_core.models.execution import freeze_model
from hoplite_core.threats import Threat


@dataclass(frozen=True)
class AttackResult:
    """The verified output of `run_attack`, in the order of its inputs.

    Attributes:
        images: Adversarial images within eps and [0,1], shape (N, C, H, W).
        fooled: Whether the attack succeeded on each of `images`, shape (N,).
        margins: The logit margin at each of `images`, negative on success, shape (N,).
        distances: The size of each successful perturbation in the threat's norm, or infinity, shape (N,). For a
            minimum-norm attack it may exceed eps.
        queries: The total number of images that the attack passed to the model.
        useless_gradients: The number of per-image gradients, over all steps, that were zero or not finite.
    """

    images: Tensor
    fooled: Tensor
    margins: Tensor
    distances: Tensor
    queries: int
    useless_gradients: int


class VerifiedOutput(NamedTuple):
    """Images inside the ball, with the model's success mask and margins on them."""

    images: Tensor
    success: Tensor
    margins: Tensor


def run_attack(
    name: str,
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    *,
    targets: Tensor | None = None,
    seed: int = 0,
    **settings: Any,
) -> AttackResult:
    """Run the attack `name` on one batch and verify its output.

    The model, the inputs and the global random state are left unchanged.

    Args:
        name: A built-in or plug-in attack, such as `pgd`.
        model: Maps images to logits of shape (N, classes). It runs in eval mode.
        images: Float32 images in [0,1], shape (N, C, H, W), on the model's device.
        labels: The true classes, int64, shape (N,).
        threat: The norm and eps.
        targets: The target classes of a targeted attack, int64, shape (N,).
        seed: Seeds the attack's random draws.
        **settings: Keyword arguments of the attack function, such as `steps`.

    Returns:
        The adversarial images, with their success, margins and distances.

    Raises:
        UsageError: The attack is unknown or does not support `threat`, `targets` or a setting, or a tensor has the
            wrong shape, dtype or range.
    """
    attack = get_attack(name)
    if threat.norm not in attack.norms:
        raise UsageError(f"Attack {name!r} does not support {threat}. Supported norms: {', '.join(attack.norms)}.")
    if targets is not None and not attack.targeted:
        raise UsageError(f"Attack {name!r} has no targeted form. Omit targets, or choose another attack.")
    _check_settings(name, settings)
    _check_batch(images, labels, targets)

    with torch.inference_mode(False), torch.enable_grad(), freeze_model(model):
        ball = build_ball(images.detach().clamp(0, 1), threat)
        goal = Goal(labels.clone(), None if targets is None else targets.clone())
        counting_model = QueryCountingModel(model, attack.access)
        candidates = ball.centres
        if len(images) and (threat.eps > 0 or attack.minimal):
            generator = torch.Generator(images.device).manual_seed(seed)
            attacked_model = model if attack.access == "network" else counting_model
            candidates = attack.load()(attacked_model, ball, goal, generator=generator, **settings).images.detach()
        verified = verify_adversarial(model, ball, goal, candidates)
        distances = torch.where(verified.success, ball.distance(verified.images), torch.inf)
        if attack.minimal and not torch.equal(candidates, verified.images):  # some candidates lie beyond eps
            candidates = candidates.clamp(0, 1)
            with torch.no_grad():
                success = goal.reached(model(candidates))
            distances = torch.where(success, ball.distance(candidates), torch.inf).fmin(distances)
    return AttackResult(
        images=verified.images,
        fooled=verified.success,
        margins=verified.margins,
        distances=distances,
        queries=counting_model.query_count,
        useless_gradients=int(counting_model.useless_gradient_count),
    )


@torch.no_grad()
def verify_adversarial(model: Classify, ball: Ball, goal: Goal, images: Tensor) -> VerifiedOutput:
    """Project `images` into `ball` and evaluate `model` on them.

    An image that is still outside the ball after projection is replaced by its clean image.
    """
    if not len(images):
        return VerifiedOutput(images, images.new_zeros(0, dtype=torch.bool), images.new_zeros(0))
    is_inside = ball.contains(images)
    if not is_inside.all():
        projected = ball.project(images)
        replacements = torch.where(expand_to_batch(ball.contains(projected)), projected, ball.centres)
        images = torch.where(expand_to_batch(is_inside), images, replacements)
    logits = model(images)
    return VerifiedOutput(images, goal.reached(logits), goal.margin(logits))


class QueryCountingModel:
    """A model restricted to one level of `access`, which counts queries and zero or non-finite gradients."""

    def __init__(self, model: Classify, access: ModelAccess) -> None:
        self._model = model
        self._access = access
        self.query_count = 0
        self.useless_gradient_count: Tensor | int = 0  # a tensor, to avoid a device synchronization per step

    def __call__(self, images: Tensor) -> Tensor:
        self.query_count += len(images)
        if self._access in ("scores", "labels"):
            with torch.no_grad():
                logits = self._model(images)
            return logits if self._access == "scores" else functional.one_hot(logits.argmax(1), logits.shape[1]).float()
        if not (images.requires_grad and torch.is_grad_enabled()):
            return self._model(images)
        images = images.view_as(images)
        images.register_hook(self._count_and_sanitize_gradient)
        # The zero term gives a model that detaches its input a zero gradient, where autograd would raise.
        return self._model(images) + 0 * images[:, :1, 0, 0]

    def _count_and_sanitize_gradient(self, gradient: Tensor) -> Tensor:
        magnitudes = gradient.abs().amax((1, 2, 3))
        is_useless = (magnitudes == 0) | ~magnitudes.isfinite()
        self.useless_gradient_count = self.useless_gradient_count + is_useless.sum()
        return sanitize_gradient(gradient)


def _check_settings(name: str, settings: Mapping[str, Any]) -> None:
    # A plug-in's annotations may name types that it imports only under TYPE_CHECKING.
    signature = inspect.signature(get_attack(name).load(), annotation_format=Format.FORWARDREF)
    valid_settings = [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name != "generator"
    ]
    for setting, value in settings.items():
        if setting not in valid_settings:
            raise UsageError(
                f"Attack {name!r} has no setting {setting!r}. Valid settings: {', '.join(valid_settings) or 'none'}."
            )
        if isinstance(value, int | float) and not value >= 0:
            raise UsageError(f"Setting {setting} of attack {name!r} must be non-negative, got {value}.")


def _check_batch(images: Tensor, labels: Tensor, targets: Tensor | None) -> None:
    if images.ndim != 4 or not images.is_floating_point():
        raise UsageError(f"images must be an NCHW float tensor, got {images.dtype} of shape {tuple(images.shape)}.")
    if len(images):
        low, high = map(float, images.detach().aminmax())
        check_pixel_range(low, high)
    for name, classes in (("labels", labels), ("targets", targets)):
        if classes is not None and (classes.shape != (len(images),) or classes.dtype != torch.long):
            raise UsageError(
                f"{name} must be int64 class indices of shape ({len(images)},), "
                f"got {classes.dtype} of shape {tuple(classes.shape)}."
            )
