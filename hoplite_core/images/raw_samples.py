"""Reading the unscaled samples of an image of more than 8 bits, and the bit depth that its file declares."""

import os
import struct
import sys
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT, TiffImageFile

from hoplite_core.images.formats import FORMATS
from hoplite_core.images.pixel_ranges import COMMON_BIT_DEPTHS, FULL_UINT16_RANGE, ValueRange

_MAX_SAMPLE_VALUE_TAG = 281
_SAMPLE_FORMAT_UNSIGNED = (1,)
_SEPARATE_PLANES = 2  # a value of TIFF's PlanarConfiguration tag
_PNG_SIGNATURE_BYTES = 8
_PNG_CRC_BYTES = 4
_PNG_CHUNK_HEADER = struct.Struct(">I4s")
# Pillow keeps only the high byte of a 16-bit color sample. Under the opposite byte order it keeps the low byte.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_GRAY_ALPHA_RAW_MODE = "LA;16B"
_LOW_BYTE_RAW_MODES = {_GRAY_ALPHA_RAW_MODE: "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, opposite in _OPPOSITE_BYTE_ORDER.items()
}


class RawSamples(NamedTuple):
    """The unscaled samples of an image, and the range that its file declares."""

    values: NDArray[Any]  # HW or HWC, without alpha
    declared_range: ValueRange | None = None


def read_raw_samples(image: Image.Image) -> RawSamples | None:
    """Read the unscaled samples of `image`.

    Return None if `image` has 8 bits, or a native depth such as a 12-bit TIFF's or a PGM file's maxval.
    Call this before `image.load()`, which discards a PNG's header and the low bytes of color samples.
    """
    is_grayscale = image.mode.startswith(("I", "F"))
    if not (is_grayscale or has_unread_16_bit_samples(image)) or _has_native_depth(image):
        return None
    significant_bits = _read_significant_bits(image)
    values = _read_grayscale_samples(image) if is_grayscale else _read_color_samples(image)
    if values.dtype != np.uint16:
        return RawSamples(values)
    if significant_bits:
        return RawSamples(values, _infer_png_range(values, significant_bits))
    declared_max = _get_max_sample_value(image)
    return RawSamples(values, (0, declared_max) if declared_max and int(values.max()) <= declared_max else None)


def has_unread_16_bit_samples(image: Image.Image) -> bool:
    """Return whether `image` is an open 16-bit file that has not been loaded."""
    if not (isinstance(image, ImageFile) and image.format in FORMATS and image.fp and image.tile):
        return False
    return image.mode.startswith("I") or _get_raw_mode(image) in _LOW_BYTE_RAW_MODES


def is_unsigned_tiff(image: Image.Image) -> bool:
    """Return whether `image` is a TIFF of unsigned samples. Pillow loads 32-bit ones as signed."""
    if not isinstance(image, TiffImageFile):
        return False
    return bool(image.tag_v2.get(SAMPLEFORMAT, _SAMPLE_FORMAT_UNSIGNED) == _SAMPLE_FORMAT_UNSIGNED)


def _get_raw_mode(image: ImageFile) -> object:
    arguments = image.tile[0].args
    return arguments[0] if isinstance(arguments, tuple) and arguments else arguments


def _has_native_depth(image: Image.Image) -> bool:
    if isinstance(image, TiffImageFile):
        return bool(image.tag_v2[BITSPERSAMPLE][0] == 12)
    if isinstance(image, ImageFile) and image.format == "PPM" and image.mode == "I":
        return not image.tile or image.tile[0].codec_name != "raw"  # "raw" is for a maxval of 65535
    return False


def _read_grayscale_samples(image: Image.Image) -> NDArray[Any]:
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        return values.astype(np.uint16)
    if is_unsigned_tiff(image):
        return values.view(np.uint32)
    return values


def _read_color_samples(image: Image.Image) -> NDArray[np.uint16]:
    assert isinstance(image, ImageFile)
    assert image.fp
    low_bytes: NDArray[np.uint8] = np.zeros(1, np.uint8)
    # For separate planes, Pillow ignores the raw mode.
    if not (isinstance(image, TiffImageFile) and image.tag_v2.get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES):
        raw_mode = str(_get_raw_mode(image))
        low_byte_mode = _LOW_BYTE_RAW_MODES[raw_mode]
        reopened = Image.open(image.fp, formats=[str(image.format)])
        reopened.seek(image.tell())
        reopened.tile = [
            tile._replace(args=(low_byte_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else low_byte_mode)
            for tile in reopened.tile
        ]
        bands = slice(1, 2) if raw_mode == _GRAY_ALPHA_RAW_MODE else slice(3)
        low_bytes = np.asarray(reopened)[..., bands]
    values: NDArray[np.uint16] = np.asarray(image)[..., :3].astype(np.uint16) << 8 | low_bytes
    return values


def _get_max_sample_value(image: Image.Image) -> int | None:
    """Return the TIFF MaxSampleValue of `image` if the value matches a common bit depth, or else None.

    Some writers store the image's maximum in that tag.
    """
    declared = image.tag_v2.get(_MAX_SAMPLE_VALUE_TAG) if isinstance(image, TiffImageFile) else None
    declared = max(declared) if isinstance(declared, tuple) else declared
    return next((2**depth - 1 for depth in COMMON_BIT_DEPTHS[:-1] if declared == 2**depth - 1), None)


def _read_significant_bits(image: Image.Image) -> int | None:
    """Return the bit depth in the PNG sBIT chunk of `image` if below 16, or else None. Pillow skips that chunk."""
    if not (isinstance(image, ImageFile) and image.format == "PNG" and image.fp and image.tile):
        return None
    depth = _read_first_chunk_byte(image.fp, b"sBIT")
    return depth if depth and depth < 16 else None


def _read_first_chunk_byte(file: IO[bytes], chunk_type: bytes) -> int | None:
    file.seek(_PNG_SIGNATURE_BYTES)
    while len(header := file.read(_PNG_CHUNK_HEADER.size)) == _PNG_CHUNK_HEADER.size:
        length, actual_type = _PNG_CHUNK_HEADER.unpack(header)
        if actual_type == b"IDAT":
            break
        if actual_type == chunk_type and length:
            return file.read(1)[0]
        file.seek(length + _PNG_CRC_BYTES, os.SEEK_CUR)
    return None


def _infer_png_range(values: NDArray[np.uint16], depth: int) -> ValueRange | None:
    """Return the range of the `values` of a PNG that declares `depth` significant bits, or None if ambiguous.

    The PNG standard requires such samples to be widened to 16 bits, but many cameras store them unscaled.
    """
    declared_max = 2**depth - 1
    if int(values.max()) > declared_max:
        return FULL_UINT16_RANGE
    original = values >> (16 - depth)
    if np.array_equal(original << (16 - depth), values):
        return None  # either a dark image that was widened with zeros, or unscaled samples with coarse steps
    is_widened = np.abs(original * np.float32(FULL_UINT16_RANGE[1] / declared_max) - values).max() <= 1
    return FULL_UINT16_RANGE if is_widened else (0, declared_max)
