"""The supported image formats and their file signatures."""

import re

SIGNATURE_BYTES = 16

# An allowlist: Pillow supports many more formats, some through external programs such as Ghostscript.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",  # also MPO
    "PNG": rb"\x89PNG",
    "PPM": rb"P[1-6]\s",
    "BMP": rb"BM....\0\0",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
}
FORMATS = tuple(_SIGNATURES)
# HEIC is recognized only for the error message. Its maintained decoders ship with GPL code.
_HEIC_SIGNATURE = rb"....ftyp(?:he[iv][cxms]|m[is]f1)"
_SIGNATURE_PATTERN = re.compile(
    b"|".join(
        b"(?P<%b>%b)" % (name.encode(), signature)
        for name, signature in (_SIGNATURES | {"HEIC": _HEIC_SIGNATURE}).items()
    ),
    re.DOTALL,
)


def has_image_signature(first_bytes: bytes) -> bool:
    """Return whether `first_bytes`, the first `SIGNATURE_BYTES` of a file, match an image format's signature."""
    return _SIGNATURE_PATTERN.match(first_bytes) is not None


def describe_unidentified_file(first_bytes: bytes) -> str:
    """Return the reason why Pillow cannot identify a file that starts with `first_bytes`."""
    match = _SIGNATURE_PATTERN.match(first_bytes)
    if match is None:
        return f"not an image in a supported format ({', '.join(FORMATS)})"
    if match.lastgroup == "HEIC":
        return "HEIC is not supported; export it as JPEG"
    return f"corrupt, truncated or unsupported {match.lastgroup} file; save it again with 8 bits per channel"
