"""The files of one run, in `runs/NAME/RUN`. Their names are a stored format."""

from dataclasses import dataclass
from pathlib import Path

from hoplite_core.utils.filesystem import exists, write_atomically

REPORT_FILE = "report.json"
REPORT_PAGE_FILE = "report.html"
PER_IMAGE_FILE = "images.csv"
GALLERY_FILE = "gallery.json"
EVALUATION_FILE = "evaluation.npz"

WEIGHTS_FILE = "weights.safetensors"
STATE_DICT_FILE = "hardened.safetensors"  # under the parameter names of the pretrained model
PRETRAINED_WEIGHTS_FILE = "before.safetensors"  # the pretrained model with its new head, before fine-tuning
PROGRAM_FILE = "classifier.pt2"
ONNX_FILE = "model.onnx"
PACKAGE_FILE = "package.zip"  # only while the run waits for approval

EXAMPLES_FILE = "examples.npz"
STORE_INDEX_FILE = "store.json"
DATA_LOCK_FILE = "dvc.lock"
CLEANING_REPORT_FILE = "cleaning.json"
SPLITS_FILE = "splits.csv"
LINEAGE_FILE = "learned.json"


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one run. `file_name` is one of this module's constants."""

    path: Path

    @property
    def run_id(self) -> str:
        """The ID of the cycle that started the run."""
        return self.path.name

    def __truediv__(self, file_name: str) -> Path:
        return self.path / file_name

    def has_file(self, file_name: str) -> bool:
        return exists(self / file_name)

    def read_file(self, file_name: str) -> bytes:
        return (self / file_name).read_bytes()

    def write_file(self, file_name: str, content: bytes) -> None:
        write_atomically(self / file_name, content)
