import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hoplite_core.datasets.layouts import parquet
from hoplite_core.datasets.sources import open_sources
from hoplite_core.errors import HopliteError
from tests.support.datasets import (
    build_dataset,
    get_image_by_path,
    get_rejection_reasons,
    list_classes,
    list_samples,
    make_empty_files,
    make_image_bytes,
    make_random_pixels,
    write_source,
)

IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
CLASS_NAMES = ("zebra", "ant")


def encode_parquet(columns, class_names=None, **options):
    """Return a Parquet file. `class_names`, by column, are stored as the `datasets` library stores them."""
    features = {
        column_name: {"names": names, "_type": "ClassLabel"} for column_name, names in (class_names or {}).items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features | {"image": {"_type": "Image"}}}})}
    buffer = io.BytesIO()
    pq.write_table(
        pa.table(columns, metadata=metadata if class_names else None), buffer, **{"row_group_size": 5} | options
    )
    return buffer.getvalue()


def make_image_column(rows):
    return pa.array([{"bytes": make_image_bytes(row), "path": f"{row}.png"} for row in rows], IMAGE_TYPE)


def encode_shard(rows, labels=None, names=CLASS_NAMES):
    return encode_parquet(
        {"image": make_image_column(rows), "label": labels or [row % 2 for row in rows]}, names and {"label": names}
    )


@pytest.mark.parametrize("name", ["s", "s.zip", "s.tar.gz"])
def test_parquet_reads_pixels_class_names_and_splits(tmp_path, name):
    files = {
        "README.md": b"# Animals",
        "data/test-00000-of-00001.parquet": encode_shard(range(24, 28)),
        "data/train-00000-of-00002.parquet": encode_shard(range(12)),
        "data/train-00001-of-00002.parquet": encode_shard(range(12, 24)),
    }
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / name, files))
    assert dataset.classes == CLASS_NAMES
    assert rejected == {}
    assert dataset.test.paths == tuple(f"data/test-00000-of-00001.parquet#{row}" for row in range(4))
    labels_by_pixels = {
        image.transpose(1, 2, 0).tobytes(): label for label, image in get_image_by_path(dataset).values()
    }
    assert labels_by_pixels == {make_random_pixels(row).tobytes(): CLASS_NAMES[row % 2] for row in range(28)}


def test_parquet_loads_rows_in_random_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_BATCH_ROWS", 2)
    write_source(tmp_path, {"a.parquet": encode_shard(range(12)), "b.parquet": encode_shard(range(12, 24))})
    with open_sources(["."], tmp_path) as source_index:
        assert source_index.class_numbers == {"zebra": 0, "ant": 1}
        for row in random.Random(0).choices(range(24), k=100):
            assert source_index.samples[row].load() == make_image_bytes(row)


def test_parquet_streams_large_row_group(tmp_path):
    content = [random.Random(row).randbytes(2**18) for row in range(256)]
    options = {"row_group_size": 256, "write_batch_size": 4, "compression": "none"}
    write_source(tmp_path, {"a.parquet": encode_parquet({"image": content, "label": [0, 1] * 128}, **options)})
    initial_bytes = pa.total_allocated_bytes()
    with open_sources(["."], tmp_path) as source_index:
        for sample, image in zip(source_index.samples, content, strict=True):
            assert sample.load() == image
            assert pa.total_allocated_bytes() - initial_bytes < 2**25


@pytest.mark.parametrize(
    ("columns", "class_names", "labels"),
    [
        ({"labels": [1, 0]}, {"labels": CLASS_NAMES}, ["ant", "zebra"]),
        ({"animal": [1, 0]}, {"animal": CLASS_NAMES}, ["ant", "zebra"]),
        (
            {"coarse_label": [0, 0], "fine_label": [1, 0]},
            {"coarse_label": ["x"], "fine_label": CLASS_NAMES},
            ["ant", "zebra"],
        ),
        ({"class": pa.array([" cat", "dog"]).dictionary_encode()}, None, ["cat", "dog"]),
        ({"label": [3.0, 10.0]}, None, ["3", "10"]),
        ({"label": [-1, 1]}, None, ["-1", "1"]),
    ],
)
def test_parquet_reads_common_label_columns(tmp_path, columns, class_names, labels):
    files = {
        "a.parquet": encode_parquet(
            {"img": make_image_column(range(2)), "mask": make_image_column(range(2))} | columns, class_names
        )
    }
    write_source(tmp_path, files)
    assert [label for label, _ in list_samples(tmp_path).values()] == labels


def test_parquet_reads_split_column(tmp_path):
    columns = {"image": make_image_column(range(3)), "label": [0, 1, 1], "split": ["train", "train", "val"]}
    write_source(tmp_path, {"a.parquet": encode_parquet(columns)})
    assert [split for _, split in list_samples(tmp_path).values()] == ["train", "train", "validation"]


def test_parquet_reports_withheld_labels(tmp_path):
    files = {"train.parquet": encode_shard(range(3), [0, None, 1]), "test.parquet": encode_shard([3], [-1])}
    write_source(tmp_path, files | {"val.parquet": encode_parquet({"image": make_image_column([4])})})
    paths = ["test.parquet#0", "train.parquet#1", "val.parquet#0"]
    assert get_rejection_reasons(tmp_path) == dict.fromkeys(paths, "no label: its row has none")


def test_parquet_joins_differently_numbered_shards_by_name(tmp_path):
    files = {"a.parquet": encode_shard(range(2)), "b.parquet": encode_shard(range(2), names=CLASS_NAMES[::-1])}
    write_source(tmp_path, files)
    assert [label for label, _ in list_samples(tmp_path).values()] == ["zebra", "ant", "ant", "zebra"]


def test_parquet_rejects_only_rows_with_path_or_corrupt_group(tmp_path):
    external_image = write_source(tmp_path, {"private.png": make_image_bytes(99)}) / "private.png"
    column = pa.concat_arrays(
        [make_image_column(range(29)), pa.array([{"bytes": None, "path": str(external_image)}], IMAGE_TYPE)]
    )
    content = bytearray(encode_parquet({"image": column, "label": [0, 1] * 15}))
    content[4:24] = bytes(20)  # the first page's header
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / "s", {"a.parquet": content}))
    assert len(get_image_by_path(dataset)) == 24
    assert rejected == {f"a.parquet#{row}": "unreadable: its row group is corrupt" for row in range(5)} | {
        "a.parquet#29": "unreadable: its row has no image bytes, and external paths are not followed"
    }


def test_parquet_ignores_table_without_images(tmp_path):
    files = make_empty_files("cat/a.png", "dog/a.png") | {"sizes.parquet": encode_parquet({"width": [8]})}
    write_source(tmp_path, files)
    assert list_classes(tmp_path) == ("cat", "dog")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": encode_shard(range(2))[:-9]}, "a.parquet is corrupt or truncated"),
        ({"a.parquet": b""}, "a.parquet is corrupt or truncated"),
        ({"a.parquet": encode_shard(range(2), [0, 2])}, "has the label '2', but names only 2 classes"),
        ({"a.parquet": encode_shard(range(2), names=["crane"] * 2)}, "'crane'.* class 0.* class_names.csv"),
        ({"a.parquet": encode_shard(range(2), [[0], [0, 1]], None)}, "non-scalar values in 'label'"),
        ({"a.parquet": encode_parquet({"image": make_image_column([0]), "text": ["a cat"]})}, "has no label column"),
        (
            {"a.parquet": encode_parquet({"left": make_image_column([0]), "right": make_image_column([0])})},
            "has images in 'left', 'right'",
        ),
        ({f"{kind}/train-00000-of-00001.parquet": encode_shard(range(2)) for kind in "ab"}, "more than one version"),
    ],
)
def test_parquet_raises_on_ambiguous_or_invalid_file(tmp_path, files, message):
    with pytest.raises(HopliteError, match=message):
        list_samples(write_source(tmp_path, files))


def test_parquet_rejects_row_group_over_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_ROW_GROUP_BYTES", 100)
    with pytest.raises(HopliteError, match="row_group_size=100"):
        list_samples(write_source(tmp_path, {"a.parquet": encode_shard(range(2))}))
