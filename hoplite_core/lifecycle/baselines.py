"""The releases that a challenger is compared with, and the gate images in each release's input format."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.datasets.sources import open_sources
from hoplite_core.delivery.repository.ledger import Release
from hoplite_core.errors import HopliteError
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.lifecycle.input_format import ingest_for_release
from hoplite_core.lifecycle.regressions import BaselineComparison
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.threats import Threat


class Baseline(NamedTuple):
    """An earlier release, and the threats to evaluate it under."""

    release: Release
    threats: Sequence[Threat]

    def select_indices(self, dataset: Dataset, gate: Part) -> NDArray[np.intp]:
        """Return the indices of the images in `gate` whose class this release has."""
        return np.flatnonzero(np.isin(dataset.classes, self.release.manifest.classes)[gate.labels])

    def convert_images(self, context: RunContext, dataset: Dataset, part: Part) -> Part:
        """Return `part` with this release's labels and preprocessing. Each class in `part` must be in `release`."""
        classes = self.release.manifest.classes
        labels = np.array([classes.index(dataset.classes[label]) for label in part.labels], np.int64)
        if context.has_same_input(self.release, dataset):
            return replace(part, labels=labels)
        return replace(part, labels=labels, images=self._decode_source_images(context, part))

    def compare_results(self, result: EvaluationResult, challenger: EvaluationResult) -> BaselineComparison:
        """Pair this release's `result` with `challenger`, the challenger's result on the same images."""
        return BaselineComparison(
            release=self.release.number,
            trained_threats=self.release.manifest.threats,
            baseline=result,
            challenger=replace(challenger, groups=result.groups),
        )

    def _decode_source_images(self, context: RunContext, part: Part) -> NDArray[np.uint8]:
        manifest = self.release.manifest
        paths = set(part.paths)
        with (
            TemporaryDirectory(prefix="hoplite-") as directory,
            open_sources(context.settings.sources, context.workspace.root) as source_index,
        ):
            samples = [sample for sample in source_index.samples if sample.path in paths]
            ingested = ingest_for_release(replace(source_index, samples=samples), manifest, Path(directory))
            record_by_hash = {record.hash: record for record in ingested.records}
            for path, image_hash in zip(part.paths, part.hashes, strict=True):
                if image_hash not in record_by_hash:
                    raise HopliteError(f"The gate image {path} changed during this run. Run the hoplite again.")
            records = (record_by_hash[image_hash] for image_hash in part.hashes)
            return np.array(list(ingested.read_images(records, manifest.shape)))


def list_baselines(context: RunContext) -> list[Baseline]:
    """Return the champion with all of `context.threats`, then each best release with the threats it is best at."""
    champion = context.champion
    if champion is None:
        return []
    best_releases = champion.record.list_best_releases()
    best_numbers = {number for _, number in best_releases}
    earlier_releases = [release for release in context.releases if release.usable and release.number != champion.number]
    if best_numbers - {release.number for release in (champion, *earlier_releases)}:
        # A best release was withdrawn, and any other release may be the next best.
        return [Baseline(release, context.threats) for release in (champion, *earlier_releases)]

    baselines = [Baseline(champion, context.threats)]
    for release in earlier_releases:
        if release.number in best_numbers:
            threats = [threat for threat in context.threats if (str(threat), release.number) in best_releases]
            baselines.append(Baseline(release, threats))
    return baselines


def select_best_releases(comparisons: Iterable[BaselineComparison]) -> dict[str, int]:
    """Return, for each metric, the baseline in `comparisons` that exceeds the challenger by most, if any does."""
    max_drop_by_metric: dict[str, float] = {}
    release_by_metric: dict[str, int] = {}
    for comparison in comparisons:
        for metric in comparison.retained_metrics:
            drop = comparison.compute_drop(metric)
            if drop > max_drop_by_metric.get(metric, 0):
                max_drop_by_metric[metric] = drop
                release_by_metric[metric] = comparison.release
    return release_by_metric


def check_baselines(context: RunContext, dataset: Dataset) -> None:
    """Raise `HopliteError` before training if a release's file that a later stage needs is missing or altered."""
    for baseline in list_baselines(context):
        context.read_weights(baseline.release)
    if release := context.get_warm_start_release(dataset):
        context.read_lineage(release)
