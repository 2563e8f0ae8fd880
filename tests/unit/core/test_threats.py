"""Parsing, validation and formatting of threats."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.errors import UsageError
from hoplite_core.threats import Threat, format_eps, parse_eps


@pytest.mark.parametrize(
    ("text", "expected"), [("8/255", 8 / 255), (" 8 / 255 ", 8 / 255), ("0.1", 0.1), (0.3, 0.3), ("1e-2", 0.01)]
)
def test_parse_eps_is_exact(text, expected):
    assert parse_eps(text) == expected


@pytest.mark.parametrize("text", ["", "nan", "inf", "1/0", "0,1", "eight", "1e999", "1e999999999", True])
def test_parse_eps_rejects_non_number(text):
    with pytest.raises(UsageError, match=f"8/255.*{re.escape(repr(text))}"):
        parse_eps(text)


@pytest.mark.parametrize(
    ("norm", "eps", "pattern"),
    [
        ("linf", 8, "got 8.* 8/255"),
        ("linf", 1, "got 1.* 1/255"),
        ("l2", -0.5, r"eps.*-0\.5"),
        ("l2", float("nan"), "eps.*nan"),
        ("l0", 2.5, r"integer.*2\.5"),
        ("patch", 5, r"got 5.* 0\.05"),
        ("l3", 1, "'l3'"),
    ],
)
def test_threat_rejects_invalid_norm_or_eps(norm, eps, pattern):
    with pytest.raises(UsageError, match=pattern):
        Threat(norm, eps)


def test_threat_str_uses_shortest_eps():
    threats = [Threat("linf", 8 / 255), Threat("linf", 0.2), Threat("l2", 2.0), Threat("linf", 0.031)]
    assert list(map(str, threats)) == ["Linf 8/255", "Linf 0.2", "L2 2", "Linf 0.031"]


@given(st.floats(0, 1e6))
def test_format_eps_round_trips(eps):
    assert parse_eps(format_eps(eps)) == eps
