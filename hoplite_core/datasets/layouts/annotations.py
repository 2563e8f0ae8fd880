"""Selection of the annotation files, other than CSV tables, that label the images."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hoplite_core.datasets.layouts import records, sidecars
from hoplite_core.datasets.layouts.label_sets import (
    ImageScope,
    LabelSet,
    build_disagreement_error,
    is_bijection,
    read_label_set,
    should_override_directories,
)
from hoplite_core.datasets.layouts.table_columns import casefold_label, is_attribute
from hoplite_core.datasets.layouts.table_rows import (
    LabelEntry,
    has_label_file_name,
    has_unrelated_name,
    is_model_output,
    is_standalone_source,
)
from hoplite_core.datasets.layouts.unread_labels import (
    has_other_labels_in_file,
    has_other_labels_in_table,
    is_unsupported_label_file,
)
from hoplite_core.datasets.names import format_truncated_list, normalize_name, parse_integer
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.datasets.tables import Table
from hoplite_core.errors import HopliteError

# In a class directory, one object category occurs in at least this fraction of the annotated images.
_MIN_DOMINANT_FRACTION = 0.9
_SCORE_COLUMNS = {"score", "confidence", "probability"}

type AnnotationFailure = tuple[SourceFile, ImageScope, HopliteError]


def is_annotation_candidate(file: SourceFile) -> bool:
    """Return whether the name of `file` matches a record, sidecar, YOLO or unsupported label format."""
    has_suffix = file.name.lower().endswith(records.SUFFIXES + sidecars.SUFFIXES)
    return has_suffix or sidecars.is_yolo_config(file) or is_unsupported_label_file(file)


def is_record_table(file: SourceFile) -> bool:
    """Return whether `records` can read `file` as a table."""
    try:
        return file.name.lower().endswith(records.SUFFIXES) and records.read_record_table(file) is not None
    except HopliteError:
        return False


def read_annotations(
    files: Sequence[SourceFile],
    sidecar_images: dict[SourceFile, SourceFile],
    get_scope: Callable[[SourceFile], ImageScope],
    tables: Sequence[LabelSet],
) -> tuple[list[LabelSet], list[AnnotationFailure]]:
    """Return the label sets in `files` that add to the CSV `tables`, and the files whose labels cannot be used.

    Args:
        files: The possible annotation files.
        sidecar_images: The image of each file that is a sidecar.
        get_scope: The function that returns the images that a file can refer to.
        tables: The label sets of the CSV tables, which take precedence.

    Raises:
        HopliteError: Annotations disagree with the class directories or with another table.
    """
    failures: list[AnnotationFailure] = []
    candidates = list(_read_sidecar_label_sets(files, sidecar_images, get_scope))
    for file in files:
        if file not in sidecar_images and not is_model_output(file):
            scope = get_scope(file)
            try:
                candidates += _read_record_label_sets(file, scope)
            except HopliteError as error:
                failures.append((file, scope, error))
    candidates = _merge_by_file_name(candidates)
    candidates.sort(
        key=lambda candidate: (not candidate.has_objects, candidate.rank, _has_non_numeric_labels(candidate.labels)),
        reverse=True,
    )

    explicit_images = {image for label_set in candidates if all(label_set.rank) for image in label_set.images}
    explicit_scopes = {
        scope for scope in {candidate.scope for candidate in candidates} if scope.class_labels.keys() <= explicit_images
    }
    entries_by_image = {entry.image: (table.file, entry) for table in tables for entry in table.entries if entry.image}
    label_sets = []
    for label_set in candidates:
        if 2 * sum(image in entries_by_image for image in label_set.images) > len(label_set.images):
            _check_agreement(label_set, entries_by_image)
        elif _should_use_label_set(label_set, is_complete=label_set.scope in explicit_scopes):
            label_sets.append(label_set)
            entries_by_image |= {entry.image: (label_set.file, entry) for entry in label_set.entries if entry.image}
    return label_sets, failures


def _read_sidecar_label_sets(
    files: Sequence[SourceFile],
    sidecar_images: dict[SourceFile, SourceFile],
    get_scope: Callable[[SourceFile], ImageScope],
) -> Iterator[LabelSet]:
    for group in sidecars.read_sidecars(sidecar_images, files):
        first_sidecar = group[0]
        entries = [
            LabelEntry(file, position="", cell=image.name, image=image, labels=labels, split=None)
            for file, image, labels, _, _ in group
        ]
        if any(entry.labels for entry in entries):
            scope = get_scope(first_sidecar.image)
            # Beside class directories, sidecars for only a few images are comments, not labels.
            is_sparse = not scope.may_be_storage and 2 * len(group) < len(scope.class_labels)
            yield LabelSet(
                first_sidecar.file,
                scope,
                entries,
                has_label_header=True,
                is_explicit=first_sidecar.is_explicit and not is_sparse,
                has_objects=first_sidecar.has_objects,
            )


def _read_record_label_sets(file: SourceFile, scope: ImageScope) -> list[LabelSet]:
    """Return the label set in `file`, if any. Raise `HopliteError` only if `file` seems to have unusable labels."""
    error = HopliteError(
        f"{file.location} seems to contain labels in a format that cannot be joined to the images. Save them as "
        "labels.csv with the columns `file` and `label`."
    )
    table = None
    try:
        if file.name.lower().endswith(records.SUFFIXES):
            table = records.read_record_table(file)
        if table and scope.class_labels and _has_predictions(table):
            return []
        if table:
            label_set = read_label_set(table, scope, has_objects=table.has_objects)
            if has_unrelated_name(file) and not label_set.has_label_header:
                # It can contradict directory names, but not override them.
                is_label_like = _has_non_numeric_labels(label_set.labels) and not is_attribute(file.name)
                label_set = replace(label_set, is_explicit=False, has_label_structure=is_label_like)
            return [label_set]
    except HopliteError as cause:
        error = cause
    if is_standalone_source(file):
        raise error
    if table and has_other_labels_in_table(table, error, scope):
        raise error
    is_text = file.name.lower().endswith((".json", ".jsonl", ".ndjson", ".manifest", ".xml"))
    is_candidate = not table and (is_text or has_label_file_name(file) or is_unsupported_label_file(file))
    if is_candidate and has_other_labels_in_file(file, scope):
        raise error
    return []


def _has_predictions(table: Table) -> bool:
    """Return whether `table` is a model's output, such as a `results.json` with a score for each label."""
    has_score_column = not _SCORE_COLUMNS.isdisjoint(map(normalize_name, table.column_names))
    return has_score_column and "result" in table.file.name.lower()


def _merge_by_file_name(label_sets: Iterable[LabelSet]) -> list[LabelSet]:
    """Merge the `label_sets` with equal scope, file name, rank and `has_objects`.

    The `metadata.jsonl` files of all splits or shards thus become one table.
    """
    groups: dict[tuple[object, ...], list[LabelSet]] = defaultdict(list)
    for label_set in label_sets:
        groups[label_set.scope, label_set.file.name, label_set.rank, label_set.has_objects].append(label_set)
    return [
        replace(group[0], entries=[entry for member in group for entry in member.entries]) for group in groups.values()
    ]


def _should_use_label_set(label_set: LabelSet, *, is_complete: bool) -> bool:
    """Return whether `label_set` should label the images that it lists.

    `is_complete` means that explicit labels exist for every image in a class directory.
    """
    scope = label_set.scope
    if label_set.has_objects and scope.directory_labels:
        return _should_use_objects(label_set)
    if not scope.class_labels:
        return label_set.has_label_header or not scope.directory_labels or len(label_set.labels) > 1
    pairs = set(label_set.directory_pairs)
    is_storage = scope.may_be_storage
    if pairs and is_bijection(pairs) and all(len(entry.labels) < 2 for entry in label_set.entries):
        if all(directory == label for directory, label in pairs):
            return not label_set.images <= scope.class_labels.keys()
        if not label_set.uses_directory_names:
            # The classes are the same, so only their names can differ.
            has_better_names = is_storage or _has_non_numeric_labels(label_set.labels)
            if not has_better_names or not is_complete:
                return is_storage and label_set.has_label_header and len(pairs) > 1
    return should_override_directories(label_set)


def _should_use_objects(label_set: LabelSet) -> bool:
    """Return whether the object categories of `label_set` should override directory names.

    Within class directories, boxes often mark parts or other objects, and then are not image labels.
    """
    directory_labels = label_set.scope.directory_labels
    if label_set.scope.may_be_storage and len(label_set.labels) > 1:
        return True
    image_counts: Counter[str] = Counter()
    category_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in label_set.entries:
        if entry.image in directory_labels and entry.labels:
            image_counts[directory_labels[entry.image]] += 1
            category_counts[directory_labels[entry.image]].update(set(map(casefold_label, entry.labels)))
    match_count = sum(
        category_counts[name][casefold_label(name)] > image_count / 2
        or max(category_counts[name].values()) >= _MIN_DOMINANT_FRACTION * image_count
        for name, image_count in image_counts.items()
    )
    if 2 * match_count > len(image_counts) or not image_counts:
        return False
    if not label_set.scope.class_labels:
        return True
    if 2 * sum(len(entry.labels) > 1 for entry in label_set.entries) > len(label_set.entries):
        return False  # scenes, whose objects are not classes
    raise build_disagreement_error(label_set)


def _check_agreement(label_set: LabelSet, entries_by_image: Mapping[SourceFile, tuple[SourceFile, LabelEntry]]) -> None:
    """Raise if `label_set` is an explicit label table that partitions images differently from `entries_by_image`."""
    if label_set.has_objects or not all(label_set.rank) or not label_set.entries[0].position:
        return
    overlap = [
        (entries_by_image[entry.image], entry)
        for entry in label_set.entries
        if entry.image and entry.image in entries_by_image
    ]
    pairs = {
        (casefold_label(other.labels[0]), casefold_label(entry.labels[0]))
        for (_, other), entry in overlap
        if len(other.labels) == len(entry.labels) == 1
    }
    if not is_bijection(pairs):
        other_paths = format_truncated_list({file.path for (file, _), _ in overlap}, max_count=3)
        raise HopliteError(
            f"{label_set.file.location} and {other_paths} give the same images different labels. "
            "Remove one of these label files."
        )


def _has_non_numeric_labels(labels: Collection[str]) -> bool:
    return any(parse_integer(label) is None for label in labels)
