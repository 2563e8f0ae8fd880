"""Value ranges of pixels: [0, 1] for float inputs, and a dataset's own ranges for images of more than 8 bits."""

import math
from dataclasses import dataclass

from hoplite_core.errors import UsageError

ValueRange = tuple[float, float]

FULL_UINT16_RANGE: ValueRange = (0.0, 2.0**16 - 1)
COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16)

_UNIT_RANGE_TOLERANCE = 1e-5
_MAX_NORMALIZED_VALUE = 8  # no usual mean and std map a pixel in [0, 1] to more


@dataclass(frozen=True)
class PixelRanges:
    """The sample values that map to 0 and 255, for each sample type. The field names are keys of the manifest.

    If a range is None, an image of that type is decoded only if its own range is unambiguous. None instead of a
    `PixelRanges` selects the default scaling, which releases without `pixel_ranges` were trained on.
    """

    uint16: ValueRange | None = None
    other: ValueRange | None = None  # floats, and signed or 32-bit integers

    def __post_init__(self) -> None:
        for low, high in filter(None, (self.uint16, self.other)):
            if not -math.inf < low < high < math.inf:
                raise ValueError(f"a pixel range must be finite and increasing, got [{low}, {high}]")


def differs_from_default_scaling(ranges: PixelRanges | None) -> bool:
    """Return whether a decoder that ignores `ranges` would give the dataset's images other pixels."""
    return ranges is not None and (ranges.other is not None or ranges.uint16 not in (None, FULL_UINT16_RANGE))


def are_ranges_equivalent(first: PixelRanges | None, second: PixelRanges | None) -> bool:
    """Return whether `first` and `second` are equal, or are both equivalent to the default scaling."""
    return first == second or not (differs_from_default_scaling(first) or differs_from_default_scaling(second))


def is_in_unit_range(minimum: float, maximum: float) -> bool:
    """Return whether [`minimum`, `maximum`] is within [0, 1], up to rounding error. Return False for NaN."""
    return -_UNIT_RANGE_TOLERANCE <= minimum <= maximum <= 1 + _UNIT_RANGE_TOLERANCE


def check_pixel_range(
    minimum: float,
    maximum: float,
    *,
    scaling_hint: str = "Divide them by 255.",
    normalization_hint: str = "Pass images that are not normalized: normalization belongs inside the model.",
) -> None:
    """Check that `minimum` and `maximum`, the extrema of float pixels, are in [0, 1].

    Args:
        minimum: The smallest pixel value.
        maximum: The largest pixel value.
        scaling_hint: The fix to name if the values appear to be in [0, 255].
        normalization_hint: The fix to name for other finite values.

    Raises:
        UsageError: A value is outside [0, 1], or is NaN.
    """
    if is_in_unit_range(minimum, maximum):
        return
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        hint = "Some are NaN or infinite: check the step that produced them."
    elif minimum >= 0 and maximum > _MAX_NORMALIZED_VALUE:
        hint = scaling_hint
    else:
        hint = normalization_hint
    raise UsageError(f"Float pixel values must be in [0, 1], got values from {minimum:g} to {maximum:g}. {hint}")
