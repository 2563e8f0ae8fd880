import os

import pytest

from hoplite_core.datasets.source_summary import SourceSummary, summarize_sources
from hoplite_core.datasets.sources import check_sources, fingerprint_sources
from hoplite_core.errors import HopliteError
from tests.support.datasets import make_image_files, write_source


@pytest.mark.parametrize("missing", ["pest", "", "~nobody-at-all", "x" * 300])
def test_check_sources_names_missing_source(tmp_path, missing):
    (tmp_path / "pets").mkdir()
    with pytest.raises(HopliteError, match=f"{missing}' does not exist.*digits"):
        check_sources(["pets", "digits", missing], tmp_path)


def test_summarize_sources_accepts_undecodable_images_and_writes_nothing(tmp_path):
    write_source(tmp_path / "pets", dict.fromkeys(make_image_files("cat", "dog"), b"no image"))
    paths_before = sorted(tmp_path.rglob("*"))
    assert summarize_sources(["pets", str(tmp_path / "pets")], tmp_path) == SourceSummary(("cat", "dog"), 24)
    assert sorted(tmp_path.rglob("*")) == paths_before


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({}, "is empty"),
        ({"data.h5": b"HDF"}, "'data.h5'. Expected.*GTSRB"),
        (make_image_files("cat", "dog", count=3), "too small"),
    ],
)
def test_summarize_sources_rejects_unusable_source(tmp_path, files, expected_message):
    with pytest.raises(HopliteError, match=expected_message):
        summarize_sources(["."], write_source(tmp_path, files))


def test_fingerprint_sources_ignores_hidden_files_and_source_name(tmp_path):
    source = write_source(tmp_path / "source", {"cat/a.png": b"one", "cat/b.png": b"two"})
    expected = fingerprint_sources(["source"], tmp_path)
    write_source(source, {".DS_Store": b""})
    source.rename(tmp_path / "moved")
    assert fingerprint_sources(["moved"], tmp_path) == expected


def test_fingerprint_sources_changes_with_every_modification(tmp_path):
    image_path = write_source(tmp_path / "source", {"cat/a.png": b"one", "cat/b.png": b"two"}) / "cat/a.png"
    original_status = image_path.stat()

    def rewrite_and_restore_mtime():
        while image_path.stat().st_ctime_ns == original_status.st_ctime_ns:  # file system clocks are coarse
            image_path.write_bytes(b"1ne")
            os.utime(image_path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))

    fingerprints = {fingerprint_sources(["source"], tmp_path)}
    for modify in (rewrite_and_restore_mtime, image_path.unlink, image_path.touch):
        modify()
        fingerprints.add(fingerprint_sources(["source"], tmp_path))
    assert len(fingerprints) == 4
