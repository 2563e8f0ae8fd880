"""One directory for each class, as in torchvision's `ImageFolder`.

The path of an image is `[wrappers/][split/]class/image` or `[wrappers/]class/split/image`. Directories whose names
describe storage, such as shards, batches and dates, are not classes.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.names import format_truncated_list, infer_split
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.errors import HopliteError

DESCRIPTION = "a directory of images for each class"

_GENERIC_NAMES = {"image", "images", "img", "imgs", "photos", "pictures"}
_STORAGE_NAME = re.compile(
    r"(.*[-_ ])?(shard|batch|chunk|fold)[-_ ]?[0-9]+([-_]of[-_][0-9]+)?"
    r"|(images|imgs|data|dataset|archive)[-_ ]?[0-9]+"
    r"|(part|train|val|validation|test)[-_][0-9]{4,}"
    r"|(19|20)[0-9]{2}[-_.]?(0[1-9]|1[0-2])[-_.]?(0[1-9]|[12][0-9]|3[01])([-_ T][-_:.0-9]+)?",
    re.IGNORECASE,
)
# These can also be classes, such as machine parts or days of growth.
_POSSIBLE_STORAGE_NAME = re.compile(
    r"(part|set|subset|split|group|folder|dir|volume|upload|export|task|job|run|session|site|cam|camera|video|day|week)"
    r"([-_ ]?[0-9]+|[-_ ][a-z])|.+[-_]0[0-9]{4,}|(19|20)[0-9]{2}[-_](0[1-9]|1[0-2])|jpegimages",
    re.IGNORECASE,
)
_OPAQUE_NAME = re.compile(r"[a-z0-9]{1,2}|[0-9]+", re.IGNORECASE)
_SHARD_ARCHIVE_NAME = re.compile(r"(.*[-_])?0[0-9]{4,}\.tar(\.\w+)?")  # as in WebDataset
_SEGMENTATION_IMAGE_NAMES = {"images", "imgs", "jpegimages"}
_SEGMENTATION_MASK_NAMES = {"masks", "labels", "annotations", "segmentationclass", "segmentations", "trimaps"}


class _Directory(NamedTuple):
    container: Path
    names: tuple[str, ...]

    @classmethod
    def from_file(cls, file: SourceFile) -> _Directory:
        return cls(file.container, file.directories)


class _ClassInfo(NamedTuple):
    """The interpretation of a directory of images as a class."""

    label: str
    split: Split | None
    parent: tuple[str, ...]


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the `files` in every directory that contains an image, so that non-image files are reported."""
    image_directories: set[_Directory] = set()
    for file in files:
        directory = _Directory.from_file(file)
        if directory not in image_directories and file.is_image():
            image_directories.add(directory)
    return [file for file in files if _Directory.from_file(file) in image_directories]


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample | DataIssue]]:
    """Yield a sample for each of `files` in a class directory, and a `DataIssue` for every other image.

    Raises:
        HopliteError: The class directories are ambiguous, or have storage names.
    """
    first_files = {_Directory.from_file(file): file for file in reversed(files)}
    classes = _drop_unlabelled_directories(_interpret_directories(first_files))
    _reject_ambiguous_parents(classes, first_files)
    _reject_storage_labels({first_files[directory]: info.label for directory, info in classes.items()})
    for file in files:
        if info := classes.get(_Directory.from_file(file)):
            yield file, Sample.from_file(file, info.label, info.split)
        elif file.is_image():
            yield file, DataIssue(file.path, "no label: it is not in a class directory")


def infer_directory_labels(images: Sequence[SourceFile]) -> dict[SourceFile, str]:
    """Return the label of each of `images` whose directory could be a class. The directories need not be siblings."""
    classes = _interpret_directories({_Directory.from_file(image) for image in images})
    # Under `train/`, a directory `train` is a class if it has siblings such as `bus` and `car`.
    class_parents = {info.parent for info in classes.values() if info.split and not _is_generic_name(info.label)}
    labels = {
        directory: info.label
        for directory, info in classes.items()
        if info.parent in class_parents or not _is_generic_name(info.label)
    }
    if not labels:
        return {}
    return {image: label for image in images if (label := labels.get(_Directory.from_file(image)))}


def has_storage_labels(labels: Mapping[SourceFile, str]) -> bool:
    """Return whether the directory `labels` are shard, batch or date names, or a segmentation's images and masks."""
    pairs = {(file.container.name, label) for file, label in labels.items()}
    if pairs and all(_SHARD_ARCHIVE_NAME.fullmatch(name) and name.startswith(f"{label}.") for name, label in pairs):
        return True
    names = set(labels.values())
    lowercase_names = {name.lower() for name in names}
    if lowercase_names & _SEGMENTATION_IMAGE_NAMES and lowercase_names & _SEGMENTATION_MASK_NAMES:
        return True
    return 2 * sum(_STORAGE_NAME.fullmatch(name) is not None for name in names) > len(names)


def are_possible_storage_names(names: Collection[str]) -> bool:
    """Return whether `names`, such as `part_1` and `part_2`, are classes only if no other labels exist."""
    return bool(names) and all(
        _POSSIBLE_STORAGE_NAME.fullmatch(name) or _STORAGE_NAME.fullmatch(name) for name in names
    )


def are_opaque_names(names: Collection[str]) -> bool:
    """Return whether `names` are short codes, such as `a`, `07` and `ff`, which may be buckets or classes."""
    return bool(names) and all(_OPAQUE_NAME.fullmatch(name) for name in names)


def _is_generic_name(name: str) -> bool:
    return not name or name.lower() in _GENERIC_NAMES or infer_split(name) is not None


def _interpret_directories(directories: Collection[_Directory]) -> dict[_Directory, _ClassInfo]:
    """Interpret the leaves of `directories` as classes.

    Ancestor directories are skipped: their images are typically previews.
    """
    ancestors = {(container, names[:depth]) for container, names in directories for depth in range(len(names))}
    paths = {directory: directory.names for directory in sorted(directories) if directory not in ancestors}
    if len(paths) > 1 and _have_wrapper_leaves(paths.values()):
        paths = {directory: path[:-1] for directory, path in paths.items()}
    if all(infer_split(path[-1]) for path in paths.values()):  # class/split
        return {
            directory: _ClassInfo(label=path[-2], split=infer_split(path[-1]), parent=path[:-2])
            for directory, path in paths.items()
            if len(path) > 1
        }
    return {
        directory: _ClassInfo(label=path[-1], split=infer_split(*path[:-1]), parent=path[:-1])
        for directory, path in paths.items()
    }


def _have_wrapper_leaves(paths: Collection[tuple[str, ...]]) -> bool:
    """Return whether all `paths` end like `cat/images`, or like `cat/cat`, which extracting an archive leaves."""
    if any(len(path) < 2 for path in paths):
        return False
    leaf_names = {path[-1].lower() for path in paths}
    return (len(leaf_names) == 1 and leaf_names <= _GENERIC_NAMES) or all(path[-1] == path[-2] for path in paths)


def _drop_unlabelled_directories(classes: Mapping[_Directory, _ClassInfo]) -> dict[_Directory, _ClassInfo]:
    """Remove `predict/`, `test/test/`, a flat `test/` and similar from `classes`, if there is a `train/CLASS`."""
    train_containers = {directory.container for directory, info in classes.items() if info.split == "train"}
    train_labels = {info.label for info in classes.values() if info.split in ("train", None)}

    def is_unlabelled(directory: _Directory, info: _ClassInfo) -> bool:
        if info.split:
            return bool(train_labels) and info.label not in train_labels and _is_generic_name(info.label)
        return directory.container in train_containers or bool(train_containers and infer_split(info.label))

    return {directory: info for directory, info in classes.items() if info.label and not is_unlabelled(directory, info)}


def _reject_ambiguous_parents(
    classes: Mapping[_Directory, _ClassInfo], first_files: Mapping[_Directory, SourceFile]
) -> None:
    """Raise `HopliteError` if the `classes` of one split have different parents.

    With `a/x` and `b/y`, either level could be the classes.
    """
    first_directories: dict[tuple[Path, Split | None], _Directory] = {}
    for directory, info in classes.items():
        first_directory = first_directories.setdefault((directory.container, info.split), directory)
        if classes[first_directory].parent != info.parent:
            first_file = first_files[first_directory]
            raise HopliteError(
                f"The class directories of {first_file.source} are ambiguous: it has both {first_file.path} and "
                f"{first_files[directory].path}. Put all class directories under one parent, with the images directly "
                "in them, or pass each parent as a separate source."
            )


def _reject_storage_labels(labels: Mapping[SourceFile, str]) -> None:
    if has_storage_labels(labels):
        names = format_truncated_list(set(labels.values()), max_count=3)
        raise HopliteError(
            f"Found no labels in {next(iter(labels)).source}: {names} look like storage directories, not classes. "
            "Add a labels.csv with the columns `file` and `label`, or if they are the classes, rename them."
        )
