"""The measurements behind `hoplite add --from auto`: image sizes, training throughput and linear probe accuracy."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from hoplite_core.audit import backbones
from hoplite_core.audit.backbones import Backbone, Candidate
from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.audit.loaders.modules import load_timm_model
from hoplite_core.audit.tracing import trace_model
from hoplite_core.audit.warning_collector import logger
from hoplite_core.datasets.dataset import Part
from hoplite_core.datasets.ingest import decode_samples, measure_pixel_ranges
from hoplite_core.datasets.source_files import Sample
from hoplite_core.datasets.sources import open_sources
from hoplite_core.defences.base import DefenceSet
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.decode import read_oriented_size, resize_image
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageDecodeError, ImageShape, ImageSize, try_decode_image
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.fine_tuning import estimate_fine_tuning_image_count

_MAX_SAMPLE_SIZE = 400
_MAX_SAMPLE_CLASSES = 40
_TIMING_SAMPLE_SIZE = 64
_TRAINING_FRACTION = 0.8  # of the budget; the rest is for set-up, validation and detectors
_RIDGE_PENALTY = 1.0  # for features of unit length
_NO_READABLE_IMAGES = "No sampled image of the source can be decoded. `hoplite inspect` lists the reason for each."


def select_backbone(
    sources: Sequence[str], threats: Sequence[Threat], defences: DefenceSet, budget_s: float, side: int | None = None
) -> tuple[Backbone, ResizeAndCrop]:
    """Choose a backbone and its preprocessing for the non-test images of `sources`, and for this machine.

    Args:
        sources: The hoplite's sources.
        threats: The threats that training will attack under.
        defences: The defences that training will apply.
        budget_s: The training budget of each run.
        side: The side of a square input, or None to choose the size too.

    Raises:
        HopliteError: `side` is too small, no image can be decoded, or no backbone is cached or can be downloaded.
    """
    if side is not None and side < backbones.STRIDE:
        raise UsageError(f"--from auto requires a --size of at least {backbones.STRIDE}, got {side}.")
    logger.info("Choosing a backbone...")
    with open_sources(sources, Path.cwd()) as source:
        config = TrainingConfig(len(source.classes), tuple(threats), _TRAINING_FRACTION * budget_s, defences=defences)
        samples = _draw_samples(source.samples)
        source_sizes = _read_source_sizes(samples)
        sizes = [ImageSize(side, side)] if side else backbones.list_input_sizes(source_sizes)
        transforms = {size: backbones.choose_preprocessing(source_sizes, size) for size in sizes}

        timing_samples = samples[:: math.ceil(len(samples) / _TIMING_SAMPLE_SIZE)]
        timing_data = _decode_parts(timing_samples, source.classes, {sizes[0]: transforms[sizes[0]]})[sizes[0]]
        required_count = backbones.compute_required_image_count(
            sum(sample.split != "test" for sample in source.samples)
        )
        image_budgets = _measure_image_budgets(sizes, required_count, config, timing_data)
        candidates = backbones.list_feasible_candidates(image_budgets, required_count)
        selected = candidates[0]
        if len(candidates) > 1:
            parts = _decode_parts(samples, source.classes, {size: transforms[size] for _, size in candidates})
            selected = backbones.choose_candidate(_probe_candidates(candidates, parts))

    image_budget = image_budgets[selected]
    logger.info(f"Selected {selected}, which trains on about {round(image_budget, -2):,.0f} images in each run.")
    if image_budget < required_count:
        required_minutes = math.ceil(budget_s * required_count / image_budget / 60)
        logger.info(f"A budget of {required_minutes}m would reach the recommended {required_count:,}.")
    return selected.backbone, transforms[selected.size]


def _draw_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return a class-balanced random subset of the non-test `samples`, in source order, which suits a tar file."""
    indices_by_class = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(samples)).tolist():
        if samples[index].split != "test":
            indices_by_class[samples[index].label].append(index)
    class_indices = list(indices_by_class.values())[:_MAX_SAMPLE_CLASSES]
    selected = [index for indices in class_indices for index in indices[: _MAX_SAMPLE_SIZE // len(class_indices)]]
    return [samples[index] for index in sorted(selected)]


def _read_source_sizes(samples: Sequence[Sample]) -> list[ImageSize]:
    results = (try_decode_image(lambda sample: read_oriented_size(sample.load()), sample) for sample in samples)
    sizes = [ImageSize(*result) for result in results if not isinstance(result, ImageDecodeError) and min(result)]
    if not sizes:
        raise HopliteError(_NO_READABLE_IMAGES)
    return sizes


def _decode_parts(
    samples: Sequence[Sample], classes: Sequence[str], transforms: Mapping[ImageSize, ResizeAndCrop]
) -> dict[ImageSize, Part]:
    """Decode each readable sample once, and return the same RGB images at each size in `transforms`."""

    def resize_to_all_sizes(image: Image.Image) -> dict[ImageSize, NDArray[np.uint8]]:
        return {size: resize_image(image, ImageShape(3, *size), transform) for size, transform in transforms.items()}

    results = decode_samples(samples, resize_to_all_sizes, max(transforms), measure_pixel_ranges(samples))
    decoded = [(sample, images) for sample, images in results if not isinstance(images, ImageDecodeError)]
    if not decoded:
        raise HopliteError(_NO_READABLE_IMAGES)
    labels = np.array([classes.index(sample.label) for sample, _ in decoded])
    paths = tuple(sample.path for sample, _ in decoded)
    return {
        size: Part(np.stack([images[size] for _, images in decoded]), labels, np.arange(len(labels)), paths, paths)
        for size in transforms
    }


def _load_backbone(backbone: Backbone, class_count: int) -> NormalizedModel:
    """Return `backbone` with an untrained head of `class_count` outputs. With 0, it returns its pooled features."""
    loaded_model = load_timm_model(backbone.name, weights=None)
    network: Any = loaded_model.network
    network.reset_classifier(class_count)
    assert loaded_model.normalization
    return NormalizedModel(network.to(loaded_model.device), loaded_model.normalization, loaded_model.device)


def _measure_image_budgets(
    sizes: Sequence[ImageSize], required_count: int, config: TrainingConfig, data: Part
) -> dict[Candidate, float]:
    """Return `backbones.estimate_image_budgets` for the backbones that are cached or can be downloaded."""
    errors: dict[str, HopliteError] = {}

    def measure_candidate(candidate: Candidate) -> float | None:
        try:
            model = _load_backbone(candidate.backbone, config.class_count)
        except HopliteError as error:
            errors[candidate.backbone.name] = error
            return None
        return _measure_image_budget(model, config, data)

    image_budgets = backbones.estimate_image_budgets(sizes, required_count, measure_candidate)
    if not image_budgets:
        raise HopliteError(f"--from auto has no backbone to choose from. {next(iter(errors.values()))}")
    for name, error in errors.items():
        logger.warning(f"Skipped {name}. {error}")
    return image_budgets


def _measure_image_budget(model: NormalizedModel, config: TrainingConfig, data: Part) -> float:
    """Time the trainer's step on `model`, traced as it would be stored, and return its image budget."""
    classifier = trace_model(model, ImageShape(*data.images.shape[1:]), "the backbone", state_dict={})
    return estimate_fine_tuning_image_count(config, data, classifier, model.device)


def _probe_candidates(
    candidates: Sequence[Candidate], parts: Mapping[ImageSize, Part]
) -> dict[Candidate, NDArray[np.bool_]]:
    """Return, for each candidate, which images of its size's part a cross-validated linear probe gets right."""
    correct_masks = {}
    for backbone, backbone_candidates in groupby(sorted(candidates), key=lambda candidate: candidate.backbone):
        model = _load_backbone(backbone, class_count=0)
        for candidate in backbone_candidates:
            data = parts[candidate.size]
            features = compute_batched_outputs(model.device, model, data.images).cpu()
            correct_mask = predict_leave_one_out(features, torch.from_numpy(data.labels)).numpy() == data.labels
            logger.info(f"{candidate}: linear probe accuracy {correct_mask.mean():.1%} on {len(data)} images")
            correct_masks[candidate] = correct_mask
    return correct_masks


def predict_leave_one_out(features: Tensor, labels: Tensor) -> Tensor:
    """Return the class of each row of `features` under a ridge regression on all the other rows, in closed form."""
    unit_features = functional.normalize(features.double() - features.mean(0))
    # The constant fits an intercept. Without one, centring would leak each row's label to the others.
    gram = unit_features @ unit_features.T + 1
    inverse_gram = torch.linalg.inv(gram + _RIDGE_PENALTY * torch.eye(len(gram)))
    targets = functional.one_hot(labels).double()
    predictions: Tensor = (targets - inverse_gram @ targets / inverse_gram.diagonal()[:, None]).argmax(1)
    return predictions
