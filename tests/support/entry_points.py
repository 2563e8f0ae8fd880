"""Registration of plug-ins in the test process, without installing a package."""

from importlib.metadata import EntryPoint

import pytest

from hoplite_core.attacks.arsenal import get_attack_registry
from hoplite_core.utils import plugins


@pytest.fixture
def register_attack(monkeypatch):
    """A function that makes `module:attribute` the only attack plug-in, until the test ends."""

    def register_entry_point(name, value):
        entry_point = EntryPoint(name, value, "hoplite.attacks")
        monkeypatch.setattr(plugins, "entry_points", lambda group: [entry_point] if group == entry_point.group else [])
        get_attack_registry.cache_clear()

    yield register_entry_point
    get_attack_registry.cache_clear()


@pytest.fixture
def install_entry_points(tmp_path, monkeypatch):
    """A function that installs entry points, given by group and name, from a distribution in `tmp_path`."""

    def install_distribution(entry_points_by_group):
        lines = []
        for group, entry_points in entry_points_by_group.items():
            lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entry_points.items())]
        distribution = tmp_path / "example-1.0.dist-info"
        distribution.mkdir()
        (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
        (distribution / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        _clear_registries()

    yield install_distribution
    _clear_registries()


def _clear_registries():
    from hoplite_core.defences.registry import load_defence_registry  # imported lazily, because it imports torch

    get_attack_registry.cache_clear()
    load_defence_registry.cache_clear()
