import pytest
import torch

from hoplite_core.optim.muon import RelativeMuon, orthogonalize_matrices


def test_orthogonalize_matrices_preserves_singular_vectors_and_equalizes_singular_values():
    decompositions = [
        torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False)
        for shape in [(8, 40), (40, 8), (8, 8), (5, 9)]
    ]
    ill_conditioned = [
        100 * left @ torch.diag(torch.logspace(0, -1.5, len(right))) @ right for left, _, right in decompositions
    ]
    for (left, _, right), result in zip(decompositions, orthogonalize_matrices(ill_conditioned), strict=True):
        diagonalized = left.T @ result @ right.T
        singular_values = diagonalized.diag()
        torch.testing.assert_close(diagonalized, torch.diag(singular_values), atol=1e-3, rtol=0)
        assert singular_values.min() > 0.65
        assert singular_values.max() < 1.25


def test_orthogonalize_matrices_returns_zero_for_zero_matrix():
    (result,) = orthogonalize_matrices([torch.zeros(3, 5)])
    assert torch.equal(result, torch.zeros(3, 5))


@pytest.mark.parametrize("shape", [(150, 400), (400, 150), (130, 20, 3, 3)])
@pytest.mark.parametrize("weight_rms", [0.01, 3.0])
def test_relative_muon_steps_by_lr_times_weight_rms(shape, weight_rms):
    generator = torch.Generator().manual_seed(0)
    weight = weight_rms * torch.randn(shape, generator=generator)
    weight.grad = torch.randn(shape, generator=generator)
    original_weight = weight.clone()
    RelativeMuon([weight], lr=torch.tensor(0.01), weight_decay=0).step()
    step = original_weight - weight
    assert step.square().mean().sqrt() == pytest.approx(0.01 * weight_rms, rel=0.3)
    assert torch.cosine_similarity(step.flatten(), weight.grad.flatten(), dim=0) > 0.85
