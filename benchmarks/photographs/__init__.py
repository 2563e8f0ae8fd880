"""Fine-tuning on photographs: a whole `cycle`, a `user_model` at several budgets, and Hoplite against its `peers`."""

from hoplite_core.utils import environment

environment.disable_hub_telemetry()
