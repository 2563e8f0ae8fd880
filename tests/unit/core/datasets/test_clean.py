import pickle
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.issues import CleaningReport
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from hoplite_core.images.decode import read_image
from hoplite_core.images.types import ImageSize
from tests.support.cleaning import BLANK_PNG, clean_files, get_issue_kinds, get_splits
from tests.support.datasets import (
    build_dataset,
    get_image_by_path,
    get_split_by_path,
    make_image_bytes,
    make_image_files,
    make_random_pixels,
    open_paths,
    write_source,
)
from tests.support.images import encode_image

PETS = make_image_files("cat", "dog")
TRAINING_PETS = make_image_files("train/cat", "train/dog")
GRAYSCALE_PETS = make_image_files("cat", "dog", shape=(8, 8))


def build_from_files(directory, files):
    return build_dataset(directory, write_source(directory / "source", files))


def encode_flat_image(value, spread=0):
    return encode_image(Image.fromarray(value + make_random_pixels(value) % (spread + 1)))


def test_dataset_pixels_equal_read_image(tmp_path):
    # Large files are decoded in other threads, and each result must still be matched to its own path.
    files = PETS | {
        f"cat/large{index}.bmp": make_image_bytes(index, (120, 100 + index, 3), "BMP") for index in range(30, 40)
    }
    files["dog/gray.jpg"] = make_image_bytes(40, (50, 9), "JPEG")
    files["dog/alpha.png"] = make_image_bytes(41, (20, 30, 4))
    source = write_source(tmp_path / "source", files)

    dataset, _ = build_dataset(tmp_path, source, size=ImageSize(12, 16))

    images = get_image_by_path(dataset)
    assert images.keys() == files.keys()
    for path, (_, image) in images.items():
        assert np.array_equal(image, read_image(source / path, dataset.shape))


def test_clean_dataset_rejects_only_unreadable_files(tmp_path):
    unreadable = {
        "cat/cut.png": make_image_bytes(99, (200, 200, 3))[:-100],
        "cat/empty.jpg": b"",
        "dog/notes.txt": b"Woof",
        "fox/only.png": b"",
    }
    dataset, rejected = build_from_files(tmp_path, PETS | unreadable)
    assert dataset.classes == ("cat", "dog")
    assert get_image_by_path(dataset).keys() == PETS.keys()
    assert list(rejected) == list(unreadable)
    assert all(reason.startswith("unreadable: ") for reason in rejected.values())


def test_clean_dataset_retains_test_file_of_duplicate_in_train_and_test(tmp_path):
    files = TRAINING_PETS | {"test/cat/other.bmp": make_image_bytes(0, file_format="BMP")}
    dataset, rejected = build_from_files(tmp_path, files)
    assert dataset.test.paths == ("test/cat/other.bmp",)
    assert rejected == {"train/cat/0.png": "duplicate of test/cat/other.bmp"}


def test_clean_dataset_rejects_both_files_of_label_conflict(tmp_path):
    dataset, rejected = build_from_files(tmp_path, PETS | {"dog/x.png": make_image_bytes(0)})
    assert len(get_image_by_path(dataset)) == 23
    assert rejected == {
        "cat/0.png": "label conflict: the same pixels as dog/x.png, under the labels 'cat', 'dog'",
        "dog/x.png": "label conflict: the same pixels as cat/0.png, under the labels 'cat', 'dog'",
    }


def test_clean_dataset_retains_and_flags_test_file_of_label_conflict(tmp_path):
    result = clean_files(tmp_path, TRAINING_PETS | {"test/dog/x.png": make_image_bytes(0)})
    assert [(record.path, record.label) for record in result.records["test"]] == [("test/dog/x.png", "dog")]
    assert get_issue_kinds(result.report.rejected) == {"train/cat/0.png": "label conflict"}
    assert get_issue_kinds(result.report.flagged) == {"test/dog/x.png": "label conflict"}


def test_clean_dataset_rejects_blanks_except_in_test_split_and_blank_class(tmp_path):
    files = make_image_files("train/cat") | {
        "train/cat/white.png": encode_flat_image(255),
        "train/cat/black.png": encode_flat_image(0, spread=3),
        "train/cat/dark.png": encode_flat_image(1, spread=10),
        "test/cat/red.png": BLANK_PNG,
        **{f"train/empty/{value}.png": encode_flat_image(value) for value in range(100, 104)},
    }
    report = clean_files(tmp_path, files, side=8).report
    assert get_issue_kinds(report.rejected) == {"train/cat/black.png": "blank", "train/cat/white.png": "blank"}
    assert get_issue_kinds(report.flagged) == {"test/cat/red.png": "blank"}
    (warning,) = report.warnings
    assert "'empty' are blank" in warning

    report.write(tmp_path / "cleaning.json")
    assert asdict(CleaningReport.read(tmp_path / "cleaning.json")) == asdict(report)


def test_clean_dataset_flags_training_image_moved_to_test_directory(tmp_path):
    source = write_source(tmp_path / "source", PETS | make_image_files("test/cat", start=50))
    table = SplitTable()
    dataset, _ = build_dataset(tmp_path, source, table=table)
    path = next(path for path in dataset.train.paths if path.startswith("cat"))
    (source / path).rename(source / "test" / path)

    with open_paths(source) as source_index:
        result = clean_dataset(ingest_images(source_index, ImageSize(8, 8), tmp_path / "ingested"), table)

    assert get_splits(result)[f"test/{path}"] == "train"
    assert [issue.path for issue in result.report.flagged] == [f"test/{path}"]


def test_clean_dataset_preserves_splits_after_change_of_size_channels_format_and_label(tmp_path):
    table = SplitTable()
    before, _ = build_dataset(tmp_path, write_source(tmp_path / "first", GRAYSCALE_PETS), table=table)
    source = write_source(tmp_path / "second", make_image_files("even", "odd", start=50))
    new_paths = {}
    for number, path in enumerate(GRAYSCALE_PETS):
        new_paths[path] = f"{'odd' if number % 2 else 'even'}/{number}.bmp"
        Image.fromarray(make_random_pixels(number, (8, 8))).convert("RGB").save(source / new_paths[path])

    after, _ = build_dataset(tmp_path, source, table=table, size=ImageSize(16, 16))

    assert before.shape == (1, 8, 8)
    assert after.shape == (3, 16, 16)
    new_splits = get_split_by_path(after)
    assert {path: new_splits[new_paths[path]] for path in GRAYSCALE_PETS} == get_split_by_path(before)


def test_clean_dataset_warns_about_emptied_class(tmp_path):
    (warning,) = clean_files(tmp_path, PETS | {"fox/1.png": b"", "fox/2.png": BLANK_PNG[:40]}).report.warnings
    assert "'fox'" in warning


def test_check_trainable_reports_rejected_file_if_dataset_is_empty(tmp_path):
    with pytest.raises(HopliteError, match=r"rejected 24 .*cat/0.png \(unreadable"):
        build_from_files(tmp_path, dict.fromkeys(PETS, b""))


def test_check_trainable_rejects_dataset_too_small_for_four_splits(tmp_path):
    with pytest.raises(HopliteError, match="too small"):
        build_from_files(tmp_path, make_image_files("cat", "dog", count=3))


def test_dataset_version_depends_on_pixels_and_labels_but_not_paths(tmp_path):
    def compute_version(name, files):
        dataset, _ = build_from_files(tmp_path / name, files)
        return dataset.version

    original = compute_version("original", PETS)
    assert compute_version("nested", {f"wrapper/{path}": content for path, content in PETS.items()}) == original
    assert compute_version("replaced", PETS | {"cat/0.png": make_image_bytes(99)}) != original
    swapped = PETS | {"cat/0.png": make_image_bytes(12), "dog/12.png": make_image_bytes(0)}
    assert compute_version("swapped", swapped) != original


def test_part_is_memory_mapped_and_supports_take_and_pickle(tmp_path):
    dataset, _ = build_from_files(tmp_path, PETS)
    train = dataset.train
    assert isinstance(train.images.base, np.memmap)
    assert len(train) == 16
    assert len(train.take(slice(3))) == 3
    subset = pickle.loads(pickle.dumps(dataset)).train.take([5, 0])
    assert len(subset) == 2
    for field in ("images", "labels", "groups", "paths", "hashes"):
        assert np.array_equal(getattr(subset, field), np.array(getattr(train, field))[[5, 0]])


def test_content_hash_is_frozen(tmp_path):
    """Existing split tables are keyed by this hash."""
    dataset, _ = build_from_files(tmp_path, PETS | {"test/cat/a.pgm": b"P5 2 1 255 AB"})
    assert dataset.test.hashes == ("3a31bec36145773155a975b3bcd03ae1",)
