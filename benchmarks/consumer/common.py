"""The release under test, its test images, and a timer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import EVALUATION_FILE

IMAGE_COUNT = 256
_MIN_CALL_COUNT = 3

workspace_argument = click.argument(
    "workspace_directory", metavar="WORKSPACE", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
name_argument = click.argument("name")


@dataclass(frozen=True)
class BenchmarkRelease:
    """The champion of a hoplite, with `IMAGE_COUNT` of its test images as uint8 NCHW."""

    workspace: Workspace
    name: str
    run_directory: Path
    images: NDArray[np.uint8]

    @classmethod
    def load(cls, workspace_directory: Path, name: str) -> BenchmarkRelease:
        """Look up the champion of hoplite `name` in `workspace_directory`, and load the champion's test images."""
        workspace = Workspace.from_path(workspace_directory)
        champion = Ledger(workspace.ledger_file).get_champion(name)
        run_directory = workspace.get_run_directory(name, champion.record.run_id)
        images = np.load(run_directory / EVALUATION_FILE)["images"]
        return cls(workspace, name, run_directory, images[np.arange(IMAGE_COUNT) % len(images)])

    def write_image_files(
        self, directory: Path, suffix: str = ".png", size: tuple[int, int] | None = None
    ) -> list[Path]:
        """Write the images to `directory`, optionally resized to `size` (width, height), and return their paths."""
        paths = [directory / f"{index}{suffix}" for index in range(len(self.images))]
        for path, pixels in zip(paths, self.images, strict=True):
            image = Image.fromarray(np.moveaxis(pixels, 0, -1).squeeze())
            image.resize(size or image.size, Image.Resampling.BICUBIC).save(path)
        return paths


def measure_median_seconds(function: Callable[[], object], duration_s: float = 1.0) -> float:
    """Call `function` once to warm up, then repeatedly for `duration_s`, and return the median time of a call."""
    function()
    durations_s = []
    deadline = time.perf_counter() + duration_s
    while (start_time := time.perf_counter()) < deadline or len(durations_s) < _MIN_CALL_COUNT:
        function()
        durations_s.append(time.perf_counter() - start_time)
    return statistics.median(durations_s)
