"""Resuming interrupted runs.

`ResumeStore` is the only storage for this purpose: stage results, the training checkpoint and the result of the
defence search are all entries of it, in `.scratch/stages/NAME/`. `ResumableRun` decides whether a run continues an
earlier one, and when a run that keeps failing is discarded.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import cloudpickle
from pydantic import AwareDatetime

from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.lifecycle.example_store import StoreIndex
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.utils.filesystem import exists, is_dir, iter_matching_paths, write_atomically
from hoplite_core.utils.schema import VersionedDocument
from hoplite_core.workspace.layout import Workspace

TRAIN_STAGE = "train"
# These two entries have keys of their own, so they stay valid across a change that does not affect training.
CHECKPOINT_ENTRY = "checkpoint"
DEFENCE_SEARCH_ENTRY = "defence-search"
_STATE_ENTRY = "state"

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_FAILURES = 2
_MAX_INTERRUPTIONS = 4  # in one stage
# A run that finished longer ago belongs to an earlier cycle, and the hoplite is due for a new one.
_MAX_FINISHED_RUN_AGE = timedelta(hours=12)
_OBSOLETE_SCRATCH_DIRECTORIES = ("unfinished", "races")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumeStore:
    """Named entries of bytes. An entry loads only under the key that it was saved with.

    A key is any structure of JSON values and dataclasses. Each file starts with the SHA-256 of the key's canonical
    JSON and the content, so one comparison detects both a changed key and a corrupt file.
    """

    directory: Path

    @classmethod
    def for_hoplite(cls, workspace: Workspace, name: str) -> ResumeStore:
        return cls(workspace.get_stages_directory(name))

    def save(self, name: str, key: object, content: bytes) -> None:
        write_atomically(self.directory / name, _compute_checksum(key, content) + content)

    def load(self, name: str, key: object) -> bytes | None:
        """Return the content of entry `name`, or None if missing, unreadable, corrupt or not saved under `key`."""
        try:
            stored = (self.directory / name).read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        return content if stored[:_CHECKSUM_BYTES] == _compute_checksum(key, content) else None

    def has_entry(self, name: str) -> bool:
        """Return whether entry `name` exists, under any key."""
        return exists(self.directory / name)

    def delete(self, name: str) -> None:
        with suppress(OSError):
            (self.directory / name).unlink()

    def delete_entries_except(self, names: Collection[str]) -> None:
        """Delete the entries that are not in `names`, and any temporary file that a killed process left."""
        for path in iter_matching_paths(self.directory, "*"):
            if path.name not in names:
                self.delete(path.name)

    def clear(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


class _RunState(VersionedDocument):
    input_hash: str  # of everything that the stage results depend on
    run_id: str
    seed: int
    updated_at: AwareDatetime
    budget_s: float = 0  # zero until the run starts
    failure_count: int = 0
    interruption_count: int = 0  # since a stage last finished
    is_finished: bool = False


class ResumableRun:
    """The progress of a hoplite's run through its stages.

    Attributes:
        context: The context that was passed in or, if an earlier run had the same data, settings, releases and code,
            a copy with that run's ID and seed.
        is_resumed: Whether an earlier run is resumed.
    """

    def __init__(self, context: RunContext, data_version: str, store_index: StoreIndex) -> None:
        self._store = ResumeStore.for_hoplite(context.workspace, context.name)
        self._data_version = data_version
        self._batch_ids = store_index.submitted_batch_ids
        saved_state = self._load_state()
        restored_context = self._restore_context(context, saved_state) if saved_state else None
        self.is_resumed = restored_context is not None
        self.context = restored_context or context
        if saved_state and self.is_resumed:
            self._state = saved_state
        else:
            self._state = _RunState(
                input_hash=self._hash_inputs(context),
                run_id=context.run_id,
                seed=context.seed,
                updated_at=datetime.now(UTC),
            )

    @property
    def budget_s(self) -> float:
        """The training budget that the run started with."""
        return self._state.budget_s

    @property
    def interruption_count(self) -> int:
        """How often the run was resumed since one of its stages last finished."""
        return self._state.interruption_count

    @property
    def is_finished(self) -> bool:
        """Whether the run's result is already in the history."""
        return self._state.is_finished

    def has_finished_training(self) -> bool:
        return self.is_finished or self._store.has_entry(TRAIN_STAGE)

    def start_or_resume_run(self, budget_s: float) -> float:
        """Record the start of the run, and return its training budget in seconds.

        A resumed run ignores `budget_s` and keeps its original budget, which is part of the checkpoint's key.

        Raises:
            HopliteError: The run was interrupted too often in one stage, and is discarded.
        """
        if not self.is_resumed:
            self.discard()
            self.context.directory.path.mkdir(parents=True, exist_ok=True)
            self._update_state(budget_s=budget_s)
        elif self.interruption_count < _MAX_INTERRUPTIONS:
            self._update_state(interruption_count=self.interruption_count + 1)
        else:
            self.discard()
            raise HopliteError(
                f"Run {self.context.run_id} was interrupted {self.interruption_count + 1} times in one stage and was "
                "discarded. Unless it was stopped on purpose, check this machine for out-of-memory kills."
            )
        return self.budget_s

    def load_stage_result(self, stage: str) -> Any:
        """Return the saved result of `stage`.

        Raises:
            KeyError: The stage has no usable result, and must run.
        """
        if not self._store.has_entry(stage):
            raise KeyError(stage)
        content = self._store.load(stage, self._stage_key)
        if content is not None:
            with suppress(Exception):  # unpickling can raise anything, and the stage can run again
                return cloudpickle.loads(content)
        logger.warning("The saved result of stage %r is unreadable. Running all stages again.", stage)
        self._delete_stage_results()  # the later stages depend on this one
        raise KeyError(stage)

    def save_stage_result(self, stage: str, result: object) -> None:
        self._store.save(stage, self._stage_key, cloudpickle.dumps(result))
        self._update_state(updated_at=datetime.now(UTC), interruption_count=0)

    def mark_run_finished(self) -> None:
        """Record that the run is complete, so that it is not repeated if the rest of its cycle is interrupted."""
        self._update_state(updated_at=datetime.now(UTC), interruption_count=0, is_finished=True)
        self._delete_stage_results()

    def record_failure(self) -> None:
        """Increment the failure count, and discard the run at `_MAX_FAILURES` so that a new run can start."""
        failure_count = self._state.failure_count + 1
        if failure_count >= _MAX_FAILURES:
            self.discard()
        elif self.budget_s and self._store.has_entry(_STATE_ENTRY):
            self._update_state(failure_count=failure_count)

    def discard(self) -> None:
        """Delete the run's state and stage results, so that the next cycle starts a new run."""
        self._store.delete_entries_except([CHECKPOINT_ENTRY, DEFENCE_SEARCH_ENTRY])

    @property
    def _stage_key(self) -> list[str]:
        return [self._state.input_hash, self._state.run_id]

    def _restore_context(self, context: RunContext, state: _RunState) -> RunContext | None:
        """Return the context of the run that `state` describes, or None if that run cannot be resumed."""
        # The run may have added its release to the ledger before it was interrupted.
        own_releases = [release for release in context.releases if release.record.run_id == state.run_id]
        if any(release.withdrawn for release in own_releases):
            return None
        if (own_releases or state.is_finished) and datetime.now(UTC) - state.updated_at > _MAX_FINISHED_RUN_AGE:
            return None
        other_releases = [release for release in context.releases if release not in own_releases]
        restored = replace(context, run_id=state.run_id, seed=state.seed, releases=other_releases)
        if self._hash_inputs(restored) != state.input_hash or not is_dir(restored.directory.path):
            return None
        return restored

    def _hash_inputs(self, context: RunContext) -> str:
        inputs = {
            "data_version": self._data_version,
            "batch_ids": self._batch_ids,
            "from_scratch": context.from_scratch,
            "plugin_attacks": context.plugin_attacks,
            "environment": EnvironmentFingerprint.collect(),
            # These three settings affect no saved stage.
            "settings": context.settings.model_dump(mode="json", exclude={"floors", "approval", "listed"}),
            "releases": [(release.number, release.withdrawn) for release in context.releases],
        }
        return hashlib.sha256(_encode_canonical_json(inputs)).hexdigest()

    def _load_state(self) -> _RunState | None:
        content = self._store.load(_STATE_ENTRY, key=None)
        if content is None:
            return None
        try:
            return _RunState.parse(content, "The state of the interrupted run")
        except HopliteError:  # another version wrote it
            return None

    def _update_state(self, **changes: object) -> None:
        self._state = self._state.model_copy(update=changes)
        self._store.save(_STATE_ENTRY, key=None, content=self._state.to_bytes())

    def _delete_stage_results(self) -> None:
        self._store.delete_entries_except([_STATE_ENTRY, CHECKPOINT_ENTRY, DEFENCE_SEARCH_ENTRY])


def delete_obsolete_state(workspace: Workspace) -> None:
    """Delete the checkpoints and defence search results of versions before 0.3, which cannot be resumed."""
    for directory_name in _OBSOLETE_SCRATCH_DIRECTORIES:
        shutil.rmtree(workspace.scratch_directory / directory_name, ignore_errors=True)


def _compute_checksum(key: object, content: bytes) -> bytes:
    checksum = hashlib.sha256(_encode_canonical_json(key) + b"\n")
    checksum.update(content)
    return checksum.digest()


def _encode_canonical_json(key: object) -> bytes:
    return json.dumps(key, sort_keys=True, separators=(",", ":"), default=asdict).encode()
