"""The loaded models, and the background thread that keeps them up to date.

A request keeps the model that it started with, so swapping in a new release fails no request.
"""

import logging
import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import NamedTuple

from hoplite.server.protocol import RequestError
from hoplite_core.delivery.client.state import ClientState
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats.metadata import ReleaseTarget
from hoplite_core.delivery.inference.model import Model
from hoplite_core.delivery.inference.session import SessionConfig
from hoplite_core.errors import HopliteError, format_error
from hoplite_core.utils.filesystem import exists

_POLL_INTERVAL_S = 0.5
_STOP_TIMEOUT_S = 2
_INITIAL_BACKOFF_S = 2.0

logger = logging.getLogger(__name__)


class _ServedRelease(NamedTuple):
    target: ReleaseTarget
    model: Model


class ModelRepository:
    """The models of the hoplites `names`, or of all installed hoplites if `names` is empty.

    Only one thread may call `apply_state`. Any thread may read.
    """

    def __init__(
        self, store: ClientStore, names: Sequence[str], *, allow_withdrawn: bool, session_config: SessionConfig
    ) -> None:
        self.store = store
        self.names = names
        self.state = ClientState()
        self._allow_withdrawn = allow_withdrawn
        self._session_config = session_config
        # A string is the reason why the hoplite is unavailable. The dict is replaced as a whole, never mutated.
        self._entries: dict[str, _ServedRelease | str] = {}

    @property
    def models(self) -> dict[str, Model]:
        """The served models, by name."""
        return {name: entry.model for name, entry in self._entries.items() if isinstance(entry, _ServedRelease)}

    @property
    def unavailable_reasons(self) -> dict[str, str]:
        """The error message of each hoplite that should be served but is not."""
        return {name: entry for name, entry in self._entries.items() if isinstance(entry, str)}

    def get_model(self, name: str, version: str | None = None) -> Model:
        """Return the model `name`, or raise `RequestError` if `name` or its release `version` is not served."""
        entry = self._entries.get(name)
        if entry is None:
            raise RequestError(f"Unknown hoplite {name[:64]!r}. This server has: {', '.join(self._entries)}.", 404)
        if isinstance(entry, str):
            raise RequestError(entry, 503)
        if version not in (None, str(entry.target.release)):
            raise RequestError(
                f"Only release {entry.target.release} of {name!r} is served. Request that version, or omit it.", 404
            )
        return entry.model

    def would_lose_model(self, state: ClientState) -> bool:
        """Return whether applying `state` would leave a served hoplite without a usable release."""
        return any(name in state.installed and not state.list_usable_targets(name) for name in self.models)

    def apply_state(self, state: ClientState) -> None:
        """Load the releases that are new in `state`, and replace the served models atomically."""
        previous_entries = self._entries
        self.state = state
        self._entries = {name: self._load_entry(state, name) for name in self.names or state.installed}
        for name, entry in self._entries.items():
            if entry != previous_entries.get(name):
                logger.info("%s", entry if isinstance(entry, str) else f"Serving {entry.model.manifest.title}.")

    def _load_entry(self, state: ClientState, name: str) -> _ServedRelease | str:
        entry = self._entries.get(name)
        current = entry if isinstance(entry, _ServedRelease) else None
        try:
            target = self.store.get_active_target(state, name, allow_withdrawn=self._allow_withdrawn)
            if current and current.target == target:
                return current
            model = Model(self.store.read_package(name, target), self._session_config)
            model.check_canary()  # also warms up the session before the first request
        except HopliteError as error:
            if current and name in state.installed and not state.is_withdrawn(name, current.target):
                logger.warning("%s Still serving %s.", error, current.model.manifest.title)
                return current
            return str(error)
        return _ServedRelease(target, model)


class BackgroundUpdater:
    """A thread that pulls every `pull_interval_s`, and applies changes that other processes make to the client store.

    If `pull_interval_s` is None, it never accesses the network.
    """

    def __init__(self, repository: ModelRepository, pull_interval_s: float | None) -> None:
        self.failure_count = 0
        self.last_pull_time = 0.0
        self._repository = repository
        self._store = repository.store
        self._pull_interval_s = pull_interval_s
        self._next_pull_time = 0.0
        self._backoff_s = _INITIAL_BACKOFF_S
        self._logged_warnings: dict[str, str | None] = {}

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Load the models, and poll for new releases until the block exits.

        Raises:
            HopliteError: There is no model to serve, or one that was requested by name is unavailable.
        """
        self._load_initial_models()
        stop_event = Event()
        thread = Thread(target=self._poll_for_updates, args=[stop_event], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join(_STOP_TIMEOUT_S)  # an update is safe to interrupt at any point

    def _load_initial_models(self) -> None:
        """Load what is installed. Wait for a pull only if a hoplite has no usable release."""
        repository = self._repository
        state = self._store.read_state()
        names = repository.names or state.installed
        is_complete = bool(names) and all(state.list_usable_targets(name) for name in names)
        pull_error = self._try_pull_releases() if self._pull_interval_s and not is_complete else None
        repository.apply_state(self._store.read_state())
        if not repository.models or (repository.names and repository.unavailable_reasons):
            default_message = f"Nothing is installed in {self._store.directory}. Run `{self._store.update_command}`."
            raise HopliteError(pull_error or next(iter(repository.unavailable_reasons.values()), default_message))

    def _poll_for_updates(self, stop_event: Event) -> None:
        applied_signature = None
        while not stop_event.wait(_POLL_INTERVAL_S):
            try:
                is_pull_due = bool(self._pull_interval_s) and time.monotonic() >= self._next_pull_time
                if is_pull_due:
                    self._try_pull_releases()
                signature = self._get_state_file_signature()
                if is_pull_due or signature != applied_signature:
                    applied_signature = signature
                    self._reload_state()
            except Exception as error:  # the thread must survive any error to attempt the next update
                logger.error("Cannot reload %s: %s", self._store.directory, format_error(error))

    def _get_state_file_signature(self) -> tuple[int, int] | None:
        try:
            stat = self._store.state_file.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns

    def _reload_state(self) -> None:
        state = self._store.read_state()
        if not state.installed and self._repository.models and not exists(self._store.state_file):
            raise HopliteError(f"{self._store.state_file} is missing. The loaded models are still served.")
        if self._repository.would_lose_model(state):
            # A withdrawal is recorded before its replacement is downloaded, and requests must not fail in between.
            if self._pull_interval_s:
                self._try_pull_releases()
            with suppress(HopliteError), self._store.lock():  # wait for another process's pull
                state = self._store.read_state()
        self._repository.apply_state(state)
        for name in self._repository.models:
            warning = self._store.get_status_warning(state, name)
            if warning and warning != self._logged_warnings.get(name):
                logger.warning("%s: %s", name, warning)
            self._logged_warnings[name] = warning

    def _try_pull_releases(self) -> str | None:
        """Pull and schedule the next pull. Return the error message if the pull failed."""
        from hoplite_core.delivery.client import updater  # python-tuf is slow to import

        try:
            updater.pull_releases(self._store, self._repository.names)
        except Exception as error:
            self.failure_count += 1
            self._schedule_pull(self._backoff_s)
            self._backoff_s *= 2
            if self._repository.models:
                logger.warning("The update failed. %s", format_error(error))
            return format_error(error)
        self.last_pull_time = time.time()
        self._backoff_s = _INITIAL_BACKOFF_S
        self._schedule_pull()
        return None

    def _schedule_pull(self, max_delay_s: float = math.inf) -> None:
        delay_s = min(max_delay_s, self._pull_interval_s or 0)
        # The jitter keeps servers that started together from polling the bucket together.
        self._next_pull_time = time.monotonic() + delay_s * random.uniform(0.8, 1)
