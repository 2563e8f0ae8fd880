import math

import pytest

from hoplite_core.errors import UsageError
from hoplite_core.images.pixel_ranges import check_pixel_range


@pytest.mark.parametrize(("minimum", "maximum"), [(0, 1), (0.5, 0.5), (-1e-6, 1 + 1e-6)])
def test_check_pixel_range_allows_rounding_error(minimum, maximum):
    check_pixel_range(minimum, maximum)


@pytest.mark.parametrize(
    ("minimum", "maximum"), [(-1e-4, 1), (0, 1.0001), (0, 255), (0, math.inf), (math.nan, math.nan)]
)
def test_check_pixel_range_rejects_other_ranges(minimum, maximum):
    with pytest.raises(UsageError, match=f"{minimum:g} to {maximum:g}"):
        check_pixel_range(minimum, maximum)


@pytest.mark.parametrize(
    ("minimum", "maximum", "expected_hint"), [(0, 255, "SCALE"), (-2.1, 2.6, "NORMALIZE"), (math.nan, math.nan, "NaN")]
)
def test_check_pixel_range_selects_hint(minimum, maximum, expected_hint):
    with pytest.raises(UsageError, match=expected_hint):
        check_pixel_range(minimum, maximum, scaling_hint="SCALE", normalization_hint="NORMALIZE")
