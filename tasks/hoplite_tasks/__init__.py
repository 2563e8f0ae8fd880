"""The stages of the cycle, and the only code that imports Ray, DVC and MLflow."""

from hoplite_core.utils import environment

# This must run before any module of the package imports one of those libraries.
environment.disable_provider_telemetry()
