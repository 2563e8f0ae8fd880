"""Identification of the files that Hoplite created. Any workspace directory may also contain the user's files."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from hoplite_core.utils.filesystem import (
    GROUP_AND_OTHER_MODE,
    TEMPORARY_FILE_PATTERN,
    exists,
    is_dir,
    is_file,
    iter_matching_paths,
    restrict_to_owner,
)
from hoplite_core.workspace.run_directory import REPORT_FILE, STORE_INDEX_FILE

_CYCLE_ID_PATTERN = r"\d{8}T\d{6}Z"
DOWNLOAD_NAME_PATTERN = "[0-9a-f]" * 32
_MAX_MARKER_BYTES = 2**16


@dataclass(frozen=True)
class OwnedDirectory:
    """A directory that Hoplite writes to, and the names that it uses there."""

    path: Path
    patterns: Sequence[str] = ()
    """Glob patterns of the entries that are Hoplite's if `has_marker` is true. Otherwise they are conflicts."""
    has_marker: Callable[[Path], bool] = lambda _: True
    list_recognized: Callable[[Path], list[Path]] = lambda _: []
    """Lists the entries that are Hoplite's by their own content or name."""

    def list_owned_paths(self) -> list[Path]:
        reserved = self._list_reserved_paths()
        if reserved and not self.has_marker(self.path):
            reserved = []
        return [*self.list_recognized(self.path), *reserved, *iter_matching_paths(self.path, TEMPORARY_FILE_PATTERN)]

    def list_foreign_paths(self) -> list[Path]:
        return sorted(set(iter_matching_paths(self.path, "*")) - set(self.list_owned_paths()))

    def list_conflicts(self) -> list[Path]:
        """List the user's entries that Hoplite would overwrite."""
        reserved = self._list_reserved_paths()
        return reserved if reserved and not self.has_marker(self.path) else []

    def delete_owned_paths(self) -> list[Path]:
        """Delete Hoplite's entries, then the directory if it is empty. Return the paths that were kept."""
        kept = self.list_foreign_paths()
        owned = self.list_owned_paths()
        # The marker files are deleted last, so that an interrupted deletion can be repeated.
        order = {name: index for index, name in enumerate(self.patterns)}
        for entry in sorted(owned, key=lambda entry: order.get(entry.name, -1)):
            if entry.is_symlink() and is_dir(entry):
                kept.append(entry.resolve())
            delete_path(entry)
        if is_dir(self.path) and not any(self.path.iterdir()):
            delete_path(self.path)
        return kept

    def restrict_access(self, denied_mode: int = GROUP_AND_OTHER_MODE) -> None:
        """Remove `denied_mode` from the directory or, if it also contains user files, from Hoplite's entries only."""
        with suppress(OSError):  # another user's directory, or a file system without modes
            if is_dir(self.path) and self.path.stat().st_mode & denied_mode:
                owned = self.list_owned_paths()
                if owned and not self.list_foreign_paths():
                    restrict_to_owner(self.path, denied_mode)
                else:
                    for entry in owned:
                        if not entry.is_symlink():
                            restrict_to_owner(entry, denied_mode)

    def _list_reserved_paths(self) -> list[Path]:
        entries = sorted(set(iter_matching_paths(self.path, "*")) - set(self.list_recognized(self.path)))
        return [entry for entry in entries if any(fnmatchcase(entry.name, pattern) for pattern in self.patterns)]


def delete_path(path: Path) -> None:
    """Delete the file, directory tree or symbolic link at `path`, but never the target of a link."""
    if is_dir(path) and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def list_run_directories(directory: Path) -> list[Path]:
    """List the runs in `runs/NAME`, oldest first."""
    return [entry for entry in iter_matching_paths(directory, "*") if is_dir(entry) and _is_run_directory(entry)]


def list_cycle_logs(directory: Path) -> list[Path]:
    """List the cycles' logs in `logs`, oldest first."""
    return [log for log in iter_matching_paths(directory, "*.log") if re.fullmatch(_CYCLE_ID_PATTERN, log.stem)]


def list_sample_files(directory: Path) -> list[Path]:
    """List the pair CLASS.png and CLASS_attacked.png in `directory`, or no files unless there is exactly one pair.

    Hoplite keeps one pair, so several pairs must include user files.
    """
    attacked_files = iter_matching_paths(directory, "*_attacked.png")
    pairs = [[file.with_name(file.name.removesuffix("_attacked.png") + ".png"), file] for file in attacked_files]
    pairs = [pair for pair in pairs if is_file(pair[0])]
    return pairs[0] if len(pairs) == 1 else []


def describe_data_directory(path: Path) -> OwnedDirectory:
    def has_marker(directory: Path) -> bool:
        if exists(config := directory / ".dvc/config"):
            return _contains_bytes(config, b".dvc/tmp/site")
        return exists(directory / "default-size.json")  # a restored backup has no DVC repository

    def list_initial_entries(directory: Path) -> list[Path]:
        """List the entries that a first run writes before `.dvc/config`, and leaves behind if it is killed."""
        content_patterns = {"downloads": DOWNLOAD_NAME_PATTERN, ".dvc": TEMPORARY_FILE_PATTERN}
        return [
            directory / name
            for name, pattern in content_patterns.items()
            if _contains_only_files(directory / name, pattern)
        ]

    patterns = (
        *("dataset", "ingested", "card", "dvc.yaml", "dvc.lock", "request.json", "version.json"),
        *("cleaning.json", "splits.csv", "decisions.csv", "start.safetensors", "champion-splits.csv"),
        *(".dvc", "default-size.json", "backbone.json"),
    )
    return OwnedDirectory(path, patterns, has_marker, list_initial_entries)


def describe_runs_directory(path: Path) -> OwnedDirectory:
    def has_marker(directory: Path) -> bool:
        return (
            _contains_bytes(directory / "history.json", b'"nights"')
            or _contains_bytes(directory / "candidate.json", b'"manifest"')
            or exists(directory / "poison.json")
            or any(any(run.iterdir()) for run in list_run_directories(directory))
        )

    return OwnedDirectory(path, ("candidate.json", "history.json", "poison.json"), has_marker, list_run_directories)


def describe_pretrained_directory(path: Path) -> OwnedDirectory:
    return OwnedDirectory(path, ("network.safetensors", "given.json"), lambda _: exists(path / "given.json"))


def describe_examples_directory(path: Path) -> OwnedDirectory:
    def list_batches(directory: Path) -> list[Path]:
        return [*iter_matching_paths(directory, "[0-9a-f]" * 12 + ".npz"), *iter_matching_paths(directory, ".lock")]

    def has_marker(directory: Path) -> bool:
        return _contains_bytes(directory / "index.json", b'"batches"') or bool(list_batches(directory))

    return OwnedDirectory(path, ("index.json",), has_marker, list_batches)


def describe_samples_directory(path: Path, runs_directory: OwnedDirectory) -> OwnedDirectory:
    """Describe `samples/NAME`. Only a run writes samples, so before the first run they are all the user's."""
    patterns = [re.sub(r"([*?[])", r"[\1]", file.name) for file in list_sample_files(path)]
    return OwnedDirectory(path, patterns, lambda _: runs_directory.has_marker(runs_directory.path))


def describe_reports_directory(path: Path) -> OwnedDirectory:
    def has_marker(directory: Path) -> bool:
        return _contains_bytes(directory / "index.json", b'"hoplites"') or _contains_bytes(
            directory / "index.html", "· Hoplite<".encode()
        )

    return OwnedDirectory(path, ("index.html", "index.json"), has_marker)


def describe_logs_directory(path: Path) -> OwnedDirectory:
    def list_logs(directory: Path) -> list[Path]:
        has_servers = any(iter_matching_paths(directory, "servers/ray*.log")) or any(
            iter_matching_paths(directory, "servers/prefect*.log")
        )
        data_logs = [log for log in iter_matching_paths(directory, "data.*") if log.suffix in (".log", ".old")]
        cycle_logs = list_cycle_logs(directory)
        if not (has_servers or cycle_logs):
            return []
        return [*cycle_logs, *data_logs, *(iter_matching_paths(directory, "servers") if has_servers else ())]

    return OwnedDirectory(path, list_recognized=list_logs)


def describe_registry_directory(path: Path) -> OwnedDirectory:
    def list_stores(directory: Path) -> list[Path]:
        databases = list(iter_matching_paths(directory, "mlflow.db*"))
        return [*databases, *iter_matching_paths(directory, "artifacts")] if databases else []

    return OwnedDirectory(path, list_recognized=list_stores)


def describe_scratch_directory(path: Path) -> OwnedDirectory:
    patterns = "*.lock", "stages", "unfinished", "races", "prefect", "prefect.json", "ray", "ray.json", "problems.txt"
    return OwnedDirectory(
        path, (*patterns, "evaluations", "cycle.json", "schedule.json", "publish-refusal.txt", "dvc-????????")
    )


def _is_run_directory(directory: Path) -> bool:
    """Return whether `directory` is named by a cycle ID, or else contains the files of a run."""
    if re.fullmatch(_CYCLE_ID_PATTERN, directory.name):
        return True
    try:
        if exists(report := directory / REPORT_FILE):
            return _contains_bytes(report, b'"cycle": "' + os.fsencode(directory.name) + b'"')
        return _contains_bytes(directory / STORE_INDEX_FILE, b'"batches"') or not any(directory.iterdir())
    except PermissionError:
        return False


def _contains_only_files(directory: Path, pattern: str) -> bool:
    entries = iter_matching_paths(directory, "*")
    return is_dir(directory) and all(fnmatchcase(entry.name, pattern) and is_file(entry) for entry in entries)


def _contains_bytes(file: Path, expected: bytes) -> bool:
    if not is_file(file):
        return False
    with file.open("rb") as stream:
        return expected in stream.read(_MAX_MARKER_BYTES)
