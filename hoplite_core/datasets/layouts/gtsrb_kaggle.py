"""GTSRB in Kaggle's layout: label tables, and training images whose names give their track.

Train/N/000NN_TTTTT_FFFFF.png    class N, track TTTTT, frame FFFFF; listed in Train.csv
Test/NNNNN.png                   listed in Test.csv
Meta/N.png                       a drawing of each sign, listed in Meta.csv; not part of the dataset

The download also contains a lower-case copy of each of the three directories.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.layouts import class_directories, label_table
from hoplite_core.datasets.layouts.gtsrb import format_sequence_id
from hoplite_core.datasets.layouts.table_rows import is_standalone_source
from hoplite_core.datasets.names import infer_split, parse_class_id
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.datasets.tables import read_text

DESCRIPTION = "GTSRB in Kaggle's layout"

_FRAME_NAME = re.compile(r"(?P<class_id>[0-9]{5})_(?P<track>[0-9]{5})_[0-9]{5}\.\w+")
_DISTINCTIVE_COLUMN = "roi.x1"
_MAX_TABLE_BYTES = 2**24
_LOWERCASE_COPIES = {"Train": "train", "Test": "test"}


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the images and tables in `files` from the sources that have Kaggle's GTSRB frame names or tables.

    If such a file is a standalone source, all sources are included.
    """
    distinctive_files = [file for file in files if _match_frame_name(file) or _is_gtsrb_table(file)]
    if not distinctive_files:
        return []
    # A table that is a source by itself refers to the images of the other sources.
    if not any(map(is_standalone_source, distinctive_files)):
        sources = {file.source for file in distinctive_files}
        files = [file for file in files if file.source in sources]
    return label_table.select_files(files) or class_directories.select_files(files)


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample | DataIssue]]:
    """Yield the samples of `label_table` with their sequence ids, without the duplicate directories and Meta/."""
    duplicate_keys = {
        (file.source, lowercase_directories, file.name)
        for file in files
        if (lowercase_directories := _get_lowercase_copy(file.directories)) != file.directories
    }
    dataset_files = [
        file
        for file in files
        if (file.source, file.directories, file.name) not in duplicate_keys and not _is_auxiliary_file(file)
    ]
    for file, result in label_table.read_samples(dataset_files, exit_stack):
        if isinstance(result, Sample) and (match := _match_frame_name(file)):
            sequence_id = format_sequence_id(
                infer_split(*file.directories), int(match["class_id"]), int(match["track"])
            )
            yield file, replace(result, sequence_id=sequence_id)
        else:
            yield file, result


def _match_frame_name(file: SourceFile) -> re.Match[str] | None:
    match = _FRAME_NAME.fullmatch(file.name)
    return match if match and int(match["class_id"]) == parse_class_id(file.directories[-1]) else None


def _is_gtsrb_table(file: SourceFile) -> bool:
    if not file.path.endswith(("Train.csv", "Test.csv")) or file.entry.size > _MAX_TABLE_BYTES:
        return False
    return _DISTINCTIVE_COLUMN in read_text(file)[:1000].lower()


def _get_lowercase_copy(directories: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_LOWERCASE_COPIES.get(name, name) for name in directories)


def _is_auxiliary_file(file: SourceFile) -> bool:
    """Return whether `file` belongs to Meta/, or is the official test table, which Test.csv supersedes."""
    return file.directories[-1].lower() == "meta" or file.name.lower() in ("meta.csv", "gt-final_test.csv")
