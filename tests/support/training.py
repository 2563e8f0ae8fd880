"""A small model, data and hyperparameters for training tests."""

from dataclasses import replace

import numpy as np
import torch

from hoplite_core.datasets.dataset import Dataset, IndexRow, Part, write_dataset
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.optim.budget import StepBudget
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training.loop import run_training_loop
from tests.support.bars import BAR_SHAPE, CLASS_COUNT, make_bar_dataset

CPU = torch.device("cpu")
LINF = Threat("linf", 0.1)
L2 = Threat("l2", 0.5)
HYPERPARAMETERS = Hyperparameters(
    batch_size=32, learning_rate=0.03, weight_decay=0.1, logit_adjustment=(0.0,) * CLASS_COUNT, eps_warmup_fraction=0.15
)
DATA = make_bar_dataset(300)
VALIDATION = make_bar_dataset(30, seed=1)
TEST = make_bar_dataset(60, seed=2)


def build_model(device=CPU):
    return DefendedClassifier.from_seed(Architecture(BAR_SHAPE, CLASS_COUNT, width=8, block_count=0), seed=0).to(device)


def train_model(threats, steps, model=None, overrides=None, data=DATA, **loop_options):
    """Train with `overrides` applied to `HYPERPARAMETERS`, and return the model and its `TrainerState`."""
    model = model or build_model()
    hyperparameters = replace(HYPERPARAMETERS, **overrides or {})
    state = run_training_loop(model, data, VALIDATION, threats, hyperparameters, StepBudget(steps), **loop_options)
    return model, state


def measure_robust_accuracy(model, threats, attacks=None):
    return evaluate_robustness(
        model, TEST.images, TEST.labels, threats, attacks=attacks, device=model.device
    ).robust_accuracy


def make_part(images, labels, groups=None):
    """Return a `Part` in which each image has its index as its path and hash and, by default, as its group."""
    names = tuple(map(str, range(len(labels))))
    if groups is None:
        groups = np.arange(len(labels))
    return Part(np.asarray(images, np.uint8), np.asarray(labels), groups, paths=names, hashes=names)


def create_dataset(directory, classes, parts):
    """Write `parts`, a `Part` for each split, to `directory` and return the opened `Dataset`."""
    rows = {
        split: [IndexRow(int(label), index, str(index), str(index)) for index, label in enumerate(part.labels)]
        for split, part in parts.items()
    }
    images = {split: part.images for split, part in parts.items()}
    write_dataset(directory, classes, ImageShape(*images["train"].shape[1:]), rows, images)
    return Dataset.open(directory)
