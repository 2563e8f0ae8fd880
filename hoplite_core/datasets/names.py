"""Parsing, normalization and formatting of the names of files, directories, columns and classes."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from hoplite_core.datasets.dataset import Split

_SPLIT_KEYWORDS: dict[str, Split] = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "tests", "testing", "evaluation", "holdout", "t10k"], "test"),
}
_WORD = re.compile(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_SUFFIX = re.compile(r"(dataset|set|data|images|imgs|labels)$")  # as in `trainset` and `testimages`
# Matches 3, 3.0, 3,00 and 3.00E+00, but not 3.000, which may mean three thousand.
_INTEGER = re.compile(
    r"(?P<digits>-?\d{1,30})(?:[.,](?:00?|0{4,}))?|(?P<scientific>-?[0-9](?:[.,][0-9]{1,30})?[eE]\+[0-9]{2})"
)


@lru_cache(maxsize=4096)
def infer_split(*names: str) -> Split | None:
    """Return the split of the last of `names` that denotes exactly one split, or None if no name does.

    For example, `Final_Training` denotes train, and `seg_test` denotes test.
    """
    for name in reversed(names):
        words = (_SPLIT_SUFFIX.sub("", word.lower()) for word in _WORD.findall(name))
        splits = {_SPLIT_KEYWORDS[word] for word in words if word in _SPLIT_KEYWORDS}
        if len(splits) == 1:
            return splits.pop()
    return None


def normalize_name(name: str) -> str:
    """Case-fold `name` and remove its separators, so that `Class ID`, `class_id` and `ClassId` are equal."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def parse_integer(text: str) -> int | None:
    """Parse `text` as an integer in any format that a spreadsheet or NumPy writes, or else return None."""
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    if match["digits"]:
        return int(match["digits"])
    number = Decimal(match["scientific"].replace(",", "."))
    return int(number) if number == int(number) else None


def parse_class_id(label: str) -> int | None:
    """Return `label` as an integer if it has only digits and an optional minus sign, or else None."""
    return int(label) if re.fullmatch(r"-?[0-9]{1,30}", label) else None


def build_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key for `name` that compares runs of digits numerically, so that 2 sorts before 10."""
    tokens = re.split(r"([0-9]{1,30})", name)  # the digit runs are at odd indices
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def format_truncated_list(names: Iterable[str], max_count: int = 5) -> str:
    """Quote the first `max_count` of `names` in natural order, and count the rest."""
    sorted_names = sorted(names, key=build_natural_sort_key)
    suffix = f" and {len(sorted_names) - max_count:,} more" if len(sorted_names) > max_count else ""
    return ", ".join(map(repr, sorted_names[:max_count])) + suffix
