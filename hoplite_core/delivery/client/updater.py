"""The consumer's update workflow: subscribing to a provider, and installing its releases.

A pull has four steps:

1. `TufClient` refreshes the TUF metadata, and the licence is recorded in the store's state.
2. `TufClient.download_package` downloads each package that is not installed, and checks its signed hash.
3. `verify_package` decrypts it in memory and runs its canary.
4. The package is written, and then the state. Replacing state.json commits the update, so an interrupted pull leaves
   the previous release in use.

Example:
    store = ClientStore.from_path()
    store.ensure_key()
    subscribe_to_provider(store, Invitation.read(Path("acme.json")))
    pull_releases(store)
    model = store.load_model("signs")
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hoplite_core.delivery.client.state import CatalogueCache, ClientState
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.client.tuf_client import TufClient, delete_cached_metadata
from hoplite_core.delivery.client.verification import verify_package
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.formats.metadata import ReleaseTarget
from hoplite_core.delivery.formats.roots import verify_root
from hoplite_core.errors import BucketError, HopliteError, NotLicensedError, UpdateWarning, VerificationError
from hoplite_core.storage.base import BucketAddress
from hoplite_core.utils.filesystem import TEMPORARY_FILE_PATTERN, exists, iter_matching_paths, write_atomically

_PACKAGE_FILE_PATTERN = "[0-9a-f]" * 64 + ".age"


def subscribe_to_provider(store: ClientStore, invitation: Invitation, *, replace: bool = False) -> None:
    """Trust the provider of `invitation`. This does not contact the bucket.

    A new invitation from the current provider changes only how the bucket is accessed, and not the trusted root.

    Args:
        store: The consumer's store, which must have a key.
        invitation: The provider's invitation.
        replace: Trust the invitation's root even if it differs from the current one. The installed models and the
            metadata of the previous subscription are then deleted.

    Raises:
        VerificationError: The invitation is damaged.
        NotLicensedError: The invitation's credentials are encrypted to another key.
        HopliteError: The store is subscribed to another provider, and `replace` is False.
    """
    if verify_root(invitation.root.encode()) is None:
        raise VerificationError("The root in the invitation is damaged. Ask the provider to send the invitation again.")
    public_key = store.read_public_key()
    if invitation.credentials and invitation.public_key != public_key:
        raise NotLicensedError(
            f"The invitation is encrypted to another key. Ask the provider for an invitation for {public_key}."
        )
    invitation.decrypt_credentials(store.read_secret_key())  # fail before anything is changed
    with store.lock():
        current = Invitation.read(store.invitation_file) if exists(store.invitation_file) else invitation
        if replace and current.root != invitation.root:
            store.write_state(ClientState())
            store.catalogue_cache_file.unlink(missing_ok=True)
            delete_cached_metadata(store)
            _delete_unused_files(store)
        elif current.provider == invitation.provider:
            invitation = invitation.model_copy(update={"root": current.root})
        else:
            raise HopliteError(
                f"{store.directory} is subscribed to another provider. Set HOPLITE_HOME to another directory, "
                "or pass --replace to delete that subscription and its models."
            )
        write_atomically(store.invitation_file, invitation.to_bytes(), private=True)


def subscribe_from_file(
    store: ClientStore, path: Path, *, mirror_url: str | None = None, replace: bool = False
) -> Invitation:
    """Call `subscribe_to_provider` with the invitation in `path`, and return that invitation.

    `mirror_url` replaces its bucket address. An invitation to the catalogue needs no prior key, so one is generated.
    An invitation for another key gives an `UpdateWarning`.
    """
    invitation = Invitation.read(path)
    public_key = store.read_public_key() if invitation.public_key else store.ensure_key()
    if mirror_url is not None:
        invitation = invitation.model_copy(update={"bucket": BucketAddress.from_mirror_url(mirror_url)})
    subscribe_to_provider(store, invitation, replace=replace)
    if invitation.public_key not in (None, public_key):
        message = f"The invitation was made for another key. Ask the provider to grant a licence to {public_key}."
        warnings.warn(message, UpdateWarning, stacklevel=2)
    return invitation


def refresh_licence(store: ClientStore) -> None:
    """Record the current licence and withdrawals in `store`, without installing anything.

    Raises:
        NotLicensedError: The bucket has no licence for the store's key.
    """
    with _lock_and_refresh_store(store):
        pass


def refresh_catalogue(store: ClientStore) -> None:
    """Record the current licence, if any, in `store`, and cache the manifests of the listed and licensed hoplites."""
    with _lock_and_refresh_store(store, require_licence=False) as client:
        licensed = {
            name: [entry.manifest for entry in client.fetch_release_index(name, target).entries]
            for name, target in store.read_state().get_current_targets().items()
        }
        cache = CatalogueCache(listed=client.fetch_catalogue().hoplites, licensed=licensed)
        write_atomically(store.catalogue_cache_file, cache.to_bytes(), private=True)


def try_refresh_store(store: ClientStore, refresh: Callable[[ClientStore], None]) -> HopliteError | None:
    """Call `refresh` and return its error, so that the caller can show the last known state.

    The error is raised instead if the store has no earlier state to show.
    """
    try:
        refresh(store)
    except HopliteError as error:
        if not store.read_state().list_names():
            raise
        return error
    return None


def pull_releases(store: ClientStore, names: Sequence[str] = ()) -> list[str]:
    """Install the current or pinned release of each hoplite.

    A hoplite that fails keeps its installed release and does not stop the others. The errors are raised together at
    the end, with the type of the first.

    Args:
        store: A subscribed store.
        names: The hoplites to update. By default, all for which the licence offers a release.

    Returns:
        The names of the hoplites whose installation changed.

    Raises:
        BucketError: The bucket cannot be read.
        VerificationError: The metadata or a package fails verification.
        NotLicensedError: The licence has ended, or offers no release of one of `names`.
    """
    changed_names = []
    errors: list[HopliteError] = []
    with _lock_and_refresh_store(store) as client:
        state = store.read_state()
        known_names = state.list_names()
        if not names and known_names and all(state.get_entitlement(name).lapsed for name in known_names):
            raise NotLicensedError("Your licence has ended. Installed models still work; ask the provider to renew it.")
        for name in names or state.get_current_targets():
            try:
                if _update_hoplite(store, client, name):
                    changed_names.append(name)
            except (VerificationError, NotLicensedError, BucketError) as error:
                errors.append(error)
        _delete_unused_files(store)
    if errors:
        raise type(errors[0])(" ".join(map(str, errors))) from errors[0]
    return changed_names


def pin_release(store: ClientStore, name: str, release: int | None = None) -> int:
    """Keep using `release`, by default the active one, until it is unpinned or withdrawn. Return its number.

    The bucket is contacted only if that release is not installed.

    Raises:
        HopliteError: The release is withdrawn or is not available.
    """
    with store.lock():
        state = store.read_state()
        release = release or store.get_active_target(state, name).release
        if release in state.get_entitlement(name).withdrawn:
            raise HopliteError(f"The provider withdrew release {release} of {name!r}. Pin another release.")
        for target in state.list_usable_targets(name):
            if target.release == release and store.read_ciphertext(target):
                store.write_state(state.with_installed_release(name, target, pinned=True))
                return release
    with _lock_and_refresh_store(store) as client:
        target = _find_release_target(store.read_state(), client, name, release)
        _install_release(store, client, name, target, pinned=True)
        _delete_unused_files(store)
    return release


def unpin_release(store: ClientStore, name: str) -> None:
    """Let the next pull update the hoplite `name`. Raise `HopliteError` if `name` is not installed."""
    with store.lock():
        state = store.read_state()
        target = store.get_installed_targets(state, name)[0]
        store.write_state(state.with_installed_release(name, target, pinned=False))


def uninstall_hoplite(store: ClientStore, name: str, *, missing_ok: bool = True) -> None:
    """Delete the packages of the hoplite `name`. Unless `missing_ok`, raise `HopliteError` if there are none."""
    if not missing_ok:
        store.get_installed_targets(store.read_state(), name)
    with store.lock():
        store.write_state(store.read_state().without_hoplite(name))
        _delete_unused_files(store)


@contextmanager
def _lock_and_refresh_store(store: ClientStore, *, require_licence: bool = True) -> Iterator[TufClient]:
    """Lock `store`, verify the bucket's newest metadata, record the licence, and yield the client."""
    if not exists(store.invitation_file):
        raise HopliteError(
            f"{store.directory} has no subscription. Run `hoplite subscribe FILE` with the provider's invitation."
        )
    with store.lock():
        client = TufClient(store)
        state = store.read_state()
        licence = client.fetch_licence()
        new_state = state.with_licence(licence, client.fetch_withdrawn_hashes())
        if new_state != state:
            store.write_state(new_state)
        if require_licence and licence is None:
            raise NotLicensedError(
                f"There is no licence for your key. Ask the provider to grant one to {client.public_key}."
            )
        yield client


def _update_hoplite(store: ClientStore, client: TufClient, name: str) -> bool:
    """Install the pinned release of `name`, or else the current release. Return whether the installation changed."""
    state = store.read_state()
    pinned_target = state.installed[name][0] if name in state.pinned else None
    if pinned_target and not state.is_withdrawn(name, pinned_target):
        return _install_release(store, client, name, pinned_target, pinned=True)
    has_changed = _install_release(store, client, name, _require_current_target(state, name), pinned=False)
    if pinned_target:
        message = f"The provider withdrew release {pinned_target.release} of {name!r}, so it is no longer pinned."
        warnings.warn(message, UpdateWarning, stacklevel=3)
    return has_changed


def _install_release(store: ClientStore, client: TufClient, name: str, target: ReleaseTarget, *, pinned: bool) -> bool:
    """Verify `target` and make it the active release. Return False if it is already active and intact."""
    state = store.read_state()
    stored_ciphertext = store.read_ciphertext(target)
    is_active = name in state.installed and state.installed[name][0] == target
    if stored_ciphertext and is_active and pinned == (name in state.pinned):
        return False
    ciphertext = stored_ciphertext or client.download_package(name, target)
    package = verify_package(ciphertext, name, target)
    write_atomically(store.get_package_file(target), ciphertext)
    new_state = state.with_installed_release(name, target, pinned=pinned).with_warnings(
        target, package.manifest.warnings
    )
    store.write_state(new_state)
    return True


def _require_current_target(state: ClientState, name: str) -> ReleaseTarget:
    entitlement = state.get_entitlement(name)
    if entitlement.lapsed:
        raise NotLicensedError(f"Your licence does not cover {name!r}. `hoplite list` shows what it covers.")
    if entitlement.current is None:
        raise NotLicensedError(f"No release of {name!r} is available. Try again after the provider's next run.")
    return entitlement.current


def _find_release_target(state: ClientState, client: TufClient, name: str, release: int) -> ReleaseTarget:
    index = client.fetch_release_index(name, _require_current_target(state, name))
    targets = {
        entry.target.release: entry.target for entry in index.entries if not state.is_withdrawn(name, entry.target)
    }
    if release not in targets:
        available = ", ".join(map(str, targets))
        raise HopliteError(f"Release {release} of {name!r} is not available. Pin one of {available}.")
    return targets[release]


def _delete_unused_files(store: ClientStore) -> None:
    """Delete from `store` the packages that are no longer installed, and the temporary files of interrupted updates."""
    installed = store.read_state().installed
    used_files = {store.get_package_file(target) for targets in installed.values() for target in targets}
    candidates = set(iter_matching_paths(store.packages_directory, _PACKAGE_FILE_PATTERN))
    for directory in (store.directory, store.packages_directory):
        candidates.update(iter_matching_paths(directory, TEMPORARY_FILE_PATTERN))
    for path in candidates - used_files:
        path.unlink()
