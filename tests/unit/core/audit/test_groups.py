import numpy as np
import pytest
from PIL import Image
from torch import nn

import hoplite
from hoplite_core.audit.groups import find_groups


def test_audit_intervals_count_near_duplicates_once():
    generator = np.random.default_rng(0)
    patterns = [
        Image.fromarray(generator.integers(20, 230, (6, 6), dtype=np.uint8)).resize((32, 32)) for _ in range(12)
    ]
    unique_images = np.array(patterns)[:, None]
    near_duplicates = np.concatenate([unique_images + offset for offset in range(4)])
    model = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 2))
    model[1].weight.data.zero_()
    labels = np.arange(48) % 2
    expected = hoplite.audit(model, unique_images, labels[:12], 0).summary()["clean_interval"]
    assert hoplite.audit(model, near_duplicates, labels, 0).summary()["clean_interval"] == pytest.approx(expected)


def test_find_groups_joins_sequences_and_duplicates():
    assert find_groups(["a", "b", "b", "c", "d"], ["t", "t", "", "", ""], []).tolist() == [0, 0, 0, 1, 2]
    assert find_groups(["a", "b"], [], []) is None
