"""Transfers of data versions with `dvc push` and `dvc pull`.

Both run in a temporary repository, so any version can be transferred and the hoplite's own repository is not changed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import create_private_directory, is_file
from hoplite_core.workspace.data_directory import DATASET_DIRECTORY
from hoplite_core.workspace.layout import Workspace
from hoplite_tasks.dvc_backend.remote import DataRemote, DvcRemoteConfig
from hoplite_tasks.dvc_backend.repository import (
    CACHE_DIRECTORY,
    DataVersion,
    StageOutput,
    check_workspace_path,
    initialize_repository,
    run_dvc,
)

_CACHE_REMOTE = "cache"
_DATA_REMOTE = "data"


@dataclass(frozen=True)
class DataTransfer:
    """Transfers between one hoplite's DVC cache and the data remote."""

    workspace: Workspace
    name: str
    remote: DataRemote | None
    log_path: Path

    @property
    def cache_directory(self) -> Path:
        return self.workspace.get_data_directory(self.name) / CACHE_DIRECTORY

    def is_cached(self, version: DataVersion) -> bool:
        """Return whether the local cache has every output of `version`."""
        return all(map(self._is_output_cached, version.list_outputs()))

    def is_on_remote(self, version: DataVersion) -> bool:
        """Return whether the remote has every output of `version`."""
        return all(map(self._is_output_on_remote, version.list_outputs()))

    def upload(self, versions: Sequence[DataVersion]) -> list[DataVersion]:
        """Push and return the `versions` that the remote lacks. Outputs missing from the cache are silently skipped."""
        missing_versions = [version for version in versions if not self.is_on_remote(version)]
        outputs_by_md5 = {
            output.md5: output
            for version in missing_versions
            for output in version.list_outputs()
            if self._is_output_cached(output)
        }
        if outputs_by_md5 and self.remote:
            self.remote.bucket.check_writable()  # its error messages are clearer than DVC's
            remotes = {_DATA_REMOTE: self.remote.get_dvc_config(self.name)}
            self.remote.create_directory(self.name)
            with self._create_repository(outputs_by_md5, remotes) as directory:
                (directory / CACHE_DIRECTORY).symlink_to(self.cache_directory)
                if not run_dvc(["push", "--remote", _DATA_REMOTE], self.workspace, directory, self.log_path):
                    raise HopliteError(
                        f"DVC could not push the data of {self.name} to {self.remote}. See {self.log_path}."
                    )
        return missing_versions

    @contextmanager
    def check_out(self, version: DataVersion) -> Iterator[Path]:
        """Yield a temporary DVC repository whose working tree and cache contain the outputs of `version`.

        DVC trusts a cache but verifies what it copies from a remote, so the hoplite's cache is the first remote.

        Raises:
            HopliteError: Neither the cache nor the remote has an intact copy.
        """
        outputs_by_path = {output.path: output for output in version.list_outputs()}
        remotes = {}
        if self.is_cached(version):
            remotes[_CACHE_REMOTE] = DvcRemoteConfig(self.cache_directory, {})
        if self.remote:
            remotes[_DATA_REMOTE] = self.remote.get_dvc_config(self.name)
        with self._create_repository(outputs_by_path, remotes) as directory:
            for remote_name in remotes:
                if remote_name == _DATA_REMOTE and not self.is_on_remote(version):
                    break
                if run_dvc(["pull", "--force", "--remote", remote_name], self.workspace, directory, self.log_path):
                    self._verify_checkout(version, directory)
                    yield directory
                    return
            raise self._build_unavailable_error(version)

    def _verify_checkout(self, expected: DataVersion, directory: Path) -> None:
        actual_version = Dataset.open(directory / DATASET_DIRECTORY).version
        if actual_version != expected.version:
            raise HopliteError(
                f"The recorded dvc.lock of version {expected.version} of {self.name}'s data refers to version "
                f"{actual_version}. Restore that file from a backup."
            )

    def _build_unavailable_error(self, version: DataVersion) -> HopliteError:
        subject = f"Version {version.version} of {self.name}'s data"
        if self.remote is None:
            return HopliteError(f"{subject} is incomplete in this workspace, and no remote is set. Pass --remote.")
        if self.is_on_remote(version):
            return HopliteError(f"{subject} is damaged in {self.remote}, or unreadable by DVC. See {self.log_path}.")
        return HopliteError(
            f"{subject} is neither in this workspace nor in {self.remote}. Run `hoplite data push` where it was built."
        )

    def _is_output_cached(self, output: StageOutput) -> bool:
        return is_file(self.cache_directory / output.object_path)

    def _is_output_on_remote(self, output: StageOutput) -> bool:
        return self.remote is not None and self.remote.bucket.get_etag(f"{self.name}/{output.object_path}") is not None

    @contextmanager
    def _create_repository(
        self, outputs: Mapping[str, StageOutput], remotes: Mapping[str, DvcRemoteConfig]
    ) -> Iterator[Path]:
        """Yield a temporary DVC repository configured with `remotes` that tracks `outputs`, keyed by path."""
        check_workspace_path(self.workspace)
        create_private_directory(self.workspace.scratch_directory)
        with TemporaryDirectory(prefix="dvc-", dir=self.workspace.scratch_directory) as temporary_directory:
            directory = Path(temporary_directory)
            config = {}
            for remote_name, remote in remotes.items():
                url = remote.location
                if isinstance(url, Path):  # use a link, since DVC's configuration cannot quote every path
                    (directory / f".{remote_name}").symlink_to(url)
                    url = f"../.{remote_name}"
                config[f"'remote \"{remote_name}\"'"] = {"url": url, "verify": True, **remote.options}
            initialize_repository(directory, config)
            entries = [{"path": path, "hash": "md5", "md5": output.md5} for path, output in outputs.items()]
            (directory / "outputs.dvc").write_text(yaml.safe_dump({"outs": entries}))
            yield directory
