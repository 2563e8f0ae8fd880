"""The certified defences: IBP and randomized smoothing."""

import math
from statistics import NormalDist

import pytest
import torch
from torch import nn

from hoplite_core.attacks.runner import run_attack
from hoplite_core.defences.base import DefenceSet
from hoplite_core.defences.ibp import Ibp
from hoplite_core.defences.smoothing import Smoothing
from hoplite_core.evaluation import evaluator
from hoplite_core.evaluation.evaluator import evaluate_robustness, evaluate_shard
from hoplite_core.images.types import ImageShape
from hoplite_core.threats import Threat
from hoplite_core.training.model_selection import set_up_training
from tests.support.defences import (
    DATA,
    IMAGES,
    LABELS,
    TEST,
    THREAT,
    WEAK_THREAT,
    get_defended_model,
    make_training_config,
    train_with_defences,
    wrap_network,
)
from tests.support.tiers import make_integration_param
from tests.support.training import CPU

SIGMA = 0.1


@pytest.mark.parametrize(
    "spec", ["ibp", make_integration_param("ibp:bounds=crown-ibp"), make_integration_param("ibp+bit-depth:bits=7")]
)
def test_ibp_certificates_hold_under_attack(spec):
    model = train_with_defences(spec, steps=100, threat=WEAK_THREAT).model
    linf_threats = [WEAK_THREAT, Threat("linf", 5 / 255), THREAT]
    threats = [*linf_threats, Threat("l2", 0.01)]
    result = evaluate_shard(model, IMAGES, LABELS, threats, seed=0, with_defence_metrics=True).result
    assert list(result.certified) == linf_threats
    assert result.certified_accuracy[str(WEAK_THREAT)] > 0.7
    assert result.certified_accuracy[str(THREAT)] == 0
    assert not any("certified" in warning for warning in result.warnings)


def test_evaluate_shard_discards_violated_certificate_and_warns(monkeypatch):
    monkeypatch.setattr(Ibp, "certify", lambda _, model, images, *__: torch.ones(len(images), dtype=torch.bool))
    model = get_defended_model("ibp")
    result = evaluate_shard(model, IMAGES, LABELS, [THREAT], seed=0, with_defence_metrics=True).result
    assert result.certified_accuracy == {str(THREAT): 0}
    assert "certified by ibp" in result.warnings[-1]


def test_evaluate_merges_certificates_across_cached_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_SHARD_IMAGES", 20)
    model = get_defended_model("ibp")
    linf_threat = Threat("linf", 4 / 255)
    threats = [Threat("l2", 0.01), linf_threat]
    with torch.no_grad():
        expected = Ibp().certify(model, IMAGES, LABELS, linf_threat, generator=None)
    assert 0 < expected.sum() < len(expected)

    result = evaluate_robustness(
        model, TEST.images, TEST.labels, threats, device=CPU, cache_dir=tmp_path, with_defence_metrics=True
    )

    assert result.certified[linf_threat].tolist() == expected.tolist()
    assert result.summary()["certified_accuracy"] == {"Linf 4/255": pytest.approx(expected.float().mean())}


@pytest.mark.parametrize(
    ("champion_defences", "defences", "expected"),
    [("none", "ibp", False), ("ibp", "auto", False), ("ibp", "ibp+bit-depth", True)],
)
def test_ibp_warm_starts_only_from_and_to_ibp(champion_defences, defences, expected):
    _, setup = set_up_training(make_training_config(defences), DATA, CPU, get_defended_model(champion_defences))
    assert setup.warm_start == expected


def make_smoothed_halfspace(distance):
    """Return a smoothed linear model, and images at L2 `distance` from its boundary, which smoothing does not move."""
    linear = nn.Linear(16, 2).requires_grad_(False)
    linear.weight.copy_(torch.tensor([[250.0], [0]]))
    linear.bias.copy_(torch.tensor([-1000 * (2 - distance), 0]))
    network = nn.Sequential(nn.Flatten(), linear)
    model = wrap_network(network, f"smoothing:sigma={SIGMA}", ImageShape(1, 4, 4), class_count=2)
    return model, torch.full((30, 1, 4, 4), 0.5), torch.zeros(30, dtype=torch.long)


@pytest.mark.parametrize(
    ("threat", "expected_fraction"),
    [
        (Threat("l2", 0.11), 1),
        (Threat("l2", 0.151), 0),
        (Threat("linf", 0.11 / 4), 1),
        (Threat("linf", 0.151 / 4), 0),
        (Threat("l1", 0.11), 1),
        (Threat("l2", 0.5), 0),
    ],
)
def test_smoothing_certify_is_sound_and_nearly_tight_on_halfspace(threat, expected_fraction):
    # The true radius is 0.15: there the label has probability 0.75, which is what a majority of 32 draws needs.
    model, images, labels = make_smoothed_halfspace(0.15 + SIGMA * NormalDist().inv_cdf(0.75))
    is_certified = Smoothing(sigma=SIGMA).certify(model, images, labels, threat, torch.Generator().manual_seed(0))
    assert is_certified.float().mean() == expected_fraction


def test_smoothing_outputs_log_of_mean_probability():
    model, images, _ = make_smoothed_halfspace(0.05)
    model.set_defences(DefenceSet(Smoothing(sigma=SIGMA, draws=256)), seed=0)
    expected = NormalDist().cdf(0.05 / SIGMA)
    assert model(images).exp()[0].tolist() == pytest.approx([expected, 1 - expected], abs=3 * math.sqrt(0.25 / 256))


@pytest.mark.parametrize(("eps", "expected"), [(0.1, False), (0.2, True)])
def test_pgd_breaks_smoothing_only_beyond_boundary(eps, expected):
    model, images, labels = make_smoothed_halfspace(0.15)
    assert run_attack("pgd", model, images[:2], labels[:2], Threat("l2", eps)).fooled.all() == expected
