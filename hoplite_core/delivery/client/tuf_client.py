"""Verified reads from the provider's bucket, through python-tuf. The bucket itself is never trusted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from rich import filesize
from tuf.api import exceptions as tuf_errors
from tuf.api.metadata import TargetFile  # type: ignore[attr-defined]
from tuf.ngclient.config import UpdaterConfig
from tuf.ngclient.fetcher import FetcherInterface
from tuf.ngclient.updater import Updater

from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.metadata import (
    CATALOGUE_TARGET,
    TIMESTAMP_PATH,
    WITHDRAWN_PACKAGES_TARGET,
    Catalogue,
    Licence,
    ReleaseIndex,
    ReleaseTarget,
    WithdrawnPackages,
    decrypt_licence,
    get_release_index_target,
    get_shard_target,
)
from hoplite_core.delivery.formats.package import MAX_PACKAGE_BYTES
from hoplite_core.errors import AccessDeniedError, BucketError, ObjectMissingError, VerificationError
from hoplite_core.storage import open_bucket
from hoplite_core.storage.base import Bucket
from hoplite_core.utils.filesystem import iter_matching_paths
from hoplite_core.utils.progress import ProgressCounter

_MAX_ROOT_ROTATIONS = 2**16  # TUF counts them from the invitation's root on every refresh

_SHARD_CACHE_NAME = "licences.json"
_RELEASE_INDEX_CACHE_NAME = "card.age"
_PACKAGE_CACHE_NAME = "package.age"
# The files that python-tuf and `TufClient` write in a store's metadata directory.
_METADATA_PATTERNS = (
    "root.json",
    "timestamp.json",
    "snapshot.json",
    "targets.json",
    "root_history/*.root.json",
    CATALOGUE_TARGET,
    WITHDRAWN_PACKAGES_TARGET,
    _SHARD_CACHE_NAME,
    _RELEASE_INDEX_CACHE_NAME,
    _PACKAGE_CACHE_NAME,
)


class TufClient:
    """A view of one verified version of the repository. Hold the store's lock from construction to last use.

    The constructor and every method raise `BucketError` if the bucket cannot be read, and `VerificationError` if its
    content is altered, expired, rolled back or malformed.
    """

    def __init__(self, store: ClientStore) -> None:
        """Refresh the TUF metadata, starting from the root in the invitation of `store`."""
        invitation = Invitation.read(store.invitation_file)
        self._cache_directory = store.metadata_directory
        self._secret_key = store.read_secret_key()
        self.public_key = encryption.derive_public_key(self._secret_key)
        credentials = invitation.decrypt_credentials(self._secret_key)
        self._bucket = open_bucket(invitation.bucket, store.directory, credentials, probe_path=TIMESTAMP_PATH)
        self._fetcher = _BucketFetcher(self._bucket)
        with self._wrap_tuf_errors("The TUF metadata"):
            self._updater = Updater(
                metadata_dir=str(store.metadata_directory),
                metadata_base_url="metadata/",
                target_base_url="targets/",
                fetcher=self._fetcher,
                config=UpdaterConfig(max_root_rotations=_MAX_ROOT_ROTATIONS),
                bootstrap=invitation.root.encode(),
            )
            self._updater.refresh()

    def fetch_licence(self) -> Licence | None:
        """Return this consumer's licence, or None if the provider has published none."""
        target_info = self._updater.get_targetinfo(get_shard_target(self.public_key))
        if target_info is None:
            return None
        shard = self._download_target(target_info, "The licence shard", _SHARD_CACHE_NAME)
        return decrypt_licence(shard, self._secret_key)

    def fetch_catalogue(self) -> Catalogue:
        """Return the public catalogue, which is empty if the provider lists no hoplite."""
        target_info = self._updater.get_targetinfo(CATALOGUE_TARGET)
        if target_info is None:
            return Catalogue()
        subject = "The catalogue"
        return Catalogue.parse(self._download_target(target_info, subject, CATALOGUE_TARGET), subject)

    def fetch_withdrawn_hashes(self) -> list[str]:
        """Return the SHA-256 of each withdrawn package of the hoplites that the provider has removed."""
        target_info = self._updater.get_targetinfo(WITHDRAWN_PACKAGES_TARGET)
        if target_info is None:
            return []
        subject = "The list of withdrawn packages"
        content = self._download_target(target_info, subject, WITHDRAWN_PACKAGES_TARGET)
        return WithdrawnPackages.parse(content, subject).packages

    def fetch_release_index(self, name: str, current: ReleaseTarget) -> ReleaseIndex:
        """Return the installable releases of the hoplite `name`, whose champion is `current`."""
        subject = f"The release index of {name!r}"
        target_info = self._require_target_info(get_release_index_target(current), subject)
        ciphertext = self._download_target(target_info, subject, _RELEASE_INDEX_CACHE_NAME)
        return encryption.decrypt_document(ReleaseIndex, ciphertext, current.key, subject)

    def download_package(self, name: str, target: ReleaseTarget) -> bytes:
        """Download an encrypted package, and verify its hash against both the signed metadata and `target`."""
        subject = f"The package of {name!r}"
        target_info = self._require_target_info(target.path, subject)
        if target_info.hashes.get("sha256") != target.sha256:
            raise VerificationError(f"{subject} does not have the SHA-256 in the licence. Contact the provider.")
        size = target_info.length
        self._fetcher.counter = ProgressCounter(f"downloading {name} ({filesize.decimal(size)})", size)
        try:
            return self._download_target(target_info, subject, _PACKAGE_CACHE_NAME)
        finally:
            self._fetcher.counter = None
            (self._cache_directory / _PACKAGE_CACHE_NAME).unlink(missing_ok=True)

    def _require_target_info(self, target_path: str, subject: str) -> TargetFile:
        target_info = self._updater.get_targetinfo(target_path)
        if target_info is None:
            raise VerificationError(f"{subject} is not in the signed metadata. Contact the provider.")
        return target_info

    def _download_target(self, target_info: TargetFile, subject: str, cache_name: str) -> bytes:
        """Return the verified content of `target_info`, from the cache file if the file is up to date."""
        if target_info.length > MAX_PACKAGE_BYTES:
            raise VerificationError(
                f"{subject} has {target_info.length:,} bytes, which is over the limit of "
                f"{MAX_PACKAGE_BYTES >> 20} MiB. Contact the provider."
            )
        cache_file = self._cache_directory / cache_name
        with self._wrap_tuf_errors(subject):
            if not self._updater.find_cached_target(target_info, str(cache_file)):
                self._updater.download_target(target_info, str(cache_file))
        return cache_file.read_bytes()

    @contextmanager
    def _wrap_tuf_errors(self, subject: str) -> Iterator[None]:
        prefix = f"{subject} in the bucket {self._bucket}"
        try:
            yield
        except tuf_errors.ExpiredMetadataError as error:
            raise VerificationError(
                f"{prefix} has expired ({error}). Check this machine's clock, or ask the provider to publish."
            ) from error
        except tuf_errors.BadVersionNumberError as error:
            raise VerificationError(
                f"{prefix} is older than a version already seen ({error}). Try later, or contact the provider."
            ) from error
        except (tuf_errors.RepositoryError, tuf_errors.DownloadLengthMismatchError) as error:
            raise VerificationError(
                f"{prefix} is not what the provider signed. Try again, or ask the provider to publish."
            ) from error
        except tuf_errors.DownloadError as error:
            raise BucketError(str(error)) from error


def delete_cached_metadata(store: ClientStore) -> None:
    """Delete the TUF metadata and cached targets of `store` by name: the directory may also hold user files."""
    for pattern in _METADATA_PATTERNS:
        for path in iter_matching_paths(store.metadata_directory, pattern):
            path.unlink()
    with suppress(OSError):
        (store.metadata_directory / "root_history").rmdir()


class _BucketFetcher(FetcherInterface):
    """A TUF fetcher whose URLs are paths in a bucket. Reports the number of bytes read to `counter`."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.counter: ProgressCounter | None = None

    def _fetch(self, url: str) -> Iterator[bytes]:
        # TUF finds the newest root by requesting the next version until it gets a 404 or a 403.
        try:
            for chunk in self._bucket.iter_chunks(url):
                yield chunk
                if self.counter:
                    self.counter.update(len(chunk))
        except ObjectMissingError as error:
            raise tuf_errors.DownloadHTTPError(str(error), HTTPStatus.NOT_FOUND) from error
        except AccessDeniedError as error:
            raise tuf_errors.DownloadHTTPError(str(error), HTTPStatus.FORBIDDEN) from error
