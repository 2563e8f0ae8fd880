"""The immutable inputs of one run, which every stage receives."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hoplite_core.attacks.arsenal import get_attack, list_plugin_attacks
from hoplite_core.datasets.dataset import Dataset
from hoplite_core.delivery.repository.ledger import Ledger, Release, select_champion
from hoplite_core.errors import HopliteError
from hoplite_core.images.pixel_ranges import are_ranges_equivalent
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.lifecycle.history import RunHistory
from hoplite_core.models.pretrained import PretrainedModelInfo
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import is_file
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import LINEAGE_FILE, WEIGHTS_FILE, RunDirectory
from hoplite_core.workspace.settings import HopliteSettings

if TYPE_CHECKING:
    from hoplite_core.defences.base import DefenceSet


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """One hoplite's settings and releases, resolved once at the start of its run. No property does I/O.

    Attributes:
        workspace: The provider's workspace.
        name: The hoplite's name.
        settings: The hoplite's table of hoplite.toml, with the budget of this run.
        run_id: The ID of the cycle that started the run. For a resumed run, this is an earlier cycle.
        log_path: The log of the current cycle.
        seed: The seed of every stage.
        from_scratch: Whether the champion's weights must not be used.
        threats: The declared threats, without duplicates.
        plugin_attacks: The plug-in attacks that support those threats, as `NAME` or `NAME (revision N)`.
        defences: The parsed setting `defences`.
        pretrained: The model that the hoplite was added with, if any.
        releases: The ledger's releases at the start of the run. One may be approved or withdrawn at any time.
        poisoned_image_count: How many of the champion's training images are known as poison.
    """

    workspace: Workspace
    name: str
    settings: HopliteSettings
    run_id: str
    log_path: Path
    seed: int
    from_scratch: bool
    threats: Sequence[Threat]
    plugin_attacks: Sequence[str]
    defences: DefenceSet
    pretrained: PretrainedModelInfo | None
    releases: Sequence[Release]
    poisoned_image_count: int = 0

    @classmethod
    def create(
        cls, workspace: Workspace, name: str, settings: HopliteSettings, cycle_id: str, from_scratch: bool = False
    ) -> RunContext:
        """Read the history, the ledger and the pretrained model's metadata, and resolve the settings."""
        from hoplite_core.defences.registry import parse_defences  # imports torch

        threats = list(dict.fromkeys(threat.to_threat() for threat in settings.threats))
        return cls(
            workspace=workspace,
            name=name,
            settings=settings,
            run_id=cycle_id,
            log_path=workspace.get_log_file(cycle_id),
            # Each run has a new seed. Otherwise a refused or diverged challenger would be trained again identically.
            seed=settings.seed + RunHistory.read(workspace.get_history_file(name)).run_count,
            from_scratch=from_scratch,
            threats=threats,
            plugin_attacks=_describe_plugin_attacks(threats),
            defences=parse_defences(settings.defences),
            pretrained=read_pretrained_info(workspace, settings),
            releases=Ledger(workspace.ledger_file).list_releases(name),
        )

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.workspace.get_run_directory(self.name, self.run_id))

    @property
    def preprocessing(self) -> ResizeAndCrop | None:
        return self.pretrained.resize_and_crop if self.pretrained else None

    @property
    def champion(self) -> Release | None:
        return select_champion(self.releases)

    @property
    def champion_number(self) -> int | None:
        return self.champion.number if self.champion else None

    @property
    def poison_reason(self) -> str | None:
        """Why the champion must be replaced, if it trained on known poison."""
        count = self.poisoned_image_count
        if not (self.champion and count):
            return None
        noun = "image" if count == 1 else "images"
        return f"release {self.champion.number} trained on {count:,} {noun} now known as poison"

    def with_budget(self, budget_s: float) -> RunContext:
        """Return a copy whose training budget is `budget_s`."""
        return replace(self, settings=self.settings.model_copy(update={"budget": budget_s}))

    def get_compatible_champion(self, dataset: Dataset) -> Release | None:
        """Return the champion if it has the classes and the input format of `dataset`."""
        champion = self.champion
        if champion and tuple(champion.manifest.classes) == dataset.classes and self.has_same_input(champion, dataset):
            return champion
        return None

    def get_warm_start_release(self, dataset: Dataset) -> Release | None:
        """Return the release whose weights this run may use: the compatible champion, unless `from_scratch` is set."""
        return None if self.from_scratch else self.get_compatible_champion(dataset)

    def has_same_input(self, release: Release, dataset: Dataset) -> bool:
        """Return whether `release` preprocesses images as `dataset` was preprocessed."""
        manifest = release.manifest
        return (
            manifest.shape == dataset.shape
            and manifest.framing == self.preprocessing
            and are_ranges_equivalent(manifest.pixel_ranges, dataset.pixel_ranges)
        )

    def get_release_directory(self, release: Release) -> RunDirectory:
        return RunDirectory(self.workspace.get_run_directory(self.name, release.record.run_id))

    def read_weights(self, release: Release) -> bytes:
        """Return the serialized classifier of `release`, verified against the ledger's SHA-256."""
        return self._read_verified_file(
            release, WEIGHTS_FILE, release.record.weights_sha256, "the registry or a backup"
        )

    def read_lineage(self, release: Release) -> bytes:
        """Return the serialized training lineage of `release`, verified against the ledger's SHA-256."""
        return self._read_verified_file(release, LINEAGE_FILE, release.record.lineage_sha256, "a backup")

    def _read_verified_file(self, release: Release, file_name: str, sha256: str, restore_source: str) -> bytes:
        path = self.get_release_directory(release) / file_name
        if is_file(path):
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() == sha256:
                return content
        raise HopliteError(
            f"{path} is missing or does not match the SHA-256 of release {release.number}. Restore it from "
            f"{restore_source}, or run `hoplite withdraw {self.name} {release.number}`."
        )


def read_pretrained_info(workspace: Workspace, settings: HopliteSettings) -> PretrainedModelInfo | None:
    """Return the metadata of the model that the hoplite was added with, or None if it has no such model."""
    if not settings.pretrained_directory:
        return None
    return PretrainedModelInfo.read(workspace.root / settings.pretrained_directory)


def _describe_plugin_attacks(threats: Sequence[Threat]) -> list[str]:
    revisions = {name: get_attack(name).revision for threat in threats for name in list_plugin_attacks(threat.norm)}
    return [name if revision == 1 else f"{name} (revision {revision})" for name, revision in revisions.items()]
