"""The probe stage: evaluate the champion against the threats, attacks and examples that were added after its release.

It uses validation images, because its result decides which hoplites train.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.delivery.repository.ledger import Release
from hoplite_core.evaluation.budget import MIN_IMAGES, select_image_count
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.lifecycle.changes import ChangesSinceRelease, find_changes_since
from hoplite_core.lifecycle.example_store import ExampleStore, StoreIndex
from hoplite_core.lifecycle.history import RunHistory, Vulnerability, VulnerabilityReport, update_history
from hoplite_core.lifecycle.replay import select_replay_examples
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.utils.progress import log_result
from hoplite_tasks.executor import Executor
from hoplite_tasks.stages.evaluate import count_correct_predictions, submit_attacks
from hoplite_tasks.stages.sizing import get_evaluation_budget, measure_evaluation_cost

MAX_PROBE_IMAGES = 500
_BUDGET_FRACTION = 0.5  # of the evaluation budget


class ProbeResult(NamedTuple):
    report: VulnerabilityReport
    is_new: bool  # False if an earlier cycle already reported it


def probe_champion(
    context: RunContext, executor: Executor, dataset: Dataset, store_index: StoreIndex
) -> ProbeResult | None:
    """Measure and store the champion's vulnerabilities. Return None without a compatible champion or a new change."""
    stored_report = RunHistory.read(context.workspace.get_history_file(context.name)).vulnerability_report
    champion = context.get_compatible_champion(dataset)
    report = None
    if champion and (changes := find_changes_since(champion, context, store_index)).change_identifiers:
        if (
            stored_report
            and stored_report.release == champion.number
            and stored_report.changes == changes.change_identifiers
        ):
            report = stored_report
        else:
            report = _measure_vulnerabilities(context, executor, dataset, store_index, champion, changes)
        log_result(str(report))
    is_new = report != stored_report
    if is_new:
        update_history(
            context.workspace, context.name, lambda history: history.model_copy(update={"vulnerability_report": report})
        )
    return ProbeResult(report, is_new) if report else None


def find_vulnerabilities(result: EvaluationResult, changes: ChangesSinceRelease) -> tuple[list[Vulnerability], float]:
    """Return a vulnerability for each new threat and attack, and the robust accuracy without any of them.

    Plug-in attacks run last, so an image that is attributed to one was robust to all built-in attacks.
    """
    # An attack's name may have a prefix, which identifies the surrogate model that it ran against.
    attack_names_by_known_threat = [
        np.array([name.split(":")[-1] for name in attack_names.tolist()])
        for threat, attack_names in result.broken_by.items()
        if str(threat) not in changes.threats
    ]
    name_by_new_attack = {attack: attack.split(" ")[0] for attack in changes.attacks}  # without the revision
    was_robust = result.correct()
    for attack_names in attack_names_by_known_threat:
        was_robust = was_robust & np.isin(attack_names, ["", *name_by_new_attack.values()])

    def count_previously_robust_images(mask: NDArray[np.bool_]) -> int:
        return int((was_robust & mask).sum())

    image_count = int(was_robust.sum())
    vulnerabilities = []
    for threat in result.broken_by:
        if str(threat) in changes.threats:
            count = count_previously_robust_images(~result.robust(threat))
            vulnerabilities.append(
                Vulnerability(kind="threat", name=str(threat), misclassified_count=count, image_count=image_count)
            )
    for attack, name in name_by_new_attack.items():
        count = count_previously_robust_images(
            np.any([names == name for names in attack_names_by_known_threat], axis=0)
        )
        vulnerabilities.append(
            Vulnerability(kind="attack", name=attack, misclassified_count=count, image_count=image_count)
        )
    return vulnerabilities, float(was_robust.mean())


def _measure_vulnerabilities(
    context: RunContext,
    executor: Executor,
    dataset: Dataset,
    store_index: StoreIndex,
    champion: Release,
    changes: ChangesSinceRelease,
) -> VulnerabilityReport:
    weights = context.read_weights(champion)
    vulnerabilities: list[Vulnerability] = []
    accuracy_before = None
    accuracy_after = None
    if changes.threats or changes.attacks:
        image_count = min(MAX_PROBE_IMAGES, context.settings.evaluation_images)
        if cost := measure_evaluation_cost(context, executor, dataset, weights, champion.record.validation_accuracy):
            image_count = select_image_count(
                partial(cost.estimate_duration_s, threats=context.threats),
                _BUDGET_FRACTION * get_evaluation_budget(context),
                min_count=MIN_IMAGES,
                max_count=image_count,
            )
        images = sample_images(dataset.validation, image_count)
        attack = submit_attacks(context, executor, weights, images, context.threats)
        result = attack.wait_for_output(f"probing release {champion.number} with the new threats and attacks").result
        vulnerabilities, accuracy_before = find_vulnerabilities(result, changes)
        accuracy_after = result.robust_accuracy
    if changes.batch_ids:
        new_batches = StoreIndex(batches=[batch for batch in store_index.batches if batch.id in changes.batch_ids])
        vulnerabilities.append(_evaluate_submitted_batches(context, executor, dataset, new_batches, weights))
    return VulnerabilityReport(
        release=champion.number,
        changes=changes.change_identifiers,
        vulnerabilities=vulnerabilities,
        robust_accuracy_before=accuracy_before,
        robust_accuracy_after=accuracy_after,
    )


def _evaluate_submitted_batches(
    context: RunContext, executor: Executor, dataset: Dataset, index: StoreIndex, weights: bytes
) -> Vulnerability:
    store = ExampleStore(context.workspace.get_examples_directory(context.name))
    selection = select_replay_examples(store, index, dataset, context.threats, warm_start=False)
    images = np.concatenate([selection.buffer.images, selection.held_out_images])
    labels = np.concatenate([selection.buffer.labels, selection.held_out_labels])
    return Vulnerability(
        kind="field",
        name=", ".join(index.submitted_batch_ids),
        misclassified_count=len(labels) - count_correct_predictions(executor, weights, images, labels),
        image_count=len(labels),
    )
