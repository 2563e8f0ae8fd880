"""The official layout of the German Traffic Sign Recognition Benchmark, in which `GT-*.csv` tables give the labels.

Final_Training/Images/000NN/TTTTT_FFFFF.ppm     class NN, track TTTTT, frame FFFFF; listed in GT-000NN.csv
Training/000NN/TTTTT_FFFFF.ppm                  the same in GTSRB-Training_fixed.zip, which torchvision downloads
Final_Test/Images/NNNNN.ppm                     listed in GT-final_test.csv, which may be in another archive

A track is a sequence of video frames of one sign.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import PurePosixPath
from typing import NamedTuple

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.names import infer_split, parse_class_id
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.datasets.tables import read_table
from hoplite_core.errors import HopliteError

DESCRIPTION = "GTSRB's official layout"

# This excludes GT-final_test.test.csv, the competition's table without labels.
_TABLE_NAME = re.compile(r"GT-([0-9]+|final_test)\.csv", re.IGNORECASE)
_FRAME_STEM = re.compile(r"(?P<track>[0-9]+)_[0-9]+")
_SPLIT_DIRECTORIES = {"Final_Training", "Final_Test"}
_CLASS_PARENT_DIRECTORIES = {("Final_Training", "Images"), ("GTSRB", "Training")}


class _TableScope(NamedTuple):
    """The images that one table lists."""

    split: Split | None
    directory_class_id: int | None  # None for images that are not in a class directory


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the GT tables in `files`, then the images in a table's directory or in an official directory."""
    tables = [file for file in files if _TABLE_NAME.fullmatch(file.name)]
    table_directories = {table.directories for table in tables}

    @cache
    def is_gtsrb_directory(directories: tuple[str, ...]) -> bool:
        if directories in table_directories or _is_official_class_directory(directories):
            return True
        return bool(tables and _SPLIT_DIRECTORIES.intersection(directories))

    return tables + [file for file in files if is_gtsrb_directory(file.directories) and file.is_image()]


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample | DataIssue]]:
    """Yield a sample for each labelled image in `files`, or raise `HopliteError` if a required table is missing."""
    tables = [file for file in files if _TABLE_NAME.fullmatch(file.name)]
    labels_by_scope = _read_labels(tables)
    scopes_by_directory = {table.directories: _get_table_scope(table) for table in tables}
    for file in files[len(tables) :]:
        scope = scopes_by_directory.get(file.directories)
        if scope is None:
            scope = _TableScope(infer_split(*file.directories), parse_class_id(file.directories[-1]))
        stem = PurePosixPath(file.name).stem
        if scope in labels_by_scope:
            label = labels_by_scope[scope].get(stem)
        elif _is_official_class_directory(file.directories):
            label = scope.directory_class_id
        else:
            table_name = "GT-final_test.csv" if scope.directory_class_id is None else f"GT-{file.directories[-1]}.csv"
            raise HopliteError(f"{file.location} has no label, because {table_name} is missing. Add it to the sources.")
        if label is None:
            yield file, DataIssue(file.path, "no label: its GT table does not list it")
            continue
        match = _FRAME_STEM.fullmatch(stem)
        sequence_id = format_sequence_id(scope.split, scope.directory_class_id, int(match["track"])) if match else ""
        yield file, Sample.from_file(file, str(label), scope.split, sequence_id)


def format_sequence_id(split: Split | None, class_id: int | None, track: int) -> str:
    """Return the unique id `split/class_id/track`, using `train` if `split` is None.

    Track numbers restart in each class, and in each split of derived datasets.
    """
    return f"{split or 'train'}/{class_id}/{track}"


def _is_official_class_directory(directories: tuple[str, ...]) -> bool:
    """Return whether `directories` ends in an official class directory, whose name is the class id.

    The GT table of such a directory is optional.
    """
    return directories[-3:-1] in _CLASS_PARENT_DIRECTORIES and parse_class_id(directories[-1]) is not None


def _get_table_scope(table: SourceFile) -> _TableScope:
    return _TableScope(infer_split(*table.directories, table.name), parse_class_id(_TABLE_NAME.findall(table.name)[0]))


def _read_labels(tables: Sequence[SourceFile]) -> dict[_TableScope, dict[str, int]]:
    """Read each scope's class ids from `tables`.

    The keys are file stems, because images are often converted to another format without updating the tables.
    """
    labels_by_scope: dict[_TableScope, dict[str, int]] = {}
    for table in tables:
        labels = labels_by_scope.setdefault(_get_table_scope(table), {})
        for name_cell, label_cell in read_table(table, ["Filename", "ClassId"]):
            stem = PurePosixPath(name_cell.text).stem
            label = label_cell.parse_non_negative_integer()
            if labels.setdefault(stem, label) != label:
                raise HopliteError(
                    f"{label_cell.location} is {label}, but another row gives {name_cell.text} the class "
                    f"{labels[stem]}. Remove one of the two rows."
                )
    return labels_by_scope
