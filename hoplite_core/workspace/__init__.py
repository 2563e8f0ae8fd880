"""The provider's workspace directory: its settings, paths, locks and file ownership."""
