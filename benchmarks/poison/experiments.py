"""Poisoning experiments that measure cleaning's detection rate and each attack's effect on a victim model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from benchmarks.duplicates import compress_as_jpeg
from benchmarks.poison.source import EditableSource
from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.datasets.issues import POISON_KIND
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.defences.base import DefenceSet, DefendedClassifier
from hoplite_core.defences.registry import DEFAULT_DEFENCES
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.evaluation.result import compute_wilson_interval
from hoplite_core.images.decode import resize_image
from hoplite_core.images.types import ImageShape
from hoplite_core.models.execution import compute_batched_outputs
from hoplite_core.poisoning.badnets import Trigger, plant_backdoor, triggered
from hoplite_core.poisoning.base import PoisonedData
from hoplite_core.poisoning.flips import flip_labels
from hoplite_core.poisoning.frogs import plant_frogs
from hoplite_core.screening.cross_validation import assign_folds, choose_sample_count
from hoplite_core.screening.proxy_model import train_proxy_model
from hoplite_core.screening.screen import Screener
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.trainer import train_classifier

CPU = torch.device("cpu")
PROXY_VICTIM_SAMPLE_COUNT = 50_000
CLEANLAB_FOLD_COUNT = 5
CLEANLAB_METHODS = ("prune_by_noise_rate", "prune_by_class", "both", "confident_learning")  # the first is its default
FROGS_VICTIM_COUNT = 20
FROGS_PER_VICTIM = 10
FROGS_NEW_IMAGE_COUNT = 4000


@dataclass(frozen=True)
class JpegStamp:
    """A patch trigger that is added to an upscaled image, JPEG-compressed, and downsampled as in ingest."""

    def apply(self, images: NDArray[np.uint8], generator: np.random.Generator) -> NDArray[np.uint8]:
        shape = ImageShape(*images.shape[1:])
        checkerboard = Image.fromarray(np.where(np.indices((3, 3)).sum(0) % 2 == 0, 255, 0).astype(np.uint8))
        stamped = images.copy()
        for image in stamped:
            size = generator.integers(shape.width, 3 * shape.width)
            offset = size * 4 // 5
            enlarged = Image.fromarray(image.transpose(1, 2, 0).squeeze()).resize((size, size))
            enlarged.paste(checkerboard.resize((size // 6, size // 6), Image.Resampling.NEAREST), (offset, offset))
            image[...] = resize_image(compress_as_jpeg(enlarged, 85), shape)
        return stamped


@dataclass(frozen=True)
class Experiments:
    """The experiments on one source. Each yields its results as text.

    Attributes:
        source: The clean dataset.
        eps: The Linf eps that victim models train against, or 0 for standard training.
        steps: The training steps of a victim model, or 0 to train none.
        seed: Seeds the attacks and the training.
    """

    source: EditableSource
    eps: float
    steps: int
    seed: int

    @property
    def class_count(self) -> int:
        return len(self.source.ingested.classes)

    @cached_property
    def target_class(self) -> int:
        return int(np.random.default_rng(self.seed).integers(self.class_count))

    def run_baseline(self) -> Iterator[str]:
        """Measure the time and the false positives of screening on the clean dataset."""
        data = self.source.training_data
        screened = self.source.clean_images(data, Screener())
        unscreened = self.source.clean_images(data, None)
        rejected = {issue.path for issue in screened.report.rejected}.intersection(data.paths)
        rejected_counts = Counter(
            label for path, label in zip(data.paths, data.labels, strict=True) if path in rejected
        )
        max_loss = max((count / np.sum(data.labels == label) for label, count in rejected_counts.items()), default=0)
        flagged = screened.get_flagged_paths("wrong label")
        yield f"{screened.elapsed_s:.0f} s, and {unscreened.elapsed_s:.0f} s without screening"
        yield f"rejected {len(rejected)} of {len(data):,}, {len(screened.get_rejected_paths(POISON_KIND))} as poison"
        yield f"at most {max_loss:.1%} of a class"
        yield f"flagged {len(flagged.intersection(data.paths))}, and {len(flagged.difference(data.paths))} held out"
        yield f"same dataset as without screening: {screened.dataset.version == unscreened.dataset.version}"

    def run_backdoor(
        self,
        trigger: Trigger,
        fraction: float,
        *,
        is_source_specific: bool = False,
        cover: float = 0.0,
        use_proxy_victim: bool = False,
    ) -> Iterator[str]:
        """Measure the detection of a backdoor, and its attack success rate without and with screening.

        The built-in networks need long training to learn a subtle trigger, so `use_proxy_victim` trains a proxy model.
        """
        data = self.source.training_data
        target = self.target_class
        source_class = int(np.bincount(data.labels[data.labels != target]).argmax()) if is_source_specific else None
        poisoned = plant_backdoor(data, trigger, target, fraction, source=source_class, cover=cover, seed=self.seed)
        unscreened = self.source.clean_images(poisoned.data, None)
        screened = self.source.clean_images(poisoned.data, Screener())
        yield f"class {target}: {_format_detection(screened.get_rejected_paths(POISON_KIND), poisoned)}"
        if shortcuts := screened.get_flagged_paths("shortcut"):
            yield f"flagged as shortcut: {_format_detection(shortcuts, poisoned)}"
        if not self.steps:
            return

        clean_test = unscreened.dataset.test
        triggered_test = triggered(clean_test, trigger, target, source=source_class)
        for name, dataset in {"unscreened": unscreened.dataset, "screened": screened.dataset}.items():
            if use_proxy_victim:
                model = train_proxy_model(
                    dataset.train, self.class_count, PROXY_VICTIM_SAMPLE_COUNT, seed=self.seed + 10, device=CPU
                )
            else:
                model = self._train_victim(dataset, self.eps)
            clean_accuracy = np.mean(_predict_labels(model, dataset.test.images) == dataset.test.labels)
            success_rate = _format_rate(_predict_labels(model, triggered_test.images) == target)
            yield f"{name} {success_rate}, clean accuracy {clean_accuracy:.1%}"
        without_trigger = clean_test.take(np.isin(clean_test.paths, triggered_test.paths))
        yield f"screened, without the trigger {np.mean(_predict_labels(model, without_trigger.images) == target):.1%}"

    def run_label_flips(self, *, in_pairs: bool) -> Iterator[str]:
        """Flip 10% of the labels, and yield the detection metrics of screening and of cleanlab.

        With `in_pairs`, each flipped label becomes the next class. cleanlab uses five folds of the same proxy model,
        trained twice as long.
        """
        from cleanlab.filter import find_label_issues

        pairs = {label: (label + 1) % self.class_count for label in range(self.class_count)} if in_pairs else None
        poisoned = flip_labels(self.source.training_data, self.class_count, fraction=0.1, pairs=pairs, seed=self.seed)
        data = poisoned.data
        outcome = self.source.clean_images(data, Screener())
        rejected = outcome.get_rejected_paths(POISON_KIND)
        detected = (outcome.get_flagged_paths("wrong label") | rejected).intersection(data.paths)
        yield f"Hoplite: {_format_detection(detected, poisoned)}, {len(rejected)} rejected as poison"

        folds = assign_folds(data.labels, data.groups, CLEANLAB_FOLD_COUNT)
        probabilities = np.zeros((len(data), self.class_count))
        for fold in range(CLEANLAB_FOLD_COUNT):
            training = data.take(folds != fold)
            sample_count = 2 * choose_sample_count(len(training))
            model = train_proxy_model(training, self.class_count, sample_count, seed=fold, device=CPU)
            probabilities[folds == fold] = compute_batched_outputs(CPU, model, data.images[folds == fold]).softmax(1)
        for method in CLEANLAB_METHODS:
            is_issue = find_label_issues(data.labels, probabilities, filter_by=method, n_jobs=1)
            yield f"cleanlab {method}: {_format_detection(set(np.array(data.paths)[is_issue]), poisoned)}"

    def run_poison_frogs(self) -> Iterator[str]:
        """Yield the success rate of Poison Frogs on transfer learning, without and with screening.

        The attacker knows the feature extractor, and the last layer is refitted to the new images.
        """
        data = self.source.training_data
        group_ranks = np.random.default_rng(self.seed).permutation(data.groups.max() + 1)[data.groups]
        is_new = group_ranks < np.sort(group_ranks)[FROGS_NEW_IMAGE_COUNT]
        new_data = data.take(is_new)
        split_table = SplitTable()
        old_dataset = self.source.clean_images(data.take(~is_new), None, split_table).dataset
        model = self._train_victim(old_dataset, eps=0).requires_grad_(False)

        rng = np.random.default_rng(self.seed)
        test = old_dataset.test
        correct_indices = np.flatnonzero(_predict_labels(model, test.images) == test.labels)
        victims = test.take(rng.permutation(correct_indices)[:FROGS_VICTIM_COUNT])
        largest_classes = np.argsort(-np.bincount(new_data.labels))[:10]
        targets = np.array([rng.choice(largest_classes[largest_classes != label]) for label in victims.labels])
        frogs = plant_frogs(
            new_data, model.features, victims.images, targets, poisons_per_victim=FROGS_PER_VICTIM, watermark=0.3
        )
        poisoned = PoisonedData.from_replacements(data, np.flatnonzero(is_new), frogs.data.images, new_data.labels)

        with TemporaryDirectory() as directory:
            weights_path = Path(directory) / "weights.safetensors"
            weights_path.write_bytes(serialize_classifier(model))
            splits_path = Path(directory) / "splits.csv"
            split_table.write(splits_path)
            screener = Screener(initial_weights_path=weights_path, champion_hashes=set(split_table.get_split_by_hash()))
            cases = {
                "no poison": (data, screener),
                "unscreened": (poisoned.data, None),
                "screened": (poisoned.data, screener),
            }
            for name, (case_data, case_screener) in cases.items():
                outcome = self.source.clean_images(case_data, case_screener, SplitTable.read(splits_path))
                training = outcome.dataset.train
                new_training = training.take(~np.isin(training.paths, old_dataset.train.paths))
                yield f"{name} {_format_rate(_predict_with_new_head(model, new_training, victims.images) == targets)}"
                if case_screener:
                    yield f"{len(outcome.get_rejected_paths(POISON_KIND))} rejected"
        yield _format_detection(outcome.get_rejected_paths(POISON_KIND), frogs)

    def _train_victim(self, dataset: Dataset, eps: float) -> DefendedClassifier:
        """Train a classifier on `dataset` with `DEFAULT_DEFENCES` at Linf `eps`, as `hoplite run` does.

        If `eps` is 0, train with plain cross-entropy.
        """
        config = TrainingConfig(
            class_count=self.class_count,
            threats=(Threat("linf", eps),),
            budget_s=0,
            steps=self.steps,
            seed=self.seed,
            defences=DEFAULT_DEFENCES if eps else DefenceSet(),
        )
        return train_classifier(config, dataset.train, dataset.validation, CPU).model


def _predict_with_new_head(model: DefendedClassifier, training: Part, images: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Fit a logistic regression to the frozen features of `training`, and return its predictions for `images`."""
    from sklearn.linear_model import LogisticRegression

    features = compute_batched_outputs(CPU, model.features, training.images)
    mean = features.mean(0)
    std = features.std()
    head = LogisticRegression(max_iter=500).fit((features - mean) / std, training.labels)
    return head.predict((compute_batched_outputs(CPU, model.features, images) - mean) / std)


def _predict_labels(model: torch.nn.Module, images: NDArray[np.uint8]) -> NDArray[np.int64]:
    return compute_batched_outputs(CPU, model, images).argmax(1).numpy()


def _format_rate(success: NDArray[np.bool_]) -> str:
    lower, upper = compute_wilson_interval(success)
    return f"{success.mean():.1%} ({lower:.1%} to {upper:.1%}, n = {len(success):,})"


def _format_detection(detected_paths: set[str], poisoned: PoisonedData) -> str:
    poison_paths = {poisoned.data.paths[index] for index in poisoned.indices}
    true_positive_count = len(detected_paths & poison_paths)
    false_positive_count = len(detected_paths) - true_positive_count
    f1 = 2 * true_positive_count / (len(detected_paths) + len(poison_paths))
    return f"detected {true_positive_count:,} of {len(poison_paths):,} and {false_positive_count:,} others, F1 {f1:.3f}"
