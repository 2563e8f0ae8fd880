"""Checks that the user's files are outside the directories and S3 prefixes that Hoplite writes to and deletes from."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoplite_core.datasets.catalogue import CatalogueEntry
from hoplite_core.datasets.download_cache import get_cache_directory
from hoplite_core.datasets.s3_source import S3Source
from hoplite_core.datasets.source_files import is_ignored_name
from hoplite_core.datasets.sources import resolve_sources
from hoplite_core.errors import HopliteError
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings

_S3_SCHEME = "s3://"

type _Components = tuple[str, ...]
type _SourcesByName = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class _Location:
    address: Path | str  # a str is an S3 URL
    description: str
    setting: str | None = None  # the key of hoplite.toml that moves it


def check_ownership(
    workspace: Workspace, new_hoplites: _SourcesByName | None = None, *, settings: Settings | None = None
) -> None:
    """Raise `HopliteError` if a cycle or a removal could overwrite or delete the user's files.

    `new_hoplites` maps the names that are not yet in hoplite.toml to their sources. `settings` is read from the
    workspace unless it is passed. No server is contacted.
    """
    settings = settings or workspace.read_settings()
    sources = _get_sources(settings) | dict(new_hoplites or {})
    check_source_overlap(workspace, sources, settings=settings)
    for name in sources:
        check_name_conflicts(workspace, name)
    for directory in workspace.list_shared_directories():
        if conflicts := directory.list_conflicts():
            raise HopliteError(
                f"{conflicts[0]} was not created by Hoplite, which would overwrite it. Move it, or pass a dedicated "
                "directory as --workspace."
            )


def check_name_conflicts(workspace: Workspace, name: str, *, is_new: bool = False) -> None:
    """Raise `HopliteError` if the user's files have names that hoplite `name` writes to.

    With `is_new`, any user file in the hoplite's directories is an error, so that they can be made owner-only.
    """
    for directory in workspace.list_hoplite_directories(name):
        conflicts = directory.list_conflicts()
        if is_new:
            conflicts += [entry for entry in directory.list_foreign_paths() if not is_ignored_name(entry.name)]
        # The user may write decisions.csv before the first run, and it is never overwritten.
        if conflicts := [entry for entry in conflicts if entry.name != "decisions.csv"]:
            raise HopliteError(
                f"{conflicts[0]} was not created by Hoplite, and hoplite {name!r} stores its files in "
                f"{directory.path}. Move it, rename the hoplite, or pass a dedicated directory as --workspace."
            )


def check_source_overlap(
    workspace: Workspace,
    sources: _SourcesByName | None = None,
    remote_url: str | None = None,
    *,
    settings: Settings | None = None,
) -> None:
    """Raise `HopliteError` if a source is inside a location that Hoplite owns for any hoplite, or contains one.

    `sources` maps every hoplite's name to its sources, and `remote_url` replaces `data_remote.url`. Both default to
    the values in `settings`, which is read from the workspace unless it is passed.
    """
    settings = settings or workspace.read_settings()
    sources = _get_sources(settings) if sources is None else sources
    source_by_components = _index_by_components(_list_source_locations(workspace, sources))
    owned_by_components = _index_by_components(_list_owned_locations(workspace, settings, sources, remote_url))
    for components, source in source_by_components.items():
        for prefix in _list_prefixes(components):
            if prefix in owned_by_components:
                raise _build_overlap_error(workspace, source, "is inside", owned_by_components[prefix])
    workspace_components = _split_address(workspace.root)
    for components, owned in owned_by_components.items():
        for prefix in _list_prefixes(components):
            if prefix in source_by_components and _is_read_as_data(components, prefix, workspace_components):
                raise _build_overlap_error(workspace, source_by_components[prefix], "contains", owned)


def check_output_directory(workspace: Workspace, directory: Path) -> None:
    """Raise `HopliteError` if files written to `directory` would be read as data, or deleted by Hoplite."""
    settings = workspace.read_settings()
    sources = _get_sources(settings)
    components = _split_address(directory)
    workspace_components = _split_address(workspace.root)
    locations = list(_list_owned_locations(workspace, settings, sources))
    locations += [
        source
        for source in _list_source_locations(workspace, sources)
        if _is_read_as_data(components, _split_address(source.address), workspace_components)
    ]
    prefixes = _list_prefixes(components)
    for location in locations:
        if _split_address(location.address) in prefixes:
            raise HopliteError(
                f"{directory} is inside {location.address}, {location.description}. Pass a directory outside it."
            )


def _get_sources(settings: Settings) -> dict[str, Sequence[str]]:
    return {name: hoplite.sources for name, hoplite in settings.hoplites.items()}


def _split_address(address: Path | str) -> _Components:
    """Split `address` into components: a path with symlinks resolved, or an S3 URL regardless of the endpoint."""
    if isinstance(address, Path):
        return tuple(part.casefold() for part in address.resolve().parts)  # some file systems ignore case
    return (_S3_SCHEME, *filter(None, address[len(_S3_SCHEME) :].split("/")))


def _index_by_components(locations: Iterable[_Location]) -> dict[_Components, _Location]:
    return {_split_address(location.address): location for location in locations}


def _list_prefixes(components: _Components) -> list[_Components]:
    return [components[:length] for length in range(1, len(components) + 1)]


def _is_read_as_data(path: _Components, source: _Components, workspace_root: _Components) -> bool:
    """Return whether reading `source` reaches `path`. Hidden directories and nested workspaces are skipped."""
    is_in_nested_workspace = len(workspace_root) > len(source) and workspace_root in _list_prefixes(path)
    return not is_in_nested_workspace and not any(map(is_ignored_name, path[len(source) :]))


def _list_source_locations(workspace: Workspace, sources: _SourcesByName) -> Iterator[_Location]:
    for name, hoplite_sources in sources.items():
        for source in hoplite_sources:
            for address in _resolve_addresses(source, workspace.root):
                yield _Location(address, f"a source of {name!r}", f"hoplites.{name}.sources")


def _resolve_addresses(source_text: str, base_directory: Path) -> Sequence[Path | str]:
    try:
        (source,) = resolve_sources([source_text], base_directory)
    except HopliteError, OSError:  # missing, ambiguous or unreadable, which the source's own check reports
        path = base_directory / os.path.expanduser(source_text)  # noqa: PTH111  (Path.expanduser raises for ~draft)
        return [path] if os.path.lexists(path) else []
    if isinstance(source, S3Source):
        return [source.url]
    if isinstance(source, CatalogueEntry):
        return [source.location / file.name for file in source.files] if isinstance(source.location, Path) else []
    return [source]


def _list_owned_locations(
    workspace: Workspace, settings: Settings, names: Iterable[str], remote_url: str | None = None
) -> Iterator[_Location]:
    if remote_url is None and settings.data_remote:
        remote_url = settings.data_remote.url
    for name in names:
        for directory in workspace.list_hoplite_directories(name):
            yield _Location(directory.path, f"where Hoplite stores the files of {name!r}")
        if remote_url:
            address = _parse_address(f"{remote_url}/{name}", workspace)
            yield _Location(address, f"the data remote of {name!r}", "data_remote.url")
    server_logs = workspace.get_log_file("servers/-").parent
    for path in (
        workspace.keys_directory,
        workspace.registry_directory,
        workspace.consumer_directory,
        workspace.scratch_directory,
        server_logs,
    ):
        yield _Location(path, "where Hoplite stores its own files")
    yield _Location(workspace.index_page_file, "Hoplite's index page")
    yield _Location(_parse_address(settings.bucket.url, workspace), "the bucket that consumers read", "bucket.url")
    yield _Location(get_cache_directory() / "s3", "Hoplite's download cache")


def _parse_address(url: str, workspace: Workspace) -> Path | str:
    return url if url.lower().startswith(_S3_SCHEME) else workspace.root / Path(url).expanduser()


def _build_overlap_error(workspace: Workspace, source: _Location, relation: str, owned: _Location) -> HopliteError:
    alternative = f"change {owned.setting}" if owned.setting else "pass a dedicated directory as --workspace"
    return HopliteError(
        f"{source.address}, {source.description}, {relation} {owned.address}, {owned.description}. Nothing was "
        f"changed. Move your images (and none of Hoplite's files) to another location and set that as the source "
        f"({source.setting} in {workspace.settings_file}), or {alternative}."
    )
