"""Every attack, and the evaluator, on CUDA, checked against exact results computed on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.attacks.runner import run_attack
from hoplite_core.evaluation.evaluator import evaluate_robustness, evaluate_shard
from hoplite_core.models.execution import AdaptiveBatcher, freeze_model, to_float_images
from hoplite_core.threats import Threat
from tests.support.attacks import (
    DISTANCE_TOLERANCES,
    GRADIENT_MASKS,
    UNBOUNDED_THREATS,
    CustomForward,
    LinearBinaryModel,
    assert_near_min_distances,
    compute_boundary_distances,
    compute_max_margin_decrease,
    compute_min_distances,
    make_generator,
    make_linear_problem,
    make_quadrant_model,
    make_robust_linear_model,
    make_saturated_linear_problem,
    make_unsaturated_images,
    make_zero_labels,
    parametrize_attacks,
    predict_labels,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda")
LINF = Threat("linf", 0.02)
EPS_BY_NORM = {"linf": 0.1, "l2": 0.3, "l1": 2.0, "l0": 3, "patch": 0.25, "spatial": 1.0}
# The mean fraction of the optimal margin decrease that an attack must reach. The default is 0.99.
MIN_OPTIMALITY_RATIOS = {
    ("pgd", "l1"): 0.9,
    ("apgd", "l1"): 0.9,
    ("stadv", "spatial"): 0.95,
    ("advgan", "linf"): 0.5,
    ("sticker", "patch"): 0.1,  # it is optimized for random views, and evaluated here without a transformation
    ("square", "linf"): 0.9,
    ("square", "l2"): 0.7,
    ("square", "l1"): 0.6,
    ("sparse-rs", "l0"): 0.8,
    ("sparse-rs", "patch"): 0.5,
    ("flow-search", "spatial"): 0.7,
}


def copy_to_gpu(model):
    return LinearBinaryModel(model.weights.to(GPU), model.bias)


def forward_through_python_lists(model, images):
    return images.new_tensor(model(images).tolist())


@parametrize_attacks(lambda attack: not attack.minimal and attack.access != "labels")
def test_run_attack_approaches_linear_optimum(name, norm):
    model = make_robust_linear_model()
    images = make_unsaturated_images(6)
    threat = Threat(norm, EPS_BY_NORM[norm])
    settings = {"queries": 600} if get_attack(name).access == "scores" else {}
    result = run_attack(name, copy_to_gpu(model), images.to(GPU), make_zero_labels(6).to(GPU), threat, **settings)
    margin_decreases = model(images)[:, 0] - result.margins.cpu()
    ratios = margin_decreases / compute_max_margin_decrease(model.weights, images, norm, threat.eps)
    assert result.images.device.type == GPU.type
    assert ratios.mean() >= MIN_OPTIMALITY_RATIOS.get((name, norm), 0.99)
    assert ratios.max() <= 1.002


@parametrize_attacks(lambda attack: attack.access == "labels")
def test_run_attack_label_access_succeeds_on_most_vulnerable_images(name, norm):
    model = make_quadrant_model()
    images = make_unsaturated_images(64)
    labels = predict_labels(model, images)
    eps = {"linf": 0.04, "l2": 0.24}[norm]
    is_vulnerable = model(images)[:, 0].abs() < compute_max_margin_decrease(model.weights, images, norm, eps)
    success = run_attack(name, copy_to_gpu(model), images.to(GPU), labels.to(GPU), Threat(norm, eps)).fooled.cpu()
    assert not success[~is_vulnerable].any()
    assert success[is_vulnerable].float().mean() > 0.5


@parametrize_attacks(lambda attack: attack.minimal)
def test_run_attack_finds_min_distance(name, norm):
    model, images, labels = make_saturated_linear_problem()
    min_distances = compute_min_distances(model, images, norm)
    result = run_attack(name, model.to(GPU), images.to(GPU), labels.to(GPU), UNBOUNDED_THREATS[norm])
    assert_near_min_distances(result.distances.cpu(), min_distances, norm, DISTANCE_TOLERANCES.get((name, norm), 0.01))


@pytest.mark.parametrize("norm", EPS_BY_NORM)
def test_evaluate_linear_model_is_exact(norm):
    threat = Threat(norm, EPS_BY_NORM[norm])
    weights = torch.randn(1, 6, 6, generator=make_generator(1))
    images = make_unsaturated_images(40)
    max_decreases = compute_max_margin_decrease(weights, images, norm, threat.eps)
    model = LinearBinaryModel(weights, float((max_decreases - LinearBinaryModel(weights, 0)(images)[:, 0]).median()))
    required_ratios = model(images)[:, 0] / max_decreases
    is_unambiguous = (required_ratios - 1).abs() > 0.05  # the spatial optimum is only approximated
    images = images[is_unambiguous]
    expected = required_ratios[is_unambiguous] > 1
    assert 0.2 < expected.float().mean() < 0.8
    result = evaluate_robustness(copy_to_gpu(model), images, make_zero_labels(len(images)), [threat], device=GPU)
    assert result.robust().tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["saturated softmax", "logits x1000", "rounding", "detached input", "no gradient"])
def test_evaluate_masked_model_is_exact(name):
    model, images, labels = make_linear_problem()
    threat = Threat("linf", 5 / 255)
    expected = compute_boundary_distances(model, images, labels, "linf") > threat.eps
    forward = forward_through_python_lists if name == "no gradient" else GRADIENT_MASKS[name]
    result = evaluate_robustness(CustomForward(model.to(GPU), forward), images, labels, [threat], device=GPU)
    assert result.robust().tolist() == expected.tolist()


@pytest.fixture
def memory_limit():
    """A limit on GPU memory of 128 MiB above torch's current reservation."""
    model, images, labels = make_linear_problem()
    evaluate_robustness(model.to(GPU), images, labels, [LINF], device=GPU)  # makes cuBLAS allocate its workspaces
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(GPU).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total_bytes)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.usefixtures("memory_limit")
@pytest.mark.parametrize("has_gradient", [True, False])
def test_evaluate_shard_reduces_batch_size_after_out_of_memory(has_gradient):
    def forward_with_large_buffer(model, images):
        buffer = images.new_zeros(len(images), 2**20)  # 4 MiB per image
        logits = model(images) + buffer[:, :1]
        return logits if has_gradient else images.new_tensor(logits.tolist())

    model, images, labels = make_linear_problem()
    expected = compute_boundary_distances(model, images, labels, "linf") > LINF.eps
    batcher = AdaptiveBatcher(1000)
    model = CustomForward(model.to(GPU), forward_with_large_buffer)
    result, _ = evaluate_shard(model, images.to(GPU), labels.to(GPU), [LINF], seed=0, batcher=batcher)
    assert batcher.batch_size < len(images)
    assert result.robust().tolist() == expected.tolist()


def test_to_float_images_matches_numpy_division():
    values = np.arange(256, dtype=np.uint8)
    assert to_float_images(values, GPU).tolist() == np.divide(values, 255, dtype=np.float32).tolist()


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(6, 2, batch_first=True)

    def forward(self, images):
        return self.layer(images[:, 0])[0][:, -1]


def test_freeze_model_preserves_recurrent_gradients():
    model = RecurrentModel().to(GPU)
    images = make_unsaturated_images(4).to(GPU).requires_grad_()
    with freeze_model(model):
        (gradient,) = torch.autograd.grad(model(images).sum(), images)
    assert gradient.any()
    assert torch.backends.cudnn.enabled
