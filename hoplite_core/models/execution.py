"""Running models: device selection, temporary changes of global state, and batching that adapts to memory."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hoplite_core.errors import HopliteError

Classify = Callable[[Tensor], Tensor]
"""A function from NCHW images in [0, 1] to logits. If it is a module, it must be in eval mode."""

_VALUES_PER_BATCH = {"cpu": 2**18, "cuda": 2**23}  # a CPU is fastest while a batch's activations fit its cache
_MIN_BATCH_SIZE = 8
# A network for photographs has large weights and small last feature maps, so it needs more images to amortize each
# read of a weight. Above this number of values, a larger batch gains nothing more.
_AMORTIZING_BATCH_SIZE = 32
_MAX_AMORTIZING_VALUES = 2**20
_BFLOAT16_CPU_CAPABILITIES = ("amx_bf16", "avx512_bf16")
_BUCKET_SIGNIFICANT_BITS = 3  # gives padded batch sizes of 8, 10, 12, 14, 16, 20, ...
_GLOBAL_RNG_LOCK = threading.RLock()


def get_default_device() -> torch.device:
    """Return the CUDA device if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_float_images(images: Tensor | NDArray[np.uint8] | NDArray[np.float32], device: torch.device) -> Tensor:
    """Convert uint8 images, or float images in [0, 1], to a float32 tensor in [0, 1] on `device`."""
    batch = images.detach() if isinstance(images, Tensor) else torch.tensor(images)
    batch = batch.to(device)
    return scale_to_unit_range(batch) if batch.dtype == torch.uint8 else batch.float()


def scale_to_unit_range(values: Tensor) -> Tensor:
    """Divide `values` by 255, with the same rounding on every device."""
    # CUDA multiplies by the reciprocal of a Python scalar, which changes the last bit of half of the 256 results.
    return values / torch.full((), 255.0, device=values.device)


@contextmanager
def seed_global_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators for the CPU and for `device`, and restore their state on exit."""
    gpu_indices = [device.index] if device and device.type == "cuda" else []
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(gpu_indices):
        torch.default_generator.manual_seed(seed)
        for gpu_index in gpu_indices:
            torch.cuda.default_generators[gpu_index].manual_seed(seed)
        yield


@contextmanager
def freeze_model(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode without parameter gradients, which an attack never uses, and restore it on exit."""
    training_modes = {module: module.training for module in model.modules()}
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    cudnn: Any = torch.backends.cudnn
    was_cudnn_enabled = cudnn.enabled
    try:
        for module in training_modes:
            module.training = False  # an exported program raises on `eval()`
        for parameter in trainable_parameters:
            parameter.requires_grad_(False)
        if any(isinstance(module, nn.RNNBase) for module in training_modes):
            cudnn.enabled = False  # cuDNN has no backward pass for a recurrent layer in eval mode
        yield
    finally:
        cudnn.enabled = was_cudnn_enabled
        for module, was_training in training_modes.items():
            module.training = was_training
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE float32 on GPUs, so that a measured accuracy does not depend on TF32's rounding."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    original_precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, original_precisions, strict=True):
            backend.fp32_precision = precision


def is_bfloat16_faster(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is much slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _BFLOAT16_CPU_CAPABILITIES)


def wrap_with_bfloat16(model: Classify) -> Classify:
    """Wrap `model` so that it runs under bfloat16 autocast, with float32 inputs and outputs."""

    def classify(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return model(images).float()

    return classify


def get_view_count(model: nn.Module) -> int:
    """Return the number of views per image that `model` passes to its network: `model.views_per_image`, or 1."""
    return getattr(model, "views_per_image", 1)


def choose_batch_size(shape: Sequence[int], device: torch.device, view_count: int = 1) -> int:
    """Return an efficient batch size for images of `shape` (C, H, W), each of which becomes `view_count` views."""
    value_count = _VALUES_PER_BATCH.get(device.type, _VALUES_PER_BATCH["cpu"])
    amortizing_size = min(_AMORTIZING_BATCH_SIZE, _MAX_AMORTIZING_VALUES // math.prod(shape))
    return math.ceil(max(_MIN_BATCH_SIZE, amortizing_size, value_count // math.prod(shape)) / view_count)


def pad_to_bucket_size(model: Classify) -> Classify:
    """Wrap `model` so that each CPU batch is padded, with copies of its first images, to one of a few sizes.

    Batches shrink as an attack succeeds, and oneDNN compiles and caches kernels for every batch size. That takes time,
    and the cached kernels pin freed memory, so the process would grow with every shard.
    """

    def classify(images: Tensor) -> Tensor:
        size_step = 2 ** max(0, len(images).bit_length() - _BUCKET_SIGNIFICANT_BITS)
        padding = -len(images) % size_step
        if not padding or not images.is_cpu:
            return model(images)
        return model(torch.cat([images, images[:padding].detach()]))[: len(images)]

    return classify


class AdaptiveBatcher:
    """Splits work into batches, and halves the batch size permanently whenever the device runs out of memory."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def map[Result](self, function: Callable[[Tensor], Result], indices: Tensor) -> list[Result]:
        """Call `function` on batches of `indices` of nearly equal size, and retry a batch that runs out of memory."""
        results = []
        while len(indices):
            batch_count = math.ceil(len(indices) / self.batch_size)
            size = math.ceil(len(indices) / batch_count)
            try:
                results.append(function(indices[:size]))
                indices = indices[size:]
            except torch.OutOfMemoryError as error:
                self.halve_batch_size(size, error)
        return results

    @torch.no_grad()
    def compute_outputs(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Return `model(images)`, computed in batches and without gradients."""
        indices = torch.arange(len(images), device=images.device)
        return torch.cat(self.map(lambda batch_indices: model(images[batch_indices]), indices))

    def halve_batch_size(self, failed_size: int, error: torch.OutOfMemoryError) -> None:
        """Set the batch size to half of `failed_size`.

        Raises:
            HopliteError: `failed_size` is 1.
        """
        if failed_size == 1:
            raise HopliteError(
                "The GPU ran out of memory on a single image (batch size 1). Free GPU memory, or use the CPU."
            ) from error
        self.batch_size = failed_size // 2


@torch.no_grad()
def compute_batched_outputs(
    device: torch.device,
    model: Classify,
    images: NDArray[np.uint8] | NDArray[np.float32],
    indices: NDArray[np.intp] | None = None,
    view_count: int = 1,
) -> Tensor:
    """Run `model` on an array of images, reading one batch at a time, so that the array may be memory-mapped.

    Args:
        device: The device of `model`, and of the result.
        model: A function of float32 images in [0, 1].
        images: NCHW images, as uint8 or as float32 in [0, 1].
        indices: The images to use. All of them by default.
        view_count: How many views of each image `model` passes to its network.
    """

    def run_batch(batch_indices: Tensor) -> Tensor:
        return model(to_float_images(images[batch_indices.numpy()], device))

    batcher = AdaptiveBatcher(choose_batch_size(images.shape[1:], device, view_count))
    selected = torch.arange(len(images)) if indices is None else torch.tensor(indices)
    return torch.cat(batcher.map(run_batch, selected))
