"""Snapshots of the keys and column orders in a hoplite's data directory, which later versions must still read."""

import json

import pytest

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.issues import CleaningReport
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.images.types import ImageSize
from hoplite_core.reports.data_card import write_data_card
from tests.support.datasets import make_image_bytes, make_image_files, write_source

ISSUE_KEYS = ["path", "reason", "kind", "hash", "other_path", "other_hash"]
FIRST_IMAGE_HASH = "aaa92cc01f2c9adf4fbaca5ae8197557"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    files = make_image_files("cat", "dog") | {"cat/copy.png": make_image_bytes(0), "dog/empty.png": b""}
    source = write_source(directory / "source", files)
    with open_sources([str(source)], directory) as source_index:
        ingested = ingest_images(source_index, ImageSize(6, 8), directory / "ingested")
    split_table = SplitTable()
    result = clean_dataset(ingested, split_table)
    result.write(directory / "dataset")
    result.report.write(directory / "cleaning.json")
    split_table.write(directory / "splits.csv")
    write_data_card(result, directory / "card", "pets")
    return directory


def read_json(path):
    return json.loads(path.read_bytes())


def test_cleaning_json_has_expected_keys(data_directory):
    report = read_json(data_directory / "cleaning.json")
    assert list(report) == ["rejected", "suspects", "warnings", "screened", "known_poison", "unscreened_classes"]
    assert list(report["rejected"][0]) == ISSUE_KEYS


def test_cleaning_json_round_trip_preserves_every_value(tmp_path):
    stored = {
        "rejected": [{key: f"rejected {key}" for key in ISSUE_KEYS}],
        "suspects": [{key: f"flagged {key}" for key in ISSUE_KEYS}],
        "warnings": ["warning"],
        "screened": True,
        "known_poison": {"ab": "poison: trigger"},
        "unscreened_classes": ["cat"],
    }
    (tmp_path / "stored.json").write_text(json.dumps(stored))
    CleaningReport.read(tmp_path / "stored.json").write(tmp_path / "rewritten.json")
    assert read_json(tmp_path / "rewritten.json") == stored


def test_cleaning_json_without_unscreened_classes_is_readable(tmp_path):
    stored = {"rejected": [], "suspects": [], "warnings": [], "screened": True, "known_poison": {"ab": "poison: mark"}}
    (tmp_path / "stored.json").write_text(json.dumps(stored))
    CleaningReport.read(tmp_path / "stored.json").write(tmp_path / "rewritten.json")
    assert read_json(tmp_path / "rewritten.json") == stored | {"unscreened_classes": []}


def test_card_json_has_expected_keys(data_directory):
    card = read_json(data_directory / "card/card.json")
    assert list(card) == [
        *("classes", "kept", "splits", "shape", "by_class", "rejected_without_class", "imbalance", "kinds"),
        *("rejected", "suspects", "suspect_image_count", "screened", "unscreened_classes", "warnings"),
    ]
    assert card["shape"] == {"channels": 3, "height": 6, "width": 8}
    assert list(card["by_class"][0]) == ["name", "train", "validation", "gate", "test", "rejected"]
    assert list(card["imbalance"]) == ["ratio", "largest", "smallest"]
    assert card["kinds"]["duplicate"] == {"rejected": 1, "suspects": 0}
    assert list(card["rejected"][0]) == ISSUE_KEYS


def test_dataset_index_has_expected_keys_and_row_order(data_directory):
    index = read_json(data_directory / "dataset/index.json")
    assert list(index) == ["classes", "shape", "version", "pixel_ranges", "train", "validation", "gate", "test"]
    assert index["shape"] == [3, 6, 8]
    assert index["pixel_ranges"] == {"uint16": None, "other": None}
    assert [0, 11, "cat/0.png", FIRST_IMAGE_HASH] in index["train"]


def test_ingest_index_has_expected_keys_and_row_order(data_directory):
    index = read_json(data_directory / "ingested/index.json")
    assert list(index) == ["size", "classes", "records", "rejected", "channels", "pixel_ranges", "desaturated_count"]
    assert index["size"] == [6, 8]
    assert index["records"][0] == ["cat/0.png", "cat", None, "", FIRST_IMAGE_HASH, 3, 65]
    ((path, reason),) = index["rejected"]
    assert path == "dog/empty.png"
    assert reason.startswith("unreadable: ")


@pytest.mark.parametrize(
    ("name", "expected_header"),
    [
        ("splits.csv", "pixel_hash,split,track,signature"),
        ("card/findings.csv", "path,decision,new_label,id,status,kind,class,reason"),
    ],
)
def test_csv_file_has_expected_header(data_directory, name, expected_header):
    assert (data_directory / name).read_text(encoding="utf-8-sig").splitlines()[0] == expected_header
