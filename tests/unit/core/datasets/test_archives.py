import gzip
import lzma
import random
import tarfile
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from hoplite_core.datasets import archives, source_files, sources
from hoplite_core.errors import HopliteError
from tests.support.datasets import (
    build_dataset,
    list_samples,
    make_empty_files,
    make_image_bytes,
    make_image_files,
    open_paths,
    write_source,
)

PETS = make_image_files("pets/cat", "pets/dog")


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.tar.zst"])
def test_archive_in_any_order_produces_same_dataset_as_directory(tmp_path, name):
    expected, _ = build_dataset(tmp_path, write_source(tmp_path / "directory", PETS))
    actual, _ = build_dataset(tmp_path, write_source(tmp_path / name, dict(reversed(PETS.items()))))
    assert actual.version == expected.version
    assert actual.test.paths == expected.test.paths


@pytest.mark.parametrize(
    ("free_bytes", "max_ratio", "is_copied"), [(2**30, 999, True), (100, 999, False), (2**30, 1, False)]
)
def test_list_archive_entries_decompresses_xz_once_within_limits(
    tmp_path, monkeypatch, free_bytes, max_ratio, is_copied
):
    monkeypatch.setattr(archives.shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    monkeypatch.setattr(archives, "_MAX_TEMPORARY_COPY_RATIO", max_ratio)
    with ExitStack() as exit_stack:
        entries = list(archives.list_archive_entries(write_source(tmp_path / "a.tar.xz", PETS), exit_stack))
        with mock.patch("lzma.LZMAFile.read", autospec=True, side_effect=lzma.LZMAFile.read) as lzma_read:
            assert {entry.name: entry.open().read() for entry in entries} == PETS
    assert lzma_read.called != is_copied


def test_open_sources_reads_xz_in_place_if_temporary_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_MAX_TEMPORARY_COPY_RATIO", 999)
    monkeypatch.setattr(archives.tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    assert list_samples(write_source(tmp_path / "a.tar.xz", PETS)).keys() == PETS.keys()


def test_open_sources_merges_archives_in_directory(tmp_path):
    write_source(tmp_path / "cats.zip", make_empty_files("one/cat/a.png"))
    write_source(tmp_path / "more" / "dogs.tar.gz", make_empty_files("./two/dog/a.png"))
    assert list_samples(tmp_path) == {
        "cats.zip/one/cat/a.png": ("cat", None),
        "more/dogs.tar.gz/two/dog/a.png": ("dog", None),
    }


def test_open_sources_reads_zip_names_from_powershell_and_macos(tmp_path):
    archive = write_source(tmp_path / "a.zip", make_empty_files("cat\\a.png", "cafXX/a.png"))
    archive.write_bytes(archive.read_bytes().replace(b"XX", "é".encode()))  # UTF-8 without the UTF-8 flag
    assert list_samples(archive) == {"cat/a.png": ("cat", None), "café/a.png": ("café", None)}


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize("member_name", ["../cat/out.png", "/cat/out.png", "./../../cat/out.png"])
def test_open_sources_never_writes_member_with_path_traversal(tmp_path, name, member_name):
    files = make_image_files("cat", "dog") | {member_name: make_image_bytes(99)}
    archive = write_source(tmp_path / "in" / name, files)
    assert list_samples(archive)["cat/out.png"] == ("cat", None)
    build_dataset(tmp_path / "in", archive)
    assert list(tmp_path.rglob("out.png")) == []


def test_ingest_rejects_symlink_in_tar(tmp_path):
    (tmp_path / "private.png").write_bytes(make_image_bytes(99))
    with tarfile.open(write_source(tmp_path / "a.tar", PETS), "a") as archive:
        link = tarfile.TarInfo("pets/cat/link.png")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path / "private.png")
        archive.addfile(link)
    _, rejected = build_dataset(tmp_path, tmp_path / "a.tar")
    assert list(rejected) == ["pets/cat/link.png"]
    assert rejected["pets/cat/link.png"].startswith("unreadable: links")


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz", "a.tar.zst"])
@pytest.mark.parametrize("length", [0, 2048, 2100])  # in a plain tar: nothing, two whole members, part of a header
def test_open_sources_rejects_truncated_archive(tmp_path, name, length):
    archive = write_source(tmp_path / name, PETS)
    archive.write_bytes(archive.read_bytes()[:length])
    with pytest.raises(HopliteError, match=f"{name} .*truncated"):
        list_samples(archive)


def test_ingest_rejects_only_corrupt_zip_member(tmp_path):
    archive = write_source(tmp_path / "a.zip", PETS)
    content = bytearray(archive.read_bytes())
    content[150] ^= 0xFF
    archive.write_bytes(content)
    _, rejected = build_dataset(tmp_path, archive)
    assert list(rejected) == ["pets/cat/0.png"]


@pytest.mark.parametrize(
    ("module", "limit_name", "expected_message"),
    [(archives, "MAX_UNPACKED_BYTES", r"a\.zip .* GiB"), (sources, "MAX_FILES", "23 files")],
)
def test_open_sources_rejects_archive_over_limit(tmp_path, monkeypatch, module, limit_name, expected_message):
    monkeypatch.setattr(module, limit_name, 23)
    with pytest.raises(HopliteError, match=expected_message):
        list_samples(write_source(tmp_path / "a.zip", PETS))


def test_ingest_rejects_oversized_member(tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "MAX_IMAGE_BYTES", 1000)
    files = PETS | {"pets/cat/big.png": make_image_bytes(99, (30, 30, 3))}
    _, rejected = build_dataset(tmp_path, write_source(tmp_path / "a.zip", files))
    assert list(rejected) == ["pets/cat/big.png"]
    assert "MiB" in rejected["pets/cat/big.png"]


@pytest.mark.parametrize(
    ("member_type", "declared_size", "expected_message"),
    [
        (tarfile.REGTYPE, 2**40, "256 GiB"),
        (tarfile.REGTYPE, 2**31, "200 times"),
        (tarfile.REGTYPE, -512, "-512 bytes"),
        (tarfile.GNUTYPE_LONGNAME, 2**32, "4,294,967,296 bytes"),
        (tarfile.XHDTYPE, 2**32, "4,294,967,296 bytes"),
    ],
)
def test_open_sources_rejects_tar_by_declared_size(tmp_path, member_type, declared_size, expected_message):
    info = tarfile.TarInfo("cat/big.png")
    info.type = member_type
    info.size = declared_size
    headers = tarfile.TarInfo("cat/a.png").tobuf() + info.tobuf(tarfile.GNU_FORMAT)
    write_source(tmp_path, {"a.tar.gz": gzip.compress(headers + bytes(10240))})
    with pytest.raises(HopliteError, match=expected_message):
        list_samples(tmp_path / "a.tar.gz")


def test_open_sources_counts_ignored_files_as_tar_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_TAR_ENTRIES", 30)
    ignored_files = {f".git/{index}": b"" for index in range(7)}
    with pytest.raises(HopliteError, match="30 entries"):
        list_samples(write_source(tmp_path / "a.tar", PETS | ignored_files))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_open_sources_with_random_bit_flip_raises_or_loads_intact_images(tmp_path, name):
    files = make_image_files("cat", "dog", count=2)
    archive = write_source(tmp_path / name, files)
    original = archive.read_bytes()
    generator = random.Random(0)
    error_count = 0
    for _ in range(200):
        content = bytearray(original)
        content[generator.randrange(min(len(original), 4096))] ^= 1 << generator.randrange(8)
        archive.write_bytes(content)
        try:
            with open_paths(archive, for_training=False) as source_index:
                loaded = {sample.path: sample.load() for sample in source_index.samples}
        except HopliteError:
            error_count += 1
            continue
        if name != "a.tar":  # a plain tar has no CRC
            assert loaded.items() <= files.items()
    assert error_count > 50
