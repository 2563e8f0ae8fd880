"""The attack registry, and the schedules that refer to attacks by name.

A plug-in registers an `Attack` in the entry point group `hoplite.attacks`. Attack functions are imported on first use,
so this module loads without torch.
"""

import importlib
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import EntryPoint
from typing import TYPE_CHECKING, Any, Literal

from hoplite_core.errors import UsageError
from hoplite_core.threats import Norm, Threat
from hoplite_core.utils.plugins import load_plugins

if TYPE_CHECKING:
    from hoplite_core.attacks.attempt import Attempt

ModelAccess = Literal["network", "gradients", "scores", "labels"]
"""What an attack receives: the `nn.Module`, a differentiable function, logits only, or one-hot predictions only."""

StartPoint = Literal["own", "clean", "worst"]
"""Where a stage starts: at the attack's default, at the clean image, or at the lowest-margin image so far."""

ALL_CANDIDATES = math.inf
"""The `AttackStage.fraction` that selects every candidate."""

_STORED_SETTING_KEYS = {"smoothing_decay_power": "sharpening", "tangent_weight": "sideways"}


@dataclass(frozen=True)
class Attack:
    """The declaration of an attack.

    Attributes:
        function: The attack function as `module:name`. See `hoplite_core.attacks.attempt` for its signature.
        norms: The norms that it supports.
        access: The access to the model that it needs.
        targeted: Whether it supports `Goal.targets`.
        minimal: Whether it is a minimum-norm attack, whose result may exceed eps.
        revision: Increase it when a plug-in's attack becomes stronger, so that champions are attacked again.
    """

    function: str
    norms: tuple[Norm, ...]
    access: ModelAccess = "gradients"
    targeted: bool = True
    minimal: bool = False
    revision: int = 1

    def load(self) -> Callable[..., Attempt]:
        """Import and return the attack function."""
        function: Callable[..., Attempt] = pkgutil.resolve_name(self.function)
        return function

    def to_dict(self) -> dict[str, Any]:
        """Serialize the declaration to a dict with the JSON keys of the report format."""
        return {
            "function": self.function,
            "norms": self.norms,
            "access": self.access,
            "targeted": self.targeted,
            "minimal": self.minimal,
            "revision": self.revision,
        }


_PACKAGE = "hoplite_core.attacks"
_BUILTIN_ATTACKS = {
    # Bounded by eps
    "pgd": Attack(f"{_PACKAGE}.pgd:pgd", ("linf", "l2", "l1")),
    "fgsm": Attack(f"{_PACKAGE}.fgsm:fgsm", ("linf", "l2")),
    "bim": Attack(f"{_PACKAGE}.fgsm:bim", ("linf", "l2")),
    "apgd": Attack(f"{_PACKAGE}.apgd:apgd", ("linf", "l2", "l1")),
    "universal": Attack(f"{_PACKAGE}.universal:universal", ("linf", "l2")),
    "advgan": Attack(f"{_PACKAGE}.advgan:advgan", ("linf",)),
    "stadv": Attack(f"{_PACKAGE}.stadv:stadv", ("spatial",)),
    "patch": Attack(f"{_PACKAGE}.patch:patch", ("patch",)),
    "sticker": Attack(f"{_PACKAGE}.sticker:sticker", ("patch",)),
    # Minimum-norm
    "fmn": Attack(f"{_PACKAGE}.fmn:fmn", ("linf", "l2", "l1", "l0"), minimal=True),
    "sigma-zero": Attack(f"{_PACKAGE}.sigma_zero:sigma_zero", ("l0",), minimal=True),
    "deepfool": Attack(f"{_PACKAGE}.deepfool:deepfool", ("linf", "l2"), targeted=False, minimal=True),
    "jsma": Attack(f"{_PACKAGE}.jsma:jsma", ("l0",), minimal=True),
    "cw": Attack(f"{_PACKAGE}.carlini_wagner:carlini_wagner", ("linf", "l2", "l0"), minimal=True),
    "lbfgs": Attack(f"{_PACKAGE}.lbfgs:lbfgs", ("l2",), minimal=True),
    "zoo": Attack(f"{_PACKAGE}.zoo:zoo", ("l2",), "scores", minimal=True),
    "exact": Attack(f"{_PACKAGE}.exact:exact", ("linf",), "network", minimal=True),
    # Black-box
    "square": Attack(f"{_PACKAGE}.square:square", ("linf", "l2", "l1"), "scores"),
    "sparse-rs": Attack(f"{_PACKAGE}.sparse_rs:sparse_rs", ("l0", "patch"), "scores"),
    "flow-search": Attack(f"{_PACKAGE}.flow_search:flow_search", ("spatial",), "scores"),
    "substitute": Attack(f"{_PACKAGE}.substitute:substitute", ("linf", "l2"), "labels"),
}


@cache
def get_attack_registry() -> Mapping[str, Attack]:
    """Return the built-in and plug-in attacks by name.

    Raises:
        HopliteError: A plug-in fails to load or uses a built-in name.
    """
    plugins = load_plugins("hoplite.attacks", builtin_names=_BUILTIN_ATTACKS, get_name=_get_plugin_name)
    return plugins | _BUILTIN_ATTACKS


def get_attack(name: str) -> Attack:
    """Return the registered attack `name`.

    Raises:
        UsageError: No attack has that name.
    """
    if name not in get_attack_registry():  # a plug-in may have been installed while `hoplite up` was running
        importlib.invalidate_caches()
        get_attack_registry.cache_clear()
    registry = get_attack_registry()
    if name not in registry:
        raise UsageError(f"There is no attack {name!r}. Choose from: {', '.join(sorted(registry))}.")
    return registry[name]


def list_plugin_attacks(norm: Norm) -> list[str]:
    """Return the sorted names of the plug-in attacks that support `norm`."""
    return sorted(
        name for name, attack in get_attack_registry().items() if name not in _BUILTIN_ATTACKS and norm in attack.norms
    )


def _get_plugin_name(entry_point: EntryPoint, plugin: object) -> str:
    if not isinstance(plugin, Attack):
        raise TypeError(f"expected an instance of Attack, got {type(plugin).__name__}")
    return entry_point.name


@dataclass(frozen=True)
class AttackStage:
    """One run of a registered attack during an evaluation.

    Attributes:
        attack: The attack's name.
        fraction: How many candidates to attack, lowest margin first, as a multiple of the number of images that are
            still robust.
        settings: Keyword arguments of the attack function.
        per_target_class: Whether the candidates are (image, target class) pairs instead of images.
        start: The starting point.
        refinement_steps: The number of PGD steps to take from the attack's result.
    """

    attack: str
    fraction: float
    settings: Mapping[str, Any] = field(default_factory=dict)
    per_target_class: bool = False
    start: StartPoint = "own"
    refinement_steps: int = 0

    @property
    def attack_definition(self) -> Attack:
        return get_attack(self.attack)

    def scale_fraction(self, factor: float) -> AttackStage:
        """Return a copy whose `fraction` is multiplied by `factor` and capped at 1."""
        return replace(self, fraction=min(self.fraction * factor, 1.0))

    def to_dict(self) -> dict[str, Any]:
        """Serialize the stage to a dict with the JSON keys of the report format."""
        return {
            "attack": self.attack,
            "share": "all" if self.fraction == ALL_CANDIDATES else self.fraction,
            "settings": {_STORED_SETTING_KEYS.get(name, name): value for name, value in self.settings.items()},
            "pairs": self.per_target_class,
            "start": self.start,
            "polish": self.refinement_steps,
        }


@dataclass(frozen=True)
class CustomAttackStage(AttackStage):
    """A stage whose attack is specific to one defence, and therefore not in the registry."""

    custom_attack: Attack = field(kw_only=True)

    @property
    def attack_definition(self) -> Attack:
        return self.custom_attack

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "own": self.custom_attack.to_dict()}


@dataclass(frozen=True)
class AttackSchedule:
    """The stages of a search for adversarial examples, in the order in which they run.

    Attributes:
        initial_stages: Run once each.
        repeated_stages: Each is repeated, on more candidates every time, until it stops succeeding.
        plugin_stages: Run once and last, so that a plug-in is credited only with what all other attacks missed.
    """

    initial_stages: Sequence[AttackStage]
    repeated_stages: Sequence[AttackStage] = ()
    plugin_stages: Sequence[AttackStage] = ()

    def filter_by_threat(self, threat: Threat) -> AttackSchedule:
        """Return a copy with only the stages whose attack supports `threat.norm`."""

        def filter_stages(stages: Sequence[AttackStage]) -> list[AttackStage]:
            return [stage for stage in stages if threat.norm in stage.attack_definition.norms]

        return AttackSchedule(
            filter_stages(self.initial_stages), filter_stages(self.repeated_stages), filter_stages(self.plugin_stages)
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the schedule to a dict with the JSON keys of the report format."""
        return {
            "opening": [stage.to_dict() for stage in self.initial_stages],
            "closing": [stage.to_dict() for stage in self.repeated_stages],
            "added": [stage.to_dict() for stage in self.plugin_stages],
        }
