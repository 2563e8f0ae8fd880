import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from hoplite_core.utils.text import encode_csv, unescape_csv_cell


@settings(max_examples=300)
@given(st.lists(st.text("=+-@'\",;\t\r\n aé", max_size=8), min_size=2, max_size=3))
def test_encode_csv_escapes_formulas_reversibly_for_any_delimiter(row):
    text = encode_csv([row]).decode("utf-8-sig")
    for delimiter in ",;\t":
        cells = [cell for line in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in line]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert [unescape_csv_cell(cell) for cell in next(csv.reader(io.StringIO(text, newline="")))] == row
