"""The metadata of the pretrained model that a hoplite was added with (`hoplite add --from`). It imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from hoplite_core.datasets.dataset import SPLITS, Dataset
from hoplite_core.datasets.names import format_truncated_list
from hoplite_core.errors import HopliteError
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape
from hoplite_core.utils.filesystem import write_atomically
from hoplite_core.workspace.data_directory import DATASET_DIRECTORY, INGESTED_DIRECTORY
from hoplite_core.workspace.layout import Workspace

NETWORK_FILENAME = "network.safetensors"
_INFO_FILENAME = "given.json"


@dataclass(frozen=True)
class HubOrigin:
    """The Hugging Face repository that a model's weights came from, with their commit and licence if known."""

    repository: str
    revision: str | None
    licence: str | None

    @property
    def credit(self) -> str:
        """The attribution that accompanies each release of a model that is fine-tuned from these weights."""
        revision = f", revision {self.revision[:12]}" if self.revision else ""
        licence = self.licence or "unknown"
        return f"Fine-tuned from https://huggingface.co/{self.repository} (licence {licence}{revision})."


@dataclass(frozen=True)
class PretrainedModelInfo:
    """The content of given.json.

    Attributes:
        model_name: The names of the model and its weights file.
        shape: The shape of one input image.
        resize_and_crop: The preprocessing that ingest and consumers apply.
        mean: Informational, like `std` and `channel_order`: the stored network applies them.
        classes: The class of each output, or None if the model gets a new head for the dataset's classes.
        output_indices: The output index of each class name of the source.
        may_overlap_test: Whether the model may have been trained on what are now test images. `read` infers it if
            the file lacks it.
        origin: Set if the weights are those that timm publishes on the Hugging Face hub.
    """

    model_name: Annotated[str, Field(alias="model")]
    shape: ImageShape
    resize_and_crop: Annotated[ResizeAndCrop | None, Field(alias="framing")]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: Sequence[str] | None
    output_indices: Annotated[Mapping[str, int], Field(alias="outputs")]
    may_overlap_test: bool | None = None
    channel_order: str = "rgb"
    origin: HubOrigin | None = None

    @property
    def warnings(self) -> list[str]:
        """Reasons why the accuracies of this model, or of one fine-tuned from it, may be overestimated."""
        if self.may_overlap_test:
            return [
                "The source has no test split, so test images were taken from its other images. If the original model "
                "was trained on them, the clean and robust accuracy are too high."
            ]
        if self.may_overlap_test is None and not self.needs_new_head:
            return [
                "It is not recorded whether the test images come from the source's own test split. If the original "
                "model was trained on them, the clean and robust accuracy are too high."
            ]
        return []

    @property
    def needs_new_head(self) -> bool:
        return self.classes is None

    @property
    def title(self) -> str:
        if self.needs_new_head:
            return f"{self.model_name} with a new head fitted on frozen features"
        return self.model_name

    @classmethod
    def read(cls, directory: Path) -> PretrainedModelInfo:
        """Read given.json from `directory`, or raise `HopliteError` if it or the network is missing or corrupt."""
        try:
            (directory / NETWORK_FILENAME).stat()
            info = TypeAdapter(cls).validate_json((directory / _INFO_FILENAME).read_bytes())
        except OSError, ValueError:
            raise HopliteError(
                f"The pretrained model in {directory} is missing or corrupt. Restore the directory from a backup, or "
                "add the model again under another name."
            ) from None
        if info.may_overlap_test is None and not info.needs_new_head:
            return replace(info, may_overlap_test=_infer_test_overlap(directory))
        return info

    def write(self, directory: Path, weights: bytes) -> None:
        """Write given.json and the serialized network `weights` to `directory`."""
        # given.json is written first: it marks the directory as Hoplite's if the process is killed in between.
        content = TypeAdapter(PretrainedModelInfo).dump_json(self, indent=2, by_alias=True)
        write_atomically(directory / _INFO_FILENAME, content)
        write_atomically(directory / NETWORK_FILENAME, weights)

    def to_json_dict(self) -> dict[str, Any]:
        """Return the `given` object of `hoplite add --json`: the content of given.json, and `new_head`."""
        stored: dict[str, Any] = TypeAdapter(PretrainedModelInfo).dump_python(self, mode="json", by_alias=True)
        return stored | {"new_head": self.needs_new_head}

    def relabel_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the model's classes, and with labels that are the model's output indices.

        Raises:
            HopliteError: `dataset` has a class that the model has no output for.
        """
        if self.classes is None:
            return dataset
        index_by_name = {name: index for index, name in enumerate(self.classes)} | dict(self.output_indices)
        unknown_classes = [name for name in dataset.classes if name not in index_by_name]
        if unknown_classes:
            raise HopliteError(
                f"The source now has images of {format_truncated_list(unknown_classes)}, which {self.model_name} has "
                "no output for. Remove them, or add the model under another name with --new-head."
            )
        label_map = np.array([index_by_name[name] for name in dataset.classes], dtype=np.int64)
        parts = {split: getattr(dataset, split) for split in SPLITS}
        relabeled = {split: replace(part, labels=label_map[part.labels]) for split, part in parts.items()}
        return replace(dataset, classes=tuple(self.classes), **relabeled)


def _infer_test_overlap(pretrained_directory: Path) -> bool | None:
    """Return whether any test image is outside the source's test split, or None if the data stages have not run."""
    from hoplite_core.datasets.ingest import IngestResult  # slow to import

    data_directory = Workspace(pretrained_directory.parent.parent).get_data_directory(pretrained_directory.name)
    try:
        records = IngestResult.open(data_directory / INGESTED_DIRECTORY).records
        test_hashes = Dataset.open(data_directory / DATASET_DIRECTORY).test.hashes
    except HopliteError, OSError, ValueError:
        return None
    return not {record.hash for record in records if record.split == "test"}.issuperset(test_hashes)
