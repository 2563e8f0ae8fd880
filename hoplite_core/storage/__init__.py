"""Object stores behind one interface: a local directory, an S3 prefix, or a read-only HTTP server."""

from pathlib import Path

from hoplite_core.errors import BucketError
from hoplite_core.storage.base import Bucket, BucketAddress, Credentials, WritableBucket
from hoplite_core.storage.local import LocalBucket
from hoplite_core.storage.s3 import S3Bucket


def open_bucket(
    address: BucketAddress, base_directory: Path, credentials: Credentials | None = None, *, probe_path: str
) -> Bucket:
    """Open a bucket for reading.

    Args:
        address: The bucket's location.
        base_directory: The directory that a relative path in `address` starts from.
        credentials: S3 credentials. Without them, S3 is read anonymously if the store allows it.
        probe_path: The object that is requested to test for anonymous access.
    """
    if address.scheme in ("http", "https"):
        from hoplite_core.storage.http import HttpBucket  # `requests` is slow to import

        return HttpBucket(address)
    if address.scheme == "s3":
        return S3Bucket.open_for_reading(address, credentials, probe_path)
    return open_writable_bucket(address, base_directory)


def open_writable_bucket(address: BucketAddress, base_directory: Path) -> WritableBucket:
    """Open a directory or an S3 prefix. A relative path in `address` starts from `base_directory`."""
    if address.scheme is None:
        return LocalBucket(base_directory / Path(address.url).expanduser())
    if address.scheme == "s3":
        return S3Bucket(address)
    raise BucketError(
        f"Unsupported bucket URL {address.url!r}. Use a directory or s3://BUCKET/PREFIX; "
        "only consumers can use https://."
    )
