"""Approval or rejection of a pending release, with the update of the records that are derived from the ledger."""

import math
from typing import NamedTuple

from hoplite_core.delivery.repository.ledger import Release
from hoplite_core.delivery.repository.notifications import send_notifications
from hoplite_core.delivery.repository.operations import check_bucket, publish_workspace
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.approval import approve_release, reject_release
from hoplite_core.lifecycle.index_page import write_index_page
from hoplite_core.workspace.layout import Workspace
from hoplite_tasks.mlflow_backend import registry


class ApprovalResult(NamedTuple):
    run_id: str
    release: Release | None  # None if the run was rejected
    warnings: list[str]


def resolve_pending_release(workspace: Workspace, name: str, run_id: str | None, *, approve: bool) -> ApprovalResult:
    """Publish or reject the pending release of hoplite `name`, and update MLflow and the index page.

    Args:
        workspace: The provider's workspace.
        name: The hoplite's name.
        run_id: The run that the user reviewed. If None, the pending run.
        approve: Whether to publish the release and notify its consumers. Otherwise it is discarded.

    Raises:
        HopliteError: There is no such pending run, it can no longer be approved, or the bucket cannot be written.
    """
    if not approve:
        rejected = reject_release(workspace, name, run_id)
        return ApprovalResult(rejected.run_id, None, _update_derived_records(workspace, name, rejected.run_id))

    check_bucket(workspace)
    release = approve_release(workspace, name, run_id)
    try:
        publish_workspace(workspace)
    except HopliteError as error:
        raise HopliteError(f"{error} Release {release.number} is approved, and the next run publishes it.") from error
    warnings = _update_derived_records(workspace, name, release.record.run_id)
    if warning := send_notifications(workspace, timeout_s=math.inf).warning:
        warnings.append(warning)
    return ApprovalResult(release.record.run_id, release, warnings)


def _update_derived_records(workspace: Workspace, name: str, run_id: str) -> list[str]:
    """Record the verdict of `run_id` in MLflow and write the index page. Return a warning if MLflow fails."""
    warnings = []
    try:
        registry.Registry(workspace).record_verdict(name, run_id)
    except HopliteError as error:
        warnings.append(f"{error} The next run updates MLflow.")
    write_index_page(workspace)
    return warnings
