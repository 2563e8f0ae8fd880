"""Tables give the same dataset in every CSV dialect and encoding that a spreadsheet exports."""

import csv
import io
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hoplite_core.datasets import tables
from hoplite_core.errors import HopliteError
from tests.support.datasets import list_classes, list_samples, make_empty_files, write_source

CLASS_NAMES = ["c\u00e9dez le passage", "Stra\u00dfe; 30", 'stop, "now"']


@st.composite
def generate_spreadsheet_exports(draw, header, rows):
    """Generate `header` and `rows` in any CSV dialect.

    Integer cells can gain leading zeros, decimals or an exponent.
    """
    delimiter = draw(st.sampled_from(",;\t|"))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    format_integer = draw(st.sampled_from(["{}", "{:03}", "{}.0", "{},00", "{:.2E}"])).format
    apply_case = draw(st.sampled_from([str, str.upper, str.title]))
    padding_formats = ["{}", " {} "]
    if encoding != "cp1252":  # no-break spaces make a code page undetectable
        padding_formats.append("{}\u00a0")
    add_padding = draw(st.sampled_from(padding_formats)).format
    column_order = draw(st.permutations(range(len(header))))
    leading_cells = [""] * draw(st.integers(0, 1))
    trailing_cells = [""] * draw(st.integers(0, 2))

    lines = [[apply_case(name) for name in header]]
    for row in draw(st.permutations(rows)):
        lines.append([format_integer(cell) if isinstance(cell, int) else cell for cell in row])
    lines = [
        leading_cells + [add_padding(cells[column]) for column in column_order] + trailing_cells for cells in lines
    ]
    for _ in range(draw(st.integers(0, 2))):
        lines.insert(draw(st.integers(0, len(lines))), draw(st.sampled_from([[], [""] * len(header), [" "]])))
    titles = draw(st.sampled_from([[], [["Our signs, May; final"]], [["Name", "signs.xlsx"], ["Rows", "6"], []]]))

    text = io.StringIO(newline="")
    newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text.write(draw(st.sampled_from(["", f"sep={delimiter}{newline}"])))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(titles + lines)
    return text.getvalue().encode(encoding)


def read_temporary_source(read, files):
    with tempfile.TemporaryDirectory() as directory:
        return read(write_source(Path(directory), files))


@settings(max_examples=100)
@given(
    generate_spreadsheet_exports(
        ["id", "label", "split"],
        [[number, CLASS_NAMES[number % 3], "train" if number < 11 else "test"] for number in range(7, 13)],
    )
)
def test_open_sources_reads_label_table_in_any_dialect(table):
    expected = {
        f"images/{number:05}.png": (CLASS_NAMES[number % 3], "train" if number < 11 else "test")
        for number in range(7, 13)
    }
    assert read_temporary_source(list_samples, make_empty_files(*expected) | {"labels.csv": table}) == expected


@given(generate_spreadsheet_exports(["ClassId", "Name"], list(zip([0, 2, 10], CLASS_NAMES, strict=True))))
def test_open_sources_reads_class_names_in_any_dialect(table):
    files = make_empty_files("0/a.png", "2/a.png", "10/a.png") | {"class_names.csv": table}
    assert read_temporary_source(list_classes, files) == tuple(CLASS_NAMES)


@given(generate_spreadsheet_exports(["Filename", "Roi.X1", "ClassId"], [["00000.ppm", 5, 10], ["00001.ppm", 6, 2]]))
def test_open_sources_reads_gtsrb_table_in_any_dialect(table):
    files = make_empty_files("00000.ppm", "00001.ppm") | {"GT-final_test.csv": table}
    assert read_temporary_source(list_samples, files) == {"00000.ppm": ("10", None), "00001.ppm": ("2", None)}


FUZZ_TOKENS = [
    *("file", "id", "label", "name", "split", "a.png", "0/a.png", "a", "0", "1", "9" * 5000, "1e+99", "cat", "test"),
    *(",", ",", ";", "\t", " ", '"', "\n", "\n", "\r", "\0", "/", "..", "\u00e9", "[", "]", "{", "}", ":"),
]


@settings(max_examples=200)
@given(
    name=st.sampled_from(["labels.csv", "a.tsv", "train.txt", "_classes.csv", "class_names.csv", "classes.json"]),
    header=st.sampled_from(["", "file,label\n", "file,label\na.png,1\n", "id,name\n0,x\n", "filename,a,b\na,1,0\n"]),
    tokens=st.lists(st.sampled_from(FUZZ_TOKENS), max_size=20),
    images=st.sampled_from([("a.png", "1.png"), ("0/a.png", "1/1.png")]),
)
def test_open_sources_returns_all_images_or_raises_for_fuzzed_table(name, header, tokens, images):
    try:
        samples = read_temporary_source(
            list_samples, make_empty_files(*images) | {name: (header + "".join(tokens)).encode()}
        )
    except HopliteError:
        return
    assert samples.keys() == set(images)


@pytest.mark.parametrize(
    "table",
    [b'file, label\n"a.png" , "cat" \n"b.png" , "dog" \n', b"file,label\na.png,cat\nfile,label\nb.png,dog"],
    ids=["padded quotes", "concatenated tables"],
)
def test_open_sources_reads_padded_quotes_and_repeated_headers(tmp_path, table):
    write_source(tmp_path, make_empty_files("a.png", "b.png") | {"labels.csv": table})
    assert list_samples(tmp_path) == {"a.png": ("cat", None), "b.png": ("dog", None)}


def test_open_sources_detects_encoding_from_late_non_ascii_text(tmp_path):
    table = b"file,label,note\n" + (b"a.png,cat," + b"in the garden " * 70 + b"\n") * 300 + b"b.png,Stra\xdfe"
    source = write_source(tmp_path, make_empty_files("a.png", "b.png") | {"labels.csv": table})
    assert list_classes(source) == ("Stra\u00dfe", "cat")


NAMES_BY_CODE_PAGE = {
    "cp1250": ("zakaz wjazdu", "przejście dla pieszych", "ustąp pierwszeństwa"),
    "cp1251": ("кошка", "лошадь", "собака"),
    "cp1252": ("Fußgänger", "Käse", "Äpfel"),
    "cp1253": ("άλογο", "γάτα", "σκύλος"),
    "cp1254": ("başlangıç", "güneş ışığı", "yağmur"),  # noqa: RUF001
    "cp866": ("кошка", "лошадь", "собака"),
    "cp932": ("ねこ", "一時停止", "横断歩道"),
    "gbk": ("人行横道", "停车让行", "禁止通行"),
    "cp949": ("고양이", "자동차", "자전거"),
    "cp950": ("停車再開", "禁止進入", "行人穿越道"),
}


@pytest.mark.parametrize(("encoding", "names"), NAMES_BY_CODE_PAGE.items(), ids=NAMES_BY_CODE_PAGE)
def test_open_sources_decodes_regional_code_pages(tmp_path, encoding, names):
    rows = "".join(f"{number};{name}\r\n" for number, name in enumerate(names))
    labels = {"labels.csv": f"file;label\r\n{rows.replace(';', '.png;')}".encode(encoding)}
    write_source(tmp_path / "labelled", make_empty_files("0.png", "1.png", "2.png") | labels)
    files = make_empty_files("0/a.png", "1/a.png", "2/a.png") | {"classes.csv": rows.encode(encoding)}
    write_source(tmp_path / "named", files)
    assert tuple(label for label, _ in list_samples(tmp_path / "labelled").values()) == names
    assert list_classes(tmp_path / "named") == names


CLASS_DIRECTORY_FILES = make_empty_files("0/a.png", "1/b.png")


@pytest.mark.parametrize(
    ("images", "name", "text"),
    [
        (make_empty_files("a.png", "b.png"), "labels.csv", "file,label\na.png,{}\nb.png,{}"),
        (make_empty_files("a.png", "b.png"), "pets.csv", "file,label\na.png,{}\nb.png,{}"),
        (CLASS_DIRECTORY_FILES, "pets.csv", "file,label\na.png,{}\nb.png,{}"),
        (CLASS_DIRECTORY_FILES, "classes.csv", "id,label\n0,{}\n1,{}"),
        (CLASS_DIRECTORY_FILES, "class_names.csv", "id,label\n0,{}\n1,{}"),
    ],
)
def test_open_sources_warns_once_about_ambiguous_code_page(tmp_path, caplog, images, name, text):
    write_source(tmp_path, images | {name: text.format("猫", "犬").encode("cp932")})
    with suppress(HopliteError):  # the table may contradict the directories
        list_samples(tmp_path)
    (message,) = caplog.messages
    assert name in message


def test_open_sources_ignores_unrelated_table_in_ambiguous_code_page(tmp_path):
    unrelated_table = "item,price\n猫,3\n犬,4".encode("cp932")
    files = CLASS_DIRECTORY_FILES | {
        "labels.csv": b"file,label\na.png,0\nb.png,1",
        "shop.csv": unrelated_table,
        "0/shop.csv": unrelated_table,
    }
    write_source(tmp_path, files)
    assert list_classes(tmp_path) == ("0", "1")


@pytest.mark.parametrize(("encoding", "newline"), [("mac-roman", "\r"), ("cp850", "\r\n")])
def test_open_sources_decodes_mac_and_dos_tables(tmp_path, encoding, newline):
    table = newline.join(["file,label", "a.png,Käse", "b.png,Müll"]).encode(encoding)
    write_source(tmp_path, make_empty_files("a.png", "b.png") | {"labels.csv": table})
    assert list_classes(tmp_path) == ("Käse", "Müll")


def test_open_sources_warns_about_code_page_with_no_break_spaces(tmp_path, caplog):
    table = "file,label\u00a0\r\na.png,Käse\u00a0\r\nb.png,Müll".encode("cp1252")
    write_source(tmp_path, make_empty_files("a.png", "b.png") | {"labels.csv": table})
    with suppress(HopliteError):  # the header may be decoded wrongly
        list_classes(tmp_path)
    assert "labels.csv" in caplog.text


def test_open_sources_rejects_table_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 10)
    with pytest.raises(HopliteError, match=r"labels\.csv is larger than"):
        list_samples(write_source(tmp_path, make_empty_files("a.png") | {"labels.csv": b"file,label\na.png,cat"}))
