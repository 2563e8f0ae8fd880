"""Notification channels through apprise. Their URLs may contain secrets, so they are never logged or printed."""

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apprise import Apprise


def open_channel(url: str) -> Apprise:
    """Return a channel for `url`. It is empty, and so falsy, if apprise cannot parse `url`."""
    from apprise import Apprise

    _disable_logging()
    return Apprise([url])  # a bare string would be split at its commas


def parse_url(url: str) -> dict[str, Any] | None:
    """Return the arguments that apprise would pass to the plugin for `url`, or None if it has no such plugin."""
    from apprise.plugins import url_to_dict

    _disable_logging()
    parsed: dict[str, Any] | None = url_to_dict(url)  # type: ignore[no-untyped-call]
    return parsed


def _disable_logging() -> None:
    logging.getLogger("apprise").disabled = True  # its messages contain the URLs


def describe_invalid_url(name: str) -> str:
    """Return the error message for an unparsable URL, which is identified by `name` to keep its secrets hidden."""
    return f"{name} is not a valid apprise URL. Use a scheme such as mailto://, slack:// or json://."
