"""The provider's commands for licences: `grant`, `grant-all`, `revoke`, `notify` and `licences`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    open_existing_workspace,
    print_json,
    print_table,
    workspace_option,
)
from hoplite.cli.publishing import bucket_url_option, print_delivery_warnings
from hoplite_core.errors import UsageError

if TYPE_CHECKING:
    from hoplite_core.delivery.repository.licensing import GrantStatus

_HEADER_BY_KEY = {
    "consumer": "Consumer",
    "name": "Hoplite",
    "state": "State",
    "until": "Until",
    "addresses": "Addresses",
    "notices_owed": "Pending notifications",
}

_reader_profile_option = click.option(
    "--reader-profile",
    metavar="PROFILE",
    help="Include this AWS profile's access key in the invitation, encrypted. It must be read-only.",
)


@click.command()
@click.argument("consumer")
@click.argument("public_key")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option(
    "--out",
    "invitation_file",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The invitation file to write.",
)
@click.option("--until", metavar="DATE", help="The licence's last day, in UTC.  [default: no expiry]")
@click.option(
    "--notify", "addresses", metavar="ADDRESS", multiple=True, help="A notification address, as for `hoplite notify`."
)
@bucket_url_option
@_reader_profile_option
@workspace_option
@json_option
def grant(
    consumer: str,
    public_key: str,
    names: tuple[str, ...],
    invitation_file: Path,
    until: str | None,
    addresses: tuple[str, ...],
    bucket_url: str | None,
    reader_profile: str | None,
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """License hoplites to a consumer, and write their invitation.

    PUBLIC_KEY is the output of the consumer's `hoplite keygen`. Granting again adds to their licence.
    """
    from hoplite_core.delivery.repository.ledger import GrantRequest
    from hoplite_core.delivery.repository.licensing import BucketAccess, grant_licence, parse_expiry

    workspace = open_existing_workspace(workspace_directory)
    expires = None if until is None else parse_expiry(until)
    request = GrantRequest(consumer, public_key, names, expires, addresses)
    grant_licence(workspace, request, invitation_file, BucketAccess(bucket_url, reader_profile))
    if as_json:
        print_json({"consumer": consumer, "granted": names, "invitation": invitation_file, "expires": expires})
    else:
        click.echo(f"Licensed {', '.join(names)} to {consumer}. Send them {invitation_file}, for `hoplite subscribe`.")


@click.command("grant-all")
@click.argument("csv_file", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory to write the invitations to.",
)
@bucket_url_option
@_reader_profile_option
@workspace_option
@json_option
def grant_all(
    csv_file: Path,
    output_directory: Path,
    bucket_url: str | None,
    reader_profile: str | None,
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """Grant every licence in a CSV file, or none if a row is invalid.

    The columns are consumer, public_key and hoplites, and optionally until and notify.
    """
    from hoplite_core.delivery.repository.licensing import BucketAccess
    from hoplite_core.lifecycle.bulk_grants import grant_from_csv

    workspace = open_existing_workspace(workspace_directory)
    invitations = grant_from_csv(workspace, csv_file, output_directory, BucketAccess(bucket_url, reader_profile))
    if as_json:
        print_json({"invitations": invitations})
    else:
        message = f"Licensed {len(invitations):,} consumers. Their invitations are in {output_directory}."
        click.echo(escape_control_characters(message))


@click.command()
@click.argument("consumer")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@workspace_option
@json_option
def revoke(consumer: str, names: tuple[str, ...], workspace_directory: Path | None, as_json: bool) -> None:
    """End a consumer's licence, for the named hoplites or for all."""
    from hoplite_core.delivery.repository.licensing import revoke_licence

    workspace = open_existing_workspace(workspace_directory)
    revoked_names = revoke_licence(workspace, consumer, names)
    print_delivery_warnings(workspace)
    if as_json:
        print_json({"consumer": consumer, "revoked": revoked_names})
    else:
        click.echo(f"{consumer} gets no further releases of {', '.join(revoked_names)}. Installed ones still work.")


@click.command()
@click.argument("consumer")
@click.argument("addresses", metavar="[ADDRESS]...", nargs=-1)
@click.option("--off", is_flag=True, help="Stop notifying the consumer.")
@workspace_option
@json_option
def notify(
    consumer: str, addresses: tuple[str, ...], off: bool, workspace_directory: Path | None, as_json: bool
) -> None:
    """Set where a consumer is notified of releases and withdrawals.

    An ADDRESS is an email address or an apprise URL, such as slack://... or jsons://hooks.example.com/hoplite.
    """
    from hoplite_core.delivery.repository.notifications import set_addresses
    from hoplite_core.delivery.repository.workflows import notify_consumers

    if off == bool(addresses):
        raise UsageError("Pass either the consumer's new addresses or --off.")
    workspace = open_existing_workspace(workspace_directory)
    set_addresses(workspace, consumer, addresses)
    notify_consumers(workspace)
    if as_json:
        print_json({"consumer": consumer, "addresses": len(set(addresses))})
    elif off:
        click.echo(f"Turned off notifications for {consumer}.")
    else:
        click.echo(f"Updated the notification addresses of {consumer}.")


@click.command("licences")
@click.argument("consumer", required=False)
@workspace_option
@json_option
def list_licences(consumer: str | None, workspace_directory: Path | None, as_json: bool) -> None:
    """List the grants, with their expiry dates and pending notifications."""
    from hoplite_core.delivery.repository.licensing import list_grant_statuses

    statuses = list_grant_statuses(open_existing_workspace(workspace_directory), consumer)
    entries = [_serialize_grant_status(status) for status in statuses]
    if as_json:
        print_json({"licences": entries})
    else:
        print_table(list(_HEADER_BY_KEY.values()), ([entry[key] for key in _HEADER_BY_KEY] for entry in entries))


def _serialize_grant_status(status: GrantStatus) -> dict[str, object]:
    return {
        "consumer": status.grant.consumer,
        "name": status.grant.name,
        "state": status.state,
        "until": status.grant.expires.date() if status.grant.expires else None,
        "addresses": status.address_count,
        "notices_owed": status.pending_notification_count,
        "public_key": status.grant.public_key,
    }


COMMANDS: list[click.Command] = [grant, grant_all, revoke, notify, list_licences]
