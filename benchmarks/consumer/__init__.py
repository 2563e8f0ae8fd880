"""Consumer benchmarks: installation, startup, prediction, serving and update checks."""
