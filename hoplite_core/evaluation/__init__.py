"""Measurement of robust accuracy. The entry point is `evaluator.evaluate_robustness`."""
