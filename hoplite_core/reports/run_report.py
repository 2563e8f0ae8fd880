"""A run's report: `report.json`, the page that is rendered from it, and the copy that consumers get with a release."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, Unpack

from pydantic import ConfigDict, Field

from hoplite_core.delivery.formats.package import ReportFiles
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.reports.gallery import GalleryItem
from hoplite_core.reports.render import render_page
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.schema import FrozenModel, VersionedDocument
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import GALLERY_FILE, REPORT_FILE, REPORT_PAGE_FILE

ApprovalStatus = Literal["waiting", "approved", "rejected", "superseded"]

# Allow lists of stored keys: anything that is added to the report stays with the provider until it is listed here.
_PUBLIC_KEYS = {
    *("format", "name", "release", "cycle", "reason", "notes", "champion", "withdrawn", "seed", "hashes", "versions"),
    *("threats", "defences", "defence_settings", "false_positive_rate", "race", "detectors_tried"),
    *("curve", "curves", "test", "gate", "rivals", "conditions"),
}
_PUBLIC_KEYS_BY_SECTION: Mapping[str, Sequence[str]] = {
    "data": ["version", "classes", "shape", "splits", "left_out", "doubted", "screened", "unscreened_classes"],
    "training": ["budget", "seconds", "warm_start", "epochs", "steps", "kept_step", "hardened"],
    "evaluation": ["attacks"],
    "before": ["new_head", "images", "clean_accuracy", "robust_accuracy"],
}


class ReportSection(FrozenModel):
    """An object in `report.json`. It declares the keys that Hoplite reads back, and preserves all others.

    A report of an earlier or later version is therefore rewritten without gaining or losing keys.
    """

    model_config = ConfigDict(extra="allow", allow_inf_nan=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored JSON object."""
        stored: dict[str, Any] = json.loads(json.dumps(self.model_dump(exclude_unset=True)))
        return stored


class AccuracySummary(ReportSection):
    """The accuracies on a set of images."""

    image_count: Annotated[int, Field(alias="images")]
    clean_accuracy: float
    robust_accuracy: float


class ClassSummary(AccuracySummary):
    label: int


class RejectionSummary(AccuracySummary):
    """The accuracies when flagged images are rejected."""

    false_positive_rate: float


class PretrainedSummary(AccuracySummary):
    """The accuracies of the model that the hoplite was added with, before fine-tuning."""

    model: str


class SplitSummary(AccuracySummary):
    """The challenger's evaluation on the test or the gate split."""

    worst_class: ClassSummary
    warnings: list[str]
    accuracy_by_attacker: Annotated[dict[str, float] | None, Field(alias="attackers")] = None
    certified_accuracy: dict[str, float] = Field(default_factory=dict)
    with_rejection: RejectionSummary | None = None


class DataSummary(ReportSection):
    version: str
    classes: list[str]


class TrainingSummary(ReportSection):
    """The hyperparameters and totals of training. MLflow logs each key as a parameter."""

    duration_s: Annotated[float, Field(alias="seconds")]
    validation_gain: float | None


class ValidationSummary(ReportSection):
    """One point of the training curve."""

    step: int
    loss: float
    clean_accuracy: float
    robust_accuracy: Annotated[float, Field(alias="attacked_accuracy")]


class EvaluationSummary(ReportSection):
    duration_s: Annotated[float, Field(alias="seconds")]


class RunReport(ReportSection, VersionedDocument):
    """The content of `report.json`. docs/formats.md lists all its keys."""

    name: str
    run_id: Annotated[str, Field(alias="cycle")]
    seed: int
    threats: list[str]
    defences: list[str]
    data: DataSummary
    training: TrainingSummary
    validation_history: Annotated[list[ValidationSummary], Field(alias="curve")]
    evaluation: EvaluationSummary
    test: SplitSummary
    gate: SplitSummary
    corruption_metrics: Annotated[dict[str, Any], Field(alias="conditions")]
    pretrained: Annotated[PretrainedSummary | None, Field(alias="before")]

    # The gate and the later stages set these, through `update_report`.
    reason: str | None = None
    eps_curves: Annotated[dict[str, Any] | None, Field(alias="curves")] = None
    approval: ApprovalStatus | None = None
    release: int | None = None
    notes: str | None = None
    withdrawn: bool = False

    @property
    def worst_class_name(self) -> str:
        return self.data.classes[self.test.worst_class.label]


class ReportUpdate(TypedDict, total=False):
    """The fields of a `RunReport` that change after it is first written."""

    reason: str
    eps_curves: dict[str, Any] | None
    approval: ApprovalStatus
    release: int | None
    notes: str
    withdrawn: bool


def read_report(run_directory: Path) -> RunReport:
    path = run_directory / REPORT_FILE
    return RunReport.parse(path.read_bytes(), str(path), "Restore it from a backup.")


def write_report(run_directory: Path, report: RunReport) -> None:
    """Write `report.json`, and render the provider's page from it."""
    stored = report.to_dict()
    write_atomically(run_directory / REPORT_FILE, json.dumps(stored, indent=2).encode())
    if exists(run_directory / GALLERY_FILE):  # a pruned release has no page
        gallery = [GalleryItem(*fields) for fields in json.loads((run_directory / GALLERY_FILE).read_bytes())]
        page = render_page("release.html", report=stored, gallery=gallery, for_provider=True)
        write_atomically(run_directory / REPORT_PAGE_FILE, page)


def update_report(run_directory: Path, **changes: Unpack[ReportUpdate]) -> RunReport:
    """Apply `changes` to the stored report, which another process may have changed, and return the result."""
    report = read_report(run_directory).model_copy(update=changes)
    write_report(run_directory, report)
    return report


def mark_withdrawn_reports(workspace: Workspace, name: str) -> None:
    """Set `withdrawn` in the report of each withdrawn release of hoplite `name`."""
    for release in Ledger(workspace.ledger_file).list_releases(name):
        if release.withdrawn and release.record.run_id:
            run_directory = workspace.get_run_directory(name, release.record.run_id)
            if exists(run_directory / REPORT_FILE) and not read_report(run_directory).withdrawn:
                update_report(run_directory, withdrawn=True)


def build_consumer_report(report: RunReport) -> ReportFiles:
    """Return the public copy of `report`. It has no images, and no names of files or of the provider's models."""
    public: dict[str, Any] = {}
    for key, value in report.to_dict().items():
        if key in _PUBLIC_KEYS:
            public[key] = value
        elif key in _PUBLIC_KEYS_BY_SECTION:
            public[key] = value and {section_key: value[section_key] for section_key in _PUBLIC_KEYS_BY_SECTION[key]}
    page = render_page("release.html", report=public, gallery=[], for_provider=False)
    return ReportFiles(page, json.dumps(public, indent=2).encode())
