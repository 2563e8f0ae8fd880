"""The mapping from a source's classes to a model's outputs."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.datasets.sources import SourceIndex
from hoplite_core.errors import HopliteError, UsageError


class ClassMapping(NamedTuple):
    """The name of each output, and the output index of each class name of the source."""

    names: Sequence[str]
    output_indices: Mapping[str, int]


def match_classes(
    source: SourceIndex,
    used_classes: Collection[str],
    output_count: int,
    explicit_names: Sequence[str] | None,
    candidate_names: Sequence[str],
) -> ClassMapping:
    """Map `used_classes` to output indices.

    The first rule that applies is used: by `explicit_names`; by `candidate_names` if they cover `used_classes`; by the
    classes' numbers; by the classes' order in `source`.

    Raises:
        HopliteError: No rule applies, or a class has no output.
    """
    class_numbers = source.class_numbers
    if explicit_names is not None:
        return _match_by_name(validate_class_names(explicit_names, output_count), used_classes, class_numbers)
    if covers_classes(used_classes, candidate_names, output_count):
        return _match_by_name(candidate_names, used_classes, class_numbers)
    if all(class_numbers.get(name, -1) in range(output_count) for name in source.classes):
        name_by_number = {number: name for name, number in class_numbers.items()}
        return ClassMapping([name_by_number.get(index, str(index)) for index in range(output_count)], class_numbers)
    for names in (source.classes, [name for name in source.classes if name in used_classes]):
        if len(names) == output_count:
            return _match_by_name(names, used_classes, class_numbers)

    if len(used_classes) > output_count:
        hint = "Check that the model was trained on this dataset, or remove the classes that it has no output for."
    else:
        hint = "Name every output of the model, in order, with --classes."
    raise HopliteError(
        f"The model has {output_count:,} outputs, but the source has {len(source.classes):,} class(es): "
        f"{format_truncated_list(source.classes, max_count=3)}. {hint}"
    )


def covers_classes(used_classes: Collection[str], names: Sequence[str], output_count: int) -> bool:
    """Return whether `names` has one entry per output and includes all of `used_classes`."""
    return len(names) == output_count and set(used_classes) <= set(names)


def validate_class_names(names: Sequence[str], output_count: int) -> list[str]:
    """Return `names` in Unicode form NFC, or raise `UsageError` if `len(names) != output_count`."""
    if len(names) != output_count:
        raise UsageError(
            f"The model has {output_count:,} outputs, but {len(names):,} classes are named. Name each output, in order."
        )
    return [unicodedata.normalize("NFC", name) for name in names]


def _match_by_name(
    names: Sequence[str], used_classes: Collection[str], class_numbers: Mapping[str, int]
) -> ClassMapping:
    duplicates = [name for name, count in Counter(names).items() if count > 1 and name in used_classes]
    if duplicates:
        raise UsageError(
            f"Several outputs are named {format_truncated_list(duplicates)}. Use unique names in --classes."
        )

    index_by_name = {name: index for index, name in enumerate(names)}
    output_indices = {}
    for name in used_classes:
        # The model may identify by number a class that the source identifies by name, or the reverse.
        index = index_by_name.get(name, index_by_name.get(str(class_numbers.get(name, name))))
        if index is not None:
            output_indices[name] = index
    if not output_indices and all(class_numbers.get(name, -1) in range(len(names)) for name in used_classes):
        return ClassMapping(names, class_numbers)

    unknown_classes = [name for name in used_classes if name not in output_indices]
    if unknown_classes:
        raise HopliteError(
            f"The source has images of {format_truncated_list(unknown_classes)}, but the model's classes are "
            f"{format_truncated_list(names)}. Use the same names in the source and --classes, or remove those images."
        )
    return ClassMapping(names, output_indices)
