"""Configuration for all tests. Telemetry is disabled here, before any library that sends it is imported."""

import secrets
import signal

import pytest
from hypothesis import settings

from hoplite_core.utils import environment

ALLOWED_SKIP_REASONS = ("GPU", "git history")  # what CI cannot install

pytest_plugins = ["tests.support.entry_points", "tests.support.seaweed", "tests.support.tiers"]

environment.disable_provider_telemetry()
environment.set_default_variables(environment.LOCAL_RAY_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})
# Each xdist worker has one core. A fixed thread count also gives the same weights whatever the machine's core count.
environment.set_default_variables({"OMP_NUM_THREADS": "1"})

# A shell starts background jobs with SIGINT ignored. The commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="Fail any test that skips, unless it needs a GPU or git history."
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_disallowed_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_disallowed_skip((yield), collector.config)


def _fail_disallowed_skip(report, config):
    is_allowed = any(reason in str(report.longrepr) for reason in ALLOWED_SKIP_REASONS) if report.skipped else True
    if config.getoption("--no-skips") and not is_allowed:
        report.outcome = "failed"
        report.longrepr = f"--no-skips forbids this skip: {report.longrepr}"
    return report
