"""The training loop that runs every recipe, and the checkpoint from which it resumes."""

import copy
import io
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hoplite_core.attacks.generation import AdversarialExamples
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageSize
from hoplite_core.models.execution import Classify
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.optim.budget import Budget
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training import distributed
from hoplite_core.training.clean_accuracy_guard import CleanAccuracyGuard, GuardState, PretrainedReference
from hoplite_core.training.config import TrainingSetup
from hoplite_core.training.dataloader import AdversarialDataLoader, ReplayBuffer
from hoplite_core.training.step import TrainStep
from hoplite_core.training.validation import CheckpointDecision, ValidationMetrics, assess_checkpoint, validate_model


@dataclass
class TrainerState:
    """The progress of a training run.

    Attributes:
        steps: The number of completed steps.
        elapsed_s: The time spent in the loop.
        progress: The completed fraction of the budget.
        epochs: The number of passes over the training split.
        completed_validations: The number of scheduled validations that the run has reached, including skipped ones.
        loss_sum: The sum of the steps' losses since the last validation.
        catastrophic_overfitting_count: The number of detections. Each adds a step to the training attack.
        validation_history: The result of each validation.
        best_metrics: The validation result of the best checkpoint.
        guard: The adjustments that keep a fine-tuned model's clean accuracy.
    """

    steps: int = 0
    elapsed_s: float = 0.0
    progress: float = 0.0
    epochs: float = 0.0
    completed_validations: int = 0
    loss_sum: float = 0.0
    catastrophic_overfitting_count: int = 0
    validation_history: list[ValidationMetrics] = field(default_factory=list)
    best_metrics: ValidationMetrics | None = None
    guard: GuardState = field(default_factory=GuardState)

    @property
    def steps_since_validation(self) -> int:
        """The number of steps since the last validation, or since the start."""
        return self.steps - self.validation_history[-1].step if self.validation_history else self.steps


@dataclass(frozen=True)
class TrainingSnapshot:
    """The state from which the loop can resume. It shares the run's tensors, so the next step invalidates it."""

    state: TrainerState
    optimizer_state: dict[str, Any]
    best_weights: dict[str, Tensor] | None
    fallback_weights: dict[str, Tensor] | None = None


@dataclass(frozen=True)
class Checkpoint:
    """An interrupted run, which another process can resume on any device.

    Stored perturbations are excluded: they are larger than the images, and one epoch rebuilds them.
    """

    model: DefendedClassifier
    setup: TrainingSetup
    snapshot: TrainingSnapshot
    teacher: DefendedClassifier | None = None

    def to_bytes(self) -> bytes:
        """Serialize the checkpoint. The format is valid only for the same version of Hoplite."""
        models = [self.model, self.teacher] if self.teacher else [self.model]
        model_tensors = [
            torch.frombuffer(bytearray(serialize_classifier(model)), dtype=torch.uint8) for model in models
        ]
        buffer = io.BytesIO()
        torch.save((model_tensors, self.setup, self.snapshot), buffer)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Checkpoint:
        """Deserialize the result of `to_bytes` onto the CPU."""
        setup_classes = [TrainingSetup, Hyperparameters, Augmentation, ImageSize]
        snapshot_classes = [TrainingSnapshot, TrainerState, ValidationMetrics, GuardState]
        with torch.serialization.safe_globals([*setup_classes, *snapshot_classes]):
            model_tensors, setup, snapshot = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        model, *teachers = (deserialize_classifier(tensor.numpy().tobytes()) for tensor in model_tensors)
        return cls(model, setup, snapshot, teacher=teachers[0] if teachers else None)


def run_training_loop(
    model: DefendedClassifier,
    data: Part,
    validation: Part,
    threats: Sequence[Threat],
    hyperparameters: Hyperparameters,
    budget: Budget,
    *,
    seed: int = 0,
    examples: AdversarialExamples | None = None,
    replay_buffer: ReplayBuffer | None = None,
    source_models: Sequence[Classify] = (),
    teacher: DefendedClassifier | None = None,
    reference: PretrainedReference | None = None,
    resume: TrainingSnapshot | None = None,
    on_progress: Callable[[TrainingSnapshot], None] = lambda snapshot: None,
) -> TrainerState:
    """Train `model` in place, on its device, and load the weights that performed best on `validation`.

    Args:
        model: The model to train.
        data: The training split.
        validation: The images that select the checkpoint.
        threats: The threats to train and validate against.
        hyperparameters: The run's hyperparameters.
        budget: The time or step budget.
        seed: The seed of all random draws.
        examples: Pregenerated examples that initialize the stored perturbations. They are ignored when resuming.
        replay_buffer: Examples to mix into every batch.
        source_models: The frozen models that ensemble adversarial training attacks.
        teacher: A model whose probabilities replace the labels.
        reference: The pretrained model, if `model` is being fine-tuned.
        resume: The snapshot to continue from.
        on_progress: Called after each chunk of steps.

    Returns:
        The final state of the run.

    Raises:
        HopliteError: The loss is not finite.
    """
    state = resume.state if resume else TrainerState()
    best_weights = resume.best_weights if resume else None
    start_time = time.perf_counter() - state.elapsed_s
    seed += state.steps  # otherwise a resumed run would repeat its first batches
    threat_schedule = hyperparameters.build_threat_schedule(threats)
    dataloader = AdversarialDataLoader(data, threat_schedule, hyperparameters.batch_size, model.device, seed)
    if examples and not resume:
        dataloader.load_examples(examples, hyperparameters.eps_multiplier)
    if replay_buffer:
        dataloader.set_replay_buffer(replay_buffer)
    guard = None
    if reference:
        guard = CleanAccuracyGuard(reference, model, state.guard, resume.fallback_weights if resume else None)

    def schedule_chunk() -> list[float]:
        next_validation = (state.completed_validations + 1) / hyperparameters.validation_count
        chunk = budget.schedule_chunk(state.steps, time.perf_counter() - start_time, until=next_validation)
        return distributed.broadcast_from_rank_zero(chunk)

    anchor = reference.anchor if reference else None
    with closing(TrainStep(model, hyperparameters, seed, source_models, teacher, anchor)) as train_step:
        optimizer = train_step.optimizer
        if resume:
            optimizer.load_state_dict(resume.optimizer_state)
        while state.completed_validations < hyperparameters.validation_count:
            while chunk := schedule_chunk():
                _train_chunk(chunk, train_step, dataloader, hyperparameters, state)
                if guard:
                    guard.adjust_training(optimizer, state.progress)
                state.elapsed_s = time.perf_counter() - start_time
                state.epochs = state.steps * hyperparameters.batch_size / len(data)
                fallback_weights = guard.fallback_weights if guard else None
                on_progress(TrainingSnapshot(state, optimizer.state_dict(), best_weights, fallback_weights))
            state.completed_validations += 1
            if not state.steps_since_validation:
                continue

            validation_start_time = time.perf_counter()
            accuracies = validate_model(optimizer.ema_model, validation, threats)
            budget.reserved_s = time.perf_counter() - validation_start_time
            state.elapsed_s = time.perf_counter() - start_time
            decision = _record_validation(state, accuracies, validation, guard.min_accuracy if guard else 0.0)
            if decision.keep:
                best_weights = copy.deepcopy(optimizer.ema_model.state_dict())
            elif decision.roll_back and best_weights:
                optimizer.roll_back(best_weights)

    assert best_weights is not None
    model.load_state_dict(best_weights)
    if guard:
        guard.enforce_bound(model)
    if state.guard.interpolation < 1:
        assert state.best_metrics
        state.best_metrics = ValidationMetrics(*state.best_metrics[:3], *validate_model(model, validation, threats))
    state.elapsed_s = time.perf_counter() - start_time
    state.progress = 1.0
    return state


def _train_chunk(
    chunk: Sequence[float],
    train_step: TrainStep,
    dataloader: AdversarialDataLoader,
    hyperparameters: Hyperparameters,
    state: TrainerState,
) -> None:
    """Run one step for each progress value in `chunk`, and update `state`, with one device read of the loss."""
    loss_sum: Tensor | float = 0.0
    for progress in chunk:
        epochs = dataloader.epochs
        threat, indices, batch = dataloader.load_next_batch()
        strength = hyperparameters.get_attack_strength(
            progress,
            threat,
            epochs,
            extra_steps=state.catastrophic_overfitting_count,
            max_eps_scale=state.guard.max_eps_scale,
        )
        output = train_step.run(batch, strength, progress, state.guard.lr_scale)
        dataloader.store_perturbations(threat, indices, output.perturbations)
        loss_sum = loss_sum + output.loss
    loss_sum = torch.as_tensor(loss_sum)
    distributed.all_reduce_sum([loss_sum])
    chunk_loss = float(loss_sum)
    state.steps += len(chunk)
    if not math.isfinite(chunk_loss):
        raise HopliteError(
            f"Training diverged: the loss was {chunk_loss} at step {state.steps:,}. "
            "Rerun the training, with --from-scratch if this run was a warm start."
        )
    state.loss_sum += chunk_loss
    state.progress = chunk[-1]


def _record_validation(
    state: TrainerState, accuracies: tuple[float, float, float], validation: Part, min_clean_accuracy: float
) -> CheckpointDecision:
    """Append `accuracies` to `state.validation_history`, and return the result of `assess_checkpoint`.

    An earlier checkpoint below `min_clean_accuracy` does not compete.
    """
    metrics = ValidationMetrics(
        state.steps, state.elapsed_s, state.loss_sum / state.steps_since_validation, *accuracies
    )
    majority_fraction = int(np.bincount(validation.labels).max()) / len(validation)
    history = [earlier for earlier in state.validation_history if earlier.clean_accuracy >= min_clean_accuracy]
    decision = assess_checkpoint(metrics, history, len(validation), majority_fraction)
    state.validation_history.append(metrics)
    state.loss_sum = 0.0
    if decision.catastrophic_overfitting:
        state.catastrophic_overfitting_count += 1
    if decision.keep:
        state.best_metrics = metrics
    return decision
