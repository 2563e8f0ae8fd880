"""The harness that runs a trainer for a time budget and evaluates its model. It needs only torch and NumPy."""

import copy
import json
import resource
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.optim.config import MAX_VALIDATION_COUNT
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.trainer import TrainingResult, train_classifier
from hoplite_core.training.validation import ValidationMetrics, validate_model

# For each peer, the peer on which its learning rate is tuned. The two PGD trainers implement the same method.
TUNING_PEERS = {
    "art_fast": "art_fast",
    "art_trades": "art_trades",
    "torchattacks_pgd": "torchattacks_pgd",
    "art_madry": "torchattacks_pgd",
}
# For a ResNet, 0.01 is best in a short tuning run but diverges in the full run.
PEER_LEARNING_RATES = {"cnn": (0.001, 0.003, 0.01), "resnet": (0.001, 0.003)}


@dataclass(frozen=True)
class PeerSettings:
    """The peers' batch size, number of PGD steps, and the `Augmentation.crop` that replaces shifts if positive."""

    batch_size: int = 128
    attack_steps: int = 7
    crop: float = 0.0

    @property
    def relative_step_size(self) -> float:
        """PGD's step size divided by eps: 1/4 for the 7 steps of Madry et al. 2018."""
        return 1.75 / self.attack_steps


@dataclass(frozen=True)
class BenchmarkTask:
    """The data, threat and device that all trainers share, and the settings that all peers share."""

    train: Part
    validation: Part
    test: Part
    class_count: int
    threat: Threat
    device: torch.device
    peer_settings: PeerSettings = PeerSettings()


PeerTrainer = Callable[[nn.Module, torch.optim.Optimizer, BenchmarkTask], None]
"""A function that trains indefinitely. Its optimizer raises an exception when the budget is exhausted."""


type BenchmarkOutput = tuple[DefendedClassifier, dict[str, Any]]  # a trained model and its JSON-serializable result


def run_hoplite(task: BenchmarkTask, budget_s: float, seed: int) -> BenchmarkOutput:
    """Train from scratch on `task` for `budget_s` with Hoplite's defaults, and evaluate the model."""
    config = TrainingConfig(task.class_count, (task.threat,), budget_s, seed=seed)
    return evaluate_training(train_classifier(config, task.train, task.validation, task.device), task)


def evaluate_training(training: TrainingResult, task: BenchmarkTask) -> BenchmarkOutput:
    """Evaluate the model of `training` on `task.test`."""
    model = training.model.to(task.device)
    state = training.state
    return model, _evaluate_model(model, task, training.elapsed_s, state.epochs, state.validation_history)


def run_peer(
    peer: PeerTrainer, initial: DefendedClassifier, task: BenchmarkTask, budget_s: float, learning_rate: float
) -> BenchmarkOutput:
    """Train a copy of `initial` with `peer`, and evaluate its best checkpoint.

    Unlike Hoplite's, a peer's validation time is not charged to its budget.
    """
    model, checkpoints = train_peer(peer, initial, task, budget_s, learning_rate)
    history = [_validate_checkpoint(model, checkpoint, task) for checkpoint in checkpoints]
    best_index = np.argmax([metrics.selection_score for metrics in history])
    model.load_state_dict(checkpoints[best_index].weights)
    epochs = history[-1].step * task.peer_settings.batch_size / len(task.train)
    return model, _evaluate_model(model, task, history[-1].elapsed_s, epochs, history) | {"rate": learning_rate}


def train_peer[Model: nn.Module](
    peer: PeerTrainer, initial: Model, task: BenchmarkTask, budget_s: float, learning_rate: float
) -> tuple[Model, list[PeerCheckpoint]]:
    """Train a copy of `initial` with `peer` for `budget_s`, and return it and its checkpoints."""
    torch.manual_seed(0)
    np.random.seed(0)
    model = copy.deepcopy(initial).to(task.device)
    optimizer = _BudgetedAdamW(model, learning_rate, budget_s)
    with suppress(_BudgetExhaustedError):
        peer(model, optimizer, task)
    return model, optimizer.checkpoints


def run_tuning_trial(
    peer: PeerTrainer, initial: DefendedClassifier, task: BenchmarkTask, budget_s: float, learning_rate: float
) -> ValidationMetrics:
    """Train a copy of `initial` with `peer` for `budget_s`, and validate its last checkpoint."""
    model, checkpoints = train_peer(peer, initial, task, budget_s, learning_rate)
    return _validate_checkpoint(model, checkpoints[-1], task)


def tune_learning_rate(peer: PeerTrainer, initial: DefendedClassifier, task: BenchmarkTask, budget_s: float) -> float:
    """Return the learning rate with the best validation result after training a built-in network for `budget_s`."""
    return max(
        PEER_LEARNING_RATES[initial.architecture.family],
        key=lambda learning_rate: run_tuning_trial(peer, initial, task, budget_s, learning_rate).selection_score,
    )


def load_or_run(directory: Path, name: str, run: Callable[[], BenchmarkOutput]) -> dict[str, Any]:
    """Return the result in `directory`/`name`.json. On a cache miss, call `run` and save its result and weights."""
    result_path = directory / f"{name}.json"
    if not result_path.exists():
        model, result = run()
        result["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        result_path.with_suffix(".safetensors").write_bytes(serialize_classifier(model))
        result_path.write_text(json.dumps(result))
    return json.loads(result_path.read_bytes())


def format_result(name: str, result: dict[str, Any]) -> str:
    """Format `result` as a row of a Markdown table."""
    test = result["test"]
    title = f"{name}, learning rate {result['rate']}" if "rate" in result else name
    low, high = test["robust_interval"]
    return (
        f"| {title} | {result['network']} | {result['seconds']:.0f} s | {result['epochs']:.1f} | "
        f"{test['clean_accuracy']:.1%} | {test['robust_accuracy']:.1%} ({low:.1%} to {high:.1%}) | "
        f"{test['worst_class']['robust_accuracy']:.0%} | {test['images']} |"
    )


class PeerCheckpoint(NamedTuple):
    step: int
    elapsed_s: float
    weights: dict[str, torch.Tensor]


class _BudgetExhaustedError(Exception):
    pass


class _BudgetedAdamW(torch.optim.AdamW):
    """AdamW that saves evenly spaced checkpoints, and raises `_BudgetExhaustedError` after `budget_s`.

    It overrides the peer's learning rate with a triangular schedule that peaks at 40% of the time (Wong et al. 2020).
    """

    def __init__(self, model: nn.Module, learning_rate: float, budget_s: float) -> None:
        super().__init__(model.parameters(), learning_rate, weight_decay=0.05, fused=True)
        self.checkpoints: list[PeerCheckpoint] = []
        self._model = model
        self._peak_learning_rate = learning_rate
        self._budget_s = budget_s
        self._start_time: float | None = None
        self._completed_steps = 0

    def step(self) -> None:
        if self._start_time is None:
            self._start_time = time.perf_counter()
        elapsed_s = time.perf_counter() - self._start_time
        progress = elapsed_s / self._budget_s
        self.param_groups[0]["lr"] = self._peak_learning_rate * float(np.interp(progress, [0, 0.4, 1], [0, 1, 0]))
        super().step()
        self._completed_steps += 1
        if progress >= (len(self.checkpoints) + 1) / MAX_VALIDATION_COUNT:
            weights = copy.deepcopy(self._model.state_dict())
            self.checkpoints.append(PeerCheckpoint(self._completed_steps, elapsed_s, weights))
            if len(self.checkpoints) == MAX_VALIDATION_COUNT:
                raise _BudgetExhaustedError


def _validate_checkpoint(model: nn.Module, checkpoint: PeerCheckpoint, task: BenchmarkTask) -> ValidationMetrics:
    model.load_state_dict(checkpoint.weights)
    accuracies = validate_model(model, task.validation, [task.threat])
    return ValidationMetrics(checkpoint.step, checkpoint.elapsed_s, 0.0, *accuracies)


def _evaluate_model(
    model: DefendedClassifier,
    task: BenchmarkTask,
    elapsed_s: float,
    epochs: float,
    history: Sequence[ValidationMetrics],
) -> dict[str, Any]:
    evaluation = evaluate_robustness(model, task.test.images, task.test.labels, [task.threat], device=task.device)
    return {
        "network": str(model.architecture),
        "seconds": elapsed_s,
        "epochs": epochs,
        "curve": [
            {
                "step": metrics.step,
                "seconds": metrics.elapsed_s,
                "loss": metrics.loss,
                "clean_accuracy": metrics.clean_accuracy,
                "one_step_accuracy": metrics.fgsm_accuracy,
                "attacked_accuracy": metrics.robust_accuracy,
            }
            for metrics in history
        ],
        "test": evaluation.summary(),
    }
