import os

import pytest

from hoplite_core.datasets.source_summary import SourceSummary, summarize_sources
from hoplite_core.errors import HopliteError
from tests.support.datasets import (
    build_dataset,
    get_image_by_path,
    get_rejection_reasons,
    list_classes,
    list_samples,
    make_empty_files,
    make_image_bytes,
    make_image_files,
    write_source,
)


@pytest.mark.parametrize("wrapper", ["", "download/My Pets/", "test-pets/"])
@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train", "val", "test"),
        ("Training", "Validation", "TEST"),
        ("training_set", "valid", "testSet"),
        ("seg_train/seg_train", "val2017", "seg_test/seg_test"),
        ("traindata", "dev", "TESTIMAGES"),
        ("1_Train", "eval", "3 - Test"),
        ("training", "validation", "evaluation"),
    ],
)
def test_open_sources_infers_splits_from_directory_names(tmp_path, wrapper, train, validation, test):
    cases = [
        (train, "cat", "train"),
        (train, "dog", "train"),
        (validation, "cat", "validation"),
        (test, "dog", "test"),
    ]
    expected = {f"{wrapper}{directory}/{label}/a.png": (label, split) for directory, label, split in cases}
    assert list_samples(write_source(tmp_path, dict.fromkeys(expected, b""))) == expected


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param({"x/y/cat/a.png": ("cat", None), "x/y/dog/a.png": ("dog", None)}, id="wrapped"),
        pytest.param({"test/cat/a.png": ("cat", None), "test/dog/a.png": ("dog", None)}, id="all in test"),
        pytest.param({"bus/a.png": ("bus", None), "train/a.png": ("train", None)}, id="a class named train"),
        pytest.param(
            {"train/bus/a.png": ("bus", "train"), "train/train/a.png": ("train", "train")}
            | {"test/train/a.png": ("train", "test")},
            id="a class named train, with splits",
        ),
        pytest.param(
            {"cat/train/a.png": ("cat", "train"), "dog/train/a.png": ("dog", "train")}
            | {"cat/test/a.png": ("cat", "test")},
            id="class, then split",
        ),
        pytest.param(
            {"cat/a.png": ("cat", None), "dog/a.png": ("dog", None), "test/cat/a.png": ("cat", "test")},
            id="only test is named",
        ),
        pytest.param({"cat/cat/a.png": ("cat", None), "dog/dog/a.png": ("dog", None)}, id="one archive per class"),
        pytest.param({"mask/mask/a.png": ("mask", None), "mask/none/a.png": ("none", None)}, id="named after a class"),
        pytest.param({"cat/images/a.png": ("cat", None), "dog/Images/a.png": ("dog", None)}, id="class, then images"),
        pytest.param({"photos/a.png": ("photos", None), "drawings/a.png": ("drawings", None)}, id="a class of photos"),
    ],
)
def test_open_sources_reads_nested_class_directories(tmp_path, expected):
    assert list_samples(write_source(tmp_path, dict.fromkeys(expected, b""))) == expected


def test_open_sources_infers_splits_and_classes_from_source_names(tmp_path):
    train = write_source(tmp_path / "train", {"cat/1.png": b"", "dog/2.png": b""})
    test = write_source(tmp_path / "pets-test.zip", {"cat/3.png": b""})
    assert list_samples(train, test) == {
        "cat/1.png": ("cat", "train"),
        "dog/2.png": ("dog", "train"),
        "cat/3.png": ("cat", "test"),
    }
    assert list_samples(train / "cat", train / "dog") == {"1.png": ("cat", None), "2.png": ("dog", None)}


@pytest.mark.parametrize("name", ["pets", "pets.zip", "pets.tar.gz"])
def test_open_sources_ignores_hidden_and_system_files(tmp_path, name):
    ignored_paths = [".DS_Store", "cat/._0.png", "__MACOSX/cat/0.png", "cat/.ipynb_checkpoints/0.png", "dog/Thumbs.db"]
    documents = {"README.txt": b"Pets", "docs/licence.txt": b"Free"}
    files = make_image_files("cat", "dog") | dict.fromkeys(ignored_paths, make_image_bytes(99)) | documents
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / name, files))
    assert dataset.classes == ("cat", "dog")
    assert len(get_image_by_path(dataset)) == 24
    assert rejected == {}


@pytest.mark.parametrize("name", ["pets", "pets.zip", "pets.tar.gz"])
def test_open_sources_detects_images_by_content(tmp_path, name):
    files = {f"cat/{index}": make_image_bytes(index) for index in range(6)} | {
        f"dog/{index}.JPG": make_image_bytes(index) for index in range(6, 12)
    }
    dataset, _ = build_dataset(tmp_path, write_source(tmp_path / name, files))
    assert get_image_by_path(dataset).keys() == files.keys()


def test_open_sources_reports_images_outside_class_directories(tmp_path):
    unlabelled = {
        "preview.png": make_image_bytes(97),
        "test/1.png": make_image_bytes(98),
        "predict/predict/1.png": make_image_bytes(99),
    }
    files = make_image_files("train/cat", "train/dog") | unlabelled
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / "pets", files))
    assert dataset.classes == ("cat", "dog")
    assert rejected == dict.fromkeys(unlabelled, "no label: it is not in a class directory")


@pytest.mark.parametrize("directory", ["test/test", "test/images", "test_images"])
def test_open_sources_rejects_unlabelled_test_directory_as_class(tmp_path, directory):
    write_source(tmp_path, make_empty_files("train/cat/1.png", "train/dog/1.png", f"{directory}/1.png"))
    assert list_classes(tmp_path) == ("cat", "dog")
    assert list(get_rejection_reasons(tmp_path)) == [f"{directory}/1.png"]


def test_open_sources_ignores_archive_of_unlabelled_test_images(tmp_path):
    write_source(tmp_path / "train.zip", make_image_files("cat", "dog"))
    write_source(tmp_path / "test.zip", {"1.png": make_image_bytes(99)})
    assert summarize_sources([str(tmp_path)], tmp_path) == SourceSummary(("cat", "dog"), 24)


def test_open_sources_reports_archive_inside_class_directory(tmp_path):
    source = write_source(tmp_path / "pets", make_image_files("cat", "dog"))
    write_source(source / "cat" / "more.zip", {"1.png": make_image_bytes(99)})
    dataset, rejected = build_dataset(tmp_path, source)
    assert dataset.classes == ("cat", "dog")
    assert list(rejected) == ["cat/more.zip"]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["monday/cat", "monday/dog", "tuesday/cat"], "ambiguous.* monday/cat/0.png and tuesday/cat/2.png"),
        (["cat", "cat/kittens", "dog"], "ambiguous.* dog/"),
        (["cat"], "only one class, 'cat'"),
        (["."], r"Found no labelled images .* holds '0.png'"),
        (["train", "test"], "Found no labelled images"),
        (["train/cat", "train/dog", "test/fox"], "no training images, of 'fox'"),
        (["train/cat", "train/dog", "val/Cat"], "no training images, of 'Cat'"),
    ],
)
def test_open_sources_raises_on_invalid_directory_structure(tmp_path, directories, message):
    with pytest.raises(HopliteError, match=message):
        list_samples(write_source(tmp_path, make_image_files(*directories, count=1)))


def test_open_sources_preserves_labels_if_test_class_is_missing_or_empty(tmp_path):
    files = make_image_files("train/a", "train/b", "train/c") | make_image_files("test/c", count=2, start=50)
    source = write_source(tmp_path / "s", files)
    (source / "test" / "b").mkdir()
    dataset, _ = build_dataset(tmp_path, source)
    assert dataset.classes == ("a", "b", "c")
    assert dataset.test.labels.tolist() == [2, 2]


def test_open_sources_sorts_numbered_classes_numerically(tmp_path):
    dataset, _ = build_dataset(tmp_path, write_source(tmp_path / "s", make_image_files("0", "1", "10", "2", count=4)))
    assert dataset.classes == ("0", "1", "2", "10")
    assert all(path.startswith(f"{label}/") for path, (label, _) in get_image_by_path(dataset).items())


def test_open_sources_normalizes_unicode_in_class_names(tmp_path):
    files = make_image_files("train/caf\u00e9", "train/[b] $x", "test/cafe\u0301", count=4)
    assert summarize_sources([str(write_source(tmp_path, files))], tmp_path).classes == ("[b] $x", "caf\u00e9")


def test_open_sources_follows_symlinks_and_skips_cycles_and_pipes(tmp_path):
    source = write_source(tmp_path / "s", make_image_files("cat"))
    (source / "dog").symlink_to(write_source(tmp_path / "external", make_image_files(".", start=50)))
    (source / "cat" / "loop").symlink_to(source)
    (source / "cat" / "broken.png").symlink_to(tmp_path / "missing")
    os.mkfifo(source / "cat" / "pipe.png")
    dataset, rejected = build_dataset(tmp_path, source)
    assert len(get_image_by_path(dataset)) == 24
    assert list(rejected) == ["cat/broken.png", "cat/pipe.png"]


def test_open_sources_ignores_workspace_inside_source(tmp_path):
    write_source(tmp_path, make_image_files("cat", "dog", "workspace/reports") | {"workspace/hoplite.toml": b""})
    assert summarize_sources(["."], tmp_path) == SourceSummary(("cat", "dog"), 24)
