"""Running a function as a Prefect task, with retries while the bucket or MLflow is unavailable."""

from collections.abc import Callable
from typing import Any

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run as current_task_run

from hoplite_core.errors import AccessDeniedError, BucketError, ClockError, StaleLedgerError
from hoplite_core.utils.progress import ProgressEvent, report_progress
from hoplite_flows.run_states import raise_if_stopped
from hoplite_tasks.mlflow_backend.registry import RegistryUnavailableError

RETRY_DELAYS_S = [2.0, 5.0, 10.0, *[15.0] * 11]  # three minutes in all
_SERVICE_ERRORS = (BucketError, RegistryUnavailableError)
_PERMANENT_ERRORS = (AccessDeniedError, ClockError, StaleLedgerError)


class TaskRunner:
    """The task runner of one flow run.

    Once a function has exhausted its retries, later calls of it are not retried until one succeeds. An outage
    therefore delays a cycle once, and not once for each hoplite.
    """

    def __init__(self) -> None:
        self._exhausted_functions: set[object] = set()

    def run[**Arguments, Result](
        self, title: str, function: Callable[Arguments, Result], *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        """Call `function` in a task run named `title`, which is `STAGE` or `HOPLITE: STAGE`.

        No attempt starts once the flow run has been stopped in Prefect.
        """
        # Prefect sees neither arguments nor results. It would search whole datasets for futures, and keep every model
        # in memory until the flow ends.
        results: list[Result] = []

        def run_attempt() -> None:
            if current_task_run.run_count > 1:
                raise_if_stopped()
            results.append(function(*arguments, **options))

        def should_retry(task: object, task_run: object, state: State[Any]) -> bool:
            error = state.data
            if function in self._exhausted_functions or not _is_transient(error):
                return False
            report_progress(ProgressEvent(f"waiting to retry: {error}", hoplite=title.split(": ")[0]))
            return True

        raise_if_stopped()
        task = Task(
            run_attempt,
            name=title.split(": ")[-1],
            task_run_name=title,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_DELAYS_S),
            retry_delay_seconds=RETRY_DELAYS_S,
            retry_condition_fn=should_retry,
        )
        try:
            task()
        except _SERVICE_ERRORS:
            self._exhausted_functions.add(function)
            raise
        self._exhausted_functions.discard(function)
        return results.pop()


def _is_transient(error: object) -> bool:
    return isinstance(error, _SERVICE_ERRORS) and not isinstance(error, _PERMANENT_ERRORS)
