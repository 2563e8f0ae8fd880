"""A hoplite's store of adversarial examples, which training replays.

It holds the examples that users submitted, and a sample from each attack or threat when it was first added. Batches
are immutable and named by their content's hash, so an index identifies one version of the store exactly.
"""

import hashlib
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from pydantic import AwareDatetime, Field

from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape
from hoplite_core.utils.filesystem import exists, is_file, write_atomically
from hoplite_core.utils.schema import FrozenModel, VersionedDocument

# These limits apply separately to the submitted and to the generated examples.
MAX_IMAGES = 10_000
MAX_BYTES = 2**28

_BATCH_ID_LENGTH = 12


class ExampleBatch(FrozenModel):
    """The metadata of one batch. A batch of submitted examples has no `threat` and no `attack`."""

    id: str = Field(pattern=f"^[0-9a-f]{{{_BATCH_ID_LENGTH}}}$")
    threat: str | None = None
    attack: str | None = None
    image_count: Annotated[int, Field(alias="images")]
    shape: ImageShape
    added_at: Annotated[AwareDatetime, Field(alias="added")]

    @property
    def is_submitted(self) -> bool:
        return not self.threat

    @property
    def origin(self) -> str:
        return "field" if self.is_submitted else f"{self.attack} under {self.threat}"


class StoreIndex(VersionedDocument):
    """One version of the store: the content of its `index.json`, and of a run's `store.json`."""

    version: int = 0
    batches: list[ExampleBatch] = Field(default_factory=list)
    """Oldest first."""

    @property
    def submitted_batches(self) -> list[ExampleBatch]:
        return [batch for batch in self.batches if batch.is_submitted]

    @property
    def submitted_batch_ids(self) -> list[str]:
        return [batch.id for batch in self.submitted_batches]

    def is_missing_any_batch(self, submitted_batch_ids: Iterable[str]) -> bool:
        return not set(self.submitted_batch_ids).issuperset(submitted_batch_ids)


class AddResult(NamedTuple):
    store_index: StoreIndex
    batch: ExampleBatch | None  # None if every example was already stored
    evicted: list[ExampleBatch]


def compute_capacity(shape: Sequence[int]) -> int:
    """Return the store's capacity in images of `shape`. Submitted and generated images are counted separately."""
    return min(MAX_IMAGES, MAX_BYTES // math.prod(shape))


def check_capacity(image_count: int, shape: ImageShape) -> None:
    """Raise `HopliteError` if `image_count` images of `shape` exceed the store's capacity."""
    capacity = compute_capacity(shape)
    if image_count > capacity:
        raise HopliteError(
            f"The example store holds at most {capacity:,} images of {shape}, got {image_count:,}. "
            "Submit fewer, or add them to the hoplite's sources."
        )


@dataclass(frozen=True)
class ExampleStore:
    """The batches in `examples/NAME`. Changes are made under a file lock."""

    directory: Path

    def read_index(self) -> StoreIndex:
        if not exists(self._index_path):
            return StoreIndex()
        return StoreIndex.parse(self._index_path.read_bytes(), str(self._index_path), "Restore it from a backup.")

    def read_batch(self, batch: ExampleBatch) -> LabelledExamples:
        """Return the examples of `batch`. Raises `HopliteError` if its file does not match its ID."""
        path = self._get_batch_path(batch.id)
        content = path.read_bytes() if is_file(path) else None
        if content is None or _compute_batch_id(content) != batch.id:
            raise HopliteError(
                f"{path} is missing or altered. Restore it from a backup, or run "
                f"`hoplite examples drop {self.directory.name} {batch.id}`."
            )
        arrays = np.load(io.BytesIO(content))
        return LabelledExamples(arrays["images"], arrays["labels"], arrays["originals"])

    def add_batch(self, examples: LabelledExamples, threat: str | None = None, attack: str | None = None) -> AddResult:
        """Store `examples` as a submitted batch or, with `threat` and `attack`, as a generated batch.

        Submitted examples are deduplicated, and generated ones replace the batch of the same attack and threat. If
        the store is then over its limit, the oldest batches of the same kind are evicted.
        """
        shape = ImageShape(*examples.images.shape[1:])
        check_capacity(len(examples.images), shape)
        with self._create_lock():
            index = self.read_index()
            if not threat:
                examples = examples.take(self.find_new_examples(examples, index))
            if not len(examples.images):
                return AddResult(index, None, [])
            new_batch = ExampleBatch(
                id=self._write_batch(examples),
                threat=threat,
                attack=attack,
                image_count=len(examples.images),
                shape=shape,
                added_at=datetime.now(UTC),
            )
            batches = [batch for batch in index.batches if new_batch.is_submitted or batch.origin != new_batch.origin]
            batches.append(new_batch)
            evicted = _select_batches_to_evict(
                [batch for batch in batches if batch.is_submitted == new_batch.is_submitted]
            )
            index = self._write_next_index(index, [batch for batch in batches if batch not in evicted])
        return AddResult(index, new_batch, evicted)

    def drop_batch(self, batch_id: str) -> StoreIndex:
        """Remove batch `batch_id` from the index, and return the new index. `prune` deletes the batch's file."""
        with self._create_lock():
            index = self.read_index()
            batch_ids = [batch.id for batch in index.batches]
            if batch_id not in batch_ids:
                raise HopliteError(
                    f"{self.directory.name} has no batch {batch_id!r}. It has: {', '.join(batch_ids) or 'none'}."
                )
            return self._write_next_index(index, [batch for batch in index.batches if batch.id != batch_id])

    def remove_examples(self, batch_id: str, indices: Sequence[int]) -> None:
        """Replace batch `batch_id` with a copy without the examples at `indices`, or drop the batch if none is left."""
        with self._create_lock():
            index = self.read_index()
            batches = []
            for batch in index.batches:
                if batch.id != batch_id:
                    batches.append(batch)
                    continue
                is_kept = ~np.isin(np.arange(batch.image_count), indices)
                if is_kept.any():
                    new_id = self._write_batch(self.read_batch(batch).take(is_kept))
                    batches.append(batch.model_copy(update={"id": new_id, "image_count": int(is_kept.sum())}))
            self._write_next_index(index, batches)

    def prune(self, kept_versions: Iterable[StoreIndex]) -> None:
        """Delete the files of the batches that are neither in the current version nor in `kept_versions`."""
        if not exists(self.directory):
            return
        with self._create_lock():
            indexes = [self.read_index(), *kept_versions]
            referenced_paths = {self._get_batch_path(batch.id) for index in indexes for batch in index.batches}
            for path in set(self.directory.glob("[0-9a-f]" * _BATCH_ID_LENGTH + ".npz")) - referenced_paths:
                path.unlink()

    def find_new_examples(self, examples: LabelledExamples, index: StoreIndex) -> NDArray[np.bool_]:
        """Return a mask of the `examples` that duplicate neither each other nor a submitted batch of `index`.

        Raises:
            HopliteError: The same image has two different labels.
        """
        label_by_digest: dict[bytes, str] = {}
        for batch in index.submitted_batches:
            self._register_labels(self.read_batch(batch), label_by_digest)
        return self._register_labels(examples, label_by_digest)

    def _register_labels(self, examples: LabelledExamples, label_by_digest: dict[bytes, str]) -> NDArray[np.bool_]:
        """Add `examples` to `label_by_digest`, and return a mask of the examples whose digest was new."""
        is_new = []
        for image, label in zip(examples.images, examples.labels.tolist(), strict=True):
            digest = hashlib.sha256(image.tobytes()).digest()
            is_new.append(digest not in label_by_digest)
            if label_by_digest.setdefault(digest, label) != label:
                raise HopliteError(
                    f"The same image is labelled both {label_by_digest[digest]!r} and {label!r}, in the sources or in "
                    f"the store. Correct its label, or run `hoplite examples drop {self.directory.name} BATCH`."
                )
        return np.array(is_new, bool)

    def _write_batch(self, examples: LabelledExamples) -> str:
        """Write `examples` to a batch file, and return the batch ID."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, images=examples.images, labels=examples.labels, originals=examples.original_hashes)
        batch_id = _compute_batch_id(buffer.getvalue())
        write_atomically(self._get_batch_path(batch_id), buffer.getvalue())
        return batch_id

    def _write_next_index(self, previous: StoreIndex, batches: list[ExampleBatch]) -> StoreIndex:
        index = StoreIndex(version=previous.version + 1, batches=batches)
        write_atomically(self._index_path, index.to_bytes())
        return index

    def _create_lock(self) -> FileLock:
        return FileLock(self.directory / ".lock")

    @property
    def _index_path(self) -> Path:
        return self.directory / "index.json"

    def _get_batch_path(self, batch_id: str) -> Path:
        return self.directory / f"{batch_id}.npz"


def _compute_batch_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_BATCH_ID_LENGTH]


def _select_batches_to_evict(batches: Sequence[ExampleBatch]) -> list[ExampleBatch]:
    """Return the oldest `batches` that must be evicted to satisfy `MAX_IMAGES` and `MAX_BYTES`."""
    image_count = 0
    byte_count = 0
    for kept_count, batch in enumerate(reversed(batches)):
        image_count += batch.image_count
        byte_count += batch.image_count * math.prod(batch.shape)
        if image_count > MAX_IMAGES or byte_count > MAX_BYTES:
            return list(batches[: len(batches) - kept_count])
    return []
