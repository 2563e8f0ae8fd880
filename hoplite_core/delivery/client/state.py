"""The consumer's state: the last verified licence and the installed releases. This module does no I/O."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from hoplite_core.delivery.formats.metadata import Entitlement, Licence, ReleaseTarget
from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.utils.schema import VersionedDocument

STALE_AFTER = timedelta(hours=48)


class InstallStatus(StrEnum):
    """The status of one hoplite on a consumer's machine. The values appear in `--json` output and in metrics."""

    CURRENT = "current"
    PINNED = "pinned"
    OUTDATED = "outdated"
    WITHDRAWN = "withdrawn"
    STALE = "stale"
    UNLICENSED = "unlicensed"
    NOT_INSTALLED = "not installed"
    NOT_RELEASED = "not released"


@dataclass(frozen=True)
class InstallSummary:
    """The installed and the latest release number of one hoplite, and its status."""

    name: str
    installed: int | None
    latest: int | None
    status: InstallStatus

    @property
    def is_healthy(self) -> bool:
        return self.status in (InstallStatus.CURRENT, InstallStatus.PINNED)


class CatalogueCache(VersionedDocument):
    """The manifests from the last catalogue and release indexes that were fetched. It contains no keys."""

    listed: dict[str, Manifest] = Field(default_factory=dict)
    licensed: dict[str, list[Manifest]] = Field(default_factory=dict)


class ClientState(VersionedDocument):
    """The content of state.json. It is one immutable document, so that every update is atomic."""

    licence: Licence | None = None
    installed: dict[str, Annotated[list[ReleaseTarget], Field(min_length=1)]] = Field(default_factory=dict)
    """For each hoplite, the active release and then the previous one."""
    pinned: list[str] = Field(default_factory=list)
    """The hoplites whose active release is pinned."""
    withdrawn_hashes: Annotated[list[str], Field(alias="recalled")] = Field(default_factory=list)
    """The SHA-256 of each withdrawn package that was installed or offered here.

    Release numbers are not enough: a provider that restores an old backup loses withdrawals and reuses numbers.
    """
    warnings: dict[str, list[str]] = Field(default_factory=dict)
    """The manifest's warnings by the SHA-256 of each installed package, so that showing them decrypts nothing."""

    def list_names(self) -> list[str]:
        """Return the sorted names of the hoplites that are installed or in the licence."""
        return sorted({*self.installed, *self._entitlements})

    def get_entitlement(self, name: str) -> Entitlement:
        """Return the licence's entry for `name`, or a lapsed one if there is none."""
        return self._entitlements.get(name) or Entitlement(lapsed=True)

    def get_current_targets(self) -> dict[str, ReleaseTarget]:
        """Return the release that the licence offers for each hoplite that has one."""
        return {
            name: entitlement.current for name, entitlement in sorted(self._entitlements.items()) if entitlement.current
        }

    def list_usable_targets(self, name: str) -> list[ReleaseTarget]:
        """Return the installed releases of `name` that are not withdrawn, most recently installed first."""
        return [target for target in self.installed.get(name, ()) if not self.is_withdrawn(name, target)]

    def is_withdrawn(self, name: str, target: ReleaseTarget) -> bool:
        return target.sha256 in self.withdrawn_hashes or target.release in self.get_entitlement(name).withdrawn

    def summarize_installation(self, name: str) -> InstallSummary:
        installed = self.installed[name][0] if name in self.installed else None
        latest = self.get_entitlement(name).current
        return InstallSummary(
            name=name,
            installed=installed.release if installed else None,
            latest=latest.release if latest else None,
            status=self._get_status(name, installed),
        )

    def with_licence(self, licence: Licence | None, published_withdrawn_hashes: Collection[str] = ()) -> ClientState:
        """Return the state after a refresh. A package that was ever seen to be withdrawn is never offered again.

        Args:
            licence: The fetched licence, or None if the bucket has none for this consumer.
            published_withdrawn_hashes: The withdrawn packages of hoplites that the provider has removed.
        """
        entitlements = dict(licence.hoplites) if licence else {}
        known_targets = list(self.get_current_targets().items())
        known_targets += [(name, target) for name, targets in self.installed.items() for target in targets]
        withdrawn_hashes = set(self.withdrawn_hashes)
        for name, target in known_targets:
            withdrawn_numbers = entitlements.get(name, Entitlement()).withdrawn
            if target.sha256 in published_withdrawn_hashes or target.release in withdrawn_numbers:
                withdrawn_hashes.add(target.sha256)
        for name, entitlement in entitlements.items():
            if entitlement.current and entitlement.current.sha256 in withdrawn_hashes:
                entitlements[name] = entitlement.model_copy(update={"current": None})
        newest_licence = licence or self.licence
        new_licence = Licence(issued=newest_licence.issued, hoplites=entitlements) if newest_licence else None
        return self.model_copy(update={"licence": new_licence, "withdrawn_hashes": sorted(withdrawn_hashes)})

    def with_installed_release(self, name: str, target: ReleaseTarget, *, pinned: bool = False) -> ClientState:
        """Return the state with `target` active. One previous release is kept as a fallback."""
        previous_targets = [other for other in self.list_usable_targets(name) if other != target]
        state = self.without_hoplite(name)
        installed = state.installed | {name: [target, *previous_targets[:1]]}
        pinned_names = [*state.pinned, name] if pinned else state.pinned
        return self.model_copy(update={"installed": installed, "pinned": pinned_names})

    def with_warnings(self, target: ReleaseTarget, warnings: list[str]) -> ClientState:
        """Return the state with `warnings` recorded for `target`, and no warnings for packages not installed."""
        installed_hashes = {installed.sha256 for targets in self.installed.values() for installed in targets}
        retained = {sha256: messages for sha256, messages in self.warnings.items() if sha256 in installed_hashes}
        return self.model_copy(update={"warnings": retained | {target.sha256: warnings}})

    def without_hoplite(self, name: str) -> ClientState:
        """Return the state with the hoplite `name` neither installed nor pinned."""
        installed = {other: targets for other, targets in self.installed.items() if other != name}
        pinned_names = [other for other in self.pinned if other != name]
        return self.model_copy(update={"installed": installed, "pinned": pinned_names})

    @property
    def _entitlements(self) -> dict[str, Entitlement]:
        return self.licence.hoplites if self.licence else {}

    def _get_status(self, name: str, installed: ReleaseTarget | None) -> InstallStatus:
        entitlement = self.get_entitlement(name)
        is_pinned = name in self.pinned
        if installed and self.is_withdrawn(name, installed):
            return InstallStatus.WITHDRAWN
        if entitlement.lapsed or self.licence is None:
            return InstallStatus.UNLICENSED
        if installed is None:
            return InstallStatus.NOT_INSTALLED if entitlement.current else InstallStatus.NOT_RELEASED
        if entitlement.current not in (installed, None) and not is_pinned:
            return InstallStatus.OUTDATED
        if datetime.now(UTC) - self.licence.issued > STALE_AFTER:
            return InstallStatus.STALE
        return InstallStatus.PINNED if is_pinned else InstallStatus.CURRENT
