"""Backdoor detection: verify candidate clusters, and then find every image that has a verified trigger."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import compute_batched_outputs, to_float_images
from hoplite_core.screening.backdoor_candidates import MIN_CANDIDATE_SIZE, find_candidate_clusters, whiten_pixels
from hoplite_core.screening.cross_validation import OutOfFoldFeatures, map_folds
from hoplite_core.screening.neighbours import MAX_REFERENCE_COUNT, EmbeddingIndex, Indices, select_first_index_per_group
from hoplite_core.screening.proxy_model import train_proxy_model
from hoplite_core.screening.trigger_verification import TriggerVerifier, VerifiedTrigger
from hoplite_core.screening.triggers import PatchTrigger

_NEIGHBOUR_COUNT = 20
_MIN_IMAGES_PER_FOLD = 6_000
_MAX_IMAGES_PER_FOLD = 20_000
_MEAN_IMAGE_SAMPLE_SIZE = 2000
_MAX_SOURCE_COUNT = 96
_DETECTOR_IMAGES_PER_CLASS = 1024
_DETECTOR_SAMPLE_COUNT = 3072
# Thresholds on the trigger detector's log odds. A few missed images keep a backdoor working, whereas a few false
# positives cost little, unless the champion was trained on them: it is then discarded.
_NEW_IMAGE_THRESHOLD = -1.0
_CHAMPION_IMAGE_THRESHOLD = 1.5


@dataclass(frozen=True)
class Backdoor:
    """A verified trigger and the images that have it.

    Attributes:
        label: The target class.
        description: The kind of trigger, for messages.
        attack_success_rate: The fraction of other classes' images that the trigger flips to the target class.
        poisoned_indices: The images that have the trigger.
        is_certain: False if the trigger may be a true feature of the class.
    """

    label: int
    description: str
    attack_success_rate: float
    poisoned_indices: Indices
    is_certain: bool


class _BackdoorCandidate(NamedTuple):
    verifier: TriggerVerifier
    verified: VerifiedTrigger
    indices: Indices

    @property
    def priority(self) -> tuple[bool, bool, float]:
        """The sort key. Patches come first, because a patch also passes as a blended trigger, but less precisely."""
        is_patch = isinstance(self.verified.trigger, PatchTrigger)
        return is_patch, self.verified.is_synthetic, self.verified.attack_success_rate


def find_backdoors(
    data: Part,
    training_count: int,
    out_of_fold: OutOfFoldFeatures,
    is_new: NDArray[np.bool_],
    target_labels: Sequence[int],
) -> list[Backdoor]:
    """Find the backdoors that flip images to one of `target_labels`.

    Args:
        data: The images, with the training images first. Only those are evidence of a backdoor, but all are searched.
        training_count: The number of training images.
        out_of_fold: The result of `cross_validate` on `data`.
        is_new: A mask of the images that the champion was not trained on.
        target_labels: The classes to examine.
    """

    def search_fold(fold: int) -> list[_BackdoorCandidate]:
        return list(_find_fold_candidates(data, training_count, out_of_fold, fold, target_labels))

    candidates = chain.from_iterable(map_folds(search_fold, len(out_of_fold.models)))
    confirmed, has_trigger = _confirm_candidates(candidates, data.labels, training_count, is_new)
    backdoors = []
    for verifier, verified, poisoned_indices in confirmed:
        other_indices = np.flatnonzero(((data.labels == verifier.label) & ~has_trigger)[:training_count])
        if len(poisoned_indices) and verifier.exceeds_class_baseline(verified, other_indices[:_MAX_SOURCE_COUNT]):
            covers_class_majority = int(np.sum(poisoned_indices < training_count)) > len(other_indices)
            backdoor = Backdoor(
                label=verifier.label,
                description=verified.trigger.description,
                attack_success_rate=verified.attack_success_rate,
                poisoned_indices=poisoned_indices,
                is_certain=verified.is_certain(covers_class_majority=covers_class_majority),
            )
            backdoors.append(backdoor)
    return backdoors


def _confirm_candidates(
    candidates: Iterable[_BackdoorCandidate], labels: NDArray[np.int64], training_count: int, is_new: NDArray[np.bool_]
) -> tuple[list[_BackdoorCandidate], NDArray[np.bool_]]:
    """Refine each distinct trigger in `candidates`, and find the images of its target class that contain the trigger.

    Returns:
        The candidates that pass the test again, each with the images to reject as its `indices`, and a mask of all
        images that may have one of their triggers.
    """
    has_trigger = np.zeros(len(labels), bool)
    confirmed = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.priority, reverse=True):
        if has_trigger[candidate.indices].mean() > 0.5:  # a duplicate of an earlier candidate
            continue
        class_indices = np.flatnonzero(labels == candidate.verifier.label)
        refined = _refine_trigger(candidate, class_indices, training_count)
        if refined is None:
            continue
        log_odds = _compute_trigger_log_odds(candidate.verifier, refined, class_indices)
        is_poisoned = log_odds > np.where(is_new[class_indices], _NEW_IMAGE_THRESHOLD, _CHAMPION_IMAGE_THRESHOLD)
        poisoned_indices = class_indices[is_poisoned & ~has_trigger[class_indices]]
        confirmed.append(_BackdoorCandidate(candidate.verifier, refined, poisoned_indices))
        has_trigger[class_indices[log_odds > _NEW_IMAGE_THRESHOLD]] = True
    return confirmed, has_trigger


def _find_fold_candidates(
    data: Part, training_count: int, out_of_fold: OutOfFoldFeatures, fold: int, target_labels: Sequence[int]
) -> Iterator[_BackdoorCandidate]:
    """Yield the candidate clusters in the features of the proxy model of `fold` that pass the transfer test.

    A small fold is extended with the model's own training images, so that a rare trigger occurs often enough.
    """
    model = out_of_fold.models[fold]
    in_fold = out_of_fold.folds[:training_count] == fold
    fold_indices = np.flatnonzero(in_fold)[:_MAX_IMAGES_PER_FOLD]
    extra_indices = np.flatnonzero(~in_fold)[: max(0, _MIN_IMAGES_PER_FOLD - len(fold_indices))]
    indices = np.concatenate([fold_indices, extra_indices])
    fold_features = out_of_fold.features[torch.tensor(fold_indices)].float()
    features = torch.cat([fold_features, model.extract_features(data.images, extra_indices)])
    images = torch.from_numpy(data.images[indices])
    labels = data.labels[indices]
    groups = data.groups[indices]

    whitened_pixels = whiten_pixels(images)
    positions = np.arange(len(indices))
    label_agreement = EmbeddingIndex.from_features(features, groups).compute_label_agreement(
        labels, queries=positions, references=positions[:MAX_REFERENCE_COUNT], count=_NEIGHBOUR_COUNT
    )
    mean_image = to_float_images(images[:_MEAN_IMAGE_SAMPLE_SIZE], model.device).mean(0)
    is_correct = model.head(features.to(model.device)).argmax(1).cpu().numpy() == labels
    for label in target_labels:
        members = np.flatnonzero(labels == label)
        clean_indices = indices[is_correct & (labels != label)]
        if len(members) <= MIN_CANDIDATE_SIZE or len(clean_indices) <= MIN_CANDIDATE_SIZE:
            continue
        verifier = TriggerVerifier(data, model, label, clean_indices, mean_image)
        is_member = torch.from_numpy(labels == label)
        clusters = find_candidate_clusters(
            features[is_member], whitened_pixels[is_member], label_agreement[members], groups[members]
        )
        for cluster in clusters:
            cluster_indices = indices[members[cluster]]
            for verified in verifier.verify_candidate(cluster_indices):
                yield _BackdoorCandidate(verifier, verified, cluster_indices)


def _refine_trigger(
    candidate: _BackdoorCandidate, class_indices: Indices, training_count: int
) -> VerifiedTrigger | None:
    """Extract and verify the trigger of `candidate` again, from all training images that a trigger detector flags.

    Those give a cleaner trigger and more evidence than the candidate cluster does.
    """
    verifier = candidate.verifier
    is_detected = _compute_trigger_log_odds(verifier, candidate.verified, class_indices) > 0
    detected = class_indices[is_detected & (class_indices < training_count)]
    sources = verifier.load_images(select_first_index_per_group(detected, verifier.data.groups)[:_MAX_SOURCE_COUNT])
    if len(sources) < MIN_CANDIDATE_SIZE:
        return None
    if isinstance(candidate.verified.trigger, PatchTrigger):
        return verifier.verify_patch(sources)
    return verifier.verify_blended_trigger(sources)


def _compute_trigger_log_odds(
    verifier: TriggerVerifier, verified: VerifiedTrigger, indices: Indices
) -> NDArray[np.float32]:
    """Train a new network to detect only the trigger, and return its log odds for the images at `indices`."""
    trigger = verified.trigger.add_size_variants()
    rng = np.random.default_rng(0)
    backgrounds = verifier.load_images(rng.choice(verifier.clean_indices, _DETECTOR_IMAGES_PER_CLASS))
    control_sources = verifier.load_images(rng.choice(verifier.clean_indices, _MAX_SOURCE_COUNT))
    # Half of the negatives are controls, so that the detector does not learn the seam of a pasted region.
    control_count = _DETECTOR_IMAGES_PER_CLASS // 2
    positives = trigger.apply(backgrounds, trigger.sources)
    controls = trigger.apply(backgrounds[:control_count], control_sources)
    images = (torch.cat([positives, controls, backgrounds[control_count:]]) * 255).round().byte().cpu().numpy()
    labels = np.repeat([1, 0], _DETECTOR_IMAGES_PER_CLASS)
    training_data = Part(images, labels, groups=np.arange(len(labels)), paths=(), hashes=())
    detector = train_proxy_model(
        training_data, class_count=2, sample_count=_DETECTOR_SAMPLE_COUNT, seed=0, device=verifier.model.device
    )
    return compute_batched_outputs(detector.device, detector, verifier.data.images, indices).diff()[:, 0].cpu().numpy()
