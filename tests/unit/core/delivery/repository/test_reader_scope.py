"""Invitations that contain credentials for a private S3 bucket."""

import pytest

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.errors import BucketError, NotLicensedError
from tests.support.delivery import pull_and_get_release, snapshot_directory
from tests.support.seaweed import (
    ACCOUNT_READER,
    KEY_PREFIX,
    PACKAGES_BUCKET,
    PACKAGES_READER,
    PUBLIC_BUCKET,
    READER,
    isolate_from_aws,
)

pytestmark = pytest.mark.parametrize("provider", ["s3"], indirect=True)


@pytest.fixture(autouse=True)
def _aws_profiles_and_release(provider, seaweed, tmp_path_factory, monkeypatch):
    keys_by_profile = {
        "admin": (seaweed.access_key, seaweed.secret_key),
        "reader": READER.values(),
        "account-reader": ACCOUNT_READER.values(),
        "packages-reader": PACKAGES_READER.values(),
        "invalid": ("invalid", "invalid"),
    }
    sections = [
        f"[{profile}]\naws_access_key_id = {access_key}\naws_secret_access_key = {secret_key}\n"
        for profile, (access_key, secret_key) in keys_by_profile.items()
    ]
    credentials_file = tmp_path_factory.mktemp("aws") / "credentials"
    credentials_file.write_text("".join(sections))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials_file))
    provider.add_release()


def upload_training_images(seaweed, bucket_name):
    seaweed.create_client().put_object(Bucket=bucket_name, Key=f"{KEY_PREFIX}/images.npz", Body=b"pixels")


def format_hoplite_section(source_url):
    return f'[hoplites.signs]\nsources = ["{source_url}"]\nthreats = [{{eps = "8/255"}}]\n'


def test_grant_encrypts_credentials_to_one_consumer(provider, tmp_path, monkeypatch):
    store = provider.invite_consumer(tmp_path / "alice", reader_profile="reader")
    other_store = provider.invite_consumer(tmp_path / "bob")
    isolate_from_aws(monkeypatch)
    assert pull_and_get_release(store) == 1
    with pytest.raises(BucketError, match="refused access"):
        updater.pull_releases(other_store)
    with pytest.raises(NotLicensedError, match="another key"):
        updater.subscribe_to_provider(other_store, Invitation.read(store.invitation_file))
    for path, content in snapshot_directory(tmp_path).items():
        assert READER["secretKey"].encode() not in (content or b""), path


@pytest.mark.parametrize(
    ("profile", "expected_message"),
    [("admin", "'admin' can change"), ("invalid", "'invalid' cannot read"), ("absent", "absent.*not be found")],
)
def test_grant_rejects_non_read_only_profile(provider, tmp_path, profile, expected_message):
    with pytest.raises(BucketError, match=expected_message):
        provider.invite_consumer(tmp_path / "alice", reader_profile=profile)
    assert provider.ledger.list_grants() == []


def test_pull_from_public_bucket_ignores_environment_credentials(provider, seaweed, tmp_path, monkeypatch):
    seaweed.ensure_bucket(PUBLIC_BUCKET)
    provider.configure_bucket(f"s3://{PUBLIC_BUCKET}/{tmp_path.name}", seaweed.endpoint)
    store = provider.invite_consumer(tmp_path / "alice")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "for-another-store")
    assert pull_and_get_release(store) == 1


@pytest.mark.parametrize("location", ["remote", "prefix", "object"])
def test_grant_rejects_credentials_with_access_to_training_images(provider, seaweed, tmp_path, location):
    data_bucket = seaweed.create_bucket()
    url = f"{data_bucket.url}/images.npz" if location == "object" else data_bucket.url
    if location == "remote":
        section = f'[data_remote]\nurl = "{url}"\n'
    else:
        upload_training_images(seaweed, data_bucket.name)
        section = format_hoplite_section(url)
    settings_file = provider.workspace.settings_file
    settings_file.write_text(settings_file.read_text() + section)

    with pytest.raises(BucketError) as error:
        provider.invite_consumer(tmp_path / "alice", reader_profile="reader")

    assert url in str(error.value)
    assert f"arn:aws:s3:::{provider.bucket.address.url.removeprefix('s3://')}/*" in str(error.value)
    assert provider.ledger.list_grants() == []
    assert ".probe" not in str(seaweed.create_client().list_objects_v2(Bucket=data_bucket.name))


def test_grant_rejects_credentials_with_access_to_other_buckets(provider, seaweed, tmp_path):
    seaweed.create_client().put_object(Bucket=seaweed.create_bucket().name, Key="mlflow/model.onnx", Body=b"weights")
    with pytest.raises(BucketError, match="s3:GetObject"):
        provider.invite_consumer(tmp_path / "alice", reader_profile="account-reader")


def test_grant_accepts_credentials_without_access_to_private_data(provider, seaweed, tmp_path):
    seaweed.ensure_bucket(PACKAGES_BUCKET)
    public_bucket = seaweed.ensure_bucket(PUBLIC_BUCKET)
    private_bucket = seaweed.create_bucket()
    for bucket in (private_bucket, public_bucket):
        upload_training_images(seaweed, bucket.name)
    provider.configure_bucket(f"s3://{PACKAGES_BUCKET}/{tmp_path.name}", seaweed.endpoint)
    settings_file = provider.workspace.settings_file
    bucket_section = settings_file.read_text()

    remote_section = f'[data_remote]\nurl = "{private_bucket.url}-dvc"\n'
    settings_file.write_text(bucket_section + format_hoplite_section(private_bucket.url) + remote_section)
    assert pull_and_get_release(provider.invite_consumer(tmp_path / "alice", reader_profile="packages-reader")) == 1

    settings_file.write_text(bucket_section + format_hoplite_section(public_bucket.url))
    assert pull_and_get_release(provider.invite_consumer(tmp_path / "bob", reader_profile="reader")) == 1
