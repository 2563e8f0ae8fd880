import json

import numpy as np
import pytest

from hoplite_core.datasets.dataset import SPLITS, IndexRow, write_dataset
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape
from hoplite_core.models.pretrained import PretrainedModelInfo
from hoplite_core.workspace.layout import Workspace

SHAPE = ImageShape(1, 8, 8)


def write_released_format(workspace, classes):
    """Write a given.json without `may_overlap_test`, as release 0.1.0 did."""
    directory = workspace.get_pretrained_directory("signs")
    directory.mkdir(parents=True)
    (directory / "network.safetensors").write_bytes(b"")
    fields = {"model": "net.onnx", "shape": SHAPE, "framing": None, "mean": [0], "std": [1], "outputs": {}}
    (directory / "given.json").write_text(json.dumps(fields | {"classes": classes}))
    return directory


def write_data_stages(workspace, source_split):
    """Write one image per split. The source assigns the test image to `source_split`."""
    directory = workspace.get_data_directory("signs")
    rows = {split: [IndexRow(0, 0, f"{split}.png", split)] for split in SPLITS}
    write_dataset(
        directory / "dataset", ["a", "b"], SHAPE, rows, {split: [np.zeros(SHAPE, np.uint8)] for split in SPLITS}
    )
    records = [[f"{split}.png", "a", source_split if split == "test" else None, "", split, 1, 0] for split in SPLITS]
    (directory / "ingested").mkdir()
    index = {"size": [8, 8], "classes": ["a", "b"], "records": records, "rejected": []}
    (directory / "ingested/index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("classes", "source_split", "warning_count"), [(["a", "b"], "test", 0), (["a", "b"], None, 1), (None, None, 0)]
)
def test_read_infers_test_overlap_for_released_format(tmp_path, classes, source_split, warning_count):
    workspace = Workspace(tmp_path)
    write_data_stages(workspace, source_split)
    assert len(PretrainedModelInfo.read(write_released_format(workspace, classes)).warnings) == warning_count


def test_read_warns_when_test_overlap_is_unknown(tmp_path):
    info = PretrainedModelInfo.read(write_released_format(Workspace(tmp_path), ["a", "b"]))
    assert info.may_overlap_test is None
    assert len(info.warnings) == 1


def test_write_preserves_stored_keys(tmp_path):
    info = PretrainedModelInfo(
        model_name="net.onnx",
        shape=SHAPE,
        resize_and_crop=ResizeAndCrop(10, (8, 8)),
        mean=(0.5,),
        std=(0.25,),
        classes=["a", "b"],
        output_indices={"b": 1},
        may_overlap_test=False,
        channel_order="bgr",
    )
    info.write(tmp_path, b"")
    expected = {
        "model": "net.onnx",
        "shape": [1, 8, 8],
        "framing": {"resize": 10, "crop": [8, 8], "interpolation": "bilinear"},
        "mean": [0.5],
        "std": [0.25],
        "classes": ["a", "b"],
        "outputs": {"b": 1},
        "may_overlap_test": False,
        "channel_order": "bgr",
        "origin": None,
    }
    assert json.loads((tmp_path / "given.json").read_bytes()) == expected
    assert info.to_json_dict() == expected | {"new_head": False}
    assert PretrainedModelInfo.read(tmp_path) == info
