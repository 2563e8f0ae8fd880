"""The ingest and clean stages, run through DVC.

Each hoplite's data directory is a separate DVC repository. In a shared one, concurrent hoplites would compete for its
lock, and one damaged dvc.lock would stop all of them.
"""

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.issues import CleaningReport
from hoplite_core.datasets.sources import download_sources, fingerprint_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.downloads import record_downloads
from hoplite_core.lifecycle.input_format import PinnedFormat, read_pinned_format
from hoplite_core.lifecycle.prepared_data import PreparedData
from hoplite_core.models.pretrained import NETWORK_FILENAME, PretrainedModelInfo
from hoplite_core.utils import text
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.progress import scope_progress
from hoplite_core.workspace.data_directory import (
    BACKBONE_FILE,
    CHAMPION_SPLITS_FILE,
    CLEANING_FILE,
    DATASET_DIRECTORY,
    DECISIONS_FILE,
    ENCODING_WARNINGS_FILE,
    INITIAL_WEIGHTS_FILE,
    PINNED_FORMAT_FILE,
    REQUEST_FILE,
    SPLIT_TABLE_FILE,
    STAGE_ERROR_FILE,
)
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings
from hoplite_tasks.dvc_backend.repository import (
    LOCK_FILE,
    PIPELINE_FILE,
    VERSION_FILE,
    DataVersion,
    check_workspace_path,
    initialize_repository,
    read_pipeline,
    run_dvc,
)


def prepare_data(
    workspace: Workspace,
    name: str,
    settings: HopliteSettings,
    log_path: Path,
    champion_splits_path: Path | None = None,
    initial_weights: bytes | None = None,
) -> PreparedData:
    """Run the DVC stages that build the dataset of hoplite `name`. Different hoplites may run concurrently.

    Args:
        workspace: The workspace.
        name: The hoplite's name.
        settings: The hoplite's settings.
        log_path: The file that receives DVC's output.
        champion_splits_path: A copy of the split table that the champion was trained with. It replaces a lost table,
            and the current table must extend it.
        initial_weights: The champion's weights, if training would start from them. Screening uses them.

    Raises:
        HopliteError: A stage failed, or the splits are inconsistent with the champion's.
    """
    check_workspace_path(workspace)
    directory = workspace.get_data_directory(name)
    pretrained = None
    backbone = None
    if settings.pretrained_directory:
        pretrained = PretrainedModelInfo.read(workspace.root / settings.pretrained_directory)
        network_path = Path(settings.pretrained_directory, NETWORK_FILENAME)
        network = (workspace.root / network_path).read_bytes()
        backbone = {"path": network_path.as_posix(), "sha256": hashlib.sha256(network).hexdigest()}
        if initial_weights is None:
            initial_weights = network

    request = serialize_request(workspace, settings, pretrained)
    if not exists(directory / REQUEST_FILE) or (directory / REQUEST_FILE).read_bytes() != request:
        record_downloads(workspace, name, settings.sources, workspace.root)
        with scope_progress(name):
            download_sources(settings.sources, workspace.root)  # the DVC stage would too, but it cannot report progress
    pinned_format = read_pinned_format(Ledger(workspace.ledger_file), name, settings)
    _write_stage_inputs(directory, request, pinned_format, initial_weights, champion_splits_path)
    write_atomically(directory / BACKBONE_FILE, json.dumps(backbone).encode())
    _check_out_persistent_outputs(workspace, directory, log_path)
    if champion_splits_path:
        _ensure_champion_splits(directory / SPLIT_TABLE_FILE, champion_splits_path)

    dataset = _run_stages(workspace, name, log_path)
    if not pinned_format.matches_dataset(dataset):  # it was ingested before an approval, a withdrawal or an upgrade
        dataset = _run_stages(workspace, name, log_path, "--force")

    report = CleaningReport.read(directory / CLEANING_FILE)
    # Record the completed version separately, since a failed stage leaves dvc.lock partly updated.
    data_version = DataVersion(version=dataset.version, lock=(directory / LOCK_FILE).read_text(encoding="utf-8"))
    write_atomically(directory / VERSION_FILE, data_version.to_bytes())
    if pretrained:
        pretrained.relabel_dataset(dataset)  # raises for a class that the model lacks
    return PreparedData(
        directory=directory,
        pretrained=pretrained,
        is_reused=not exists(directory / STAGE_ERROR_FILE),
        rejected_count=len(report.rejected),
        warnings=report.warnings,
        report_path=directory / CLEANING_FILE,
        lock=data_version.lock,
        unscreened_classes=report.unscreened_classes,
    )


def serialize_request(workspace: Workspace, settings: HopliteSettings, pretrained: PretrainedModelInfo | None) -> bytes:
    """Serialize the ingest options of `settings` and `pretrained` as request.json. A change makes DVC ingest again."""
    resize_and_crop = None
    if pretrained and (transform := pretrained.resize_and_crop):
        resize_and_crop = {"resize": transform.resize, "crop": transform.crop, "interpolation": transform.interpolation}
    request = {
        "sources": settings.sources,
        "fingerprint": fingerprint_sources(settings.sources, workspace.root),
        "size": settings.size,
        "channels": settings.channels,
        "pixel_range": settings.pixel_range,
        "shape": pretrained.shape if pretrained else None,
        "framing": resize_and_crop,
        "hoplite": version("hoplite-antivirus"),
    }
    return json.dumps(request, indent=2).encode()


def _write_stage_inputs(
    directory: Path,
    request: bytes,
    pinned_format: PinnedFormat,
    initial_weights: bytes | None,
    champion_splits_path: Path | None,
) -> None:
    initialize_repository(directory)
    write_atomically(directory / PIPELINE_FILE, read_pipeline())
    write_atomically(directory / REQUEST_FILE, request)
    write_atomically(directory / PINNED_FORMAT_FILE, pinned_format.model_dump_json().encode())
    if not exists(directory / DECISIONS_FILE):
        (directory / DECISIONS_FILE).touch()
    (directory / STAGE_ERROR_FILE).unlink(missing_ok=True)
    weights_path = directory / INITIAL_WEIGHTS_FILE
    if initial_weights is None:
        weights_path.unlink(missing_ok=True)
    elif not exists(weights_path) or weights_path.read_bytes() != initial_weights:
        write_atomically(weights_path, initial_weights)
    (directory / CHAMPION_SPLITS_FILE).unlink(missing_ok=True)
    if champion_splits_path:
        (directory / CHAMPION_SPLITS_FILE).symlink_to(champion_splits_path.absolute())


def _check_out_persistent_outputs(workspace: Workspace, directory: Path, log_path: Path) -> None:
    """Restore a missing split table or cleaning report, which cannot be rebuilt, from DVC's cache. Ignore failures."""
    missing_paths = [str(path) for path in (SPLIT_TABLE_FILE, CLEANING_FILE) if not exists(directory / path)]
    if missing_paths and exists(directory / LOCK_FILE):
        run_dvc(["checkout", *missing_paths], workspace, directory, log_path)


def _ensure_champion_splits(table_path: Path, champion_table_path: Path) -> None:
    """Copy `champion_table_path` to a missing `table_path`, or verify that `table_path` extends that split table."""
    if not exists(table_path):
        if not exists(champion_table_path):
            raise HopliteError(
                f"{table_path} and its copy {champion_table_path} are both missing. With new splits, the champion "
                "would be evaluated on its training images. Restore either file, or withdraw every release."
            )
        write_atomically(table_path, champion_table_path.read_bytes())
    elif exists(champion_table_path) and not _extends_split_table(table_path, champion_table_path):
        raise HopliteError(
            f"{table_path} does not extend the splits that the champion was trained with, so it would be evaluated on "
            f"its training images. Replace the file with {champion_table_path}, or withdraw every release."
        )


def _extends_split_table(table_path: Path, earlier_table_path: Path) -> bool:
    # Rows are only appended, so a byte comparison usually avoids parsing either table.
    with table_path.open("rb") as file:
        if file.read(earlier_table_path.stat().st_size) == earlier_table_path.read_bytes():
            return True
    return SplitTable.read(table_path).extends(SplitTable.read(earlier_table_path))


def _run_stages(workspace: Workspace, name: str, log_path: Path, *options: str) -> Dataset:
    directory = workspace.get_data_directory(name)
    warnings_path = directory / ENCODING_WARNINGS_FILE
    warnings_path.unlink(missing_ok=True)
    has_succeeded = run_dvc(["repro", *options], workspace, directory, log_path)
    if exists(warnings_path):  # the stages' own output reaches only the log file
        for warning in warnings_path.read_text(encoding="utf-8").splitlines():
            text.logger.warning("%s", warning)
    if not has_succeeded:
        error_path = directory / STAGE_ERROR_FILE
        message = os.fsdecode(error_path.read_bytes()) if exists(error_path) else ""
        raise HopliteError(message or f"DVC could not prepare the data of {name}. See {log_path}.")
    return Dataset.open(directory / DATASET_DIRECTORY)
