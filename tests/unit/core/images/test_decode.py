import io
import pickle
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hoplite_core.images.decode import decode_image, read_and_hash_image, read_image, read_oriented_size, resize_image
from hoplite_core.images.formats import SIGNATURE_BYTES, has_image_signature
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageDecodeError, ImageShape
from tests.support.images import HEIC, build_png, encode_image, make_exif_orientation, make_grayscale_tiff, make_photo

UPRIGHT = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 10
RAMP = np.arange(256).reshape(1, 256)


def read_mean_color(source):
    return read_image(source, ImageShape(3, 1, 1)).ravel().tolist()


def test_read_image_returns_same_pixels_for_path_bytes_and_pil_image(tmp_path):
    image = Image.fromarray(UPRIGHT)
    image.save(tmp_path / "a.png")
    for source in (tmp_path / "a.png", encode_image(image), image):
        pixels = read_image(source, ImageShape(3, 2, 3))
        assert pixels.dtype == np.uint8
        assert pixels.tolist() == UPRIGHT.transpose(2, 0, 1).tolist()


def test_read_image_resizes_bilinearly():
    image = Image.fromarray(np.array([[0, 200]], dtype=np.uint8))
    assert read_image(image, ImageShape(1, 2, 4)).tolist() == [[[0, 50, 150, 200]] * 2]


# The stored pixels for each value of the orientation tag, according to the EXIF standard.
PIXELS_BY_ORIENTATION = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", PIXELS_BY_ORIENTATION)
def test_decode_image_applies_exif_orientation_once(orientation, file_format):
    content = encode_image(
        Image.fromarray(PIXELS_BY_ORIENTATION[orientation]),
        file_format,
        exif=make_exif_orientation(orientation),
        lossless=True,
    )
    assert read_oriented_size(content) == (2, 3)
    assert np.array_equal(decode_image(content), UPRIGHT)
    assert np.array_equal(decode_image(decode_image(content)), UPRIGHT)
    assert np.array_equal(decode_image(Image.open(io.BytesIO(content))), UPRIGHT)


@pytest.mark.parametrize("file_format", ["JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", PIXELS_BY_ORIENTATION)
def test_decode_image_applies_exif_orientation_to_lossy_formats(orientation, file_format):
    stored = Image.fromarray(PIXELS_BY_ORIENTATION[orientation].repeat(32, 0).repeat(32, 1))
    content = encode_image(stored, file_format, exif=make_exif_orientation(orientation), quality=95)
    assert read_oriented_size(content) == (64, 96)
    for decoded in (decode_image(content), decode_image(decode_image(content, (2, 3)))):
        assert np.allclose(decoded.resize((3, 2), Image.Resampling.NEAREST), UPRIGHT, atol=4)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    ("exif", "expected_size"),
    [
        pytest.param(b"invalid!", (16, 8), id="no header"),
        pytest.param(
            b"MM\0*" + struct.pack(">IH2HIHH", 8, 1, 0x112, 3, 1, 99, 0) + bytes(4), (16, 8), id="invalid orientation"
        ),
        pytest.param(
            b"MM\0*" + struct.pack(">IH2HIHH2HI4s", 8, 2, 0x112, 3, 1, 6, 0, 0x11A, 2, 4, b"abc") + bytes(4),
            (8, 16),
            id="wrong type in another tag",
        ),
    ],
)
def test_decode_image_tolerates_corrupt_exif(exif, expected_size):
    assert decode_image(encode_image(Image.new("RGB", (16, 8)), "PNG", exif=b"Exif\0\0" + exif)).size == expected_size


@pytest.mark.parametrize("file_format", ["MPO", "GIF", "TIFF", "PNG", "WEBP"])
def test_read_image_uses_first_frame(file_format):
    first = Image.new("RGB", (48, 48), "white")
    second = Image.new("RGB", (48, 48), "blue")
    content = encode_image(first, file_format, save_all=True, append_images=[second], lossless=True)
    assert Image.open(io.BytesIO(content)).n_frames == 2
    assert read_mean_color(content) == [255, 255, 255]


@pytest.mark.parametrize(
    ("side", "expected_size"), [(8, (51, 41)), (16, (101, 81)), (32, (201, 161)), (64, (401, 321))]
)
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_decode_image_reduces_large_jpeg_with_small_error(side, expected_size, orientation):
    content = encode_image(make_photo(401, 321), "JPEG", quality=95, exif=make_exif_orientation(orientation))
    shape = ImageShape(3, side, side)
    assert sorted(decode_image(content, (side, side)).size) == sorted(expected_size)
    full_size_pixels = resize_image(decode_image(content), shape)
    assert np.abs(read_image(content, shape) - full_size_pixels.astype(int)).max() <= 3


def test_read_image_with_preprocessing_decodes_jpeg_at_full_size():
    content = encode_image(make_photo(400, 320), "JPEG")
    pixels = read_image(content, ImageShape(3, 8, 8), ResizeAndCrop(resize=None, crop=(8, 8)))
    center_crop = np.asarray(Image.open(io.BytesIO(content)))[156:164, 196:204]
    assert np.array_equal(pixels, center_crop.transpose(2, 0, 1))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
def test_decode_image_scales_16_bit_ramp(file_format):
    content = encode_image(Image.fromarray((RAMP * 257).astype(np.uint16)), file_format)
    assert np.array_equal(decode_image(content), RAMP)


def test_decode_image_scales_float_ramp():
    assert np.array_equal(decode_image(encode_image(Image.fromarray((RAMP / 255).astype(np.float32)), "TIFF")), RAMP)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(make_grayscale_tiff(np.float32([0.2, 0.4])), [51, 102], id="floats to 1"),
        pytest.param(make_grayscale_tiff(np.float32([20, 200])), [20, 200], id="floats to 255"),
        pytest.param(make_grayscale_tiff(np.float32([-1.5, 0.5, 8.5])), [0, 51, 255], id="other floats"),
        pytest.param(make_grayscale_tiff(np.float32([-3e38, 3e38])), [0, 255], id="extreme floats"),
        pytest.param(make_grayscale_tiff(np.int32([20, 200])), [20, 200], id="32 bits to 255"),
        pytest.param(make_grayscale_tiff(np.uint32([0, 0xCCCCCCCC, 0xFFFFFFFF])), [0, 204, 255], id="32 unsigned bits"),
        pytest.param(make_grayscale_tiff(np.int16([-1000, 0, 4000])), [0, 51, 255], id="16 signed bits"),
        pytest.param(make_grayscale_tiff(np.int32([999, 999])), [0, 0], id="flat"),
        pytest.param(make_grayscale_tiff(np.uint16([0, 65535]), white_is_zero=True), [255, 0], id="negative"),
        pytest.param(make_grayscale_tiff(np.uint8([0x80, 0x0F, 0xFF]), bits=12), [128, 255], id="12 bits"),
    ],
)
def test_decode_image_scales_high_depth_tiff(content, expected):
    assert np.asarray(decode_image(content)).tolist() == [expected]


@pytest.mark.parametrize(("mode", "expected_reason"), [("F", "from 255 to 255"), ("I", "32-bit")])
def test_decode_image_rejects_pil_image_with_unknown_range(mode, expected_reason):
    with pytest.raises(ImageDecodeError, match=expected_reason):
        decode_image(Image.new(mode, (2, 2), 255))


def encode_palette_image(**options):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return encode_image(image, **options)


@pytest.mark.parametrize(
    ("content", "expected_color"),
    [
        pytest.param(encode_image(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), [255, 0, 0], id="cmyk jpeg"),
        pytest.param(encode_image(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"), [0, 255, 255], id="cmyk tiff"),
        pytest.param(encode_image(Image.new("L", (2, 2), 77)), [77, 77, 77], id="gray"),
        pytest.param(encode_image(Image.new("1", (2, 2), 1)), [255, 255, 255], id="1-bit"),
        pytest.param(encode_palette_image(), [10, 200, 30], id="palette"),
        pytest.param(encode_palette_image(transparency=1), [255, 255, 255], id="transparent palette entry"),
        pytest.param(encode_palette_image(file_format="GIF", transparency=1), [255, 255, 255], id="transparent gif"),
        pytest.param(encode_image(Image.new("RGBA", (2, 2), (255, 0, 0, 51))), [255, 204, 204], id="alpha"),
        pytest.param(encode_image(Image.new("LA", (2, 2), (0, 51))), [204, 204, 204], id="gray with alpha"),
        pytest.param(
            encode_image(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)), [255] * 3, id="color key"
        ),
        pytest.param(encode_image(Image.new("I;16", (2, 2), 999), transparency=999), [255] * 3, id="16-bit key"),
    ],
)
def test_read_image_converts_every_mode_on_white_background(content, expected_color):
    assert read_mean_color(content) == expected_color


def test_read_image_converts_color_to_luminance():
    assert read_image(Image.new("RGB", (2, 2), (255, 0, 0)), ImageShape(1, 1, 1)).tolist() == [[[76]]]


@given(st.integers(0, 2**32), st.integers(1, 20), st.integers(1, 20))
def test_read_image_returns_same_gray_values_for_any_channel_count(seed, height, width):
    gray = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 7), dtype=np.uint8))
    assert decode_image(gray.convert("RGB")).tobytes() == gray.tobytes()
    one_channel = read_image(gray, ImageShape(1, height, width))
    assert np.array_equal(read_image(gray.convert("RGB"), ImageShape(3, height, width)), one_channel.repeat(3, 0))


def test_read_image_does_not_modify_argument():
    image = Image.new("RGBA", (3, 2), (9, 8, 7, 6))
    read_image(image, ImageShape(1, 5, 5))
    assert image == Image.new("RGBA", (3, 2), (9, 8, 7, 6))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF"])
def test_read_image_detects_format_by_content(tmp_path, file_format):
    content = encode_image(Image.new("RGB", (8, 4), "white"), file_format)
    (tmp_path / "wrong.TXT").write_bytes(content)
    assert has_image_signature(content[:SIGNATURE_BYTES])
    assert read_mean_color(tmp_path / "wrong.TXT") == [255, 255, 255]


@pytest.mark.parametrize("text", [b"", b"BMW, Audi, Volvo\n", b"P100 results\n", b"GIFs I like\n"])
def test_has_image_signature_rejects_text(text):
    assert not has_image_signature(text)


def encode_png_with_declared_size(side):
    header = struct.pack(">IIBB3x", side, side, 8, 0)
    return build_png([(b"IHDR", header), (b"IDAT", zlib.compress(bytes(2)))])


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        pytest.param(b"", "not an image", id="empty"),
        pytest.param(b"<html>Not found</html>", "not an image", id="html"),
        pytest.param(encode_image(NOISE, "EPS"), "not an image", id="postscript"),
        pytest.param(encode_image(NOISE)[:-500], "truncated", id="truncated png"),
        pytest.param(encode_image(NOISE, "JPEG")[:-500], "truncated", id="truncated jpeg"),
        pytest.param(encode_png_with_declared_size(9_000), "more than 80,000,000 pixels", id="over MAX_PIXELS"),
        pytest.param(encode_png_with_declared_size(100_000), "more than 80,000,000 pixels", id="over Pillow's limit"),
        pytest.param(encode_image(make_photo(400, 320), "JPEG")[:-500], "truncated", id="truncated large jpeg"),
        pytest.param(encode_image(NOISE, "JPEG")[:20], "truncated", id="truncated header"),
        pytest.param(make_grayscale_tiff(np.float32([0, np.nan])), "NaN", id="nan"),
        pytest.param(make_grayscale_tiff(np.float64([0, 1])), "unsupported TIFF", id="64 bits"),
        pytest.param(HEIC, "HEIC.*JPEG", id="heic"),
    ],
)
def test_read_image_error_names_path_and_reason(tmp_path, content, expected_reason):
    path = tmp_path / "bad.png"
    path.write_bytes(content)
    with pytest.raises(ImageDecodeError, match=expected_reason) as error:
        read_image(path, ImageShape(3, 8, 8))
    assert str(path) in str(error.value)


def test_decode_error_for_missing_file_is_picklable(tmp_path):
    with pytest.raises(ImageDecodeError) as error:
        decode_image(tmp_path / "missing.png")
    expected = f"Cannot read {tmp_path / 'missing.png'}: no such file or directory."
    assert str(pickle.loads(pickle.dumps(error.value))) == expected


VALID_FILES = [
    encode_image(make_photo(40, 32), file_format, exif=make_exif_orientation(6))
    for file_format in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(VALID_FILES), st.dictionaries(st.integers(0, 200), st.integers(0, 255), min_size=1, max_size=3))
def test_read_and_hash_image_with_corrupt_bytes_raises_only_decode_error(valid_file, replacements):
    content = bytes(replacements.get(index, byte) for index, byte in enumerate(valid_file))
    with suppress(ImageDecodeError):
        assert read_and_hash_image(content, (4, 4), 3)[0].shape == (3, 4, 4)
