"""Third-party robust classifiers, and the official test images of their datasets in the original order."""

import gzip
import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import click
import numpy as np
import onnx
import onnx2torch
import torch
from PIL import Image
from torch import Tensor, nn

EXISTING_PATH = click.Path(exists=True, path_type=Path)


@dataclass(frozen=True)
class ReferenceModels:
    """The locations of the models and their test sets.

    Attributes:
        model_dir: A directory of ONNX files named `mnist_*` and `cifar10_*`.
        mnist_dir: A directory of gzipped IDX files.
        cifar10_path: A zip file of `<class>/<index>.png` images.
    """

    model_dir: Path
    mnist_dir: Path
    cifar10_path: Path

    def load_model(self, name: str) -> nn.Module:
        return onnx2torch.convert(onnx.load(self.model_dir / f"{name}.onnx")).eval().requires_grad_(False)

    def load_test_images(self, name: str, count: int) -> tuple[Tensor, Tensor]:
        """Return the first `count` test images of model `name`, as NCHW floats in [0,1], and their labels."""
        images, labels = self._load_mnist() if name.startswith("mnist") else self._load_cifar10(count)
        return torch.tensor(images[:count]).contiguous() / 255, torch.tensor(labels[:count]).long()

    def _load_mnist(self) -> tuple[np.ndarray, np.ndarray]:
        def read_idx(filename: str, header_bytes: int) -> np.ndarray:
            content = gzip.decompress((self.mnist_dir / filename).read_bytes())
            return np.frombuffer(content, np.uint8, offset=header_bytes)

        images = read_idx("t10k-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 1, 28, 28)
        return images, read_idx("t10k-labels-idx1-ubyte.gz", header_bytes=8)

    def _load_cifar10(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        with zipfile.ZipFile(self.cifar10_path) as archive:
            paths = [PurePosixPath(name) for name in archive.namelist() if name.endswith(".png")]
            class_names = sorted({path.parent.name for path in paths})
            paths = sorted(paths, key=lambda path: int(path.stem))[:count]
            images = np.stack([Image.open(io.BytesIO(archive.read(str(path)))) for path in paths])
        return images.transpose(0, 3, 1, 2), np.array([class_names.index(path.parent.name) for path in paths])


def add_reference_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add one required option for each field of `ReferenceModels` to a click command."""
    for flag, parameter, description in (
        ("--cifar10", "cifar10_path", "A zip file of CIFAR-10's test images."),
        ("--mnist", "mnist_dir", "The directory of MNIST's gzipped IDX files."),
        ("--models", "model_dir", "The directory of ONNX reference models."),
    ):
        command = click.option(flag, parameter, type=EXISTING_PATH, required=True, help=description)(command)
    return command
