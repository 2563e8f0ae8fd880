"""Attack losses, checked against cross-entropy and the published formulas."""

import pytest
import torch
from torch.nn import functional

from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.losses import dlr_loss, log_odds_loss
from tests.support.attacks import make_generator, make_zero_labels


@pytest.fixture
def logits():
    return torch.randn(5, 4, generator=make_generator(0)).requires_grad_()


def test_log_odds_loss_has_cross_entropy_gradient_direction(logits):
    labels = torch.arange(5) % 4
    (actual,) = torch.autograd.grad(-log_odds_loss(Goal(labels), logits).sum(), logits)
    (expected,) = torch.autograd.grad(functional.cross_entropy(logits, labels), logits)
    torch.testing.assert_close(functional.normalize(actual), functional.normalize(expected))


def test_log_odds_loss_does_not_saturate(logits):
    (gradient,) = torch.autograd.grad(log_odds_loss(Goal(logits.argmax(1)), 1e4 * logits).sum(), logits)
    assert gradient.abs().amax(1).min() > 1


def test_dlr_loss_matches_paper():
    logits = torch.tensor([[9.0, 7, 4, 2, 0]])
    labels = make_zero_labels(1)
    assert dlr_loss(Goal(labels), logits).item() == pytest.approx((9 - 7) / (9 - 4))
    assert dlr_loss(Goal(labels, rivals=torch.tensor([4])), logits).item() == pytest.approx(9 / (9 - 3))


def test_dlr_loss_three_classes_returns_margin():
    assert dlr_loss(Goal(make_zero_labels(1)), torch.tensor([[9.0, 7, 4]])).item() == 2
