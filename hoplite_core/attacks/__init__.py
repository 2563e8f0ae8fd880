"""Adversarial attacks. `runner` runs one by name, `arsenal` is the registry, and `attempt` defines the interface."""
