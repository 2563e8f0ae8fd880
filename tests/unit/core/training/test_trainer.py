from dataclasses import replace

import numpy as np
import pytest
import torch

from hoplite_core.defences.adversarial_training import AdversarialTraining
from hoplite_core.defences.base import DefenceSet
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.trainer import train_classifier
from tests.support.bars import CLASS_COUNT, make_bar_dataset
from tests.support.text_images import make_text_dataset
from tests.support.training import CPU, DATA, LINF, TEST, VALIDATION

CONFIG = TrainingConfig(CLASS_COUNT, (LINF,), budget_s=60, steps=10)
TEST_IMAGES = torch.tensor(TEST.images) / 255


def compute_median_confidence(model):
    return model(TEST_IMAGES).softmax(1).amax(1).median()


def test_train_classifier_learns_every_class_of_imbalanced_data():
    balanced = make_bar_dataset(1500)
    imbalanced = balanced.take((balanced.labels != 2) | (np.arange(1500) < 30))
    result = train_classifier(replace(CONFIG, steps=100), imbalanced, VALIDATION, CPU)
    predictions = deserialize_classifier(result.weights)(TEST_IMAGES).argmax(1).numpy()
    for label in range(CLASS_COUNT):
        assert (predictions[TEST.labels == label] == label).mean() > 0.9


def test_train_classifier_never_predicts_class_without_images():
    result = train_classifier(replace(CONFIG, class_count=CLASS_COUNT + 1, steps=60), DATA, VALIDATION, CPU)
    assert result.model(TEST_IMAGES).argmax(1).tolist() == TEST.labels.tolist()
    assert result.hyperparameters.logit_adjustment == (0, 0, 0, 0)


@pytest.mark.parametrize("recipe", ["stored", "ensemble"])
def test_train_classifier_is_reproducible_with_steps(recipe):
    config = replace(CONFIG, defences=DefenceSet(AdversarialTraining(recipe)))
    first = train_classifier(config, DATA, VALIDATION, CPU)
    second = train_classifier(config, DATA, VALIDATION, CPU)
    assert first.weights == second.weights
    assert first.state.steps == 10


def test_train_classifier_resumes_from_checkpoint_with_full_state():
    # The batch is the whole dataset, and fgsm-mix stores and samples nothing, so every step is deterministic.
    data = make_text_dataset(["2", "5"], count_per_class=10)
    config = replace(CONFIG, class_count=2, budget_s=0, defences=DefenceSet(AdversarialTraining("fgsm-mix")))
    checkpoints = []
    uninterrupted = train_classifier(config, data, data, CPU, on_checkpoint=checkpoints.append)

    reported_steps = []
    resumed = train_classifier(
        config, data, data, CPU, resume=checkpoints[2], on_progress=lambda state: reported_steps.append(state.steps)
    )

    expected_history = uninterrupted.state.validation_history
    actual_history = resumed.state.validation_history
    assert reported_steps == [8, 10]
    assert actual_history[:2] == expected_history[:2]
    expected_losses = [metrics.loss for metrics in expected_history]
    assert [metrics.loss for metrics in actual_history] == pytest.approx(expected_losses, rel=1e-3)


def test_train_classifier_calibrates_model_and_ignores_calibration_on_warm_start():
    validation = make_bar_dataset(300, seed=1)
    champion = train_classifier(replace(CONFIG, steps=60), DATA, validation, CPU).model
    assert compute_median_confidence(champion) > 0.98
    assert compute_median_confidence(champion.network) < 0.85

    config = replace(CONFIG, steps=3)
    from_calibrated = train_classifier(config, DATA, validation, CPU, champion=champion)
    champion.inverse_temperature = 1.0
    from_uncalibrated = train_classifier(config, DATA, validation, CPU, champion=champion)
    assert from_calibrated.weights == from_uncalibrated.weights
