"""The training entry point: model selection, the training loop, calibration and detector fitting, in one budget."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from hoplite_core.attacks.generation import AdversarialExamples
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier, Step
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.optim.budget import Budget, StepBudget, TimeBudget
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training import distributed
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.config import TrainingConfig, TrainingSetup
from hoplite_core.training.dataloader import ReplayBuffer
from hoplite_core.training.detectors import (
    DetectorTrial,
    check_validation_size,
    compute_min_validation_size,
    fit_detectors,
    select_detectors,
)
from hoplite_core.training.fine_tuning import (
    build_reference,
    check_fine_tuning_budget,
    select_reference_model,
    set_up_fine_tuning,
)
from hoplite_core.training.heuristics import compute_logit_adjustment
from hoplite_core.training.loop import (
    Checkpoint,
    TrainerState,
    TrainingSnapshot,
    run_training_loop,
)
from hoplite_core.training.model_selection import set_up_training
from hoplite_core.training.recipes import get_recipe
from hoplite_core.training.validation import estimate_inverse_temperature

_CHECKPOINTS_PER_RUN = 10
_MAX_CHECKPOINT_INTERVAL_S = 120
_SOURCE_MODEL_BUDGET_FRACTION = 0.04
_DETECTOR_FIT_BUDGET_FRACTION = 0.1
_DETECTOR_SELECTION_BUDGET_FRACTION = 0.04
_CALIBRATION_SIZE_MULTIPLIER = 4  # on the validation size. It runs no attack, so it still costs less than a validation


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_classifier`.

    Attributes:
        model: The trained and calibrated model, on the CPU.
        hyperparameters: The hyperparameters that were chosen.
        state: The final state of the training loop.
        warm_start: Whether training started from the champion.
        examples_used: The number of pregenerated examples that were trained on.
        elapsed_s: The total training time, including the time before an interruption.
        device: The type of the training device, such as "cpu" or "cuda".
        worker_count: The number of data-parallel workers.
        detector_trials: The outcome of detector selection.
    """

    model: DefendedClassifier
    hyperparameters: Hyperparameters
    state: TrainerState
    warm_start: bool
    examples_used: int
    elapsed_s: float
    device: str
    worker_count: int
    detector_trials: Sequence[DetectorTrial] = ()

    @cached_property
    def weights(self) -> bytes:
        """The model in safetensors format."""
        return serialize_classifier(self.model)


def train_classifier(
    config: TrainingConfig,
    data: Part,
    validation: Part,
    device: torch.device,
    *,
    champion: DefendedClassifier | None = None,
    pretrained: DefendedClassifier | None = None,
    examples: AdversarialExamples | None = None,
    replay_buffer: ReplayBuffer | None = None,
    resume: bytes | None = None,
    on_progress: Callable[[TrainerState], None] = lambda state: None,
    on_checkpoint: Callable[[bytes], None] | None = None,
) -> TrainingResult:
    """Train a defended classifier from `resume`, or else `champion`, or else `pretrained`, or else from scratch.

    In data-parallel training, every worker calls this with the same arguments and gets the same weights.

    Args:
        config: The run's configuration. Its budget includes model selection, validation and detector fitting.
        data: The training split.
        validation: The split for checkpoint selection, temperature scaling and detector thresholds.
        device: The training device.
        champion: The model to warm-start from. It is not modified.
        pretrained: The traced model to fine-tune, from which `champion` descends. Training stays close to its features
            and its clean accuracy.
        examples: Pregenerated examples against `champion`, which initialize the stored perturbations.
        replay_buffer: Examples to mix into every batch.
        resume: A checkpoint that `on_checkpoint` received in a run with the same arguments.
        on_progress: Called after each chunk of steps.
        on_checkpoint: Called periodically with a serialized checkpoint, on rank 0 only.

    Returns:
        The model and a record of its training.

    Raises:
        HopliteError: The loss is not finite, `validation` is too small for the detectors, a defence does not support
            the model, or the budget is too small to fine-tune `pretrained`.
    """
    # Import torch's compiler and initialize the device before the timer starts.
    torch.optim.AdamW([torch.zeros(1, device=device)])
    start_time = time.perf_counter()
    checkpoint = Checkpoint.from_bytes(resume) if resume else None
    check_validation_size(config, validation)
    detector_fraction = _get_detector_budget_fraction(config, len(validation))
    requested_config = config
    config = replace(config, budget_s=config.budget_s * (1 - detector_fraction))
    network_budget_s = _compute_network_budget(config)
    network_config = replace(config, budget_s=network_budget_s)

    reference_model = select_reference_model(champion, pretrained)
    anchor = FeatureAnchor(copy.deepcopy(reference_model).to(device), data) if reference_model else None
    if checkpoint:
        model = checkpoint.model
        setup = checkpoint.setup
    elif anchor:
        model, setup = set_up_fine_tuning(network_config, data, champion or anchor.pretrained, anchor, device)
        if not champion:
            check_fine_tuning_budget(requested_config, setup.image_count)
    else:
        model, setup = set_up_training(network_config, data, device, champion)
    model.to(device)
    model.inverse_temperature = 1.0  # the loss expects a champion's uncalibrated logits
    if not checkpoint:
        _fit_preprocessors(model, config, data)

    validation_subset = validation.take(slice(setup.validation_size))
    reference = build_reference(config, anchor, validation, setup.guard_size) if anchor else None
    source_model_count = get_recipe(setup.hyperparameters.recipe).source_model_count
    run_loop = partial(
        run_training_loop,
        data=data,
        validation=validation_subset,
        threats=config.trained_threats,
        hyperparameters=setup.hyperparameters,
        examples=examples,
        replay_buffer=replay_buffer,
        reference=reference,
        source_models=[
            _train_source_model(config, data, validation_subset, device, seed) for seed in range(source_model_count)
        ],
    )
    teacher = checkpoint.teacher if checkpoint else None
    if config.defences.needs_teacher and not teacher:
        teacher = copy.deepcopy(model)
        # The teacher gets all the remaining time except the student's.
        unavailable_s = time.perf_counter() - start_time + network_budget_s
        run_loop(
            teacher,
            budget=_build_budget(config, used_s=unavailable_s, reserved_s=setup.validation_duration_s),
            seed=config.seed + 1,
            on_progress=lambda snapshot: on_progress(snapshot.state),
        )
    setup = replace(setup, elapsed_s=setup.elapsed_s + time.perf_counter() - start_time)

    checkpointer = _PeriodicCheckpointer(model, setup, teacher, config.budget_s, on_checkpoint)

    def report_progress(snapshot: TrainingSnapshot) -> None:
        on_progress(snapshot.state)
        checkpointer.save_checkpoint_if_due(snapshot)

    state = run_loop(
        model,
        budget=_build_budget(
            config, used_s=setup.elapsed_s + setup.final_check_duration_s, reserved_s=setup.validation_duration_s
        ),
        seed=config.seed,
        teacher=teacher.to(device).requires_grad_(False) if teacher else None,
        resume=checkpoint.snapshot if checkpoint else None,
        on_progress=report_progress,
    )
    loop_end_time = time.perf_counter()

    calibration_data = validation.take(slice(_CALIBRATION_SIZE_MULTIPLIER * len(validation_subset)))
    model.inverse_temperature = estimate_inverse_temperature(model, calibration_data) * config.defences.logit_scale
    batch_size = setup.hyperparameters.batch_size
    detector_image_budget = detector_fraction * state.steps * batch_size
    detector_trials = []
    if model.detectors:
        fit_detectors(model, config, data, validation, detector_image_budget)
    elif config.select_detectors:
        detector_trials = select_detectors(model, config, data, validation, detector_image_budget)
    return TrainingResult(
        model=model.cpu(),
        hyperparameters=setup.hyperparameters,
        state=state,
        warm_start=setup.warm_start,
        examples_used=min(len(examples.indices), state.steps * batch_size) if examples else 0,
        elapsed_s=setup.elapsed_s + state.elapsed_s + time.perf_counter() - loop_end_time,
        device=device.type,
        worker_count=distributed.get_world_size(),
        detector_trials=detector_trials,
    )


class _PeriodicCheckpointer:
    """A timer that passes a serialized `Checkpoint` to `on_checkpoint` at regular intervals, on rank 0 only."""

    def __init__(
        self,
        model: DefendedClassifier,
        setup: TrainingSetup,
        teacher: DefendedClassifier | None,
        budget_s: float,
        on_checkpoint: Callable[[bytes], None] | None,
    ) -> None:
        self._build_checkpoint = partial(Checkpoint, model, setup, teacher=teacher)
        self._on_checkpoint = on_checkpoint if distributed.get_rank() == 0 else None
        self._interval_s = min(budget_s / _CHECKPOINTS_PER_RUN, _MAX_CHECKPOINT_INTERVAL_S)
        self._due_time = time.perf_counter() + self._interval_s

    def save_checkpoint_if_due(self, snapshot: TrainingSnapshot) -> None:
        if self._on_checkpoint and time.perf_counter() >= self._due_time:
            self._on_checkpoint(self._build_checkpoint(snapshot).to_bytes())
            self._due_time = time.perf_counter() + self._interval_s


def _get_detector_budget_fraction(config: TrainingConfig, validation_size: int) -> float:
    if config.defences.detector_count:
        return _DETECTOR_FIT_BUDGET_FRACTION
    can_calibrate = validation_size >= compute_min_validation_size(1, config.false_positive_rate)
    return _DETECTOR_SELECTION_BUDGET_FRACTION if config.select_detectors and can_calibrate else 0.0


def _compute_network_budget(config: TrainingConfig) -> float:
    """Return `config.budget_s` minus the time to fit preprocessors, halved if a teacher must also be trained."""
    budget_s = config.budget_s * (1 - sum(defence.fit_budget_fraction for defence in config.defences))
    return budget_s / 2 if config.defences.needs_teacher else budget_s


def _fit_preprocessors(model: DefendedClassifier, config: TrainingConfig, data: Part) -> None:
    """Fit the trainable preprocessors of `model` on `data`, and broadcast their state from rank 0."""
    for defence in config.defences:
        if defence.fit_budget_fraction and isinstance(preprocessor := model.get_component(defence), Step):
            fit_config = replace(config, budget_s=config.budget_s * defence.fit_budget_fraction)
            preprocessor.fit(data, _build_budget(fit_config), config.seed)
            state = {name: tensor.cpu() for name, tensor in preprocessor.state_dict().items()}
            preprocessor.load_state_dict(distributed.broadcast_from_rank_zero(state))


def _train_source_model(
    config: TrainingConfig, data: Part, validation: Part, device: torch.device, seed: int
) -> DefendedClassifier:
    """Train an undefended source model for ensemble adversarial training: a ResNet if `seed` is odd, else a CNN."""
    shape = ImageShape(*data.images.shape[1:])
    architecture = Architecture(shape, config.class_count, width=16, family="resnet" if seed % 2 else "cnn")
    model = DefendedClassifier.from_seed(architecture, seed).to(device)
    hyperparameters = Hyperparameters(
        batch_size=min(128, len(data)),
        learning_rate=0.03,
        weight_decay=0.05,
        logit_adjustment=compute_logit_adjustment(data, config.class_count),
        validation_count=1,
    )
    budget = _build_budget(config, fraction=_SOURCE_MODEL_BUDGET_FRACTION)
    run_training_loop(model, data, validation, [Threat("linf", 0)], hyperparameters, budget, seed=seed)
    return model.requires_grad_(False)


def _build_budget(
    config: TrainingConfig, *, fraction: float = 1, used_s: float = 0.0, reserved_s: float = 0.0
) -> Budget:
    """Return `fraction` of the configured steps, or else `fraction` of the configured time minus `used_s`."""
    if config.steps:
        return StepBudget(max(1, round(fraction * config.steps)))
    return TimeBudget(max(fraction * config.budget_s - used_s, 0.1), reserved_s)
