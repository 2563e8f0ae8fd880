"""Label tables in formats other than CSV: JSON, JSON Lines, Parquet, Excel, and COCO, CVAT or Label Studio exports."""

import io
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any
from xml.etree import ElementTree

from hoplite_core.datasets.layouts import table_columns
from hoplite_core.datasets.layouts.label_cells import OBJECT_KEYS, extract_labels
from hoplite_core.datasets.layouts.table_rows import has_unrelated_name, is_declared_label_file
from hoplite_core.datasets.source_files import MAX_FILES, SourceFile, has_image_suffix
from hoplite_core.datasets.tables import HEADER_SEARCH_ROWS, Table, TableRow, normalize_text, read_bytes
from hoplite_core.errors import HopliteError
from hoplite_core.utils.text import decode_unicode

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".parquet", ".xlsx", ".xml")

_MAX_COLUMNS = 2000
_GEOMETRY_KEYS = {"bbox", "boxes", "box", "bndbox", "xmin", "points", "coordinates", "rectanglelabels", "polygonlabels"}

type Record = dict[str, Any]


@dataclass(frozen=True, eq=False)
class RecordTable(Table):
    """A table whose rows are already parsed."""

    parsed_rows: Sequence[TableRow]
    row_unit: str  # "row" or "record", for messages
    has_objects: bool  # the labels are those of boxes or polygons, not of whole images

    def iter_rows(self) -> Iterator[TableRow]:
        return iter(self.parsed_rows)

    def format_position(self, line: int) -> str:
        return f"{self.row_unit} {line}"


def read_record_table(file: SourceFile) -> RecordTable | None:
    """Return the table in `file`, or None if the content has no supported table structure.

    Raises:
        HopliteError: The file is too large or cannot be parsed.
    """
    content = read_bytes(file)
    suffix = file.name.rpartition(".")[2].lower()
    try:
        if suffix == "xlsx":
            return _read_workbook(file, content)
        if suffix == "parquet":
            return _build_table(file, _read_parquet(content))
        if suffix == "xml":
            return _build_table(file, _convert_cvat(ElementTree.fromstring(content)))
        document = _parse_json(decode_unicode(content, file.location))
        # Values without a key may be anything, such as credits, unless the file's name says otherwise.
        is_label_file = (is_declared_label_file(file) and not has_unrelated_name(file)) or "class" in file.name.lower()
        value_column = "label" if is_label_file else "value"
        return _build_table(file, _convert_json(document, value_column))
    except HopliteError:
        raise
    except Exception as error:  # the parsers share no base exception
        raise HopliteError(
            f"Cannot parse {file.location} ({type(error).__name__}: {error}). Export it again."
        ) from None


def flatten_record(record: Mapping[str, Any]) -> Record:
    """Return `record` with the fields of nested objects at the top level, and its objects' labels under `label`."""
    # Vertex AI names the label `classificationAnnotation`.
    flat_record = {
        "label" if key.startswith("classificationAnnotation") else key: value for key, value in record.items()
    }
    for key, value in list(flat_record.items()):
        if isinstance(value, dict) and key not in OBJECT_KEYS and not table_columns.find_label_key((key,)):
            flat_record = value | flat_record
            del flat_record[key]
    object_key = next(
        (key for key in OBJECT_KEYS if flat_record.get(key) and isinstance(flat_record[key], list | dict)), None
    )
    if object_key and not table_columns.find_label_key(tuple(flat_record)):
        flat_record["label"] = flat_record.pop(object_key)
    return flat_record


def has_geometry(value: object) -> bool:
    """Return whether the JSON `value` contains a bounding box or a polygon."""
    if isinstance(value, dict):
        return not _GEOMETRY_KEYS.isdisjoint(value) or any(map(has_geometry, value.values()))
    return isinstance(value, list) and any(map(has_geometry, value))


def _parse_json(text: str) -> object:
    """Parse `text` as one JSON document, or as JSON Lines into a list."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
    records = []
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line_number}: {error.msg}") from None
    return records


def _convert_json(document: object, value_column: str) -> list[Record]:
    if isinstance(document, list):
        if all(isinstance(item, list) and len(item) == 2 for item in document):
            return [{"file": name, value_column: label} for name, label in document]
        if not all(isinstance(item, dict) for item in document):
            return []
        if any(isinstance(item.get("data"), dict) and "annotations" in item for item in document):
            return [record for task in document for record in _convert_label_studio_task(task)]
        return [flatten_record(item) for item in document]
    if not isinstance(document, dict):
        return []
    if all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        return _convert_coco(document)
    return _convert_mapping(document, value_column)


def _convert_mapping(document: Record, value_column: str) -> list[Record]:
    keys = list(document)
    if any(map(has_image_suffix, keys)):
        return [
            {"file": key} | flatten_record(value if isinstance(value, dict) else {value_column: value})
            for key, value in document.items()
        ]
    if keys and all(isinstance(value, dict) and "filename" in value for value in document.values()):  # VGG's annotator
        return [flatten_record(value) for value in document.values()]
    if (records := _convert_columns(document)) is not None:
        return records
    labels = document.get("labels")
    classes = document.get("classes")
    if isinstance(labels, dict) and isinstance(classes, list):  # FiftyOne
        class_names = dict(enumerate(classes))
        return [
            {"file": key, "label": class_names.get(label, label) if isinstance(label, int) else label}
            for key, label in labels.items()
        ]
    records = _convert_groups(document, value_column)
    if not records and all(isinstance(value, str | int) for value in document.values()):
        return [{"id": key, value_column: value} for key, value in document.items()]
    return records


def _convert_columns(document: Record) -> list[Record] | None:
    """Convert `document` to records if the keys include a file column and a label column, or else return None."""
    keys = list(document)
    file_columns = table_columns.find_file_columns(keys)
    if not file_columns or not table_columns.find_label_columns(keys):
        return None
    paths = document[keys[file_columns[0]]]
    if isinstance(paths, str):  # JSON Lines with one line
        return [flatten_record(document)]
    if isinstance(paths, list) and not any(isinstance(path, dict) for path in paths):  # one list for each column
        columns = {
            key: cells for key, cells in document.items() if isinstance(cells, list) and len(cells) == len(paths)
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(paths, dict):  # pandas' default orientation
        return [{key: column.get(index) for key, column in document.items()} for index in paths]
    return None


def _convert_groups(document: Record, value_column: str) -> list[Record]:
    """Convert `document`, which groups file names or records by label or by split, to a list of records."""
    records = []
    for key, value in document.items():
        if isinstance(value, list) and all(isinstance(item, str) and has_image_suffix(item) for item in value):
            column_name = "split" if all(table_columns.parse_split("", name) for name in document) else value_column
            records += [{"file": name, column_name: key} for name in value]
        elif isinstance(value, list | dict):  # a wrapper, such as {"train": [...]}
            split = {"split": key} if table_columns.parse_split("", key) else {}
            nested = _convert_json(value, "label" if table_columns.find_label_key((key,)) else value_column)
            records += [split | record for record in nested if table_columns.find_file_columns(list(record))]
    return records


def _convert_coco(document: Record) -> list[Record]:
    names = {category["id"]: category["name"] for category in document["categories"]}
    objects = defaultdict(list)
    for annotation in document["annotations"]:
        label = names[annotation["category_id"]]
        has_shape = annotation.get("bbox") or annotation.get("segmentation")
        objects[annotation["image_id"]].append({"label": label, "bbox": None} if has_shape else label)
    return [{"file": image["file_name"], "label": objects[image["id"]]} for image in document["images"]]


def _convert_label_studio_task(task: Record) -> Iterator[Record]:
    """Yield a record for each annotation of `task`, with the columns of a JSON-MIN export."""
    values = [value for value in task["data"].values() if isinstance(value, str)]
    image = next((value for value in values if has_image_suffix(value.partition("?")[0])), task["data"].get("image"))
    annotations = [annotation for annotation in task.get("annotations", []) if not annotation.get("was_cancelled")]
    for annotation in annotations or [{}]:
        results = defaultdict(list)
        for result in annotation.get("result", []):
            if extract_labels(result.get("value")):
                results[result.get("from_name", "label")].append(result["value"])
        yield {"image": image, "annotation_id": None, "annotator": None, **results}


def _convert_cvat(root: ElementTree.Element) -> list[Record]:
    """Return a record for each image in `root`, labelled by tags, or by shapes if no image has a tag."""
    if root.find("image/tag") is not None:
        return [
            {"file": image.get("name"), "label": [tag.get("label") for tag in image.findall("tag")]}
            for image in root.findall("image")
        ]
    return [
        {"file": image.get("name"), "label": [{"label": shape.get("label"), "bbox": None} for shape in image]}
        for image in root.findall("image[@name]")
    ]


def _read_parquet(content: bytes) -> list[Record]:
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(io.BytesIO(content))
    if parquet.metadata.num_rows > MAX_FILES or not table_columns.find_file_columns(parquet.schema_arrow.names):
        return []
    return [flatten_record(record) for record in parquet.read(use_threads=False).to_pylist()]


def _read_workbook(file: SourceFile, content: bytes) -> RecordTable | None:
    """Read the sheets that have a file column from the workbook `content`.

    If there are several such sheets, a sheet name that denotes a split is the default split of that sheet's rows.
    """
    from openpyxl import load_workbook

    sheets: dict[str, dict[int, Record]] = {}
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        for sheet in load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers store wrong dimensions
            if records := _read_sheet(islice(sheet.iter_rows(values_only=True), MAX_FILES)):
                sheets[sheet.title] = records
    if len(sheets) == 1:
        [records] = sheets.values()
        return _build_table(file, list(records.values()), list(records))
    merged = [
        ({"split": title} if table_columns.parse_split("", title) else {}) | record
        for title, records in sheets.items()
        for record in records.values()
    ]
    return _build_table(file, merged)


def _read_sheet(rows: Iterable[Sequence[object]]) -> dict[int, Record]:
    column_names: list[str] = []
    records = {}
    for row_number, row in enumerate(rows, 1):
        cells = [_format_cell(value) for value in row]
        if not column_names and sum(map(bool, cells)) > 1 and table_columns.find_file_columns(cells):
            column_names = [f"{cell} " if cell in cells[:index] else cell for index, cell in enumerate(cells)]
        elif column_names and any(cells):
            records[row_number] = dict(zip(column_names, cells, strict=False))
        elif not column_names and row_number > HEADER_SEARCH_ROWS:
            break
    return records


def _build_table(file: SourceFile, records: Sequence[Record], row_numbers: Sequence[int] = ()) -> RecordTable | None:
    keys = list(dict.fromkeys(key for record in records for key in record))
    if not 1 < len(keys) <= _MAX_COLUMNS:
        return None
    rows = [
        TableRow(row_number, [_format_cell(record.get(key)) for key in keys])
        for row_number, record in zip(row_numbers or range(1, len(records) + 1), records, strict=True)
    ]
    label_keys = [keys[column] for column in table_columns.find_label_columns(keys)] or keys
    has_objects = any(has_geometry(record.get(key)) for record in records for key in label_keys)
    column_names = [normalize_text(key) for key in keys]
    return RecordTable(
        file,
        text="",
        delimiter="",
        column_names=column_names,
        skip_row_count=0,
        parsed_rows=rows,
        row_unit="row" if row_numbers else "record",
        has_objects=has_objects,
    )


def _format_cell(value: object) -> str:
    if isinstance(value, list | dict):
        labels = extract_labels(value)
        return json.dumps(labels) if len(labels) > 1 else "".join(labels)
    return "" if value is None else normalize_text(str(value))
