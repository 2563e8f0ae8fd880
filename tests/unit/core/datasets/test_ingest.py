import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hoplite_core.datasets import decode_pool, ingest
from hoplite_core.datasets.ingest import IngestResult, ingest_images
from hoplite_core.delivery.inference.inputs import iter_batches, to_unit_range
from hoplite_core.errors import HopliteError
from hoplite_core.images.batch import read_and_hash_images
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape, ImageSize
from tests.support.datasets import (
    build_dataset,
    encode_npz,
    get_image_by_path,
    make_image_bytes,
    make_image_files,
    make_random_pixels,
    open_paths,
    write_source,
)
from tests.support.images import (
    ADOBE_RGB,
    DISPLAY_P3,
    HEIC,
    NEUTRAL_CMYK,
    encode_image,
    make_exif_orientation,
    make_grayscale_tiff,
    make_photo,
)

SIZE = ImageSize(8, 8)
PETS = make_image_files("cat", "dog", count=50)
PHOTO = make_photo(803, 601)
MIXED_FORMATS = {
    "cat/phone.jpg": encode_image(PHOTO, "JPEG", quality=95, icc_profile=DISPLAY_P3, exif=make_exif_orientation(6)),
    "cat/progressive.JPG": encode_image(PHOTO, "JPEG", progressive=True),
    "cat/stereo.mpo": encode_image(PHOTO, "MPO", save_all=True, append_images=[PHOTO]),
    "cat/cmyk.jpg": encode_image(PHOTO.convert("CMYK"), "JPEG", icc_profile=NEUTRAL_CMYK),
    "cat/jpeg.png": encode_image(PHOTO.convert("L"), "JPEG"),
    "dog/adobe.tif": encode_image(make_photo(120, 100), "TIFF", icc_profile=ADOBE_RGB, exif=make_exif_orientation(8)),
    "dog/float.tif": make_grayscale_tiff(np.float32([-2, 0, 5])),
    "dog/uint16.png": encode_image(Image.fromarray(make_random_pixels(0, (9, 9)) * np.uint16(257))),
    "dog/tiny.png": make_image_bytes(3, (12, 16, 3)),
    "dog/alpha.png": make_image_bytes(1, (20, 30, 4)),
    **{
        f"dog/small.{file_format}": make_image_bytes(2, (16, 12, 3), file_format)
        for file_format in ("JPEG", "GIF", "WEBP", "AVIF", "BMP", "PPM")
    },
}
INGEST_UNTIL_KILLED = """
import os, signal, sys
from pathlib import Path
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.sources import open_sources
from hoplite_core.images.types import ImageSize

def kill_after_last_image(completed, total):
    if completed == total:
        os.kill(os.getpid(), signal.SIGKILL)

with open_sources([sys.argv[1]], Path()) as source_index:
    ingest_images(source_index, ImageSize(128, 128), Path(sys.argv[2]), on_progress=kill_after_last_image)
"""


def ingest_source(source, directory, size=SIZE, **options):
    with open_paths(source) as source_index:
        return ingest_images(source_index, size, directory, **options)


def read_records_and_pixels(ingested):
    """Return each record with its pixels, and without its offset, which depends on earlier ingests."""
    images = ingested.read_images(ingested.records, ImageShape(3, *ingested.size))
    return [
        (record._replace(offset=0), image.tobytes()) for record, image in zip(ingested.records, images, strict=True)
    ]


def get_cache_file_sizes(directory):
    return {path.name: path.stat().st_size for path in directory.iterdir() if path.suffix != ".json"}


@pytest.fixture
def count_decodes(tmp_path, monkeypatch):
    """A function that ingests a source into `tmp_path / "ingested"` and returns the number of decoded images.

    It also asserts that the result equals that of an ingest into an empty directory.
    """
    decoded = []

    def record_and_decode_image(batch, **options):
        decoded.extend(batch)
        return read_and_hash_images(batch, **options)

    def count_decodes(source, **options):
        expected = ingest_source(source, Path(tempfile.mkdtemp(dir=tmp_path)), **options)
        decoded.clear()
        actual = ingest_source(source, tmp_path / "ingested", **options)
        assert IngestResult.open(actual.directory) == actual
        assert read_records_and_pixels(actual) == read_records_and_pixels(expected)
        assert actual.rejected == expected.rejected
        assert get_cache_file_sizes(actual.directory) == get_cache_file_sizes(expected.directory)
        return len(decoded)

    monkeypatch.setattr(ingest, "read_and_hash_images", record_and_decode_image)
    return count_decodes


@pytest.mark.parametrize(
    ("shape", "preprocessing"),
    [(ImageShape(3, 12, 16), None), (ImageShape(1, 64, 64), None), (ImageShape(3, 8, 8), ResizeAndCrop(10, (8, 8)))],
)
def test_ingest_images_matches_consumer_inputs(tmp_path, shape, preprocessing):
    source = write_source(tmp_path / "source", MIXED_FORMATS)
    size = ImageSize(shape.height, shape.width)
    channels = 1 if shape.channels == 1 else None

    ingested = ingest_source(source, tmp_path / "ingested", size, channels=channels, preprocessing=preprocessing)

    assert {record.path for record in ingested.records} == MIXED_FORMATS.keys()
    for record, pixels in zip(ingested.records, ingested.read_images(ingested.records, shape), strict=True):
        path = source / record.path
        with Image.open(path) as opened:
            original_size = opened.size
            inputs = [path, str(path), path.read_bytes(), opened, opened]
            for consumer_pixels in next(iter_batches(inputs, shape, preprocessing, len(inputs))):
                assert np.array_equal(consumer_pixels, to_unit_range(pixels)), record.path
            assert opened.size == original_size


@pytest.mark.parametrize("color_mode", [None, "CMYK", "P"])
def test_dataset_has_one_channel_only_if_all_pixels_are_grayscale(tmp_path, color_mode):
    files = make_image_files("cat", "dog", start=50, shape=(8, 8))
    expected = {}
    for number, mode in enumerate(["1", "L", "LA", "P", "RGB", "CMYK", "I;16"]):
        gray = make_random_pixels(number, (8, 8))
        if mode == "1":
            gray = gray // 128 * 255
        image = Image.fromarray(gray * np.uint16(257)) if mode == "I;16" else Image.fromarray(gray).convert(mode)
        path = f"cat/{number}.IMG"
        files[path] = encode_image(image, "TIFF" if mode == "CMYK" else "PNG")
        expected[path] = gray[None]
    if color_mode:
        rgb = make_random_pixels(99) // 128 * 255
        files["dog/x.tif"] = encode_image(Image.fromarray(rgb).convert(color_mode), "TIFF")
        expected = {path: pixels.repeat(3, 0) for path, pixels in expected.items()}
        expected["dog/x.tif"] = rgb.transpose(2, 0, 1)

    dataset, _ = build_dataset(tmp_path, write_source(tmp_path / "source", files))

    images = get_image_by_path(dataset)
    for path, expected_pixels in expected.items():
        _, pixels = images[path]
        assert np.array_equal(pixels, expected_pixels), path


def test_ingest_images_continues_after_unreadable_files(tmp_path):
    cases = [
        ("cat/a.jpg", MIXED_FORMATS["cat/phone.jpg"][:-2000], "truncated"),
        ("cat/b.jpg", b"", "not an image"),
        ("cat/c.jpg", b"", "not an image"),
        ("cat/d.heic", HEIC, "HEIC"),
        ("cat/e.ppm", b"P6 99999 99999 255 ", "80,000,000 pixels"),
        ("cat/f.png", b"deleted after listing", "No such file|broken link"),
    ]
    source = write_source(tmp_path / "source", PETS | {path: content for path, content, _ in cases})
    with open_paths(source) as source_index:
        (source / "cat/f.png").unlink()
        ingested = ingest_images(source_index, SIZE, tmp_path / "ingested")

    assert {record.path for record in ingested.records} == PETS.keys()
    for issue, (path, _, expected_reason) in zip(ingested.rejected, cases, strict=True):
        assert issue.path == path
        assert re.match(f"unreadable: .*({expected_reason})", issue.reason)


@pytest.mark.parametrize("name", ["source", "source.zip", "source.tar.gz"])
def test_ingest_images_decodes_only_new_image(tmp_path, count_decodes, name):
    assert count_decodes(write_source(tmp_path / name, PETS)) == 100
    assert count_decodes(tmp_path / name) == 0
    assert count_decodes(write_source(tmp_path / name, {"cat/new.png": make_image_bytes(999)} | PETS)) == 1


def test_ingest_images_reuses_reordered_array_rows(tmp_path, count_decodes):
    def write_array(numbers, shape=(8, 8, 3)):
        images = np.stack([make_random_pixels(number).reshape(shape) for number in numbers])
        return write_source(tmp_path / "source", {"set.npz": encode_npz(images=images, labels=np.array(numbers) % 2)})

    assert count_decodes(write_array(range(100))) == 100
    assert count_decodes(write_array(range(100, -1, -1))) == 1
    assert count_decodes(write_array(range(100), shape=(2, 32, 3))) == 100


def test_ingest_images_reuses_renamed_relabelled_and_archived_files(tmp_path, count_decodes):
    count_decodes(write_source(tmp_path / "source", PETS))
    moved = {
        f"{label}/x{index}.png": content for index, content in enumerate(PETS.values()) for label in ("ant", "bee")
    }
    assert count_decodes(write_source(tmp_path / "other.zip", moved)) == 0


def test_ingest_images_detects_change_with_same_name_size_and_mtime(tmp_path, count_decodes):
    source = write_source(tmp_path / "source", PETS | {"cat/x.bmp": make_image_bytes(500, file_format="BMP")})
    count_decodes(source)
    path = source / "cat/x.bmp"
    original_status = path.stat()
    path.write_bytes(make_image_bytes(501, file_format="BMP"))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert path.stat().st_size == original_status.st_size
    assert count_decodes(source) == 1


def test_ingest_images_applies_new_icc_profile_despite_same_content_hash(tmp_path, count_decodes):
    source = write_source(tmp_path / "source", PETS | {"cat/x.jpg": encode_image(PHOTO, "JPEG")})
    count_decodes(source)
    write_source(source, {"cat/x.jpg": encode_image(PHOTO, "JPEG", icc_profile=ADOBE_RGB)})
    assert count_decodes(source) == 1


@pytest.mark.parametrize(
    "options", [{"size": ImageSize(4, 16)}, {"channels": 1}, {"preprocessing": ResizeAndCrop(9, (8, 8))}]
)
def test_ingest_images_decodes_all_after_settings_change(tmp_path, count_decodes, options):
    source = write_source(tmp_path / "source", PETS)
    count_decodes(source)
    assert count_decodes(source, **options) == 100


@pytest.mark.parametrize("package", ["pillow", "hoplite-antivirus"])
def test_ingest_images_decodes_all_after_upgrade(tmp_path, count_decodes, monkeypatch, package):
    source = write_source(tmp_path / "source", PETS)
    count_decodes(source)
    get_installed_version = ingest.version
    monkeypatch.setattr(ingest, "version", lambda name: "99" if name == package else get_installed_version(name))
    assert count_decodes(source) == 100


def test_ingest_images_evicts_removed_images(tmp_path, count_decodes):
    def write_images(start):
        rgb_files = make_image_files("cat", "dog", count=5, start=start)
        grayscale_files = make_image_files("fox", count=3, start=start, shape=(8, 8))
        return write_source(tmp_path / f"source{start}", rgb_files | grayscale_files)

    assert [count_decodes(write_images(start)) for start in (0, 2, 4, 0)] == [13, 4, 4, 7]


def test_ingest_images_resumes_after_kill(tmp_path, count_decodes):
    size = ImageSize(128, 128)
    count_decodes(write_source(tmp_path / "small", make_image_files("cat", "dog", count=5)), size=size)
    source = write_source(tmp_path / "large", PETS)

    process = subprocess.run([sys.executable, "-c", INGEST_UNTIL_KILLED, source, tmp_path / "ingested"], check=False)

    assert process.returncode == -signal.SIGKILL
    with pytest.raises(HopliteError, match="did not finish"):
        IngestResult.open(tmp_path / "ingested")
    assert count_decodes(source, size=size) <= 22  # the write buffer of 1 MiB holds 21 images


@pytest.mark.parametrize(
    ("corrupt", "expected_decodes"),
    [
        pytest.param(lambda cache: cache[:-1], 1, id="truncated"),
        pytest.param(lambda cache: cache[:-300] + bytes(300), 2, id="zeroed-tail"),
        pytest.param(lambda cache: cache[:-50] + bytes([cache[-50] ^ 1]) + cache[-49:], 1, id="bit-flip"),
        pytest.param(lambda cache: cache + bytes(1000), 0, id="appended-zeros"),
        pytest.param(lambda cache: cache[:10], 100, id="partial-header"),
    ],
)
def test_ingest_images_discards_corrupt_entries_and_temporary_files(tmp_path, count_decodes, corrupt, expected_decodes):
    source = write_source(tmp_path / "source", PETS)
    count_decodes(source)
    cache_path = tmp_path / "ingested" / "pixels.bin"
    cache_path.write_bytes(corrupt(cache_path.read_bytes()))
    write_source(cache_path.parent, {"pixels.draft": b"partial cache", ".0123.draft": b"partial index"})
    assert count_decodes(source) == expected_decodes


@pytest.mark.parametrize("is_cached", [False, True])
def test_ingest_images_reports_progress_for_every_sample(tmp_path, is_cached):
    source = write_source(tmp_path / "source", PETS | {"cat/empty.png": b"", "dog/copy.png": make_image_bytes(0)})
    if is_cached:
        ingest_source(source, tmp_path / "ingested")
    calls = []
    ingest_source(source, tmp_path / "ingested", on_progress=lambda *arguments: calls.append(arguments))
    assert calls == [(completed, 102) for completed in range(1, 103)]


def test_ingest_images_returns_same_result_with_worker_processes(tmp_path, monkeypatch):
    source = write_source(tmp_path / "source", PETS | MIXED_FORMATS | {"cat/5bad.png": b"?"})
    expected = ingest_source(source, tmp_path / "one-process", ImageSize(128, 128))
    monkeypatch.setattr(decode_pool, "_MIN_FILES_FOR_PROCESSES", 0)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)

    actual = ingest_source(source, tmp_path / "two-processes", ImageSize(128, 128))

    assert replace(actual, directory=expected.directory) == expected
    assert read_records_and_pixels(actual) == read_records_and_pixels(expected)
