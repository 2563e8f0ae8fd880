import gzip
from pathlib import Path

import numpy as np
import pytest

from hoplite_core.datasets.source_summary import SourceSummary, summarize_sources
from hoplite_core.errors import HopliteError
from tests.support.datasets import (
    build_dataset,
    encode_idx,
    encode_npz,
    get_image_by_path,
    get_rejection_reasons,
    list_samples,
    make_image_files,
    make_random_pixels,
    write_source,
)

COLOR_IMAGES = make_random_pixels(0, (24, 3, 8, 10))
GRAYSCALE_IMAGES = COLOR_IMAGES[:, :1]
LABELS = np.arange(24) % 2 * 8 + 2
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def assert_dataset_contains(dataset, file, images):
    images_by_path = get_image_by_path(dataset)
    assert dataset.classes == ("2", "10")
    assert [images_by_path[f"{file}#{index}"][0] for index in range(24)] == [str(label) for label in LABELS]
    assert np.array_equal([images_by_path[f"{file}#{index}"][1] for index in range(24)], images)


@pytest.mark.parametrize(
    ("stored_images", "expected"),
    [
        pytest.param(COLOR_IMAGES, COLOR_IMAGES, id="NCHW"),
        pytest.param(COLOR_IMAGES.transpose(0, 2, 3, 1), COLOR_IMAGES, id="NHWC"),
        pytest.param(np.asfortranarray(COLOR_IMAGES), COLOR_IMAGES, id="Fortran order"),
        pytest.param(COLOR_IMAGES / 255, COLOR_IMAGES, id="float64"),
        pytest.param((COLOR_IMAGES / 255).astype(np.float16), COLOR_IMAGES, id="float16"),
        pytest.param((COLOR_IMAGES / 255 - 3e-8).astype(">f4"), COLOR_IMAGES, id="big-endian with rounding noise"),
        pytest.param(GRAYSCALE_IMAGES[:, 0], GRAYSCALE_IMAGES, id="NHW"),
        pytest.param(GRAYSCALE_IMAGES, GRAYSCALE_IMAGES, id="N1HW"),
        pytest.param(GRAYSCALE_IMAGES.transpose(0, 2, 3, 1), GRAYSCALE_IMAGES, id="NHW1"),
        pytest.param(GRAYSCALE_IMAGES.repeat(3, 1), GRAYSCALE_IMAGES, id="grayscale as RGB"),
    ],
)
def test_npz_reads_each_axis_order_and_dtype(tmp_path, stored_images, expected):
    write_source(tmp_path, {"a.npz": encode_npz(images=stored_images, labels=LABELS)})
    assert_dataset_contains(build_dataset(tmp_path, tmp_path / "a.npz")[0], "a.npz", expected)


@pytest.mark.parametrize("labels", [LABELS[:, None], LABELS.astype(float), LABELS.astype(str), LABELS.astype(bytes)])
def test_npz_reads_each_label_dtype_inside_archive(tmp_path, labels):
    archive = write_source(tmp_path / "a.tar.gz", {"a.npz": encode_npz(images=COLOR_IMAGES, labels=labels)})
    assert_dataset_contains(build_dataset(tmp_path, archive)[0], "a.npz", COLOR_IMAGES)


@pytest.mark.parametrize("keys", [("x", "y"), ("X", "Y"), ("data", "target"), ("imgs", "label"), ("arr_0", "arr_1")])
def test_npz_reads_alternative_keys(tmp_path, keys):
    write_source(tmp_path, {"a.npz": encode_npz(**dict(zip(keys, [COLOR_IMAGES, np.eye(11)[LABELS]], strict=True)))})
    assert_dataset_contains(build_dataset(tmp_path, tmp_path / "a.npz")[0], "a.npz", COLOR_IMAGES)


@pytest.mark.parametrize(
    ("image_key", "label_key"), [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}X", "{}Y"), ("{}_set_x", "{}_set_y")]
)
def test_npz_reads_pair_of_arrays_for_each_split(tmp_path, image_key, label_key):
    slices_by_split = {"train": slice(0, 20), "val": slice(20, 22), "test": slice(22, 24)}
    arrays = {label_key.format(name): LABELS[indices, None] for name, indices in slices_by_split.items()}
    arrays |= {image_key.format(name): COLOR_IMAGES[indices] for name, indices in slices_by_split.items()}
    dataset, _ = build_dataset(tmp_path, write_source(tmp_path / "s", {"a.npz": encode_npz(**arrays, mean=[0.5])}))
    assert dataset.test.paths == tuple(f"a.npz/{image_key.format('test')}#{index}" for index in range(2))
    assert dataset.test.labels.tolist() == [0, 1]
    assert len(dataset.validation.labels) == 2
    assert np.array_equal(dataset.test.images, COLOR_IMAGES[22:])


def test_npz_reports_images_without_labels(tmp_path):
    source = write_source(tmp_path, {"a.npz": encode_npz(x_train=COLOR_IMAGES, y_train=LABELS, x_test=COLOR_IMAGES)})
    assert get_rejection_reasons(source) == {"a.npz/x_test": "no label: these images have no label array"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npz(a=COLOR_IMAGES, b=LABELS), "'a', 'b'"),
        (encode_npz(x_train=COLOR_IMAGES, y_test=LABELS), "'x_train', 'y_test'"),
        (encode_npz(x=COLOR_IMAGES, images=COLOR_IMAGES, y=LABELS), "both 'x' and 'images'"),
        (encode_npz(images=np.full((24, 8, 8), 255.0), labels=LABELS), "from 255 to 255"),
        (encode_npz(images=np.full((24, 8, 8), np.nan), labels=LABELS), "from nan"),
        (encode_npz(images=COLOR_IMAGES.astype(np.int64), labels=LABELS), "dtype int64"),
        (encode_npz(images=COLOR_IMAGES.astype(object), labels=LABELS), "dtype object"),
        (encode_npz(images=COLOR_IMAGES, labels=LABELS.astype(object)), "arrays of numbers or strings"),
        (encode_npz(images=COLOR_IMAGES.reshape(24, -1), labels=LABELS), r"shape \(24, 240\)"),
        (encode_npz(images=COLOR_IMAGES[..., :3], labels=LABELS), r"shape \(24, 3, 8, 3\)"),
        (encode_npz(images=COLOR_IMAGES, labels=LABELS[:20]), "24 images but 20 labels"),
        (encode_npz(images=COLOR_IMAGES, labels=np.tri(24)), "a one-hot row with a single 1"),
        (encode_npz(images=COLOR_IMAGES, labels=LABELS / 3), "'labels'.* neither integers nor names"),
        (b"<html>", "corrupt or truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_npz_rejects_invalid_file_before_ingest(tmp_path, content, message):
    with pytest.raises(HopliteError, match=message):
        summarize_sources(["a.npz"], write_source(tmp_path, {"a.npz": content}))


def test_npz_fails_ingest_on_later_out_of_range_floats(tmp_path):
    images = COLOR_IMAGES / 255
    images[7] *= 255
    with pytest.raises(HopliteError, match=r"image 7 of .*a\.npz: .* from 0 to 253"):
        build_dataset(tmp_path, write_source(tmp_path / "s", {"a.npz": encode_npz(images=images, labels=LABELS)}))


def make_idx_files(
    prefix="train", separator="-", suffix="", compress=bytes, images=GRAYSCALE_IMAGES[:, 0], labels=LABELS
):
    return {
        f"{prefix}-images{separator}idx3-ubyte{suffix}": compress(encode_idx(images)),
        f"{prefix}-labels{separator}idx1-ubyte{suffix}": compress(encode_idx(labels)),
    }


@pytest.mark.parametrize("name", ["s", "s.zip", "s.tar.gz"])
@pytest.mark.parametrize(
    "files",
    [
        pytest.param(make_idx_files(), id="plain"),
        pytest.param(make_idx_files(separator="."), id="dotted"),
        pytest.param(make_idx_files(suffix=".gz", compress=gzip.compress), id="gzipped"),
        pytest.param(make_idx_files(suffix=".gz"), id="decompressed by a browser"),
        pytest.param(make_idx_files() | make_idx_files(suffix=".gz", compress=gzip.compress), id="both"),
    ],
)
def test_idx_reads_plain_and_gzipped_files(tmp_path, name, files):
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / name, files))
    assert_dataset_contains(dataset, next(iter(files)), GRAYSCALE_IMAGES)
    assert rejected == {}


def test_idx_preserves_test_split_order_of_separate_sources(tmp_path):
    test_images = make_random_pixels(1, (24, 8, 10))
    files = make_idx_files() | make_idx_files("t10k", images=test_images)
    write_source(tmp_path, files)
    dataset, _ = build_dataset(tmp_path, *(tmp_path / name for name in files))
    assert np.array_equal(dataset.test.images[:, 0], test_images)


@pytest.mark.parametrize(
    ("changed_files", "message"),
    [
        ({"train-labels-idx1-ubyte": encode_idx(LABELS)[:-1]}, "count of 24"),
        ({"train-images-idx3-ubyte": encode_idx(GRAYSCALE_IMAGES[:, 0])[:-1]}, "ends in image 23 of 24"),
        ({"train-images-idx3-ubyte": b"\0\0"}, "ends in its header"),
        ({"train-images-idx3-ubyte": b"<html>"}, "not an IDX file"),
        ({"train-labels-idx1-ubyte": b"\0\0\x08\x01\xff\xff\xff\xff"}, "the limit is 2,000,000"),
        ({"t10k-images-idx3-ubyte": encode_idx(GRAYSCALE_IMAGES[:, 0])}, "no matching labels-idx1-ubyte"),
        (make_image_files("previews", count=1), "IDX files .* a directory of images"),
    ],
)
def test_idx_rejects_invalid_files(tmp_path, changed_files, message):
    with pytest.raises(HopliteError, match=message):
        build_dataset(tmp_path, write_source(tmp_path / "s", make_idx_files() | changed_files))


def test_open_sources_merges_sources_with_different_layouts(tmp_path):
    write_source(tmp_path, {"test.npz": encode_npz(images=COLOR_IMAGES[:1], labels=[10])})
    directory_source = write_source(tmp_path / "s", {"2/a.png": b"", "10/b.png": b""})
    expected = {"2/a.png": ("2", None), "10/b.png": ("10", None), "test.npz#0": ("10", "test")}
    assert list_samples(directory_source, tmp_path / "test.npz") == expected


@pytest.mark.skipif(not FASHION_MNIST_DIRECTORY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_summarize_sources_reads_debian_fashion_mnist():
    summary = summarize_sources([str(FASHION_MNIST_DIRECTORY)], FASHION_MNIST_DIRECTORY)
    assert summary == SourceSummary(tuple("0123456789"), 70_000)
