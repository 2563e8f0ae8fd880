"""Rendering of self-contained HTML pages from Jinja templates, and the layout of their SVG charts.

Every page extends `templates/base.html`, and `templates/components.html` draws the charts.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from hoplite_core.images.transforms import encode_png
from hoplite_core.threats import NORMS, Threat

# The plot area, in an SVG view box of 420 x 236.
PLOT_LEFT = 46
PLOT_RIGHT = 400
PLOT_TOP = 12
PLOT_BOTTOM = 192
_MAX_TICK_INTERVALS = 6


class ChartLine(NamedTuple):
    """A named series of (x, y) points."""

    name: str
    points: Sequence[tuple[float, float]]


class ChartLayout(NamedTuple):
    """A chart in SVG coordinates. Each tick is a position and its label."""

    lines: list[ChartLine]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render_page(template: str, **variables: object) -> bytes:
    """Render `template` as UTF-8. All values are HTML-escaped, and an undefined name is an error."""
    return _get_environment().get_template(template).render(variables).encode(errors="backslashreplace")


def encode_data_url(image: NDArray[np.uint8]) -> str:
    """Encode the CHW `image` as a `data:` URL of a PNG file."""
    return "data:image/png;base64," + base64.b64encode(encode_png(image)).decode()


def compute_chart_layout(lines: Sequence[ChartLine], tick_labels: Mapping[float, str] | None = None) -> ChartLayout:
    """Convert `lines` of accuracies to SVG coordinates.

    The y axis always spans 0 to 100%, so that small changes are not exaggerated. Without `tick_labels`, the x axis
    starts at 0 and has ticks at round numbers.
    """
    x_values = [x for line in lines for x, _ in line.points]
    x_min = min(x_values) if tick_labels else 0
    x_max = max(x_values)

    def scale_x(x: float) -> float:
        fraction = (x - x_min) / (x_max - x_min) if x_max > x_min else 0.5
        return round(PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * fraction, 1)

    def scale_y(accuracy: float) -> float:
        return round(PLOT_BOTTOM - (PLOT_BOTTOM - PLOT_TOP) * accuracy, 1)

    return ChartLayout(
        lines=[ChartLine(line.name, [(scale_x(x), scale_y(y)) for x, y in line.points]) for line in lines],
        x_ticks=[(scale_x(x), label) for x, label in (tick_labels or _compute_round_ticks(x_max)).items()],
        y_ticks=[(scale_y(accuracy), f"{accuracy:.0%}") for accuracy in (0, 0.25, 0.5, 0.75, 1)],
    )


def _compute_round_ticks(x_max: float) -> dict[float, str]:
    min_step = (x_max or 1) / _MAX_TICK_INTERVALS
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    return {index * step: f"{index * step:,.10g}" for index in range(int(x_max / step + 1e-9) + 1)}


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hoplite_core.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters |= {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "points": lambda change: f"{change * 100:+.1f}".replace("-", "\N{MINUS SIGN}"),
        "sentence": lambda text: f"{text[:1].upper()}{text[1:].rstrip('.')}.",
        "data_url": encode_data_url,
        "threat": Threat.parse,
    }
    environment.globals |= {"ChartLine": ChartLine, "compute_chart_layout": compute_chart_layout, "NORMS": NORMS}
    return environment
