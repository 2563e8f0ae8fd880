"""A thread-pool map that is safe to call from any thread of a consumer's program."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Apply `function` to `items` concurrently, and return the results in order."""
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # executors reject new tasks after the main thread exits, while other threads still run
            results = map(function, items)
        return list(results)
