"""The measurements in docs/benchmarks.md. Run each from the checkout: `.venv/bin/python -m benchmarks.NAME --help`."""

from hoplite_core.utils import environment

environment.disable_provider_telemetry()
