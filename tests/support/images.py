"""Image files and ICC profiles for tests, built from the specifications where Pillow cannot write them."""

import io
import itertools
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64)  # the header of an iPhone photo

_D50_WHITE_POINT = (0.9642, 1.0, 0.8249)
_TIFF_HEADER_BYTES = 8
_TIFF_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3}


def encode_image(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def make_exif_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def make_photo(width, height, seed=0):
    """Return an RGB image of smooth color gradients with added noise."""
    generator = np.random.default_rng(seed)
    gradients = Image.fromarray(generator.integers(0, 236, (6, 6, 3), dtype=np.uint8)).resize((width, height))
    noise = generator.integers(0, 20, (height, width, 1), dtype=np.uint8)
    return Image.fromarray(np.minimum(np.asarray(gradients), 235) + noise)


def build_png(chunks):
    """Return a PNG of the (type, data) pairs `chunks`, followed by IEND."""
    content = b"\x89PNG\r\n\x1a\n"
    for chunk_type, data in [*chunks, (b"IEND", b"")]:
        content += len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)
    return content


def build_tiff(strip, tags):
    """Return a little-endian TIFF with one `strip` of image data. The values of `tags` are stored as LONG."""
    tags = tags | {TiffImagePlugin.STRIPOFFSETS: _TIFF_HEADER_BYTES, TiffImagePlugin.STRIPBYTECOUNTS: len(strip)}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items())]
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return b"II*\0" + struct.pack("<I", _TIFF_HEADER_BYTES + len(strip)) + strip + directory


def make_grayscale_tiff(row, bits=None, white_is_zero=False):
    """Return a TIFF of one `row`, with the sample format of its dtype. `bits` overrides the bits per sample."""
    bits = bits or 8 * row.itemsize
    tags = {
        TiffImagePlugin.IMAGEWIDTH: 8 * row.nbytes // bits,
        TiffImagePlugin.IMAGELENGTH: 1,
        TiffImagePlugin.BITSPERSAMPLE: bits,
        TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 0 if white_is_zero else 1,
        TiffImagePlugin.SAMPLEFORMAT: _TIFF_SAMPLE_FORMATS[row.dtype.kind],
    }
    return build_tiff(row.tobytes(), tags)


def _encode_fixed_point(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _encode_xyz(xyz):
    return b"XYZ \0\0\0\0" + _encode_fixed_point(*xyz)


def _encode_gamma_curve(exponent):
    return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(exponent * 256))


def _build_profile(device_class, color_space, connection_space, tags):
    tags = tags | {b"wtpt": _encode_xyz(_D50_WHITE_POINT)}
    tag_table = struct.pack(">I", len(tags))
    body_offset = 132 + 12 * len(tags)
    body = b""
    for name, content in tags.items():
        tag_table += struct.pack(">4sII", name, body_offset + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", body_offset + len(body), 0x02400000, device_class, color_space, connection_space, b"acsp"
    )
    return (header + _encode_fixed_point(*_D50_WHITE_POINT)).ljust(128, b"\0") + tag_table + body


def _build_rgb_profile(primaries, curve):
    tags = {name: _encode_xyz(xyz) for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True)}
    return _build_profile(b"mntr", b"RGB ", b"XYZ ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve))


def _build_neutral_cmyk_profile():
    """Return a printer profile with four neutral inks: cyan alone gives L* = 60, and any other ink gives black."""
    grid = b""
    for cyan, *other_inks in itertools.product((0, 1), repeat=4):
        if any(other_inks):
            lightness = 0
        elif cyan:
            lightness = 153
        else:
            lightness = 255
        grid += bytes([lightness, 128, 128])
    identity_curve = bytes(range(256))
    header = b"mft1\0\0\0\0\x04\x03\x02\0" + _encode_fixed_point(*np.eye(3).ravel())
    lookup_table = header + identity_curve * 4 + grid + identity_curve * 3
    return _build_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": lookup_table})


_SRGB_CURVE = b"para\0\0\0\0\0\x03\0\0" + _encode_fixed_point(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
DISPLAY_P3 = _build_rgb_profile(
    [(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)], _SRGB_CURVE
)
ADOBE_RGB = _build_rgb_profile(
    [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)], _encode_gamma_curve(2.2)
)
SRGB = _build_rgb_profile([(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)], _SRGB_CURVE)
LINEAR_GRAY = _build_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _encode_gamma_curve(1)})
NEUTRAL_CMYK = _build_neutral_cmyk_profile()
