"""Small models whose optimal attacks are known exactly. None of these functions changes the global random state."""

import math

import pytest
import torch
from torch import Tensor, nn

from hoplite_core.attacks.arsenal import get_attack_registry
from hoplite_core.attacks.auxiliary_models import build_seeded_network
from hoplite_core.attacks.runner import run_attack
from hoplite_core.models.execution import seed_global_rng
from hoplite_core.threats import Threat

SHAPE = (1, 6, 6)

UNBOUNDED_THREATS = {
    "linf": Threat("linf", 0.99),
    "l2": Threat("l2", 99),
    "l1": Threat("l1", 999),
    "l0": Threat("l0", 999),
}
"""Threats that contain every perturbation that a minimum-norm attack finds."""

DISTANCE_TOLERANCES = {
    ("fmn", "linf"): 0.01,
    ("fmn", "l2"): 0.01,
    ("fmn", "l1"): 0.02,
    ("fmn", "l0"): 1,
    ("sigma-zero", "l0"): 1,
    ("deepfool", "linf"): 0.02,
    ("deepfool", "l2"): 0.02,
    ("jsma", "l0"): 1,
    ("cw", "linf"): 0.01,
    ("cw", "l2"): 0.02,
    ("cw", "l0"): 1,
    ("lbfgs", "l2"): 0.01,
    ("zoo", "l2"): 0.02,
}
"""How far each attack may end above the minimum distance: as a fraction of it or, under L0, in pixels."""

_DUAL_NORM_ORDERS = {"linf": 1, "l2": 2, "l1": math.inf}


def parametrize_attacks(predicate=lambda attack: True):
    """Parametrize a test's `name` and `norm` over the registered attacks that satisfy `predicate`."""
    registry = get_attack_registry()
    cases = [(name, norm) for name, attack in registry.items() if predicate(attack) for norm in attack.norms]
    return pytest.mark.parametrize(("name", "norm"), cases)


def make_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def make_random_images(count: int, shape: tuple[int, ...] = SHAPE, seed: int = 0) -> Tensor:
    return torch.rand(count, *shape, generator=make_generator(seed))


def make_unsaturated_images(count: int, shape: tuple[int, ...] = SHAPE) -> Tensor:
    """Return random images in [0.25, 0.75], so that small perturbations are not clipped."""
    return 0.25 + make_random_images(count, shape) / 2


def make_saturated_images(count: int, shape: tuple[int, ...]) -> Tensor:
    """Return one black image, one white image, and random images with half their values at 0 or 1."""
    images = (2 * make_random_images(count, shape) - 0.5).clamp(0, 1)
    images[0] = 0
    images[1] = 1
    return images


def make_mid_grey_images(count: int) -> Tensor:
    """Return random images in [0.475, 0.525]."""
    return 0.475 + make_random_images(count) / 20


def make_zero_labels(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.long)


def make_relu_network(shape: tuple[int, ...] = SHAPE, class_count: int = 4, seed: int = 0) -> nn.Sequential:
    """Return an MLP whose decision boundaries pass near mid-grey, so that random images fall in several classes."""

    def build_network() -> nn.Sequential:
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 6), nn.ReLU(), nn.Linear(6, class_count))

    network = build_seeded_network(build_network, torch.device("cpu"), make_generator(seed))
    network[1].bias.data = 0.1 - network[1].weight.data.sum(1) / 2
    return network.eval()


@torch.no_grad()
def predict_labels(model: nn.Module, images: Tensor) -> Tensor:
    return model(images).argmax(1)


class LinearBinaryModel(nn.Module):
    """A model with logits (`weights` . image + `bias`, 0)."""

    def __init__(self, weights: Tensor, bias: float) -> None:
        super().__init__()
        self.weights = weights
        self.bias = bias

    def forward(self, images: Tensor) -> Tensor:
        margins = (images * self.weights).sum((1, 2, 3)) + self.bias
        return torch.stack([margins, torch.zeros_like(margins)], 1)


def make_robust_linear_model(shape: tuple[int, ...] = SHAPE) -> LinearBinaryModel:
    """Return a model that predicts class 0 for every image, so that an attack runs all its steps."""
    weights = torch.randn(shape, generator=make_generator(1))
    return LinearBinaryModel(weights, float(weights.abs().sum()) + 1)


def make_vulnerable_linear_model(images: Tensor, eps: float, required_ratio: float) -> LinearBinaryModel:
    """Return a model that predicts class 0 for `images`, and class 1 at `required_ratio` of the optimal Linf attack."""
    weights = make_robust_linear_model().weights
    max_decreases = compute_max_margin_decrease(weights, images, "linf", eps)
    unbiased_margins = LinearBinaryModel(weights, 0)(images)[:, 0]
    model = LinearBinaryModel(weights, float((required_ratio * max_decreases - unbiased_margins).min()))
    assert not predict_labels(model, images).any()
    return model


def make_quadrant_model() -> LinearBinaryModel:
    """Return a model with constant weights in each quadrant, which a substitute can learn from few queries."""
    return LinearBinaryModel(nn.functional.interpolate(torch.tensor([[[[1.0, -1], [-1, 1]]]]), 6)[0], 0)


def compute_max_margin_decrease(weights: Tensor, images: Tensor, norm: str, eps: float) -> Tensor:
    """Return the maximum margin decrease of a `LinearBinaryModel` with `weights` within `eps` of `images`.

    If `norm` is L2, clipping to [0, 1] is ignored.
    """
    max_changes = torch.where(weights > 0, images, 1 - images)
    pixel_gains = (max_changes * weights.abs()).sum(1)
    if norm == "linf":
        return (max_changes.clamp(max=eps) * weights.abs()).sum((1, 2, 3))
    if norm == "l2":
        return eps * weights.norm().expand(len(images))
    if norm == "l1":
        slopes, order = weights.abs().flatten().sort(descending=True)
        max_changes = max_changes.flatten(1)[:, order]
        return ((eps - (max_changes.cumsum(1) - max_changes)).clamp(min=0).minimum(max_changes) * slopes).sum(1)
    if norm == "l0":
        return pixel_gains.flatten(1).topk(int(eps)).values.sum(1)
    if norm == "patch":
        patch_size = math.isqrt(round(eps * pixel_gains[0].numel()))
        return pixel_gains.unfold(1, patch_size, 1).unfold(2, patch_size, 1).sum((3, 4)).amax((1, 2))
    return _compute_max_spatial_decrease(weights, images, eps)


def _compute_max_spatial_decrease(weights: Tensor, images: Tensor, eps: float) -> Tensor:
    """Search displacements of length 0 and `eps`, where the optimum lies if `eps` is at most 1."""
    padded = nn.functional.pad(images, (1, 1, 1, 1), "replicate")
    height, width = images.shape[2:]
    pixel_gains = torch.zeros_like(images[:, 0])
    for degrees in range(0, 360, 3):
        x_offset = eps * math.cos(math.radians(degrees))
        y_offset = eps * math.sin(math.radians(degrees))
        shifted = sum(
            max(0, 1 - abs(y_offset + 1 - row))
            * max(0, 1 - abs(x_offset + 1 - column))
            * padded[..., row : row + height, column : column + width]
            for row in range(3)
            for column in range(3)
        )
        pixel_gains = pixel_gains.maximum(((images - shifted) * weights).sum(1))
    return pixel_gains.sum((1, 2))


def compute_optimality_ratio(attack: str, norm: str, eps: float, shape: tuple[int, ...] = SHAPE, **settings) -> Tensor:
    """Run `attack` on a linear model, and return each image's margin decrease as a fraction of the optimum."""
    model = make_robust_linear_model(shape)
    images = make_unsaturated_images(6, shape)
    result = run_attack(attack, model, images, make_zero_labels(6), Threat(norm, eps), **settings)
    return (model(images)[:, 0] - result.margins) / compute_max_margin_decrease(model.weights, images, norm, eps)


def make_saturated_linear_problem(class_count=2, logit_scale=1.0, image_count=6):
    """Return a linear model, images with some values at 0 and 1, and their labels, which are all 0."""
    generator = make_generator(0)
    images = (1.4 * torch.rand(image_count, 3, 6, 5, generator=generator) - 0.2).clamp(0, 1)
    with seed_global_rng(0), torch.no_grad():
        layer = nn.Linear(90, class_count)
        layer.weight.copy_(logit_scale * torch.randn(class_count, 90, generator=generator))
        layer.bias.copy_(-layer(images.flatten(1)).sub(layer.bias).amax(0))
        layer.bias[0] += 2 * logit_scale - layer(images.flatten(1))[:, 0].min()
    return nn.Sequential(nn.Flatten(), layer), images, make_zero_labels(image_count)


@torch.no_grad()
def compute_min_distances(model, images, norm, target=1):
    """Return the distance within [0,1] from class 0 to `target`, for a `make_saturated_linear_problem`.

    The optimal perturbations form a one-parameter family, so bisection on that parameter is exact.
    """
    weights = (model[1].weight[target] - model[1].weight[0]).double()
    logits = model(images).double()
    margins = logits[:, 0] - logits[:, target]
    slopes = weights.abs()
    max_changes = torch.where(weights > 0, 1 - images.flatten(1), images.flatten(1)).double()
    if norm == "l0":
        pixel_gains = (slopes * max_changes).view(len(images), 3, -1).sum(1).sort(descending=True).values
        return 1.0 + (pixel_gains.cumsum(1) <= margins[:, None]).sum(1)
    if norm == "l1":
        slopes, order = slopes.sort(descending=True)
        max_changes = max_changes[:, order]
    compute_changes = {
        "linf": lambda parameter: parameter.minimum(max_changes),
        "l2": lambda parameter: (parameter * slopes).minimum(max_changes),
        "l1": lambda parameter: (parameter - max_changes.cumsum(1) + max_changes).clamp(min=0).minimum(max_changes),
    }[norm]
    parameter = torch.zeros_like(margins[:, None])
    for exponent in range(20, -40, -1):
        trial = parameter + 2.0**exponent
        parameter = torch.where((compute_changes(trial) @ slopes < margins)[:, None], trial, parameter)
    return compute_changes(parameter).norm({"linf": math.inf, "l2": 2, "l1": 1}[norm], dim=1).float()


def assert_near_min_distances(distances, min_distances, norm, tolerance):
    max_distances = min_distances + tolerance if norm == "l0" else min_distances * (1 + tolerance)
    assert (distances >= min_distances * (1 - 1e-4)).all()
    assert (distances <= max_distances).all()


def make_linear_problem(image_count=60, shape=SHAPE, class_count=5):
    """Return a linear model, 8-bit images in [0.3, 0.7] as floats, and the model's predictions as labels."""
    with seed_global_rng(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), class_count))
        model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
        images = torch.randint(77, 179, (image_count, *shape)) / 255
    return model, images, predict_labels(model, images)


def compute_boundary_distances(model, images, labels, norm):
    """Return the distance to the nearest decision boundary of a `make_linear_problem`, ignoring the [0,1] box."""
    weight = model[1].weight.detach()
    logits = model(images).detach()
    slopes = torch.linalg.vector_norm(weight[labels][:, None] - weight, _DUAL_NORM_ORDERS[norm], dim=2)
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(torch.inf).amin(1).numpy()


class CustomForward(nn.Module):
    """A module that returns `function(model, images)`."""

    def __init__(self, model, function):
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, images):
        return self.function(self.model, images)


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return images.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 0


GRADIENT_MASKS = {
    "softmax": lambda model, images: model(images).softmax(1),
    "logits x1000": lambda model, images: model(images) * 1000,
    "saturated softmax": lambda model, images: (model(images) * 1e5).softmax(1),
    "manual softmax": lambda model, images: model(images).exp() / model(images).exp().sum(1, keepdim=True),
    "log of softmax": lambda model, images: ((model(images) * 1e5).softmax(1) + 1e-8).log(),
    "one-hot output": lambda model, images: torch.eye(4)[model(images).argmax(1)],
    "float64 softmax": lambda model, images: model(images).double().softmax(1),
    "softmax, input flipped twice": lambda model, images: model(1 - (1 - images).flip(3).flip(3)).softmax(1),
    "in-place rounding": lambda model, images: model((images * 255).round_() / 255),
    "rounding with a tiny gradient": lambda model, images: model((images * 255).round() / 255 + 1e-6 * images.mean()),
    "inference_mode": lambda model, images: torch.inference_mode()(model)(images),
    "rounding": lambda model, images: model((images * 255).round() / 255),
    "uint8 cast": lambda model, images: model((images * 255 + 0.5).to(torch.uint8) / 255),
    "detached input": lambda model, images: model(images.detach()),
    "detached features": lambda model, images: model[2:](model[:2](images).detach()),
    "features.data": lambda model, images: model[2:](model[:2](images).data),
    "no_grad": lambda model, images: torch.no_grad()(model)(images),
    "input through NumPy": lambda model, images: model(torch.from_numpy(images.numpy())),
    "zero gradient": lambda model, images: model(_ZeroGradient.apply(images)),
    "logits through NumPy": lambda model, images: torch.tensor(model(images).detach().numpy()),
}
"""Functions for `CustomForward` that mask gradients without changing predictions on 8-bit images."""
