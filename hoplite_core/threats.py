"""Threat models: a norm and the maximum size of a perturbation, for pixel values in [0,1]."""

import math
from dataclasses import dataclass
from typing import Literal, cast, get_args

from hoplite_core.errors import UsageError

Norm = Literal["linf", "l2", "l1", "l0", "patch", "spatial"]
NORMS: tuple[Norm, ...] = get_args(Norm)


@dataclass(frozen=True)
class Threat:
    """The set of perturbations that an attacker may apply to an image.

    Attributes:
        norm: `linf`, `l2`, `l1`, `l0`, `patch` or `spatial`.
        eps: The bound. For `linf`, `l2` and `l1`, the perturbation's norm over all channels, with pixel values in
            [0,1]. For `l0`, the number of changed pixels. For `patch`, the fraction of the image that one square
            covers. For `spatial`, the displacement of any pixel, in pixels.

    Raises:
        UsageError: `norm` is unknown, or `eps` is out of range for it.
    """

    norm: Norm
    eps: float

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise UsageError(f"Unknown norm {self.norm!r}. Choose from {', '.join(NORMS)}.")
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise UsageError(f"eps must be finite and non-negative, got {self.eps}.")
        if self.norm == "linf" and self.eps >= 1:
            hint = f"Did you mean {self.eps:g}/255?" if self.eps < 255 else "Use a value such as 8/255."
            raise UsageError(f"Linf eps must be below 1, since pixel values are in [0,1], got {self.eps:g}. {hint}")
        if self.norm == "l0" and self.eps != round(self.eps):
            raise UsageError(f"L0 eps is a pixel count and must be an integer, got {self.eps:g}.")
        if self.norm == "patch" and self.eps >= 1:
            raise UsageError(
                f"Patch eps is a fraction of the image and must be below 1, got {self.eps:g}. "
                f"For {self.eps:g}%, use {self.eps / 100:g}."
            )

    @classmethod
    def parse(cls, text: str) -> Threat:
        """Parse the output of `str(threat)`, such as `Linf 8/255`."""
        norm, _, eps = text.partition(" ")
        return cls(cast(Norm, norm.lower()), parse_eps(eps))

    def __str__(self) -> str:
        # Manifests, ledger records and reports use this string as a key.
        return f"{self.norm.capitalize()} {format_eps(self.eps)}"


def parse_eps(text: str | float) -> float:
    """Parse a decimal such as `0.1` or a fraction such as `8/255`.

    Raises:
        UsageError: `text` is not a finite number.
    """
    try:
        numerator, slash, denominator = str(text).partition("/")
        eps = float(numerator) / (float(denominator) if slash else 1)
    except ValueError, ZeroDivisionError:
        eps = math.nan
    if not math.isfinite(eps):
        raise UsageError(f"eps must be a number such as 0.1 or 8/255, got {text!r}.")
    return eps


def format_eps(eps: float) -> str:
    """Return the shortest string that `parse_eps` converts back to exactly `eps`."""
    fraction = f"{round(eps * 255)}/255"
    decimal = repr(float(eps)).removesuffix(".0")
    return fraction if parse_eps(fraction) == eps and len(fraction) < len(decimal) else decimal
