"""The stored form of a classifier. Its keys are frozen, because the ledger records each file's SHA-256."""

import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import load_defence_registry, parse_defences
from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from tests.support.traced import make_traced_classifier

ARCHITECTURE = Architecture(
    ImageShape(3, 8, 8),
    class_count=4,
    width=8,
    family="resnet",
    block_count=0,
    input_transform="contrast",
    has_early_block=True,
)
NETWORK_KEYS = {f"network.{layer}.{name}" for layer in ("1", "3.branch.0", "5") for name in ("weight", "bias")}
COMPONENT_KEYS = {
    "adversarial-training": "",
    "ibp": "",
    "distillation": "",
    "input-gradient": "",
    "lipschitz": "",
    "prototype-conformity": "centres",
    "smoothing": "noise",
    "inpainting": "",
    "jpeg": "",
    "bit-depth": "",
    "defense-gan": "starts rate prior generator.0.weight generator.0.bias generator.2.weight generator.2.bias "
    "generator.4.weight generator.4.bias",
    "crop": "rows columns",
    "statistical": "threshold spread whitening means frequencies reference reference_images",
    "auxiliary-network": "threshold spread hidden biases last",
    "mutation": "threshold spread shared own",
    "siamese": "threshold spread local.0.weight local.0.bias local.2.weight local.2.bias dense.weight dense.bias",
    "trapdoor": "threshold spread pixels colours sampled signatures usual",
}


def read_metadata(content):
    return safetensors.torch.load(content)["architecture"].numpy().tobytes().decode()


@pytest.mark.parametrize("name", load_defence_registry())
def test_serialize_classifier_writes_frozen_tensor_keys(name):
    content = serialize_classifier(DefendedClassifier.from_seed(ARCHITECTURE, 0).set_defences(parse_defences(name), 1))
    component_keys = {f"parts.{name.replace('-', '_')}.{key}" for key in COMPONENT_KEYS[name].split()}
    assert set(safetensors.torch.load(content)) == {"architecture"} | NETWORK_KEYS | component_keys
    assert serialize_classifier(deserialize_classifier(content)) == content


def test_serialize_classifier_writes_frozen_architecture_metadata():
    model = DefendedClassifier.from_seed(ARCHITECTURE, 0).set_defences(parse_defences("jpeg"), 0)
    assert read_metadata(serialize_classifier(model)) == (
        '{"shape": [3, 8, 8], "classes": 4, "width": 8, "family": "resnet", "blocks": 0, "tone": "contrast", '
        '"early_block": true, "sharpness": 1.0, "defences": {"jpeg": {"quality": 75}}}'
    )


def test_serialize_classifier_writes_frozen_graph_metadata():
    content = serialize_classifier(make_traced_classifier())
    metadata = json.loads(read_metadata(content))
    assert list(metadata) == ["title", "shape", "classes", "steps", "learned", "owners_names", "sharpness"]
    linear_arguments = [{"result": "flatten"}, {"tensor": "t2"}, {"tensor": "t3"}]
    assert metadata["steps"][-1] == ["linear", "linear.default", linear_arguments, {}]
    assert set(safetensors.torch.load(content)) == {"architecture", *(f"network.t{index}" for index in range(4))}


@given(st.builds(ImageShape, st.sampled_from([1, 3]), st.integers(1, 90), st.integers(1, 90)), st.integers(2, 5))
def test_deserialize_classifier_restores_outputs_for_any_shape(shape, class_count):
    model = DefendedClassifier.from_seed(Architecture(shape, class_count, width=4), seed=1)
    model.inverse_temperature = 2.5
    images = torch.rand(2, *shape)
    restored = deserialize_classifier(serialize_classifier(model))
    assert restored.architecture == model.architecture
    assert model(images).shape == (2, class_count)
    assert torch.equal(restored(images), model(images))


def test_from_seed_is_reproducible_and_preserves_global_rng():
    rng_state = torch.get_rng_state()
    first, repeated, other = (DefendedClassifier.from_seed(ARCHITECTURE, seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert serialize_classifier(repeated) == serialize_classifier(first)
    assert serialize_classifier(other) != serialize_classifier(first)
