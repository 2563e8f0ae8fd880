"""Screening as a step of cleaning. It imports torch only if the dataset is large enough to screen."""

import filecmp
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hoplite_core.datasets.clean import AssignedImages
from hoplite_core.datasets.dataset import Part
from hoplite_core.datasets.issues import POISON_KIND, ImageRecord
from hoplite_core.datasets.overrides import IssueCollector
from hoplite_core.datasets.splits import HELD_OUT_SPLITS

if TYPE_CHECKING:
    from torch import Tensor

    from hoplite_core.screening.analysis import ScreeningFindings
    from hoplite_core.screening.backbone import BackboneFeatures
    from hoplite_core.screening.backdoors import Backdoor
    from hoplite_core.screening.neighbours import Indices

MIN_TRAINING_IMAGES = 100
MIN_TRAINING_GROUPS = 20
_MAX_BACKBONE_IMAGE_COUNT = 20_000
_COLLISION_REASON = f"{POISON_KIND}: its features collide with other new images in the warm-start model only"


@dataclass(frozen=True)
class Screener:
    """The screening step of `datasets.clean`.

    Attributes:
        known_poison: The reason for each image hash that an earlier run rejected as poison. These stay rejected,
            whether or not they are detected again.
        initial_weights_path: The weights that training will start from, in whose features collisions are sought.
        backbone_path: The pretrained model that the hoplite was added with, whose features are used to check labels.
        champion_hashes: The hashes of the images in the champion's dataset.
        on_progress: Called with the completed fraction.
    """

    known_poison: Mapping[str, str] = field(default_factory=dict)
    initial_weights_path: Path | None = None
    backbone_path: Path | None = None
    champion_hashes: Set[str] = frozenset()
    on_progress: Callable[[float], None] = lambda _: None

    def __call__(self, assigned: AssignedImages, collector: IssueCollector) -> set[str]:
        """Record all findings in `collector`, and return the hashes of the rejected images."""
        # Sorted by hash, so that the result depends neither on file names nor on the held-out images.
        images = sorted(assigned.images, key=lambda image: (image[1].split != "train", image[0].hash))
        records = [record for record, _ in images]
        groups = [assignment.group for _, assignment in images]
        training_count = sum(assignment.split == "train" for _, assignment in images)
        collector.known_poison = dict(self.known_poison)
        collector.unscreened_classes = list(assigned.classes)
        if can_screen([record.label for record in records[:training_count]], groups[:training_count]):
            findings = self._analyze_records(assigned, records, groups, training_count)
            _record_findings(findings, records, assigned.classes, collector)

        rejected_hashes = set()
        for record in records:
            reason = collector.known_poison.get(record.hash)
            if reason is not None and collector.reject_unless_overridden(record, POISON_KIND, reason):
                rejected_hashes.add(record.hash)
        return rejected_hashes

    def _analyze_records(
        self, assigned: AssignedImages, records: Sequence[ImageRecord], groups: Sequence[int], training_count: int
    ) -> ScreeningFindings:
        from hoplite_core.screening.analysis import ScreeningInput, analyze_dataset
        from hoplite_core.screening.downsampling import downsample_to_memmap

        class_indices = {name: index for index, name in enumerate(assigned.classes)}
        data = Part(
            downsample_to_memmap(assigned.ingested.read_images(records, assigned.shape), len(records), assigned.shape),
            labels=np.array([class_indices[record.label] for record in records]),
            groups=np.array(groups),
            paths=tuple(record.path for record in records),
            hashes=tuple(record.hash for record in records),
        )
        backbone_features = self._extract_backbone_features(assigned, records[:_MAX_BACKBONE_IMAGE_COUNT])
        extract_initial_features: Callable[[Indices], Tensor] | None = None
        if backbone_features and training_count <= _MAX_BACKBONE_IMAGE_COUNT and self._starts_from_backbone():
            extract_initial_features = backbone_features.final.__getitem__
        elif self.initial_weights_path:
            extract_initial_features = _load_feature_extractor(self.initial_weights_path, assigned, records)
        dataset = ScreeningInput(
            data,
            training_count=training_count,
            class_count=len(class_indices),
            is_new=np.array([record.hash not in self.champion_hashes for record in records]),
            is_source_held_out=np.array([record.split in HELD_OUT_SPLITS for record in records]),
            extract_initial_features=extract_initial_features,
            backbone_features=backbone_features,
        )
        return analyze_dataset(dataset, self.on_progress)

    def _extract_backbone_features(
        self, assigned: AssignedImages, records: Sequence[ImageRecord]
    ) -> BackboneFeatures | None:
        from hoplite_core.defences.serialization import deserialize_classifier
        from hoplite_core.models.execution import get_default_device
        from hoplite_core.models.traced import TracedGraph
        from hoplite_core.screening.backbone import extract_backbone_features

        if self.backbone_path is None:
            return None
        model = deserialize_classifier(self.backbone_path.read_bytes())
        graph = model.architecture
        assert isinstance(graph, TracedGraph)
        images = assigned.ingested.read_images(records, graph.shape)
        return extract_backbone_features(graph, model.network.state_dict(), images, get_default_device())

    def _starts_from_backbone(self) -> bool:
        if self.initial_weights_path is None or self.backbone_path is None:
            return False
        return filecmp.cmp(self.initial_weights_path, self.backbone_path, shallow=False)


def can_screen(labels: Sequence[object], groups: Sequence[int]) -> bool:
    """Return whether training images with these `labels` and near-duplicate `groups` suffice to train proxy models."""
    return len(labels) >= MIN_TRAINING_IMAGES and len(set(groups)) >= MIN_TRAINING_GROUPS and len(set(labels)) > 1


def describe_trigger(backdoor: Backdoor, classes: Sequence[str]) -> str:
    """Return a noun phrase for messages, with the trigger kind, success rate and target class of `backdoor`."""
    target = classes[backdoor.label]
    return f"a {backdoor.description} that flips {backdoor.attack_success_rate:.0%} of other images to {target!r}"


def _load_feature_extractor(
    weights_path: Path, assigned: AssignedImages, records: Sequence[ImageRecord]
) -> Callable[[Indices], Tensor] | None:
    """Return a function from indices into `records` to the features of the classifier at `weights_path`.

    Returns:
        None if training cannot start from these weights: the classifier has another input size than `assigned`, or
        fewer channels.
    """
    import torch

    from hoplite_core.defences.serialization import deserialize_classifier
    from hoplite_core.models.execution import choose_batch_size, get_default_device, to_float_images

    device = get_default_device()
    model = deserialize_classifier(weights_path.read_bytes()).to(device).requires_grad_(False)
    shape = model.architecture.shape
    if shape[1:] != assigned.shape[1:] or shape.channels < assigned.shape.channels:
        return None
    batch_size = choose_batch_size(shape, device, model.defences.view_count)

    def extract_features(indices: Indices) -> Tensor:
        features = []
        for batch in np.array_split(indices, 1 + len(indices) // batch_size):
            images = np.stack(list(assigned.ingested.read_images((records[index] for index in batch), shape)))
            features.append(model.features(to_float_images(images, device)).cpu())
        return torch.cat(features)

    return extract_features


def _record_findings(
    findings: ScreeningFindings, records: Sequence[ImageRecord], classes: Sequence[str], collector: IssueCollector
) -> None:
    """Flag the label errors and shortcuts in `findings`, and add the poisoned images to `collector.known_poison`."""
    collector.unscreened_classes = [classes[label] for label in findings.unscreened_labels]
    collector.screened = not collector.unscreened_classes
    for issue in findings.label_issues:
        probability = min(issue.probability, 0.99)
        reason = f"wrong label, with probability {probability:.0%}: predicted as {classes[issue.predicted_label]!r}"
        collector.flag(records[issue.image_index], "wrong label", reason)
    for issue in findings.disputed_label_issues:
        reason = (
            f"disputed label: a proxy model predicts {classes[issue.predicted_label]!r}, but the pretrained model's "
            "features do not confirm it"
        )
        collector.flag(records[issue.image_index], "disputed label", reason)
    for index in findings.collisions:
        collector.known_poison[records[index].hash] = _COLLISION_REASON
    for backdoor in findings.backdoors:
        poisoned = [records[index] for index in backdoor.poisoned_indices]
        trigger = describe_trigger(backdoor, classes)
        summary = f"{len(poisoned):,} images, such as {poisoned[0].path}, have {trigger}."
        if backdoor.is_certain:
            collector.warnings.append(f"Backdoor: {summary} Check where they came from.")
            for record in poisoned:
                collector.known_poison[record.hash] = f"{POISON_KIND}: it has {trigger}"
        else:
            collector.warnings.append(
                f"{summary} It may be a true feature of that class, so they are kept. If it is not, drop them."
            )
            for record in poisoned:
                collector.flag(record, "shortcut", f"shortcut: it has {trigger}")
