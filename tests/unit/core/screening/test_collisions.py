import numpy as np
import pytest
import torch

from hoplite_core.screening.collisions import ControlSpace, find_collisions
from hoplite_core.screening.neighbours import EmbeddingIndex

ALL_INDICES = np.arange(800)
OLD_INDICES = ALL_INDICES[:600]
NEW_INDICES = ALL_INDICES[600:]
CLUSTER = ALL_INDICES[600:608]
LABELS = np.where(np.isin(ALL_INDICES, CLUSTER), 0, ALL_INDICES % 3)
TWO_GROUPS_IN_CLUSTER = np.where(np.isin(ALL_INDICES, CLUSTER[1:]), -1, ALL_INDICES)


def make_embeddings(seed, victim=None, groups=ALL_INDICES):
    """Return Gaussian classes. With `victim`, the images of `CLUSTER` collide with the image at that index."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(800, 16)) + 4 * np.eye(16)[LABELS]
    if victim is not None:
        features[CLUSTER] = features[victim] + rng.normal(size=(8, 16)) / 20
    return EmbeddingIndex.from_features(torch.tensor(features, dtype=torch.float32), groups)


@pytest.mark.parametrize("references", [OLD_INDICES, ALL_INDICES], ids=["old references", "all references"])
def test_find_collisions_detects_cluster_in_targeted_features_only(references):
    controls = [ControlSpace(make_embeddings(1), max_ratio=0.7)]
    collisions = find_collisions(make_embeddings(0, victim=1), controls, LABELS, NEW_INDICES, references)
    assert collisions.tolist() == CLUSTER.tolist()


@pytest.mark.parametrize(
    ("targeted", "control"),
    [
        (make_embeddings(0), make_embeddings(1)),
        (make_embeddings(0, victim=0), make_embeddings(1)),
        (make_embeddings(0, victim=1), make_embeddings(1, victim=1)),
        (make_embeddings(0, victim=1, groups=TWO_GROUPS_IN_CLUSTER), make_embeddings(1)),
    ],
    ids=["no cluster", "cluster in own class", "cluster in control too", "near duplicates"],
)
def test_find_collisions_ignores_benign_clusters(targeted, control):
    controls = [ControlSpace(control, max_ratio=0.7)]
    assert find_collisions(targeted, controls, LABELS, NEW_INDICES, OLD_INDICES).tolist() == []
