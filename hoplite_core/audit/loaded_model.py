"""A third-party model, and the adapter that gives it the evaluator's interface."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from hoplite_core.audit.metadata.documents import MetadataDocument
from hoplite_core.audit.preprocessing import Normalization, ResizeSpec
from hoplite_core.errors import HopliteError
from hoplite_core.images.pixel_ranges import PixelRanges
from hoplite_core.images.types import ImageSize
from hoplite_core.models.execution import AdaptiveBatcher, choose_batch_size, get_view_count
from hoplite_core.threats import Threat

_LOGIT_TOLERANCE = 1e-3  # relative to the largest logit
_MAX_CAUSE_LENGTH = 300


@dataclass(frozen=True)
class LoadedModel:
    """A network, with everything that its files declare about its inputs and outputs.

    Attributes:
        network: Takes NCHW batches.
        device: The device of `network`.
        channel_count: The number of input channels, if it is declared.
        required_size: The input size, if the network accepts no other.
        resize_spec: The declared resize and crop.
        normalization: The declared normalization.
        class_names: The class of each output, if that is certain.
        candidate_class_names: The class of each output, used only if it includes every class of the source.
        class_descriptions: Readable names of classes that are named by an id, such as WordNet's.
        threats: A release's threats, which are the default for an audit.
        release_title: Set if the model is a release of a hoplite.
        reference_forward: If `network` is a conversion, the model in its original runtime. Their logits must match.
        documents: Metadata that may declare preprocessing, the most specific first.
        has_known_preprocessing: True for a release, and for timm's published weights.
        warnings: From a release's manifest.
        pixel_ranges: A release's ranges for images of more than 8 bits.
        split_table_path: A release's splits.csv, which identifies its training images.
    """

    network: nn.Module
    device: torch.device
    channel_count: int | None = None
    required_size: ImageSize | None = None
    resize_spec: ResizeSpec | None = None
    normalization: Normalization | None = None
    class_names: Sequence[str] | None = None
    candidate_class_names: Sequence[str] = ()
    class_descriptions: Mapping[str, str] = field(default_factory=dict)
    threats: Sequence[Threat] = ()
    release_title: str | None = None
    reference_forward: Callable[[Tensor], Tensor] | None = None
    documents: Sequence[MetadataDocument] = ()
    has_known_preprocessing: bool = False
    warnings: Sequence[str] = ()
    pixel_ranges: PixelRanges | None = None
    split_table_path: Path | None = None


class NormalizedModel(nn.Module):
    """A network and its normalization: maps float32 NCHW images in [0, 1] to float32 logits of shape (N, classes)."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, normalization: Normalization, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.device = device
        self.views_per_image = get_view_count(network)
        float_dtypes = (parameter.dtype for parameter in network.parameters() if parameter.is_floating_point())
        self.dtype = next(float_dtypes, torch.float32)
        self.set_normalization(normalization)

    def set_normalization(self, normalization: Normalization) -> None:
        """Replace the normalization that `preprocess_images` applies."""
        self.normalization = normalization
        self._is_identity = normalization == Normalization()
        # In float32, (value / 255) * 255 is exact for every uint8 value, and (value / 255) / (1 / 255) is not.
        self.uses_uint8_scale = normalization.uint8_std is not None
        mean = [round(value * 255, 4) for value in normalization.mean] if self.uses_uint8_scale else normalization.mean
        std = normalization.uint8_std or normalization.std
        self.register_buffer("mean", torch.tensor(mean, device=self.device).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, device=self.device).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return extract_logits(self.network(self.preprocess_images(images)))[0].float()

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Return `images` preprocessed for the network, always as a copy: some networks modify their input in place."""
        if self.normalization.channel_order == "bgr":
            images = images.flip(1)
        if self.uses_uint8_scale:
            images = images * 255
        normalized = images.clone() if self._is_identity else (images - self.mean) / self.std
        return normalized.to(self.dtype)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, computed in batches that fit in memory."""
        batch_size = choose_batch_size(images.shape[1:], self.device, self.views_per_image)
        return AdaptiveBatcher(batch_size).compute_outputs(self, images)


def extract_logits(output: object) -> list[Tensor]:
    """Return each element of a network's `output` that is shaped like logits, the most likely first.

    Raises:
        HopliteError: There is none.
    """
    if isinstance(output, Mapping):
        elements = [output["logits"]] if "logits" in output else list(output.values())
    elif hasattr(output, "logits"):
        elements = [output.logits]
    else:
        elements = list(output) if isinstance(output, tuple | list) else [output]
    candidates = [element.flatten(1) for element in elements if _is_logit_tensor(element)]
    if not candidates:
        actual = ", ".join(map(_describe_output, elements)) or "nothing"
        raise HopliteError(
            f"The model returns {actual}, but must return floats of shape (images, classes), with at least two "
            "classes. Return the logits; for a single logit z, return torch.cat([-z, z], dim=1)."
        )
    return candidates


def are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether `actual` matches `expected` within the rounding error of another runtime or batch size."""
    if actual.shape != expected.shape:
        return False
    tolerance = max(_LOGIT_TOLERANCE, 16 * torch.finfo(actual.dtype).eps)
    return bool((actual.float() - expected.to(actual.device)).abs().max() <= tolerance * expected.abs().max())


@contextmanager
def wrap_model_errors(summary: str, hint: str) -> Iterator[None]:
    """Convert any exception from third-party code to a `HopliteError` of the form "summary (cause). hint"."""
    try:
        yield
    except HopliteError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH].rstrip(".")
        raise HopliteError(f"{summary} ({type(error).__name__}: {cause}). {hint}") from error


def _is_logit_tensor(value: object) -> bool:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim >= 2):
        return False
    return sum(length > 1 for length in value.shape[1:]) == 1


def _describe_output(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
