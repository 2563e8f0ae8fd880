"""The safetensors format of a defended classifier (`weights.safetensors` and `network.safetensors`).

A file holds the model's tensors, and its metadata as JSON in the uint8 tensor `architecture`. Reading it never
unpickles. The ledger records each file's SHA-256, so the tensor keys, the metadata keys and their order are frozen.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import restore_defences
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.models.traced import GraphNode, TracedGraph

_METADATA_KEY = "architecture"
_NETWORK_PREFIX = "network."
_STORED_COMPONENT_PREFIX = "parts"
# By component, the stored name of each buffer, parameter or submodule whose attribute has a different name.
_STORED_NAMES: Mapping[str, Mapping[str, str]] = {
    "auxiliary_network": {"hidden_weight": "hidden", "hidden_bias": "biases", "output_weight": "last"},
    "crop": {"row_matrices": "rows", "column_matrices": "columns"},
    "defense_gan": {"initial_latents": "starts", "step_size": "rate", "prior_weight": "prior"},
    "mutation": {"shared_factor": "shared", "mutant_factors": "own"},
    "siamese": {"convolutions": "local"},
    "statistical": {"class_means": "means", "reference_embedding": "reference", "reference_count": "reference_images"},
    "trapdoor": {
        "pattern_indices": "pixels",
        "pattern_colors": "colours",
        "neuron_indices": "sampled",
        "clean_similarities": "usual",
    },
}


def serialize_classifier(model: DefendedClassifier) -> bytes:
    """Return a safetensors file with the architecture, defence settings and tensors of `model`."""
    metadata = _encode_architecture(model.architecture) | {"sharpness": model.inverse_temperature}
    if model.defences.names:
        metadata["defences"] = model.defences.settings
    tensors = {_to_stored_key(key): tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    tensors[_METADATA_KEY] = torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8)
    return _save_tensors(tensors)


def deserialize_classifier(content: bytes) -> DefendedClassifier:
    """Rebuild a classifier on the CPU from the output of `serialize_classifier`.

    Raises:
        UsageError: `content` names a defence that is not installed.
    """
    import safetensors.torch

    tensors = safetensors.torch.load(content)
    metadata = json.loads(tensors.pop(_METADATA_KEY).numpy().tobytes())
    defences = restore_defences(metadata.get("defences", {}))
    if "steps" in metadata:
        # Sorted, because distributed workers and the optimizer's saved state rely on a fixed parameter order.
        network_keys = sorted(key for key in tensors if key.startswith(_NETWORK_PREFIX))
        network_tensors = {key.removeprefix(_NETWORK_PREFIX): tensors[key] for key in network_keys}
        model = DefendedClassifier(_decode_traced_graph(metadata), network_tensors)
    else:
        model = DefendedClassifier.from_seed(_decode_architecture(metadata), seed=0)
    model.set_defences(defences, seed=0)
    keys_by_stored_key = {_to_stored_key(key): key for key in model.state_dict()}
    model.load_state_dict({keys_by_stored_key.get(key, key): tensor for key, tensor in tensors.items()})
    model.inverse_temperature = metadata["sharpness"]
    return model


def serialize_original_state_dict(model: DefendedClassifier) -> bytes | None:
    """Return a safetensors file for `load_state_dict` of the class that the network of `model` was traced from.

    Returns:
        None if there is no such class, or if the weights alone are not the model that was evaluated. That is so with a
        preprocessor, or a defence that modifies the weights: trapdoors would be exported without their detector.
    """
    graph = model.architecture
    if not isinstance(graph, TracedGraph) or not graph.original_keys:
        return None
    if model.preprocessors or model.defences.weight_modifiers:
        return None
    tensors = model.network.state_dict()
    tensors |= {name: tensors[name] * model.inverse_temperature for name in graph.head_tensor_names}
    # Cloned, because safetensors rejects tied weights.
    return _save_tensors({key: tensors[name].cpu().contiguous().clone() for key, name in graph.original_keys.items()})


def _to_stored_key(state_dict_key: str) -> str:
    """Translate a classifier's `state_dict_key` to the key of the same tensor in the stored file format."""
    if state_dict_key.startswith(_NETWORK_PREFIX):
        return state_dict_key
    _, component, attribute, *suffix = state_dict_key.split(".")
    stored_name = _STORED_NAMES.get(component, {}).get(attribute, attribute)
    return ".".join([_STORED_COMPONENT_PREFIX, component, stored_name, *suffix])


def _encode_architecture(architecture: Architecture | TracedGraph) -> dict[str, Any]:
    if isinstance(architecture, TracedGraph):
        return _encode_traced_graph(architecture)
    return {
        "shape": architecture.shape,
        "classes": architecture.class_count,
        "width": architecture.width,
        "family": architecture.family,
        "blocks": architecture.block_count,
        "tone": architecture.input_transform,
        "early_block": architecture.has_early_block,
    }


def _decode_architecture(metadata: Mapping[str, Any]) -> Architecture:
    return Architecture(
        shape=ImageShape(*metadata["shape"]),
        class_count=metadata["classes"],
        width=metadata["width"],
        family=metadata["family"],
        block_count=metadata["blocks"],
        input_transform=metadata["tone"],
        has_early_block=metadata["early_block"],
    )


def _encode_traced_graph(graph: TracedGraph) -> dict[str, Any]:
    return {
        "title": graph.title,
        "shape": graph.shape,
        "classes": graph.class_count,
        "steps": [[node.name, node.function, node.arguments, node.keywords] for node in graph.nodes],
        "learned": graph.parameter_names,
        "owners_names": graph.original_keys,
    }


def _decode_traced_graph(metadata: Mapping[str, Any]) -> TracedGraph:
    return TracedGraph(
        title=metadata["title"],
        shape=ImageShape(*metadata["shape"]),
        class_count=metadata["classes"],
        nodes=[
            GraphNode(name, function, arguments, keywords) for name, function, arguments, keywords in metadata["steps"]
        ],
        parameter_names=metadata["learned"],
        original_keys=metadata["owners_names"],
    )


def _save_tensors(tensors: dict[str, Tensor]) -> bytes:
    import safetensors.torch  # imported lazily, so that training and evaluation need only torch

    return safetensors.torch.save(tensors)
