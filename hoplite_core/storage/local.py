"""A bucket in a local directory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from hoplite_core.errors import BucketError
from hoplite_core.storage.base import CHUNK_BYTES, BucketAddress, WritableBucket
from hoplite_core.utils.filesystem import check_directory_writable, wrap_os_errors, write_atomically


class LocalBucket(WritableBucket):
    """A bucket whose objects are files. A file lock serializes conditional writes."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self.address = BucketAddress(url=str(self._directory))

    def iter_chunks(self, path: str) -> Iterator[bytes]:
        with wrap_os_errors(self._directory, BucketError):
            try:
                with (self._directory / path).open("rb") as file:
                    while chunk := file.read(CHUNK_BYTES):
                        yield chunk
            except FileNotFoundError:
                raise self._make_missing_error(path) from None

    def check_writable(self) -> None:
        with wrap_os_errors(self._directory, BucketError):
            check_directory_writable(self._directory)

    def get_etag(self, path: str) -> str | None:
        content = self.read(path, CHUNK_BYTES)
        return None if content is None else hashlib.sha256(content).hexdigest()

    def put(self, path: str, content: bytes) -> None:
        with wrap_os_errors(self._directory, BucketError):
            write_atomically(self._directory / path, content)

    def put_conditional(self, path: str, content: bytes, *, etag: str | None) -> None:
        with wrap_os_errors(self._directory, BucketError), FileLock(self._directory / ".lock"):
            if self.get_etag(path) != etag:
                raise self._make_conflict_error(path)
            self.put(path, content)

    def delete(self, path: str) -> None:
        with wrap_os_errors(self._directory, BucketError):
            (self._directory / path).unlink(missing_ok=True)
