"""Auto-PGD (Croce and Hein 2020; for L1, 2021): PGD that adapts its step size for each image."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import (
    Attempt,
    BestAdversarialTracker,
    Classify,
    Goal,
    Loss,
    exclude_classes,
    expand_to_batch,
)
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.balls.lp import L1Ball, L2Ball, mask_saturated
from hoplite_core.attacks.losses import (
    compute_cosine_decay,
    compute_loss_and_gradient,
    compute_margins,
    dlr_loss,
    log_odds_loss,
)
from hoplite_core.errors import UsageError

_LOSSES = {"ce": log_odds_loss, "dlr": dlr_loss}


def apgd(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    steps: int = 100,
    loss: str = "ce",
    rivals: int = 0,
    softness: float = 0.3,
) -> Attempt:
    """Run APGD, or APGD-T if `rivals` is positive.

    Args:
        steps: The number of gradient steps in each run.
        loss: `ce` (cross-entropy) or `dlr` (difference of logits ratio).
        rivals: The number of most likely wrong classes to target, with one run each on the remaining images.
        softness: The initial smoothing of ReLU gradients. It reaches zero halfway, when exact gradients matter. The
            paper uses 0.

    Raises:
        UsageError: `loss` is unknown.
    """
    if loss not in _LOSSES:
        raise UsageError(f"Attack 'apgd' has no loss {loss!r}. Choose from: {', '.join(_LOSSES)}.")

    def run_single_restart(ball: Ball, goal: Goal) -> Attempt:
        return _run_apgd(model, ball, goal, loss=_LOSSES[loss], steps=steps, softness=softness, generator=generator)

    if not rivals or goal.targets is not None:
        return run_single_restart(ball, goal)
    with torch.no_grad():
        logits = goal.logits_in(model(ball.centres))
    wrong_classes = exclude_classes(logits, goal.labels).argsort(1, descending=True)[:, :-1]
    tracker = BestAdversarialTracker(ball.centres)
    for target_classes in wrong_classes.unbind(1)[:rivals]:
        indices = tracker.active_indices
        tracker.update(*run_single_restart(ball[indices], replace(goal, rivals=target_classes)[indices]))
        tracker.drop_successful()
        if tracker.is_finished:
            break
    return tracker.best


def _run_apgd(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    loss: Loss,
    steps: int,
    softness: float,
    generator: torch.Generator | None,
) -> Attempt:
    tracker = BestAdversarialTracker(ball.centres)
    state_type = _SparseApgdState if isinstance(ball, L1Ball) else _MomentumApgdState
    state = state_type.from_start(ball.random_point(generator))
    checkpoints = state.compute_checkpoints(steps)
    for step in range(steps):
        margins, losses, gradient = compute_loss_and_gradient(
            model, goal, state.adv_images, loss, softness * compute_cosine_decay(min(2 * step, steps), steps)
        )
        tracker.update(state.adv_images, margins)
        state.record_losses(losses, gradient)
        ball, goal, state = tracker.drop_successful(ball, goal, state)
        if tracker.is_finished:
            return tracker.best
        if step in checkpoints:
            state.adapt_step_sizes(ball, checkpoints[step])
        state.take_step(ball, step)
    tracker.update(state.adv_images, compute_margins(model, goal, state.adv_images))
    return tracker.best


@dataclass
class _ApgdState:
    """The current and the lowest-loss iterate. Every field has one entry per image."""

    adv_images: Tensor
    gradient: Tensor
    best_images: Tensor
    best_gradient: Tensor
    best_losses: Tensor
    step_sizes: Tensor  # in units of eps

    def __getitem__(self, indices: Tensor) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[indices] for field in fields(self)})

    def record_losses(self, losses: Tensor, gradient: Tensor) -> None:
        self.gradient = gradient
        improved_indices = (losses < self.best_losses).nonzero()[:, 0]
        self.best_images[improved_indices] = self.adv_images[improved_indices]
        self.best_gradient[improved_indices] = gradient[improved_indices]
        self.best_losses[improved_indices] = losses[improved_indices]

    def restart_from_best(self, mask: Tensor) -> None:
        self.adv_images = torch.where(expand_to_batch(mask), self.best_images, self.adv_images)
        self.gradient = torch.where(expand_to_batch(mask), self.best_gradient, self.gradient)


@dataclass
class _MomentumApgdState(_ApgdState):
    """The Linf and L2 update rule: momentum, and a step size that is halved when progress stalls."""

    previous_images: Tensor
    previous_losses: Tensor
    improvement_counts: Tensor  # steps since the last checkpoint that lowered the loss
    checkpoint_losses: Tensor  # `best_losses` at the last checkpoint; infinite if it halved the step size

    @classmethod
    def from_start(cls, start: Tensor) -> Self:
        return cls(
            adv_images=start,
            gradient=torch.zeros_like(start),
            best_images=start.clone(),
            best_gradient=torch.zeros_like(start),
            best_losses=start.new_full((len(start),), math.inf),
            step_sizes=start.new_full((len(start),), 2),
            previous_images=start,
            previous_losses=start.new_full((len(start),), -math.inf),
            improvement_counts=start.new_zeros(len(start)),
            checkpoint_losses=start.new_full((len(start),), math.inf),
        )

    @staticmethod
    def compute_checkpoints(steps: int) -> dict[int, int]:
        """Map each step that adapts the step size to the number of steps since the previous adaptation."""
        checkpoints = {}
        interval = max(int(0.22 * steps), 1)
        step = interval
        while step < steps:
            checkpoints[step] = interval
            interval = max(interval - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
            step += interval
        return checkpoints

    def record_losses(self, losses: Tensor, gradient: Tensor) -> None:
        super().record_losses(losses, gradient)
        self.improvement_counts = self.improvement_counts + (losses < self.previous_losses)
        self.previous_losses = losses

    def adapt_step_sizes(self, ball: Ball, interval: int) -> None:
        is_stalled = (self.improvement_counts <= 0.75 * interval) | (self.best_losses >= self.checkpoint_losses)
        self.step_sizes = torch.where(is_stalled, self.step_sizes / 2, self.step_sizes)
        self.improvement_counts = torch.zeros_like(self.improvement_counts)
        self.checkpoint_losses = self.best_losses.masked_fill(is_stalled, math.inf)
        self.restart_from_best(is_stalled)

    def take_step(self, ball: Ball, step: int) -> None:
        descent_direction = -self.gradient
        if isinstance(ball, L2Ball):
            descent_direction = mask_saturated(self.adv_images, descent_direction)
        next_images = ball.project(
            self.adv_images.addcmul(ball.steepest(descent_direction), expand_to_batch(self.step_sizes), value=ball.eps)
        )
        if step > 0:
            next_images = ball.project(next_images.lerp_(2 * self.adv_images - self.previous_images, 0.25))
        self.previous_images = self.adv_images
        self.adv_images = next_images


@dataclass
class _SparseApgdState(_ApgdState):
    """The L1 update rule: a sparse step, whose density follows that of the best perturbation."""

    densities: Tensor  # the fraction of values that a step changes

    @classmethod
    def from_start(cls, start: Tensor) -> Self:
        return cls(
            adv_images=start,
            gradient=torch.zeros_like(start),
            best_images=start.clone(),
            best_gradient=torch.zeros_like(start),
            best_losses=start.new_full((len(start),), math.inf),
            step_sizes=start.new_ones(len(start)),
            densities=start.new_full((len(start),), 0.2),
        )

    @staticmethod
    def compute_checkpoints(steps: int) -> dict[int, int]:
        interval = max(int(0.04 * steps), 1)
        return dict.fromkeys(range(interval, steps, interval), interval)

    def adapt_step_sizes(self, ball: Ball, interval: int) -> None:
        densities = (self.best_images != ball.centres).flatten(1).float().mean(1) / 1.5
        is_sparser = densities < 0.95 * self.densities
        self.step_sizes = torch.where(is_sparser, 1.0, (self.step_sizes / 1.5).clamp(min=0.1))
        self.densities = densities
        self.restart_from_best(is_sparser)

    def take_step(self, ball: Ball, step: int) -> None:
        descent_direction = mask_saturated(self.adv_images, -self.gradient).flatten(1)
        counts = (self.densities * descent_direction.shape[1]).long().clamp(min=1)[:, None]
        thresholds = descent_direction.abs().topk(int(counts.max())).values.gather(1, counts - 1)
        signs = torch.where(descent_direction.abs() >= thresholds, descent_direction.sign(), 0)
        direction = (signs / signs.abs().sum(1, keepdim=True).clamp(min=1)).view_as(self.adv_images)
        self.adv_images = ball.project(
            self.adv_images.addcmul(direction, expand_to_batch(self.step_sizes), value=ball.eps)
        )
