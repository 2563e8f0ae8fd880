"""Convergence and progress reporting of the search."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hoplite_core.attacks.arsenal import AttackSchedule, CustomAttackStage
from hoplite_core.attacks.attempt import Attempt
from hoplite_core.evaluation import evaluator, gradient_masking, search
from hoplite_core.evaluation.schedules import get_schedule, merge_smoothing_variants
from hoplite_core.threats import Threat
from tests.support.attacks import CustomForward, compute_boundary_distances, make_linear_problem
from tests.support.audit import build_channel_mean_model, make_color_images
from tests.support.progress import collect_progress

CPU = torch.device("cpu")
THREAT = Threat("linf", 8 / 255)
IMAGE_COUNT = 200


@pytest.fixture
def scripted_evaluator(monkeypatch):
    """A function that evaluates with one repeated stage, which succeeds on `success_counts[n]` images in repeat n."""

    def evaluate_with_counts(success_counts, fraction=1.0, **options):
        remaining_counts = iter(success_counts)
        batch_sizes = []

        def attack_next_images(model, ball, goal, generator):
            batch_sizes.append(len(ball.centres))
            adv_images = ball.centres.clone()
            adv_images[: next(remaining_counts, 0), 0] -= THREAT.eps
            return Attempt(adv_images, goal.margin(model(adv_images)).detach())

        attack = SimpleNamespace(access="gradients", load=lambda: attack_next_images, to_dict=dict)
        schedule = AttackSchedule([], repeated_stages=[CustomAttackStage("scripted", fraction, custom_attack=attack)])
        monkeypatch.setattr(evaluator, "get_schedule", lambda *_, **__: schedule)
        labels = np.zeros(IMAGE_COUNT, np.int64)
        images = make_color_images([3] * IMAGE_COUNT, labels)
        result = evaluator.evaluate_robustness(
            build_channel_mean_model(), images, labels, [THREAT], device=CPU, **options
        )
        return result, batch_sizes

    return evaluate_with_counts


def test_evaluate_robustness_reports_nonconvergence_also_from_cache(scripted_evaluator, tmp_path):
    result, _ = scripted_evaluator([5] * 40, cache_dir=tmp_path)
    assert result.converged is False
    assert str(THREAT) in result.warnings[0]

    cached_result, batch_sizes = scripted_evaluator([], cache_dir=tmp_path)
    assert batch_sizes == []
    assert cached_result.converged is False
    assert cached_result.summary()["converged"] is False


def test_evaluate_robustness_continues_while_success_rate_is_high(scripted_evaluator):
    result, _ = scripted_evaluator([5] * 11)
    assert result.robust().sum() == IMAGE_COUNT - 55
    assert result.converged
    assert result.warnings == ()


@pytest.mark.parametrize("success_counts", [[9, 4, 1, 1, 0, 1, 0, 1], [25] * 8], ids=["isolated", "no robust images"])
def test_evaluate_robustness_converges_despite_success_in_last_repeat(scripted_evaluator, success_counts):
    result, batch_sizes = scripted_evaluator(success_counts)
    assert result.converged
    assert result.warnings == ()
    assert len(batch_sizes) == 8


def test_evaluate_robustness_grows_successful_stage_in_small_shard(scripted_evaluator):
    _, batch_sizes = scripted_evaluator([2], fraction=0.01)
    assert batch_sizes == [16, 28, 47]


def test_evaluate_robustness_reports_progress_only_after_interval(monkeypatch):
    problem = make_linear_problem()
    threats = [Threat("linf", 0.02)]
    with collect_progress() as events:
        evaluator.evaluate_robustness(*problem, threats, device=CPU)
        assert events == []
        monkeypatch.setattr(search, "PROGRESS_INTERVAL_S", 0)
        result = evaluator.evaluate_robustness(*problem, threats, device=CPU)
    assert events[-1].message.startswith(f"{result.robust().sum()} of 60 ")


def test_merge_smoothing_variants_keeps_distinct_attacks():
    stages = merge_smoothing_variants(get_schedule(THREAT)).repeated_stages
    assert [(stage.attack, stage.fraction) for stage in stages] == [("pgd", 0.05), ("square", 0.04), ("square", 0.04)]


@pytest.mark.parametrize(("logit_offset", "uses_bfloat16"), [(0, True), (1000, False)])
def test_evaluate_robustness_in_bfloat16_finds_examples_at_boundary(monkeypatch, logit_offset, uses_bfloat16):
    monkeypatch.setattr(gradient_masking, "is_bfloat16_faster", lambda device: True)
    monkeypatch.setattr(gradient_masking, "is_large_image", lambda shape: True)
    model, images, labels = make_linear_problem()
    distances = compute_boundary_distances(model, images, labels, "linf")
    threat = Threat("linf", 1.002 * float(np.sort(distances)[30]))
    model[1].bias.data += logit_offset
    dtypes = []

    def record_dtype(model, inputs):
        logits = model(inputs)
        dtypes.append(logits.dtype)
        return logits

    result = evaluator.evaluate_robustness(CustomForward(model, record_dtype), images, labels, [threat], device=CPU)
    assert result.robust().tolist() == (distances > threat.eps).tolist()
    assert (dtypes.count(torch.bfloat16) > 10) == uses_bfloat16
    assert dtypes[-1] == torch.float32

    dtypes.clear()
    evaluator.evaluate_robustness(
        CustomForward(model, record_dtype), images, labels, [threat], attacks=["pgd", "fgsm"], device=CPU
    )
    assert dtypes.count(torch.bfloat16) <= 2  # the comparison with float32
