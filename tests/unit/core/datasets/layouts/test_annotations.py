"""Labels in annotation files are used, or named in an error. They are never replaced by directory names."""

import io
import json
import re
from pathlib import PurePosixPath

import numpy as np
import pytest

from hoplite_core.errors import HopliteError
from tests.support.datasets import get_rejection_reasons, list_classes, list_samples, make_empty_files, write_source

CLASSES = ("cat", "dog")
LABELS = {f"{number}.png": CLASSES[number % 2] for number in range(1, 13)}


def assign_directories(*directories):
    """Return each image's label by path, with both classes in every directory."""
    return {
        f"{directories[index // 2 % len(directories)]}/{name}": label
        for index, (name, label) in enumerate(LABELS.items())
    }


FLAT = assign_directories("images")
PARTS = assign_directories("part_0", "part_1", "part_2")
REGIONS = assign_directories("north", "south")
BUCKETS = assign_directories("images/a", "images/b")
CLASS_DIRECTORIES = {f"{label}/{name}": label for name, label in LABELS.items()}


def read_labels(*sources):
    return {path: label for path, (label, _) in list_samples(*sources).items()}


def encode_json(document):
    return json.dumps(document).encode()


def encode_csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]).encode()


def build_records(labels):
    return [{"file_name": path, "label": label} for path, label in labels.items()]


def build_upload_path(path):
    return f"/data/upload/3/0a1b2c3d-{PurePosixPath(path).name}"


def build_sidecars(labels, suffix, render, directory=None):
    paths = {path: PurePosixPath(path).with_suffix(suffix) for path in labels}
    return {
        f"{directory}/{sidecar.name}" if directory else str(sidecar): render(labels[path]).encode()
        for path, sidecar in paths.items()
    }


def export_jsonl(labels):
    return {"metadata.jsonl": b"\n".join(map(encode_json, build_records(labels)))}


def export_metadata_csv(labels):
    return {"metadata.csv": encode_csv("file_name,label", labels.items())}


def export_parquet(labels):
    import pyarrow as pa
    from pyarrow import parquet

    buffer = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(build_records(labels)), buffer)
    return {"metadata.parquet": buffer.getvalue()}


def export_workbook(labels):
    from openpyxl import Workbook

    workbook = Workbook()
    for row in [("Survey",), (), ("File name", "Label"), *labels.items()]:
        workbook.active.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return {"labels.xlsx": buffer.getvalue()}


def export_mapping(labels):
    return {"labels.json": encode_json(labels)}


def export_file_lists(labels):
    return {"labels.json": encode_json({name: [path for path in labels if labels[path] == name] for name in CLASSES})}


def export_wrapped_records(labels):
    return {"annotations.json": encode_json({"version": 2, "data": build_records(labels)})}


def export_columns(labels):
    return {"labels.json": encode_json({"file": list(labels), "label": list(labels.values())})}


def export_fiftyone(labels):
    indices = {PurePosixPath(path).stem: CLASSES.index(label) for path, label in labels.items()}
    return {"labels.json": encode_json({"classes": CLASSES, "labels": indices})}


def export_cls_sidecars(labels):
    return build_sidecars(labels, ".cls", str)


def export_json_sidecars(labels):
    return build_sidecars(labels, ".json", lambda label: json.dumps({"url": "x", "label": label}))


def export_text_sidecars(labels):
    return build_sidecars(labels, ".txt", "{}\n".format)


def export_label_studio_csv(labels):
    rows = [(task, 1, labels[path], task, build_upload_path(path), 2.5) for task, path in enumerate(sorted(labels), 1)]
    return {"project-3.csv": encode_csv("annotation_id,annotator,label,id,image,lead_time", rows)}


def export_label_studio_json_min(labels):
    tasks = [
        {"image": f"/data/local-files/?d=pets%20raw/{path}", "id": task, "animal": labels[path]}
        | {"annotator": 1, "annotation_id": task, "created_at": "2026-01-05"}
        for task, path in enumerate(sorted(labels), 1)
    ]
    return {"project-3.json": encode_json(tasks)}


def export_label_studio_json(labels):
    def build_annotation(label, **fields):
        return {"result": [{"from_name": "choice", "type": "choices", "value": {"choices": [label]}}]} | fields

    tasks = [
        {
            "id": task,
            "data": {"image": build_upload_path(path)},
            "annotations": [build_annotation(labels[path]), build_annotation("fox", was_cancelled=True)],
            "predictions": [build_annotation("owl")],
        }
        for task, path in enumerate(sorted(labels), 1)
    ]
    return {"project-3.json": encode_json(tasks)}


def export_cvat(labels):
    images = "".join(f'<image name="{path}"><tag label="{label}"/></image>' for path, label in labels.items())
    return {"annotations.xml": f"<annotations><version>1.1</version>{images}</annotations>".encode()}


def export_coco(labels):
    names = sorted(set(labels.values()))
    document = {
        "images": [{"id": -index, "file_name": path} for index, path in enumerate(labels)],
        "annotations": [
            {"id": index, "image_id": -index, "category_id": names.index(label) + 1, "bbox": [0, 0, 4, 4]}
            for index, label in enumerate(labels.values())
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names, 1)],
    }
    return {"instances.json": encode_json(document)}


def export_voc(labels):
    template = "<annotation><object><name>{}</name><part><name>head</name></part></object></annotation>"
    return build_sidecars(labels, ".xml", template.format, "Annotations")


def export_yolo(labels):
    names = sorted(set(labels.values()))
    boxes = build_sidecars(labels, ".txt", lambda label: f"{names.index(label)} 0.5 0.5 0.2 0.2\n" * 2, "labels")
    return boxes | {"data.yaml": f"names: {names}".encode()}


def export_labelme(labels):
    return build_sidecars(labels, ".json", lambda label: json.dumps({"shapes": [{"label": label, "points": [[1, 2]]}]}))


def export_object_metadata(labels):
    records = [{"file_name": path, "objects": {"bbox": [[0, 0, 4, 4]], "category": [labels[path]]}} for path in labels]
    return {"metadata.jsonl": b"\n".join(map(encode_json, records))}


def export_mat(labels):
    from scipy.io import savemat

    buffer = io.BytesIO()
    savemat(buffer, {"labels": np.array([CLASSES.index(label) for label in labels.values()])})
    return {"imagelabels.mat": buffer.getvalue()}


EXPLICIT_EXPORTS = [
    *(export_jsonl, export_metadata_csv, export_parquet, export_workbook, export_mapping, export_file_lists),
    *(export_wrapped_records, export_columns, export_fiftyone, export_cls_sidecars, export_json_sidecars, export_cvat),
]
OTHER_EXPORTS = [export_label_studio_csv, export_label_studio_json_min, export_label_studio_json, export_text_sidecars]
OBJECT_EXPORTS = [export_coco, export_voc, export_yolo, export_labelme, export_object_metadata]
EXPORTS = EXPLICIT_EXPORTS + OTHER_EXPORTS + OBJECT_EXPORTS


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("labels", [FLAT, assign_directories("2026-01-05", "2026-01-06")], ids=["flat", "dates"])
def test_open_sources_uses_annotations_without_class_directories(tmp_path, export, labels):
    write_source(tmp_path, make_empty_files(*labels) | export(labels))
    assert read_labels(tmp_path) == labels
    assert get_rejection_reasons(tmp_path) == {}


@pytest.mark.parametrize(
    ("export", "labels"),
    [(export, REGIONS) for export in EXPLICIT_EXPORTS] + [(export, PARTS) for export in OBJECT_EXPORTS],
)
def test_open_sources_prefers_annotations_to_directory_names(tmp_path, export, labels):
    assert read_labels(write_source(tmp_path, make_empty_files(*labels) | export(labels))) == labels


@pytest.mark.parametrize("export", OTHER_EXPORTS + OBJECT_EXPORTS)
def test_open_sources_raises_on_annotations_contradicting_directories(tmp_path, export):
    files = export(REGIONS)
    with pytest.raises(HopliteError, match="|".join(map(re.escape, files))):
        list_samples(write_source(tmp_path, make_empty_files(*REGIONS) | files))


@pytest.mark.parametrize("export", [*EXPORTS, export_mat])
def test_open_sources_accepts_annotations_matching_directories(tmp_path, export):
    write_source(tmp_path, make_empty_files(*CLASS_DIRECTORIES) | export(CLASS_DIRECTORIES))
    assert read_labels(tmp_path) == CLASS_DIRECTORIES


@pytest.mark.parametrize("export", OBJECT_EXPORTS)
@pytest.mark.parametrize("categories", [{"cat": "head", "dog": "head"}, {"cat": "n0212", "dog": "n0208"}])
def test_open_sources_uses_class_directories_despite_bounding_boxes(tmp_path, export, categories):
    boxes = export({path: categories[label] for path, label in CLASS_DIRECTORIES.items()})
    assert read_labels(write_source(tmp_path, make_empty_files(*CLASS_DIRECTORIES) | boxes)) == CLASS_DIRECTORIES


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": b"# Pets", "LICENSE": b"MIT", "dataset_info.json": b'{"name": "pets", "version": 2}'},
        {"config.json": b"{broken", "page.xml": b"<a", "budget.xlsx": b"PK", "train.json": b"[1, 2]"},
        {"label_encoder.pkl": b"x", "meta.mat": b"x", "labels.txt": b"cat\ndog"},
        {"predictions.json": encode_json(dict.fromkeys(CLASS_DIRECTORIES, "fox"))},
        {
            "credits.json": encode_json(
                {path: ["Ann", "Bo"][index // 6] for index, path in enumerate(CLASS_DIRECTORIES)}
            )
        },
        {"metadata.jsonl": b"\n".join(encode_json({"file_name": path, "text": path}) for path in CLASS_DIRECTORIES)},
        export_jsonl({path: CLASSES.index(label) for path, label in CLASS_DIRECTORIES.items()}),
        build_sidecars(CLASS_DIRECTORIES, ".txt", "a photo of a {}".format),
        build_sidecars(CLASS_DIRECTORIES, ".json", lambda label: '{"width": 8, "category": "pet"}'),
        {
            "metadata.csv": encode_csv(
                "file_name,license", [(path, "ab"[index // 6]) for index, path in enumerate(CLASS_DIRECTORIES)]
            )
        },
        {
            "annotations.csv": encode_csv(
                "file,x,y,occluded", [(path, index % 5, index % 7, index // 6) for index, path in enumerate(LABELS)]
            )
        },
        {
            "birds.csv": encode_csv(
                "file,category,species", [(path, path, label) for path, label in CLASS_DIRECTORIES.items()]
            )
        },
        {"train_sizes.json": encode_json({path: 100 + index % 3 for index, path in enumerate(CLASS_DIRECTORIES)})},
        {"train_captions.json": encode_json({path: f"photo {index}" for index, path in enumerate(CLASS_DIRECTORIES)})},
        {
            "test_results.json": encode_json(
                [{"file": path, "label": "cat", "score": 0.5} for path in CLASS_DIRECTORIES]
            )
        },
        {
            "metadata.csv": encode_csv(
                "file_name,patient_id", [(path, index // 3) for index, path in enumerate(CLASS_DIRECTORIES)]
            )
        },
        {"dog/1.json": b'{"label": "blurry"}', "dog/3.json": b'{"label": "dark"}'},
        build_sidecars(CLASS_DIRECTORIES, ".json", lambda label: '{"xmp": {"Label": "Red"}}'),
    ],
    ids=lambda files: next(iter(files)),
)
def test_open_sources_uses_class_directories_despite_unrelated_files(tmp_path, files):
    assert read_labels(write_source(tmp_path, make_empty_files(*CLASS_DIRECTORIES) | files)) == CLASS_DIRECTORIES


@pytest.mark.parametrize(
    "files",
    [
        export_mat(PARTS),
        {"labels.csv": b"file,label"},
        {"metadata.jsonl": b""},
        {"labels.xls": b"\xd0\xcf\x11\xe0"},
        {"labels.txt": "\n".join(PARTS.values()).encode()},
        {"labels.yaml": "\n".join(f"{path}: {label}" for path, label in PARTS.items()).encode()},
        {"metadata.jsonl": export_jsonl(PARTS)["metadata.jsonl"][:-9]},
        {"labels.csv": encode_csv("file,animal,age", [(path, label, "old") for path, label in PARTS.items()])},
        {"labels.csv": encode_csv("file,label", [(f"x{name}", label) for name, label in LABELS.items()])},
        {"pets.csv": encode_csv("file,animal", PARTS.items())},
        {"label_map.json": encode_json(PARTS)[:-1]},
        {
            "_classes.csv": encode_csv(
                "filename,cat,dog,pet", [(path, label == "cat", label == "dog", 1) for path, label in PARTS.items()]
            )
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_open_sources_raises_on_unjoinable_labels(tmp_path, files):
    with pytest.raises(HopliteError, match=next(iter(files))):
        list_samples(write_source(tmp_path, make_empty_files(*PARTS) | files))


@pytest.mark.parametrize(
    "files",
    [
        {
            "metadata.jsonl": b"\n".join(
                encode_json({"file_name": path, "animal": label}) for path, label in REGIONS.items()
            )
        },
        {
            "data.csv": encode_csv(
                "file,cat,dog", [(path, label == "cat", label == "dog") for path, label in REGIONS.items()]
            )
        },
        {"train_map.json": encode_json(REGIONS)},
        {"list.txt": "\n".join(f"{path} {label}" for path, label in REGIONS.items()).encode()},
        {"labels.txt": "\n".join(f"img{index} {CLASSES[index < 3]}" for index in range(12)).encode()},
        {
            "via.json": encode_json(
                {f"{path}9": {"filename": path, "attributes": {"label": label}} for path, label in REGIONS.items()}
            )
        },
        {
            "out.manifest": encode_json(
                [{"source-ref": path, "job": {"class-name": label}} for path, label in REGIONS.items()]
            )
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_open_sources_raises_on_probable_labels_contradicting_directories(tmp_path, files):
    with pytest.raises(HopliteError, match=next(iter(files))):
        list_samples(write_source(tmp_path, make_empty_files(*REGIONS) | files))


@pytest.mark.parametrize(
    "files",
    [
        {"pets.csv": encode_csv("file,animal", BUCKETS.items())},
        {
            "wide.csv": encode_csv(
                "file,animal,owner,weight", [(path, label, "Ann", len(path)) for path, label in BUCKETS.items()]
            )
        },
        {"pets.json": encode_json(BUCKETS)},
    ],
    ids=lambda files: next(iter(files)),
)
def test_open_sources_raises_on_categories_contradicting_opaque_directories(tmp_path, files):
    with pytest.raises(HopliteError, match=next(iter(files))):
        list_samples(write_source(tmp_path, make_empty_files(*BUCKETS) | files))


@pytest.mark.parametrize(
    ("column_name", "get_value"),
    [("writer", BUCKETS.get), ("weight", len), ("sound", lambda path: "ay" if "/a/" in path else "bee")],
)
def test_open_sources_uses_opaque_directories_despite_attributes(tmp_path, column_name, get_value):
    table = encode_csv(f"file,{column_name}", [(path, get_value(path)) for path in BUCKETS])
    assert list_classes(write_source(tmp_path, make_empty_files(*BUCKETS) | {"info.csv": table})) == ("a", "b")


def test_open_sources_uses_opaque_directories_despite_alias_column(tmp_path):
    rows = [(path, "ay" if "/a/" in path else "bee", len(path)) for path in BUCKETS]
    files = {"train.csv": encode_csv("file,sound,weight", rows)}
    assert list_classes(write_source(tmp_path, make_empty_files(*BUCKETS) | files)) == ("a", "b")


def test_open_sources_uses_label_table_despite_split_attributes(tmp_path):
    sizes = encode_json({path: 100 + index % 3 for index, path in enumerate(FLAT)})
    files = {"labels.csv": encode_csv("file,label", FLAT.items()), "train_sizes.json": sizes}
    assert read_labels(write_source(tmp_path, make_empty_files(*FLAT) | files)) == FLAT


def test_open_sources_accepts_batch_names_confirmed_by_table(tmp_path):
    labels = {path: path.partition("/")[0] for path in assign_directories("batch_1", "batch_2")}
    write_source(tmp_path, make_empty_files(*labels) | {"labels.csv": encode_csv("file,label", labels.items())})
    assert read_labels(tmp_path) == labels


def test_open_sources_rejects_space_separated_tags(tmp_path):
    tags = ["clear forest", "haze forest", "clear forest water"]
    rows = [(path, tags[index % 3]) for index, path in enumerate(FLAT)]
    with pytest.raises(HopliteError, match=r"12 of 12 .*train\.csv"):
        list_samples(
            write_source(tmp_path, make_empty_files(*FLAT) | {"train.csv": encode_csv("image_name,tags", rows)})
        )


def test_open_sources_reads_label_map_of_images(tmp_path):
    source = write_source(tmp_path, make_empty_files(*REGIONS) | {"label_map.json": encode_json(REGIONS)})
    assert read_labels(source) == REGIONS


def test_open_sources_reads_class_names_with_example_images(tmp_path):
    names = {"class_names.csv": b"ClassId,Name,Icon\n0,cat,1.png\n1,dog,2.png"}
    assert list_classes(write_source(tmp_path, make_empty_files("0/1.png", "1/2.png") | names)) == CLASSES


def test_open_sources_reads_metadata_of_each_split(tmp_path):
    for split in ("train", "test"):
        write_source(tmp_path / split, make_empty_files(*PARTS) | export_jsonl(PARTS))
    expected = {f"{split}/{path}": (label, split) for split in ("train", "test") for path, label in PARTS.items()}
    assert list_samples(tmp_path) == expected


def test_open_sources_merges_metadata_of_each_directory(tmp_path):
    for directory, label in [("north", 0), ("south", 0), ("west", 1)]:
        write_source(tmp_path / directory, make_empty_files("1.png") | export_jsonl({"1.png": label}))
    assert read_labels(tmp_path) == {"north/1.png": "0", "south/1.png": "0", "west/1.png": "1"}


@pytest.mark.parametrize("name", ["pets-00000{}.tar", "0000{}.tar.gz"])
def test_open_sources_reads_webdataset_shards_with_repeated_keys(tmp_path, name):
    expected = {}
    for shard in range(2):
        labels = {f"{key}.png": str((key + shard) % 2) for key in range(3)}
        write_source(tmp_path / name.format(shard), make_empty_files(*labels) | export_cls_sidecars(labels))
        expected |= {f"{name.format(shard)}/{path}": label for path, label in labels.items()}
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize("export", [export_coco, export_yolo])
def test_open_sources_reads_annotations_from_another_source(tmp_path, export):
    image_source = write_source(tmp_path / "a", make_empty_files(*FLAT))
    label_source = write_source(tmp_path / "labels", export(FLAT))
    assert read_labels(image_source, label_source) == FLAT


def test_open_sources_rejects_conflicting_label_files(tmp_path):
    files = make_empty_files(*FLAT) | export_metadata_csv(FLAT) | export_mapping(FLAT | {"images/1.png": "cat"})
    write_source(tmp_path, files)
    with pytest.raises(HopliteError, match=r"labels\.json and 'metadata\.csv'"):
        list_samples(tmp_path)


@pytest.mark.parametrize(
    "names", [("batch_1", "batch_2"), ("shard-00", "shard-01"), ("2026-01-05", "20260106"), ("images", "masks")]
)
def test_open_sources_rejects_storage_directories_as_classes(tmp_path, names):
    with pytest.raises(HopliteError, match=names[0]):
        list_samples(write_source(tmp_path, make_empty_files(*assign_directories(*names))))


@pytest.mark.parametrize("names", [("part_1", "part_2"), ("2019", "2020"), ("00000", "00001"), ("mask", "no_mask")])
def test_open_sources_accepts_numbered_directories_as_classes(tmp_path, names):
    assert list_classes(write_source(tmp_path, make_empty_files(*assign_directories(*names)))) == names


def test_open_sources_rejects_partial_corrections_to_directory_labels(tmp_path):
    write_source(tmp_path, make_empty_files(*CLASS_DIRECTORIES) | {"corrections.csv": b"file,label\n1.png,cat"})
    with pytest.raises(HopliteError, match=r"corrections\.csv"):
        list_samples(tmp_path)


@pytest.mark.parametrize(
    ("header", "build_row"),
    [
        ("id,image,label", lambda number, label: (13 - number, f"scan_{number}.png", label)),
        ("id,label", lambda number, label: (number - 1, label)),
        ("file,category,species", lambda number, label: (f"{number}.png", number // 7, label)),
        ("file,label,corrected_label", lambda number, label: (f"{number}.png", label, "cat" if number == 1 else "")),
    ],
)
def test_open_sources_rejects_ambiguous_columns(tmp_path, header, build_row):
    rows = [build_row(number, label) for number, label in enumerate(LABELS.values(), 1)]
    with pytest.raises(HopliteError, match=r"pets\.csv"):
        list_samples(write_source(tmp_path, make_empty_files(*FLAT) | {"pets.csv": encode_csv(header, rows)}))


def test_open_sources_prefers_image_id_to_row_id(tmp_path):
    rows = [(13 - number, number, label) for number, label in enumerate(LABELS.values(), 1)]
    source = write_source(tmp_path, make_empty_files(*FLAT) | {"a.csv": encode_csv("id,image_id,label", rows)})
    assert read_labels(source) == FLAT


@pytest.mark.parametrize(
    "cell", ["cat|dog", "cat; dog", '"dog, cat"', "cat dog", "\"['cat', 'dog']\"", '"{""choices"":[""cat"",""dog""]}"']
)
def test_open_sources_reports_multi_label_cells(tmp_path, cell):
    files = make_empty_files(*FLAT) | {"a.csv": encode_csv("file,labels", (FLAT | {"images/1.png": cell}).items())}
    write_source(tmp_path, files)
    assert list_classes(tmp_path) == CLASSES
    assert get_rejection_reasons(tmp_path) == {"images/1.png": "label conflict: it is 'cat', 'dog' (a.csv, line 2)"}


@pytest.mark.parametrize(
    "names",
    [
        ("orange", "juice", "orange juice"),
        ("tench, Tinca tinca", "crane", "goldfish, Carassius auratus"),
        ("Aves|Corvus", "Aves|Pica", "[unknown]"),
    ],
)
def test_open_sources_preserves_separators_in_class_names(tmp_path, names):
    rows = [(path, f'"{names[index % 3]}"') for index, path in enumerate(FLAT)]
    source = write_source(tmp_path, make_empty_files(*FLAT) | {"a.csv": encode_csv("file,label", rows)})
    assert set(list_classes(source)) == set(names)


def test_open_sources_rejects_mostly_multi_label_table(tmp_path):
    labels = dict.fromkeys(FLAT, CLASSES) | {"images/1.png": ["cat"], "images/2.png": ["dog"]}
    with pytest.raises(HopliteError, match=r"10 of 12 .*metadata\.jsonl"):
        list_samples(write_source(tmp_path, make_empty_files(*FLAT) | export_jsonl(labels)))
