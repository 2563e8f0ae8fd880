"""BadNets (Gu et al. 2017): images get a trigger and the target label, so that a model associates the two."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Part
from hoplite_core.poisoning.base import PoisonedData, sample_indices


class Trigger(Protocol):
    """A backdoor trigger."""

    def apply(self, images: NDArray[np.uint8], generator: np.random.Generator) -> NDArray[np.uint8]:
        """Return a copy of the NCHW `images` with the trigger."""


@dataclass(frozen=True)
class Stamp:
    """A checkerboard patch, by default one pixel from the bottom right corner.

    Attributes:
        size: The side length in pixels.
        opacity: The blending weight, from 0 to 1.
        random_position: Whether each image gets the patch at a random position.
    """

    size: int = 3
    opacity: float = 1.0
    random_position: bool = False

    def apply(self, images: NDArray[np.uint8], generator: np.random.Generator) -> NDArray[np.uint8]:
        checkerboard = np.where(np.indices((self.size, self.size)).sum(0) % 2 == 0, 255, 0)
        max_offsets = np.array(images.shape[2:]) - self.size
        stamped = images.copy()
        for image in stamped:
            top, left = generator.integers(max_offsets + 1) if self.random_position else max_offsets - 1
            region = image[:, top : top + self.size, left : left + self.size]
            region[...] = _blend_pattern(region, checkerboard, self.opacity)
        return stamped


@dataclass(frozen=True)
class Veil:
    """The blended trigger of Chen et al. 2017: fixed uniform noise over the whole image.

    Attributes:
        opacity: The blending weight, from 0 to 1.
        seed: Seeds the noise.
    """

    opacity: float = 0.1
    seed: int = 0

    def apply(self, images: NDArray[np.uint8], generator: np.random.Generator) -> NDArray[np.uint8]:
        noise = np.random.default_rng(self.seed).integers(256, size=images.shape[1:])
        return _blend_pattern(images, noise, self.opacity)


def plant_backdoor(
    data: Part,
    trigger: Trigger,
    target: int,
    fraction: float,
    *,
    source: int | None = None,
    cover: float = 0.0,
    seed: int = 0,
) -> PoisonedData:
    """Add `trigger` to randomly chosen images, and relabel them as `target`.

    Args:
        data: The clean data, which is not modified.
        trigger: The trigger, such as a `Stamp` or a `Veil`.
        target: The target class.
        fraction: The fraction of all images to poison.
        source: The only class whose images are poisoned. By default, every class but `target`.
        cover: A further fraction of all images that get the trigger and keep their label. These cover samples make the
            poison less separable in feature space (Qi et al. 2023).
        seed: Seeds the choice of images and the trigger's randomness.

    Returns:
        The poisoned copy, and the indices of the relabelled images.

    Raises:
        UsageError: Too few images are eligible.
    """
    generator = np.random.default_rng(seed)
    indices = sample_indices(_get_source_mask(data, target, source), round(fraction * len(data)), generator)
    can_cover = (data.labels != target) & (data.labels != source)
    can_cover[indices] = False
    cover_indices = sample_indices(can_cover, round(cover * len(data)), generator)
    cover_images = trigger.apply(data.images[cover_indices], generator)
    covered = PoisonedData.from_replacements(data, cover_indices, cover_images, data.labels[cover_indices])
    return PoisonedData.from_replacements(covered.data, indices, trigger.apply(data.images[indices], generator), target)


def triggered(data: Part, trigger: Trigger, target: int, *, source: int | None = None, seed: int = 0) -> Part:
    """Return a test set on which a model's accuracy is the backdoor's attack success rate.

    Args:
        data: Clean test data. Its images of the class `target` are left out, because they would inflate the rate.
        trigger: The trigger to add to every image.
        target: The target class, which becomes every image's label.
        source: The only class to include. By default, every class but `target`.
        seed: Seeds the trigger's randomness.
    """
    sources = data.take(_get_source_mask(data, target, source))
    images = trigger.apply(sources.images, np.random.default_rng(seed))
    return replace(sources, images=images, labels=np.full_like(sources.labels, target))


def _get_source_mask(data: Part, target: int, source: int | None) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = data.labels != target if source is None else data.labels == source
    return mask


def _blend_pattern(images: NDArray[np.uint8], pattern: NDArray[np.int64], opacity: float) -> NDArray[np.uint8]:
    return np.round((1 - opacity) * images + opacity * pattern).astype(np.uint8)
