import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hoplite_core.datasets.overrides import Decision, read_decisions
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from hoplite_core.reports.data_card import encode_findings_csv
from tests.support.cleaning import (
    BLANK_PNG,
    clean_files,
    encode_smooth_image,
    get_issue_kinds,
    get_labels,
    get_splits,
    make_smooth_files,
    parse_image_number,
)

PETS = make_smooth_files("cat", "dog", count=6)
PETS_WITH_CONFLICT = PETS | {"dog/x.png": encode_smooth_image(0)}
TEST_IMAGE_AND_COPIES = {
    "test/cat/50.png": encode_smooth_image(50),
    "train/cat/50-same.png": encode_smooth_image(50),
    "train/cat/50-near.png": encode_smooth_image(50, "jpeg"),
    "train/dog/50-other.png": encode_smooth_image(50, "brighter"),
}


def parse_decisions(directory, content):
    path = directory / "decisions.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_decisions(path)


def edit_findings(directory, result, action_by_path):
    """Apply `action_by_path` to the findings.csv of `result`, change the delimiter, and parse the decisions."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=";")
    for path, action, *other_cells in csv.reader(io.StringIO(encode_findings_csv(result).decode("utf-8-sig"))):
        writer.writerow([path, action_by_path.get(path, action), *other_cells])
    return parse_decisions(directory, text.getvalue())


@pytest.mark.parametrize("content", ["", "path,decision\n"])
def test_read_decisions_without_rows(tmp_path, content):
    assert parse_decisions(tmp_path, content) == []


def test_clean_dataset_applies_keep_drop_and_relabel(tmp_path):
    content = "path,decision,new_label\ncat/blank.png,keep\ncat/1.png,drop\ncat/2.png,relabel,dog\ncat/3.png,,\n"
    result = clean_files(tmp_path, PETS | {"cat/blank.png": BLANK_PNG}, decisions=parse_decisions(tmp_path, content))
    (issue,) = result.report.rejected
    assert issue.path == "cat/1.png"
    assert issue.reason == "decision: dropped by decisions.csv, line 3"
    assert [get_labels(result)[f"cat/{name}.png"] for name in ("blank", 2, 3)] == ["cat", "dog", "cat"]
    assert result.report.flagged == []
    assert result.report.warnings == []


@pytest.mark.parametrize(
    ("decision", "kept_path", "expected_label", "expected_rejected"),
    [
        (Decision("dog/x.png", "keep"), "dog/x.png", "dog", {"cat/0.png": "label conflict"}),
        (Decision("dog/x.png", "drop"), "cat/0.png", "cat", {"dog/x.png": "decision"}),
        (Decision("dog/x.png", "relabel", "cat"), "dog/x.png", "cat", {"cat/0.png": "duplicate"}),
    ],
)
def test_decision_resolves_label_conflict(tmp_path, decision, kept_path, expected_label, expected_rejected):
    result = clean_files(tmp_path, PETS_WITH_CONFLICT, decisions=[decision])
    assert get_labels(result)[kept_path] == expected_label
    assert get_issue_kinds(result.report.rejected) == expected_rejected
    assert result.report.flagged == []
    assert result.report.warnings == []


def test_drop_and_relabel_do_not_change_splits(tmp_path):
    table = SplitTable()
    expected = get_splits(clean_files(tmp_path, PETS, table))
    clean_files(tmp_path, PETS, table, [Decision(path, "drop") for path in PETS if path.startswith("cat")])
    swaps = [Decision(path, "relabel", "dog" if path.startswith("cat") else "cat") for path in PETS]
    assert get_splits(clean_files(tmp_path, PETS, table, swaps)) == expected


@pytest.mark.parametrize(
    ("decisions", "expected_warning"),
    [
        ([Decision("cat/missing.png", "drop")], "no image cat/missing.png"),
        ([Decision("cat/empty.png", "keep")], "cat/empty.png remains rejected (unreadable: "),
        ([Decision("cat/1.png", "relabel", "fox")], "no class 'fox'. Set new_label to one of 'cat', 'dog'"),
        ([Decision("cat/1.png", "drop", id="px00")], "cat/1.png no longer matches the id"),
        ([Decision("cat/0.png", "keep"), Decision("dog/x.png", "keep")], "cat/0.png remains rejected (label conflict"),
    ],
)
def test_inapplicable_decision_only_warns(tmp_path, decisions, expected_warning):
    files = PETS_WITH_CONFLICT | {"cat/empty.png": b""}
    result = clean_files(tmp_path, files, decisions=decisions)
    assert get_labels(result) == get_labels(clean_files(tmp_path, files))
    assert len(result.report.warnings) == len(decisions)
    assert expected_warning in result.report.warnings[0]
    assert repr(decisions[0].action) in result.report.warnings[0]


@settings(max_examples=30)
@given(
    st.dictionaries(
        st.sampled_from(list(TEST_IMAGE_AND_COPIES)),
        st.sampled_from([("keep", ""), ("drop", ""), ("relabel", "dog"), ("relabel", "cat")]),
    )
)
def test_decisions_never_admit_copy_of_held_out_image_to_training(tmp_path_factory, choices):
    files = make_smooth_files("train/cat", "train/dog", count=4) | TEST_IMAGE_AND_COPIES
    decisions = [Decision(path, action, new_label) for path, (action, new_label) in choices.items()]

    result = clean_files(tmp_path_factory.mktemp("leakage"), files, decisions=decisions)

    kept = {path: split for path, split in get_splits(result).items() if parse_image_number(path) == 50}
    is_test_image_dropped = Decision("test/cat/50.png", "drop") in decisions
    assert kept == ({} if is_test_image_dropped else {"test/cat/50.png": "test"})
    inapplicable = [
        decision for decision in decisions if decision.path.startswith("train") and decision.action != "drop"
    ]
    assert len(result.report.warnings) == len(inapplicable)


def test_findings_csv_decisions_survive_rename_and_appear_in_next_findings(tmp_path):
    files = PETS_WITH_CONFLICT | {"cat/blank.png": BLANK_PNG}
    decisions = edit_findings(tmp_path, clean_files(tmp_path, files), {"dog/x.png": "drop", "cat/blank.png": "keep"})
    renamed_files = {path.replace("/", "/new-"): content for path, content in files.items()}

    result = clean_files(tmp_path, renamed_files, decisions=decisions)

    assert get_issue_kinds(result.report.rejected) == {"dog/new-x.png": "decision"}
    assert result.report.warnings == []
    next_decisions = [(decision.path, decision.action) for decision in edit_findings(tmp_path, result, {})]
    assert next_decisions == [("cat/new-blank.png", "keep"), ("dog/new-x.png", "drop")]


@pytest.mark.parametrize("duplicate_path", ["cat/x.png", "dog/x.png"])
def test_drop_of_deleted_duplicate_does_not_match_original(tmp_path, duplicate_path):
    with_duplicate = clean_files(tmp_path, PETS | {duplicate_path: encode_smooth_image(0)})
    result = clean_files(tmp_path, PETS, decisions=edit_findings(tmp_path, with_duplicate, {duplicate_path: "drop"}))
    assert get_splits(result).keys() == PETS.keys()
    assert len(result.report.warnings) == 1


def test_findings_csv_round_trips_paths_with_formulas_and_spaces(tmp_path):
    duplicates = {
        "=cat/a;=1+1,@b.png": encode_smooth_image(0),
        "=cat/two  spaces .png": encode_smooth_image(1),
        '-dog/\'="é".png': encode_smooth_image(6),
    }
    escaped_paths = ["'=cat/a;'=1+1,'@b.png", "'=cat/two  spaces .png", "'-dog/'=\"é\".png"]
    files = make_smooth_files("=cat", "-dog", count=6) | duplicates
    decisions = edit_findings(tmp_path, clean_files(tmp_path, files), dict.fromkeys(escaped_paths, "drop"))

    result = clean_files(tmp_path, files, decisions=decisions)

    assert get_issue_kinds(result.report.rejected) == dict.fromkeys(duplicates, "decision")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfOur review;;\r\n\r\nDecision;New label;PATH;note\r\n Relabel ;7;001\\0.png;sure\r\n;;;\r\n",
        "path\tdecision\tnew_label\n./001/0.png\tRELABEL\t7.0\n".encode("utf-16"),
    ],
)
def test_read_decisions_accepts_spreadsheet_dialects(tmp_path, content):
    files = make_smooth_files("001", "007", count=4)
    result = clean_files(tmp_path, files, decisions=parse_decisions(tmp_path, content))
    assert get_labels(result)["001/0.png"] == "007"
    assert result.report.warnings == []


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("cat/0.png,drop", "header.*path.*decision"),
        ("path,decision,Decision\ncat/0.png,drop,keep", "column.*decision"),
        ("path,decision\ncat/0.png,delete", "line 2: .*'delete'"),
        ("path,decision\ncat/0.png,?", r"line 2: .*'\?'"),
        ("path,decision\ncat/0.png,relabel", "line 2: .*relabel.*new_label"),
        ("path,decision,new_label\ncat/0.png,,dog", "line 2: new_label is 'dog'"),
        ("path,decision\n,drop", "line 2: path and id"),
        ("path,decision\ncat/0.png,drop\ncat/0.png,keep", "line 2 .*line 3 .*cat/0.png"),
    ],
)
def test_invalid_decisions_file_raises(tmp_path, content, expected_message):
    with pytest.raises(HopliteError, match=expected_message):
        clean_files(tmp_path, PETS, decisions=parse_decisions(tmp_path, content))
