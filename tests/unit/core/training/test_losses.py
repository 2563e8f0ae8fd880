from types import SimpleNamespace

import pytest
import torch

from hoplite_core.training.losses import compute_mixed_clean_loss, compute_smoothed_gce_loss, compute_trades_loss


@pytest.mark.parametrize("loss_function", [compute_trades_loss, compute_smoothed_gce_loss, compute_mixed_clean_loss])
def test_loss_and_gradient_are_finite_for_large_logits(loss_function):
    logit_scale = torch.tensor(1e4, requires_grad=True)
    context = SimpleNamespace(
        model=lambda images: images * logit_scale,
        images=torch.eye(3),
        labels=torch.arange(3),
        teacher_probabilities=None,
        logit_adjustment=torch.zeros(3),
        progress=torch.ones(()),
    )
    loss = loss_function(context, context.images.roll(1, 0))
    loss.backward()
    assert loss.isfinite()
    assert logit_scale.grad.isfinite()
