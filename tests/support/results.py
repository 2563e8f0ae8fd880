"""Synthetic evaluation results."""

import numpy as np

from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.threats import Threat

LINF = Threat("linf", 0.1)
L2 = Threat("l2", 1)


def make_result(clean, linf=None, l2=None):
    """Return a result on 1,000 images in two classes. Each argument is how many of the first images are correct."""
    indices = np.arange(1000)
    labels = indices % 2
    robust_counts = {threat: count for threat, count in [(LINF, linf), (L2, l2)] if count is not None}
    broken_by = {threat: np.where(indices < count, "", "pgd") for threat, count in robust_counts.items()}
    return EvaluationResult(labels, np.where(indices < clean, labels, 1 - labels), broken_by)
