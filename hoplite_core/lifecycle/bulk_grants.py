"""Bulk licence grants from a CSV file, for `hoplite grant-all`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from hoplite_core.datasets.names import normalize_name
from hoplite_core.datasets.source_files import make_standalone_file
from hoplite_core.datasets.tables import Table, find_table, read_text
from hoplite_core.delivery.repository.ledger import GrantRequest
from hoplite_core.delivery.repository.licensing import BucketAccess, GrantValidator, grant_licences, parse_expiry
from hoplite_core.errors import HopliteError
from hoplite_core.workspace.layout import Workspace

MAX_ROWS = 250_000
# Column names as `normalize_name` returns them.
_REQUIRED_COLUMNS = frozenset({"consumer", "publickey", "hoplites"})
_OPTIONAL_COLUMNS = frozenset({"until", "notify"})
_MAX_FILE_STEM_LENGTH = 40


def grant_from_csv(workspace: Workspace, path: Path, output_directory: Path, access: BucketAccess) -> dict[str, Path]:
    """Grant the licences in the CSV file `path`, or none if a row is invalid. Return invitation paths by consumer."""
    requests_by_file = read_grant_requests(path, GrantValidator(workspace), output_directory)
    grant_licences(workspace, requests_by_file, access)
    return {requests[0].consumer: invitation_file for invitation_file, requests in requests_by_file.items()}


def read_grant_requests(
    path: Path, validator: GrantValidator, output_directory: Path
) -> dict[Path, list[GrantRequest]]:
    """Parse and validate the rows of `path`, and return the requests by invitation path in `output_directory`."""
    source_file = make_standalone_file(path)
    table = find_table(
        source_file, read_text(source_file), lambda cells: _REQUIRED_COLUMNS.issubset(map(normalize_name, cells))
    )
    if table is None:
        raise HopliteError(
            f"{path} has no header with the columns consumer, public_key and hoplites. Add a header row."
        )
    columns = _normalize_columns(table, path)

    requests_by_file = defaultdict(list)
    addresses_by_consumer: dict[str, list[str]] = defaultdict(list)
    for row_count, row in enumerate(table.iter_rows(), start=1):
        if row_count > MAX_ROWS:
            raise HopliteError(f"{path} has more than {MAX_ROWS:,} rows. Split the file.")
        cells = dict(zip(columns, row.cells, strict=True))
        # A request replaces the consumer's addresses, so it includes those of the consumer's earlier rows.
        addresses = addresses_by_consumer[cells["consumer"]]
        addresses.extend(set(cells.get("notify", "").split()).difference(addresses))
        try:
            request = validator.validate(_parse_row(cells, addresses))
        except HopliteError as error:
            raise HopliteError(f"{table.format_location(row.line)}: {error}") from None
        requests_by_file[output_directory / _get_invitation_name(request)].append(request)
    if not requests_by_file:
        raise HopliteError(f"{path} has no rows below its header. Add a row for each consumer.")
    return requests_by_file


def _normalize_columns(table: Table, path: Path) -> list[str]:
    columns = [normalize_name(name) for name in table.column_names]
    for column, original_name in zip(columns, table.column_names, strict=True):
        # Ignoring a misspelt `until` would grant licences that never expire.
        if column not in _REQUIRED_COLUMNS | _OPTIONAL_COLUMNS or columns.count(column) > 1:
            raise HopliteError(
                f"{path} has an unknown or repeated column {original_name!r}. "
                "Keep only consumer, public_key, hoplites, until and notify."
            )
    return columns


def _parse_row(cells: Mapping[str, str], addresses: Sequence[str]) -> GrantRequest:
    names = re.findall(r"[^\s,;]+", cells["hoplites"])
    if not names:
        raise HopliteError("The column hoplites is empty. List the names, separated by spaces.")
    return GrantRequest(
        consumer=cells["consumer"],
        public_key=cells["publickey"],
        names=names,
        expires=parse_expiry(cells["until"]) if cells.get("until") else None,
        addresses=tuple(addresses),
    )


def _get_invitation_name(request: GrantRequest) -> str:
    """Return a safe file name from `request.consumer`, made unique by the last characters of `request.public_key`."""
    stem = re.sub(r"\W+", "-", request.consumer)[:_MAX_FILE_STEM_LENGTH].strip("-")
    return f"{stem or 'consumer'}-{request.public_key[-10:]}.json"
