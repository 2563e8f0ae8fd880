"""A linear model whose robust accuracy is known exactly, and images for it.

Its logits are the means of the three channels. In each image, the channel of the true class exceeds the others by a
known margin. An Linf attack lowers that channel and raises another, so an image is robust if its margin exceeds 2 eps.
"""

import numpy as np
import torch
from torch import nn

from hoplite_core.audit.options import AuditOptions
from hoplite_core.audit.run import audit_sources
from hoplite_core.images.transforms import encode_png
from hoplite_core.threats import Threat
from tests.support.datasets import write_source

CLASSES = ["a-red", "b-green", "c-blue"]
HEIGHT = 6
WIDTH = 8
MARGINS = np.repeat([-5, 3, 13, 15, 17, 21, 31, 41, 51, 61], 3)  # in units of 1/255
LABELS = np.tile([0, 1, 2], 10)
EPS = 8 / 255
CLEAN_ACCURACY = 0.9
ROBUST_ACCURACY = 0.6
EXPECTED_ACCURACIES = (CLEAN_ACCURACY, ROBUST_ACCURACY)
PGD_ONLY = {"attacks": ["pgd"]}  # exact on a linear model


def make_color_images(margins=MARGINS, labels=LABELS):
    """Return uniform uint8 NCHW images in which the channel `labels[i]` exceeds the others by `margins[i]`."""
    images = np.full((len(labels), 3, HEIGHT, WIDTH), 100, np.uint8)
    images[np.arange(len(labels)), labels] = (100 + np.asarray(margins))[:, None, None]
    return images


def make_color_files(prefix="", names=CLASSES):
    """Return `make_color_images()` as PNG files by path, with one directory per class."""
    return {
        f"{prefix}{names[label]}/{index:02}.png": encode_png(image)
        for index, (image, label) in enumerate(zip(make_color_images(), LABELS, strict=True))
    }


def build_channel_mean_model():
    linear = nn.Linear(3 * HEIGHT * WIDTH, 3, bias=False)
    linear.weight.data = torch.eye(3).repeat_interleave(HEIGHT * WIDTH, dim=1) / (HEIGHT * WIDTH)
    return nn.Sequential(nn.Flatten(), linear).eval()


class WrappedModel(nn.Module):
    """The channel mean model, with arbitrary functions applied to its input and output."""

    def __init__(self, preprocess=lambda images: images, postprocess=lambda logits: logits):
        super().__init__()
        self.inner = build_channel_mean_model()
        self.preprocess = preprocess
        self.postprocess = postprocess

    def forward(self, images):
        return self.postprocess(self.inner(self.preprocess(images)))


def audit_directory(model, directory, files=None, **options):
    """Write `files` under `directory` and audit `model` on them, by default with PGD at `EPS`."""
    source = write_source(directory / "source", make_color_files() if files is None else files)
    defaults = {"threats": [Threat("linf", EPS)], **PGD_ONLY}
    return audit_sources(model, [str(source)], AuditOptions(**defaults | options))


def get_accuracies(result):
    return result.clean_accuracy, result.robust_accuracy


def get_unexpected_warnings(result):
    """Return the warnings other than the one that `PGD_ONLY` causes."""
    return [warning for warning in result.warnings if not warning.startswith("--attacks")]
