"""Differentiable rounding for quantizing defences, and soft BPDA, the adaptive attack on them.

Plain BPDA (Athalye et al. 2018) treats rounding as noise. It therefore misses that a value just past a rounding
threshold moves by a whole level at almost no cost. Soft BPDA differentiates a smooth staircase instead.
"""

import math
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, BestAdversarialTracker, Classify, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.losses import compute_loss_and_gradient, compute_margins

_INITIAL_STEP_SIZE = 0.75  # in units of eps
_temperature: ContextVar[float] = ContextVar("rounding_temperature", default=0.0)  # in quantization levels


def round_with_identity_gradient(values: Tensor) -> Tensor:
    """Round `values`, with the gradient of the identity.

    The difference is exact in floating point, so the result is exactly an integer.
    """
    return values + (values.round() - values).detach()


def round_with_soft_gradient(values: Tensor) -> Tensor:
    """Round like `round_with_identity_gradient`, but smoothly while `soft_bpda` computes a gradient.

    Use this function for rounding that is coarse enough for an attack to exploit.
    """
    temperature = _temperature.get()
    if not temperature:
        return round_with_identity_gradient(values)
    thresholds = values.detach().floor() + 0.5
    return thresholds + ((values - thresholds) / temperature).tanh() / (2 * math.tanh(0.5 / temperature))


def soft_bpda(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator,
    steps: int,
    last_blur: float,
    stop_when_fooled: bool = True,
) -> Attempt:
    """Run PGD on smooth rounding with an annealed temperature, and evaluate each iterate with exact rounding.

    Args:
        steps: The number of gradient steps.
        last_blur: The final temperature, in quantization levels. It decays geometrically from 1.
        stop_when_fooled: Whether to stop on each image at its first success.
    """
    adv_images = ball.random_point(generator)
    tracker = BestAdversarialTracker(adv_images)
    for step in range(steps):
        smooth_model = partial(_forward_with_temperature, model, last_blur ** (step / steps))
        gradient = compute_loss_and_gradient(smooth_model, goal, adv_images, Goal.objective).gradient
        adv_images = ball.step(adv_images, -gradient, _INITIAL_STEP_SIZE * (1 - step / steps))
        tracker.update(adv_images, compute_margins(model, goal, adv_images))
        if stop_when_fooled:
            adv_images, ball, goal = tracker.drop_successful(adv_images, ball, goal)
            if tracker.is_finished:
                break
    return tracker.best


def _forward_with_temperature(model: Classify, temperature: float, images: Tensor) -> Tensor:
    with _temperature.set(temperature):
        return model(images)
