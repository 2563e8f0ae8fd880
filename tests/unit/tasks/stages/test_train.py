"""Resuming a training from its checkpoint, with scripted attempts in place of workers."""

import pytest

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.resume import CHECKPOINT_ENTRY, ResumeStore
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.training.config import TrainingSetup
from hoplite_core.training.loop import Checkpoint, TrainerState, TrainingSnapshot
from hoplite_tasks.ray_backend.executor import WorkerDiedError
from hoplite_tasks.stages.train import ResumableTraining, TrainingError
from tests.support.progress import collect_progress
from tests.support.training import build_model


def make_checkpoint(step):
    hyperparameters = Hyperparameters(8, 0.1, 0.0, (0.0,))
    setup = TrainingSetup(False, hyperparameters, validation_size=8, validation_duration_s=0.1, elapsed_s=1.0)
    snapshot = TrainingSnapshot(TrainerState(steps=step, elapsed_s=2.0), {}, None)
    return Checkpoint(build_model(), setup, snapshot).to_bytes()


EARLY = make_checkpoint(10)
LATE = make_checkpoint(20)


@pytest.fixture
def store(tmp_path):
    """A store with the checkpoint `EARLY`, as a killed run leaves it."""
    store = ResumeStore(tmp_path / "bars")
    ResumableTraining(store, "key").save_checkpoint(EARLY)
    return store


def run_scripted_attempts(training, *attempts):
    """Run attempts that each save a checkpoint or None, and then raise an error or None.

    Returns the checkpoint that each attempt started from, and the type of the error that ended the last one.
    """
    initial_checkpoints = []
    remaining_attempts = iter(attempts)

    def run_attempt(checkpoint):
        initial_checkpoints.append(checkpoint)
        new_checkpoint, error = next(remaining_attempts)
        if new_checkpoint:
            training.save_checkpoint(new_checkpoint)
        if error:
            raise error

    try:
        training.run_attempts(run_attempt)
    except HopliteError as error:
        return initial_checkpoints, type(error)
    return initial_checkpoints, None


def test_run_attempts_starts_each_attempt_from_newest_checkpoint(store):
    training = ResumableTraining(store, "key")
    with collect_progress() as events:
        initial_checkpoints, error = run_scripted_attempts(training, (LATE, WorkerDiedError), (None, None))
    assert initial_checkpoints == [EARLY, LATE]
    assert error is None
    assert training.resumptions == [(10, 3.0), (20, 3.0)]
    assert "step 10, after 3 s" in events[0].message


def test_resumable_training_discards_checkpoint_with_mismatched_key(store):
    assert ResumableTraining(store, "another key").checkpoint is None
    assert not store.has_entry(CHECKPOINT_ENTRY)


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda content: content[:-1], lambda content: content[:-1] + b"?"],
    ids=["empty", "truncated", "altered"],
)
def test_resumable_training_discards_corrupt_checkpoint(store, corrupt):
    (path,) = store.directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert ResumableTraining(store, "key").checkpoint is None


@pytest.mark.parametrize("errors", [[TrainingError], [WorkerDiedError, WorkerDiedError]])
def test_run_attempts_restarts_when_checkpoint_fails_without_progress(store, errors):
    training = ResumableTraining(store, "key")
    initial_checkpoints, final_error = run_scripted_attempts(training, *[(None, error) for error in [*errors, None]])
    assert initial_checkpoints == [EARLY] * len(errors) + [None]
    assert final_error is None
    assert training.resumptions == []


@pytest.mark.parametrize(
    ("attempts", "expected_checkpoint"),
    [
        ([(LATE, TrainingError)], None),
        ([(None, TrainingError), (None, TrainingError)], None),
        ([(LATE, WorkerDiedError), (None, WorkerDiedError)], LATE),
        ([(None, HopliteError)], EARLY),
    ],
    ids=["diverged", "diverged after a restart too", "died twice after progress", "cluster error"],
)
def test_run_attempts_preserves_only_usable_checkpoint_after_failure(store, attempts, expected_checkpoint):
    _, error = run_scripted_attempts(ResumableTraining(store, "key"), *attempts)
    assert error is attempts[-1][1]
    assert ResumableTraining(store, "key").checkpoint == expected_checkpoint


def test_run_attempts_continues_when_no_checkpoint_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    training = ResumableTraining(ResumeStore(tmp_path / "file/bars"), "key")
    initial_checkpoints, error = run_scripted_attempts(training, (LATE, WorkerDiedError), (None, None))
    assert initial_checkpoints == [None, LATE]
    assert error is None
