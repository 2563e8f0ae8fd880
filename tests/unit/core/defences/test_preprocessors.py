"""The input transformations, compared with reference implementations."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from hoplite_core.images.types import ImageShape
from tests.support.defences import CLASS_COUNT, IMAGES, TEST, make_untrained_model

SHAPE = ImageShape(*IMAGES.shape[1:])


def build_preprocessor(spec, shape=SHAPE):
    (preprocessor,) = make_untrained_model(spec, ImageShape(*shape), CLASS_COUNT).preprocessors
    return preprocessor


def compress_with_libjpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(file, "JPEG", quality=quality)
    return np.atleast_3d(Image.open(file)).transpose(2, 0, 1)


@pytest.mark.parametrize("quality", [10, 75])
@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_approximates_libjpeg(channels, quality):
    pixels = TEST.images[:, :channels]
    codec = build_preprocessor(f"jpeg:quality={quality}", pixels.shape[1:])
    expected = np.stack([compress_with_libjpeg(image, quality) for image in pixels]).astype(float)
    actual = codec(torch.tensor(pixels) / 255).numpy() * 255
    compression_error = np.abs(pixels - expected).mean()
    assert np.abs(actual - expected).mean() < compression_error / 5


@pytest.mark.parametrize("quality", [1, 75, 100])
def test_jpeg_matrix_products_are_exact_in_float32(quality):
    images = torch.randint(256, (300, 3, 20, 17), generator=torch.Generator().manual_seed(0)) / 255
    images[:100] = images[:100].round()
    images[0] = 0
    images[1] = 1
    codec = build_preprocessor(f"jpeg:quality={quality}", images.shape[1:])
    is_exact = []

    class CompareWithFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "matmul" in function.__name__:
                is_exact.append(torch.equal(result.double(), args[0].double() @ args[1].double()))
            return result

    with CompareWithFloat64():
        codec(images)
    assert is_exact == [True] * 14


def test_bit_depth_rounds_with_straight_through_gradient():
    quantizer = build_preprocessor("bit-depth:bits=2")
    values = torch.tensor([0, 0.16, 0.17, 0.51, 0.84, 1], requires_grad=True)
    (gradient,) = torch.autograd.grad(quantizer(values).sum(), values)
    assert (quantizer(values) * 3).tolist() == [0, 0, 1, 2, 3, 3]
    assert gradient.tolist() == [1] * 6


def test_crop_averages_logits_of_bilinear_crops():
    model = make_untrained_model("crop:side=0.75:crops=3", SHAPE, CLASS_COUNT, seed=5)
    offsets = (torch.rand(2, 3, generator=torch.Generator().manual_seed(5)).T * 2 - 1) / 4
    logits = []
    for vertical, horizontal in offsets:
        transform = torch.tensor([[0.75, 0, horizontal], [0, 0.75, vertical]]).expand(len(IMAGES), 2, 3)
        grid = functional.affine_grid(transform, IMAGES.shape, align_corners=False)
        logits.append(model.network(functional.grid_sample(IMAGES, grid, padding_mode="border", align_corners=False)))
    torch.testing.assert_close(model(IMAGES), torch.stack(logits).mean(0))


def test_crop_samples_different_view_for_each_image():
    model = make_untrained_model("crop", SHAPE, CLASS_COUNT)
    views = model.sample_view(IMAGES[:1].expand(20, -1, -1, -1), torch.Generator().manual_seed(0))
    assert len(views.unique(dim=0)) == 20
