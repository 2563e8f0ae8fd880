"""Inputs for the tests of screening: real digit images, as arrays and as class directories, and a small backbone."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.images.types import ImageShape
from hoplite_core.models.traced import GraphNode, TracedGraph
from tests.support.datasets import build_dataset, write_source
from tests.support.images import encode_image
from tests.support.training import make_part


def load_digits(count, class_count=10):
    """Return the first `count` training images of the first `class_count` digits."""
    digits = _load_all_digits()
    selected = digits.take(np.flatnonzero(digits.labels < class_count)[:count])
    return make_part(selected.images, selected.labels)


def write_class_directories(directory, data):
    """Write each grayscale image of `data` under `directory`, at its `get_image_path`."""
    files = {
        get_image_path(data, index): encode_image(Image.fromarray(image[0])) for index, image in enumerate(data.images)
    }
    return write_source(directory, files)


def get_image_path(data, index):
    return f"{data.labels[index]}/{index}.png"


def make_pixel_backbone(pixel_indices):
    """Return a traced network for 8x8 grayscale images, whose features are the pixels at flat `pixel_indices`."""
    nodes = [
        GraphNode("pixels", "flatten.using_ints", [{"result": "images"}, 1], {}),
        GraphNode("features", "index_select.default", [{"result": "pixels"}, 1, {"tensor": "indices"}], {}),
        GraphNode("logits", "linear.default", [{"result": "features"}, {"tensor": "head"}], {}),
    ]
    graph = TracedGraph("pixels", ImageShape(1, 8, 8), 2, nodes, parameter_names=["head"], original_keys={})
    tensors = {"indices": torch.tensor(pixel_indices), "head": torch.ones(2, len(pixel_indices))}
    return DefendedClassifier(graph, tensors)


@cache
def _load_all_digits():
    with tempfile.TemporaryDirectory() as directory:
        return build_dataset(Path(directory), "digits")[0].train.take(slice(None))
