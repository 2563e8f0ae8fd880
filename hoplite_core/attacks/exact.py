"""The exact minimum Linf perturbation of a small ReLU network, as a mixed-integer linear program (Tjeng et al. 2019).

It is the ground truth for testing other attacks. Run time is exponential in the number of unstable ReLUs, and about 100
is the practical limit.

With the output of every ReLU treated as a free variable, the rest of a ReLU network is affine. Its matrix is therefore
extracted by running the model on unit vectors, whatever its layers, skip connections or file format.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, sparse
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls.lp import LinfBall, LpBall
from hoplite_core.attacks.fmn import fmn
from hoplite_core.attacks.minimum_norm import MinimumNormState
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.models.execution import disable_tf32, freeze_model

FloatArray = NDArray[np.float64]

_RELU_FUNCTIONS = {functional.relu, torch.relu, Tensor.relu, torch.ops.aten.relu.default, torch.ops.aten.relu_.default}
_STATUS_OPTIMAL = 0
_STATUS_TIMEOUT = 1
_STATUS_INFEASIBLE = 2
_MIN_RELATIVE_MARGIN = 1e-4  # relative to the largest logit, so that a solution survives rounding to float32
_MAX_VARIABLES = 20_000
_UNIT_VECTOR_SCALE = 2.0**10  # large, so that a weight keeps its precision when a bias is added to it
_EXTRACTION_BATCH_SIZE = 256


@dataclass(frozen=True)
class ExactBounds:
    """Per-image bounds on the smallest Linf perturbation that succeeds by 0.01% of the largest logit.

    Attributes:
        lower: The lower bounds, shape (N,). Infinite if no image reaches the goal.
        upper: The distances of `nearest`, verified on the real model, shape (N,). Infinite if nothing succeeded.
        timed_out: Whether the solver timed out, so that the bounds may not be tight, shape (N,).
        nearest: The nearest adversarial images found.
    """

    lower: Tensor
    upper: Tensor
    timed_out: Tensor
    nearest: Attempt


def exact(
    model: nn.Module, ball: LpBall, goal: Goal, *, generator: torch.Generator | None = None, seconds: float = 60
) -> Attempt:
    """Find the nearest adversarial images. Use `exact_bounds` to see which of them are proven optimal.

    Args:
        seconds: The solver's time limit for each image.
    """
    return exact_bounds(model, ball.centres, goal, seconds=seconds).nearest


def exact_bounds(model: nn.Module, images: Tensor, goal: Goal, *, seconds: float = 60) -> ExactBounds:
    """Bound the Linf distance from each image to its nearest adversarial example.

    Args:
        model: A network of affine layers and ReLUs, with at most 20,000 inputs and ReLUs in total.
        images: Float32 images in [0,1], shape (N, C, H, W).
        goal: The success criterion.
        seconds: The solver's time limit for each image.

    Returns:
        The bounds, which meet unless the solver timed out.

    Raises:
        UsageError: The network is too large or has an unsupported layer.
        HopliteError: The solver failed.
    """
    with freeze_model(model), disable_tf32():
        network = _ReluNetwork.from_model(model, images[0])
        state = MinimumNormState(model, LinfBall(images, 0), goal)
        state.evaluate_candidates(fmn(model, state.ball, goal).images)  # a smaller radius leaves fewer unstable ReLUs
        solutions = []
        candidates = images.clone()
        for index, radius in enumerate(state.distances.tolist()):
            solution = _solve_image(
                network,
                images[index].flatten().double().cpu().numpy(),
                _build_success_constraints(model, images, goal, index),
                radius=radius,
                timeout_s=seconds,
            )
            solutions.append(solution)
            if solution.image is not None:
                candidates[index] = torch.tensor(solution.image).view(images.shape[1:])
        state.evaluate_candidates(candidates.clamp_(0, 1))
    return ExactBounds(
        lower=images.new_tensor([solution.lower_bound for solution in solutions]).minimum(state.distances),
        upper=state.distances,
        timed_out=torch.tensor([solution.timed_out for solution in solutions], device=images.device),
        nearest=state.get_result(),
    )


@dataclass(frozen=True)
class _ReluNetwork:
    """An affine map from the image's values and the ReLUs' outputs to the ReLUs' inputs and the logits."""

    weights: sparse.csr_array
    biases: FloatArray
    input_count: int
    layer_sizes: tuple[int, ...]

    @property
    def relu_count(self) -> int:
        return sum(self.layer_sizes)

    @classmethod
    @torch.no_grad()
    def from_model(cls, model: Classify, image: Tensor) -> Self:
        """Extract the affine map of `model` for inputs with the shape and device of the CHW `image`."""
        with _ReluOverrideMode(None) as mode:
            model(image[None].clone())
        input_count = image.numel()
        layer_sizes = tuple(layer.shape[1] for layer in mode.relu_inputs)
        variable_count = input_count + sum(layer_sizes)
        if variable_count > _MAX_VARIABLES:
            raise _build_encoding_error(f"got {variable_count:,} inputs and ReLUs (limit: {_MAX_VARIABLES:,})")

        def evaluate_map(variables: Tensor) -> FloatArray:
            flat_images, *relu_outputs = variables.to(image).split([input_count, *layer_sizes], 1)
            with _ReluOverrideMode(relu_outputs) as mode:
                logits = model(flat_images.reshape(-1, *image.shape).clone())
            return torch.cat([*mode.relu_inputs, logits], 1).double().cpu().numpy()

        columns = []
        for indices in torch.arange(variable_count).split(_EXTRACTION_BATCH_SIZE):
            # Rounding depends on the batch. With the origin as its last row, a zero weight is extracted exactly.
            basis = torch.zeros(len(indices) + 1, variable_count).scatter_(1, indices[:, None], _UNIT_VECTOR_SCALE)
            outputs = evaluate_map(basis)
            columns.append(sparse.csr_array((outputs[:-1] - outputs[-1]) / _UNIT_VECTOR_SCALE))
        network = cls(sparse.vstack(columns).T.tocsr(), outputs[-1], input_count, layer_sizes)

        samples = torch.rand(16, variable_count, generator=torch.Generator().manual_seed(0))
        expected = (network.weights @ samples.numpy().T).T + network.biases
        tolerance = 1e-4 * (abs(network.weights).sum(1) + abs(network.biases)) + 1e-6
        if not (abs(evaluate_map(samples) - expected) <= tolerance).all():
            raise _build_encoding_error("an operation, such as max pooling or softmax, is neither linear nor a ReLU")
        return network

    def compute_relu_bounds(self, input_lower: FloatArray, input_upper: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Propagate the interval [`input_lower`, `input_upper`], and return the bounds on each ReLU's input."""
        weights = self.weights[: self.relu_count]
        biases = self.biases[: self.relu_count]
        relu_lower = np.zeros(self.relu_count)
        relu_upper = np.zeros(self.relu_count)
        for _ in self.layer_sizes:  # each pass makes the bounds of one more layer valid
            lower = np.r_[input_lower, relu_lower.clip(0)]
            upper = np.r_[input_upper, relu_upper.clip(0)]
            centre = weights @ (upper + lower) / 2 + biases
            radius = abs(weights) @ (upper - lower) / 2
            relu_lower = centre - radius
            relu_upper = centre + radius
        return relu_lower, relu_upper


class _ReluOverrideMode(TorchFunctionMode):
    """A mode that records each ReLU's input and, if `relu_outputs` is given, replaces its output."""

    def __init__(self, relu_outputs: list[Tensor] | None) -> None:
        super().__init__()
        self._relu_outputs = relu_outputs
        self.relu_inputs: list[Tensor] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RELU_FUNCTIONS:
            self.relu_inputs.append(args[0].reshape(len(args[0]), -1).clone())
            if self._relu_outputs is not None:
                output = self._relu_outputs[len(self.relu_inputs) - 1].reshape(args[0].shape)
                return args[0].copy_(output) if kwargs.get("inplace") else output.clone()
        return function(*args, **kwargs)


class _Solution(NamedTuple):
    lower_bound: float
    image: FloatArray | None
    timed_out: bool


@torch.no_grad()
def _build_success_constraints(model: nn.Module, images: Tensor, goal: Goal, index: int) -> list[FloatArray]:
    """Return matrices A, most likely class first, such that image `index` succeeds if any has `A @ logits >= 1`."""
    logits = model(images[index, None])[0]
    one_hot = np.eye(len(logits)) / (_MIN_RELATIVE_MARGIN * max(float(logits.abs().max()), 1))
    if goal.targets is not None:
        target = int(goal.targets[index])
        return [one_hot[target] - np.delete(one_hot, target, 0)]
    label = int(goal.labels[index])
    ranked_classes = logits.argsort(descending=True).tolist()
    return [one_hot[[target]] - one_hot[label] for target in ranked_classes if target != label]


def _solve_image(
    network: _ReluNetwork, image: FloatArray, success_constraints: list[FloatArray], *, radius: float, timeout_s: float
) -> _Solution:
    """Solve one MILP for each of `success_constraints`, reducing `radius` after each solution."""
    if radius <= 0:
        return _Solution(radius, None, timed_out=False)
    deadline = time.monotonic() + timeout_s
    lower_bound = radius
    best_image = None
    timed_out = False
    for constraint in success_constraints:
        remaining_s = max(deadline - time.monotonic(), 0)
        result = _solve_milp(network, image, constraint, max_radius=min(radius, 1), timeout_s=remaining_s)
        if result.status == _STATUS_INFEASIBLE:
            continue
        if result.status == _STATUS_OPTIMAL:
            lower_bound = min(lower_bound, result.fun)
        elif result.status == _STATUS_TIMEOUT:
            lower_bound = min(lower_bound, max(result.get("mip_dual_bound") or 0, 0))
            timed_out = True
        else:
            raise HopliteError(f"The MILP solver failed: {result.message} Use fmn, which gives an upper bound.")
        if result.x is not None:
            best_image = result.x[: network.input_count]
            radius = max(result.fun, 0)
    return _Solution(lower_bound, best_image, timed_out)


def _solve_milp(
    network: _ReluNetwork, image: FloatArray, success_constraint: FloatArray, *, max_radius: float, timeout_s: float
) -> optimize.OptimizeResult:
    """Solve the MILP for the minimum Linf radius around `image` that satisfies `success_constraint`.

    The variables are the inputs, the ReLU outputs, one binary per ReLU, and the radius.
    """
    input_count = network.input_count
    relu_count = network.relu_count
    input_lower = (image - max_radius).clip(0)
    input_upper = (image + max_radius).clip(max=1)
    relu_lower, relu_upper = network.compute_relu_bounds(input_lower, input_upper)
    min_relu_inputs = relu_lower.clip(max=0)
    max_relu_outputs = relu_upper.clip(0)

    # Each of these matrices maps the variable vector to one group of quantities.
    variables = sparse.eye_array(input_count + 2 * relu_count + 1, format="csr")
    inputs = variables[:input_count]
    relu_outputs = variables[input_count : input_count + relu_count]
    is_active = variables[input_count + relu_count : -1]
    radius = variables[np.full(input_count, -1)]
    linear_terms = network.weights @ variables[: input_count + relu_count]
    relu_gaps = relu_outputs - linear_terms[:relu_count]
    relu_biases = network.biases[:relu_count]
    logit_terms = sparse.csr_array(success_constraint) @ linear_terms[relu_count:]
    constraints = [
        (inputs - radius, -np.inf, image),
        (inputs + radius, image, np.inf),
        # A ReLU's output is at least its input, at most its input when active, and zero when inactive.
        (relu_gaps, relu_biases, np.inf),
        (relu_gaps - sparse.diags_array(min_relu_inputs) @ is_active, -np.inf, relu_biases - min_relu_inputs),
        (relu_outputs - sparse.diags_array(max_relu_outputs) @ is_active, -np.inf, 0),
        (logit_terms, 1 - success_constraint @ network.biases[relu_count:], np.inf),
    ]
    return optimize.milp(
        np.r_[np.zeros(input_count + 2 * relu_count), 1],
        integrality=np.r_[np.zeros(input_count + relu_count), np.ones(relu_count), 0],
        bounds=optimize.Bounds(
            np.r_[input_lower, relu_lower.clip(0), relu_lower > 0, 0],
            np.r_[input_upper, max_relu_outputs, relu_upper > 0, max_radius],
        ),
        constraints=[optimize.LinearConstraint(*constraint) for constraint in constraints],
        options={"time_limit": timeout_s, "mip_rel_gap": 1e-6},
    )


def _build_encoding_error(reason: str) -> UsageError:
    return UsageError(f"Attack 'exact' cannot encode this network: {reason}. Use fmn, which gives an upper bound.")
