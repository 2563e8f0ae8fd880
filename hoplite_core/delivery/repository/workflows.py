"""Publishing and withdrawing outside a cycle, including the notifications and updates that follow.

Problems that do not fail the operation are logged as warnings.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import Release
from hoplite_core.delivery.repository.licensing import BucketAccess, write_catalogue_invitation
from hoplite_core.delivery.repository.notifications import send_notifications
from hoplite_core.workspace.layout import Workspace

RefreshViews = Callable[[Workspace, Iterable[str]], None]
"""Updates what higher layers derive from the ledger, such as reports, for the hoplites with the given names."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishResult:
    """The number of notifications that were delivered, and the result of the take-over if one was requested."""

    delivered_count: int
    take_over: operations.TakeOverResult | None


def publish_and_notify_consumers(
    workspace: Workspace,
    refresh_views: RefreshViews,
    *,
    take_over: bool = False,
    invitation_file: Path | None = None,
    mirror_url: str | None = None,
) -> PublishResult:
    """Publish the ledger, repair the bucket, and send the pending notifications.

    Args:
        workspace: The provider's workspace.
        refresh_views: Called last, if a take-over may have changed the ledger.
        take_over: First adopt what another copy of the workspace has published.
        invitation_file: Where to write an invitation to the catalogue.
        mirror_url: The URL or directory that this invitation names instead of the bucket's address.
    """
    take_over_result = None
    if take_over:
        take_over_result = operations.take_over_bucket(workspace)
    else:
        operations.check_bucket(workspace)
        operations.publish_workspace(workspace)
    if invitation_file:
        write_catalogue_invitation(workspace, invitation_file, BucketAccess(mirror_url))
    delivered_count = notify_consumers(workspace)
    if take_over_result:
        refresh_views(workspace, take_over_result.current_releases)
        if not take_over_result.includes_grants:
            logger.warning("The bucket's previous state listed no grants or revocations. Check `hoplite licences`.")
    return PublishResult(delivered_count, take_over_result)


def withdraw_release_and_notify_consumers(
    workspace: Workspace, name: str, number: int, refresh_views: RefreshViews
) -> Release | None:
    """Withdraw release `number` of `name`, publish and notify. Return the release that consumers now get, if any."""
    try:
        champion = operations.withdraw_release(workspace, name, number)
        notify_consumers(workspace)
    finally:  # the withdrawal is recorded even if publishing it fails
        refresh_views(workspace, [name])
    return champion


def notify_consumers(workspace: Workspace) -> int:
    """Send all pending notifications and return the number delivered. Log each reason why consumers miss updates."""
    result = send_notifications(workspace, timeout_s=math.inf)  # unlike a cycle, this delays no other work
    if result.warning:
        logger.warning("%s", result.warning)
    for problem in operations.list_delivery_problems(workspace):
        logger.warning("%s", problem)
    return result.delivered_count
