"""The input format that a hoplite's releases have fixed. Only hoplite.toml overrides it."""

from pathlib import Path

from pydantic import BaseModel

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.ingest import IngestResult, ingest_images
from hoplite_core.datasets.sources import SourceIndex
from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.delivery.repository.ledger import Ledger, select_champion
from hoplite_core.images.pixel_ranges import PixelRanges, are_ranges_equivalent
from hoplite_core.images.types import ImageSize
from hoplite_core.workspace.settings import HopliteSettings


class PinnedFormat(BaseModel):
    """The size, channel count and pixel ranges that ingestion must produce.

    A field is None if a setting overrides it, or if no release has fixed it.
    """

    size: ImageSize | None = None
    channels: int | None = None
    pixel_ranges: PixelRanges | None = None

    def matches_dataset(self, dataset: Dataset) -> bool:
        """Return whether `dataset` has the value of every field that is not None."""
        return (
            self.size in (None, dataset.shape[1:])
            and self.channels in (None, dataset.shape.channels)
            and (self.pixel_ranges is None or are_ranges_equivalent(self.pixel_ranges, dataset.pixel_ranges))
        )


def read_pinned_format(ledger: Ledger, name: str, settings: HopliteSettings) -> PinnedFormat:
    """Return the input format of the champion of hoplite `name`, or of the newest release if all are withdrawn."""
    if not (releases := ledger.list_releases(name)):
        return PinnedFormat()
    manifest = (select_champion(releases) or releases[-1]).manifest
    return PinnedFormat(
        size=None if settings.pretrained_directory or settings.size else ImageSize(*manifest.shape[1:]),
        channels=None if settings.pretrained_directory or settings.channels else manifest.shape.channels,
        pixel_ranges=None if settings.pixel_range else manifest.pixel_ranges,
    )


def ingest_for_release(source_index: SourceIndex, manifest: Manifest, output_directory: Path) -> IngestResult:
    """Decode `source_index` exactly as the consumers of the release with this `manifest` do."""
    channels, height, width = manifest.shape
    return ingest_images(
        source_index,
        ImageSize(height, width),
        output_directory,
        channels,
        manifest.framing,
        pixel_ranges=manifest.pixel_ranges,
    )
