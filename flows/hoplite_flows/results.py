"""The result of a cycle, and of each hoplite's run in it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hoplite_core.lifecycle.history import RunStatus, RunSummary, VulnerabilityReport
from hoplite_core.reports.run_report import RunReport
from hoplite_core.workspace.run_directory import (
    PROGRAM_FILE,
    REPORT_FILE,
    REPORT_PAGE_FILE,
    STATE_DICT_FILE,
    RunDirectory,
)


def create_cycle_id() -> str:
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")


@dataclass(frozen=True)
class RunResult:
    """The result of one hoplite in one cycle, whether or not its challenger was published.

    Attributes:
        name: The hoplite's name.
        status: "published", "waiting", "refused", "deferred" or "failed".
        reason: The gate's reason, or the error.
        release: The number of the release that the run added to the ledger.
        notes: The release notes, unless the challenger was refused.
        vulnerability_report: What the probe found against the champion.
        retrain_reason: Why the champion needed replacing, if it did.
        duration_s: The wall time of its stages, without the time spent waiting for other hoplites.
        directory: The run's directory. This and `report` are None if the run ended before its evaluation.
        report: The run's report.
        mlflow_page: The URL path of the report's page in MLflow's UI.
    """

    name: str
    status: RunStatus = "refused"
    reason: str = ""
    release: int | None = None
    notes: str = ""
    vulnerability_report: VulnerabilityReport | None = None
    retrain_reason: str | None = None
    duration_s: float = 0.0
    directory: RunDirectory | None = None
    report: RunReport | None = None
    mlflow_page: str | None = None

    @property
    def run_id(self) -> str | None:
        return self.directory.run_id if self.directory else None

    @property
    def page_path(self) -> Path | None:
        return self.directory / REPORT_PAGE_FILE if self.directory else None

    @property
    def clean_accuracy(self) -> float | None:
        return self.report.test.clean_accuracy if self.report else None

    @property
    def robust_accuracy(self) -> float | None:
        return self.report.test.robust_accuracy if self.report else None

    @property
    def warnings(self) -> list[str]:
        return self.report.test.warnings if self.report else []

    @property
    def headline(self) -> str:
        match self.status:
            case "published":
                return f"published release {self.release}"
            case "waiting":
                return "waiting for approval"
            case "refused":
                return "nothing published"
            case _:
                return self.status

    def find_state_dict(self) -> Path | None:
        """Return the path of the weights under the pretrained model's parameter names, if the run exported them."""
        if self.directory and self.directory.has_file(STATE_DICT_FILE):
            return self.directory / STATE_DICT_FILE
        return None

    def to_summary(self, cycle_id: str) -> RunSummary:
        """Return this run's entry in the history."""
        return RunSummary(
            cycle_id=cycle_id,
            run_id=self.run_id,
            ended_at=datetime.now(UTC),
            status=self.status,
            reason=self.reason,
            release=self.release,
            clean_accuracy=self.clean_accuracy,
            robust_accuracy=self.robust_accuracy,
            duration_s=round(self.duration_s, 1),
            retrain_reason=self.retrain_reason,
            validation_gain=self.report.training.validation_gain if self.report else None,
        )

    def to_json(self) -> dict[str, Any]:
        """Return this run's entry in the output of `hoplite run --json`. What was not measured is None."""
        report = self.report
        directory = self.directory
        return {
            "name": self.name,
            "release": self.release,
            "published": self.status == "published",
            "failed": self.status == "failed",
            "waiting": self.status == "waiting",
            "deferred": self.status == "deferred",
            "reason": self.reason,
            "notes": self.notes,
            "exposure": self.vulnerability_report and self.vulnerability_report.model_dump(mode="json"),
            "run": self.run_id,
            "seconds": self.duration_s,
            "validation_gain": report and report.training.validation_gain,
            "defences": report.defences if report else [],
            "warnings": self.warnings,
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "attackers": report and report.test.accuracy_by_attacker,
            "with_rejection": report and _serialize_rejection(report),
            "certified_accuracy": report.test.certified_accuracy if report else {},
            "conditions": report and report.corruption_metrics,
            "images": report and report.test.image_count,
            "worst_class": report and {"name": report.worst_class_name, **report.test.worst_class.to_dict()},
            "train_seconds": report and report.training.duration_s,
            "evaluation_seconds": report and report.evaluation.duration_s,
            "report": directory and directory / REPORT_FILE,
            "page": self.page_path,
            "page_in_mlflow": self.mlflow_page,
            "checkpoint": directory and directory / PROGRAM_FILE,
            "before": report and report.pretrained and report.pretrained.to_dict(),
            "weights": self.find_state_dict(),
        }


@dataclass(frozen=True)
class CycleResult:
    """The runs of a cycle, in the order of its settings, and the `problems` that belong to no single hoplite."""

    cycle_id: str
    log_path: Path
    runs: list[RunResult]
    problems: list[str]

    @property
    def errors(self) -> list[str]:
        """The error of each failed run, then the problems that none of those errors includes."""
        failed_runs = [run for run in self.runs if run.status == "failed"]
        other_problems = [problem for problem in self.problems if not any(problem in run.reason for run in failed_runs)]
        return [f"{run.name}: {run.reason}" for run in failed_runs] + other_problems

    def to_json(self) -> dict[str, Any]:
        """Return the output of `hoplite run --json`."""
        return {
            "hoplites": [run.to_json() for run in self.runs],
            "problems": self.problems,
            "cycle": self.cycle_id,
            "log": self.log_path,
        }


def _serialize_rejection(report: RunReport) -> dict[str, float] | None:
    summary = report.test.with_rejection
    if summary is None:
        return None
    return {
        "false_positive_rate": summary.false_positive_rate,
        "clean_accuracy": summary.clean_accuracy,
        "robust_accuracy": summary.robust_accuracy,
    }
