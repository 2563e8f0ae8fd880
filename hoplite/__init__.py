"""Hoplite: an antivirus for image classifiers.

`load` and `pull` are the consumer's API and do not import torch. `audit` needs the `provider` extra. Each function
imports its implementation when it is called, so that importing this package, and so `hoplite --help`, stays fast.
"""

from __future__ import annotations  # otherwise `inspect.signature` evaluates the TYPE_CHECKING imports

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hoplite_core.errors import HopliteError, UpdateWarning, UsageError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor, nn

    from hoplite_core.audit.preprocessing import ChannelOrder
    from hoplite_core.audit.result import AuditResult
    from hoplite_core.delivery.inference.model import Model, Prediction
    from hoplite_core.delivery.inference.session import Device
    from hoplite_core.evaluation.evaluator import ImageArray
    from hoplite_core.threats import Norm

__all__ = ["HopliteError", "Model", "Prediction", "UpdateWarning", "audit", "load", "pull"]


def __getattr__(name: str) -> object:
    """Import `Model` and `Prediction` on first access, because they import NumPy and pydantic."""
    if name not in ("Model", "Prediction"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hoplite_core.delivery.inference import model

    return getattr(model, name)


def load(
    name: str,
    *,
    home: str | os.PathLike[str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
    allow_withdrawn: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Model:
    """Load the installed release of a hoplite. This works offline, and the decrypted model is never written to disk.

    If neither `home` nor `workspace` is passed, the first of these is used: `HOPLITE_WORKSPACE`, `HOPLITE_HOME` if it
    has a subscription, and `./hoplite-workspace`.

    Args:
        name: The hoplite's name.
        home: A consumer's directory.
        workspace: A provider's directory. The provider's own licence covers all of its hoplites.
        allow_withdrawn: Load a withdrawn release if no other is installed.
        device: Where to run inference. `"auto"` uses a GPU if ONNX Runtime has one.
        threads: The number of CPU threads for each call. By default all cores are used.

    Returns:
        The model.

    Raises:
        HopliteError: No release is installed, or all installed releases are withdrawn.

    Warns:
        UpdateWarning: The release may be outdated, or is withdrawn.
    """
    from hoplite_core.delivery.client.store import ClientStore
    from hoplite_core.delivery.inference.session import SessionConfig

    if home is None:
        workspace = workspace or os.environ.get("HOPLITE_WORKSPACE")
        store = ClientStore.resolve(Path(workspace) if workspace else None)
    elif workspace is None:
        store = ClientStore.from_path(Path(home))
    else:
        raise UsageError(f"Pass home or workspace, not both. Got home={home!r} and workspace={workspace!r}.")
    return store.load_model(name, allow_withdrawn=allow_withdrawn, config=SessionConfig(device, threads))


def pull(*names: str, home: str | os.PathLike[str] | None = None) -> list[str]:
    """Download, verify and install the latest releases, as `hoplite pull` does.

    Args:
        names: The hoplites to update. By default all licensed hoplites are updated.
        home: The consumer's directory. The default is `HOPLITE_HOME`.

    Returns:
        The names of the hoplites whose release changed. Call `load` again to use the new release.

    Raises:
        HopliteError: The bucket is unreachable, a hoplite is not licensed, or verification fails.
    """
    from hoplite_core.delivery.client import updater
    from hoplite_core.delivery.client.store import ClientStore

    return updater.pull_releases(ClientStore.from_path(_to_path(home)), names)


def audit(
    model: nn.Module | str | os.PathLike[str],
    images: ImageArray,
    labels: Tensor | ArrayLike,
    eps: float | str | Mapping[Norm, float | str] | None = None,
    *,
    norm: Norm | None = None,
    limit: int | None = None,
    attacks: str | Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    channel_order: ChannelOrder | None = None,
    classes: Sequence[str] | None = None,
    save: str | os.PathLike[str] | None = None,
    curve: bool = False,
    seed: int = 0,
    workspace: str | os.PathLike[str] | None = None,
) -> AuditResult:
    """Measure the clean and robust accuracy of a classifier.

    A module runs on its current device and is not modified. Progress is logged to the `hoplite.audit` logger.

    Args:
        model: A module that returns logits, or any model that `hoplite audit` accepts.
        images: Shape (N, C, H, W), as floats in [0, 1] or as uint8.
        labels: Shape (N,). Each is an index into the model's output.
        eps: The perturbation bound for `norm`, or a union of threats such as `{"linf": 8 / 255, "l2": 0.5}`. For a
            release, the default is its own threats.
        norm: The threat model of a single `eps`. The default is `"linf"`.
        limit: The maximum number of images to attack.
        attacks: The names of the attacks to run instead of the default schedule.
        weights: A safetensors or state dict file, for a model specified as `module:callable` or `timm/NAME`.
        mean: One value, or one for each channel, to subtract from the pixels before the model's forward pass.
        std: One value, or one for each channel, to divide by after `mean` is subtracted.
        channel_order: `"rgb"` or `"bgr"`: the channel order of the model's input, and of `mean` and `std`.
        classes: The class name of each of the model's outputs, in order.
        save: A directory in which to save the adversarial examples.
        curve: Also measure robust accuracy as a function of eps.
        seed: The seed of the attacks.
        workspace: The provider's directory, if `model` names one of its hoplites.

    Returns:
        The result. Its `warnings` list anything that makes the measurement less reliable.

    Raises:
        HopliteError: The model cannot be loaded, or a check shows that the measurement would be invalid.
    """
    from hoplite_core.audit import require_libraries

    require_libraries()
    from hoplite_core.audit.options import AuditOptions
    from hoplite_core.audit.run import audit_arrays
    from hoplite_core.threats import Threat, parse_eps
    from hoplite_core.workspace.layout import Workspace

    if norm and (eps is None or isinstance(eps, Mapping)):
        raise UsageError(
            f"norm={norm!r} requires a single eps, got eps={eps!r}. For several threats, map each norm to its eps."
        )
    eps_by_norm: Mapping[Norm, float | str] = {}
    if isinstance(eps, Mapping):
        eps_by_norm = eps
    elif eps is not None:
        eps_by_norm = {norm or "linf": eps}
    options = AuditOptions(
        threats=[Threat(threat_norm, parse_eps(threat_eps)) for threat_norm, threat_eps in eps_by_norm.items()],
        limit=limit,
        attacks=attacks.split(",") if isinstance(attacks, str) else attacks,
        weights=_to_path(weights),
        mean=mean,
        std=std,
        channel_order=channel_order,
        classes=classes,
        save=_to_path(save),
        curve=curve,
        seed=seed,
        workspace=Workspace.from_path(_to_path(workspace or os.environ.get("HOPLITE_WORKSPACE"))),
    )
    return audit_arrays(model, images, labels, options)


def _to_path(value: str | os.PathLike[str] | None) -> Path | None:
    return Path(value).expanduser() if value else None
