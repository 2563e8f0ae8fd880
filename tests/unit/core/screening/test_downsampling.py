import numpy as np
import torch

from hoplite_core.images.types import ImageShape
from hoplite_core.poisoning.badnets import Stamp
from hoplite_core.screening.downsampling import downsample_batch, downsample_to_memmap


def test_downsample_to_memmap_preserves_small_images():
    images = np.random.default_rng(0).integers(0, 256, (1000, 3, 40, 31), np.uint8)
    assert np.array_equal(downsample_to_memmap(iter(images), 1000, ImageShape(3, 40, 31)), images)


def test_downsample_batch_preserves_aspect_ratio_and_marks_patch_but_not_edge():
    images = np.zeros((1, 3, 128, 256), np.uint8)
    images[..., 100:] = 200

    downsampled = downsample_batch(torch.tensor(Stamp().apply(images, np.random.default_rng(0))))

    assert downsampled.shape == (1, 4, 16, 32)
    assert downsampled[0, 0, 0].tolist() == [0] * 12 + [100] + [200] * 19
    high_frequencies = downsampled[0, 3]
    assert high_frequencies.nonzero().tolist() == [[15, 31]]
    assert high_frequencies.max() == 255
