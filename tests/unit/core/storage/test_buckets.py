"""Reading, writing and checking buckets, including vendor-specific S3 behaviour."""

import io
import socket
import sys
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
import urllib3
from botocore.awsrequest import AWSResponse

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.repository import operations
from hoplite_core.errors import AccessDeniedError, BucketError, WriteConflictError
from hoplite_core.storage import open_bucket, s3
from hoplite_core.storage.base import BucketAddress
from hoplite_core.storage.s3 import S3Bucket
from hoplite_core.utils import environment
from hoplite_core.workspace.layout import Workspace
from tests.support.delivery import (
    NAME,
    Provider,
    read_object,
    reserve_refusing_endpoint,
    serve_http,
    snapshot_directory,
)
from tests.support.seaweed import PUBLIC_BUCKET, isolate_from_aws


class R2Handler(BaseHTTPRequestHandler):
    """Imitates Cloudflare R2, which returns 400 unless a request is signed for the region "auto"."""

    def do_HEAD(self):
        self.send_response(200 if "/auto/s3/" in self.headers.get("Authorization", "") else 400)
        self.send_header("Content-Length", "3")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"one")


def assert_check_bucket_fails(provider, expected_message):
    before = snapshot_directory(provider.workspace.root)
    with pytest.raises(BucketError, match=expected_message):
        operations.check_bucket(provider.workspace)
    assert snapshot_directory(provider.workspace.root) == before


def read_as_consumer(address, base_directory, path="a"):
    return read_object(open_bucket(address, base_directory, probe_path="probe"), path)


def stub_aws_responses(monkeypatch, get_response):
    """Stub boto3's HTTP requests with `get_response`, which maps a request to a status, headers and body."""
    real_create_aws_session = environment.create_aws_session

    def build_response(request, **_):
        status, headers, body = get_response(request)
        return AWSResponse(request.url, status, headers, urllib3.HTTPResponse(io.BytesIO(body), preload_content=False))

    def create_stubbed_session():
        session = real_create_aws_session()
        session.events.register("before-send", build_response)
        return session

    monkeypatch.setattr(environment, "create_aws_session", create_stubbed_session)


def set_dummy_aws_credentials(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")


@pytest.mark.parametrize("bucket", ["local", "s3"], indirect=True)
def test_put_conditional_requires_current_etag(bucket):
    bucket.put_conditional("a/b", b"one", etag=None)
    first_etag = bucket.get_etag("a/b")
    bucket.put_conditional("a/b", b"two", etag=first_etag)
    for outdated_etag in (None, first_etag):
        with pytest.raises(WriteConflictError):
            bucket.put_conditional("a/b", b"three", etag=outdated_etag)
    assert read_object(bucket, "a/b") == b"two"


@pytest.mark.parametrize("bucket", ["local", "s3"], indirect=True)
def test_delete_is_idempotent(bucket):
    bucket.put("a/b", b"one")
    bucket.delete("a/b")
    bucket.delete("a/b")
    assert bucket.get_etag("a/b") is None


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.parametrize("quirk", ["lost response", "unquoted etag"])
def test_put_conditional_tolerates_nonstandard_store_behaviour(bucket, quirk):
    bucket.put("object", b"old")
    etag = bucket.get_etag("object")
    real_put_object = bucket._client.put_object

    def put_object(**request):
        if quirk == "lost response":
            real_put_object(**request)  # the call below is boto3's retry
        elif '"' in request["IfMatch"]:
            request["IfMatch"] = "no match"
        real_put_object(**request)

    bucket._client.put_object = put_object
    bucket.put_conditional("object", b"new", etag=etag)
    with pytest.raises(WriteConflictError):
        bucket.put_conditional("object", b"newer", etag=etag)
    assert bucket.read("object", max_bytes=10) == b"new"


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_list_objects_follows_pages(bucket):
    for path in ("a/1", "a/2", "a/3", "ab"):
        bucket.put(path, b"data")
    listing = list(bucket.list_objects(bucket.get_key("a/"), page_size=2))
    assert [info.key for info in listing] == [bucket.get_key(path) for path in ("a/1", "a/2", "a/3")]
    assert {info.size for info in listing} == {4}
    assert bucket.list_paths("a") == ["1", "2", "3"]


def test_check_bucket_creates_nothing_in_new_workspace(tmp_path):
    operations.check_bucket(Workspace.from_path(tmp_path / "new"))
    assert snapshot_directory(tmp_path) == {}


def test_check_bucket_leaves_no_s3_object(seaweed, s3_bucket, tmp_path):
    operations.check_bucket(Provider.create(tmp_path, s3_bucket.url).workspace)
    assert seaweed.create_client().list_objects_v2(Bucket=s3_bucket.name)["KeyCount"] == 0


def test_check_bucket_rejects_directory_below_file(tmp_path):
    assert_check_bucket_fails(Provider.create(tmp_path, "hoplite.toml/bucket"), "Not a directory")


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [("s3://models", "Cannot reach"), ("s3://", "'s3://' does not name"), ("gs://models", "Unsupported.*gs://models")],
)
def test_check_bucket_rejects_unusable_url(tmp_path, url, expected_message):
    with reserve_refusing_endpoint() as endpoint:
        assert_check_bucket_fails(Provider.create(tmp_path, url, endpoint), expected_message)


def test_check_bucket_times_out_on_unresponsive_endpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "_CONNECT_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert_check_bucket_fails(Provider.create(tmp_path, "s3://models", endpoint), "Cannot reach.*timeout")


def test_check_bucket_and_publish_do_not_create_missing_bucket(seaweed, s3_bucket, tmp_path):
    provider = Provider.create(tmp_path, "s3://misspelt/prefix", s3_bucket.endpoint)
    assert_check_bucket_fails(provider, "misspelt.*does not exist")
    with pytest.raises(BucketError, match=r"misspelt.*does not exist"):
        operations.publish_workspace(provider.workspace)
    assert "misspelt" not in [bucket["Name"] for bucket in seaweed.create_client().list_buckets()["Buckets"]]


def test_check_bucket_reports_wrong_credentials(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert_check_bucket_fails(Provider.create(tmp_path, s3_bucket.url, s3_bucket.endpoint), "AWS_SECRET_ACCESS_KEY")


def test_check_bucket_rejects_store_ignoring_preconditions(tmp_path):
    stored_paths = set()

    class UnconditionalHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def send_success_response(self, body=b""):
            self.send_response(200)
            self.send_header("ETag", '"constant"')
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.send_success_response(b"<ListBucketResult/>")

        def do_HEAD(self):
            self.send_success_response()

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            stored_paths.add(self.path)
            self.send_success_response()

        def do_DELETE(self):
            stored_paths.remove(self.path)
            self.send_success_response()

    with serve_http(UnconditionalHandler) as endpoint:
        assert_check_bucket_fails(Provider.create(tmp_path, "s3://models", endpoint), "If-Match")
    assert not stored_paths


def test_check_bucket_without_boto3_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with reserve_refusing_endpoint() as endpoint:
        assert_check_bucket_fails(Provider.create(tmp_path, "s3://models", endpoint), r"hoplite-antivirus\[s3\]")


def test_pull_without_credentials_reads_only_public_bucket(seaweed, s3_bucket, tmp_path, monkeypatch):
    urls = {"public": seaweed.ensure_bucket(PUBLIC_BUCKET).url, "private": s3_bucket.url}
    stores = {}
    for visibility, url in urls.items():
        # The endpoint is only in AWS_ENDPOINT_URL.
        provider = Provider.create(tmp_path / f"{visibility}-workspace", url)
        provider.add_release()
        stores[visibility] = provider.invite_consumer(tmp_path / visibility)
        assert Invitation.read(stores[visibility].invitation_file).bucket.endpoint_url == seaweed.endpoint
    isolate_from_aws(monkeypatch)
    assert updater.pull_releases(stores["public"]) == [NAME]
    with pytest.raises(BucketError, match="refused access"):
        updater.pull_releases(stores["private"])


@pytest.mark.parametrize(("setting", "expected_trailer"), [(None, None), ("when_supported", b"x-amz-checksum-crc32")])
def test_put_sends_checksum_trailer_only_if_configured(monkeypatch, setting, expected_trailer):
    trailers = []

    def record_trailer(request):
        trailers.append(request.headers.get("X-Amz-Trailer"))
        return 200, {}, b""

    stub_aws_responses(monkeypatch, record_trailer)
    if setting:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    with reserve_refusing_endpoint() as endpoint:
        tls_endpoint = endpoint.replace("http", "https")  # boto3 adds trailers only over TLS
        S3Bucket(BucketAddress(url="s3://models", endpoint_url=tls_endpoint)).put("a", b"one")
    assert trailers == [expected_trailer]


def test_s3_bucket_without_region_follows_redirect(tmp_path, monkeypatch):
    def redirect_to_region(request):
        if ".eu-west-1." in request.url:
            return 200, {"ETag": '"etag"'}, b"one" if request.method == "GET" else b""
        return 301, {"x-amz-bucket-region": "eu-west-1"}, b"<Error><Code>PermanentRedirect</Code></Error>"

    stub_aws_responses(monkeypatch, redirect_to_region)
    resolved_address = S3Bucket(BucketAddress(url="s3://models")).address
    assert resolved_address.endpoint_url is None
    assert read_object(S3Bucket(resolved_address), "a") == b"one"
    assert read_as_consumer(resolved_address, tmp_path) == b"one"


def test_open_bucket_signs_requests_after_anonymous_400(tmp_path, monkeypatch):
    with serve_http(R2Handler) as endpoint:
        address = BucketAddress(url="s3://models", endpoint_url=endpoint, region="auto")
        with pytest.raises(AccessDeniedError, match="AWS_ACCESS_KEY_ID"):
            read_as_consumer(address, tmp_path)
        set_dummy_aws_credentials(monkeypatch)
        assert read_as_consumer(address, tmp_path) == b"one"


def test_s3_bucket_reports_signed_400_as_wrong_region(tmp_path, monkeypatch):
    set_dummy_aws_credentials(monkeypatch)
    with serve_http(R2Handler) as endpoint, pytest.raises(BucketError, match=r"HTTP 400 .* region"):
        read_as_consumer(BucketAddress(url="s3://models", endpoint_url=endpoint, region="mars"), tmp_path)


def test_http_bucket_follows_redirect_and_caps_retry_after(tmp_path, monkeypatch):
    sleeps_s = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=sleeps_s.append))

    class RedirectingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/a":
                self.send_response(301)
            else:
                self.send_response(200 if sleeps_s else 503)
            self.send_header("Location", "/moved/a")
            self.send_header("Retry-After", "7200")
            self.end_headers()
            self.wfile.write(self.path.encode())

    with serve_http(RedirectingHandler) as url:
        assert read_as_consumer(BucketAddress(url=url), tmp_path) == b"/moved/a"
    assert sleeps_s == [10]
