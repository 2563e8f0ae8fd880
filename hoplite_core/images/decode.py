"""The only image decoder, so that a file gives the same pixels at ingest as on a consumer's machine.

Every function that takes a source raises `ImageDecodeError` if it cannot be read or decoded.
"""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, UnidentifiedImageError
from PIL.ImageCms import ImageCmsTransform
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from hoplite_core.images.bit_depth import apply_default_scaling, scale_image
from hoplite_core.images.color import build_srgb_transform
from hoplite_core.images.formats import FORMATS, SIGNATURE_BYTES, describe_unidentified_file
from hoplite_core.images.hashing import hash_jpeg, hash_pixels
from hoplite_core.images.pixel_ranges import PixelRanges
from hoplite_core.images.raw_samples import RawSamples, has_unread_16_bit_samples, read_raw_samples
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import HeightWidth, ImageDecodeError, ImageShape

MAX_PIXELS = 80_000_000

_BACKGROUND_COLOR = "white"
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale as long as its sides stay this many times the target size.
_MIN_JPEG_OVERSAMPLING = 3
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)

ImageSource = Path | bytes | Image.Image


class _LoadedImage(NamedTuple):
    image: Image.Image  # oriented, opaque and 8-bit, but still in the file's color space
    orientation: int
    srgb_transform: ImageCmsTransform | None
    raw_samples: RawSamples | None


def read_image(
    source: ImageSource,
    shape: ImageShape,
    preprocessing: ResizeAndCrop | None = None,
    pixel_ranges: PixelRanges | None = None,
) -> NDArray[np.uint8]:
    """Decode `source` and resize the image to the model input `shape`.

    Args:
        source: A path, the content of a file, or a PIL image.
        shape: The (channels, height, width) of the result, with 1 or 3 channels.
        preprocessing: A resize and crop. If None, the whole image is resized bilinearly.
        pixel_ranges: The scaling of samples with more than 8 bits. If None, the default scaling applies.

    Returns:
        The uint8 pixels, CHW.

    Raises:
        ImageDecodeError: The source is missing, corrupt, too large or in an unsupported format.
    """
    target_size = None if preprocessing else shape[1:]
    return resize_image(decode_image(source, target_size, pixel_ranges), shape, preprocessing)


def read_and_hash_image(
    source: bytes | Image.Image,
    size: HeightWidth,
    channels: int | None = None,
    preprocessing: ResizeAndCrop | None = None,
    pixel_ranges: PixelRanges | None = None,
) -> tuple[NDArray[np.uint8], str]:
    """Return the pixels that `read_image` gives, and a content hash that depends only on `source`.

    If `channels` is None, the result has 1 channel if the image is grayscale, and otherwise 3.
    """
    with _open_image(source) as opened:
        loaded = _load_image(opened, None if preprocessing else size, pixel_ranges)
        if isinstance(source, bytes) and isinstance(opened, JpegImageFile):
            content_hash = hash_jpeg(source, loaded.orientation)
        elif loaded.raw_samples:
            content_hash = _hash_high_depth_image(opened, loaded.raw_samples)
        else:
            content_hash = hash_pixels(loaded.image.mode, loaded.image.size, loaded.image.tobytes())
        image = _convert_to_srgb(loaded)
    shape = ImageShape(channels or (1 if image.mode == "L" else 3), *size)
    return resize_image(image, shape, preprocessing), content_hash


def decode_image(
    source: ImageSource, target_size: HeightWidth | None = None, pixel_ranges: PixelRanges | None = None
) -> Image.Image:
    """Decode `source` to an opaque 8-bit sRGB image with the EXIF orientation applied, as a viewer does.

    Args:
        source: A path, the content of a file, or a PIL image.
        target_size: The (height, width) that the caller will resize to. A much larger JPEG is decoded at reduced scale.
        pixel_ranges: The scaling of samples with more than 8 bits. If None, the default scaling applies.

    Returns:
        An image without metadata, in mode L if every pixel is gray, and otherwise in mode RGB.

    Raises:
        ImageDecodeError: The source is missing, corrupt, too large or in an unsupported format.
    """
    with _open_image(source) as opened:
        image = _convert_to_srgb(_load_image(opened, target_size, pixel_ranges))
        if image.info or image.format:  # decoding the result again must not reapply the orientation or the profile
            image = image.copy()
            image.info = {}
        return image


def decode_raw_samples(source: ImageSource) -> RawSamples | None:
    """Return the unscaled samples of `source`, or None without decoding if `PixelRanges` does not apply."""
    with _open_image(source) as image:
        check_pixel_count(image.width * image.height)
        return read_raw_samples(image)


def count_pixels(source: ImageSource) -> int:
    """Return width times height of `source`, reading only the header."""
    with _open_image(source) as image:
        return image.width * image.height


def check_pixel_count(pixel_count: int) -> None:
    """Raise `ImageDecodeError` if one image's `pixel_count` is 0 or exceeds `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise ImageDecodeError(_describe_error(Image.DecompressionBombError()))
    if not pixel_count:
        raise ImageDecodeError("the image has no pixels")


def read_oriented_size(source: ImageSource) -> HeightWidth:
    """Return the size of `decode_image(source)`, from the header if the format allows."""
    with _open_image(source) as image:
        # Pillow applies the orientation of a TIFF itself.
        if image.format != "TIFF" and _read_exif_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS:
            return image.width, image.height
        return image.height, image.width


def resize_image(
    image: Image.Image, shape: ImageShape, preprocessing: Callable[[Image.Image], Image.Image] | None = None
) -> NDArray[np.uint8]:
    """Apply `preprocessing` to the decoded `image`, and resize the result bilinearly to a CHW array of `shape`."""
    if isinstance(preprocessing, ResizeAndCrop) and math.prod(preprocessing.compute_resized_size(image)) > MAX_PIXELS:
        raise ImageDecodeError(f"the aspect ratio of {image.width}x{image.height} is too extreme to resize; crop it")
    if shape.channels == 1 and image.mode != "L":
        image = image.convert("L")
    if preprocessing:
        image = preprocessing(image)
    if image.size != (shape.width, shape.height):
        image = image.resize((shape.width, shape.height), Image.Resampling.BILINEAR)
    pixels = np.empty(shape, np.uint8)  # the assignment broadcasts a grayscale image to 3 channels
    pixels[:] = np.frombuffer(image.tobytes(), np.uint8).reshape(shape.height, shape.width, -1).transpose(2, 0, 1)
    return pixels


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open `source`, and convert any exception, including one from the `with` block, to `ImageDecodeError`."""
    try:
        if isinstance(source, ImageFile) and source.fp and _is_modified_by_loading(source) and not source.tell():
            # Reopen an image that is not loaded yet: it then decodes like its file, and the caller's is not modified.
            source.fp.seek(0)
            yield _open_file(source.fp)
        elif isinstance(source, Image.Image):
            yield source
        else:
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                yield _open_file(file)
    except Exception as error:  # on corrupt files Pillow's parsers raise anything from SyntaxError to struct.error
        name = str(source) if isinstance(source, Path) else "the image"
        raise ImageDecodeError(_describe_error(error), name) from error


def _is_modified_by_loading(image: ImageFile) -> bool:
    return bool(isinstance(image, JpegImageFile) and image.tile) or has_unread_16_bit_samples(image)


def _open_file(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        raise ImageDecodeError(describe_unidentified_file(file.read(SIGNATURE_BYTES))) from None


def _load_image(image: Image.Image, target_size: HeightWidth | None, pixel_ranges: PixelRanges | None) -> _LoadedImage:
    check_pixel_count(image.width * image.height)
    samples = read_raw_samples(image)
    source_box = None
    if target_size and isinstance(image, JpegImageFile) and not image.tell():
        min_side = _MIN_JPEG_OVERSAMPLING * max(target_size)  # for both axes, because the orientation may swap them
        if draft := image.draft(None, (min_side, min_side)):
            _, source_box = draft
    image.load()
    orientation = _read_exif_orientation(image)
    profile = image.info.get("icc_profile")
    if source_box and source_box[2:] != image.size:  # at reduced scale, the last row and column include padding
        image = image.resize(image.size, Image.Resampling.BICUBIC, source_box)
    image = scale_image(image, samples, pixel_ranges) if samples and pixel_ranges else apply_default_scaling(image)
    image = _remove_transparency(image)
    if orientation in _TRANSPOSE_BY_EXIF_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_EXIF_ORIENTATION[orientation])
    srgb_transform = build_srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    return _LoadedImage(_merge_equal_channels(image), orientation, srgb_transform, samples)


def _hash_high_depth_image(image: Image.Image, samples: RawSamples) -> str:
    """Hash `image` under the default scaling, or hash `samples` if that scaling maps distinct values to one color.

    The pixel range is not used, so that an image keeps its split when the range changes.
    """
    scaled = _load_image(image, target_size=None, pixel_ranges=None).image
    if scaled.getcolors(1) and samples.values.min() != samples.values.max():
        return hash_pixels(samples.values.dtype.name, image.size, samples.values.tobytes())
    return hash_pixels(scaled.mode, scaled.size, scaled.tobytes())


def _read_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or 1.

    Unlike `ImageOps.exif_transpose`, this tolerates corrupt EXIF data.
    """
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation) if image.info else None
        return int(orientation) if orientation in _TRANSPOSE_BY_EXIF_ORIENTATION else 1
    except Exception:
        return 1


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` on the background color, and convert it to the mode of its ICC profile: L, RGB or CMYK."""
    if image.mode == "CMYK":
        mode = "CMYK"
    elif Image.getmodebase(image.mode) == "L":
        mode = "L"
    else:
        mode = "RGB"
    if image.has_transparency_data:
        if image.mode == "La":  # Pillow converts premultiplied La only to LA
            image = image.convert("LA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND_COLOR), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _convert_to_srgb(loaded: _LoadedImage) -> Image.Image:
    image = loaded.image
    transform = loaded.srgb_transform
    if image.mode == "L" and transform:  # a lookup table keeps the image gray, which per-channel rounding would not
        ramp = Image.frombytes("L", (256, 1), bytes(range(256))).convert(transform.input_mode)
        return image.point(transform.apply(ramp).convert("L").tobytes())
    if transform:
        return _merge_equal_channels(transform.apply(image))
    return _merge_equal_channels(image.convert("RGB")) if image.mode == "CMYK" else image


def _merge_equal_channels(image: Image.Image) -> Image.Image:
    """Return an RGB `image` in mode L if its channels are identical, and any other `image` unchanged."""
    if image.mode != "RGB":
        return image
    center_pixel = image.getpixel((image.width // 2, image.height // 2))
    if isinstance(center_pixel, tuple) and min(center_pixel) != max(center_pixel):  # fast path for color images
        return image
    red, green, blue = image.split()
    return red if all(ImageChops.difference(red, channel).getbbox() is None for channel in (green, blue)) else image


def _describe_error(error: Exception) -> str:
    match error:
        case ImageDecodeError():
            return error.reason
        case Image.DecompressionBombError():
            return f"the image has more than {MAX_PIXELS:,} pixels; downscale it"
        case MemoryError():
            return "out of memory while decoding"
        case OSError(strerror=str(cause)):
            return cause.lower()
        case _:
            return f"corrupt or truncated file ({error})"
