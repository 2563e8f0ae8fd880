"""Sampling the images that an evaluation attacks."""

import hashlib
from dataclasses import replace

import numpy as np

from hoplite_core.evaluation.sampling import sample_images
from tests.support.bars import make_bar_dataset


def make_part(labels):
    hashes = tuple(hashlib.sha256(str(index).encode()).hexdigest() for index in range(len(labels)))
    return replace(make_bar_dataset(len(labels)), labels=labels, hashes=hashes)


def test_sample_images_keeps_class_proportions_of_sorted_source():
    part = make_part(np.repeat([0, 1, 2], [450, 300, 150]))
    assert np.bincount(sample_images(part, 30).labels).tolist() == [15, 10, 5]
    assert sample_images(part, 5000).hashes == part.hashes


def test_sample_images_reserves_rare_class_within_limit():
    part = make_part(np.where(np.arange(900) % 150 == 7, 1, 0))
    assert np.bincount(sample_images(part, 100, min_per_class=10).labels).tolist() == [94, 6]
    assert np.bincount(sample_images(part, 4, min_per_class=10).labels).tolist() == [2, 2]


def test_sample_images_is_stable_when_count_or_split_grows():
    part = make_part(np.arange(330) % 3)
    sample = set(sample_images(part, 50).hashes)
    assert sample < set(sample_images(part, 100).hashes)
    assert len(sample & set(sample_images(part.take(slice(300)), 50).hashes)) >= 40
