"""Defences in training: penalties, distillation, warm starts and pretrained models."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from hoplite_core.defences.registry import parse_defences
from hoplite_core.defences.serialization import (
    deserialize_classifier,
    serialize_classifier,
    serialize_original_state_dict,
)
from hoplite_core.errors import UsageError
from hoplite_core.threats import Threat
from hoplite_core.training import trainer
from hoplite_core.training.loop import Checkpoint
from hoplite_core.training.model_selection import set_up_training
from hoplite_core.training.trainer import train_classifier
from tests.support.defences import (
    CLASS_COUNT,
    DATA,
    DEFENCE_SPECS,
    IMAGES,
    LABELS,
    VALIDATION,
    get_defended_model,
    make_training_config,
    train_with_defences,
)
from tests.support.traced import make_traced_classifier
from tests.support.training import CPU

UNCERTIFIED_SPECS = [spec for spec in DEFENCE_SPECS if not spec.startswith(("ibp", "smoothing"))]
ALL_COMPATIBLE_DEFENCES = "+".join(UNCERTIFIED_SPECS).replace("crop", "crop:crops=2")


def compute_input_gradient_norm(model):
    images = IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(functional.cross_entropy(model.network(images), LABELS), images)
    return gradient.norm()


def sum_spectral_norms(model):
    matrices = [parameter.flatten(1) for parameter in model.network.parameters() if parameter.ndim > 1]
    return sum(torch.linalg.matrix_norm(matrix, ord=2) for matrix in matrices)


def sum_intra_class_variances(model):
    features = model.features(IMAGES)
    return sum(features[label == LABELS].var(0).sum() for label in range(CLASS_COUNT))


@pytest.mark.parametrize(
    ("defence", "compute_metric"),
    [
        ("input-gradient:weight=10", compute_input_gradient_norm),
        ("lipschitz:weight=0.1", sum_spectral_norms),
        ("prototype-conformity", sum_intra_class_variances),
    ],
)
def test_penalty_reduces_penalized_metric(defence, compute_metric):
    assert compute_metric(get_defended_model(defence)) < 0.8 * compute_metric(get_defended_model("none"))


def test_prototype_conformity_centres_align_with_class_means():
    model = get_defended_model("prototype-conformity")
    centres = model.penalties[0].centres.view(CLASS_COUNT, -1)
    features = model.features(IMAGES)
    means = torch.stack([features[label == LABELS].mean(0) for label in range(CLASS_COUNT)])
    assert torch.cosine_similarity(centres[:, None], means, dim=2).argmax(1).tolist() == [0, 1, 2, 3]


def test_standard_training_ignores_threat():
    with_threat = train_with_defences("none", steps=3)
    without_threat = train_with_defences("none", steps=3, threat=Threat("linf", 0))
    assert with_threat.weights == without_threat.weights


def test_distillation_trains_student_on_teacher_outputs(monkeypatch):
    run_training_loop = trainer.run_training_loop

    def run_with_shifted_teacher(model, *, teacher=None, **options):
        if teacher is not None:
            for parameter in teacher.last_layer:
                parameter.copy_(parameter.roll(1, 0))
        return run_training_loop(model, teacher=teacher, **options)

    monkeypatch.setattr(trainer, "run_training_loop", run_with_shifted_teacher)
    student = train_with_defences("distillation").model
    assert torch.equal(student(IMAGES).argmax(1), (LABELS + 1) % CLASS_COUNT)


def test_distillation_allocates_half_of_time_budget_to_teacher(monkeypatch):
    durations_s = []
    build_budget = trainer._build_budget

    def build_one_step_budget(config, **options):
        durations_s.append(build_budget(config, **options).duration_s)
        return build_budget(make_training_config("none", steps=1), **options)

    monkeypatch.setattr(trainer, "_build_budget", build_one_step_budget)
    train_classifier(make_training_config("distillation", steps=None, budget_s=2000), DATA, VALIDATION, CPU)
    # The teacher took one step, so the student gets nearly all of the budget.
    assert durations_s == pytest.approx([1000, 2000], rel=0.05)


@pytest.mark.integration
def test_train_classifier_with_all_defences_is_reproducible_and_resumes_teacher():
    config = replace(make_training_config(ALL_COMPATIBLE_DEFENCES, steps=5, budget_s=0), false_positive_rate=0.15)
    validation = VALIDATION.take(slice(40))
    checkpoints = []
    uninterrupted = train_classifier(config, DATA, validation, CPU, on_checkpoint=checkpoints.append)
    assert uninterrupted.weights == train_classifier(config, DATA, validation, CPU).weights

    resumed_steps = []
    resumed_checkpoints = []
    resumed = train_classifier(
        config,
        DATA,
        validation,
        CPU,
        resume=checkpoints[2],
        on_progress=lambda state: resumed_steps.append(state.steps),
        on_checkpoint=resumed_checkpoints.append,
    )

    assert resumed_steps == [4, 5]
    first_teacher = Checkpoint.from_bytes(checkpoints[0]).teacher
    last_teacher = Checkpoint.from_bytes(resumed_checkpoints[-1]).teacher
    assert serialize_classifier(last_teacher) == serialize_classifier(first_teacher)
    assert resumed.model.defences.settings == config.defences.settings
    expected_crops = uninterrupted.model.components["crop"].row_matrices
    assert torch.equal(resumed.model.components["crop"].row_matrices, expected_crops)


def test_warm_start_preserves_network_and_unchanged_components():
    champion = train_with_defences("prototype-conformity+crop+jpeg", steps=2).model
    champion_weights = serialize_classifier(champion)

    config = make_training_config("prototype-conformity+crop+bit-depth", seed=1)
    model, setup = set_up_training(config, DATA, CPU, champion)
    assert setup.warm_start
    assert list(model.components) == ["prototype_conformity", "bit_depth", "crop"]
    torch.testing.assert_close(model.state_dict(), champion.state_dict(), rtol=0, atol=0)

    model, _ = set_up_training(make_training_config("crop:crops=2"), DATA, CPU, champion)
    assert len(model.components["crop"].row_matrices) == 2
    assert serialize_classifier(champion) == champion_weights


@pytest.mark.parametrize(("champion_defences", "expected_fraction"), [("jpeg", 0.15), ("auto", 0)])
def test_warm_start_has_eps_warmup_only_after_standard_training(champion_defences, expected_fraction):
    champion = train_with_defences(champion_defences, steps=1).model
    _, setup = set_up_training(make_training_config("auto"), DATA, CPU, champion)
    assert setup.hyperparameters.eps_warmup_fraction == expected_fraction


def test_traced_model_trains_with_all_compatible_defences():
    parse_defences(ALL_COMPATIBLE_DEFENCES).check_model(make_traced_classifier())
    config = replace(make_training_config(ALL_COMPATIBLE_DEFENCES, steps=2), false_positive_rate=0.1)
    model = train_classifier(config, DATA, VALIDATION, CPU, champion=make_traced_classifier()).model
    restored = deserialize_classifier(serialize_classifier(model))
    assert torch.equal(restored(IMAGES), model(IMAGES))
    assert serialize_original_state_dict(restored) is None


def test_serialize_original_state_dict_returns_none_with_trapdoors():
    model = train_with_defences("trapdoor", steps=2, champion=make_traced_classifier()).model
    assert serialize_original_state_dict(model) is None


def test_serialize_original_state_dict_succeeds_after_preprocessor_is_removed():
    champion = train_with_defences("adversarial-training+jpeg", steps=2, champion=make_traced_classifier()).model
    result = train_with_defences("prototype-conformity", steps=2, champion=champion)
    assert result.hyperparameters.eps_warmup_fraction == 0
    assert serialize_original_state_dict(result.model) is not None


def test_check_model_rejects_too_many_features_for_statistical():
    model = make_traced_classifier(nn.Linear(CLASS_COUNT, 4097), nn.Linear(4097, CLASS_COUNT))
    with pytest.raises(UsageError, match=r"4,096.*4,097"):
        parse_defences("statistical").check_model(model)


@pytest.mark.parametrize(
    ("defence", "requirement"),
    [
        ("prototype-conformity", "linear last layer"),
        ("statistical", "linear last layer"),
        ("input-gradient", "second derivative"),
        ("ibp", "built-in architectures"),
    ],
)
def test_check_model_rejects_unsupported_traced_model(defence, requirement):
    with pytest.raises(UsageError, match=f"{defence} .*pretrained.*{requirement}"):
        parse_defences(defence).check_model(make_traced_classifier(nn.Hardsigmoid()))
