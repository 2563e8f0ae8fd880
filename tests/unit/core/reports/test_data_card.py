import base64
import json
import re

import numpy as np
import pytest

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.overrides import Decision
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from hoplite_core.images.decode import decode_image, resize_image
from hoplite_core.images.types import ImageShape
from hoplite_core.reports.data_card import write_data_card
from tests.support.cleaning import BLANK_PNG, clean_files, encode_smooth_image, make_smooth_files
from tests.support.datasets import make_image_files
from tests.support.pages import ParsedPage


def parse_card(directory):
    return ParsedPage((directory / "card.html").read_bytes())


def decode_thumbnails(page):
    """Return the alt text and the decoded image of each thumbnail."""
    return [
        (attributes["alt"], decode_image(base64.b64decode(attributes["src"].partition(",")[2])))
        for attributes in page.attributes
        if "src" in attributes
    ]


def parse_class_table(directory):
    """Return the cells of the card's class table, for each row below the header."""
    table = (directory / "card.html").read_text().partition('<table class="classes">')[2].partition("</table>")[0]
    return [re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row) for row in table.split("<tr>")[2:]]


def make_duplicated_classes(class_count):
    """Return one image and an exact duplicate of it for each class."""
    files = make_image_files(*map(str, range(class_count)), count=1)
    return files | {path.replace(".png", "x.png"): content for path, content in files.items()}


def test_write_data_card_has_statistics_and_duplicate_alongside_original(tmp_path):
    files = make_smooth_files("cat", count=20) | make_smooth_files("dog", count=4, start=20)
    files |= {"fox/empty.png": b"", "dog/blank.png": BLANK_PNG, "cat/x.png": encode_smooth_image(0)}

    summary = write_data_card(clean_files(tmp_path, files), tmp_path, "pets")

    assert json.loads((tmp_path / "card.json").read_bytes()) == json.loads(json.dumps(summary))
    assert [list(row.values()) for row in summary["by_class"]] == [
        ["cat", 13, 2, 2, 3, 1],
        ["dog", 1, 1, 1, 1, 1],
        ["fox", 0, 0, 0, 0, 0],
    ]
    assert summary["imbalance"] == {"ratio": 13, "largest": "cat", "smallest": "dog"}
    assert summary["kinds"] == {kind: {"rejected": 1, "suspects": 0} for kind in ("blank", "duplicate", "unreadable")}
    thumbnails = decode_thumbnails(parse_card(tmp_path))
    assert [alt_text for alt_text, _ in thumbnails] == ["A sample"] * 7 + ["dog/blank.png", "cat/x.png", "cat/0.png"]
    expected = resize_image(decode_image(encode_smooth_image(0)), ImageShape(3, 32, 32))
    assert np.array_equal(np.asarray(dict(thumbnails)["cat/0.png"]).transpose(2, 0, 1), expected)


def test_write_data_card_escapes_names_and_is_self_contained(tmp_path):
    label = "<b onclick=x>{{ 7*7 }}&amp;"
    path = f'{label}/"><script src=x>.png'
    files = make_smooth_files(label, "dog", count=4) | {path: encode_smooth_image(4)}

    write_data_card(clean_files(tmp_path, files, decisions=[Decision("<iframe>", "keep")]), tmp_path, "</title><svg>")

    page = parse_card(tmp_path)
    for name in (label, path, "</title><svg>"):
        assert name in page.text
    assert path in dict(decode_thumbnails(page))
    assert page.tags.isdisjoint({"script", "iframe", "svg", "link"})
    assert not any("onclick" in attributes for attributes in page.attributes)
    assert all(url.startswith(("data:image/png;", "#")) for url in page.urls)


def test_write_data_card_truncates_only_html_page(tmp_path):
    summary = write_data_card(clean_files(tmp_path, make_duplicated_classes(120), side=96), tmp_path, "many")

    thumbnails = decode_thumbnails(parse_card(tmp_path))
    assert len(thumbnails) == 100 + 2 * 12
    assert {image.size for _, image in thumbnails} == {(64, 64)}
    assert len(summary["by_class"]) == 120
    assert len(summary["rejected"]) == 120
    assert len((tmp_path / "findings.csv").read_bytes().splitlines()) == 1 + 120


def test_write_data_card_shows_error_of_empty_dataset(tmp_path):
    result = clean_files(tmp_path, {"cat/0.png": b"", "dog/1.png": b""})
    with pytest.raises(HopliteError) as error:
        result.check_trainable()

    summary = write_data_card(result, tmp_path, "empty")

    assert summary["warnings"][0] == str(error.value)
    assert str(error.value) in parse_card(tmp_path).text


@pytest.mark.parametrize("class_count", [2, 104])
def test_write_data_card_totals_include_unreadable_files(tmp_path, class_count):
    files = make_duplicated_classes(class_count) | {f"0/empty{index}.png": b"" for index in range(3)}

    summary = write_data_card(clean_files(tmp_path, files), tmp_path, "pets")

    *rows, totals = ([int(cell or 0) for cell in row[1:6]] for row in parse_class_table(tmp_path))
    assert totals[-1] == len(summary["rejected"]) == class_count + 3
    assert np.sum(rows, 0).tolist() == totals


def test_write_data_card_counts_image_with_two_issues_once(tmp_path):
    def flag_image_twice(assigned, collector):
        record, _ = assigned.images[0]
        for kind in ("wrong label", "shortcut"):
            collector.flag(record, kind, kind)
        return set()

    ingested = clean_files(tmp_path, make_smooth_files("cat", "dog", count=4)).ingested
    write_data_card(clean_dataset(ingested, SplitTable(), screener=flag_image_twice), tmp_path, "pets")

    assert re.search(r"Flagged (\d+)", parse_card(tmp_path).text)[1] == "1"


def test_write_data_card_without_screening_names_every_class(tmp_path):
    summary = write_data_card(clean_files(tmp_path, make_smooth_files("cat", "dog", count=4)), tmp_path, "pets")

    assert "2 of 2 classes. cat, dog." in parse_card(tmp_path).text
    assert summary["screened"] is False
    assert summary["unscreened_classes"] == ["cat", "dog"]
