"""Loaders for Python models: an `nn.Module`, a callable that builds one, or a timm model, with optional weights."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from hoplite_core.audit.loaded_model import LoadedModel, wrap_model_errors
from hoplite_core.audit.metadata.documents import MetadataDocument, read_config_files
from hoplite_core.audit.preprocessing import Normalization, ResizeSpec, format_size
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageSize
from hoplite_core.models.execution import get_default_device

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # from DataParallel and torch.compile


def describe_module(network: nn.Module) -> LoadedModel:
    """Return `network`, on its current device, with the preprocessing that its attributes declare."""
    tensors = chain(network.parameters(), network.buffers())
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    if hasattr(network, "pretrained_cfg"):
        return _describe_timm_model(network, device)
    # The convention of the pretrainedmodels package. Without it, the model usually applies `mean` and `std` itself.
    keys = ["input_space", "input_range"]
    if all(hasattr(network, key) for key in keys):
        keys += ["mean", "std"]
    attributes = {key: getattr(network, key, None) for key in keys}
    document = MetadataDocument.parse("the model's attributes", attributes, is_general=True)
    return LoadedModel(network, device, documents=[document])


def add_config_files(loaded_model: LoadedModel, path: Path, *embedded: MetadataDocument) -> LoadedModel:
    """Add the `embedded` metadata of the model or weights file `path`, and the configuration files in its directory."""
    return replace(loaded_model, documents=[*embedded, *loaded_model.documents, *read_config_files(path)])


def load_callable(name: str, weights: Path | None) -> LoadedModel:
    """Import `package.module:attribute` or `directory/file.py:attribute`, a module or a callable that returns one."""
    module_name, _, attribute = name.rpartition(":")
    directory = Path.cwd()
    if module_name.endswith(".py"):
        directory = Path(module_name).parent.absolute()
        module_name = Path(module_name).stem
    # The directory stays in sys.path, because the model may import sibling modules in its forward pass.
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    with wrap_model_errors(f"Cannot import {name}", "The module must be installed or in the working directory."):
        target = pkgutil.resolve_name(f"{module_name}:{attribute}")
    with wrap_model_errors(
        f"Calling {name} failed", "The callable must return the model when called without arguments."
    ):
        network = target if isinstance(target, nn.Module) else target()
    if not isinstance(network, nn.Module):
        raise UsageError(f"{name} returns a {type(network).__name__}. The callable must return a torch.nn.Module.")
    if weights is None:
        return describe_module(network.to(get_default_device()))
    state_dict, metadata = _read_weights(weights)
    _load_state_dict(network, state_dict, weights)
    return add_config_files(describe_module(network.to(get_default_device())), weights, metadata)


def is_timm_name(name: str) -> bool:
    """Return whether timm has a model `name`."""
    import timm

    # `timm.is_model` accepts any tag after a dot, but `resnet18.onnx` is a missing file.
    return name in timm.list_pretrained() if "." in name else bool(timm.is_model(name))


def load_timm_model(name: str, weights: Path | None) -> LoadedModel:
    """Create a timm model with its published weights, or with `weights` for any number of classes."""
    import timm

    from hoplite_core.audit.loaders.hub import fetch_timm_weights

    if not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}. `timm.list_models()` lists the valid names.")
    with wrap_model_errors(f"Cannot load timm's {name}", "Check the name and the connection, or pass --weights."):
        hub_id = None if weights else fetch_timm_weights(name)
        overlay = {"hf_hub_id": hub_id} if hub_id else None
        network: Any = timm.create_model(name, pretrained=weights is None, pretrained_cfg_overlay=overlay)
    if weights is None:
        return replace(describe_module(network.eval().to(get_default_device())), has_known_preprocessing=True)
    state_dict, metadata = _read_weights(weights)
    head_weight = state_dict.get(f"{network.pretrained_cfg.get('classifier')}.weight")
    if head_weight is not None and len(head_weight) != network.num_classes:
        network.reset_classifier(len(head_weight))
    _load_state_dict(network, state_dict, weights)
    return add_config_files(describe_module(network.eval().to(get_default_device())), weights, metadata)


def _describe_timm_model(network: nn.Module, device: torch.device) -> LoadedModel:
    from timm.data.config import resolve_model_data_config
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    config = resolve_model_data_config(network)
    channel_count, height, width = config["input_size"]
    size = ImageSize(height, width)
    interpolation = config["interpolation"]
    description = f"timm's {config['crop_mode']} crop of {config['crop_pct']:g} to {format_size(size)}, {interpolation}"
    class_names: list[str] = []
    class_descriptions = {}
    if subset := infer_imagenet_subset(network):
        info = ImageNetInfo(subset)
        class_names = info.label_names()
        class_descriptions = {name: info.label_name_to_description(name).split(",")[0] for name in class_names}
    return LoadedModel(
        network,
        device,
        channel_count=channel_count,
        resize_spec=ResizeSpec(size, description, interpolation, _create_timm_transform(config, size)),
        normalization=Normalization(tuple(config["mean"]), tuple(config["std"])),
        candidate_class_names=class_names,
        class_descriptions=class_descriptions,
    )


def _create_timm_transform(config: dict[str, Any], size: ImageSize) -> Callable[[Image.Image], Image.Image]:
    """Return timm's evaluation transform for `config`, if possible as a `ResizeAndCrop`, which consumers support."""
    from timm.data.transforms_factory import create_transform
    from torchvision.transforms import CenterCrop, Compose, Resize

    transform: Any = create_transform(**config, normalize=False)
    steps = transform.transforms[:-1]  # the last step converts to a tensor
    if list(map(type, steps)) == [Resize, CenterCrop]:
        resize = steps[0].size if isinstance(steps[0].size, int) else ImageSize(*steps[0].size)
        return ResizeAndCrop(resize, size, steps[0].interpolation.value)
    return lambda image: Compose(steps)(image.convert("RGB"))


def _read_weights(path: Path) -> tuple[dict[str, Tensor], MetadataDocument]:
    """Return the state dict in `path`, which may be a training checkpoint, and its metadata. No code is executed."""
    source = f"the metadata of {path}"
    hint = "Pass a safetensors file, or the output of torch.save(model.state_dict(), file); other pickles are rejected."
    with wrap_model_errors(f"Cannot read weights from {path}", hint):
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return safetensors.torch.load_file(path), MetadataDocument.parse(source, file.metadata())
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    nested_values = [checkpoint.get(key) for key in _CHECKPOINT_KEYS] if isinstance(checkpoint, Mapping) else []
    state_dict = next(filter(_is_state_dict, (checkpoint, *nested_values)), None)
    if state_dict is None:
        raise HopliteError(f"{path} contains no state dict. {hint}")
    # A `mean` inside the state dict is a buffer that the model applies itself, so it is not metadata.
    metadata = {}
    if state_dict is not checkpoint:
        metadata = {key: value for key, value in checkpoint.items() if value is not state_dict}
    tensors = {str(key): tensor for key, tensor in state_dict.items()}
    return tensors, MetadataDocument.parse(source, metadata, is_general=True)


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def _load_state_dict(network: nn.Module, state_dict: Mapping[str, Tensor], path: Path) -> None:
    """Load `state_dict` strictly, after removing the key prefixes of wrappers."""
    expected = network.state_dict()
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) and key not in expected for key in state_dict):
            state_dict = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items()}
    # Older checkpoints lack BatchNorm's step counter, which does not affect predictions.
    counters = {key: tensor for key, tensor in expected.items() if key.endswith("num_batches_tracked")}
    actual = counters | dict(state_dict)
    mismatches = {
        "missing keys": expected.keys() - actual.keys(),
        "unexpected keys": actual.keys() - expected.keys(),
        "size mismatch": {key for key in expected.keys() & actual.keys() if expected[key].shape != actual[key].shape},
    }
    errors = [f"{kind}: {format_truncated_list(keys, max_count=3)}" for kind, keys in mismatches.items() if keys]
    if errors:
        raise HopliteError(
            f"The weights in {path} do not match the model ({'; '.join(errors)}). Pass the model that saved them."
        )
    network.load_state_dict(actual)
