"""The model that a hoplite was added with (`--from`). Training starts from it, and reports compare with it."""

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.defences.serialization import (
    deserialize_classifier,
    serialize_classifier,
    serialize_original_state_dict,
)
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.models.execution import get_default_device
from hoplite_core.models.pretrained import NETWORK_FILENAME
from hoplite_core.training.linear_probe import fit_new_head
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_core.workspace.run_directory import PRETRAINED_WEIGHTS_FILE, STATE_DICT_FILE
from hoplite_tasks.executor import Executor
from hoplite_tasks.ray_backend.dataset_ref import DatasetSplitRef


def check_pretrained_defences(context: RunContext) -> None:
    """Raise `HopliteError` before the data stages if a defence cannot be applied to the pretrained model."""
    if weights := _read_original_weights(context):
        context.defences.check_model(deserialize_classifier(weights))


def load_pretrained_weights(context: RunContext, executor: Executor, dataset: Dataset) -> bytes | None:
    """Return the serialized pretrained model, or None if the hoplite has none.

    If the model needs a new head, the head is fitted on `dataset.train` once in each run.
    """
    if not (context.pretrained and context.pretrained.needs_new_head):
        return _read_original_weights(context)
    if not context.directory.has_file(PRETRAINED_WEIGHTS_FILE):
        report_progress(ProgressEvent("fitting a new head on frozen features"))
        train = DatasetSplitRef.from_part(dataset.train)
        task = executor.submit_task(_fit_head_on_worker, _read_original_weights(context), train, len(dataset.classes))
        context.directory.write_file(PRETRAINED_WEIGHTS_FILE, task.result())
    return context.directory.read_file(PRETRAINED_WEIGHTS_FILE)


def export_state_dict(context: RunContext, weights: bytes) -> None:
    """Save `weights` under the parameter names of the pretrained model. No-op if `context.pretrained` is None."""
    if context.pretrained and (state_dict := serialize_original_state_dict(deserialize_classifier(weights))):
        context.directory.write_file(STATE_DICT_FILE, state_dict)


def _read_original_weights(context: RunContext) -> bytes | None:
    directory = context.settings.pretrained_directory
    return (context.workspace.root / directory / NETWORK_FILENAME).read_bytes() if directory else None


def _fit_head_on_worker(weights: bytes, train: DatasetSplitRef, class_count: int) -> bytes:
    model = fit_new_head(deserialize_classifier(weights), train.open(), class_count, get_default_device())
    return serialize_classifier(model)
