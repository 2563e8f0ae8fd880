"""Alerts to the provider's operators, through apprise. A failure to send one is logged and never raised."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hoplite_core.errors import UsageError, format_error
from hoplite_core.utils.channels import describe_invalid_url, open_channel
from hoplite_core.workspace.layout import Workspace, WorkspaceBusyError
from hoplite_core.workspace.settings import AlertSettings, read_alert_settings

if TYPE_CHECKING:
    from apprise import Apprise

ALERT_URLS_VARIABLE = "HOPLITE_ALERT_URLS"
_ATTEMPT_DELAYS_S = (0, 2, 10)
_MAX_LINES = 30

logger = logging.getLogger(__name__)


def send_alert(workspace: Workspace, settings: AlertSettings, title: str, lines: Sequence[str]) -> list[str]:
    """Send `title` and `lines` to every alert URL, and return an error message for each URL that failed."""
    body_lines = list(lines[:_MAX_LINES])
    if len(lines) > _MAX_LINES:
        body_lines.append(f"And {len(lines) - _MAX_LINES} more: see `hoplite fleet`.")
    body = "\n".join([*body_lines, f"Workspace: {workspace.root}"])
    failures = []
    for name, channel in open_alert_channels(settings).items():
        if not channel:
            failures.append(describe_invalid_url(name))
        elif not _send_alert_with_retries(channel, f"Hoplite: {title}", body):
            failures.append(f"{name} did not accept the alert. Check that address and the network.")
    for failure in failures:
        logger.warning("%s", failure)
    return failures


def open_alert_channels(settings: AlertSettings) -> dict[str, Apprise]:
    """Return an `Apprise` for each URL in `settings.urls` and HOPLITE_ALERT_URLS, empty if the URL is invalid.

    URLs contain secrets, so each key names the URL's setting and position instead.
    """
    urls_by_setting = {
        "alerts.urls": settings.urls,
        ALERT_URLS_VARIABLE: os.environ.get(ALERT_URLS_VARIABLE, "").split(),
    }
    return {
        f"Address {position} of {setting}": open_channel(url)
        for setting, urls in urls_by_setting.items()
        for position, url in enumerate(urls, 1)
    }


@contextmanager
def alert_on_failure(workspace: Workspace, title: str) -> Iterator[None]:
    """Send an alert with `title` if the block raises, except for `UsageError` and `WorkspaceBusyError`. Re-raise."""
    try:
        yield
    except UsageError, WorkspaceBusyError:
        raise
    except Exception as error:
        send_alert(workspace, read_alert_settings(workspace.settings_file), title, [format_error(error)])
        raise


def _send_alert_with_retries(channel: Apprise, title: str, body: str) -> bool:
    for delay_s in _ATTEMPT_DELAYS_S:
        time.sleep(delay_s)
        if channel.notify(body, title, notify_type="warning", body_format="text"):
            return True
    return False
