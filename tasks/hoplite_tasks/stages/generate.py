"""The generate stage: attack the champion for training examples, and select the stored examples to replay."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hoplite_core.attacks.arsenal import list_plugin_attacks
from hoplite_core.attacks.generation import AdversarialExamples, generate_examples, sample_example_indices
from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.images.transforms import quantize_towards_original
from hoplite_core.lifecycle.example_store import ExampleStore, compute_capacity
from hoplite_core.lifecycle.replay import ReplaySelection, select_replay_examples
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.models.execution import get_default_device
from hoplite_core.threats import Threat
from hoplite_core.utils.progress import ProgressEvent, log_result, report_progress
from hoplite_core.workspace.run_directory import EXAMPLES_FILE, STORE_INDEX_FILE
from hoplite_tasks.executor import Executor
from hoplite_tasks.stages.sizing import get_evaluation_budget, measure_evaluation_cost

MAX_STORED_PER_ATTACK = 256
_MIN_STORED_ATTACK_COUNT = 8  # the store must have room for the batches of this many attacks
_BUDGET_FRACTION = 0.1  # of the evaluation budget
_PASSES_PER_EXAMPLE = 11  # for the default attack
_MIN_EXAMPLES = 32


def generate_training_examples(context: RunContext, executor: Executor, dataset: Dataset) -> AdversarialExamples | None:
    """Attack the champion on a sample of the training split, and store some examples of each new attack or threat.

    Returns None if the run has no warm start or no adversarial training.
    """
    champion = context.get_warm_start_release(dataset)
    if champion is None or not context.defences.recipe:
        return None
    report_progress(ProgressEvent(f"attacking release {champion.number} to generate examples"))
    weights = context.read_weights(champion)
    indices = sample_example_indices(dataset.train, context.seed)
    if cost := measure_evaluation_cost(context, executor, dataset, weights, robust_fraction=None):
        image_duration_s = _PASSES_PER_EXAMPLE * len(context.threats) * cost.pass_duration_s
        affordable_count = int(_BUDGET_FRACTION * get_evaluation_budget(context) / image_duration_s)
        indices = indices[: max(_MIN_EXAMPLES, affordable_count)]
    examples = executor.submit_task(
        _generate_examples_on_worker,
        weights,
        dataset.train.take(indices),  # only the sample is sent, since the split may exceed memory
        context.threats,
        context.settings.example_attacks,
        context.seed,
        stage="generate",
    ).result()
    examples = replace(examples, indices=indices[examples.indices])
    context.directory.write_file(EXAMPLES_FILE, examples.to_npz(dataset.train))
    success = np.concatenate(list(examples.success.values()))
    log_result(
        f"generated {len(success):,} examples, of which release {champion.number} misclassifies {success.mean():.0%}"
    )

    for threat in context.threats:
        is_new_threat = str(threat) not in champion.manifest.threats
        for attack in np.unique(examples.attacks[threat]).tolist():
            # Examples of a built-in attack under a known threat are not stored: training regenerates them every step.
            if is_new_threat or attack in list_plugin_attacks(threat.norm):
                _store_successful_examples(context, dataset, examples, threat, attack)
    return examples


def load_replay_examples(context: RunContext, dataset: Dataset) -> ReplaySelection:
    """Select the stored examples to train on, and write the store's index to `context.directory`."""
    store = ExampleStore(context.workspace.get_examples_directory(context.name))
    index = store.read_index()
    warm_start = context.get_warm_start_release(dataset) is not None
    replay = select_replay_examples(store, index, dataset, context.threats, warm_start=warm_start)
    context.directory.write_file(STORE_INDEX_FILE, index.to_bytes())
    if example_count := len(replay.buffer.labels):
        log_result(
            f"replaying {example_count:,} examples from version {index.version} of the store, "
            f"{replay.buffer.submitted_mask.sum():,} of them submitted"
        )
    if replay.excluded_count:
        log_result(
            f"Warning: {replay.excluded_count:,} submitted examples are excluded: they have another size or class, or "
            "are copies of held-out images"
        )
    return replay


def _store_successful_examples(
    context: RunContext, dataset: Dataset, examples: AdversarialExamples, threat: Threat, attack: str
) -> None:
    max_count = min(MAX_STORED_PER_ATTACK, max(1, compute_capacity(dataset.shape) // _MIN_STORED_ATTACK_COUNT))
    indices = np.flatnonzero(examples.success[threat] & (examples.attacks[threat] == attack))[:max_count]
    originals = dataset.train.take(examples.indices[indices])
    batch = LabelledExamples(
        images=quantize_towards_original(originals.images, examples.images[threat][indices]),
        labels=np.array(dataset.classes)[originals.labels],
        original_hashes=np.array(originals.hashes, np.str_),
    )
    ExampleStore(context.workspace.get_examples_directory(context.name)).add_batch(batch, str(threat), attack)


def _generate_examples_on_worker(
    weights: bytes, part: Part, threats: Sequence[Threat], attacks: Sequence[str], seed: int
) -> AdversarialExamples:
    device = get_default_device()
    return generate_examples(deserialize_classifier(weights).to(device), part, threats, attacks, seed, device)
