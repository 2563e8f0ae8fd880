"""Recognition of the file, label and split columns of a label table by name, and parsing of their cells.

Column names are compared after `normalize_name`.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.names import format_truncated_list, infer_split, normalize_name, parse_integer
from hoplite_core.errors import HopliteError

type _Tiers = tuple[str, ...]  # in order of precedence; each tier is a space-separated list of column names

_FILE_COLUMN_TIERS: _Tiers = (
    "path paths filepath filepaths imagepath imgpath relativepath fullpath",
    "filename filenames file files fname imagefile imagefilename imagename imgname",
    "image images img photo picture imageindex",
    "imageid imgid fileid idcode",
    "id name",
)
_LABEL_COLUMN_TIERS: _Tiers = (
    "label labels",
    "class classes classname classlabel classid classindex classidx labelname labelid finelabel cls",
    "category categoryname categoryid target groundtruth y",
    "diagnosis dx breed species",
    "choice choices findinglabels",
)
_SPLIT_COLUMN_TIERS: _Tiers = ("split", "set subset dataset partition phase usage")
_EXPLICIT_LABEL_COLUMNS = {"label", "labels", "target", "groundtruth", "y"}
_REVISED_LABEL_COLUMN = re.compile(
    r"(true|correct|corrected|final|new|verified|revised|reviewed|gold|clean|gt)(label|class)"
    r"|(label|class)(v?[0-9]+|true|corrected|final|new|verified)|groundtruth|relabel"
)
_ATTRIBUTE_COLUMN = re.compile(
    r"text|caption|prompt|description|licen[cs]e|author|photographer|annotator|credit|owner|copyright|source|url"
    r"|camera|device|date|time|year|width|height|size|format|note|comment|quality"
    r"|patient|subject(id|no|number)|writer|user|session|font"
)
_BOX_COLUMN_SETS = ({"x", "y"}, {"xmin", "ymin"}, {"x1", "y1"}, {"bbox"})
# Label Studio adds these to the task's data and the annotation's results.
LABEL_STUDIO_COLUMNS = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
_SPLIT_FLAG_COLUMNS: dict[str, tuple[Split, Split]] = {  # the split for false, then for true
    **dict.fromkeys(["isvalid", "isval"], ("train", "validation")),
    **dict.fromkeys(["istrain", "istraining"], ("test", "train")),
    "istest": ("train", "test"),
}
_MISSING_VALUES = {"", "?", "NA", "N/A", "n/a", "nan", "NaN", "NULL", "null", "<NA>"}
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}


def find_file_columns(column_names: Sequence[str]) -> list[int]:
    """Return the indices of the `column_names` that denote image paths or ids, in order of precedence."""
    return [column for tier in _group_by_tier(column_names, _FILE_COLUMN_TIERS) for column in tier]


def find_label_columns(column_names: Sequence[str]) -> list[int]:
    """Return the indices of the `column_names` in the first matching tier of `_LABEL_COLUMN_TIERS`.

    There can be several, such as a class id and a class name.
    """
    if "x" in map(normalize_name, column_names):  # then y is a coordinate
        column_names = ["" if normalize_name(name) == "y" else name for name in column_names]
    return next(filter(None, _group_by_tier(column_names, _LABEL_COLUMN_TIERS)), [])


def find_split_column(column_names: Sequence[str], rows: Iterable[Sequence[str]]) -> int | None:
    """Return the index of the split column in `column_names`, or None.

    An ambiguous column, such as `dataset`, counts only if a cell in `rows` names a split.
    """
    explicit_columns, possible_columns = _group_by_tier(column_names, _SPLIT_COLUMN_TIERS)
    explicit_columns += [
        column for column, name in enumerate(column_names) if normalize_name(name) in _SPLIT_FLAG_COLUMNS
    ]
    if explicit_columns:
        return explicit_columns[0]
    if not possible_columns:
        return None
    return next((column for cells in rows for column in possible_columns if infer_split(cells[column])), None)


def list_label_candidates(column_names: Sequence[str]) -> list[int]:
    """Return the indices of the `column_names` whose cells must agree for the labels to be unambiguous.

    Beside a `label` or `target` column, `category` is an attribute, but `corrected_label` is a candidate.
    """
    normalized_names = [normalize_name(name) for name in column_names]
    candidates = find_label_columns(column_names)
    is_explicit = any(normalized_names[column] in _EXPLICIT_LABEL_COLUMNS for column in candidates)
    if not is_explicit or is_label_studio(column_names):
        tiers = _group_by_tier(column_names, _LABEL_COLUMN_TIERS)
        candidates += [column for tier in tiers for column in tier if normalized_names[column] != "y"]
    candidates += [column for column, name in enumerate(normalized_names) if _REVISED_LABEL_COLUMN.fullmatch(name)]
    return list(dict.fromkeys(candidates))


def choose_label_column(location: str, candidates: Sequence[tuple[str, Sequence[object]]]) -> int:
    """Return the index of the label column in `candidates`, which are (column name, cells) pairs.

    Raises:
        HopliteError: The non-empty candidates do not partition the rows identically. The message names `location`.
    """
    names = [name for name, _ in candidates]
    non_empty = {index: cells for index, (_, cells) in enumerate(candidates) if any(cells)}
    distinct_row_count = len(set(zip(*non_empty.values(), strict=True)))
    if any(len(set(cells)) != distinct_row_count for cells in non_empty.values()):
        raise HopliteError(
            f"The label column of {location} is ambiguous: {format_truncated_list(names)} differ. "
            "Keep one of these columns, and name it `label`."
        )
    if not non_empty:
        return 0
    # Equivalent columns can spell the classes differently. Prefer the highest tier, and then names to numbers.
    indices = list(non_empty)
    preferred = [indices[position] for position in find_label_columns([names[index] for index in indices])] or indices
    return max(preferred, key=lambda index: any(parse_integer(str(cell)) is None for cell in set(non_empty[index])))


@lru_cache(maxsize=4096)
def find_label_key(keys: tuple[str, ...]) -> str | None:
    """Return the label key with the highest precedence among a JSON object's `keys`, or None if there is none."""
    return next((keys[column] for column in find_label_columns(keys)), None)


def is_attribute(column_name: str) -> bool:
    """Return whether `column_name` names a common property of an image other than its class."""
    return _ATTRIBUTE_COLUMN.search(normalize_name(column_name)) is not None


def is_generic_id(column_name: str) -> bool:
    """Return whether `column_name` is `id` or `name`, which may identify rows instead of files."""
    return normalize_name(column_name) in _FILE_COLUMN_TIERS[-1].split()


def is_label_studio(column_names: Sequence[str]) -> bool:
    """Return whether `column_names` includes Label Studio's `annotation_id` and `annotator`."""
    return {"annotationid", "annotator"} <= set(map(normalize_name, column_names))


def has_box_columns(column_names: Sequence[str]) -> bool:
    """Return whether `column_names` includes the coordinates of a bounding box."""
    normalized_names = set(map(normalize_name, column_names))
    return any(names <= normalized_names for names in _BOX_COLUMN_SETS)


def matches_directories(labels: Collection[str], directory_names: Collection[str]) -> bool:
    """Return whether most of the distinct `labels` are among the case-folded `directory_names`."""
    return 2 * sum(casefold_label(label) in directory_names for label in labels) > len(labels)


@lru_cache(maxsize=2**16)
def casefold_label(label: str) -> str:
    """Normalize and case-fold `label` for comparison.

    Single characters keep their case, because `A` and `a` are different classes.
    """
    return label if len(label) == 1 else (parse_label(label) or label).casefold()


@lru_cache(maxsize=2**16)
def parse_label(text: str) -> str | None:
    """Return the label in `text`, or None for a missing value. Integers are normalized: `03` and `3.0` become `3`."""
    if text in _MISSING_VALUES or text in _SPREADSHEET_ERRORS:
        return None
    number = parse_integer(text)
    return text if number is None else str(number)


@lru_cache(maxsize=4096)
def parse_flag(text: str) -> bool | None:
    """Parse `text` as 0, 1, true or false. Return None for any other value."""
    number = parse_integer(text)
    return bool(number) if number in (0, 1) else {"true": True, "false": False}.get(text.lower())


@lru_cache(maxsize=4096)
def parse_split(column_name: str, text: str) -> Split | None:
    """Parse `text` as a split name, or as a boolean if `column_name` is a flag such as `is_train`."""
    splits = _SPLIT_FLAG_COLUMNS.get(normalize_name(column_name))
    if splits and (flag := parse_flag(text)) is not None:
        return splits[flag]
    return infer_split(text)


def read_split(column_name: str, text: str, location: str) -> Split | None:
    """Return the result of `parse_split`, or raise `HopliteError` for a non-empty cell that is not a split."""
    split = parse_split(column_name, text)
    if split is None and text:
        raise HopliteError(
            f"{location}: {column_name} is {text!r}. Write train, validation or test, or rename the column."
        )
    return split


def _group_by_tier(column_names: Sequence[str], tiers: _Tiers) -> list[list[int]]:
    """Return the indices of the `column_names` in each of `tiers`."""
    columns_by_tier: list[list[int]] = [[] for _ in tiers]
    for column, name in enumerate(column_names):
        if (tier := _find_tier(name, tiers)) is not None:
            columns_by_tier[tier].append(column)
    return columns_by_tier


@lru_cache(maxsize=4096)
def _find_tier(column_name: str, tiers: _Tiers) -> int | None:
    return next((index for index, names in enumerate(tiers) if normalize_name(column_name) in names.split()), None)
