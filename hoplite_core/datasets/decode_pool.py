"""An ordered, parallel map over images, with bounded memory use."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import loky
from PIL import Image

from hoplite_core.errors import HopliteError

# Pillow releases the GIL while it decodes, but a small file spends most of its time in Python and needs a process.
_MIN_BYTES_FOR_THREAD = 32 * 2**10
_MIN_FILES_FOR_PROCESSES = 2000
_MAX_WORKERS = 8  # each may hold several copies of an image of 80 million pixels
_MAX_PENDING_BATCHES = 32
_MAX_TASKS_PER_THREAD = 2
_MAX_TASKS_PER_PROCESS = 3
_IDLE_TIMEOUT_S = 60  # an idle worker process exits, so that none outlives a killed parent


def map_batches[Key, Content, Result](
    function: Callable[[list[Content]], list[Result]], items: Iterable[tuple[Key, Content]], batch_size: int = 1
) -> Iterator[tuple[Key, Result]]:
    """Apply `function` to batches of the contents of `items`, and yield each key with its result, in order.

    Only the calling thread iterates over `items`. If `batch_size` is above 1, batches of small files may run in other
    processes, so `function` must be picklable.

    Raises:
        HopliteError: A worker process was killed.
    """
    pending: deque[tuple[list[Key], Future[list[Result]]]] = deque()

    def pop_results() -> Iterator[tuple[Key, Result]]:
        keys, future = pending.popleft()
        return zip(keys, future.result(), strict=True)

    try:
        with _HybridExecutor() as executor:
            for keys, contents in _iter_batches(items, batch_size):
                pending.append((keys, executor.submit(function, contents)))
                while pending and (pending[0][1].done() or len(pending) > _MAX_PENDING_BATCHES):
                    yield from pop_results()
            while pending:
                yield from pop_results()
    except BrokenExecutor:
        raise HopliteError("An image decoding process was killed, possibly for lack of memory. Run again.") from None


class _HybridExecutor(ExitStack):
    """An executor that runs large images in threads, and small images inline or in worker processes."""

    def __init__(self) -> None:
        super().__init__()
        self._core_count = min(loky.cpu_count(), _MAX_WORKERS)
        self._thread_pool = self.enter_context(ThreadPoolExecutor(self._core_count))
        self._running: set[Future[Any]] = set()
        self._small_file_count = 0

    def submit[Content, Result](
        self, function: Callable[[list[Content]], list[Result]], contents: list[Content]
    ) -> Future[list[Result]]:
        self._running = {future for future in self._running if not future.done()}
        is_file_batch = len(contents) > 1 and isinstance(contents[0], bytes)
        if is_file_batch:
            self._small_file_count += len(contents)
        pool: Executor
        if _is_large_image(contents[0]):
            if len(self._running) >= _MAX_TASKS_PER_THREAD * self._core_count:
                wait(self._running, return_when=FIRST_COMPLETED)
            pool = self._thread_pool
        elif is_file_batch and self._should_use_process():
            pool = self._process_pool
        else:
            completed: Future[list[Result]] = Future()
            completed.set_result(function(contents))
            return completed
        future = pool.submit(function, contents)
        self._running.add(future)
        return future

    def _should_use_process(self) -> bool:
        has_capacity = len(self._running) < _MAX_TASKS_PER_PROCESS * (self._core_count - 1)
        return has_capacity and self._small_file_count > _MIN_FILES_FOR_PROCESSES

    @cached_property
    def _process_pool(self) -> Executor:
        """A loky process pool.

        Unlike multiprocessing, loky neither forks a threaded process nor reruns the main module.
        """
        # Otherwise the workers and their resource trackers would import a `random.py` from the current directory.
        os.environ["PYTHONSAFEPATH"] = "1"
        pool: Executor = loky.ProcessPoolExecutor(
            self._core_count - 1,
            timeout=_IDLE_TIMEOUT_S,
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),
        )
        return self.enter_context(pool)


def _iter_batches[Key, Content](
    items: Iterable[tuple[Key, Content]], batch_size: int
) -> Iterator[tuple[list[Key], list[Content]]]:
    """Yield the keys and contents of up to `batch_size` consecutive `items`. A large image is yielded alone."""
    keys: list[Key] = []
    contents: list[Content] = []
    for key, content in items:
        is_large = _is_large_image(content)
        if not is_large:
            keys.append(key)
            contents.append(content)
        if keys and (is_large or len(keys) == batch_size):
            yield keys, contents
            keys = []
            contents = []
        if is_large:
            yield [key], [content]
    if keys:
        yield keys, contents


def _is_large_image(content: object) -> bool:
    if isinstance(content, Image.Image):
        return content.width * content.height >= _MIN_BYTES_FOR_THREAD
    return isinstance(content, bytes) and len(content) >= _MIN_BYTES_FOR_THREAD
