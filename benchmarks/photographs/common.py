"""The arguments, data and formatting that the benchmarks on photographs share."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import click

_IMAGENETTE_ARCHIVE = "imagenette.zip"
_IMAGENET_VALIDATION_PREFIX = "ILSVRC2012_val_"


def add_path_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments SOURCE and DIRECTORY to `command`."""
    add_source = click.argument("source", type=click.Path(exists=True, path_type=Path, resolve_path=True))
    add_directory = click.argument("directory", type=click.Path(path_type=Path, resolve_path=True))
    return add_source(add_directory(command))


def prepare_source(source: Path, directory: Path) -> Path:
    """Return `source`, or for Imagenette a copy in `directory` whose test split is ImageNet's validation images.

    Imagenette's own splits both contain ImageNet's training images, on which the backbones were trained.
    """
    if source.name != _IMAGENETTE_ARCHIVE:
        return source
    output_directory = directory / source.stem
    if not output_directory.exists():
        temporary_directory = output_directory.with_suffix(".tmp")
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                path = PurePosixPath(member.filename)
                if path.suffix == ".JPEG":
                    split = "test" if path.name.startswith(_IMAGENET_VALIDATION_PREFIX) else "train"
                    member.filename = f"{split}/{path.parent.name}/{path.name}"
                    archive.extract(member, temporary_directory)
        temporary_directory.rename(output_directory)
    return output_directory


def format_accuracy(summary: Mapping[str, Any], kind: str) -> str:
    """Format the "clean" or "robust" accuracy in an evaluation's `summary`, with its 95% interval and n."""
    low, high = summary[f"{kind}_interval"]
    return f"{kind} {summary[f'{kind}_accuracy']:.1%} ({low:.1%} to {high:.1%}, n = {summary['images']})"
