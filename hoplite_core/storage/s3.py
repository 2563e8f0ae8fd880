"""A bucket on any S3-compatible store. boto3 is an optional dependency, so it is imported on first use.

A "path" is relative to the bucket's prefix. A "key" is a full S3 object key.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import urllib3

from hoplite_core.errors import AccessDeniedError, BucketError, ObjectMissingError, WriteConflictError
from hoplite_core.storage.base import CHUNK_BYTES, BucketAddress, Credentials, WritableBucket
from hoplite_core.utils import environment

_CONNECT_TIMEOUT_S = 4
_READ_TIMEOUT_S = 60
_MAX_ATTEMPTS = 3


class ObjectInfo(NamedTuple):
    """One entry of an S3 listing. `size` is in bytes."""

    key: str
    etag: str
    size: int


def generate_probe_name() -> str:
    """Return a unique name for a temporary object that tests permissions."""
    return f".probe-{secrets.token_hex(8)}"


class S3Bucket(WritableBucket):
    """The objects under s3://BUCKET/PREFIX.

    Requests are signed with `credentials`, or else with any that boto3 finds. They are anonymous if there are none,
    or if `signed` is False.
    """

    def __init__(self, address: BucketAddress, credentials: Credentials | None = None, *, signed: bool = True) -> None:
        self.address = address
        self._credentials = credentials
        self._signed = signed
        self._name, _, prefix = address.url.partition("://")[2].partition("/")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        try:
            self._client = self._create_client(read_timeout_s=_READ_TIMEOUT_S, max_attempts=_MAX_ATTEMPTS)
        except ModuleNotFoundError:
            raise BucketError(
                f"The bucket {self} requires boto3. Install it with: pip install 'hoplite-antivirus[s3]'"
            ) from None
        endpoint_url = self._client.meta.endpoint_url
        # Without a region, boto3 guesses Amazon's endpoint. It follows redirects only while no endpoint is explicit.
        if not (address.endpoint_url or address.region) and str(endpoint_url).endswith(".amazonaws.com"):
            endpoint_url = None
        self.address = BucketAddress(url=address.url, endpoint_url=endpoint_url, region=self._client.meta.region_name)

    @classmethod
    def open_for_reading(cls, address: BucketAddress, credentials: Credentials | None, probe_path: str) -> S3Bucket:
        """Open the bucket with `credentials`, or else anonymously if a request for `probe_path` is not denied.

        The environment's credentials may belong to another store, so they are sent only as a last resort.
        """
        if credentials is None:
            with suppress(AccessDeniedError):
                anonymous_bucket = cls(address, signed=False)
                anonymous_bucket.get_etag(probe_path)
                return anonymous_bucket
        return cls(address, credentials)

    @property
    def location(self) -> str:
        """BUCKET/PREFIX/, as in an IAM resource."""
        return f"{self._name}/{self._prefix}"

    def get_key(self, path: str) -> str:
        return self._prefix + path

    def iter_chunks(self, path: str) -> Iterator[bytes]:
        with self._wrap_request(path) as object_arguments:
            yield from self._client.get_object(**object_arguments)["Body"].iter_chunks(CHUNK_BYTES)

    def get_etag(self, path: str) -> str | None:
        try:
            with self._wrap_request(path) as object_arguments:
                return str(self._client.head_object(**object_arguments)["ETag"])
        except ObjectMissingError:
            return None

    def put(self, path: str, content: bytes) -> None:
        with self._wrap_request(path) as object_arguments:
            self._client.put_object(**object_arguments, Body=content)

    def put_conditional(self, path: str, content: bytes, *, etag: str | None) -> None:
        conditions = [{"IfNoneMatch": "*"}]
        if etag:
            # Ceph's gateway accepts an ETag only without its quotes.
            conditions = [{"IfMatch": variant} for variant in dict.fromkeys([etag, etag.strip('"')])]
        for condition in conditions:
            with suppress(WriteConflictError), self._wrap_request(path) as object_arguments:
                # A conditionally written object may be overwritten, so caches must revalidate it.
                self._client.put_object(**object_arguments, **condition, Body=content, CacheControl="no-cache")
                return
        # After a lost response, boto3's retry conflicts with its own successful write.
        if self.read(path, len(content)) != content:
            raise self._make_conflict_error(path)

    def delete(self, path: str) -> None:
        with self._wrap_request(path) as object_arguments:
            self._client.delete_object(**object_arguments)

    def check_writable(self) -> None:
        # List first, because some stores create a missing bucket on the first write.
        fail_fast_client = self._create_client(read_timeout_s=_CONNECT_TIMEOUT_S, max_attempts=1)
        with self._wrap_request(""):
            fail_fast_client.list_objects_v2(Bucket=self._name, Prefix=self._prefix, MaxKeys=1)
        probe_path = generate_probe_name()
        self.put(probe_path, b"first")
        try:
            first_etag = self.get_etag(probe_path)
            honours_conditions = (
                self._try_put_conditional(probe_path, first_etag)
                and not self._try_put_conditional(probe_path, first_etag)  # the ETag is outdated by now
                and not self._try_put_conditional(probe_path, None)
            )
            if not honours_conditions:
                raise self._make_unsupported_conditions_error()
        finally:
            self.delete(probe_path)

    def list_objects(self, key_prefix: str, *, page_size: int | None = None) -> Iterator[ObjectInfo]:
        """Yield the objects whose keys start with `key_prefix`, in key order. Pages are requested lazily."""
        with self._wrap_request(""):
            paginator = self._client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._name, Prefix=key_prefix, PaginationConfig={"PageSize": page_size})
            for page in pages:
                for item in page.get("Contents", ()):
                    yield ObjectInfo(item["Key"], item["ETag"], item["Size"])

    def list_paths(self, directory: str = "") -> list[str]:
        """Return the paths of the objects below `directory`, relative to it."""
        key_prefix = self.get_key(f"{directory}/" if directory else "")
        return [info.key.removeprefix(key_prefix) for info in self.list_objects(key_prefix)]

    def find_first_key(self) -> str | None:
        """Return the key of a non-empty object under the prefix, or of the single object that the URL names."""
        exact_key = self._prefix.removesuffix("/")
        with self._wrap_request(""):
            for prefix in (self._prefix, exact_key):
                for item in self._client.list_objects_v2(Bucket=self._name, Prefix=prefix).get("Contents", ()):
                    if item["Size"] and (item["Key"].startswith(self._prefix) or item["Key"] == exact_key):
                        return str(item["Key"])
        return None

    def can_read_key(self, key: str) -> bool:
        """Return False if the store denies a GET of `key`, which need not exist."""
        try:
            with suppress(ObjectMissingError), self._wrap_request(key):
                self._client.get_object(Bucket=self._name, Key=key, Range="bytes=0-0")["Body"].close()
        except AccessDeniedError:
            return False
        return True

    def list_other_buckets(self) -> list[str]:
        """Return the names of the store's other buckets, or no names if these credentials cannot list buckets."""
        with suppress(BucketError), self._wrap_request(""):
            buckets = self._client.list_buckets().get("Buckets", ())
            return [bucket["Name"] for bucket in buckets if bucket["Name"] != self._name]
        return []

    def _try_put_conditional(self, path: str, etag: str | None) -> bool:
        try:
            self.put_conditional(path, secrets.token_bytes(8), etag=etag)
        except WriteConflictError:
            return False
        return True

    def _create_client(self, *, read_timeout_s: int, max_attempts: int) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        credentials = self._credentials
        try:
            session = environment.create_aws_session()
            self._signed = bool(credentials or (self._signed and session.get_credentials()))
            config = Config(
                signature_version="s3v4" if self._signed else UNSIGNED,
                connect_timeout=max(_CONNECT_TIMEOUT_S, read_timeout_s / 4),  # also limits a stalled upload
                read_timeout=read_timeout_s,
                retries={"mode": "standard", "total_max_attempts": max_attempts},
            )
            return session.client(
                "s3",
                endpoint_url=self.address.endpoint_url,
                region_name=self.address.region,
                aws_access_key_id=credentials.access_key if credentials else None,
                aws_secret_access_key=credentials.secret_key if credentials else None,
                config=config,
            )
        except (BotoCoreError, ValueError) as error:
            raise BucketError(
                f"Cannot open the bucket {self}: {error}. Check its endpoint_url and region, and the AWS_* variables."
            ) from error

    @contextmanager
    def _wrap_request(self, path: str) -> Iterator[dict[str, str]]:
        """Yield boto3's `Bucket` and `Key` arguments for `path`, and convert boto3's errors to `BucketError`."""
        from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

        try:
            yield {"Bucket": self._name, "Key": self.get_key(path)}
        except ClientError as error:
            code = error.response["Error"].get("Code")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise self._make_status_error(path, code, status) from error
        except ParamValidationError as error:
            raise BucketError(f"{self.address.url!r} does not name a bucket. Use s3://BUCKET/PREFIX.") from error
        except (BotoCoreError, urllib3.exceptions.HTTPError) as error:  # urllib3 raises while a body is streamed
            raise BucketError(
                f"Cannot reach the bucket {self}: {error}. Check the endpoint, and that the store is running."
            ) from error

    def _make_status_error(self, path: str, code: str | None, status: int) -> BucketError:
        if code == "NoSuchBucket" or (status == 404 and not path):
            return BucketError(f"The bucket {self} does not exist. Create it, or correct its address.")
        if status == 404:
            return self._make_missing_error(path)
        if status in (401, 403) or (status == 400 and not self._signed):  # R2 returns 400 for anonymous requests
            hint = (
                "Ask the provider for a new invitation."
                if self._credentials
                else "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to credentials with access."
            )
            return AccessDeniedError(f"The bucket {self} refused access ({code!r}). {hint}")
        if status in (409, 412):
            return self._make_conflict_error(path)
        if status == 501:
            return self._make_unsupported_conditions_error()
        return BucketError(f"The bucket {self} returned HTTP {status} ({code!r}). Check its endpoint and region.")

    def _make_unsupported_conditions_error(self) -> BucketError:
        return BucketError(
            f"The store of the bucket {self} does not support conditional writes (If-Match and If-None-Match), "
            "so concurrent publishers could overwrite each other. Use a store that does, or a directory."
        )
