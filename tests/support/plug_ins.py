"""A plug-in package with an attack, and with a defence that makes training diverge."""

from tests.support.datasets import write_source

_CODE = b"""
from dataclasses import dataclass
from hoplite_core.attacks.arsenal import Attack

GLARE = Attack("hoplite_core.attacks.fgsm:bim", ("linf",))


def __getattr__(name):
    if name != "Wreck":
        raise AttributeError(name)
    from hoplite_core.defences.base import Defence, Penalty

    class NotANumber(Penalty):
        def loss(self, model, lesson, seen):
            return seen.logits.sum() * (float("nan") if lesson.progress > 0.5 else 0)

    @dataclass(frozen=True)
    class Wreck(Defence):
        name = "wreck"
        adaptive_attacks = ()

        def build(self, model):
            return NotANumber()

    return Wreck
"""


def install_plug_in(directory, kind="attacks"):
    """Write a plug-in distribution with one `hoplite.{kind}` entry point to `directory`, a PYTHONPATH entry."""
    entry_point = {"attacks": "glare = glaring:GLARE", "defences": "wreck = glaring:Wreck"}[kind]
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: glaring\nVersion: 1.0\n",
        "entry_points.txt": f"[hoplite.{kind}]\n{entry_point}\n",
    }
    write_source(
        directory,
        {"glaring.py": _CODE} | {f"glaring-1.0.dist-info/{name}": text.encode() for name, text in files.items()},
    )
