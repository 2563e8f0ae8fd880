"""Parsing of table cells and JSON values that can contain several labels."""

import ast
import json
import re
from collections.abc import Collection, Iterable

from hoplite_core.datasets.layouts.table_columns import find_label_key, parse_label
from hoplite_core.datasets.names import normalize_name
from hoplite_core.datasets.tables import normalize_text

# The keys under which annotation tools list the objects in an image.
OBJECT_KEYS = ("objects", "shapes", "annotations", "instances", "regions", "detections")
_NESTED_KEYS = (
    "choices",
    "rectanglelabels",
    "polygonlabels",
    "brushlabels",
    "classTitle",
    "displayName",
    "name",
    *OBJECT_KEYS,
)
_PLURAL_COLUMNS = {"labels", "classes", "tags", "categories", "findinglabels"}
_MAX_PART_COUNT = 50
_MAX_LITERAL_LENGTH = 2**16


def extract_labels(value: object) -> list[str]:
    """Return the distinct labels in the JSON `value`: a scalar, a list, or an annotation object."""
    if isinstance(value, list):
        return list(dict.fromkeys(label for item in value for label in extract_labels(item)))
    if isinstance(value, dict):
        key = find_label_key(tuple(map(str, value))) or next((key for key in _NESTED_KEYS if key in value), None)
        return extract_labels(value.get(key))
    label = None if value is None else parse_label(normalize_text(str(value)))
    return [label] if label else []


def parse_label_cells(column_name: str, cells: Iterable[str]) -> dict[str, list[str]]:
    """Return the labels in each distinct cell of the column `column_name`.

    A separator can be part of a class name, as in `tench, Tinca tinca`, so the whole column decides whether it is one.
    """
    labels_by_cell = {cell: _parse_literal(cell) for cell in set(cells)}
    names = {label for cell_labels in labels_by_cell.values() for label in cell_labels}
    is_plural = normalize_name(column_name) in _PLURAL_COLUMNS
    separators = [separator for separator in "|;, " if _is_separator(separator, names, is_plural=is_plural)]
    if len(separators) > 1 and " " in separators:  # the space in `a, b` is padding
        separators.remove(" ")
    if not separators:
        return labels_by_cell
    pattern = re.compile(f"[{''.join(separators)}]")
    return {
        cell: extract_labels([part for label in cell_labels for part in pattern.split(label)])
        for cell, cell_labels in labels_by_cell.items()
    }


def _parse_literal(cell: str) -> list[str]:
    """Return the labels in `cell`, parsed as JSON or as a list that pandas wrote. Any other text is one label."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return extract_labels(cell)
    try:
        return extract_labels(json.loads(cell))
    except ValueError, RecursionError:
        pass
    try:
        # NumPy writes no commas, and Python would concatenate adjacent strings.
        return extract_labels(ast.literal_eval(cell[:_MAX_LITERAL_LENGTH].replace("' '", "', '")))
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return extract_labels(cell)


def _count_near_subsets(compounds: Iterable[list[str]]) -> int:
    """Count the distinct `compounds` that equal another compound with one part added or removed.

    For example, `clear water` and `clear water road` both count.
    """
    part_sets = {frozenset(parts) for parts in compounds if len(parts) <= _MAX_PART_COUNT}
    pairs = [(parts, parts - {part}) for parts in part_sets for part in parts if parts - {part} in part_sets]
    return len({parts for pair in pairs for parts in pair})


def _is_separator(separator: str, names: Collection[str], *, is_plural: bool) -> bool:
    """Return whether splitting `names` at `separator` mostly gives parts that are also labels."""
    compounds = [[part.strip().casefold() for part in name.split(separator)] for name in names if separator in name]
    if not compounds:
        return False
    known_labels = {name.casefold() for name in names if separator not in name}
    known_labels |= {parts[0] for parts in compounds} & {part for parts in compounds for part in parts[1:]}
    if separator in "|;" or (separator == "," and is_plural):
        return 2 * sum(not known_labels.isdisjoint(parts) for parts in compounds) >= len(compounds)
    match_count = sum(known_labels.issuperset(parts) for parts in compounds)
    if separator == ",":
        return 2 * match_count >= len(compounds)
    if is_plural and 2 * _count_near_subsets(compounds) > len(compounds):
        return True
    # `orange juice` can be a class beside `orange` and `juice`.
    return 2 * match_count > len(compounds) and (is_plural or match_count > 2)
