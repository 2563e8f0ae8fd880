"""The cycle, stage by stage. Start at `run_cycle`; docs/concepts.md has the diagram.

    prepare_run:        ingest and clean -> probe
    allocate_budgets
    complete_run:       generate -> train -> export -> evaluate -> register -> gate -> package -> publish
    finalize_cycle:     notify -> prune

Every hoplite is prepared before any is trained, so that a limited budget goes to those that need it most. An error
fails only its own hoplite's run.
"""

import contextvars
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.delivery.repository.ledger import Ledger, Release
from hoplite_core.errors import HopliteError, format_error
from hoplite_core.lifecycle.approval import find_packaged_release, record_run, supersede_outdated_release
from hoplite_core.lifecycle.baselines import check_baselines
from hoplite_core.lifecycle.changes import describe_source_changes
from hoplite_core.lifecycle.example_store import ExampleStore, StoreIndex
from hoplite_core.lifecycle.history import VulnerabilityReport
from hoplite_core.lifecycle.index_page import write_index_page
from hoplite_core.lifecycle.lineage import apply_poison_policy, read_initial_weights, record_poisoned_releases
from hoplite_core.lifecycle.preflight import check_method_names
from hoplite_core.lifecycle.prepared_data import PreparedData
from hoplite_core.lifecycle.resume import TRAIN_STAGE, ResumableRun, ResumeStore, delete_obsolete_state
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.scheduling import BudgetRequest, allocate_budgets, build_budget_request
from hoplite_core.lifecycle.status import record_cycle_problems
from hoplite_core.reports.run_report import read_report, update_report
from hoplite_core.utils.filesystem import exists
from hoplite_core.utils.progress import ProgressEvent, attach_handler, log_result, report_progress, scope_progress
from hoplite_core.workspace.run_directory import SPLITS_FILE
from hoplite_flows.cycle_context import CycleContext
from hoplite_flows.notifications import PrefectLogHandler
from hoplite_flows.prefect_server import CYCLE_FLOW
from hoplite_flows.results import CycleResult, RunResult
from hoplite_flows.task_runner import TaskRunner
from hoplite_tasks.stages.pretrained import check_pretrained_defences
from hoplite_tasks.stages.prune import prune_logs
from hoplite_tasks.stages.report import write_run_report
from hoplite_tasks.stages.train import TrainingError

LAST_TASK_NAME = "reconcile the registry"

_BUCKET = "the bucket"
_REGISTRY = "the registry"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A hoplite that is ready to train. Those of the whole fleet are in memory at once, so it holds no dataset.

    Attributes:
        context: The inputs of its stages.
        data: The location of its cleaned data.
        resumable: Its saved progress.
        budget_request: Its request for training time.
        ledger_state: The number of each release and whether it is withdrawn, when the run was prepared.
        result: Its result so far.
    """

    context: RunContext
    data: PreparedData
    resumable: ResumableRun
    budget_request: BudgetRequest
    ledger_state: list[tuple[int, bool]]
    result: RunResult


class UnpublishedRun(NamedTuple):
    """A run whose release is in the ledger, but could not be published to the bucket."""

    run: PreparedRun
    result: RunResult


def run_cycle(cycle: CycleContext) -> CycleResult:
    """Run one cycle. The caller holds the workspace's cycle lock, and is connected to Ray."""
    with attach_handler(PrefectLogHandler()):
        start_cycle(cycle)

        prepared = _map_hoplites(cycle, cycle.settings.hoplites, lambda name: try_prepare_run(cycle, name))
        runs = {name: run for name, run in prepared.items() if isinstance(run, PreparedRun)}
        results = {name: result for name, result in prepared.items() if isinstance(result, RunResult)}
        cycle.notifier.send_queued_warnings()

        requests = {name: run.budget_request for name, run in runs.items()}
        budgets = allocate_budgets(requests, cycle.settings.schedule.budget)
        results |= {name: defer_run(cycle, run) for name, run in runs.items() if name not in budgets}

        trained = _map_hoplites(cycle, budgets, lambda name: complete_run(cycle, runs[name], budgets[name]))
        results |= retry_publication(cycle, trained)

        return finalize_cycle(cycle, [results[name] for name in cycle.settings.hoplites])


def start_cycle(cycle: CycleContext) -> None:
    """Delete expired state, and reconcile the bucket with the ledger, which also renews its signatures."""
    delete_obsolete_state(cycle.workspace)
    with cycle.capture_errors("Prefect's old runs"):
        cycle.stages.prune_flow_runs(cycle.settings, CYCLE_FLOW)
    if exists(cycle.workspace.ledger_file):
        _publish_ledger(cycle, "reconcile the bucket")


def try_prepare_run(cycle: CycleContext, name: str) -> PreparedRun | RunResult:
    """Return the prepared run of hoplite `name`, or its failed result."""
    timer = _Timer()
    try:
        run = prepare_run(cycle, name)
    except Exception as error:
        return _record_result(cycle, timer.copy_with_duration(_mark_result_failed(cycle, RunResult(name), error)))
    return replace(run, result=timer.copy_with_duration(run.result))


def prepare_run(cycle: CycleContext, name: str) -> PreparedRun:
    """Check a hoplite's settings, ingest and clean its data, and probe its champion."""
    workspace = cycle.workspace
    settings = cycle.settings.hoplites[name]
    check_method_names(workspace, name, settings)
    context = RunContext.create(workspace, name, settings, cycle.cycle_id, cycle.from_scratch)
    ledger_state = _get_ledger_state(context.releases)
    cycle.executor.get_worker_resources(settings.workers)  # raises if the cluster is too small
    check_pretrained_defences(context)

    data = _prepare_dataset(cycle, context)
    store_index = ExampleStore(workspace.get_examples_directory(name)).read_index()
    resumable = ResumableRun(context, data.dataset.version, store_index)
    context = apply_poison_policy(resumable.context, data)
    for warning in (record_poisoned_releases(workspace, name), describe_source_changes(context, data.dataset)):
        if warning:
            log_result(f"Warning: {warning}")
            cycle.notifier.queue_warning(name, warning)
    supersede_outdated_release(context, data.dataset)
    if cycle.settings.data_remote and (
        error := cycle.tasks.run(f"{name}: push the data", cycle.stages.push_data, context)
    ):
        cycle.notifier.queue_warning(name, error)
    check_baselines(context, data.dataset)

    vulnerabilities = _probe_champion(cycle, context, data.dataset, store_index)
    budget_request = build_budget_request(context, data.dataset, vulnerabilities, resumable)
    return PreparedRun(
        context=context,
        data=data.copy_without_dataset(),
        resumable=resumable,
        budget_request=budget_request,
        ledger_state=ledger_state,
        result=RunResult(name, vulnerability_report=vulnerabilities, retrain_reason=budget_request.retrain_reason),
    )


def defer_run(cycle: CycleContext, run: PreparedRun) -> RunResult:
    reason = "schedule.budget was allocated to hoplites with a higher expected gain"
    with scope_progress(run.context.name):
        return _record_result(cycle, replace(run.result, status="deferred", reason=reason))


def complete_run(cycle: CycleContext, run: PreparedRun, budget_s: float) -> RunResult | UnpublishedRun:
    """Train a challenger, or resume an interrupted run, and publish the release if the gate accepts it."""
    name = run.context.name
    timer = _Timer(run.result.duration_s)
    try:
        # The run may have been prepared hours ago, before an approval or a withdrawal.
        if run.ledger_state != _get_ledger_state(Ledger(cycle.workspace.ledger_file).list_releases(name)):
            run = prepare_run(cycle, name)
        context = run.context.with_budget(run.resumable.start_or_resume_run(budget_s))
        if run.resumable.is_resumed:
            log_result(f"resuming run {context.run_id}")
        if not (run.resumable.is_finished or find_packaged_release(context)):
            run_training_stages(cycle, context, run.data.copy_without_dataset(), run.resumable)
        result = _read_result(run)
        update_report(context.directory.path, release=result.release, notes=result.notes)
    except Exception as error:
        return _fail_run(cycle, run, error, timer)

    if result.release:
        report_progress(ProgressEvent("publishing"))
        with scope_progress(name, "publishing"):  # the provider's own verifying pull reports progress too
            is_published = _publish_ledger(cycle, f"{name}: publish", repair=False)
        if not is_published:
            return UnpublishedRun(run, timer.copy_with_duration(result))
    return _finish_run(cycle, run, result, timer)


def run_training_stages(cycle: CycleContext, context: RunContext, data: PreparedData, resumable: ResumableRun) -> None:
    """Run the stages from generate to package, skipping each stage whose result is saved in `resumable`."""
    name = context.name
    stages = cycle.stages
    executor = cycle.executor
    dataset = data.dataset
    run_stage = _ResumableStageRunner(cycle.tasks, resumable).run

    examples = run_stage("generate", stages.generate_examples, context, executor, dataset)
    replay = run_stage("select replay examples", stages.load_replay_examples, context, dataset)
    challenger = run_stage(TRAIN_STAGE, stages.train_challenger, context, executor, dataset, examples, replay)
    weights = challenger.training.weights
    run_stage("export", stages.export_challenger, context, executor, weights)
    evaluation = run_stage("evaluate", stages.evaluate_challenger, context, executor, dataset, challenger, replay)
    write_run_report(context, data, challenger, evaluation, replay)

    report_progress(ProgressEvent("registering"))
    with cycle.capture_errors(_REGISTRY):
        cycle.tasks.run(f"{name}: register", cycle.registry.register_challenger, name, context.run_id)

    report_progress(ProgressEvent("running the gate"))
    store_index = replay.store_index
    batch_ids = store_index.submitted_batch_ids
    decision = cycle.tasks.run(
        f"{name}: gate", stages.run_gate, context, dataset, evaluation, cycle.settings.gate, batch_ids
    )
    update_report(context.directory.path, reason=decision.verdict.reason)
    if decision.verdict.outcome == "refuse":
        return

    curves = run_stage("compute eps curves", stages.compute_eps_curves, context, executor, weights, evaluation)
    update_report(context.directory.path, eps_curves=curves)
    cycle.tasks.run(
        f"{name}: package", stages.package_release, context, dataset, challenger, evaluation, decision, store_index
    )


def retry_publication(cycle: CycleContext, runs: Mapping[str, RunResult | UnpublishedRun]) -> dict[str, RunResult]:
    """Publish the ledger again if an earlier attempt failed, and return the final result of each of `runs`."""
    results = {name: result for name, result in runs.items() if isinstance(result, RunResult)}
    unpublished_runs = {name: run for name, run in runs.items() if isinstance(run, UnpublishedRun)}
    if unpublished_runs or _BUCKET in cycle.problems:
        _publish_ledger(cycle, "reconcile the bucket")
    for name, (run, result) in unpublished_runs.items():
        timer = _Timer(result.duration_s)
        with scope_progress(name):
            if problem := cycle.problems.get(_BUCKET):
                results[name] = _fail_run(cycle, run, HopliteError(problem), timer)
            else:
                results[name] = _finish_run(cycle, run, result, timer)
    return results


def finalize_cycle(cycle: CycleContext, results: list[RunResult]) -> CycleResult:
    """Notify consumers, prune, update the derived records, and report to the operator."""
    workspace = cycle.workspace
    retention = cycle.settings.keep
    with cycle.capture_errors("the consumers"):
        if warning := cycle.tasks.run("notify consumers", cycle.stages.send_notifications, workspace).warning:
            logger.warning("%s", warning)
    cycle.notifier.send_queued_warnings()  # of the runs that were prepared again

    for result in results:
        name = result.name
        if result.status not in ("failed", "deferred"):
            ResumeStore.for_hoplite(workspace, name).clear()
        report_progress(ProgressEvent("pruning", hoplite=name))
        with cycle.capture_errors(f"the old runs of {name}"):
            cycle.tasks.run(f"{name}: prune", cycle.stages.prune_runs, workspace, name, retention, cycle.registry)
    with cycle.capture_errors("the index page"):
        write_index_page(workspace)
    with cycle.capture_errors("the logs"):
        prune_logs(workspace, retention)
    with cycle.capture_errors(_REGISTRY):
        cycle.tasks.run(LAST_TASK_NAME, cycle.registry.reconcile)

    cycle_result = CycleResult(cycle.cycle_id, cycle.log_path, results, list(dict.fromkeys(cycle.problems.values())))
    record_cycle_problems(workspace, cycle_result.problems)
    cycle.notifier.report_cycle(cycle_result)
    return cycle_result


class _Timer:
    """The wall time of one hoplite's stages, starting from `elapsed_s`."""

    def __init__(self, elapsed_s: float = 0.0) -> None:
        self._start_time = time.monotonic() - elapsed_s

    def copy_with_duration(self, result: RunResult) -> RunResult:
        """Return a copy of `result` whose `duration_s` is the elapsed time."""
        return replace(result, duration_s=time.monotonic() - self._start_time)


@dataclass(frozen=True)
class _ResumableStageRunner:
    tasks: TaskRunner
    resumable: ResumableRun

    def run[**Arguments, Result](
        self, stage: str, function: Callable[Arguments, Result], *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        """Return the saved result of `stage`, or run `function` as a task and save its result."""

        def run_and_save_stage() -> Result:
            result = function(*arguments, **options)
            self.resumable.save_stage_result(stage, result)
            return result

        with suppress(KeyError):
            saved_result = cast(Result, self.resumable.load_stage_result(stage))
            log_result(f"reusing the result of the stage {stage!r}")
            return saved_result
        return self.tasks.run(f"{self.resumable.context.name}: {stage}", run_and_save_stage)


def _map_hoplites[Result](
    cycle: CycleContext, names: Iterable[str], function: Callable[[str], Result]
) -> dict[str, Result]:
    """Call `function` for each of `names` in a thread pool sized to the executor's maximum concurrency."""

    def call_in_progress_scope(name: str) -> Result:
        with scope_progress(name):
            return function(name)

    pool = ThreadPoolExecutor(cycle.executor.get_max_concurrency())
    try:
        futures = {name: pool.submit(contextvars.copy_context().run, call_in_progress_scope, name) for name in names}
        return {name: future.result() for name, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for training to end


def _get_ledger_state(releases: Iterable[Release]) -> list[tuple[int, bool]]:
    return [(release.number, release.withdrawn) for release in releases]


def _prepare_dataset(cycle: CycleContext, context: RunContext) -> PreparedData:
    report_progress(ProgressEvent("ingesting and cleaning"))
    champion = context.champion
    data = cycle.tasks.run(
        f"{context.name}: ingest and clean",
        cycle.stages.prepare_data,
        context.workspace,
        context.name,
        context.settings,
        context.log_path,
        champion_splits_path=context.get_release_directory(champion) / SPLITS_FILE if champion else None,
        initial_weights=read_initial_weights(context),
    )
    log_result(data.format_summary())
    if data.warnings:
        log_result(data.format_first_warning())
    return data


def _probe_champion(
    cycle: CycleContext, context: RunContext, dataset: Dataset, store_index: StoreIndex
) -> VulnerabilityReport | None:
    if context.champion is None:
        return None
    probe = cycle.tasks.run(
        f"{context.name}: probe", cycle.stages.probe_champion, context, cycle.executor, dataset, store_index
    )
    if probe is None:
        return None
    if probe.is_new and probe.report.severity > 0:
        cycle.notifier.queue_warning(context.name, f"{probe.report}.")
    return probe.report


def _publish_ledger(cycle: CycleContext, title: str, *, repair: bool = True) -> bool:
    """Publish the ledger to the bucket, and return whether that succeeded."""
    with cycle.capture_errors(_BUCKET):
        cycle.tasks.run(title, cycle.stages.publish, cycle.workspace, repair=repair)
        return True
    return False


def _read_result(run: PreparedRun) -> RunResult:
    """Build the result of `run` from its report and the ledger. A release in the ledger counts as published."""
    directory = run.context.directory
    report = read_report(directory.path)
    result = replace(run.result, directory=directory, report=report, reason=report.reason or "")
    packaged = find_packaged_release(run.context)
    if packaged is None:
        return result
    if isinstance(packaged, Release):
        return replace(result, status="published", release=packaged.number, notes=packaged.manifest.notes)
    return replace(result, status="waiting", notes=packaged.manifest.notes)


def _finish_run(cycle: CycleContext, run: PreparedRun, result: RunResult, timer: _Timer) -> RunResult:
    name = result.name
    with cycle.capture_errors(_REGISTRY):
        page = cycle.tasks.run(f"{name}: record the verdict", cycle.registry.record_verdict, name, run.context.run_id)
        result = replace(result, mlflow_page=page)
    result = timer.copy_with_duration(result)
    if run.resumable.is_finished:  # an interrupted cycle has already added it to the history
        log_result(result.headline)
    else:
        _record_result(cycle, result)
    with cycle.capture_errors(f"the resume state of {name}"):
        run.resumable.mark_run_finished()
    return result


def _fail_run(cycle: CycleContext, run: PreparedRun, error: Exception, timer: _Timer) -> RunResult:
    result = run.result
    # The run has no report if it failed before the end of its evaluation. Reading the result can also raise `error`
    # again, which must not abort the cycle.
    with suppress(Exception):
        result = _read_result(run)
    result = _mark_result_failed(cycle, result, error)
    with cycle.capture_errors(f"the resume state of {result.name}"):
        if isinstance(error, TrainingError):  # the same seed would fail in the same way
            run.resumable.discard()
        else:
            run.resumable.record_failure()
    return _record_result(cycle, timer.copy_with_duration(result))


def _mark_result_failed(cycle: CycleContext, result: RunResult, error: Exception) -> RunResult:
    logger.error("The run of %s failed.", result.name, exc_info=error)
    reason = format_error(error, cycle.log_path)
    if result.release is not None:
        reason += f" Release {result.release} is in the ledger, and the next run will publish it."
    return replace(result, status="failed", reason=reason)


def _record_result(cycle: CycleContext, result: RunResult) -> RunResult:
    """Log `result`, append it to the hoplite's history, and return it."""
    log_result(result.headline)
    with cycle.capture_errors(f"the history of {result.name}"):
        record_run(cycle.workspace, result.name, result.to_summary(cycle.cycle_id))
    return result
