"""Progress reporting over `logging`.

Library code calls `report_progress`. The terminal display, a cycle's log file, Prefect's task logs and the channel
from a Ray worker to its driver are all handlers of the `hoplite.progress` logger. The logger does not propagate, so
an application that attaches no handler to it sees no progress.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

logger = logging.getLogger("hoplite.progress")
logger.setLevel(logging.INFO)
logger.propagate = False


@dataclass(frozen=True)
class ProgressEvent:
    """The current activity of a command or of one hoplite, or a result.

    Attributes:
        message: Lower-case text. Anything after the first ": " is detail that may change during one activity.
        fraction: The completed fraction of the activity in [0, 1], or None if it is unknown.
        hoplite: The hoplite's name. None outside a cycle.
        is_result: Whether the message stays on the screen. Otherwise the next event replaces it.
    """

    message: str
    fraction: float | None = None
    hoplite: str | None = None
    is_result: bool = False

    def __str__(self) -> str:
        return f"{self.hoplite}: {self.message}" if self.hoplite else self.message


@dataclass(frozen=True)
class _Scope:
    hoplite: str | None = None
    activity: str | None = None

    def apply_to_event(self, event: ProgressEvent) -> ProgressEvent:
        if event.hoplite or not self.hoplite:
            return event
        message = f"{self.activity}: {event.message}" if self.activity else event.message
        return replace(event, hoplite=self.hoplite, message=message)


_NO_SCOPE = _Scope()
_current_scope = ContextVar("progress_scope", default=_NO_SCOPE)


def report_progress(event: ProgressEvent) -> None:
    """Send `event` to every progress handler."""
    event = _current_scope.get().apply_to_event(event)
    logger.info("%s", event, extra={"progress_event": event})


def log_result(message: str) -> None:
    """Report `message` as a result event of the current scope's hoplite, which later events do not overwrite."""
    report_progress(ProgressEvent(message, is_result=True))


def get_progress_event(record: logging.LogRecord) -> ProgressEvent | None:
    """Return the event that `record` carries, or None for an ordinary log record."""
    return getattr(record, "progress_event", None)


@contextmanager
def scope_progress(hoplite: str, activity: str | None = None) -> Iterator[None]:
    """During the block, set `hoplite` on this thread's events that name no hoplite.

    The messages of those events are prefixed with `activity`, if given.
    """
    with _current_scope.set(_Scope(hoplite, activity)):
        yield


class ProgressCounter:
    """A byte or item counter that reports progress on the first update and whenever the integer percentage changes.

    `total`, `update`, `reset` and `close` are the interface that pooch expects of a progress bar.
    """

    def __init__(self, message: str, total: int = 0) -> None:
        self.total = total
        self._event = _current_scope.get().apply_to_event(ProgressEvent(message))  # other threads may call `update`
        self._completed = 0
        self._reported_percent: int | None = None

    def update(self, increment: int) -> None:
        self.set_completed_count(self._completed + increment, self.total)

    def set_completed_count(self, completed: int, total: int) -> None:
        self._completed = completed
        self.total = total
        percent = min(100 * completed // total, 100) if total else 0
        if percent != self._reported_percent:
            self._reported_percent = percent
            report_progress(replace(self._event, fraction=percent / 100 if total else None))

    def reset(self) -> None:
        self._completed = 0

    def close(self) -> None:
        pass


@contextmanager
def attach_handler(handler: logging.Handler, source: logging.Logger = logger) -> Iterator[None]:
    """Attach `handler` to the logger `source` for the duration of the block."""
    source.addHandler(handler)
    try:
        yield
    finally:
        source.removeHandler(handler)


@contextmanager
def forward_progress(callback: Callable[[ProgressEvent], object]) -> Iterator[None]:
    """Call `callback` with every event that this process reports during the block."""
    with attach_handler(_CallbackHandler(callback)):
        yield


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[ProgressEvent], object]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        if event := get_progress_event(record):
            self._callback(event)


@contextmanager
def redirect_output(log_path: Path) -> Iterator[TextIO]:
    """Append progress, stdout and stderr to `log_path`, and yield the original stderr.

    The file descriptors are redirected, which also captures C++ libraries and child processes.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    logging.raiseExceptions = False  # a full disk is reported by the stage that fails on it
    stdout_fd = os.dup(1)
    stderr_fd = os.dup(2)
    with log_path.open("ab") as log_file, open(stderr_fd, "w", errors="backslashreplace", closefd=False) as terminal:
        file_handler = logging.StreamHandler(sys.stderr)
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        try:
            _replace_standard_descriptors(log_file.fileno(), log_file.fileno())
            with attach_handler(file_handler):
                yield terminal
        finally:
            terminal.flush()
            _replace_standard_descriptors(stdout_fd, stderr_fd)
    os.close(stdout_fd)
    os.close(stderr_fd)


def _replace_standard_descriptors(stdout_fd: int, stderr_fd: int) -> None:
    for stream, standard_fd, replacement_fd in ((sys.stdout, 1, stdout_fd), (sys.stderr, 2, stderr_fd)):
        try:
            stream.flush()
        except OSError:  # discard output that a full disk rejected, or it would reach the terminal
            with Path(os.devnull).open("wb") as devnull:
                os.dup2(devnull.fileno(), standard_fd)
                stream.flush()
        os.dup2(replacement_fd, standard_fd)
