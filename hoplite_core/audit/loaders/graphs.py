"""Adapters for ONNX and torch.export graphs, which declare the layout, size and batch size of their input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hoplite_core.audit.loaded_model import LoadedModel, are_logits_close, extract_logits
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageSize
from hoplite_core.models.execution import disable_tf32

_CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class InputSignature:
    """A graph's input: NCHW, NHWC, NHW (grayscale) or flattened images. A dimension of None is dynamic."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if not (len(self.shape) in (2, 3, 4) and self.channel_count in (None, *_CHANNEL_COUNTS)):
            raise HopliteError(f"The model's input shape, {self.shape}, is not a batch of grayscale or RGB images.")
        if not self.dtype.is_floating_point:
            raise HopliteError(
                f"The model's input dtype, {self.dtype}, is not differentiable. Export the model with a float input."
            )

    @property
    def batch_size(self) -> int | None:
        return self.shape[0]

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 4 and self.shape[1] not in _CHANNEL_COUNTS and self.shape[3] in _CHANNEL_COUNTS

    @property
    def channel_count(self) -> int | None:
        if len(self.shape) == 4:
            return self.shape[3 if self.channels_last else 1]
        return 1 if len(self.shape) == 3 else None

    @property
    def size(self) -> ImageSize | None:
        height, width = self.shape[1:3] if self.channels_last else self.shape[-2:]
        return ImageSize(height, width) if height and width and len(self.shape) > 2 else None

    def convert_input(self, images: Tensor) -> Tensor:
        """Convert NCHW `images` to this layout and dtype."""
        if self.channels_last:
            images = images.permute(0, 2, 3, 1).contiguous()
        elif len(self.shape) == 3:
            images = images[:, 0]
        elif len(self.shape) == 2:
            images = images.flatten(1)
        return images.to(self.dtype)


class GraphAdapter(nn.Module):
    """A wrapper that lets `graph` take any number of NCHW images, in padded batches if `batch_size` is set."""

    def __init__(self, graph: Callable[[Tensor], object], signature: InputSignature, batch_size: int | None) -> None:
        super().__init__()
        self.graph = graph
        self._signature = signature
        self._batch_size = batch_size

    def forward(self, images: Tensor) -> object:
        inputs = self._signature.convert_input(images)
        if self._batch_size is None:
            return self.graph(inputs)
        padding = inputs.new_zeros(-len(inputs) % self._batch_size, *inputs.shape[1:])
        batches = torch.cat([inputs, padding]).split(self._batch_size)
        batch_outputs = [extract_logits(self.graph(batch)) for batch in batches]
        return tuple(torch.cat(outputs)[: len(inputs)] for outputs in zip(*batch_outputs, strict=True))


def wrap_graph(graph: nn.Module, signature: InputSignature, device: torch.device) -> LoadedModel:
    """Wrap `graph` in a `GraphAdapter`.

    A declared batch size is ignored if that gives the same logits. It usually does, and large batches are much faster.
    """
    network = GraphAdapter(graph, signature, batch_size=None)
    if signature.batch_size is not None:
        fixed_batch_network = GraphAdapter(graph, signature, signature.batch_size)
        if not _are_graphs_equivalent(network, fixed_batch_network, signature, device):
            network = fixed_batch_network
    return LoadedModel(network, device, channel_count=signature.channel_count, required_size=signature.size)


@torch.no_grad()
@disable_tf32()
def _are_graphs_equivalent(
    dynamic: GraphAdapter, fixed: GraphAdapter, signature: InputSignature, device: torch.device
) -> bool:
    is_flattened = len(signature.shape) == 2
    image_shape = signature.shape[1:] if is_flattened else (signature.channel_count, *(signature.size or [None]))
    if signature.batch_size is None or None in image_shape:
        return False
    shape = [signature.batch_size + 2, *filter(None, image_shape)]
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        return are_logits_close(extract_logits(dynamic(noise))[0], extract_logits(fixed(noise))[0])
    except RuntimeError, IndexError, ValueError, HopliteError:  # the batch size is a constant in the graph
        return False
