import pytest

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

IMAGES = make_empty_files("images/01.png", "images/02.png", "images/03.jpg", "images/04.jpg")
EXPECTED_SAMPLES = dict(zip(IMAGES, [("cat", None), ("dog", None)] * 2, strict=True))
DIRECTORY_SAMPLES = {
    "cat/1.png": ("cat", None),
    "cat/2.png": ("cat", None),
    "dog/3.png": ("dog", None),
    "dog/4.png": ("dog", None),
}
UNLISTED_REASON = "no label: no table lists it"


def encode_table(header="file,label", row="{name},{label}"):
    """Return a table of `EXPECTED_SAMPLES`. `row` can use {name}, {number}, {label}, and the flags {cat} and {dog}."""
    rows = [
        row.format(name=path.removeprefix("images/"), number=number, label=label, cat=number % 2, dog=1 - number % 2)
        for number, (path, (label, _)) in enumerate(EXPECTED_SAMPLES.items(), 1)
    ]
    return "\n".join([header, *rows]).encode()


@pytest.mark.parametrize("name", ["s", "s.zip", "s.tar.gz"])
def test_label_table_matches_images_to_labels(tmp_path, name):
    rows = "".join(f"{number}.png,{'cat' if number % 3 else 'dog'}\n" for number in reversed(range(24)))
    files = {f"images/{number}.png": make_image_bytes(number) for number in range(24)}
    files["labels.csv"] = f"file,label\n{rows}".encode()
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / name, files))
    actual = {path: (label, image.tobytes()) for path, (label, image) in get_image_by_path(dataset).items()}
    assert rejected == {}
    assert actual == {
        f"images/{number}.png": (
            "cat" if number % 3 else "dog",
            make_random_pixels(number).transpose(2, 0, 1).tobytes(),
        )
        for number in range(24)
    }


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,label", "{name},{label}"),
        ("Category\tFile Name", "{label}\t{name}"),
        ("path,class", "images/{name},{label}"),
        ("image_path,target", ".\\images\\{name},{label}"),
        ("filepath,label", "C:\\Users\\me\\pets\\images\\{name},{label}"),
        ("filepath,label", "../input/pets/{name},{label}"),
        ("file,label", "IMAGES/0{number}.JPEG,{label}"),
        ("id,breed", "0{number},{label}"),
        ("id,label", "{number},{label}"),
        ("id,label", "{number}.0,{label}"),
        ("id,file,label", "{cat},{name},{label}"),
        ("image,class_id,class_name", "{name},{dog},{label}"),
        ("image,label,category", "{name},{label},{number}"),
        (",image,animal", "{number},{name},{label}"),
        ("Image,Id", "{name},{label}"),
        ("Datei;Tier", "{name};{label}"),
        ("", "{name},{label}"),
        ("", "{name}\t{label}\t0\t0\t7\t7"),
        ("image,cat,dog", "0{number},{cat}.0,{dog}.0"),
        ("image,cat,dog,remarks", "{name},{cat},{dog},fine"),
        ("File,labels.csv\nfile,label", "{name},{label}"),
    ],
)
def test_label_table_reads_common_columns_and_path_formats(tmp_path, header, row):
    write_source(tmp_path, IMAGES | {"pets.csv": encode_table(header, row)})
    assert list_samples(tmp_path) == EXPECTED_SAMPLES
    assert get_rejection_reasons(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("images/metadata.csv", "file_name,label", "{name},{label}"),
        ("images/_classes.csv", "filename, Unlabeled, cat, dog", "{name}, 0, {cat}, {dog}"),
        ("tables/all.TSV", "file\tlabel", "../images/{name}\t{label}"),
        ("labels.csv", "id,label", "{number},{label}"),
        ("labels.txt", "", "images/{name} {label}"),
    ],
)
def test_label_table_reads_common_table_locations(tmp_path, name, header, row):
    assert list_samples(write_source(tmp_path, IMAGES | {name: encode_table(header, row)})) == EXPECTED_SAMPLES


def test_label_table_reads_table_as_separate_source(tmp_path):
    write_source(tmp_path, {"pets.csv": encode_table()})
    sources = (
        write_source(tmp_path / "a.zip", IMAGES),
        write_source(tmp_path / "test.zip", make_empty_files("9.png")),
        tmp_path / "pets.csv",
    )
    assert list_samples(*sources) == EXPECTED_SAMPLES
    assert get_rejection_reasons(*sources) == {"9.png": UNLISTED_REASON}


@pytest.mark.parametrize(
    ("column_name", "train", "held_out", "split"),
    [
        ("split", "train", "val", "validation"),
        ("Data Set", "TRAIN", "TEST", "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("is_valid", "False", "True", "validation"),
        ("is_train", "1", "0", "test"),
    ],
)
def test_label_table_reads_split_column(tmp_path, column_name, train, held_out, split):
    rows = f"id,{column_name},label\n1,{train},a\n2,{train},b\n3,{held_out},a\n4,,b"
    splits = [split for _, split in list_samples(write_source(tmp_path, IMAGES | {"all.csv": rows.encode()})).values()]
    assert splits == ["train", "train", split, None]


def test_label_table_ignores_dataset_column_without_splits(tmp_path):
    source = write_source(tmp_path, IMAGES | {"a.csv": encode_table("file,label,dataset", "{name},{label},vienna")})
    assert list_samples(source) == EXPECTED_SAMPLES


def test_label_table_distinguishes_equal_names_by_split(tmp_path):
    files = make_empty_files("train/1.png", "train/2.png", "test/1.png", "test/3.png")
    files |= {"train.csv": b"id,label\n1,a\n2,b\n3,a", "test.csv": b"id,label\n1,b\n3,b"}
    source = write_source(tmp_path, files)
    assert list_samples(source) == {
        "train/1.png": ("a", "train"),
        "train/2.png": ("b", "train"),
        "test/1.png": ("b", "test"),
        "test/3.png": ("b", "test"),
    }
    assert get_rejection_reasons(tmp_path) == {"3": "missing: train.csv lists it on line 4, but there is no such image"}


def test_label_table_matches_only_images_below_table(tmp_path):
    files = make_empty_files("train/1.png", "train/2.png", "valid/1.png")
    files |= {"train/metadata.csv": b"file_name,label\n1.png,a\n2.png,b"}
    files |= {"valid/metadata.csv": b"file_name,label\n1.png,b\n2.png,a"}
    expected = {"train/1.png": ("a", "train"), "train/2.png": ("b", "train"), "valid/1.png": ("b", "validation")}
    assert list_samples(write_source(tmp_path, files)) == expected
    assert list(get_rejection_reasons(tmp_path)) == ["2.png"]


def test_label_table_holds_out_image_listed_in_two_splits(tmp_path):
    write_source(tmp_path, IMAGES | {"train.csv": encode_table(), "val.csv": b"file,label\n01.png,cat"})
    assert [split for _, split in list_samples(tmp_path).values()] == ["validation", "train", "train", "train"]


@pytest.mark.parametrize("test_directory", ["test", "test/test", "test_images"])
def test_label_table_reports_unlabelled_kaggle_test_images(tmp_path, test_directory):
    files = {path.replace("images", "train/train"): b"" for path in IMAGES}
    files |= make_empty_files(f"{test_directory}/01.png", f"{test_directory}/09.png")
    files |= {
        "train.csv": encode_table("id,site,label", "{name},x,{label}"),
        "test.csv": b"id,site\n01.png,x\n09.png,x",
    }
    write_source(tmp_path, files | {"sample_submission.csv": b"id,label\n01.png,cat\n09.png,cat"})
    assert list_samples(tmp_path) == {
        path.replace("images", "train/train"): sample for path, sample in EXPECTED_SAMPLES.items()
    }
    assert get_rejection_reasons(tmp_path) == {
        f"{test_directory}/01.png": UNLISTED_REASON,
        f"{test_directory}/09.png": UNLISTED_REASON,
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("decisions.csv", b"path,decision\ncat/1.png,keep\ndog/3.png,drop"),
        ("findings.csv", b"path,class,decision,new_label\ncat/1.png,,keep,\ncat/2.png,cat,,\ndog/3.png,dog,,"),
        ("annotations.csv", b"filename,x,y,w,h\n1.png,4,5,9,9\n2.png,2,5,9,8\n3.png,1,7,8,9\n4.png,3,7,7,9"),
    ],
)
def test_label_table_ignores_decisions_findings_and_boxes(tmp_path, name, content):
    source = write_source(tmp_path, make_empty_files(*DIRECTORY_SAMPLES) | {name: content})
    assert list_samples(source) == DIRECTORY_SAMPLES


def test_label_table_preserves_class_named_train(tmp_path):
    files = make_empty_files("train/bus/1.png", "train/car/2.png", "train/train/3.png", "test/4.png", "test/5.png")
    samples = list_samples(write_source(tmp_path, files | {"test.csv": b"file,label\n4.png,train\n5.png,bus"}))
    assert samples["train/train/3.png"] == ("train", "train")
    assert samples["test/4.png"] == ("train", "test")


def test_label_table_combines_class_directories_with_test_table(tmp_path):
    files = make_empty_files("train/Cat/1.png", "train/Dog/1.png", "train/Fox/1.png", "test/1.png", "test/2.png")
    source = write_source(tmp_path, files | {"test.csv": b"file,label\n1.png,dog\n2.png,cat"})
    assert list_samples(source) == {
        **{f"train/{label}/1.png": (label, "train") for label in ("Cat", "Dog", "Fox")},
        **{"test/1.png": ("Dog", "test"), "test/2.png": ("Cat", "test")},
    }


def test_label_table_reads_tiny_imagenet(tmp_path):
    files = make_empty_files(
        "train/n1/images/a.JPEG", "train/n2/images/b.JPEG", "val/images/c.JPEG", "test/images/d.JPEG"
    )
    files |= {
        "train/n1/n1_boxes.txt": b"a.JPEG\t0\t0\t7\t7",
        "val/val_annotations.txt": b"c.JPEG\tn2\t0\t0\t7\t7\n" * 2,
    }
    source = write_source(tmp_path, files)
    assert list(list_samples(source).values()) == [
        ("n1", "train"),
        ("n2", "train"),
        ("n2", "validation"),
    ]


def test_label_table_assigns_splits_to_class_directories(tmp_path):
    files = make_empty_files("a/1.png", "a/2.png", "b/1.png") | {
        "birds.csv": b"file,label,set\n1.png,a,train\n2.png,a,test"
    }
    write_source(tmp_path, files)
    assert list_samples(tmp_path) == {"a/1.png": ("a", "train"), "a/2.png": ("a", "test"), "b/1.png": ("b", None)}


def test_label_table_overrides_storage_directories(tmp_path):
    write_source(tmp_path, make_empty_files("part_1/1.png", "part_1/2.png", "part_2/3.png", "part_2/4.png"))
    write_source(tmp_path, {"labels.csv": encode_table("id,dx", "{number},{label}")})
    assert [label for label, _ in list_samples(tmp_path).values()] == ["cat", "dog", "cat", "dog"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prices.csv", b"item,price\nfood,3"),
        ("shop.csv", b"id,category\n1,food\n2,toy\n3,food\n4,toy"),
        ("credits.csv", b"filename,photographer\n1.png,Ann\n2.png,Bo\n3.png,Ann\n4.png,Bo"),
        ("notes.csv", b"file,label\n1.png,blurry"),
        ("other.csv", b"file,label\nx.png,a\ny.png,b"),
        ("predictions.csv", b"file,label\n1.png,dog\n2.png,dog\n3.png,dog\n4.png,cat"),
        ("sizes.csv", b"file,width,height\n1.png,8,8\n2.png,8,8"),
        ("train_log.csv", b"epoch,loss\n1,0.5"),
        ("broken.csv", b'file,label\n1.png,"a\n2.png,b,c'),
        ("binary.csv", bytes(range(256))),
        ("test.csv", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_label_table_ignores_unrelated_table_alongside_class_directories(tmp_path, name, content):
    write_source(tmp_path, make_empty_files(*DIRECTORY_SAMPLES) | {name: content, f"docs/{name}": content})
    assert list_samples(tmp_path) == DIRECTORY_SAMPLES
    assert get_rejection_reasons(tmp_path) == {}


def test_label_table_ignores_unrelated_table_alongside_label_table(tmp_path):
    files = IMAGES | {"labels.csv": encode_table(), "quality.csv": encode_table("file,label", "{name},sharp")}
    write_source(tmp_path, files)
    assert list_samples(tmp_path) == EXPECTED_SAMPLES


def test_label_table_reports_label_contradicting_directory(tmp_path):
    files = make_empty_files(*DIRECTORY_SAMPLES) | {"labels.csv": b"file,label\n1.png,cat\n2.png,dog\n3.png,dog"}
    write_source(tmp_path, files)
    assert get_rejection_reasons(tmp_path) == {
        "cat/2.png": "label conflict: it is in the directory 'cat', but is 'dog' (labels.csv, line 3)"
    }


def test_label_table_reports_invalid_rows_and_reads_valid_rows(tmp_path):
    rows = b"\n05.png,\n06.png,#N/A\n07.png,cat\n07.png,dog\n01.png,cat\nTotal,7"
    files = (
        IMAGES
        | make_empty_files(*(f"images/0{number}.png" for number in range(5, 9)))
        | {"a.csv": encode_table() + rows}
    )
    write_source(tmp_path, files)
    assert list_samples(tmp_path) == EXPECTED_SAMPLES
    assert get_rejection_reasons(tmp_path) == {
        "images/05.png": "no label: none in a.csv, line 6",
        "images/06.png": "no label: none in a.csv, line 7",
        "images/07.png": "label conflict: it is 'cat', 'dog' (a.csv, line 8)",
        "images/08.png": UNLISTED_REASON,
        "Total": "missing: a.csv lists it on line 11, but there is no such image",
    }


def test_label_table_reports_single_non_integer_label(tmp_path):
    write_source(tmp_path, IMAGES | {"a.csv": b"id,label\n1,0\n2,1\n3,1?\n4,0"})
    assert get_rejection_reasons(tmp_path) == {
        "images/03.jpg": "no label: '1?' is not an integer, unlike the other labels (a.csv, line 4)"
    }


def test_label_table_reports_one_hot_rows_without_exactly_one_class(tmp_path):
    rows = (
        encode_table("filename, Unlabeled, cat, target", "{name}, 0, {cat}, {dog}")
        + b"\n5.png, 1, 0, 0\n6.png, 0, 1, 1"
    )
    write_source(tmp_path, IMAGES | make_empty_files("images/5.png", "images/6.png") | {"images/_classes.csv": rows})
    assert list_classes(tmp_path) == ("cat", "target")
    assert [reason.partition(":")[0] for reason in get_rejection_reasons(tmp_path).values()] == [
        "no label",
        "label conflict",
    ]


def test_label_table_never_matches_path_outside_source(tmp_path):
    external_image = write_source(tmp_path, {"private.png": make_image_bytes(0)}) / "private.png"
    files = IMAGES | {"a.csv": encode_table() + f"\n../private.png,cat\n{external_image},dog".encode()}
    source = write_source(tmp_path / "s", files)
    assert list_samples(source) == EXPECTED_SAMPLES
    assert list(get_rejection_reasons(source)) == ["../private.png", str(external_image)]


def test_label_table_does_not_match_same_name_in_other_split(tmp_path):
    files = make_empty_files("train/a/1.png", "train/b/1.png")
    files |= {
        "train.csv": b"path,label\n/x/train/a/1.png,a\n/x/train/b/1.png,b",
        "test.csv": b"path,label\ntest/a/1.png,b",
    }
    assert list_samples(write_source(tmp_path, files)) == {"train/a/1.png": ("a", None), "train/b/1.png": ("b", None)}


def test_label_table_distinguishes_images_by_case_zeros_and_extension(tmp_path):
    names = ["a.png", "A.png", "a.jpg", "1.png", "01.png"]
    rows = "".join(f"{name},{label}\n" for label, name in enumerate(names))
    archive = write_source(tmp_path / "a.zip", make_empty_files(*names) | {"a.csv": f"file,label\n{rows}".encode()})
    assert list_samples(archive) == {name: (str(label), None) for label, name in enumerate(names)}


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["cat", "Cat", "cat", "dog"], ("cat", "dog")),
        (["a", "A", "a", "b"], ("A", "a", "b")),
        (["3", "3.0", "0\uff13", "1.0E+01"], ("3", "10")),
        (["1.5", "1.000", "1", "-1"], ("1", "1.000", "1.5", "-1")),
        (["caf\u00e9", "cafe\u0301", "None", "=1+1"], ("=1+1", "None", "caf\u00e9")),
    ],
)
def test_label_table_merges_equivalent_labels(tmp_path, labels, classes):
    rows = "".join(f"{number},{label}\n" for number, label in enumerate(labels, 1))
    assert set(list_classes(write_source(tmp_path, IMAGES | {"a.csv": f"id,label\n{rows}".encode()}))) == set(classes)


def test_label_table_normalizes_unicode_in_paths(tmp_path):
    files = make_empty_files("cafe\u0301.png", "th\u00e9.png") | {
        "a.csv": "file,label\ncaf\u00e9,a\nthe\u0301,b".encode()
    }
    write_source(tmp_path, files)
    assert list_samples(tmp_path) == {"cafe\u0301.png": ("a", None), "th\u00e9.png": ("b", None)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            IMAGES | {"a.csv": encode_table("file,site,animal", "{name},x,{label}")},
            "columns 'animal', 'file', 'site'",
        ),
        (IMAGES | {"a.csv": encode_table("file,text", "{name},photo {number}")}, "label column.* 'file', 'text'"),
        (IMAGES | {"a.csv": encode_table("file,label,Label", "{name},{label},x")}, "'Label', 'label' differ"),
        (IMAGES | {"a.csv": encode_table(row="x{name},{label}")}, "none of the images.*'x01.png'"),
        (
            IMAGES | {"a.csv": encode_table("file,label,split", "{name},{label},{number}")},
            "line 2: split is '1'. Write train",
        ),
        (IMAGES | {"a.csv": encode_table(row="{name},{label},x")}, "line 2 has more cells than the header"),
        (IMAGES | {"a.csv": encode_table().replace(b",dog", b',"dog', 1)}, "line 3 is not valid CSV"),
        (IMAGES | {"labels.csv": b""}, "no file and label columns"),
        (IMAGES | {"labels.csv": b"PK\x03\x04" + bytes(range(256))}, "is not text in"),
        (
            make_empty_files("train/1.png", "test/1.png") | {"a.csv": b"id,label\n1,a"},
            "matches 'test/1.png', 'train/1.png'",
        ),
        (
            make_empty_files(*DIRECTORY_SAMPLES) | {"a.csv": encode_table(row="{number}.png,kind {cat}")},
            r"directories \('cat', 'dog'\).*'kind 0', 'kind 1'",
        ),
        (
            make_empty_files(*DIRECTORY_SAMPLES) | {"a.csv": b"file,label\n1.png,cat\n2.png,dog\n3.png,dog"},
            "'dog'. disagree",
        ),
    ],
)
def test_label_table_raises_on_ambiguous_or_invalid_table(tmp_path, files, message):
    with pytest.raises(HopliteError, match=message):
        list_samples(write_source(tmp_path, files))
