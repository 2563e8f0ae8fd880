"""The content hash of an image.

The algorithms are frozen: split tables are keyed by this hash, so any change would let images change split.
"""

import hashlib
import re
from collections.abc import Iterator

_HASH_HEX_DIGITS = 32
# Within a JPEG scan, 0xFF is followed only by a stuffed zero, a restart marker or more padding.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd8\xff]")
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = 0xD9
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}  # application segments and comments


def hash_pixels(mode: str, size: tuple[int, int], pixels: bytes) -> str:
    """Hash `mode`, `size` and the decoded `pixels`. As in `Image.frombytes`, `size` is (width, height)."""
    digest = hashlib.sha256(f"{mode} {size[0]}x{size[1]} ".encode())
    digest.update(pixels)
    return digest.hexdigest()[:_HASH_HEX_DIGITS]


def hash_jpeg(content: bytes, orientation: int) -> str:
    """Hash the compressed image data in the JPEG `content`, and the EXIF `orientation`.

    The decoded pixels are unsuitable, because they depend on the decoding scale and on the version of libjpeg.
    """
    digest = hashlib.sha256(f"JPEG {orientation} ".encode())
    for segment in _iter_image_segments(content):
        digest.update(segment)
    return digest.hexdigest()[:_HASH_HEX_DIGITS]


def _iter_image_segments(content: bytes) -> Iterator[memoryview]:
    """Yield the tables and scans of the first image in `content`.

    Phones append previews, depth maps and videos after that image.
    """
    marker = _MARKER.search(content)
    while marker and (marker_code := marker[0][1]) != _END_OF_IMAGE:
        start = marker.start()
        end = marker.end() + int.from_bytes(content[start + 2 : start + 4])
        marker = _MARKER.search(content, end)
        if marker_code == _START_OF_SCAN:
            end = marker.start() if marker else len(content)
        if marker_code not in _METADATA_MARKERS:
            yield memoryview(content)[start:end]
