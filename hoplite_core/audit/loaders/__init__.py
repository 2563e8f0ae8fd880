"""Loading a model from any supported format. Loaders with slow dependencies are imported on first use."""

import os
from pathlib import Path

from torch import nn

from hoplite_core.audit.loaded_model import LoadedModel
from hoplite_core.audit.loaders import modules
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.utils.filesystem import is_file
from hoplite_core.workspace.layout import Workspace

_SUPPORTED_FORMATS = "an .onnx file, a .pt2 file from torch.export, module:callable, timm/NAME or a hoplite's name"
_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def load_model(model: nn.Module | str | os.PathLike[str], weights: Path | None, workspace: Workspace) -> LoadedModel:
    """Load `model` with the loader for its format.

    Args:
        model: A module, a file, `module:callable`, a timm name, or the name of a hoplite.
        weights: A state dict to load into `module:callable` or a timm model.
        workspace: Where to look up the name of a hoplite.

    Raises:
        HopliteError: `model` has no supported format, or cannot be loaded.
    """
    if isinstance(model, nn.Module):
        _check_no_weights(weights)
        return modules.describe_module(model)
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, {_SUPPORTED_FORMATS}.")

    name = os.fspath(model)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if is_file(path):
        return _load_file(path, weights)
    if name.startswith("timm/"):
        return modules.load_timm_model(name.removeprefix("timm/"), weights)
    module_name, _, attribute = name.rpartition(":")
    if module_name and all(map(str.isidentifier, attribute.split("."))):
        return modules.load_callable(name, weights)
    ledger = Ledger(workspace.ledger_file)
    if name in ledger.list_names():
        from hoplite_core.audit.loaders.release import load_release

        _check_no_weights(weights)
        return load_release(ledger, name, workspace)
    if modules.is_timm_name(name):
        return modules.load_timm_model(name, weights)
    raise HopliteError(
        f"{name!r} is neither a file nor a hoplite with a release in {workspace.root}. Pass {_SUPPORTED_FORMATS}."
    )


def _load_file(path: Path, weights: Path | None) -> LoadedModel:
    from hoplite_core.audit.loaders.torch_export import is_exported_program, load_exported_program

    if is_exported_program(path):
        _check_no_weights(weights)
        return modules.add_config_files(load_exported_program(path), path)
    if path.suffix.lower() == ".onnx":
        from hoplite_core.audit.loaders.onnx_model import load_onnx_model

        _check_no_weights(weights)
        return modules.add_config_files(load_onnx_model(path, str(path)), path)
    if path.suffix.lower() in _WEIGHTS_SUFFIXES:
        raise UsageError(
            f"{path} is not a torch.export file. If it holds weights, pass it with --weights, and pass the model as "
            "module:callable or timm/NAME."
        )
    raise UsageError(f"{path} has an unsupported format. Pass {_SUPPORTED_FORMATS}.")


def _check_no_weights(weights: Path | None) -> None:
    if weights:
        raise UsageError(f"--weights {weights} requires module:callable or timm/NAME. This model includes its weights.")
