"""Dataset layouts: the ways in which a source can store labelled images.

Each layout is a module that implements `Layout` and is listed in `LAYOUTS`. The other modules here are their helpers.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Protocol

from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.layouts import cifar, class_directories, gtsrb, gtsrb_kaggle, idx, label_table, npz, parquet
from hoplite_core.datasets.source_files import Sample, SourceFile


class Layout(Protocol):
    """The interface of a layout module. `DESCRIPTION` is a noun phrase for error messages."""

    DESCRIPTION: str

    def select_files(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Return the subset of `files` that this layout reads."""

    def read_samples(
        self, files: Sequence[SourceFile], exit_stack: ExitStack
    ) -> Iterable[tuple[SourceFile, Sample | DataIssue]]:
        """Yield each sample in the selected `files`, or a `DataIssue` for a rejected one, without decoding any image.

        Streams that the samples need are closed by `exit_stack`.
        """


# In order of precedence: each layout sees only the files that the earlier ones did not select.
LAYOUTS: tuple[Layout, ...] = (
    idx,
    npz,
    cifar,
    parquet,
    gtsrb_kaggle,
    gtsrb,
    label_table,
    class_directories,
)
