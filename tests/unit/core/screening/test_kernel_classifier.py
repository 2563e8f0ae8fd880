from dataclasses import replace

import numpy as np
import torch

from hoplite_core.screening.kernel_classifier import (
    KernelClassifier,
    compute_gradient_histograms,
    select_indices_per_class,
)
from tests.support.screening import load_digits
from tests.support.training import make_part


def compute_all_logits(data):
    histograms = compute_gradient_histograms(data.images)
    classifier = KernelClassifier.fit(
        data, len(data), 10, lambda indices: histograms[indices], max_per_class=40, ridge_penalty=0.1
    )
    return classifier.compute_logits(np.arange(len(data)))


def test_compute_logits_ignores_label_of_same_group():
    digits = load_digits(100)
    indices = np.array([*range(100), 0])  # the last image duplicates the first
    data = make_part(digits.images[indices], digits.labels[indices], groups=indices)
    relabelled = replace(data, labels=np.where(data.groups == 0, (data.labels[0] + 1) % 10, data.labels))

    logits = compute_all_logits(data)
    relabelled_logits = compute_all_logits(relabelled)

    assert (logits - relabelled_logits)[[0, 100]].abs().max() < 1e-3
    assert not torch.allclose(logits, relabelled_logits, atol=0.1)
    assert np.mean(logits.argmax(1).numpy() == data.labels) > 0.7


def test_select_indices_per_class_truncates_largest_classes_first():
    labels = np.array([0, 0, 0, 0, 1, 2, 2, 0, 2])
    assert select_indices_per_class(labels, max_per_class=2, max_total=9).tolist() == [0, 1, 4, 5, 6]
    assert select_indices_per_class(labels, max_per_class=9, max_total=3).tolist() == [0, 4, 5]
