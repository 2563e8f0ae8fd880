"""The options that specify a third-party model's weights and preprocessing, shared by `audit` and `add`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.types import MAX_SIDE_PIXELS, ImageSize
from hoplite_core.threats import parse_eps
from hoplite_core.utils.filesystem import exists, is_dir


def parse_name_list(text: str) -> list[str]:
    """Split a comma-separated list, ignoring whitespace and empty items."""
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_channel_values(text: str) -> list[float]:
    try:
        return [parse_eps(value) for value in text.strip("[]()").split(",")]
    except UsageError:
        raise ValueError(f"expected one number or one per channel, such as 0.5,0.5,0.5, got {text!r}.") from None


def _parse_resize(text: str) -> int | ImageSize:
    if match := re.fullmatch(r"([0-9]{1,4})(?:x([0-9]{1,4}))?", text):
        width = int(match[1])
        height = int(match[2] or match[1])
        if all(0 < side <= MAX_SIDE_PIXELS for side in (width, height)):
            return ImageSize(height, width) if match[2] else width
    raise ValueError(f"expected N or WIDTHxHEIGHT, from 1 to {MAX_SIDE_PIXELS} pixels, got {text!r}.")


def _parse_crop(text: str) -> ImageSize:
    size = _parse_resize(text)
    return ImageSize(size, size) if isinstance(size, int) else size


def _parse_classes(text: str) -> list[str]:
    """Parse `text` as comma-separated class names or, if it has no comma, read the names from the file at `text`.

    A model has at least two classes, so a list always has a comma.
    """
    from hoplite_core.datasets.class_names import read_ordered_class_names
    from hoplite_core.datasets.source_files import make_standalone_file

    if "," in text:
        return parse_name_list(text)
    path = Path(text)
    if not exists(path) or is_dir(path):
        raise ValueError(f"expected a list such as cat,dog or a text file of class names, got {text!r}.")
    try:
        return read_ordered_class_names(make_standalone_file(path))
    except HopliteError as error:
        raise ValueError(str(error)) from None


_MODEL_OPTIONS = (
    click.option(
        "--weights",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A safetensors file or a state dict, for module:callable or timm/NAME.",
    ),
    click.option(
        "--mean",
        type=_parse_channel_values,
        metavar="M[,M,M]",
        help="The mean to subtract from pixels in [0, 1].  [default: from the model's metadata, or 0]",
    ),
    click.option(
        "--std",
        type=_parse_channel_values,
        metavar="S[,S,S]",
        help="The standard deviation to divide by; 1/255 gives pixels from 0 to 255.  "
        "[default: from the model's metadata, or 1]",
    ),
    click.option(
        "--channel-order",
        type=click.Choice(["rgb", "bgr"], case_sensitive=False),
        help="The channel order of the model's input, --mean and --std.  [default: from the model's metadata, or rgb]",
    ),
    click.option(
        "--resize",
        type=_parse_resize,
        metavar="N|WxH",
        help="Resize images to this size. With a crop, N is the length of the shorter side.",
    ),
    click.option("--crop", type=_parse_crop, metavar="N|WxH", help="Center-crop images to this size after resizing."),
    click.option(
        "--interpolation",
        type=click.Choice(["nearest", "bilinear", "bicubic", "lanczos"], case_sensitive=False),
        help="The interpolation of --resize.  [default: bilinear]",
    ),
    click.option(
        "--classes", type=_parse_classes, metavar="A,B|FILE", help="The class of each of the model's outputs, in order."
    ),
)


def add_model_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the model options to `command`. Their parameter names match the fields of `AuditOptions`."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


@contextmanager
def redirect_output_to_stderr() -> Iterator[None]:
    """Send progress, warnings and whatever the model's code prints to stderr, so that stdout has only the result."""
    from hoplite.cli.progress import show_progress
    from hoplite_core.audit import warning_collector

    with show_progress(warning_collector.logger), redirect_stdout(sys.stderr):
        yield
