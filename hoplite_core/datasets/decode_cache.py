"""An append-only file of resized pixels, which lets an ingest skip the images that an earlier one decoded.

The file is a settings digest followed by entries: a header, the CHW pixels and a CRC-32. After a crash, the valid
entries are reused and the rest is truncated.
"""

import math
import struct
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hoplite_core.images.types import ImageSize

KEY_BYTES = 16
TEMPORARY_SUFFIX = ".draft"

_ENTRY_HEADER = struct.Struct(f"{KEY_BYTES}s16sB")  # key, content hash, channel count
_CHECKSUM_BYTES = 4
_BUFFER_BYTES = 2**20


class CacheEntry(NamedTuple):
    """The metadata of one cached image."""

    hash: str
    channels: int
    offset: int  # of the pixels in the file


class DecodeCache:
    """An open cache file, to be used as a context manager.

    `settings_digest` covers everything but the source image that determines the pixels. A file that was written with
    another digest is emptied.

    Attributes:
        entries: The entries by key, in file order.
    """

    def __init__(self, path: Path, size: ImageSize, settings_digest: bytes) -> None:
        self.entries: dict[bytes, CacheEntry] = {}
        self._path = path
        self._channel_bytes = math.prod(size)
        self._settings_digest = settings_digest
        self._end_offset = 0
        path.touch()
        self._file = path.open("r+b", buffering=_BUFFER_BYTES)

    def __enter__(self) -> Self:
        if self._file.read(len(self._settings_digest)) == self._settings_digest:
            self._end_offset = len(self._settings_digest)
            self._read_valid_entries()
        self._file.seek(self._end_offset)
        self._file.truncate()
        if not self._end_offset:
            self._end_offset = self._file.write(self._settings_digest)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, key: bytes, content_hash: str, pixels: NDArray[np.uint8]) -> None:
        """Append an entry for `key` with the `content_hash` and the CHW `pixels` of one image."""
        payload = _ENTRY_HEADER.pack(key, bytes.fromhex(content_hash), len(pixels)) + pixels.tobytes()
        self._file.write(payload + _compute_checksum(payload))
        self._index_entry(key, content_hash, len(pixels))

    def compact(self, keys: Collection[bytes]) -> None:
        """Rewrite the file with only the entries of `keys`, if it has other entries. Do not call `add` afterwards."""
        if all(key in keys for key in self.entries):
            return
        self._file.flush()
        old_entries = self.entries
        self.entries = {}
        self._end_offset = len(self._settings_digest)
        temporary_path = self._path.with_suffix(TEMPORARY_SUFFIX)
        with temporary_path.open("wb", buffering=_BUFFER_BYTES) as output:
            output.write(self._settings_digest)
            for key, entry in old_entries.items():
                if key in keys:
                    self._file.seek(entry.offset - _ENTRY_HEADER.size)
                    output.write(self._file.read(self._compute_entry_bytes(entry.channels)))
                    self._index_entry(key, entry.hash, entry.channels)
        self._file.close()
        temporary_path.replace(self._path)

    def _read_valid_entries(self) -> None:
        while len(header := self._file.read(_ENTRY_HEADER.size)) == _ENTRY_HEADER.size:
            key, content_hash, channels = _ENTRY_HEADER.unpack(header)
            payload = header + self._file.read(channels * self._channel_bytes)
            if self._file.read(_CHECKSUM_BYTES) != _compute_checksum(payload):
                return
            self._index_entry(key, content_hash.hex(), channels)

    def _index_entry(self, key: bytes, content_hash: str, channels: int) -> None:
        self.entries[key] = CacheEntry(content_hash, channels, self._end_offset + _ENTRY_HEADER.size)
        self._end_offset += self._compute_entry_bytes(channels)

    def _compute_entry_bytes(self, channels: int) -> int:
        return _ENTRY_HEADER.size + channels * self._channel_bytes + _CHECKSUM_BYTES


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)
