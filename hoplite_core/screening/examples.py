"""Screening user-submitted adversarial examples, together with the training images, before they are stored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.datasets.issues import POISON_KIND
from hoplite_core.models.execution import get_default_device
from hoplite_core.screening.backdoors import Backdoor, find_backdoors
from hoplite_core.screening.cross_validation import cross_validate, use_single_torch_thread
from hoplite_core.screening.downsampling import downsample_to_memmap
from hoplite_core.screening.example_labels import find_mislabelled_examples, train_corruption_proxy
from hoplite_core.screening.kernel_classifier import select_indices_per_class
from hoplite_core.screening.label_errors import find_learned_classes
from hoplite_core.screening.neighbours import Indices
from hoplite_core.screening.screen import can_screen, describe_trigger

# A sample of the training split is used: it is faster, and a small batch is a larger fraction of it.
_MIN_SAMPLE_SIZE = 3000
_SAMPLE_SIZE_PER_CLASS = 40
_CROSS_VALIDATION_PROGRESS = 0.7  # the fraction of the total work


class ScreeningResult(NamedTuple):
    """The result of `screen_examples`."""

    rejections: dict[int, str]  # the reason, by index in the examples
    unscreened_classes: list[str]  # among the examples' labels
    poisoned_batches: dict[str, list[int]]  # by the ID of a stored batch, the indices of its examples with a trigger


def screen_examples(
    dataset: Dataset,
    examples: LabelledExamples,
    stored_batches: Mapping[str, LabelledExamples],
    on_progress: Callable[[float], None] = lambda _: None,
) -> ScreeningResult:
    """Find the `examples` that have a backdoor trigger or a clearly wrong label.

    `stored_batches`, by ID, are evidence too, so that a trigger cannot be submitted a few images at a time. All images
    must have the shape of `dataset`, and `examples` labels among its classes. Only its training split is read.
    """
    classes = dataset.classes
    class_indices = {name: index for index, name in enumerate(classes)}
    is_usable = {batch_id: np.isin(batch.labels, classes) for batch_id, batch in stored_batches.items()}
    batches = [examples, *(batch.take(is_usable[batch_id]) for batch_id, batch in stored_batches.items())]
    all_labels = np.array([class_indices[name] for batch in batches for name in batch.labels.tolist()], np.int64)
    labels = all_labels[: len(examples.labels)]
    if not can_screen(dataset.train.labels.tolist(), dataset.train.groups.tolist()):
        return ScreeningResult({}, [classes[label] for label in np.unique(labels)], {})

    images = chain.from_iterable(batch.images for batch in batches)
    data, submitted_indices, training_indices = _merge_with_training_sample(dataset, images, all_labels)
    device = get_default_device()
    with use_single_torch_thread():
        out_of_fold = cross_validate(
            data, len(data), len(classes), device, lambda fraction: on_progress(fraction * _CROSS_VALIDATION_PROGRESS)
        )
        backdoors = find_backdoors(data, len(data), out_of_fold, np.ones(len(data), bool), np.unique(labels).tolist())
        is_learned = find_learned_classes(out_of_fold.compute_logits(training_indices), data.labels[training_indices])
        # Without the extra channel of a downsampled image, which marks the noise that this model must ignore.
        color_only = replace(data, images=data.images[:, : dataset.shape.channels])
        proxy = train_corruption_proxy(
            color_only.take(training_indices),
            len(classes),
            device,
            lambda fraction: on_progress(_CROSS_VALIDATION_PROGRESS + fraction * (1 - _CROSS_VALIDATION_PROGRESS)),
        )
        predictions = find_mislabelled_examples(proxy, color_only.take(submitted_indices[: len(labels)]))

    rejections = {
        index: f"wrong label: predicted as {classes[predicted]!r}, not {classes[labels[index]]!r}"
        for index, predicted in predictions.items()
        if is_learned[labels[index]]
    }
    stored_indices = []
    for backdoor in backdoors:
        for index in _select_poisoned_examples(backdoor, submitted_indices):
            if index < len(labels):
                rejections[index] = f"{POISON_KIND}: it has {describe_trigger(backdoor, classes)}"
            else:
                stored_indices.append(index - len(labels))
    unscreened_classes = [classes[label] for label in np.unique(labels) if not is_learned[label]]
    return ScreeningResult(rejections, unscreened_classes, _group_by_batch(stored_indices, is_usable))


def _merge_with_training_sample(
    dataset: Dataset, images: Iterable[NDArray[np.uint8]], labels: NDArray[np.int64]
) -> tuple[Part, Indices, Indices]:
    """Return all images, downsampled and shuffled, and the indices of the examples and of the training images."""
    train = dataset.train
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_CLASS * len(dataset.classes), len(labels))
    sample = select_indices_per_class(train.labels, len(train), sample_size)
    downsampled = downsample_to_memmap(
        chain(images, (train.images[index] for index in sample)), len(labels) + len(sample), dataset.shape
    )
    groups = np.concatenate([train.groups.max() + 1 + np.arange(len(labels)), train.groups[sample]])
    names = ("",) * len(downsampled)
    merged = Part(downsampled, np.concatenate([labels, train.labels[sample]]), groups, paths=names, hashes=names)
    order = np.random.default_rng(0).permutation(len(merged))
    example_indices, training_indices = np.split(order.argsort(), [len(labels)])
    return merged.take(order), example_indices, training_indices


def _group_by_batch(indices: Iterable[int], is_usable: Mapping[str, NDArray[np.bool_]]) -> dict[str, list[int]]:
    """Convert indices into the concatenated usable examples of all stored batches to indices into each batch."""
    locations = [(batch_id, int(index)) for batch_id, mask in is_usable.items() for index in np.flatnonzero(mask)]
    indices_by_batch: dict[str, list[int]] = {}
    for index in indices:
        batch_id, index_in_batch = locations[index]
        indices_by_batch.setdefault(batch_id, []).append(index_in_batch)
    return indices_by_batch


def _select_poisoned_examples(backdoor: Backdoor, example_indices: Indices) -> list[int]:
    """Return the indices into `example_indices` of the examples that have the trigger of `backdoor`.

    Unless `backdoor.is_certain`, the list is empty if at most half of the poisoned images are examples.
    """
    indices: list[int] = np.flatnonzero(np.isin(example_indices, backdoor.poisoned_indices)).tolist()
    return indices if backdoor.is_certain or 2 * len(indices) > len(backdoor.poisoned_indices) else []
