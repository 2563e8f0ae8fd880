"""The audit: load the model, read the images, check both, and run the evaluator."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir
from typing import IO, Any, NamedTuple

import numpy as np
import platformdirs
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.audit import checks
from hoplite_core.audit.class_mapping import match_classes, validate_class_names
from hoplite_core.audit.context import AuditContext, ModelSource, check_model, open_audit_context, resolve_input_format
from hoplite_core.audit.examples import ExampleWriter
from hoplite_core.audit.groups import compute_grouping_hashes, count_training_images, find_groups
from hoplite_core.audit.inputs import ImageSubset, ValidatedImages, decode_to_disk, parse_labels, select_samples
from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.audit.options import AuditOptions
from hoplite_core.audit.preprocessing import NO_RESIZE_DESCRIPTION, format_size
from hoplite_core.audit.result import AuditProvenance, AuditResult
from hoplite_core.audit.warning_collector import logger
from hoplite_core.datasets.ingest import measure_pixel_ranges
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.datasets.perceptual_hash import PerceptualHashes
from hoplite_core.datasets.sources import check_sources, open_sources
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.errors import UsageError
from hoplite_core.evaluation.budget import MIN_IMAGES, EvaluationCost, measure_pass_duration, select_image_count
from hoplite_core.evaluation.evaluator import (
    ImageArray,
    compute_accuracy_curve,
    describe_adaptive_attacks,
    describe_evaluation_settings,
    evaluate_robustness,
)
from hoplite_core.evaluation.result import EvaluationResult, ShardResult
from hoplite_core.evaluation.sampling import select_stratified_indices
from hoplite_core.evaluation.shard_cache import hash_tensors
from hoplite_core.images.types import ImageShape
from hoplite_core.models.execution import compute_batched_outputs, to_float_images
from hoplite_core.reports.gallery import GalleryItem, build_gallery, select_gallery_items
from hoplite_core.reports.image_table import hash_images
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import wrap_os_errors
from hoplite_core.utils.progress import forward_progress

_MAX_BATCH_VALUES = 2**24  # for the sanity checks
_MAX_TRAINING_FRACTION = 0.02  # public test sets contain a few near duplicates of training images


class _AuditData(NamedTuple):
    images: ImageArray
    labels: NDArray[np.int64]
    class_names: Sequence[str]  # of the model's outputs
    paths: Sequence[str] = ()
    resize_description: str = NO_RESIZE_DESCRIPTION
    sequence_ids: Sequence[str] = ()


@dataclass
class _ShardRecorder:
    """What the report needs from each evaluated shard, collected while its images are in memory."""

    model: NormalizedModel
    images: ImageArray
    example_writer: ExampleWriter | None
    content_hashes: list[str] = field(default_factory=list)
    perceptual_hash_batches: list[PerceptualHashes] = field(default_factory=list)
    gallery: list[GalleryItem] = field(default_factory=list)

    def record_shard(self, shard: slice, shard_result: ShardResult) -> None:
        if self.example_writer:
            self.example_writer.add_shard(shard, shard_result)
        images = to_float_images(self.images[shard], torch.device("cpu")).numpy()
        self.content_hashes += hash_images(images)
        self.perceptual_hash_batches += compute_grouping_hashes(images)
        classify = partial(
            compute_batched_outputs, self.model.device, self.model, view_count=self.model.views_per_image
        )
        self.gallery = select_gallery_items([*self.gallery, *build_gallery(images, shard_result, classify)])
        logger.info(f"Attacked {shard.stop:,} of {self.images.shape[0]:,} images.")


def audit_arrays(model: ModelSource, images: ImageArray, labels: Any, options: AuditOptions) -> AuditResult:
    """Audit `model` on NCHW `images`, as uint8 or as floats in [0, 1], whose `labels` are output indices.

    The evaluator's progress events are copied to the `hoplite.audit` logger, because a library caller has no display.
    """
    validated_images = ValidatedImages(images, options.limit)
    all_labels = parse_labels(labels, images.shape[0])
    used_labels = all_labels[: options.limit]
    shape = ImageShape(*validated_images.shape[1:])
    with forward_progress(logger.info), open_audit_context(model, options) as context:
        loaded_model = context.loaded_model
        validated_images.is_snapping_enabled = context.model.uses_uint8_scale
        output_count = checks.count_outputs(loaded_model, context.model, shape)
        if used_labels.min() < 0 or used_labels.max() >= output_count:
            raise UsageError(
                f"labels has values from {used_labels.min()} to {used_labels.max()}, but the model has {output_count} "
                f"outputs. Number the classes from 0 to {output_count - 1}, in the order of the outputs."
            )
        if loaded_model.resize_spec and loaded_model.resize_spec.size != shape[1:]:
            expected_size = format_size(loaded_model.resize_spec.size)
            context.collector.warn(f"The model expects {expected_size} images, but got {shape}.")
        class_names = options.classes or loaded_model.class_names or [str(index) for index in range(output_count)]
        class_names = validate_class_names(class_names, output_count)
        _check_limit_coverage(context, list(map(str, all_labels)), list(map(str, used_labels)))
        return _run_audit(context, _AuditData(validated_images, used_labels, class_names))


def audit_sources(model: ModelSource, sources: Sequence[str], options: AuditOptions) -> AuditResult:
    """Audit `model` on the held-out images of `sources`."""
    check_sources(sources, Path.cwd())
    with open_audit_context(model, options) as context, TemporaryFile() as image_file:
        return _run_audit(context, _read_sources(context, sources, image_file))


def _read_sources(context: AuditContext, sources: Sequence[str], image_file: IO[bytes]) -> _AuditData:
    loaded_model = context.loaded_model
    limit = context.options.limit
    with open_sources(sources, Path.cwd(), for_training=False) as source:
        samples = select_samples(source, loaded_model.release_title, context.collector)
        logger.info(f"Reading {min(len(samples), limit or len(samples)):,} images...")
        resize_spec, channel_count, output_count = resolve_input_format(context, samples)
        pixel_ranges = loaded_model.pixel_ranges if loaded_model.release_title else measure_pixel_ranges(samples)
        with wrap_os_errors(Path(gettempdir())):
            images, used_samples = decode_to_disk(
                samples,
                image_file,
                resize_spec=resize_spec,
                channel_count=channel_count,
                pixel_ranges=pixel_ranges,
                collector=context.collector,
                limit=limit,
            )
    used_labels = [sample.label for sample in used_samples]
    explicit_names = context.options.classes or loaded_model.class_names
    mapping = match_classes(source, set(used_labels), output_count, explicit_names, loaded_model.candidate_class_names)
    _check_limit_coverage(context, [sample.label for sample in samples], used_labels)
    return _AuditData(
        images=images,
        labels=np.array([mapping.output_indices[name] for name in used_labels], dtype=np.int64),
        class_names=mapping.names,
        paths=[sample.path for sample in used_samples],
        resize_description=resize_spec.description,
        sequence_ids=[sample.sequence_id for sample in used_samples],
    )


def _run_audit(context: AuditContext, data: _AuditData) -> AuditResult:
    options = context.options
    attack_settings = describe_evaluation_settings(context.threats, options.attacks)
    logger.info("Checking the model...")
    sample = check_model(
        context,
        data.images,
        data.labels,
        class_names=data.class_names,
        sequence_ids=data.sequence_ids,
        max_batch_values=_MAX_BATCH_VALUES,
    )
    if options.budget_s:
        data = _sample_within_budget(context, data, options.budget_s)
    if options.attacks:
        attack_list = ",".join(options.attacks)
        context.collector.warn(
            f"--attacks {attack_list} is not the full evaluation, so the true robust accuracy may be lower.",
            inconclusive_reason=f"--attacks {attack_list} is not the full evaluation",
        )
    elif isinstance(context.attacked_model, DefendedClassifier):
        attack_settings |= describe_adaptive_attacks(context.attacked_model.defences)
    settings = _describe_inputs(context, data) | attack_settings

    with (
        _open_shard_cache(settings, context.model.compute_logits(sample.images[:2]), data.labels) as cache_dir,
        _open_example_writer(context, data) as example_writer,
    ):
        recorder = _ShardRecorder(context.model, data.images, example_writer)
        evaluation = _evaluate_model(context, data, recorder, cache_dir)
        curves = _compute_curves(context, data.images, evaluation) if options.curve else {}
        saved = example_writer.commit_files() if example_writer else None
    if saved and saved.unstorable:
        context.collector.warn(
            f"For {saved.unstorable:,} successfully attacked images, no 8-bit adversarial example within eps was "
            "found. They count as not robust, but are not saved."
        )
    return AuditResult(
        score=evaluation,
        warnings=context.collector.warnings,
        settings=settings,
        curves=curves,
        saved=saved,
        provenance=_build_provenance(context, data, recorder),
        inconclusive_reasons=context.collector.inconclusive_reasons,
    )


def _sample_within_budget(context: AuditContext, data: _AuditData, budget_s: float) -> _AuditData:
    """Return a stratified random sample of `data` whose evaluation fits `budget_s`, even if every image is robust."""
    pass_duration_s = measure_pass_duration(context.attacked_model, data.images, context.model.device)
    cost = EvaluationCost(pass_duration_s, data.images.shape[1:])

    def estimate_duration_s(count: int) -> float:
        curve_duration_s = cost.estimate_curve_duration_s(count, context.threats) if context.options.curve else 0
        return cost.estimate_duration_s(count, context.threats) + curve_duration_s

    total_count = len(data.labels)
    count = select_image_count(estimate_duration_s, budget_s, min_count=MIN_IMAGES, max_count=total_count)
    logger.info(f"Using {count:,} of {total_count:,} images, which take up to {estimate_duration_s(count):.0f} s.")
    sort_keys = np.random.default_rng(context.options.seed).permutation(total_count)
    indices = select_stratified_indices(data.labels, sort_keys, count).tolist()
    return data._replace(
        images=ImageSubset(data.images, indices),
        labels=data.labels[indices],
        paths=[data.paths[index] for index in indices if data.paths],
        sequence_ids=[data.sequence_ids[index] for index in indices if data.sequence_ids],
    )


def _evaluate_model(
    context: AuditContext, data: _AuditData, recorder: _ShardRecorder, cache_dir: Path
) -> EvaluationResult:
    logger.info(f"Attacking {len(data.labels):,} images under {' and '.join(map(str, context.threats))}...")
    evaluation = evaluate_robustness(
        context.attacked_model,
        data.images,
        data.labels,
        context.threats,
        attacks=context.options.attacks,
        seed=context.options.seed,
        device=context.model.device,
        cache_dir=cache_dir,
        keep_images=recorder.example_writer is not None,
        on_shard=recorder.record_shard,
    )
    groups = find_groups(recorder.content_hashes, data.sequence_ids, recorder.perceptual_hash_batches)
    evaluation = replace(evaluation, groups=groups)
    _check_training_overlap(context, recorder.perceptual_hash_batches)
    if not (evaluation.converged or context.options.attacks):
        context.collector.inconclusive_reasons.append("the search for adversarial examples did not converge")
    for warning in evaluation.warnings:
        context.collector.warn(warning)
    return evaluation


def _compute_curves(
    context: AuditContext, images: ImageArray, evaluation: EvaluationResult
) -> dict[Threat, Sequence[tuple[float, float]]]:
    curves: dict[Threat, Sequence[tuple[float, float]]] = {}
    for threat in context.threats:
        logger.info(f"Computing the robust accuracy curve around {threat}...")
        curves[threat] = compute_accuracy_curve(
            context.attacked_model, images, evaluation, threat, seed=context.options.seed, device=context.model.device
        )
    return curves


def _check_limit_coverage(context: AuditContext, all_labels: Sequence[str], used_labels: Sequence[str]) -> None:
    """Warn if --limit excludes classes because the source is sorted by class, rather than by chance."""
    missing_classes = set(all_labels) - set(used_labels)
    label_change_count = sum(previous != current for previous, current in pairwise(all_labels))
    is_sorted = label_change_count < len(all_labels) / 4 + len(set(all_labels))
    if len(used_labels) == context.options.limit and missing_classes and is_sorted:
        reason = f"--limit {len(used_labels)} excludes the classes {format_truncated_list(missing_classes)}"
        context.collector.warn(
            f"{reason}, because the images are sorted by class. The accuracies cover only the other classes. "
            "Omit --limit, or shuffle the images.",
            inconclusive_reason=reason,
        )


def _check_training_overlap(context: AuditContext, perceptual_hash_batches: Sequence[PerceptualHashes]) -> None:
    loaded_model = context.loaded_model
    if not (loaded_model.split_table_path and perceptual_hash_batches):
        return
    hashes = np.concatenate(perceptual_hash_batches)
    overlap_count = count_training_images(hashes, loaded_model.split_table_path)
    if overlap_count > _MAX_TRAINING_FRACTION * len(hashes):
        reason = f"{overlap_count:,} of the {len(hashes):,} images are training images of {loaded_model.release_title}"
        context.collector.warn(
            f"{reason}, or near duplicates, so the accuracies are overestimated. Audit it on held-out images.",
            inconclusive_reason=reason,
        )


def _describe_inputs(context: AuditContext, data: _AuditData) -> dict[str, object]:
    normalization = context.model.normalization
    return {
        "release": context.loaded_model.release_title,
        "shape": ImageShape(*data.images.shape[1:]).to_dict(),
        "framing": data.resize_description,
        "mean": normalization.mean,
        "std": normalization.std,
        "channel_order": normalization.channel_order,
        "seed": context.options.seed,
        "device": context.model.device.type,
    }


def _build_provenance(context: AuditContext, data: _AuditData, recorder: _ShardRecorder) -> AuditProvenance:
    descriptions = context.loaded_model.class_descriptions
    network = context.model.network
    return AuditProvenance(
        model_name=context.title,
        model_sha256=hash_tensors([*network.parameters(), *network.buffers()]),
        class_names=[f"{descriptions[name]} ({name})" if name in descriptions else name for name in data.class_names],
        paths=data.paths,
        hashes=recorder.content_hashes,
        gallery=recorder.gallery,
    )


@contextmanager
def _open_shard_cache(settings: object, sample_logits: Tensor, labels: NDArray[np.int64]) -> Iterator[Path]:
    """Yield a cache directory specific to this audit. It is deleted on success, and otherwise kept for resuming."""
    key = hashlib.sha256(json.dumps([settings, sample_logits.tolist(), labels.tolist()]).encode()).hexdigest()[:32]
    directory = platformdirs.user_cache_path("hoplite") / "audits" / key
    with wrap_os_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _open_example_writer(context: AuditContext, data: _AuditData) -> Iterator[ExampleWriter | None]:
    if not context.options.save:
        yield None
        return
    with TemporaryDirectory(prefix="hoplite-") as staging_directory:
        yield ExampleWriter(
            context.model,
            data.images,
            class_names=data.class_names,
            paths=data.paths,
            output_directory=context.options.save,
            staging_directory=Path(staging_directory),
        )
