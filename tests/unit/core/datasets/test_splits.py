import hashlib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.datasets.splits import SplitCandidate, SplitTable, assign_splits
from hoplite_core.errors import HopliteError


def make_candidate(key, label="a", held_out_split=None, sequence_ids=()):
    return SplitCandidate(hashlib.sha256(str(key).encode()).hexdigest(), label, held_out_split, sequence_ids)


def make_candidates(count):
    return [make_candidate(index) for index in range(count)]


def count_split_sizes(candidates, table=None):
    """Assign `candidates` to splits, and return the sizes of train, validation, gate and test."""
    sizes = Counter(assignment.split for assignment in assign_splits(candidates, table or SplitTable()).values())
    return [sizes[split] for split in SPLITS]


def build_candidates_strategy(held_out_splits):
    candidates = st.builds(
        make_candidate,
        key=st.integers(0, 40),
        label=st.sampled_from("ab"),
        held_out_split=st.sampled_from(held_out_splits),
        sequence_ids=st.lists(st.sampled_from("pqrstuvw"), max_size=2, unique=True).map(tuple),
    )
    return st.lists(candidates, max_size=30, unique_by=lambda candidate: candidate.hash)


@pytest.mark.parametrize(
    ("image_count", "expected"),
    [
        (1, [1, 0, 0, 0]),
        (4, [1, 1, 1, 1]),
        (12, [8, 1, 1, 2]),
        (1000, [650, 100, 100, 150]),
        (30_000, [24_000, 1000, 2000, 3000]),
    ],
)
def test_assign_splits_applies_fractions_and_caps(image_count, expected):
    assert count_split_sizes(make_candidates(image_count)) == expected


def test_assign_splits_does_not_extend_source_splits():
    held_out = [make_candidate(f"test{index}", held_out_split="test") for index in range(3)]
    held_out.append(make_candidate("validation", held_out_split="validation"))
    assert count_split_sizes(make_candidates(100) + held_out) == [90, 1, 10, 3]


def test_assign_splits_includes_rare_class_in_every_split():
    rare = [make_candidate(f"rare{index}", "rare") for index in range(4)]
    assignments = assign_splits(make_candidates(1000) + rare, SplitTable())
    assert {assignments[candidate.hash].split for candidate in rare} == set(SPLITS)


def test_assign_splits_preserves_fractions_as_dataset_grows():
    table = SplitTable()
    for image_count in range(10, 200, 2):
        assign_splits(make_candidates(image_count), table)
    assert count_split_sizes(make_candidates(200), table) == [130, 20, 20, 30]


@given(st.lists(build_candidates_strategy([None, None, "test", "validation"]), min_size=2, max_size=5))
def test_assign_splits_never_changes_split_and_only_appends_rows(runs):
    table = SplitTable()
    first_splits = {}
    for candidates in runs:
        rows_before = list(table.rows)
        assignments = assign_splits(candidates, table)
        assert all(candidate.hash in assignments for candidate in candidates if candidate.hash in first_splits)
        for content_hash, (split, _) in assignments.items():
            assert first_splits.setdefault(content_hash, split) == split
        assert table.rows[: len(rows_before)] == rows_before


@given(build_candidates_strategy([None]))
def test_assign_splits_never_separates_sequences_in_any_order(candidates):
    assignments = assign_splits(candidates, SplitTable())
    assert assignments == assign_splits(candidates[::-1], SplitTable())
    assignment_by_sequence = {}
    for candidate in candidates:
        assignment = assignments[candidate.hash]
        for sequence_id in candidate.sequence_ids:
            assert assignment_by_sequence.setdefault(sequence_id, assignment) == assignment


@pytest.fixture
def table():
    table = SplitTable()
    assign_splits([make_candidate(1), make_candidate(2, sequence_ids=("x", "y"))], table)
    table.perceptual_hashes = {content_hash: bytes(range(30)) for content_hash, _, _ in table.rows}
    return table


def test_split_table_round_trip(tmp_path, table):
    table.write(tmp_path / "splits.csv")
    assert SplitTable.read(tmp_path / "splits.csv") == table


@pytest.mark.parametrize("end", [0, -9, -10, -45])
def test_split_table_read_rejects_truncated_file(tmp_path, table, end):
    path = tmp_path / "splits.csv"
    table.write(path)
    path.write_text(path.read_text()[:end])
    with pytest.raises(HopliteError, match=r"splits\.csv is corrupt"):
        SplitTable.read(path)
