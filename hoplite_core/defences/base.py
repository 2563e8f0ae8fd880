"""The interfaces that a defence implements, and the classifier that applies a set of defences.

A `Defence` holds settings. Its `build` method returns the component that it adds to a `DefendedClassifier`: a `Step`
(an input transformation), a `Penalty` (a term of the training loss) or a `Detector`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import reduce
from itertools import permutations
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.attacks.arsenal import AttackSchedule, AttackStage
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.schedules import ORTHOGONAL_PGD_SCHEDULE
from hoplite_core.errors import UsageError
from hoplite_core.models.architectures import Architecture, ArchitectureStyle, build_network
from hoplite_core.models.execution import Classify, compute_batched_outputs, seed_global_rng
from hoplite_core.models.traced import TracedGraph, TracedModule
from hoplite_core.optim.budget import Budget
from hoplite_core.optim.config import BatchContext, Hyperparameters, RecipeName
from hoplite_core.threats import Threat


class Step(nn.Module):
    """An input transformation, which runs before the network and is exported with it.

    `forward` maps images (N, C, H, W) in [0, 1] to views (N * view_count, C, H, W), with the views of each image
    adjacent. It must export to ONNX and have a useful gradient, which training and all attacks rely on.
    """

    def sample_view(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return one view of each image without using the step's secrets, for training and for grey-box attacks."""
        view: Tensor = self(images)
        return view

    def fit(self, data: Part, budget: Budget, seed: int) -> None:
        """Fit the step before the network is trained. Called only if the defence has a `fit_budget_fraction`."""


class ForwardOutput(NamedTuple):
    """The forward pass of a training step."""

    images: Tensor  # they require a gradient
    features: Tensor | None  # the input of the last layer, if that is linear
    logits: Tensor


class Penalty(nn.Module):
    """A term of the training loss, which is not exported. Its parameters must be 1-D, so that Adam updates them."""

    def loss(self, model: DefendedClassifier, batch: BatchContext, output: ForwardOutput) -> Tensor:
        """Return the scalar that is added to the loss of `batch`."""
        raise NotImplementedError


class DetectorInput(NamedTuple):
    """One batch, as every detector receives it."""

    images: Tensor  # before any input transformation
    features: Tensor  # the input of the last layer
    logits: Tensor  # before temperature scaling


class Detector(nn.Module):
    """A detector of adversarial inputs, which flags an image and never changes its label.

    It is refitted after the network is trained, so none of its tensors may require a gradient.

    Attributes:
        min_threshold: A lower bound on the calibrated threshold.
        threshold: The score above which an image is flagged.
        spread: The distance from the median clean score to the threshold.
    """

    min_threshold: ClassVar[float] = -math.inf
    threshold: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int) -> None:
        """Fit the detector to `model` on a `sample` of the training images."""
        raise NotImplementedError

    def calibrate(self, model: DefendedClassifier, held_out: Part) -> None:
        """Estimate from `held_out` the statistics, other than the threshold, that need non-training images."""

    def measure(self, inputs: DetectorInput) -> Tensor:
        """Return one anomaly score for each image in `inputs`. A higher score is more anomalous.

        The score must be continuous across decision boundaries: attacks stop there, and runtimes round differently.
        """
        raise NotImplementedError

    def forward(self, inputs: DetectorInput) -> Tensor:
        """Return the suspicion: the score, scaled so that the threshold is 0 and the median clean image is -1."""
        return (self.measure(inputs) - self.threshold) / self.spread


@dataclass(frozen=True)
class AdaptiveAttack:
    """An attack that is designed for one defence. An example counts only if it fools the real pipeline.

    Attributes:
        name: The attack's name in reports.
        build_surrogate: Returns the function that is attacked in place of the pipeline.
        schedule: The attacks to run. The evaluator's default schedule if None.
        lacks_secrets: Whether the surrogate only approximates the pipeline. It then gets a single PGD run.
        against: What the attack must fool. Against detectors, only `schedule` is used.
        only_rescales: Whether the surrogate is the logits times a positive factor. It then replaces the pipeline in
            the evaluator's search.
        transfer_stage: The form of the attack for an attacker who lacks another defence's secrets, and so must
            continue after the first example that fools the surrogate.
    """

    name: str
    build_surrogate: Callable[[DefendedClassifier], Classify] = lambda model: model
    schedule: AttackSchedule | None = None
    lacks_secrets: bool = False
    against: Literal["labels", "detectors", "both"] = "labels"
    only_rescales: bool = False
    transfer_stage: AttackStage | None = None


@dataclass(frozen=True)
class Defence:
    """The base class of defences. A subclass's fields are its settings: numbers or strings, each with a default.

    The field names are stored in `hoplite.toml`, manifests and weights, so they cannot be renamed.

    Attributes:
        name: The name in a defence specification.
        needs_teacher: Whether a teacher network is trained first, and its probabilities replace the labels.
        fit_budget_fraction: The fraction of the training budget for `Step.fit`.
        modifies_weights: Whether training with this defence and training without it cannot warm-start each other.
        has_secret: Whether the component is built from an unpredictable seed.
        averages_probabilities: Whether the views' probabilities are averaged, instead of their logits.
    """

    name: ClassVar[str]
    needs_teacher: ClassVar[bool] = False
    fit_budget_fraction: ClassVar[float] = 0.0
    modifies_weights: ClassVar[bool] = False
    has_secret: ClassVar[bool] = False
    averages_probabilities: ClassVar[bool] = False

    @property
    def adaptive_attacks(self) -> tuple[AdaptiveAttack, ...]:
        """The attacks that the evaluator adds to its default search. Every defence must declare them."""
        raise NotImplementedError

    @property
    def view_count(self) -> int:
        """The number of views that the defence's `Step` makes of each image."""
        return 1

    @property
    def logit_scale(self) -> float:
        """A factor that is applied to the logits after training."""
        return 1.0

    @property
    def training_recipe(self) -> RecipeName | None:
        """The adversarial training recipe that the defence selects, if any."""
        return None

    def build(self, model: DefendedClassifier) -> nn.Module | None:
        """Return the `Step`, `Penalty` or `Detector` to add to `model`, if any. The global random state is seeded."""
        return None

    def objection(self, model: DefendedClassifier) -> str | None:
        """Return why this defence cannot be used with `model`, or None if it can."""
        return None

    def clash(self, other: Defence) -> str | None:
        """Return why this defence cannot be combined with `other`, or None if it can."""
        return None

    def heeded(self, threats: Sequence[Threat]) -> Sequence[Threat]:
        """Return the subset of `threats` that this defence trains against.

        Raises:
            UsageError: The defence needs a kind of threat that `threats` does not contain.
        """
        return ()

    def restyle(self, style: ArchitectureStyle) -> ArchitectureStyle:
        """Return the supported architecture style that is closest to `style`."""
        return style

    def replan(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Return `hyperparameters` with the changes that this defence needs."""
        return hyperparameters

    def certify(
        self, model: DefendedClassifier, images: Tensor, labels: Tensor, threat: Threat, generator: torch.Generator
    ) -> Tensor | None:
        """Certify the predictions of `model` on `images` against `threat`.

        Args:
            model: The classifier that has this defence.
            images: Clean images in [0, 1], of shape (N, C, H, W).
            labels: Their class indices, of shape (N,).
            threat: The perturbations to certify against.
            generator: The source of randomness, on the device of `images`.

        Returns:
            A mask (N,) of the images that provably keep their label, or None if `threat` is not supported.
        """
        return None

    def _check_range(self, setting: str, minimum: float, maximum: float) -> None:
        value = getattr(self, setting)
        if not minimum <= value <= maximum:
            raise UsageError(f"{self.name}:{setting} must be between {minimum:g} and {maximum:g}, got {value:g}.")


@dataclass(frozen=True)
class Transform(Defence):
    """A defence that builds a `Step`.

    Attributes:
        monotone: Whether the step is non-decreasing in every input value, so that interval bounds pass through it.
    """

    monotone: ClassVar[bool] = False


@dataclass(frozen=True)
class DetectorDefence(Defence):
    """A defence that builds a `Detector`."""

    @property
    def adaptive_attacks(self) -> tuple[AdaptiveAttack, ...]:
        return (AdaptiveAttack("orthogonal-pgd", schedule=ORTHOGONAL_PGD_SCHEDULE, against="detectors"),)

    def objection(self, model: DefendedClassifier) -> str | None:
        return describe_missing_linear_head(model)


class DefenceSet:
    """The defences of one classifier, in the order in which they run. `registry.combine_defences` sorts them.

    Raises:
        UsageError: A defence occurs twice, or two are incompatible.
    """

    def __init__(self, *defences: Defence) -> None:
        self._defences = defences
        for name in self.names:
            if self.names.count(name) > 1:
                raise UsageError(f"The defence {name} is listed more than once. Remove the duplicate.")
        for defence, other in permutations(defences, 2):
            if reason := defence.clash(other):
                raise UsageError(f"{defence.name} cannot be combined with {other.name}: {reason}. Remove one of them.")

    def __iter__(self) -> Iterator[Defence]:
        return iter(self._defences)

    def __repr__(self) -> str:
        # Includes every setting, because it is part of a checkpoint's key.
        return f"DefenceSet{self._defences}"

    def __str__(self) -> str:
        """Return the specification that `parse_defences` reads, without the settings that have their defaults."""
        return "+".join(map(_format_defence, self)) or "none"

    @property
    def names(self) -> list[str]:
        return [defence.name for defence in self]

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """All settings by defence name, defaults included, as JSON-compatible values."""
        return {defence.name: asdict(defence) for defence in self}

    @property
    def recipe(self) -> RecipeName | None:
        """The adversarial training recipe, or None without adversarial training."""
        return next((defence.training_recipe for defence in self if defence.training_recipe), None)

    @property
    def trains_against_threats(self) -> bool:
        return bool(self.select_training_threats([Threat("linf", 0)]))

    @property
    def needs_teacher(self) -> bool:
        return any(defence.needs_teacher for defence in self)

    @property
    def detector_count(self) -> int:
        return sum(isinstance(defence, DetectorDefence) for defence in self)

    @property
    def weight_modifiers(self) -> list[Defence]:
        """The defences with `modifies_weights`. Training warm-starts only from a model that has the same ones."""
        return [defence for defence in self if defence.modifies_weights]

    @property
    def view_count(self) -> int:
        return math.prod(defence.view_count for defence in self)

    @property
    def averages_probabilities(self) -> bool:
        return any(defence.averages_probabilities for defence in self)

    @property
    def logit_scale(self) -> float:
        return math.prod(defence.logit_scale for defence in self)

    @property
    def adaptive_attacks(self) -> list[AdaptiveAttack]:
        """The declared attacks, without duplicate names."""
        return list({attack.name: attack for defence in self for attack in defence.adaptive_attacks}.values())

    def exclude_detectors(self) -> DefenceSet:
        """Return the set without detectors. Those with `modifies_weights` stay, as their attacks also change labels."""
        kept = (defence for defence in self if defence.modifies_weights or not isinstance(defence, DetectorDefence))
        return DefenceSet(*kept)

    def select_training_threats(self, threats: Sequence[Threat]) -> tuple[Threat, ...]:
        """Return the subset of `threats` that at least one defence trains against.

        Raises:
            UsageError: A defence needs a kind of threat that `threats` does not contain.
        """
        selected = {threat for defence in self for threat in defence.heeded(threats)}
        return tuple(threat for threat in threats if threat in selected)

    def adapt_style(self, style: ArchitectureStyle) -> ArchitectureStyle:
        """Apply every defence's `restyle` to `style`."""
        for defence in self:
            style = defence.restyle(style)
        return style

    def adapt_hyperparameters(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Apply every defence's `replan` to `hyperparameters`."""
        for defence in self:
            hyperparameters = defence.replan(hyperparameters)
        return hyperparameters

    def check_model(self, model: DefendedClassifier) -> None:
        """Raise `UsageError` if any defence cannot be used with `model`."""
        for defence in self:
            if reason := defence.objection(model):
                raise UsageError(
                    f"{defence.name} cannot be used with the model {model.architecture}: {reason}. Remove the defence."
                )


class DefendedClassifier(nn.Module):
    """A network with its defences, from NCHW images in [0, 1] to logits. It stays in eval mode, even in training.

    Args:
        architecture: The configuration of a built-in network, or the graph of a traced one.
        tensors: The tensors of a traced network, which are copied.

    Attributes:
        network: The network alone.
        defences: The defences' settings.
        components: The modules that the defences built.
        inverse_temperature: A factor on the logits, which calibrates the confidence and changes no prediction.
    """

    def __init__(self, architecture: Architecture | TracedGraph, tensors: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.network: TracedModule | nn.Sequential
        if isinstance(architecture, TracedGraph):
            self.network = TracedModule(architecture, tensors or {})
        else:
            self.network = build_network(architecture)
        self.defences = DefenceSet()
        self.components = nn.ModuleDict()
        self.inverse_temperature = 1.0
        self.eval()

    @classmethod
    def from_seed(cls, architecture: Architecture, seed: int) -> DefendedClassifier:
        """Create an untrained classifier without defences, and leave the global random state unchanged."""
        with seed_global_rng(seed):
            return cls(architecture)

    def set_defences(self, defences: DefenceSet, seed: int, secret: int = 0) -> Self:
        """Replace the model's defences with `defences`. A defence whose settings are unchanged keeps its component.

        Args:
            defences: The new defences.
            seed: Seeds the global random state while each component is built.
            secret: Added to `seed` for a defence with `has_secret`.
        """
        components = nn.ModuleDict()
        for defence in defences:
            key = _get_component_key(defence)
            if key in self.components and defence in self.defences:
                components[key] = self.components[key]
                continue
            with seed_global_rng(seed + secret if defence.has_secret else seed):
                component = defence.build(self)
            if component is not None:
                components[key] = component
        self.defences = defences
        self.components = components.to(self.device)
        return self.eval()

    def get_component(self, defence: Defence) -> nn.Module:
        """Return the module that `defence` built."""
        return self.components[_get_component_key(defence)]

    def get_components[Component](self, component_type: type[Component]) -> list[Component]:
        """Return the components that are instances of `component_type`, in the order in which they run."""
        return [component for component in self.components.values() if isinstance(component, component_type)]

    @property
    def preprocessors(self) -> list[Step]:
        return self.get_components(Step)

    @property
    def penalties(self) -> list[Penalty]:
        return self.get_components(Penalty)

    @property
    def detectors(self) -> list[Detector]:
        return self.get_components(Detector)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def views_per_image(self) -> int:
        """The number of views that the network receives for each image, which `get_view_count` reads."""
        return self.defences.view_count

    @property
    def last_layer(self) -> list[Tensor]:
        """The weight (classes, features) and optional bias of the last layer. Empty if that layer is not linear."""
        if isinstance(self.architecture, TracedGraph):
            return [getattr(self.network, name) for name in self.architecture.head_tensor_names]
        *_, head = self.network.children()
        return list(head.parameters())

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_preprocessors(self.preprocessors, images)

    def forward_with_preprocessors(
        self, preprocessors: Iterable[nn.Module], images: Tensor, temperature: float = 1.0
    ) -> Tensor:
        """Return the logits of `images`, applying `preprocessors` instead of `self.preprocessors`.

        If the views' probabilities are averaged, each view's logits are first divided by `temperature`.
        """
        logits = self.forward_without_preprocessors(_apply_modules(preprocessors, images))
        if not self.defences.averages_probabilities:
            return self._average_views(logits)
        view_count = self.defences.view_count
        log_probabilities = (logits / temperature).log_softmax(1).reshape(-1, view_count, logits.shape[1])
        return log_probabilities.logsumexp(1) - math.log(view_count)

    def forward_without_preprocessors(self, images: Tensor) -> Tensor:
        """Return the temperature-scaled logits of `images`, skipping all preprocessors."""
        logits: Tensor = self.network(images)
        return logits if self.inverse_temperature == 1 else logits * self.inverse_temperature

    def forward_with_suspicion(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of `images` and the maximum detector suspicion, which flags an image if positive."""
        return self.apply_detectors(self.build_detector_input(images))

    def sample_view(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return one newly sampled view of each image, which is the network's input in training."""
        for preprocessor in self.preprocessors:
            images = preprocessor.sample_view(images, generator)
        return images

    def features(self, images: Tensor) -> Tensor:
        """Return the input of the last layer, or the logits if that layer is not linear, averaged over the views."""
        features, logits = self.compute_features_and_logits(_apply_modules(self.preprocessors, images))
        return self._average_views(logits if features is None else features)

    def compute_features_and_logits(self, images: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return the features and logits of `images` from the network alone, without preprocessors or temperature.

        The features are None if the last layer is not linear.
        """
        last_layer = self.last_layer
        if not last_layer:
            return None, self.network(images)
        if isinstance(self.network, TracedModule):
            features = self.network.forward_features(images)
        else:
            features = self.network[:-1](images)
        return features, functional.linear(features, *last_layer)

    def build_detector_input(self, images: Tensor) -> DetectorInput:
        """Return the `DetectorInput` for `images`, from one forward pass that all detectors share."""
        features = self.features(images)
        return DetectorInput(images, features, functional.linear(features, *self.last_layer))

    def apply_detectors(self, inputs: DetectorInput) -> tuple[Tensor, Tensor]:
        """Return the temperature-scaled logits of `inputs` and the maximum suspicion over all detectors."""
        logits = inputs.logits * self.inverse_temperature
        return logits, reduce(torch.maximum, (detector(inputs) for detector in self.detectors))

    def compute_detector_scores(self, images: Tensor) -> Tensor:
        """Return each detector's raw score for `images`, of shape (N, detectors)."""
        inputs = self.build_detector_input(images)
        return torch.stack([detector.measure(inputs) for detector in self.detectors], 1)

    def _average_views(self, outputs: Tensor) -> Tensor:
        view_count = self.defences.view_count
        return outputs if view_count == 1 else outputs.reshape(-1, view_count, outputs.shape[1]).mean(1)


def describe_missing_linear_head(model: DefendedClassifier) -> str | None:
    """Return the `objection` of a defence that needs penultimate features, or None if `model` has them."""
    return None if model.last_layer else "it needs the input features of a linear last layer, and the model has none"


def extract_features(model: DefendedClassifier, images: NDArray[np.uint8] | NDArray[np.float32]) -> Tensor:
    """Return `model.features` for the array `images`, computed in batches and without gradients."""
    return compute_batched_outputs(model.device, model.features, images, view_count=model.defences.view_count)


def _format_defence(defence: Defence) -> str:
    changed = [field.name for field in fields(defence) if getattr(defence, field.name) != field.default]
    return ":".join([defence.name, *(f"{setting}={getattr(defence, setting)}" for setting in changed)])


def _get_component_key(defence: Defence) -> str:
    return defence.name.replace("-", "_")


def _apply_modules(modules: Iterable[nn.Module], images: Tensor) -> Tensor:
    for module in modules:
        images = module(images)
    return images
