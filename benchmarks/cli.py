"""Running the `hoplite` command with `--json` from a benchmark."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def build_command(*arguments: object, workspace: Path | None = None) -> list[str]:
    workspace_options = ["--workspace", str(workspace)] if workspace else []
    return [sys.executable, "-m", "hoplite", *map(str, arguments), *workspace_options, "--json"]


def run_hoplite(*arguments: object, workspace: Path | None = None) -> dict[str, Any]:
    """Run `hoplite` with `arguments` and return the parsed JSON.

    Raise `CalledProcessError` on a nonzero exit status.
    """
    output: dict[str, Any] = json.loads(subprocess.check_output(build_command(*arguments, workspace=workspace)))
    return output
