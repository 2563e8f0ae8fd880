"""The differences between a run and an earlier release, for the gate, the alerts and the release notes."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.delivery.repository.ledger import Release
from hoplite_core.lifecycle.example_store import StoreIndex
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import ChallengerEvaluation

_MAX_LOST_IMAGE_FRACTION = 0.25  # of all training images
_MAX_LOST_CLASS_FRACTION = 0.5  # of one class's training images


class ChangesSinceRelease(NamedTuple):
    """The threats, plug-in attacks and batches of submitted examples that were added after a release."""

    threats: list[str]
    attacks: list[str]
    batch_ids: list[str]

    @property
    def change_identifiers(self) -> list[str]:
        return [*self.threats, *self.attacks, *self.batch_ids]


@dataclass(frozen=True)
class TaskChanges:
    """How the classification task differs from that of the release which the challenger would replace."""

    gained_classes: Sequence[str] = ()
    lost_classes: Sequence[str] = ()
    shrunk_classes: Sequence[str] = ()  # that lost most of their training images
    input_change: str | None = None
    poison_reason: str | None = None

    def list_release_reasons(self) -> list[str]:
        """Return a description of each change that justifies a release regardless of the challenger's accuracy."""
        reasons = [reason for reason in (self.poison_reason, self.input_change) if reason]
        if self.gained_classes:
            reasons.append(f"it adds {format_classes(self.gained_classes)}")
        return reasons


def find_changes_since(release: Release, context: RunContext, store_index: StoreIndex) -> ChangesSinceRelease:
    """Return the threats, attacks and submitted batches that `release` was not trained or evaluated with."""
    record = release.record
    return ChangesSinceRelease(
        threats=[str(threat) for threat in context.threats if str(threat) not in release.manifest.threats],
        attacks=[attack for attack in context.plugin_attacks if attack not in record.plugin_attacks],
        batch_ids=[
            batch_id for batch_id in store_index.submitted_batch_ids if batch_id not in record.submitted_batch_ids
        ],
    )


def find_task_changes(context: RunContext, dataset: Dataset) -> TaskChanges:
    """Compare `dataset` with the data of the champion or, if all releases are withdrawn, of the newest release."""
    release = _get_reference_release(context)
    if release is None:
        return TaskChanges()
    class_sizes = count_training_images(dataset)
    earlier_sizes = _read_class_sizes(context, release)
    input_change = None
    if release.manifest.shape != dataset.shape:
        input_change = f"the input changed from {release.manifest.shape} to {dataset.shape}"
    elif not context.has_same_input(release, dataset):
        input_change = "the preprocessing changed"
    return TaskChanges(
        gained_classes=[name for name in class_sizes if name not in earlier_sizes],
        lost_classes=[name for name in earlier_sizes if name not in class_sizes],
        shrunk_classes=[
            name
            for name, size in class_sizes.items()
            if size < (1 - _MAX_LOST_CLASS_FRACTION) * earlier_sizes.get(name, 0)
        ],
        input_change=input_change,
        poison_reason=context.poison_reason,
    )


def describe_source_changes(context: RunContext, dataset: Dataset) -> str | None:
    """Return an alert if the sources look incomplete, as they do during a copy, or have a new class."""
    release = _get_reference_release(context)
    if release is None:
        return None
    changes = find_task_changes(context, dataset)
    earlier_count = release.record.training_image_count
    differences = []
    if changes.lost_classes:
        differences.append(f"no images of {format_truncated_list(changes.lost_classes)}")
    if changes.shrunk_classes:
        differences.append(f"under half of the images of {format_truncated_list(changes.shrunk_classes)}")
    if len(dataset.train) < (1 - _MAX_LOST_IMAGE_FRACTION) * earlier_count:
        differences.append(f"{len(dataset.train):,} training images instead of {earlier_count:,}")
    if changes.gained_classes:
        differences.append(f"new classes ({format_truncated_list(changes.gained_classes)})")
    if not differences:
        return None
    return f"compared with release {release.number}, the sources have {', and '.join(differences)}. Check them."


def format_release_notes(
    context: RunContext, dataset: Dataset, evaluation: ChallengerEvaluation, store_index: StoreIndex, reason: str
) -> str:
    """Return the gate's `reason`, followed by any backbone's credit and one line for each change since the champion.

    Consumers read the notes, so they name no file and no other hoplite.
    """
    lines = [f"{reason[:1].upper()}{reason[1:]}."]
    if context.pretrained and context.pretrained.origin:
        lines.append(context.pretrained.origin.credit)
    champion = context.champion
    if champion is None or champion.number not in evaluation.comparisons:
        return "\n".join(lines)

    changes = find_changes_since(champion, context, store_index)
    current_threats = [str(threat) for threat in context.threats]
    names_by_title = {
        "New threats": changes.threats,
        "No longer defended against": [name for name in champion.manifest.threats if name not in current_threats],
        "New attacks": changes.attacks,
    }
    lines += [f"{title}: {', '.join(names)}." for title, names in names_by_title.items() if names]
    if changes.batch_ids and evaluation.submission_accuracy:
        lines.append(f"Trained on new examples: {evaluation.submission_accuracy}.")
    if len(dataset.train) != champion.record.training_image_count:
        lines.append(f"Training images: {len(dataset.train):,}, from {champion.record.training_image_count:,}.")

    comparison = evaluation.comparisons[champion.number]
    accuracy_changes = []
    for metric in comparison.metrics:
        before, after = comparison.compute_accuracies(metric)
        accuracy_changes.append(f"{metric} {before:.1%} to {after:.1%}")
    # The report's page has these figures in a table, and hides the line that starts with "From release".
    lines.append(
        f"From release {champion.number}, on the same {comparison.baseline.image_count:,} gate images: "
        f"{'; '.join(accuracy_changes)}."
    )
    return "\n".join(lines)


def count_training_images(dataset: Dataset) -> dict[str, int]:
    """Return the number of training images by class name. A pretrained model's classes without images are omitted."""
    return dict(Counter(dataset.classes[label] for label in dataset.train.labels.tolist()))


def format_classes(names: Sequence[str]) -> str:
    return f"{'class' if len(names) == 1 else 'classes'} {format_truncated_list(names)}"


def _get_reference_release(context: RunContext) -> Release | None:
    return context.champion or (context.releases[-1] if context.releases else None)


def _read_class_sizes(context: RunContext, release: Release) -> dict[str, int]:
    """Return the training image count of `release` by class. For older records, the counts come from the lineage."""
    if release.record.class_sizes:
        return release.record.class_sizes
    if release.usable:
        return {name: len(hashes) for name, hashes in json.loads(context.read_lineage(release)).items()}
    return dict.fromkeys(release.manifest.classes, 0)
