"""Records of ingested images, the issues that cleaning finds in them, and `cleaning.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from hoplite_core.datasets.dataset import Split
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import write_atomically

POISON_KIND = "poison"


class FileKey(NamedTuple):
    """The identity of a file. The path alone is ambiguous, because two sources may each have a `cat/1.png`."""

    path: str
    hash: str


class ImageRecord(NamedTuple):
    """A decoded image. `ingested/index.json` stores the fields in this order."""

    path: str  # relative to the source
    label: str
    split: Split | None  # as the source assigns it
    sequence_id: str
    hash: str  # the content hash: see `hoplite_core.images.hashing`
    channels: int  # 1 if every pixel is gray
    offset: int  # of the resized pixels in the decode cache

    @property
    def file(self) -> FileKey:
        return FileKey(self.path, self.hash)


@dataclass(frozen=True, slots=True)
class DataIssue:
    """A problem with one file. Two issues are equal if they have the same `path` and `reason`.

    Attributes:
        path: The file's path relative to its source.
        reason: An explanation for the user.
        kind: The category. It defaults to the text of `reason` before the first colon.
        hash: The content hash, or "" if the file was not decoded.
        other_path: The path of the file that this one duplicates or conflicts with.
        other_hash: The content hash of that file.
    """

    path: str
    reason: str
    kind: str = field(default="", compare=False)
    hash: str = field(default="", compare=False)
    other_path: str = field(default="", compare=False)
    other_hash: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not self.kind:
            object.__setattr__(self, "kind", self.reason.partition(":")[0])

    @classmethod
    def from_record(cls, record: ImageRecord, kind: str, reason: str, other: ImageRecord | None = None) -> DataIssue:
        """Create an issue about `record`. `other` is the record that `record` duplicates or conflicts with."""
        return cls(
            path=record.path,
            reason=reason,
            kind=kind,
            hash=record.hash,
            other_path=other.path if other else "",
            other_hash=other.hash if other else "",
        )

    @property
    def file(self) -> FileKey:
        return FileKey(self.path, self.hash)

    @property
    def other_file(self) -> FileKey:
        return FileKey(self.other_path, self.other_hash)

    def to_dict(self) -> dict[str, str]:
        """Return the JSON object that `cleaning.json` and `card.json` store."""
        return {
            "path": self.path,
            "reason": self.reason,
            "kind": self.kind,
            "hash": self.hash,
            "other_path": self.other_path,
            "other_hash": self.other_hash,
        }


@dataclass(frozen=True)
class CleaningReport:
    """The content of `cleaning.json`.

    Attributes:
        rejected: Issues of files that are excluded from the dataset.
        flagged: Issues of images that are kept.
        warnings: Warnings about a whole class, or about a decision that was not applied.
        screened: Whether every class was screened for label errors and poison.
        known_poison: The reason by content hash, for every image that was ever found to be poison.
        unscreened_classes: The classes that were not fully screened.
    """

    rejected: Sequence[DataIssue]
    flagged: Annotated[Sequence[DataIssue], Field(alias="suspects")]
    warnings: Sequence[str] = ()
    screened: bool = False
    known_poison: Mapping[str, str] = field(default_factory=dict)
    unscreened_classes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> CleaningReport:
        """Read the report at `path`. Raise `HopliteError` if the file is corrupt."""
        try:
            return TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))
        except ValueError:
            raise HopliteError(f"{path} is corrupt. Delete it: the next run restores or regenerates it.") from None

    def write(self, path: Path) -> None:
        """Write the report to `path` atomically, as JSON."""
        document = {
            "rejected": [issue.to_dict() for issue in self.rejected],
            "suspects": [issue.to_dict() for issue in self.flagged],
            "warnings": self.warnings,
            "screened": self.screened,
            "known_poison": self.known_poison,
            "unscreened_classes": self.unscreened_classes,
        }
        write_atomically(path, json.dumps(document, indent=2).encode() + b"\n")
