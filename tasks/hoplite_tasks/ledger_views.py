"""Updates of the ledger's derived views (run reports, the index page and MLflow) after a change outside a cycle."""

from collections.abc import Iterable

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.index_page import write_index_page
from hoplite_core.reports.run_report import mark_withdrawn_reports
from hoplite_core.utils.filesystem import exists
from hoplite_core.workspace.layout import Workspace


def refresh_ledger_views(workspace: Workspace, names: Iterable[str]) -> str | None:
    """Update the run reports of `names`, and the index page and MLflow if they exist. Return any MLflow warning."""
    for name in names:
        mark_withdrawn_reports(workspace, name)
    if exists(workspace.index_page_file):
        write_index_page(workspace)
    if workspace.has_registry():
        from hoplite_tasks.mlflow_backend.registry import Registry

        try:
            Registry(workspace).reconcile()
        except HopliteError as error:
            return f"MLflow does not show this change yet. {error} The next cycle or heartbeat updates MLflow."
    return None
