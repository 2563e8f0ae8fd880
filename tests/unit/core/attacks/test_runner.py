"""Input validation, access control and verification in the attack runner."""

import pytest
import torch

from hoplite_core.attacks.runner import QueryCountingModel, run_attack
from hoplite_core.errors import UsageError
from hoplite_core.threats import Threat
from tests.support.attacks import (
    SHAPE,
    make_random_images,
    make_relu_network,
    make_robust_linear_model,
    make_zero_labels,
    predict_labels,
)


def test_query_counting_model_label_access_returns_one_hot():
    model = make_relu_network()
    images = make_random_images(5)
    assert QueryCountingModel(model, "labels")(images).equal(torch.eye(4)[predict_labels(model, images)])


@pytest.mark.parametrize(
    ("name", "overrides", "pattern"),
    [
        ("pdg", {}, "'pdg'.*pgd"),
        ("stadv", {}, "'stadv'.*Linf.*spatial"),
        ("deepfool", {"targets": torch.tensor([1, 1])}, "'deepfool'.*targets"),
        ("pgd", {"queries": 5}, "'queries'.*steps"),
        ("pgd", {"steps": -1}, "steps.*-1"),
        ("substitute", {"queries": 1}, "2 queries.*got 1"),
        ("apgd", {"loss": "hinge"}, "'hinge'.*dlr"),
        ("pgd", {"images": torch.full((2, *SHAPE), 255.0)}, "255"),
        ("pgd", {"images": torch.full((2, *SHAPE), torch.nan)}, "(?i)nan"),
        ("pgd", {"images": torch.zeros(2, *SHAPE, dtype=torch.uint8)}, "images.*uint8"),
        ("pgd", {"images": torch.zeros(2, 6, 6)}, r"NCHW.*\(2, 6, 6\)"),
        ("pgd", {"labels": torch.tensor([0])}, r"labels.*\(2,\).*\(1,\)"),
        ("pgd", {"targets": torch.tensor([1.0, 1.0])}, "targets.*float32"),
    ],
)
def test_run_attack_rejects_invalid_argument(name, overrides, pattern):
    arguments = {"images": make_random_images(2), "labels": make_zero_labels(2), "threat": Threat("linf", 0.1)}
    with pytest.raises(UsageError, match=pattern):
        run_attack(name, make_robust_linear_model(), **arguments | overrides)


def test_run_attack_clamps_rounding_error_outside_unit_range():
    images = torch.full((1, *SHAPE), -3e-8)
    result = run_attack("pgd", make_robust_linear_model(), images, make_zero_labels(1), Threat("linf", 0))
    assert result.images.eq(0).all()


@pytest.mark.parametrize(
    ("name", "settings", "expected_call_count"), [("fgsm", {}, 2), ("deepfool", {"steps": 1, "bisections": 0}, 3)]
)
def test_run_attack_verifies_with_one_forward_pass(name, settings, expected_call_count):
    shape = (3, 5, 8)
    model = make_relu_network(shape)
    images = make_random_images(6, shape)
    labels = predict_labels(model, images)
    batches = []
    model.register_forward_hook(lambda _, inputs, __: batches.append(inputs[0].detach()))
    result = run_attack(name, model, images, labels, Threat("l2", 99), **settings)
    assert len(batches) == expected_call_count
    assert batches[-1].equal(result.images)
