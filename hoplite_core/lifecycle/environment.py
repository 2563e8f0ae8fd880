"""The software that must be identical on the driver and every Ray worker, so that results do not depend on the node."""

import hashlib
import socket
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points, version
from importlib.resources import files
from pathlib import Path

from hoplite_core.errors import HopliteError

_WORKER_PACKAGES = ("hoplite_core", "hoplite_tasks")
_PLUGIN_GROUPS = ("hoplite.attacks", "hoplite.defences")


@dataclass(frozen=True)
class EnvironmentFingerprint:
    """The versions of Hoplite, torch and the plug-ins in one Python environment."""

    hoplite_version: str
    source_hash: str  # two checkouts may have the same version
    torch_version: str  # major and minor only, since CPU and GPU builds may differ in the rest
    plugins: tuple[str, ...]  # "NAME VERSION", sorted

    @classmethod
    @cache
    def collect(cls) -> EnvironmentFingerprint:
        """Return the fingerprint of this process's environment."""
        return cls(
            hoplite_version=version("hoplite-antivirus"),
            source_hash=_compute_source_hash(),
            torch_version=".".join(version("torch").split(".")[:2]),
            plugins=_list_plugins(),
        )

    def __str__(self) -> str:
        plugins = ", ".join(self.plugins) or "none"
        details = f"source {self.source_hash}; torch {self.torch_version}; plug-ins: {plugins}"
        return f"Hoplite {self.hoplite_version} ({details})"

    def check_matches(self, driver: EnvironmentFingerprint) -> None:
        """Raise `HopliteError` if this worker's fingerprint differs from `driver`."""
        if self != driver:
            raise HopliteError(
                f"The Ray worker on {socket.gethostname()} has {self}, but the driver has {driver}. "
                "Install the same versions on both."
            )


def _compute_source_hash() -> str:
    digest = hashlib.sha256()
    for package in _WORKER_PACKAGES:
        for path in sorted(Path(str(files(package))).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _list_plugins() -> tuple[str, ...]:
    plugins = [entry_point for group in _PLUGIN_GROUPS for entry_point in entry_points(group=group)]
    return tuple(sorted(f"{plugin.name} {plugin.dist.version if plugin.dist else ''}" for plugin in plugins))
