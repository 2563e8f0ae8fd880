"""Reproducing a run's evaluation from its directory alone, for `hoplite rescore`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.errors import HopliteError
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.models.execution import get_default_device
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import compute_file_sha256, is_file
from hoplite_core.workspace.run_directory import EVALUATION_FILE, REPORT_FILE, WEIGHTS_FILE

_ACCURACY_TOLERANCE = 0.01  # another processor rounds differently, which changes the attacks' trajectories


class RescoreResult(NamedTuple):
    """The accuracies in a run's report and those of a new evaluation, each by metric name."""

    image_count: int
    recorded: dict[str, float]
    measured: dict[str, float]
    differing_image_count: int

    @property
    def is_reproduced(self) -> bool:
        """Whether no accuracy is below the recorded one by more than one point and more than one image."""
        tolerance = max(_ACCURACY_TOLERANCE, 1 / self.image_count) + 1e-9
        return all(self.measured.get(name, 0) >= accuracy - tolerance for name, accuracy in self.recorded.items())

    def to_json_dict(self) -> dict[str, Any]:
        """Return the output of `hoplite rescore --json`."""
        return {
            "images": self.image_count,
            "recorded": self.recorded,
            "found": self.measured,
            "differing_images": self.differing_image_count,
            "holds": self.is_reproduced,
        }


def rescore_run(run_directory: Path, seed: int | None = None) -> RescoreResult:
    """Verify the hashes in `run_directory` and evaluate its model again, by default with the run's own seed.

    Raises:
        HopliteError: A file is missing or modified, or a plug-in attack of the run is not installed.
    """
    report = _read_verified_report(run_directory)
    device = get_default_device()
    model = deserialize_classifier((run_directory / WEIGHTS_FILE).read_bytes()).to(device)
    for attack in report["plug_in_attacks"]:
        get_attack(attack.partition(" (revision")[0])  # omitting an attack would overestimate the robust accuracy
    with np.load(run_directory / EVALUATION_FILE) as stored:
        result = evaluate_robustness(
            model,
            stored["images"],
            stored["labels"],
            [Threat.parse(threat) for threat in report["threats"]],
            seed=report["seed"] if seed is None else seed,
            device=device,
            with_defence_metrics=True,
        )
        is_different = (result.predictions != stored["predictions"]) | (result.robust() != stored["robust"])
    return RescoreResult(
        image_count=result.image_count,
        recorded=_extract_accuracies(report["test"]),
        measured=_extract_accuracies(result.summary()),
        differing_image_count=int(is_different.sum()),
    )


def _extract_accuracies(summary: dict[str, Any]) -> dict[str, float]:
    accuracies = {"clean": summary["clean_accuracy"], "robust": summary["robust_accuracy"]}
    for threat, accuracy in summary.get("certified_accuracy", {}).items():
        accuracies[f"certified under {threat}"] = accuracy
    return accuracies


def _read_verified_report(run_directory: Path) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads((run_directory / REPORT_FILE).read_bytes())
        filenames = (WEIGHTS_FILE, EVALUATION_FILE, *report["hashes"])
        expected_hashes = {Path(filename).name: report["hashes"][filename] for filename in filenames}
    except OSError, ValueError, LookupError, TypeError:
        raise HopliteError(
            f"{run_directory} has no valid {REPORT_FILE} of a run. Pass a directory such as runs/NAME/CYCLE."
        ) from None
    for filename, expected_hash in expected_hashes.items():
        path = run_directory / filename
        if not is_file(path):
            raise HopliteError(f"{path} is missing. Old runs are pruned; restore the run from a backup.")
        actual_hash = compute_file_sha256(path)
        if actual_hash != expected_hash:
            raise HopliteError(
                f"The SHA-256 of {path} differs from the report's: got {actual_hash}, expected {expected_hash}. "
                "Restore the file from a backup."
            )
    return report
