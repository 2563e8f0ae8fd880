"""Reporting a cycle to its operator: alerts, and logs and artifacts in Prefect's UI."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.delivery.repository.operations import list_delivery_problems
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.alerts import send_alert
from hoplite_core.lifecycle.history import RunHistory
from hoplite_core.utils.http import format_server_url
from hoplite_core.utils.progress import get_progress_event
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings
from hoplite_flows.results import CycleResult, RunResult

logger = logging.getLogger(__name__)


class PrefectLogHandler(logging.Handler):
    """A progress handler that copies each result to the log of the Prefect task that reported it."""

    def emit(self, record: logging.LogRecord) -> None:
        event = get_progress_event(record)
        if event and event.is_result:
            with suppress(MissingContextError):
                get_run_logger().info("%s", record.getMessage())


@dataclass
class Notifier:
    """The alerts and artifacts of one cycle."""

    workspace: Workspace
    settings: Settings
    cycle_id: str
    _queued_warnings: list[str] = field(default_factory=list, init=False)

    def queue_warning(self, name: str, warning: str) -> None:
        """Add a warning about hoplite `name` to the next call of `send_queued_warnings`."""
        self._queued_warnings.append(f"{name}: {warning}")

    def send_queued_warnings(self) -> None:
        if self._queued_warnings:
            self.send_alert(f"cycle {self.cycle_id} has warnings", list(self._queued_warnings))
            self._queued_warnings.clear()

    def report_cycle(self, result: CycleResult) -> None:
        """Send an alert with the errors and required actions in `result`, and create the Prefect artifacts."""
        lines = list(result.errors)
        for run in result.runs:
            lines += self._describe_required_actions(run)
        with suppress(HopliteError, OSError):
            lines += list_delivery_problems(self.workspace)
        if lines:
            self.send_alert(f"cycle {self.cycle_id} {'failed' if result.errors else 'needs attention'}", lines)
        try:
            self.create_artifacts([self._build_table_row(run) for run in result.runs], self._list_links(result.runs))
        except Exception:  # the artifacts only display results that are already stored
            logger.exception("Cannot create the cycle's artifacts in Prefect.")

    def send_alert(self, title: str, lines: Sequence[str]) -> None:
        send_alert(self.workspace, self.settings.alerts, title, lines)

    def create_artifacts(self, table_rows: list[dict[str, object]], links: Sequence[str]) -> None:
        create_table_artifact(
            table_rows,
            key="hoplites",
            description="Accuracies are on test images. The champion is the release that consumers get now.",
        )
        if links:
            create_markdown_artifact("\n".join(links), key="reports", description="Each opens in MLflow.")

    def _describe_required_actions(self, run: RunResult) -> Iterator[str]:
        if run.status == "waiting":
            yield f"{run.name} is waiting for `hoplite approve {run.name} --run {run.run_id}`. {run.notes}"
        if run.status == "published" and run.warnings:
            yield f"{run.name} published release {run.release} with warnings. {' '.join(run.warnings)}"
        if run.status == "refused":
            with suppress(HopliteError, OSError):
                refusal_count = RunHistory.read(self.workspace.get_history_file(run.name)).consecutive_refusals
                # Exponential backoff, because a hoplite whose accuracy has plateaued is refused in every cycle.
                multiple, remainder = divmod(refusal_count, self.settings.alerts.refusals)
                if remainder == 0 and multiple.bit_count() == 1:
                    yield f"{run.name}: {refusal_count} challengers in a row were refused. The last: {run.reason}."

    def _list_links(self, runs: Sequence[RunResult]) -> list[str]:
        up = self.settings.up
        server_url = self.settings.mlflow.url or format_server_url(up.host, up.mlflow_port, public=True)
        return [f"- [{run.name}: {run.headline}]({server_url}{run.mlflow_page})" for run in runs if run.mlflow_page]

    def _build_table_row(self, run: RunResult) -> dict[str, object]:
        champion = Ledger(self.workspace.ledger_file).get_champion(run.name)
        return {
            "Hoplite": run.name,
            "Result": run.headline,
            "Challenger clean": _format_accuracy(run.clean_accuracy),
            "Challenger robust": _format_accuracy(run.robust_accuracy),
            "Champion": f"release {champion.number}" if champion else "none",
            "Champion clean": _format_accuracy(champion.manifest.clean_accuracy if champion else None),
            "Champion robust": _format_accuracy(champion.manifest.robust_accuracy if champion else None),
            "Minutes": round(run.duration_s / 60, 1),
            "Why": " ".join([run.notes or run.reason, *run.warnings]),
        }


def _format_accuracy(accuracy: float | None) -> str:
    return "" if accuracy is None else f"{accuracy:.1%}"
