"""The exception hierarchy. Each message names the cause and the fix, and the CLI prints it without a traceback."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path


class HopliteError(Exception):
    """Base class of the errors that Hoplite raises for invalid input or a failed operation."""

    exit_status = 1


class UsageError(HopliteError, ValueError):
    """An argument has an invalid value, or conflicts with another argument."""

    exit_status = 2


class VerificationError(HopliteError):
    """A package or metadata file has an invalid signature, is expired or malformed, or has a newer format."""


class NotLicensedError(HopliteError):
    """The repository is valid, but has no licence for this consumer or for the requested hoplite."""


class BucketError(HopliteError):
    """The bucket cannot be read or written."""


class ObjectMissingError(BucketError):
    """The bucket is reachable, but has no object with the requested key."""


class AccessDeniedError(BucketError):
    """The bucket rejected the request's credentials or permissions."""


class WriteConflictError(BucketError):
    """A conditional write failed because another writer changed the object."""


class StaleLedgerError(BucketError):
    """The ledger does not descend from the state that the bucket serves."""


class ClockError(BucketError):
    """The bucket's state was signed later than this machine's current time."""


class UpdateWarning(UserWarning):
    """The installed release is usable, but may be outdated or withdrawn."""


def format_error(error: BaseException, log_path: Path | None = None) -> str:
    """Format any exception as a message for the user. For an unexpected one, refer to the traceback in `log_path`."""
    if isinstance(error, HopliteError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space."
    message = f"{type(error).__name__}: {error}."
    return f"{message} See {log_path}." if log_path else message


def require_provider_extra(feature: str, modules: Iterable[str]) -> None:
    """Raise `HopliteError` unless all the `modules` that `feature` needs are installed."""
    for module in modules:
        if not find_spec(module):
            raise HopliteError(
                f"{feature} needs the module {module!r}, which is not in a consumer's install. "
                "Install Hoplite with its `provider` extra."
            )
