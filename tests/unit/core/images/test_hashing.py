import hashlib

import pytest
from PIL import Image

from hoplite_core.images.decode import read_and_hash_image
from hoplite_core.images.hashing import hash_jpeg
from hoplite_core.images.transforms import ResizeAndCrop
from tests.support.images import DISPLAY_P3, SRGB, encode_image, make_exif_orientation, make_photo

PHOTO = make_photo(400, 320)
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


def compute_content_hash(source, size=(8, 8), **options):
    _, content_hash = read_and_hash_image(source, size, **options)
    return content_hash


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "input_format",
    [
        {"size": (32, 16), "channels": 1},
        {"size": (224, 224)},
        {"channels": 3, "preprocessing": ResizeAndCrop(10, (8, 8))},
    ],
)
def test_content_hash_is_independent_of_input_format(file_format, input_format):
    content = encode_image(PHOTO, file_format)
    assert compute_content_hash(content, **input_format) == compute_content_hash(content)


def test_content_hash_is_equal_for_lossless_copies():
    copies = [
        *(encode_image(PHOTO, file_format, lossless=True) for file_format in ("PNG", "BMP", "PPM", "TIFF", "WEBP")),
        encode_image(PHOTO.convert("RGBA")),
        encode_image(PHOTO, icc_profile=DISPLAY_P3),
        encode_image(PHOTO.transpose(Image.Transpose.ROTATE_90), exif=make_exif_orientation(6)),
    ]
    assert {compute_content_hash(copy) for copy in copies} == {compute_content_hash(PHOTO)}


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_content_hash_ignores_jpeg_metadata_and_appended_images(options):
    original = encode_image(PHOTO, "JPEG", **options)
    preview = encode_image(make_photo(16, 16), "JPEG")
    metadata_variants = [
        {"exif": make_exif_orientation(1)},
        {"comment": preview},
        {"icc_profile": SRGB},
        {"dpi": (300, 300)},
        {"xmp": b"<x/>"},
    ]
    copies = [
        *(encode_image(PHOTO, "JPEG", **options, **metadata) for metadata in metadata_variants),
        original + preview,
        encode_image(PHOTO, "MPO", save_all=True, append_images=[make_photo(16, 16)], **options),
    ]
    assert original not in copies
    assert {compute_content_hash(copy) for copy in copies} == {compute_content_hash(original)}


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_content_hash_changes_with_jpeg_tables_pixels_and_orientation(options):
    original = encode_image(PHOTO, "JPEG", **options)
    quantizer_offset = original.index(b"\xff\xdb") + 5
    modified_photo = PHOTO.copy()
    modified_photo.putpixel((399, 319), (255, 0, 255))
    files = [
        original,
        original[:quantizer_offset] + b"\x01" + original[quantizer_offset + 1 :],
        encode_image(modified_photo, "JPEG", **options),
        encode_image(PHOTO, "JPEG", exif=make_exif_orientation(3), **options),
    ]
    assert len({compute_content_hash(file) for file in files}) == 4


def test_hash_jpeg_is_frozen():
    """Existing split tables are keyed by this hash."""
    table = b"\xff\xdb\0\4\xff\xd9"
    scan = b"\xff\xda\0\3S" + b"a\xff\0b\xff\xd0c"
    comment = b"\xff\xfe\0\3C"
    content = b"\xff\xd8" + comment + table + scan + comment + scan + b"\xff\xd9" + table
    assert hash_jpeg(content, 6) == hashlib.sha256(b"JPEG 6 " + table + scan + scan).hexdigest()[:32]
