"""The gate: whether a challenger is published, held for approval or refused. docs/gate.md states the rules.

`decide_release` holds all the rules and does no I/O. `run_gate` is the stage: it collects the inputs from a run, and
selects the baselines that later challengers must match.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.evaluation.paired_test import compute_paired_p_value, sum_gains_by_group
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.lifecycle.baselines import select_best_releases
from hoplite_core.lifecycle.changes import TaskChanges, find_task_changes, format_classes
from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.lifecycle.regressions import (
    CLEAN_METRIC,
    MIN_CLASS_IMAGES,
    ROUNDING_TOLERANCE,
    SIGNIFICANCE_LEVEL,
    BaselineComparison,
    get_correct_masks_by_metric,
)
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import ChallengerEvaluation, SubmissionAccuracy
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import GateSettings, MinimumAccuracySettings

_MAX_LISTED_CLASSES = 3


@dataclass(frozen=True)
class GateInputs:
    """The measurements that the verdict depends on.

    Attributes:
        challenger: The challenger's result on all gate images.
        classes: The challenger's class names.
        champion: The comparison with the champion. None without a champion, or without a class in common.
        best_releases: The comparisons with the other baselines.
        changes: How the task differs from the champion's.
        submission_accuracy: Both models' results on the held-out submitted examples.
        converged: Whether every adversarial search against the challenger converged.
        is_first_release: Whether the ledger has no release of this hoplite, not even a withdrawn one.
    """

    challenger: EvaluationResult
    classes: Sequence[str]
    champion: BaselineComparison | None = None
    best_releases: Sequence[BaselineComparison] = ()
    changes: TaskChanges = field(default_factory=TaskChanges)
    submission_accuracy: SubmissionAccuracy | None = None
    converged: bool = True
    is_first_release: bool = False


class GateVerdict(NamedTuple):
    outcome: Literal["publish", "hold", "refuse"]
    reason: str
    has_regression: bool = False  # False for a challenger that is held only because `approval = true`


@dataclass(frozen=True)
class GateDecision:
    """A verdict and, unless it is a refusal, the challenger's release number and its `ReleaseRecord`'s baselines."""

    verdict: GateVerdict
    release: int = 0
    best_release_by_metric: dict[str, int] = field(default_factory=dict)
    earlier_best_release_by_metric: dict[str, int] = field(default_factory=dict)


def decide_release(
    inputs: GateInputs, settings: GateSettings, floors: MinimumAccuracySettings, *, require_approval: bool = False
) -> GateVerdict:
    """Refuse a challenger without a gain, hold one that has a gain and a regression, and publish the rest.

    Args:
        inputs: The measurements of the challenger and its baselines.
        settings: The tolerances for regressions.
        floors: The minimum accuracies on the gate images.
        require_approval: Whether to hold a challenger that would be published.
    """
    challenger = inputs.challenger
    refusal_reason = _find_unusable_reason(challenger) or find_floor_violation(
        floors, clean_accuracy=challenger.clean_accuracy, robust_accuracy=challenger.robust_accuracy
    )
    if refusal_reason:
        return GateVerdict("refuse", refusal_reason)

    champion = inputs.champion
    changes = inputs.changes
    gains = changes.list_release_reasons()
    regressions = list(_find_class_changes(inputs))
    if champion is not None:
        if inputs.converged and not champion.baseline.converged:
            gains.append("the search against the champion did not converge, so its robust accuracy is overstated")
        is_better, comparison = _compare_robust_accuracy(champion, has_new_class=bool(changes.gained_classes))
        regressions += _find_regressions(inputs, champion, settings)
        if not is_better:
            submitted = inputs.submission_accuracy
            if gains or changes.lost_classes:
                regressions += _find_robust_regression(champion, settings.tolerance if changes.poison_reason else 0)
            elif submitted and submitted.has_new_batch and submitted.challenger_correct > submitted.champion_correct:
                gains.append(str(submitted))
                regressions.append("only the submitted examples show a gain")
            else:
                return GateVerdict("refuse", comparison)
        gains.append(comparison)
    elif not gains:
        gains.append("first release" if inputs.is_first_release else "there is no champion to compare it with")

    reason = "; ".join(gains)
    if regressions:
        return GateVerdict("hold", f"{reason}; cost: {'; '.join(regressions)}", has_regression=True)
    return GateVerdict("hold" if require_approval else "publish", reason)


def run_gate(
    context: RunContext,
    dataset: Dataset,
    evaluation: ChallengerEvaluation,
    settings: GateSettings,
    batch_ids: Sequence[str],
) -> GateDecision:
    """Apply `decide_release` to `evaluation` unless the run is stale. It trained on the submitted `batch_ids`."""
    release = Ledger(context.workspace.ledger_file).get_next_release_number(context.name)
    if stale_reason := find_stale_reason(context.workspace, context.name, context.champion_number, batch_ids):
        return GateDecision(refuse_stale_run(stale_reason))

    comparisons = dict(evaluation.comparisons)
    champion_comparison = comparisons.pop(context.champion.number, None) if context.champion else None
    inputs = GateInputs(
        challenger=evaluation.gate,
        classes=dataset.classes,
        champion=champion_comparison,
        best_releases=list(comparisons.values()),
        changes=find_task_changes(context, dataset),
        submission_accuracy=evaluation.submission_accuracy,
        converged=evaluation.gate.converged and evaluation.test.converged,
        is_first_release=not context.releases,
    )
    verdict = decide_release(inputs, settings, context.settings.floors, require_approval=context.settings.approval)
    if verdict.outcome == "refuse":
        return GateDecision(verdict)
    return _assign_baselines(verdict, release, context, evaluation)


def find_floor_violation(
    floors: MinimumAccuracySettings, *, clean_accuracy: float, robust_accuracy: float
) -> str | None:
    """Describe the first of `clean_accuracy` and `robust_accuracy` that is below `floors`, or return None."""
    for metric, accuracy, floor in (
        (CLEAN_METRIC, clean_accuracy, floors.clean),
        ("robust", robust_accuracy, floors.robust),
    ):
        if accuracy < floor - ROUNDING_TOLERANCE:
            return f"{metric} accuracy of {accuracy:.1%} on the gate images is below its floor of {floor:.1%}"
    return None


def find_stale_reason(
    workspace: Workspace, name: str, compared_champion: int | None, batch_ids: Sequence[str]
) -> str | None:
    """Describe a change since the start of a run that invalidates its comparison or its training, or return None.

    Args:
        workspace: The provider's workspace.
        name: The hoplite's name.
        compared_champion: The number of the champion at the start of the run, if there was one.
        batch_ids: The batches of submitted examples that the run trained on.
    """
    champion = Ledger(workspace.ledger_file).get_champion(name)
    initial_number = compared_champion or 0
    current_number = champion.number if champion else 0
    if current_number < initial_number:
        return f"release {initial_number} was withdrawn after the run started"
    if current_number > initial_number:
        return f"release {current_number} was approved after the run started"
    if ExampleStore(workspace.get_examples_directory(name)).read_index().is_missing_any_batch(batch_ids):
        return "examples that it trained on left the store after the run started"
    return None


def refuse_stale_run(stale_reason: str) -> GateVerdict:
    """Return a refusal for `stale_reason`, which comes from `find_stale_reason`."""
    return GateVerdict("refuse", f"{stale_reason}: run it again")


def _assign_baselines(
    verdict: GateVerdict, release: int, context: RunContext, evaluation: ChallengerEvaluation
) -> GateDecision:
    """Return a `GateDecision` with the best release for each metric, counting the challenger as `release`."""
    best_releases = dict.fromkeys(get_correct_masks_by_metric(evaluation.gate), release)
    if verdict.has_regression:  # approving a regression makes this release the only baseline
        return GateDecision(verdict, release, best_releases)

    comparisons = evaluation.comparisons.values()
    best_releases |= select_best_releases(comparison for comparison in comparisons if not comparison.has_new_threat)
    earlier_best_releases = select_best_releases(comparison for comparison in comparisons if comparison.has_new_threat)
    if context.champion:  # a threat that is no longer declared may return
        inherited = context.champion.record.list_best_releases()
        earlier_best_releases |= {metric: number for metric, number in inherited if metric not in best_releases}
    return GateDecision(verdict, release, best_releases, earlier_best_releases)


def _find_unusable_reason(result: EvaluationResult) -> str | None:
    # The null hypothesis is a random classifier with the same distribution of predictions. It covers a model that
    # always predicts the majority class.
    chance_accuracy = float(np.mean([np.mean(result.labels == prediction) for prediction in result.predictions]))
    p_value = stats.binom.sf(result.correct().sum() - 1, result.image_count, chance_accuracy)
    if p_value > SIGNIFICANCE_LEVEL:
        return (
            f"no better than guessing ({result.clean_accuracy:.1%} clean accuracy on {result.image_count} gate "
            "images): use a larger budget, more images or a smaller eps"
        )
    if not result.robust().any():
        return "robust accuracy on the gate images is zero: use a larger budget or a smaller eps"
    return None


def _compare_robust_accuracy(champion: BaselineComparison, *, has_new_class: bool) -> tuple[bool, str]:
    """Return whether the challenger's robust accuracy justifies a release, and a description."""
    accuracies = (
        f"robust {champion.challenger.robust_accuracy:.1%} against {champion.baseline.robust_accuracy:.1%}, "
        f"clean {champion.challenger.clean_accuracy:.1%} against {champion.baseline.clean_accuracy:.1%} "
        "on the gate images"
    )
    group_gains = sum_gains_by_group(champion.challenger.robust(), champion.baseline.robust(), champion.groups)
    total_gain = group_gains.sum()
    p_value = compute_paired_p_value(group_gains)
    if p_value <= SIGNIFICANCE_LEVEL:
        return True, f"better than the champion ({accuracies}, p = {p_value:.1g})"
    if total_gain >= 0 and champion.has_new_threat:
        return True, f"trained for a new threat, and as robust as the champion ({accuracies})"
    if total_gain >= 0 and has_new_class:
        return True, f"as robust as the champion ({accuracies})"
    if total_gain <= 0:
        return False, f"not better than the champion ({accuracies})"
    if 0.5 ** len(group_gains) > SIGNIFICANCE_LEVEL:  # no result could be significant
        # The report's page adds an explanation to a reason that contains "unproven".
        return True, f"better than the champion ({accuracies}), unproven on only {len(group_gains)} groups"
    return False, f"its gain is not significant ({accuracies}, p = {p_value:.2f})"


def _find_robust_regression(champion: BaselineComparison, tolerance: float) -> Iterator[str]:
    drop = champion.baseline.robust_accuracy - champion.challenger.robust_accuracy
    if drop > tolerance + ROUNDING_TOLERANCE:
        yield f"robust accuracy falls by {drop * 100:.1f} points"


def _find_regressions(inputs: GateInputs, champion: BaselineComparison, settings: GateSettings) -> Iterator[str]:
    """Yield a description of each regression in `inputs`, against the first baseline that shows it."""
    description_by_metric: dict[str, str] = {}
    description_by_class: dict[str, str] = {}
    for comparison in (champion, *inputs.best_releases):
        tolerance = settings.tolerance
        if comparison.has_new_threat:
            tolerance = max(tolerance, settings.new_threat_tolerance)
        for metric, description in comparison.find_overall_regressions(tolerance):
            description_by_metric.setdefault(metric, description)
        for class_name, description in comparison.find_class_regressions(tolerance, inputs.classes):
            description_by_class.setdefault(class_name, description)
    yield from description_by_metric.values()
    yield from list(description_by_class.values())[:_MAX_LISTED_CLASSES]
    if unlisted_classes := list(description_by_class)[_MAX_LISTED_CLASSES:]:
        yield f"accuracy also falls in {format_classes(unlisted_classes)}"

    if submitted := inputs.submission_accuracy:
        max_loss = max(1, settings.tolerance * submitted.example_count)
        if submitted.champion_correct - submitted.challenger_correct > max_loss:
            yield f"only {submitted}"
    if not inputs.converged:
        yield "the search for adversarial examples did not converge, so its robust accuracy is overstated"


def _find_class_changes(inputs: GateInputs) -> Iterator[str]:
    """Describe the lost, shrunk and unlearned new classes, which a comparison on shared classes cannot assess."""
    changes = inputs.changes
    if changes.lost_classes:
        yield f"it loses {format_classes(changes.lost_classes)}"
    if changes.shrunk_classes:
        yield f"it trained on under half of the images of {format_classes(changes.shrunk_classes)}"
    result = inputs.challenger
    unlearned_classes = []
    for class_name in changes.gained_classes:
        is_correct = result.correct()[result.labels == inputs.classes.index(class_name)]
        if len(is_correct) < MIN_CLASS_IMAGES or is_correct.mean() <= 1 / len(inputs.classes):
            unlearned_classes.append(class_name)
    if unlearned_classes:
        yield f"too few gate images show that it recognises {format_classes(unlearned_classes)}"
