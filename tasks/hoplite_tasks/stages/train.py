"""The train stage: train the challenger on Ray workers, resuming from a checkpoint after a crash."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version

from hoplite_core.attacks.generation import AdversarialExamples
from hoplite_core.datasets.dataset import Dataset
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.replay import ReplaySelection
from hoplite_core.lifecycle.resume import CHECKPOINT_ENTRY, DEFENCE_SEARCH_ENTRY, ResumeStore
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import Challenger, Resumption
from hoplite_core.models.execution import get_default_device
from hoplite_core.training import distributed
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.dataloader import ReplayBuffer
from hoplite_core.training.loop import Checkpoint, TrainerState
from hoplite_core.training.trainer import TrainingResult, train_classifier
from hoplite_core.utils.progress import ProgressEvent, log_result, report_progress
from hoplite_core.workspace.run_directory import WEIGHTS_FILE
from hoplite_tasks.executor import Executor
from hoplite_tasks.ray_backend.dataset_ref import DatasetSplitRef
from hoplite_tasks.ray_backend.executor import WorkerDiedError, retry_on_worker_death
from hoplite_tasks.ray_backend.worker_group import run_worker_group
from hoplite_tasks.stages.pretrained import load_pretrained_weights
from hoplite_tasks.stages.select_defences import build_training_key, select_defences

_PROGRESS_INTERVAL_S = 1.0
_MIN_RECOMMENDED_EPOCHS = 3
_SECRET_BITS = 62

logger = logging.getLogger(__name__)


class TrainingError(HopliteError):
    """Training itself failed. Unlike an interruption or a cluster failure, this invalidates the checkpoint."""


class ResumableTraining:
    """The attempts at one training, each of which starts from the newest checkpoint in a `ResumeStore`.

    Attributes:
        checkpoint: The newest checkpoint, if there is one for this `key`.
        resumptions: The point at which each attempt resumed.
    """

    def __init__(self, store: ResumeStore, key: object) -> None:
        self._store = store
        self._key = [key, version("hoplite-antivirus"), version("torch")]  # a checkpoint is a pickle
        self._has_new_checkpoint = False
        self.resumptions: list[Resumption] = []
        self.checkpoint = store.load(CHECKPOINT_ENTRY, self._key)
        if self.checkpoint is None and store.has_entry(CHECKPOINT_ENTRY):
            log_result("discarded a checkpoint: it is corrupt, or its data or settings differ")
            self.discard_checkpoint()

    def save_checkpoint(self, checkpoint: bytes) -> None:
        self.checkpoint = checkpoint
        self._has_new_checkpoint = True
        try:
            self._store.save(CHECKPOINT_ENTRY, self._key, checkpoint)
        except OSError:
            logger.warning("Cannot write the checkpoint. Training continues.", exc_info=True)

    def discard_checkpoint(self) -> None:
        self.checkpoint = None
        self._store.delete(CHECKPOINT_ENTRY)

    def run_attempts[Result](self, train: Callable[[bytes | None], Result]) -> Result:
        """Call `train` with the newest checkpoint, and once more if a worker dies.

        If an earlier run's checkpoint leads to a failure before the next checkpoint, it is discarded and training
        starts again. Otherwise it would fail every later run too.
        """
        has_earlier_checkpoint = self.checkpoint is not None
        try:
            return retry_on_worker_death(lambda: self._run_attempt(train))
        except (TrainingError, WorkerDiedError) as error:
            if isinstance(error, TrainingError) or not self._has_new_checkpoint:
                self.discard_checkpoint()
            if self._has_new_checkpoint or not has_earlier_checkpoint:
                raise
            logger.warning("Resuming from the checkpoint failed.", exc_info=True)
        log_result("could not resume from the checkpoint, so training restarts")
        self.resumptions.clear()
        return self.run_attempts(train)

    def _run_attempt[Result](self, train: Callable[[bytes | None], Result]) -> Result:
        if self.checkpoint:
            resumption = _read_resumption(self.checkpoint)
            self.resumptions.append(resumption)
            log_result(
                f"resuming from the checkpoint at step {resumption.step:,}, "
                f"after {resumption.elapsed_s:.0f} s of training"
            )
        return train(self.checkpoint)


def train_challenger(
    context: RunContext,
    executor: Executor,
    dataset: Dataset,
    examples: AdversarialExamples | None = None,
    replay: ReplaySelection | None = None,
) -> Challenger:
    """Select the defences, train the challenger within the run's budget, and save its weights.

    Raises:
        TrainingError: Training diverged or raised an exception.
        WorkerDiedError: A worker died in two attempts.
    """
    worker_count = context.settings.workers
    uses_gpus = executor.get_worker_resources(worker_count).gpus > 0
    if worker_count > len(dataset.train):
        raise HopliteError(
            f"workers={worker_count} exceeds the number of training images, {len(dataset.train)}. Lower `workers`."
        )
    config = build_training_config(context, len(dataset.classes))
    search, champion = select_defences(context, executor, dataset, config)
    if search:
        config = search.build_training_config(config)
    pretrained_weights = load_pretrained_weights(context, executor, dataset)
    champion_weights = context.read_weights(champion) if champion else None
    if champion:
        origin = f"from release {champion.number}"
    else:
        origin = "from the pretrained model" if context.pretrained else "from scratch"

    store = ResumeStore.for_hoplite(context.workspace, context.name)
    checkpoint_key = build_training_key(dataset, config, champion_weights or pretrained_weights) | {
        "batch_ids": replay.store_index.submitted_batch_ids if replay else None,
        "worker_count": worker_count,
        "uses_gpus": uses_gpus,
    }
    attempts = ResumableTraining(store, checkpoint_key)

    def train_from_checkpoint(checkpoint: bytes | None) -> TrainingResult:
        workers = "a worker" if worker_count == 1 else f"{worker_count} workers"
        report_progress(ProgressEvent(f"waiting for {workers}"))
        arguments = (
            config,
            DatasetSplitRef.from_part(dataset.train),
            DatasetSplitRef.from_part(dataset.validation),
            champion_weights,
            pretrained_weights,
            examples,
            replay.buffer if replay else None,
            checkpoint,
            f"training {origin}",
        )
        if uses_gpus or worker_count > 1:
            return run_worker_group(
                worker_count, _train_classifier_on_worker, *arguments, on_checkpoint=attempts.save_checkpoint
            )
        return executor.submit_task(
            _train_classifier_on_worker, *arguments, on_checkpoint=attempts.save_checkpoint
        ).result(retry=False)

    training = attempts.run_attempts(train_from_checkpoint)
    if search:
        training = replace(training, elapsed_s=training.elapsed_s + search.elapsed_s)
    context.directory.write_file(WEIGHTS_FILE, training.weights)
    attempts.discard_checkpoint()
    store.delete(DEFENCE_SEARCH_ENTRY)

    # The trainer can decline a warm start, as it does when the budget allows a larger network.
    _log_training(training, config, origin if training.warm_start else "from scratch")
    return Challenger(
        training=training,
        warm_start=champion.number if champion and training.warm_start else None,
        resumptions=attempts.resumptions,
        defence_search=search,
    )


def build_training_config(context: RunContext, class_count: int) -> TrainingConfig:
    """Convert the settings in `context` to a `TrainingConfig` with a new random `secret`."""
    settings = context.settings
    new_threats = []
    if context.champion:
        new_threats = [threat for threat in context.threats if str(threat) not in context.champion.manifest.threats]
    return TrainingConfig(
        class_count=class_count,
        threats=tuple(context.threats),
        budget_s=settings.budget,
        steps=settings.steps,
        seed=context.seed,
        secret=secrets.randbits(_SECRET_BITS),
        new_threats=tuple(new_threats),
        defences=context.defences,
        false_positive_rate=settings.false_positive_rate,
        ema=settings.ema,
        awp=settings.awp,
        mirror=settings.mirror,
        max_clean_drop=settings.max_clean_drop,
    )


def _read_resumption(content: bytes) -> Resumption:
    checkpoint = Checkpoint.from_bytes(content)
    state = checkpoint.snapshot.state
    return Resumption(state.steps, checkpoint.setup.elapsed_s + state.elapsed_s)


def _log_training(training: TrainingResult, config: TrainingConfig, origin: str) -> None:
    hardware = training.device if training.worker_count == 1 else f"{training.worker_count} {training.device} workers"
    log_result(f"trained {origin} for {training.elapsed_s:.0f} s: {training.state.epochs:.1f} epochs, {hardware}")
    if training.state.epochs < _MIN_RECOMMENDED_EPOCHS and config.steps is None:
        log_result(f"that is under {_MIN_RECOMMENDED_EPOCHS} epochs: a longer --budget should be much more accurate")
    guard = training.state.guard
    if guard.is_bound_unreachable:
        log_result(
            f"Warning: clean accuracy fell by more than max_clean_drop={config.max_clean_drop:g} allows. With the "
            f"defences {config.defences}, the pretrained weights do not meet it either"
        )
    elif min(guard.max_eps_scale, guard.lr_scale, guard.interpolation) < 1:
        log_result(
            f"max_clean_drop={config.max_clean_drop:g} limited the robustness: training ended at "
            f"{guard.max_eps_scale:.0%} of eps and {guard.lr_scale:.0%} of the learning rate, with a weight "
            f"interpolation of {guard.interpolation:g}"
        )
    if detectors := [trial.detector for trial in training.detector_trials if trial.added]:
        log_result(f"added detectors: {', '.join(detectors)}")


def _format_progress(activity: str, state: TrainerState, config: TrainingConfig) -> str:
    message = activity
    if state.validation_history:
        metrics = state.validation_history[-1]
        message += f": validation {metrics.clean_accuracy:.0%} clean"
        if config.defences.trains_against_threats:
            message += f", {metrics.robust_accuracy:.0%} robust"
    return f"{message}, epoch {state.epochs:.0f}"


def _train_classifier_on_worker(
    config: TrainingConfig,
    train: DatasetSplitRef,
    validation: DatasetSplitRef,
    champion_weights: bytes | None,
    pretrained_weights: bytes | None,
    examples: AdversarialExamples | None,
    replay_buffer: ReplayBuffer | None,
    checkpoint: bytes | None,
    activity: str,
    on_checkpoint: Callable[[bytes], None],
) -> TrainingResult:
    next_report_time = 0.0

    def report_state(state: TrainerState) -> None:
        nonlocal next_report_time
        if time.monotonic() >= next_report_time:
            next_report_time = time.monotonic() + _PROGRESS_INTERVAL_S
            report_progress(ProgressEvent(_format_progress(activity, state, config), state.progress))

    train_part = train.open()
    validation_part = validation.open()
    try:
        return train_classifier(
            config,
            train_part,
            validation_part,
            get_default_device(),
            champion=deserialize_classifier(champion_weights) if champion_weights else None,
            pretrained=deserialize_classifier(pretrained_weights) if pretrained_weights else None,
            examples=examples,
            replay_buffer=replay_buffer,
            resume=checkpoint,
            on_progress=report_state,
            on_checkpoint=on_checkpoint,
        )
    except HopliteError as error:
        raise TrainingError(str(error)) from error
    except Exception as error:
        if isinstance(error, RuntimeError) and distributed.get_world_size() > 1:
            raise  # this is how torch reports the death of another worker
        raise TrainingError(f"Training failed: {error!r}. The log has the traceback.") from error
