"""A tiny synthetic dataset, in which the class is the third of the image that contains a bright bar."""

import numpy as np

from hoplite_core.datasets.dataset import Part
from hoplite_core.images.types import ImageShape

BAR_SHAPE = ImageShape(1, 12, 12)
CLASS_COUNT = 3


def make_bar_dataset(count, seed=0):
    """Return `count` images with a robust feature (the bar, at Linf 0.1) and a non-robust one (faint stripes)."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % CLASS_COUNT
    images = rng.integers(60, 100, (count, *BAR_SHAPE), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        top = 4 * label + 1
        left = rng.integers(0, 9)
        image[0, top : top + 2, left : left + 3] = 230
        image[0, :, label::CLASS_COUNT] += 20
    names = tuple(map(str, range(count)))
    return Part(images, labels, np.arange(count), names, names)
