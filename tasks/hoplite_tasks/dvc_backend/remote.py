"""The data remote: a directory or S3 prefix that contains one DVC remote for each hoplite.

Without git, DVC does not record which version is the latest, so Hoplite stores that in NAME/latest.json.
"""

import hashlib
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import ConfigDict, Field

from hoplite_core.errors import BucketError, HopliteError
from hoplite_core.storage import open_writable_bucket
from hoplite_core.storage.base import BucketAddress, WritableBucket
from hoplite_core.storage.s3 import S3Bucket
from hoplite_core.utils.filesystem import (
    GROUP_AND_OTHER_MODE,
    create_private_directory,
    exists,
    is_file,
    iter_matching_paths,
    wrap_os_errors,
)
from hoplite_core.utils.schema import VersionedDocument
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.ownership import OwnedDirectory
from hoplite_tasks.dvc_backend.repository import DataVersion

# The digest of the remote's latest.json when this workspace last pushed or pulled it.
SYNCED_DIGEST_FILE = Path(".dvc/seen")
_MAX_LATEST_BYTES = 256 * 2**20
# DVC's configuration treats characters such as # , and % specially, and so does its S3 client with ?.
_SAFE_CONFIG_VALUE = re.compile(r"[\w.:/@+=~\[\]-]*", re.ASCII)


class DvcRemoteConfig(NamedTuple):
    """A `remote` section of DVC's configuration."""

    location: Path | str
    options: dict[str, str]


@dataclass(frozen=True)
class DataRemote:
    """An opened data remote."""

    bucket: WritableBucket
    # Without the defaults that boto3 fills in: DVC finds those itself, and follows a bucket to its region.
    configured_address: BucketAddress

    def __str__(self) -> str:
        return str(self.bucket)

    def list_paths(self, directory: str) -> list[str]:
        """List the paths of the objects below `directory`, relative to `directory`."""
        if self.configured_address.scheme:
            return S3Bucket(self.configured_address).list_paths(directory)
        root = Path(self.bucket.address.url, directory)
        with wrap_os_errors(root, BucketError):
            return [path.relative_to(root).as_posix() for path in iter_matching_paths(root, "**") if is_file(path)]

    def create_directory(self, name: str) -> None:
        """In a directory remote, create subdirectory `name` for the owner, and the group if it can write the remote."""
        if self.configured_address.scheme:
            return
        root = Path(self.bucket.address.url)
        with wrap_os_errors(root, BucketError):
            create_private_directory(root)
            if root.stat().st_mode & stat.S_IWGRP:
                (root / name).mkdir(mode=0o770, exist_ok=True)
                denied_mode = stat.S_IRWXO
            else:
                create_private_directory(root / name)
                denied_mode = GROUP_AND_OTHER_MODE
            OwnedDirectory(root / name, ("files", "latest.json", "workspaces")).restrict_access(denied_mode)

    def delete_empty_directories(self, deleted_paths: Iterable[str]) -> None:
        """In a directory remote, delete the parents of `deleted_paths` that are now empty."""
        if self.configured_address.scheme is None:
            parents = {parent for path in deleted_paths for parent in Path(path).parents[:-1]}
            for parent in sorted(parents, reverse=True):
                with suppress(OSError):
                    Path(self.bucket.address.url, parent).rmdir()

    def get_dvc_config(self, name: str) -> DvcRemoteConfig:
        """Return the DVC remote of the hoplite `name`."""
        if self.configured_address.scheme is None:
            return DvcRemoteConfig(Path(self.bucket.address.url, name), {})
        options = {"endpointurl": self.configured_address.endpoint_url, "region": self.configured_address.region}
        url = "s3://" + "/".join([*_split_s3_url(self.configured_address), name])
        return DvcRemoteConfig(url, {key: value for key, value in options.items() if value})


def open_remote(workspace: Workspace, url: str | None = None) -> DataRemote | None:
    """Return the remote at `url`, or else at `data_remote.url`, or None if both are unset. No server is contacted.

    Raises:
        HopliteError: DVC cannot use the address, or consumers could read it.
    """
    if url is not None:
        address = BucketAddress(url=url)
    elif remote_settings := workspace.read_settings().data_remote:
        address = BucketAddress(**remote_settings.model_dump())
    else:
        return None
    if address.scheme not in (None, "s3"):
        raise HopliteError(f"{address.url!r} cannot be the data remote. Use a directory or s3://BUCKET/PREFIX.")
    if address.scheme:
        for value in (address.url, address.endpoint_url, address.region):
            if value and not _SAFE_CONFIG_VALUE.fullmatch(value):
                raise HopliteError(
                    f"DVC cannot use {value!r} for the data remote. Use only letters, digits and . / - _."
                )
    check_remote_hidden_from_consumers(workspace, address)
    return DataRemote(open_writable_bucket(address, workspace.root), address)


def check_remote_hidden_from_consumers(workspace: Workspace, destination: BucketAddress) -> None:
    """Raise `HopliteError` if `destination` overlaps `bucket.url`, where consumers could read the images.

    Another prefix is not enough, since access is usually granted to a whole bucket. Nor is another endpoint, since
    one store can have many.
    """
    package_bucket = BucketAddress(url=workspace.read_settings().bucket.url)
    if destination.scheme is None and package_bucket.scheme is None:
        destination_path = (workspace.root / Path(destination.url).expanduser()).resolve()
        bucket_path = (workspace.root / Path(package_bucket.url).expanduser()).resolve()
        overlaps = destination_path.is_relative_to(bucket_path) or bucket_path.is_relative_to(destination_path)
    else:
        has_same_bucket_name = _split_s3_url(destination)[:1] == _split_s3_url(package_bucket)[:1]
        overlaps = destination.scheme == package_bucket.scheme and has_same_bucket_name
    if overlaps:
        alternative = "a bucket with another name" if destination.scheme else "a separate directory"
        raise HopliteError(
            f"Training images cannot be stored in {destination.url!r}, because consumers read "
            f"bucket.url={package_bucket.url!r}. Use {alternative}."
        )


def _split_s3_url(address: BucketAddress) -> list[str]:
    """Split `address.url` into the S3 bucket name and the segments of the prefix."""
    return [segment for segment in address.url.partition("://")[2].split("/") if segment]


class LatestData(VersionedDocument):
    """NAME/latest.json: the data version that a pull gets, with the content of its decisions.csv."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    data: DataVersion
    decisions: bytes
    workspace_id: Annotated[str | None, Field(alias="workspace")] = None  # of the workspace that pushed it

    def compute_digest(self, remote: DataRemote) -> str:
        """Hash the URL of `remote`, the outputs and `decisions`. The rest of the lock depends on local timestamps."""
        outputs = sorted((output.path, output.md5) for output in self.data.list_outputs())
        return hashlib.sha256(repr((remote.bucket.address.url, outputs)).encode() + self.decisions).hexdigest()


def get_latest_path(name: str) -> str:
    """Return the path of latest.json for hoplite `name`, relative to the data remote."""
    return f"{name}/latest.json"


def read_remote_latest_data(remote: DataRemote, name: str) -> LatestData | None:
    """Read and parse latest.json of hoplite `name` from `remote`. Return None if the file does not exist."""
    content = remote.bucket.read(get_latest_path(name), _MAX_LATEST_BYTES)
    if content is None:
        return None
    return LatestData.parse(content, f"{get_latest_path(name)} in {remote}", "Delete the file and push again.")


def read_synced_digest(data_directory: Path) -> str | None:
    """Return the digest that the last push or pull stored in `data_directory`, or None if no digest is stored."""
    path = data_directory / SYNCED_DIGEST_FILE
    return path.read_text() if exists(path) else None
