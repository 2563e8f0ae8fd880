"""The library behind Hoplite. It imports no orchestration framework; docs/architecture.md lists its layers."""
