"""s3://BUCKET/PREFIX as a source: the objects are synchronized to the download cache and read as local files."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from threading import Event, Lock
from typing import NamedTuple, override

from filelock import FileLock

from hoplite_core.datasets.download_cache import get_cache_directory
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.source_files import MAX_FILES, is_ignored_name
from hoplite_core.errors import BucketError, HopliteError
from hoplite_core.storage.base import CHUNK_BYTES, BucketAddress
from hoplite_core.storage.s3 import ObjectInfo, S3Bucket
from hoplite_core.utils.filesystem import exists, is_file, write_atomically
from hoplite_core.utils.progress import ProgressCounter

LIST_PAGE_SIZE = 1000

_MAX_ATTEMPTS = 3
_THREAD_COUNT = 10  # the size of boto3's connection pool
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 768  # macOS allows 1,024, which includes the path of the cache

# The layout of `S3Source.cache_directory`.
_FILES_DIRECTORY = "files"
_TEMPORARY_DIRECTORY = "drafts"
_JOURNAL_FILE = "journal"  # has the hash of each object whose file is complete
_LOCK_FILE = "lock"


class LocalCopy(NamedTuple):
    """The synchronized file or directory, and the objects whose keys cannot be file paths."""

    path: Path
    rejected: list[DataIssue]


@dataclass(frozen=True)
class S3Source:
    """The objects under a prefix, or one object. The endpoint and credentials come from boto3's configuration."""

    url: str

    @property
    def cache_directory(self) -> Path:
        """The directory that `fetch` writes to."""
        return _SourceBucket(self.url).cache_directory

    def check_available(self) -> None:
        """Raise `HopliteError` unless the URL has at least one object. Only the first page is listed."""
        next(_SourceBucket(self.url).iter_source_objects())

    def compute_fingerprint(self) -> str:
        """Return a hash of the key, ETag and size of every object."""
        digest = hashlib.sha256()
        for info in _SourceBucket(self.url).iter_source_objects():
            digest.update(_hash_object_info(info).encode())
        return digest.hexdigest()

    def fetch(self) -> LocalCopy:
        """Download new and changed objects, and delete the files of removed ones. Completed files survive a failure.

        Raises:
            HopliteError: The bucket cannot be read, no key can be a file path, or the cache's disk is too small.
        """
        bucket = _SourceBucket(self.url)
        if _find_path_error([bucket.source_name]):
            raise HopliteError(f"Cannot read {self.url}: {bucket.source_name!r} is not a valid file name. Rename it.")
        bucket.cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the images may be confidential
        with FileLock(bucket.cache_directory / _LOCK_FILE):
            object_by_path, rejected = _map_objects_to_paths(bucket)
            missing = _remove_stale_files(object_by_path, bucket.cache_directory)
            _Downloader(bucket, missing, ProgressCounter(f"downloading {self.url}")).download_objects()
        return LocalCopy(bucket.cache_directory / _FILES_DIRECTORY / bucket.source_name, rejected)


class _SourceBucket(S3Bucket):
    def __init__(self, url: str) -> None:
        super().__init__(BucketAddress(url=url))
        # The local copy keeps this name, because it can indicate a split, a class or a file type.
        self.source_name = self._prefix.rstrip("/").rpartition("/")[2] or self._name
        cache_key = json.dumps([self.address.endpoint_url, self._name, self._prefix])
        self.cache_directory = get_cache_directory() / "s3" / hashlib.sha256(cache_key.encode()).hexdigest()[:32]

    def iter_source_objects(self) -> Iterator[ObjectInfo]:
        """Yield the objects that are not ignored, in key order. Raise `HopliteError` if there are none or too many."""
        count = 0
        for info in self.list_objects(self._prefix, page_size=LIST_PAGE_SIZE):
            if self._is_ignored(info):
                continue
            count += 1
            if count > MAX_FILES:
                raise HopliteError(f"{self.address.url} has more than {MAX_FILES:,} files. Use a subset.")
            yield info
        if not count:
            yield self._find_single_object()

    def split_key(self, info: ObjectInfo) -> list[str]:
        """Return the path components of `info.key` after the prefix, omitting empty and `.` components."""
        return [part for part in info.key[len(self._prefix) :].split("/") if part not in ("", ".")]

    def iter_object_chunks(self, info: ObjectInfo) -> Iterator[bytes]:
        """Yield the content of the object `info.key`. Raise `BucketError` if the ETag is no longer `info.etag`."""
        with self._wrap_request(info.key):
            response = self._client.get_object(Bucket=self._name, Key=info.key, IfMatch=info.etag)
            yield from response["Body"].iter_chunks(CHUNK_BYTES)

    def _find_single_object(self) -> ObjectInfo:
        key = self._prefix.removesuffix("/")
        for info in islice(self.list_objects(key, page_size=LIST_PAGE_SIZE), 1):
            if info.key == key:
                return info
        raise HopliteError(f"There are no objects in {self}. Correct the prefix, which is case-sensitive.")

    def _is_ignored(self, info: ObjectInfo) -> bool:
        parts = self.split_key(info)
        is_directory_marker = not parts or info.key.endswith(("/", "_$folder$"))  # as web consoles create them
        # A key with ".." is reported, not ignored as a hidden file.
        return is_directory_marker or any(is_ignored_name(part) for part in parts if part != "..")

    @override
    def _make_status_error(self, path: str, code: str | None, status: int) -> BucketError:
        if path and status in (404, 412):
            return BucketError(f"The object {path!r} in {self} changed during the download. Try again.")
        if code == "InvalidObjectState":
            return BucketError(f"The object {path!r} in {self} is archived. Restore it, or move it out of the prefix.")
        return super()._make_status_error(path, code, status)


class _Downloader:
    """A parallel download of objects into the cache directory, which appends each completed one to the journal."""

    def __init__(
        self, bucket: _SourceBucket, object_by_path: Mapping[str, ObjectInfo], counter: ProgressCounter
    ) -> None:
        self._bucket = bucket
        self._directory = bucket.cache_directory
        self._object_by_path = object_by_path
        self._counter = counter
        self._counter_lock = Lock()
        self._cancelled = Event()

    def download_objects(self) -> None:
        shutil.rmtree(self._directory / _TEMPORARY_DIRECTORY, ignore_errors=True)
        (self._directory / _TEMPORARY_DIRECTORY).mkdir()
        self._counter.total = sum(info.size for info in self._object_by_path.values())
        self._check_free_space(self._counter.total)
        with (self._directory / _JOURNAL_FILE).open("a", buffering=1) as journal:
            # Not a ThreadPoolExecutor, whose future for each object would take more memory than the whole listing.
            pool = ThreadPool(_THREAD_COUNT)
            try:
                for info in pool.imap_unordered(self._download_object_with_retries, self._object_by_path):
                    journal.write(f"{_hash_object_info(info)}\n")
            finally:
                self._cancelled.set()
                pool.terminate()
                pool.join()

    def _check_free_space(self, required_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self._directory).free
        if required_bytes > free_bytes:
            raise HopliteError(
                f"Downloading {self._bucket.address.url} requires {required_bytes >> 20:,} MiB in "
                f"{get_cache_directory()}, which has {free_bytes >> 20:,} MiB free. "
                "Free disk space, or set HOPLITE_CACHE to another directory."
            )

    def _download_object_with_retries(self, path: str) -> ObjectInfo:
        """Download the object for `path` in up to `_MAX_ATTEMPTS` attempts.

        boto3 does not retry after the body starts to stream.
        """
        info = self._object_by_path[path]
        temporary_path = self._directory / _TEMPORARY_DIRECTORY / _hash_object_info(info)
        destination = self._directory / _FILES_DIRECTORY / path
        for _ in range(_MAX_ATTEMPTS - 1):
            with suppress(BucketError):
                self._download_object(info, temporary_path, destination)
                return info
            if discarded_bytes := _get_file_size(temporary_path):
                self._add_progress(-discarded_bytes)
        self._download_object(info, temporary_path, destination)
        return info

    def _download_object(self, info: ObjectInfo, temporary_path: Path, destination: Path) -> None:
        with temporary_path.open("wb") as file:
            for chunk in self._bucket.iter_object_chunks(info):
                if self._cancelled.is_set():
                    raise InterruptedError
                file.write(chunk)
                self._add_progress(len(chunk))
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(destination)

    def _add_progress(self, byte_count: int) -> None:
        with self._counter_lock:
            self._counter.update(byte_count)


def _hash_object_info(info: ObjectInfo) -> str:
    return hashlib.sha256(json.dumps([info.key, info.etag, info.size]).encode()).hexdigest()


def _map_objects_to_paths(bucket: _SourceBucket) -> tuple[dict[str, ObjectInfo], list[DataIssue]]:
    """Return the objects of `bucket` by local path, and an issue for each key whose path is invalid or conflicts.

    Keys are untrusted input.
    """
    object_by_path: dict[str, ObjectInfo] = {}
    rejected = []

    def reject_object(info: ObjectInfo, cause: str) -> None:
        rejected.append(DataIssue("/".join(bucket.split_key(info)), f"unreadable: its key {cause}"))

    for info in bucket.iter_source_objects():
        parts = [bucket.source_name, *bucket.split_key(info)]
        path = "/".join(parts)
        if cause := _find_path_error(parts):
            reject_object(info, cause)
        elif path in object_by_path:
            reject_object(info, "differs from another only in slashes or dots")
        else:
            object_by_path[path] = info
    for path in sorted(_list_parent_directories(object_by_path).intersection(object_by_path)):
        info = object_by_path.pop(path)
        if info.size:  # an empty object is only a directory marker
            reject_object(info, "is also the path of a directory")
    if not object_by_path:
        raise HopliteError(
            f"No object in {bucket} can be read. {rejected[0].path!r} is {rejected[0].reason}. Rename it."
        )
    return object_by_path, rejected


def _find_path_error(parts: Sequence[str]) -> str | None:
    """Return why the components `parts` cannot be a path under the cache directory, or None if they can."""
    if "." in parts or ".." in parts:
        return "points outside its directory"
    encoded_parts = [part.encode() for part in parts]
    encoded_path = b"/".join(encoded_parts)
    if max(map(len, encoded_parts)) > _MAX_NAME_BYTES or len(encoded_path) > _MAX_PATH_BYTES or b"\0" in encoded_path:
        return "is not a valid file path"
    return None


def _list_parent_directories(paths: Collection[str]) -> set[str]:
    direct_parents = {path.rpartition("/")[0] for path in paths}
    return direct_parents | {str(ancestor) for parent in direct_parents for ancestor in Path(parent).parents}


def _remove_stale_files(object_by_path: Mapping[str, ObjectInfo], directory: Path) -> dict[str, ObjectInfo]:
    """Delete the cached files that do not match `object_by_path`, and return the objects that must be downloaded."""
    files_directory = directory / _FILES_DIRECTORY
    journal_path = directory / _JOURNAL_FILE
    completed_hashes = set(journal_path.read_text().split()) if exists(journal_path) else set()
    current_paths = {
        path
        for path, info in object_by_path.items()
        if _hash_object_info(info) in completed_hashes and _get_file_size(files_directory / path) == info.size
    }
    # A journal line is removed before its file and added after it, so it never describes an incomplete file.
    journal_lines = (f"{_hash_object_info(object_by_path[path])}\n" for path in current_paths)
    write_atomically(journal_path, "".join(journal_lines).encode())
    for parent, _, names in files_directory.walk(top_down=False):
        relative_parent = parent.relative_to(files_directory)
        for name in names:
            if (relative_parent / name).as_posix() not in current_paths:
                (parent / name).unlink()
        if not any(parent.iterdir()):
            parent.rmdir()
    return {path: info for path, info in object_by_path.items() if path not in current_paths}


def _get_file_size(path: Path) -> int | None:
    return path.stat().st_size if is_file(path) else None
