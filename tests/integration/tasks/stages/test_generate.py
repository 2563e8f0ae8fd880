"""The generate stage on a real Ray cluster."""

import numpy as np
import pytest

from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.models.architectures import Architecture
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.stages.generate import generate_training_examples
from tests.support.bars import BAR_SHAPE
from tests.support.run_contexts import create_context, patch_champion


def test_generate_training_examples_perturbs_images_at_returned_indices(ray, dataset, tmp_path, monkeypatch):
    patch_champion(monkeypatch, Architecture(BAR_SHAPE, 3, 16, "cnn"))
    context = create_context(tmp_path, example_attacks=["fgsm"])

    examples = generate_training_examples(context, executor, dataset)

    (images,) = examples.images.values()
    assert len(set(examples.indices)) == 2048
    assert np.abs(images - dataset.train.images[examples.indices] / 255).max() == pytest.approx(0.1, abs=1e-6)
    store = ExampleStore(context.workspace.get_examples_directory("bars"))
    (batch,) = store.read_index().batches
    assert batch.origin == "fgsm under Linf 0.1"
    assert batch.image_count == 256
    stored = store.read_batch(batch)
    originals = dataset.train.images[stored.original_hashes.astype(int)]  # in this dataset, a hash is an index
    assert np.abs(stored.images.astype(int) - originals).max() == 25
