"""Submitting adversarial examples that were found in production, with their true labels, and dropping them again."""

from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.names import format_truncated_list, parse_class_id
from hoplite_core.datasets.sources import open_sources
from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape
from hoplite_core.lifecycle.alerts import send_alert
from hoplite_core.lifecycle.downloads import record_downloads
from hoplite_core.lifecycle.example_store import AddResult, ExampleStore, StoreIndex, check_capacity
from hoplite_core.lifecycle.input_format import ingest_for_release
from hoplite_core.lifecycle.lineage import record_poisoned_examples, record_poisoned_releases
from hoplite_core.lifecycle.preflight import check_hoplite_names
from hoplite_core.lifecycle.run_context import read_pretrained_info
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.data_directory import DATASET_DIRECTORY
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings


class PoisonedBatch(NamedTuple):
    """A stored batch in which screening found a backdoor trigger."""

    removed_count: int
    affected_releases: list[int]


class SubmissionResult(NamedTuple):
    added: AddResult
    duplicate_count: int
    rejected: list[DataIssue]
    unscreened_classes: list[str]
    poisoned_batches: dict[str, PoisonedBatch]  # by batch ID


class DropResult(NamedTuple):
    store_index: StoreIndex
    affected_releases: list[int]


def submit_examples(workspace: Workspace, name: str, sources: Sequence[str]) -> SubmissionResult:
    """Decode the examples in `sources` as the champion's consumers do, and store those that pass screening.

    The stored batches are screened together with the new examples, and any example with a backdoor trigger is removed.

    Raises:
        UsageError: The workspace has no hoplite `name`.
        HopliteError: The hoplite has no release, its dataset does not match the examples, or no image can be read.
    """
    from hoplite_core.lifecycle.replay import find_held_out_copies  # these import torch
    from hoplite_core.screening.examples import ScreeningResult, screen_examples

    settings = workspace.read_settings()
    check_hoplite_names(workspace, [name], settings.hoplites)
    champion = Ledger(workspace.ledger_file).get_champion(name)
    if champion is None:
        raise HopliteError(f"Hoplite {name!r} has no release to submit examples for. Run `hoplite run {name}` first.")
    dataset = _open_dataset(workspace, name, settings.hoplites[name], champion.manifest.shape)
    record_downloads(workspace, name, sources, Path.cwd())
    examples, paths, unreadable = _decode_examples(sources, champion.manifest)
    labels = _encode_labels(name, examples, dataset)

    store = ExampleStore(workspace.get_examples_directory(name))
    threats = [threat.to_threat() for threat in settings.hoplites[name].threats]
    is_leak = find_held_out_copies(examples.images, labels, dataset, threats)
    rejections = dict.fromkeys(np.flatnonzero(is_leak).tolist(), "it is a copy of a held-out image")
    is_new = ~is_leak
    is_new[~is_leak] = store.find_new_examples(examples.take(~is_leak), store.read_index())
    duplicate_count = int(np.sum(~is_leak & ~is_new))

    screening = ScreeningResult({}, [], {})
    if is_new.any():
        screening = screen_examples(
            dataset,
            examples.take(is_new),
            _read_submitted_batches(store, dataset),
            lambda fraction: report_progress(ProgressEvent("screening for label errors and poison", fraction)),
        )
    new_indices = np.flatnonzero(is_new).tolist()
    rejections |= {new_indices[index]: reason for index, reason in screening.rejections.items()}
    is_new[list(rejections)] = False

    if screening.poisoned_batches:
        record_poisoned_examples(workspace, name, screening.poisoned_batches)
        if alert := record_poisoned_releases(workspace, name):
            send_alert(workspace, settings.alerts, "a release is poisoned", [f"{name}: {alert}"])
    poisoned_batches = {}
    for batch_id, indices in screening.poisoned_batches.items():
        store.remove_examples(batch_id, indices)
        poisoned_batches[batch_id] = PoisonedBatch(len(indices), _list_affected_releases(workspace, name, batch_id))
    return SubmissionResult(
        added=store.add_batch(examples.take(is_new)),
        duplicate_count=duplicate_count,
        rejected=unreadable + [DataIssue(paths[index], rejections[index]) for index in sorted(rejections)],
        unscreened_classes=screening.unscreened_classes,
        poisoned_batches=poisoned_batches,
    )


def read_store_index(workspace: Workspace, name: str) -> StoreIndex:
    """Return the current index of the example store of hoplite `name`, which must be in hoplite.toml."""
    return _open_store(workspace, name).read_index()


def drop_examples(workspace: Workspace, name: str, batch_id: str) -> DropResult:
    """Remove batch `batch_id` from the example store of hoplite `name`. No release is withdrawn."""
    store_index = _open_store(workspace, name).drop_batch(batch_id)
    return DropResult(store_index, _list_affected_releases(workspace, name, batch_id))


def _open_store(workspace: Workspace, name: str) -> ExampleStore:
    check_hoplite_names(workspace, [name], workspace.read_settings().hoplites)
    return ExampleStore(workspace.get_examples_directory(name))


def _open_dataset(workspace: Workspace, name: str, settings: HopliteSettings, shape: ImageShape) -> Dataset:
    """Open the cleaned dataset, whose images must have the champion's `shape`."""
    directory = workspace.get_data_directory(name) / DATASET_DIRECTORY
    try:
        dataset = Dataset.open(directory)
    except OSError, ValueError:
        raise HopliteError(
            f"Examples are screened together with the training images, but {directory} is missing or corrupt. Fetch "
            f"it with `hoplite data pull {name}`, or rebuild it with `hoplite run {name}`. No example was stored."
        ) from None
    if dataset.shape != shape:
        raise HopliteError(
            f"Cannot screen the examples: the champion of {name} takes images of {shape}, but the training images are "
            f"now {dataset.shape}. Add them after a release for that shape. No example was stored."
        )
    pretrained = read_pretrained_info(workspace, settings)
    return pretrained.relabel_dataset(dataset) if pretrained else dataset


def _decode_examples(sources: Sequence[str], manifest: Manifest) -> tuple[LabelledExamples, list[str], list[DataIssue]]:
    """Return the readable examples in `sources`, their paths, and an issue for each file that cannot be read."""
    with (
        TemporaryDirectory(prefix="hoplite-") as directory,
        open_sources(sources, Path.cwd(), for_training=False) as source_index,
    ):
        class_by_source_class = _match_classes(source_index.classes, manifest.classes)
        check_capacity(len(source_index.samples), manifest.shape)
        ingested = ingest_for_release(source_index, manifest, Path(directory))
        records = ingested.records
        if not records:
            raise HopliteError(f"No image could be read: {ingested.rejected[0].path} is {ingested.rejected[0].reason}.")
        images = np.array(list(ingested.read_images(records, manifest.shape)))
    class_names = np.array([class_by_source_class[record.label] for record in records])
    examples = LabelledExamples(images, class_names, original_hashes=np.full(len(records), ""))
    return examples, [record.path for record in records], ingested.rejected


def _match_classes(source_classes: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Map each of `source_classes` to the entry of `classes` with the same name or the same numeric ID.

    A number is never taken as an index into `classes`, which would silently relabel the examples.
    """
    class_by_id = {parse_class_id(name): name for name in classes if parse_class_id(name) is not None}
    matches = {}
    for name in source_classes:
        if name in classes:
            matches[name] = name
        elif parse_class_id(name) in class_by_id:
            matches[name] = class_by_id[parse_class_id(name)]
    if unknown_classes := [name for name in source_classes if name not in matches]:
        raise HopliteError(
            f"The hoplite has no class {format_truncated_list(unknown_classes)}. Label each image with its true "
            f"class, by the name that `predict` prints: {format_truncated_list(classes)}."
        )
    return matches


def _encode_labels(name: str, examples: LabelledExamples, dataset: Dataset) -> NDArray[np.int64]:
    if missing_classes := set(examples.labels.tolist()) - set(dataset.classes):
        raise HopliteError(
            f"Cannot screen the examples: the dataset of {name} no longer has the class "
            f"{format_truncated_list(missing_classes)}. Restore it in the sources and run `hoplite run {name}`, or "
            "omit those examples. No example was stored."
        )
    return np.array([dataset.classes.index(class_name) for class_name in examples.labels], np.int64)


def _read_submitted_batches(store: ExampleStore, dataset: Dataset) -> dict[str, LabelledExamples]:
    """Return the submitted batches with the shape of `dataset`, by ID."""
    batches = store.read_index().submitted_batches
    return {batch.id: store.read_batch(batch) for batch in batches if batch.shape == dataset.shape}


def _list_affected_releases(workspace: Workspace, name: str, batch_id: str) -> list[int]:
    """Return the numbers of the non-withdrawn releases, from the first that trained on `batch_id` onwards."""
    releases = Ledger(workspace.ledger_file).list_releases(name)
    later_releases = dropwhile(lambda release: batch_id not in release.record.submitted_batch_ids, releases)
    return [release.number for release in later_releases if not release.withdrawn]
