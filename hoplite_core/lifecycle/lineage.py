"""Training lineage and known poison: whether a release trained on images that were later found to be poisoned.

The split table cannot answer this, because it also has rows for poison that was rejected before any training. So each
release stores its lineage in `learned.json`, and each hoplite stores all poison ever found in `poison.json`.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.issues import POISON_KIND, CleaningReport
from hoplite_core.delivery.repository.ledger import Ledger, ReleaseRecord, get_release
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.history import update_history
from hoplite_core.lifecycle.prepared_data import PreparedData
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.progress import log_result
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import LINEAGE_FILE

# By class name, the hashes of the training images of a release and of every release that it was warm-started from.
type _Lineage = dict[str, set[str]]

# By image hash, the class under which the user has allowed the image back into training, or None.
# The key of a submitted example is BATCH_ID/INDEX.
type _KnownPoison = dict[str, str | None]

_LOCK_NAME = "poison"


def build_lineage(context: RunContext, dataset: Dataset, warm_start: int | None) -> bytes:
    """Serialize the lineage of a challenger that trained on `dataset`, starting from release `warm_start`."""
    lineage = _parse_lineage(context.read_lineage(get_release(context.releases, warm_start))) if warm_start else {}
    for image_hash, class_name in _get_class_by_hash(dataset).items():
        lineage.setdefault(class_name, set()).add(image_hash)
    return json.dumps({class_name: sorted(hashes) for class_name, hashes in lineage.items()}).encode()


def read_initial_weights(context: RunContext) -> bytes | None:
    """Return the champion's weights, or None with no champion, `context.from_scratch` or a poisoned lineage."""
    if context.champion is None or context.from_scratch:
        return None
    if _count_champion_poisoned_images(context, _read_known_poison(context.workspace.get_poison_file(context.name))):
        return None
    return context.read_weights(context.champion)


def apply_poison_policy(context: RunContext, data: PreparedData) -> RunContext:
    """Record the poison in `data`. Return `context`, with `from_scratch` set if the champion trained on poison."""
    with context.workspace.create_lock(_LOCK_NAME):
        poison = _merge_cleaning_report(context.workspace.get_poison_file(context.name), data)
    poisoned_image_count = _count_champion_poisoned_images(context, poison)
    if not poisoned_image_count:
        return context
    context = replace(context, from_scratch=True, poisoned_image_count=poisoned_image_count)
    log_result(f"{context.poison_reason}, so its weights are not used")
    return context


def record_poisoned_examples(workspace: Workspace, name: str, indices_by_batch: Mapping[str, Iterable[int]]) -> None:
    """Add the stored examples in `indices_by_batch` to the known poison of hoplite `name`."""
    keys = [f"{batch_id}/{index}" for batch_id, indices in indices_by_batch.items() for index in indices]
    path = workspace.get_poison_file(name)
    with workspace.create_lock(_LOCK_NAME):
        _write_known_poison(path, _read_known_poison(path) | dict.fromkeys(keys))


def record_poisoned_releases(workspace: Workspace, name: str) -> str | None:
    """Store the poisoned releases in the history, for `hoplite fleet`. Return an alert for them, or None."""
    numbers = list_poisoned_releases(workspace, name)
    update_history(workspace, name, lambda history: history.model_copy(update={"poisoned_releases": numbers}))
    if not numbers:
        return None
    commands = ", ".join(f"`hoplite withdraw {name} {number}`" for number in numbers)
    return (
        f"consumers can use releases that trained on images now known as poison: {', '.join(map(str, numbers))}. "
        f"The next release withdraws them. To do so now, run {commands}."
    )


def list_poisoned_releases(workspace: Workspace, name: str) -> list[int]:
    """Return the numbers of the releases that trained on known poison and are not withdrawn.

    Pruned releases are included, because a consumer may have pinned one.
    """
    poison = _read_known_poison(workspace.get_poison_file(name))
    if not poison:
        return []
    return [
        release.number
        for release in Ledger(workspace.ledger_file).list_releases(name)
        if not release.withdrawn
        and _count_poisoned_training_images(
            poison, _read_unverified_lineage(workspace, name, release.record), release.record
        )
    ]


def count_poisoned_images(workspace: Workspace, name: str, record: ReleaseRecord) -> int:
    """Count the known poison in the lineage and the submitted examples of the run that `record` describes."""
    poison = _read_known_poison(workspace.get_poison_file(name))
    return _count_poisoned_training_images(poison, _read_unverified_lineage(workspace, name, record), record)


def _count_champion_poisoned_images(context: RunContext, poison: _KnownPoison) -> int:
    champion = context.champion
    if not (poison and champion):
        return 0
    return _count_poisoned_training_images(poison, _parse_lineage(context.read_lineage(champion)), champion.record)


def _count_poisoned_training_images(poison: _KnownPoison, lineage: _Lineage, record: ReleaseRecord) -> int:
    # An image that was allowed back under another class still counts: its earlier label planted the backdoor.
    poisoned_hashes = {
        image_hash
        for class_name, hashes in lineage.items()
        for image_hash in poison.keys() & hashes
        if poison[image_hash] != class_name
    }
    example_count = sum(key.partition("/")[0] in record.submitted_batch_ids for key in poison)
    return len(poisoned_hashes) + example_count


def _merge_cleaning_report(path: Path, data: PreparedData) -> _KnownPoison:
    """Add the poison in `data` to the file `path`. Nothing is removed: deleting a source image repairs no release."""
    known_poison = _read_known_poison(path)
    report = CleaningReport.read(data.report_path)
    poison = known_poison | dict.fromkeys(issue.hash for issue in report.rejected if issue.kind == POISON_KIND)
    if poison:
        class_by_hash = _get_class_by_hash(data.dataset)
        poison |= {image_hash: class_name for image_hash, class_name in class_by_hash.items() if image_hash in poison}
    if poison != known_poison:
        _write_known_poison(path, poison)
    return poison


def _read_known_poison(path: Path) -> _KnownPoison:
    if not exists(path):
        return {}
    try:
        return TypeAdapter(dict[str, str | None]).validate_json(path.read_bytes())
    except ValueError:
        raise HopliteError(
            f"{path} is corrupt. Restore it from a backup, or delete it, which loses the record of the poison that is "
            "no longer in the sources."
        ) from None


def _write_known_poison(path: Path, poison: _KnownPoison) -> None:
    write_atomically(path, json.dumps(poison, indent=0).encode())


def _read_unverified_lineage(workspace: Workspace, name: str, record: ReleaseRecord) -> _Lineage:
    """Return the lineage of the run in `record`, empty if the file is missing: older versions pruned it."""
    path = workspace.get_run_directory(name, record.run_id) / LINEAGE_FILE
    try:
        return _parse_lineage(path.read_bytes()) if exists(path) else {}
    except ValueError:
        raise HopliteError(f"{path} is corrupt. Restore it from a backup, or withdraw its release.") from None


def _parse_lineage(content: bytes) -> _Lineage:
    return {class_name: set(hashes) for class_name, hashes in json.loads(content).items()}


def _get_class_by_hash(dataset: Dataset) -> dict[str, str]:
    class_names = (dataset.classes[label] for label in dataset.train.labels.tolist())
    return dict(zip(dataset.train.hashes, class_names, strict=True))
