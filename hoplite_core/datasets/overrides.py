"""The user's keep, drop and relabel decisions from `decisions.csv`, and the issue collector that applies them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hoplite_core.datasets.ingest import IngestResult
from hoplite_core.datasets.issues import CleaningReport, DataIssue, FileKey, ImageRecord
from hoplite_core.datasets.names import build_natural_sort_key, format_truncated_list, normalize_name, parse_integer
from hoplite_core.datasets.source_files import make_standalone_file
from hoplite_core.datasets.splits import HELD_OUT_SPLITS
from hoplite_core.datasets.tables import normalize_text, read_text, require_table
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import is_file
from hoplite_core.utils.text import unescape_csv_cell

DECISION_COLUMNS = ("path", "decision", "new_label", "id")

_ACTIONS = ("keep", "drop", "relabel")


@dataclass(frozen=True)
class Decision:
    """One row of a decisions file.

    Attributes:
        path: The image's path relative to its source.
        action: "keep", "drop" or "relabel".
        new_label: The class to assign, for "relabel".
        id: One of `compute_image_ids`, which identifies the image after a rename.
        location: The row's file name and line, for messages.
    """

    path: str
    action: str
    new_label: str = ""
    id: str = ""
    location: str = "a decision"

    def format_warning(self, cause: str) -> str:
        """Return the warning that this decision cannot be applied because of `cause`."""
        return f"Cannot apply {self.action!r} from {self.location}: {cause}."


@dataclass(frozen=True)
class ResolvedOverrides:
    """Decisions that have been matched to the files of one ingest.

    Attributes:
        records: All records of the ingest, after relabelling.
        decisions: All decisions, including those that matched no file.
        by_file: The decision for each matched file.
        warnings: Warnings about decisions that could not be applied as written.
    """

    records: Sequence[ImageRecord]
    decisions: Sequence[Decision] = ()
    by_file: dict[FileKey, Decision] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def get_drop_decision(self, record: ImageRecord) -> Decision | None:
        """Return the decision that drops `record`, if there is one."""
        decision = self.by_file.get(record.file)
        return decision if decision and decision.action == "drop" else None

    def get_keep_decision(self, record: ImageRecord) -> Decision | None:
        """Return the decision that keeps or relabels `record`, if there is one."""
        decision = self.by_file.get(record.file)
        return decision if decision and decision.action in ("keep", "relabel") else None


@dataclass
class IssueCollector:
    """The mutable precursor of a `CleaningReport`, which decides whether the user's decisions override an issue."""

    overrides: ResolvedOverrides
    rejected: list[DataIssue]
    flagged: list[DataIssue] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    screened: bool = False
    unscreened_classes: list[str] = field(default_factory=list)
    known_poison: dict[str, str] = field(default_factory=dict)

    def reject(self, record: ImageRecord, kind: str, reason: str, other: ImageRecord | None = None) -> None:
        """Reject `record` unconditionally, and warn if a decision tries to keep it."""
        self.rejected.append(DataIssue.from_record(record, kind, reason, other))
        if decision := self.overrides.get_keep_decision(record):
            self.warnings.append(decision.format_warning(f"{record.path} remains rejected ({reason})"))

    def flag(self, record: ImageRecord, kind: str, reason: str, other: ImageRecord | None = None) -> None:
        """Append an issue about `record` to `flagged`, unless the user reviewed the image with a keep decision."""
        if not self.overrides.get_keep_decision(record):
            self.flagged.append(DataIssue.from_record(record, kind, reason, other))

    def reject_unless_overridden(self, record: ImageRecord, kind: str, reason: str) -> bool:
        """Reject `record` unless it has a keep decision or a held-out source split. Return whether it was rejected.

        A held-out `record` without a keep decision is flagged instead.
        """
        if record.split in HELD_OUT_SPLITS or self.overrides.get_keep_decision(record):
            self.flag(record, kind, reason)
            return False
        self.reject(record, kind, reason)
        return True

    def build_report(self) -> CleaningReport:
        """Return the issues sorted by path, without the flags of files that were later rejected."""
        rejected_files = {issue.file for issue in self.rejected if issue.file != issue.other_file}
        return CleaningReport(
            rejected=_sort_by_path(self.rejected),
            flagged=_sort_by_path(issue for issue in self.flagged if issue.file not in rejected_files),
            warnings=[*self.overrides.warnings, *self.warnings],
            screened=self.screened,
            known_poison=self.known_poison,
            unscreened_classes=self.unscreened_classes,
        )


def compute_image_ids(record: ImageRecord) -> tuple[str, str]:
    """Return two ids for `record`: a content hash prefix, and that prefix with a CRC-32 of the label.

    The leading `px` keeps a spreadsheet from parsing an id as a number.
    """
    pixel_id = f"px{record.hash[:16]}"
    label_checksum = zlib.crc32(record.label.encode(errors="backslashreplace"))
    return pixel_id, f"{pixel_id}-{label_checksum:08x}"


def read_decisions(path: Path) -> list[Decision]:
    """Read the decisions file `path`, ignoring unknown columns and rows without a decision.

    Raises:
        HopliteError: The file does not exist, lacks a required column, or has an invalid row.
    """
    if not is_file(path):
        raise HopliteError(f"The decisions file {path} does not exist. Pass the path of a CSV file.")
    file = make_standalone_file(path)
    text = read_text(file)
    if not text.strip():
        return []
    table = require_table(file, text, ["path", "decision"])
    column_indices = table.find_columns(DECISION_COLUMNS)
    decisions = []
    for line, row in table.iter_rows():
        cells = {column: unescape_csv_cell(row[index]) for column, index in column_indices.items()}
        decision = _parse_decision(
            cells, location=f"{path.name}, line {line}", error_location=table.format_location(line)
        )
        if decision:
            decisions.append(decision)
    return decisions


def resolve_overrides(decisions: Sequence[Decision], ingested: IngestResult) -> ResolvedOverrides:
    """Match `decisions` to the files of `ingested`.

    A decision that matches no file gives only a warning, because sources change between runs.

    Raises:
        HopliteError: Two decisions about one file conflict.
    """
    if not decisions:
        return ResolvedOverrides(ingested.records)
    matcher = _DecisionMatcher(decisions, ingested)
    by_file: dict[FileKey, Decision] = {}
    new_labels: dict[FileKey, str] = {}
    warnings: list[str] = []
    for decision in decisions:
        try:
            records = matcher.find_records(decision, warnings)
            new_label = matcher.find_class(decision.new_label) if decision.new_label else ""
        except LookupError as error:
            warnings.append(decision.format_warning(error.args[0]))
            continue
        for record in records:
            first_decision = by_file.setdefault(record.file, decision)
            first_label = new_labels.setdefault(record.file, new_label)
            if first_decision.action != decision.action or first_label != new_label:
                raise HopliteError(
                    f"{first_decision.location} and {decision.location} conflict about {record.path}. "
                    "Remove one of the two rows."
                )
    relabelled = [
        record._replace(label=new_labels[record.file]) if new_labels.get(record.file) else record
        for record in ingested.records
    ]
    return ResolvedOverrides(relabelled, decisions, by_file, warnings)


def _parse_decision(cells: Mapping[str, str], *, location: str, error_location: str) -> Decision | None:
    path = cells["path"]
    action = normalize_name(cells["decision"]) or cells["decision"]
    new_label = cells.get("new_label", "")
    image_id = cells.get("id", "")
    if action and action not in _ACTIONS:
        raise HopliteError(
            f"{error_location}: decision must be keep, drop, relabel or empty, got {cells['decision']!r}."
        )
    if action == "relabel" and not new_label:
        raise HopliteError(f"{error_location}: the decision relabel requires a class in the column new_label.")
    if new_label and action != "relabel":
        raise HopliteError(
            f"{error_location}: new_label is {new_label!r}, but the decision is not relabel. "
            "Set decision to relabel, or clear new_label."
        )
    if not action:
        return None
    if not (path or image_id):
        raise HopliteError(f"{error_location}: path and id are empty. Copy the image's path from findings.csv.")
    return Decision(path=path, action=action, new_label=new_label, id=image_id.lower(), location=location)


class _DecisionMatcher:
    """A lookup of the files and classes that decisions refer to. A failure raises `LookupError` with the cause."""

    def __init__(self, decisions: Sequence[Decision], ingested: IngestResult) -> None:
        self._classes = ingested.classes
        self._rejection_reasons = {_normalize_path(issue.path): issue.reason for issue in ingested.rejected}
        self._records_by_path: dict[str, list[ImageRecord]] = defaultdict(list)
        self._records_by_id: dict[str, list[ImageRecord]] = defaultdict(list)
        requested_paths = {_normalize_path(decision.path) for decision in decisions}
        requested_ids = {decision.id for decision in decisions}
        for record in ingested.records:
            path = _normalize_path(record.path)
            if path in requested_paths:
                self._records_by_path[path].append(record)
            for image_id in requested_ids.intersection(compute_image_ids(record)):
                self._records_by_id[image_id].append(record)

    def find_records(self, decision: Decision, warnings: list[str]) -> list[ImageRecord]:
        """Return the records that `decision` applies to.

        If `decision.path` and `decision.id` disagree, use the id and append to `warnings`.
        """
        path = _normalize_path(decision.path)
        path_matches = self._records_by_path[path]
        id_matches = self._records_by_id[decision.id]
        if exact_matches := [record for record in path_matches if record in id_matches]:
            return exact_matches
        if id_matches:
            if path_matches:
                warnings.append(
                    f"{decision.location} has the path {decision.path}, but its id now matches {id_matches[0].path}. "
                    "The id was used. Clear the id to use the path."
                )
            return id_matches
        if path_matches and decision.id:
            raise LookupError(f"{decision.path} no longer matches the id. Clear the id if the decision still applies")
        if len({record.hash for record in path_matches}) > 1:
            raise LookupError(
                f"several images have the path {decision.path}. Use the sources' parent directory instead"
            )
        if path_matches:
            return path_matches
        if path not in self._rejection_reasons:
            raise LookupError(f"the sources have no image {decision.path or decision.id}. Correct or remove the row")
        if decision.action != "drop":
            raise LookupError(f"{decision.path} remains rejected ({self._rejection_reasons[path]})")
        return []

    def find_class(self, text: str) -> str:
        """Return the one class that `text` matches exactly, or else after a spreadsheet's reformatting."""
        for normalize in (normalize_text, _normalize_spreadsheet_value):
            matches = [name for name in self._classes if normalize(name) == normalize(text)]
            if len(matches) == 1:
                return matches[0]
        raise LookupError(f"there is no class {text!r}. Set new_label to one of {format_truncated_list(self._classes)}")


def _normalize_spreadsheet_value(text: str) -> str:
    """Normalize the integer format and the case of `text`, because spreadsheets change 007 to 7 and true to TRUE."""
    number = parse_integer(text)
    return normalize_text(text).casefold() if number is None else str(number)


def _normalize_path(path: str) -> str:
    """Apply `normalize_text` to `path`, replace backslashes with `/`, and strip a leading `./`.

    This removes the differences that a spreadsheet or a Windows path introduces.
    """
    return normalize_text(path).replace("\\", "/").removeprefix("./")


def _sort_by_path(issues: Iterable[DataIssue]) -> list[DataIssue]:
    return sorted(issues, key=lambda issue: build_natural_sort_key(issue.path))
