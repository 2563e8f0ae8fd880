"""The proxy model of screening: a small undefended CNN that quickly learns any shortcut in its training data."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import compute_batched_outputs, seed_global_rng
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.screening.neighbours import Indices
from hoplite_core.threats import Threat
from hoplite_core.training.dataloader import AdversarialDataLoader
from hoplite_core.training.step import TrainStep

_NO_THREAT = Threat("linf", 0)
_FEATURE_CHUNK_SIZE = 2048
_STATISTICS_SAMPLE_SIZE = 512  # images, for the whitening filters and the BatchNorm statistics
_WHITENING_EPSILON = 1e-4
_MIN_CONTRAST = 0.055
_TARGET_STEP_COUNT = 300
_MIN_BATCH_SIZE = 24
_MAX_BATCH_SIZE = 128


class ProxyModel(nn.Module):
    """Four convolutions behind a patch-whitening layer, which is fitted to the images `sample`.

    Whitening amplifies a faint trigger, and global max pooling detects a patch at any position.
    """

    _whitening: Tensor

    def __init__(self, sample: Tensor, class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("_whitening", _fit_whitening_filters(_normalize_and_pad_images(sample)))
        self._body = nn.Sequential(
            *_build_conv_block(2 * len(self._whitening), width, kernel_size=1),
            *_build_conv_block(width, width, kernel_size=3, pool=True),
            *_build_conv_block(width, 2 * width, kernel_size=3, pool=True),
            *_build_conv_block(2 * width, 4 * width, kernel_size=3),
        )
        self.head = nn.Linear(4 * width, class_count)
        self.to(memory_format=torch.channels_last)

    @property
    def device(self) -> torch.device:
        return self._whitening.device

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.forward_features(images))
        return logits

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the input of the last layer."""
        whitened = functional.conv2d(_normalize_and_pad_images(images), self._whitening)
        extrema = torch.cat([_pool_2x2_blocks(whitened, torch.maximum), -_pool_2x2_blocks(whitened, torch.minimum)], 1)
        return functional.adaptive_max_pool2d(self._body(extrema), 1).flatten(1) / 2

    def extract_features(
        self, images: NDArray[np.uint8], indices: Indices, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return the features of `images[indices]`, on the CPU."""
        # Preallocated, because small results that outlive large temporaries would fragment the heap.
        features = torch.empty(len(indices), self.head.in_features, dtype=dtype)
        for start in range(0, len(indices), _FEATURE_CHUNK_SIZE):
            chunk = slice(start, start + _FEATURE_CHUNK_SIZE)
            features[chunk] = compute_batched_outputs(self.device, self.forward_features, images, indices[chunk])
        return features


def train_proxy_model(
    data: Part,
    class_count: int,
    sample_count: int,
    seed: int,
    device: torch.device,
    on_progress: Callable[[float], None] = lambda _: None,
    indices: Indices | None = None,
) -> ProxyModel:
    """Train a proxy model on `data` with cross-entropy, and return the model frozen and in eval mode.

    Args:
        data: The images and labels.
        class_count: The number of classes.
        sample_count: The number of images to process, over all epochs.
        seed: Seeds the initial weights and the order of the images.
        device: The device to train on.
        on_progress: Called after each step with the completed fraction.
        indices: The images of `data` to train on. All of them by default.
    """
    if indices is None:
        indices = np.arange(len(data))
    sample = torch.tensor(data.images[np.random.default_rng(seed).permutation(indices)[:_STATISTICS_SAMPLE_SIZE]]) / 255
    with seed_global_rng(seed):
        model = ProxyModel(sample, class_count, width=32 if sample.shape[1] > 1 else 24).to(device)
    batch_size = int(np.clip(sample_count / _TARGET_STEP_COUNT // 8 * 8, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    batch_size = min(len(indices), batch_size)
    hyperparameters = Hyperparameters(
        batch_size=batch_size,
        learning_rate=0.03,
        weight_decay=0.1,
        logit_adjustment=(0.0,) * class_count,
        # At eps 0 this is plain cross-entropy. The default recipe's noise-robust loss would not fit poisoned labels.
        recipe="pgd",
        cuda_graphs=False,
    )
    attack_strength = hyperparameters.get_attack_strength(1, _NO_THREAT, epochs=0)
    loader = AdversarialDataLoader(data, [_NO_THREAT], batch_size, device, seed, indices)
    step_count = sample_count // batch_size
    with closing(TrainStep(model, hyperparameters, seed)) as train_step:
        for step in range(step_count):
            _, _, batch = loader.load_next_batch()
            train_step.run(batch, attack_strength, step / step_count)
            on_progress(step / step_count)
    # BatchNorm's running statistics lag behind weights that change this fast.
    torch.optim.swa_utils.update_bn([sample.to(device)], model)
    return model.eval().requires_grad_(False)


def _build_conv_block(
    in_channels: int, out_channels: int, *, kernel_size: int, pool: bool = False
) -> Iterator[nn.Module]:
    yield nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    if pool:
        yield nn.MaxPool2d(2, ceil_mode=True)
    yield nn.BatchNorm2d(out_channels)
    yield nn.ReLU(inplace=True)


def _normalize_and_pad_images(images: Tensor) -> Tensor:
    """Normalize each image's contrast, and pad `images` so that a 3x3 convolution outputs an even height and width."""
    mean = images.mean((1, 2, 3), keepdim=True)
    variance = (images - mean).square().mean((1, 2, 3), keepdim=True)
    normalized = (images - mean) * (0.25 * (variance + _MIN_CONTRAST**2).rsqrt()) + (mean - 0.5) / 2
    padding = (1, 1 + images.shape[3] % 2, 1, 1 + images.shape[2] % 2)
    return functional.pad(normalized, padding, "replicate").contiguous(memory_format=torch.channels_last)


def _pool_2x2_blocks(features: Tensor, reduction: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Pool 2x2 blocks of `features` by `reduction`, three times faster than `max_pool2d`, which records indices."""
    row_pairs = reduction(features[:, :, ::2], features[:, :, 1::2])
    return reduction(row_pairs[..., ::2], row_pairs[..., 1::2])


def _fit_whitening_filters(images: Tensor) -> Tensor:
    patches = functional.unfold(images, 3, stride=3).transpose(1, 2).flatten(0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T.cov())
    filters: Tensor = (eigenvectors / (eigenvalues.clamp(min=0) + _WHITENING_EPSILON).sqrt()).T
    return filters.reshape(-1, images.shape[1], 3, 3)
