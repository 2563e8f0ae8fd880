import numpy as np
import pytest

from hoplite_core.delivery.inference.mmd import RESAMPLE_COUNT, compute_mmd_p_value


@pytest.mark.parametrize(("image_count", "reference_count"), [(20, 500), (200, 50)])
def test_compute_mmd_p_value_is_calibrated_on_clean_batches(image_count, reference_count):
    rng = np.random.default_rng(0)

    def sample_embeddings():
        return np.float32(rng.normal(size=(image_count, 8)) - rng.normal(size=(reference_count, 8)).mean(0))

    rejection_rate = np.mean([compute_mmd_p_value(sample_embeddings(), reference_count) <= 0.1 for _ in range(150)])
    assert 0.02 < rejection_rate < 0.15


def test_compute_mmd_p_value_detects_shift_in_batch_but_not_in_one_image():
    shifted_embeddings = np.float32(np.random.default_rng(0).normal(0.3, 1, (5000, 8)))
    assert compute_mmd_p_value(shifted_embeddings, 1000) == 1 / (RESAMPLE_COUNT + 1)
    assert compute_mmd_p_value(shifted_embeddings[:1], 1000) == 1
