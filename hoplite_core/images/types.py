"""Image geometry types and the decoding error. This module imports neither NumPy nor Pillow, so the CLI loads fast."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from hoplite_core.errors import HopliteError

MAX_SIDE_PIXELS = 4096  # of a resize or a crop

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
HeightWidth = tuple[int, int]


class ImageSize(NamedTuple):
    """The height and width of an image, in pixels."""

    height: int
    width: int


class ImageShape(NamedTuple):
    """The CHW shape of a model's input."""

    channels: int
    height: int
    width: int

    def to_dict(self) -> dict[str, int]:
        """Return the JSON object that reports and data cards store."""
        return {"channels": self.channels, "height": self.height, "width": self.width}

    def __str__(self) -> str:
        return f"{self.width}x{self.height} {'grayscale' if self.channels == 1 else 'RGB'}"


class ImageDecodeError(HopliteError):
    """An image that cannot be read or decoded.

    Attributes:
        reason: The cause without the file name, for reports that list the name separately.
        name: The path of the file, if it is known.
    """

    def __init__(self, reason: str, name: str = "the image") -> None:
        super().__init__(reason, name)
        self.reason = reason
        self.name = name

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


def try_decode_image[Source, Result](
    decode_function: Callable[[Source], Result], source: Source
) -> Result | ImageDecodeError:
    """Return `decode_function(source)`, or the `ImageDecodeError` that it raises."""
    try:
        return decode_function(source)
    except ImageDecodeError as error:
        return ImageDecodeError(error.reason)  # a copy without the traceback, which references the file's content
