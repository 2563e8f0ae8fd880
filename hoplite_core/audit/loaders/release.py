"""The loader for a hoplite's champion, read from the package that consumers receive."""

from dataclasses import replace
from pathlib import Path

from hoplite_core.audit.loaded_model import LoadedModel
from hoplite_core.audit.loaders.onnx_model import load_onnx_model
from hoplite_core.audit.preprocessing import ResizeSpec
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import restore_defences
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.repository.ledger import Ledger, Release
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageSize
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import compute_file_sha256, is_file
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import SPLITS_FILE, WEIGHTS_FILE


def load_release(ledger: Ledger, name: str, workspace: Workspace) -> LoadedModel:
    """Load the champion of the hoplite `name`, with the classes, threats and preprocessing of its manifest.

    Raises:
        HopliteError: Every release is withdrawn, or the weights that adaptive attacks need are missing or modified.
    """
    champion = ledger.get_champion(name)
    if champion is None:
        raise HopliteError(f"Every release of {name!r} is withdrawn. Create a new one with `hoplite run {name}`.")
    manifest = champion.manifest
    package = Package.from_zip(encryption.decrypt_bytes(ledger.read_ciphertext(champion), champion.key, manifest.title))
    loaded_model = load_onnx_model(package.model, manifest.title)
    run_directory = workspace.get_run_directory(name, champion.record.run_id)
    defences = restore_defences(manifest.defence_settings)
    if any(attack.against != "detectors" for attack in defences.adaptive_attacks):
        # Adaptive attacks need the defences as modules. `reference_forward` verifies them against the package.
        classifier = _load_verified_classifier(champion, run_directory / WEIGHTS_FILE)
        loaded_model = replace(loaded_model, network=classifier.to(loaded_model.device))
    transform = manifest.framing
    return replace(
        loaded_model,
        resize_spec=ResizeSpec(
            size=ImageSize(*manifest.shape[1:]),
            description="as its consumers do",
            interpolation=transform.interpolation if transform else "bilinear",
            transform=transform,
        ),
        class_names=manifest.classes,
        threats=[Threat.parse(threat) for threat in manifest.threats],
        release_title=manifest.title,
        documents=(),
        pixel_ranges=manifest.pixel_ranges,
        split_table_path=run_directory / SPLITS_FILE,
        has_known_preprocessing=True,
        warnings=[f"From the manifest of {manifest.title}: {warning}" for warning in manifest.warnings],
    )


def _load_verified_classifier(release: Release, path: Path) -> DefendedClassifier:
    if not is_file(path) or compute_file_sha256(path) != release.record.weights_sha256:
        raise HopliteError(
            f"{path} is missing or modified, and the adaptive attacks on {release.manifest.title} require it. "
            "Restore the file from the registry or a backup."
        )
    return deserialize_classifier(path.read_bytes())
