"""The provider's operations on a workspace: publishing, withdrawing, taking over, and diagnosing delivery."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.repository.ledger import CATALOGUE_INVITATION_KEY, Ledger, Release, select_champion
from hoplite_core.delivery.repository.merge import LedgerMerger, MergeResult, list_removed_names
from hoplite_core.delivery.repository.outbox import Outbox
from hoplite_core.delivery.repository.published_state import PublishedState
from hoplite_core.delivery.repository.publisher import (
    check_ancestry,
    check_ownership,
    fetch_newer_roots,
    publish_ledger,
)
from hoplite_core.errors import BucketError, ClockError, HopliteError, StaleLedgerError, require_provider_extra
from hoplite_core.storage import open_writable_bucket
from hoplite_core.storage.base import BucketAddress, WritableBucket
from hoplite_core.storage.local import LocalBucket
from hoplite_core.utils.filesystem import exists, wrap_os_errors, write_atomically
from hoplite_core.utils.text import format_sorted_names
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import remove_hoplite

MAX_CLOCK_SKEW = timedelta(days=1)


@dataclass(frozen=True)
class TakeOverResult:
    """What a take-over adopted, and its effect on consumers."""

    changes: MergeResult = field(default_factory=MergeResult)
    removed: list[str] = field(default_factory=list)
    """The hoplites that the other copy had removed."""
    previous_releases: dict[str, int] = field(default_factory=dict)
    """By name, the newest release in the bucket's previous state that was not withdrawn."""
    current_releases: dict[str, int | None] = field(default_factory=dict)
    """By name, the release that consumers now get."""
    includes_grants: bool = True
    """False if the previous state came from a format 1 ledger, and so listed no grants or revocations."""


def open_workspace_bucket(workspace: Workspace) -> WritableBucket:
    """Open the bucket configured under [bucket] in the settings of `workspace`."""
    settings = workspace.read_settings().bucket
    address = BucketAddress(url=settings.url, endpoint_url=settings.endpoint_url, region=settings.region)
    return open_writable_bucket(address, workspace.root)


def get_bucket_location(workspace: Workspace) -> str:
    """Return the absolute path, or the URL and endpoint, of the bucket of `workspace`, with no network request."""
    settings = workspace.read_settings().bucket
    if BucketAddress(url=settings.url).scheme is None:
        return open_workspace_bucket(workspace).address.url
    url = settings.url.rstrip("/")
    return f"{url} at {settings.endpoint_url.rstrip('/')}" if settings.endpoint_url else url


def get_provider_id(workspace: Workspace) -> str:
    """Return the ID that tags this provider's records on shared servers. The first call generates the ID."""
    if not exists(workspace.provider_id_file):
        with workspace.create_lock("provider-id"):
            if not exists(workspace.provider_id_file):
                write_atomically(workspace.provider_id_file, _generate_provider_id(workspace).encode(), private=True)
    return workspace.provider_id_file.read_text(encoding="utf-8").strip()


def check_bucket(workspace: Workspace) -> None:
    """Raise `BucketError` quickly if publishing would fail. This changes neither the ledger nor the bucket."""
    bucket = open_workspace_bucket(workspace)
    bucket.check_writable()
    with _record_refusal(workspace):
        _check_published_state(Ledger(workspace.ledger_file), bucket, check_clock=True)


def publish_workspace(workspace: Workspace, *, repair: bool = True, check_clock: bool = True) -> None:
    """Publish the ledger with newly signed metadata, and then pull from the bucket as a consumer would.

    It is idempotent and safe to call at any time, so it also serves as the heartbeat. It makes the queued
    notifications due, but sends none.

    Args:
        workspace: The provider's workspace.
        repair: Read back the packages that the bucket already has, and replace damaged ones.
        check_clock: Refuse to replace a state that was signed more than `MAX_CLOCK_SKEW` in the future.

    Raises:
        StaleLedgerError: The bucket has changes that the ledger lacks.
        ClockError: The clock check fails.
        HopliteError: The bucket or a signing key cannot be used.
    """
    bucket = open_workspace_bucket(workspace)
    ledger = Ledger(workspace.ledger_file)
    outbox = Outbox(workspace.ledger_file)
    store = ClientStore.from_workspace(workspace)
    with wrap_os_errors(workspace.root), workspace.create_lock("publish"):
        provider_key = store.ensure_key()
        now = datetime.now(UTC)
        listed = [name for name, hoplite in workspace.read_settings().hoplites.items() if hoplite.listed]
        last_notification_id = outbox.get_last_id()
        with _record_refusal(workspace):
            _check_published_state(ledger, bucket, check_clock=check_clock)
            publish_ledger(
                ledger,
                bucket,
                keys_directory=workspace.keys_directory,
                provider_key=provider_key,
                now=now,
                listed=listed,
                repair=repair,
            )
        _get_refusal_file(workspace).unlink(missing_ok=True)
        ledger.fill_missing_invitations(get_bucket_location(workspace))
        _pull_as_consumer(workspace, store, ledger, bucket.address)
        outbox.mark_notifications_published(last_notification_id, now)


def publish_change(
    workspace: Workspace, change: str, *, repair: bool = False, retry_hint: str = "run `hoplite publish`"
) -> None:
    """Publish a `change`, such as "withdrawal", that is already in the ledger. An error says that it is recorded."""
    try:
        publish_workspace(workspace, repair=repair)
    except StaleLedgerError as error:
        raise StaleLedgerError(f"The {change} is recorded, but is not published. {error}") from error
    except HopliteError as error:
        raise HopliteError(f"The {change} is recorded, but publishing it failed. {error} Then {retry_hint}.") from error


def preview_withdrawal(workspace: Workspace, name: str, number: int) -> Release | None:
    """Return the release that would replace release `number`. Raise `HopliteError` if that one does not exist."""
    ledger = Ledger(workspace.ledger_file)
    with wrap_stale_ledger_errors(workspace):
        ledger.check_release(name, number)
    return select_champion([release for release in ledger.list_releases(name) if release.number != number])


def withdraw_release(workspace: Workspace, name: str, number: int) -> Release | None:
    """Withdraw release `number` of `name` and publish. Return the release that consumers now get, if any."""
    ledger = Ledger(workspace.ledger_file)
    with wrap_stale_ledger_errors(workspace):
        ledger.withdraw_release(name, number)
    publish_change(workspace, "withdrawal", repair=True)
    return ledger.get_champion(name)


def take_over_bucket(workspace: Workspace) -> TakeOverResult:
    """Merge the state published by another copy of `workspace`, then publish. That copy can no longer publish.

    If there is nothing to merge, publish even if the bucket's state is dated in the future.
    """
    bucket = open_workspace_bucket(workspace)
    bucket.check_writable()
    ledger = LedgerMerger(workspace.ledger_file)
    result = None
    with wrap_os_errors(workspace.root), workspace.create_lock("publish"):
        state = _read_published_state(ledger, bucket)
        if state and not state.is_ancestor_of(ledger):
            result = _merge_published_state(workspace, ledger, state)
        ledger.exclude_other_copies()
    publish_workspace(workspace, check_clock=result is not None)
    champions = {name: ledger.get_champion(name) for name in sorted(ledger.read_summary().list_names())}
    current_releases = {name: champion.number if champion else None for name, champion in champions.items()}
    return replace(result or TakeOverResult(), current_releases=current_releases)


@contextmanager
def wrap_stale_ledger_errors(workspace: Workspace) -> Iterator[None]:
    """Extend the error of a failed ledger lookup, if the bucket has changes that the ledger lacks."""
    try:
        yield
    except HopliteError as error:
        ledger = Ledger(workspace.ledger_file)
        try:
            if ledger.list_roots():
                check_ancestry(ledger, _read_published_state(ledger, open_workspace_bucket(workspace)))
        except StaleLedgerError as stale_error:
            raise StaleLedgerError(f"{error} {stale_error} Then repeat this command.") from error
        except BucketError:
            pass  # the lookup's error is the relevant one
        raise


def list_delivery_problems(workspace: Workspace) -> list[str]:
    """Return one message for each reason why consumers get no updates. This does not contact the bucket."""
    problems = []
    refusal_file = _get_refusal_file(workspace)
    if exists(refusal_file):
        problems.append(f"Publishing is refused. {refusal_file.read_text('utf-8')}")
    ledger = Ledger(workspace.ledger_file)
    now = datetime.now(UTC)
    consumer_by_key = {grant.public_key: grant.consumer for grant in ledger.list_grants() if grant.is_valid_at(now)}
    skipped_consumers = [consumer for key, consumer in consumer_by_key.items() if not encryption.is_usable_key(key)]
    if skipped_consumers:
        problems.append(
            f"Nothing can be encrypted to the public key of {format_sorted_names(skipped_consumers)}, so publishing "
            "skips it. Run `hoplite revoke`, and grant to a key that `hoplite keygen` printed."
        )
    return problems + _list_invitation_problems(workspace, ledger, consumer_by_key)


def has_unverified_invitations(workspace: Workspace) -> bool:
    """Return whether the bucket moves with the workspace, while no grant records the path in its invitation."""
    ledger = Ledger(workspace.ledger_file)
    if not ledger.list_grants() or ledger.get_invitation_locations():
        return False
    return Path(get_bucket_location(workspace)).is_relative_to(workspace.root)


def _generate_provider_id(workspace: Workspace) -> str:
    """Derive the provider ID from the provider's public key, or return a random ID if there is no key.

    A workspace restored from a backup without the ID file therefore gets the same ID, if it has the key.
    """
    store = ClientStore.from_workspace(workspace)
    if not exists(store.key_file):
        return secrets.token_hex(16)
    return hashlib.sha256(store.read_public_key().encode()).hexdigest()[:32]


def _pull_as_consumer(workspace: Workspace, store: ClientStore, ledger: Ledger, address: BucketAddress) -> None:
    if address.scheme is None and Path(address.url).is_relative_to(workspace.root):
        # A relative path stays valid when the workspace is moved together with its bucket.
        address = BucketAddress(url=os.path.relpath(address.url, store.directory))
    # Starting from the first root verifies the whole chain, which the oldest invitation depends on.
    invitation = Invitation.create(ledger.list_roots()[:1], address, store.read_public_key())
    updater.subscribe_to_provider(store, invitation, replace=True)
    if ledger.list_names():
        updater.pull_releases(store)
    else:
        updater.refresh_licence(store)


def _list_invitation_problems(workspace: Workspace, ledger: Ledger, consumer_by_key: Mapping[str, str]) -> list[str]:
    """Return a message for the invitations whose bucket differs from the bucket of `workspace`."""
    keys_by_location = defaultdict(list)
    for public_key, location in ledger.get_invitation_locations().items():
        if public_key in consumer_by_key or public_key == CATALOGUE_INVITATION_KEY:
            keys_by_location[location].append(public_key)
    problems = []
    for location, public_keys in keys_by_location.items():
        current_location = get_bucket_location(workspace)
        if current_location in (location, os.path.realpath(location)):
            continue
        mismatch = f"the bucket {location!r}, but this workspace publishes to {current_location!r}"
        if consumers := [consumer_by_key[key] for key in public_keys if key != CATALOGUE_INVITATION_KEY]:
            problems.append(
                f"The invitations of {format_sorted_names(consumers)} name {mismatch}, so they get no releases or "
                "withdrawals. Set url under [bucket] in hoplite.toml to the former, or send new invitations: "
                "`hoplite grant` with the same --until."
            )
        if CATALOGUE_INVITATION_KEY in public_keys:
            problems.append(
                f"The catalogue's invitation names {mismatch}. Replace it with `hoplite publish --invitation FILE`."
            )
    return problems


def _read_published_state(ledger: Ledger, bucket: WritableBucket) -> PublishedState | None:
    """Read the state of `bucket`, or else one that `ledger` lacks from a directory that invitations name."""
    renewed_roots = check_ownership(ledger, bucket)
    if state := PublishedState.read(bucket, [*ledger.list_roots(), *renewed_roots]):
        return state
    # A backup does not include the default bucket, so a restore elsewhere starts with an empty one.
    for location in sorted(set(ledger.get_invitation_locations().values())):
        if BucketAddress(url=location).scheme is None:
            with suppress(BucketError):
                old_bucket = LocalBucket(Path(location))
                state = PublishedState.read(old_bucket, [*ledger.list_roots(), *fetch_newer_roots(ledger, old_bucket)])
                if state and not state.is_ancestor_of(ledger):
                    return state
    return None


def _check_published_state(ledger: Ledger, bucket: WritableBucket, *, check_clock: bool) -> None:
    """Raise unless `ledger` may replace the state that `bucket` serves."""
    state = _read_published_state(ledger, bucket)
    check_ancestry(ledger, state)
    now = datetime.now(UTC)
    if check_clock and state and state.issued_at - now > MAX_CLOCK_SKEW:
        raise ClockError(
            f"This machine's clock says {now:%Y-%m-%d %H:%M} UTC, but the state in the bucket {state.bucket} was "
            f"signed later, at {state.issued_at:%Y-%m-%d %H:%M} UTC. Consumers would find a new state stale or "
            "expired. Correct the clock. If it is correct, run `hoplite publish --take-over`."
        )


def _merge_published_state(workspace: Workspace, ledger: LedgerMerger, state: PublishedState) -> TakeOverResult:
    store = ClientStore.from_workspace(workspace)
    store.ensure_key()
    published = state.read_summary(ledger, store.read_secret_key())
    local = ledger.read_summary()
    configured_names = workspace.read_settings().hoplites.keys()
    removed_names = list_removed_names([*configured_names, *local.list_names()], local, published)
    if removed_names:
        if configured_names & removed_names:
            require_provider_extra(f"Adopting the removal of {format_sorted_names(removed_names)}", ["tomlkit"])
        # The settings change first: once the ledger has the removal, a repeated take-over would not detect it.
        with workspace.lock_cycle():
            for name in removed_names:
                if name in configured_names:
                    remove_hoplite(workspace.settings_file, name)
                updater.uninstall_hoplite(store, name)
    return TakeOverResult(
        changes=ledger.merge_summary(published, datetime.now(UTC)),
        removed=removed_names,
        previous_releases={row.name: row.number for row in sorted(published.releases) if not row.withdrawn},
        includes_grants=state.ledger_state_id is not None,
    )


def _get_refusal_file(workspace: Workspace) -> Path:
    return workspace.scratch_directory / "publish-refusal.txt"


@contextmanager
def _record_refusal(workspace: Workspace) -> Iterator[None]:
    """Save the reason for a refusal to publish, so that `list_delivery_problems` can report it offline."""
    try:
        yield
    except (StaleLedgerError, ClockError) as error:
        with suppress(OSError):
            write_atomically(_get_refusal_file(workspace), str(error).encode())
        raise
