"""Running a package with ONNX Runtime. `model.Model` is the entry point."""
