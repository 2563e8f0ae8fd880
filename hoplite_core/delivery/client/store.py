"""The consumer's directory, HOPLITE_HOME, and loading a model from it. This module never uses the network.

key.txt            the consumer's age secret key
invitation.json    the subscription: the bucket's address and the trusted root
state.json         the `ClientState`
metadata/          TUF's trusted metadata, and cached targets
packages/          the installed packages, still encrypted
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from hoplite_core.delivery.client.state import CatalogueCache, ClientState, InstallStatus
from hoplite_core.delivery.client.verification import decrypt_package, has_expected_hash
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.metadata import ReleaseTarget
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.inference.session import DEFAULT_SESSION_CONFIG, SessionConfig
from hoplite_core.errors import HopliteError, UpdateWarning, VerificationError
from hoplite_core.utils.filesystem import exists, is_dir, wrap_os_errors, write_atomically
from hoplite_core.workspace.layout import Workspace

if TYPE_CHECKING:
    from hoplite_core.delivery.inference.model import Model


@dataclass(frozen=True)
class ClientStore:
    """The files of one consumer. Writers hold `lock()`. Readers need no lock, because files are replaced atomically.

    Attributes:
        directory: The absolute path of the store.
        update_command: The command that messages tell the user to run for an update.
    """

    directory: Path
    update_command: str = "hoplite pull"

    @classmethod
    def from_path(cls, directory: Path | None = None) -> ClientStore:
        """Return the store in `directory`, by default HOPLITE_HOME or else the platform's user data directory."""
        path = directory or os.environ.get("HOPLITE_HOME") or platformdirs.user_data_dir("hoplite", appauthor=False)
        return cls(Path(path).expanduser().resolve())

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> ClientStore:
        """Return the provider's own store, which is licensed for every hoplite and updated by publishing."""
        return cls(workspace.consumer_directory, update_command="hoplite run")

    @classmethod
    def resolve(cls, workspace_directory: Path | None) -> ClientStore:
        """Return the store of `workspace_directory`, or else the default store.

        If the default store has no subscription and the default workspace exists, return that workspace's store.
        """
        default_store = cls.from_path()
        workspace = Workspace.from_path(workspace_directory)
        if workspace_directory is not None or (not exists(default_store.invitation_file) and is_dir(workspace.root)):
            return cls.from_workspace(workspace)
        return default_store

    @property
    def key_file(self) -> Path:
        return self.directory / "key.txt"

    @property
    def invitation_file(self) -> Path:
        return self.directory / "invitation.json"

    @property
    def state_file(self) -> Path:
        return self.directory / "state.json"

    @property
    def metadata_directory(self) -> Path:
        """TUF's trusted metadata, against which a rollback is detected."""
        return self.directory / "metadata"

    @property
    def catalogue_cache_file(self) -> Path:
        return self.metadata_directory / "descriptions.json"

    @property
    def packages_directory(self) -> Path:
        return self.directory / "packages"

    def get_package_file(self, target: ReleaseTarget) -> Path:
        return self.packages_directory / f"{target.sha256}.age"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the store if necessary, and exclude other writers for the duration of the block."""
        from filelock import FileLock  # slow to import, and loading a model takes no lock

        with wrap_os_errors(self.directory):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.directory / ".lock"):
                yield

    def ensure_key(self) -> str:
        """Return the public key. Generate a key only if none exists, because licences are bound to the key."""
        with self.lock():
            if not exists(self.key_file):
                write_atomically(self.key_file, f"{encryption.generate_secret_key()}\n".encode(), private=True)
        return self.read_public_key()

    def read_public_key(self) -> str:
        return encryption.derive_public_key(self.read_secret_key())

    def read_secret_key(self) -> str:
        """Return the key in key.txt, which may have comment lines. Raise `HopliteError` if it is absent or invalid."""
        with wrap_os_errors(self.key_file):
            if not exists(self.key_file):
                raise HopliteError(
                    f"{self.directory} has no key. Run `hoplite keygen` and send its output to the provider, "
                    "or set HOPLITE_HOME to the directory that has your key."
                )
            lines = self.key_file.read_text(errors="replace").splitlines()
        secret_key = "".join(line.strip() for line in lines if not line.startswith("#"))
        try:
            encryption.derive_public_key(secret_key)
        except ValueError:
            raise HopliteError(
                f"{self.key_file} does not contain exactly one age key. Restore the file from a backup."
            ) from None
        return secret_key

    def read_state(self) -> ClientState:
        return self._read_document(ClientState, self.state_file)

    def write_state(self, state: ClientState) -> None:
        write_atomically(self.state_file, state.to_bytes(), private=True)

    def read_catalogue_cache(self) -> CatalogueCache:
        return self._read_document(CatalogueCache, self.catalogue_cache_file)

    def read_ciphertext(self, target: ReleaseTarget) -> bytes | None:
        """Return the encrypted package of `target`, or None if the file is missing or changed after verification."""
        package_file = self.get_package_file(target)
        with wrap_os_errors(self.packages_directory):
            if not exists(package_file):
                return None
            ciphertext = package_file.read_bytes()
        return ciphertext if has_expected_hash(ciphertext, target) else None

    def read_package(self, name: str, target: ReleaseTarget) -> Package:
        """Decrypt an installed package in memory. Raise `VerificationError` if it is damaged."""
        ciphertext = self.read_ciphertext(target)
        if ciphertext is None:
            raise VerificationError(
                f"The installed package of {name!r} is damaged. Run `{self.update_command}` to restore it."
            )
        return decrypt_package(ciphertext, name, target)

    def list_warnings(self, state: ClientState, name: str, target: ReleaseTarget) -> list[str]:
        """Return the manifest warnings of the installed `target`, or no warnings if the package is damaged."""
        if target.sha256 in state.warnings:
            return state.warnings[target.sha256]
        with suppress(VerificationError):
            return self.read_package(name, target).manifest.warnings
        return []

    def get_installed_targets(self, state: ClientState, name: str) -> list[ReleaseTarget]:
        """Return the installed releases of `name`, withdrawn ones included. Raise `HopliteError` if there are none."""
        if name not in state.installed:
            installed = f" Installed: {', '.join(map(repr, state.installed))}." if state.installed else ""
            raise HopliteError(
                f"{name!r} is not installed in {self.directory}.{installed} Run `{self.update_command}`."
            )
        return state.installed[name]

    def get_active_target(self, state: ClientState, name: str, *, allow_withdrawn: bool = False) -> ReleaseTarget:
        """Return the most recently installed release of `name` that is not withdrawn.

        Raises:
            HopliteError: None is installed, or all are withdrawn and `allow_withdrawn` is False.
        """
        installed_targets = self.get_installed_targets(state, name)
        if usable_targets := state.list_usable_targets(name):
            return usable_targets[0]
        if not allow_withdrawn:
            raise HopliteError(
                f"The provider withdrew release {installed_targets[0].release} of {name!r}, and no other is installed. "
                f"Run `{self.update_command}`, or accept the risk with --allow-withdrawn "
                "(allow_withdrawn=True in Python)."
            )
        return installed_targets[0]

    def load_model(
        self, name: str, *, allow_withdrawn: bool = False, config: SessionConfig = DEFAULT_SESSION_CONFIG
    ) -> Model:
        """Load the active release of `name`. Issue an `UpdateWarning` unless it is current or pinned."""
        from hoplite_core.delivery.inference.model import Model  # slow to import, and most commands run no model

        state = self.read_state()
        target = self.get_active_target(state, name, allow_withdrawn=allow_withdrawn)
        model = Model(self.read_package(name, target), config)
        if warning := self.get_status_warning(state, name):
            # The stack level is that of the caller of `hoplite.load`.
            warnings.warn(f"Using release {target.release} of {name!r}. {warning}", UpdateWarning, stacklevel=3)
        return model

    def get_status_warning(self, state: ClientState, name: str) -> str | None:
        """Return a warning if the installed release of `name` is withdrawn, outdated, stale or unlicensed."""
        summary = state.summarize_installation(name)
        hint = f"Run `{self.update_command}`."
        warning_by_status = {
            InstallStatus.WITHDRAWN: f"The provider withdrew release {summary.installed}. {hint}",
            InstallStatus.OUTDATED: f"Release {summary.latest} is available. {hint}",
            InstallStatus.STALE: f"It may be stale: the newest licence seen was signed over two days ago. {hint}",
            InstallStatus.UNLICENSED: "Its licence has ended, so it gets no updates. Ask the provider to renew it.",
        }
        return warning_by_status.get(summary.status)

    def _read_document[D: (ClientState, CatalogueCache)](self, document_type: type[D], path: Path) -> D:
        with wrap_os_errors(path):
            if not exists(path):
                return document_type()
            content = path.read_bytes()
        return document_type.parse(content, str(path), f"Delete it and run `{self.update_command}`.")
