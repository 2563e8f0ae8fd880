"""Data poisoning attacks, with which screening is tested and benchmarked."""
