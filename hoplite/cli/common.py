"""Options, output formatting and output paths that several commands share."""

import itertools
import json
import logging
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from hoplite_core.errors import HopliteError, UpdateWarning, UsageError, require_provider_extra
from hoplite_core.utils.filesystem import exists, is_dir
from hoplite_core.utils.progress import attach_handler
from hoplite_core.workspace.layout import Workspace

_MAX_WRAPPED_ROWS = 500  # rich takes about 1 ms to render a row
_COLUMN_SEPARATOR = "   "


def _inherit_workspace(context: click.Context, _: click.Parameter, directory: Path | None) -> Path | None:
    """Fall back to the group's value, so that `--workspace` is accepted before or after the command name."""
    is_explicit = context.get_parameter_source("workspace_directory") is click.core.ParameterSource.COMMANDLINE
    if is_explicit or context.parent is None:
        return directory
    inherited_directory: Path | None = context.find_root().params["workspace_directory"]
    return inherited_directory


workspace_option = click.option(
    "--workspace",
    "workspace_directory",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="HOPLITE_WORKSPACE",
    callback=_inherit_workspace,
    help="The provider's directory.  [default: $HOPLITE_WORKSPACE, or ./hoplite-workspace]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")


def require_provider() -> None:
    """Raise `HopliteError` unless the `provider` extra is installed."""
    require_provider_extra("This command", ("torch", "ray", "prefect", "mlflow", "dvc"))


def open_existing_workspace(directory: Path | None) -> Workspace:
    """Return the workspace in `directory`. Raise `HopliteError` if there is none, so that a typo is not ignored."""
    workspace = Workspace.from_path(directory)
    if not (exists(workspace.settings_file) or exists(workspace.ledger_file)):
        raise HopliteError(f"There is no workspace in {workspace.root}. Pass --workspace, or start with `hoplite add`.")
    workspace.restrict_access()
    return workspace


def resolve_output_directory(
    requested: Path | None, default_name: str, description: str, sources: Sequence[str]
) -> Path:
    """Return an empty or nonexistent directory that is not read as part of `sources`.

    If `requested` is None, use `default_name`, with a numeric suffix if that directory is in use: the user may have
    edited its files. `description` names the output in error messages.
    """
    if requested is None:
        name = f".{default_name}" if _is_read_as_data(Path(default_name), sources) else default_name
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(filter(_is_empty_or_missing, map(Path, names)))
    if _is_read_as_data(requested, sources):
        raise UsageError(
            f"{requested} is inside a source, where {description} would be read as data. Pass another directory."
        )
    if not _is_empty_or_missing(requested):
        raise UsageError(f"{requested} is not empty. Pass an empty or nonexistent directory for {description}.")
    return requested


def _is_empty_or_missing(directory: Path) -> bool:
    if is_dir(directory):
        return not any(directory.iterdir())
    return not (exists(directory) or directory.is_symlink())


def _is_read_as_data(directory: Path, sources: Sequence[str]) -> bool:
    """Return whether `directory` is inside a source directory, and not excluded by a leading dot."""
    directory = directory.resolve()
    for source in sources:
        root = Path(source).resolve()
        is_inside = is_dir(root) and directory.is_relative_to(root)
        if is_inside and not any(part.startswith(".") for part in directory.relative_to(root).parts):
            return True
    return False


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that untrusted file and class names cannot inject terminal sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory, if `path` is inside that directory."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def print_json(result: Mapping[str, object]) -> None:
    click.echo(json.dumps(result, indent=2, default=str))


def print_warning(message: str) -> None:
    # `err=True` would bypass the proxy through which a progress display keeps output above its bars.
    click.echo(f"Warning: {escape_control_characters(message)}", file=sys.stderr)


@contextmanager
def show_logged_warnings() -> Iterator[None]:
    """Print the warnings that `hoplite_core` logs during the block with `print_warning`."""
    with attach_handler(_WarningHandler(logging.WARNING), logging.getLogger("hoplite_core")):
        yield


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_warning(record.getMessage())
        except OSError:  # during a cycle, stderr is a log file whose disk may be full
            self.handleError(record)


@contextmanager
def show_update_warnings() -> Iterator[None]:
    """Print every `UpdateWarning` of the block with `print_warning`."""
    with warnings.catch_warnings(action="always", category=UpdateWarning):
        warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
        yield


def print_next_command(workspace: Workspace, *arguments: str) -> None:
    """Print the `hoplite` command line that the user should run next."""
    executable = "hoplite" if shutil.which("hoplite") else format_path(Path(sys.executable).with_name("hoplite"))
    command = shlex.join([executable, *arguments, "--workspace", format_path(workspace.root)])
    click.echo(escape_control_characters(f"Next: {command}"))


def print_table(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print an aligned table. Cells are plain text, so brackets in a file or class name are not parsed as markup."""
    from rich.cells import cell_len

    text_rows = [["-" if cell is None else escape_control_characters(str(cell)) for cell in row] for row in rows]
    column_widths = [max(map(cell_len, column)) for column in zip(headers, *text_rows, strict=True)]
    table_width = sum(column_widths) + len(_COLUMN_SEPARATOR) * len(column_widths) - 1
    if sys.stdout.isatty() and table_width > shutil.get_terminal_size().columns and len(text_rows) < _MAX_WRAPPED_ROWS:
        _print_wrapped_table(headers, text_rows)
        return

    def format_row(row: Sequence[str]) -> str:
        padded_cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, column_widths, strict=True))
        return f" {_COLUMN_SEPARATOR.join(padded_cells)}".rstrip()

    click.echo("\n".join([click.style(format_row(headers), bold=True), "-" * table_width, *map(format_row, text_rows)]))


def _print_wrapped_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
