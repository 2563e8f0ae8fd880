"""Converting arrays and files to batches."""

import numpy as np
import pytest
from PIL import Image

from hoplite_core.delivery.inference.inputs import iter_batches
from hoplite_core.errors import UsageError
from hoplite_core.images.decode import read_image
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape
from tests.support.delivery import SHAPE
from tests.support.server import encode_image, generate_image_files

GRAYSCALE_SHAPE = ImageShape(1, 8, 6)


def load_single_batch(sources, shape, preprocessing=None):
    (batch,) = iter_batches(sources, shape, preprocessing, batch_size=100)
    return batch


@pytest.mark.parametrize("shape", [SHAPE, GRAYSCALE_SHAPE])
@pytest.mark.parametrize("array_shape", [(8, 6, 3), (21, 13, 3), (21, 13, 4), (8, 6)])
def test_iter_batches_resizes_array_like_pil_image(shape, array_shape):
    pixels = np.random.default_rng(0).integers(0, 256, array_shape, dtype=np.uint8)
    expected = read_image(Image.fromarray(pixels), shape).astype(np.float32) / 255
    np.testing.assert_array_equal(load_single_batch(pixels, shape), [expected])


def test_iter_batches_does_not_quantize_floats_of_model_shape():
    images = np.random.default_rng(0).random((5, 8, 6), dtype=np.float32)
    np.testing.assert_array_equal(load_single_batch(images, GRAYSCALE_SHAPE), images[:, None])


def test_iter_batches_does_not_crop_array_of_model_shape():
    pixels = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    batch = load_single_batch([pixels, pixels / 255], SHAPE, ResizeAndCrop((24, 18), (8, 6)))
    np.testing.assert_allclose(batch, [pixels / 255, pixels / 255], rtol=1e-6)


def test_iter_batches_rejects_three_planes_for_grayscale_model():
    with pytest.raises(UsageError, match="channels first or 3 grayscale images"):
        load_single_batch(np.ones((3, 8, 6), np.uint8), GRAYSCALE_SHAPE)


@pytest.mark.parametrize("shape", [SHAPE, GRAYSCALE_SHAPE])
def test_iter_batches_decodes_mixed_files_like_read_image(shape, tmp_path):
    rng = np.random.default_rng(0)
    array_shapes = [(8, 6), (8, 6, 3), (9, 9), (9, 9, 3), (8, 6, 4), (200, 150, 3)]
    images = [Image.fromarray(rng.integers(0, 256, array_shape, dtype=np.uint8)) for array_shape in array_shapes]
    large_file = tmp_path / "large"
    large_file.write_bytes(encode_image(images[-1]))
    files = [
        large_file,
        *map(encode_image, images),
        encode_image(images[2].convert("RGB")),
        *generate_image_files(30),
        encode_image(images[-1], "JPEG"),
    ]
    expected = [read_image(file, shape).astype(np.float32) / 255 for file in files]
    np.testing.assert_array_equal(load_single_batch(files, shape), expected)
