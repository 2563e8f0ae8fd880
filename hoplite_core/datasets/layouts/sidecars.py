"""One annotation file for each image: WebDataset's `.cls` and `.json`, Pascal VOC, LabelMe and YOLO."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

import yaml

from hoplite_core.datasets.layouts import table_columns
from hoplite_core.datasets.layouts.label_cells import extract_labels
from hoplite_core.datasets.layouts.records import flatten_record, has_geometry
from hoplite_core.datasets.names import format_truncated_list, infer_split, normalize_name, parse_integer
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.datasets.tables import normalize_text, read_bytes, read_text
from hoplite_core.errors import HopliteError
from hoplite_core.utils.text import decode_unicode

SUFFIXES = (".cls", ".json", ".xml", ".txt")

_YOLO_LINE = re.compile(r"([0-9]+)(\s+-?[0-9.]+(e-?[0-9]+)?){4,}")
_ANNOTATION_DIRECTORY = re.compile(r"label|^ann|xml|json", re.IGNORECASE)


class Sidecar(NamedTuple):
    """The labels in the annotation file of one image."""

    file: SourceFile
    image: SourceFile
    labels: list[str]
    has_objects: bool = False  # the labels are those of boxes or polygons
    is_explicit: bool = False  # the format or the key identifies the label as the image's class


def match_sidecars(files: Iterable[SourceFile], images: Iterable[SourceFile]) -> dict[SourceFile, SourceFile]:
    """Map each of `files` to the image in `images` with the same stem.

    The file must be in the image's directory or in an annotation directory.
    """
    candidates = [file for file in files if file.name.lower().endswith(SUFFIXES)]
    if not candidates:
        return {}
    index: dict[tuple[object, ...], list[SourceFile]] = defaultdict(list)
    for image in images:
        for key in _build_keys(image, _get_stem(image.name)):
            index[key].append(image)
    matches = {}
    for file in candidates:
        stem = _get_stem(file.name)
        stem_keys = _build_keys(file, stem)
        inner_stem_keys = _build_keys(file, _get_stem(stem))  # as in `1.jpg.json`
        keys = [stem_keys[0], inner_stem_keys[0]]
        if any(map(_ANNOTATION_DIRECTORY.search, file.directories)):
            keys += stem_keys[1:] + inner_stem_keys[1:]
        for key in keys:
            same_stem_images = index.get(key, [])
            if 1 < len(same_stem_images) <= 3:  # Pascal VOC has two PNG masks for a JPEG image
                same_stem_images = [image for image in same_stem_images if not image.name.endswith(".png")]
            if len(same_stem_images) == 1:
                matches[file] = same_stem_images[0]
                break
    return matches


def read_sidecars(matches: dict[SourceFile, SourceFile], files: Sequence[SourceFile]) -> Iterator[list[Sidecar]]:
    """Yield the sidecars in `matches` that have labels, grouped by source and format.

    YOLO's class names are read from `files`.
    """
    groups: dict[tuple[object, ...], list[Sidecar]] = defaultdict(list)
    for file, image in matches.items():  # in listing order, so that a compressed tar is read once
        if sidecar := _read_sidecar(file, image):
            groups[image.source, file.name.rpartition(".")[2].lower(), sidecar.has_objects].append(sidecar)
    for (_, suffix, has_objects), group in groups.items():
        if suffix == "txt" and has_objects:
            names = _read_yolo_names(group[0].file, files)
            yield [sidecar._replace(labels=[names.get(label, label) for label in sidecar.labels]) for sidecar in group]
        elif suffix != "txt" or not _are_captions(group):
            yield group


def is_yolo_config(file: SourceFile) -> bool:
    """Return whether `file` can contain YOLO's class names."""
    return file.name.lower().endswith((".yaml", ".yml")) or file.name == "obj.names"


def _are_captions(sidecars: Sequence[Sidecar]) -> bool:
    """Return whether the number of distinct texts exceeds half the number of `sidecars`.

    Unlike captions, labels occur at least twice on average.
    """
    return 2 * len({sidecar.labels[0] for sidecar in sidecars}) > len(sidecars)


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _build_keys(file: SourceFile, stem: str) -> list[tuple[object, ...]]:
    """Return the lookup keys for `stem`, most specific first.

    The keys are scoped to the directory of `file`, to its split and directory name, to its split, and globally.
    """
    split = infer_split(*file.directories)
    return [(file.container, file.directories, stem), (split, file.directories[-1], stem), (split, stem), (stem,)]


def _read_sidecar(file: SourceFile, image: SourceFile) -> Sidecar | None:
    """Read the labels of `image` from `file`, or return None if `file` is unreadable or has no labels.

    `image` is then reported as unlabelled.
    """
    suffix = file.name.rpartition(".")[2].lower()
    try:
        if suffix == "xml":
            names = [element.text for element in ElementTree.fromstring(read_bytes(file)).findall("object/name")]
            return Sidecar(file, image, extract_labels(names), has_objects=True) if names else None
        text = decode_unicode(read_bytes(file), file.path).strip()
        document = json.loads(text) if suffix == "json" else None
    except HopliteError, ValueError, LookupError, RecursionError, ElementTree.ParseError:
        return None
    if suffix == "json":
        return _convert_json(file, image, document)
    lines = [normalize_text(line) for line in text.split("\n") if line.strip()]
    if suffix == "cls":
        return Sidecar(file, image, extract_labels(lines), is_explicit=True)
    if lines and all(map(_YOLO_LINE.fullmatch, lines)):
        return Sidecar(file, image, extract_labels([line.split()[0] for line in lines]), has_objects=True)
    if len(lines) == 1 and " " not in lines[0] and (labels := extract_labels(lines)):
        return Sidecar(file, image, labels)
    return None


def _convert_json(file: SourceFile, image: SourceFile, document: object) -> Sidecar | None:
    if not isinstance(document, dict):
        return None
    record = flatten_record(document)
    keys = list(record)
    label_keys = [keys[column] for column in table_columns.find_label_columns(keys)]
    if not label_keys:
        return None
    labels = {key: extract_labels(record[key]) for key in label_keys}
    # A class id beside a class name is the same label, so only the name is used.
    non_numeric_labels = {
        key: value for key, value in labels.items() if any(parse_integer(label) is None for label in value)
    }
    merged_labels = extract_labels(list((non_numeric_labels or labels).values()))
    has_objects = has_geometry(record[label_keys[0]])
    # A nested key, such as XMP's colour `Label`, may describe something else.
    is_explicit = label_keys[0] in document and normalize_name(label_keys[0]) in ("label", "cls")
    return Sidecar(file, image, merged_labels, has_objects=has_objects, is_explicit=is_explicit and not has_objects)


def _read_yolo_names(sidecar_file: SourceFile, files: Sequence[SourceFile]) -> dict[str, str]:
    """Return class names by index, from the `data.yaml` or `obj.names` in the source of `sidecar_file`."""
    name_lists = {}
    for file in files:
        if is_yolo_config(file) and file.source == sidecar_file.source:
            with suppress(HopliteError, yaml.YAMLError, RecursionError, ValueError):
                text = read_text(file)
                config = {"names": text.strip().split("\n")} if file.name == "obj.names" else yaml.safe_load(text)
                if isinstance(config, dict) and isinstance(names := config.get("names"), list | dict):
                    items = names.items() if isinstance(names, dict) else enumerate(names)
                    name_lists[file.path] = {
                        str(class_id): normalize_text(str(name))
                        for class_id, name in items
                        if isinstance(name, str | int)
                    }
    first_names = next(iter(name_lists.values()), {})
    if any(names != first_names for names in name_lists.values()):
        raise HopliteError(
            f"{format_truncated_list(name_lists)} in {sidecar_file.source} name different YOLO classes. "
            "Keep only one of these files."
        )
    return first_names
