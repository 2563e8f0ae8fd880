"""Gradient attacks bounded by eps, on models whose optimal attacks are known."""

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn
from torch.nn import functional

from hoplite_core.attacks.advgan import train_forger
from hoplite_core.attacks.apgd import _MomentumApgdState
from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.pgd import pgd
from hoplite_core.attacks.runner import run_attack
from hoplite_core.attacks.sticker import Camera, score_stickers
from hoplite_core.attacks.universal import fit_universal
from hoplite_core.threats import Threat
from tests.support.attacks import (
    SHAPE,
    LinearBinaryModel,
    compute_optimality_ratio,
    make_generator,
    make_linear_problem,
    make_mid_grey_images,
    make_random_images,
    make_robust_linear_model,
    make_saturated_images,
    make_vulnerable_linear_model,
    make_zero_labels,
)

LINF = Threat("linf", 0.1)


class InteriorMinimumModel(nn.Module):
    """A model whose margin is lowest inside the ball, where an accumulated gradient would overshoot."""

    def forward(self, images):
        margins = (images - 0.53).abs().mean((1, 2, 3)) - 0.008
        return torch.stack([margins, torch.zeros_like(margins)], 1)


@pytest.mark.parametrize("shape", [SHAPE, (3, 4, 9)])
@pytest.mark.parametrize(
    ("name", "norm", "eps", "min_ratio"),
    [
        *((name, "linf", 0.3, 0.999) for name in ("fgsm", "bim", "pgd", "apgd", "universal")),
        *((name, "l2", 0.3, 0.999) for name in ("fgsm", "bim", "pgd", "apgd", "universal")),
        ("apgd", "l1", 2.0, 0.95),
        ("patch", "patch", 0.25, 0.999),
        ("stadv", "spatial", 0.5, 0.97),
        ("stadv", "spatial", 1.0, 0.97),
    ],
)
def test_run_attack_reaches_linear_optimum(name, norm, eps, min_ratio, shape):
    ratios = compute_optimality_ratio(name, norm, eps, shape)
    assert ratios.min() >= min_ratio
    assert ratios.max() <= 1.002


@pytest.mark.parametrize("name", ["fgsm", "bim", "apgd", "universal"])
def test_run_attack_reaches_target_beyond_nearest_class(name):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 3))
    model[1].weight.data = torch.tensor([[0.0, 0], [10, 0], [0, 10]])
    model[1].bias.data = torch.tensor([0, -5.1, -5.8])
    images = torch.full((1, 1, 1, 2), 0.5)
    assert run_attack(name, model, images, make_zero_labels(1), LINF, targets=torch.tensor([2])).fooled.all()


@pytest.mark.parametrize("name", ["bim", "pgd", "apgd"])
def test_run_attack_finds_interior_minimum(name):
    result = run_attack(name, InteriorMinimumModel(), make_mid_grey_images(2), make_zero_labels(2), LINF, steps=100)
    assert result.fooled.all()


def test_pgd_l1_matches_linear_program():
    ball = build_ball(make_saturated_images(6, (3, 6, 6)), Threat("l1", 4))
    weights = torch.randn(3, 6, 6, generator=make_generator(1)).flatten()

    def compute_logits(images):
        return functional.pad(images.flatten(1) @ weights[:, None], (1, 0))

    goal = Goal(make_zero_labels(6))
    attempt = pgd(compute_logits, ball, goal, generator=make_generator(0), steps=40, stop_when_fooled=False)
    margin_decreases = goal.margin(compute_logits(ball.centres)) - attempt.margins
    for centre, decrease in zip(ball.centres.flatten(1), margin_decreases, strict=True):
        max_changes = torch.where(weights > 0, 1 - centre, centre)
        solution = optimize.linprog(
            -weights.abs().numpy(), np.ones((1, 108)), [ball.eps], bounds=np.c_[np.zeros(108), max_changes]
        )
        assert decrease.item() == pytest.approx(-solution.fun, rel=0.01)


def test_pgd_tangent_weight_speeds_up_l2_convergence():
    model, images, labels = make_linear_problem(class_count=2)
    threat = Threat("l2", 0.07)
    clean_margins = model(images).detach().diff().abs()[:, 0]
    max_decrease = threat.eps * model[1].weight.detach().diff(dim=0).norm()

    def compute_ratios(tangent_weight):
        settings = {"steps": 8, "first_step": 0.5, "tangent_weight": tangent_weight, "stop_when_fooled": False}
        return (clean_margins - run_attack("pgd", model, images, labels, threat, **settings).margins) / max_decrease

    assert compute_ratios(tangent_weight=0).max() < 0.99 < compute_ratios(tangent_weight=0.9).min()


def test_apgd_checkpoints_match_paper():
    assert list(_MomentumApgdState.compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("rivals", "expected_success"), [(1, False), (9, True)])
def test_apgd_targets_classes_beyond_runner_up(rivals, expected_success):
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 3))
    model[1].weight.data = torch.tensor([[0.0], [0], [100]])  # the runner-up class is unreachable
    model[1].bias.data = torch.tensor([0, -1e-3, -59.9])
    images = torch.full((4, 1, 1, 1), 0.5)
    result = run_attack("apgd", model, images, make_zero_labels(4), LINF, loss="dlr", rivals=rivals, steps=5)
    assert result.fooled.tolist() == [expected_success] * 4


def test_fit_universal_generalizes_to_new_images():
    images = make_mid_grey_images(16)
    train_images, test_images = images.split(8)
    labels = make_zero_labels(8)
    model = make_vulnerable_linear_model(images, LINF.eps, 0.9)
    perturbation = fit_universal(model, build_ball(train_images, LINF), Goal(labels), generator=make_generator(0))
    result = run_attack("universal", model, test_images, labels, LINF, perturbation=perturbation)
    assert result.fooled.all()
    assert result.queries == 8
    torch.testing.assert_close(result.images - test_images, perturbation.expand(8, *SHAPE))


def test_train_forger_generalizes_to_new_images():
    images = make_mid_grey_images(16)
    train_images, test_images = images.split(8)
    labels = make_zero_labels(8)
    model = make_vulnerable_linear_model(images, LINF.eps, 0.6)
    forger = train_forger(model, build_ball(train_images, LINF), Goal(labels), generator=make_generator(0), steps=100)
    assert run_attack("advgan", model, test_images, labels, LINF, forger=forger).fooled.all()


def test_stadv_smoothness_reduces_flow_variation():
    ramp = torch.arange(6.0).expand(1, *SHAPE) / 10  # its change in value is proportional to the horizontal flow

    def measure_variation(smoothness):
        model = make_robust_linear_model()
        result = run_attack("stadv", model, ramp, make_zero_labels(1), Threat("spatial", 1), smoothness=smoothness)
        return result.images.diff(dim=2).abs().mean()

    assert measure_variation(smoothness=1.0) < measure_variation(smoothness=0.0) / 2


def test_sticker_outperforms_random_and_fixed_view_patches():
    smooth_weights = functional.interpolate(torch.randn(1, 1, 6, 6, generator=make_generator(0)), 16, mode="bilinear")
    checkerboard = (-1.0) ** (torch.arange(16)[:, None] + torch.arange(16))  # any resampling blurs it
    weights = smooth_weights[0] + 2 * checkerboard
    model = LinearBinaryModel(weights - weights.mean(), 6)
    images = torch.full((2, 1, 16, 16), 0.5)
    threat = Threat("patch", 0.25)
    goal = Goal(make_zero_labels(2))

    def measure_success_rates(name, **settings):
        adv_images = run_attack(name, model, images, goal.labels, threat, **settings).images
        return score_stickers(model, build_ball(images, threat), goal, adv_images)

    sticker_rates = measure_success_rates("sticker", steps=40)
    patch_rates = measure_success_rates("patch")
    assert sticker_rates.no_sticker.max() == 0
    assert sticker_rates.sticker.mean() > sticker_rates.random_sticker.mean() + 0.2
    assert sticker_rates.sticker.mean() > patch_rates.sticker.mean() + 0.2


def test_sample_view_with_zero_ranges_is_identity():
    images = make_random_images(2, (3, 5, 8))
    transform = Camera(degrees=0, scale=0, shift=0, brightness=0, noise=0)
    torch.testing.assert_close(transform.sample_view(images, make_generator(0)), images)
