"""Workspaces that share their directories with the user's files."""

import stat
import zipfile
from pathlib import Path

import tomlkit

from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import run_cli

RELEASED_BACKUP = Path(__file__).parents[1] / "formats/1/workspace.zip"
RELEASED_RUN_ID = "20270105T201403Z"


def write_settings(root, sections=None, **sources):
    """Return a workspace with one hoplite for each keyword argument, whose value is its source."""
    root.mkdir(parents=True, exist_ok=True)
    hoplites = {name: {"sources": [str(source)], "threats": [{"eps": 0.1}]} for name, source in sources.items()}
    (root / "hoplite.toml").write_text(tomlkit.dumps((sections or {}) | {"hoplites": hoplites}))
    return Workspace.from_path(root)


def extract_released_workspace(root):
    """Return a workspace in the first stored format, with one release of `bars` and the umask's permissions."""
    with zipfile.ZipFile(RELEASED_BACKUP) as archive:
        archive.extractall(root, [name for name in archive.namelist() if name != "backup.json"])
    return Workspace.from_path(root)


def run_cli_in_workspace(workspace, *arguments):
    return run_cli(*map(str, arguments), "--workspace", str(workspace.root))


def read_files(root):
    """Return the content of each file below `root`, by its relative path."""
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def list_world_readable_files(root):
    """List the files below `root` that another user can read by their path."""

    def is_world_readable(file):
        parents = [parent for parent in file.parents if parent.is_relative_to(root)]
        return file.stat().st_mode & stat.S_IROTH and all(parent.stat().st_mode & stat.S_IXOTH for parent in parents)

    return sorted(
        file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file() and is_world_readable(file)
    )
