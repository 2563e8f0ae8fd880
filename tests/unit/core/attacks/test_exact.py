"""The MILP attack checked against brute force, and the Linf minimum-norm attacks checked against the MILP attack."""

import math

import pytest
import torch
from torch import nn

from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.exact import exact_bounds
from hoplite_core.attacks.runner import run_attack
from hoplite_core.errors import UsageError
from hoplite_core.models.execution import seed_global_rng
from tests.support.attacks import UNBOUNDED_THREATS, make_zero_labels

THREAT = UNBOUNDED_THREATS["linf"]


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten())
        self.block = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, images):
        features = self.stem((images - 0.5) * 4)
        return self.head(features + self.block(features).relu())


def build_two_pixel_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(2, 10), nn.ReLU(), nn.Linear(10, 6), nn.ReLU(), nn.Linear(6, 3))


@torch.no_grad()
def make_problem(build_model, shape, image_count):
    with seed_global_rng(0):
        model = build_model().eval()
        images = torch.rand(image_count, *shape)
        for parameter in model.parameters():
            parameter.normal_()
        output_bias = list(model.parameters())[-1]
        output_bias.sub_(model(torch.rand(200, *shape)).mean(0))  # so that every class is predicted somewhere
    return model, images, model(images).argmax(1)


@pytest.fixture(scope="module")
def problem():
    return make_problem(ResidualNetwork, (1, 3, 3), 6)


@pytest.fixture(scope="module")
def true_bounds(problem):
    model, images, labels = problem
    return exact_bounds(model, images, Goal(labels))


@pytest.mark.parametrize("targeted", [False, True])
def test_exact_bounds_match_grid_search(targeted):
    model, images, labels = make_problem(build_two_pixel_network, (1, 1, 2), 6)
    targets = (labels + 1) % 3 if targeted else None
    grid = torch.cartesian_prod(torch.linspace(0, 1, 501), torch.linspace(0, 1, 501))
    predictions = model(grid).argmax(1)
    success = predictions == targets[:, None] if targeted else predictions != labels[:, None]
    min_distances = torch.cdist(images.flatten(1), grid, p=math.inf).masked_fill(~success, math.inf).amin(1)
    assert min_distances.isfinite().sum() >= 4

    bounds = exact_bounds(model, images, Goal(labels, targets))
    assert not bounds.timed_out.any()
    assert (bounds.lower <= min_distances + 1e-6).all()
    torch.testing.assert_close(bounds.upper, min_distances, atol=0.005, rtol=0)
    torch.testing.assert_close(bounds.lower, bounds.upper, atol=1e-4, rtol=1e-3)


def test_exact_bounds_meet_at_verified_example(problem, true_bounds):
    model, images, labels = problem
    adv_images = true_bounds.nearest.images
    assert (model(adv_images).argmax(1) != labels).all()
    torch.testing.assert_close((adv_images - images).abs().amax((1, 2, 3)), true_bounds.lower, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["fmn", "deepfool", "cw"])
def test_run_attack_approaches_exact_lower_bound(problem, true_bounds, name):
    distances = run_attack(name, *problem, THREAT).distances
    assert (distances >= true_bounds.lower - 1e-5).all()
    assert (distances / true_bounds.lower).median() < 1.1


def test_exact_succeeds_where_gradient_is_zero():
    # Constant around the image, and wrong only where the second pixel exceeds 0.9.
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 1), nn.ReLU(), nn.Linear(1, 2))
    parameters = {"1.weight": [[0.0, 1.0]], "1.bias": [-0.8], "3.weight": [[0.0], [10.0]], "3.bias": [1.0, 0.0]}
    model.load_state_dict({name: torch.tensor(values) for name, values in parameters.items()})
    images = torch.full((1, 1, 1, 2), 0.2)
    labels = make_zero_labels(1)
    assert run_attack("fmn", model, images, labels, THREAT, softness=0).distances.isinf().all()
    assert run_attack("exact", model, images, labels, THREAT).distances.item() == pytest.approx(0.7, abs=1e-4)


def test_exact_bounds_remain_valid_after_timeout(problem, true_bounds):
    model, images, labels = problem
    bounds = exact_bounds(model, images, Goal(labels), seconds=0)
    assert bounds.timed_out.all()
    assert (bounds.lower < true_bounds.lower).all()
    assert (true_bounds.lower <= bounds.upper).all()


def test_exact_bounds_are_zero_if_misclassified_and_inf_if_unattackable():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model.load_state_dict({"1.weight": torch.eye(2, 4), "1.bias": torch.tensor([2.0, 0.0])})
    bounds = exact_bounds(model, torch.full((2, 1, 2, 2), 0.5), Goal(torch.tensor([1, 0])))
    assert bounds.lower.tolist() == bounds.upper.tolist() == [0, math.inf]


@pytest.mark.parametrize(
    "layer", [nn.Tanh(), nn.MaxPool2d(3, 1, 1), nn.Softmax(1), nn.ReLU6(), nn.LeakyReLU()], ids=str
)
def test_exact_rejects_unsupported_layer(layer):
    model, images, labels = make_problem(
        lambda: nn.Sequential(nn.Conv2d(1, 2, 2), layer, nn.Flatten(), nn.Linear(8, 2)), (1, 3, 3), 1
    )
    with pytest.raises(UsageError, match="neither linear nor a ReLU"):
        run_attack("exact", model, images, labels, THREAT)


def test_exact_rejects_large_network():
    model = nn.Sequential(nn.Conv2d(1, 30, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(UsageError, match="24,304"):
        run_attack("exact", model, torch.zeros(1, 1, 28, 28), make_zero_labels(1), THREAT)
