"""The settings and the replaceable dependencies of one cycle."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from hoplite_core.delivery.repository.notifications import send_notifications
from hoplite_core.delivery.repository.operations import publish_workspace
from hoplite_core.errors import format_error
from hoplite_core.lifecycle.gate import run_gate
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import Settings
from hoplite_flows.notifications import Notifier
from hoplite_flows.prefect_server import prune_flow_runs
from hoplite_flows.task_runner import TaskRunner
from hoplite_tasks.data_versions import push_run_data
from hoplite_tasks.executor import Executor
from hoplite_tasks.mlflow_backend.registry import Registry
from hoplite_tasks.ray_backend import executor as ray_executor
from hoplite_tasks.stages.evaluate import compute_eps_curves, evaluate_challenger
from hoplite_tasks.stages.generate import generate_training_examples, load_replay_examples
from hoplite_tasks.stages.package import export_challenger, package_release
from hoplite_tasks.stages.prepare_data import prepare_data
from hoplite_tasks.stages.probe import probe_champion
from hoplite_tasks.stages.prune import prune_runs
from hoplite_tasks.stages.train import train_challenger

logger = logging.getLogger(__name__)


class Stages:
    """The functions that a cycle runs as tasks. A test can replace any of them on its own instance."""

    prune_flow_runs = staticmethod(prune_flow_runs)
    prepare_data = staticmethod(prepare_data)
    push_data = staticmethod(push_run_data)
    probe_champion = staticmethod(probe_champion)
    generate_examples = staticmethod(generate_training_examples)
    load_replay_examples = staticmethod(load_replay_examples)
    train_challenger = staticmethod(train_challenger)
    export_challenger = staticmethod(export_challenger)
    evaluate_challenger = staticmethod(evaluate_challenger)
    run_gate = staticmethod(run_gate)
    compute_eps_curves = staticmethod(compute_eps_curves)
    package_release = staticmethod(package_release)
    publish = staticmethod(publish_workspace)
    send_notifications = staticmethod(send_notifications)
    prune_runs = staticmethod(prune_runs)


@dataclass(frozen=True, kw_only=True)
class CycleContext:
    """The settings and dependencies that are passed to every step of a cycle.

    Attributes:
        workspace: The provider's workspace.
        settings: The settings of `workspace`, with only the hoplites that this cycle runs.
        cycle_id: The name of the cycle's log, and of the directory of each run that it starts.
        from_scratch: Whether to train without the champions' weights.
        stages: The stage functions.
        tasks: Runs a stage as a Prefect task.
        executor: Runs a stage's functions on workers.
        registry: The MLflow registry.
        notifier: Sends alerts and creates Prefect artifacts.
        problems: The unresolved error of each subject of `capture_errors`. It is the only state that the cycle mutates.
    """

    workspace: Workspace
    settings: Settings
    cycle_id: str
    from_scratch: bool
    stages: Stages
    tasks: TaskRunner
    executor: Executor
    registry: Registry
    notifier: Notifier
    problems: dict[str, str] = field(default_factory=dict)

    @classmethod
    def create(cls, workspace: Workspace, settings: Settings, cycle_id: str, *, from_scratch: bool) -> CycleContext:
        """Return a context with the real stages, Prefect, Ray and MLflow."""
        return cls(
            workspace=workspace,
            settings=settings,
            cycle_id=cycle_id,
            from_scratch=from_scratch,
            stages=Stages(),
            tasks=TaskRunner(),
            executor=ray_executor,
            registry=Registry(workspace),
            notifier=Notifier(workspace, settings, cycle_id),
        )

    @property
    def log_path(self) -> Path:
        return self.workspace.get_log_file(self.cycle_id)

    @contextmanager
    def capture_errors(self, subject: str) -> Iterator[None]:
        """Record an exception of the block in `problems` instead of raising it, so that it delays no release.

        The cycle still fails at its end, unless a later block with the same `subject` succeeds.
        """
        try:
            yield
        except Exception as error:
            logger.exception("A step failed for %s. The cycle continues.", subject)
            self.problems[subject] = format_error(error, self.log_path)
        else:
            self.problems.pop(subject, None)
