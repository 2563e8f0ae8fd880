import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hoplite_core.datasets.splits import SplitTable
from tests.support.cleaning import (
    VARIANTS,
    clean_files,
    encode_smooth_image,
    get_issue_kinds,
    get_splits,
    make_noisy_copies,
    make_smooth_files,
    make_smooth_image,
    parse_image_number,
)
from tests.support.images import encode_image

PETS = make_smooth_files("cat", "dog")
SPLIT_PETS = make_smooth_files("train/cat", "train/dog") | make_smooth_files("test/cat", "test/dog", count=2, start=50)
# The image number, its variant and its split directory.
FILE_SPECS = st.tuples(
    st.integers(0, 9), st.sampled_from(list(VARIANTS)), st.sampled_from(["train", "train", "train", "val", "test"])
)


def encode_noisy_copies(number, count):
    return [encode_image(Image.fromarray(pixels)) for pixels in make_noisy_copies(make_smooth_image(number), count)]


def make_cluster_files(directory, number):
    return {f"{directory}/copy{index}.png": content for index, content in enumerate(encode_noisy_copies(number, 60))}


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "original"])
def test_clean_dataset_assigns_near_duplicate_to_split_and_group_of_original(tmp_path, variant):
    copies = {
        path.replace(".png", "-copy.png"): encode_smooth_image(parse_image_number(path), variant) for path in PETS
    }

    result = clean_files(tmp_path, PETS | copies)

    assignments = {
        record.path: (split, result.groups[record.hash])
        for split, records in result.records.items()
        for record in records
    }
    assert [assignments[path] for path in copies] == [assignments[path] for path in PETS]
    assert len(set(assignments.values())) == 24
    assert result.report.rejected == []
    flagged_pairs = {frozenset([issue.path, issue.other_path]) for issue in result.report.flagged}
    assert flagged_pairs == {frozenset(pair) for pair in zip(PETS, copies, strict=True)}
    assert len(result.report.flagged) == 24


def test_clean_dataset_assigns_large_cluster_to_train_without_moving_others(tmp_path):
    cluster = make_cluster_files("cat", 99)
    expected = get_splits(clean_files(tmp_path, PETS)) | dict.fromkeys(cluster, "train")
    assert get_splits(clean_files(tmp_path, PETS | cluster)) == expected


def test_clean_dataset_rejects_whole_cluster_of_test_image(tmp_path):
    cluster = make_cluster_files("train/cat", 50)
    result = clean_files(tmp_path, SPLIT_PETS | cluster)
    assert get_issue_kinds(result.report.rejected) == dict.fromkeys(cluster, "near copy")


def test_clean_dataset_splits_homogeneous_classes_with_warning(tmp_path):
    frames = encode_noisy_copies(0, 24)
    files = {f"{'bad' if index % 2 else 'good'}/{index}.png": content for index, content in enumerate(frames)}
    table = SplitTable()

    result = clean_files(tmp_path, files, table)

    assert [len(records) for records in result.records.values()] == [16, 2, 2, 4]
    assert result.report.rejected == []
    assert result.report.flagged == []
    (warning,) = result.report.warnings
    assert "'bad', 'good' are near duplicates" in warning
    assert clean_files(tmp_path, files | make_smooth_files("good", "bad", start=100), table).report.rejected == []


def test_clean_dataset_rejects_near_duplicate_of_test_image(tmp_path):
    result = clean_files(tmp_path, SPLIT_PETS | {"train/cat/x.jpg": encode_smooth_image(50, "jpeg")})
    assert get_splits(result) == get_splits(clean_files(tmp_path, SPLIT_PETS))
    (issue,) = result.report.rejected
    assert issue.path == "train/cat/x.jpg"
    assert issue.kind == "near copy"
    assert "test/cat/50.png, held out in test" in issue.reason


def test_clean_dataset_reports_near_duplicates_with_different_labels_as_conflict(tmp_path):
    copies = {"train/dog/x.jpg": encode_smooth_image(0, "jpeg"), "train/dog/y.jpg": encode_smooth_image(50, "jpeg")}
    result = clean_files(tmp_path, SPLIT_PETS | copies)
    assert get_issue_kinds(result.report.rejected) == {"train/dog/y.jpg": "label conflict"}
    assert get_issue_kinds(result.report.flagged) == dict.fromkeys(
        ["test/cat/50.png", "train/cat/0.png", "train/dog/x.jpg"], "label conflict"
    )
    assert get_splits(result)["train/dog/x.jpg"] == get_splits(result)["train/cat/0.png"]


def test_clean_dataset_rejects_training_image_once_near_duplicate_is_held_out(tmp_path):
    table = SplitTable()
    training_path = clean_files(tmp_path, SPLIT_PETS, table).records["train"][0].path
    test_path = training_path.replace("train", "test")
    files = SPLIT_PETS | {test_path: encode_smooth_image(parse_image_number(training_path), "jpeg")}

    result = clean_files(tmp_path, files, table)

    assert get_splits(result)[test_path] == "test"
    assert get_issue_kinds(result.report.rejected) == {training_path: "near copy"}
    assert get_issue_kinds(result.report.flagged) == {test_path: "seen in training"}


def test_clean_dataset_preserves_splits_of_reencoded_and_resized_dataset(tmp_path):
    table = SplitTable()
    before = clean_files(tmp_path, PETS, table)
    table.write(tmp_path / "splits.csv")
    reencoded = make_smooth_files("cat", "dog", variant="combined")

    after = clean_files(tmp_path, reencoded, SplitTable.read(tmp_path / "splits.csv"), side=64)

    assert before.groups.keys().isdisjoint(after.groups)
    assert get_splits(after) == get_splits(before)


def test_clean_dataset_rejects_new_image_linking_two_splits(tmp_path):
    def encode_with_brightness(offset):
        return encode_image(make_smooth_image(99).point(lambda value: value + offset))

    files = PETS | {"cat/dark.png": encode_with_brightness(-30), "cat/light.png": encode_with_brightness(30)}
    hashes = {record.path: record.hash for record in clean_files(tmp_path, files).ingested.records}
    table = SplitTable(rows=[(hashes["cat/dark.png"], "train", ""), (hashes["cat/light.png"], "gate", "")])

    result = clean_files(tmp_path, files | {"cat/between.png": encode_with_brightness(0)}, table)

    assert get_issue_kinds(result.report.rejected) == {"cat/between.png": "bridge"}


@settings(max_examples=25)
@given(runs=st.lists(st.sets(FILE_SPECS, max_size=14), min_size=2, max_size=4), is_append_only=st.booleans())
def test_clean_dataset_never_moves_or_leaks_images_across_runs(tmp_path_factory, runs, is_append_only):
    directory = tmp_path_factory.mktemp("runs")
    table = SplitTable()
    files = {}
    first_splits = {}
    held_out_numbers = set()
    for file_specs in runs:
        if not is_append_only:
            files = {}
        for number, variant, split_directory in file_specs:
            files[f"{split_directory}/{number % 2}/{number}-{variant}.png"] = encode_smooth_image(number, variant)
        files |= make_smooth_files("train/0", "train/1", count=4, start=100)

        result = clean_files(directory, files, table)

        for split, records in result.records.items():
            assert all(first_splits.setdefault(record.hash, split) == split for record in records)
        splits = get_splits(result)
        held_out_numbers |= {parse_image_number(path) for path, split in splits.items() if split != "train"}
        assert held_out_numbers.isdisjoint(parse_image_number(record.path) for record in result.records["train"])
        assert sorted([*splits, *(issue.path for issue in result.report.rejected)]) == sorted(files)
