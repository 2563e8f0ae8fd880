import numpy as np
import pytest
import torch

from hoplite_core.screening.example_labels import find_mislabelled_examples
from tests.support.training import make_part


class BrightnessProxy:
    """A proxy model whose log odds for class 1 are a tenth of an image's mean uint8 value."""

    device = torch.device("cpu")

    def __call__(self, images):
        log_odds = images.mean((1, 2, 3)) * 25.5
        return torch.stack([torch.zeros_like(log_odds), log_odds], 1)


@pytest.mark.parametrize(
    ("suspicious_count", "correct_count", "expected_count"),
    [(3, 0, 1), (5, 20, 1), (5, 2, 7)],
    ids=["few", "rare", "many"],
)
def test_find_mislabelled_examples_is_stricter_for_label_with_many_suspicious_examples(
    suspicious_count, correct_count, expected_count
):
    values = np.array([40] + [15] * suspicious_count + [5] + [0] * correct_count, np.uint8)
    examples = make_part(np.tile(values[:, None, None, None], (1, 1, 8, 8)), np.zeros(len(values), np.int64))
    assert find_mislabelled_examples(BrightnessProxy(), examples) == dict.fromkeys(range(expected_count), 1)
