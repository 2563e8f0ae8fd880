"""Detection of gradient masking, and selection of the surrogate models whose gradients the attacks follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hoplite_core.attacks.arsenal import AttackSchedule
from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.losses import compute_margins
from hoplite_core.attacks.surrogate_gradients import has_smoothable_activations
from hoplite_core.attacks.wrappers import (
    are_probabilities,
    wrap_with_estimated_gradients,
    wrap_with_straight_through_gradients,
)
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.evaluation.schedules import is_large_image
from hoplite_core.models.execution import AdaptiveBatcher, Classify, is_bfloat16_faster, wrap_with_bfloat16

_MAX_SAMPLE_SIZE = 16
_MIN_USABLE_FRACTION = 0.75
_SAME_GRADIENT_COSINE = 0.99
_MIN_BFLOAT16_COSINE = 0.9
_MAX_BFLOAT16_MARGIN_ERROR = 0.05  # relative to the mean margin

_PROBABILITIES_WARNING = (
    "The model returns probabilities, not logits. Probabilities saturate, so the underlying logits were attacked."
)
_STRAIGHT_THROUGH_WARNING = (
    "The model has an operation with a missing or zero gradient, so it was attacked with straight-through gradients."
)
_ESTIMATED_GRADIENTS_WARNING = (
    "The model's gradients are missing or misleading, so they were estimated by finite differences. A white-box "
    "attacker may achieve a lower robust accuracy."
)


@dataclass(frozen=True)
class SurrogateModel:
    """A differentiable approximation of the evaluated model. Success is always verified on the evaluated model.

    Attributes:
        classify: Returns logits with the model's predictions and a usable gradient.
        warning: Added to the result if this surrogate is attacked.
        has_estimated_gradients: Whether each gradient costs hundreds of queries.
        schedule: Replaces the default schedule.
        attack_prefix: Prepended to the names of the attacks that succeed through this surrogate.
        bfloat16_classify: A faster approximation of `classify` for the early stages, if there is an accurate one.
        is_smooth: Whether `classify` is known to have no activation that an attack's `softness` affects.
    """

    classify: Classify
    warning: str | None = None
    has_estimated_gradients: bool = False
    schedule: AttackSchedule | None = None
    attack_prefix: str = ""
    bfloat16_classify: Classify | None = None
    is_smooth: bool = False


def select_surrogates(model: Classify, images: Tensor, labels: Tensor, batch_size: int) -> list[SurrogateModel]:
    """Return the surrogates that have distinct, usable gradients on a sample of the correctly classified `images`.

    For an ordinary model, that is the model itself. For a model that runs outside torch, the list is empty.
    """
    sample_size = min(_MAX_SAMPLE_SIZE, batch_size)
    images = images[:sample_size]
    goal = Goal(labels[:sample_size])
    with torch.no_grad():
        returns_probabilities = are_probabilities(model(images))

    surrogates = []
    true_gradients = None if returns_probabilities else _compute_unit_gradients(model, images, goal)
    if true_gradients is not None:
        surrogates.append(
            SurrogateModel(
                model,
                bfloat16_classify=_build_bfloat16_model(model, images, goal, true_gradients),
                is_smooth=not has_smoothable_activations(model, images[:2]),
            )
        )

    straight_through_model = wrap_with_straight_through_gradients(model)
    straight_through_gradients = _compute_unit_gradients(straight_through_model, images, goal)
    if straight_through_gradients is not None and (
        true_gradients is None or (true_gradients * straight_through_gradients).sum(1).min() < _SAME_GRADIENT_COSINE
    ):
        warning = _PROBABILITIES_WARNING if returns_probabilities else _STRAIGHT_THROUGH_WARNING
        surrogates.append(SurrogateModel(straight_through_model, warning))

    if not surrogates:
        bypassed_model = wrap_with_straight_through_gradients(model, bypass_preprocessing=True)
        if _compute_unit_gradients(bypassed_model, images, goal) is not None:
            surrogates.append(SurrogateModel(bypassed_model, _STRAIGHT_THROUGH_WARNING))
    return surrogates


def add_adaptive_surrogates(surrogates: Sequence[SurrogateModel], model: DefendedClassifier) -> list[SurrogateModel]:
    """Return `surrogates`, plus one for each white-box adaptive attack that the model's defences declare.

    The added surrogates come last, so the default search is unchanged and the robust accuracy can only decrease.
    A surrogate that only rescales the logits replaces the model instead.
    """
    extended = list(surrogates)
    for attack in model.defences.adaptive_attacks:
        if attack.lacks_secrets or attack.against == "detectors":
            continue
        surrogate = SurrogateModel(
            attack.build_surrogate(model), schedule=attack.schedule, attack_prefix=f"{attack.name}:"
        )
        if attack.only_rescales and extended[0].classify is model:
            extended[0] = surrogate
        else:
            extended.append(surrogate)
    return extended


def build_finite_difference_surrogate(model: Classify, batcher: AdaptiveBatcher) -> SurrogateModel:
    """Return the fallback surrogate, which estimates gradients by finite differences of the logits of `model`."""
    compute_logits = partial(
        batcher.compute_outputs, wrap_with_straight_through_gradients(model, bypass_preprocessing=True)
    )
    return SurrogateModel(
        wrap_with_estimated_gradients(compute_logits, batcher.batch_size),
        _ESTIMATED_GRADIENTS_WARNING,
        has_estimated_gradients=True,
    )


def _build_bfloat16_model(model: Classify, images: Tensor, goal: Goal, true_gradients: Tensor) -> Classify | None:
    """Return `model` in bfloat16, if that is faster and preserves its margins and `true_gradients` on `images`."""
    # On a CPU, a search on small images takes seconds, and float32 gives the same result on more machines.
    if not is_bfloat16_faster(images.device) or (images.is_cpu and not is_large_image(images.shape[1:])):
        return None
    bfloat16_model = wrap_with_bfloat16(model)
    gradients = _compute_unit_gradients(bfloat16_model, images, goal)
    if gradients is None or (true_gradients * gradients).sum(1).mean() < _MIN_BFLOAT16_COSINE:
        return None
    margins = compute_margins(model, goal, images)
    errors = (compute_margins(bfloat16_model, goal, images) - margins).abs()
    return bfloat16_model if errors.mean() <= _MAX_BFLOAT16_MARGIN_ERROR * margins.mean() else None


def _compute_unit_gradients(model: Classify, images: Tensor, goal: Goal) -> Tensor | None:
    """Return the flattened unit gradient of `goal.margin` at each of `images`.

    Return None if `model` raises an exception other than `torch.OutOfMemoryError`, or if the fraction of `images` that
    are correctly classified and have a nonzero gradient is below `_MIN_USABLE_FRACTION`.
    """
    inputs = images.clone().requires_grad_()
    try:
        logits = model(inputs)
        (gradient,) = torch.autograd.grad(goal.margin(logits).sum(), inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the graph is disconnected, or the model's code rejects a tensor that requires a gradient
        return None
    gradient = gradient.flatten(1).double()
    unit_gradients = (gradient / gradient.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0)
    is_usable = unit_gradients.any(1) & ~goal.reached(logits)
    return unit_gradients if is_usable.float().mean() >= _MIN_USABLE_FRACTION else None
