"""The status of the fleet, from the ledger and the run histories. No server is contacted, so it works in an outage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

from cronsim import CronSim
from pydantic import Field

from hoplite_core.delivery.client.state import STALE_AFTER
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository.ledger import Grant, Ledger, Release, select_champion
from hoplite_core.delivery.repository.notifications import describe_pending_notifications
from hoplite_core.delivery.repository.operations import list_delivery_problems
from hoplite_core.delivery.repository.outbox import Outbox
from hoplite_core.delivery.repository.signing import RENEW_HINT, ROOT_RENEWAL_WINDOW, STATE_LIFETIME, get_current_root
from hoplite_core.errors import HopliteError, format_error
from hoplite_core.lifecycle import liveness
from hoplite_core.lifecycle.history import PendingRelease, RunHistory, RunSummary
from hoplite_core.lifecycle.scheduling import MAX_DEFERRALS
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.schema import FrozenModel
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import ScheduleSettings

EXPIRY_HORIZON = timedelta(days=30)
_REMINDER_DAYS = (0, 1, 7, 29)  # whole days before a licence expires
_CYCLE_PROBLEM_PREFIX = "The last cycle: "
_CRASH_MESSAGE = "it crashed or was interrupted. The next cycle resumes it; `hoplite run` starts one now."


class HopliteStatus(FrozenModel):
    """One hoplite's entry in `hoplite fleet --json`. The aliases are its keys.

    Attributes:
        release: The champion's number. The accuracies and `warnings` are the champion's too.
        warnings: Reasons why the accuracies may be too high.
        poisoned_releases: Releases that trained on known poison and are not withdrawn.
        last_success_at: The end of the last successful run. None while there is no usable release.
        total_duration_s: The duration of all runs together.
        pending_run_id: The run that is waiting for approval.
        vulnerabilities: A description of the attacks that have broken the champion since its evaluation.
        is_overdue: Whether a scheduled cycle has failed to run the hoplite within `schedule.grace`.
    """

    name: str
    release: int | None = None
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    warnings: tuple[str, ...] = ()
    poisoned_releases: tuple[int, ...] = ()
    last_success_at: Annotated[datetime | None, Field(alias="last_success")] = None
    last_run: Annotated[RunSummary | None, Field(alias="last_night")] = None
    total_duration_s: Annotated[float, Field(alias="seconds")] = 0
    consecutive_refusals: Annotated[int, Field(alias="refusals")] = 0
    pending_run_id: Annotated[str | None, Field(alias="waiting")] = None
    pending_reason: Annotated[str | None, Field(alias="waiting_reason")] = None
    vulnerabilities: Annotated[str | None, Field(alias="exposure")] = None
    licence_count: Annotated[int, Field(alias="licences")] = 0
    next_licence_expiry: datetime | None = None
    is_overdue: Annotated[bool, Field(alias="overdue")] = False
    problem: str | None = None


class Expiry(FrozenModel):
    """The expiry time of a licence, of the bucket's signatures or of the trust root."""

    subject: Annotated[str, Field(alias="what")]
    expires_at: Annotated[datetime, Field(alias="at")]


class FleetStatus(FrozenModel):
    """The output of `hoplite fleet --json`. The aliases are its keys.

    Attributes:
        next_cycle_at: None unless the schedule is active.
        expiries: The expiries within `EXPIRY_HORIZON`, soonest first.
        problems: Conditions that make `hoplite fleet` exit with 1.
        reminders: Conditions that the heartbeat alerts on, but that do not affect the exit status.
    """

    hoplites: list[HopliteStatus]
    schedule_state: Annotated[liveness.ScheduleState, Field(alias="schedule")]
    next_cycle_at: Annotated[datetime | None, Field(alias="next_cycle")]
    signatures_expire_at: Annotated[datetime | None, Field(alias="signatures_expire")]
    root_expires_at: Annotated[datetime | None, Field(alias="root_expires")]
    expiries: list[Expiry]
    problems: list[str]
    reminders: list[str]


def get_fleet_status(workspace: Workspace, now: datetime | None = None) -> FleetStatus:
    """Return the status of every hoplite, the schedule and the signatures at `now`, by default the current time."""
    now = now or datetime.now(UTC)
    settings = workspace.read_settings()
    ledger = Ledger(workspace.ledger_file)
    grants = [grant for grant in ledger.list_grants() if grant.is_valid_at(now)]
    grace_start = now - timedelta(seconds=settings.schedule.grace)
    last_due_at = compute_cycle_time(settings.schedule, grace_start, backwards=True)
    schedule_state = liveness.get_schedule_state(workspace)
    hoplites = [_get_hoplite_status(workspace, name, grants, last_due_at, schedule_state) for name in settings.hoplites]

    provider_licence = ClientStore.from_workspace(workspace).read_state().licence
    signed_at = provider_licence.issued if provider_licence else None
    signatures_expire_at = signed_at + STATE_LIFETIME if signed_at else None
    root_expires_at = get_current_root(ledger).expires if ledger.list_roots() else None

    licence_expiries = [
        Expiry(subject=f"{grant.consumer}'s licence for {grant.name}", expires_at=grant.expires)
        for grant in grants
        if grant.expires
    ]
    expiries = list(licence_expiries)
    if signatures_expire_at:
        expiries.append(Expiry(subject="the bucket's signatures", expires_at=signatures_expire_at))
    if root_expires_at:
        expiries.append(Expiry(subject="the trust root", expires_at=root_expires_at))
    expiries.sort(key=lambda expiry: expiry.expires_at)

    return FleetStatus(
        hoplites=hoplites,
        schedule_state=schedule_state,
        next_cycle_at=compute_cycle_time(settings.schedule, now) if schedule_state == "active" else None,
        signatures_expire_at=signatures_expire_at,
        root_expires_at=root_expires_at,
        expiries=[expiry for expiry in expiries if expiry.expires_at < now + EXPIRY_HORIZON],
        problems=[
            *_list_run_problems(workspace, ledger, hoplites),
            *list_delivery_problems(workspace),
            *_list_signing_problems(signed_at, root_expires_at, now),
        ],
        reminders=_list_reminders(workspace, licence_expiries, now),
    )


def compute_cycle_time(
    schedule: ScheduleSettings, time: datetime | None = None, *, backwards: bool = False
) -> datetime:
    """Return the first time matching `schedule.cron` after `time`, or with `backwards` the last before `time`.

    `time` defaults to the current time. The result is in the schedule's time zone.
    """
    start = (time or datetime.now(UTC)).astimezone(ZoneInfo(schedule.timezone))
    return next(CronSim(schedule.cron, start, reverse=backwards))


@contextmanager
def track_cycle(workspace: Workspace, cycle_id: str) -> Iterator[None]:
    """Mark `cycle_id` as running during the block. An exception or crash stays a problem until a later cycle finishes.

    The caller must hold the cycle lock.
    """
    if liveness.has_cycle_crashed(workspace):
        record_crash(workspace)  # the marker is about to be replaced
    with liveness.register_cycle(workspace, cycle_id):
        try:
            yield
        except BaseException as error:
            record_cycle_problems(workspace, [format_error(error) if isinstance(error, Exception) else _CRASH_MESSAGE])
            raise


def record_crash(workspace: Workspace) -> None:
    """Record in the problems file of `workspace` that the last cycle crashed or was interrupted."""
    record_cycle_problems(workspace, [_CRASH_MESSAGE])


def record_cycle_problems(workspace: Workspace, problems: Sequence[str]) -> None:
    """Overwrite the problems file of `workspace` with the cycle-level `problems`, ignoring `OSError`."""
    content = "".join(f"{_format_cycle_problem(problem)}\n" for problem in problems).encode(errors="replace")
    path = _get_problems_file(workspace)
    fallback_path = _get_fallback_problems_file(workspace)
    with suppress(OSError):
        if _is_problems_file(_read_lines(path)):
            write_atomically(path, content, private=True)
            fallback_path.unlink(missing_ok=True)
        else:
            write_atomically(fallback_path, content)


def _list_cycle_problems(workspace: Workspace) -> list[str]:
    if liveness.has_cycle_crashed(workspace):
        return [_format_cycle_problem(_CRASH_MESSAGE)]
    if exists(_get_fallback_problems_file(workspace)):
        return _read_lines(_get_fallback_problems_file(workspace))
    lines = _read_lines(_get_problems_file(workspace))
    return lines if _is_problems_file(lines) else []


def _format_cycle_problem(problem: str) -> str:
    return _CYCLE_PROBLEM_PREFIX + " ".join(problem.split())


def _get_problems_file(workspace: Workspace) -> Path:
    return workspace.root / "runs" / "problems.txt"


def _get_fallback_problems_file(workspace: Workspace) -> Path:
    """Return the problems file of Hoplite before 0.3, also used if runs/problems.txt was created by the user."""
    return workspace.scratch_directory / "problems.txt"


def _is_problems_file(lines: Sequence[str]) -> bool:
    return all(line.startswith(_CYCLE_PROBLEM_PREFIX) for line in lines)


def _read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8", errors="replace").splitlines() if exists(path) else []


def _get_hoplite_status(
    workspace: Workspace, name: str, grants: list[Grant], last_due_at: datetime, schedule_state: liveness.ScheduleState
) -> HopliteStatus:
    try:
        history = RunHistory.read(workspace.get_history_file(name))
        pending = PendingRelease.read(workspace.get_pending_release_file(name))
    except HopliteError as error:
        return HopliteStatus(name=name, problem=str(error))
    releases = Ledger(workspace.ledger_file).list_releases(name)
    champion = select_champion(releases)
    last_run = history.summaries[-1] if history.summaries else None
    if last_run:
        last_active_at = last_run.ended_at
    else:  # it was added no later than the last write to the settings
        last_active_at = datetime.fromtimestamp(workspace.settings_file.stat().st_mtime, UTC)
    is_overdue = last_active_at < last_due_at

    poisoned_releases = _list_poisoned_releases(releases, history)
    problems = [_describe_poisoned_release(name, number) for number in poisoned_releases]
    if releases and not champion:
        problems.append(f"it has no usable release: all are withdrawn or pruned. Run `hoplite run {name}`.")
    if last_run and last_run.status == "failed":
        problems.append(f"its last run failed. {last_run.reason}")
    if history.consecutive_deferrals >= 2 * MAX_DEFERRALS:
        problems.append(f"it was deferred in {history.consecutive_deferrals} cycles in a row. Raise schedule.budget.")
    if is_overdue:
        cause = liveness.INACTIVE_SCHEDULE_REASONS.get(schedule_state, "a cycle is stuck, or was stopped")
        problems.append(f"the cycle of {last_due_at:%Y-%m-%d %H:%M %Z} has not run it. Likely cause: {cause}.")

    hoplite_grants = [grant for grant in grants if grant.name == name]
    vulnerabilities = history.get_open_vulnerabilities(champion.number) if champion else None
    return HopliteStatus(
        name=name,
        release=champion.number if champion else None,
        clean_accuracy=champion.manifest.clean_accuracy if champion else None,
        robust_accuracy=champion.manifest.robust_accuracy if champion else None,
        warnings=tuple(champion.manifest.warnings) if champion else (),
        poisoned_releases=poisoned_releases,
        last_success_at=history.last_success.ended_at if champion and history.last_success else None,
        last_run=last_run,
        total_duration_s=round(history.total_duration_s, 1),
        consecutive_refusals=history.consecutive_refusals,
        pending_run_id=pending.run_id if pending else None,
        pending_reason=pending.reason if pending else None,
        vulnerabilities=str(vulnerabilities) if vulnerabilities else None,
        licence_count=len(hoplite_grants),
        next_licence_expiry=min((grant.expires for grant in hoplite_grants if grant.expires), default=None),
        is_overdue=is_overdue,
        problem=" Also, ".join(problems) or None,
    )


def _list_poisoned_releases(releases: Sequence[Release], history: RunHistory) -> tuple[int, ...]:
    """List the numbers of the poisoned, non-withdrawn `releases`, including pruned releases, which may be pinned."""
    return tuple(
        release.number for release in releases if release.number in history.poisoned_releases and not release.withdrawn
    )


def _describe_poisoned_release(name: str, number: int) -> str:
    return (
        f"release {number} was trained on poisoned images, and consumers can still use it. "
        f"Release a replacement, or run `hoplite withdraw {name} {number}`."
    )


def _list_run_problems(workspace: Workspace, ledger: Ledger, hoplites: Sequence[HopliteStatus]) -> list[str]:
    """List the problems of `hoplites`, of unconfigured hoplites in `ledger`, and of the last cycle."""
    problems = [f"{hoplite.name}: {hoplite.problem}" for hoplite in hoplites if hoplite.problem]
    released_names = ledger.list_names()
    if released_names and not hoplites:
        problems.append(
            f"{workspace.settings_file} has no hoplites, but {released_names[0]} has releases. Restore hoplite.toml."
        )
    for name in sorted(set(released_names) - {hoplite.name for hoplite in hoplites}):
        problems += _list_unconfigured_problems(workspace, ledger, name)
    if hoplites:  # without any, no later cycle would clear them
        problems += _list_cycle_problems(workspace)
    return problems


def _list_unconfigured_problems(workspace: Workspace, ledger: Ledger, name: str) -> list[str]:
    """List the poisoned releases of hoplite `name`, which is in `ledger` but not in hoplite.toml, as problems."""
    try:
        history = RunHistory.read(workspace.get_history_file(name))
    except HopliteError as error:
        return [f"{name}: {error}"]
    poisoned_releases = _list_poisoned_releases(ledger.list_releases(name), history)
    return [f"{name}: {_describe_poisoned_release(name, number)}" for number in poisoned_releases]


def _list_signing_problems(signed_at: datetime | None, root_expires_at: datetime | None, now: datetime) -> list[str]:
    problems = []
    if signed_at and now - signed_at > STALE_AFTER:
        problems.append(
            f"The bucket was last signed on {signed_at:%Y-%m-%d}, and consumers reject it from "
            f"{signed_at + STATE_LIFETIME:%Y-%m-%d}. Start `hoplite up`, or run `hoplite run`."
        )
    # With the root keys in the workspace, publishing would have renewed the root by now.
    if root_expires_at and root_expires_at < now + ROOT_RENEWAL_WINDOW - STALE_AFTER:
        problems.append(f"The trust root expires on {root_expires_at:%Y-%m-%d}. {RENEW_HINT}")
    return problems


def _list_reminders(workspace: Workspace, licence_expiries: Sequence[Expiry], now: datetime) -> list[str]:
    reminders = [
        f"{expiry.subject} expires on {expiry.expires_at:%Y-%m-%d}."
        for expiry in licence_expiries
        if (expiry.expires_at - now).days in _REMINDER_DAYS
    ]
    pending = Outbox(workspace.ledger_file).list_pending_notifications()
    if description := describe_pending_notifications(notification for notification in pending if notification.attempts):
        reminders.append(description)
    return reminders
