"""Images with label tables or annotation files, which may label all images, some beside class directories, or none.

`table_rows` parses CSV tables, `annotations` the other formats, and `label_sets` decides whether their labels override
directory names. This module merges the results into samples.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.layouts import class_directories
from hoplite_core.datasets.layouts.annotations import (
    AnnotationFailure,
    is_annotation_candidate,
    is_record_table,
    read_annotations,
)
from hoplite_core.datasets.layouts.label_sets import ImageScope, LabelSet, read_label_set, should_override_directories
from hoplite_core.datasets.layouts.sidecars import match_sidecars
from hoplite_core.datasets.layouts.table_columns import casefold_label
from hoplite_core.datasets.layouts.table_rows import (
    LabelEntry,
    NotALabelTableError,
    is_declared_label_file,
    is_table_candidate,
    open_table,
)
from hoplite_core.datasets.layouts.unread_labels import has_other_labels_in_file, has_other_labels_in_table
from hoplite_core.datasets.names import format_truncated_list, infer_split, parse_integer
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.errors import HopliteError

DESCRIPTION = "images with a label table or annotation files"

# An image that is listed in two splits is assigned to the later one.
_SPLIT_PRECEDENCE: tuple[Split | None, ...] = (None, "train", "validation", "test")


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the label file candidates in `files` and, if there are any, the selection of `class_directories`.

    Whether a file labels the images is known only after reading it, so `read_samples` can fall back to directory names.
    """
    tables = {file for file in files if is_table_candidate(file) and (is_declared_label_file(file) or _is_table(file))}
    annotations = [file for file in files if is_annotation_candidate(file)]
    if not tables and not annotations:
        return []
    image_directory_files = set(class_directories.select_files(files))
    if not image_directory_files:
        return []
    # A source without images is selected only if its files refer to another source's images.
    sources = {file.source for file in image_directory_files}
    external_annotations = [file for file in annotations if file.source not in sources]
    images = (file for file in files if file in image_directory_files and file.is_image())
    sidecars = match_sidecars(external_annotations, images)
    sources |= {
        file.source
        for file in external_annotations
        if file in sidecars or is_declared_label_file(file) or is_record_table(file)
    }
    selected = tables | image_directory_files | {file for file in annotations if file.source in sources}
    return [file for file in files if file in selected]


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample | DataIssue]]:
    """Yield a sample or a `DataIssue` for each image, then a `DataIssue` for each row whose image is missing.

    Raises:
        HopliteError: The labels are ambiguous, contradict each other or the directories, or cannot be read.
    """
    images = [file for file in files if file.is_image()]
    sidecar_images = match_sidecars(files, images)
    label_sets = _select_label_sets(_read_label_sets(files, images, sidecar_images))
    files = [file for file in files if file not in sidecar_images]
    if not label_sets:
        yield from class_directories.read_samples(class_directories.select_files(files), exit_stack)
        return
    table_results = _resolve_labels(label_sets)
    directory_results = _read_remaining_directories(files, label_sets, exit_stack)
    for file in files:
        if result := table_results.get(file) or directory_results.get(file):
            yield file, result
        elif file.is_image():
            yield file, DataIssue(file.path, "no label: no table lists it")
    for label_set in label_sets:
        for entry in label_set.entries:
            if entry.image is None:
                reason = f"missing: {entry.file.path} lists it on {entry.position}, but there is no such image"
                yield entry.file, DataIssue(entry.cell, reason)


def _is_table(file: SourceFile) -> bool:
    try:
        open_table(file)
    except HopliteError:
        return False
    return True


def _read_label_sets(
    files: Sequence[SourceFile], images: Sequence[SourceFile], sidecar_images: dict[SourceFile, SourceFile]
) -> list[LabelSet]:
    """Return the usable label sets in `files`. Raise for an unusable label file if its source has no other labels."""
    images_by_source: dict[Path, list[SourceFile]] = defaultdict(list)
    for image in images:
        images_by_source[image.source].append(image)
    scopes = {source: ImageScope(source_images) for source, source_images in images_by_source.items()}
    global_scope = ImageScope(images)

    def get_scope(file: SourceFile) -> ImageScope:
        return scopes.get(file.source, global_scope)

    table_files = [file for file in files if is_table_candidate(file) and file not in sidecar_images]
    tables, table_failures = _read_tables(table_files, get_scope, global_scope)
    annotation_files = [
        file
        for file in files
        if is_annotation_candidate(file) and (file in sidecar_images or not is_table_candidate(file))
    ]
    annotations, annotation_failures = read_annotations(annotation_files, sidecar_images, get_scope, tables)

    label_sets = tables + annotations
    labelled_sources = {label_set.file.source for label_set in label_sets}
    labelled_scopes = {label_set.scope for label_set in annotations}
    for file, scope, error in table_failures + annotation_failures:
        if file.source in labelled_sources or scope in labelled_scopes:
            continue
        if scope.class_labels and scope is not global_scope:
            names = format_truncated_list(scope.class_names, max_count=3)
            raise HopliteError(f"{error} If the classes are the directories ({names}), move that file out.")
        raise error
    return label_sets


def _read_tables(
    files: Sequence[SourceFile], get_scope: Callable[[SourceFile], ImageScope], global_scope: ImageScope
) -> tuple[list[LabelSet], list[AnnotationFailure]]:
    """Return the label sets of the CSV tables that label images, and the tables that seem to but cannot be used."""
    label_sets = []
    failures: list[AnnotationFailure] = []
    for file in sorted(files, key=lambda table: not is_declared_label_file(table)):
        scope = get_scope(file)
        try:
            label_set = read_label_set(open_table(file), scope)
        except HopliteError as error:
            if is_declared_label_file(file) and not isinstance(error, NotALabelTableError):
                raise
            if scope is global_scope or not scope.class_labels or _has_other_labels(file, error, scope):
                failures.append((file, scope, error))
            continue
        if not scope.class_labels or should_override_directories(label_set):
            label_sets.append(label_set)
    return label_sets, failures


def _has_other_labels(file: SourceFile, error: HopliteError, scope: ImageScope) -> bool:
    if _is_table(file):
        return has_other_labels_in_table(open_table(file), error, scope)
    return has_other_labels_in_file(file, scope)


def _select_label_sets(label_sets: Sequence[LabelSet]) -> list[LabelSet]:
    """Return the highest-ranked `label_sets` of each scope.

    A lower-ranked set is included if it has a label header and lists only images that are not labelled yet.
    """
    selected: list[LabelSet] = []
    for rank in sorted({label_set.rank for label_set in label_sets}, reverse=True):
        labelled_scopes = {label_set.scope for label_set in selected}
        labelled_images = {image for label_set in selected for image in label_set.images}
        for label_set in label_sets:
            if label_set.rank != rank:
                continue
            adds_images = label_set.has_label_header and labelled_images.isdisjoint(label_set.images)
            if label_set.scope not in labelled_scopes or adds_images:
                selected.append(label_set)
    return selected


def _read_remaining_directories(
    files: Sequence[SourceFile], label_sets: Sequence[LabelSet], exit_stack: ExitStack
) -> dict[SourceFile, Sample | DataIssue]:
    """Return the results of `class_directories` for the sources whose directory names `label_sets` do not override."""
    overridden_sources: set[Path] = set()
    supplemented_sources: set[Path] = set()
    for label_set in label_sets:
        sources = supplemented_sources if label_set.supplements_directories else overridden_sources
        sources.update(image.source for image in label_set.images)
    overridden_sources -= supplemented_sources
    label_files = {label_set.file for label_set in label_sets}
    remaining_files = class_directories.select_files(
        [file for file in files if file.source not in overridden_sources and file not in label_files]
    )
    results = dict(class_directories.read_samples(remaining_files, exit_stack))
    directory_labels = class_directories.infer_directory_labels(remaining_files)
    return {file: result for file, result in results.items() if file in directory_labels}


def _resolve_labels(label_sets: Sequence[LabelSet]) -> dict[SourceFile, Sample | DataIssue]:
    """Merge the entries of `label_sets` into one result per image.

    Raise `HopliteError` if most images have multiple labels.
    """
    entries = [entry for label_set in label_sets for entry in label_set.entries]
    entries_by_image: dict[SourceFile, list[tuple[LabelSet, LabelEntry]]] = defaultdict(list)
    for label_set in label_sets:
        for entry in label_set.entries:
            if entry.image:
                entries_by_image[entry.image].append((label_set, entry))
    multi_label_entries = [entry for entry in entries if entry.image and len(entry.labels) > 1]
    if 2 * len(multi_label_entries) > len(entries_by_image):
        example = multi_label_entries[0]
        raise HopliteError(
            f"{len(multi_label_entries):,} of {len(entries_by_image):,} images have multiple labels, such as "
            f"{example.cell} in {example.file.location} ({format_truncated_list(example.labels, max_count=3)}). "
            "A classifier needs one label for each image: "
            "replace these annotations with a labels.csv that has the columns `file` and `label`."
        )
    label_counts = Counter(label for entry in entries for label in entry.labels)
    canonical_names = _choose_canonical_names(label_sets, label_counts)
    invalid_labels = _find_invalid_labels(label_counts)
    return {
        image: _resolve_image_label(image, image_entries, canonical_names, invalid_labels)
        for image, image_entries in entries_by_image.items()
    }


def _resolve_image_label(
    image: SourceFile,
    entries: Sequence[tuple[LabelSet, LabelEntry]],
    canonical_names: Mapping[str, str],
    invalid_labels: Collection[str],
) -> Sample | DataIssue:
    label_set, first_entry = entries[0]
    location = f"{first_entry.file.path}, {first_entry.position}" if first_entry.position else first_entry.file.path
    labels = {canonical_names[casefold_label(label)] for _, entry in entries for label in entry.labels}
    if not labels:
        return DataIssue(image.path, f"no label: none in {location}")
    if len(labels) > 1:
        return DataIssue(image.path, f"label conflict: it is {format_truncated_list(labels)} ({location})")
    [label] = labels
    if label in invalid_labels:
        return DataIssue(image.path, f"no label: {label!r} is not an integer, unlike the other labels ({location})")
    directory_label = label_set.scope.class_labels.get(image, label) if label_set.matches_directories else label
    if casefold_label(directory_label) != casefold_label(label):
        reason = f"label conflict: it is in the directory {directory_label!r}, but is {label!r} ({location})"
        return DataIssue(image.path, reason)
    listed_split = max((entry.split for _, entry in entries), key=_SPLIT_PRECEDENCE.index)
    directories = (name for name in image.directories if name != label)  # a class can be named `test tube`
    split = listed_split or infer_split(*directories) or infer_split(*first_entry.file.directories)
    return Sample.from_file(image, label, split)


def _find_invalid_labels(label_counts: Counter[str]) -> set[str]:
    """Return the non-integer labels in `label_counts`, such as `3?`.

    The result is empty unless each non-integer label occurs once and most label occurrences are integers.
    """
    non_integers = {label for label in label_counts if parse_integer(label) is None}
    are_unique = all(label_counts[label] == 1 for label in non_integers)
    return non_integers if are_unique and 2 * len(non_integers) < label_counts.total() else set()


def _choose_canonical_names(label_sets: Sequence[LabelSet], label_counts: Counter[str]) -> dict[str, str]:
    """Map each case-folded label to its class directory's name, or else its most frequent form in `label_counts`."""
    labels_by_frequency = sorted(label_counts, key=lambda label: (label_counts[label], label))
    canonical_names = {casefold_label(label): label for label in labels_by_frequency}
    for scope in dict.fromkeys(label_set.scope for label_set in label_sets if label_set.matches_directories):
        canonical_names |= scope.canonical_names
    return canonical_names
