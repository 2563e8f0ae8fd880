"""A pytest plug-in that assigns tests to tiers, schedules the slowest files first and limits unit test CPU time."""

import os

import pytest

from tests.support.paths import REPOSITORY_ROOT

MAX_UNIT_CPU_SECONDS = 20
"""Several times the cost of the slowest unit test, so that a slow machine passes too."""

# xdist hands out whole files in this order. Short files must come last, or one worker idles while the other finishes.
LONGEST_FIRST = (
    "tests/e2e/test_cycle.py",
    "tests/e2e/test_up.py",
    "tests/integration/flows/",
    "tests/e2e/",
    "tests/integration/defences/",
    "tests/integration/tasks/",
    "tests/integration/",
    "tests/unit/core/screening/",
    "tests/unit/core/defences/",
    "tests/unit/core/training/",
    "tests/unit/core/evaluation/",
    "tests/unit/core/delivery/",
    "tests/unit/cli/",
)
_SERVICE_FIXTURES = {"seaweed", "ray"}


def make_integration_param(*values):
    """Return a parameter set of a unit test that runs with the integration tier."""
    return pytest.param(*values, marks=pytest.mark.integration)


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(REPOSITORY_ROOT / "tests/unit") and not _is_integration_test(item):
            item.add_marker("unit")
    items.sort(key=_get_schedule_rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    start = _get_cpu_seconds()
    result = yield
    cpu_seconds = _get_cpu_seconds() - start
    if item.get_closest_marker("unit") and cpu_seconds > MAX_UNIT_CPU_SECONDS:
        pytest.fail(
            f"This unit test took {cpu_seconds:.0f} CPU seconds, and the limit is {MAX_UNIT_CPU_SECONDS}. "
            "Make it cheaper, or mark it with `pytest.mark.integration`.",
            pytrace=False,
        )
    return result


def _is_integration_test(item):
    if item.get_closest_marker("integration") or _SERVICE_FIXTURES.intersection(item.fixturenames):
        return True
    # A fixture that is parametrised with "s3" requests SeaweedFS only when it runs.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(parameter, str) and parameter == "s3" for parameter in parameters)


def _get_schedule_rank(item):
    ranks = (rank for rank, prefix in enumerate(LONGEST_FIRST) if item.nodeid.startswith(prefix))
    return next(ranks, len(LONGEST_FIRST))


def _get_cpu_seconds():
    """Return the CPU time of this process and its finished children, which excludes other load."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
