import pickle

import numpy as np
import pytest

from hoplite_core.errors import HopliteError
from tests.support.datasets import (
    build_dataset,
    get_image_by_path,
    list_classes,
    list_samples,
    make_random_pixels,
    write_source,
)

IMAGES = make_random_pixels(0, (28, 3, 32, 32))


def encode_batch(indices, coarse_label=b""):
    return b"".join(coarse_label + bytes([index % 2]) + IMAGES[index].tobytes() for index in indices)


CIFAR10_FILES = {
    "cifar-10-batches-bin/data_batch_2.bin": encode_batch(range(12, 24)),
    "cifar-10-batches-bin/batches.meta.txt": b"zebra\nant\nunused\n\n",
    "cifar-10-batches-bin/test_batch.bin": encode_batch(range(24, 28)),
    "cifar-10-batches-bin/readme.html": b"<html>",
    "cifar-10-batches-bin/data_batch_1.bin": encode_batch(range(12)),
}
CIFAR100_FILES = {
    "cifar-100-binary/coarse_label_names.txt": b"plants\nanimals\n",
    "cifar-100-binary/fine_label_names.txt": b"zebra\nant\n",
    "cifar-100-binary/train.bin": encode_batch(range(24), coarse_label=b"\x01"),
    "cifar-100-binary/test.bin": encode_batch(range(24, 28), coarse_label=b"\x01"),
}


@pytest.mark.parametrize("name", ["s", "s.tar.gz"])
@pytest.mark.parametrize("files", [CIFAR10_FILES, CIFAR100_FILES], ids=["CIFAR-10", "CIFAR-100"])
def test_cifar_reads_pixels_class_names_and_test_split(tmp_path, name, files):
    dataset, rejected = build_dataset(tmp_path, write_source(tmp_path / name, files))
    assert dataset.classes == ("zebra", "ant")
    assert rejected == {}
    assert np.array_equal(dataset.test.images, IMAGES[24:])
    labels_by_pixels = {image.tobytes(): label for label, image in get_image_by_path(dataset).values()}
    assert labels_by_pixels == {image.tobytes(): dataset.classes[index % 2] for index, image in enumerate(IMAGES)}


def test_cifar_reads_batch_larger_than_one_read(tmp_path):
    labels = make_random_pixels(1, 1500)
    write_source(tmp_path, {"data_batch_1.bin": b"".join(bytes([label]) + bytes(3072) for label in labels)})
    assert [label for label, _ in list_samples(tmp_path).values()] == [str(label) for label in labels]


def test_cifar_prefers_class_names_file_to_stored_names(tmp_path):
    source = write_source(tmp_path, CIFAR10_FILES | {"classes.txt": b"Zebra\nAmeise"})
    assert list_classes(source) == ("Zebra", "Ameise")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data_batch_1.bin": encode_batch(range(2))[:-1]}, "6,145 bytes .* 3,073-byte records"),
        (CIFAR100_FILES | {"cifar-100-binary/test.bin": b""}, r"test\.bin is corrupt or truncated"),
        ({"cifar-10-batches-py/data_batch_1": pickle.dumps({})}, "Python version, a pickle.* cifar-10-binary.tar.gz"),
        ({"cifar-100-python/train": pickle.dumps({})}, "Python version"),
        ({"cifar-10-batches-mat/test_batch.mat": b""}, "MATLAB version"),
        ({"train.bin": b"tokens"}, "Found no labelled images"),
    ],
)
def test_cifar_rejects_unsupported_versions_and_truncated_batches(tmp_path, files, message):
    with pytest.raises(HopliteError, match=message):
        list_samples(write_source(tmp_path, files))


def test_cifar_ignores_python_version_alongside_binary_version(tmp_path):
    source = write_source(tmp_path, CIFAR10_FILES | {"cifar-10-batches-py/data_batch_1": pickle.dumps({})})
    assert len(list_samples(source)) == 28
