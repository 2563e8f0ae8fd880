"""The MLflow model registry and its read-only UI."""
