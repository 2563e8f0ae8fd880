"""The options of an audit, validated before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import ArrayLike

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.audit.preprocessing import ChannelOrder
from hoplite_core.errors import UsageError
from hoplite_core.images.types import ImageSize
from hoplite_core.threats import Threat
from hoplite_core.workspace.layout import Workspace

MAX_SEED = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The options of `hoplite audit` and `hoplite.audit`. For one that is None, the model's own declaration applies."""

    threats: Sequence[Threat] = ()
    limit: int | None = None
    budget_s: float | None = None
    attacks: Sequence[str] | None = None
    weights: Path | None = None
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    channel_order: ChannelOrder | None = None
    resize: int | ImageSize | None = None
    crop: ImageSize | None = None
    interpolation: str | None = None
    classes: Sequence[str] | None = None
    save: Path | None = None
    curve: bool = False
    seed: int = 0
    workspace: Workspace = field(default_factory=lambda: Workspace.from_path(None))

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"limit must be at least 1 image, got {self.limit}.")
        if not 0 <= self.seed <= MAX_SEED:
            raise UsageError(f"seed must be an integer from 0 to {MAX_SEED}, got {self.seed}.")
        if self.channel_order not in (None, "rgb", "bgr"):
            raise UsageError(f"channel_order must be 'rgb' or 'bgr', got {self.channel_order!r}.")
        if self.attacks is not None and not self.attacks:
            raise UsageError("attacks is empty. Name at least one attack, or omit attacks for the full evaluation.")
        for name in self.attacks or ():
            get_attack(name)
