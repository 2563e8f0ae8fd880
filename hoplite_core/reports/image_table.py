"""What makes a report verifiable: images.csv with per-image results and hashes, and the package versions."""

import hashlib
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

from numpy.typing import NDArray

from hoplite_core.evaluation.result import FLAGGED, EvaluationResult
from hoplite_core.utils.text import encode_csv


def get_package_versions() -> dict[str, str]:
    """Return the installed version of each package that affects an evaluation."""
    return {package: version(package) for package in ("hoplite-antivirus", "torch", "onnxruntime")}


def hash_images(images: NDArray[Any]) -> list[str]:
    """Return the SHA-256 of each image's values, in CHW order and in the dtype of `images`."""
    return [hashlib.sha256(image.tobytes()).hexdigest() for image in images]


def build_image_table(
    result: EvaluationResult, class_names: Sequence[str], paths: Sequence[str], hashes: Sequence[str]
) -> bytes:
    """Return the content of images.csv, with one row per image. `paths` may be empty."""
    columns = {
        "image": [str(index) for index in range(result.image_count)],
        "path": list(paths) or [""] * result.image_count,
        "sha256": hashes,
        "label": [class_names[label] for label in result.labels],
        "prediction": [class_names[prediction] for prediction in result.predictions],
        "robust": _format_flags(result.robust()),
    }
    for threat, attack_names in result.broken_by.items():
        columns[f"broken under {threat} by"] = attack_names.tolist()
    for threat, is_certified in result.certified.items():
        columns[f"certified under {threat}"] = _format_flags(is_certified)
    if result.with_rejection:
        columns["flagged when clean"] = _format_flags(result.with_rejection.predictions == FLAGGED)
        columns["robust with rejection"] = _format_flags(result.with_rejection.robust())
    return encode_csv([list(columns), *zip(*columns.values(), strict=True)])


def _format_flags(flags: Iterable[object]) -> list[str]:
    return ["yes" if flag else "no" for flag in flags]
