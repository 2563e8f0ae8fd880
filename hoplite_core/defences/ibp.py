"""Certified training under Linf, by IBP (Gowal et al. 2019) or CROWN-IBP (Zhang et al. 2020)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.defences.adaptive import APGD_T
from hoplite_core.defences.base import Defence, DefendedClassifier, ForwardOutput, Penalty, Transform
from hoplite_core.errors import UsageError
from hoplite_core.models.architectures import Architecture, ArchitectureStyle
from hoplite_core.models.bounds import MarginBounds
from hoplite_core.optim.config import BatchContext, Hyperparameters
from hoplite_core.threats import Threat

_EPS_WARMUP_FRACTION = 0.3
_EPS_WARMUP_LEVELS = 100
_LEARNING_RATE_RATIO = 0.25  # Adam's learning rate over Muon's
_MAX_CROWN_CLASSES = 100  # CROWN costs one backward pass for each class
_DEAD_RELU_SAMPLE_SIZE = 32
# Allowances for float32 inference, since certificates are computed in float64.
_LOGIT_TOLERANCE = 1e-4
_PIXEL_TOLERANCE = _LOGIT_TOLERANCE / 100


@dataclass(frozen=True)
class Ibp(Defence):
    """A loss on worst-case logits over the Linf ball.

    Attributes:
        bounds: `crown-ibp` blends in CROWN's bounds during the eps warm-up.
        weight: The weight of the worst-case loss, relative to the standard loss.
    """

    name = "ibp"
    adaptive_attacks = (APGD_T,)
    modifies_weights = True

    bounds: Literal["ibp", "crown-ibp"] = "ibp"
    weight: float = 1.0

    def __post_init__(self) -> None:
        self._check_range("weight", 1e-3, 1e3)

    def build(self, model: DefendedClassifier) -> Penalty:
        return _WorstCaseLoss(self.weight, use_crown=self.bounds == "crown-ibp")

    def objection(self, model: DefendedClassifier) -> str | None:
        if not isinstance(model.architecture, Architecture):
            return "it supports only the built-in architectures"
        class_count = model.architecture.class_count
        if self.bounds == "crown-ibp" and class_count > _MAX_CROWN_CLASSES:
            return f"bounds=crown-ibp supports up to {_MAX_CROWN_CLASSES} classes, got {class_count:,}"
        return None

    def clash(self, other: Defence) -> str | None:
        if isinstance(other, Transform) and not other.monotone:
            return f"{other.name} is not monotonic, so interval bounds do not pass through it and nothing is certified"
        return None

    def heeded(self, threats: Sequence[Threat]) -> Sequence[Threat]:
        linf_threats = [threat for threat in threats if threat.norm == "linf"]
        if not linf_threats:
            raise UsageError(f"ibp requires a Linf threat, got {', '.join(map(str, threats))}. For L2, use smoothing.")
        return linf_threats

    def restyle(self, style: ArchitectureStyle) -> ArchitectureStyle:
        input_transform = "plain" if style.input_transform == "contrast" else style.input_transform
        return ArchitectureStyle("boundable", input_transform)

    def replan(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        return replace(
            hyperparameters,
            optimizer="adam",  # Muon's dense updates widen the intervals
            learning_rate=_LEARNING_RATE_RATIO * hyperparameters.learning_rate,
            weight_decay=0.0,
            validation_count=1,  # robust accuracy is a poor criterion for selecting a certified checkpoint
            eps_multiplier=1.0,
            eps_warmup_fraction=hyperparameters.eps_warmup_fraction and _EPS_WARMUP_FRACTION,
            eps_warmup_levels=_EPS_WARMUP_LEVELS,
        )

    def certify(
        self, model: DefendedClassifier, images: Tensor, labels: Tensor, threat: Threat, generator: torch.Generator
    ) -> Tensor | None:
        """Certify `images` against `threat` with IBP, and retry the uncertified images with CROWN-IBP."""
        # Counted, because a plug-in may build a `Step` without being a `Transform`.
        monotone_count = sum(isinstance(defence, Transform) and defence.monotone for defence in model.defences)
        if threat.norm != "linf" or monotone_count < len(model.preprocessors):
            return None
        network = copy.deepcopy(model.network).double()
        lower, upper = (bound.double() for bound in _compute_input_bounds(model, images, threat.eps + _PIXEL_TOLERANCE))
        margins = MarginBounds(network, lower, upper, labels).compute_ibp()
        class_count = margins.shape[1]
        uncertified = (~_are_margins_positive(margins, labels)).nonzero()[:, 0]
        if class_count <= _MAX_CROWN_CLASSES and len(uncertified):
            for indices in uncertified.split(max(1, len(images) // class_count)):
                crown_margins = MarginBounds(network, lower[indices], upper[indices], labels[indices]).compute_crown()
                margins[indices] = margins[indices].maximum(crown_margins)
        return _are_margins_positive(margins, labels)


class _WorstCaseLoss(Penalty):
    def __init__(self, weight: float, *, use_crown: bool) -> None:
        super().__init__()
        self._weight = weight
        self._use_crown = use_crown

    def loss(self, model: DefendedClassifier, batch: BatchContext, output: ForwardOutput) -> Tensor:
        strength = batch.attack_strength
        if strength.threat.norm != "linf":
            return output.logits.new_zeros(())
        lower, upper = _compute_input_bounds(model, batch.images, batch.ball.eps)
        bounds = MarginBounds(model.network, lower, upper, batch.labels)
        margins = bounds.compute_ibp()
        if self._use_crown and strength.eps_scale < 1:
            margins = bounds.compute_crown().lerp(margins, strength.eps_scale)
        dead_relu_penalty = sum(
            _compute_dead_relu_penalty(values[:_DEAD_RELU_SAMPLE_SIZE]) for values in bounds.pre_activations[1:]
        )
        worst_case_loss = functional.cross_entropy(batch.logit_adjustment - margins, batch.labels)
        return self._weight * (worst_case_loss + (1 - batch.progress) * dead_relu_penalty)


def _compute_dead_relu_penalty(pre_activations: Tensor) -> Tensor:
    """Return a penalty on units whose mean in `pre_activations` is negative, relative to the standard deviation.

    A dead unit has an interval of zero width, so without this penalty two thirds of the units die.
    """
    variances, means = torch.var_mean(pre_activations.movedim(1, -1).flatten(0, -2), 0, correction=0)
    return ((-means).relu().square() / (variances + 1e-8)).log1p().mean()


def _compute_input_bounds(model: DefendedClassifier, images: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the lower and upper bounds of the network's input, which must follow monotonic preprocessors only."""
    preprocess = nn.Sequential(*model.preprocessors)
    return preprocess((images - eps).clamp(min=0)), preprocess((images + eps).clamp(max=1))


def _are_margins_positive(margins: Tensor, labels: Tensor) -> Tensor:
    return (margins.scatter(1, labels[:, None], torch.inf) > _LOGIT_TOLERANCE).all(1)
