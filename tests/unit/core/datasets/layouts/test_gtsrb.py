from collections import defaultdict

import pytest

from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from tests.support.datasets import (
    build_dataset,
    get_image_by_path,
    get_rejection_reasons,
    get_split_by_path,
    list_samples,
    make_image_bytes,
    write_source,
)

HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\r\n"
TRAINING_DIRECTORY = "GTSRB/Final_Training/Images"
TEST_DIRECTORY = "GTSRB/Final_Test/Images"
CLASS_NAMES_CSV = b"ClassId,Name\n2,stop\n10,give way\n"


def make_listed_images(directory, table, images):
    """Return the images and their GT table. `images` maps each file name to its class and its image seed."""
    rows = "".join(f"{name};8;8;0;0;7;7;{label}\r\n" for name, (label, _) in images.items())
    files = {f"{directory}/{name}": make_image_bytes(seed, file_format="PPM") for name, (_, seed) in images.items()}
    return files | {f"{directory}/{table}": (HEADER + rows).encode()}


def make_training_class(label, frames=range(3), extra_images=()):
    images = {
        f"{track:05}_{frame:05}.ppm": (label, label * 1000 + track * 10 + frame)
        for track in range(6)
        for frame in frames
    }
    return make_listed_images(f"{TRAINING_DIRECTORY}/{label:05}", f"GT-{label:05}.csv", images | dict(extra_images))


def make_training_split(frames=range(3)):
    return make_training_class(2, frames) | make_training_class(10, frames)


def make_test_split(first_image_seed=0):
    return make_listed_images(
        TEST_DIRECTORY, "GT-final_test.csv", {"00000.ppm": (10, first_image_seed), "00001.ppm": (2, 1)}
    )


def test_gtsrb_reads_directory_of_archives_like_separate_archives(tmp_path):
    parts = {"a.tar.xz": make_training_class(2), "b.tar.xz": make_training_class(10), "c.tar.xz": make_test_split()}
    directory = write_source(tmp_path / "gtsrb", {"class_names.csv": CLASS_NAMES_CSV})
    archives = [write_source(directory / name, files) for name, files in parts.items()]

    named, rejected = build_dataset(tmp_path, directory)
    numbered, _ = build_dataset(tmp_path, *reversed(archives))

    assert named.classes == ("stop", "give way")
    assert numbered.classes == ("2", "10")
    assert rejected == {}
    assert named.test.labels.tolist() == [1, 0]
    assert all(getattr(named, split).hashes == getattr(numbered, split).hashes for split in SPLITS)


def test_gtsrb_requires_test_labels_from_separate_archive(tmp_path):
    test = make_test_split()
    table = {"GT-final_test.csv": test.pop(f"{TEST_DIRECTORY}/GT-final_test.csv")}
    test[f"{TEST_DIRECTORY}/GT-final_test.test.csv"] = b"Filename;Width;Height\r\n00000.ppm;8;8\r\n"
    images = [
        write_source(tmp_path / "a.zip", make_training_split()),
        write_source(tmp_path / "b.zip", test),
    ]
    with pytest.raises(HopliteError, match=r"GT-final_test\.csv is missing"):
        build_dataset(tmp_path, *images)
    dataset, _ = build_dataset(tmp_path, *images, write_source(tmp_path / "c.zip", table))
    assert dataset.test.labels.tolist() == [1, 0]


def test_gtsrb_reads_images_directories_as_sources(tmp_path):
    source = write_source(tmp_path / "s", make_training_split() | make_test_split())
    dataset, _ = build_dataset(tmp_path, source / TRAINING_DIRECTORY, source / TEST_DIRECTORY)
    assert dataset.test.paths == ("00000.ppm", "00001.ppm")


def test_gtsrb_assigns_track_to_one_split_when_frames_change(tmp_path):
    table = SplitTable()
    splits_by_track = defaultdict(set)
    tracks_by_group = defaultdict(set)
    for run_index, frames in enumerate([range(3), range(3, 5), range(9)]):
        source = write_source(tmp_path / str(run_index), make_training_split(frames))
        dataset, rejected = build_dataset(tmp_path, source, table=table)
        assert rejected == {}
        for path, split in get_split_by_path(dataset).items():
            splits_by_track[path.rpartition("_")[0]].add(split)
    for part in (getattr(dataset, split) for split in SPLITS):
        for path, group in zip(part.paths, part.groups, strict=True):
            tracks_by_group[group].add(path.rpartition("_")[0])
    assert [len(splits) for splits in splits_by_track.values()] == [1] * 12
    assert [len(group_tracks) for group_tracks in tracks_by_group.values()] == [1] * 12


def test_gtsrb_rejects_new_image_in_tracks_of_two_splits(tmp_path):
    table = SplitTable()
    before, _ = build_dataset(tmp_path, write_source(tmp_path / "s", make_training_split()), table=table)
    paths = [next(path for path in part.paths if "/00002/" in path) for part in (before.train, before.gate)]
    shared_image = {path.rpartition("/")[2][:5] + "_00029.ppm": (2, 77) for path in paths}

    files = make_training_class(2, extra_images=shared_image)
    after, rejected = build_dataset(tmp_path, write_source(tmp_path / "s", files), table=table)

    assert get_split_by_path(after) == get_split_by_path(before)
    assert sorted(reason.split()[0] for reason in rejected.values()) == ["bridge:", "duplicate"]


def test_gtsrb_retains_test_image_duplicating_training_frame(tmp_path):
    source = write_source(tmp_path / "s", make_training_split() | make_test_split(first_image_seed=10_000))
    dataset, rejected = build_dataset(tmp_path, source)
    assert dataset.test.paths == (f"{TEST_DIRECTORY}/00000.ppm", f"{TEST_DIRECTORY}/00001.ppm")
    assert rejected == {f"{TRAINING_DIRECTORY}/00010/00000_00000.ppm": f"duplicate of {TEST_DIRECTORY}/00000.ppm"}


def test_gtsrb_reports_unlisted_image(tmp_path):
    files = make_training_split() | make_test_split() | {f"{TEST_DIRECTORY}/00002.ppm": make_image_bytes(5)}
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / "s", files))
    assert len(get_image_by_path(dataset)) == 38
    assert rejected == {f"{TEST_DIRECTORY}/00002.ppm": "no label: its GT table does not list it"}


def make_torchvision_archives():
    train = {
        path.replace(TRAINING_DIRECTORY, "GTSRB/Training"): content for path, content in make_training_split().items()
    }
    test = make_test_split()
    return {
        "GTSRB_Final_Test_GT.zip": {"GT-final_test.csv": test.pop(f"{TEST_DIRECTORY}/GT-final_test.csv")},
        "GTSRB-Training_fixed.zip": train | {"GTSRB/Training/Readme.txt": b"The training set"},
        "GTSRB_Final_Test_Images.zip": test
        | {f"{TEST_DIRECTORY}/GT-final_test.test.csv": b"Filename;Width\r\n00000.ppm;8\r\n"},
    }


def list_sequences(*sources):
    """Return the label, split and sequence id of each sample, sorted so that layouts can be compared."""
    with open_sources([str(source) for source in sources], sources[0]) as source_index:
        return sorted((sample.label, sample.split, sample.sequence_id) for sample in source_index.samples)


@pytest.fixture
def official_samples(tmp_path):
    return list_sequences(write_source(tmp_path / "official", make_training_split() | make_test_split()))


@pytest.mark.parametrize("with_tables", [True, False])
def test_gtsrb_reads_torchvision_archives(tmp_path, official_samples, with_tables):
    archives = [
        write_source(
            tmp_path / "zips" / name,
            {path: content for path, content in files.items() if with_tables or "GT-0" not in path},
        )
        for name, files in make_torchvision_archives().items()
    ]
    assert list_sequences(*archives) == list_sequences(tmp_path / "zips") == official_samples
    assert get_rejection_reasons(*archives) == {}


def test_gtsrb_reads_torchvision_archives_alongside_extracted_files(tmp_path):
    for name, files in make_torchvision_archives().items():
        write_source(write_source(tmp_path / "gtsrb", files) / name, files)
    dataset, _ = build_dataset(tmp_path, tmp_path / "gtsrb")
    assert len(get_image_by_path(dataset)) == 38
    assert dataset.test.labels.tolist() == [1, 0]


def make_kaggle_files(name_cases):
    frames = [
        (label, f"{label:05}_{track:05}_{frame:05}.png")
        for label in (2, 10)
        for track in range(6)
        for frame in range(3)
    ]
    rows_by_part = {
        "Train": [(label, f"{label}/{name}") for label, name in frames],
        "Test": [(10, "00000.png"), (2, "00001.png")],
        "Meta": [(2, "2.png"), (10, "10.png")],
    }
    files = {
        f"{apply_case(part)}/{name}": b""
        for apply_case in name_cases
        for part in rows_by_part
        for _, name in rows_by_part[part]
    }
    files |= {f"{apply_case('Test')}/GT-final_test.csv": b"Filename;Width\n00000.ppm;8\n" for apply_case in name_cases}
    for part in ("Train", "Test"):
        rows = "".join(f"8,8,0,0,7,7,{label},{part}/{name}\n" for label, name in rows_by_part[part])
        files[f"{part}.csv"] = f"Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n{rows}".encode()
    return files | {
        "Meta.csv": b"Path,ClassId,ShapeId,ColorId,SignId\nMeta/2.png,2,1,0,3.29\nMeta/10.png,10,1,0,3.27\n"
    }


@pytest.mark.parametrize("name_cases", [[str], [str.lower], [str, str.lower]], ids=["capitals", "lower case", "both"])
def test_gtsrb_kaggle_matches_official_layout(tmp_path, official_samples, name_cases):
    source = write_source(tmp_path / "archive.zip", make_kaggle_files(name_cases))
    assert list_sequences(source) == official_samples
    assert get_rejection_reasons(source) == {}


def test_gtsrb_kaggle_reads_parts_as_separate_sources(tmp_path, official_samples):
    source = write_source(tmp_path / "s", make_kaggle_files([str]))
    assert list_sequences(*(source / part for part in ["Train", "Test", "Train.csv", "Test.csv"])) == official_samples
    assert list_sequences(source / "Train") == [
        (label, None, sequence_id) for label, split, sequence_id in official_samples if split == "train"
    ]


def test_gtsrb_kaggle_ignores_meta_directory_without_training_images(tmp_path):
    files = {path: content for path, content in make_kaggle_files([str]).items() if not path.startswith("Train")}
    source = write_source(tmp_path, files)
    assert list_samples(source) == {
        "Test/00000.png": ("10", None),
        "Test/00001.png": ("2", None),
    }
