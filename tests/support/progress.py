"""Collection of progress events."""

from contextlib import contextmanager

from hoplite_core.utils.progress import forward_progress


@contextmanager
def collect_progress():
    """Yield a list that receives every `ProgressEvent` reported during the block."""
    events = []
    with forward_progress(events.append):
        yield events
