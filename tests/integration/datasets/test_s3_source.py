import stat
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.datasets import s3_source
from hoplite_core.datasets.s3_source import S3Source
from hoplite_core.datasets.source_summary import summarize_sources
from hoplite_core.datasets.sources import check_sources, fingerprint_sources, open_sources
from hoplite_core.errors import HopliteError
from hoplite_core.storage.s3 import ObjectInfo
from hoplite_core.utils.progress import forward_progress
from tests.support.datasets import list_samples, make_image_bytes, make_image_files, write_source
from tests.support.delivery import reserve_refusing_endpoint, serve_http
from tests.support.progress import collect_progress
from tests.support.seaweed import isolate_from_aws

PETS = make_image_files("train/cat", "train/dog", "test/cat", count=2)
KEYS = st.lists(st.sampled_from(["a", "b", "..", ".", "", "\\", "~"]), min_size=1, max_size=5).map("/".join)


class SourceBucket:
    """A SeaweedFS bucket with a source under the prefix `pets/`."""

    def __init__(self, client, name):
        self._client = client
        self._name = name
        self.root_url = f"s3://{name}"
        self.url = f"{self.root_url}/pets"
        self.downloaded_keys = []

    def put_files(self, files, prefix="pets/"):
        for name, content in files.items():
            self._client.put_object(Bucket=self._name, Key=prefix + name, Body=content)

    def delete_file(self, name):
        self._client.delete_object(Bucket=self._name, Key=f"pets/{name}")


@pytest.fixture
def bucket(seaweed, s3_bucket, tmp_path, monkeypatch):
    bucket = SourceBucket(seaweed.create_client(), s3_bucket.name)
    iter_object_chunks = s3_source._SourceBucket.iter_object_chunks

    def record_download(self, info):
        bucket.downloaded_keys.append(info.key)
        return iter_object_chunks(self, info)

    monkeypatch.setattr(s3_source._SourceBucket, "iter_object_chunks", record_download)
    monkeypatch.setattr(s3_source, "LIST_PAGE_SIZE", 4)
    monkeypatch.setenv("HOPLITE_CACHE", str(tmp_path / "cache"))
    return bucket


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def mock_bucket(monkeypatch, files, cache_directory):
    """Serve `files` under `pets/` from memory. SeaweedFS stores objects as files, so it cannot hold arbitrary keys."""
    client = SimpleNamespace(meta=SimpleNamespace(endpoint_url=None, region_name=None))
    objects = [ObjectInfo(f"pets/{key}", "etag", len(content)) for key, content in sorted(files.items())]
    bucket_class = s3_source._SourceBucket
    monkeypatch.setattr(bucket_class, "_create_client", lambda *_, **__: client)
    monkeypatch.setattr(bucket_class, "list_objects", lambda *_, **__: iter(objects))
    monkeypatch.setattr(bucket_class, "iter_object_chunks", lambda _, info: [files[info.key.removeprefix("pets/")]])
    monkeypatch.setenv("HOPLITE_CACHE", str(cache_directory))


def test_open_sources_reads_prefix_like_directory(bucket, tmp_path):
    files = PETS | {"train/café + thé/a b%20#?.png": make_image_bytes(99)}
    bucket.put_files(files | {".DS_Store": b"x", "__MACOSX/train/cat/._0.png": b"x", "empty/": b""})
    bucket.put_files(make_image_files("train/bird", count=1), prefix="pets-old/")
    assert summarize_sources([bucket.url], tmp_path) is None
    assert bucket.downloaded_keys == []

    expected = list_samples(write_source(tmp_path / "pets", files))
    assert list_samples(bucket.url) == expected
    assert list_samples(f"{bucket.url}/") == expected
    assert sorted(bucket.downloaded_keys) == sorted(f"pets/{name}" for name in files)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache/s3").iterdir()] == [0o700]


def test_open_sources_infers_splits_from_prefix_and_archive_names(bucket, tmp_path):
    archive = write_source(tmp_path / "test.zip", make_image_files("cat", count=1, start=4))
    bucket.put_files(
        make_image_files("train/cat", "train/dog", count=2) | {"test.zip": archive.read_bytes()}, prefix=""
    )
    expected = [("cat", "test"), ("cat", "train"), ("cat", "train"), ("dog", "train"), ("dog", "train")]
    assert sorted(list_samples(f"{bucket.root_url}/train", f"{bucket.root_url}/test.zip").values()) == expected
    assert sorted(list_samples(bucket.root_url).values()) == expected


def test_fetch_and_fingerprint_follow_only_changed_objects(bucket, tmp_path):
    bucket.put_files(PETS)
    source = S3Source(bucket.url)
    fingerprints = [fingerprint_sources([bucket.url], tmp_path)]
    directory = source.fetch().path
    bucket.put_files(PETS | {"Thumbs.db": b"x"})
    assert fingerprint_sources([bucket.url], tmp_path) == fingerprints[0]

    changed = {"train/cat/0.png": PETS["train/cat/0.png"][::-1], "train/owl/9.png": make_image_bytes(9)}
    for name, content in changed.items():
        bucket.put_files({name: content})
        fingerprints.append(fingerprint_sources([bucket.url], tmp_path))
    removed = ("test/cat/4.png", "test/cat/5.png")
    for name in removed:
        bucket.delete_file(name)
        fingerprints.append(fingerprint_sources([bucket.url], tmp_path))
    (directory / "train/dog/2.png").write_bytes(b"")
    bucket.downloaded_keys.clear()
    source.fetch()

    assert len(set(fingerprints)) == 5
    assert sorted(bucket.downloaded_keys) == ["pets/train/cat/0.png", "pets/train/dog/2.png", "pets/train/owl/9.png"]
    assert read_files(directory) == {name: content for name, content in (PETS | changed).items() if name not in removed}
    assert not (directory / "test").exists()


def test_fetch_fails_and_preserves_completed_files_if_object_changes(bucket, monkeypatch):
    bucket.put_files(PETS)
    monkeypatch.setattr(s3_source, "_THREAD_COUNT", 1)
    with (
        pytest.raises(HopliteError, match=r"'pets/train/dog/3.png' .* changed"),
        forward_progress(lambda _: bucket.put_files({"train/dog/3.png": b"new"})),
    ):
        S3Source(bucket.url).fetch()
    bucket.downloaded_keys.clear()
    assert read_files(S3Source(bucket.url).fetch().path) == PETS | {"train/dog/3.png": b"new"}
    assert bucket.downloaded_keys == ["pets/train/dog/3.png"]


@pytest.mark.parametrize(("truncated_count", "should_succeed"), [(2, True), (3, False)])
def test_fetch_makes_three_attempts_for_truncated_body(tmp_path, monkeypatch, truncated_count, should_succeed):
    content = b"0123456789"
    listing_entry = b"<Key>pets/a.png</Key><ETag>tag</ETag><Size>10</Size>"
    attempts = []

    class TruncatingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            if "list-type" in self.path:
                body = b"<ListBucketResult><Contents>%b</Contents></ListBucketResult>" % listing_entry
            else:
                attempts.append(self.path)
                self.send_header("Content-Length", str(len(content)))
                body = content[:6] if len(attempts) <= truncated_count else content
            self.end_headers()
            self.wfile.write(body)

    isolate_from_aws(monkeypatch)
    monkeypatch.setenv("HOPLITE_CACHE", str(tmp_path))
    monkeypatch.setattr(s3_source, "CHUNK_BYTES", 2)
    source = S3Source("s3://bucket/pets")
    expectation = nullcontext() if should_succeed else pytest.raises(HopliteError, match="Cannot reach")
    with serve_http(TruncatingHandler) as endpoint, collect_progress() as events:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with expectation:
            source.fetch()

    assert len(attempts) == 3
    assert read_files(source.cache_directory / "files") == ({"pets/a.png": content} if should_succeed else {})
    assert [event.fraction for event in events[:11]] == [0.2, 0.4, 0.6, 0, 0.2, 0.4, 0.6, 0, 0.2, 0.4, 0.6]


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("{root_url}/pet", "no objects in .*/pet'"),
        ("s3://no-such-bucket/pets", "no-such-bucket/pets' .*does not exist"),
        ("s3://", "does not name a bucket"),
    ],
)
def test_check_sources_reports_missing_prefix_or_bucket(bucket, tmp_path, url, expected_message):
    bucket.put_files({"notes.txt": b"x"})
    with pytest.raises(HopliteError, match=expected_message):
        check_sources([url.format(root_url=bucket.root_url)], tmp_path)


def test_open_sources_error_reports_url_instead_of_cache_path(bucket):
    bucket.put_files({"notes.txt": b"x"})
    with pytest.raises(HopliteError, match=f"no labelled images in {bucket.url},"):
        list_samples(bucket.url)


@pytest.mark.parametrize("has_credentials", [True, False])
def test_check_sources_reports_wrong_or_missing_credentials(bucket, tmp_path, monkeypatch, has_credentials):
    bucket.put_files(PETS)
    if has_credentials:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(HopliteError, match=r"refused access.*AWS_ACCESS_KEY_ID"):
        check_sources([bucket.url], tmp_path)


def test_check_sources_reports_unreachable_endpoint(bucket, tmp_path, monkeypatch):
    with reserve_refusing_endpoint() as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(HopliteError, match=f"Cannot reach .*{endpoint}"):
            check_sources([bucket.url], tmp_path)


def test_fetch_checks_limits_before_any_download(bucket, monkeypatch):
    bucket.put_files(PETS)
    monkeypatch.setattr(s3_source.shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(HopliteError, match="HOPLITE_CACHE"):
        list_samples(bucket.url)
    monkeypatch.setattr(s3_source, "MAX_FILES", 5)
    with pytest.raises(HopliteError, match="more than 5 files"):
        list_samples(bucket.url)
    assert bucket.downloaded_keys == []


def test_open_sources_rejects_only_keys_invalid_as_paths(tmp_path, monkeypatch):
    traversal_key = "../../../../../out.png"
    null_byte_key = "train/cat/a\0.png"
    long_key = f"train/cat/{'é' * 128}.png"
    invalid_files = dict.fromkeys([traversal_key, null_byte_key, long_key, "train/dog", "train/dog//2.png"], b"x")
    mock_bucket(monkeypatch, PETS | invalid_files | {"/train/./cat//8.png": b"x", "test": b""}, tmp_path / "cache")

    with open_sources(["s3://bucket/pets"], tmp_path) as source_index:
        assert {sample.path for sample in source_index.samples} == {*PETS, "train/cat/8.png"}
        assert [(issue.path, issue.reason.removeprefix("unreadable: its key ")) for issue in source_index.rejected] == [
            (traversal_key, "points outside its directory"),
            (null_byte_key, "is not a valid file path"),
            (long_key, "is not a valid file path"),
            ("train/dog/2.png", "differs from another only in slashes or dots"),
            ("train/dog", "is also the path of a directory"),
        ]
    assert list(tmp_path.iterdir()) == [tmp_path / "cache"]


def test_open_sources_rejects_prefix_invalid_as_directory_name(tmp_path, monkeypatch):
    mock_bucket(monkeypatch, PETS, tmp_path)
    with pytest.raises(HopliteError, match=r"'\.\.' is not a valid file name"):
        list_samples("s3://bucket/pets/..")


@given(st.lists(st.sets(KEYS, max_size=6), min_size=2, max_size=2))
def test_fetch_with_arbitrary_keys_writes_only_inside_local_copy(tmp_path_factory, key_sets):
    root = tmp_path_factory.mktemp("keys")
    for keys in key_sets:
        files = {key: key.encode() + b"!" for key in {*keys, "kept"}}
        with pytest.MonkeyPatch.context() as monkeypatch:
            mock_bucket(monkeypatch, files, root / "cache")
            directory = S3Source("s3://bucket/pets").fetch().path

        local_files = read_files(directory)
        assert set(local_files.values()) <= set(files.values())
        for path, content in local_files.items():
            key = content.decode().removesuffix("!")
            assert Path(key.lstrip("/")) == Path(path)
        valid_keys = {key for key in files if set(key.split("/")) <= {"a", "b"}}
        assert valid_keys <= {*local_files, *s3_source._list_parent_directories(local_files)}
        outside_names = {path.name for path in root.rglob("*") if path.is_file() and directory not in path.parents}
        assert outside_names <= {"journal", "lock"}
