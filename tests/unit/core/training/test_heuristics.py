import math

import numpy as np
import pytest

from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.heuristics import DatasetStatistics, choose_hyperparameters
from tests.support.bars import CLASS_COUNT, make_bar_dataset
from tests.support.text_images import make_text_dataset
from tests.support.training import DATA, L2, LINF, make_part

PATCH = Threat("patch", 0.05)


def choose_dataset_hyperparameters(data, **settings):
    """Return the hyperparameters for 50 epochs on `data`, from scratch."""
    config = TrainingConfig(int(data.labels.max()) + 1, (LINF,), budget_s=60, steps=10, **settings)
    statistics = DatasetStatistics.from_data(data)
    return choose_hyperparameters(config, data, statistics, 50 * len(data), warm_start=False, bfloat16=False)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(make_text_dataset(["2", "5"]), False, id="uniform background"),
        pytest.param(make_text_dataset(["2", "5"], background=80), False, id="asymmetric"),
        pytest.param(make_text_dataset(["b", "d"], background=80, max_offset=10), False, id="asymmetric, shifted"),
        pytest.param(make_text_dataset(["2", "7"], background=80, random_flip=True), True, id="symmetric"),
        pytest.param(
            make_text_dataset(["2", "7"], background=80, random_flip=True, count_per_class=20), False, id="few images"
        ),
    ],
)
def test_choose_hyperparameters_mirrors_only_symmetric_data_unless_overridden(data, expected):
    assert choose_dataset_hyperparameters(data).augmentation.mirror == expected
    assert choose_dataset_hyperparameters(data, mirror=not expected).augmentation.mirror != expected


def test_choose_hyperparameters_preserves_class_determining_brightness():
    brightness_levels = np.arange(200) % 2
    images = np.random.default_rng(0).integers(40, 60, (200, 3, 16, 16)) + 100 * brightness_levels[:, None, None, None]
    unrelated_labels = np.arange(200) // 100
    assert choose_dataset_hyperparameters(make_part(images, brightness_levels)).augmentation.brightness < 0.01
    assert choose_dataset_hyperparameters(make_part(images, unrelated_labels)).augmentation.brightness > 0.3


def test_choose_hyperparameters_limits_effective_class_imbalance():
    data = make_part(DATA.images[:285], np.repeat([0, 1, 2], [200, 80, 5]))
    assert choose_dataset_hyperparameters(data).logit_adjustment == pytest.approx((0, 0, math.log(0.1)))


@pytest.mark.parametrize(
    ("new_threat", "warm_start", "expected_schedule", "expected_learning_rate"),
    [
        (PATCH, True, [LINF, PATCH, L2, PATCH], 0.03),
        (L2, True, [LINF, L2, PATCH], 0.015),
        (PATCH, False, [LINF, L2, PATCH], 0.03),
    ],
)
def test_choose_hyperparameters_oversamples_new_non_lp_threat_on_warm_start(
    new_threat, warm_start, expected_schedule, expected_learning_rate
):
    data = make_bar_dataset(60)
    config = TrainingConfig(CLASS_COUNT, (LINF, L2, PATCH), budget_s=10, new_threats=(new_threat,))
    hyperparameters = choose_hyperparameters(
        config, data, DatasetStatistics.from_data(data), image_budget=1000, warm_start=warm_start, bfloat16=False
    )
    assert hyperparameters.build_threat_schedule(config.threats) == expected_schedule
    assert hyperparameters.learning_rate == expected_learning_rate
