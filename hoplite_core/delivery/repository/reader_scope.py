"""Testing the S3 credentials for an invitation. They must read the packages, and give no other access."""

import json
from contextlib import suppress
from functools import partial

from hoplite_core.errors import AccessDeniedError, BucketError
from hoplite_core.storage.base import CHUNK_BYTES, BucketAddress, Credentials
from hoplite_core.storage.s3 import S3Bucket, generate_probe_name
from hoplite_core.utils import environment
from hoplite_core.workspace.settings import Settings

_MAX_LISTED_BUCKETS = 50


def load_read_only_credentials(bucket: S3Bucket, profile: str) -> Credentials:
    """Return the credentials of an AWS profile, after testing that they can read `bucket` and cannot change it."""
    credentials = _load_profile(profile)
    reader = S3Bucket(bucket.address, credentials)
    probe_path = f"metadata/{generate_probe_name()}"
    bucket.put(probe_path, b"probe")
    try:
        for modify_probe in (partial(reader.put, probe_path, b"probe"), partial(reader.delete, probe_path)):
            with suppress(AccessDeniedError):
                modify_probe()
                raise BucketError(f"The AWS profile {profile!r} can change the bucket. Use a read-only profile.")
        reader.read(probe_path, CHUNK_BYTES)  # a GET, because a HEAD succeeds without kms:Decrypt
    except AccessDeniedError:
        raise BucketError(
            f"The AWS profile {profile!r} cannot read the bucket {bucket}. Grant s3:GetObject on the bucket."
        ) from None
    finally:
        bucket.delete(probe_path)
    return credentials


def check_reader_scope(bucket: S3Bucket, credentials: Credentials, settings: Settings) -> None:
    """Raise `BucketError` if `credentials` read the data remote, a source, or another bucket that they can list."""
    exposed_url = (
        _find_exposed_data_remote(bucket, credentials, settings)
        or _find_exposed_source(bucket, credentials, settings)
        or _find_exposed_bucket(bucket, credentials)
    )
    if exposed_url:
        raise BucketError(
            f"The keys of --reader-profile can also read {exposed_url!r}, and a consumer keeps them after a "
            f"revocation. Use keys with only this policy: {json.dumps(build_reader_policy(bucket))}"
        )


def build_reader_policy(bucket: S3Bucket) -> dict[str, object]:
    """Return the minimal IAM policy with which a consumer can pull from `bucket`."""
    statement = {"Effect": "Allow", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket.location}*"}
    return {"Version": "2012-10-17", "Statement": [statement]}


def _load_profile(profile: str) -> Credentials:
    from botocore.exceptions import BotoCoreError

    try:
        aws_credentials = environment.create_aws_session(profile).get_credentials()
    except BotoCoreError as error:
        raise BucketError(f"{error}. Add it to ~/.aws/credentials.") from error
    if not aws_credentials or aws_credentials.token:
        raise BucketError(f"The AWS profile {profile!r} has no long-term credentials. Create an access key for it.")
    return Credentials(access_key=aws_credentials.access_key, secret_key=aws_credentials.secret_key)


def _find_exposed_data_remote(bucket: S3Bucket, credentials: Credentials, settings: Settings) -> str | None:
    if not settings.data_remote:
        return None
    address = BucketAddress(**settings.data_remote.model_dump())
    if address.scheme != "s3":
        return None
    remote = S3Bucket(address)
    probe_path = generate_probe_name()  # the remote may still be empty
    keys = [remote.get_key(probe_path)]
    if existing_key := remote.find_first_key():
        keys.append(existing_key)
    remote.put(probe_path, b"probe")
    try:
        is_exposed = any(_is_exposed(remote.address, key, credentials, bucket) for key in keys)
    finally:
        remote.delete(probe_path)
    return address.url if is_exposed else None


def _find_exposed_source(bucket: S3Bucket, credentials: Credentials, settings: Settings) -> str | None:
    for url in sorted({source for hoplite in settings.hoplites.values() for source in hoplite.sources}):
        address = BucketAddress(url=url)
        if address.scheme == "s3":
            source = S3Bucket(address)
            key = source.find_first_key() or source.get_key(".probe")
            if _is_exposed(source.address, key, credentials, bucket):
                return url
    return None


def _find_exposed_bucket(bucket: S3Bucket, credentials: Credentials) -> str | None:
    """Detect an account-wide policy, which also covers MLflow's artifacts and sources that are added later."""
    for name in S3Bucket(bucket.address, credentials).list_other_buckets()[:_MAX_LISTED_BUCKETS]:
        address = bucket.address.model_copy(update={"url": f"s3://{name}"})
        with suppress(BucketError):
            key = S3Bucket(address, credentials).find_first_key()
            if key and _is_exposed(address, key, credentials, bucket):
                return address.url
    return None


def _is_exposed(address: BucketAddress, key: str, credentials: Credentials, package_bucket: S3Bucket) -> bool:
    """Return whether `credentials` can read the object `key` and an anonymous request cannot."""
    try:
        if not S3Bucket(address, credentials).can_read_key(key):
            return False
    except BucketError:
        if address.endpoint_url == package_bucket.address.endpoint_url:
            raise
        return False  # another store may reject foreign keys with any status
    return not S3Bucket(address, signed=False).can_read_key(key)
