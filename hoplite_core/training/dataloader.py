"""The training data loader: shuffled batches with each image's stored perturbation, and examples for replay."""

import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.generation import AdversarialExamples
from hoplite_core.datasets.dataset import Part
from hoplite_core.images.types import ImageSize
from hoplite_core.models.execution import scale_to_unit_range
from hoplite_core.optim.config import LP_NORMS
from hoplite_core.threats import Threat
from hoplite_core.training import distributed

MAX_IN_MEMORY_BYTES = 2**28
"""The size above which one threat's perturbations are stored in a temporary file."""

_MAX_GPU_MEMORY_FRACTION = 0.4
_MAX_REPLAY_FRACTION = 1 / 8  # of a batch
_REPLAYS_PER_EPOCH = 2  # of each example


class TrainingBatch(NamedTuple):
    """One worker's part of a batch.

    Attributes:
        images: The uint8 images, of shape (N, C, H, W).
        labels: The class indices, of shape (N,).
        perturbations: The stored float16 perturbations, in units of eps so that they scale with the eps warm-up.
        replay_mask: True for images from the replay buffer, which are neither augmented nor attacked.
    """

    images: Tensor
    labels: Tensor
    perturbations: Tensor
    replay_mask: Tensor

    def resize(self, size: ImageSize) -> TrainingBatch:
        """Return the batch at the smaller `size`. Its images are floats in [0, 255]."""
        images = functional.interpolate(self.images.float(), size, mode="bilinear", antialias=True)
        return self._replace(images=images, perturbations=resize_perturbations(self.perturbations, size))


def resize_perturbations(perturbations: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `perturbations` to `size` without averaging, which would shrink them."""
    return functional.interpolate(perturbations, tuple(size), mode="nearest-exact")


@dataclass(frozen=True, eq=False)
class ReplayBuffer:
    """Adversarial examples from earlier runs and from users, which are mixed into every batch.

    Attributes:
        images: The examples, of shape (N, C, H, W).
        labels: The true class indices.
        origins: The name of the attack that generated each example, or "field" if a user submitted it.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    origins: NDArray[np.str_]

    @property
    def submitted_mask(self) -> NDArray[np.bool_]:
        """True for the examples that users submitted."""
        return np.equal(self.origins, "field")

    @property
    def sampling_weights(self) -> NDArray[np.float64]:
        """Weights that sample all origins equally, so that generated examples do not dilute a few submitted ones."""
        _, origin_indices, counts = np.unique(self.origins, return_inverse=True, return_counts=True)
        weights: NDArray[np.float64] = 1 / counts[origin_indices]
        return weights

    def compute_count_per_batch(self, batch_size: int, dataset_size: int) -> int:
        """Return the number of replayed examples in a batch of `batch_size`, for a dataset of `dataset_size`."""
        fraction = min(_MAX_REPLAY_FRACTION, _REPLAYS_PER_EPOCH * len(self.labels) / dataset_size)
        return min(math.ceil(fraction * batch_size), batch_size - 1)


class _ReplayTensors(NamedTuple):
    images: Tensor
    labels: Tensor
    sampling_weights: Tensor


class AdversarialDataLoader:
    """An endless loader of this worker's shard, which stores one perturbation for each image and threat.

    Data that fits in GPU memory is copied there. Other data is read in place, possibly from a memory-mapped file.

    Args:
        data: The training split.
        threats: The cyclic order in which batches are assigned to threats.
        batch_size: The global batch size, over all workers.
        device: The device of the returned batches.
        seed: The seed of the shuffling and the replay sampling.
        indices: The subset of `data` to load, or None for all of it.
    """

    def __init__(
        self,
        data: Part,
        threats: Sequence[Threat],
        batch_size: int,
        device: torch.device,
        seed: int,
        indices: NDArray[np.intp] | None = None,
    ) -> None:
        self._device = device
        self._threats = threats
        required_bytes = data.images.nbytes * (1 + 2 * len(threats))  # uint8 images and float16 perturbations
        self._storage_device = device if _fits_on_device(required_bytes, device) else torch.device("cpu")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the memory map is read-only
            self._images = torch.from_numpy(data.images).to(self._storage_device)
        self._labels = torch.tensor(data.labels, device=self._storage_device)
        self._perturbations = {
            threat: _allocate_perturbations(data.images.shape, self._storage_device) for threat in threats if threat.eps
        }

        all_indices = torch.arange(len(data)) if indices is None else torch.tensor(indices)
        world_size = distributed.get_world_size()
        self._dataset_size = len(all_indices)
        self._shard_indices = all_indices[distributed.get_rank() :: world_size]
        self._priority_indices = self._shard_indices[:0]
        self._local_batch_size = max(1, min(batch_size, self._dataset_size) // world_size)
        self._generator = torch.Generator().manual_seed(seed)
        self._index_batches = self._iter_index_batches()
        self._batch_count = 0

        self._replay: _ReplayTensors | None = None
        self._replay_start = self._local_batch_size  # the position of the first replayed image in a batch
        self._replay_mask = torch.zeros(self._local_batch_size, dtype=torch.bool, device=device)

    @property
    def epochs(self) -> float:
        """The number of times that each image has been loaded for each threat."""
        image_count = self._batch_count * self._local_batch_size * distributed.get_world_size()
        return image_count / self._dataset_size / len(self._threats)

    def load_examples(self, examples: AdversarialExamples, eps_multiplier: float) -> None:
        """Initialize the stored perturbations from pregenerated `examples`. Call this before `load_next_batch`.

        Their images are loaded first, because examples become stale as the weights change.
        """
        self._priority_indices = torch.tensor(examples.indices)
        indices = self._priority_indices.to(self._storage_device)
        for threat in examples.images.keys() & self._perturbations.keys():
            adv_images = torch.tensor(examples.images[threat], device=self._storage_device)
            deltas = adv_images - scale_to_unit_range(self._images[indices])
            eps = threat.eps * eps_multiplier if threat.norm in LP_NORMS else threat.eps
            self._perturbations[threat][indices] = (deltas / eps).half()

    def set_replay_buffer(self, buffer: ReplayBuffer) -> None:
        """Replace the last `compute_count_per_batch` images of every later batch with samples from `buffer`."""
        replay_count = buffer.compute_count_per_batch(self._local_batch_size, self._dataset_size)
        if not replay_count:
            return
        self._replay = _ReplayTensors(
            images=torch.tensor(buffer.images, device=self._storage_device),
            labels=torch.tensor(buffer.labels, device=self._storage_device),
            sampling_weights=torch.tensor(buffer.sampling_weights),
        )
        self._replay_start = self._local_batch_size - replay_count
        self._replay_mask[self._replay_start :] = True

    def load_next_batch(self) -> tuple[Threat, Tensor, TrainingBatch]:
        """Return the next threat, the dataset indices to pass to `store_perturbations`, and the batch."""
        threat = self._threats[self._batch_count % len(self._threats)]
        indices = next(self._index_batches)
        self._batch_count += 1
        images = self._images.index_select(0, indices).to(self._device)
        labels = self._labels.index_select(0, indices).to(self._device)
        if threat.eps:
            perturbations = self._perturbations[threat].index_select(0, indices).to(self._device)
        else:
            perturbations = torch.zeros_like(images, dtype=torch.float16)
        if self._replay:
            replay_indices = self._replay.sampling_weights.multinomial(
                self._local_batch_size - self._replay_start, replacement=True, generator=self._generator
            ).to(self._storage_device)
            images[self._replay_start :] = self._replay.images[replay_indices]
            labels[self._replay_start :] = self._replay.labels[replay_indices]
        return threat, indices[: self._replay_start], TrainingBatch(images, labels, perturbations, self._replay_mask)

    def store_perturbations(self, threat: Threat, indices: Tensor, perturbations: Tensor) -> None:
        """Store `perturbations` at the dataset `indices` for `threat`, skipping the rows of replayed images."""
        if threat.eps:
            self._perturbations[threat].index_copy_(0, indices, perturbations[: len(indices)].to(self._storage_device))

    def _iter_index_batches(self) -> Iterator[Tensor]:
        """Yield full batches of indices indefinitely. The first epoch starts with this shard's priority indices."""
        indices = self._shuffle_shard()
        priority_indices = self._priority_indices[torch.isin(self._priority_indices, indices)]
        indices = torch.cat([priority_indices, indices[~torch.isin(indices, priority_indices)]])
        while True:
            usable_count = len(indices) - len(indices) % self._local_batch_size
            yield from indices[:usable_count].to(self._storage_device).split(self._local_batch_size)
            indices = self._shuffle_shard()

    def _shuffle_shard(self) -> Tensor:
        return self._shard_indices[torch.randperm(len(self._shard_indices), generator=self._generator)]


def _fits_on_device(byte_count: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return byte_count < _MAX_GPU_MEMORY_FRACTION * free_bytes


def _allocate_perturbations(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return float16 zeros of `shape`, memory-mapped to a temporary file above `MAX_IN_MEMORY_BYTES` on a CPU."""
    if device.type == "cuda" or torch.float16.itemsize * math.prod(shape) <= MAX_IN_MEMORY_BYTES:
        return torch.zeros(shape, dtype=torch.float16, device=device)
    with tempfile.TemporaryFile() as file:  # the memory map stays valid after the file is closed
        return torch.from_numpy(np.memmap(file, np.float16, "w+", shape=shape))
