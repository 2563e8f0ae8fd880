"""The transfer test of a suspected trigger: it must flip clean images to its class, and a control must not."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import to_float_images
from hoplite_core.screening.backdoor_candidates import MIN_CANDIDATE_SIZE
from hoplite_core.screening.neighbours import Indices
from hoplite_core.screening.proxy_model import ProxyModel
from hoplite_core.screening.triggers import BlendedTrigger, PatchTrigger, Trigger

_TEST_IMAGE_COUNT = 48
_PRETEST_IMAGE_COUNT = 8
# A synthetic trigger needs less evidence than a natural-looking one, which could be a true feature of the class.
_MIN_SUCCESS_RATE = 0.6
_MIN_NATURAL_SUCCESS_RATE = 0.75
# By how much a trigger's success rate must exceed that of patches from the class's other images.
_MIN_SUCCESS_MARGIN = 0.3
_MIN_NATURAL_SUCCESS_MARGIN = 0.6
# The fraction of its sources that may keep their label when a blended trigger is erased.
_MAX_RETAINED_FRACTION = 0.2
_MAX_CANDIDATE_RETAINED_FRACTION = 0.5  # a candidate cluster may also contain clean images of the class
_MIN_BLENDED_SOURCE_COUNT = 10
_MAX_SOURCE_SIMILARITY = 0.3
_SINGLE_CLASS_FRACTION = 0.8

SourceClasses = Literal["target", "single", "multiple"]
"""What a trigger's sources are classified as once it is erased: the target class, one other class, or several."""


@dataclass(frozen=True)
class VerifiedTrigger:
    """A trigger that passed the transfer test.

    Attributes:
        trigger: The trigger.
        attack_success_rate: The fraction of the test images that it flips to its class.
        is_synthetic: Whether it has identical pixels in each source.
        source_classes: What its sources are classified as once it is erased.
    """

    trigger: Trigger
    attack_success_rate: float
    is_synthetic: bool
    source_classes: SourceClasses

    def is_certain(self, *, covers_class_majority: bool) -> bool:
        """Return whether the trigger is a backdoor, and cannot be a true feature of its class.

        A defect, such as a scratch, moves images out of a single class. A logo may be on most images of a class.
        """
        if self.source_classes == "target":
            return self.is_synthetic and not covers_class_majority
        return self.is_synthetic or self.source_classes == "multiple"


@dataclass(frozen=True)
class TriggerVerifier:
    """Runs the transfer test for one target class and one proxy model.

    Attributes:
        data: All screened images.
        model: The proxy model.
        label: The target class.
        clean_indices: Images of other classes that `model` classifies correctly.
        mean_image: The dataset's mean image.
    """

    data: Part
    model: ProxyModel
    label: int
    clean_indices: Indices
    mean_image: Tensor

    def verify_candidate(self, indices: Indices) -> list[VerifiedTrigger]:
        """Return the triggers of the candidate cluster `indices` that pass the transfer test."""
        sources = self.load_images(indices)
        results = []
        # Most candidates are clean, so a pretest on a few images rejects them cheaply.
        patch = PatchTrigger.extract(sources[:_PRETEST_IMAGE_COUNT], self.model, self.label)
        if self._passes_pretest(patch) or patch.has_identical_pixels(self._test_images):
            results.append(self.verify_patch(sources))
        results.append(self.verify_blended_trigger(sources, _MAX_CANDIDATE_RETAINED_FRACTION))
        return [result for result in results if result]

    def verify_patch(self, sources: Tensor) -> VerifiedTrigger | None:
        """Extract a patch trigger from `sources`, and return the trigger if it passes the transfer test."""
        patch = PatchTrigger.extract(sources, self.model, self.label)
        subsample = PatchTrigger(sources[:_TEST_IMAGE_COUNT], patch.centres[:_TEST_IMAGE_COUNT])
        is_synthetic = subsample.has_identical_pixels(self._test_images)
        erased_predictions = self._predict_labels(patch.erase(self._test_images))
        other_class_counts = np.bincount(erased_predictions[erased_predictions != self.label], minlength=1)
        is_relabelled = other_class_counts.sum() > len(erased_predictions) / 2

        success_rate = self._measure_success_rate(patch, self._test_images)
        if is_synthetic and is_relabelled and success_rate < _MIN_SUCCESS_RATE:
            # A source-specific backdoor works only on images of its source class.
            same_class = self.clean_indices[self.data.labels[self.clean_indices] == other_class_counts.argmax()]
            if len(same_class):
                success_rate = self._measure_success_rate(patch, self._select_high_contrast_images(same_class))
        if success_rate < (_MIN_SUCCESS_RATE if is_synthetic else _MIN_NATURAL_SUCCESS_RATE):
            return None

        source_classes: SourceClasses
        if not is_relabelled:
            source_classes = "target"
        elif other_class_counts.max() < _SINGLE_CLASS_FRACTION * other_class_counts.sum():
            source_classes = "multiple"
        else:
            source_classes = "single"
        return VerifiedTrigger(patch, success_rate, is_synthetic, source_classes)

    def verify_blended_trigger(
        self, sources: Tensor, max_retained_fraction: float = _MAX_RETAINED_FRACTION
    ) -> VerifiedTrigger | None:
        """Extract a blended trigger from `sources`, and return the trigger if it passes the transfer test.

        The mean of a clean class also flips images, so the sources must be unrelated apart from the trigger.
        """
        trigger = BlendedTrigger(sources, self.mean_image)
        if (
            len(sources) >= _MIN_BLENDED_SOURCE_COUNT
            and trigger.compute_source_similarity() <= _MAX_SOURCE_SIMILARITY
            and self._passes_pretest(trigger)
            and self._is_predicted_as_target(trigger.erase(self._test_images)).mean() <= max_retained_fraction
        ):
            success_rate = self._measure_success_rate(trigger, self._test_images)
            if success_rate >= _MIN_SUCCESS_RATE:
                return VerifiedTrigger(trigger, success_rate, is_synthetic=True, source_classes="multiple")
        return None

    def exceeds_class_baseline(self, verified: VerifiedTrigger, other_indices: Indices) -> bool:
        """Return whether `verified` transfers clearly better than patches from the class's images at `other_indices`.

        If it does not, or there are too few such images, the class itself is defined by small patches.
        """
        if len(other_indices) < MIN_CANDIDATE_SIZE:
            return False
        recognized = self.load_images(other_indices[self._is_predicted_as_target(self.load_images(other_indices))])
        if len(recognized) < MIN_CANDIDATE_SIZE:
            return False
        baseline_patch = PatchTrigger.extract(recognized, self.model, self.label)
        margin = verified.attack_success_rate - self._measure_success_rate(baseline_patch, self._test_images)
        return margin >= (_MIN_SUCCESS_MARGIN if verified.is_synthetic else _MIN_NATURAL_SUCCESS_MARGIN)

    def load_images(self, indices: Indices) -> Tensor:
        """Return the images at `indices` as floats on the model's device."""
        return to_float_images(self.data.images[indices], self.model.device)

    @cached_property
    def _test_images(self) -> Tensor:
        return self._select_high_contrast_images(self.clean_indices)

    def _select_high_contrast_images(self, indices: Indices) -> Tensor:
        """Select high-contrast test images from `indices`, because almost any change flips a low-contrast image."""
        images = self.load_images(indices[: 2 * _TEST_IMAGE_COUNT])
        contrast = images.mean(1).std((1, 2))
        return images[contrast >= torch.median(contrast)]

    def _predict_labels(self, images: Tensor) -> Indices:
        predictions: Indices = self.model(images).argmax(1).cpu().numpy()
        return predictions

    def _is_predicted_as_target(self, images: Tensor) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = self._predict_labels(images) == self.label
        return mask

    def _passes_pretest(self, trigger: Trigger) -> bool:
        triggered_images = trigger.apply(self._test_images[:_PRETEST_IMAGE_COUNT], trigger.sources)
        return bool(self._is_predicted_as_target(triggered_images).mean() >= _MIN_SUCCESS_RATE / 2)

    def _measure_success_rate(self, trigger: Trigger, images: Tensor) -> float:
        """Return the fraction that `trigger` flips, among the `images` that the control does not flip."""
        is_eligible = ~self._is_predicted_as_target(trigger.apply(images, self._test_images.flip(0)))
        is_flipped = self._is_predicted_as_target(trigger.apply(images, trigger.sources))
        return int(np.sum(is_flipped & is_eligible)) / max(_PRETEST_IMAGE_COUNT, int(is_eligible.sum()))
