"""The terminal display of progress events, on stderr."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column

from hoplite.cli.common import escape_control_characters
from hoplite_core.utils.progress import ProgressEvent, attach_handler, get_progress_event, redirect_output

_REFRESHES_PER_SECOND = 2  # every redraw takes CPU time from training


@contextmanager
def show_progress(*loggers: logging.Logger) -> Iterator[None]:
    """Display progress events and the records of `loggers` at level INFO or above, with propagation disabled."""
    columns = [TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn(compact=True)]
    with closing(_TerminalHandler(columns)) as handler, attach_handler(handler), ExitStack() as stack:
        for logger in loggers:
            stack.enter_context(attach_handler(handler, logger))
            stack.callback(logger.setLevel, logger.level)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.propagate = False
        yield


@contextmanager
def show_cycle_progress(log_path: Path) -> Iterator[None]:
    """Display progress events and Hoplite's warnings, and send all other output to `log_path`."""
    with (
        redirect_output(log_path) as terminal,
        closing(_TerminalHandler([TimeElapsedColumn()], terminal)) as handler,
        attach_handler(handler),
        attach_handler(handler, logging.getLogger("hoplite_core")),
    ):
        yield


class _TerminalHandler(logging.Handler):
    """A log handler that draws one progress bar per active hoplite, or one for the command.

    If the output is not a terminal, it prints a line for each new message instead.
    """

    def __init__(self, columns: list[ProgressColumn], terminal: TextIO | None = None) -> None:
        super().__init__()
        self._console = Console(file=terminal, stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._display = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis")),
            BarColumn(16),
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=_REFRESHES_PER_SECOND,
            redirect_stdout=False,
            redirect_stderr=terminal is None,
        )
        self._bars: dict[str | None, TaskID] = {}  # by hoplite
        self._last_messages: dict[str | None, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        event = get_progress_event(record)
        if event is None:
            self._print_log_record(record)
        elif event.is_result:
            self._end_activity(event.hoplite)
            self._console.print(escape_control_characters(str(event)))
        else:
            self._show_activity(event)

    def close(self) -> None:
        if self._display.live.is_started:
            self._display.stop()
        super().close()

    def _print_log_record(self, record: logging.LogRecord) -> None:
        line = escape_control_characters(record.getMessage())
        if record.levelno >= logging.WARNING:
            self._console.print(f"Warning: {line}")
        else:
            self._end_activity(None)
            self._console.print(line)

    def _show_activity(self, event: ProgressEvent) -> None:
        line = escape_control_characters(
            str(event) if event.hoplite else f"{event.message[:1].upper()}{event.message[1:]}..."
        )
        last_message = self._last_messages.get(event.hoplite, "")
        if self._console.is_terminal:
            if _strip_detail(event.message) != _strip_detail(last_message):
                self._end_activity(event.hoplite)
            self._update_bar(event, line)
        elif event.message != last_message:
            self._console.print(line)
        self._last_messages[event.hoplite] = event.message

    def _update_bar(self, event: ProgressEvent, line: str) -> None:
        self._display.start()
        if event.hoplite not in self._bars:
            self._bars[event.hoplite] = self._display.add_task(line, total=None)
        total = None if event.fraction is None else 1  # None keeps the bar's previous values
        self._display.update(self._bars[event.hoplite], description=line, completed=event.fraction, total=total)

    def _end_activity(self, hoplite: str | None) -> None:
        self._last_messages.pop(hoplite, None)
        if hoplite in self._bars:
            self._display.remove_task(self._bars.pop(hoplite))


def _strip_detail(message: str) -> str:
    return message.partition(": ")[0]
