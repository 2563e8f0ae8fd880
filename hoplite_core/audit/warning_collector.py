"""The audit's logger, and the warnings that become part of its result."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger("hoplite.audit")


@dataclass(frozen=True)
class WarningCollector:
    """The warnings of one audit, and the reasons why its result cannot pass --fail-under."""

    warnings: list[str] = field(default_factory=list)
    inconclusive_reasons: list[str] = field(default_factory=list)

    def warn(self, message: str, *, inconclusive_reason: str | None = None) -> None:
        """Record `message` and log it immediately, so that the user can stop a long audit."""
        self.warnings.append(message)
        if inconclusive_reason:
            self.inconclusive_reasons.append(inconclusive_reason)
        logger.warning(message)
