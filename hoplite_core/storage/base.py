"""The interface of a bucket, and the address and credentials that open one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from hoplite_core.errors import ObjectMissingError, UsageError, WriteConflictError
from hoplite_core.utils.schema import FrozenModel, VersionedDocument

CHUNK_BYTES = 2**18


class BucketAddress(FrozenModel):
    """The location of a bucket. It is stored in invitations."""

    url: str
    """A directory, s3://BUCKET/PREFIX, or an http(s) URL."""
    endpoint_url: str | None = None
    region: str | None = None

    @classmethod
    def from_mirror_url(cls, url: str) -> BucketAddress:
        """Validate `url`, a mirror's directory or http(s) URL. A mirror needs no trust: clients verify signatures."""
        address = cls(url=url)
        if address.scheme is None:
            return cls(url=str(Path(url).expanduser().resolve()))
        if address.scheme not in ("http", "https"):
            raise UsageError(f"--bucket-url must be a directory or an https:// URL, got {url!r}.")
        authority = url.split("/")[2]
        if "@" in authority or "?" in url:  # URLs appear in messages and are stored as plaintext
            raise UsageError(
                "--bucket-url cannot contain a password or a query string. Remove it: the packages are encrypted."
            )
        return address

    @property
    def scheme(self) -> str | None:
        """The lower-case URL scheme, or None for a directory."""
        scheme, separator, _ = self.url.partition("://")
        return scheme.lower() if separator else None


class Credentials(VersionedDocument):
    """An S3 access key. An invitation may contain one, encrypted."""

    access_key: str = Field(repr=False)
    secret_key: str = Field(repr=False)


class Bucket(ABC):
    """A readable object store. Every method reports failure with `BucketError` or a subclass."""

    address: BucketAddress
    """The resolved address, which is valid in any working directory and environment."""

    def __str__(self) -> str:
        if self.address.endpoint_url:
            return f"{self.address.url!r} at {self.address.endpoint_url!r}"
        return repr(self.address.url)

    @abstractmethod
    def iter_chunks(self, path: str) -> Iterator[bytes]:
        """Stream the object at `path`.

        Raises:
            ObjectMissingError: The store has no such object.
            AccessDeniedError: The store denies the request.
        """

    def read(self, path: str, max_bytes: int) -> bytes | None:
        """Return the object at `path`, or None if there is none.

        A larger object than `max_bytes` is truncated after the first chunk that exceeds the limit.
        """
        content = bytearray()
        try:
            for chunk in self.iter_chunks(path):
                content += chunk
                if len(content) > max_bytes:
                    break
        except ObjectMissingError:
            return None
        return bytes(content)

    def _make_missing_error(self, path: str) -> ObjectMissingError:
        return ObjectMissingError(f"The bucket {self} has no {path}. Check the address, or contact the provider.")


class WritableBucket(Bucket):
    """An object store with atomic and conditional writes."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise `BucketError` quickly if writes would fail. The check leaves no object behind."""

    @abstractmethod
    def get_etag(self, path: str) -> str | None:
        """Return the ETag of the object at `path`, which changes with the object, or None if there is no object."""

    @abstractmethod
    def put(self, path: str, content: bytes) -> None:
        """Write `content` to `path` atomically: readers get either the old content or the new."""

    @abstractmethod
    def put_conditional(self, path: str, content: bytes, *, etag: str | None) -> None:
        """Write the object only if it still has `etag` or, with `etag=None`, only if it does not exist.

        Raises:
            WriteConflictError: The condition does not hold.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete the object at `path`, if one exists."""

    def _make_conflict_error(self, path: str) -> WriteConflictError:
        return WriteConflictError(f"Another publisher changed {path} in the bucket {self}. Try again.")
