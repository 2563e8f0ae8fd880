import pytest

from hoplite_core.training.config import TrainingConfig, TrainingSetup
from tests.support.bars import CLASS_COUNT
from tests.support.training import HYPERPARAMETERS, LINF


@pytest.mark.parametrize(
    ("image_budget", "expected_count", "expected_size"), [(1e6, 5, 1500), (4e4, 5, 128), (5e3, 2, 75), (600, 1, 18)]
)
def test_from_budget_validates_less_often_in_short_run(image_budget, expected_count, expected_size):
    config = TrainingConfig(CLASS_COUNT, (LINF,), budget_s=60)
    setup = TrainingSetup.from_budget(HYPERPARAMETERS, config, image_budget, warm_start=False)
    assert setup.hyperparameters.validation_count == expected_count
    assert setup.validation_size == expected_size
