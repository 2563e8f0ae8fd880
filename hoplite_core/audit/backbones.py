"""The backbones of `hoplite add --from auto`, and the rules that choose one and its input size.

The rules are pure functions of measurements, which `backbone_selection` takes. docs/photographs.md describes them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.audit.preprocessing import format_size
from hoplite_core.evaluation.paired_test import compute_paired_p_value
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageSize


class Backbone(NamedTuple):
    """A timm model, a commit of its hub repository, and its training time per pixel relative to the other backbones."""

    name: str
    revision: str
    relative_cost: float


BACKBONES = (  # cheapest first
    Backbone("convnext_atto.d2_in1k", "435c0a8d02d5b872e90c8cde36887465982cb399", 1.0),
    Backbone("convnext_femto.d1_in1k", "1e0c02df687c47abf0819e1a4f858293e17e0c50", 1.2),
    Backbone("convnext_tiny.fb_in22k_ft_in1k", "bc48a87f119bae1b06418f5340bfa97ef75d4609", 4.8),
)
STRIDE = 32  # of every backbone

_MIN_REQUIRED_IMAGE_COUNT = 5000
_MAX_REQUIRED_IMAGE_COUNT = 30_000
_REQUIRED_EPOCHS = 12
_INPUT_SIDES = (96, 128, 160, 224)
_SIGNIFICANCE_LEVEL = 0.05
_MIN_OBLONG_RATIO = 1.25  # of the longer side to the shorter
_MIN_OBLONG_FRACTION = 0.9  # of the images, in one orientation
_MAX_CROPPED_RATIO = 1.55  # a square crop of a 3:2 photograph keeps two thirds of it


class Candidate(NamedTuple):
    """A backbone at one input size."""

    backbone: Backbone
    size: ImageSize

    @property
    def relative_cost(self) -> float:
        return self.backbone.relative_cost * math.prod(self.size)

    def __str__(self) -> str:
        return f"{self.backbone.name} at {format_size(self.size)}"


def list_input_sizes(source_sizes: Sequence[ImageSize]) -> list[ImageSize]:
    """Return the input sizes to consider for images of `source_sizes`, smallest first.

    Each has about the pixel count of a square of one of `_INPUT_SIDES`. Its sides are multiples of `STRIDE`, and at
    most the source's median unless that is below `STRIDE`. It is square unless the images are consistently oblong.
    """
    heights, widths = np.transpose(source_sizes)
    is_landscape = widths >= _MIN_OBLONG_RATIO * heights
    is_portrait = heights >= _MIN_OBLONG_RATIO * widths
    if max(is_landscape.mean(), is_portrait.mean()) >= _MIN_OBLONG_FRACTION:
        aspect_ratio = float(np.median(widths / heights))
        allowed_sizes = [ImageSize(*sides) for sides in product(_list_sides(heights), _list_sides(widths))]
    else:
        aspect_ratio = 1.0
        allowed_sizes = [ImageSize(side, side) for side in _list_sides(np.minimum(heights, widths))]
    sizes = {_find_closest_size(allowed_sizes, side**2, aspect_ratio) for side in _INPUT_SIDES}
    return sorted(sizes, key=math.prod)


def _list_sides(source_sides: NDArray[np.int64]) -> range:
    return range(STRIDE, max(STRIDE, int(np.median(source_sides))) + 1, STRIDE)


def _find_closest_size(sizes: Sequence[ImageSize], pixel_count: int, aspect_ratio: float) -> ImageSize:
    def compute_error(size: ImageSize) -> float:
        aspect_error = abs(math.log(size.width / size.height / aspect_ratio))
        excess = math.log(math.prod(size) / pixel_count)
        # Distortion and missing pixels cost accuracy. Extra pixels cost only time, so they count half.
        return aspect_error + max(-excess, excess / 2)

    return min(sizes, key=compute_error)


def choose_preprocessing(source_sizes: Sequence[ImageSize], size: ImageSize) -> ResizeAndCrop:
    """Return the bilinear resize from images of `source_sizes` to `size`.

    A square `size` gets each image's largest central square, which is more accurate than a distorted image, unless
    that would discard too much of a typical image. Otherwise the whole image is resized.
    """
    median_ratio = np.median([max(source_size) / min(source_size) for source_size in source_sizes])
    if size.height == size.width and median_ratio <= _MAX_CROPPED_RATIO:
        return ResizeAndCrop(size.height, size, "bilinear")
    return ResizeAndCrop(size, None, "bilinear")


def compute_required_image_count(dataset_size: int) -> int:
    """Return the number of images, with repetitions, that fine-tuning on `dataset_size` images should train on.

    A small dataset is learned in a few epochs, so its budget is better spent on a larger backbone.
    """
    return min(_MAX_REQUIRED_IMAGE_COUNT, max(_MIN_REQUIRED_IMAGE_COUNT, _REQUIRED_EPOCHS * dataset_size))


def estimate_image_budgets(
    sizes: Sequence[ImageSize], required_count: int, measure_image_budget: Callable[[Candidate], float | None]
) -> dict[Candidate, float]:
    """Return the number of images that each candidate can train on, extrapolated by pixel count from `sizes[0]`.

    Args:
        sizes: The input sizes, smallest first.
        required_count: The image budget that makes a candidate feasible.
        measure_image_budget: Downloads and times a candidate, or returns None if its weights are unavailable. It is
            called at most once per backbone, and not for one that the previous measurement already rules out.
    """
    image_budgets: dict[Candidate, float] = {}
    cost_budget = math.inf  # an image budget times its candidate's relative cost
    for backbone in BACKBONES:
        candidates = [Candidate(backbone, size) for size in sizes]
        smallest = candidates[0]
        if cost_budget / smallest.relative_cost < required_count:
            break
        if (image_budget := measure_image_budget(smallest)) is not None:
            cost_budget = image_budget * smallest.relative_cost
            image_budgets |= {candidate: cost_budget / candidate.relative_cost for candidate in candidates}
    return image_budgets


def list_feasible_candidates(image_budgets: Mapping[Candidate, float], required_count: int) -> list[Candidate]:
    """Return the candidates to probe, cheapest first, or the cheapest if no image budget reaches `required_count`.

    They are each backbone's smallest and largest feasible size, because every probe makes `add` slower.
    """
    candidates = sorted(image_budgets, key=lambda candidate: candidate.relative_cost)
    feasible = [candidate for candidate in candidates if image_budgets[candidate] >= required_count]
    largest = {candidate.backbone: candidate for candidate in feasible}
    smallest = {candidate.backbone: candidate for candidate in reversed(feasible)}
    extremes = {*smallest.values(), *largest.values()}
    return [candidate for candidate in feasible if candidate in extremes] or candidates[:1]


def choose_candidate(correct_masks: Mapping[Candidate, NDArray[np.bool_]]) -> Candidate:
    """Return the cheapest candidate whose linear probe is not significantly less accurate than the best.

    Args:
        correct_masks: For each candidate, whether its probe classified each of the same held-out images correctly.
    """
    best_mask = max(correct_masks.values(), key=np.count_nonzero)
    # Bonferroni correction: the best of many equally good candidates would otherwise often win by chance.
    significance_level = _SIGNIFICANCE_LEVEL / max(1, len(correct_masks) - 1)
    tied_candidates = [
        candidate
        for candidate, mask in correct_masks.items()
        if compute_paired_p_value(best_mask.astype(np.int64) - mask) > significance_level
    ]
    return min(tied_candidates, key=lambda candidate: candidate.relative_cost)
