"""Model wrappers that restore useful gradients where a defence masks them (Athalye et al. 2018).

`BPDA` and `EOT` are applied by hand to a known defence. `wrap_with_straight_through_gradients` finds the
non-differentiable operations by itself, and `wrap_with_estimated_gradients` needs only the model's outputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hoplite_core.attacks.attempt import Classify, Goal, expand_to_batch
from hoplite_core.errors import UsageError
from hoplite_core.models.execution import seed_global_rng

TensorFunction = Callable[[Tensor], Tensor]

MAX_QUERIES_PER_GRADIENT = 1024  # per image; larger images are perturbed in blocks of pixels
_FINITE_DIFFERENCE_STEP = 2 / 255  # large enough to survive 8-bit rounding

_ZERO_GRADIENT_OPS = {"round", "floor", "ceil", "trunc", "sign", "detach", "floor_divide", "__floordiv__"}
_INPLACE_ROUNDING_OPS = {"round_", "floor_", "ceil_", "trunc_", "sign_"}
_CAST_OPS = {"to", "type", "byte", "short", "int", "long"}
_LAYER_OPS = {"conv2d", "linear", "convolution"}
_SATURATING_OPS = {"softmax", "log_softmax", "_softmax", "sigmoid", "tanh", "exp", "argmax"}


class BPDA(nn.Module):
    """Backward pass differentiable approximation: `step` in the forward pass, `surrogate` in the backward pass.

    Args:
        step: The non-differentiable function.
        surrogate: A differentiable function with the same output shape. By default, the identity.
    """

    def __init__(self, step: TensorFunction, surrogate: TensorFunction | None = None) -> None:
        super().__init__()
        self.step = step
        self.surrogate = surrogate or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.step(inputs.detach()).detach()
        if not (inputs.requires_grad and torch.is_grad_enabled()):
            return outputs
        surrogate_outputs: Tensor = self.surrogate(inputs)
        if surrogate_outputs.shape != outputs.shape:
            raise UsageError(
                f"BPDA's step returned shape {tuple(outputs.shape)}, but its surrogate returned "
                f"{tuple(surrogate_outputs.shape)}. Pass a differentiable surrogate with the step's output shape."
            )
        return _attach_gradient(outputs, surrogate_outputs)


class EOT(nn.Module):
    """Expectation over transformation: a randomized model's mean logits, whose gradient is the mean gradient.

    Every call uses new random draws, so `run_attack` verifies success on draws that the attack never saw. For a model
    that predicts from a single draw, measure success with `fooling_rate`.

    Args:
        model: A model that draws from torch's global random state, which is restored after each call.
        draws: The number of forward passes to average.
        seed: Seeds the sequence of draws.

    Raises:
        UsageError: `draws` is less than 1.
    """

    def __init__(self, model: Classify, draws: int = 20, seed: int = 0) -> None:
        super().__init__()
        if draws < 1:
            raise UsageError(f"EOT's draws must be at least 1, got {draws}.")
        self.model = model
        self.draws = draws
        self._seed_generator = torch.Generator().manual_seed(seed)

    def forward(self, images: Tensor) -> Tensor:
        with seed_global_rng(int(torch.randint(2**62, (), generator=self._seed_generator)), images.device):
            return torch.stack([self.model(images) for _ in range(self.draws)]).mean(0)


@torch.no_grad()
def fooling_rate(model: Classify, images: Tensor, goal: Goal, *, draws: int = 100, seed: int = 0) -> Tensor:
    """Measure the attack success rate over single forward passes of a randomized model.

    Args:
        model: A model that draws from torch's global random state, which is restored afterwards.
        images: Adversarial images, shape (N, C, H, W).
        goal: The success criterion.
        draws: The number of forward passes.
        seed: Seeds the draws.

    Returns:
        For each image, the fraction of passes that reach `goal`, shape (N,).
    """
    with seed_global_rng(seed, images.device):
        return torch.stack([goal.reached(model(images)) for _ in range(draws)]).float().mean(0)


def wrap_with_straight_through_gradients(model: Classify, *, bypass_preprocessing: bool = False) -> Classify:
    """Wrap `model` so that rounding, integer casts and detaching have the gradient of the identity.

    If the model ends in a saturating function such as softmax, the wrapper returns the logits before it.

    Args:
        bypass_preprocessing: Whether everything before the first layer, even code outside torch, has the gradient of
            the identity.
    """

    def compute_logits(images: Tensor) -> Tensor:
        mode = _StraightThroughMode(images, bypass_preprocessing)
        with mode:
            outputs = model(images.clone())  # the model may modify its input in place
        for logits in mode.logit_candidates:
            if logits.shape == outputs.shape and _has_same_ranking(logits.detach(), outputs.detach()):
                return logits.float()
        outputs = outputs.float()
        return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log() if are_probabilities(outputs) else outputs

    return compute_logits


def wrap_with_estimated_gradients(model: Classify, batch_size: int) -> Classify:
    """Wrap `model` so that its gradient is estimated by finite differences, `batch_size` queries at a time."""
    return lambda images: _FiniteDifferenceGradient.apply(images, model, batch_size)


def has_input_rounding(model: Classify, images: Tensor) -> bool:
    """Return whether `model` rounds any value that depends on `images`. Its weights must be frozen."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = images.clone().requires_grad_()
        mode = _StraightThroughMode(inputs, bypass_preprocessing=False)
        # The model may raise on a tensor that requires a gradient. Rounding before that point still counts.
        with suppress(Exception), mode:
            model(inputs.clone())
    return mode.found_rounding


def are_probabilities(outputs: Tensor) -> bool:
    """Return whether every row of `outputs` is non-negative and sums to about 1."""
    return bool((outputs >= 0).all() and ((outputs.float().sum(1) - 1).abs() < 1e-2).all())


class _StraightThroughMode(TorchFunctionMode):
    """A `TorchFunctionMode` that adds straight-through gradients during one forward pass on `images`."""

    def __init__(self, images: Tensor, bypass_preprocessing: bool) -> None:
        super().__init__()
        self._images = images
        self._bypass_preprocessing = bypass_preprocessing
        self._needs_gradient = images.requires_grad and torch.is_grad_enabled()
        self._passed_first_layer = False
        self.logit_candidates: list[Tensor] = []  # inputs of saturating operations since the latest layer
        self.found_rounding = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        op_name = getattr(function, "__name__", "").split(".")[0]
        inputs, *other_args = args
        if op_name in ("numpy", "__array__"):
            return function(inputs.detach(), *other_args, **kwargs)
        # The model may have disabled gradients for some or all of its layers.
        with torch.inference_mode(False), torch.set_grad_enabled(self._needs_gradient):
            if op_name in _SATURATING_OPS:
                self.logit_candidates.append(inputs)
            elif op_name in _LAYER_OPS:
                if self._bypass_preprocessing and not self._passed_first_layer:
                    inputs = self._connect_to_images(inputs)
                self._passed_first_layer = True
                self.logit_candidates = []
            if op_name in _INPLACE_ROUNDING_OPS and inputs.requires_grad:
                self.found_rounding = True
                return inputs.copy_(_attach_gradient(function(inputs.detach().clone(), *other_args, **kwargs), inputs))
            outputs = function(inputs, *other_args, **kwargs)
            if (
                inputs.requires_grad
                and self._blocks_gradient(op_name, function, kwargs, outputs)
                and outputs.shape == inputs.shape
            ):
                self.found_rounding |= op_name not in ("detach", "__get__")
                return _attach_gradient(outputs, inputs)
        return outputs

    def _blocks_gradient(self, op_name: str, function: object, kwargs: Mapping[str, Any], outputs: Any) -> bool:
        if op_name in _CAST_OPS:
            # A straight-through cast returns floats, which bypassed preprocessing code may not accept.
            return not self._bypass_preprocessing and isinstance(outputs, Tensor) and not outputs.is_floating_point()
        is_data_getter = getattr(function, "__self__", None) is torch._C.TensorBase.data and op_name == "__get__"
        return op_name in _ZERO_GRADIENT_OPS or is_data_getter or bool(kwargs.get("rounding_mode"))

    def _connect_to_images(self, preprocessed: Tensor) -> Tensor:
        """Propagate the gradient of `preprocessed` to the input images, with a bilinear resize if sizes differ."""
        images = self._images
        if preprocessed.numel() != images.numel():
            if preprocessed.ndim != 4 or preprocessed.shape[:2] != images.shape[:2]:
                return preprocessed
            images = functional.interpolate(images, preprocessed.shape[2:], mode="bilinear")
        return _attach_gradient(preprocessed, images.reshape(preprocessed.shape).to(preprocessed.dtype))


class _FiniteDifferenceGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, model: Classify, batch_size: int) -> Tensor:
        logits = model(images.detach()).clone()  # the output may be an inference tensor, which cannot be saved
        context.model = model
        context.batch_size = batch_size
        context.save_for_backward(images, logits)
        return logits

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        images, logits = (tensor.detach() for tensor in context.saved_tensors)
        channel_count, height, width = images.shape[1:]
        block_size = math.ceil(math.sqrt(channel_count * height * width / MAX_QUERIES_PER_GRADIENT))
        grid_shape = (1, channel_count, math.ceil(height / block_size), math.ceil(width / block_size))
        block_ids = torch.arange(math.prod(grid_shape), device=images.device)
        block_map = functional.interpolate(block_ids.view(grid_shape).float(), (height, width)).long()[0]
        gradients = []
        for image, base_logits, logit_weights in zip(images, logits, output_gradient, strict=True):
            # Step each block towards 0.5, because a step out of [0,1] would be clipped.
            brightness = image.new_zeros(len(block_ids)).index_add(0, block_map.flatten(), image.flatten() - 0.5)
            steps = torch.where(brightness > 0, -_FINITE_DIFFERENCE_STEP, _FINITE_DIFFERENCE_STEP)
            slopes = []
            for batch_ids in block_ids.split(context.batch_size):
                deltas = torch.where(block_map == expand_to_batch(batch_ids), expand_to_batch(steps[batch_ids]), 0)
                logit_changes = context.model((image + deltas).clamp(0, 1)) - base_logits
                slopes.append(logit_changes @ logit_weights / steps[batch_ids])
            gradients.append(torch.cat(slopes)[block_map])
        return torch.stack(gradients), None, None


def _has_same_ranking(logits: Tensor, outputs: Tensor) -> bool:
    """Return whether `logits` and `outputs` rank the classes identically.

    This holds for the input of a final softmax, but not for the logits of one ensemble member.
    """
    return bool((outputs.gather(1, logits.argsort(1)).diff(dim=1) >= 0).all())


def _attach_gradient(values: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `values`, with the gradient of `surrogate`. The parentheses prevent a rounding error."""
    return values.detach() + (surrogate - surrogate.detach())
