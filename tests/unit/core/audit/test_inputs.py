"""How an audit selects, resizes and labels the images of a source."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from hoplite_core.audit.options import AuditOptions
from hoplite_core.audit.preprocessing import resolve_resize_spec
from hoplite_core.audit.run import audit_sources
from hoplite_core.datasets import ingest
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.transforms import encode_png
from hoplite_core.images.types import ImageSize
from hoplite_core.threats import Threat
from tests.support.audit import (
    CLASSES,
    EXPECTED_ACCURACIES,
    LABELS,
    MARGINS,
    audit_directory,
    build_channel_mean_model,
    get_accuracies,
    get_unexpected_warnings,
    make_color_files,
    make_color_images,
)
from tests.support.datasets import encode_npz, make_image_bytes, make_image_files, make_random_pixels, write_source

RGB_NAMES = ["red", "green", "blue"]
NUMBERED_FILES = make_color_files(names=["0", "1", "2"])


def filter_by_prefix(files, prefix):
    return {path: content for path, content in files.items() if path.startswith(prefix)}


def test_audit_decodes_only_uncleaned_test_split(tmp_path, monkeypatch):
    decode_image = ingest.decode_image
    decoded_contents = set()

    def record_decode(content, *arguments, **keywords):
        decoded_contents.add(content)
        return decode_image(content, *arguments, **keywords)

    monkeypatch.setattr(ingest, "decode_image", record_decode)
    test_files = make_color_files("test/") | {"test/a-red/copy.png": encode_png(make_color_images()[-3])}
    result = audit_directory(build_channel_mean_model(), tmp_path, make_image_files("train/a-red") | test_files)
    assert result.images == 31
    assert get_accuracies(result) == (28 / 31, 19 / 31)
    assert get_unexpected_warnings(result) == []
    assert decoded_contents == set(test_files.values())


def test_audit_uses_validation_split_without_test_split(tmp_path):
    result = audit_directory(
        build_channel_mean_model(), tmp_path, make_color_files("train/") | make_color_files("val/")
    )
    assert result.images == 30
    assert get_unexpected_warnings(result) == []


def test_audit_is_inconclusive_without_held_out_split(tmp_path):
    sources = [str(write_source(tmp_path / name, make_color_files())) for name in ("train", "extra")]
    result = audit_sources(build_channel_mean_model(), sources, AuditOptions(threats=[Threat("linf", 0)]))
    assert result.images == 60
    assert result.get_verdict(0.5) == "inconclusive"
    assert "training images" in get_unexpected_warnings(result)[0]


def test_audit_limit_takes_first_images_in_source_order(tmp_path):
    files = {"data.npz": encode_npz(images=make_color_images(), labels=LABELS)}
    result = audit_directory(build_channel_mean_model(), tmp_path, files, limit=14)
    assert result.score.robust().tolist() == (MARGINS[:14] > 16).tolist()
    assert get_unexpected_warnings(result) == []


def test_audit_limit_warns_about_excluded_classes(tmp_path):
    result = audit_directory(build_channel_mean_model(), tmp_path, limit=10)
    assert result.images == 10
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert "'b-green', 'c-blue'" in get_unexpected_warnings(result)[0]


def test_audit_skips_unreadable_images(tmp_path):
    result = audit_directory(build_channel_mean_model(), tmp_path, make_color_files() | {"a-red/bad.png": b"invalid"})
    assert result.images == 30
    assert get_accuracies(result) == EXPECTED_ACCURACIES
    assert "a-red/bad.png" in get_unexpected_warnings(result)[0]


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        (make_color_files(names=RGB_NAMES), RGB_NAMES),
        (NUMBERED_FILES, RGB_NAMES),
        (make_color_files(names=["8", "9", "10"]), None),
        (filter_by_prefix(NUMBERED_FILES, "2"), None),
        (filter_by_prefix(NUMBERED_FILES, "2") | {"class_names.csv": b"ClassId,Name\n2,blue\n"}, None),
        (filter_by_prefix(make_color_files(), "c-blue"), CLASSES),
    ],
    ids=["names", "numbers named", "numbers in order", "one number", "one number in a table", "one name"],
)
def test_audit_maps_classes_to_outputs(tmp_path, files, classes):
    result = audit_directory(build_channel_mean_model(), tmp_path, files, classes=classes)
    assert get_accuracies(result) == EXPECTED_ACCURACIES


@pytest.mark.parametrize(
    ("files", "classes", "pattern"),
    [
        (make_color_files(names=RGB_NAMES), None, "--classes red,green,blue "),
        (filter_by_prefix(make_color_files(), "c-blue"), None, "3 outputs.* 1 class.*--classes"),
        (make_color_files() | {"d-grey/0.png": make_image_bytes(0, (6, 8))}, None, "4 class.*remove"),
        (make_color_files(), ["a-red", "b-green", "blue"], "images of 'c-blue'"),
        (make_color_files(), ["a-red", "a-red", "c-blue"], "named 'a-red'"),
        (make_color_files() | {"a-red/big.png": make_image_bytes(0, (9, 9, 3))}, None, "9x9.*--resize"),
        ({"a-red/0.png": b""}, None, "hoplite inspect"),
    ],
)
def test_audit_rejects_source_incompatible_with_model(tmp_path, files, classes, pattern):
    with pytest.raises(HopliteError, match=pattern):
        audit_directory(build_channel_mean_model(), tmp_path, files, classes=classes)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_audit_converts_images_to_model_channels(tmp_path, channel_count, shape):
    model = nn.Sequential(nn.Conv2d(channel_count, 2, 4), nn.Flatten())
    result = audit_directory(model, tmp_path, make_image_files("a", "b", count=2, shape=shape), resize=4)
    assert result.settings["shape"] == {"channels": channel_count, "height": 4, "width": 4}


def test_audit_scales_12_bit_images_like_8_bit_images(tmp_path):
    files = {}
    for index, value in enumerate([10, 100, 160, 255]):
        buffer = io.BytesIO()
        Image.fromarray(np.full((4, 4), value << 4, np.uint16)).save(buffer, "PNG")
        files[f"{int(value > 128)}/{index}.png"] = buffer.getvalue()
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[2].weight.data = torch.tensor([[-1.0], [1.0]])
    model[2].bias.data = torch.tensor([0.5, -0.5])
    assert audit_directory(model, tmp_path, files).clean_accuracy == 1


@pytest.mark.parametrize("shape", [(37, 50, 3), (51, 20, 3), (9, 12, 3)])
@pytest.mark.parametrize(
    ("resize", "crop"), [(19, ImageSize(16, 16)), (ImageSize(20, 23), ImageSize(16, 12)), (None, ImageSize(16, 15))]
)
def test_resolve_resize_spec_matches_torchvision(shape, resize, crop):
    image = Image.fromarray(make_random_pixels(0, shape))
    resized = transforms.Resize(resize, transforms.InterpolationMode.BICUBIC)(image) if resize else image
    actual = resolve_resize_spec(None, None, resize, crop, "bicubic").transform(image)
    assert np.array_equal(actual, transforms.CenterCrop(crop)(resized))


def test_resolve_resize_spec_crops_to_required_size():
    size = ImageSize(16, 16)
    assert resolve_resize_spec(None, size, None, None, None).description == "resized to 16x16, bilinear"
    assert resolve_resize_spec(None, size, 20, None, None).description.endswith("20, bilinear, centre crop of 16x16")
    with pytest.raises(UsageError, match=r"8x8.*16x16"):
        resolve_resize_spec(None, size, 20, ImageSize(8, 8), None)
    with pytest.raises(UsageError, match=r"16x16.*8x8.*--resize"):
        resolve_resize_spec(None, size, 8, None, None)
