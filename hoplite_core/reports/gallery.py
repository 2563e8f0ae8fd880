"""The adversarial examples that a report displays."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.evaluation.result import ShardResult
from hoplite_core.reports.render import encode_data_url

MAX_GALLERY_ITEMS = 9
_MAX_SIDE_PIXELS = 256


class GalleryItem(NamedTuple):
    """One adversarial example, with its images as `data:` URLs. gallery.json stores the fields in this order."""

    label: int
    prediction: int  # for the adversarial image
    clean_url: str
    perturbation_url: str
    adversarial_url: str
    magnification: float  # of the displayed perturbation


def build_gallery(
    images: NDArray[np.float32], shard_result: ShardResult, classify: Callable[[NDArray[np.float32]], Any]
) -> list[GalleryItem]:
    """Return up to `MAX_GALLERY_ITEMS` adversarial examples from one shard, covering as many classes as possible.

    Args:
        images: The shard's clean NCHW images in [0, 1].
        shard_result: The evaluation of `images`.
        classify: Returns the logits of a batch.
    """
    result, adv_images = shard_result
    success_indices = np.flatnonzero(result.correct() & ~result.robust())
    indices = success_indices[_select_stratified_indices(result.labels[success_indices].tolist())]
    if not (len(indices) and len(adv_images) and images.shape[1] in (1, 3)):
        return []
    items = []
    for index, prediction in zip(indices, classify(adv_images[indices]).argmax(1).tolist(), strict=True):
        label = int(result.labels[index])
        if prediction == label:  # an attack on a stochastic model may not succeed twice
            continue
        perturbation = adv_images[index] - images[index]
        magnification = 0.5 / max(float(np.abs(perturbation).max()), 1e-6)
        items.append(
            GalleryItem(
                label=label,
                prediction=prediction,
                clean_url=_encode_thumbnail(images[index]),
                perturbation_url=_encode_thumbnail(0.5 + perturbation * magnification),
                adversarial_url=_encode_thumbnail(adv_images[index]),
                magnification=magnification,
            )
        )
    return items


def select_gallery_items(candidates: Iterable[GalleryItem]) -> list[GalleryItem]:
    """Select at most `MAX_GALLERY_ITEMS` items from `candidates`, the gallery items of several shards."""
    items = list(candidates)
    return [items[index] for index in _select_stratified_indices([item.label for item in items])]


def _select_stratified_indices(labels: Sequence[int]) -> list[int]:
    """Return indices into `labels`, round-robin over the classes in a fixed pseudorandom order."""
    class_ranks = np.random.default_rng(0).permutation(max(labels, default=0) + 1)
    counts = Counter[int]()
    sort_keys = []
    for label in labels:
        sort_keys.append((counts[label], class_ranks[label]))
        counts[label] += 1
    return sorted(range(len(labels)), key=sort_keys.__getitem__)[:MAX_GALLERY_ITEMS]


def _encode_thumbnail(image: NDArray[np.float32]) -> str:
    stride = math.ceil(max(image.shape[1:]) / _MAX_SIDE_PIXELS)  # averaging would hide the perturbation
    return encode_data_url((image[:, ::stride, ::stride].clip(0, 1) * 255).round().astype(np.uint8))
