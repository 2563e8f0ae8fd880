"""Search of the common normalizations for one under which the model is more accurate."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.audit.preprocessing import COMMON_NORMALIZATIONS, Normalization

_CHUNK_SIZE = 32


class NormalizationCandidate(NamedTuple):
    """An alternative normalization, with its description for messages."""

    normalization: Normalization
    description: str
    is_fitted: bool = False  # to the audited images, so it can also help a correct model under distribution shift


def list_candidates(
    current: Normalization, specified_fields: Collection[str], images: Tensor
) -> list[NormalizationCandidate]:
    """Return the alternatives to `current`, each also with `specified_fields` unchanged. The simplest come first."""
    specified = {name: getattr(current, name) for name in specified_fields}
    candidates: dict[Normalization, NormalizationCandidate] = {}
    for candidate in _generate_candidates(current, images):
        candidates.setdefault(candidate.normalization, candidate)
    for candidate in list(candidates.values()):
        constrained = replace(candidate.normalization, **specified)
        candidates.setdefault(constrained, NormalizationCandidate(constrained, str(constrained), candidate.is_fitted))
    channel_count = images.shape[1]
    return [
        candidate
        for normalization, candidate in candidates.items()
        if normalization != current and normalization.supports_channels(channel_count)
    ]


def _generate_candidates(current: Normalization, images: Tensor) -> Iterator[NormalizationCandidate]:
    if images.shape[1] == 3:
        swapped = replace(current, channel_order="rgb" if current.channel_order == "bgr" else "bgr")
        yield NormalizationCandidate(swapped, f"{swapped.channel_order.upper()} channel order")
    mean = tuple(round(value, 3) for value in images.mean((0, 2, 3)).tolist())
    std = tuple(max(round(value, 3), 0.001) for value in images.std((0, 2, 3), correction=0).tolist())
    fitted = {
        "the images' own mean and std": Normalization(mean, std),
        "the images' own mean subtracted": Normalization(mean),
        "pixels from 0 to 255 minus the images' own mean": Normalization(mean, (1 / 255,)),
    }
    for description, normalization in (COMMON_NORMALIZATIONS | fitted).items():
        yield NormalizationCandidate(normalization, description, description in fitted)
        if images.shape[1] == 3:
            bgr = Normalization(normalization.mean[::-1], normalization.std[::-1], "bgr")
            yield NormalizationCandidate(bgr, f"{description}, in BGR channel order", description in fitted)


def find_improvements(
    model: NormalizedModel,
    candidates: list[NormalizationCandidate],
    images: Tensor,
    labels: NDArray[np.int64],
    correct: NDArray[np.bool_],
) -> dict[NormalizationCandidate, NDArray[np.bool_]]:
    """Return the per-image correctness of each candidate that classifies more images correctly than `correct`."""
    # With misclassified images first, most candidates are ruled out after a fraction of the images.
    chunks = np.array_split(np.argsort(correct, kind="stable"), math.ceil(len(labels) / _CHUNK_SIZE))
    improvements = {}
    for candidate in candidates:
        upper_bound = np.ones_like(correct)
        for indices in chunks:
            upper_bound[indices] = predict_labels(model, images[indices], candidate.normalization) == labels[indices]
            if upper_bound.sum() <= correct.sum():
                break
        else:
            improvements[candidate] = upper_bound
    return improvements


def predict_labels(model: NormalizedModel, images: Tensor, normalization: Normalization) -> NDArray[np.int64]:
    """Return the labels that `model` predicts for `images` when it uses `normalization`."""
    logits = NormalizedModel(model.network, normalization, model.device).compute_logits(images)
    return logits.argmax(1).cpu().numpy()
