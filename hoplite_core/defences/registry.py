"""The registry of built-in and plug-in defences, and the parser of specifications such as `jpeg:quality=60+crop`."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from importlib.metadata import EntryPoint
from typing import Any, get_type_hints

from hoplite_core.defences.adversarial_training import AdversarialTraining
from hoplite_core.defences.auxiliary_network import AuxiliaryNetwork
from hoplite_core.defences.base import Defence, DefenceSet
from hoplite_core.defences.bit_depth import BitDepth
from hoplite_core.defences.crop import Crop
from hoplite_core.defences.defense_gan import DefenseGan
from hoplite_core.defences.distillation import Distillation
from hoplite_core.defences.ibp import Ibp
from hoplite_core.defences.inpainting import Inpainting
from hoplite_core.defences.input_gradient import InputGradient
from hoplite_core.defences.jpeg import Jpeg
from hoplite_core.defences.lipschitz import Lipschitz
from hoplite_core.defences.mutation import Mutation
from hoplite_core.defences.prototype_conformity import PrototypeConformity
from hoplite_core.defences.siamese import Siamese
from hoplite_core.defences.smoothing import Smoothing
from hoplite_core.defences.statistical import Statistical
from hoplite_core.defences.trapdoor import Trapdoor
from hoplite_core.errors import UsageError
from hoplite_core.utils.plugins import load_plugins

# Input transformations run in this order. Noise is first, so that its certificate covers the others. Those that round
# or compare precede Defense-GAN and cropping, whose least significant bits differ between runtimes.
BUILTIN_DEFENCES: tuple[type[Defence], ...] = (
    AdversarialTraining,
    Ibp,
    Distillation,
    InputGradient,
    Lipschitz,
    PrototypeConformity,
    Smoothing,
    Inpainting,
    Jpeg,
    BitDepth,
    DefenseGan,
    Crop,
    Statistical,
    AuxiliaryNetwork,
    Mutation,
    Siamese,
    Trapdoor,
)
DEFAULT_DEFENCES = DefenceSet(AdversarialTraining())
"""The defences that `auto` starts from."""


@cache
def load_defence_registry() -> Mapping[str, type[Defence]]:
    """Return the built-in defences, followed by the plug-ins in the entry point group `hoplite.defences`, by name.

    Raises:
        HopliteError: A plug-in fails to load or has the name of a built-in defence.
    """
    builtin_defences = {defence_class.name: defence_class for defence_class in BUILTIN_DEFENCES}
    plugins = load_plugins("hoplite.defences", builtin_names=builtin_defences, get_name=_get_plugin_name)
    return builtin_defences | plugins


def get_defence_class(name: str) -> type[Defence]:
    """Return the defence called `name`, or raise `UsageError`."""
    registry = load_defence_registry()
    if name not in registry:
        raise UsageError(f"Unknown defence {name!r}. Choose from: {', '.join(registry)}.")
    return registry[name]


def combine_defences(*defences: Defence) -> DefenceSet:
    """Return `defences` as a set, sorted into the order in which they run."""
    names = list(load_defence_registry())
    return DefenceSet(*sorted(defences, key=lambda defence: names.index(defence.name)))


def parse_defences(spec: str) -> DefenceSet:
    """Parse the defence specification `spec` into a `DefenceSet`.

    Args:
        spec: `auto`, `none`, or names joined by `+`, each followed by any number of `:setting=value`.

    Raises:
        UsageError: A name, setting or value is invalid, or two of the defences are incompatible.
    """
    presets = {"auto": DEFAULT_DEFENCES, "none": DefenceSet()}
    terms = [term.strip() for term in spec.lower().split("+")]
    preset_name = next((term for term in terms if term in presets), None)
    if preset_name is None:
        return combine_defences(*map(_parse_defence, terms))
    if len(terms) > 1:
        raise UsageError(f"{preset_name!r} cannot be combined with other defences, got {spec!r}. List each by name.")
    return presets[preset_name]


def restore_defences(settings: Mapping[str, Mapping[str, Any]]) -> DefenceSet:
    """Rebuild a `DefenceSet` from `settings`, the value of `DefenceSet.settings` that weights and manifests store."""
    return combine_defences(*(get_defence_class(name)(**values) for name, values in settings.items()))


def _get_plugin_name(entry_point: EntryPoint, plugin: object) -> str:
    if not (isinstance(plugin, type) and issubclass(plugin, Defence)):
        raise TypeError(f"expected a subclass of Defence, got {plugin!r}")
    return plugin.name


def _parse_defence(term: str) -> Defence:
    from pydantic import TypeAdapter, ValidationError  # imported lazily, so that training needs only torch

    name, *assignments = map(str.strip, term.split(":"))
    defence_class = get_defence_class(name)
    setting_types = {field.name: get_type_hints(defence_class)[field.name] for field in fields(defence_class)}
    settings = {}
    for assignment in assignments:
        setting, _, value = map(str.strip, assignment.partition("="))
        if setting not in setting_types:
            raise UsageError(f"Unknown setting {setting!r} of {name}. Choose from: {', '.join(setting_types)}.")
        if setting in settings:
            raise UsageError(f"{name}:{setting} is set more than once. Remove the duplicate.")
        try:
            settings[setting] = TypeAdapter(setting_types[setting]).validate_python(value)
        except ValidationError as error:
            raise UsageError(f"Invalid value {value!r} for {name}:{setting}. {error.errors()[0]['msg']}.") from None
    return defence_class(**settings)
