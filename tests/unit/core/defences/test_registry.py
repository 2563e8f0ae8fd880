from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from hoplite_core.defences.base import Defence
from hoplite_core.defences.registry import load_defence_registry, parse_defences, restore_defences
from hoplite_core.errors import UsageError
from hoplite_core.threats import Threat
from hoplite_core.utils import plugins

L2_THREAT = Threat("l2", 1)
LINF_THREAT = Threat("linf", 0.1)


def test_parse_defences_converts_settings_and_sorts():
    defences = parse_defences("Crop:side=0.9:crops=3 + jpeg + adversarial-training: recipe = trades")
    assert list(defences.settings.items()) == [
        ("adversarial-training", {"recipe": "trades"}),
        ("jpeg", {"quality": 75}),
        ("crop", {"side": 0.9, "crops": 3}),
    ]
    assert defences.recipe == "trades"
    assert defences.view_count == 3


def test_restore_defences_preserves_settings():
    defences = parse_defences("crop:side=0.9:crops=3+jpeg+adversarial-training:recipe=trades")
    assert repr(restore_defences(defences.settings)) == repr(defences)
    assert repr(parse_defences("crop+jpeg+adversarial-training")) != repr(defences)


def test_parse_defences_expands_presets():
    assert parse_defences("auto").settings == {"adversarial-training": {"recipe": "stored"}}
    assert parse_defences("none").names == []


@pytest.mark.parametrize("spec", ["none", "ibp:bounds=crown-ibp+bit-depth", "jpeg:quality=5+crop:side=0.5:crops=3"])
def test_str_round_trips_spec(spec):
    assert str(parse_defences(spec)) == spec


@pytest.mark.parametrize(
    ("spec", "expected"),
    [("jpeg", ()), ("ibp", (LINF_THREAT,)), ("ibp+adversarial-training", (L2_THREAT, LINF_THREAT))],
)
def test_select_training_threats_returns_union(spec, expected):
    assert parse_defences(spec).select_training_threats([L2_THREAT, LINF_THREAT]) == expected


def test_select_training_threats_rejects_ibp_without_linf():
    with pytest.raises(UsageError, match=f"ibp .*Linf.*{L2_THREAT}"):
        parse_defences("ibp").select_training_threats([L2_THREAT])


def test_adaptive_attacks_are_deduplicated():
    attacks = parse_defences("jpeg+bit-depth+distillation").adaptive_attacks
    assert [attack.name for attack in attacks] == ["unscaled-logits", "soft-bpda"]


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        ("", "defence ''"),
        ("jpeg+", "defence ''"),
        ("jpeg,crop", "'jpeg,crop'.*adversarial-training"),
        ("jpeg+jpeg:quality=5", "jpeg .*more than once"),
        ("crop+none", r"'none'.*'crop\+none'"),
        ("ibp+jpeg", "ibp .* jpeg.*monotonic"),
        ("smoothing+ibp", "ibp .* smoothing"),
        ("crop+smoothing", "smoothing .* crop.*views"),
        ("mutation+smoothing", "smoothing .* mutation.*threshold"),
        ("jpeg:75", "'75'.*quality"),
        ("jpeg:quality=5:quality=6", "jpeg:quality .*more than once"),
        ("jpeg:quality=0.75", r"'0\.75'.*jpeg:quality"),
        ("jpeg:quality=0", "jpeg:quality .*1 and 100, got 0"),
        ("crop:side=nan", r"crop:side .*0\.3 and 0\.99, got nan"),
        ("adversarial-training:recipe=madry", "'madry'.*'stored', 'consistency'"),
    ],
)
def test_parse_defences_rejects_invalid_spec(spec, pattern):
    with pytest.raises(UsageError, match=pattern):
        parse_defences(spec)


def test_parse_defences_sorts_plugin_after_builtin(monkeypatch, request):
    @dataclass(frozen=True)
    class Blur(Defence):
        name = "example-blur"
        radius: float = 1.0

    entry_point = SimpleNamespace(name="example-blur", value="blur:Blur", load=lambda: Blur)
    monkeypatch.setattr(plugins, "entry_points", lambda group: [entry_point] if group == "hoplite.defences" else [])
    load_defence_registry.cache_clear()
    request.addfinalizer(load_defence_registry.cache_clear)
    assert list(parse_defences("example-blur:radius=2+crop"))[1] == Blur(2.0)
