"""References through which Ray workers open dataset splits. Images may exceed memory, so they move in chunks."""

import math
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part
from hoplite_core.errors import HopliteError
from hoplite_tasks.ray_backend import executor

CHUNK_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class DatasetSplitRef:
    """The location of a split's memory-mapped images on the driver's node, with its labels and groups."""

    path: Path
    file_signature: tuple[int, int]  # another machine may have an older dataset at the same path
    offset: int  # of the pixels in the file, in bytes
    shape: tuple[int, ...]
    labels: NDArray[np.int64]
    groups: NDArray[np.int64]
    node_selector: dict[str, str]  # selects the node that has the file

    @classmethod
    def from_part(cls, part: Part) -> DatasetSplitRef:
        """Create a reference to `part`, which must be a whole split from `Dataset.open`."""
        memmap = part.images.base
        assert isinstance(memmap, np.memmap)
        assert memmap.filename
        path = Path(memmap.filename)
        return cls(
            path=path,
            file_signature=_read_file_signature(path),
            offset=memmap.offset,
            shape=memmap.shape,
            labels=part.labels,
            groups=part.groups,
            node_selector=executor.get_local_node_selector(),
        )

    def open(self) -> Part:
        """Memory-map `path`, or a temporary copy if this node lacks the file. Image paths and hashes are empty."""
        with suppress(OSError):
            if _read_file_signature(self.path) == self.file_signature:
                return self._map_part(self.path, self.offset)
        try:
            with tempfile.TemporaryFile() as local_copy:  # the mapping outlives the file
                self._download_images(local_copy)
                return self._map_part(local_copy, offset=0)
        except OSError as error:
            raise HopliteError(
                f"A worker cannot copy {self.path} to its {tempfile.gettempdir()}: {error.strerror}. Ray must be able "
                f"to read it on this machine, and each worker needs {math.prod(self.shape):,} bytes in its TMPDIR."
            ) from error

    def _map_part(self, file: Path | IO[bytes], offset: int) -> Part:
        images = np.asarray(np.memmap(file, np.uint8, "r", offset, self.shape))
        empty_strings = ("",) * len(self.labels)
        return Part(images, self.labels, self.groups, empty_strings, empty_strings)

    def _download_images(self, output: IO[bytes]) -> None:
        import ray

        # The task requests no CPU, because training runs may hold all of them.
        read_task = ray.remote(num_cpus=0, label_selector=self.node_selector)(_read_chunk)
        for offset in range(self.offset, self.offset + math.prod(self.shape), CHUNK_BYTES):
            try:
                output.write(ray.get(read_task.remote(self.path, offset, CHUNK_BYTES)))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
        output.flush()


def _read_file_signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _read_chunk(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
