"""Ingest: decode every sample once, into a pixel cache and an index."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from hoplite_core.datasets.dataset import parse_pixel_ranges, serialize_pixel_ranges
from hoplite_core.datasets.decode_cache import KEY_BYTES, TEMPORARY_SUFFIX, CacheEntry, DecodeCache
from hoplite_core.datasets.decode_pool import map_batches
from hoplite_core.datasets.format_selection import (
    MAX_MEASURED_IMAGES,
    ValueExtent,
    measure_extent,
    select_image_size,
    select_pixel_ranges,
)
from hoplite_core.datasets.issues import DataIssue, ImageRecord
from hoplite_core.datasets.source_files import Sample
from hoplite_core.datasets.sources import SourceIndex
from hoplite_core.errors import HopliteError
from hoplite_core.images.batch import HashedImage, read_and_hash_images
from hoplite_core.images.decode import decode_image, read_oriented_size
from hoplite_core.images.pixel_ranges import PixelRanges
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageDecodeError, ImageShape, ImageSize, try_decode_image
from hoplite_core.utils.filesystem import exists, write_atomically

_CACHE_FILE = "pixels.bin"
_INDEX_FILE = "index.json"
_LOCK_FILE = "lock"
_PIXELS_PER_BATCH = 2**18
_MAX_BATCH_SIZE = 256
_MAX_GRAY_CHROMA = 16  # of 255: lossy compression adds less than this to a grayscale image

_Content = bytes | Image.Image
_DecodeBatch = Callable[[list[_Content]], list[HashedImage | ImageDecodeError]]
_ProgressCallback = Callable[[int, int], None]


@dataclass(frozen=True)
class IngestResult:
    """The index of an ingest, with access to its pixels.

    Attributes:
        directory: The directory of the index and the pixel cache.
        size: The size of the cached images.
        classes: The class names in label order, including classes with no decodable image.
        records: The decoded images, in the order of the samples.
        rejected: The files that are unlabelled or could not be decoded.
        channels: The model's channel count, if it is fixed.
        pixel_ranges: The scaling that was applied to images of more than 8 bits.
        desaturated_count: The number of visibly colored images that were converted because `channels` is 1.
    """

    directory: Path
    size: ImageSize
    classes: tuple[str, ...]
    records: list[ImageRecord]
    rejected: list[DataIssue]
    channels: int | None = None
    pixel_ranges: PixelRanges | None = None
    desaturated_count: int = 0

    @classmethod
    def open(cls, directory: Path) -> IngestResult:
        """Read the index in `directory`. Raise `HopliteError` if the ingest was interrupted."""
        if not exists(directory / _INDEX_FILE):
            raise HopliteError(f"The ingest into {directory} did not finish. Run it again to resume it.")
        index = json.loads((directory / _INDEX_FILE).read_bytes())
        return cls(
            directory=directory,
            size=ImageSize(*index["size"]),
            classes=tuple(index["classes"]),
            records=[ImageRecord(*row) for row in index["records"]],
            rejected=[DataIssue(path, reason) for path, reason in index["rejected"]],
            channels=index.get("channels"),
            pixel_ranges=parse_pixel_ranges(index.get("pixel_ranges")),
            desaturated_count=index.get("desaturated_count", 0),
        )

    def write_index(self) -> None:
        """Write `index.json` to `directory` atomically, for `IngestResult.open`."""
        index = {
            "size": self.size,
            "classes": self.classes,
            "records": self.records,
            "rejected": [(issue.path, issue.reason) for issue in self.rejected],
            "channels": self.channels,
            "pixel_ranges": serialize_pixel_ranges(self.pixel_ranges),
            "desaturated_count": self.desaturated_count,
        }
        write_atomically(self.directory / _INDEX_FILE, json.dumps(index).encode())

    def read_images(
        self, records: Iterable[ImageRecord | CacheEntry], shape: ImageShape
    ) -> Iterator[NDArray[np.uint8]]:
        """Yield the read-only CHW pixels of each of `records`. A grayscale image is repeated to `shape.channels`."""
        with (self.directory / _CACHE_FILE).open("rb", buffering=0) as file:
            for record in records:
                file.seek(record.offset)
                pixels = file.read(record.channels * shape.height * shape.width)
                yield np.frombuffer(pixels * (shape.channels // record.channels), np.uint8).reshape(shape)


def ingest_images(
    source_index: SourceIndex,
    size: ImageSize,
    directory: Path,
    channels: int | None = None,
    preprocessing: ResizeAndCrop | None = None,
    *,
    pixel_ranges: PixelRanges | Literal["measure"] | None = "measure",
    on_progress: _ProgressCallback | None = None,
) -> IngestResult:
    """Decode the samples of `source_index` at `size` into `directory`, rejecting files that cannot be decoded.

    Images that an earlier ingest into `directory` decoded are reused, even if that ingest was interrupted.

    Args:
        source_index: The samples.
        size: The size to resize to.
        directory: The output directory, which `IngestResult.open` reads.
        channels: The channel count of an existing model. If None, each image keeps its own.
        preprocessing: The resize and crop of an existing model.
        pixel_ranges: The ranges of an existing model, or "measure" to select them from the samples.
        on_progress: Called with the number of completed samples and the total.
    """
    directory.mkdir(parents=True, exist_ok=True)
    samples = source_index.samples
    ranges = measure_pixel_ranges(samples) if pixel_ranges == "measure" else pixel_ranges
    # The cache holds each image with its own channel count, so that fixing `channels` later invalidates no entry.
    decode_batch = partial(
        read_and_hash_images, size=size, channels=None, preprocessing=preprocessing, pixel_ranges=ranges
    )
    batch_size = min(math.ceil(_PIXELS_PER_BATCH / math.prod(size)), _MAX_BATCH_SIZE)
    with FileLock(directory / _LOCK_FILE):
        # The index is deleted first and written last, so that it never describes another version of the cache.
        for stale_path in (directory / _INDEX_FILE, *directory.glob(f"*{TEMPORARY_SUFFIX}")):
            stale_path.unlink(missing_ok=True)
        with DecodeCache(directory / _CACHE_FILE, size, _hash_settings(size, preprocessing, ranges)) as cache:
            results = _decode_images_into_cache(samples, cache, decode_batch, batch_size, on_progress=on_progress)
            rgb_keys = _find_rgb_keys(results, cache) if channels == 1 else {}
            # Consumers convert to grayscale before resizing, which rounds differently from converting cached pixels.
            grayscale_results = _decode_images_into_cache(
                [samples[index] for index in rgb_keys],
                cache,
                partial(decode_batch, channels=1),
                batch_size,
                key_prefix=b"gray",
            )
            for index, result in zip(rgb_keys, grayscale_results, strict=True):
                results[index] = result
            cache.compact({key for key in (*results, *rgb_keys.values()) if isinstance(key, bytes)})

        records, unreadable = _build_records(samples, results, cache)
        ingested = IngestResult(
            directory=directory,
            size=size,
            classes=source_index.classes,
            records=records,
            rejected=[*source_index.rejected, *unreadable],
            channels=channels,
            pixel_ranges=ranges,
        )
        rgb_entries = [cache.entries[key] for key in rgb_keys.values()]
        ingested = replace(ingested, desaturated_count=_count_colored_images(ingested, rgb_entries))
        ingested.write_index()
    return ingested


def measure_image_size(source_index: SourceIndex) -> ImageSize:
    """Select the default image size from evenly spaced samples of `source_index`."""
    sizes = _map_samples(_select_evenly_spaced_samples(source_index.samples), read_oriented_size)
    return select_image_size([ImageSize(*size) for _, size in sizes if not isinstance(size, ImageDecodeError)])


def measure_pixel_ranges(samples: Sequence[Sample]) -> PixelRanges:
    """Select the pixel ranges from all `samples`, unless an evenly spaced subset has no image of more than 8 bits."""
    if not _measure_extents(_select_evenly_spaced_samples(samples)):
        return PixelRanges()
    return select_pixel_ranges(_measure_extents(samples), len(samples))


def decode_samples[Result](
    samples: Iterable[Sample],
    transform: Callable[[Image.Image], Result],
    target_size: ImageSize | None = None,
    pixel_ranges: PixelRanges | None = None,
) -> Iterator[tuple[Sample, Result | ImageDecodeError]]:
    """Yield each of `samples` with `transform` of the decoded image, or with the error, in bounded memory.

    `target_size` and `pixel_ranges` are passed to `decode_image`.
    """
    return _map_samples(samples, lambda content: transform(decode_image(content, target_size, pixel_ranges)))


def _select_evenly_spaced_samples(samples: Sequence[Sample]) -> Sequence[Sample]:
    step = max(math.ceil(len(samples) / MAX_MEASURED_IMAGES), 1)
    return samples[::step]


def _measure_extents(samples: Sequence[Sample]) -> list[ValueExtent]:
    return [extent for _, extent in _map_samples(samples, measure_extent) if isinstance(extent, ValueExtent)]


def _map_samples[Result](
    samples: Iterable[Sample], function: Callable[[_Content], Result]
) -> Iterator[tuple[Sample, Result | ImageDecodeError]]:
    def map_batch(contents: list[_Content | ImageDecodeError]) -> list[Result | ImageDecodeError]:
        return [
            content if isinstance(content, ImageDecodeError) else try_decode_image(function, content)
            for content in contents
        ]

    return map_batches(map_batch, ((sample, _try_load_sample(sample)) for sample in samples))


def _try_load_sample(sample: Sample) -> _Content | ImageDecodeError:
    return try_decode_image(lambda source: source.load(), sample)


def _hash_settings(size: ImageSize, preprocessing: ResizeAndCrop | None, pixel_ranges: PixelRanges | None) -> bytes:
    # Another version may decode differently, and ingest must give the same pixels as a consumer's install.
    settings = (tuple(size), preprocessing, pixel_ranges, version("hoplite-antivirus"), version("pillow"))
    return hashlib.sha256(repr(settings).encode()).digest()


def _compute_cache_key(content: _Content, prefix: bytes) -> bytes:
    """Hash all of `content`, because a file can change while its name, size and timestamps stay the same."""
    if isinstance(content, Image.Image):
        content = repr((content.mode, content.size, content.getpalette(), content.info)).encode() + content.tobytes()
    digest = hashlib.sha256(prefix)
    digest.update(content)
    return digest.digest()[:KEY_BYTES]


def _decode_images_into_cache(
    samples: Sequence[Sample],
    cache: DecodeCache,
    decode_batch: _DecodeBatch,
    batch_size: int,
    *,
    on_progress: _ProgressCallback | None = None,
    key_prefix: bytes = b"",
) -> list[bytes | ImageDecodeError]:
    """Decode the `samples` whose content is not in `cache`, and return each sample's cache key or error."""
    results: list[bytes | ImageDecodeError] = []
    pending_keys: set[bytes] = set()
    errors: dict[bytes, ImageDecodeError] = {}

    def update_progress() -> None:
        if on_progress:
            on_progress(len(results) - len(pending_keys), len(samples))

    def iter_uncached_contents() -> Iterator[tuple[bytes, _Content]]:
        for sample in samples:
            content = _try_load_sample(sample)
            if isinstance(content, ImageDecodeError):
                results.append(content)
                update_progress()
                continue
            key = _compute_cache_key(content, key_prefix)
            results.append(key)
            if key in cache.entries or key in pending_keys or key in errors:
                update_progress()
            else:
                pending_keys.add(key)
                yield key, content

    for key, decoded in map_batches(decode_batch, iter_uncached_contents(), batch_size):
        if isinstance(decoded, ImageDecodeError):
            errors[key] = decoded
        else:
            pixels, content_hash = decoded
            cache.add(key, content_hash, pixels)
        pending_keys.remove(key)
        update_progress()
    return [errors.get(result, result) if isinstance(result, bytes) else result for result in results]


def _find_rgb_keys(results: Sequence[bytes | ImageDecodeError], cache: DecodeCache) -> dict[int, bytes]:
    """Return the keys in `results` whose `cache` entry has three channels, by sample index."""
    return {
        index: key for index, key in enumerate(results) if isinstance(key, bytes) and cache.entries[key].channels == 3
    }


def _build_records(
    samples: Sequence[Sample], results: Sequence[bytes | ImageDecodeError], cache: DecodeCache
) -> tuple[list[ImageRecord], list[DataIssue]]:
    records = []
    unreadable = []
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, ImageDecodeError):
            unreadable.append(DataIssue(sample.path, f"unreadable: {result.reason}"))
            continue
        entry = cache.entries[result]
        records.append(
            ImageRecord(
                path=sample.path,
                label=sample.label,
                split=sample.split,
                sequence_id=sample.sequence_id,
                hash=entry.hash,
                channels=entry.channels,
                offset=entry.offset,
            )
        )
    return records, unreadable


def _count_colored_images(ingested: IngestResult, rgb_entries: Iterable[CacheEntry]) -> int:
    images = ingested.read_images(rgb_entries, ImageShape(3, *ingested.size))
    return sum(int(np.ptp(pixels, axis=0).max()) > _MAX_GRAY_CHROMA for pixels in images)
