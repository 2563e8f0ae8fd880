"""Adding a packaged challenger to the ledger, or holding it until a person approves or rejects it.

A hoplite has at most one pending release, and a later challenger supersedes it. Every change is made under the
workspace's "approval" lock, because `hoplite approve` can run during a cycle.
"""

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.repository.ledger import Ledger, Release, ReleaseRecord
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.gate import GateVerdict, find_floor_violation, find_stale_reason, refuse_stale_run
from hoplite_core.lifecycle.history import PendingRelease, RunHistory, RunSummary, update_history
from hoplite_core.lifecycle.lineage import count_poisoned_images, list_poisoned_releases
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.reports.run_report import ApprovalStatus, mark_withdrawn_reports, read_report, update_report
from hoplite_core.utils.filesystem import write_atomically
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import PACKAGE_FILE, REPORT_FILE, RunDirectory
from hoplite_core.workspace.settings import HopliteSettings

_LOCK_NAME = "approval"


def submit_package(context: RunContext, package: Package, record: ReleaseRecord, verdict: GateVerdict) -> None:
    """Add `package` to the ledger, or hold it if `verdict.outcome` is "hold". Refuse a run that has become stale."""
    workspace = context.workspace
    pending_path = workspace.get_pending_release_file(context.name)
    with workspace.create_lock(_LOCK_NAME):
        if reason := find_stale_reason(workspace, context.name, context.champion_number, record.submitted_batch_ids):
            update_report(context.directory.path, reason=refuse_stale_run(reason).reason)
            return
        superseded = PendingRelease.read(pending_path)
        if verdict.outcome == "hold":
            context.directory.write_file(PACKAGE_FILE, package.to_zip())
            update_report(context.directory.path, approval="waiting")
            pending = PendingRelease(
                run_id=context.run_id,
                manifest=package.manifest,
                champion=context.champion_number,
                record=record,
                reason=verdict.reason,
            )
            write_atomically(pending_path, pending.to_bytes())
        else:
            _add_release(workspace, package, record)
        if superseded:
            _close_pending_release(workspace, superseded, "superseded")


def find_packaged_release(context: RunContext) -> Release | PendingRelease | None:
    """Return the release or pending release of run `context.run_id`, which may predate an interruption, or None."""
    # An approval writes the ledger before it deletes the pending release, so they are read in the opposite order.
    pending = PendingRelease.read(context.workspace.get_pending_release_file(context.name))
    for release in Ledger(context.workspace.ledger_file).list_releases(context.name):
        if release.record.run_id == context.run_id:
            return release
    return pending if pending and pending.record.run_id == context.run_id else None


def supersede_outdated_release(context: RunContext, dataset: Dataset) -> None:
    """Discard a pending release that cannot be approved, or that has other classes or another shape than `dataset`."""
    workspace = context.workspace
    with workspace.create_lock(_LOCK_NAME):
        pending = PendingRelease.read(workspace.get_pending_release_file(context.name))
        if pending is None:
            return
        has_same_task = tuple(pending.manifest.classes) == dataset.classes and pending.manifest.shape == dataset.shape
        if not has_same_task or _find_approval_blocker(workspace, pending, context.settings):
            _close_pending_release(workspace, pending, "superseded")


def approve_release(workspace: Workspace, name: str, run_id: str | None = None) -> Release:
    """Add the pending release of hoplite `name` to the ledger. The caller publishes it.

    Raises:
        HopliteError: Nothing is pending, `run_id` is not the pending run, or the gate's decision no longer applies.
    """
    with workspace.create_lock(_LOCK_NAME):
        pending = _require_pending_release(workspace, name, run_id)
        if blocker := _find_approval_blocker(workspace, pending, workspace.read_settings().hoplites.get(name)):
            raise HopliteError(f"Run {pending.run_id} cannot be approved: {blocker}. Run `hoplite run {name}`.")
        package = Package.from_zip(_get_run_directory(workspace, pending).read_file(PACKAGE_FILE))
        release = _add_release(workspace, package, pending.record)
        _close_pending_release(workspace, pending, "approved", release.number)
    return release


def reject_release(workspace: Workspace, name: str, run_id: str | None = None) -> PendingRelease:
    """Discard the pending release of hoplite `name`, and return it.

    Raises:
        HopliteError: Nothing is pending, or `run_id` is not the pending run.
    """
    with workspace.create_lock(_LOCK_NAME):
        pending = _require_pending_release(workspace, name, run_id)
        _close_pending_release(workspace, pending, "rejected")
    return pending


def record_run(workspace: Workspace, name: str, summary: RunSummary) -> None:
    """Append `summary` to the history, and update the status of the runs that are no longer pending."""
    with workspace.create_lock(_LOCK_NAME):
        update_history(
            workspace, name, lambda history: _resolve_waiting_runs(workspace, name, history.with_summary(summary))
        )


def _require_pending_release(workspace: Workspace, name: str, run_id: str | None) -> PendingRelease:
    pending = PendingRelease.read(workspace.get_pending_release_file(name))
    if pending is None:
        raise HopliteError(f"Hoplite {name!r} has no run that is waiting for approval. See `hoplite fleet`.")
    if run_id not in (None, pending.run_id):
        raise HopliteError(
            f"--run={run_id} is not the run that is waiting for approval. Review "
            f"{_get_run_directory(workspace, pending).path}, then pass --run={pending.run_id}."
        )
    return pending


def _find_approval_blocker(
    workspace: Workspace, pending: PendingRelease, settings: HopliteSettings | None
) -> str | None:
    """Describe a change that invalidates the gate's decision. `settings` is None if the hoplite was removed."""
    manifest = pending.manifest
    if reason := find_stale_reason(workspace, manifest.name, pending.champion, pending.record.submitted_batch_ids):
        return reason
    if Ledger(workspace.ledger_file).get_next_release_number(manifest.name) != manifest.release:
        return f"its release number, {manifest.release}, was used after the gate's decision"
    if not settings or {str(threat.to_threat()) for threat in settings.threats} != set(manifest.threats):
        return f"the threats have changed since the gate's decision, which was for {', '.join(manifest.threats)}"
    accuracies = read_report(_get_run_directory(workspace, pending).path).gate
    if violation := find_floor_violation(
        settings.floors, clean_accuracy=accuracies.clean_accuracy, robust_accuracy=accuracies.robust_accuracy
    ):
        return violation
    if count := count_poisoned_images(workspace, manifest.name, pending.record):
        return f"{count:,} of its training images are now known as poison"
    return None


def _add_release(workspace: Workspace, package: Package, record: ReleaseRecord) -> Release:
    """Add `package` to the ledger and, in the same transaction, withdraw all releases that trained on known poison."""
    name = package.manifest.name
    poisoned_numbers = list_poisoned_releases(workspace, name)
    release = Ledger(workspace.ledger_file).add_release(package, record, withdraw=poisoned_numbers)
    if poisoned_numbers:
        mark_withdrawn_reports(workspace, name)
    return release


def _close_pending_release(
    workspace: Workspace, pending: PendingRelease, status: ApprovalStatus, release: int | None = None
) -> None:
    """Delete `pending` and its package, and record `status` in its report and in the history."""
    name = pending.manifest.name
    pending_path = workspace.get_pending_release_file(name)
    current = PendingRelease.read(pending_path)
    if current and current.run_id == pending.run_id:  # otherwise its successor has replaced the file
        pending_path.unlink()
    directory = _get_run_directory(workspace, pending)
    if directory.has_file(REPORT_FILE):
        update_report(directory.path, approval=status, release=release)
    (directory / PACKAGE_FILE).unlink(missing_ok=True)
    update_history(workspace, name, lambda history: _resolve_waiting_runs(workspace, name, history))


def _resolve_waiting_runs(workspace: Workspace, name: str, history: RunHistory) -> RunHistory:
    """Return `history` with a final status for each waiting run that is no longer the pending release."""
    pending = PendingRelease.read(workspace.get_pending_release_file(name))
    releases = Ledger(workspace.ledger_file).list_releases(name)
    number_by_run_id = {release.record.run_id: release.number for release in releases}

    def resolve_summary(summary: RunSummary) -> RunSummary:
        run_id = summary.run_id or summary.cycle_id
        if summary.status != "waiting" or (pending and pending.run_id == run_id):
            return summary
        if run_id in number_by_run_id:
            return summary.model_copy(update={"status": "approved", "release": number_by_run_id[run_id]})
        directory = RunDirectory(workspace.get_run_directory(name, run_id))
        is_rejected = directory.has_file(REPORT_FILE) and read_report(directory.path).approval == "rejected"
        return summary.model_copy(update={"status": "rejected" if is_rejected else "superseded"})

    return history.model_copy(update={"summaries": [resolve_summary(summary) for summary in history.summaries]})


def _get_run_directory(workspace: Workspace, pending: PendingRelease) -> RunDirectory:
    return RunDirectory(workspace.get_run_directory(pending.manifest.name, pending.run_id))
