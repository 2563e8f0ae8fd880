"""Robust accuracy per minute of training: `benchmarks.training` on a CPU, `benchmarks.training.gpu` on a GPU."""
