"""The record of which download caches hold a hoplite's images, so that removing the hoplite can delete them all."""

from collections.abc import Sequence
from pathlib import Path

from hoplite_core.datasets.download_cache import get_cache_directory
from hoplite_core.datasets.s3_source import S3Source
from hoplite_core.datasets.sources import resolve_sources
from hoplite_core.utils.filesystem import iter_matching_paths
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.ownership import DOWNLOAD_NAME_PATTERN


def record_downloads(workspace: Workspace, name: str, sources: Sequence[str], base_directory: Path) -> None:
    """Create an empty marker file for each S3 source in `sources`, named after the source's cache directory."""
    marker_directory = _get_marker_directory(workspace, name)
    for source in resolve_sources(sources, base_directory):
        if isinstance(source, S3Source):
            marker_directory.mkdir(parents=True, exist_ok=True)
            (marker_directory / source.cache_directory.name).touch()


def list_downloads(workspace: Workspace, name: str) -> list[Path]:
    """Return the cache directories of all S3 sources that hoplite `name` has used."""
    markers = iter_matching_paths(_get_marker_directory(workspace, name), DOWNLOAD_NAME_PATTERN)
    return [get_cache_directory() / "s3" / marker.name for marker in markers]


def _get_marker_directory(workspace: Workspace, name: str) -> Path:
    return workspace.get_data_directory(name) / "downloads"
