"""The train stage on a real Ray cluster, with workers that die or diverge."""

import contextlib
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.lifecycle.resume import CHECKPOINT_ENTRY, ResumeStore
from hoplite_core.workspace.run_directory import WEIGHTS_FILE
from hoplite_tasks.ray_backend import executor
from hoplite_tasks.stages import train
from hoplite_tasks.stages.train import ResumableTraining, TrainingError
from tests.support.progress import collect_progress
from tests.support.run_contexts import TRAINING_STEPS, create_context

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def list_child_processes(title=""):
    processes = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title):
                processes.append(process)
    return processes


def list_socket_addresses():
    addresses = set()
    for process in list_child_processes():
        with contextlib.suppress(psutil.Error):
            for connection in process.net_connections():
                addresses |= {endpoint.ip for endpoint in (connection.laddr, connection.raddr) if endpoint}
    return addresses


@pytest.mark.parametrize(
    ("worker_count", "title"), [(1, "ray::_train_classifier_on_worker"), (2, "ray::RayTrainWorker")]
)
def test_train_challenger_resumes_after_worker_is_killed(ray, dataset, tmp_path, monkeypatch, worker_count, title):
    save_checkpoint = ResumableTraining.save_checkpoint
    workers = []
    addresses = set()

    def save_checkpoint_and_kill_worker_once(training, checkpoint):
        save_checkpoint(training, checkpoint)
        if not workers:
            workers.extend(list_child_processes(title))
            addresses.update(list_socket_addresses())
            workers[-1].kill()

    monkeypatch.setattr(ResumableTraining, "save_checkpoint", save_checkpoint_and_kill_worker_once)
    context = create_context(tmp_path, workers=worker_count)
    with collect_progress() as events:
        challenger = train.train_challenger(context, executor, dataset)

    assert len(workers) == challenger.training.worker_count == worker_count
    assert challenger.training.state.steps == TRAINING_STEPS
    (resumption,) = challenger.resumptions
    assert 0 < resumption.step < TRAINING_STEPS
    assert addresses <= LOOPBACK_ADDRESSES
    before, after = "\n".join(event.message for event in events).split(f"checkpoint at step {resumption.step},")
    assert "training from scratch" in before
    assert "training from scratch" in after
    model = deserialize_classifier(context.directory.read_file(WEIGHTS_FILE))
    assert np.array_equal(model(torch.tensor(dataset.test.images) / 255).argmax(1), dataset.test.labels)
    assert not ResumeStore.for_hoplite(context.workspace, "bars").has_entry(CHECKPOINT_ENTRY)


def test_train_challenger_raises_training_error_on_divergence(ray, dataset, tmp_path, monkeypatch):
    train_on_worker = train._train_classifier_on_worker

    def train_with_nan_learning_rate(*arguments, **options):
        with mock.patch("hoplite_core.optim.config.Hyperparameters.get_learning_rate", return_value=float("nan")):
            return train_on_worker(*arguments, **options)

    monkeypatch.setattr(train, "_train_classifier_on_worker", train_with_nan_learning_rate)
    with pytest.raises(TrainingError, match=r"^Training diverged"):
        train.train_challenger(create_context(tmp_path), executor, dataset)
