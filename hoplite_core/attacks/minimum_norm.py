"""The state, weight search and per-image Adam that the minimum-norm attacks share."""

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal, expand_to_batch
from hoplite_core.attacks.balls.lp import LpBall, mask_saturated
from hoplite_core.attacks.losses import LossAndGradient, compute_loss_and_gradient, has_safe_margin, sanitize_gradient
from hoplite_core.attacks.surrogate_gradients import use_surrogate_gradients

_WEIGHT_GROWTH_FACTOR = 4
_ADAM_BETA2 = 0.999


class MinimumNormState:
    """Each image's smallest successful perturbation or, until there is one, its lowest-margin candidate.

    The attributes cover only the active images.

    Attributes:
        ball: The clean images and the norm.
        goal: The success criterion.
        best_images: The best candidates so far.
        distances: The norm of each smallest successful perturbation, or infinity.
        success: Whether each of the most recently recorded candidates succeeded.
    """

    def __init__(self, model: Classify, ball: LpBall, goal: Goal) -> None:
        image_count = len(ball.centres)
        self.model = model
        self.ball = ball
        self.goal = goal
        self.best_images = ball.centres
        self.distances = ball.centres.new_full((image_count,), torch.inf)
        self.success = ball.centres.new_zeros(image_count, dtype=torch.bool)
        self._margins = self.distances.clone()
        self._active_indices = torch.arange(image_count, device=ball.centres.device)

        self._full_ball = ball
        self._full_goal = goal
        self._full_result = Attempt(self.best_images.clone(), self._margins.clone())
        self._full_distances = self.distances.clone()

    @property
    def is_finished(self) -> bool:
        return len(self._active_indices) == 0

    def update(self, adv_images: Tensor, logits: Tensor) -> Tensor:
        """Update `best_images` and `distances` from `adv_images` and their `logits`, and return the success mask."""
        adv_images = adv_images.detach()
        logits = logits.detach()
        margins = self.goal.margin(logits)
        distances = self.ball.distance(adv_images)
        success = torch.where(distances > 0, has_safe_margin(margins, logits), self.goal.reached(logits))
        improved = torch.where(success, distances < self.distances, self.distances.isinf() & (margins < self._margins))
        self.best_images = torch.where(expand_to_batch(improved), adv_images, self.best_images)
        self._margins = torch.where(improved, margins, self._margins)
        self.distances = torch.where(improved & success, distances, self.distances)
        self.success = success
        return success

    @torch.no_grad()
    def evaluate_candidates(self, adv_images: Tensor) -> Tensor:
        """Run the model on `adv_images`, pass the logits to `update`, and return the success mask."""
        return self.update(adv_images, self.model(adv_images))

    @torch.enable_grad()
    def compute_logits(self, adv_images: Tensor, softness: float = 0) -> Tensor:
        """Return differentiable logits for several backward passes, with ReLU gradients smoothed by `softness`.

        `adv_images` must have `requires_grad` set.
        """
        with use_surrogate_gradients(softness):
            return self.model(adv_images)

    def compute_loss_and_gradient(self, adv_images: Tensor, softness: float = 0) -> LossAndGradient:
        """Pass `adv_images` to `update`, and return `goal.objective` and its gradient at `adv_images`."""

        def forward_and_record(images: Tensor) -> Tensor:
            logits = self.model(images)
            self.update(images, logits)
            return logits

        return compute_loss_and_gradient(forward_and_record, self.goal, adv_images, Goal.objective, softness)

    def deactivate(self, mask: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Deactivate the images in `mask`, and return `tensors` with only the rows of the remaining images."""
        if not mask.any():
            return tensors
        self._store_active_results()
        remaining_indices = (~mask).nonzero()[:, 0]
        self.ball = self.ball[remaining_indices]
        self.goal = self.goal[remaining_indices]
        self.best_images = self.best_images[remaining_indices]
        self.distances = self.distances[remaining_indices]
        self._margins = self._margins[remaining_indices]
        self._active_indices = self._active_indices[remaining_indices]
        return tuple(tensor[remaining_indices] for tensor in tensors)

    def reactivate_all_images(self) -> None:
        """Reactivate all images, and restore `best_images` and `distances` for the whole batch."""
        self._store_active_results()
        self.ball = self._full_ball
        self.goal = self._full_goal
        self.best_images = self._full_result.images.clone()
        self.distances = self._full_distances.clone()
        self._margins = self._full_result.margins.clone()
        self._active_indices = torch.arange(len(self.distances), device=self.distances.device)

    def get_result(self) -> Attempt:
        """Return the best candidates of the whole batch, which may lie beyond `ball.eps`."""
        self._store_active_results()
        return self._full_result

    def _store_active_results(self) -> None:
        self._full_result.images[self._active_indices] = self.best_images
        self._full_result.margins[self._active_indices] = self._margins
        self._full_distances[self._active_indices] = self.distances


class WeightBisection:
    """A per-image, log-scale search for the smallest weight on the adversarial loss at which an attack succeeds."""

    def __init__(self, initial_weights: Tensor) -> None:
        self.weights = initial_weights
        self._lower_bounds = torch.zeros_like(initial_weights)
        self._upper_bounds = torch.full_like(initial_weights, torch.inf)

    def update(self, success: Tensor) -> None:
        """Update the bounds from `success`, then bisect `weights`, or scale the weights that are not bracketed."""
        self._upper_bounds = torch.where(success, self.weights, self._upper_bounds)
        self._lower_bounds = torch.where(success, self._lower_bounds, self.weights)
        is_bracketed = (self._lower_bounds > 0) & self._upper_bounds.isfinite()
        midpoints = self._lower_bounds.sqrt() * self._upper_bounds.sqrt()
        extrapolated = torch.where(success, self.weights / _WEIGHT_GROWTH_FACTOR, self.weights * _WEIGHT_GROWTH_FACTOR)
        self.weights = torch.where(is_bracketed, midpoints, extrapolated)


def estimate_boundary_distance(margins: Tensor, negative_gradient: Tensor, direction: Tensor) -> Tensor:
    """Return the distance along `direction` at which linearized `margins` reach zero, or infinity if they never do."""
    slopes = compute_batch_dot(negative_gradient, direction)
    return torch.where(slopes > 0, margins.clamp(min=0) / slopes, torch.inf)


def estimate_loss_weights(state: MinimumNormState, softness: float) -> tuple[Tensor, Tensor]:
    """Linearize the model at the clean images, to initialize an attack independently of the scale of the logits.

    Returns:
        The weights at which the minimum of `|delta|^2 + weight * margin` lies on the decision boundary, and the L2
        distances to that boundary.
    """
    clean_images = state.ball.centres
    _, losses, gradient = state.compute_loss_and_gradient(clean_images, softness)
    descent_direction = mask_saturated(clean_images, -gradient)
    slopes = compute_batch_dot(descent_direction, descent_direction).sqrt()
    distances = (losses.abs() / slopes).nan_to_num(1, 1).clamp(1e-4, clean_images[0].numel() ** 0.5)
    return (2 * distances / slopes).nan_to_num(1, 1), distances


def refine_by_bisection(state: MinimumNormState, steps: int) -> Attempt:
    """Scale down each perturbation in `state` with `steps` bisection steps, and return the smallest that succeed."""
    state.reactivate_all_images()
    adv_images = state.best_images
    scales = torch.ones_like(state.distances)
    for step in range(1, steps + 1):
        trial_scales = scales - 0.5**step
        success = state.evaluate_candidates(state.ball.centres.lerp(adv_images, expand_to_batch(trial_scales)))
        scales = torch.where(success, trial_scales, scales)
    return state.get_result()


def compute_gradient(values: Tensor, images: Tensor, *, retain_graph: bool = False) -> Tensor:
    """Return the finite gradient of per-image `values` with respect to `images`."""
    (gradient,) = torch.autograd.grad(values, images, torch.ones_like(values), retain_graph=retain_graph)
    return sanitize_gradient(gradient)


def compute_batch_dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the per-image inner product of the NCHW tensors `first` and `second`, shape (N,)."""
    return (first * second).sum((1, 2, 3))


def init_adam_moments(images: Tensor) -> Tensor:
    """Return zeroed Adam moments of shape (N, 2, C, H, W).

    Unlike the state of `torch.optim.Adam`, they can be indexed to drop finished images.
    """
    return torch.stack([torch.zeros_like(images)] * 2, 1)


def compute_adam_direction(moments: Tensor, gradient: Tensor, step: int, *, momentum: float) -> Tensor:
    """Update `moments` in place, and return Adam's bias-corrected direction (Kingma and Ba 2015).

    Args:
        step: The number of earlier updates.
        momentum: Adam's beta1.
    """
    first_moment = moments[:, 0].lerp_(gradient, 1 - momentum)
    second_moment = moments[:, 1].mul_(_ADAM_BETA2).addcmul_(gradient, gradient, value=1 - _ADAM_BETA2)
    second_moment.clamp_(min=1e-20)  # the square root of zeros and denormals is slow on a CPU
    bias_correction: float = (1 - _ADAM_BETA2 ** (step + 1)) ** 0.5 / (1 - momentum ** (step + 1))
    return second_moment.rsqrt().mul_(first_moment).mul_(bias_correction)
