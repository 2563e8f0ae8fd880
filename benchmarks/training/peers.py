"""Adversarial trainers from ART and torchattacks."""

from typing import Any

import numpy as np
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.data_generators import DataGenerator
from art.defences.trainer import (
    AdversarialTrainerFBFPyTorch,
    AdversarialTrainerMadryPGD,
    AdversarialTrainerTRADESPyTorch,
)
from art.estimators.classification import PyTorchClassifier
from torch import nn

from benchmarks.training.harness import BenchmarkTask, PeerTrainer
from benchmarks.training.reference_loops import iter_batches, run_reference_loop

_UNLIMITED_EPOCHS = 10**6
_TRADES_BETA = 6.0


def train_art_madry(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run ART's PGD adversarial training (Madry et al. 2018)."""
    classifier = _build_art_classifier(model, optimizer, task)
    trainer = AdversarialTrainerMadryPGD(classifier, eps=task.threat.eps)
    trainer.attack.set_params(**_build_art_pgd_options(task))
    trainer.trainer.fit_generator(_ArtDataGenerator(task), _UNLIMITED_EPOCHS)


def train_art_fast(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run ART's fast adversarial training (Wong et al. 2020)."""
    trainer = AdversarialTrainerFBFPyTorch(_build_art_classifier(model, optimizer, task), task.threat.eps)
    trainer.fit_generator(_ArtDataGenerator(task), _UNLIMITED_EPOCHS)


def train_art_trades(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run ART's TRADES (Zhang et al. 2019)."""
    classifier = _build_art_classifier(model, optimizer, task)
    attack = ProjectedGradientDescent(classifier, **_build_art_pgd_options(task))
    trainer = AdversarialTrainerTRADESPyTorch(classifier, attack, _TRADES_BETA)
    trainer.fit_generator(_ArtDataGenerator(task), _UNLIMITED_EPOCHS)


def train_torchattacks_pgd(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run the reference loop with torchattacks' PGD."""
    eps = task.threat.eps
    settings = task.peer_settings
    attack = torchattacks.PGD(model, eps=eps, alpha=eps * settings.relative_step_size, steps=settings.attack_steps)
    run_reference_loop(model, optimizer, task, attack)


PEER_TRAINERS: dict[str, PeerTrainer] = {
    "art_madry": train_art_madry,
    "art_fast": train_art_fast,
    "art_trades": train_art_trades,
    "torchattacks_pgd": train_torchattacks_pgd,
}


def _build_art_classifier(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> PyTorchClassifier:
    return PyTorchClassifier(
        model,
        loss=nn.CrossEntropyLoss(),
        input_shape=task.train.images.shape[1:],
        nb_classes=task.class_count,
        optimizer=optimizer,
        clip_values=(0, 1),
        device_type="cpu",
    )


def _build_art_pgd_options(task: BenchmarkTask) -> dict[str, Any]:
    settings = task.peer_settings
    return {
        "eps": task.threat.eps,
        "eps_step": task.threat.eps * settings.relative_step_size,
        "max_iter": settings.attack_steps,
        "num_random_init": 1,
        "batch_size": settings.batch_size,  # the default of 32 is slower for a larger batch
        "verbose": False,
    }


class _ArtDataGenerator(DataGenerator):
    def __init__(self, task: BenchmarkTask) -> None:
        super().__init__(len(task.train), task.peer_settings.batch_size)
        self._batches = iter_batches(task)
        self._one_hot = np.eye(task.class_count, dtype=np.float32)

    def get_batch(self) -> tuple[np.ndarray, np.ndarray]:
        images, labels = next(self._batches)
        return images.numpy(), self._one_hot[labels.numpy()]
