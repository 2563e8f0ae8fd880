from unittest import mock

import numpy as np
from PIL import ImageDraw

from hoplite_core.datasets import perceptual_hash
from hoplite_core.datasets.perceptual_hash import (
    NearDuplicateIndex,
    are_near_duplicates,
    compute_cluster_ids,
    compute_perceptual_hashes,
)
from hoplite_core.images.decode import decode_image
from tests.support.cleaning import make_noisy_copies, make_smooth_image
from tests.support.datasets import open_paths


def hash_images(images):
    """Return the perceptual hashes of PIL images or of HW or HWC arrays."""
    return compute_perceptual_hashes(np.array([np.atleast_3d(image) for image in images]).transpose(0, 3, 1, 2))


def test_compute_perceptual_hashes_format_is_frozen():
    """Existing split tables store these hashes."""
    red = np.broadcast_to(np.uint8([200, 0, 0]), (12, 12, 3))
    assert hash_images([red]).tolist() == [[204] * 144 + [59, 60] + [94] * 9 + [228] * 9]


def test_are_near_duplicates_distinguishes_detail_color_and_brightness():
    original = make_smooth_image(0)
    patched = original.copy()
    ImageDraw.Draw(patched).rectangle((18, 18, 21, 21), "white")
    desaturated = original.convert("L").convert("RGB")
    darkened = original.point(lambda value: value // 2)
    hashes = hash_images([original, original, patched, desaturated, darkened, make_smooth_image(1)])
    pairs = np.array([(0, index) for index in range(1, 6)])
    assert are_near_duplicates(hashes, pairs).tolist() == [True, False, False, False, False]


def test_find_pairs_distinguishes_handwritten_samples_of_digit_1():
    with open_paths("catalogue:digits") as source_index:
        ones = [decode_image(sample.load()) for sample in source_index.samples if sample.label == "1"]
    assert len(ones) == 500
    assert len(NearDuplicateIndex(hash_images(ones)).find_pairs()) == 0


def test_find_pairs_connects_large_cluster_with_linear_comparison_count():
    original = make_smooth_image(0)
    brighter = original.point(lambda value: value + 20)
    # Each batch of copies is much larger than a neighbor list, and the last has equal hashes.
    copies = [*make_noisy_copies(original, 2000), *make_noisy_copies(brighter, 1000), *[original] * 500]
    hashes = hash_images([*copies, make_smooth_image(1)])

    with mock.patch.object(perceptual_hash, "are_near_duplicates", wraps=are_near_duplicates) as compare:
        pairs = NearDuplicateIndex(hashes).find_pairs()

    assert np.bincount(compute_cluster_ids(len(hashes), pairs)).tolist() == [3500, 1]
    assert 0 < sum(len(call.args[1]) for call in compare.call_args_list) < 6 * 3000
