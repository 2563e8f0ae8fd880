"""The data behind `hoplite list`: the installed, licensed and listed hoplites, as of the store's last refresh."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date

from hoplite_core.delivery.client.state import CatalogueCache, ClientState, InstallSummary
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats.package import Manifest
from hoplite_core.errors import VerificationError


@dataclass(frozen=True)
class CatalogueItem:
    """What a consumer knows about one hoplite.

    Attributes:
        summary: Its installation status.
        licensed: Whether the consumer's licence covers it.
        listed: Whether it is in the public catalogue.
        until: The last day of the licence, or None if the licence does not expire.
        releases: The manifests of its known releases that are not withdrawn, newest first.
    """

    summary: InstallSummary
    licensed: bool
    listed: bool
    until: date | None
    releases: list[Manifest]

    @property
    def newest_release(self) -> Manifest | None:
        return self.releases[0] if self.releases else None


def list_catalogue_items(store: ClientStore) -> list[CatalogueItem]:
    """Return an item for each installed, licensed or listed hoplite, sorted by name.

    Reads only `store`, with no network request.
    """
    state = store.read_state()
    cache = store.read_catalogue_cache()
    return [_build_item(store, state, cache, name) for name in sorted({*state.list_names(), *cache.listed})]


def _build_item(store: ClientStore, state: ClientState, cache: CatalogueCache, name: str) -> CatalogueItem:
    entitlement = state.get_entitlement(name)
    listed_manifest = cache.listed.get(name)
    cached_manifests = [listed_manifest] if listed_manifest else []
    cached_manifests += cache.licensed.get(name, [])
    manifest_by_release = {
        manifest.release: manifest for manifest in cached_manifests if manifest.release not in entitlement.withdrawn
    }
    usable_targets = state.list_usable_targets(name)
    if usable_targets and usable_targets[0].release not in manifest_by_release:
        with suppress(VerificationError):  # a damaged package must not fail the whole listing
            manifest_by_release[usable_targets[0].release] = store.read_package(name, usable_targets[0]).manifest

    summary = state.summarize_installation(name)
    if listed_manifest and entitlement.lapsed:
        summary = replace(summary, latest=listed_manifest.release)
    return CatalogueItem(
        summary=summary,
        licensed=not entitlement.lapsed,
        listed=listed_manifest is not None,
        until=entitlement.expires.date() if entitlement.expires else None,
        releases=[manifest_by_release[release] for release in sorted(manifest_by_release, reverse=True)],
    )
