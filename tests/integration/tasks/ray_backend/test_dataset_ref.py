"""Opening a dataset split on a worker of a real Ray cluster."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from hoplite_core.errors import HopliteError
from hoplite_tasks.ray_backend import dataset_ref, executor
from hoplite_tasks.ray_backend.dataset_ref import DatasetSplitRef


def test_open_maps_visible_file_and_copies_inaccessible_file(ray, dataset):
    def open_split(reference):
        with mock.patch.object(dataset_ref, "CHUNK_BYTES", 100_000):
            part = reference.open()
        return part.images.base.filename, part.images.flags.writeable, part.take(slice(None))

    reference = DatasetSplitRef.from_part(dataset.train)
    for signature, expected_path in [(reference.file_signature, reference.path), ((0, 0), None)]:
        path, is_writeable, part = executor.submit_task(
            open_split, replace(reference, file_signature=signature)
        ).result()
        assert path == expected_path
        assert not is_writeable
        assert np.array_equal(part.images, dataset.train.images)
        assert np.array_equal(part.labels, dataset.train.labels)
    with pytest.raises(HopliteError, match=r"missing\.npy.*No such file"):
        executor.submit_task(open_split, replace(reference, path=reference.path.with_name("missing.npy"))).result()
