"""The result of an audit, and its JSON and HTML forms."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hoplite_core.audit.examples import SavedExamples
from hoplite_core.evaluation.evaluator import describe_curves
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.reports.gallery import GalleryItem
from hoplite_core.reports.image_table import build_image_table, get_package_versions
from hoplite_core.reports.render import render_page
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import wrap_os_errors, write_atomically
from hoplite_core.workspace.run_directory import PER_IMAGE_FILE, REPORT_FILE, REPORT_PAGE_FILE


@dataclass(frozen=True, kw_only=True)
class AuditProvenance:
    """What identifies the audited model and images in a report."""

    model_name: str
    model_sha256: str  # of its parameters and buffers
    class_names: Sequence[str]
    paths: Sequence[str]  # empty if the images were passed as an array
    hashes: Sequence[str]
    gallery: Sequence[GalleryItem]


@dataclass(frozen=True, repr=False, kw_only=True)
class AuditResult:
    """The result of `hoplite.audit`.

    Attributes:
        score: The per-image results, in the order of the input.
        warnings: Reasons to doubt the accuracies, each with its fix.
        settings: The preprocessing, seed, device and attack schedules that were used.
        curves: With `curve=True`, pairs of eps and robust accuracy for each threat.
        saved: With `save`, the directory and the number of the saved adversarial examples.
        provenance: The hashes and names that identify the model and the images in the report.
        inconclusive_reasons: Why the robust accuracy is no evidence that the model reaches a threshold.
    """

    score: EvaluationResult
    warnings: list[str]
    settings: Mapping[str, object]
    curves: Mapping[Threat, Sequence[tuple[float, float]]]
    saved: SavedExamples | None
    provenance: AuditProvenance
    inconclusive_reasons: Sequence[str] = ()

    @property
    def images(self) -> int:
        """The number of audited images."""
        return self.score.image_count

    @property
    def clean_accuracy(self) -> float:
        """The fraction of images that are classified correctly without an attack."""
        return self.score.clean_accuracy

    @property
    def robust_accuracy(self) -> float:
        """The fraction of images that are classified correctly both without an attack and under every attack."""
        return self.score.robust_accuracy

    def get_verdict(self, fail_under: float) -> Literal["passed", "failed", "inconclusive"]:
        """Return the verdict of comparing the robust accuracy with the threshold `fail_under`.

        Args:
            fail_under: The minimum robust accuracy, in [0, 1].

        Returns:
            "failed" if the robust accuracy is lower, which is conclusive because stronger attacks only lower it.
            Otherwise "inconclusive" if there are `inconclusive_reasons` and `fail_under` is above 0, or else "passed".
        """
        if self.robust_accuracy < fail_under:
            return "failed"
        return "inconclusive" if self.inconclusive_reasons and fail_under > 0 else "passed"

    def summary(self, fail_under: float | None = None) -> dict[str, Any]:
        """Return everything but the per-image results as a JSON-serializable dict.

        Args:
            fail_under: A minimum robust accuracy. It adds the keys `fail_under`, `verdict` and `passed`.
        """
        summary = self.score.summary() | {
            "warnings": self.warnings,
            "settings": self.settings,
            "inconclusive_reasons": list(self.inconclusive_reasons),
        }
        if fail_under is not None:
            verdict = self.get_verdict(fail_under)
            summary |= {"fail_under": fail_under, "verdict": verdict, "passed": verdict == "passed"}
        if self.curves:
            summary["curves"] = describe_curves(self.curves)
        if self.saved:
            summary["saved"] = {
                "folder": str(self.saved.directory),
                "images": self.saved.image_count,
                "unstorable": self.saved.unstorable,
            }
        return summary

    def write_report(
        self, folder: str | os.PathLike[str], command: str | None = None, fail_under: float | None = None
    ) -> Path:
        """Write report.html, report.json and images.csv, replacing existing files.

        Args:
            folder: The output directory. It is created if it does not exist.
            command: A command line that reproduces the audit, shown in the report.
            fail_under: A minimum robust accuracy, whose verdict is shown in the report.

        Returns:
            The path of report.html.

        Raises:
            HopliteError: A file cannot be written.
        """
        directory = Path(folder).expanduser()
        provenance = self.provenance
        table = build_image_table(self.score, provenance.class_names, provenance.paths, provenance.hashes)
        report = self.summary(fail_under) | {
            "model": provenance.model_name,
            "class_names": provenance.class_names,
            "hashes": {
                "the model's tensors": provenance.model_sha256,
                PER_IMAGE_FILE: hashlib.sha256(table).hexdigest(),
            },
            "versions": get_package_versions(),
            "command": command,
        }
        report_json = json.dumps(report, indent=2).encode()
        page = render_page("audit.html", report=json.loads(report_json), gallery=provenance.gallery)
        with wrap_os_errors(directory):
            write_atomically(directory / PER_IMAGE_FILE, table)
            write_atomically(directory / REPORT_FILE, report_json)
            write_atomically(directory / REPORT_PAGE_FILE, page)
        return directory / REPORT_PAGE_FILE

    def __repr__(self) -> str:
        return (
            f"AuditResult(images={self.images}, clean_accuracy={self.clean_accuracy:.4g}, "
            f"robust_accuracy={self.robust_accuracy:.4g}, warnings={self.warnings})"
        )
