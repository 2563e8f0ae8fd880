"""Selecting the stored examples that a run replays, without leaking a validation, gate or test image into training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.attacks.balls import build_ball
from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.lifecycle.example_store import ExampleBatch, ExampleStore, StoreIndex
from hoplite_core.threats import Threat
from hoplite_core.training.dataloader import ReplayBuffer

_HELD_OUT_FRACTION = 0.25  # of each submitted batch, rounded down
_NEIGHBOUR_COUNT = 4
_SPARSE_SAMPLE_SIZE = 256  # pixel values that the L0 distance is estimated from
# Of the distances to a held-out image and to the nearest training image. For an unrelated image it is about 1.
_MAX_DISTANCE_RATIO = 0.75
_EPS_MULTIPLIER = 1.25  # allows for rounding, and for an attacker whose eps is slightly above the declared one
_MAX_CHUNK_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class ReplaySelection:
    """The stored examples that one run uses.

    Attributes:
        store_index: The version of the store.
        buffer: The examples to train on.
        excluded_count: Submitted examples excluded for their shape, their class or similarity to a held-out image.
        held_out_images: Submitted examples that are never trained on, so that the gate can evaluate them.
        held_out_labels: The class indices of `held_out_images`.
    """

    store_index: StoreIndex
    buffer: ReplayBuffer
    excluded_count: int
    held_out_images: NDArray[np.uint8]
    held_out_labels: NDArray[np.int64]


class _Neighbours(NamedTuple):
    """For each example, its nearest images of one class. Both have shape (examples, `_NEIGHBOUR_COUNT`)."""

    distances: Tensor  # infinite where the class has too few images
    indices: Tensor


def select_replay_examples(
    store: ExampleStore, index: StoreIndex, dataset: Dataset, threats: Sequence[Threat], *, warm_start: bool
) -> ReplaySelection:
    """Select the examples of `index` that fit `dataset`, and hold out a fixed part of each submitted batch.

    Generated examples carry information about the weights that they attacked, so they are used only with
    `warm_start`, and only while their original is still a training image with the same label.
    """
    label_by_class = {class_name: label for label, class_name in enumerate(dataset.classes)}
    label_by_hash = dict(zip(dataset.train.hashes, dataset.train.labels.tolist(), strict=True)) if index.batches else {}

    def encode_labels(examples: LabelledExamples) -> NDArray[np.int64]:
        return np.array([label_by_class[class_name] for class_name in examples.labels], np.int64)

    def select_usable_examples(examples: LabelledExamples, batch: ExampleBatch) -> LabelledExamples:
        examples = examples.take(np.isin(examples.labels, dataset.classes))
        labels = encode_labels(examples)
        if batch.is_submitted:
            return examples.take(~find_held_out_copies(examples.images, labels, dataset, threats))
        original_labels = [label_by_hash.get(image_hash, -1) for image_hash in examples.original_hashes]
        return examples.take(np.equal(original_labels, labels))

    def concatenate_examples(parts: Sequence[LabelledExamples]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        images = np.concatenate([np.empty((0, *dataset.shape), np.uint8), *(part.images for part in parts)])
        labels = np.concatenate([np.empty(0, np.int64), *map(encode_labels, parts)])
        return images, labels

    replayed_threats = {str(threat) for threat in threats} if warm_start else set()
    training_parts = []
    held_out_parts = []
    origins: list[str] = []
    for batch in index.batches:
        if batch.shape != dataset.shape or not (batch.is_submitted or batch.threat in replayed_threats):
            continue
        examples = store.read_batch(batch)
        if batch.is_submitted:
            is_held_out = _compute_held_out_mask(examples)
            held_out_parts.append(select_usable_examples(examples.take(is_held_out), batch))
            examples = examples.take(~is_held_out)
        examples = select_usable_examples(examples, batch)
        training_parts.append(examples)
        origins += [batch.origin] * len(examples.labels)

    buffer = ReplayBuffer(*concatenate_examples(training_parts), origins=np.array(origins, np.str_))
    held_out_images, held_out_labels = concatenate_examples(held_out_parts)
    submitted_count = sum(batch.image_count for batch in index.submitted_batches)
    return ReplaySelection(
        store_index=index,
        buffer=buffer,
        excluded_count=submitted_count - int(buffer.submitted_mask.sum()) - len(held_out_labels),
        held_out_images=held_out_images,
        held_out_labels=held_out_labels,
    )


def find_held_out_copies(
    images: NDArray[np.uint8], labels: NDArray[np.int64], dataset: Dataset, threats: Sequence[Threat]
) -> NDArray[np.bool_]:
    """Return a mask of the `images` that look like a perturbed validation, gate or test image of their class."""
    is_copy = torch.zeros(len(images), dtype=torch.bool)
    for label in np.unique(labels).tolist():
        indices = np.flatnonzero(labels == label).tolist()
        examples = torch.tensor(images[indices]) / 255
        training_distances = _find_neighbours(examples, dataset.train, label).distances[:, :1]
        for part in (dataset.validation, dataset.gate, dataset.test):
            neighbours = _find_neighbours(examples, part, label)
            is_copy[indices] |= (neighbours.distances < _MAX_DISTANCE_RATIO * training_distances).any(1)
            for threat in threats:
                if threat.norm in ("l0", "patch"):
                    sparse_neighbours = _find_neighbours(examples, part, label, sparse=True)
                    is_copy[indices] |= _is_within_threat(examples, part, sparse_neighbours, threat).any(1)
                else:
                    eps_multiplier = 1 if threat.norm == "spatial" else _EPS_MULTIPLIER
                    is_within = _is_within_threat(examples, part, neighbours, threat, eps_multiplier)
                    # An image can be within eps of many others, as digits are at Linf 0.3.
                    is_copy[indices] |= (is_within & (neighbours.distances <= training_distances)).any(1)
    return is_copy.numpy()


def _compute_held_out_mask(examples: LabelledExamples) -> NDArray[np.bool_]:
    """Return a mask of the `examples` to hold out. The mask depends only on the pixels, so is the same in every run."""
    ranks = np.argsort([hashlib.sha256(image.tobytes()).hexdigest() for image in examples.images]).argsort()
    return ranks < int(_HELD_OUT_FRACTION * len(ranks))


def _find_neighbours(examples: Tensor, part: Part, label: int, *, sparse: bool = False) -> _Neighbours:
    """Find the images of class `label` that are nearest to each example, in L2 or, if `sparse`, in L0."""
    value_count = examples[0].numel()
    columns: Tensor | slice = slice(None)
    if sparse:
        columns = torch.randperm(value_count, generator=torch.Generator().manual_seed(0))[:_SPARSE_SAMPLE_SIZE]
    distances = torch.full((len(examples), _NEIGHBOUR_COUNT), torch.inf)
    indices = torch.zeros_like(distances, dtype=torch.int64)
    class_indices = torch.tensor(np.flatnonzero(part.labels == label))
    chunk_size = max(1, _MAX_CHUNK_VALUES // max(value_count, len(examples)))
    for chunk_indices in class_indices.split(chunk_size):
        chunk = torch.tensor(part.images[chunk_indices.numpy()]).flatten(1)[:, columns] / 255
        chunk_distances = torch.cdist(examples.flatten(1)[:, columns], chunk, p=0 if sparse else 2)
        distances, nearest = torch.cat([distances, chunk_distances], 1).topk(_NEIGHBOUR_COUNT, largest=False)
        indices = torch.cat([indices, chunk_indices.expand(len(examples), -1)], 1).gather(1, nearest)
    return _Neighbours(distances, indices)


def _is_within_threat(
    examples: Tensor, part: Part, neighbours: _Neighbours, threat: Threat, eps_multiplier: float = 1
) -> Tensor:
    """Return whether each example is in the `threat` ball, scaled by `eps_multiplier`, of each of `neighbours`."""
    balls = (
        build_ball(torch.tensor(part.images[indices.numpy()]) / 255, threat).scaled(eps_multiplier)
        for indices in neighbours.indices.T
    )
    return torch.stack([ball.contains(examples) for ball in balls], 1) & neighbours.distances.isfinite()
