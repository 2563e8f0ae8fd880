"""Benchmarks of the defences: against three attackers, against their published claims, and as `auto` selects them."""
