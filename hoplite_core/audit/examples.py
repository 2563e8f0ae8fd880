"""Saving adversarial examples as PNG files, with one directory per true class."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Goal
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.quantized import run_quantized_attack
from hoplite_core.audit.inputs import snap_to_uint8_grid
from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.errors import UsageError
from hoplite_core.evaluation.evaluator import ImageArray
from hoplite_core.evaluation.result import ShardResult
from hoplite_core.images.decode import read_image
from hoplite_core.images.transforms import encode_png
from hoplite_core.images.types import ImageShape
from hoplite_core.models.execution import AdaptiveBatcher, choose_batch_size, to_float_images
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import exists, wrap_os_errors

INDEX_FILENAME = "examples.json"
_MAX_NAME_BYTES = 200
_PORTABLE_NAME = re.compile(r'[^./\\<>:"|?*]([^/\\<>:"|?*]*[^./\\<>:"|?* ])?')


@dataclass(frozen=True)
class SavedExamples:
    """The adversarial examples that an audit saved.

    Attributes:
        directory: Where they are.
        image_count: How many were saved.
        unstorable: The number of successfully attacked images for which no 8-bit adversarial example was found.
    """

    directory: Path
    image_count: int
    unstorable: int


def check_output_directory(directory: Path) -> None:
    """Raise `UsageError` unless `directory` is empty or does not exist."""
    with wrap_os_errors(directory):
        if exists(directory) and any(directory.iterdir()):
            raise UsageError(f"--save {directory} is not empty. Pass an empty or nonexistent directory.")


class ExampleWriter:
    """A writer of 8-bit adversarial examples.

    Files stay in `staging_directory` until `commit_files`, so that an interrupted audit leaves `output_directory` empty
    and can be repeated with the same arguments.
    """

    def __init__(
        self,
        model: NormalizedModel,
        images: ImageArray,
        *,
        class_names: Sequence[str],
        paths: Sequence[str],
        output_directory: Path,
        staging_directory: Path,
    ) -> None:
        self._shape = ImageShape(*images.shape[1:])
        if self._shape.channels not in (1, 3):
            raise UsageError(f"--save requires grayscale or RGB images, got {self._shape.channels} channels.")
        with wrap_os_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
        self._model = model
        self._images = images
        self._class_names = class_names
        self._paths = paths
        self._output_directory = output_directory
        self._staging_directory = staging_directory
        self._batcher = AdaptiveBatcher(choose_batch_size(self._shape, model.device, model.views_per_image))
        self._entries: dict[int, dict[str, object]] = {}  # of the index file, by image index
        self._success_count = 0

    def add_shard(self, shard: slice, shard_result: ShardResult) -> None:
        """Stage one example for each successfully attacked image in `shard`."""
        result = shard_result.result
        device = self._model.device
        # Floats converted from uint8 can be off by a rounding error, which L0 and patch threats count as a change.
        clean_images = snap_to_uint8_grid(to_float_images(self._images[shard], device))
        adv_images = to_float_images(shard_result.adv_images, device)
        labels = torch.tensor(result.labels, device=device)
        image_indices = np.arange(shard.start, shard.stop)
        self._success_count += int((result.correct() & ~result.robust()).sum())

        def stage_subset(threat: Threat, batch: Tensor) -> None:
            batch_indices = image_indices[batch.numpy()].tolist()
            self._stage_batch(threat, clean_images[batch], adv_images[batch], labels[batch], batch_indices)

        for threat in result.broken_by:
            is_pending = result.correct() & ~result.robust(threat) & ~np.isin(image_indices, list(self._entries))
            self._batcher.map(partial(stage_subset, threat), torch.from_numpy(is_pending).nonzero()[:, 0])

    def commit_files(self) -> SavedExamples:
        """Write the index file and move all staged files to the output directory."""
        entries = [self._entries[index] for index in sorted(self._entries)]
        with wrap_os_errors(self._output_directory):
            (self._staging_directory / INDEX_FILENAME).write_text(json.dumps(entries, indent=2))
            check_output_directory(self._output_directory)
            for path in self._staging_directory.iterdir():
                shutil.move(path, self._output_directory)
        return SavedExamples(self._output_directory, len(entries), unstorable=self._success_count - len(entries))

    def _stage_batch(
        self, threat: Threat, clean_images: Tensor, adv_images: Tensor, labels: Tensor, image_indices: Sequence[int]
    ) -> None:
        ball = build_ball(clean_images, threat)
        quantized = run_quantized_attack(self._model, ball, Goal(labels), adv_images)
        png_files = [encode_png(image) for image in quantized.uint8_images.cpu().numpy()]
        # Verify the files as a user would: decode them again, then check eps and the prediction.
        decoded = to_float_images(np.stack([read_image(png, self._shape) for png in png_files]), clean_images.device)
        predictions = self._model.compute_logits(decoded).argmax(1)
        is_verified = quantized.success & ball.contains(decoded) & (predictions != labels)
        for batch_index in is_verified.nonzero()[:, 0].tolist():
            image_index = image_indices[batch_index]
            label = int(labels[batch_index])
            relative_path = f"{_get_directory_name(self._class_names[label], label)}/{image_index:06}.png"
            with wrap_os_errors(self._staging_directory):
                path = self._staging_directory / relative_path
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(png_files[batch_index])
            self._entries[image_index] = {
                "file": relative_path,
                "image": image_index,
                "path": self._paths[image_index] if self._paths else None,
                "label": self._class_names[label],
                "prediction": self._class_names[int(predictions[batch_index])],
                "threat": str(threat),
            }


def _get_directory_name(class_name: str, output_index: int) -> str:
    """Return `class_name` if it is a valid directory name on every file system, and otherwise `output_index`."""
    is_valid = (
        _PORTABLE_NAME.fullmatch(class_name)
        and class_name.isprintable()
        and class_name != INDEX_FILENAME
        and len(class_name.encode()) <= _MAX_NAME_BYTES
    )
    return class_name if is_valid else str(output_index)
