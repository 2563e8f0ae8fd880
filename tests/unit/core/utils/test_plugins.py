"""The entry-point loader, through the attack and defence registries."""

from dataclasses import dataclass
from importlib.metadata import EntryPoint

import pytest

from hoplite_core.attacks.arsenal import Attack, get_attack_registry
from hoplite_core.defences.base import Defence
from hoplite_core.defences.registry import load_defence_registry
from hoplite_core.errors import HopliteError
from hoplite_core.utils import plugins

ATTACK = Attack("hoplite_core.attacks.fgsm:bim", ("linf",))
NOT_A_PLUGIN = 42
REGISTRIES = {"hoplite.attacks": get_attack_registry, "hoplite.defences": load_defence_registry}


@dataclass(frozen=True)
class ShadowingDefence(Defence):
    name = "jpeg"


def load_registry(monkeypatch, entry_point):
    monkeypatch.setattr(plugins, "entry_points", lambda group: [entry_point] if group == entry_point.group else [])
    return REGISTRIES[entry_point.group].__wrapped__()  # bypasses the cache, which other tests share


@pytest.mark.parametrize("group", REGISTRIES)
@pytest.mark.parametrize(
    ("value", "cause_type"), [("absent:PLUGIN", ModuleNotFoundError), (f"{__name__}:NOT_A_PLUGIN", TypeError)]
)
def test_load_plugins_rejects_invalid_plugin(monkeypatch, group, value, cause_type):
    with pytest.raises(HopliteError, match=f"'custom'.*{value}") as raised:
        load_registry(monkeypatch, EntryPoint("custom", value, group))
    assert isinstance(raised.value.__cause__, cause_type)


@pytest.mark.parametrize(
    ("entry_point", "builtin_name"),
    [
        (EntryPoint("pgd", f"{__name__}:ATTACK", "hoplite.attacks"), "pgd"),
        (EntryPoint("custom", f"{__name__}:ShadowingDefence", "hoplite.defences"), "jpeg"),
    ],
)
def test_load_plugins_rejects_builtin_name(monkeypatch, entry_point, builtin_name):
    with pytest.raises(HopliteError, match=f"built-in name '{builtin_name}'"):
        load_registry(monkeypatch, entry_point)
