"""The detectors, their thresholds, and robust accuracy with rejection."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.nn import functional

from hoplite_core.attacks.arsenal import AttackSchedule
from hoplite_core.attacks.runner import run_attack
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.delivery.inference.mmd import compute_mmd_p_value
from hoplite_core.errors import HopliteError
from hoplite_core.evaluation import defence_metrics, evaluator
from hoplite_core.evaluation.evaluator import evaluate_robustness, evaluate_shard
from hoplite_core.evaluation.limited_knowledge import LimitedKnowledgeAttackers
from hoplite_core.evaluation.result import FLAGGED
from hoplite_core.threats import Threat
from hoplite_core.training.detectors import compute_joint_thresholds
from hoplite_core.training.model_selection import set_up_training
from hoplite_core.training.trainer import train_classifier
from tests.support.defences import (
    CLASS_COUNT,
    DATA,
    IMAGES,
    LABELS,
    TEST,
    THREAT,
    VALIDATION,
    copy_defended_model,
    get_defended_model,
    get_evaluation,
    make_training_config,
    train_with_defences,
)
from tests.support.training import CPU

TWO_DETECTORS = "statistical+auxiliary-network"
TRAPDOOR = "trapdoor:strength=0.5"
TRAINING_IMAGES = torch.tensor(DATA.images) / 255


def compute_flag_rate(model, images):
    _, suspicion = model.forward_with_suspicion(images)
    return (suspicion > 0).float().mean()


@pytest.mark.parametrize(("is_correlated", "rate_per_detector"), [(False, 0.01), (True, 0.02)])
def test_compute_joint_thresholds_meets_false_positive_rate(is_correlated, rate_per_detector):
    generator = torch.Generator().manual_seed(0)
    rates = []
    for _ in range(200):
        scores = torch.randn(2, 1500, generator=generator)
        scores[1] = 100 * scores[0 if is_correlated else 1].exp()
        thresholds, _ = compute_joint_thresholds(scores[:, :499], 0.02)
        flags = scores[:, 499:] > thresholds[:, None]
        rates.append(torch.cat([flags, flags.any(0, keepdim=True)]).float().mean(1))
    expected = [rate_per_detector, rate_per_detector, 0.02]
    assert torch.stack(rates).mean(0).tolist() == pytest.approx(expected, abs=0.002)


def test_detectors_calibrate_on_validation_images_and_preserve_logits():
    images = torch.tensor(VALIDATION.images) / 255
    logits, suspicion = get_defended_model(TWO_DETECTORS).forward_with_suspicion(images)
    assert int((suspicion > -1e-4).sum()) in (2, 3)  # 3 of 65 is the most within 5%, and two detectors may tie
    assert torch.equal(logits, get_defended_model("none")(images))


def test_train_classifier_rejects_small_validation_set_before_training():
    config = replace(make_training_config(TWO_DETECTORS), false_positive_rate=0.01)
    with pytest.raises(HopliteError, match=r"199 .*64"):
        train_classifier(config, DATA, VALIDATION, CPU, on_progress=pytest.fail)


def test_warm_start_refits_detectors_from_scratch():
    champion = get_defended_model(TWO_DETECTORS)
    from_defended = train_with_defences(TWO_DETECTORS, steps=2, champion=champion)
    from_undefended = train_with_defences(TWO_DETECTORS, steps=2, champion=get_defended_model("none"))
    assert from_defended.weights == from_undefended.weights
    assert from_defended.weights != serialize_classifier(champion)


@pytest.mark.parametrize("defences", ["statistical", "auxiliary-network", TWO_DETECTORS])
def test_detectors_stop_only_oblivious_attacker(defences):
    result = get_evaluation(defences).result
    assert result.with_rejection.accuracy_by_attacker["unaware"] > result.accuracy_by_attacker["unaware"] + 0.2
    assert result.with_rejection.robust_accuracy == 0


def test_rejection_reuses_examples_of_every_threat(monkeypatch):
    class DisabledSearch(defence_metrics.AdversarialSearch):
        def run(self, *_):
            pass

    monkeypatch.setattr(defence_metrics, "AdversarialSearch", DisabledSearch)
    monkeypatch.setattr(LimitedKnowledgeAttackers, "run_attacks", lambda *_: ())
    model = copy_defended_model("statistical")
    model.detectors[0].threshold.fill_(1e6)
    threats = [Threat("l0", 150), THREAT]

    result = evaluate_shard(model, IMAGES[:8], LABELS[:8], threats, seed=0, with_defence_metrics=True).result

    assert [attacks.tolist() for attacks in result.with_rejection.broken_by.values()] == [["unflagged"] * 8] * 2


@pytest.mark.parametrize(("threshold", "flags_all"), [(1e6, False), (-1e6, True)])
def test_rejection_with_extreme_threshold(threshold, flags_all):
    model = copy_defended_model("statistical")
    model.detectors[0].threshold.fill_(threshold)
    result = evaluate_shard(model, IMAGES, LABELS, [Threat("linf", 8 / 255)], seed=0, with_defence_metrics=True).result
    assert 0 < result.robust_accuracy < 1
    assert result.with_rejection.false_positive_rate == float(flags_all)
    assert np.array_equal(result.with_rejection.robust(), result.robust() & (not flags_all))


@pytest.mark.parametrize("threat", [Threat("l2", 2), Threat("l1", 40), Threat("l0", 150), Threat("patch", 0.7)])
def test_evaluate_shard_evades_detectors_behind_preprocessor_under_other_norms(threat):
    model = get_defended_model(f"bit-depth+{TWO_DETECTORS}")
    result = evaluate_shard(model, IMAGES[:3], LABELS[:3], [threat], seed=0, with_defence_metrics=True).result
    assert result.with_rejection.clean_accuracy == 1
    assert result.with_rejection.robust_accuracy == 0


def test_evaluate_merges_rejection_results_across_cached_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_SHARD_IMAGES", 20)
    model = get_defended_model("auxiliary-network")
    result = evaluate_robustness(
        model, TEST.images, TEST.labels, [THREAT], device=CPU, cache_dir=tmp_path, with_defence_metrics=True
    )
    is_flagged = (model.forward_with_suspicion(IMAGES)[1] > 0).numpy()
    assert np.array_equal(result.with_rejection.predictions, np.where(is_flagged, FLAGGED, result.predictions))
    summary = result.summary()["with_rejection"]
    assert summary["false_positive_rate"] == is_flagged.mean()
    assert list(summary["attackers"]) == ["unaware", "knows_everything"]


def test_statistical_score_matches_scipy_mahalanobis_distance():
    model = get_defended_model("statistical")
    training_features, test_features = (
        functional.normalize(model.features(images)).detach().double().numpy() for images in (TRAINING_IMAGES, IMAGES)
    )
    means = np.stack([training_features[DATA.labels == label].mean(0) for label in range(CLASS_COUNT)])
    covariance = np.cov((training_features - means[DATA.labels]).T, bias=True)
    covariance += 0.1 * covariance.diagonal().mean() * np.eye(len(covariance))
    expected = cdist(test_features, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(1)
    np.testing.assert_allclose(model.compute_detector_scores(IMAGES)[:, 0].detach(), expected, rtol=1e-3)


def test_statistical_calibrate_counts_each_group_once():
    model = copy_defended_model("statistical")
    (detector,) = model.detectors
    detector.calibrate(model, replace(VALIDATION, groups=np.arange(64) // 8))
    assert detector.reference_count == 8


def test_statistical_embedding_separates_adversarial_batch():
    model = get_defended_model("statistical")
    (detector,) = model.detectors

    def compute_p_value(images):
        return compute_mmd_p_value(detector.embed_features(model.features(images)).detach().numpy(), 64)

    assert detector.reference_count == 64
    assert compute_p_value(IMAGES) > 0.05
    assert compute_p_value(run_attack("fgsm", model, IMAGES, LABELS, THREAT).images) < 0.01


def test_mutation_meets_fidelity_and_flags_boundary_examples():
    model = get_defended_model("mutation")
    (detector,) = model.detectors
    inputs = model.build_detector_input(TRAINING_IMAGES)
    mutant_predictions = (inputs.logits[:, None] + detector._compute_logit_noise(inputs.features)).argmax(2)
    fidelity = (mutant_predictions == inputs.logits.argmax(1)[:, None]).float().mean()
    assert 0.95 <= fidelity < 0.985
    assert compute_flag_rate(model, run_attack("deepfool", model, IMAGES, LABELS, Threat("l2", 10)).images) > 0.9


def test_trapdoor_pattern_causes_target_label_and_is_flagged():
    model = get_defended_model(TRAPDOOR)
    targets = (LABELS + 1) % CLASS_COUNT
    logits, suspicion = model.forward_with_suspicion(model.detectors[0].apply_patterns(IMAGES, targets))
    assert torch.equal(logits.argmax(1), targets)
    assert (suspicion > 0).all()
    assert compute_flag_rate(model, IMAGES) < 0.2


def test_secret_changes_only_trapdoor_patterns():
    config = make_training_config("trapdoor+crop")
    first, _ = set_up_training(replace(config, secret=1), DATA, CPU, None)
    second, _ = set_up_training(replace(config, secret=2), DATA, CPU, None)
    assert torch.equal(first.components["crop"].row_matrices, second.components["crop"].row_matrices)
    assert not torch.equal(first.components["trapdoor"].pattern_colors, second.components["trapdoor"].pattern_colors)


def test_trapdoor_attack_runs_after_exclude_detectors(monkeypatch):
    monkeypatch.setattr(evaluator, "get_schedule", lambda *_, **__: AttackSchedule([]))
    model = copy_defended_model(TRAPDOOR)
    model.set_defences(model.defences.exclude_detectors(), seed=0)  # as the gate does
    threat = Threat("linf", 0.4)
    result = evaluate_shard(model, IMAGES, LABELS, [threat], seed=0).result
    assert set(result.broken_by[threat]) == {"patterns:targeted-pgd"}


def test_trapdoor_score_depends_only_on_sampled_neurons():
    model = train_with_defences("trapdoor:neurons=0.05", steps=2).model
    inputs = model.build_detector_input(IMAGES)
    (gradient,) = torch.autograd.grad(model.detectors[0].measure(inputs).sum(), inputs.features)
    assert gradient.any(0).sum() == np.ceil(0.05 * gradient.shape[1])
