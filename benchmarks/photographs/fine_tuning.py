"""The steps of a cycle with `--from`, as library calls in one process on the CPU."""

from pathlib import Path

import torch

from benchmarks.training.datasets import open_dataset
from benchmarks.training.harness import BenchmarkTask, PeerSettings
from hoplite_core.audit.model_import import import_model
from hoplite_core.audit.options import AuditOptions
from hoplite_core.datasets.dataset import Dataset
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.linear_probe import fit_new_head
from hoplite_core.training.trainer import TrainingResult, train_classifier

CPU = torch.device("cpu")
PHOTO_PEER_SETTINGS = PeerSettings(batch_size=32, crop=0.5)


def prepare_backbone(
    model_name: str, source: Path, options: AuditOptions, directory: Path
) -> tuple[DefendedClassifier, Dataset]:
    """Return `model_name` with a linear probe as its head, and the dataset of `source`, cached in `directory`."""
    sources = [str(source)]
    weights_path = directory / "backbone.safetensors"
    if not weights_path.exists():
        imported = import_model(model_name, sources, options, new_head=True)
        dataset = open_dataset(directory, sources, imported.info)
        model = fit_new_head(deserialize_classifier(imported.weights), dataset.train, len(dataset.classes), CPU)
        weights_path.write_bytes(serialize_classifier(model))
    return deserialize_classifier(weights_path.read_bytes()), open_dataset(directory, sources)


def build_task(dataset: Dataset, threat: Threat) -> BenchmarkTask:
    """Return the task of `dataset`, with its whole test split."""
    class_count = len(dataset.classes)
    return BenchmarkTask(dataset.train, dataset.validation, dataset.test, class_count, threat, CPU, PHOTO_PEER_SETTINGS)


def fine_tune_model(pretrained: DefendedClassifier, task: BenchmarkTask, budget_s: float) -> TrainingResult:
    """Fine-tune `pretrained` with the configuration of a cycle whose budget is too small for a defence search.

    Raises:
        UsageError: Hoplite refuses `budget_s`.
    """
    config = TrainingConfig(task.class_count, (task.threat,), budget_s, select_detectors=True)
    return train_classifier(config, task.train, task.validation, task.device, pretrained=pretrained)
