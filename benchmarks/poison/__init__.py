"""Benchmarks of screening against backdoors, label flips and Poison Frogs."""
