"""The state of a hoplite that outlives its run directories: `history.json` and `candidate.json`."""

from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.schema import FrozenModel, VersionedDocument
from hoplite_core.workspace.layout import Workspace

MAX_SUMMARIES = 1000

RunStatus = Literal["published", "waiting", "refused", "deferred", "failed", "approved", "rejected", "superseded"]


class RunSummary(FrozenModel):
    """The result of one hoplite in one cycle."""

    cycle_id: Annotated[str, Field(alias="cycle")]
    run_id: Annotated[str | None, Field(alias="run")] = None
    """The name of the run's directory. For a resumed run, this is an earlier cycle's ID."""
    ended_at: Annotated[AwareDatetime, Field(alias="ended")]
    status: Annotated[RunStatus, Field(alias="result")]
    reason: str = ""
    release: int | None = None
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    retrain_reason: Annotated[str | None, Field(alias="need")] = None
    """Why the champion needed replacing, if it did."""
    duration_s: Annotated[float, Field(alias="seconds")] = 0
    validation_gain: Annotated[float | None, Field(alias="gain")] = None
    """The gain in validation accuracy over the champion, if the two are comparable."""


class Vulnerability(FrozenModel):
    """The effect on the champion of one new threat or attack, or of newly submitted examples (kind "field")."""

    kind: Literal["threat", "attack", "field"]
    name: str
    misclassified_count: Annotated[int, Field(alias="broken")]
    image_count: Annotated[int, Field(alias="among")]
    """The number of submitted examples, or of validation images that are robust to the earlier threats and attacks."""

    def __str__(self) -> str:
        counts = f"{self.misclassified_count:,} of {self.image_count:,}"
        if self.kind == "field":
            return f"it misclassifies {counts} submitted examples"
        return f"the new {self.kind} {self.name} succeeds on {counts} previously robust images"


class VulnerabilityReport(FrozenModel):
    """The effect on a release of the threats, attacks and examples that were added after it."""

    release: int
    changes: Annotated[list[str], Field(alias="novelties")]
    """The names of those additions. The release is probed again only when this list changes."""
    vulnerabilities: Annotated[list[Vulnerability], Field(alias="holes")]
    robust_accuracy_before: Annotated[float | None, Field(alias="robust_before")] = None
    """On validation images, without the new threats and attacks. None if there are none."""
    robust_accuracy_after: Annotated[float | None, Field(alias="robust_after")] = None

    def __str__(self) -> str:
        description = f"release {self.release}: {'; '.join(map(str, self.vulnerabilities))}"
        if self.robust_accuracy_after is None:
            return description
        return (
            f"{description} (robust accuracy on validation images: {self.robust_accuracy_before:.1%} before, "
            f"{self.robust_accuracy_after:.1%} now)"
        )

    @property
    def severity(self) -> float:
        """The highest success rate of any vulnerability."""
        success_rates = (
            vulnerability.misclassified_count / vulnerability.image_count
            for vulnerability in self.vulnerabilities
            if vulnerability.image_count
        )
        return max(success_rates, default=0)


class RunHistory(VersionedDocument):
    """The content of `history.json`."""

    summaries: Annotated[list[RunSummary], Field(alias="nights")] = Field(default_factory=list)
    """The last `MAX_SUMMARIES` summaries, oldest first."""
    run_count: Annotated[int, Field(alias="runs")] = 0
    """The number of runs since the hoplite was added, without deferrals."""
    total_duration_s: Annotated[float, Field(alias="seconds")] = 0
    vulnerability_report: Annotated[VulnerabilityReport | None, Field(alias="exposure")] = None
    poisoned_releases: list[int] = Field(default_factory=list)
    """The numbers of the releases that trained on known poison."""

    @classmethod
    def read(cls, path: Path) -> RunHistory:
        """Return the history at `path`, or an empty one if the file does not exist."""
        if not exists(path):
            return cls()
        return cls.parse(path.read_bytes(), str(path), "Restore it from a backup, or delete it.")

    def write(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    def with_summary(self, summary: RunSummary) -> RunHistory:
        """Return a copy with `summary` appended and the totals updated."""
        return self.model_copy(
            update={
                "summaries": [*self.summaries, summary][-MAX_SUMMARIES:],
                "run_count": self.run_count if summary.status == "deferred" else self.run_count + 1,
                "total_duration_s": self.total_duration_s + summary.duration_s,
            }
        )

    @property
    def last_success(self) -> RunSummary | None:
        """The last run that reached the gate, even if its challenger was refused."""
        successes = (summary for summary in reversed(self.summaries) if summary.status not in ("failed", "deferred"))
        return next(successes, None)

    @property
    def consecutive_refusals(self) -> int:
        """The number of refusals since a challenger last passed the gate."""
        trailing = self._list_trailing_summaries(lambda summary: summary.status in ("refused", "deferred", "failed"))
        return sum(summary.status == "refused" for summary in trailing)

    @property
    def consecutive_deferrals(self) -> int:
        return len(self._list_trailing_summaries(lambda summary: summary.status == "deferred"))

    def count_attempts(self, retrain_reason: str) -> int:
        """Return the number of consecutive latest runs with `retrain_reason`. Deferrals are skipped."""
        trailing = self._list_trailing_summaries(
            lambda summary: summary.status == "deferred" or summary.retrain_reason == retrain_reason
        )
        return sum(summary.status != "deferred" for summary in trailing)

    def get_open_vulnerabilities(self, release: int) -> VulnerabilityReport | None:
        """Return the vulnerability report if it is about `release` and has a successful attack."""
        report = self.vulnerability_report
        return report if report and report.release == release and report.severity else None

    def _list_trailing_summaries(self, predicate: Callable[[RunSummary], bool]) -> list[RunSummary]:
        return list(takewhile(predicate, reversed(self.summaries)))


class PendingRelease(VersionedDocument):
    """The content of `candidate.json`: a challenger that the gate holds for approval."""

    run_id: Annotated[str, Field(alias="cycle")]
    manifest: Manifest
    champion: int | None
    """The number of the release that the challenger was compared with."""
    record: ReleaseRecord
    reason: str = ""
    """Why the gate held it."""

    @classmethod
    def read(cls, path: Path) -> PendingRelease | None:
        """Return the pending release at `path`, or None if the file does not exist."""
        if not exists(path):
            return None
        return cls.parse(path.read_bytes(), str(path), "Delete it, and run the cycle.")


def update_history(workspace: Workspace, name: str, transform: Callable[[RunHistory], RunHistory]) -> None:
    """Apply `transform` to the history under a lock, because both the cycle and `hoplite approve` write the file."""
    path = workspace.get_history_file(name)
    with workspace.create_lock("history"):
        history = RunHistory.read(path)
        updated = transform(history)
        if updated != history:
            updated.write(path)
