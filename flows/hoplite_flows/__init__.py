"""Prefect flows: stage order, retries and scheduling."""

from hoplite_core.utils import environment

# This must run before any module of the package imports Prefect.
environment.disable_provider_telemetry()
