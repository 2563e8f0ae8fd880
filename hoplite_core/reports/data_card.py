"""The data card: a dataset's statistics and cleaning issues, as an HTML page, as JSON and as CSV."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.clean import CleaningResult
from hoplite_core.datasets.ingest import IngestResult
from hoplite_core.datasets.issues import CleaningReport, DataIssue, FileKey, ImageRecord
from hoplite_core.datasets.overrides import DECISION_COLUMNS, compute_image_ids
from hoplite_core.errors import HopliteError
from hoplite_core.images.decode import resize_image
from hoplite_core.images.transforms import convert_to_pil
from hoplite_core.images.types import ImageShape
from hoplite_core.reports.render import render_page
from hoplite_core.utils.filesystem import write_atomically
from hoplite_core.utils.text import encode_csv
from hoplite_core.workspace.data_directory import CARD_HTML_FILE

CARD_JSON_FILE = "card.json"
FINDINGS_CSV_FILE = "findings.csv"

# These limits keep the page to a few megabytes for any dataset.
_MAX_CLASSES = 100
_MAX_SAMPLES_PER_CLASS = 6
_MAX_EXAMPLES_PER_KIND = 12
_MAX_WARNINGS = 20
_MAX_THUMBNAIL_SIDE = 64

_Thumbnail = NDArray[np.uint8]  # CHW


def write_data_card(result: CleaningResult, directory: Path, name: str) -> dict[str, Any]:
    """Write or overwrite the card's three files in `directory`, with the title `name`. Return the JSON object."""
    summary = summarize_cleaning(result)
    write_atomically(directory / CARD_HTML_FILE, _render_card(result, summary, name))
    write_atomically(directory / CARD_JSON_FILE, json.dumps(summary).encode())
    write_atomically(directory / FINDINGS_CSV_FILE, encode_findings_csv(result))
    return summary


def summarize_cleaning(result: CleaningResult) -> dict[str, Any]:
    """Return the content of `card.json`: the statistics of the page, and every issue."""
    report = result.report
    class_sizes = {split: Counter(record.label for record in records) for split, records in result.records.items()}
    split_sizes = {split: sizes.total() for split, sizes in class_sizes.items()}
    ingested_sizes = Counter(record.label for record in result.overrides.records)
    by_class = []
    for name in result.ingested.classes:  # including those that cleaning emptied
        kept_counts: dict[str, int] = {split: sizes[name] for split, sizes in class_sizes.items()}
        by_class.append({"name": name, **kept_counts, "rejected": ingested_sizes[name] - sum(kept_counts.values())})

    counts_by_kind: dict[str, dict[str, int]] = defaultdict(lambda: {"rejected": 0, "suspects": 0})
    for (kind, status), issues in _group_issues(report).items():
        counts_by_kind[kind][status] = len(issues)

    warnings = list(report.warnings)
    try:
        result.check_trainable()
    except HopliteError as error:  # an unusable dataset still gets a card, which shows the cause
        warnings.insert(0, str(error))
    return {
        "classes": result.classes,
        "kept": sum(split_sizes.values()),
        "splits": split_sizes,
        "shape": result.shape.to_dict(),
        "by_class": by_class,
        "rejected_without_class": len(result.ingested.rejected),  # unreadable or unlabelled, so not in by_class
        "imbalance": _compute_imbalance({name: class_sizes["train"][name] for name in result.classes}),
        "kinds": dict(sorted(counts_by_kind.items())),
        "rejected": [issue.to_dict() for issue in report.rejected],
        "suspects": [issue.to_dict() for issue in report.flagged],
        "suspect_image_count": len({issue.file for issue in report.flagged}),  # an image can have several issues
        "screened": report.screened,
        "unscreened_classes": report.unscreened_classes or ([] if report.screened else list(result.classes)),
        "warnings": warnings,
    }


def encode_findings_csv(result: CleaningResult) -> bytes:
    """Encode the existing decisions and then all other issues as CSV, so that it can replace the decisions file."""
    return encode_csv(_iter_findings_rows(result))


def _iter_findings_rows(result: CleaningResult) -> Iterator[Sequence[str]]:
    report = result.report
    overrides = result.overrides
    listed_hashes = {issue.hash for issue in (*report.rejected, *report.flagged)}
    listed_hashes |= {file.hash for file in overrides.by_file}
    records = {record.file: record for record in result.ingested.records if record.hash in listed_hashes}
    id_counts = Counter(image_id for record in records.values() for image_id in compute_image_ids(record))

    def find_unique_id(file: FileKey | None) -> str:
        # With a shared id, a decision to drop a duplicate could later match its original.
        image_ids = compute_image_ids(records[file]) if file in records else ()
        return next((image_id for image_id in image_ids if id_counts[image_id] == 1), "")

    yield [*DECISION_COLUMNS, "status", "kind", "class", "reason"]
    file_by_decision = {decision: file for file, decision in overrides.by_file.items()}
    for decision in overrides.decisions:
        file = file_by_decision.get(decision)
        path = file.path if file else decision.path
        yield [path, decision.action, decision.new_label, find_unique_id(file) or decision.id]
    for status, issues in [("left out", report.rejected), ("kept", report.flagged)]:
        for issue in issues:
            if issue.file not in overrides.by_file:
                label = records[issue.file].label if issue.hash else ""
                yield [issue.path, "", "", find_unique_id(issue.file), status, issue.kind, label, issue.reason]


def _render_card(result: CleaningResult, summary: Mapping[str, Any], name: str) -> bytes:
    class_rows = summary["by_class"]
    omitted_class_rows = []
    if len(class_rows) > _MAX_CLASSES:  # show the smallest and the largest classes
        sorted_rows = sorted(class_rows, key=lambda row: row["train"])
        half = _MAX_CLASSES // 2
        class_rows = sorted_rows[:half] + sorted_rows[-half:]
        omitted_class_rows = sorted_rows[half:-half]
    # Issues are sorted by path, so the first few would all be of one class.
    examples = {
        key: _select_evenly_spaced_items(issues, _MAX_EXAMPLES_PER_KIND)
        for key, issues in _group_issues(result.report).items()
    }
    return render_page(
        "data_card.html",
        name=name,
        shape=result.shape,
        summary=summary,
        class_rows=class_rows,
        omitted_class_rows=omitted_class_rows,
        class_thumbnails=_make_class_thumbnails(result, [row["name"] for row in class_rows]),
        examples=examples,
        file_thumbnails=_make_file_thumbnails(result, chain.from_iterable(examples.values())),
        max_class_names=_MAX_CLASSES,
        max_warnings=_MAX_WARNINGS,
    )


def _compute_imbalance(training_class_sizes: Mapping[str, int]) -> dict[str, object] | None:
    """Return the largest and the smallest non-empty class and the ratio of their sizes, or None if all are empty."""
    sizes = {name: size for name, size in training_class_sizes.items() if size}
    if not sizes:
        return None
    largest = max(sizes, key=lambda name: sizes[name])
    smallest = min(sizes, key=lambda name: sizes[name])
    return {"ratio": sizes[largest] / sizes[smallest], "largest": largest, "smallest": smallest}


def _group_issues(report: CleaningReport) -> dict[tuple[str, str], list[DataIssue]]:
    """Group the issues in `report` by kind and by their key in `card.json`, "rejected" or "suspects"."""
    groups = defaultdict(list)
    for status, issues in [("rejected", report.rejected), ("suspects", report.flagged)]:
        for issue in issues:
            groups[issue.kind, status].append(issue)
    return groups


def _make_class_thumbnails(result: CleaningResult, classes: Iterable[str]) -> dict[str, list[_Thumbnail]]:
    records_by_class = defaultdict(list)
    for record in result.records["train"]:
        records_by_class[record.label].append(record)
    return {
        name: [_make_thumbnail(result.ingested, record) for record in records_by_class[name][:_MAX_SAMPLES_PER_CLASS]]
        for name in classes
    }


def _make_file_thumbnails(result: CleaningResult, issues: Iterable[DataIssue]) -> dict[FileKey, tuple[str, _Thumbnail]]:
    """Return the label and the thumbnail of each decoded file that `issues` refer to."""
    files = {file for issue in issues for file in (issue.file, issue.other_file)}
    return {
        record.file: (record.label, _make_thumbnail(result.ingested, record))
        for record in result.overrides.records
        if record.file in files
    }


def _make_thumbnail(ingested: IngestResult, record: ImageRecord) -> _Thumbnail:
    (pixels,) = ingested.read_images([record], ImageShape(record.channels, *ingested.size))
    image = convert_to_pil(pixels)
    image.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE))
    return resize_image(image, ImageShape(record.channels, image.height, image.width))


def _select_evenly_spaced_items[Item](items: Sequence[Item], max_count: int) -> Sequence[Item]:
    if len(items) <= max_count:
        return items
    return [items[len(items) * index // max_count] for index in range(max_count)]
