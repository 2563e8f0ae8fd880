import pytest

from hoplite_core.datasets.format_selection import select_image_size
from hoplite_core.datasets.ingest import measure_image_size
from hoplite_core.images.types import ImageSize
from tests.support.datasets import open_paths, write_source
from tests.support.images import encode_image, make_exif_orientation, make_photo


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(28, 28)] * 3, (28, 28)),
        ([(40, 96)] * 3, (40, 96)),
        ([(97, 97)] * 3, (64, 64)),
        ([(4, 4)] * 3, (32, 32)),
        ([(25, 27), (63, 200), (250, 250)], (32, 32)),
        ([(25, 27), (64, 200), (3000, 4000)], (64, 64)),
    ],
)
def test_select_image_size_returns_expected_size(sizes, expected):
    assert select_image_size([ImageSize(*size) for size in sizes]) == expected


def test_measure_image_size_applies_exif_orientation(tmp_path):
    rotated = encode_image(make_photo(40, 24), "JPEG", exif=make_exif_orientation(6))
    write_source(tmp_path, {"cat/a.jpg": rotated, "dog/a.jpg": rotated, "cat/empty.jpg": b""})
    with open_paths(tmp_path) as source_index:
        assert measure_image_size(source_index) == ImageSize(40, 24)
