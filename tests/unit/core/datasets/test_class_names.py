import pytest

from hoplite_core.datasets.class_names import read_ordered_class_names
from hoplite_core.datasets.source_files import make_standalone_file
from hoplite_core.errors import HopliteError
from tests.support.datasets import list_classes, list_samples, make_empty_files, write_source

NUMBERED_CLASS_FILES = make_empty_files("0/a.png", "1/a.png", "2/a.png")
CLASS_NAMES = ("stop", "20 km/h", "give way")
NAME_LIST = b"stop\n20 km/h\ngive way\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("class_names.csv", b"ClassId,Name\n2,give way\n0,stop\n1,20 km/h\n3,unused"),
        ("signnames.csv", b"ClassId,SignName\n0,stop\n1,20 km/h\n2,give way"),
        ("labels.csv", b"id,label\n0,stop\n1,20 km/h\n2,give way"),
        ("labels.csv", b"class,label\nstop,0\n20 km/h,1\ngive way,2"),
        ("classes.csv", b"0,stop\n1,20 km/h\n2,give way"),
        ("categories.tsv", b"Nr\tSchild\n0\tstop\n1\t20 km/h\n2\tgive way"),
        ("Label Names.csv", b'name\n"stop"\n"20 km/h"\n"give way"'),
        ("classes.txt", NAME_LIST),
        ("meta/labels.txt", NAME_LIST.replace(b"\n", b" \r\n\r\n")),
        ("class_names.txt", NAME_LIST.decode().encode("utf-16")),
        ("labels.txt", b"0 stop\n1 20 km/h\n2 give way"),
        ("label_map.txt", b"# From the survey\n2:give way\n0:stop\n1:20 km/h"),
        ("classes.json", b'["stop", "20 km/h", "give way"]'),
        ("cat_to_name.json", b'{"2": "give way", "0": "stop", "1": "20 km/h"}'),
        ("class_indices.json", b'{"give way": 2, "stop": 0, "20 km/h": 1}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resolve_class_names_reads_common_formats(tmp_path, name, content):
    assert list_classes(write_source(tmp_path / "s.tar.gz", NUMBERED_CLASS_FILES | {name: content})) == CLASS_NAMES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("outputs", NAME_LIST),
        ("outputs.csv", b"ClassId;Name\r\n2;give way\r\n0;stop\r\n1;20 km/h"),
        ("outputs.txt", b"1. stop\n2. 20 km/h\n3. give way"),
        ("outputs.json", b'{"give way": 2, "stop": 0, "20 km/h": 1}'),
    ],
)
def test_read_ordered_class_names_reads_common_formats(tmp_path, name, content):
    source = write_source(tmp_path, {name: content})
    assert tuple(read_ordered_class_names(make_standalone_file(source / name))) == CLASS_NAMES


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"0,a\n2,c", "line 3: name has class id 2, expected 1"),
        (b"0,a\n0,b", "id 0, expected 1"),
        (b"2,a\n3,b", "id 2, expected 1"),
        (b"0,a\n1,", "line 3: name is empty"),
    ],
)
def test_read_ordered_class_names_requires_one_name_per_output(tmp_path, rows, message):
    with pytest.raises(HopliteError, match=message):
        read_ordered_class_names(make_standalone_file(write_source(tmp_path, {"a.csv": b"id,name\n" + rows}) / "a.csv"))


def test_resolve_class_names_reads_separate_source_for_one_based_ids(tmp_path):
    images = write_source(tmp_path / "s", make_empty_files("01/a.png", "02/a.png", "03/a.png"))
    assert list_classes(images, write_source(tmp_path, {"classes.txt": NAME_LIST}) / "classes.txt") == CLASS_NAMES


def test_resolve_class_names_preserves_leading_numbers_and_commas(tmp_path):
    write_source(tmp_path, NUMBERED_CLASS_FILES | {"labels.txt": b"20 km/h\n30 km/h, wet\n50 km/h"})
    assert list_classes(tmp_path) == ("20 km/h", "30 km/h, wet", "50 km/h")


def test_resolve_class_names_maps_ids_from_label_table(tmp_path):
    labels = b"id,label\n0,2\n1,0\n2,1\n3,1\n4,2\n5,0"
    files = make_empty_files(*(f"{index}.png" for index in range(6))) | {"labels.csv": labels, "classes.txt": NAME_LIST}
    write_source(tmp_path, files)
    assert [label for label, _ in list_samples(tmp_path).values()] == [
        CLASS_NAMES[class_id] for class_id in (2, 0, 1, 1, 2, 0)
    ]


def test_resolve_class_names_ignores_label_table_of_integers(tmp_path):
    files = make_empty_files("a.png", "b.png", "c.png", "d.png") | {"labels.csv": b"id,label\na,0\nb,1\nc,1\nd,0"}
    write_source(tmp_path, files)
    assert list_classes(tmp_path) == ("0", "1")


def test_resolve_class_names_preserves_non_numeric_labels(tmp_path):
    source = write_source(tmp_path, make_empty_files("cat/a.png", "dog/a.png") | {"classes.txt": NAME_LIST})
    assert list_classes(source) == ("cat", "dog")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("class_names.csv", b"ClassId,Name\n0,a\n2,c\n", "no name for class 1"),
        ("class_names.csv", b"ClassId,Name\n0,a\n1\n2,c", "line 3: Name is empty"),
        ("class_names.csv", b"ClassId,Name\n0,a\none,b\n", "line 3: ClassId is 'one'"),
        ("class_names.csv", b"ClassId,Name\n0,a\n1,a\n2,c", "'a'.* class 0"),
        ("class_names.csv", b"ClassId,Name\n0,stop, now\n", "line 2 has more cells"),
        ("class_names.csv", b"ClassId,Name\n0,a\n1,b\n2,c\n0,d", "but class 0 is 'a'"),
        ("class_names.csv", b"a,x\nb,y\nc,z", "no header with the columns ClassId and Name"),
        ("signnames.csv", b"", "lists 0 names"),
        ("labels.csv", b"ClassId,Name\n0,a\none,b\n2,c", "line 3: ClassId is 'one'"),
        ("classes.txt", b"Our signs\n" + NAME_LIST, "4 names.* from 0 to 2"),
        ("classes.txt", b"1 a\n2 b\n3 c", "no name for class 0"),
        ("class_names.json", b'["a", "b", "c",]', "is not valid JSON"),
        ("class_names.json", b'{"0": ["a"]}', "is not a list of names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resolve_class_names_raises_on_invalid_file(tmp_path, name, content, message):
    with pytest.raises(HopliteError, match=message):
        list_classes(write_source(tmp_path, NUMBERED_CLASS_FILES | {name: content}))
