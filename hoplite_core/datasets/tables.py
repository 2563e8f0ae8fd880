"""A tolerant reader for CSV and TSV files, including those that a spreadsheet has edited.

It detects the delimiter and skips titles above the header, blank rows, padding and repeated headers.
"""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from hoplite_core.datasets.archives import wrap_read_errors
from hoplite_core.datasets.names import normalize_name, parse_integer
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.errors import HopliteError
from hoplite_core.utils.text import decode_text

MAX_TABLE_BYTES = 256 * 2**20
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50

_LINE = re.compile(r".*\n|.+")

RowPredicate = Callable[[Sequence[str]], bool]


class Cell(NamedTuple):
    """The text of a cell, and its location for error messages."""

    text: str
    location: str

    def parse_non_negative_integer(self) -> int:
        """Return the cell's value, or raise `HopliteError` if it is not a non-negative integer."""
        number = parse_integer(self.text)
        if number is None or number < 0:
            raise HopliteError(f"{self.location} is {self.text!r}. Change it to a non-negative integer.")
        return number


class TableRow(NamedTuple):
    """The normalized cells of a row, and the 1-based line on which it starts."""

    line: int
    cells: list[str]


@dataclass(frozen=True, eq=False)
class Table:
    """A delimited text file whose rows are parsed on each iteration.

    Attributes:
        file: The file that `text` was read from.
        text: The decoded content.
        delimiter: The character between cells.
        column_names: The header's cells, or an empty string for each column if there is no header.
        skip_row_count: The number of non-blank rows before the first data row.
    """

    file: SourceFile
    text: str
    delimiter: str
    column_names: Sequence[str]
    skip_row_count: int

    @cached_property
    def _file_location(self) -> str:
        return self.file.location

    def iter_rows(self) -> Iterator[TableRow]:
        """Yield the data rows, padded to one cell per column. Repeated headers, from concatenated files, are skipped.

        Raises:
            HopliteError: A row has more cells than the header, or an unclosed quote.
        """
        column_count = len(self.column_names)
        for line, cells in islice(_parse_rows(self.file, self.text, self.delimiter), self.skip_row_count, None):
            if any(cells[column_count:]):
                raise HopliteError(
                    f"{self.format_location(line)} has more cells than the header's {column_count}. "
                    f"Quote any text that contains the delimiter {self.delimiter!r}."
                )
            padded_cells = cells[:column_count] + [""] * (column_count - len(cells))
            if padded_cells != self.column_names:
                yield TableRow(line, padded_cells)

    def find_columns(self, names: Sequence[str]) -> dict[str, int]:
        """Return the index of each of `names` that is a column, ignoring case and separators.

        Raises:
            HopliteError: One of `names` matches several columns.
        """
        normalized_names = [normalize_name(name) for name in self.column_names]
        indices = {}
        for name in names:
            match_count = normalized_names.count(normalize_name(name))
            if match_count > 1:
                raise HopliteError(
                    f"{self._file_location} has more than one column {name}. Remove or rename the duplicate columns."
                )
            if match_count:
                indices[name] = normalized_names.index(normalize_name(name))
        return indices

    def get_cell(self, row: TableRow, column: int) -> Cell:
        """Return the cell of `row` at index `column`, with its location."""
        column_name = self.column_names[column] or f"column {column + 1}"
        return Cell(row.cells[column], f"{self.format_location(row.line)}: {column_name}")

    def format_location(self, line: int) -> str:
        """Return the file's location and the position of `line`, for messages."""
        return f"{self._file_location}, {self.format_position(line)}"

    def format_position(self, line: int) -> str:
        """Return the position of `line` within the file, for messages."""
        return f"line {line}"


def read_table(file: SourceFile, column_names: Sequence[str]) -> Iterator[list[Cell]]:
    """Return an iterator over each row's cells in the named columns, or raise `HopliteError` if one is missing."""
    table = require_table(file, read_text(file), column_names)
    columns = table.find_columns(column_names).values()
    return ([table.get_cell(row, column) for column in columns] for row in table.iter_rows())


def require_table(file: SourceFile, text: str, column_names: Sequence[str]) -> Table:
    """Return the table whose header is the first row with all of `column_names`, or raise `HopliteError`."""
    required_names = set(map(normalize_name, column_names))
    table = find_table(file, text, lambda cells: required_names <= set(map(normalize_name, cells)))
    if table is None:
        raise HopliteError(f"{file.location} has no header with the columns {' and '.join(column_names)}. Add one.")
    return table


def find_table(file: SourceFile, text: str, is_header: RowPredicate) -> Table | None:
    """Return the table whose header is the first row that satisfies `is_header` under any delimiter, if any."""
    match = _read_rows_until_match(file, text, is_header, DELIMITERS)
    if match is None:
        return None
    delimiter, rows = match
    return Table(file, text, delimiter, _strip_trailing_cells(rows[-1].cells), skip_row_count=len(rows))


def find_table_by_content(
    file: SourceFile, text: str, is_data: RowPredicate, delimiters: str = DELIMITERS
) -> Table | None:
    """Return the table whose data starts at the first row that satisfies `is_data` under any delimiter, if any.

    The previous row is the header if it is at least as wide.
    """
    match = _read_rows_until_match(file, text, is_data, delimiters)
    if match is None:
        return None
    delimiter, (*preceding_rows, first_row) = match
    column_count = len(_strip_trailing_cells(first_row.cells))
    column_names = _strip_trailing_cells(preceding_rows[-1].cells) if preceding_rows else []
    if len(column_names) < column_count:
        column_names = [""] * column_count
    return Table(file, text, delimiter, column_names, skip_row_count=len(preceding_rows))


def read_text(file: SourceFile) -> str:
    """Return the content of `file`, decoded with its detected encoding."""
    return decode_text(read_bytes(file), file.location)


def read_bytes(file: SourceFile) -> bytes:
    """Return the content of `file`, or raise `HopliteError` if it is unreadable or exceeds `MAX_TABLE_BYTES`."""
    if file.entry.size > MAX_TABLE_BYTES:
        raise HopliteError(
            f"{file.location} is larger than {MAX_TABLE_BYTES >> 20} MiB ({file.entry.size:,} bytes). "
            "Remove unused rows or columns."
        )
    with wrap_read_errors(file.location), file.entry.open() as stream:
        return stream.read()


def normalize_text(text: str) -> str:
    """Collapse and strip the whitespace of `text`, and apply NFC, the normal form of directory names."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _read_rows_until_match(
    file: SourceFile, text: str, predicate: RowPredicate, delimiters: str
) -> tuple[str, list[TableRow]] | None:
    """Return the first of `delimiters` under which a row satisfies `predicate`, and the rows through that row.

    Only the first `HEADER_SEARCH_ROWS` rows of `text` are searched.
    """
    for delimiter in delimiters:
        rows = []
        for row in islice(_parse_rows(file, text, delimiter, strict=False), HEADER_SEARCH_ROWS):
            rows.append(row)
            if predicate(row.cells):
                return delimiter, rows
    return None


def _parse_rows(file: SourceFile, text: str, delimiter: str, *, strict: bool = True) -> Iterator[TableRow]:
    """Yield the non-blank rows of `text`.

    If `strict` is False, a syntax error ends the iteration without raising, because `delimiter` may be wrong.
    """
    lines = (match[0] for match in _LINE.finditer(text))
    # Strict parsing stops an unclosed quote from consuming the following rows, but rejects padding after a closing one.
    padding = re.compile(rf'(?<=") +(?=[{delimiter}\n]|$)')
    unpadded_lines = (padding.sub("", line) if '" ' in line and delimiter != " " else line for line in lines)
    reader = csv.reader(unpadded_lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for raw_cells in reader:
            cells = [normalize_text(cell) for cell in raw_cells]
            if any(cells):
                yield TableRow(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise HopliteError(
                f"{file.location}, line {line_number} is not valid CSV ({error}). Check its quotes."
            ) from None


def _strip_trailing_cells(cells: list[str]) -> list[str]:
    last_index = max(index for index, cell in enumerate(cells) if cell)
    return cells[: last_index + 1]
