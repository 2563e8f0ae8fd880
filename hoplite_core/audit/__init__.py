"""Robustness audits of third-party classifiers, and their import for adversarial fine-tuning.

`run` is the entry point of an audit, and `model_import` that of `hoplite add --from`. Both start from `context`, which
loads the model, resolves its preprocessing and checks that an accuracy measured with it is meaningful.
"""

from hoplite_core.errors import require_provider_extra
from hoplite_core.utils.environment import disable_hub_telemetry


def require_libraries() -> None:
    """Raise `HopliteError` unless this package's dependencies are installed. Call it before importing a submodule."""
    disable_hub_telemetry()
    require_provider_extra("An audit", ("torch", "scipy", "safetensors", "onnx2torch", "timm", "loky", "jinja2"))
