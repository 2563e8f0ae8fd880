"""Parsing of one label table: its header, the roles of its columns, and the image, labels and split of each row."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.layouts import table_columns
from hoplite_core.datasets.layouts.class_directories import are_opaque_names
from hoplite_core.datasets.layouts.label_cells import parse_label_cells
from hoplite_core.datasets.layouts.path_matching import EXTENSION, ImagePathMatcher, split_path
from hoplite_core.datasets.names import format_truncated_list, infer_split, normalize_name, parse_integer
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.datasets.tables import DELIMITERS, Table, find_table, find_table_by_content, read_text
from hoplite_core.errors import HopliteError

_LABEL_FILE_NAME = re.compile(r"label|annotation|groundtruth|solution|^classes|^gt")
_MODEL_OUTPUT_FILE_NAME = re.compile(r"submission|predict|decision")
_ROBOFLOW_FILE_NAME = "_classes.csv"
_ROBOFLOW_UNLABELLED_COLUMN = "Unlabeled"
_WORD = re.compile(r"[a-z]+")
_GENERIC_FILE_NAME_WORDS = {"class", "classes", "data", "dataset", "images", "list", "set", "split", "v"}
_SAMPLE_ROW_COUNT = 2000
_EXTENSION_SAMPLE_ROW_COUNT = 20

type _Rows = Sequence[Sequence[str]]
type _LabelReader = Callable[[Sequence[str]], list[str]]  # from a row's cells to its labels
type _MatchFunction = Callable[[str, SourceFile, str, Split | None], list[SourceFile]]  # see `ImagePathMatcher`


class NotALabelTableError(HopliteError):
    """The table labels none of the images. This is fatal only if nothing else labels them."""


class NoImageMatchError(NotALabelTableError):
    """No cell of the table matches an image."""


class LabelEntry(NamedTuple):
    """The labels that one row or one sidecar file gives to one image.

    Attributes:
        file: The table or the sidecar.
        position: The row's position, such as "line 3". It is empty for a sidecar.
        cell: The image's path as the row gives it.
        image: The matching image, or None if the sources have none.
        labels: The labels. A valid entry has exactly one.
        split: The split, if the table gives one.
    """

    file: SourceFile
    position: str
    cell: str
    image: SourceFile | None
    labels: list[str]
    split: Split | None


@dataclass(frozen=True, eq=False)
class LabelTable:
    """A table whose columns have been identified.

    Attributes:
        table: The underlying table.
        match_image: The function that matches a file cell to images.
        file_column: The index of the column of image paths.
        split_column: The index of the split column, if there is one.
        read_labels: The function that returns a row's labels.
        has_label_header: Whether a column name or the export format identifies the label column.
        has_label_structure: Whether the table has the form of a label table, even without such a header.
        is_guessed: Whether another column could be the labels. Such labels can contradict directory names, but cannot
            override them.
    """

    table: Table
    match_image: _MatchFunction
    file_column: int
    split_column: int | None
    read_labels: _LabelReader
    has_label_header: bool
    has_label_structure: bool = False
    is_guessed: bool = False

    @property
    def is_image_folder_metadata(self) -> bool:
        """Whether this is Hugging Face's metadata file with a `label` column, which overrides directory names."""
        names = set(map(normalize_name, self.table.column_names))
        return is_metadata_file(self.table.file) and "filename" in names and not names.isdisjoint(("label", "labels"))

    def iter_entries(self) -> Iterator[LabelEntry]:
        """Yield an entry for each row with a path, or raise `HopliteError` if a path matches several images."""
        file = self.table.file
        file_split = infer_split(file.name)
        for line, cells in self.table.iter_rows():
            path = cells[self.file_column]
            if not path:
                continue
            labels = self.read_labels(cells)
            split = self._read_split(line, cells) or file_split
            matches = self.match_image(path, file, labels[0] if labels else "", split)
            if len(matches) > 1:
                matched_paths = format_truncated_list((image.path for image in matches), max_count=3)
                raise HopliteError(
                    f"{self.table.format_location(line)}: {path!r} matches {matched_paths}. Write each image's "
                    "directory and extension in the table, or name the table train.csv or test.csv."
                )
            image = matches[0] if matches else None
            yield LabelEntry(file, self.table.format_position(line), path, image, labels, split)

    def _read_split(self, line: int, cells: Sequence[str]) -> Split | None:
        if self.split_column is None:
            return None
        column_name = self.table.column_names[self.split_column]
        return table_columns.read_split(column_name, cells[self.split_column], self.table.format_location(line))


def is_table_candidate(file: SourceFile) -> bool:
    """Return whether the name of `file` matches a CSV, TSV or text label table, and not a model output."""
    path = file.path.lower()
    is_text_list = path.endswith(".txt") and (is_declared_label_file(file) or "list" in file.name.lower())
    return (is_text_list or path.endswith((".csv", ".tsv"))) and not is_model_output(file)


def is_model_output(file: SourceFile) -> bool:
    """Return whether `file` is named as predictions, a competition submission or cleaning decisions."""
    return _MODEL_OUTPUT_FILE_NAME.search(normalize_name(file.name)) is not None


def is_metadata_file(file: SourceFile) -> bool:
    """Return whether `file` is named as the metadata of Hugging Face's `imagefolder`."""
    return file.name.lower().startswith("metadata.")


def has_label_file_name(file: SourceFile) -> bool:
    """Return whether the name of `file` has a keyword for labels, such as `annotation`."""
    return _LABEL_FILE_NAME.search(normalize_name(file.name)) is not None


def is_declared_label_file(file: SourceFile) -> bool:
    """Return whether `file` has a label keyword or a split in the file name, or is a standalone source."""
    return has_label_file_name(file) or bool(infer_split(file.name)) or is_standalone_source(file)


def has_unrelated_name(file: SourceFile) -> bool:
    """Return whether the name of `file` has a split and other words but no label keyword, like `train_sizes.json`."""
    if has_label_file_name(file) or is_standalone_source(file) or not infer_split(file.name):
        return False
    words = _WORD.findall(file.name.rpartition(".")[0].lower())
    return any(not infer_split(word) and word not in _GENERIC_FILE_NAME_WORDS for word in words)


def is_standalone_source(file: SourceFile) -> bool:
    """Return whether `file` is a source by itself, and therefore refers to the images of other sources."""
    return file.source.name == file.path


def open_table(file: SourceFile) -> Table:
    """Return the table in `file`, located by its header, or else by the first row that contains a file name.

    Raises:
        NotALabelTableError: There is no such row, or the table is a data card's findings.
    """
    text = read_text(file)
    is_text_list = file.path.lower().endswith(".txt")
    delimiters = f"{DELIMITERS} " if is_text_list else DELIMITERS  # Caffe's lists are space-separated
    table = (
        find_table(file, text, _is_file_and_label_header)
        or find_table(file, text, _is_file_header)
        or find_table_by_content(file, text, _is_row_with_file_name, delimiters)
    )
    if table is None:
        raise NotALabelTableError(f"{file.location} has no file and label columns. Name them `file` and `label`.")
    if {"decision", "newlabel"} <= set(map(normalize_name, table.column_names)):
        raise NotALabelTableError(f"{file.location} contains a data card's findings, which are not labels.")
    return table


def parse_label_table(table: Table, matcher: ImagePathMatcher, directory_names: Collection[str]) -> LabelTable:
    """Identify the file, split and label columns of `table`.

    Args:
        table: The table to parse.
        matcher: The images that the table can refer to.
        directory_names: The case-folded names of those images' class directories.

    Raises:
        NotALabelTableError: The table matches no image, or its label column is ambiguous.
    """
    names = table.column_names
    sample_rows = [row.cells for row in islice(table.iter_rows(), _SAMPLE_ROW_COUNT)]
    file_column, match_image = _find_file_column(table, matcher, sample_rows)
    split_column = table_columns.find_split_column(names, sample_rows)
    build_table = partial(LabelTable, table, match_image, file_column, split_column)
    columns = [column for column in range(len(names)) if column not in (file_column, split_column)]
    is_label_studio = table_columns.is_label_studio(names)
    if is_label_studio:
        columns = [
            column for column in columns if normalize_name(names[column]) not in table_columns.LABEL_STUDIO_COLUMNS
        ]

    is_roboflow = table.file.name.lower() == _ROBOFLOW_FILE_NAME
    if is_roboflow and (one_hot_columns := _find_one_hot_columns(table, columns, sample_rows)):
        return build_table(partial(_read_one_hot_labels, names, one_hot_columns), has_label_header=True)
    if candidates := [column for column in table_columns.list_label_candidates(names) if column in columns]:
        label_column = _choose_label_column(table, candidates, directory_names)
        return build_table(_build_label_reader(table, label_column), has_label_header=True)
    if one_hot_columns := _find_one_hot_columns(table, columns, sample_rows):
        read_labels = partial(_read_one_hot_labels, names, one_hot_columns)
        return build_table(read_labels, has_label_header=False, has_label_structure=True)

    # No column is named as labels, so the content decides.
    columns = _drop_non_label_columns(table, columns, sample_rows)
    categorical = _find_categorical_columns(table, columns, sample_rows) if are_opaque_names(directory_names) else []
    if len(categorical) == 1:
        return build_table(
            _build_label_reader(table, categorical[0]),
            has_label_header=is_label_studio,
            has_label_structure=True,
            is_guessed=len(columns) > 1,
        )
    if len(columns) == 1 and (is_label_studio or _has_repeated_values(table, columns[0])):
        return build_table(
            _build_label_reader(table, columns[0]),
            has_label_header=is_label_studio,
            has_label_structure=_has_label_structure(table, file_column, columns[0]),
        )
    header = f"the columns {format_truncated_list(filter(None, names), max_count=8)}" if any(names) else "no header"
    raise NotALabelTableError(
        f"Cannot identify the label column of {table.file.location}, which has {header}. Name that column `label`."
    )


def _is_file_and_label_header(cells: Sequence[str]) -> bool:
    return bool(table_columns.find_file_columns(cells) and table_columns.find_label_columns(cells))


def _is_file_header(cells: Sequence[str]) -> bool:
    has_file_column = bool(table_columns.find_file_columns(cells))
    return has_file_column and sum(map(bool, cells)) > 1 and not any(map(EXTENSION.search, cells))


def _is_row_with_file_name(cells: Sequence[str]) -> bool:
    return any(map(EXTENSION.search, cells)) and sum(map(bool, cells)) > 1


def _find_file_column(table: Table, matcher: ImagePathMatcher, sample_rows: _Rows) -> tuple[int, _MatchFunction]:
    """Return the index of the first candidate column of `table` that matches an image, and the match function."""
    local_matcher = matcher.restrict_to_directory(table.file)

    def match_path(cell: str, file: SourceFile, label: str, split: Split | None) -> list[SourceFile]:
        matches = local_matcher.match_path(cell, file, label, split)
        # A bare file name refers to an image below the table, but a path can start above it.
        if matches or not split_path(cell)[0]:
            return matches
        return matcher.match_path(cell, file, label, split)

    named_columns = table_columns.find_file_columns(table.column_names)
    extension_columns = [
        column
        for column in range(len(table.column_names))
        if any(EXTENSION.search(cells[column]) for cells in sample_rows[:_EXTENSION_SAMPLE_ROW_COUNT])
    ]
    # Columns with file extensions come first, because an `id` beside them may only number the rows.
    candidates = sorted(
        dict.fromkeys([*named_columns, *extension_columns]), key=lambda column: column not in extension_columns
    )
    split = infer_split(table.file.name)
    is_label_studio = table_columns.is_label_studio(table.column_names)
    has_unmatched_file_column = False
    for column in candidates:
        cells = [cell for row in table.iter_rows() if (cell := row.cells[column])]
        is_generic_id = table_columns.is_generic_id(table.column_names[column])
        is_numeric = all(parse_integer(cell) is not None for cell in cells)
        # Row or task numbers match files such as 1.png by chance, so they do not replace a column of file names.
        if is_generic_id and is_numeric and (has_unmatched_file_column or is_label_studio):
            continue
        for match_image in (match_path, local_matcher.match_url, local_matcher.match_relocated_path):
            if any(match_image(cell, table.file, "", split) for cell in cells):
                if is_numeric:
                    _check_index_base(table, column, cells, local_matcher.images)
                return column, match_image
        if cells and column in named_columns and not is_generic_id:
            has_unmatched_file_column = True
    example = f" (the first path is {sample_rows[0][candidates[0]]!r})" if sample_rows and candidates else ""
    raise NoImageMatchError(
        f"{table.file.location} matches none of the images{example}. Correct it, or add the images to the sources."
    )


def _check_index_base(table: Table, column: int, cells: Sequence[str], images: Sequence[SourceFile]) -> None:
    """Raise `HopliteError` if the ids in `cells` are offset by one from the numeric stems of `images`.

    Each label would otherwise be assigned to the adjacent image.
    """
    ids = {number for cell in cells if (number := parse_integer(cell)) is not None}
    if len(ids) < 2 or len(ids) != len(images):
        return
    stems = {parse_integer(EXTENSION.sub("", image.name)) for image in images}
    for offset in (-1, 1):
        if stems == {number + offset for number in ids}:
            raise HopliteError(
                f"In {table.file.location}, {table.column_names[column]!r} runs from {min(ids)} to {max(ids)}, but the "
                f"image names run from {min(ids) + offset} to {max(ids) + offset}. Add a `file` column with the names."
            )


def _choose_label_column(table: Table, candidates: list[int], directory_names: Collection[str]) -> int:
    """Return the label column among `candidates`, preferring columns whose cells match `directory_names`."""
    if len(candidates) == 1:
        return candidates[0]
    cells_by_column = {column: [row.cells[column] for row in table.iter_rows()] for column in candidates}
    matching_columns = [
        column
        for column, cells in cells_by_column.items()
        if table_columns.matches_directories(set(cells), directory_names)
    ]
    candidates = matching_columns or candidates
    named_cells = [(table.column_names[column], cells_by_column[column]) for column in candidates]
    return candidates[table_columns.choose_label_column(table.file.location, named_cells)]


def _drop_non_label_columns(table: Table, columns: Sequence[int], sample_rows: _Rows) -> list[int]:
    """Return `columns` without empty columns, row numbers, and the box coordinates of a `table` with no header."""

    def is_row_number(column: int) -> bool:
        numbers = {parse_integer(cells[column]) for cells in sample_rows}
        return None not in numbers and len(numbers) == len(sample_rows)

    remaining = [
        column for column in columns if any(cells[column] for cells in sample_rows) and not is_row_number(column)
    ]
    if any(table.column_names) or len(remaining) < 2:
        return remaining
    return [column for column in remaining if any(parse_integer(cells[column]) is None for cells in sample_rows)]


def _find_categorical_columns(table: Table, columns: Sequence[int], sample_rows: _Rows) -> list[int]:
    """Return the `columns` that contain repeated words, and are not named as a common attribute."""
    return [
        column
        for column in columns
        if not table_columns.is_attribute(table.column_names[column])
        and any(cells[column][:1].isalpha() and table_columns.parse_label(cells[column]) for cells in sample_rows)
        and _has_repeated_values(table, column)
    ]


def _has_repeated_values(table: Table, column: int) -> bool:
    """Return whether the values in `column` of `table` occur at least twice on average.

    Labels repeat that often, and captions do not.
    """
    cells = [row.cells[column] for row in table.iter_rows()]
    return 2 * len(set(cells)) <= len(cells)


def _has_label_structure(table: Table, file_column: int, label_column: int) -> bool:
    """Return whether `table` is a Caffe list, or Hugging Face metadata whose `label_column` is not an attribute."""
    if not any(table.column_names) and table.delimiter == " ":
        return True
    is_metadata = is_metadata_file(table.file) and table.column_names[file_column] == "file_name"
    return is_metadata and not table_columns.is_attribute(table.column_names[label_column])


def _find_one_hot_columns(table: Table, columns: Sequence[int], sample_rows: _Rows) -> list[int]:
    """Return the named `columns` of flags, if there are several and most rows have exactly one flag set."""

    def is_flag_column(column: int) -> bool:
        flags = [table_columns.parse_flag(cells[column]) for cells in sample_rows if cells[column]]
        return 2 * flags.count(None) < len(flags)

    def is_one_hot(cells: Sequence[str]) -> bool:
        return [table_columns.parse_flag(cells[column]) for column in flag_columns].count(True) == 1

    flag_columns = [column for column in columns if table.column_names[column] and is_flag_column(column)]
    if len(flag_columns) > 1 and 2 * sum(map(is_one_hot, sample_rows)) > len(sample_rows):
        return flag_columns
    return []


def _read_one_hot_labels(column_names: Sequence[str], columns: Sequence[int], cells: Sequence[str]) -> list[str]:
    flags = {column_names[column]: table_columns.parse_flag(cells[column] or "0") for column in columns}
    if None in flags.values():
        return []
    class_names = [name for name, flag in flags.items() if flag and name != _ROBOFLOW_UNLABELLED_COLUMN]
    return [table_columns.parse_label(name) or name for name in class_names]


def _build_label_reader(table: Table, column: int) -> _LabelReader:
    labels_by_cell = parse_label_cells(table.column_names[column], (row.cells[column] for row in table.iter_rows()))
    return lambda cells: labels_by_cell[cells[column]]
