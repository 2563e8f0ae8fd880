"""The example store, and the selection of its examples for replay."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hoplite_core.datasets.dataset import SPLITS, Dataset
from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle import example_store
from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.lifecycle.replay import find_held_out_copies, select_replay_examples
from hoplite_core.threats import Threat
from hoplite_core.training.dataloader import AdversarialDataLoader
from tests.support.bars import BAR_SHAPE, make_bar_dataset

LINF = Threat("linf", 0.1)
PARTS = {split: make_bar_dataset(300 if split == "train" else 60, seed) for seed, split in enumerate(SPLITS)}
DATASET = Dataset(("a", "b", "c"), BAR_SHAPE, "", **PARTS)


def make_examples(count, seed, *, with_originals=False):
    part = make_bar_dataset(count, seed)
    original_hashes = part.hashes if with_originals else [""] * count
    return LabelledExamples(part.images, np.array(DATASET.classes)[part.labels], np.array(original_hashes))


def select_examples(store, dataset=DATASET, threat=LINF, warm_start=True):
    return select_replay_examples(store, store.read_index(), dataset, [threat], warm_start=warm_start)


@pytest.fixture
def store(tmp_path):
    return ExampleStore(tmp_path / "bars")


def test_add_batch_evicts_oldest_batch_and_prune_preserves_referenced_versions(store, monkeypatch):
    monkeypatch.setattr(example_store, "MAX_IMAGES", 10)
    store.add_batch(make_examples(9, 0), str(LINF), "pgd")
    first, second, third = (store.add_batch(make_examples(4, seed)) for seed in (11, 12, 13))
    assert second.evicted == []
    assert third.evicted == [first.batch]
    assert third.store_index.version == 4
    assert [batch.image_count for batch in store.read_index().batches] == [9, 4, 4]

    store.prune([first.store_index])
    assert np.array_equal(store.read_batch(first.batch).images, make_examples(4, 11).images)
    store.prune([])
    with pytest.raises(HopliteError, match=first.batch.id):
        store.read_batch(first.batch)


def test_add_batch_rejects_batch_over_capacity(store, monkeypatch):
    monkeypatch.setattr(example_store, "MAX_IMAGES", 10)
    with pytest.raises(HopliteError, match=r"10 images of 12x12 .* 11"):
        store.add_batch(make_examples(11, 14))


def test_add_batch_replaces_batch_of_same_attack(store):
    for seed, attack in enumerate(["pgd", "glare", "pgd"]):
        store.add_batch(make_examples(3 + seed, seed), str(LINF), attack)
    assert [(batch.attack, batch.image_count) for batch in store.read_index().batches] == [("glare", 4), ("pgd", 5)]


def test_add_batch_rejects_conflicting_label_until_first_label_is_dropped(store):
    examples = make_examples(3, 9)
    batch = store.add_batch(examples).batch
    relabelled = examples._replace(labels=examples.labels[::-1])
    with pytest.raises(HopliteError, match="'a' and 'c'"):
        store.add_batch(relabelled)
    store.drop_batch(batch.id)
    assert store.add_batch(relabelled).batch.image_count == 3


def test_remove_examples_preserves_other_examples_and_batch_order(store):
    first, second, third = (store.add_batch(make_examples(4, seed)).batch for seed in (11, 12, 13))

    store.remove_examples(first.id, [0, 2])
    store.remove_examples(second.id, range(4))

    remainder, unchanged = store.read_index().batches
    assert remainder.image_count == 2
    assert remainder.added_at == first.added_at
    assert np.array_equal(store.read_batch(remainder).images, make_examples(4, 11).images[[1, 3]])
    assert unchanged == third


def test_select_replay_examples_requires_original_image_threat_and_warm_start(store):
    store.add_batch(make_examples(9, 0, with_originals=True), str(LINF), "pgd")
    store.add_batch(make_examples(6, 20))  # one of these is held out
    train = DATASET.train
    changed_train = replace(train, hashes=("dropped", *train.hashes[1:]), labels=np.r_[0, 2, train.labels[2:]])

    assert len(select_examples(store).buffer.labels) == 14
    assert len(select_examples(store, dataset=replace(DATASET, train=changed_train)).buffer.labels) == 12
    assert len(select_examples(store, threat=Threat("l2", 0.1)).buffer.labels) == 5
    assert len(select_examples(store, warm_start=False).buffer.labels) == 5


def test_select_replay_examples_holds_out_same_quarter_in_every_run(store):
    store.add_batch(make_examples(21, 20))
    first = select_examples(store)
    store.add_batch(make_examples(8, 21))
    second = select_examples(store, warm_start=False)

    assert len(first.buffer.labels) == 16
    assert len(first.held_out_labels) == 5
    assert first.excluded_count == 0
    assert np.array_equal(second.held_out_images[:5], first.held_out_images)
    assert not set(map(bytes, second.buffer.images)) & set(map(bytes, second.held_out_images))


@pytest.mark.parametrize("threat", [LINF, Threat("patch", 0.12)])
@pytest.mark.parametrize(
    ("part", "expected_count"),
    [(DATASET.gate, 60), (DATASET.test, 60), (DATASET.train, 0), (make_bar_dataset(60, 99), 0)],
    ids=["gate", "test", "train", "unseen"],
)
def test_find_held_out_copies_detects_only_perturbed_held_out_images(threat, part, expected_count):
    images = part.images[:60].astype(int)
    if threat == LINF:
        images += 25 * np.random.default_rng(0).choice([-1, 1], images.shape)
    else:
        images[:, :, 4:8, 4:8] = 255
    is_copy = find_held_out_copies(images.clip(0, 255).astype(np.uint8), part.labels[:60], DATASET, [threat])
    assert is_copy.sum() == expected_count


def test_load_next_batch_appends_replayed_examples_without_storing_perturbations(store):
    examples = make_examples(60, 20)
    store.add_batch(examples)
    loader = AdversarialDataLoader(DATASET.train, [LINF], 32, torch.device("cpu"), seed=0)
    loader.set_replay_buffer(select_examples(store).buffer)

    threat, indices, batch = loader.load_next_batch()

    assert batch.replay_mask.tolist() == [False] * 28 + [True] * 4
    assert np.array_equal(batch.images[:28], DATASET.train.images[indices])
    for image, label in zip(batch.images[28:].numpy(), batch.labels[28:], strict=True):
        assert examples.labels[(examples.images == image).all((1, 2, 3))].tolist() == [DATASET.classes[label]]
    loader.store_perturbations(threat, indices, torch.ones_like(batch.perturbations))
    assert loader._perturbations[threat].flatten(1).any(1).sum() == 28
