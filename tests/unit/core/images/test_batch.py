import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from hoplite_core.images.batch import read_and_hash_images, read_images
from hoplite_core.images.decode import read_and_hash_image, read_image
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageDecodeError, ImageShape, try_decode_image
from tests.support.images import DISPLAY_P3, build_png, encode_image, make_exif_orientation, make_photo

PHOTO = make_photo(6, 5)


def encode_scanlines(filter_type):
    return b"".join(bytes([filter_type]) + row.tobytes() for row in np.asarray(PHOTO))


def build_png_with_two_data_chunks(scanlines):
    compressed = zlib.compress(scanlines)
    header = struct.pack(">IIBB3x", PHOTO.width, PHOTO.height, 8, 2)
    return build_png([(b"IHDR", header), (b"IDAT", compressed[:9]), (b"IDAT", compressed[9:])])


FILES = [
    *(build_png_with_two_data_chunks(encode_scanlines(filter_type)) for filter_type in range(6)),  # 5 is invalid
    build_png_with_two_data_chunks(encode_scanlines(0)[:-1]),
    build_png_with_two_data_chunks(encode_scanlines(0) * 2),
    *(
        encode_image(make_photo(*size).convert(mode))
        for size in [(6, 5), (5, 6), (1, 1), (128, 128), (200, 150)]
        for mode in ("L", "RGB")
    ),
    encode_image(PHOTO.convert("L").convert("RGB"), dpi=(72, 72)),
    encode_image(Image.new("RGB", (6, 5), (9, 9, 8))),
    encode_image(PHOTO, exif=make_exif_orientation(6)),
    encode_image(PHOTO, icc_profile=DISPLAY_P3),
    encode_image(PHOTO, transparency=PHOTO.getpixel((0, 0))),
    encode_image(PHOTO, save_all=True, append_images=[make_photo(6, 5, seed=1)]),
    encode_image(PHOTO.quantize()),
    encode_image(Image.new("I;16", (2, 2))),
    encode_image(Image.new("L", (256, 256))),
    encode_image(PHOTO, "JPEG"),
    b"",
]


def convert_to_comparable_value(result):
    match result:
        case ImageDecodeError():
            return result.reason
        case (pixels, content_hash):
            return pixels.tolist(), content_hash
        case _:
            return result.tolist()


def assert_batch_matches_single_reads(sources, size, channels, preprocessing):
    expected = [
        try_decode_image(lambda source: read_and_hash_image(source, size, channels, preprocessing), source)
        for source in sources
    ]
    actual = read_and_hash_images(sources, size, channels, preprocessing)
    assert list(map(convert_to_comparable_value, actual)) == list(map(convert_to_comparable_value, expected))


@pytest.mark.parametrize("channels", [None, 1, 3])
@pytest.mark.parametrize(
    ("size", "preprocessing"), [((5, 6), None), ((8, 3), None), ((5, 6), ResizeAndCrop(9, (5, 6)))]
)
def test_read_and_hash_images_matches_single_reads(size, channels, preprocessing):
    assert_batch_matches_single_reads([*FILES, PHOTO, *FILES], size, channels, preprocessing)


@pytest.mark.filterwarnings("ignore")
def test_read_and_hash_images_with_any_byte_deleted_or_changed():
    content = encode_image(PHOTO, dpi=(72, 72))
    corrupt_files = [
        content[:index] + bytes(replacement) + content[index + 1 :]
        for index, byte in enumerate(content)
        for replacement in ([], [byte ^ 1], [byte ^ 255])
    ]
    assert_batch_matches_single_reads(corrupt_files, size=(5, 6), channels=3, preprocessing=None)


def test_read_images_matches_single_reads_of_paths_and_bytes(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(len(FILES))]
    for path, content in zip(paths, FILES, strict=True):
        path.write_bytes(content)
    sources = [*paths, tmp_path / "missing.png", *FILES]
    shape = ImageShape(3, 5, 6)

    actual = read_images(sources, shape, preprocessing=None)

    expected = [try_decode_image(lambda source: read_image(source, shape), source) for source in sources]
    assert list(map(convert_to_comparable_value, actual)) == list(map(convert_to_comparable_value, expected))
