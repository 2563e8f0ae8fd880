import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.screening import cross_validation
from hoplite_core.screening.cross_validation import assign_folds, cross_validate
from tests.support.screening import load_digits


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=40))
def test_assign_folds_preserves_groups_and_stratifies(labels_and_sizes):
    group_labels, group_sizes = map(np.array, zip(*labels_and_sizes, strict=True))
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)

    folds = assign_folds(group_labels[groups], groups=7 * groups, fold_count=3)

    group_folds = folds[np.cumsum(group_sizes) - 1]
    assert folds.tolist() == group_folds[groups].tolist()
    for label in range(4):
        assert np.ptp(np.bincount(group_folds[group_labels == label], minlength=3)) <= 1


def test_cross_validate_does_not_train_on_held_out_images(monkeypatch):
    monkeypatch.setattr(cross_validation, "_MIN_SAMPLE_COUNT", 0)
    monkeypatch.setattr(cross_validation, "_EPOCHS", 4)
    digits = load_digits(260, class_count=2)

    def compute_training_logits(data):
        out_of_fold = cross_validate(
            data, training_count=200, class_count=2, device=torch.device("cpu"), on_progress=lambda _: None
        )
        return out_of_fold.compute_logits(np.arange(200))

    assert torch.allclose(compute_training_logits(digits), compute_training_logits(digits.take(slice(200))), atol=0.02)
