import numpy as np
import pytest
from PIL import Image, ImageCms

from hoplite_core.images.decode import decode_image
from tests.support.images import ADOBE_RGB, DISPLAY_P3, LINEAR_GRAY, NEUTRAL_CMYK, SRGB, encode_image, make_photo

# Matrices from each color space's linear RGB to linear sRGB, computed from the published primaries.
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
ADOBE_TO_SRGB = np.array([[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]])
ORANGE = np.array([200, 120, 80])


def apply_srgb_gamma(linear_values):
    return 255 * np.where(linear_values <= 0.0031308, 12.92 * linear_values, 1.055 * linear_values ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("profile", "linear_values"),
    [
        pytest.param(DISPLAY_P3, P3_TO_SRGB @ ((ORANGE / 255 + 0.055) / 1.055) ** 2.4, id="p3"),
        pytest.param(ADOBE_RGB, ADOBE_TO_SRGB @ (ORANGE / 255) ** 2.2, id="adobe"),
    ],
)
def test_decode_image_converts_wide_gamut_to_srgb_once(profile, linear_values, file_format):
    content = encode_image(Image.new("RGB", (64, 64), tuple(ORANGE)), file_format, icc_profile=profile, quality=100)
    assert not np.allclose(ORANGE, apply_srgb_gamma(linear_values), atol=10)
    for decoded in (decode_image(content), decode_image(content, (2, 2)), decode_image(decode_image(content))):
        assert np.allclose(decoded, apply_srgb_gamma(linear_values), atol=2.5)


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_decode_image_applies_profile_to_palette_and_rgba(mode):
    image = Image.new("RGB", (2, 2), tuple(ORANGE))
    converted = image.quantize() if mode == "P" else image.convert(mode)
    expected = decode_image(encode_image(image, icc_profile=DISPLAY_P3))
    assert decode_image(encode_image(converted, icc_profile=DISPLAY_P3)) == expected


def test_decode_image_preserves_white_background_with_profile():
    assert decode_image(encode_image(Image.new("RGBA", (1, 1)), icc_profile=ADOBE_RGB)).tobytes() == b"\xff"


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_decode_image_applies_cmyk_profile(file_format):
    content = encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), file_format, icc_profile=NEUTRAL_CMYK)
    luminance = np.array((60 + 16) / 116) ** 3  # of L* = 60
    assert np.allclose(decode_image(content), apply_srgb_gamma(luminance), atol=2)


def test_decode_image_applies_grayscale_profile_and_preserves_mode():
    ramp = np.arange(256, dtype=np.uint8).reshape(1, 256)
    linear = decode_image(encode_image(Image.fromarray(ramp), icc_profile=LINEAR_GRAY))
    adobe = decode_image(encode_image(Image.fromarray(ramp).convert("RGB"), icc_profile=ADOBE_RGB))
    assert linear.mode == adobe.mode == "L"
    assert np.allclose(linear, apply_srgb_gamma(ramp / 255), atol=1)
    assert np.allclose(adobe, apply_srgb_gamma((ramp / 255) ** 2.2), atol=1)


@pytest.mark.parametrize(
    "profile",
    [
        pytest.param(SRGB, id="srgb"),
        pytest.param(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), id="littlecms-srgb"),
        pytest.param(DISPLAY_P3[:150], id="truncated"),
        pytest.param(b"invalid", id="invalid"),
        pytest.param(NEUTRAL_CMYK, id="cmyk-profile"),
        pytest.param(LINEAR_GRAY, id="grayscale-profile"),
    ],
)
def test_decode_image_ignores_srgb_and_invalid_profiles(profile):
    image = make_photo(32, 32)
    assert decode_image(encode_image(image, icc_profile=profile)).tobytes() == image.tobytes()
