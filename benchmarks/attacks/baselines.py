"""Adapters from other libraries' attacks to `Baseline`.

Each `wrap_*` function takes an attack, the name of its step-count parameter, the full step count, and further settings.
A setting that is a function is called with the step count.
"""

from collections.abc import Callable
from typing import Any

import foolbox
import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from benchmarks.attacks.harness import AttackProblem, Baseline

MNIST_MODEL = "mnist_fast_fgsm"
CIFAR_MODEL = "cifar10_resnet2b"
ART_BATCH_SIZE = 10_000  # so that ART, like the other libraries, attacks all images in one batch


class _SingleBatchClassifier(PyTorchClassifier):
    """A classifier that ignores `batch_size`, because ART's ZOO would send its queries one at a time."""

    def predict(self, x: np.ndarray, batch_size: int = ART_BATCH_SIZE, **settings: Any) -> np.ndarray:
        return super().predict(x, batch_size=ART_BATCH_SIZE, **settings)


def build_art_classifier(problem: AttackProblem) -> PyTorchClassifier:
    input_shape = tuple(problem.images.shape[1:])
    return _SingleBatchClassifier(
        problem.model, nn.CrossEntropyLoss(), input_shape, problem.class_count, clip_values=(0, 1), device_type="cpu"
    )


def build_art_labels(problem: AttackProblem) -> np.ndarray:
    """Return `problem.targets` one-hot encoded, or `problem.labels` if the problem is untargeted."""
    classes = problem.labels if problem.targets is None else problem.targets
    return np.eye(problem.class_count, dtype=np.float32)[classes.numpy()]


def _make_baseline_factory(call_library: Callable[..., Tensor | np.ndarray]) -> Callable[..., Baseline]:
    def build_baseline(
        attack: Callable[..., Any], step_parameter: str = "", max_steps: int = 1, /, **settings: Any
    ) -> Baseline:
        def run_baseline(problem: AttackProblem, steps: int) -> Tensor | np.ndarray:
            arguments = {name: value(steps) if callable(value) else value for name, value in settings.items()}
            if step_parameter:
                arguments[step_parameter] = steps
            return call_library(problem, attack, **arguments)

        return Baseline(run_baseline, max_steps)

    return build_baseline


@_make_baseline_factory
def wrap_adv_lib(problem: AttackProblem, attack: Callable[..., Tensor], **settings: Any) -> Tensor:
    if problem.targets is None:
        return attack(problem.model, problem.images, problem.labels, **settings)
    return attack(problem.model, problem.images, problem.targets, targeted=True, **settings)


@_make_baseline_factory
def wrap_art(problem: AttackProblem, attack: Callable[..., Any], **settings: Any) -> np.ndarray:
    # Not every ART attack accepts `targeted`, `batch_size` and `verbose`, so callers pass them in `settings`.
    return attack(build_art_classifier(problem), **settings).generate(problem.images.numpy(), build_art_labels(problem))


@_make_baseline_factory
def wrap_autoattack(problem: AttackProblem, attack: type, **settings: Any) -> Tensor:
    threat = problem.threat
    instance = attack(problem.model, norm=threat.norm.capitalize(), eps=threat.eps, device="cpu", **settings)
    return instance.perturb(problem.images, problem.labels)


@_make_baseline_factory
def wrap_foolbox(problem: AttackProblem, attack: Callable[..., Any], draws: int = 0, **settings: Any) -> Tensor:
    model = foolbox.PyTorchModel(problem.model, bounds=(0, 1), device=problem.images.device)
    if draws:
        model = foolbox.models.ExpectationOverTransformationWrapper(model, draws)
    criterion = problem.labels if problem.targets is None else foolbox.TargetedMisclassification(problem.targets)
    instance = attack(**settings)
    # `run` skips foolbox's own verification, because the harness adds one to every baseline's time.
    if isinstance(instance, foolbox.attacks.base.MinimizationAttack):
        return instance.run(model, problem.images, criterion)
    return instance.run(model, problem.images, criterion, epsilon=problem.threat.eps)


@_make_baseline_factory
def wrap_torchattacks(problem: AttackProblem, attack: Callable[..., Any], **settings: Any) -> Tensor:
    instance = attack(problem.model, **settings)
    if problem.targets is None:
        return instance(problem.images, problem.labels)
    instance.set_mode_targeted_by_label(quiet=True)
    return instance(problem.images, problem.targets)
