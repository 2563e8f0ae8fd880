"""Parquet as Hugging Face saves image datasets: a column of encoded images, and a label column with `ClassLabel` names.

pyarrow is imported on use, because it is slow to import.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hoplite_core.datasets.archives import wrap_read_errors
from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.layouts.arrays import check_row_count
from hoplite_core.datasets.layouts.label_cells import parse_label_cells
from hoplite_core.datasets.layouts.table_columns import choose_label_column, list_label_candidates, read_split
from hoplite_core.datasets.names import format_truncated_list, infer_split, normalize_name
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.datasets.tables import normalize_text
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageDecodeError

if TYPE_CHECKING:
    from pyarrow import Schema
    from pyarrow.parquet import ParquetFile

DESCRIPTION = "Parquet files with a column of images"

MAX_ROW_GROUP_BYTES = 4 * 2**30
_MAX_BATCH_BYTES = 8 * 2**20
_MAX_BATCH_ROWS = 256
_IMAGE_COLUMNS = {"image", "img"}


@dataclass(frozen=True, eq=False)
class _Shard:
    """The metadata of one Parquet file."""

    file: SourceFile
    image_column: str
    label_columns: list[str]  # the candidates
    class_names_by_column: dict[str, list[str]]  # for each ClassLabel column
    row_group_sizes: list[int]

    @property
    def class_names(self) -> list[str] | None:
        """The class names of the first `ClassLabel` column in `label_columns`, or None."""
        named_columns = [column for column in self.label_columns if column in self.class_names_by_column]
        return self.class_names_by_column[named_columns[0]] if named_columns else None


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the Parquet `files` that have a column of encoded images."""
    return [shard.file for shard in _find_shards(files)]


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample | DataIssue]]:
    """Yield a sample for each labelled row in `files`, and a `DataIssue` for each unlabelled row."""
    shards = _find_shards(files)
    _check_shards(shards)
    # If the shards number their classes differently, only the names are comparable.
    use_names = len({tuple(shard.class_names) for shard in shards if shard.class_names}) > 1
    reader = _ImageReader(exit_stack.enter_context(ExitStack()))
    for shard in shards:
        file = shard.file
        labels, row_splits = _read_labels_and_splits(shard, use_names=use_names)
        file_split = infer_split(*file.directories, file.name)
        positions = ((group, row) for group, size in enumerate(shard.row_group_sizes) for row in range(size))
        for index, (label, row_split, position) in enumerate(zip(labels, row_splits, positions, strict=True)):
            path = f"{file.path}#{index}"
            if label is None:
                yield file, DataIssue(path, "no label: its row has none")
            else:
                yield file, Sample(path, label, row_split or file_split, partial(reader.load_image, shard, *position))


def read_stored_class_names(files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, list[str]]]:
    """Yield each shard in `files` that has `ClassLabel` names, with the names in class id order."""
    for shard in _find_shards(files):
        if class_names := shard.class_names:
            yield shard.file, class_names


class _ImageReader:
    """A reader that keeps one batch of one row group in memory. Sequential access is fastest."""

    _parquet_file: ParquetFile  # the file of `_current_group`

    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        self._current_group: tuple[_Shard, int] | None = None
        self._batches: Iterator[list[bytes | None]] = iter(())
        self._batch: list[bytes | None] = []
        self._batch_start = 0

    def load_image(self, shard: _Shard, group: int, row: int) -> bytes:
        """Return the encoded image at index `row` of row group `group`."""
        if self._current_group != (shard, group) or row < self._batch_start:
            self._open_row_group(shard, group)
        while row >= self._batch_start + len(self._batch):
            self._batch_start += len(self._batch)
            self._batch = []
            with suppress(HopliteError), _wrap_arrow_errors(shard.file):
                self._batch = next(self._batches, [])
            if not self._batch:
                raise ImageDecodeError("its row group is corrupt")
        content = self._batch[row - self._batch_start]
        if content is None:
            raise ImageDecodeError("its row has no image bytes, and external paths are not followed")
        return content

    def _open_row_group(self, shard: _Shard, group: int) -> None:
        if self._current_group is None or self._current_group[0] is not shard:
            self._current_group = None
            self._exit_stack.close()
            with _wrap_arrow_errors(shard.file):
                self._parquet_file = _open_parquet_file(shard.file, self._exit_stack)
        metadata = self._parquet_file.metadata.row_group(group)
        batch_size = min(_MAX_BATCH_ROWS, 1 + _MAX_BATCH_BYTES * metadata.num_rows // max(metadata.total_byte_size, 1))
        record_batches = self._parquet_file.iter_batches(
            batch_size, row_groups=[group], columns=[shard.image_column], use_threads=False
        )
        self._batches = (
            [cell["bytes"] if isinstance(cell, dict) else cell for cell in batch.column(0).to_pylist()]
            for batch in record_batches
        )
        self._current_group = (shard, group)
        self._batch = []
        self._batch_start = 0


def _find_shards(files: Sequence[SourceFile]) -> list[_Shard]:
    shards = (_read_shard_metadata(file) for file in files if file.path.lower().endswith(".parquet"))
    return [shard for shard in shards if shard]


def _read_shard_metadata(file: SourceFile) -> _Shard | None:
    """Return the metadata of `file`, or None if it has no column of images."""
    with _wrap_arrow_errors(file), ExitStack() as exit_stack:
        parquet_file = _open_parquet_file(file, exit_stack)
        schema = parquet_file.schema_arrow
        groups = [parquet_file.metadata.row_group(index) for index in range(parquet_file.num_row_groups)]
    image_column = _find_image_column(file, schema)
    if image_column is None:
        return None
    check_row_count(file, sum(group.num_rows for group in groups))
    if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
        raise HopliteError(
            f"{file.location} has a row group of more than {MAX_ROW_GROUP_BYTES >> 30} GiB. "
            "Save it again with row_group_size=100."
        )
    class_names_by_column = _read_class_label_features(schema)
    label_columns = [schema.names[index] for index in list_label_candidates(schema.names)]
    return _Shard(
        file=file,
        image_column=image_column,
        label_columns=label_columns or list(class_names_by_column),
        class_names_by_column=class_names_by_column,
        row_group_sizes=[group.num_rows for group in groups],
    )


def _find_image_column(file: SourceFile, schema: Schema) -> str | None:
    import pyarrow as pa

    def is_binary(data_type: pa.DataType) -> bool:
        if pa.types.is_struct(data_type):
            return any(field.name == "bytes" and is_binary(field.type) for field in data_type)
        return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())

    binary_columns: list[str] = [field.name for field in schema if is_binary(field.type)]
    candidates = [column for column in binary_columns if normalize_name(column) in _IMAGE_COLUMNS] or binary_columns
    if len(candidates) > 1:
        raise HopliteError(
            f"{file.location} has images in {format_truncated_list(candidates)}. Rename the column to use to `image`."
        )
    return candidates[0] if candidates else None


def _read_class_label_features(schema: Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column in the Hugging Face metadata of `schema`."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [normalize_text(str(name)) for name in feature["names"]]
            for column, feature in features.items()
            if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except AttributeError, KeyError, TypeError, ValueError:  # another program wrote the file
        return {}


def _check_shards(shards: Sequence[_Shard]) -> None:
    """Raise `HopliteError` if none of `shards` has labels, or if a source has several copies of one shard."""
    if shards and not any(shard.label_columns for shard in shards):
        raise HopliteError(f"{shards[0].file.location} has no label column. Rename the column of labels to `label`.")
    first_files: dict[tuple[Path, Split | None, str], SourceFile] = {}
    for shard in shards:
        file = shard.file
        key = (file.container, infer_split(*file.directories, file.name), file.name.partition("-of-")[0])
        first_file = first_files.setdefault(key, file)
        if first_file is not file:
            raise HopliteError(
                f"{file.source} contains more than one version of the dataset: {first_file.path} and {file.path}. "
                "Pass the directory or the files of one version."
            )


def _read_labels_and_splits(shard: _Shard, *, use_names: bool) -> tuple[list[str | None], list[Split | None]]:
    """Return the label of each row of `shard`, and each row's split if there is a `split` column."""
    row_count = sum(shard.row_group_sizes)
    with _wrap_arrow_errors(shard.file), ExitStack() as exit_stack:
        parquet_file = _open_parquet_file(shard.file, exit_stack)
        split_columns = [column for column in parquet_file.schema_arrow.names if normalize_name(column) == "split"]
        cells_by_column = _read_text_columns(shard.file, parquet_file, [*shard.label_columns, *split_columns])
        if any(len(cells) != row_count for cells in cells_by_column.values()):
            raise EOFError(f"the column lengths do not match the {row_count:,} rows in the metadata")
    splits: list[Split | None] = [None] * row_count
    for column in split_columns:
        splits = [read_split(column, cell, shard.file.location) for cell in cells_by_column[column]]
    if not shard.label_columns:
        return [None] * row_count, splits
    candidates = [(column, cells_by_column[column]) for column in shard.label_columns]
    label_column, cells = candidates[choose_label_column(shard.file.location, candidates)]
    labels_by_cell = _parse_labels(shard, label_column, set(cells), use_names=use_names)
    return [labels_by_cell[cell] for cell in cells], splits


def _read_text_columns(file: SourceFile, parquet_file: ParquetFile, columns: list[str]) -> dict[str, list[str]]:
    """Return the cells of scalar `columns` as text. Row groups are read in order: an archive is slow to rewind."""
    cells_by_column: dict[str, list[str]] = {column: [] for column in columns}
    if not columns:
        return cells_by_column
    for group in range(parquet_file.num_row_groups):
        for column, values in parquet_file.read_row_group(group, columns, use_threads=False).to_pydict().items():
            if any(isinstance(value, list | dict | bytes) for value in values):
                raise HopliteError(
                    f"{file.location} has non-scalar values in {column!r}. Save one integer or name per row."
                )
            cells_by_column[column] += ["" if value is None else normalize_text(str(value)) for value in values]
    return cells_by_column


def _parse_labels(shard: _Shard, column: str, cells: set[str], *, use_names: bool) -> dict[str, str | None]:
    """Return the label of each distinct cell: the class name if `use_names`, and None if the label is missing."""
    parsed_cells = parse_label_cells(column, cells)
    if multi_label_cells := [cell for cell, cell_labels in parsed_cells.items() if len(cell_labels) > 1]:
        raise HopliteError(
            f"{shard.file.location} has multiple labels in one cell of {column!r}: "
            f"{format_truncated_list(multi_label_cells, max_count=3)}. Save it with one label in each row."
        )
    labels = {cell: next(iter(cell_labels), None) for cell, cell_labels in parsed_cells.items()}
    class_names = shard.class_names_by_column.get(column)
    # Hugging Face writes -1 for a withheld label. It is a class only in an unnamed column of -1 and 1.
    if class_names or set(labels.values()) - {None} != {"-1", "1"}:
        labels = {cell: None if label == "-1" else label for cell, label in labels.items()}
    if not class_names:
        return labels
    labels_by_id = {str(class_id): name if use_names else str(class_id) for class_id, name in enumerate(class_names)}
    if unknown_ids := {label for label in labels.values() if label is not None and label not in labels_by_id}:
        raise HopliteError(
            f"{shard.file.location} has the label {format_truncated_list(unknown_ids)}, but names only "
            f"{len(class_names):,} classes. Save it again with a name for each class."
        )
    return {cell: None if label is None else labels_by_id[label] for cell, label in labels.items()}


def _open_parquet_file(file: SourceFile, exit_stack: ExitStack) -> ParquetFile:
    from pyarrow.parquet import ParquetFile

    # With a buffer, pyarrow reads a row group page by page instead of all at once.
    return ParquetFile(exit_stack.enter_context(file.entry.open()), buffer_size=2**20, pre_buffer=False)


@contextmanager
def _wrap_arrow_errors(file: SourceFile) -> Iterator[None]:
    from pyarrow import ArrowException

    with wrap_read_errors(file.location):
        try:
            yield
        except (ArrowException, UnicodeDecodeError) as error:
            raise OSError(str(error).rstrip(".")) from error
