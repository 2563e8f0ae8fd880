"""Detection of labels in files that could not be joined to the images, so that directory names do not replace them."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from hoplite_core.datasets.layouts import table_columns
from hoplite_core.datasets.layouts.label_sets import ImageScope
from hoplite_core.datasets.layouts.table_rows import NoImageMatchError, has_label_file_name, is_metadata_file
from hoplite_core.datasets.names import normalize_name, parse_integer
from hoplite_core.datasets.source_files import SourceFile, has_image_suffix
from hoplite_core.datasets.tables import Table, read_bytes
from hoplite_core.errors import HopliteError

_ARRAY_SUFFIXES = (".mat", ".npy")
_OPAQUE_SUFFIXES = (".xls", ".ods", ".h5", ".hdf5", ".pkl", ".pickle", ".pt", ".feather", ".rds")
_LABEL_FILE_STEM = re.compile(
    r"(image|img|train|test|val|valid|all)?(labels?|groundtruth|gt)(train|test|val)?|y(train|test|val)"
)
_LABEL_VARIABLE = re.compile(r"label|^class$|^gt$|^y$", re.IGNORECASE)
_TOKEN = re.compile(r"[\w.-]+")
_NUMERIC_TEXT = re.compile(r"[-+0-9.,eE\[\]\" ]+")
_SAMPLE_ROW_COUNT = 2000


def is_unsupported_label_file(file: SourceFile) -> bool:
    """Return whether `file` has the name of a label file, in a format that cannot be joined to images."""
    name = file.name.lower()
    if name.endswith((*_ARRAY_SUFFIXES, ".yaml", ".yml")):
        return has_label_file_name(file) or "annos" in name or _has_label_stem(file)
    return name.endswith(_OPAQUE_SUFFIXES) and _has_label_stem(file)


def has_other_labels_in_table(table: Table, error: HopliteError, scope: ImageScope) -> bool:
    """Return whether `table`, which failed with `error`, seems to have labels other than the directory names.

    The label columns are compared with the class directories of `scope`.
    """
    names = table.column_names
    try:
        rows = [row.cells for row in table.iter_rows()]
    except HopliteError:
        return is_metadata_file(table.file) and bool(table_columns.find_label_columns(names))
    if not rows:
        return _is_required_label_file(table.file, scope)
    sample_rows = rows[:: len(rows) // _SAMPLE_ROW_COUNT + 1]
    expects_labels = table_columns.is_label_studio(names) or has_label_file_name(table.file) or scope.may_be_storage
    has_image_names = any(has_image_suffix(cell) for cells in sample_rows for cell in cells)
    if isinstance(error, NoImageMatchError):
        is_relevant = has_image_names and (expects_labels or is_metadata_file(table.file))
    else:
        is_relevant = has_image_names or expects_labels
    if not is_relevant:
        return False

    values_by_column = [{cells[column] for cells in sample_rows} - {""} for column in range(len(names))]
    candidates = table_columns.list_label_candidates(names)
    if not candidates and expects_labels and not table_columns.has_box_columns(names):
        candidates = [
            column
            for column, values in enumerate(values_by_column)
            if _are_categorical(values, len(sample_rows)) and not table_columns.is_attribute(names[column])
        ]
    if any(_matches_class_directories(values_by_column[column], names[column], scope) for column in candidates):
        return False
    return any(len(values_by_column[column]) > 1 for column in candidates)


def has_other_labels_in_file(file: SourceFile, scope: ImageScope) -> bool:
    """Return whether `file`, which is not a table, seems to label the images differently from their directories."""
    name = file.name.lower()
    if name.endswith(_OPAQUE_SUFFIXES):
        return True
    try:
        content = read_bytes(file)
    except HopliteError:
        return _has_label_stem(file)
    if not content.strip():
        return _is_required_label_file(file, scope)
    if name.endswith(_ARRAY_SUFFIXES):
        return _has_other_labels_in_array(file, content, scope)
    return _has_other_labels_in_text(file, content.decode(errors="replace").casefold(), scope)


def _has_other_labels_in_array(file: SourceFile, content: bytes, scope: ImageScope) -> bool:
    try:
        vectors = list(_load_vectors(file, content))
    except Exception:  # pickled, HDF5 or corrupt
        return _has_label_stem(file)
    label_vectors = [vector for vector in vectors if 2 * len(set(vector)) <= len(vector)]
    return bool(label_vectors) and not any(_matches_class_sizes(vector, scope) for vector in label_vectors)


def _has_other_labels_in_text(file: SourceFile, text: str, scope: ImageScope) -> bool:
    tokens = _TOKEN.findall(text)
    distinct_tokens = set(tokens)
    if not (has_label_file_name(file) or "label" in distinct_tokens):
        return False
    image_count = len(scope.matcher.images)
    mentions_image_names = 2 * sum(scope.image_names[token] for token in distinct_tokens) > image_count
    if mentions_image_names:
        match_count = sum(distinct_tokens.issuperset(_TOKEN.findall(name.casefold())) for name in scope.class_names)
        if 2 * match_count > len(scope.class_names) and not scope.may_be_storage:
            return False
        return "label" in distinct_tokens or "label" in file.name.lower() or _has_label_stem(file)
    # Otherwise look for one label per image, alone or at the end of each line.
    lines = [line for line in text.splitlines() if line.strip()]
    labels = tokens
    if len(lines) == image_count:
        labels = [label for line in lines for label in line.replace(",", " ").rsplit(maxsplit=1)[-1:]]
    return len(labels) == image_count >= 2 * len(set(labels)) and not _matches_class_sizes(labels, scope)


def _is_required_label_file(file: SourceFile, scope: ImageScope) -> bool:
    """Return whether an empty `file`, as a failed export leaves, would turn storage directories into classes."""
    return scope.may_be_storage and (_has_label_stem(file) or is_metadata_file(file))


def _has_label_stem(file: SourceFile) -> bool:
    return _LABEL_FILE_STEM.fullmatch(normalize_name(file.name.rpartition(".")[0])) is not None


def _are_categorical(values: Collection[str], row_count: int) -> bool:
    """Return whether a column's distinct `values` are flags, or repeated non-numeric text."""
    if len(values) > 1 and all(table_columns.parse_flag(value) is not None for value in values):
        return True
    return 2 * len(values) <= row_count and not any(map(_NUMERIC_TEXT.fullmatch, values))


def _matches_class_directories(values: Collection[str], column_name: str, scope: ImageScope) -> bool:
    """Return whether a column's distinct `values` are the directory names, or one class index for each directory."""
    if table_columns.matches_directories(values, scope.canonical_names):
        return True
    is_label_column = bool(table_columns.find_label_columns([column_name]))
    are_integers = all(parse_integer(value) is not None for value in values)
    return is_label_column and are_integers and len(values) == len(scope.class_names)


def _matches_class_sizes(labels: Sequence[str], scope: ImageScope) -> bool:
    """Return whether `labels` has the same class sizes as the directories of `scope`.

    If the image counts differ, only the class counts are compared.
    """
    if scope.may_be_storage:
        return False
    class_sizes = sorted(Counter(labels).values())
    if len(labels) == len(scope.class_labels):
        return class_sizes == scope.class_sizes
    return len(class_sizes) == len(scope.class_sizes)


def _load_vectors(file: SourceFile, content: bytes) -> Iterator[list[str]]:
    """Yield the variables and struct fields of the .npy or .mat `content` that may be label vectors."""
    if file.name.lower().endswith(".npy"):
        variables = {"labels": np.load(io.BytesIO(content), allow_pickle=False)}
    else:
        from scipy.io import loadmat  # slow to import

        variables = loadmat(io.BytesIO(content), squeeze_me=True)
    for name, array in variables.items():
        if not isinstance(array, np.ndarray):
            continue
        fields = {field: array[field] for field in array.dtype.names} if array.dtype.names else {name: array}
        for field, values in fields.items():
            if values.ndim and (_LABEL_VARIABLE.search(field) or _has_label_stem(file)):
                yield [str(value) for value in values.tolist()]
