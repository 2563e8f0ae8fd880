import numpy as np
import torch

from hoplite_core.screening.neighbours import EmbeddingIndex


def test_compute_label_agreement_normalizes_by_size_of_rare_class():
    rare_features = [[1.0, 0.01 * index] for index in range(3)]
    common_features = [[-1.0, 0.01 * index] for index in range(50)]
    labels = np.repeat([0, 1], [3, 50])
    indices = np.arange(53)
    embeddings = EmbeddingIndex.from_features(torch.tensor(rare_features + common_features), groups=indices)
    agreement = embeddings.compute_label_agreement(labels, queries=indices[:1], references=indices[1:], count=20)
    assert agreement.tolist() == [1.0]
