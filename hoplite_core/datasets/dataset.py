"""A cleaned and split dataset, and its format on disk."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hoplite_core.images.pixel_ranges import PixelRanges
from hoplite_core.images.types import ImageShape

Split = Literal["train", "validation", "gate", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

_INDEX_FILE = "index.json"
_VERSION_HEX_DIGITS = 16


@dataclass(frozen=True, eq=False)
class Part:
    """The N images of one split.

    Attributes:
        images: The uint8 pixels, of shape (N, C, H, W).
        labels: The int64 indices into `Dataset.classes`, of shape (N,).
        groups: The int64 group ids, of shape (N,). Near duplicates and the frames of a sequence share an id.
        paths: Each image's path relative to its source.
        hashes: Each image's content hash, which does not depend on the input size.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    groups: NDArray[np.int64]
    paths: tuple[str, ...]
    hashes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: ArrayLike | slice) -> Part:
        """Copy the images at `indices` into a new in-memory `Part`.

        Args:
            indices: Integer indices, a boolean mask of shape (N,), or a slice.

        Returns:
            The selected images, in the order of `indices`.
        """
        selected = np.arange(len(self))[indices]  # type: ignore[index]
        return Part(
            images=self.images[selected],
            labels=self.labels[selected],
            groups=self.groups[selected],
            paths=tuple(self.paths[index] for index in selected),
            hashes=tuple(self.hashes[index] for index in selected),
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset after cleaning.

    Attributes:
        classes: The class names, in label order.
        shape: The (channels, height, width) of every image.
        version: A hash of the classes, the shape, and each split's pixels, labels and groups.
        train: The split for fitting weights, shuffled deterministically.
        validation: The split for selecting checkpoints, shuffled deterministically.
        gate: The split for comparing champion and challenger, shuffled deterministically.
        test: The split for reporting, in the source's order, which is often by class.
        pixel_ranges: The scaling that was applied to images of more than 8 bits.
    """

    classes: tuple[str, ...]
    shape: ImageShape
    version: str
    train: Part
    validation: Part
    gate: Part
    test: Part
    pixel_ranges: PixelRanges | None = None

    @classmethod
    def open(cls, directory: Path) -> Dataset:
        """Open the dataset that is stored in `directory`.

        Args:
            directory: `data/NAME/dataset` in a workspace, or `dataset` in the output of `hoplite data restore`.

        Returns:
            The dataset, with memory-mapped, read-only images.

        Raises:
            FileNotFoundError: `directory` holds no dataset.
        """
        index = json.loads((directory / _INDEX_FILE).read_bytes())
        parts = {split: _open_part(directory / f"{split}.npy", index[split]) for split in SPLITS}
        return cls(
            classes=tuple(index["classes"]),
            shape=ImageShape(*index["shape"]),
            version=index["version"],
            train=parts["train"],
            validation=parts["validation"],
            gate=parts["gate"],
            test=parts["test"],
            pixel_ranges=parse_pixel_ranges(index.get("pixel_ranges")),
        )


class IndexRow(NamedTuple):
    """The metadata of one image of a `Part`. `index.json` stores the fields in this order."""

    label: int
    group: int
    path: str
    hash: str


def write_dataset(
    directory: Path,
    classes: Sequence[str],
    shape: ImageShape,
    rows: Mapping[Split, Sequence[IndexRow]],
    images: Mapping[Split, Iterable[NDArray[np.uint8]]],
    pixel_ranges: PixelRanges | None = None,
) -> None:
    """Write `images` and `rows` to `directory` for `Dataset.open`, holding one image in memory at a time."""
    directory.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(json.dumps([classes, shape]).encode())
    for split in SPLITS:
        digest.update(json.dumps([(row.label, row.group) for row in rows[split]]).encode())
        with (directory / f"{split}.npy").open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(rows[split]), *shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for image in images[split]:
                pixels = image.tobytes()
                file.write(pixels)
                digest.update(pixels)
    index = {
        "classes": classes,
        "shape": shape,
        "version": digest.hexdigest()[:_VERSION_HEX_DIGITS],
        "pixel_ranges": serialize_pixel_ranges(pixel_ranges),
    }
    (directory / _INDEX_FILE).write_text(json.dumps(index | {split: rows[split] for split in SPLITS}))


def serialize_pixel_ranges(ranges: PixelRanges | None) -> dict[str, Any] | None:
    """Serialize `ranges` to the value of the key `pixel_ranges` in an `index.json`."""
    return None if ranges is None else {"uint16": ranges.uint16, "other": ranges.other}


def parse_pixel_ranges(stored: Mapping[str, Any] | None) -> PixelRanges | None:
    """Parse `stored`, the JSON-decoded result of `serialize_pixel_ranges`."""
    if stored is None:
        return None
    return PixelRanges(
        uint16=tuple(stored["uint16"]) if stored["uint16"] else None,
        other=tuple(stored["other"]) if stored["other"] else None,
    )


def _open_part(images_path: Path, stored_rows: list[tuple[int, int, str, str]]) -> Part:
    rows = [IndexRow(*row) for row in stored_rows]
    return Part(
        images=np.asarray(np.load(images_path, mmap_mode="r")),
        labels=np.array([row.label for row in rows], dtype=np.int64),
        groups=np.array([row.group for row in rows], dtype=np.int64),
        paths=tuple(row.path for row in rows),
        hashes=tuple(row.hash for row in rows),
    )
