"""Properties of every registered attack under each of its norms. Registering an attack adds it to these tests."""

import inspect
import random
from annotationlib import Format
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hoplite_core.attacks.arsenal import Attack, get_attack
from hoplite_core.attacks.attempt import Attempt, Goal
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.runner import QueryCountingModel, run_attack
from hoplite_core.models.execution import freeze_model
from hoplite_core.threats import Threat
from tests.support.attacks import (
    SHAPE,
    LinearBinaryModel,
    make_generator,
    make_random_images,
    make_relu_network,
    make_robust_linear_model,
    make_zero_labels,
    parametrize_attacks,
    predict_labels,
)

EPS_BY_NORM = {"linf": 0.1, "l2": 0.5, "l1": 2.0, "l0": 3, "patch": 0.25, "spatial": 0.7}
QUICK_SETTINGS = {"steps": 4, "queries": 8, "rounds": 2, "places": 2, "refinements": 1, "draws": 1}

all_attacks = parametrize_attacks()
gradient_attacks = parametrize_attacks(lambda attack: attack.access == "gradients")
black_box_attacks = parametrize_attacks(lambda attack: attack.access in ("scores", "labels"))


def get_quick_settings(name):
    parameters = inspect.signature(get_attack(name).load(), annotation_format=Format.FORWARDREF).parameters
    return {setting: value for setting, value in QUICK_SETTINGS.items() if setting in parameters}


def run_quick_attack(name, norm, model, images, labels=None, eps=None, **options):
    labels = predict_labels(model, images) if labels is None else labels
    threat = Threat(norm, EPS_BY_NORM[norm] if eps is None else eps)
    return run_attack(name, model, images, labels, threat, **get_quick_settings(name) | options)


def run_unverified_attack(name, ball, model, goal):
    """Call the attack function directly, because `run_attack` would project an out-of-bounds result."""
    attack = get_attack(name)
    restricted_model = model if attack.access == "network" else QueryCountingModel(model, attack.access)
    with freeze_model(model):
        return attack.load()(restricted_model, ball, goal, generator=make_generator(0), **get_quick_settings(name))


def assert_within_threat(adv_images, images, norm):
    """Assert that `adv_images` are within the `norm` bound of `images`, without using the `Ball` classes."""
    eps = EPS_BY_NORM[norm]
    assert adv_images.shape == images.shape
    assert ((adv_images >= 0) & (adv_images <= 1)).all()
    delta = (adv_images - images).double()
    if norm == "patch":
        for changed_mask in delta.any(1):
            extents = [int(axis.max() - axis.min()) + 1 for axis in changed_mask.nonzero().T if len(axis)]
            assert max(extents, default=0) ** 2 <= eps * changed_mask.numel()
    elif norm == "spatial":  # valid for eps up to 1
        assert (adv_images <= nn.functional.max_pool2d(images, 3, 1, 1) + 1e-4).all()
        assert (adv_images >= -nn.functional.max_pool2d(-images, 3, 1, 1) - 1e-4).all()
    elif norm == "l0":
        assert (delta.any(1).sum((1, 2)) <= eps).all()
    else:
        assert (delta.flatten(1).norm(float(norm[1:]), dim=1) <= eps * (1 + 1e-5) + 1e-6).all()


@all_attacks
@settings(max_examples=5)
@given(
    image_count=st.integers(1, 4),
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 7), st.integers(1, 7)),
    class_count=st.integers(2, 5),
    targeted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_run_attack_supports_any_shape_and_class_count(name, norm, image_count, shape, class_count, targeted, seed):
    model = make_relu_network(shape, class_count, seed)
    images = make_random_images(image_count, shape, seed)
    labels = predict_labels(model, images)
    targets = (labels + 1) % class_count if targeted and get_attack(name).targeted else None
    result = run_quick_attack(name, norm, model, images, targets=targets, seed=seed)
    assert_within_threat(result.images, images, norm)
    predictions = predict_labels(model, result.images)
    assert result.fooled.equal(predictions != labels if targets is None else predictions == targets)
    assert not result.images.requires_grad


@parametrize_attacks(lambda attack: not attack.minimal)
def test_attack_function_respects_eps_and_reports_true_margins(name, norm):
    shape = (3, 5, 8)
    images = torch.cat([torch.zeros(1, *shape), torch.ones(1, *shape), make_random_images(6, shape)])
    model = make_relu_network(shape)
    ball = build_ball(images.clone(), Threat(norm, EPS_BY_NORM[norm]))
    goal = Goal(predict_labels(model, images))
    attempt = run_unverified_attack(name, ball, model, goal)
    assert_within_threat(attempt.images, images, norm)
    assert ball.contains(attempt.images).all()
    assert ball.centres.equal(images)
    outputs = QueryCountingModel(model, get_attack(name).access)(attempt.images)
    expected = torch.full((len(images),), torch.nan) if name == "fgsm" else goal.margin(outputs)
    torch.testing.assert_close(attempt.margins, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


@all_attacks
def test_run_attack_stays_within_threat_for_saturated_and_misclassified_images(name, norm):
    images = torch.cat([torch.zeros(1, *SHAPE), torch.ones(1, *SHAPE), make_random_images(2)])
    model = make_relu_network()
    assert_within_threat(run_quick_attack(name, norm, model, images).images, images, norm)

    if get_attack(name).access != "network":
        model = make_robust_linear_model()
    wrong_labels = (predict_labels(model, images) + 1) % 2
    result = run_quick_attack(name, norm, model, images, wrong_labels)
    assert_within_threat(result.images, images, norm)
    assert result.fooled.all()


@all_attacks
def test_run_attack_accepts_empty_batch(name, norm):
    result = run_quick_attack(name, norm, make_relu_network(), make_random_images(0))
    assert result.images.shape == (0, *SHAPE)
    assert result.fooled.shape == (0,)
    assert result.queries == 0


@all_attacks
def test_run_attack_returns_clean_images_with_zero_eps(name, norm):
    images = make_random_images(3)
    result = run_quick_attack(name, norm, make_relu_network(), images, eps=0)
    assert result.images.equal(images)
    assert not result.fooled.any()


@parametrize_attacks(lambda attack: "patch" in attack.norms)
def test_run_attack_returns_clean_images_with_eps_below_one_pixel(name, norm):
    images = make_random_images(2)
    result = run_quick_attack(name, norm, make_relu_network(), images, eps=0.01 if norm == "patch" else 0)
    assert result.images.equal(images)


@all_attacks
def test_run_attack_is_deterministic_and_preserves_global_rng(name, norm):
    def get_global_rng_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    model = make_relu_network()
    images = make_random_images(3)
    rng_state = get_global_rng_state()
    expected = run_quick_attack(name, norm, model, images, seed=5)
    assert get_global_rng_state() == rng_state
    for grad_mode in (torch.no_grad, torch.inference_mode):
        with grad_mode():
            assert run_quick_attack(name, norm, model, images.clone(), seed=5).images.equal(expected.images)


@pytest.mark.parametrize("name", ["pgd", "apgd", "stadv", "square", "sparse-rs", "flow-search"])
def test_run_attack_start_depends_on_seed(name):
    model = make_robust_linear_model()
    images = make_random_images(2)
    norm = get_attack(name).norms[0]
    no_steps = {"steps": 0} if "steps" in get_quick_settings(name) else {"queries": 1}
    first, second = (run_quick_attack(name, norm, model, images, seed=seed, **no_steps).images for seed in (1, 2))
    assert not first.equal(second)


@all_attacks
def test_run_attack_preserves_model_and_inputs(name, norm):
    model = make_relu_network()
    images = make_random_images(3).requires_grad_()
    if get_attack(name).access != "network":
        model = nn.Sequential(nn.BatchNorm2d(1), model, nn.Dropout(0.5)).eval()
    labels = predict_labels(model, images)
    expected = run_quick_attack(name, norm, model, images)
    model.train()
    model[1].eval()
    first_parameter, *other_parameters = model.parameters()
    first_parameter.grad = torch.ones_like(first_parameter)
    other_parameters[-1].requires_grad_(False)
    state_dict = deepcopy(model.state_dict())
    training_flags = [module.training for module in model.modules()]

    result = run_quick_attack(name, norm, model, images, labels)

    assert result.images.equal(expected.images), "the attack ran the model in training mode"
    assert [module.training for module in model.modules()] == training_flags
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    assert [parameter.requires_grad for parameter in model.parameters()] == [True] * len(other_parameters) + [False]
    assert first_parameter.grad.eq(1).all()
    assert all(parameter.grad is None for parameter in other_parameters)
    assert images.equal(make_random_images(3))
    assert images.grad is None


class ScaledGradientModel(nn.Module):
    """A model that multiplies by `factor` the gradient of each image whose top half is bright."""

    def __init__(self, model, factor):
        super().__init__()
        self.model = model
        self.factor = factor

    def forward(self, images):
        if images.requires_grad and torch.is_grad_enabled():
            is_bright = images.detach()[:, :, :3].mean((1, 2, 3), keepdim=True) > 0.5
            images = images.clone()
            images.register_hook(lambda gradient: torch.where(is_bright, gradient * self.factor, gradient))
        return self.model(images)


@gradient_attacks
@pytest.mark.parametrize("factor", [0.0, torch.nan, torch.inf])
def test_run_attack_counts_and_isolates_unusable_gradient(name, norm, factor):
    images = make_random_images(2) / 4
    images[0] += 0.75
    model = make_robust_linear_model()
    model.weights[:, :3] = 0  # so that no attack changes which image is bright
    faulty_model = ScaledGradientModel(model, factor)
    ball = build_ball(images, Threat(norm, EPS_BY_NORM[norm]))
    goal = Goal(predict_labels(model, images))
    assert run_unverified_attack(name, ball, faulty_model, goal).images.isfinite().all()

    result = run_quick_attack(name, norm, faulty_model, images)
    reference = run_quick_attack(name, norm, model, images)
    assert result.useless_gradients > 0
    assert get_attack(name).minimal or reference.useless_gradients == 0
    if name not in ("universal", "advgan"):  # these couple the images of a batch
        torch.testing.assert_close(result.images[1], reference.images[1])


@gradient_attacks
def test_run_attack_counts_unusable_gradients_if_model_detaches_input(name, norm):
    model = make_robust_linear_model()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    images = make_random_images(2)
    result = run_quick_attack(name, norm, model, images)
    assert_within_threat(result.images, images, norm)
    assert result.useless_gradients >= 2


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "apgd", "universal"])
def test_run_attack_tiny_gradient_produces_full_l2_step(name):
    images = torch.full((2, *SHAPE), 0.5)
    model = LinearBinaryModel(1e-10 * make_robust_linear_model().weights, 1e-8)
    options = {} if name == "fgsm" else {"steps": 10}
    result = run_quick_attack(name, "l2", model, images, **options)
    descent_direction = -model.weights / model.weights.double().norm()
    assert (((result.images - images) * descent_direction).sum((1, 2, 3)) > 0.98 * EPS_BY_NORM["l2"]).all()


@parametrize_attacks(lambda attack: attack.targeted)
def test_run_attack_targeted_ignores_other_wrong_classes(name, norm):
    model = make_relu_network()
    model[3].bias.data[:] = torch.tensor([-1000.0, 0, 0, -1000])  # neither the label nor the target is ever predicted
    result = run_quick_attack(
        name, norm, model, make_random_images(3), make_zero_labels(3), targets=torch.full((3,), 3)
    )
    assert not result.fooled.any()
    assert result.distances.isinf().all()


@black_box_attacks
def test_run_attack_black_box_hides_gradients_and_counts_queries(name, norm):
    model = make_robust_linear_model()
    images = make_random_images(3)
    labels = predict_labels(model, images)
    calls = []
    model.register_forward_hook(lambda _, inputs, logits: calls.append((len(logits), torch.is_grad_enabled())))
    result = run_quick_attack(name, norm, model, images, labels)
    assert not any(is_grad_enabled for _, is_grad_enabled in calls)
    verification_queries = len(images) * (2 if get_attack(name).minimal else 1)
    assert 0 < result.queries == sum(batch_size for batch_size, _ in calls) - verification_queries
    if "queries" in get_quick_settings(name) and not get_attack(name).minimal:
        assert result.queries <= QUICK_SETTINGS["queries"] * len(images)


def run_invalid_attack(model: TypeCheckingOnlyName, ball, goal, *, generator):  # noqa: F821
    """Return out-of-bounds images with margins that falsely claim success."""
    return Attempt(ball.centres + 5, -torch.ones(len(ball.centres)))


INVALID_ATTACK = Attack(f"{__name__}:run_invalid_attack", tuple(EPS_BY_NORM))


@pytest.mark.parametrize("norm", EPS_BY_NORM)
def test_run_attack_verifies_plugin_output(register_attack, norm):
    register_attack("invalid", f"{__name__}:INVALID_ATTACK")
    images = make_random_images(2)
    result = run_quick_attack("invalid", norm, make_robust_linear_model(), images)
    assert_within_threat(result.images, images, norm)
    assert not result.fooled.any()
    assert norm == "spatial" or (result.images > images).any()
