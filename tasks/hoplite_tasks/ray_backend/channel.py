"""The messages from a Ray worker to its driver: `Started`, then progress events and checkpoints, then `Returned`.

A task streams them as a generator, and a Ray Train worker group, which cannot, puts them in a queue actor. Tasks do not
use the actor because a task that blocks on one lends its CPUs to other tasks.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hoplite_core.utils.progress import ProgressEvent, forward_progress, report_progress


@dataclass(frozen=True)
class Started:
    """The worker has its resources, and its environment matches the driver's."""


@dataclass(frozen=True)
class Returned:
    """The function's return value."""

    value: object


type WorkerMessage = Started | ProgressEvent | bytes | Returned  # `bytes` is a checkpoint
type CheckpointCallback = Callable[[bytes], None]


@dataclass(frozen=True)
class RemoteCall:
    """A function call, as it is sent to a worker."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    sends_checkpoints: bool

    def run(self, send: Callable[[WorkerMessage], None]) -> None:
        """Call `function` with `arguments`, and pass the progress events, checkpoints and return value to `send`."""
        keywords = {"on_checkpoint": send} if self.sends_checkpoints else {}
        with forward_progress(send):
            value = self.function(*self.arguments, **keywords)
        send(Returned(value))


def receive_messages(messages: Iterable[WorkerMessage], on_checkpoint: CheckpointCallback | None) -> Returned | None:
    """Report the progress events in `messages`, pass checkpoints to `on_checkpoint`, and return `Returned` or None."""
    for message in messages:
        if isinstance(message, Returned):
            return message
        if isinstance(message, ProgressEvent):
            report_progress(message)
        elif isinstance(message, bytes) and on_checkpoint:
            on_checkpoint(message)
    return None
