"""All of screening on arrays: backdoors, then feature collisions, then label errors among the remaining images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import get_default_device
from hoplite_core.screening.backbone import BackboneFeatures
from hoplite_core.screening.backdoors import Backdoor, find_backdoors
from hoplite_core.screening.collisions import ControlSpace, find_collisions
from hoplite_core.screening.cross_validation import OutOfFoldFeatures, cross_validate, use_single_torch_thread
from hoplite_core.screening.kernel_classifier import KernelClassifier, compute_gradient_histograms
from hoplite_core.screening.label_errors import (
    LabelIssue,
    find_label_issues,
    find_learned_classes,
    is_better_than_chance,
    merge_label_issues,
)
from hoplite_core.screening.neighbours import MAX_REFERENCE_COUNT, EmbeddingIndex, Indices
from hoplite_core.screening.proxy_model import ProxyModel

# Feature collisions.
_MIN_OLD_REFERENCE_COUNT = 100  # with fewer old images, new ones vote too
_MAX_NEW_IMAGE_COUNT = 30_000
_PROXY_CONTROL_RATIO = 0.85
_PIXEL_CONTROL_RATIO = 0.5

# Label errors.
_MIN_LARGE_CLASS_SIZE = 40  # training images. A smaller class is checked with the kernel classifier as well
_PROXY_WEIGHT = 0.5  # of the proxy models' logits, when they are added to the kernel classifier's
_MAX_ACCURACY_SAMPLE_SIZE = 4096
_HISTOGRAM_RIDGE_PENALTY = 0.1
_BACKBONE_RIDGE_PENALTY = 0.5
_BACKBONE_IMAGES_PER_CLASS = 200
# Below this accuracy, half of a backbone's issues are false unless they have this probability.
_MAX_WEAK_BACKBONE_ACCURACY = 0.7
_MIN_WEAK_BACKBONE_PROBABILITY = 0.8


@dataclass(frozen=True)
class ScreeningInput:
    """A dataset, prepared for screening.

    Attributes:
        data: The downsampled images. The training images come first, shuffled.
        training_count: The number of training images.
        class_count: The number of classes.
        is_new: A mask of the images that were added after the champion was trained.
        is_source_held_out: A mask of the source's own validation and test images. They are often labelled more
            carefully, so they get their own noise model.
        extract_initial_features: Returns images' features in the network that training will start from, if any.
        backbone_features: The features of the first images of `data` in the pretrained model, if there is one.
    """

    data: Part
    training_count: int
    class_count: int
    is_new: NDArray[np.bool_]
    is_source_held_out: NDArray[np.bool_]
    extract_initial_features: Callable[[Indices], Tensor] | None = None
    backbone_features: BackboneFeatures | None = None


@dataclass(frozen=True)
class ScreeningFindings:
    """The result of `analyze_dataset`. Image indices refer to `ScreeningInput.data`."""

    backdoors: list[Backdoor]
    collisions: Indices
    label_issues: list[LabelIssue]
    unscreened_labels: Sequence[int] = ()  # class indices
    disputed_label_issues: Sequence[LabelIssue] = ()  # of the proxy models, where the backbone supports the label


def analyze_dataset(
    dataset: ScreeningInput, on_progress: Callable[[float], None] = lambda _: None
) -> ScreeningFindings:
    """Find the backdoors, feature collisions and label errors in `dataset`."""
    data = dataset.data
    with use_single_torch_thread():
        out_of_fold = cross_validate(
            data, dataset.training_count, dataset.class_count, get_default_device(), on_progress
        )
        backdoors = find_backdoors(
            data, dataset.training_count, out_of_fold, dataset.is_new, range(dataset.class_count)
        )
    collisions = _find_feature_collisions(dataset, out_of_fold.models[0])
    is_poison = np.zeros(len(data), bool)
    is_poison[collisions] = True
    for backdoor in backdoors:
        is_poison[backdoor.poisoned_indices] = True
    with use_single_torch_thread():
        label_issues, is_checked = _check_labels(dataset, out_of_fold, is_poison)
        backbone_issues, is_rechecked = _check_labels_with_backbone(dataset, out_of_fold.compute_logits, is_poison)
    label_issues, disputed_issues = merge_label_issues(label_issues, backbone_issues, is_rechecked)
    unscreened_labels = np.unique(data.labels[~is_checked & ~is_rechecked & ~is_poison]).tolist()
    return ScreeningFindings(backdoors, collisions, label_issues, unscreened_labels, disputed_issues)


def _check_labels(
    dataset: ScreeningInput, out_of_fold: OutOfFoldFeatures, is_poison: NDArray[np.bool_]
) -> tuple[list[LabelIssue], NDArray[np.bool_]]:
    """Return the probable label errors, and a mask of the images whose labels could be checked."""
    labels = dataset.data.labels
    is_checked = out_of_fold.is_class_known & ~is_poison
    issues = _find_issues_by_origin(dataset, out_of_fold.compute_logits, is_checked)
    sample = np.flatnonzero(is_checked[: dataset.training_count])[:_MAX_ACCURACY_SAMPLE_SIZE]
    if not issues and not is_better_than_chance(out_of_fold.compute_logits(sample).argmax(1).numpy(), labels[sample]):
        is_checked[:] = False

    small_class_issues, is_rechecked = _check_small_classes(dataset, out_of_fold, is_poison)
    issues = [issue for issue in issues if not is_rechecked[issue.image_index]]
    return issues + small_class_issues, is_checked | is_rechecked


def _check_small_classes(
    dataset: ScreeningInput, out_of_fold: OutOfFoldFeatures, is_poison: NDArray[np.bool_]
) -> tuple[list[LabelIssue], NDArray[np.bool_]]:
    """Check the small classes with the kernel classifier. Return their label errors and a mask of checked images."""
    labels = dataset.data.labels
    is_small = np.bincount(labels[: dataset.training_count], minlength=dataset.class_count) < _MIN_LARGE_CLASS_SIZE
    if not is_small.any():
        return [], np.zeros(len(labels), bool)
    classifier = KernelClassifier.fit(
        dataset.data,
        dataset.training_count,
        dataset.class_count,
        lambda indices: compute_gradient_histograms(dataset.data.images[indices]),
        max_per_class=_MIN_LARGE_CLASS_SIZE,
        ridge_penalty=_HISTOGRAM_RIDGE_PENALTY,
    )

    def compute_logits(indices: Indices) -> Tensor:
        return classifier.compute_logits(indices) + _PROXY_WEIGHT * out_of_fold.compute_logits(indices)

    references = classifier.reference_indices
    is_learned = find_learned_classes(compute_logits(references), labels[references])
    is_checked = (is_small & is_learned)[labels] & ~is_poison
    if not is_checked.any():
        return [], is_checked
    # The reference images of the large classes are included so that the noise rates are fitted to all classes.
    is_fitted = is_checked.copy()
    is_fitted[references] = is_learned[labels[references]] & ~is_poison[references]
    issues = _find_issues_by_origin(dataset, compute_logits, is_fitted)
    return [issue for issue in issues if is_checked[issue.image_index]], is_checked


def _check_labels_with_backbone(
    dataset: ScreeningInput, compute_proxy_logits: Callable[[Indices], Tensor], is_poison: NDArray[np.bool_]
) -> tuple[list[LabelIssue], NDArray[np.bool_]]:
    """Check labels with a kernel classifier on the backbone's features. Return the errors and a mask of checked images.

    No image is checked if there is no backbone, or if it predicts the training labels worse than the proxy models.
    """
    labels = dataset.data.labels
    is_checked = np.zeros(len(labels), bool)
    if dataset.backbone_features is None:
        return [], is_checked
    embeddings = dataset.backbone_features.compute_embeddings(dataset.training_count)
    image_count = len(embeddings)
    classifier = KernelClassifier.fit(
        dataset.data,
        min(dataset.training_count, image_count),
        dataset.class_count,
        lambda indices: embeddings[indices],
        max_per_class=_BACKBONE_IMAGES_PER_CLASS,
        ridge_penalty=_BACKBONE_RIDGE_PENALTY,
    )
    logits = classifier.compute_logits(np.arange(image_count))
    references = classifier.reference_indices
    accuracy = np.mean(logits[references].argmax(1).numpy() == labels[references])
    if accuracy < np.mean(compute_proxy_logits(references).argmax(1).numpy() == labels[references]):
        return [], is_checked
    is_learned = find_learned_classes(logits[references], labels[references])
    is_checked[:image_count] = (is_learned[labels] & ~is_poison)[:image_count]
    issues = _find_issues_by_origin(dataset, lambda indices: logits[indices], is_checked, is_ridge=True)
    if accuracy < _MAX_WEAK_BACKBONE_ACCURACY:
        issues = [issue for issue in issues if issue.probability >= _MIN_WEAK_BACKBONE_PROBABILITY]
    return issues, is_checked


def _find_issues_by_origin(
    dataset: ScreeningInput,
    compute_logits: Callable[[Indices], Tensor],
    mask: NDArray[np.bool_],
    *,
    is_ridge: bool = False,
) -> list[LabelIssue]:
    """Find label issues among the images in `mask`, separately for the source's held-out images and the others."""
    issues: list[LabelIssue] = []
    for subset in (mask & ~dataset.is_source_held_out, mask & dataset.is_source_held_out):
        if subset.any():
            issues += find_label_issues(compute_logits, dataset.data.labels, np.flatnonzero(subset), is_ridge=is_ridge)
    return issues


def _find_feature_collisions(dataset: ScreeningInput, proxy: ProxyModel) -> Indices:
    """Return the indices of the new training images of `dataset` that are feature collisions.

    Older images are not checked, because they cannot have been crafted for the initial network.
    """
    data = dataset.data
    is_new = dataset.is_new[: dataset.training_count]
    new_indices = np.flatnonzero(is_new)[:_MAX_NEW_IMAGE_COUNT]
    old_indices = np.flatnonzero(~is_new)[:MAX_REFERENCE_COUNT]
    if dataset.extract_initial_features is None or not len(new_indices):
        return new_indices[:0]

    indices = np.concatenate([new_indices, old_indices])
    groups = data.groups[indices]
    pixels = torch.from_numpy(data.images[indices]).flatten(1).float()
    pixels -= pixels.mean(1, keepdim=True)
    proxy_features = proxy.extract_features(data.images, indices)
    controls = [
        ControlSpace(EmbeddingIndex.from_features(proxy_features, groups), _PROXY_CONTROL_RATIO),
        ControlSpace(EmbeddingIndex(functional.normalize(pixels, out=pixels), groups), _PIXEL_CONTROL_RATIO),
    ]
    targeted = EmbeddingIndex.from_features(dataset.extract_initial_features(indices), groups)
    positions = np.arange(len(indices))
    reference_count = len(old_indices) if len(old_indices) >= _MIN_OLD_REFERENCE_COUNT else MAX_REFERENCE_COUNT
    collisions = find_collisions(
        targeted, controls, data.labels[indices], positions[: len(new_indices)], positions[-reference_count:]
    )
    return indices[collisions]
