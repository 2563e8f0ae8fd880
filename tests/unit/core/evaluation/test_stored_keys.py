"""Snapshots of the keys that the evaluator writes to `report.json` and to an audit's JSON output."""

import numpy as np

from hoplite_core.defences.registry import parse_defences
from hoplite_core.evaluation.corruptions import CORRUPTIONS, OUT_OF_DISTRIBUTION_GENERATORS
from hoplite_core.evaluation.evaluator import describe_adaptive_attacks, describe_evaluation_settings
from hoplite_core.evaluation.result import GREY_BOX, OBLIVIOUS, EvaluationResult
from hoplite_core.threats import Threat

THREAT = Threat("l2", 0.5)


def join_keys(document):
    return " ".join(document)


def test_evaluation_settings_have_expected_keys():
    settings = describe_evaluation_settings([THREAT])
    assert join_keys(settings) == (
        "schedules schedules_without_gradients fewest_per_round min_large_image_candidates widening usual_repeats "
        "negligible_fraction max_repeats patience"
    )
    schedule = settings["schedules"]["L2 0.5"]
    assert join_keys(schedule) == "opening closing added"
    assert schedule["opening"][0] == {
        "attack": "pgd",
        "share": "all",
        "settings": {"steps": 8, "softness": 1.0, "first_step": 1.0, "sharpening": 2, "sideways": 0.9},
        "pairs": False,
        "start": "clean",
        "polish": 0,
    }


def test_adaptive_attacks_have_expected_keys():
    settings = describe_adaptive_attacks(parse_defences("jpeg"))
    assert join_keys(settings) == "adaptive unaware_steps knows_method_steps"
    stage = settings["adaptive"]["soft-bpda"]["opening"][0]
    assert join_keys(stage) == "attack share settings pairs start polish own"
    assert join_keys(stage["settings"]) == "steps last_blur"
    assert join_keys(stage["own"]) == "function norms access targeted minimal revision"


def test_summary_has_expected_keys():
    labels = np.array([0, 1])
    mask = np.array([True, False])
    broken_by = {THREAT: np.array(["", "pgd"])}
    summary = EvaluationResult(
        labels,
        labels,
        broken_by,
        robust_by_attacker={OBLIVIOUS: mask, GREY_BOX: mask},
        with_rejection=EvaluationResult(labels, labels, broken_by),
        certified={THREAT: mask},
        groups=labels,
    ).summary()
    assert join_keys(summary) == (
        "images clean_accuracy clean_interval robust_accuracy robust_interval converged group_count attackers "
        "attacker_intervals certified_accuracy with_rejection worst_class classes warnings threats"
    )
    assert join_keys(summary["attackers"]) == "unaware knows_method knows_everything"
    assert join_keys(summary["classes"][0]) == "label images clean_accuracy robust_accuracy robust_interval"
    assert join_keys(summary["threats"][0]) == "threat robust_accuracy robust_interval certified_interval broken_by"
    assert "false_positive_rate" in summary["with_rejection"]


def test_corruption_metrics_have_expected_keys():
    assert join_keys(CORRUPTIONS) == "blur noise fog darkness"
    assert join_keys(OUT_OF_DISTRIBUTION_GENERATORS) == "static discs"
