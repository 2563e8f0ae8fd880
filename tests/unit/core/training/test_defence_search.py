from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.evaluation.evaluator import estimate_robust_mask
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import ArchitectureStyle
from hoplite_core.threats import Threat
from hoplite_core.training.defence_search import (
    TrialConfig,
    TrialOutput,
    TrialRequest,
    has_search_budget,
    list_initial_trials,
    list_warm_start_trials,
    run_trial,
    search_defences,
)
from hoplite_core.training.heuristics import DatasetStatistics
from tests.support.defences import DATA, THREAT, VALIDATION, WEAK_THREAT, make_training_config, wrap_network
from tests.support.training import CPU, make_part

BASELINE = "adversarial-training"
CONFIG = replace(make_training_config("auto", steps=None), budget_s=1000)
STYLE = ArchitectureStyle("resnet", "plain")
TRIALS = [TrialConfig(defences, STYLE) for defences in (BASELINE, "jpeg", "crop")]
PATCH_THREATS = (Threat("patch", 0.05),)
PHOTO_STATISTICS = DatasetStatistics(
    has_uniform_background=False,
    is_binary=False,
    brightness_spread=0,
    contrast_spread=0,
    tint_spread=0,
    is_mirror_symmetric=False,
)
DRAWING_STATISTICS = replace(PHOTO_STATISTICS, has_uniform_background=True, is_binary=True)


def run_stubbed_search(*robust_counts_by_rung, trials=TRIALS, validation=VALIDATION, config=CONFIG):
    """Return the search's result and each rung's requests.

    In each rung, a trial is robust on as many leading images as its count says, or fails if the count is None.
    """
    remaining_counts = iter(robust_counts_by_rung)
    requests_by_rung = []

    def build_output(request, robust_count):
        return TrialOutput(
            weights=str(request.config.defences).encode(),
            robust_mask=np.arange(len(request.validation_indices)) < robust_count,
            elapsed_s=request.config.budget_s,
        )

    def run_rung(requests):
        requests_by_rung.append(requests)
        pairs = zip(requests, next(remaining_counts), strict=True)
        return [None if count is None else build_output(request, count) for request, count in pairs]

    return search_defences(config, trials, validation, None, run_rung), requests_by_rung


def test_search_defences_selects_alternative_with_significant_gain_on_disjoint_images():
    result, (first_requests, final_requests) = run_stubbed_search([10, 5, 11], [30, 34])

    assert [request.config.budget_s for request in final_requests] == [35, 35]
    assert [request.initial_weights for request in final_requests] == [BASELINE.encode(), b"crop"]
    assert [*first_requests[0].validation_indices, *final_requests[0].validation_indices] == list(range(64))
    assert result.defences == "crop"
    assert result.elapsed_s == 115
    assert result.rungs[1][1].p_value == 1 / 16
    assert "+9.3 points on 43 validation images" in result.reason


def test_build_training_config_applies_selection_and_charges_search_time():
    result, _ = run_stubbed_search([10, 5, 11], [30, 34])
    config = result.build_training_config(CONFIG)
    assert config.budget_s == 885
    assert str(config.defences) == "crop"
    assert config.architecture_style == STYLE
    assert config.select_detectors


def test_build_training_config_charges_search_steps():
    config = replace(CONFIG, steps=1000)
    result, _ = run_stubbed_search([10, 5, 11], [30, 34], config=config)
    assert result.build_training_config(config).steps == 885


def test_search_defences_retains_baseline_if_gain_is_not_significant():
    result, _ = run_stubbed_search([10, 5, 20], [30, 33])
    assert result.defences == BASELINE


def test_search_defences_retains_baseline_if_gain_comes_from_one_group():
    validation = replace(VALIDATION, groups=np.arange(64) // 32)
    result, _ = run_stubbed_search([10, 5, 11], [20, 40], validation=validation)
    assert result.defences == BASELINE


@pytest.mark.parametrize(
    ("robust_counts", "expected_defences", "expected_selected_by_search"),
    [
        ([10, 5, 9], BASELINE, True),
        ([10, None, None], BASELINE, True),
        ([None, 10, 9], "jpeg", True),
        ([None, None, None], BASELINE, False),
    ],
)
def test_search_defences_skips_final_rung_without_viable_alternative(
    robust_counts, expected_defences, expected_selected_by_search
):
    result, requests_by_rung = run_stubbed_search(robust_counts)
    assert result.defences == expected_defences
    assert result.selected_by_search == expected_selected_by_search
    assert len(requests_by_rung) == 1
    assert result.elapsed_s == 45


def test_search_defences_runs_only_final_rung_for_two_trials():
    result, _ = run_stubbed_search([30, 31], trials=TRIALS[:2])
    assert result.elapsed_s == 70


@pytest.mark.parametrize(
    ("run_index", "expected"), [(0, BASELINE), (1, f"{BASELINE}:recipe=consistency"), (2, BASELINE)]
)
def test_list_warm_start_trials_rotates_one_alternative(run_index, expected):
    previous_best = TrialConfig(f"{BASELINE}+bit-depth:bits=1", STYLE)
    trials = list_warm_start_trials(previous_best, DRAWING_STATISTICS, [THREAT], run_index)
    assert trials == [previous_best, TrialConfig(expected, STYLE)]


def test_list_initial_trials_includes_inpainting_for_l0_threat():
    assert list(map(str, list_initial_trials(PHOTO_STATISTICS, [Threat("l0", 5)]))) == [
        f"{BASELINE} (resnet)",
        f"{BASELINE} (resnet, contrast)",
        f"{BASELINE} (cnn)",
        f"{BASELINE}:recipe=consistency (resnet)",
        f"{BASELINE}+inpainting (resnet)",
    ]


def test_list_initial_trials_includes_bit_depth_for_binary_images():
    assert str(list_initial_trials(DRAWING_STATISTICS, [THREAT])[-1]) == f"{BASELINE}+bit-depth:bits=1 (cnn, two-tone)"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"budget_s": 299}, False),
        ({"steps": 9999}, False),
        ({"threats": PATCH_THREATS}, False),
        ({"threats": PATCH_THREATS, "budget_s": 1200}, True),
    ],
)
def test_has_search_budget_requires_minimum_budget(overrides, expected):
    assert has_search_budget(replace(CONFIG, **overrides)) == expected


def test_run_trial_trains_and_attacks_requested_indices():
    config = make_training_config("auto", threat=WEAK_THREAT)
    request = TrialRequest(config, initial_weights=None, validation_indices=np.arange(40))
    output = run_trial(request, DATA, VALIDATION, CPU)
    assert len(output.robust_mask) == 40
    assert output.robust_mask.mean() > 0.8


@pytest.mark.parametrize(("eps", "expected"), [(1.1 * 0.02 * 10**0.5, False), (0.05, True)])
def test_estimate_robust_mask_runs_adaptive_attacks_of_trial(eps, expected):
    # The prediction changes only if all ten pixels that are 0.02 below the binarization threshold cross it.
    linear = nn.Linear(64, 2)
    linear.weight.data = torch.stack([torch.zeros(64), torch.ones(64)])
    linear.bias.data = torch.tensor([9.5, 0])
    model = wrap_network(nn.Sequential(nn.Flatten(), linear), "bit-depth:bits=1", ImageShape(1, 8, 8), 2)
    images = np.full((1, 1, 8, 8), 51)
    images.reshape(-1)[:60:6] = 123
    assert estimate_robust_mask(model, make_part(images, [0]), [Threat("l2", eps)], seed=0).item() == expected
