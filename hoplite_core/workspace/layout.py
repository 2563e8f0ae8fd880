"""The paths and locks of a provider's workspace directory. docs/formats.md describes its contents."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import (
    create_private_directory,
    exists,
    iter_matching_paths,
    restrict_to_owner,
)
from hoplite_core.workspace import ownership
from hoplite_core.workspace.ownership import OwnedDirectory

if TYPE_CHECKING:
    from filelock import BaseFileLock

    from hoplite_core.workspace.settings import Settings

DEFAULT_WORKSPACE_DIRECTORY = Path("hoplite-workspace")
_SECRET_FILE_PATTERNS = (
    "ledger.sqlite",
    "up-password",
    "consumer/key.txt",
    *(f"keys/{role}*.pem" for role in ("root", "targets", "snapshot", "timestamp")),
)


class WorkspaceBusyError(HopliteError):
    """Another process holds the requested workspace lock."""


@dataclass(frozen=True)
class Workspace:
    """A provider's directory. In every method, `name` is the name of a hoplite and `cycle` the ID of a cycle."""

    root: Path

    @classmethod
    def from_path(cls, directory: Path | None) -> Workspace:
        """Return the workspace in `directory`, or the default workspace."""
        return cls((directory or DEFAULT_WORKSPACE_DIRECTORY).expanduser().resolve())

    @classmethod
    def from_environment(cls) -> Workspace:
        """Return the workspace in HOPLITE_WORKSPACE, which `hoplite up` sets for its child processes."""
        return cls(Path(os.environ["HOPLITE_WORKSPACE"]))

    @property
    def settings_file(self) -> Path:
        return self.root / "hoplite.toml"

    @property
    def ledger_file(self) -> Path:
        return self.root / "ledger.sqlite"

    @property
    def keys_directory(self) -> Path:
        return self.root / "keys"

    @property
    def registry_directory(self) -> Path:
        return self.root / "registry"

    @property
    def provider_id_file(self) -> Path:
        return self.root / "provider-id"

    @property
    def index_page_file(self) -> Path:
        return self.root / "reports" / "index.html"

    @property
    def scratch_directory(self) -> Path:
        """Locks, caches and the state of embedded services. It is safe to delete."""
        return self.root / ".scratch"

    @property
    def consumer_directory(self) -> Path:
        """The client store of the provider's own consumer identity, which is licensed for all hoplites."""
        return self.root / "consumer"

    def get_data_directory(self, name: str) -> Path:
        return self.root / "data" / name

    def get_pretrained_directory(self, name: str) -> Path:
        return self.root / "given" / name

    def get_run_directory(self, name: str, cycle: str) -> Path:
        return self.root / "runs" / name / cycle

    def get_poison_file(self, name: str) -> Path:
        """Return the path of the known-poison file of `name`, stored with the runs so that backups include the file."""
        return self.root / "runs" / name / "poison.json"

    def list_run_directories(self, name: str) -> list[Path]:
        """List the run directories of the hoplite `name`, oldest first."""
        return ownership.list_run_directories(self.root / "runs" / name)

    def get_history_file(self, name: str) -> Path:
        return self.root / "runs" / name / "history.json"

    def get_pending_release_file(self, name: str) -> Path:
        """Return the path of the file that identifies the run of `name` awaiting approval."""
        return self.root / "runs" / name / "candidate.json"

    def get_examples_directory(self, name: str) -> Path:
        return self.root / "examples" / name

    def get_stages_directory(self, name: str) -> Path:
        """Return the directory of a hoplite's `ResumeStore`, which exists until its run ends."""
        return self.scratch_directory / "stages" / name

    def get_evaluations_directory(self, name: str) -> Path:
        """Return the directory of a hoplite's `EvaluationCache`."""
        return self.scratch_directory / "evaluations" / name

    def get_samples_directory(self, name: str) -> Path:
        return self.root / "samples" / name

    def get_log_file(self, cycle: str) -> Path:
        return self.root / "logs" / f"{cycle}.log"

    def list_hoplite_directories(self, name: str) -> list[OwnedDirectory]:
        """List the directories of the hoplite `name`, in a safe deletion order."""
        runs_directory = ownership.describe_runs_directory(self.get_history_file(name).parent)
        return [
            ownership.describe_samples_directory(self.get_samples_directory(name), runs_directory),
            ownership.describe_examples_directory(self.get_examples_directory(name)),
            ownership.describe_pretrained_directory(self.get_pretrained_directory(name)),
            ownership.describe_data_directory(self.get_data_directory(name)),
            runs_directory,
        ]

    def list_shared_directories(self) -> list[OwnedDirectory]:
        """List the directories that all hoplites use, except the directories created with private permissions."""
        return [
            self.get_reports_directory(),
            ownership.describe_logs_directory(self.get_log_file("").parent),
            ownership.describe_registry_directory(self.registry_directory),
            ownership.describe_scratch_directory(self.scratch_directory),
        ]

    def get_reports_directory(self) -> OwnedDirectory:
        return ownership.describe_reports_directory(self.index_page_file.parent)

    def restrict_access(self) -> None:
        """Deny other users access to Hoplite's files. The root and the bucket stay readable by consumers."""
        for pattern in _SECRET_FILE_PATTERNS:  # created private, but a copy of the workspace can lose the modes
            with suppress(OSError):
                for file in iter_matching_paths(self.root, pattern):
                    restrict_to_owner(file)
        names = set(self._list_configured_names())
        with suppress(OSError):
            names.update(file.parent.name for file in iter_matching_paths(self.root / "runs", "*/history.json"))
        for directory in self.list_shared_directories():
            directory.restrict_access()
        for name in names:
            with suppress(OSError):
                for directory in self.list_hoplite_directories(name):
                    directory.restrict_access()

    def restrict_cycle_directories(self, names: Iterable[str]) -> None:
        """Deny other users access to the directories that receive images and weights, even if they hold user files.

        Call only after checking that no source is inside them.
        """
        paths = [self.scratch_directory, *(path for name in names for path in self._list_cycle_directories(name))]
        for path in paths:
            with suppress(OSError):  # absent, another user's, or on a file system without modes
                restrict_to_owner(path)

    def has_registry(self) -> bool:
        return exists(self.registry_directory / "mlflow.db") or bool(self.read_settings().mlflow.url)

    def read_settings(self) -> Settings:
        from hoplite_core.workspace.settings import read_settings

        return read_settings(self.settings_file)

    def create_lock(self, lock_name: str) -> BaseFileLock:
        from filelock import FileLock

        create_private_directory(self.scratch_directory)
        return FileLock(self.scratch_directory / f"{lock_name}.lock")

    @contextmanager
    def lock_cycle(self, timeout_s: float = 0) -> Iterator[None]:
        """Hold the lock that prevents concurrent cycles, and create the directories that a cycle needs."""
        with self.acquire_lock("cycle", f"Another cycle is running in {self.root}. Wait for it to end.", timeout_s):
            self._create_directories()
            try:
                yield
            finally:
                self.restrict_access()  # of new files in a directory that also holds the user's

    @contextmanager
    def acquire_lock(self, lock_name: str, busy_message: str, timeout_s: float = 0) -> Iterator[None]:
        """Hold an inter-process lock, or raise `WorkspaceBusyError(busy_message)` after `timeout_s`."""
        from filelock import Timeout

        try:
            lock = self.create_lock(lock_name).acquire(timeout=timeout_s)
        except Timeout:
            raise WorkspaceBusyError(busy_message) from None
        with lock:
            self.restrict_access()
            yield

    def _create_directories(self) -> None:
        """Create the directories that a cycle writes to, with mode 0700."""
        paths = [self.index_page_file.parent, self.get_log_file("").parent]
        for name in self._list_configured_names():
            paths += self._list_cycle_directories(name)
        for path in paths:
            with suppress(OSError):  # only the stage that writes there fails
                create_private_directory(path)

    def _list_cycle_directories(self, name: str) -> list[Path]:
        return [
            self.get_data_directory(name),
            self.get_examples_directory(name),
            self.get_samples_directory(name),
            self.get_history_file(name).parent,
        ]

    def _list_configured_names(self) -> list[str]:
        try:
            return list(self.read_settings().hoplites)
        except HopliteError, OSError:  # the caller that needs the settings reports the error
            return []
