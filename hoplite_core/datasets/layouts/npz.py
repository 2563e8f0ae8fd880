"""NumPy's .npz, with `images` and `labels`, Keras's `x_train` or MedMNIST's `train_images`. Nothing is unpickled."""

import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np

from hoplite_core.datasets.archives import wrap_read_errors
from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.layouts.arrays import ImageArray, check_row_count
from hoplite_core.datasets.names import format_truncated_list, infer_split, normalize_name
from hoplite_core.datasets.source_files import Sample, SourceFile
from hoplite_core.errors import HopliteError

DESCRIPTION = ".npz files with `images` and `labels`"

_MAX_LOADED_BYTES = 2**30
_IMAGE_KEY_PATTERN = "images?|imgs?|data|x"
_LABEL_KEY_PATTERN = "labels?|targets?|y"
_NUMERIC_KINDS = "biuf"


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the `files` that have the suffix `.npz`."""
    return [file for file in files if file.name.lower().endswith(".npz")]


def read_samples(files: Sequence[SourceFile], exit_stack: ExitStack) -> Iterator[tuple[SourceFile, Sample | DataIssue]]:
    """Yield a sample for each labelled image in `files`, and a `DataIssue` for each image array without labels."""
    for file in files:
        with wrap_read_errors(file.location):
            archive = exit_stack.enter_context(zipfile.ZipFile(exit_stack.enter_context(file.entry.open())))
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        for split, (images_key, labels_key) in _pair_keys(file, keys).items():
            if labels_key is None:
                yield file, DataIssue(f"{file.path}/{images_key}", "no label: these images have no label array")
                continue
            try:
                with wrap_read_errors(file.location):
                    labels = _read_labels(file, archive, labels_key)
                    images = _open_images(file, archive, images_key, exit_stack)
            except ValueError as error:
                raise HopliteError(
                    f"Cannot read {file.location}: {error}. Save it again with arrays of numbers or strings."
                ) from None
            yield from images.iter_samples(labels, split, array_name=images_key if split else "")


def _pair_keys(file: SourceFile, keys: Sequence[str]) -> dict[Split | None, tuple[str, str | None]]:
    """Return the image key and the label key among `keys` for each split of `file`."""
    if sorted(keys) == ["arr_0", "arr_1"]:  # from savez(file, images, labels)
        return {None: ("arr_0", "arr_1")}
    image_keys = _find_keys_by_split(file, keys, _IMAGE_KEY_PATTERN)
    label_keys = _find_keys_by_split(file, keys, _LABEL_KEY_PATTERN)
    if not label_keys or not label_keys.keys() <= image_keys.keys():
        raise HopliteError(
            f"{file.location} contains {format_truncated_list(keys, max_count=8) or 'no arrays'}. Save it with "
            "numpy.savez(file, images=..., labels=...), or with x_train, y_train, x_test and y_test."
        )
    return {split: (image_key, label_keys.get(split)) for split, image_key in image_keys.items()}


def _find_keys_by_split(file: SourceFile, keys: Sequence[str], pattern: str) -> dict[Split | None, str]:
    """Return, by split, the `keys` that consist of `pattern` and an optional split name as prefix or suffix."""
    keys_by_split: dict[Split | None, str] = {}
    for key in keys:
        remainder, match_count = re.subn(f"^({pattern})|({pattern})$", "", normalize_name(key), count=1)
        split = infer_split(remainder)
        if not match_count or (remainder and not split):
            continue
        if keys_by_split.setdefault(split, key) != key:
            raise HopliteError(
                f"{file.location} contains both {keys_by_split[split]!r} and {key!r}. Remove one of the two arrays."
            )
    return keys_by_split


def _read_labels(file: SourceFile, archive: zipfile.ZipFile, key: str) -> list[str]:
    labels = _load_array(file, archive, key)
    if labels.ndim == 2 and labels.shape[1] > 1 and _is_one_hot(labels):
        labels = labels.argmax(1)
    if labels.shape[1:] not in ((), (1,)) or labels.ndim == 0:
        raise HopliteError(
            f"The labels in {file.location} have shape {labels.shape}. "
            "Save one integer or name per image, or a one-hot row with a single 1."
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind in "SU":
        names = (np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels).tolist()
        if all(names):
            return [unicodedata.normalize("NFC", name) for name in names]
    elif labels.dtype.kind in _NUMERIC_KINDS and np.isfinite(labels).all() and (labels == np.rint(labels)).all():
        return [str(int(label)) for label in labels.tolist()]
    raise HopliteError(
        f"Some values of {key!r} in {file.location} are neither integers nor names. Give each image a class."
    )


def _is_one_hot(labels: np.ndarray) -> bool:
    return labels.dtype.kind in _NUMERIC_KINDS and bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _open_images(file: SourceFile, archive: zipfile.ZipFile, key: str, exit_stack: ExitStack) -> ImageArray:
    stream = exit_stack.enter_context(archive.open(f"{key}.npy"))
    shape, is_fortran_order, dtype = _read_header(stream)
    if is_fortran_order:  # no image is contiguous, so the whole array must be loaded
        stream = io.BytesIO(_load_array(file, archive, key).tobytes("C"))
    return ImageArray(file, stream, offset_bytes=stream.tell(), shape=shape, dtype=dtype)


def _load_array(file: SourceFile, archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as stream:
        shape, _, dtype = _read_header(stream)
        check_row_count(file, shape[0] if shape else 0)
        if np.prod(shape, dtype=float) * dtype.itemsize > _MAX_LOADED_BYTES:
            raise HopliteError(
                f"The array {key!r} in {file.location} is too large to load: the limit is "
                f"{_MAX_LOADED_BYTES >> 30} GiB. Split it into several files."
            )
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    # NumPy writes later versions only for structured arrays, which are neither images nor labels.
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("an array is not in version 1 of NumPy's format")
    return np.lib.format.read_array_header_1_0(stream)
