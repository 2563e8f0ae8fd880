"""The geometry of each threat: the set of allowed images, with its sampling, steps and projection."""

from collections.abc import Callable

from torch import Tensor

from hoplite_core.attacks.balls.base import Ball
from hoplite_core.attacks.balls.lp import L0Ball, L1Ball, L2Ball, LinfBall
from hoplite_core.attacks.balls.structured import PatchBall, SpatialBall
from hoplite_core.threats import Norm, Threat

__all__ = ["Ball", "build_ball"]

_BALL_TYPES: dict[Norm, Callable[[Tensor, float], Ball]] = {
    "linf": LinfBall,
    "l2": L2Ball,
    "l1": L1Ball,
    "l0": L0Ball,
    "patch": PatchBall,
    "spatial": SpatialBall,
}


def build_ball(images: Tensor, threat: Threat) -> Ball:
    """Return the ball of `threat` around `images`, which are float32 in [0,1] with shape (N, C, H, W)."""
    return _BALL_TYPES[threat.norm](images, threat.eps)
