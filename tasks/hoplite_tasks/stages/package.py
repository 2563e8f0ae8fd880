"""The export and package stages: export the challenger, verify its ONNX graph, and submit it for release."""

import hashlib
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.export import ExportedModel, export_classifier
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.delivery.formats.package import Manifest, Package, RejectionMetrics
from hoplite_core.delivery.inference.inputs import to_unit_range
from hoplite_core.delivery.inference.model import Model
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.errors import HopliteError
from hoplite_core.images.transforms import encode_png, quantize_towards_original
from hoplite_core.lifecycle.approval import submit_package
from hoplite_core.lifecycle.changes import count_training_images, format_release_notes
from hoplite_core.lifecycle.example_store import StoreIndex
from hoplite_core.lifecycle.gate import GateDecision
from hoplite_core.lifecycle.lineage import build_lineage
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import Challenger, ChallengerEvaluation
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.reports.run_report import build_consumer_report, read_report
from hoplite_core.utils.filesystem import create_private_directory, exists
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.data_directory import SPLIT_TABLE_FILE
from hoplite_core.workspace.ownership import list_sample_files
from hoplite_core.workspace.run_directory import LINEAGE_FILE, ONNX_FILE, PROGRAM_FILE, SPLITS_FILE
from hoplite_tasks.executor import Executor
from hoplite_tasks.stages.pretrained import export_state_dict
from hoplite_tasks.stages.report import list_warnings

_CANARY_COUNT = 4
_MAX_SAMPLE_NAME_LENGTH = 40


def export_challenger(context: RunContext, executor: Executor, weights: bytes) -> None:
    """Export `weights` as an ONNX graph for consumers, and as a torch program for independent evaluation."""
    report_progress(ProgressEvent("exporting"))
    exported = executor.submit_task(export_classifier_on_worker, weights, stage="evaluate").result()
    context.directory.write_file(PROGRAM_FILE, exported.program)
    context.directory.write_file(ONNX_FILE, exported.onnx)
    export_state_dict(context, weights)


def export_classifier_on_worker(weights: bytes) -> ExportedModel:
    return export_classifier(deserialize_classifier(weights))


def package_release(
    context: RunContext,
    dataset: Dataset,
    challenger: Challenger,
    evaluation: ChallengerEvaluation,
    decision: GateDecision,
    store_index: StoreIndex,
    load_classifier: Callable[[bytes], DefendedClassifier] = deserialize_classifier,
) -> None:
    """Build the challenger's package, and add it to the ledger or hold it, according to `decision`.

    Raises:
        HopliteError: The ONNX graph does not reproduce the outputs of the model that was evaluated.
    """
    report_progress(ProgressEvent("packaging"))
    model = load_classifier(challenger.training.weights)
    notes = format_release_notes(context, dataset, evaluation, store_index, decision.verdict.reason)
    manifest = _build_manifest(context, dataset, model, evaluation, decision.release, notes)
    package = _build_package(context, manifest, model)
    _verify_onnx_graph(package, model, evaluation)

    split_table = context.workspace.get_data_directory(context.name) / SPLIT_TABLE_FILE
    context.directory.write_file(SPLITS_FILE, split_table.read_bytes())
    lineage = build_lineage(context, dataset, challenger.warm_start)
    context.directory.write_file(LINEAGE_FILE, lineage)
    search = challenger.defence_search
    record = ReleaseRecord(
        run_id=context.run_id,
        weights_sha256=hashlib.sha256(challenger.training.weights).hexdigest(),
        lineage_sha256=hashlib.sha256(lineage).hexdigest(),
        best_release_by_metric=decision.best_release_by_metric,
        earlier_best_release_by_metric=decision.earlier_best_release_by_metric,
        selected_defences=search.defences if search and search.selected_by_search else None,
        plugin_attacks=list(context.plugin_attacks),
        submitted_batch_ids=store_index.submitted_batch_ids,
        validation_accuracy=challenger.validation_accuracy,
        training_image_count=len(dataset.train),
        class_sizes=count_training_images(dataset),
    )
    _write_samples(context, dataset, evaluation)
    submit_package(context, package, record, decision.verdict)


def _build_manifest(
    context: RunContext,
    dataset: Dataset,
    model: DefendedClassifier,
    evaluation: ChallengerEvaluation,
    release: int,
    notes: str,
) -> Manifest:
    result = evaluation.test
    rejection_metrics = None
    if result.with_rejection:
        rejection_metrics = RejectionMetrics(
            stated_false_positive_rate=context.settings.false_positive_rate,
            false_positive_rate=result.with_rejection.false_positive_rate,
            robust_accuracy=result.with_rejection.robust_accuracy,
        )
    return Manifest(
        name=context.name,
        release=release,
        classes=list(dataset.classes),
        shape=dataset.shape,
        framing=context.preprocessing,
        pixel_ranges=dataset.pixel_ranges,
        threats=[str(threat) for threat in context.threats],
        defences=model.defences.names,
        defence_settings=model.defences.settings,
        clean_accuracy=result.clean_accuracy,
        robust_accuracy=result.robust_accuracy,
        certified_accuracy=result.certified_accuracy,
        with_rejection=rejection_metrics,
        images=result.image_count,
        notes=notes,
        warnings=list_warnings(context, evaluation),
    )


def _build_package(context: RunContext, manifest: Manifest, model: DefendedClassifier) -> Package:
    # The canaries are noise, because consumers must not receive the provider's images.
    canaries = np.random.default_rng(0).integers(0, 256, (_CANARY_COUNT, *manifest.shape), dtype=np.uint8)
    logits, suspicion = _compute_outputs(model, to_unit_range(canaries))
    report = read_report(context.directory.path).model_copy(
        update={"release": manifest.release, "notes": manifest.notes}
    )
    onnx_graph = context.directory.read_file(ONNX_FILE)
    return Package(manifest, onnx_graph, canaries, logits, suspicion, build_consumer_report(report))


def _verify_onnx_graph(package: Package, model: DefendedClassifier, evaluation: ChallengerEvaluation) -> None:
    """Compare the consumer's runtime with `model`, on clean test images and on their adversarial examples."""
    clean_images = to_unit_range(evaluation.test_images.images[: len(evaluation.adv_images)])
    images = np.concatenate([clean_images, evaluation.adv_images])
    if not Model(package).reproduces_outputs(images, *_compute_outputs(model, images)):
        raise HopliteError(
            "The ONNX graph does not reproduce the outputs of the evaluated model, so it was not released. "
            "Install the versions of torch, onnx and onnxruntime that requirements.txt pins."
        )


def _compute_outputs(
    model: DefendedClassifier, images: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
    """Return the logits of `model` on `images`, and the suspicion scores, or None if `model` has no detectors."""
    apply = partial(compute_batched_outputs, torch.device("cpu"), images=images, view_count=model.defences.view_count)
    logits = apply(model).numpy()
    if not model.detectors:
        return logits, None
    return logits, apply(lambda batch: model.forward_with_suspicion(batch)[1]).numpy()


def _write_samples(context: RunContext, dataset: Dataset, evaluation: ChallengerEvaluation) -> None:
    """Write the first test image and its adversarial example, named after their class, as inputs for `predict`."""
    directory = context.workspace.get_samples_directory(context.name)
    for path in list_sample_files(directory):
        path.unlink()
    create_private_directory(directory)
    original = evaluation.test_images.images[0]
    stem = re.sub(r"\W+", "_", dataset.classes[evaluation.test.labels[0]])[:_MAX_SAMPLE_NAME_LENGTH]
    image_by_path = {
        directory / f"{stem}.png": original,
        directory / f"{stem}_attacked.png": quantize_towards_original(original, evaluation.adv_images[0]),
    }
    if any(map(exists, image_by_path)):  # the user has a file of that name
        return
    for path, image in image_by_path.items():
        path.write_bytes(encode_png(image))
