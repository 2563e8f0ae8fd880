"""The directory that holds local copies of remote sources."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `HOPLITE_CACHE`, or else the platform's cache directory. The cached files are safe to delete.

    The cache is outside the workspace because `inspect` and `audit` run without a workspace.
    """
    directory = os.environ.get("HOPLITE_CACHE") or platformdirs.user_cache_dir("hoplite", appauthor=False)
    return Path(directory).expanduser().resolve()
