"""A quick check of sources for `hoplite add`, which downloads nothing and decodes at most a few images."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from hoplite_core.datasets.catalogue import CatalogueEntry
from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.datasets.ingest import decode_samples
from hoplite_core.datasets.source_files import Sample
from hoplite_core.datasets.sources import check_sources, is_remote_source, open_sources, resolve_sources
from hoplite_core.datasets.splits import TOO_SMALL_MESSAGE
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageSize

_MAX_DECODED_IMAGES = 16
_MAX_SAMPLE_INDEX = 2000  # reading a later sample could decompress a whole tar
_MIN_PHOTO_SIDE = 96


@dataclass(frozen=True)
class SourceSummary:
    """The content of the sources before cleaning.

    Attributes:
        classes: The class names, in label order.
        image_count: The number of samples.
        is_photo_dataset: Whether most samples are colour photographs, for which fine-tuning a pretrained model is
            much better than training from scratch.
    """

    classes: tuple[str, ...]
    image_count: int
    is_photo_dataset: bool = False


def summarize_sources(sources: Sequence[str], base: Path) -> SourceSummary | None:
    """Validate and summarize `sources` without writing anything. Return None if that would require a download.

    Raises:
        HopliteError: A source is missing, has no recognized layout, or has too few images.
    """
    check_sources(sources, base)
    resolved = resolve_sources(sources, base)
    match resolved:
        case [CatalogueEntry() as entry]:
            if not entry.is_remote:
                entry.fetch()  # verifies the checksums
            return SourceSummary(entry.classes, entry.image_count)
    if any(map(is_remote_source, resolved)):
        return None
    with open_sources(sources, base) as source_index:
        samples = source_index.samples
        class_sizes = Counter(sample.label for sample in samples)
        if max(class_sizes.values()) < len(SPLITS):
            raise HopliteError(TOO_SMALL_MESSAGE)
        return SourceSummary(
            classes=source_index.classes,
            image_count=len(samples),
            is_photo_dataset=_is_photo_dataset(samples),
        )


def _is_photo_dataset(samples: Sequence[Sample]) -> bool:
    candidates = samples[:_MAX_SAMPLE_INDEX]
    selected = candidates[:: math.ceil(len(candidates) / _MAX_DECODED_IMAGES)]
    results = decode_samples(selected, _is_photo, target_size=ImageSize(_MIN_PHOTO_SIDE, _MIN_PHOTO_SIDE))
    return sum(result is True for _, result in results) > len(selected) / 2


def _is_photo(image: Image.Image) -> bool:
    has_many_colors = image.getcolors(maxcolors=256) is None  # unlike a drawing
    return min(image.size) >= _MIN_PHOTO_SIDE and has_many_colors
