"""The labels that one table, or one set of sidecar files, gives to the images of a source."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from hoplite_core.datasets.layouts import class_directories
from hoplite_core.datasets.layouts.class_directories import are_possible_storage_names
from hoplite_core.datasets.layouts.path_matching import ImagePathMatcher
from hoplite_core.datasets.layouts.table_columns import casefold_label
from hoplite_core.datasets.layouts.table_rows import (
    LabelEntry,
    is_declared_label_file,
    is_standalone_source,
    parse_label_table,
)
from hoplite_core.datasets.names import format_truncated_list, parse_integer
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.datasets.tables import Table
from hoplite_core.errors import HopliteError


class ImageScope:
    """The images that a label file can refer to: those of its source, or if that has none, those of all sources."""

    def __init__(self, images: Iterable[SourceFile]) -> None:
        self.matcher = ImagePathMatcher(images)

    @cached_property
    def directory_labels(self) -> dict[SourceFile, str]:
        """The label of each image in a directory that can be a class, even if there is only one."""
        labels = class_directories.infer_directory_labels(self.matcher.images)
        return {} if class_directories.has_storage_labels(labels) else labels

    @cached_property
    def class_labels(self) -> dict[SourceFile, str]:
        """`directory_labels` if they form at least two classes, or else an empty dictionary."""
        return self.directory_labels if len(set(self.directory_labels.values())) > 1 else {}

    @cached_property
    def class_names(self) -> set[str]:
        """The names of the class directories."""
        return set(self.class_labels.values())

    @cached_property
    def class_sizes(self) -> list[int]:
        """The number of images in each class directory, in ascending order."""
        return sorted(Counter(self.class_labels.values()).values())

    @cached_property
    def may_be_storage(self) -> bool:
        """Whether the directories, such as `part_1` and `part_2`, are classes only if no other labels exist."""
        return are_possible_storage_names(set(self.directory_labels.values()))

    @cached_property
    def image_names(self) -> Counter[str]:
        """The number of images that each case-folded file name or non-numeric stem matches."""
        names = [image.name.casefold() for image in self.matcher.images]
        stems = (name.rpartition(".")[0] for name in names)
        return Counter(names) + Counter(stem for stem in stems if not stem.isdigit())

    @cached_property
    def canonical_names(self) -> dict[str, str]:
        """The name of each class directory, by its case-folded form."""
        return {casefold_label(label): label for label in sorted(self.class_names)}


@dataclass(frozen=True, eq=False)
class LabelSet:
    """The entries of one table, or of one group of sidecar files.

    Attributes:
        file: The table, or the first sidecar.
        scope: The images that the entries can refer to.
        entries: One entry for each row or sidecar.
        has_label_header: Whether a column name or the format identifies the labels.
        is_explicit: Whether the file's name or format identifies it as a label file.
        has_objects: Whether the labels are those of boxes or polygons.
        has_label_structure: Whether it has the form of a label table, even without a label header.
    """

    file: SourceFile
    scope: ImageScope
    entries: list[LabelEntry]
    has_label_header: bool
    is_explicit: bool
    has_objects: bool = False
    has_label_structure: bool = False

    @property
    def rank(self) -> tuple[bool, bool]:
        """A sort key that is higher for stronger evidence that these are the labels."""
        return self.is_explicit, self.has_label_header

    @cached_property
    def images(self) -> set[SourceFile]:
        """The images that the entries match."""
        return {entry.image for entry in self.entries if entry.image}

    @cached_property
    def labels(self) -> set[str]:
        """The distinct labels."""
        return {label for entry in self.entries for label in entry.labels}

    @cached_property
    def directory_pairs(self) -> list[tuple[str, str]]:
        """The directory label and the listed label of each image that has both, case-folded."""
        directories = self.scope.class_labels
        return [
            (casefold_label(directories[entry.image]), casefold_label(entry.labels[0]))
            for entry in self.entries
            if entry.image in directories and entry.labels
        ]

    @cached_property
    def matches_directories(self) -> bool:
        """Whether most labels equal the name of their image's class directory.

        If no labelled image is in a class directory, one label that names any class directory is sufficient.
        """
        if pairs := self.directory_pairs:
            return 2 * sum(directory == label for directory, label in pairs) > len(pairs)
        # Kaggle often has class directories for training, and a table for a flat directory of test images.
        return any(
            casefold_label(entry.labels[0]) in self.scope.canonical_names
            for entry in self.entries
            if entry.image and entry.labels
        )

    @property
    def uses_directory_names(self) -> bool:
        """Whether each of `labels` is the name of a class directory, even if the image is in another directory."""
        return bool(self.labels) and all(casefold_label(label) in self.scope.canonical_names for label in self.labels)

    @property
    def supplements_directories(self) -> bool:
        """Whether directory names still label the images that are not in `entries`."""
        lists_only_held_out = all(entry.split in ("validation", "test") for entry in self.entries)
        return self.matches_directories or (bool(self.scope.class_labels) and lists_only_held_out)


def read_label_set(table: Table, scope: ImageScope, *, has_objects: bool = False) -> LabelSet:
    """Join the rows of `table` to the images of `scope`."""
    label_table = parse_label_table(table, scope.matcher, scope.canonical_names)
    entries = list(label_table.iter_entries())
    has_explicit_name = is_declared_label_file(table.file) and not label_table.is_guessed
    is_explicit = has_explicit_name or label_table.is_image_folder_metadata
    return LabelSet(
        table.file,
        scope,
        entries,
        has_label_header=label_table.has_label_header,
        is_explicit=is_explicit,
        has_objects=has_objects,
        has_label_structure=label_table.has_label_structure,
    )


def should_override_directories(label_set: LabelSet) -> bool:
    """Return True if `label_set` takes precedence over the class directories, and False if it should be ignored.

    Raises:
        HopliteError: `label_set` disagrees with the directories, and either could be the classes.
    """
    file = label_set.file
    if label_set.is_explicit and (
        label_set.has_label_header or label_set.matches_directories or is_standalone_source(file)
    ):
        return True
    # Bare numbers match files such as 1.png by chance.
    has_numeric_ids = all(parse_integer(entry.cell) is not None for entry in label_set.entries)
    if has_numeric_ids and not (label_set.has_label_header and label_set.images == label_set.scope.class_labels.keys()):
        return False
    if not any(
        (*label_set.rank, label_set.has_label_structure, label_set.uses_directory_names, label_set.scope.may_be_storage)
    ):
        return False
    pairs = set(label_set.directory_pairs)
    if label_set.uses_directory_names and not has_numeric_ids and any(directory != label for directory, label in pairs):
        raise build_disagreement_error(label_set)
    if not label_set.matches_directories and 2 * len(label_set.images) < len(label_set.scope.class_labels):
        return False
    if is_bijection(pairs):
        return any(label_set.rank) and not has_numeric_ids
    if len(label_set.labels) < 2 or (has_numeric_ids and not label_set.scope.may_be_storage):
        return False
    raise build_disagreement_error(label_set)


def is_bijection(pairs: set[tuple[str, str]]) -> bool:
    """Return whether `pairs` is a one-to-one mapping."""
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def build_disagreement_error(label_set: LabelSet) -> HopliteError:
    """Build the error that reports that `label_set` contradicts the class directories."""
    file = label_set.file
    if label_set.has_objects or not label_set.entries[0].position:
        hint = "To use those labels, list them in a labels.csv with the columns `file` and `label`."
    else:
        hint = f"To use the table, name it labels.{file.name.rpartition('.')[2]} and its column `label`."
    directory_names = format_truncated_list(label_set.scope.class_names, max_count=3)
    labels = format_truncated_list(label_set.labels, max_count=3)
    return HopliteError(
        f"The classes are ambiguous: the directories ({directory_names}) and the labels in {file.location} ({labels}) "
        f"disagree. {hint} To use the directory names, move the annotations out of the source."
    )
