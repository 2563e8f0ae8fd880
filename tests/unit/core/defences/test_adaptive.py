"""The adaptive attacks that defences declare, and the three attackers of the evaluator."""

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.attacks.arsenal import AttackSchedule
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.generation import generate_examples
from hoplite_core.defences.base import extract_features
from hoplite_core.defences.registry import parse_defences
from hoplite_core.evaluation import evaluator, limited_knowledge, search, shard_cache
from hoplite_core.evaluation.evaluator import evaluate_robustness, evaluate_shard
from hoplite_core.images.types import ImageShape
from hoplite_core.models import execution
from hoplite_core.threats import Threat
from hoplite_core.training.validation import estimate_inverse_temperature, validate_model
from tests.support import audit as audit_support
from tests.support.defences import (
    DEFENCE_SPECS,
    IMAGES,
    LABELS,
    TEST,
    THREAT,
    copy_defended_model,
    get_defended_model,
    get_evaluation,
    wrap_network,
)
from tests.support.tiers import make_integration_param
from tests.support.training import CPU

SMALL_THREAT = Threat("linf", 8 / 255)
ROUNDING_DISTANCE = 0.02 * 10**0.5  # the L2 distance that flips all ten pixels of `make_binarization_case`
SUFFICIENT_THREAT = Threat("l2", 1.1 * ROUNDING_DISTANCE)
INSUFFICIENT_THREAT = Threat("l2", 0.99 * ROUNDING_DISTANCE)
ROBUST_ONLY_IF_OBLIVIOUS = {"unaware": 1, "knows_method": 0, "knows_everything": 0}


class ReverseGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, images: images.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def make_binarization_case(defences, bias):
    """Return a model whose wrong logit is the sum of its input, and an image with ten pixels at 0.48."""
    linear = nn.Linear(64, 2)
    linear.weight.data = torch.stack([torch.zeros(64), torch.ones(64)])
    linear.bias.data = torch.tensor([bias, 0])
    model = wrap_network(nn.Sequential(nn.Flatten(), linear), defences, ImageShape(1, 8, 8), class_count=2)
    images = torch.full((1, 1, 8, 8), 0.2)
    images.view(-1)[:60:6] = 0.48
    return model, images, torch.zeros(1, dtype=torch.long)


@pytest.mark.parametrize("defence", [spec for spec in DEFENCE_SPECS if spec != "adversarial-training"])
def test_evaluate_shard_breaks_each_defence_without_adversarial_training(defence):
    result, adv_images = get_evaluation(defence)
    adv_images = torch.tensor(adv_images)
    assert result.clean_accuracy > 0.9
    assert result.robust_accuracy == 0
    assert build_ball(IMAGES, THREAT).contains(adv_images).all()
    assert (get_defended_model(defence)(adv_images).argmax(1) != LABELS).all()


def test_distillation_stops_only_oblivious_attacker():
    result = get_evaluation("distillation").result
    assert result.accuracy_by_attacker == ROBUST_ONLY_IF_OBLIVIOUS
    assert get_evaluation("none").result.accuracy_by_attacker["unaware"] == 0
    assert {name.partition(":")[0] for name in result.broken_by[THREAT]} == {"unscaled-logits"}


@pytest.mark.parametrize(
    ("defence", "has_secret"), [make_integration_param("jpeg:quality=25", False), ("crop:side=0.6:crops=2", True)]
)
def test_robust_masks_shrink_with_attacker_knowledge(defence, has_secret):
    result = get_evaluation(defence, SMALL_THREAT).result
    oblivious = result.robust_by_attacker["unaware"]
    grey_box = result.robust_by_attacker["knows_method"]
    white_box = result.robust()
    assert (oblivious >= grey_box).all()
    assert (grey_box >= white_box).all()
    assert oblivious.sum() > grey_box.sum()
    assert (grey_box.sum() > white_box.sum()) == has_secret


def test_soft_bpda_succeeds_where_bpda_fails(monkeypatch):
    model, images, labels = make_binarization_case("bit-depth:bits=1", bias=9.5)
    result = evaluate_shard(model, images, labels, [SUFFICIENT_THREAT, INSUFFICIENT_THREAT], seed=0).result
    assert result.broken_by[SUFFICIENT_THREAT].tolist() == ["soft-bpda:staircase"]
    assert result.broken_by[INSUFFICIENT_THREAT].tolist() == [""]

    monkeypatch.setattr(evaluator, "add_adaptive_surrogates", lambda surrogates, _: surrogates)
    assert evaluate_shard(model, images, labels, [SUFFICIENT_THREAT], seed=0).result.robust_accuracy == 1


def test_grey_box_attacker_uses_soft_bpda_behind_crops():
    model, images, labels = make_binarization_case("bit-depth:bits=1+crop:side=0.99:crops=2", bias=7.5)
    result = evaluate_shard(model, images, labels, [SUFFICIENT_THREAT], seed=0, with_defence_metrics=True).result
    assert result.accuracy_by_attacker == ROBUST_ONLY_IF_OBLIVIOUS


@pytest.mark.parametrize(
    ("defence", "threat"),
    [
        ("lipschitz", SMALL_THREAT),
        ("distillation", SMALL_THREAT),
        make_integration_param("bit-depth:bits=7", Threat("l0", 4)),
    ],
)
def test_evaluate_estimates_misleading_gradients_with_any_defence(defence, threat):
    shape = ImageShape(3, audit_support.HEIGHT, audit_support.WIDTH)
    model = wrap_network(audit_support.WrappedModel(ReverseGradient.apply), defence, shape, class_count=3)
    result = evaluate_robustness(model, audit_support.make_color_images(), audit_support.LABELS, [threat], device=CPU)
    assert sum("estimated" in warning for warning in result.warnings) == 1


@pytest.mark.parametrize(
    ("defence", "expected"),
    [
        ("none", []),
        ("lipschitz", [("apgd", "dlr")]),
        ("prototype-conformity", [("apgd", "dlr")]),
        ("input-gradient", [("apgd", "dlr"), ("square", None)]),
    ],
)
def test_evaluate_shard_runs_declared_stages(defence, expected, monkeypatch):
    stages = []
    monkeypatch.setattr(evaluator, "get_schedule", lambda *_, **__: AttackSchedule([]))
    monkeypatch.setattr(
        search.AdversarialSearch, "_attack_candidates", lambda _, stage, model, __: stages.append(stage)
    )
    evaluate_shard(get_defended_model(defence), IMAGES, LABELS, [THREAT], seed=0)
    assert [(stage.attack, stage.settings.get("loss")) for stage in stages] == expected


def test_adaptive_attacks_leave_default_search_unchanged():
    model = copy_defended_model("none")
    default = evaluate_shard(model, IMAGES, LABELS, [SMALL_THREAT], seed=0).result.broken_by[SMALL_THREAT]
    model.set_defences(parse_defences("input-gradient"), seed=0)
    adaptive = evaluate_shard(model, IMAGES, LABELS, [SMALL_THREAT], seed=0).result.broken_by[SMALL_THREAT]
    success = default != ""
    assert 0 < success.sum() < len(success)
    assert adaptive[success].tolist() == default[success].tolist()


def test_evaluate_shard_searches_distillation_once(monkeypatch):
    schedules = []
    monkeypatch.setattr(search.AdversarialSearch, "run", lambda _, schedule: schedules.append(schedule))
    evaluate_shard(get_defended_model("distillation"), IMAGES, LABELS, [THREAT], seed=0)
    assert len(schedules) == 1


@pytest.mark.parametrize("defence", ["none", "lipschitz"])
def test_oblivious_attacker_skips_non_robust_images_without_defence_metrics(defence, monkeypatch):
    attacked_labels = []
    original_attack = limited_knowledge._run_cross_entropy_pgd

    def record_attack(model, ball, goal, **settings):
        attacked_labels.extend(goal.labels)
        return original_attack(model, ball, goal, **settings)

    monkeypatch.setattr(limited_knowledge, "_run_cross_entropy_pgd", record_attack)
    result = evaluate_shard(get_defended_model(defence), IMAGES, LABELS, [SMALL_THREAT], seed=0).result
    assert 0 < result.robust_accuracy < result.clean_accuracy
    assert len(attacked_labels) == (0 if defence == "none" else result.robust().sum())
    assert result.robust_by_attacker == {}


@pytest.mark.parametrize(
    "run_model",
    [
        lambda model: evaluate_robustness(model, TEST.images, TEST.labels, [THREAT], attacks=["fgsm"], device=CPU),
        lambda model: evaluate_shard(model, IMAGES, LABELS, [THREAT], seed=0, attacks=["fgsm"]),
        lambda model: validate_model(model, TEST, [THREAT]),
        lambda model: generate_examples(model, TEST, [THREAT], ["fgsm"], seed=0, device=CPU),
        lambda model: estimate_inverse_temperature(model, TEST),
        lambda model: extract_features(model, TEST.images),
    ],
    ids=["evaluate", "evaluate_shard", "validate", "generate", "calibrate", "extract_features"],
)
def test_network_batch_size_accounts_for_crops(run_model, monkeypatch):
    model = copy_defended_model("crop:crops=2")
    batch_sizes = []
    monkeypatch.setattr(execution, "_AMORTIZING_BATCH_SIZE", 1)
    monkeypatch.setitem(execution._VALUES_PER_BATCH, "cpu", 16 * IMAGES[0].numel())
    model.network[0].register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    run_model(model)
    assert max(batch_sizes) == 16


def test_evaluate_shard_counts_oblivious_successes_and_warns(monkeypatch):
    monkeypatch.setattr(search.AdversarialSearch, "run", lambda *_: None)
    model = get_defended_model("lipschitz")
    result, adv_images = evaluate_shard(model, IMAGES, LABELS, [THREAT], seed=0, with_defence_metrics=True)
    assert result.accuracy_by_attacker == {"unaware": 0, "knows_method": 0, "knows_everything": 0}
    assert set(result.broken_by[THREAT]) == {"unaware"}
    assert (model(torch.tensor(adv_images)).argmax(1) != LABELS).all()
    assert "limited-knowledge attack" in result.warnings[0]


@pytest.mark.parametrize("threat", [Threat("l1", 30), Threat("l0", 100), Threat("patch", 0.7)])
def test_evaluate_shard_breaks_chained_preprocessors_under_other_norms(threat):
    model = get_defended_model("jpeg+bit-depth+crop:crops=2")
    result = evaluate_shard(model, IMAGES[:4], LABELS[:4], [threat], seed=0).result
    assert result.clean_accuracy == 1
    assert result.robust_accuracy == 0


def test_evaluate_merges_attacker_results_across_cached_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_SHARD_IMAGES", 20)
    model = get_defended_model("distillation")
    result = evaluate_robustness(
        model, TEST.images, TEST.labels, [THREAT], device=CPU, cache_dir=tmp_path, with_defence_metrics=True
    )
    assert np.array_equal(result.robust_by_attacker["unaware"], np.ones(40))
    assert result.summary()["attackers"] == ROBUST_ONLY_IF_OBLIVIOUS


def test_shard_cache_key_includes_metrics_defences_and_layout(tmp_path, monkeypatch):
    model = copy_defended_model("none")

    def evaluate_and_count_entries(**options):
        evaluate_robustness(
            model, TEST.images[:2], TEST.labels[:2], [THREAT], device=CPU, cache_dir=tmp_path, **options
        )
        return len(list(tmp_path.iterdir()))

    assert evaluate_and_count_entries() == 1
    assert evaluate_and_count_entries() == 1
    assert evaluate_and_count_entries(with_defence_metrics=True) == 2
    model.set_defences(parse_defences("lipschitz"), seed=0)
    assert evaluate_and_count_entries() == 3
    monkeypatch.setattr(shard_cache._StoredResult, "_fields", shard_cache._StoredResult._fields[::-1])
    assert evaluate_and_count_entries() == 4
