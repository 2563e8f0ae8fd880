"""Benchmarks of repeated cycles: adapting to new threats, scaling to many hoplites, and disk usage."""
