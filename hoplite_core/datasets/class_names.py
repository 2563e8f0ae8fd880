"""The order and names of a dataset's classes, and the files that name numbered classes.

A class-names file is a table of id and name, a list with one name on each line, or JSON.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from hoplite_core.datasets.layouts import cifar, parquet
from hoplite_core.datasets.names import (
    build_natural_sort_key,
    format_truncated_list,
    normalize_name,
    parse_class_id,
    parse_integer,
)
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.datasets.tables import Cell, Table, find_table, find_table_by_content, normalize_text, read_text
from hoplite_core.errors import HopliteError

_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".names")
_CLASS_NAMES_STEM = re.compile(
    r"(?!fine|coarse).*(class|label|sign|category)names|cattoname|.*(class|label)(map|mapping|indices|index)|id2label"
)
_AMBIGUOUS_STEMS = {"labels", "classes", "categories", "names"}  # such a file may instead label each image
_MAX_AMBIGUOUS_FILE_BYTES = 4 * 2**20
# Both in order of precedence.
_ID_COLUMNS = (
    *("classid", "labelid", "categoryid", "classindex", "classidx", "classnumber"),
    *("id", "index", "idx", "number", "no", "nr", "class", "label"),
)
_NAME_COLUMNS = (
    *("classname", "labelname", "signname", "categoryname"),
    *("name", "names", "label", "class", "category", "description"),
)
_LIST_HEADERS = {*_NAME_COLUMNS, "classes", "labels", "classnames"}
_NUMBERED_LINE = re.compile(r"(?P<id>[0-9]+)(?:\s*[:=]\s*|[.)]?\s+(?:-\s+)?)(?P<name>.+)")
_STEM_AND_LABEL_LINE = re.compile(r"[^\s0-9]+[0-9]+\s+(?P<label>\S+)")
_IMAGE_EXTENSION = re.compile(r"\.(jpe?g|png|p[pgb]m|bmp|gif|tiff?|webp|avif)\b", re.IGNORECASE)

type _NumberedNames = list[tuple[int, Cell]]


class _Entry(NamedTuple):
    class_id: Cell | None  # None in a list without ids
    name: Cell


def resolve_class_names(labels: Collection[str], files: Sequence[SourceFile]) -> dict[str, str]:
    """Return the class name of each of `labels`, in class order.

    Numeric labels are named by the class-names files among `files`, or else by the names that their format stores.

    Raises:
        HopliteError: The names are incomplete, duplicated or inconsistent.
    """
    class_ids = {label: class_id for label in labels if (class_id := parse_class_id(label)) is not None}
    names_by_id = _find_names_by_id(set(class_ids.values()), files) if class_ids else {}
    return {
        label: names_by_id.get(class_ids[label], label) if label in class_ids else label
        for label in sorted(labels, key=build_natural_sort_key)
    }


def check_classes(classes: Collection[str], trainable: Collection[str]) -> None:
    """Raise `HopliteError` unless there are at least two `classes`, and all are `trainable` (have training images)."""
    if len(classes) < 2:
        content = f"only one class, {format_truncated_list(classes)}" if classes else "no usable image"
        raise HopliteError(f"The dataset has {content}. A classifier needs images of at least two classes.")
    if untrainable := set(classes) - set(trainable):
        raise HopliteError(
            f"There are test or validation images, but no training images, of {format_truncated_list(untrainable)}. "
            "Add training images, correct the spelling of the class, or remove it."
        )


def is_class_names_file(file: SourceFile) -> bool:
    """Return whether `file` names classes. For an ambiguous file name, such as labels.csv, the content decides."""
    if not file.path.lower().endswith(_SUFFIXES) or file.name == "_classes.csv":
        return False
    stem = normalize_name(file.name.rpartition(".")[0])
    if _CLASS_NAMES_STEM.fullmatch(stem):
        return not _is_label_table(file)
    if stem not in _AMBIGUOUS_STEMS or file.entry.size > _MAX_AMBIGUOUS_FILE_BYTES:
        return False
    try:
        text = read_text(file)
        return (
            not _IMAGE_EXTENSION.search(text)
            and not _is_stem_and_label_list(text)
            and _are_mostly_unique(_parse_entries(file, text))
        )
    except HopliteError:
        return False


def read_class_names(file: SourceFile, class_ids: Collection[int]) -> _NumberedNames:
    """Return each class id in `file` with its name. A list without ids must match the dataset's `class_ids` exactly."""
    entries = _parse_entries(file, read_text(file))
    if numbered_names := _get_numbered_names(entries):
        return numbered_names
    first_id = min(class_ids)
    last_id = max(class_ids)
    if first_id not in (0, 1) or last_id - first_id + 1 != len(entries):
        raise HopliteError(
            f"{file.location} lists {len(entries):,} names, but the class ids run from {first_id} to {last_id}. "
            "Start each line with its class id."
        )
    return [(class_id, entry.name) for class_id, entry in enumerate(entries, first_id)]


def read_ordered_class_names(file: SourceFile) -> list[str]:
    """Return the class names in `file`, in the order of a model's outputs.

    Raises:
        HopliteError: The ids are not consecutive from 0 or 1, or a name is empty.
    """
    entries = _parse_entries(file, read_text(file))
    names = [entry.name for entry in entries]
    if numbered_names := _get_numbered_names(entries):
        numbered_names.sort(key=lambda pair: pair[0])
        first_id, _ = numbered_names[0]
        for expected_id, (class_id, name) in enumerate(numbered_names, min(first_id, 1)):
            if class_id != expected_id:
                raise HopliteError(
                    f"{name.location} has class id {class_id}, expected {expected_id}. Name each class exactly once."
                )
        names = [name for _, name in numbered_names]
    for name in names:
        if not name.text:
            raise HopliteError(f"{name.location} is empty. Give that class a name.")
    return [name.text for name in names]


def _find_names_by_id(class_ids: Collection[int], files: Sequence[SourceFile]) -> dict[int, str]:
    """Return a unique name for each of `class_ids`, or an empty dictionary if no file names classes."""
    names_by_file = {file: read_class_names(file, class_ids) for file in files if is_class_names_file(file)}
    if not names_by_file:
        names_by_file = dict(_read_stored_names(files))
    if not names_by_file:
        return {}
    names_by_id = _merge_names(pair for names in names_by_file.values() for pair in names)
    if unnamed_ids := set(class_ids) - names_by_id.keys():
        first_file = next(iter(names_by_file))
        raise HopliteError(f"{first_file.location} has no name for class {min(unnamed_ids)}. Add a row for it.")
    ids_by_name: dict[str, int] = {}
    for class_id in sorted(class_ids):
        name = names_by_id[class_id]
        if not name.text:
            raise HopliteError(f"{name.location} is empty. Give class {class_id} a name.")
        if ids_by_name.setdefault(name.text, class_id) != class_id:
            raise HopliteError(
                f"{name.location} is {name.text!r}, which is also the name of class {ids_by_name[name.text]}. "
                "Give each class a unique name, in that file or in a class_names.csv."
            )
    return {class_id: name for name, class_id in ids_by_name.items()}


def _read_stored_names(files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, _NumberedNames]]:
    for layout in (cifar, parquet):
        for file, names in layout.read_stored_class_names(files):
            cells = [Cell(name, f"In {file.location}, class {class_id}") for class_id, name in enumerate(names)]
            yield file, list(enumerate(cells))


def _merge_names(numbered_names: Iterable[tuple[int, Cell]]) -> dict[int, Cell]:
    names_by_id: dict[int, Cell] = {}
    for class_id, name in numbered_names:
        first_name = names_by_id.setdefault(class_id, name)
        if first_name.text != name.text:
            raise HopliteError(
                f"{name.location} is {name.text!r}, but class {class_id} is {first_name.text!r}. "
                "Give each class id one name."
            )
    return names_by_id


def _get_numbered_names(entries: Iterable[_Entry]) -> _NumberedNames:
    return [(class_id.parse_non_negative_integer(), name) for class_id, name in entries if class_id]


def _is_label_table(file: SourceFile) -> bool:
    """Return whether `file` labels images. A table of class names may also list an example image for each class."""
    text = ""
    try:
        text = read_text(file)
        return _IMAGE_EXTENSION.search(text) is not None and not _are_mostly_unique(_parse_entries(file, text))
    except HopliteError:
        return _IMAGE_EXTENSION.search(text) is not None


def _is_stem_and_label_list(text: str) -> bool:
    """Return whether every non-blank line of `text` is a file stem and a label, such as `img_01 cat`.

    The labels must also occur at least twice on average.
    """
    matches = [_STEM_AND_LABEL_LINE.fullmatch(line.strip()) for line in text.split("\n") if line.strip()]
    return all(matches) and 0 < 2 * len({match["label"] for match in matches if match}) <= len(matches)


def _are_mostly_unique(entries: Sequence[_Entry]) -> bool:
    """Return whether the distinct ids and the distinct names each number more than half of `entries`.

    A table of image labels repeats either the ids or the names.
    """
    names = {entry.name.text for entry in entries}
    class_ids = {(entry.class_id or entry.name).text for entry in entries}
    return 2 * min(len(names), len(class_ids)) > len(entries)


def _parse_entries(file: SourceFile, text: str) -> list[_Entry]:
    suffix = file.name.rpartition(".")[2].lower()
    if suffix == "json":
        return _parse_json(file, text)
    table = find_table(file, text, lambda cells: _find_id_and_name_columns(cells) is not None)
    if table and (columns := _find_id_and_name_columns(table.column_names)):
        return _parse_table(table, *columns)
    if table := find_table_by_content(file, text, _is_id_and_name_row):
        return _parse_table(table, id_column=0, name_column=1)
    if suffix == "csv":
        table = find_table_by_content(file, text, any, delimiters=",;")
        if table and len(table.column_names) > 1:
            raise HopliteError(f"{file.location} has no header with the columns ClassId and Name. Add one.")
        return _parse_lines([table.get_cell(row, 0) for row in table.iter_rows()] if table else [])
    lines = [
        Cell(normalize_text(line), f"{file.location}, line {line_number}")
        for line_number, line in enumerate(text.split("\n"), 1)
    ]
    return _parse_lines([line for line in lines if line.text and not line.text.startswith("# ")])


def _find_id_and_name_columns(cells: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the id column and the name column, if `cells` is a header that has both."""
    header = [normalize_name(cell) for cell in cells]
    id_columns = [header.index(name) for name in _ID_COLUMNS if name in header]
    name_columns = [header.index(name) for name in _NAME_COLUMNS if name in header]
    for id_column in id_columns:
        for name_column in name_columns:
            if id_column != name_column:
                return id_column, name_column
    return None


def _is_id_and_name_row(cells: Sequence[str]) -> bool:
    has_two_leading_cells = sum(map(bool, cells)) == 2 and all(cells[:2])
    return has_two_leading_cells and sum(parse_integer(cell) is None for cell in cells[:2]) == 1


def _parse_table(table: Table, id_column: int, name_column: int) -> list[_Entry]:
    """Return the entries of `table`, swapping `id_column` and `name_column` if the first row has them reversed."""
    if first_row := next(table.iter_rows(), None):
        cells = first_row.cells
        if parse_integer(cells[id_column]) is None and parse_integer(cells[name_column]) is not None:
            id_column, name_column = name_column, id_column
    return [_Entry(table.get_cell(row, id_column), table.get_cell(row, name_column)) for row in table.iter_rows()]


def _parse_lines(lines: Sequence[Cell]) -> list[_Entry]:
    if lines and normalize_name(lines[0].text) in _LIST_HEADERS:
        lines = lines[1:]
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line.text))]
    # A name can also start with a number, as `20 km/h` does, so a numbered list must include 0 or 1.
    if len(matches) == len(lines) and any(parse_integer(match["id"]) in (0, 1) for match in matches):
        return [
            _Entry(Cell(match["id"], line.location), Cell(match["name"], line.location))
            for match, line in zip(matches, lines, strict=True)
        ]
    return [_Entry(None, line) for line in lines]


def _parse_json(file: SourceFile, text: str) -> list[_Entry]:
    def build_cell(value: object) -> Cell:
        return Cell(normalize_text(str(value)), f"An entry of {file.location}")

    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HopliteError(f"{file.location} is not valid JSON ({error}). Correct the syntax.") from None
    if isinstance(document, list) and all(isinstance(name, str) for name in document):
        return [_Entry(None, build_cell(name)) for name in document]
    if isinstance(document, dict) and all(type(value) is int for value in document.values()):  # Keras's class_indices
        return [_Entry(build_cell(class_id), build_cell(name)) for name, class_id in document.items()]
    if isinstance(document, dict) and all(isinstance(name, str) for name in document.values()):
        return [_Entry(build_cell(class_id), build_cell(name)) for class_id, name in document.items()]
    raise HopliteError(f'{file.location} is not a list of names. Write ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.')
