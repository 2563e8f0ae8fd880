"""Black-box attacks on linear models, whose optimal attacks are known."""

import pytest
import torch

from hoplite_core.attacks.runner import run_attack
from hoplite_core.threats import Threat
from tests.support.attacks import (
    SHAPE,
    compute_optimality_ratio,
    make_quadrant_model,
    make_random_images,
    make_robust_linear_model,
    make_zero_labels,
    predict_labels,
)

LINF = Threat("linf", 0.1)
MIN_OPTIMALITY_RATIOS = {
    ("square", "linf", 0.3): 0.95,
    ("square", "l2", 0.3): 0.8,
    ("square", "l1", 2.0): 0.7,
    ("sparse-rs", "l0", 3): 0.9,
    ("sparse-rs", "patch", 0.25): 0.6,
    ("flow-search", "spatial", 1.0): 0.75,
}


@pytest.mark.parametrize("shape", [SHAPE, (3, 3, 3)])
@pytest.mark.parametrize(("name", "norm", "eps"), MIN_OPTIMALITY_RATIOS)
def test_random_search_approaches_linear_optimum(name, norm, eps, shape):
    ratios = compute_optimality_ratio(name, norm, eps, shape, queries=600)
    assert ratios.mean() >= MIN_OPTIMALITY_RATIOS[name, norm, eps]
    assert ratios.max() <= 1.002


@pytest.mark.parametrize(("name", "norm", "eps"), MIN_OPTIMALITY_RATIOS)
def test_random_search_stops_querying_after_success(name, norm, eps):
    labels = torch.tensor([1, 0, 1])  # the model always predicts 0
    result = run_attack(name, make_robust_linear_model(), make_random_images(3), labels, Threat(norm, eps), queries=20)
    assert result.fooled.tolist() == [True, False, True]
    assert result.queries == 20 + 2


def test_square_continues_from_start():
    model = make_robust_linear_model()
    images = make_random_images(2)
    optimum = (images - LINF.eps * model.weights.sign()).clamp(0, 1)
    result = run_attack("square", model, images, make_zero_labels(2), LINF, queries=5, start=optimum)
    assert result.images.equal(optimum)


def test_square_never_proposes_current_image():
    model = make_robust_linear_model()
    queries = []
    model.register_forward_hook(lambda _, inputs, logits: queries.append((float(logits[0, 0]), inputs[0].clone())))
    run_attack("square", model, make_random_images(1), make_zero_labels(1), LINF, queries=100)
    for index in range(1, 100):
        _, current_image = min(queries[:index], key=lambda query: query[0])
        _, proposed_image = queries[index]
        assert not proposed_image.equal(current_image)


def test_sparse_rs_eps_covers_all_pixels():
    assert compute_optimality_ratio("sparse-rs", "l0", 4, (1, 2, 2), queries=200).min() == pytest.approx(1)


def test_substitute_outperforms_random_noise():
    model = make_quadrant_model()
    images = make_random_images(32)
    labels = predict_labels(model, images)

    def count_successes(name, **settings):
        return run_attack(name, model, images, labels, LINF, **settings).fooled.sum()

    optimal_count = count_successes("fgsm")
    assert count_successes("pgd", steps=0) + 10 < 0.8 * optimal_count
    assert 0.8 * optimal_count <= count_successes("substitute", queries=16, steps=20) <= optimal_count
