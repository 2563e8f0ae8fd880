"""Granting, listing and revoking licences, and writing invitations."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Literal

from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.delivery.repository import notifications
from hoplite_core.delivery.repository.ledger import CATALOGUE_INVITATION_KEY, Grant, GrantRequest, Ledger
from hoplite_core.delivery.repository.operations import (
    check_bucket,
    get_bucket_location,
    open_workspace_bucket,
    publish_change,
    wrap_stale_ledger_errors,
)
from hoplite_core.delivery.repository.outbox import Outbox
from hoplite_core.delivery.repository.reader_scope import check_reader_scope, load_read_only_credentials
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.storage.base import BucketAddress, Credentials
from hoplite_core.storage.s3 import S3Bucket
from hoplite_core.utils.filesystem import check_directory_writable, wrap_os_errors, write_atomically
from hoplite_core.workspace.layout import Workspace

MAX_CONSUMER_NAME_LENGTH = 200

_TIME_SUFFIX = re.compile(r"[ T]\d{1,2}:\d\d.*")
_ORDINAL_SUFFIX = re.compile(r"(?<=\d)(st|nd|rd|th)\b", re.IGNORECASE)
_DATE_FORMATS = (
    "%Y %m %d",
    "%d %m %Y",
    "%m %d %Y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%Y %b %d",
    "%Y %B %d",
)


@dataclass(frozen=True)
class BucketAccess:
    """How an invitation tells its holder to read the bucket. By default: at its own address, with their credentials.

    Attributes:
        bucket_url: The URL or directory of a mirror.
        reader_profile: The AWS profile whose read-only credentials the invitation contains.
    """

    bucket_url: str | None = None
    reader_profile: str | None = None

    def resolve(self, workspace: Workspace) -> tuple[BucketAddress, Credentials | None]:
        """Return the address and the tested credentials to put in an invitation."""
        bucket = open_workspace_bucket(workspace)
        if self.reader_profile is None:
            address = bucket.address if self.bucket_url is None else BucketAddress.from_mirror_url(self.bucket_url)
            return address, None
        if self.bucket_url is not None or not isinstance(bucket, S3Bucket):
            raise UsageError("--reader-profile requires an s3:// bucket and no --bucket-url. Omit --reader-profile.")
        credentials = load_read_only_credentials(bucket, self.reader_profile)
        check_reader_scope(bucket, credentials, workspace.read_settings())
        return bucket.address, credentials

    def get_location(self, workspace: Workspace) -> str | None:
        """Return the bucket location to record with an invitation, or None for a mirror."""
        return get_bucket_location(workspace) if self.bucket_url is None else None


@dataclass(frozen=True)
class GrantStatus:
    """A grant with its current state, and the counts of its consumer's addresses and its pending notifications."""

    grant: Grant
    state: Literal["valid", "revoked", "ended"]
    address_count: int
    pending_notification_count: int


class GrantValidator:
    """Validates grant requests against a workspace, whose settings and ledger it reads once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace_root = workspace.root
        self._mail_server = notifications.get_mail_server(workspace)
        self._known_names = sorted({*workspace.read_settings().hoplites, *Ledger(workspace.ledger_file).list_names()})

    def validate(self, request: GrantRequest) -> GrantRequest:
        """Return `request` with its public key in canonical form. Raise `HopliteError` if it is invalid."""
        consumer = request.consumer
        if not consumer.strip() or not consumer.isprintable() or len(consumer) > MAX_CONSUMER_NAME_LENGTH:
            raise UsageError(
                f"A consumer's name must be 1 to {MAX_CONSUMER_NAME_LENGTH} printable characters, such as acme."
            )
        public_key = encryption.parse_public_key(request.public_key)
        if request.expires and request.expires <= datetime.now(UTC):
            raise UsageError(
                f"until={request.expires:%Y-%m-%d} is in the past. Give a later date, or use `hoplite revoke`."
            )
        for name in request.names:
            if name not in self._known_names:
                known_names = ", ".join(self._known_names)
                hint = f"It has: {known_names}." if known_names else "Add one with `hoplite add`."
                raise HopliteError(f"{self._workspace_root} has no hoplite {name!r}. {hint}")
        notifications.check_addresses(consumer, request.addresses, self._mail_server)
        return replace(request, public_key=public_key)


def grant_licence(workspace: Workspace, request: GrantRequest, invitation_file: Path, access: BucketAccess) -> None:
    """Validate and grant `request`, publish, and write the consumer's invitation."""
    grant_licences(workspace, {invitation_file: [GrantValidator(workspace).validate(request)]}, access)


def grant_licences(
    workspace: Workspace, requests_by_file: Mapping[Path, Sequence[GrantRequest]], access: BucketAccess
) -> None:
    """Record validated requests, publish once, and write the invitations.

    The output directories and the bucket are checked before anything is changed.

    Args:
        workspace: The provider's workspace.
        requests_by_file: For each invitation file to write, the requests of its one consumer.
        access: How the consumers read the bucket.
    """
    for directory in {path.parent for path in requests_by_file}:
        with wrap_os_errors(directory):
            check_directory_writable(directory)
    check_bucket(workspace)
    address, credentials = access.resolve(workspace)

    ledger = Ledger(workspace.ledger_file)
    ledger.add_grants(request for requests in requests_by_file.values() for request in requests)
    publish_change(workspace, "licence", retry_hint="repeat this command")
    roots = ledger.list_roots()
    public_key_by_file = {path: requests[0].public_key for path, requests in requests_by_file.items()}
    for path, public_key in public_key_by_file.items():
        with wrap_os_errors(path):
            write_atomically(path, Invitation.create(roots, address, public_key, credentials).to_bytes())
    ledger.record_invitations(public_key_by_file.values(), access.get_location(workspace))


def write_catalogue_invitation(workspace: Workspace, path: Path, access: BucketAccess) -> None:
    """Write to `path` an invitation with no licence, which lets anyone read the published catalogue of `workspace`."""
    ledger = Ledger(workspace.ledger_file)
    address, _ = access.resolve(workspace)
    with wrap_os_errors(path):
        write_atomically(path, Invitation.create(ledger.list_roots(), address).to_bytes())
    ledger.record_invitations([CATALOGUE_INVITATION_KEY], access.get_location(workspace))


def revoke_licence(workspace: Workspace, consumer: str, names: Sequence[str] = ()) -> list[str]:
    """Revoke `consumer`'s grants of `names`, or all grants if `names` is empty, and publish.

    Return the revoked names.
    """
    with wrap_stale_ledger_errors(workspace):
        revoked_names = Ledger(workspace.ledger_file).revoke_grants(consumer, names)
    publish_change(workspace, "revocation")
    return revoked_names


def list_grant_statuses(workspace: Workspace, consumer: str | None = None) -> list[GrantStatus]:
    """Return the grants of `consumer`, or of all consumers. Raise `HopliteError` for an unknown consumer."""
    ledger = Ledger(workspace.ledger_file)
    if consumer is not None:
        ledger.check_consumer(consumer)
    outbox = Outbox(workspace.ledger_file)
    addresses = outbox.get_addresses()
    pending_counts = Counter(
        (notification.consumer, notification.name) for notification in outbox.list_pending_notifications()
    )
    now = datetime.now(UTC)
    return [
        GrantStatus(
            grant=grant,
            state=_get_grant_state(grant, now),
            address_count=len(addresses.get(grant.consumer, ())),
            pending_notification_count=pending_counts[grant.consumer, grant.name],
        )
        for grant in ledger.list_grants()
        if consumer in (None, grant.consumer)
    ]


def parse_expiry(text: str) -> datetime:
    """Return the end, in UTC, of the only day that `text` can mean. A time of day in `text` is ignored.

    Raises:
        UsageError: `text` is not a date with a four-digit year, or is ambiguous, like 03/04/2028.
    """
    return datetime.combine(_parse_date(text), time.max, UTC)


def _parse_date(text: str) -> date:
    date_text = _TIME_SUFFIX.sub("", text.strip())
    with suppress(ValueError):
        return datetime.fromisoformat(date_text).date()
    tokens = re.findall(r"[^\s,./-]+", _ORDINAL_SUFFIX.sub("", date_text))
    normalized = " ".join("sep" if token.lower() == "sept" else token for token in tokens)
    candidates = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            candidates.add(datetime.strptime(normalized, date_format).date())
    if len(candidates) > 1:
        options = " or ".join(map(str, sorted(candidates)))
        raise UsageError(f"The date {text!r} is ambiguous. Write {options}.")
    if not candidates:
        raise UsageError(f"{text!r} is not a valid date with a four-digit year. Use the format 2028-03-31.")
    return candidates.pop()


def _get_grant_state(grant: Grant, now: datetime) -> Literal["valid", "revoked", "ended"]:
    if grant.is_valid_at(now):
        return "valid"
    return "revoked" if grant.revoked else "ended"
