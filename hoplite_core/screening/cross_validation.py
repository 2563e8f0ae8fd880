"""Cross-validation of proxy models, which gives out-of-fold features and logits for every image."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoplite_core.datasets.dataset import Part
from hoplite_core.screening.neighbours import Indices
from hoplite_core.screening.proxy_model import ProxyModel, train_proxy_model

_FOLD_COUNT = 3
_EPOCHS = 8
# Limits on the number of images that one proxy model processes.
_MIN_SAMPLE_COUNT = 4_000
_DEFAULT_MAX_SAMPLE_COUNT = 28_000
_LARGE_DATASET_MAX_SAMPLE_COUNT = 100_000
_MIN_IMAGES_PER_CLASS = 10  # a model that was trained on fewer images of a class would flag all of them


@dataclass(frozen=True)
class OutOfFoldFeatures:
    """Each image's features in a proxy model that was not trained on it.

    Attributes:
        models: The proxy model of each fold.
        folds: The fold of each image.
        features: The features of each image, as float16.
        is_class_known: For each image, whether its model was trained on enough images of its class.
    """

    models: Sequence[ProxyModel]
    folds: Indices
    features: Tensor
    is_class_known: NDArray[np.bool_]

    def compute_logits(self, indices: Indices) -> Tensor:
        """Return the out-of-fold logits of the images at `indices`, on the CPU."""
        logits = torch.empty(len(indices), self.models[0].head.out_features)
        for fold, model in enumerate(self.models):
            in_fold = torch.from_numpy(self.folds[indices] == fold)
            features = self.features[torch.tensor(indices)[in_fold]]
            logits[in_fold] = model.head(features.to(model.device, torch.float32)).cpu()
        return logits


def cross_validate(
    data: Part, training_count: int, class_count: int, device: torch.device, on_progress: Callable[[float], None]
) -> OutOfFoldFeatures:
    """Train one proxy model for each fold of the first `training_count` images, and embed all images of `data`."""
    folds = np.arange(len(data)) % _FOLD_COUNT
    folds[:training_count] = assign_folds(data.labels[:training_count], data.groups[:training_count], _FOLD_COUNT)
    is_class_known = np.zeros(len(data), bool)
    fold_progress = np.zeros(_FOLD_COUNT)
    cancelled = threading.Event()

    def report_progress(fold: int, fraction: float) -> None:
        if cancelled.is_set():
            raise CancelledError
        fold_progress[fold] = fraction
        on_progress(float(fold_progress.mean()))

    def fit_fold(fold: int) -> tuple[ProxyModel, Tensor]:
        available = np.flatnonzero(folds[:training_count] != fold)
        sample_count = choose_sample_count(len(available))
        training_indices = available[:sample_count]
        model = train_proxy_model(
            data,
            class_count,
            sample_count,
            seed=fold,
            device=device,
            on_progress=partial(report_progress, fold),
            indices=training_indices,
        )
        held_out = np.flatnonzero(folds == fold)
        class_sizes = np.bincount(data.labels[training_indices], minlength=class_count)
        is_class_known[held_out] = class_sizes[data.labels[held_out]] >= _MIN_IMAGES_PER_CLASS
        return model, model.extract_features(data.images, held_out, torch.float16)

    on_progress(0)
    models, fold_features = zip(*map_folds(fit_fold, _FOLD_COUNT, on_exit=cancelled.set), strict=True)
    original_order = torch.tensor(folds).argsort(stable=True).argsort()
    return OutOfFoldFeatures(models, folds, torch.cat(fold_features)[original_order], is_class_known)


def choose_sample_count(training_count: int) -> int:
    """Return the number of samples, over all epochs, for training a proxy model on `training_count` images."""
    max_count = np.clip(training_count // 3, _DEFAULT_MAX_SAMPLE_COUNT, _LARGE_DATASET_MAX_SAMPLE_COUNT)
    return int(np.clip(_EPOCHS * training_count, _MIN_SAMPLE_COUNT, max_count))


def assign_folds(labels: NDArray[np.int64], groups: NDArray[np.int64], fold_count: int) -> Indices:
    """Return each image's fold, stratified by label. A group stays in one fold, so that near duplicates do not leak."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_ranks = np.argsort(np.lexsort((first_indices, labels[first_indices])))
    return group_ranks[group_indices] % fold_count


def map_folds[Result](
    function: Callable[[int], Result], fold_count: int, on_exit: Callable[[], None] = lambda: None
) -> list[Result]:
    """Call `function` for each fold in its own thread.

    `on_exit` is called before the threads are joined, so that it can cancel them after an error or Ctrl-C.
    """
    with ThreadPoolExecutor(fold_count, thread_name_prefix="fold") as pool:
        try:
            return list(pool.map(function, range(fold_count)))
        finally:
            on_exit()


@contextmanager
def use_single_torch_thread() -> Iterator[None]:
    """Disable torch's intra-op parallelism, for use around `map_folds`.

    A proxy model's operations are too small to split among cores, which is ten times slower on a busy machine. It would
    also make the results depend on the number of cores.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # `catch_warnings` is not thread-safe: the threads' own uses of it would reset each other's filters.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    finally:
        torch.set_num_threads(thread_count)
