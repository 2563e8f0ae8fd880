"""Attacks on a classifier with a detector, whose output is the logits and then the detector score."""

from functools import partial

import pytest
import torch

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.losses import compute_loss_and_gradient, dlr_loss, log_odds_loss
from hoplite_core.attacks.orthogonal_pgd import EvasionGoal, orthogonal_pgd
from hoplite_core.attacks.soft_bpda import soft_bpda
from hoplite_core.threats import Threat


@pytest.mark.parametrize(("detector_bias", "expected_count"), [(-0.002, 8), (0.011, 0)], ids=["feasible", "infeasible"])
@pytest.mark.parametrize("has_target_class", [False, True])
@pytest.mark.parametrize(
    "attack",
    [
        partial(orthogonal_pgd, jointly=False),
        partial(orthogonal_pgd, jointly=True),
        partial(soft_bpda, last_blur=0.01),
        get_attack("pgd").load(),
        get_attack("apgd").load(),
    ],
    ids=["orthogonal-pgd", "joint-pgd", "soft-bpda", "pgd", "apgd"],
)
def test_attack_finds_unique_detector_evading_corner(attack, has_target_class, detector_bias, expected_count):
    """Raising the first pixel changes the label and the detector score. Only lowering the second offsets the score."""

    def compute_outputs(images):
        first, second = (images.flatten(1) - 0.5).unbind(1)
        return torch.stack([0.09 - first, torch.zeros_like(first), first + second + detector_bias], 1)

    ball = build_ball(torch.full((8, 1, 1, 2), 0.5), Threat("linf", 0.1))
    labels = torch.zeros(8, dtype=torch.long)
    goal = EvasionGoal(labels, rivals=labels + 1 if has_target_class else None)

    attempt = attack(compute_outputs, ball, goal, generator=torch.Generator().manual_seed(0), steps=100)

    success = goal.reached(compute_outputs(attempt.images))
    assert torch.equal(attempt.margins < 0, success)
    assert success.sum() == expected_count


@pytest.mark.parametrize("target_classes", [None, torch.tensor([1, 1])])
@pytest.mark.parametrize("loss", [Goal.objective, log_odds_loss, dlr_loss])
def test_evasion_goal_adds_detector_score_to_loss_only_if_flagged(loss, target_classes):
    # The first image is misclassified and flagged. The second is correct and not flagged.
    outputs = torch.tensor([[0.0, 3, 1, -1, 2], [0.5, 0, -1, -2, -0.1]])
    labels = torch.zeros(2, dtype=torch.long)
    evasion_goal = EvasionGoal(labels, rivals=target_classes)
    label_goal = Goal(labels, rivals=target_classes)

    evasion = compute_loss_and_gradient(lambda values: values, evasion_goal, outputs, loss)
    label_only = compute_loss_and_gradient(lambda values: values[:, :-1], label_goal, outputs, loss)

    assert evasion.losses.tolist() == [2, label_only.losses[1]]
    assert evasion.gradient.tolist() == [[0, 0, 0, 0, 1], label_only.gradient[1].tolist()]
