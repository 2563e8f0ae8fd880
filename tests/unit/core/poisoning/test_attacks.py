import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.errors import UsageError
from hoplite_core.poisoning.badnets import Stamp, Veil, plant_backdoor, triggered
from hoplite_core.poisoning.flips import flip_labels
from hoplite_core.poisoning.frogs import plant_frogs
from tests.support.training import make_part

DATA = make_part(np.random.default_rng(0).integers(1, 255, (200, 3, 8, 10), np.uint8), np.arange(200) % 4)
# Read-only, so that an attack that modifies its input fails.
DATA.images.flags.writeable = False
DATA.labels.flags.writeable = False
GRAY_IMAGES = np.full((400, 1, 8, 10), 100, np.uint8)
CHECKERBOARD = [[255, 0, 255], [0, 255, 0], [255, 0, 255]]


def find_changed_images(poisoned):
    return np.flatnonzero((poisoned.data.images != DATA.images).any((1, 2, 3))).tolist()


def find_changed_labels(poisoned):
    return np.flatnonzero(poisoned.data.labels != DATA.labels).tolist()


@given(st.integers(0, 200), st.integers(0, 99))
def test_flip_labels_changes_exact_fraction(count, seed):
    poisoned = flip_labels(DATA, class_count=4, fraction=count / 200, seed=seed)
    assert len(poisoned.indices) == count
    assert find_changed_labels(poisoned) == poisoned.indices.tolist()
    assert find_changed_images(poisoned) == []
    assert set(poisoned.data.labels) <= {0, 1, 2, 3}


def test_flip_labels_follows_pairs():
    poisoned = flip_labels(DATA, class_count=4, fraction=0.2, pairs={1: 3, 2: 0, 3: 3})
    assert set(zip(DATA.labels[poisoned.indices], poisoned.data.labels[poisoned.indices], strict=True)) == {
        (1, 3),
        (2, 0),
    }


def test_flip_labels_rejects_fraction_above_eligible_count():
    with pytest.raises(UsageError, match=r"60 .*50"):
        flip_labels(DATA, class_count=4, fraction=0.3, pairs={1: 3})


def test_plant_backdoor_stamps_and_relabels_other_classes():
    poisoned = plant_backdoor(DATA, Stamp(), target=2, fraction=0.1)
    expected = DATA.images[poisoned.indices]
    expected[:, :, 4:7, 6:9] = CHECKERBOARD
    assert np.array_equal(poisoned.data.images[poisoned.indices], expected)
    assert find_changed_images(poisoned) == poisoned.indices.tolist()
    assert find_changed_labels(poisoned) == poisoned.indices.tolist()
    assert poisoned.data.labels[poisoned.indices].tolist() == [2] * 20


def test_plant_backdoor_preserves_labels_of_cover_samples():
    poisoned = plant_backdoor(DATA, Stamp(), target=2, fraction=0.1, source=0, cover=0.15)
    cover_indices = sorted(set(find_changed_images(poisoned)) - set(poisoned.indices))
    assert len(cover_indices) == 30
    assert set(poisoned.data.labels[cover_indices]) == {1, 3}
    assert set(DATA.labels[poisoned.indices]) == {0}


def test_stamp_blends_with_opacity():
    assert set(Stamp(opacity=0.2).apply(GRAY_IMAGES, np.random.default_rng(0)).flat) == {80, 100, 131}


def test_stamp_with_random_position_covers_every_position():
    masks = Stamp(random_position=True).apply(GRAY_IMAGES, np.random.default_rng(0)) != 100
    assert set(masks.sum((1, 2, 3))) == {9}
    assert len(np.unique(masks, axis=0)) == 6 * 8


def test_veil_blends_same_noise_into_every_image():
    blended = Veil(opacity=0.1).apply(GRAY_IMAGES, np.random.default_rng(0))
    assert len(np.unique(blended, axis=0)) == 1
    assert blended.min() == 90
    assert blended.max() == 116


def test_triggered_excludes_target_class():
    test = triggered(DATA, Stamp(), target=2)
    assert test.paths == DATA.take(DATA.labels != 2).paths
    assert set(test.labels) == {2}
    assert (test.images[:, :, 4:7, 6:9] == CHECKERBOARD).all()


def test_plant_frogs_matches_victim_features_within_eps():
    weight = torch.randn(240, 3, generator=torch.Generator().manual_seed(0))
    victims = DATA.images[:2]

    def extract_features(images):
        return images.flatten(1) @ weight

    def compute_victim_distances(images):
        victim_features = extract_features(torch.tensor(victims) / 255).repeat_interleave(5, 0)
        return (extract_features(torch.tensor(images) / 255) - victim_features).norm(dim=1)

    poisoned = plant_frogs(DATA, extract_features, victims, np.array([3, 3]), poisons_per_victim=5, eps=32 / 255)

    base_images = DATA.images[poisoned.indices]
    poison_images = poisoned.data.images[poisoned.indices]
    assert find_changed_images(poisoned) == sorted(poisoned.indices)
    assert find_changed_labels(poisoned) == []
    assert DATA.labels[poisoned.indices].tolist() == [3] * 10
    assert np.abs(poison_images.astype(int) - base_images).max() <= 32
    assert compute_victim_distances(base_images).min() > 2
    assert compute_victim_distances(poison_images).max() < 0.2  # the remainder is rounding to uint8
