"""The geometry of each threat, checked against independent solvers and brute force."""

import itertools

import numpy as np
import pytest
import torch
from scipy import optimize

from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.balls.lp import L0Ball, L1Ball
from hoplite_core.threats import Threat
from tests.support.attacks import make_generator, make_saturated_images

THREATS = [Threat("linf", 0.1), Threat("l2", 0.5), Threat("l1", 2), Threat("l1", 0.001), Threat("l0", 3)]


def make_noise(like):
    return torch.randn(like.shape, generator=make_generator(1))


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 7), (3, 32, 32)], ids=str)
def test_ball_contains_starts_steps_and_projections(threat, shape):
    ball = build_ball(make_saturated_images(4, shape), threat)
    start = ball.random_point(make_generator(0))
    assert ball.contains(start).all()
    for scale in (0, 1e-20, 1e-3, 1, 1e20, torch.inf, torch.nan):
        assert ball.contains(ball.step(start, scale * make_noise(start), 2)).all()
    for scale in (1e-3, 1, 100):
        assert ball.contains(ball.project(ball.centres + scale * make_noise(start))).all()


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_project_preserves_interior_point(threat):
    ball = build_ball(make_saturated_images(6, (3, 5, 5)), threat)
    interior_points = ball.scaled(0.7).random_point(make_generator(0))
    torch.testing.assert_close(ball.project(interior_points), interior_points)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_project_with_radii_uses_per_image_radii(threat):
    ball = build_ball(torch.full((3, 3, 5, 5), 0.5), threat)
    radii = torch.tensor([0, 1, 2]) * float(threat.eps)
    projected = ball.project_with_radii(ball.centres + make_noise(ball.centres), radii)
    torch.testing.assert_close(ball.distance(projected), radii, atol=1e-5, rtol=1e-4)


def solve_l1_projection(centre, point, eps):
    signs = np.sign(point - centre)
    magnitudes = optimize.minimize(
        lambda magnitudes: ((magnitudes - abs(point - centre)) ** 2).sum(),
        np.zeros(len(centre)),
        bounds=optimize.Bounds(0, np.where(signs > 0, 1 - centre, centre)),
        constraints=optimize.LinearConstraint(np.ones(len(centre)), ub=eps),
        method="SLSQP",
        tol=1e-10,
    ).x
    return centre + signs * magnitudes


def test_project_l1_matches_quadratic_program():
    ball = L1Ball(make_saturated_images(8, (2, 2, 2)), 1.2)
    points = ball.centres + make_noise(ball.centres)
    arrays = [tensor.flatten(1).double().numpy() for tensor in (ball.centres, points, ball.project(points))]
    for centre, point, projected in zip(*arrays, strict=True):
        np.testing.assert_allclose(projected, solve_l1_projection(centre, point, ball.eps), atol=1e-3)


def test_project_l0_matches_brute_force():
    ball = L0Ball(make_saturated_images(8, (3, 1, 5)), 2)
    points = ball.centres + make_noise(ball.centres)
    masks = [torch.isin(torch.arange(5), torch.tensor(pair)) for pair in itertools.combinations(range(5), 2)]
    candidates = torch.stack([torch.where(mask, points.clamp(0, 1), ball.centres) for mask in masks])
    min_squared_distances = (candidates - points).square().sum((2, 3, 4)).amin(0)
    torch.testing.assert_close((ball.project(points) - points).square().sum((1, 2, 3)), min_squared_distances)


def test_project_l0_counts_pixels_and_breaks_ties():
    ball = L0Ball(torch.zeros(1, 3, 4, 4), 2)
    projected = ball.project(torch.ones(1, 3, 4, 4))
    assert ball.distance(projected).item() == 2
    assert projected.sum().item() == 2 * 3


def test_patch_ball_contains_only_one_square():
    ball = build_ball(torch.zeros(4, 1, 8, 10), Threat("patch", 0.2))
    points = ball.centres.clone()
    points[0, 0, 4:, 6:] = 1
    points[1, 0, 0, :5] = 1  # few pixels, but wider than the square
    points[2, 0, 0, 0] = 1.5
    assert ball.contains(points).tolist() == [True, False, False, True]
    assert ball.distance(points).tolist() == pytest.approx([16 / 80, 25 / 80, 1 / 80, 0])


def test_warp_uses_pixel_units_and_clips_to_eps():
    ramp = torch.arange(8.0).expand(1, 1, 5, 8) / 10
    ball = build_ball(ramp, Threat("spatial", 1.5))
    for requested_shift, expected_shift in ((1.0, 1.0), (9.0, 1.5)):
        warped = ball.warp(torch.tensor([requested_shift, 0]).view(1, 2, 1, 1))
        torch.testing.assert_close(warped, (ramp + expected_shift / 10).clamp(max=0.7))
        assert expected_shift - 0.02 < ball.distance(warped) <= expected_shift
    assert not ball.contains((ramp + 0.16).clamp(max=0.7))
