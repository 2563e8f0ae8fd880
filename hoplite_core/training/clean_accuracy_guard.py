"""Keeping a fine-tuned model's clean accuracy within `max_clean_drop` of the pretrained model's."""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.optimizer import EmaOptimizer
from hoplite_core.training.validation import measure_clean_accuracy

CHECK_PROGRESS = (0.04, 0.12, 0.3, 0.5, 0.7, 0.8, 0.9)
"""The points of a run at which clean accuracy is checked."""

_MARGIN_STANDARD_ERRORS = 1.5
_MIN_TOLERANCE_FRACTION = 0.5  # of max_clean_drop
_EPS_FACTOR = 0.85
_REDUCTIONS_PER_FAILED_CHECK = 2  # a passed check undoes one
_ROLLBACK_LR_FACTOR = 0.5
_COLLAPSE_FRACTION = 0.6  # of the pretrained model's accuracy above chance
_BISECTION_STEPS = 3

type Weights = dict[str, Tensor]


class PretrainedReference(NamedTuple):
    """The model that fine-tuning stays close to, and the bound on the loss of its accuracy.

    Attributes:
        anchor: The anchor to the pretrained model.
        max_clean_drop: The accuracy that may be lost, as a fraction.
        monitored_images: The validation images of the checks during training.
        final_images: The validation images of the check of the result.
    """

    anchor: FeatureAnchor
    max_clean_drop: float
    monitored_images: Part
    final_images: Part


@dataclass
class GuardState:
    """The part of a run's state that `CleanAccuracyGuard` controls.

    Attributes:
        pretrained_accuracies: The pretrained model's accuracy on the monitored and the final images, once measured.
        completed_checks: The number of `CHECK_PROGRESS` points that the run has passed.
        eps_reductions: The number of times that the training eps is currently multiplied by `_EPS_FACTOR`.
        lr_scale: The current multiplier on the learning rate.
        interpolation: The weight of the trained parameters in the result. The fallback weights have the rest.
        is_bound_unreachable: Whether the result is beyond the bound, because no known weights meet it.
    """

    pretrained_accuracies: tuple[float, float] | None = None
    completed_checks: int = 0
    eps_reductions: int = 0
    lr_scale: float = 1.0
    interpolation: float = 1.0
    is_bound_unreachable: bool = False

    @property
    def max_eps_scale(self) -> float:
        """The current multiplier on the training eps."""
        return _EPS_FACTOR**self.eps_reductions


class CleanAccuracyGuard:
    """A controller that lowers the training eps while clean accuracy is too low, and bounds the final loss.

    Args:
        reference: The pretrained model and the bound.
        model: The model that is being trained, with its initial weights unless the run resumes.
        state: The state to update in place.
        fallback_weights: The attribute's value, if the run resumes.

    Attributes:
        fallback_weights: The network's latest weights that met the bound. None if there are none, as when a
            preprocessor alone costs more than the bound.
    """

    def __init__(
        self,
        reference: PretrainedReference,
        model: DefendedClassifier,
        state: GuardState,
        fallback_weights: Weights | None = None,
    ) -> None:
        self._reference = reference
        self._state = state
        is_new_run = state.pretrained_accuracies is None
        state.pretrained_accuracies = state.pretrained_accuracies or (
            measure_clean_accuracy(reference.anchor.pretrained, reference.monitored_images),
            measure_clean_accuracy(reference.anchor.pretrained, reference.final_images),
        )
        self._monitored_accuracy, self._final_accuracy = state.pretrained_accuracies
        self.fallback_weights = self._find_initial_fallback_weights(model) if is_new_run else fallback_weights

    @property
    def min_accuracy(self) -> float:
        """The pretrained model's accuracy minus `max_clean_drop`."""
        return self._final_accuracy - self._reference.max_clean_drop

    def adjust_training(self, optimizer: EmaOptimizer, progress: float) -> None:
        """Check the averaged weights if `progress` has passed a check point, and adjust the rest of the run."""
        state = self._state
        passed_checks = sum(progress >= point for point in CHECK_PROGRESS)
        if passed_checks == state.completed_checks:
            return
        state.completed_checks = passed_checks
        model = optimizer.ema_model
        assert isinstance(model, DefendedClassifier)
        drop = self._measure_monitored_drop(model)
        tolerance = compute_tolerance(self._reference.max_clean_drop, len(self._reference.monitored_images))
        if drop <= tolerance:
            self.fallback_weights = copy.deepcopy(model.network.state_dict())
        # Accuracy recovers as the learning rate decays and the resolution grows, so earlier checks tolerate more.
        if drop <= tolerance * (1 + 2 * (1 - progress)):
            state.eps_reductions = max(0, state.eps_reductions - 1)
            return
        state.eps_reductions += _REDUCTIONS_PER_FAILED_CHECK
        accuracy_above_chance = self._monitored_accuracy - 1 / model.architecture.class_count
        if self.fallback_weights and drop > _COLLAPSE_FRACTION * accuracy_above_chance:
            state.lr_scale *= _ROLLBACK_LR_FACTOR
            model.network.load_state_dict(self.fallback_weights)
            optimizer.roll_back(model.state_dict())

    def enforce_bound(self, model: DefendedClassifier) -> None:
        """Interpolate `model` towards `fallback_weights` until it meets the bound, and record the coefficient.

        This is weight-space ensembling (WiSE-FT, Wortsman et al. 2022), with the coefficient found by bisection.
        """
        if self._passes_final_check(model):
            return
        if not self.fallback_weights:
            self._state.is_bound_unreachable = True
            return
        trained_weights = copy.deepcopy(model.network.state_dict())
        passing = 0.0
        failing = 1.0
        for _ in range(_BISECTION_STEPS):
            middle = (passing + failing) / 2
            _load_interpolated_weights(model.network, self.fallback_weights, trained_weights, middle)
            if self._passes_final_check(model):
                passing = middle
            else:
                failing = middle
        _load_interpolated_weights(model.network, self.fallback_weights, trained_weights, passing)
        self._state.interpolation = passing

    def _find_initial_fallback_weights(self, model: DefendedClassifier) -> Weights | None:
        """Return the weights of `model`, or else the pretrained ones, if they meet the bound with its defences."""
        candidate = copy.deepcopy(model)
        for network in (model.network, self._reference.anchor.pretrained.network):
            candidate.network.load_state_dict(network.state_dict())
            if self._measure_monitored_drop(candidate) <= self._reference.max_clean_drop:
                return candidate.network.state_dict()
        return None

    def _measure_monitored_drop(self, model: nn.Module) -> float:
        return self._monitored_accuracy - measure_clean_accuracy(model, self._reference.monitored_images)

    def _passes_final_check(self, model: nn.Module) -> bool:
        images = self._reference.final_images
        drop = self._final_accuracy - measure_clean_accuracy(model, images)
        return drop <= compute_tolerance(self._reference.max_clean_drop, len(images))


@torch.no_grad()
def _load_interpolated_weights(network: nn.Module, start: Weights, end: Weights, fraction: float) -> None:
    for name, parameter in network.named_parameters():
        parameter.copy_(start[name]).lerp_(end[name], fraction)


def compute_tolerance(max_drop: float, image_count: int) -> float:
    """Return the drop to accept on `image_count` images, which leaves a margin for sampling error below `max_drop`."""
    standard_error = math.sqrt(max_drop * (1 - max_drop) / image_count)
    return max(max_drop - _MARGIN_STANDARD_ERRORS * standard_error, _MIN_TOLERANCE_FRACTION * max_drop)
